"""Reading rows of a dataset by their numbers."""

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import TypeVar

import numpy as np

from shuffled import config
from shuffled.client.ahead import Buffers, Step, ahead
from shuffled.client.reader import Source
from shuffled.rows import ranges
from shuffled.rows.arrays import ArraySchema
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Ints
from shuffled.rows.schema import Batch, Schema
from shuffled.rows.shards import Shards, TakePlan
from shuffled.tasks import in_thread

T = TypeVar("T")


class Gatherer:
    def __init__(self, source: Source, shards: Shards, declared: Schema | None) -> None:
        ranges.keep_steps_on_the_heap()
        self.shards = shards
        self.schema = shards.schema or declared or ArraySchema({})
        self._source = source
        self._buffers = Buffers()

    async def gather(self, choose: Callable[[], Ints], make: Callable[[Rows], T]) -> T:
        """`choose` gives the row numbers. Both functions run off the event loop."""
        plan = await in_thread(lambda: TakePlan(self.shards, choose()))
        await self._source.fetch(plan.index_extents, plan.index)
        extents, size_bytes = plan.extents()
        await self._source.fetch(extents, buffer := self._buffers.take(size_bytes))
        made = await in_thread(lambda: make(plan.rows(buffer, self.schema.stored)))
        self._buffers.give_back(buffer)
        return made

    async def take(self, rows: Ints) -> Batch:
        return await self.gather(lambda: rows, self.schema.decode)

    def stream(self, shard: int) -> AsyncGenerator[Batch]:
        """Batches of about one step each. An empty shard gives one, without rows."""
        return ahead(self._steps(self.shards.rows_of(shard)))

    async def _steps(self, rows: range) -> AsyncIterator[Step[Batch]]:
        while True:
            fitting = self.shards.rows_in(config.READ_STEP_BYTES, rows.start)
            step = rows[: min(max(fitting, 1), config.READ_STEP_ROWS)]
            choose = functools.partial(np.arange, step.start, step.stop)
            load = functools.partial(self.gather, choose, lambda got: [self.schema.decode(got)])
            yield config.READ_STEP_BYTES, load
            if not (rows := rows[len(step) :]):
                return
