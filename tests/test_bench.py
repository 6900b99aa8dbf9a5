"""The benchmarks' check of a shuffle's output, and the proof that it can fail."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from bench import tables, workloads
from bench.peers import files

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
