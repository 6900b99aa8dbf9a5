"""Prefetching: steps run ahead of their consumer, within a budget of memory, and in order."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

from shuffled.base.tasks import abandon, start_ahead
from shuffled.base.units import MIB

READ_STEP_BYTES = 16 * MIB
READ_AHEAD_BYTES = 48 * MIB
READ_STEP_ROWS = 1 << 16  # of a dataset


T = TypeVar("T")


class Step(NamedTuple, Generic[T]):
    """A step is one fetch of a read, with the memory that its result will take."""

    size_bytes: int
    load: Callable[[], Coroutine[Any, Any, list[T]]]


async def prefetch(steps: AsyncIterator[Step[T]]) -> AsyncGenerator[T]:
    """Yield what the steps make, in order. Memory goes to steps in the order of their use."""
    started: deque[tuple[int, asyncio.Task[list[T]]]] = deque()
    following = await anext(steps, None)
    made: list[T] = []
    try:
        while following or started or made:
            while following and (
                not started
                or following.size_bytes + sum(size for size, _ in started) <= READ_AHEAD_BYTES
            ):
                started.append((following.size_bytes, start_ahead(following.load())))
                following = await anext(steps, None)
            while made:
                yield made.pop()
            if started:
                await asyncio.wait([started[0][1]])
                made = started.popleft()[1].result()
                made.reverse()
    finally:
        # Without an await: the collector may close this and the generators around it all at once.
        abandon(task for _, task in started)
