"""How a node moves the chunks of a request: in turns on a thread, with a buffer if it needs one."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from shuffled.base.units import MIB
from shuffled.net.connection import Connection
from shuffled.net.limiter import TransferLimiter

TRANSIT_BYTES = 64 * MIB  # of buffers, each way
TURN_S = 0.05  # A turn ends with the first chunk that ends after this time.


async def in_turns(
    connection: Connection,
    limiter: TransferLimiter,
    size_bytes: int,
    buffer_bytes: Callable[[], int],
    move_chunk: Callable[[], Awaitable[bool]],
) -> None:
    """Call `move_chunk` until it says that none is left. `buffer_bytes` is what the next needs."""

    async def turn(_: Connection) -> bool:
        ends_at = time.monotonic() + TURN_S * connection.stream.is_lent
        while await move_chunk():
            if time.monotonic() >= ends_at or buffer_bytes() > taken_bytes:
                return True
        return False

    while True:
        async with limiter.take(connection.stream, taken_bytes := buffer_bytes()):
            if not await connection.off_loop(turn, size_bytes, may_outlast=True):
                return
        await asyncio.sleep(0)  # A peer that keeps up must not keep the others out.
