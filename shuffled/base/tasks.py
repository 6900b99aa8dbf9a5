"""Tasks that always have an owner, and work that leaves the event loop."""

import asyncio
import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Executor
from typing import Any, TypeVar, TypeVarTuple, cast

from shuffled.base import early

log = logging.getLogger("shuffled")

T = TypeVar("T")
Args = TypeVarTuple("Args")


async def in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    return await in_pool(None, function, *args)


async def in_pool(pool: Executor | None, function: Callable[[*Args], T], *args: *Args) -> T:
    """Run a function on a thread of a pool, or of the loop's default pool for None.

    A disk has a pool of its own, so that no other work waits when the disk stalls.
    """
    if not _is_on_loop():
        return function(*args)
    verdict, is_accepted = threading.Lock(), False

    def run() -> Any:
        # A pool that fails to start a thread raises, and yet keeps the work for its other threads.
        with verdict:
            if not is_accepted:
                return None
        return function(*args)

    with verdict, contextlib.suppress(RuntimeError):
        future = asyncio.get_running_loop().run_in_executor(pool, run)
        is_accepted = True
    # Pools also take no work once the main thread has ended, while other threads and atexit go on.
    return cast(T, await future) if is_accepted else function(*args)


async def write_in_thread(function: Callable[[*Args], T], *args: *Args) -> T:
    """Run a function that writes to the caller's memory. It ends before a cancellation does."""
    if not _is_on_loop():
        return function(*args)
    return await to_the_end(asyncio.ensure_future(in_thread(function, *args)))


def _is_on_loop() -> bool:
    """Under `run_now` there is no loop to leave, and an early part may be blocking its caller's."""
    return asyncio._get_running_loop() is not None and early.loop() is None


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a thread that has no event loop. It may block, but never wait on one."""
    try:
        while coroutine.send(None) is None:  # as after `sleep(0)`
            pass
    except StopIteration as end:
        return cast(T, end.value)
    coroutine.close()
    raise AssertionError("a coroutine has waited for an event loop on a thread that has none")


async def to_the_end(work: "asyncio.Future[T]", stop: Callable[[], None] = lambda: None) -> T:
    """Wait for work on a thread. If this is cancelled, call `stop`, and still see the work end.

    So the memory that the work writes to can be reused as soon as this returns or raises.
    """
    try:
        return await asyncio.shield(work)
    except asyncio.CancelledError:
        stop()
        while not work.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([work])
        _mark_as_seen(work)
        raise


def pop(waiting: deque[T]) -> T | None:
    """Take the next item of work that several threads share, if there is one."""
    try:
        return waiting.popleft()
    except IndexError:
        return None


def start_ahead(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start work whose result may never be asked for. It then fails without a word."""
    task = asyncio.create_task(coroutine)
    task.add_done_callback(_mark_as_seen)
    return task


def _mark_as_seen(ended: "asyncio.Future[Any]") -> None:
    if not ended.cancelled():
        ended.exception()


async def cancel(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel tasks and see them end, whatever they end with."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def abandon(tasks: Iterable["asyncio.Future[Any]"]) -> None:
    """Cancel tasks without waiting for them. They end within the loop's next turns."""
    for task in tasks:
        task.cancel()
        task.add_done_callback(_mark_as_seen)


async def together(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run all at once. The first failure ends the rest and is raised as it is, not in a group."""
    coroutines = list(coroutines)
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        if tasks:  # `gather` would lose a cancellation that comes together with a failure.
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        for task in tasks:
            if task.done():
                task.result()
        return [task.result() for task in tasks]
    except BaseException:
        await cancel(tasks)
        raise


class Background:
    """This owns the tasks that outlive the call that started them. `close` ends them all."""

    def __init__(self) -> None:
        # A dict keeps their order, so that runs can be replayed.
        self._tasks: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._tasks)

    def start(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(coroutine)
        self._tasks[task] = None
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("a background task failed", exc_info=error)

    async def wait(self) -> None:
        """Wait for the tasks that are running now."""
        if self._tasks:
            await asyncio.wait(list(self._tasks))

    async def close(self) -> None:
        await cancel(self._tasks)
