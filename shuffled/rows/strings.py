"""Batches in which a row is one string of bytes: the lines of a file, or pieces of raw blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shuffled.rows.keys import Words
from shuffled.rows.lanes import LENGTH, Lane, Layout, Rows, lengths_lane
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schema import Schema


@dataclass(frozen=True)
class Strings:
    """Strings that lie end to end. Whoever makes them keeps them to about the size of a run."""

    data: Bytes
    lengths: Ints
    keys: Words | None = None  # decides their partitions, and is not stored


class LineSchema(Schema):
    kind = "lines"
    noun = "lines of text"
    layout = Layout((Lane(0, LENGTH.itemsize, opens=1), Lane(1, 1)))

    def describe(self) -> Any:
        return None

    def slices(self, batch: Strings) -> Iterator[Strings]:
        if len(batch.lengths):
            yield batch

    def keys(self, batch: Strings, column: str) -> Words:
        assert batch.keys is not None
        return batch.keys

    def encode(self, batch: Strings) -> Rows:
        lanes = [lengths_lane(batch.lengths), batch.data.reshape(-1, 1)]
        return Rows(self.layout, len(batch.lengths), lanes)

    def decode(self, rows: Rows) -> Strings:
        return Strings(rows.lanes[1].reshape(-1), np.diff(rows.offsets[1]))


class BlockSchema(LineSchema):
    """A block is one row or more, so that one of any size fits into runs and an empty one shows."""

    kind = "blocks"
    noun = "raw blocks"
