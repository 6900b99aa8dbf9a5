"""The loader, for asyncio: a rank's batches, fetched many steps at a time and ahead of their use.

Handing out a batch that has arrived takes no turn of the event loop, so the blocking loader does
that part on the caller's thread.
"""

import functools
import os
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from shuffled import config
from shuffled.client.ahead import Step, ahead
from shuffled.client.gatherer import Gatherer
from shuffled.client.recovery import Recompute, check_recompute
from shuffled.errors import ShuffledError
from shuffled.rows.epochs import PAD_COLUMN, Cursor, Pass
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Ints
from shuffled.rows.schema import Batch
from shuffled.tasks import in_thread

if TYPE_CHECKING:
    from shuffled.client.dataset import Dataset

_GROWTH = 4  # from one request to the next, until they have their full size


def refuse_in_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise ShuffledError(
            "a loader cannot run inside a DataLoader worker, as each worker would give the same "
            "rows: iterate over loader.epoch(e) in the trainer, or use shuffled.torch.RowDataset"
        )


class Loader:
    """Made by `Dataset.loader`."""

    def __init__(
        self,
        dataset: "Dataset",
        cursor: Cursor,
        transform: Callable[[Batch], Any] | None,
        workers: int,
        recompute: Recompute | None,
    ) -> None:
        self._dataset = dataset
        self._cursor = cursor
        self._transform = transform
        self._workers = workers if transform else 0
        self._recompute = check_recompute(recompute)

    def __repr__(self) -> str:
        return f"<loader of {self._dataset._label}, in epoch {self.current_epoch}>"

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch."""
        return self._cursor.epoch

    def epoch(self, epoch: int) -> "Epoch":
        """This rank's batches: from a loaded position in that epoch, else from its start."""
        refuse_in_worker()
        return Epoch(self, self._cursor.begin(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed out. It is the same on all ranks."""
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, which may be of another batch size and number of ranks."""
        self._cursor.load_state_dict(state)


class Epoch:
    """An iterator over batches, whose length is the steps that remain.

    After an error or Ctrl-C it can be asked again, and goes on with the batch that was due.
    """

    def __init__(self, loader: Loader, way: Pass) -> None:
        self._loader = loader
        self._pass = way
        self._pid = os.getpid()
        self._start_over()
        self._pool = None
        if loader._workers:  # its threads end when it is dropped
            self._pool = ThreadPoolExecutor(loader._workers, "shuffled-transform")

    def __len__(self) -> int:
        return self._pass.remaining

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            while self._is_short:
                await self._refill()
            if not self._has_ended():
                job = self._next_job()
                return self._hand_out(await in_thread(job) if self._loader._transform else job())
        except BaseException:
            self._start_over()
            raise
        raise StopAsyncIteration

    def _start_over(self) -> None:
        """What has arrived is fetched again, as a transform that failed may have changed it."""
        self._arrivals: AsyncGenerator[list[Batch]] | None = None
        self._arrived = deque[Batch]()
        self._jobs = deque[Callable[[], Any]]()  # each gives one of the first arrived, transformed

    @property
    def _is_short(self) -> bool:
        if self._pid != os.getpid():
            raise RuntimeError("an epoch that began before a fork cannot go on in the child")
        return len(self._arrived) < min(len(self), 1 + self._loader._workers)

    async def _refill(self) -> None:
        loader, way = self._loader, self._pass
        if self._arrivals is None:
            steps = range(way.due, way.steps)
            # Not a method: a cycle would keep an epoch that was dropped half way fetching.
            fetch = functools.partial(_fetch, way, steps)
            self._arrivals = loader._dataset._iterate(fetch, None, loader._recompute)
        arrived, arrivals = self._arrived, self._arrivals
        arrived += await anext(arrivals)
        if len(arrived) == len(self):
            await arrivals.aclose()

    def _has_ended(self) -> bool:
        if len(self):
            return False
        self._pass.finish()
        if self._pool is not None:
            self._pool.shutdown(wait=False)
        return True

    def _next_job(self) -> Callable[[], Any]:
        transform, arrived, jobs = self._loader._transform, self._arrived, self._jobs
        while len(jobs) < min(len(arrived), 2 * self._loader._workers or 1):
            job = functools.partial(_apply, transform, arrived[len(jobs)])
            jobs.append(self._pool.submit(job).result if self._pool else job)
        return jobs[0]

    def _hand_out(self, batch: Any) -> Any:
        self._arrived.popleft()
        self._jobs.popleft()
        self._pass.advance()
        return batch


def _apply(transform: Callable[[Batch], Any] | None, batch: Batch) -> Any:
    try:
        return batch if transform is None else transform(batch)
    except (StopIteration, StopAsyncIteration) as error:  # which would end the epoch, silently
        raise RuntimeError(f"the loader's transform raised {error!r}") from error


def _fetch(way: Pass, steps: range, gatherer: Gatherer) -> AsyncGenerator[list[Batch]]:
    return ahead(_requests(way, steps, gatherer))


async def _requests(
    way: Pass, steps: range, gatherer: Gatherer
) -> AsyncIterator[Step[list[Batch]]]:
    """The first is for one step, and has the whole budget, so that nothing delays it."""
    batch_size, seed, _, world_size, _ = way.batching
    count, weight = 1, config.READ_AHEAD_BYTES
    while steps:
        yield weight, functools.partial(_load, way, steps[:count], gatherer)
        steps, weight = steps[count:], config.READ_STEP_BYTES
        start = way.position_of(steps.start) if seed is None else None
        rows = gatherer.shards.rows_in(weight * world_size, start) // world_size
        count = max(1, min(count * _GROWTH, min(rows, config.READ_STEP_ROWS) // batch_size))
        weight = max(weight, weight * batch_size // max(rows, 1))


async def _load(way: Pass, steps: range, gatherer: Gatherer) -> list[list[Batch]]:
    schema, selections = gatherer.schema, []

    def choose() -> Ints:
        selections.append(selection := way.select(steps))
        return selection.rows

    def make(rows: Rows) -> list[list[Batch]]:
        _, bounds, padding = selections.pop()
        batches = schema.decode_parts(rows, bounds)
        if way.batching.tail == "pad":
            flags = np.split(np.arange(rows.count) >= rows.count - padding, bounds[1:-1])
            pairs = zip(batches, flags, strict=True)
            batches = [schema.with_flags(batch, PAD_COLUMN, each) for batch, each in pairs]
        return [batches]

    return await gatherer.gather(choose, make)
