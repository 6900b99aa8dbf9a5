"""A bound on the chunks in transit that a stalled peer cannot use up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from shuffled.base.deadline import TICK_S
from shuffled.net.byte_stream import ByteStream

STALL_S = 1.0  # a peer may keep a buffer idle while others wait for one


class TransferLimiter:
    """This class lets `count` transfers run at once.

    While others wait, it cuts a stream that stalls in its turn.
    """

    def __init__(self, count: int) -> None:
        self._free = asyncio.Semaphore(count)
        self._holders: dict[ByteStream, None] = {}
        self._waiting = 0
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def take(self, stream: ByteStream) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            if self._free.locked() and self._timer is None:
                self._cut_stalled()
            await self._free.acquire()
        finally:
            self._waiting -= 1
        self._holders[stream] = None
        try:
            yield
        finally:
            del self._holders[stream]
            self._free.release()

    def _cut_stalled(self) -> None:
        self._timer = None
        if self._waiting:
            for stream in self._holders:
                if stream.stalled_s >= STALL_S:
                    stream.close("it stalled while others were waiting")
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._cut_stalled)
