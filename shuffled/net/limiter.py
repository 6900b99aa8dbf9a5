"""A bound on the chunks in transit that a stalled peer cannot use up."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from shuffled.base.deadline import TICK_S
from shuffled.net.byte_stream import ByteStream

STALL_S = 1.0  # a peer may keep a buffer idle while others wait for one


class TransferLimiter:
    """This class lets transfers run at once whose buffers have `limit_bytes` in all.

    They get their turns in order. While some wait, it cuts a stream that stalls in its turn.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._free_bytes = limit_bytes
        self._holders: dict[ByteStream, None] = {}
        self._waiting = 0
        self._first_in_line = asyncio.Lock()
        self._freed = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def take(self, stream: ByteStream, size_bytes: int) -> AsyncIterator[None]:
        if not size_bytes:
            yield
            return
        if self._waiting or self._free_bytes < size_bytes:
            await self._wait_for(size_bytes)
        self._free_bytes -= size_bytes
        self._holders[stream] = None
        try:
            yield
        finally:
            del self._holders[stream]
            self._free_bytes += size_bytes
            self._freed.set()

    async def _wait_for(self, size_bytes: int) -> None:
        self._waiting += 1
        try:
            if self._timer is None:
                self._cut_stalled()
            async with self._first_in_line:
                while self._free_bytes < size_bytes:
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self._waiting -= 1

    def _cut_stalled(self) -> None:
        self._timer = None
        if self._waiting:
            for stream in self._holders:
                if stream.stalled_s >= STALL_S:
                    stream.close("it stalled while others were waiting")
            self._timer = asyncio.get_running_loop().call_later(TICK_S, self._cut_stalled)
