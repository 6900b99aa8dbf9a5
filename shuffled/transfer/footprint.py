"""How much of the nodes' memory shows in a client's RSS, by which engines judge their workers.

A page counts from the client's first touch until the client unmaps it, although the node pays for
it. Unmapping loses no data, and costs a fault at the next touch.
"""

import asyncio
import itertools
import os
import sys
from collections.abc import Iterator

import numpy as np

from shuffled.base import early
from shuffled.base.units import KIB, MIB
from shuffled.net import shared_memory
from shuffled.net.shared_memory import HUGE_PAGE_BYTES
from shuffled.rows.ranges import Bytes, Extents, offsets_of

MAX_TOUCHED_BYTES = 64 * MIB
KEEP_PAGES_S = 1.0  # A client unmaps all pages after one or two pauses of this length.
# For shorter extents, such as rows at random, a fault each would cost more than the read.
_SHORT_BYTES = 32 * KIB


class Footprint:
    """This class unmaps the pages that a client has touched, before they pile up."""

    def __init__(self) -> None:
        self._touched: dict[int, Bytes] = {}  # These are the mappings, by their `id`.
        self._touched_bytes = 0
        self._pid = os.getpid()
        self._is_in_use = False
        self._timer: asyncio.TimerHandle | None = None

    def use(self) -> None:
        """Call this on the event loop or in the early part of a call, after a read or write."""
        self._is_in_use = True
        if self._timer is None and (loop := early.loop()):
            loop.call_soon_threadsafe(self.use)
        elif self._timer is None:
            self._on_timer()

    def add(self, memory: Bytes, size_bytes: int) -> None:
        """Count the pages that have just been touched. Any thread may call this."""
        self._touched[id(memory)] = memory
        self._touched_bytes += size_bytes
        if self._touched_bytes >= MAX_TOUCHED_BYTES:
            self.clear()

    def clear(self) -> None:
        touched, self._touched, self._touched_bytes = self._touched, {}, 0
        if os.getpid() == self._pid:  # In a fork, something else may be at those addresses.
            for memory in list(touched.values()):
                shared_memory.unmap_pages(memory)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        self.clear()

    def _on_timer(self) -> None:
        if self._is_in_use:
            self._is_in_use = False
            self._timer = asyncio.get_running_loop().call_later(KEEP_PAGES_S, self._on_timer)
        else:
            self.close()


def steps(extents: Extents, places: bytes) -> Iterator[tuple[Extents, int]]:
    """Cut a read into steps, each with the bytes of the pages that it counts as touching.

    `places` describes the segments. The pages of many short extents stay mapped until a pause,
    unless Dask may be watching the RSS.
    """
    count, size_bytes = len(extents), extents.size_bytes
    if count == 1:
        yield extents, size_bytes + HUGE_PAGE_BYTES
    elif size_bytes < count * _SHORT_BYTES and "distributed.worker" not in sys.modules:
        yield extents, 0
    else:
        # This is an estimate, by which a copy's other segments follow its first.
        copy_ids, _, _, bases = np.frombuffer(places, "<i8").reshape(-1, 4).T
        page = (bases[copy_ids.searchsorted(extents.output)] + extents.offset) // HUGE_PAGE_BYTES
        is_new = np.append(True, page[1:] != page[:-1])
        touched = offsets_of(extents.length + is_new * HUGE_PAGE_BYTES)
        cuts = np.flatnonzero(np.diff(touched[:-1] // MAX_TOUCHED_BYTES)) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), count]):
            yield extents[start:stop], touched.item(stop) - touched.item(start)
