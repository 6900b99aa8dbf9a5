"""Batches in which a row is one string of bytes: the lines of a file, or pieces of raw bytes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shuffled.base.checks import check_id
from shuffled.rows.conversion.ndarrays import flat_view
from shuffled.rows.hashing.keys import Words, id_type
from shuffled.rows.lanes import LENGTH, RUN_BYTES, Lane, RowLayout, Rows, lengths_lane
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.schema import Schema


@dataclass(frozen=True)
class Strings:
    """This batch is strings of bytes that lie end to end.

    Whoever makes one keeps it to about the size of a run.
    """

    data: Bytes
    lengths: Ints
    keys: Words | None = None  # They decide the partitions, and are not stored.


class LineSchema(Schema):
    """This is the schema of `Strings`, in which each row is one string of bytes."""

    kind = "lines"
    noun = "lines of text"
    layout = RowLayout((Lane(0, LENGTH.itemsize, opens=1), Lane(1, 1)))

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

    def decode(self, rows: Rows) -> Any:
        return Strings(rows.lanes[1].reshape(-1), np.diff(rows.offsets[1]))


class RawSchema(LineSchema):
    """This is the schema of the bytes that `write_blocks` stores.

    What a map has for a partition is one row or more, so any size fits, and an empty block still
    shows.
    """

    kind = "blocks"
    noun = "raw bytes"


@dataclass(frozen=True)
class RawBytes:
    """This holds what `write_blocks` is given: opaque bytes for some of the partitions."""

    by_partition: Mapping[int, Any]
    partitions: int

    def batches(self) -> Iterator[Strings]:
        if not isinstance(given := self.by_partition, Mapping):
            raise TypeError(
                f"blocks must be a dict of partition to bytes, not {type(given).__name__}"
            )
        views = {
            check_id(partition, "partition", self.partitions): flat_view(data, "a block")
            for partition, data in given.items()
        }
        group: list[tuple[int, memoryview]] = []
        group_bytes = 0
        for partition, view in sorted(views.items()):
            for start in range(0, max(len(view), 1), RUN_BYTES // 4):
                group.append((partition, view[start : start + RUN_BYTES // 4]))
                group_bytes += len(group[-1][1])
                if group_bytes >= RUN_BYTES:
                    yield self._join(group)
                    group, group_bytes = [], 0
        yield self._join(group)

    def _join(self, group: list[tuple[int, memoryview]]) -> Strings:
        return Strings(
            np.frombuffer(b"".join(view for _, view in group), np.uint8),
            np.array([len(view) for _, view in group], np.int64),
            np.array([partition for partition, _ in group], id_type(self.partitions)),
        )
