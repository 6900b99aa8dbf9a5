"""The queue between a feed on the event loop and the caller of a `Loader`."""

import functools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from shuffled.base.tasks import in_thread
from shuffled.loader.cursor import Bookmark
from shuffled.loader.feed import Arrival, Feed
from shuffled.loader.passes import Steps
from shuffled.rows.schemas.schema import Batch

Run = Callable[[Coroutine[Any, Any, None]], None]  # It runs a coroutine for a blocking caller.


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
        self._started = deque[Callable[[], Any]]()  # Each awaits a transform of the first arrived.

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[Any, Bookmark]:
        try:
            while self._is_short:
                await self._refill()
            if not self._arrived:
                raise StopAsyncIteration
            result, bookmark = self._pop()
            batch = await in_thread(result) if self._transform else result()
            return batch, bookmark
        except BaseException:
            self._clear()
            raise

    def blocking(self, run: Run) -> Steps:
        """Yield the steps on the caller's thread. Only a refill goes through the event loop."""
        try:
            while True:
                while self._is_short:
                    run(self._refill())
                if not self._arrived:
                    return
                yield self._pop_now()
        finally:
            self._clear()

    @property
    def _is_short(self) -> bool:
        return len(self._arrived) <= self._workers and self._arrivals is not None

    async def _refill(self) -> None:
        if self._arrivals and (arrival := await anext(self._arrivals, None)):
            self._arrived += arrival
        else:
            self._arrivals = None

    def _pop(self) -> tuple[Callable[[], Any], Bookmark]:
        """Return a function that gives the next batch transformed, and the bookmark after it."""
        arrived, started = self._arrived, self._started
        if self._pool is None:
            batch, bookmark = arrived.popleft()
            return functools.partial(_apply, self._transform, batch), bookmark
        while len(started) < min(len(arrived), 2 * self._workers):
            batch = arrived[len(started)][0]
            started.append(self._pool.submit(_apply, self._transform, batch).result)
        return started.popleft(), arrived.popleft()[1]

    def _pop_now(self) -> tuple[Any, Bookmark]:
        result, bookmark = self._pop()
        return result(), bookmark

    def _clear(self) -> None:
        """Free the feed and the batches, since a traceback may keep the queue itself for long."""
        self._arrivals = self._pool = None
        self._arrived.clear()
        self._started.clear()


def _apply(transform: Callable[[Batch], Any] | None, batch: Batch) -> Any:
    try:
        return batch if transform is None else transform(batch)
    except (StopIteration, StopAsyncIteration) as error:  # It would end the epoch in silence.
        raise RuntimeError(f"the loader's transform raised {error!r}") from error
