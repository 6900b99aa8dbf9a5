"""Encoding the values of a put on the user's thread, and grouping them into outputs."""

import asyncio
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence, Sized
from typing import Any

from shuffled.base.deadline import TICK_S
from shuffled.base.tasks import abandon, start_ahead
from shuffled.base.units import MIB
from shuffled.client.core.user_thread import UserThread
from shuffled.client.queue.keys import pack_key
from shuffled.protocol.codec import Struct
from shuffled.protocol.kinds.queue import MAX_OFFERED_ITEMS
from shuffled.rows.stored import values

OUTPUT_BYTES = 8 * MIB  # Smaller items share an output, until it has this much.

_ABSENT = object()


class Encoded(Struct):
    """This is an item that is ready to be sent. A large one makes its bytes as they are sent."""

    key: bytes | None
    size_bytes: int
    footer_bytes: int
    views: Iterable[memoryview]


def encode(value: Any, key: Any, *, copy: bool = False) -> Encoded:
    """Call this on the user's thread, where tensors on a device are ready to be copied."""
    packed_key = None if key is None else pack_key(key)
    size_bytes, footer_bytes, views = values.flatten(value)
    if size_bytes < OUTPUT_BYTES:
        views = [memoryview(b"".join(views))] if copy else list(views)
    return Encoded(packed_key, size_bytes, footer_bytes, views)


class Grouper:
    """This class encodes the values of `put_many`, and yields those that share an output.

    An iterator may wait for the trainer, so what it has yielded goes out without waiting for more.
    """

    def __init__(self, items: Iterable[Any], keys: Iterable[Any] | None) -> None:
        if isinstance(keys, str | bytes):
            raise TypeError("keys must have one key for each value, and cannot be a single key")
        if isinstance(items, Sized) and isinstance(keys, Sized) and len(items) != len(keys):
            raise ValueError(f"there are {len(items)} values, but {len(keys)} keys")
        self._items, self._keys = items, keys
        self._is_lazy = not isinstance(items, Sequence)  # so it may wait, and reuse its memory
        self._encoded = self._encode_all()
        self._ready = deque[Encoded]()
        self._is_stopped = False

    async def groups(self, thread: UserThread) -> AsyncGenerator[list[Encoded]]:
        has_more = True
        while has_more:
            filling = start_ahead(thread.run(self._fill))
            try:
                while not filling.done():
                    await asyncio.wait([filling], timeout=TICK_S if self._is_lazy else None)
                    if not filling.done() and (group := self._take()):
                        yield group
            except BaseException:
                self._is_stopped = True
                abandon([filling])
                raise
            has_more = filling.result()
            while group := self._take():
                yield group

    def _encode_all(self) -> Iterator[Encoded]:
        keys = itertools.repeat(None) if self._keys is None else iter(self._keys)
        for value in self._items:
            if (key := next(keys, _ABSENT)) is _ABSENT:
                raise ValueError("there are more values than keys")
            yield encode(value, key, copy=self._is_lazy)
        if self._keys is not None and next(keys, _ABSENT) is not _ABSENT:
            raise ValueError("there are more keys than values")

    def _fill(self) -> bool:
        """Encode the items of one output, and tell whether there may be more."""
        size_bytes = 0
        for count, item in enumerate(self._encoded, 1):
            self._ready.append(item)
            size_bytes += item.size_bytes
            if size_bytes >= OUTPUT_BYTES or count == MAX_OFFERED_ITEMS or self._is_stopped:
                return True
        return False

    def _take(self) -> list[Encoded]:
        """A large item can only be the last, and gets an output of its own."""
        group = [self._ready.popleft() for _ in range(len(self._ready))]
        if len(group) > 1 and group[-1].size_bytes >= OUTPUT_BYTES:
            self._ready.append(group.pop())
        return group
