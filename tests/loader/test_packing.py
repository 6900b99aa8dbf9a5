import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shuffled
from shuffled.loader import packing

FORMS = {
    "lists": list,
    "arrays": lambda lists: [np.array(each, np.uint16) for each in lists],
    "arrow": lambda lists: pa.array([[9], *lists], pa.list_(pa.int32()))[1:],
    "chunks": lambda lists: pa.chunked_array([lists[:1], lists[1:]], pa.large_list(pa.int64())),
}


@given(
    st.lists(st.lists(st.integers(1, 999), max_size=9), max_size=6),
    st.integers(1, 7),
    st.sampled_from([None, 0, 1000]),
    st.sampled_from(list(FORMS)),
)
def test_rows_are_the_joined_sequences_cut_to_length(lists, length, separator, form):
    ended = [each + [separator] * (separator is not None) for each in lists]
    tokens = [(token, at) for each in ended for at, token in enumerate(each)]
    rows = [tokens[start : start + length] for start in range(0, len(tokens), length)]
    options = {"separator": separator, "positions": True}
    padded = shuffled.pack(FORMS[form](lists), length, tail="pad", **options)
    for name, value in {
        "input_ids": lambda token, at, column: token,
        "attention_mask": lambda token, at, column: 1,
        "position_ids": lambda token, at, column: min(at, column),
    }.items():
        expected = [[value(*each, n) for n, each in enumerate(row)] for row in rows]
        assert padded[name].tolist() == [row + [0] * (length - len(row)) for row in expected]
    dropped = shuffled.pack(FORMS[form](lists), length, separator=separator)
    assert list(dropped) == ["input_ids"]
    assert dropped["input_ids"].shape == (len(tokens) // length, length)
    assert (dropped["input_ids"] == padded["input_ids"][: len(tokens) // length]).all()


@pytest.mark.parametrize(
    "sequences",
    [["text"], [1, 2], [[1.5]], [[1, None]], [None], [[[1]]], [[2**64]], {"input_ids": [[1]]}]
    + [pa.array(each) for each in (["text"], [[1], None], [[None, 1]], [[0.5]])],
)
def test_what_is_no_sequence_of_tokens_is_refused(sequences):
    with pytest.raises((TypeError, ValueError), match="pack"):
        shuffled.pack(sequences, 2)


def test_dropping_a_large_share_of_the_tokens_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(packing, "_dropped_tokens", packing._DroppedTokens())
    for tokens in (9, 205, 1):
        shuffled.pack([range(tokens)], 10)
    shuffled.pack([range(9)], 10, tail="pad")
    assert not caplog.messages
    for _ in range(5):
        shuffled.pack([range(9)], 10)
    [warning] = caplog.messages
    assert "dropped 24 of 224 tokens" in warning
