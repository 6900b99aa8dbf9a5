"""Writes a map's output: runs of rows sorted by partition, each behind its index, then a footer.

Runs end where the values say, never where a batch did. So the same rows give the same bytes, the
digest of the bytes is a digest of the rows, and a read can go on in any copy of an output.
"""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shuffled import config
from shuffled.errors import LimitError
from shuffled.rows import ranges
from shuffled.rows.batches import unpack_schema
from shuffled.rows.keys import PartitionIds
from shuffled.rows.lanes import Rows
from shuffled.rows.outputs import Piece, Sealer
from shuffled.rows.routing import Routed
from shuffled.rows.schema import MismatchError, Schema, decoding, pack, unpack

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


def joint_schema(metas: Iterable[tuple[int, MapMeta]]) -> Schema | None:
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
                    raise direct.between(f"map {earlier_id}", f"map {map_id}") from None
            raise mismatch.between("the other maps", f"map {map_id}") from None
    return joint


def write_map(
    routed: Iterable[Routed], partitions: int, maps: int, *, volatile: bool
) -> Iterator[Piece]:
    """`volatile` says that a batch's memory may be reused once the next one is asked for."""
    _keep_runs_on_the_heap()
    writer = _MapWriter(partitions)
    for schema, rows, ids in routed:
        yield from writer.add(schema, rows, ids, volatile)
    yield writer.finish(config.MAX_SHUFFLE_CATEGORY_BYTES // maps)


@functools.cache
def _keep_runs_on_the_heap() -> None:
    """glibc keeps up to twice the largest block that it has seen freed, here one never touched.

    Else it gives each run's arrays back to the system, and faults them in again for the next.
    """
    np.empty(31 * config.MIB, np.uint8)


class _MapWriter:
    def __init__(self, partitions: int) -> None:
        self._partitions = partitions
        self._sealer = Sealer()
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
        if self._waiting and not _same(stored, before.stored):
            earlier, earlier_ids = self._take_waiting()
            yield from self._queue(stored.convert(earlier, before.stored), earlier_ids, False)
        if not _same(stored, schema.stored):
            rows = stored.convert(rows, schema.stored)
        yield from self._queue(rows, ids, volatile)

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
        order = np.argsort(ids, kind="stable")
        rows = rows.take(order)
        firsts = np.searchsorted(ids, np.arange(self._partitions, dtype=ids.dtype), sorter=order)
        index = np.stack(rows.positions(np.append(firsts, rows.count)), axis=1)
        if (items := int(index[-1].max())) > config.MAX_ITEMS:
            raise LimitError(f"a row has some {items} items, and the limit is {config.MAX_ITEMS}")
        self._sealer.add(ranges.bytes_of(index.astype(INDEX)).data)
        masked = []
        for number, (lane, data) in enumerate(zip(rows.layout.lanes, rows.lanes, strict=True)):
            if lane.mask:
                if not data.any():
                    continue
                masked.append(number)
            self._sealer.add(ranges.bytes_of(data).data)
        if not (self._stored and _same(self._stored[-1], self._schema.stored)):
            self._stored.append(self._schema.stored)
        self._footer.append([len(self._stored) - 1, index[-1].tolist(), masked])

    def finish(self, category_bytes: int) -> Piece:
        if self._waiting:
            self._write_run()
        schema = self._schema or self._schema_if_empty
        meta = MapMeta(
            schema and schema.with_less(category_bytes), [s.pack() for s in self._stored]
        )
        identity = [schema.identity() for schema in self._stored]
        return self._sealer.last_piece(pack(self._footer), meta.pack(), identity)


def _same(a: Schema, b: Schema) -> bool:
    return a is b or a.identity() == b.identity()
