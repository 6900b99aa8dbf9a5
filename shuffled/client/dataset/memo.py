"""Notes that spare work, such as the digests of files. To lose one costs only time."""

import itertools
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, TypeVar

from shuffled.base.deadline import Deadline
from shuffled.base.tasks import in_thread, together
from shuffled.client.core.session import Session
from shuffled.protocol.codec import Reply, Request
from shuffled.protocol.kinds.dataset import MAX_NOTE_BYTES, Recall, Remember

if TYPE_CHECKING:
    from shuffled.sources.cache import Cache

T = TypeVar("T")

_PAGE = 4096  # One request asks for so many notes.
_AT_ONCE = 8  # So many threads read or write a cache.


class Memo:
    """This keeps notes in the registry's memory, and in the cache if there is one."""

    def __init__(
        self, session: Session, cache: "Cache | None", doing: str, timeout: float | None
    ) -> None:
        self._session = session
        self._namespace = session.options.namespace
        self._cache = cache
        self._doing, self._timeout = doing, timeout

    def deadline(self) -> Deadline:
        return self._session.deadline(self._doing, self._timeout)

    async def _call(self, request: Request[Reply]) -> Reply:
        return await self._session.registry.call(request, self.deadline())

    async def get(self, key: bytes, group: str | None = None) -> bytes | None:
        """With `group`, the note is also looked for in that group of the cache."""
        return (await self.get_many([key], group)).get(key)

    async def get_many(self, keys: Iterable[bytes], group: str | None) -> dict[bytes, bytes]:
        found: dict[bytes, bytes] = {}
        keys = iter(keys)
        while page := list(itertools.islice(keys, _PAGE)):
            if group and self._cache:
                reads = (in_thread(_read, self._cache, group, some) for some in _parts(page))
                for some_notes in await together(reads):
                    found |= some_notes
            if page := [key for key in page if key not in found]:
                notes = zip(page, await self._call(Recall(self._namespace, page)), strict=True)
                await self._put_in_cache(new := {k: v for k, v in notes if v is not None}, group)
                found |= new
        return found

    async def put(self, notes: Mapping[bytes, bytes], group: str | None = None) -> None:
        if small := [pair for pair in notes.items() if len(pair[1]) <= MAX_NOTE_BYTES]:
            await self._call(Remember(self._namespace, small))
        await self._put_in_cache(notes, group)

    async def _put_in_cache(self, notes: Mapping[bytes, bytes], group: str | None) -> None:
        if group and self._cache:
            parts = _parts(list(notes.items()))
            await together(in_thread(_write, self._cache, group, some) for some in parts)

    async def agree(self, key: bytes, note: bytes) -> bytes:
        """Leave a note in the registry unless another was there first, and return the first."""
        if len(note) > MAX_NOTE_BYTES:
            return note
        [first] = await self._call(Remember(self._namespace, [(key, note)], keeps_first=True))
        return first


def _parts(items: list[T]) -> list[list[T]]:
    return [items[start::_AT_ONCE] for start in range(min(len(items), _AT_ONCE))]


def _read(cache: "Cache", group: str, keys: list[bytes]) -> dict[bytes, bytes]:
    return {key: bytes(note) for key in keys if (note := cache.get(group, key)) is not None}


def _write(cache: "Cache", group: str, notes: list[tuple[bytes, bytes]]) -> None:
    for key, note in notes:
        cache.put(group, key, note)
