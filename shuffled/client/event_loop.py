"""Runs coroutines for blocking callers, on one event loop in a thread of its own."""

import asyncio
import atexit
import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, TypeVar, cast

import uvloop

from shuffled.base import early
from shuffled.base.deadline import MIN_PEER_TIMEOUT_S
from shuffled.base.tasks import start_ahead
from shuffled.client.core.user_thread import UserThread, calling_thread

T = TypeVar("T")


class _LoopThread:
    """This class runs the event loop of the blocking API, from its first call on."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_wanted = threading.Event()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = uvloop.new_event_loop()
                threading.Thread(target=loop.run_forever, name="shuffled", daemon=True).start()
                self._loop = loop
            if not self._is_wanted.is_set():
                self._is_wanted.set()
                _LastExitHandler(self._pause)
            return self._loop

    def _pause(self) -> None:
        """Keep the thread out of uvloop, which crashes if an event comes once Python has ended."""
        if self._loop is None or self is not _threads[-1]:
            return
        paused = threading.Event()
        self._is_wanted.clear()
        self._loop.call_soon_threadsafe(paused.set)
        self._loop.call_soon_threadsafe(self._is_wanted.wait)
        paused.wait(MIN_PEER_TIMEOUT_S)


class _LastExitHandler:
    """This class acts after all other exit handlers, any of which may still use a client.

    Python drops its exit handlers once it has run them all, and before it takes itself apart.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        atexit.register(lambda: self)

    def __del__(self) -> None:
        self._action()


# The last one is this process's. The others are its ancestors', which must never be finalised.
_threads = [_LoopThread()]
os.register_at_fork(after_in_child=lambda: _threads.append(_LoopThread()))


def run(coroutine: Coroutine[Any, Any, T], *, begins_early: bool = False) -> T:
    """Run a coroutine on the loop and wait for it. Ctrl-C cancels it.

    One that `begins_early` runs on this thread for as long as it can, as `early` explains.
    """
    unstarted = [coroutine]  # The thread that pops it decides whether the loop runs it.
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        calling_thread.set(thread)
        with contextlib.suppress(IndexError):
            tasks.append(task := loop.create_task(unstarted.pop()))
            task.add_done_callback(end)

    def end(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # marks it as seen, should the caller have left
        running.release()
        thread.close()

    try:
        loop, thread, running = _threads[-1].loop, UserThread(), threading.Lock()
        if asyncio._get_running_loop() is loop:
            raise RuntimeError(
                "a blocking call of shuffled cannot be made from an async iterable that a blocking "
                "write is reading: use a plain generator, or the client of shuffled.aio"
            )
        if begins_early:
            early.run(coroutine, loop, thread)
        running.acquire()
        loop.call_soon_threadsafe(start, context=contextvars.Context())
        thread.serve()
    except StopIteration as ended:
        return cast(T, ended.value)
    except BaseException:
        try:
            _cancel_here(unstarted.pop())
        except IndexError:
            loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
            running.acquire(timeout=MIN_PEER_TIMEOUT_S)
        raise
    return tasks.pop().result()


def _cancel_here(coroutine: Coroutine[Any, Any, Any]) -> None:
    """End a coroutine that never got to the loop, and may have ended already."""
    with contextlib.suppress(asyncio.CancelledError, RuntimeError):
        coroutine.throw(asyncio.CancelledError())


def iterate(items: AsyncGenerator[T]) -> Generator[T]:
    """If this is dropped half way, the loop's own finaliser for async generators closes `items`."""
    began_on = _threads[-1]
    while item := run(_step(items)):
        yield item.pop()
        _check_no_fork(began_on)


def iterate_ahead(items: AsyncGenerator[T]) -> Generator[T]:
    """The next item is made while the caller uses this one, so it must not need the caller."""
    began_on = _threads[-1]
    loop, steps = began_on.loop, list[asyncio.Task[list[T]]]()
    # Ctrl-C could leave this thread holding the lock of a future, and so block the loop.
    finished = queue.SimpleQueue[asyncio.Task[list[T]]]()

    def begin() -> None:
        steps[:] = [start_ahead(_step(items))]
        steps[0].add_done_callback(finished.put)

    try:
        loop.call_soon_threadsafe(begin)
        while item := finished.get().result():
            loop.call_soon_threadsafe(begin)
            yield item.pop()
            _check_no_fork(began_on)
    finally:
        if began_on is _threads[-1]:
            loop.call_soon_threadsafe(lambda: [step.cancel() for step in steps])


async def _step(items: AsyncGenerator[T]) -> list[T]:
    try:
        return [await anext(items)]
    except StopAsyncIteration:
        return []


def _check_no_fork(began_on: _LoopThread) -> None:
    if began_on is not _threads[-1]:
        raise RuntimeError("a read that began before a fork cannot go on in the child")
