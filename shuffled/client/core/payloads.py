"""The payload of a block, or of a large item of a queue."""

from collections.abc import AsyncGenerator, Callable, Iterator
from typing import NamedTuple

from shuffled.client.core.user_thread import UserThread
from shuffled.rows.stored.outputs import OutputBuffers


class EncodedValue(NamedTuple):
    """This is the `Payload` of a put, which is encoded on the user's thread."""

    encode: Callable[[], Iterator[OutputBuffers]]
    thread: UserThread
    can_replay: bool

    async def pieces(self) -> AsyncGenerator[OutputBuffers]:
        encoded = self.encode()
        while True:
            yield await self.thread.run(encoded.__next__)
