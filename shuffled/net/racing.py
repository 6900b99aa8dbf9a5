"""Tries several ways to connect, and keeps the first connection that works."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from shuffled.base.tasks import abandon
from shuffled.net.connection import Connection

Attempt = Callable[[], Coroutine[Any, Any, Connection]]


class Race(NamedTuple):
    """This class tells which attempt has won, and why the others have not."""

    connection: Connection | None  # None if all have failed
    winner: int  # the index of its attempt
    failures: list[BaseException | None]  # of each attempt that was begun, if it has failed


async def race(attempts: Sequence[Attempt], head_start_s: float = 0.0) -> Race:
    """Begin each attempt once the one before has failed, or has had its head start."""
    tasks: list[asyncio.Task[Connection]] = []
    winner = None
    try:
        for attempt in attempts:
            if tasks and head_start_s:
                await asyncio.wait(tasks[-1:], timeout=head_start_s)
            if not _connected(tasks):
                tasks.append(asyncio.create_task(attempt()))
        while not _connected(tasks) and (pending := [task for task in tasks if not task.done()]):
            await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        winner = next(iter(_connected(tasks)), None)
    finally:
        for task in _connected(tasks):
            if task is not winner:
                task.result().close()
        abandon(task for task in tasks if not task.done())
    failures = [task.exception() if task.done() else None for task in tasks]
    return (
        Race(winner.result(), tasks.index(winner), failures) if winner else Race(None, -1, failures)
    )


def _connected(tasks: list[asyncio.Task[Connection]]) -> list[asyncio.Task[Connection]]:
    return [task for task in tasks if task.done() and not (task.cancelled() or task.exception())]
