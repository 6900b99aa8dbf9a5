"""Runs users' code, such as their iterators, off the event loop and always on one thread.

Under the blocking client that is the thread that made the call, which has nothing else to do: a
generator sees the thread that it was made on, may use the client itself, and ends on Ctrl-C.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import queue
import threading
from collections.abc import AsyncIterable, Callable, Iterator
from typing import Any, TypeVar

from shuffled.base import early

T = TypeVar("T")

_Outcome = tuple[Any, BaseException | None]


class UserThread:
    """This class runs users' code for one call, as jobs that the event loop hands it."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[_Outcome]] | None]
        self._jobs = queue.SimpleQueue()

    async def run(self, job: Callable[[], T]) -> T:
        if early.loop():
            return early.aside(job)
        future: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
        self._jobs.put((job, future))
        result: T
        result, error = await future
        if error is not None:
            raise error
        return result

    def close(self) -> None:
        self._jobs.put(None)

    def serve(self, forwarded: type[BaseException] = Exception) -> None:
        """Do jobs until `close`. Errors of the `forwarded` kind go to the loop."""
        while (item := self._jobs.get()) is not None:
            job, future = item
            if future.cancelled():
                continue
            try:
                outcome: _Outcome = job(), None
            except forwarded as error:
                outcome = None, error
            with contextlib.suppress(RuntimeError):  # the loop has ended
                future.get_loop().call_soon_threadsafe(_settle, future, outcome)
            del item, job, future, outcome


def _settle(future: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
    if not future.done():
        future.set_result(outcome)


calling_thread: contextvars.ContextVar[UserThread] = contextvars.ContextVar("calling_thread")


@contextlib.contextmanager
def user_thread() -> Iterator[UserThread]:
    """Give the blocked caller's thread, or else a new one.

    A pool would not do: its threads could all be taken by iterators that wait for the pool.
    """
    if thread := early.caller() or calling_thread.get(None):
        yield thread
        return
    thread = UserThread()
    serve = contextvars.copy_context().run, thread.serve, BaseException
    threading.Thread(target=serve[0], args=serve[1:], name="shuffled-user", daemon=True).start()
    try:
        yield thread
    finally:
        thread.close()


@contextlib.contextmanager
def from_any_thread(items: Any) -> Iterator[Any]:
    """Make an async iterable a plain one, for a thread other than the loop's."""
    if not isinstance(items, AsyncIterable):
        yield items
        return
    loop, iterator = asyncio.get_running_loop(), aiter(items)
    pending: list[concurrent.futures.Future[list[Any]]] = []
    is_open = True

    async def step() -> list[Any]:
        try:
            return [await anext(iterator)] if is_open else []
        except StopAsyncIteration:
            return []

    def pull() -> Iterator[Any]:
        while True:
            pending[:] = [asyncio.run_coroutine_threadsafe(step(), loop)]
            if not (item := pending[0].result()):
                return
            yield item.pop()

    try:
        yield pull()
    finally:
        is_open = False
        for future in pending:
            future.cancel()
