"""Work that runs ahead of its consumer, within a budget of memory, and is handed out in order."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from shuffled import config
from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes
from shuffled.tasks import abandon

T = TypeVar("T")

Step = tuple[int, Callable[[], Coroutine[Any, Any, list[T]]]]  # its bytes, and what makes its items


async def ahead(steps: AsyncIterator[Step[T]]) -> AsyncGenerator[T]:
    """What the steps make, in order. Memory goes to steps in the order of their use."""
    started: deque[tuple[int, asyncio.Task[list[T]]]] = deque()
    following = await anext(steps, None)
    made: list[T] = []
    try:
        while following or started or made:
            while following and (
                not started
                or following[0] + sum(size for size, _ in started) <= config.READ_AHEAD_BYTES
            ):
                started.append((following[0], asyncio.create_task(following[1]())))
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
    """Keeps a few for the next steps, since fresh memory costs as much as receiving into it."""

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
