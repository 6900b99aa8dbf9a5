"""The queue between a feed on the event loop and the caller of a `Loader`."""

import itertools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

from shuffled.base.tasks import in_thread
from shuffled.loader.cursor import Bookmark
from shuffled.loader.feed import Arrival, Feed
from shuffled.loader.passes import Steps
from shuffled.rows.schemas.schema import Batch

Run = Callable[[Coroutine[Any, Any, None]], None]  # It runs a coroutine for a blocking caller.

# So many steps get their bookmarks at a time. Thousands would set off full garbage collections.
_UNPACKED_STEPS = 64


class BatchQueue:
    """This holds the batches that a feed has delivered, and gives them transformed and in order.

    With `workers`, threads run the transform ahead of use. They end when the queue is dropped.
    """

    def __init__(self, feed: Feed, transform: Callable[[Any], Any] | None, workers: int) -> None:
        self._arrivals: AsyncGenerator[Arrival] | None = feed.arrivals()
        self._transform = transform
        self._workers = workers
        self._pool = ThreadPoolExecutor(workers, "shuffled-transform") if workers else None
        self._arrived = deque[tuple[Batch, Bookmark]]()
        self._rest: Arrival = iter(())  # These steps of the last arrival follow those.
        self._started = deque[Future[Any]]()  # These transform the first of those that arrived.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Any, Bookmark]:
        try:
            while not self._top_up():
                await self._refill()
            if not self._arrived:
                raise StopAsyncIteration
            return await in_thread(self._pop) if self._transform else self._pop()
        except BaseException:
            self._clear()
            raise

    def blocking(self, run: Run) -> Steps:
        """Yield the steps on the caller's thread. Only a refill goes through the event loop."""
        try:
            while True:
                while not self._top_up():
                    run(self._refill())
                if not self._arrived:
                    return
                yield self._pop()
        finally:
            self._clear()

    def _top_up(self) -> bool:
        """Take more steps of the last arrival if few are left. Return False if a refill is due."""
        if len(self._arrived) <= 2 * self._workers:
            self._arrived += itertools.islice(self._rest, 2 * self._workers + _UNPACKED_STEPS)
        return len(self._arrived) > self._workers or self._arrivals is None

    async def _refill(self) -> None:
        if self._arrivals and (arrival := await anext(self._arrivals, None)):
            self._rest = arrival
        else:
            self._arrivals = None

    def _pop(self) -> tuple[Any, Bookmark]:
        """Take the next step, and wait until its batch is transformed."""
        arrived, started, pool = self._arrived, self._started, self._pool
        if self._transform is None:
            return arrived.popleft()
        if pool is None:
            batch, bookmark = arrived.popleft()
            return _apply(self._transform, batch), bookmark
        while len(started) < min(len(arrived), 2 * self._workers):
            started.append(pool.submit(_apply, self._transform, arrived[len(started)][0]))
        return started.popleft().result(), arrived.popleft()[1]

    def _clear(self) -> None:
        """Free the feed and the batches, since a traceback may keep the queue itself for long."""
        self._arrivals = self._pool = None
        self._rest = iter(())
        self._arrived.clear()
        self._started.clear()


def _apply(transform: Callable[[Batch], Any], batch: Batch) -> Any:
    try:
        return transform(batch)
    except (StopIteration, StopAsyncIteration) as error:  # It would end the epoch in silence.
        raise RuntimeError(f"the loader's transform raised {error!r}") from error
