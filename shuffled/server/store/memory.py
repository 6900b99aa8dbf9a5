"""The tier in the node's memory: one arena, which the clients on its host can map too.

The first use of a page costs more than filling it, so freed pages are kept for the next segment.
"""

import asyncio
import bisect
import logging
import resource
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from shuffled.base.tasks import Background, in_thread
from shuffled.base.units import format_size
from shuffled.net.shared_memory import HUGE_PAGE_BYTES, NodeMemory
from shuffled.rows import checksums
from shuffled.rows.checksums import PageSums
from shuffled.rows.ranges import ALIGNMENT
from shuffled.server.store.tier import MappedSegment, Tier

log = logging.getLogger("shuffled")

IDLE_S = 60.0  # Free pages go back to the system after this long without a write or a release.
# Each segment also counts as this much, so that tiny ones are bounded too.
_BOOKKEEPING_BYTES = 1024


class FreeList:
    """This lists the holes of an arena, and allocates from the lowest that fits.

    The pages in use therefore tend to be those that were used before.
    """

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._holes = [(0, size_bytes)]  # They are sorted, and no two touch.

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._holes)

    @property
    def top(self) -> int:
        """The highest range in use ends here."""
        is_free_above = self._holes and self._holes[-1][1] == self._size_bytes
        return self._holes[-1][0] if is_free_above else self._size_bytes

    def take(self, size_bytes: int) -> int | None:
        for place, (start, end) in enumerate(self._holes):
            if start + size_bytes <= end:
                rest = [(start + size_bytes, end)] if start + size_bytes < end else []
                self._holes[place : place + 1] = rest
                return start
        return None

    def give_back(self, start: int, size_bytes: int) -> tuple[int, int]:
        """Free a range, and return the hole that it is now part of."""
        holes, end = self._holes, start + size_bytes
        first = stop = bisect.bisect(holes, (start, end))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if stop < len(holes) and holes[stop][0] == end:
            end = holes[stop][1]
            stop += 1
        holes[first:stop] = [(start, end)]
        return start, end


class MemoryTier(Tier):
    """This tier keeps segments in one arena of memory, within --memory.

    The arena has twice the limit, so that a segment finds a hole even among scattered ones.

    While any segment lies beyond the limit, free pages are not kept. The arena therefore never
    takes up more memory than the limit.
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
        pages = -(-limit_bytes // HUGE_PAGE_BYTES)
        self._kept_bytes = pages * HUGE_PAGE_BYTES
        self.arena = NodeMemory(2 * self._kept_bytes + HUGE_PAGE_BYTES, shared=shared)
        self._holes = FreeList(len(self.arena.data))
        self._is_prepared = np.zeros(pages, np.bool_)
        self._preparing = asyncio.Lock()
        self._background = Background()
        self._idle_timer: asyncio.TimerHandle | None = None

    async def allocate(self, copy_id: int, start: int, size_bytes: int) -> MappedSegment | None:
        allocated_bytes, was_compact = _allocated_bytes(start, size_bytes), self._is_compact
        if not self.has_room(allocated_bytes + _BOOKKEEPING_BYTES):
            return None
        if (base := self._holes.take(allocated_bytes)) is None:
            return None
        self.account(allocated_bytes + _BOOKKEEPING_BYTES)
        stored = self.arena.data[base : base + checksums.stored_bytes(start, size_bytes)]
        sums = PageSums.within(stored, start, size_bytes)
        segment = MappedSegment(
            self, copy_id, start, size_bytes, sums, base, stored[:size_bytes].data
        )
        if self._is_compact:
            await self._prepare_for(segment, allocated_bytes)
        elif was_compact:
            self._release(self._holes)
        sums.sums[:] = copy_id
        self._restart_idle_timer()
        return segment

    def free(self, segments: Sequence[MappedSegment]) -> None:
        was_compact = self._is_compact
        for segment in segments:
            segment.sums.sums[:] = 0  # A client that remembers the place then has to ask again.
            allocated_bytes = _allocated_bytes(segment.start, segment.size_bytes)
            hole = self._holes.give_back(segment.base, allocated_bytes)
            self.account(-allocated_bytes - _BOOKKEEPING_BYTES)
            if not was_compact:
                self._release([hole])
        self._restart_idle_timer()

    async def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        await self._background.close()
        self.arena.close()

    @property
    def _is_compact(self) -> bool:
        return self._holes.top <= self._kept_bytes

    async def _prepare_for(self, segment: MappedSegment, allocated_bytes: int) -> None:
        """Prepare the pages of a segment.

        A large segment is usually followed by another, whose pages are prepared meanwhile.
        """
        end = segment.base + allocated_bytes
        try:
            await self._prepare(segment.base, end)
        except BaseException:
            self.free([segment])
            raise
        if allocated_bytes >= HUGE_PAGE_BYTES and not len(self._background):
            self._background.start(self._prepare(end, end + allocated_bytes))

    async def _prepare(self, start: int, end: int) -> None:
        first = start // HUGE_PAGE_BYTES
        if (is_prepared := self._is_prepared[first : -(-end // HUGE_PAGE_BYTES)]).all():
            return
        async with self._preparing:
            if len(fresh := first + np.flatnonzero(~is_prepared)) and self._is_compact:
                start, end = fresh.item(0) * HUGE_PAGE_BYTES, (fresh.item(-1) + 1) * HUGE_PAGE_BYTES
                await in_thread(self.arena.prepare, start, end)
                is_prepared[:] = True

    def _restart_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        loop = asyncio.get_running_loop()
        self._idle_timer = loop.call_later(IDLE_S, self._release, self._holes)

    def _release(self, holes: Iterable[tuple[int, int]]) -> None:
        for start, end in holes:
            self.arena.release(start, end)
            self._is_prepared[start // HUGE_PAGE_BYTES : -(-end // HUGE_PAGE_BYTES)] = False


def _allocated_bytes(start: int, size_bytes: int) -> int:
    stored_bytes = checksums.stored_bytes(start, size_bytes)
    return stored_bytes + -stored_bytes % ALIGNMENT
