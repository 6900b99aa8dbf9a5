"""The tier in the node's memory: one arena, which the clients on its host can map too."""

import asyncio
import bisect
import logging
import mmap
import resource
from collections.abc import Sequence

from shuffled.base.units import format_size
from shuffled.net.shared_memory import HUGE_PAGE_BYTES, NodeMemory
from shuffled.rows import checksums
from shuffled.rows.checksums import PageSums
from shuffled.rows.ranges import ALIGNMENT
from shuffled.server.store.pages import Pages
from shuffled.server.store.tier import MappedSegment, Tier

log = logging.getLogger("shuffled")

# Each segment also counts as this much, so that tiny ones are bounded too.
_BOOKKEEPING_BYTES = 1024


class FreeList:
    """This lists the holes of an arena, and allocates from the smallest that fits.

    The pages in use therefore tend to be those that were used before.
    """

    def __init__(self, size_bytes: int) -> None:
        self._holes: list[tuple[int, int]] = []  # Each has a size and a start. No two touch.
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        self._add(0, size_bytes)

    def take(self, size_bytes: int) -> int | None:
        if (place := bisect.bisect_left(self._holes, (size_bytes, 0))) == len(self._holes):
            return None
        hole_bytes, start = self._holes[place]
        self._remove(start, start + hole_bytes)
        if hole_bytes > size_bytes:
            self._add(start + size_bytes, start + hole_bytes)
        return start

    def give_back(self, start: int, end: int) -> None:
        if (before := self._start_of.get(start)) is not None:
            self._remove(before, start)
            start = before
        if (after := self._end_of.get(end)) is not None:
            self._remove(end, after)
            end = after
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._holes, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int, end: int) -> None:
        del self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        del self._end_of[start], self._start_of[end]


class MemoryTier(Tier):
    """This tier keeps segments in one arena of memory, within --memory.

    The arena has addresses for twice the limit, so that a segment finds a hole even among scattered
    ones. Its resident pages stay within the limit.
    """

    def __init__(self, limit_bytes: int, changed: asyncio.Event, *, shared: bool) -> None:
        super().__init__(limit_bytes, changed)
        most_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
        if most_bytes != resource.RLIM_INFINITY and 2 * limit_bytes > most_bytes // 2:
            log.warning(
                "this process may map only %s (ulimit -v), so data spills to disk before --memory "
                "is full",
                format_size(most_bytes),
            )
            limit_bytes = self.limit_bytes = most_bytes // 4
        span_bytes = 2 * (limit_bytes + -limit_bytes % HUGE_PAGE_BYTES) + HUGE_PAGE_BYTES
        self.arena = NodeMemory(span_bytes, shared=shared)
        self.pages = Pages(self.arena, limit_bytes)
        self.is_closed = False  # Its segments have then lost their data.
        self._holes = FreeList(span_bytes)

    async def allocate(self, copy_id: int, start: int, size_bytes: int) -> MappedSegment | None:
        allocated_bytes = _allocated_bytes(start, size_bytes)
        if self.is_closed or not self.has_room(allocated_bytes + _BOOKKEEPING_BYTES):
            return None
        if (base := self._holes.take(allocated_bytes)) is None:
            return None
        self.account(allocated_bytes + _BOOKKEEPING_BYTES)
        is_resident = False
        try:
            is_resident = await self.pages.claim(base, base + allocated_bytes)
        finally:
            if not is_resident:
                self._give_back(base, allocated_bytes)
        if not is_resident:
            return None
        segment = self._segment(copy_id, start, size_bytes, base)
        segment.sums.sums[:] = copy_id
        return segment

    def narrow(self, lent: MappedSegment, copy_id: int, size_bytes: int) -> MappedSegment:
        """Keep the front of a segment, which a client has filled as a shorter one of this copy."""
        end = lent.base + _allocated_bytes(lent.start, size_bytes)
        lent_end = lent.base + _allocated_bytes(lent.start, lent.size_bytes)
        if end < lent_end:
            self._holes.give_back(end, lent_end)
            self.pages.unclaim(end + -end % mmap.PAGESIZE, lent_end)
            self.account(end - lent_end)
        return self._segment(copy_id, lent.start, size_bytes, lent.base)

    def _segment(self, copy_id: int, start: int, size_bytes: int, base: int) -> MappedSegment:
        stored = self.arena.data[base : base + checksums.stored_bytes(start, size_bytes)]
        sums = PageSums.within(stored, start, size_bytes)
        return MappedSegment(self, copy_id, start, size_bytes, sums, base, stored[:size_bytes].data)

    def free(self, segments: Sequence[MappedSegment]) -> None:
        for segment in segments:
            if not self.is_closed:  # A client that remembers the place then has to ask again.
                segment.sums.sums[:] = 0
            self._give_back(segment.base, _allocated_bytes(segment.start, segment.size_bytes))

    def _give_back(self, base: int, allocated_bytes: int) -> None:
        self._holes.give_back(base, base + allocated_bytes)
        self.pages.unclaim(base, base + allocated_bytes)
        self.account(-allocated_bytes - _BOOKKEEPING_BYTES)

    async def close(self) -> None:
        self.is_closed = True
        try:
            await self.pages.close()
        finally:
            self.arena.close()


def _allocated_bytes(start: int, size_bytes: int) -> int:
    stored_bytes = checksums.stored_bytes(start, size_bytes)
    return stored_bytes + -stored_bytes % ALIGNMENT
