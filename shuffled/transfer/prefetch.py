"""Prefetching: steps run ahead of their consumer, within a budget of memory, and in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, Generic, NamedTuple, TypeVar

from shuffled.base.tasks import abandon, start_ahead
from shuffled.base.units import MIB
from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes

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


class Buffers:
    """This class keeps a few buffers for later steps, as fresh memory is slow to fill."""

    def __init__(self) -> None:
        self._spare = deque[Bytes](maxlen=2)

    def take(self, size_bytes: int) -> Bytes:
        """Call this on the event loop, as each thread's heap keeps its own peak."""
        with contextlib.suppress(IndexError):
            if size_bytes <= len(spare := self._spare.pop()) <= 2 * size_bytes:
                return spare
        return ranges.allocate(size_bytes + size_bytes // 32)  # so that the next step fits too

    def give_back(self, buffer: Bytes) -> None:
        self._spare.append(buffer)
