"""The tables of a shard follow from its values, however those come in batches."""

import itertools
from unittest import mock

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shuffled.sources.loading import cutting
from shuffled.sources.loading.cutting import TableSlice

ROW_BYTES = 16  # A narrow row weighs this much, and each byte of its text one more.


@given(st.lists(st.lists(st.sampled_from([0, 4, 34, 300]), max_size=6)), st.booleans())
def test_a_table_ends_with_the_row_that_fills_it_and_knows_its_files(files, has_categories):
    slices, expected, room = [], [[]], 200
    for number, lengths in enumerate(files):
        texts = pa.array(["x" * length for length in lengths], pa.string())
        table = pa.table({"text": texts.dictionary_encode() if has_categories else texts})
        slices.append(TableSlice(pa.concat_tables([table[:2], table[2:]]), str(number), 0))
        for row, length in enumerate(lengths):
            expected[-1].append((str(number), row, length))
            if (room := room - ROW_BYTES - length) <= 0:
                expected, room = [*expected, []], 200
    with mock.patch.object(cutting, "TABLE_BYTES", 200):
        found = [
            [
                (source, row, len(text))
                for table, source, first in some
                for row, text in zip(itertools.count(first), table["text"].to_pylist())
            ]
            for some in cutting.cut(slices)
        ]
    assert found == list(filter(None, expected))
