"""`pack` against a plain reference, and what it refuses."""

import collections
import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shuffled

FORMS = {
    "lists": list,
    "tuples": lambda lists: (tuple(each) for each in lists),
    "arrays": lambda lists: [np.array(each, ">i2") for each in lists],
    "arrow": lambda lists: pa.array([[9], *lists], pa.list_(pa.int32()))[1:],
    "chunks": lambda lists: pa.chunked_array([lists[:1], lists[1:]], pa.large_list(pa.int64())),
}

token_lists = st.lists(st.lists(st.integers(1, 999), max_size=9), max_size=8)
lengths = st.integers(1, 7)
separators = st.sampled_from([None, 0, 1000])
forms = st.sampled_from(list(FORMS))

Token = collections.namedtuple("Token", "input_ids labels kind position")


def as_lists(packed):
    return {name: rows.tolist() for name, rows in packed.items()}


def columns_of(lists):
    labels = [[token if token % 3 else -100 for token in each] for each in lists]
    return {"input_ids": lists, "labels": labels, "kind": [[t % 5 for t in each] for each in lists]}


def plain_sequences(lists, separator):
    for ids, labels, kinds in zip(*columns_of(lists).values(), strict=True):
        if separator is not None:
            label = -100 if labels[-1:] == [-100] else separator
            ids, labels, kinds = [*ids, separator], [*labels, label], kinds + (kinds[-1:] or [-1])
        yield [Token(*each) for each in zip(ids, labels, kinds, range(len(ids)), strict=True)]


def plain_best_fit(sequences, length):
    rows = []
    for sequence in sorted(filter(None, sequences), key=len, reverse=True):
        if fitting := [row for row in rows if len(row) + len(sequence) <= length]:
            max(fitting, key=len).extend(sequence)
        else:
            rows.append(list(sequence))
    return rows


def cut(items, length):
    return [items[start : start + length] for start in range(0, len(items), length)]


@given(token_lists, lengths, separators, forms, st.booleans())
def test_rows_are_the_joined_sequences_cut_to_length(lists, length, separator, form, positions):
    rows = cut([token for each in plain_sequences(lists, separator) for token in each], length)
    expected = collections.defaultdict(list)
    for row in rows:
        padding = length - len(row)
        counts = [min(token.position, n) for n, token in enumerate(row)]
        labels = [
            -100 if positions and not n else t.labels for t, n in zip(row, counts, strict=True)
        ]
        expected["input_ids"].append([token.input_ids for token in row] + [7] * padding)
        expected["labels"].append(labels + [-100] * padding)
        expected["kind"].append([token.kind for token in row] + [-1] * padding)
        expected["position_ids"].append([*counts, *range(padding)])
        expected["attention_mask"].append([1] * len(row) + [0] * padding)
    columns = {name: FORMS[form](each) for name, each in columns_of(lists).items()}
    options = {"separator": separator, "positions": positions, "pad": {"input_ids": 7, "kind": -1}}
    packed = shuffled.pack(columns, length, **options)
    names = "input_ids", "labels", "kind", "position_ids" if positions else "attention_mask"
    assert as_lists(packed) == {name: expected[name] for name in names}
    assert {(each.shape, each.dtype.str) for each in packed.values()} == {
        ((len(rows), length), "<i8")
    }


@given(token_lists, lengths, separators, forms, st.booleans())
def test_a_dropped_tail_leaves_only_full_rows_and_adds_no_labels(
    lists, length, separator, form, positions
):
    tokens = [token for each in plain_sequences(lists, separator) for token in each]
    rows = cut(tokens, length)[: len(tokens) // length]
    expected = {"input_ids": [[token.input_ids for token in row] for row in rows]}
    if positions:
        expected["position_ids"] = [[min(t.position, n) for n, t in enumerate(row)] for row in rows]
    options = {"separator": separator, "positions": positions, "tail": "drop"}
    assert as_lists(shuffled.pack(FORMS[form](lists), length, **options)) == expected


@given(token_lists, lengths, separators, forms, st.sampled_from(["split", "truncate"]))
def test_whole_sequences_fill_rows_as_best_fit_does(lists, length, separator, form, too_long):
    most = None if too_long == "split" else 1
    runs = [run for each in plain_sequences(lists, separator) for run in cut(each, length)[:most]]
    columns = {name: FORMS[form](each) for name, each in columns_of(lists).items()}
    options = {"separator": separator, "too_long": too_long, "pad": {"input_ids": -1, "kind": -1}}
    packed = shuffled.pack(columns, length, whole=True, positions=True, **options)
    used = (packed["input_ids"] != -1).sum(axis=1)
    assert sorted(used) == sorted(map(len, plain_best_fit(runs, length)))
    found = []
    for row in np.stack(list(packed.values()), axis=2):
        found += [run.tolist() for run in np.split(row, np.flatnonzero(row[:, 3] == 0))[1:]]
    expected = [
        [[t.input_ids, t.labels if n else -100, t.kind, n] for n, t in enumerate(run)]
        for run in runs
    ]
    expected += [
        [[-1, -100, -1, n] for n in range(length - each)] for each in used if each < length
    ]
    assert sorted(found) == sorted(expected)


@pytest.mark.parametrize(("length", "longest"), [(64, 64), (512, 200), (70_000, 50_000)])
def test_many_whole_sequences_fill_rows_as_best_fit_does(length, longest):
    rng = random.Random(length)
    sequences = [np.full(rng.randint(1, longest), n + 1) for n in range(20_000 // length + 40)]
    packed = shuffled.pack(sequences, length, whole=True)
    used = packed["attention_mask"].sum(axis=1)
    assert sorted(used) == sorted(map(len, plain_best_fit(map(list, sequences), length)))
    assert np.bincount(packed["input_ids"].reshape(-1))[1:].tolist() == list(map(len, sequences))


def test_the_order_of_whole_sequences_stays_as_checkpoints_know_it():
    sequences = [[n] * size for n, size in enumerate([2, 4, 1, 4, 5, 2, 1, 3], 1)]
    assert shuffled.pack(sequences, 6, whole=True)["input_ids"].tolist() == [
        [5, 5, 5, 5, 5, 3],
        [2, 2, 2, 2, 1, 1],
        [4, 4, 4, 4, 6, 6],
        [8, 8, 8, 7, 0, 0],
    ]


def test_plain_sequences_get_labels_that_skip_the_padding():
    assert as_lists(shuffled.pack([[5, 6], [7]], 3, separator=0)) == {
        "input_ids": [[5, 6, 0], [7, 0, 0]],
        "labels": [[5, 6, 0], [7, 0, -100]],
        "attention_mask": [[1, 1, 1], [1, 1, 0]],
    }


def test_tables_and_mappings_are_packed_like_dicts():
    columns = columns_of([[1, 2, 3], [], [4, 5]])
    tables = [pa.table(columns), pa.record_batch(columns), collections.UserDict(columns)]
    for table in tables:
        assert as_lists(shuffled.pack(table, 4)) == as_lists(shuffled.pack(columns, 4))


def test_a_tokenizers_padding_is_left_out():
    padded = {"input_ids": np.array([[9, 1], [2, 3]]), "attention_mask": [[0, 1], [1, 1]]}
    for options in ({}, {"positions": True}, {"whole": True, "separator": 8}):
        plain = shuffled.pack([[1], [2, 3]], 4, **options)
        assert as_lists(shuffled.pack(padded, 4, **options)) == as_lists(plain)


def test_floats_and_booleans_keep_their_type():
    weights, flags = [np.array([0.5, 2], np.float32)], [[False, True]]
    columns = {"tokens": [[1, 2]], "weight": weights, "flag": flags}
    packed = shuffled.pack(columns, 4, separator=9, pad={"weight": -0.25})
    assert (packed["weight"].dtype, packed["flag"].dtype) == (np.float32, bool)
    assert packed["weight"].tolist() == [[0.5, 2, 2, -0.25]]
    assert packed["flag"].tolist() == [[False, True, True, False]]
    assert packed["labels"].tolist() == [[1, 2, 9, -100]]


@pytest.mark.parametrize(
    "sequences",
    [["text"], [1, 2], [[1.5]], [[1, None]], [None], [[[1]]], [[1, [2]]], [[2**64]], [[2**63]], 5]
    + [[[True]], [{"input_ids": [1]}], {}, {"input_ids": [1, 2]}, [np.array(1)]]
    + [pa.array(each) for each in (["text"], [[1], None], [[None, 1]], [[0.5]])],
)
def test_what_is_no_sequence_of_tokens_is_refused(sequences):
    with pytest.raises((TypeError, ValueError), match="pack"):
        shuffled.pack(sequences, 2)


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        ({"labels": [[1]]}, {}, "'input_ids' has 2 sequences, and 'labels' has 1"),
        ({"labels": [[1, 2], [3]]}, {}, "sequence 0 differ: 1 in 'input_ids', and 2 in 'labels'"),
        ({"text": ["a", "b"]}, {}, "not str in the column 'text': leave out"),
        ({"position_ids": [[0], [0, 1]]}, {"positions": True}, "makes the column 'position_ids'"),
        ({}, {"whole": True, "separator": 0}, "sequence 1 has 3 tokens.*too_long='split'"),
        ({}, {"whole": True, "tail": "drop"}, "no tail to drop"),
        ({}, {"too_long": "skip"}, "too_long must be"),
        ({}, {"tail": "keep"}, "tail must be"),
        ({}, {"pad": 0}, "pad must be a dict"),
        ({}, {"pad": {"label": 0}}, "names the column 'label'"),
        ({}, {"pad": {"input_ids": None}}, "no pad_token_id"),
        ({}, {"pad": {"input_ids": 0.5}}, "0.5 cannot pad it"),
    ],
)
def test_an_error_names_its_cause(other, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        shuffled.pack({"input_ids": [[1], [2, 3]]} | other, 2, **options)


def test_more_than_a_tenth_of_padding_or_of_dropped_tokens_is_logged(caplog):
    shuffled.pack([range(18)], 10)
    shuffled.pack([range(11)], 10, tail="drop")
    shuffled.pack([], 10)
    assert not caplog.messages
    shuffled.pack([range(15)], 10)
    shuffled.pack([range(15)], 10, tail="drop")
    padded, dropped = caplog.messages
    assert "25% of what one call of pack gave is padding" in padded
    assert "dropped 5 of 15 tokens" in dropped
