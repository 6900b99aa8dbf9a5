"""The read path of a shuffle: fetch the index, plan bounded steps, and fetch and decode each."""

import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from shuffled.base import cgroup
from shuffled.base.errors import LimitError, SchemaError
from shuffled.base.tasks import in_thread
from shuffled.base.units import format_size
from shuffled.client.core.reading import Reading, Size
from shuffled.protocol.frames import CHUNK_BYTES
from shuffled.rows import ranges
from shuffled.rows.hashing.permutation import permutation
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Extents, Ints
from shuffled.rows.schemas.arrays import ArraySchema
from shuffled.rows.schemas.schema import Batch, Schema
from shuffled.rows.schemas.strings import RawSchema
from shuffled.rows.stored.catalog import Catalog, FragmentPlan, Fragments, IndexPlan, Order
from shuffled.transfer.prefetch import READ_STEP_BYTES, Step

T = TypeVar("T")

READ_STEP_EXTENTS = 1 << 18  # in one step
READ_INDEX_ENTRIES = 1 << 20  # fetched at once
_SUM_ENTRIES = 1 << 16


class PartitionReader:
    """This class plans, fetches and decodes the partitions of a complete shuffle."""

    def __init__(
        self, reading: Reading, catalog: Catalog, declared: Schema | None, seed: int | None
    ) -> None:
        self._reading = reading
        self._catalog = catalog
        self._schema = catalog.schema or declared or ArraySchema({})
        self._seed = seed

    async def batches(self, partition: int) -> AsyncGenerator[Batch]:
        """Read a partition in batches of about one step.

        An empty one gives a batch without rows.
        """
        self._refuse_raw_bytes()
        reading = self._reading
        fragments = await reading.run(self._index([partition]))
        if self._seed is None and fragments.weights().any():
            steps = self._steps_over_runs(fragments, self._decode_in_order)
            async with contextlib.aclosing(reading.prefetch(steps)) as batches:
                async for batch in batches:
                    yield batch
            return
        [rows] = await reading.run(self._load(fragments, self._rows))
        with self._needing_memory(rows.weight()):
            order = await in_thread(permutation, self._seed or 0, partition, rows.count)
            step = max(1, READ_STEP_BYTES * rows.count // max(rows.weight(), 1))
            for start in range(0, max(rows.count, 1), step):
                yield await in_thread(self._decode_some, rows, order[start : start + step])

    def whole_partitions(self, partitions: Sequence[int]) -> AsyncGenerator[tuple[int, Batch]]:
        self._refuse_raw_bytes()
        return self._reading.prefetch(self._steps_over_partitions(partitions))

    async def raw_bytes(self, partition: int) -> AsyncGenerator[tuple[int, bytes]]:
        reading = self._reading
        if not self._catalog.runs:
            return
        if not isinstance(self._schema, RawSchema):
            raise SchemaError(f"{reading.label} holds rows: use read or read_all")
        steps = self._steps_over_runs(await reading.run(self._index([partition])), self._raw_pieces)
        current, pieces = -1, list[memoryview]()
        async with contextlib.aclosing(reading.prefetch(steps)) as arrivals:
            async for map_id, piece in arrivals:
                if pieces and map_id != current:
                    yield current, await _join(pieces)
                current = map_id
                pieces.append(piece)
        if pieces:
            yield current, await _join(pieces)

    async def sizes(self, partitions: int) -> list[Size]:
        rows, size_bytes = np.zeros((2, partitions), np.int64)
        for group in self._catalog.groups:
            layout = group.schema.layout
            step = max(1, _SUM_ENTRIES // layout.levels)
            for start in range(0, partitions, step):
                count = min(step, partitions - start)
                at = group.offset + start * group.entry_bytes
                extents = Extents.of(group.map_id, at, (count + 1) * group.entry_bytes)
                total = await self._reading.add_up(extents)
                items = np.diff(total.reshape(count + 1, layout.levels), axis=0)
                rows[start : start + count] += items[:, 0]
                if isinstance(group.schema, RawSchema):
                    size_bytes[start : start + count] += items[:, 1]
                else:
                    size_bytes[start : start + count] += items @ layout.item_bytes
        return list(map(Size, rows.tolist(), size_bytes.tolist()))

    def _refuse_raw_bytes(self) -> None:
        if isinstance(self._schema, RawSchema):
            raise SchemaError(f"{self._reading.label} holds raw bytes: use read_blocks")

    # Planning.

    async def _index(self, partitions: Sequence[int]) -> Fragments:
        plan = IndexPlan(self._catalog, partitions)
        await self._reading.fetch(plan.extents, plan.buffer)
        return plan.fragments()

    async def _steps_over_runs(
        self, fragments: Fragments, decode: Callable[[FragmentPlan], list[T]]
    ) -> AsyncIterator[Step[T]]:
        lanes = max((each.group.lane_offsets.shape[1] for each in fragments.groups), default=1)
        for weight, runs in _spans(fragments.weights()[:, 0], READ_STEP_EXTENTS // max(lanes, 1)):
            if weight:
                yield Step(weight, partial(self._load, fragments.select(runs, range(1)), decode))

    async def _steps_over_partitions(
        self, partitions: Sequence[int]
    ) -> AsyncIterator[Step[tuple[int, Batch]]]:
        groups = self._catalog.groups
        entries = sum(len(group.position) * group.schema.layout.levels for group in groups)
        extents = sum(group.lane_offsets.size for group in groups)
        per_index = max(1, READ_INDEX_ENTRIES // max(entries, 1))
        per_step = max(1, READ_STEP_EXTENTS // max(extents, 1))
        for start in range(0, len(partitions), per_index):
            listed = partitions[start : start + per_index]
            fragments = await self._index(listed)
            for weight, span in _spans(fragments.weights().sum(axis=0), per_step):
                wanted = fragments.select(range(fragments.runs), span)
                decode = partial(self._decode_whole, some := listed[span.start : span.stop])
                order = None if self._seed is None else partial(_seeded, self._seed, some)
                yield Step(weight, partial(self._load, wanted, decode, order))

    # Fetching.

    async def _load(
        self,
        fragments: Fragments,
        decode: Callable[[FragmentPlan], list[T]],
        order: Order | None = None,
    ) -> list[T]:
        plan = await in_thread(FragmentPlan, fragments, order)
        with self._needing_memory(plan.size_bytes):
            into = await in_thread(plan.allocate) if order else plan.allocate()
            await self._reading.fetch(plan.extents, into)
            return await in_thread(decode, plan)

    @cached_property
    def _usable_bytes(self) -> int:
        return cgroup.usable_memory_bytes()

    @contextlib.contextmanager
    def _needing_memory(self, size_bytes: int) -> Iterator[None]:
        """Under a cgroup's limit there would be no `MemoryError`: the kernel would kill."""
        is_large = size_bytes > 2 * READ_STEP_BYTES  # so it is one whole partition
        try:
            if is_large and size_bytes > self._usable_bytes:
                raise MemoryError
            yield
        except MemoryError as error:
            if not is_large:
                raise
            raise LimitError(
                f"a partition of {self._reading.label} has {format_size(size_bytes)}, which does "
                "not fit into this process's memory: use more partitions, or `read` without a seed"
            ) from error

    # Decoding, off the event loop.

    def _rows(self, plan: FragmentPlan) -> list[Rows]:
        return [plan.rows(0, self._schema.stored)]

    def _decode_in_order(self, plan: FragmentPlan) -> list[Batch]:
        return [self._schema.decode(plan.rows(0, self._schema.stored))]

    def _decode_some(self, rows: Rows, order: Ints) -> Batch:
        return self._schema.decode(rows.take(order))

    def _decode_whole(
        self, partitions: Sequence[int], plan: FragmentPlan
    ) -> list[tuple[int, Batch]]:
        rows = (plan.rows(place, self._schema.stored) for place in range(len(partitions)))
        return list(zip(partitions, map(self._schema.decode, rows), strict=True))

    def _raw_pieces(self, plan: FragmentPlan) -> list[tuple[int, memoryview]]:
        rows = plan.rows(0, self._schema)
        data, bounds = rows.lanes[1].reshape(-1).data, itertools.pairwise(rows.offsets[1].tolist())
        pieces = (data[start:stop] for start, stop in bounds)
        return list(zip(plan.map_ids(0).tolist(), pieces, strict=True))


def _seeded(seed: int, partitions: Sequence[int], place: int, count: int) -> Ints:
    return permutation(seed, partitions[place], count)


def _spans(weights: Ints, most: int) -> Iterator[tuple[int, range]]:
    """Cut into stretches of at least one item, and else of at most `most` and one step's bytes."""
    offsets, start = ranges.offsets_of(weights), 0
    while start < len(weights):
        fits = int(offsets.searchsorted(offsets[start] + READ_STEP_BYTES, "right")) - 1
        stop = max(start + 1, min(fits, start + most))
        yield int(offsets[stop] - offsets[start]), range(start, stop)
        start = stop


async def _join(pieces: list[memoryview]) -> bytes:
    """Empties `pieces`."""
    is_small = len(pieces) == 1 and len(pieces[0]) < CHUNK_BYTES
    joined = bytes(pieces[0]) if is_small else await in_thread(b"".join, pieces)
    pieces.clear()
    return joined
