"""Reading partitions: in steps of bounded size, fetched ahead and handed out in order."""

import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from shuffled import config
from shuffled.client.ahead import Buffers, ahead
from shuffled.deadline import Deadline
from shuffled.errors import SchemaError
from shuffled.rows import ranges
from shuffled.rows.arrays import ArraySchema
from shuffled.rows.catalog import BlockPlan, Blocks, Catalog, IndexPlan
from shuffled.rows.lanes import Rows
from shuffled.rows.permutation import permutation
from shuffled.rows.ranges import Bytes, Extents, Ints
from shuffled.rows.schema import Batch, Schema
from shuffled.rows.strings import BlockSchema
from shuffled.tasks import in_thread
from shuffled.transfer.fetch import Fetcher

T = TypeVar("T")

_Step = tuple[int, Blocks, Callable[[BlockPlan], list[T]]]  # bytes, what to fetch, what to make
_SUM_ENTRIES = 1 << 16


class Size(NamedTuple):
    rows: int
    bytes: int


class Source(NamedTuple):
    """One read's way to the bytes of a shuffle or a dataset."""

    fetcher: Fetcher
    new_deadline: Callable[[], Deadline]  # one per fetch, as the consumer's time does not count

    async def fetch(self, extents: Extents, into: Bytes) -> None:
        await self.fetcher.fetch(extents, into, self.new_deadline())

    async def catalog(self, partitions: int | None) -> Catalog:
        at = self.fetcher.locator.locations
        extents = Extents.of(np.arange(len(at.sizes)), at.sizes - at.footers, at.footers)
        bounds = ranges.offsets_of(at.footers).tolist()
        await self.fetch(extents, data := ranges.allocate(bounds[-1]))
        footers = [data.data[start:stop] for start, stop in itertools.pairwise(bounds)]
        return await in_thread(Catalog, at.metas, at.meta_of, footers, partitions)


class Reader:
    def __init__(
        self, source: Source, catalog: Catalog, declared: Schema | None, seed: int | None
    ) -> None:
        self._source = source
        self._label = source.fetcher.locator.label
        self._catalog = catalog
        self._schema = catalog.schema or declared or ArraySchema({})
        self._seed = seed
        self._buffers = Buffers()

    def of_rows(self) -> Self:
        if isinstance(self._schema, BlockSchema):
            raise SchemaError(f"{self._label} holds raw blocks: use read_blocks")
        return self

    async def stream(self, partition: int) -> AsyncGenerator[Batch]:
        """Batches of about one step each. An empty partition gives one, without rows."""
        blocks = await self._index([partition])
        if self._seed is None and blocks.weights().any():
            steps = _steps_over_runs(blocks, lambda plan: [self._decode(plan, 0, partition)])
            async with contextlib.aclosing(self._ahead(steps)) as batches:
                async for batch in batches:
                    yield batch
            return
        [rows] = await self._load(blocks, lambda plan: [plan.rows(0, self._schema.stored)])
        order = await in_thread(permutation, self._seed or 0, partition, rows.count)
        step = max(1, config.READ_STEP_BYTES * rows.count // max(rows.weight(), 1))
        for start in range(0, max(rows.count, 1), step):
            yield await in_thread(self._decode_some, rows, order[start : start + step])

    def whole(self, partitions: Sequence[int]) -> AsyncGenerator[tuple[int, Batch]]:
        return self._ahead(self._steps_over_partitions(partitions))

    async def blocks(self, partition: int) -> AsyncGenerator[tuple[int, bytes]]:
        if not self._catalog.runs:
            return
        if not isinstance(self._schema, BlockSchema):
            raise SchemaError(f"{self._label} holds rows: use read or read_all")
        steps = _steps_over_runs(await self._index([partition]), self._pieces_of_blocks)
        current, pieces = -1, list[memoryview]()
        async with contextlib.aclosing(self._ahead(steps)) as arrivals:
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
                total = await self._source.fetcher.add_up(extents, self._source.new_deadline())
                items = np.diff(total.reshape(count + 1, layout.levels), axis=0)
                rows[start : start + count] += items[:, 0]
                if isinstance(group.schema, BlockSchema):
                    size_bytes[start : start + count] += items[:, 1]
                else:
                    size_bytes[start : start + count] += items @ layout.item_bytes
        return list(map(Size, rows.tolist(), size_bytes.tolist()))

    async def _index(self, partitions: Sequence[int]) -> Blocks:
        plan = IndexPlan(self._catalog, partitions)
        await self._source.fetch(plan.extents, plan.buffer)
        return plan.blocks()

    async def _load(self, blocks: Blocks, make: Callable[[BlockPlan], list[T]]) -> list[T]:
        plan = await in_thread(BlockPlan, blocks)
        plan.use(self._buffers.take(plan.size_bytes))
        await self._source.fetch(plan.extents, plan.buffer)
        return await in_thread(make, plan)

    async def _steps_over_partitions(
        self, partitions: Sequence[int]
    ) -> AsyncIterator[_Step[tuple[int, Batch]]]:
        groups = self._catalog.groups
        entries = sum(len(group.position) * group.schema.layout.levels for group in groups)
        extents = sum(group.lane_offsets.size for group in groups)
        per_index = max(1, config.READ_INDEX_ENTRIES // max(entries, 1))
        per_step = max(1, config.READ_STEP_EXTENTS // max(extents, 1))
        for start in range(0, len(partitions), per_index):
            listed = partitions[start : start + per_index]
            blocks = await self._index(listed)
            for weight, span in _spans(blocks.weights().sum(axis=0), per_step):
                make = functools.partial(self._decode_all, listed[span.start : span.stop])
                yield weight, blocks.select(range(blocks.runs), span), make

    def _ahead(self, steps: AsyncIterator[_Step[T]]) -> AsyncGenerator[T]:
        return ahead(
            (size, functools.partial(self._load, blocks, make))
            async for size, blocks, make in steps
        )

    def _decode_all(self, partitions: Sequence[int], plan: BlockPlan) -> list[tuple[int, Batch]]:
        pairs = [(p, self._decode(plan, i, p)) for i, p in enumerate(partitions)]
        if self._seed is not None:  # then the batches are copies
            self._buffers.give_back(plan.buffer)
        return pairs

    def _decode(self, plan: BlockPlan, place: int, partition: int) -> Batch:
        rows = plan.rows(place, self._schema.stored)
        if self._seed is not None:
            return self._decode_some(rows, permutation(self._seed, partition, rows.count))
        return self._schema.decode(rows)

    def _decode_some(self, rows: Rows, order: Ints) -> Batch:
        return self._schema.decode(rows.take(order))

    def _pieces_of_blocks(self, plan: BlockPlan) -> list[tuple[int, memoryview]]:
        rows = plan.rows(0, self._schema)
        data, bounds = rows.lanes[1].reshape(-1).data, itertools.pairwise(rows.offsets[1].tolist())
        pieces = (data[start:stop] for start, stop in bounds)
        return list(zip(plan.map_ids(0).tolist(), pieces, strict=True))


async def _steps_over_runs(
    blocks: Blocks, make: Callable[[BlockPlan], list[T]]
) -> AsyncIterator[_Step[T]]:
    lanes = max((each.group.lane_offsets.shape[1] for each in blocks.groups), default=1)
    for weight, span in _spans(blocks.weights()[:, 0], config.READ_STEP_EXTENTS // max(lanes, 1)):
        if weight:
            yield weight, blocks.select(span, range(1)), make


def _spans(weights: Ints, most: int) -> Iterator[tuple[int, range]]:
    """Cut into stretches of at least one item, and else of at most `most` and one step's bytes."""
    offsets, start = ranges.offsets_of(weights), 0
    while start < len(weights):
        fits = int(offsets.searchsorted(offsets[start] + config.READ_STEP_BYTES, "right")) - 1
        stop = max(start + 1, min(fits, start + most))
        yield int(offsets[stop] - offsets[start]), range(start, stop)
        start = stop


async def _join(pieces: list[memoryview]) -> bytes:
    """Empties `pieces`."""
    is_small = len(pieces) == 1 and len(pieces[0]) < config.CHUNK_BYTES
    block = bytes(pieces[0]) if is_small else await in_thread(b"".join, pieces)
    pieces.clear()
    return block
