"""The read path of a dataset: plan where the rows lie, fetch their records, and decode them."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple, Self, TypeVar

import numpy as np

from shuffled.base.tasks import in_thread
from shuffled.base.units import KIB
from shuffled.client.core.reading import Reading
from shuffled.rows import ranges
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Extents, Ints
from shuffled.rows.schemas.arrays import ArraySchema
from shuffled.rows.schemas.schema import Batch, Schema
from shuffled.rows.stored.formats import ShardFormat
from shuffled.rows.stored.shards import RowRequest, ShardIndex, TakePlan
from shuffled.transfer.prefetch import READ_STEP_BYTES, READ_STEP_ROWS, Step

T = TypeVar("T")

# Up to these sizes, the work on a light request takes less time than a hand-over to a thread.
_LIGHT_ROWS, _LIGHT_BYTES = 1 << 11, 256 * KIB


class _Take(NamedTuple):
    """This `RowRequest` asks for some rows as one batch."""

    rows: Ints
    schema: Schema
    is_light: bool = True

    def numbers(self) -> Ints:
        return self.rows

    def decode(self, rows: Rows) -> list[Batch]:
        return [self.schema.decode(rows)]


class RowReader:
    """This reads rows of a complete dataset. For a loader, it is a `DatasetWindow`."""

    def __init__(self, reading: Reading, shards: ShardIndex, declared: Schema | None) -> None:
        ranges.keep_steps_on_the_heap()
        self.shards = shards
        self.schema = shards.schema or declared or ArraySchema({})
        self._reading = reading
        label = reading.label
        self.name_row: Callable[[int], str] = lambda row: f"row {row} of {label}"

    @classmethod
    async def open(
        cls, reading: Reading, shards: ShardIndex | None, declared: Schema | None
    ) -> Self:
        """Without `shards` from an earlier read, fetch the footers that locate the rows."""
        if shards is None:
            shards = await in_thread(
                ShardIndex, await reading.catalog(ShardFormat()), reading.locations.table.digest
            )
        return cls(reading, shards, declared)

    async def take(self, rows: Ints) -> Batch:
        [batch] = await self._reading.run(self.gather(_Take(rows, self.schema)))
        return batch

    def batches(self, shard: int) -> AsyncGenerator[Batch]:
        """Read a shard in batches of about one step. An empty shard gives one without rows."""
        return self._reading.prefetch(self._steps(self.shards.rows_of(shard)))

    def with_recompute(self, waiting: Awaitable[T]) -> Awaitable[T]:
        return self._reading.run(waiting)

    async def _steps(self, rows: range) -> AsyncIterator[Step[Batch]]:
        while True:
            fitting = self.shards.rows_in(READ_STEP_BYTES, rows.start)
            step = rows[: min(max(fitting, 1), READ_STEP_ROWS)]
            request = _Take(np.arange(step.start, step.stop), self.schema)
            yield Step(READ_STEP_BYTES, functools.partial(self.gather, request))
            if not (rows := rows[len(step) :]):
                return

    async def gather(self, request: RowRequest[T]) -> T:
        is_light = request.is_light and len(request.numbers()) <= _LIGHT_ROWS

        def make_plan() -> tuple[TakePlan, tuple[Extents, int] | None]:
            plan = TakePlan(self.shards, request.numbers())
            return plan, None if len(plan.index_extents) else plan.extents()

        plan, planned = await _run(make_plan, is_light)
        if planned is None:
            await self._reading.fetch(plan.index_extents, plan.index)
        extents, size_bytes = planned or plan.extents()
        await self._reading.fetch(extents, buffer := plan.target())
        is_light = is_light and size_bytes <= _LIGHT_BYTES
        return await _run(lambda: request.decode(plan.rows(buffer, self.schema.stored)), is_light)


async def _run(function: Callable[[], T], is_light: bool) -> T:
    return function() if is_light else await in_thread(function)
