"""Encodes the output of a map or a shard: runs of rows, each behind its index, then a footer.

Runs end where the values say, never where a batch did. So the same rows give the same bytes, the
digest of the bytes is a digest of the rows, and a read can go on in any copy of an output.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from shuffled.base.errors import LimitError
from shuffled.base.units import KIB, MIB
from shuffled.rows import ranges
from shuffled.rows.hashing.keys import PartitionIds
from shuffled.rows.lanes import MAX_ITEMS, RUN_BYTES, Rows
from shuffled.rows.partitioners import PartitionedRows
from shuffled.rows.schemas.schema import MismatchError, Schema, pack
from shuffled.rows.stored.formats import RunFormat
from shuffled.rows.stored.meta import OutputMeta
from shuffled.rows.stored.outputs import OutputBuffers, Sealer

MAX_SHUFFLE_CATEGORY_BYTES = 64 * MIB


MAX_SEALED_FOOTER_BYTES = 256 * KIB  # The registry keeps an output's footer up to this size.
MAX_SEALED_FOOTERS_BYTES = 32 * MIB  # It keeps this much for all outputs of one collection.
_MAX_WAITING = 1024  # With more batches than this, their bookkeeping would outweigh their rows.


def encode(
    partitioned: Iterable[PartitionedRows], format: RunFormat, outputs: int, *, volatile: bool
) -> Iterator[OutputBuffers]:
    """Encode one output of a collection that has `outputs` of them, a run at a time.

    `volatile` says that a batch's memory may be reused once the next one is asked for.
    """
    ranges.keep_steps_on_the_heap()
    encoder = _Encoder(format)
    for schema, rows, ids in partitioned:
        yield from encoder.add(schema, rows, ids, volatile)
    yield encoder.finish(outputs)


class _Encoder:
    """This gathers rows until they make a run, and describes each run in the footer."""

    def __init__(self, format: RunFormat) -> None:
        self._format = format
        self._sealer = Sealer()
        self._tally = format.new_tally()
        self._schema: Schema | None = None
        self._schema_if_empty: Schema | None = None
        self._stored: list[Schema] = []
        self._footer: list[Any] = []
        self._waiting: list[tuple[Rows, PartitionIds]] = []
        self._waiting_weight = 0

    def add(
        self, schema: Schema, rows: Rows, ids: PartitionIds, volatile: bool
    ) -> Iterator[OutputBuffers]:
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

    def _queue(self, rows: Rows, ids: PartitionIds, volatile: bool) -> Iterator[OutputBuffers]:
        while (weight := self._waiting_weight + rows.weight()) >= RUN_BYTES:
            count = rows.reaching(RUN_BYTES - self._waiting_weight)
            self._waiting.append((rows.slice(0, count), ids[:count]))
            self._write_run()
            yield self._sealer.piece()
            rows, ids = rows.slice(count, rows.count), ids[count:]
        if rows.count:
            if len(self._waiting) >= _MAX_WAITING:
                self._waiting = [self._take_waiting()]
            self._waiting.append((rows.copy() if volatile else rows, ids))
            self._waiting_weight = weight

    def _take_waiting(self) -> tuple[Rows, PartitionIds]:
        waiting, self._waiting, self._waiting_weight = self._waiting, [], 0
        if len(waiting) == 1:
            return waiting[0]
        ids = np.concatenate([ids for _, ids in waiting])
        return Rows.concat([rows for rows, _ in waiting]), ids

    def _write_run(self) -> None:
        assert self._schema is not None
        rows, ids = self._take_waiting()
        items = [int(count) for count in rows.positions(rows.count)]
        if (most := max(items)) > MAX_ITEMS:
            raise LimitError(f"a row has some {most} items, and the limit is {MAX_ITEMS}")
        rows, masked = _without_empty_masks(rows)
        for part in self._format.pack(rows, ids, self._tally):
            self._sealer.add(part.data)
        if not (self._stored and self._stored[-1].stores_like(self._schema.stored)):
            self._stored.append(self._schema.stored)
        self._footer.append([len(self._stored) - 1, items, masked])

    def finish(self, outputs: int) -> OutputBuffers:
        category_bytes = MAX_SHUFFLE_CATEGORY_BYTES // outputs
        sealed_bytes = min(MAX_SEALED_FOOTER_BYTES, MAX_SEALED_FOOTERS_BYTES // outputs)
        if self._waiting:
            self._write_run()
        schema = self._schema or self._schema_if_empty
        meta = OutputMeta(
            schema and schema.with_less(category_bytes), [s.pack() for s in self._stored]
        )
        identity = [schema.identity() for schema in self._stored]
        return self._sealer.last_piece(
            pack(self._footer), meta.pack(), identity, self._tally.pack(), sealed_bytes
        )


def _without_empty_masks(rows: Rows) -> tuple[Rows, list[int]]:
    """Drop the masks that mark no null, and also return the numbers of the other masks."""
    lanes, masked = list(rows.lanes), []
    for number, lane in enumerate(rows.layout.lanes):
        if lane.mask and lanes[number].any():
            masked.append(number)
        elif lane.mask:
            lanes[number] = lanes[number][:, :0]
    return Rows(rows.layout, rows.count, lanes), masked
