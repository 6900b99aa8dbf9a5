"""Threads for work that waits on a peer, and so must never queue behind other such work.

They are daemons, unlike those of an executor. So they still start once the main thread has ended,
and a frozen peer does not keep a program from exiting.
"""

import asyncio
import contextlib
import os
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

MAX_THREADS = 64
IDLE_S = 10.0  # A thread ends after this long without work, and its heap with it.

T = TypeVar("T")

_Inbox = queue.SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]]]


class _Pool:
    """This class hands each job to the thread that became idle last, or else to a new one."""

    def __init__(self) -> None:
        self._room = threading.Semaphore(MAX_THREADS)
        self._idle: list[_Inbox] = []

    def take(self) -> _Inbox | None:
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        if not self._room.acquire(blocking=False):
            return None
        inbox: _Inbox = queue.SimpleQueue()
        thread = threading.Thread(None, self._serve, "shuffled-transfer", [inbox], daemon=True)
        try:
            thread.start()
        except RuntimeError:
            self._room.release()
            return None
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            try:
                self._run(inbox, *inbox.get(timeout=IDLE_S))
            except queue.Empty:
                with contextlib.suppress(ValueError):  # It has been taken, and a job is coming.
                    self._idle.remove(inbox)
                    self._room.release()
                    return

    def _run(self, inbox: _Inbox, job: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        outcome: tuple[Callable[[Any], None], Any]
        try:
            outcome = future.set_result, job()
        except BaseException as error:
            outcome = future.set_exception, error
        self._idle.append(inbox)
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            future.get_loop().call_soon_threadsafe(*outcome)
        del outcome, future  # An error's traceback has this frame, which would make a cycle.


_pools = [_Pool()]
os.register_at_fork(after_in_child=lambda: _pools.append(_Pool()))


def start(job: Callable[[], T]) -> asyncio.Future[T] | None:
    """Start a job at once, or return None if no thread can be had. Never cancel the future."""
    if (inbox := _pools[-1].take()) is None:
        return None
    inbox.put((job, future := asyncio.get_running_loop().create_future()))
    future.add_done_callback(asyncio.Future.exception)  # Whoever waited for it may have left.
    return future
