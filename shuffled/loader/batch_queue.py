"""The batches of one pass: transformed, handed out in order, and counted by the cursor."""

import functools
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from shuffled.base.tasks import in_thread
from shuffled.loader.cursor import Cursor, Place
from shuffled.loader.feed import Arrivals, Feed
from shuffled.rows.schemas.schema import Batch


class BatchQueue:
    """After an error or Ctrl-C it can be asked again, and goes on with the batch that was due."""

    def __init__(
        self,
        new_feed: Callable[[Place], Feed],
        cursor: Cursor,
        start: Place,
        transform: Callable[[Any], Any] | None,
        workers: int,
    ) -> None:
        self.epoch = start.epoch
        self.place = start  # of the next batch
        self._new_feed = new_feed
        self._cursor = cursor
        self._jumps = cursor.jumps
        self._transform = transform
        self._workers = workers
        self._pid = os.getpid()
        # The pool's threads end when it is dropped.
        self._pool = ThreadPoolExecutor(workers, "shuffled-transform") if workers else None
        self._start_over()

    @property
    def is_done(self) -> bool:
        return self.place.epoch != self.epoch and not self._cursor.is_mixture

    @property
    def is_at_cursor(self) -> bool:
        is_ours = self._pid == os.getpid() and self._jumps == self._cursor.jumps
        return is_ours and self.place == self._cursor.place and not self.is_done

    async def next(self) -> Any:
        try:
            while self._is_short:
                await self._refill()
            if not self._has_ended():
                job = self._next_job()
                return self._hand_out(await in_thread(job) if self._transform else job())
        except BaseException:
            self._start_over()
            raise
        raise StopAsyncIteration

    def next_blocking(self, run: Callable[[Coroutine[Any, Any, None]], None]) -> Any:
        """A batch that has arrived is handed out on this thread, without the event loop."""
        try:
            while self._is_short:
                run(self._refill())
            if not self._has_ended():
                return self._hand_out(self._next_job()())
        except BaseException:
            self._start_over()
            raise
        raise StopIteration

    def _start_over(self) -> None:
        """What has arrived is fetched again, as a transform that failed may have changed it."""
        self._arrivals: AsyncGenerator[Arrivals] | None = None
        self._has_all = self.is_done
        self._arrived = deque[tuple[Batch, Place]]()
        self._jobs = deque[Callable[[], Any]]()  # each gives one of the first arrived, transformed

    @property
    def _is_short(self) -> bool:
        if self._pid != os.getpid():
            raise RuntimeError("an epoch that began before a fork cannot go on in the child")
        return len(self._arrived) <= self._workers and not self._has_all

    async def _refill(self) -> None:
        if self._arrivals is None:
            self._arrivals = self._new_feed(self.place).arrivals()
        arrived, arrivals = self._arrived, self._arrivals
        batches, places, are_last = await anext(arrivals)
        if are_last:
            await arrivals.aclose()
        if arrived is self._arrived:  # else Ctrl-C has come in between
            arrived += zip(batches, places, strict=True)
            self._has_all = are_last

    def _has_ended(self) -> bool:
        if self._arrived:
            return False
        if not self.is_done:  # a larger batch can leave a resumed epoch without a step
            self.place = self._cursor.first_place(self.epoch + 1)
            self._cursor.move_to(self.place)
        if self._pool is not None:
            self._pool.shutdown(wait=False)
        return True

    def _next_job(self) -> Callable[[], Any]:
        arrived, jobs = self._arrived, self._jobs
        while len(jobs) < min(len(arrived), 2 * self._workers or 1):
            job = functools.partial(_apply, self._transform, arrived[len(jobs)][0])
            jobs.append(self._pool.submit(job).result if self._pool else job)
        return jobs[0]

    def _hand_out(self, batch: Any) -> Any:
        self._cursor.check_no_jump(self._jumps)
        self._jobs.popleft()
        self.place = self._arrived.popleft()[1]
        self._cursor.move_to(self.place)
        return batch


def _apply(transform: Callable[[Batch], Any] | None, batch: Batch) -> Any:
    try:
        return batch if transform is None else transform(batch)
    except (StopIteration, StopAsyncIteration) as error:  # which would end the epoch, silently
        raise RuntimeError(f"the loader's transform raised {error!r}") from error
