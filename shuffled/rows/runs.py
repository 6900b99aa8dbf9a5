"""Writes the output of a map or a shard: runs of rows, each behind its index, then a footer.

A map's runs are sorted by partition, and a shard's are `records`.

Runs end where the values say, never where a batch did. So the same rows give the same bytes, the
digest of the bytes is a digest of the rows, and a read can go on in any copy of an output.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shuffled import config
from shuffled.errors import LimitError
from shuffled.rows import ranges, records
from shuffled.rows.batches import unpack_schema
from shuffled.rows.kernels import kernels
from shuffled.rows.keys import PartitionIds
from shuffled.rows.lanes import Rows
from shuffled.rows.outputs import Piece, Sealer
from shuffled.rows.ranges import Bytes
from shuffled.rows.routing import Routed
from shuffled.rows.schema import MismatchError, Schema, decoding, pack, unpack
from shuffled.rows.tally import Tally

INDEX = np.dtype("<u4")

_MAX_WAITING = 1024  # batches, past which their bookkeeping would outweigh their rows


@dataclass(frozen=True)
class MapMeta:
    """A map's schema, and the packed stored schemas that its runs refer to by position."""

    schema: Schema | None
    stored: list[bytes]

    def pack(self) -> bytes:
        return pack([self.schema and self.schema.pack(), self.stored])

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        with decoding("a map's schema"):
            schema, stored = unpack(packed)
            return cls(None if schema is None else unpack_schema(schema), list(stored))


def joint_schema(metas: Iterable[tuple[int, MapMeta]], noun: str) -> Schema | None:
    """The schema for the rows of these maps. An empty map has a say only if all are empty."""
    known = [(map_id, meta) for map_id, meta in metas if meta.schema is not None]
    voters = [(map_id, meta.schema) for map_id, meta in known if meta.stored and meta.schema]
    if not voters:
        return known[0][1].schema if known else None
    joint = voters[0][1]
    for position, (map_id, schema) in enumerate(voters[1:], 1):
        try:
            joint = joint.merge(schema)
        except MismatchError as mismatch:
            for earlier_id, earlier in voters[:position]:
                try:
                    earlier.merge(schema)
                except MismatchError as direct:
                    raise direct.between(f"{noun} {earlier_id}", f"{noun} {map_id}") from None
            raise mismatch.between(f"the other {noun}s", f"{noun} {map_id}") from None
    return joint


def write_map(
    routed: Iterable[Routed], partitions: int | None, maps: int, *, volatile: bool
) -> Iterator[Piece]:
    """A shard has no `partitions`.

    `volatile` says that a batch's memory may be reused once the next one is asked for.
    """
    ranges.keep_steps_on_the_heap()
    writer = _MapWriter(partitions)
    for schema, rows, ids in routed:
        yield from writer.add(schema, rows, ids, volatile)
    yield writer.finish(config.MAX_SHUFFLE_CATEGORY_BYTES // maps)


class _MapWriter:
    def __init__(self, partitions: int | None) -> None:
        self._partitions = partitions
        self._sealer = Sealer()
        self._tally = Tally(partitions or 1)
        self._schema: Schema | None = None
        self._schema_if_empty: Schema | None = None
        self._stored: list[Schema] = []
        self._footer: list[Any] = []
        self._waiting: list[tuple[Rows, PartitionIds]] = []
        self._waiting_weight = 0

    def add(self, schema: Schema, rows: Rows, ids: PartitionIds, volatile: bool) -> Iterator[Piece]:
        if rows.count == 0:
            self._schema_if_empty = self._schema_if_empty or schema
            return
        before = self._schema or schema
        try:
            self._schema = before.merge(schema)
        except MismatchError as mismatch:
            raise mismatch.between("an earlier batch", "a later one") from None
        stored = self._schema.stored
        if self._waiting and not stored.stores_like(before.stored):
            earlier, earlier_ids = self._take_waiting()
            yield from self._queue(stored.convert(earlier, before.stored), earlier_ids, False)
        yield from self._queue(stored.adopt(rows, schema.stored), ids, volatile)

    def _queue(self, rows: Rows, ids: PartitionIds, volatile: bool) -> Iterator[Piece]:
        while self._waiting_weight + rows.weight() >= config.RUN_BYTES:
            count = rows.reaching(config.RUN_BYTES - self._waiting_weight)
            self._waiting.append((rows.slice(0, count), ids[:count]))
            self._write_run()
            yield self._sealer.piece()
            rows, ids = rows.slice(count, rows.count), ids[count:]
        if rows.count:
            weight = self._waiting_weight + rows.weight()
            if len(self._waiting) >= _MAX_WAITING:
                self._waiting = [self._take_waiting()]
            self._waiting.append((rows.copy() if volatile else rows, ids))
            self._waiting_weight = weight

    def _take_waiting(self) -> tuple[Rows, PartitionIds]:
        waiting, self._waiting, self._waiting_weight = self._waiting, [], 0
        ids = np.concatenate([ids for _, ids in waiting])
        return Rows.concat([rows for rows, _ in waiting]), ids

    def _write_run(self) -> None:
        assert self._schema is not None
        rows, ids = self._take_waiting()
        items = [int(count) for count in rows.positions(rows.count)]
        if (most := max(items)) > config.MAX_ITEMS:
            raise LimitError(f"a row has some {most} items, and the limit is {config.MAX_ITEMS}")
        rows, masked = _without_empty_masks(rows)
        if self._partitions is None:
            parts = records.pack(rows)
        else:
            parts = _sort(rows, ids, self._partitions, self._tally)
        for part in parts:
            self._sealer.add(part.data)
        if not (self._stored and self._stored[-1].stores_like(self._schema.stored)):
            self._stored.append(self._schema.stored)
        self._footer.append([len(self._stored) - 1, items, masked])

    def finish(self, category_bytes: int) -> Piece:
        if self._waiting:
            self._write_run()
        schema = self._schema or self._schema_if_empty
        meta = MapMeta(
            schema and schema.with_less(category_bytes), [s.pack() for s in self._stored]
        )
        identity = [schema.identity() for schema in self._stored]
        return self._sealer.last_piece(
            pack(self._footer), meta.pack(), identity, self._tally.pack()
        )


def _without_empty_masks(rows: Rows) -> tuple[Rows, list[int]]:
    """And the numbers of the masks that are left."""
    lanes, masked = list(rows.lanes), []
    for number, lane in enumerate(rows.layout.lanes):
        if lane.mask and lanes[number].any():
            masked.append(number)
        elif lane.mask:
            lanes[number] = lanes[number][:, :0]
    return Rows(rows.layout, rows.count, lanes), masked


def _sort(rows: Rows, ids: PartitionIds, partitions: int, tally: Tally) -> list[Bytes]:
    """The index, and the lanes in the order of the partitions."""
    places, firsts = np.empty(rows.count, np.int64), np.empty(partitions + 1, np.int64)
    kernels.rank(places, firsts, ids)
    rows = rows.scatter(places, lanes := ranges.allocate(sum(data.size for data in rows.lanes)))
    index = np.stack(rows.positions(firsts), axis=1)
    tally.add_run(index, rows.layout.item_bytes)
    return [ranges.bytes_of(index.astype(INDEX)), lanes]
