"""Which pages of the arena take up memory, within --memory.

A page is charged to the cgroup that touches it first, so the node touches each before it lends it.
That costs more than filling the page, so freed pages are kept for the next segment.
"""

import asyncio
import mmap
import time
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shuffled.base.tasks import Background, in_thread
from shuffled.base.units import MIB
from shuffled.net.shared_memory import HUGE_PAGE_BYTES, NodeMemory

IDLE_S = 60.0  # Free pages go back to the system after this long without a write or a release.
# To make room, this many free pages go back at once, which spares the next segments a search.
_RELEASE_PAGES = 64 * MIB // mmap.PAGESIZE
_PER_HUGE_PAGE = HUGE_PAGE_BYTES // mmap.PAGESIZE


class Pages:
    """This class makes the pages of segments resident, and releases others to stay in a limit."""

    def __init__(self, arena: NodeMemory, limit_bytes: int) -> None:
        self._arena = arena
        self._most = -(-limit_bytes // mmap.PAGESIZE)
        self._count = 0  # So many are resident.
        self._is_resident = np.zeros(len(arena.data) // mmap.PAGESIZE, np.bool_)
        self._segments = np.zeros(len(self._is_resident), np.uint16)  # So many use each page.
        self._may_have_spares = False
        self._seeks_strays = False  # A search for them waits for its turn.
        self._can_release = True  # Not every sandbox can.
        # Only tasks of `_background` hold this, so no thread goes on after its holder is cancelled.
        self._changing = asyncio.Lock()
        self._background = Background()
        self._idle_timer: asyncio.TimerHandle | None = None
        self._idle_at = 0.0

    async def claim(self, start: int, end: int) -> bool:
        """Tell whether a range could be made resident. In any case, `unclaim` must follow."""
        self._segments[pages := _pages(start, end)] += 1
        self._restart_idle_timer()
        if 0 in self._is_resident.data[pages].tobytes() and not await asyncio.shield(
            self._background.start(self._provide(pages))
        ):
            return False
        if end - start >= HUGE_PAGE_BYTES and not len(self._background):
            # A large segment is usually followed by another, whose pages are prepared meanwhile.
            ahead = _pages(end, 2 * end - start)
            if 0 < self._missing(ahead) <= self._most - self._count:
                self._background.start(self._provide(ahead))
        return True

    def unclaim(self, start: int, end: int) -> None:
        self._segments[_pages(start, end)] -= 1
        self._may_have_spares = True
        self._restart_idle_timer()

    def release_strays(self) -> None:
        """Release what a client has made resident, by reading where a copy used to be."""
        # While other work goes on, the count of pages tells nothing.
        may_have_strays = len(self._background) or self._has_strays()
        if may_have_strays and self._can_release and not self._seeks_strays:
            self._seeks_strays = True
            self._background.start(self._release_strays())

    async def close(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        try:
            await self._background.wait()  # A thread would go on making pages resident.
        finally:
            await self._background.close()

    def _missing(self, pages: slice) -> int:
        return int(np.count_nonzero(~self._is_resident[pages]))

    async def _provide(self, pages: slice) -> bool:
        async with self._changing:
            if not (missing := self._missing(pages)):
                return True
            if self._count + missing > self._most:
                await self._release_spares(max(missing, _RELEASE_PAGES))
            huge = slice(
                pages.start - pages.start % _PER_HUGE_PAGE,
                pages.stop + -pages.stop % _PER_HUGE_PAGE,
            )
            for each in (huge, pages):
                if self._count + (missing := self._missing(each)) <= self._most:
                    stop = min(each.stop, len(self._is_resident))
                    self._count += missing
                    await in_thread(
                        self._arena.prepare, each.start * mmap.PAGESIZE, stop * mmap.PAGESIZE
                    )
                    self._is_resident[each] = self._may_have_spares = True
                    return True
            return False

    async def _release_spares(self, most: int) -> None:
        """Release the highest pages that no segment uses."""
        if not (self._can_release and self._may_have_spares):
            return
        runs, left = [], most
        for start, stop in reversed(list(_runs(self._is_resident & (self._segments == 0)))):
            if left > 0:
                runs.append((max(start, stop - left), stop))
                left -= stop - start
        self._may_have_spares = left <= 0
        for start, stop in runs:  # From here on, a claim of them waits.
            self._is_resident[start:stop] = False
        for (start, stop), is_released in zip(runs, await self._release(runs), strict=True):
            self._is_resident[start:stop] = not is_released
            self._count -= (stop - start) * is_released
            self._can_release &= is_released

    async def _release(self, runs: list[tuple[int, int]]) -> list[bool]:
        def release() -> list[bool]:
            size = mmap.PAGESIZE
            return [self._arena.release(start * size, stop * size) for start, stop in runs]

        return await in_thread(release)

    def _has_strays(self) -> bool:
        return self._arena.shared_bytes() > self._count * mmap.PAGESIZE

    async def _release_strays(self) -> None:
        async with self._changing:
            self._seeks_strays = False
            if self._has_strays():
                self._can_release &= all(await self._release(list(_runs(~self._is_resident))))

    async def _release_all_spares(self) -> None:
        async with self._changing:
            await self._release_spares(self._count)

    def _restart_idle_timer(self) -> None:
        """A new timer for each segment would cost a small write a few percent."""
        self._idle_at = time.monotonic() + IDLE_S
        if self._idle_timer is None:
            self._check_idle()

    def _check_idle(self) -> None:
        self._idle_timer = None
        if (left_s := self._idle_at - time.monotonic()) > 0:
            self._idle_timer = asyncio.get_running_loop().call_later(left_s, self._check_idle)
        else:
            self._background.start(self._release_all_spares())


def _pages(start: int, end: int) -> slice:
    return slice(start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE))


def _runs(flags: NDArray[np.bool_]) -> Iterator[tuple[int, int]]:
    """Yield where each run of true flags starts and stops."""
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return zip(edges[::2], edges[1::2], strict=True)
