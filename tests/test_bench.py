"""The benchmarks' checks of their contenders' output, and the proof that they can fail."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from bench import tables, workloads
from bench.peers import files
from bench.rollouts import workload as rollouts
from bench.training import sequences, texts, topics

KEYED = [
    kind(rows=4096, row_bytes=32, maps=2, keyed=True)
    for kind in (workloads.Workload, workloads.Streamed, tables.Text)
]
EPOCH = workloads.Workload(rows=1 << 14, row_bytes=64, maps=2, keyed=False)


def all_rows(workload):
    return pa.concat_tables(tables.table(workload, map_id) for map_id in range(workload.maps))


def by_key(workload):
    rows = all_rows(workload)
    return [rows.filter(tables.arrays(rows)["key"] % 2 == partition) for partition in range(2)]


def verify(workload, partitions):
    expected = workload.fingerprint(range(workload.maps))
    workloads.verify(workload, [workloads.summarise(expected, map(tables.arrays, partitions))])


def with_last_column(table, change):
    last = table.num_columns - 1
    return table.set_column(last, table.column_names[last], change(table[last]))


def parted(table):
    return with_last_column(table, lambda column: column[::-1])


FAULTS = {
    "rows came": lambda first, second: [first[1:], second],
    "differ from the input": lambda first, second: [parted(first), second],
    "partitions came": lambda first, second: [pa.concat_tables([first, second])],
    "out of order": lambda first, second: [first[::-1], second],
}


@pytest.mark.parametrize("workload", KEYED)
def test_a_right_output_passes(workload):
    verify(workload, by_key(workload))


@pytest.mark.parametrize("workload", KEYED)
@pytest.mark.parametrize("complaint", FAULTS)
def test_a_wrong_output_fails(workload, complaint):
    with pytest.raises(AssertionError, match=complaint):
        verify(workload, FAULTS[complaint](*by_key(workload)))


def test_a_key_in_two_partitions_fails():
    rows = all_rows(KEYED[0])
    with pytest.raises(AssertionError, match="in two partitions"):
        verify(KEYED[0], [rows[:2048], rows[2048:]])


def test_a_letter_changed_inside_a_text_fails():
    def change(column):
        return pa.concat_arrays([pc.utf8_replace_slice(head, 10, 11, "z"), *column[1:].chunks])

    first, second = by_key(KEYED[2])
    head = first["text"][:1].combine_chunks()
    with pytest.raises(AssertionError, match="differ from the input"):
        verify(KEYED[2], [with_last_column(first, change), second])


def test_an_epoch_passes_only_in_a_random_order():
    rows = all_rows(EPOCH)
    verify(EPOCH, [rows.take(np.random.default_rng(0).permutation(len(rows)))])
    with pytest.raises(AssertionError, match="not random"):
        verify(EPOCH, [rows])


@pytest.mark.parametrize(
    ("order", "ids", "complaint"),
    [
        ("random", [[0, 1, 1, 3]], "lost or repeated"),
        ("random", [[0, 1, 2, 3]], "not random"),
        ("sorted", [[0, 1, 2, 3]], "not sorted"),
        ("keyed", [[0, 1], [2, 3]], "in two files"),
    ],
)
def test_wrong_files_fail(tmp_path, order, ids, complaint):
    for folder, parts in {"in": [[0, 1, 2, 3]], "good": [[0, 2], [1, 3]], "bad": ids}.items():
        (tmp_path / folder).mkdir()
        for number, part in enumerate(parts):
            table = pa.table({"id": part, files.KEY: [n % 2 for n in part]})
            pq.write_table(table, tmp_path / folder / f"{number}.parquet")
    for good in ("sorted", "keyed"):
        files.verify(tmp_path / "in", tmp_path / "good", good)
    with pytest.raises(AssertionError, match=complaint):
        files.verify(tmp_path / "in", tmp_path / "bad", order)


def test_tokens_pass_with_any_padding_but_not_with_one_lost():
    expected = np.bincount([5, 5, 7, texts.END])
    texts.verify(np.bincount([7, 5, texts.END, 5, texts.FILLER]), expected, "a peer")
    with pytest.raises(AssertionError, match="a peer gave other tokens"):
        texts.verify(np.bincount([7, 5, texts.END, texts.FILLER]), expected, "a peer")


SEQUENCES = pa.table({"input_ids": [[1, 2, 3], [4, 5]], "labels": [[-100, 2, 3], [-100, 5]]})
PACKED = {
    "input_ids": [[4, 5, 1, 2, 3, 0]],
    "labels": [[-100, 5, -100, 2, 3, -100]],
    "position_ids": [[0, 1, 0, 1, 2, 0]],
}
PADDED = {
    "input_ids": [[4, 5, 0], [1, 2, 3]],
    "labels": [[-100, 5, -100], [-100, 2, 3]],
    "attention_mask": [[1, 1, 0], [1, 1, 1]],
}


@pytest.mark.parametrize("batch", [PACKED, PADDED])
def test_whole_sequences_pass_and_their_share_of_the_cells_is_given(batch):
    assert sequences.verify(SEQUENCES, [batch]) == 5 / 6


@pytest.mark.parametrize(
    ("batches", "complaint"),
    [
        ([PACKED, PACKED], "other sequences"),
        ([PACKED | {"position_ids": [[0, 1, 0, 1, 0, 0]]}], "other sequences"),
        ([PACKED | {"input_ids": [[4, 5, 2, 1, 3, 0]]}], "other sequences"),
        ([PACKED | {"labels": [[-100, 5, 1, 2, 3, -100]]}], "other sequences"),
        ([PACKED | {"labels": [[-100, 5, -100, 2, 3, 0]]}], "padding has labels"),
        ([PADDED | {"attention_mask": [[1, 1, 1], [1, 1, 1]]}], "mask is wrong"),
    ],
)
def test_wrong_sequences_fail(batches, complaint):
    with pytest.raises(AssertionError, match=complaint):
        sequences.verify(SEQUENCES, batches)


def test_one_badly_mixed_twentieth_decides_the_count_of_topics():
    mixed = np.tile(np.arange(16), 20)
    assert topics.fewest_topics(mixed) == 16
    assert topics.fewest_topics(np.append(mixed[:-16], [3] * 16)) == 1


@pytest.mark.parametrize("value", rollouts.VALUES)
def test_rollouts_pass_only_if_each_comes_once_and_whole(value):
    def check(rows, **options):
        values = [rollouts.fields(row) if value == "arrays" else row.tobytes() for row in rows]
        rollouts.verify(sent, values, value, **options)

    sent, damaged = rollouts.rollouts(3, seed=0), rollouts.rollouts(3, seed=0)
    damaged[1, -1] ^= 1
    check(sent)
    check(sent[::-1], keeps_order=False)
    for rows, complaint in (
        (sent[1:], "came"),
        (sent[[0, 1, 1]], "differ"),
        (damaged, "differ"),
        (sent[::-1], "out of order"),
    ):
        with pytest.raises(AssertionError, match=complaint):
            check(rows)
