"""Runs coroutines for blocking callers, on one event loop in a thread of its own."""

import asyncio
import contextvars
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Generator
from typing import Any, TypeVar

import uvloop

from shuffled import config
from shuffled.client.caller import Mailbox, blocked_caller

T = TypeVar("T")


class _Portal:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = uvloop.new_event_loop()
                threading.Thread(target=loop.run_forever, name="shuffled", daemon=True).start()
                self._loop = loop
            return self._loop


# The last one is this process's. The others are its ancestors', which must never be finalised.
_portals = [_Portal()]
os.register_at_fork(after_in_child=lambda: _portals.append(_Portal()))


def run(coroutine: Coroutine[Any, Any, T]) -> T:
    loop, mailbox, ended = _portals[-1].loop, Mailbox(), threading.Event()
    tasks: list[asyncio.Task[T]] = []

    def start() -> None:
        blocked_caller.set(mailbox)
        tasks.append(task := loop.create_task(coroutine))
        task.add_done_callback(end)

    def end(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # marks it as seen, should the caller have left
        mailbox.close()
        ended.set()

    try:
        loop.call_soon_threadsafe(start, context=contextvars.Context())
        mailbox.serve()
    except BaseException:  # Ctrl-C
        loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])
        ended.wait(config.MIN_PATIENCE_S)
        raise
    return tasks.pop().result()


def iterate(items: AsyncGenerator[T]) -> Generator[T]:
    """If this is dropped half way, the loop's own finaliser for async generators closes `items`."""
    portal = _portals[-1]

    async def step() -> list[T]:
        try:
            return [await anext(items)]
        except StopAsyncIteration:
            return []

    while item := run(step()):
        yield item.pop()
        if portal is not _portals[-1]:
            raise RuntimeError("a read that began before a fork cannot go on in the child")
