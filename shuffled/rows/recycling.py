"""Large blocks of memory, which are used again once their last view has been dropped.

The kernel clears each fresh page, which takes longer than to fill it. So a block that is dropped
stays mapped as a *spare*. Spares do no harm, for these reasons:

- Beyond a slack, the kernel may take their pages, so they do not bring a cgroup to its limit.
- They make way for new blocks, so all blocks exceed the most that were in use only by that slack.
- They are unmapped after some idle seconds.

No lock guards the spares. Each change to them is one call of a list, and so is atomic.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import threading
import time
import tracemalloc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.base.units import MIB

MIN_RECYCLED_BYTES = 1 * MIB
SLACK_BYTES = 8 * MIB
KEEP_SPARES_S = 10.0
MAX_BLOCKS = 4096  # A process may have only so many mappings.
# These engines judge a worker by its RSS, in which spares count. Beside them, few blocks are made.
_RSS_WATCHERS = ("distributed.worker", "pyspark")
_MAX_WATCHED_BYTES = 64 * MIB
_HUGE_PAGE_BYTES = 2 * MIB
_LOOKS = 10  # A spare is unmapped once it has been found idle so many times.

_MADV_FREE = 8 if sys.platform == "linux" else 5  # Some builds of Python lack the name.
_madvise = ctypes.PyDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class Addresses:
    """This shows NumPy a range of addresses, and keeps their owner alive."""

    def __init__(self, address: int, size_bytes: int, owner: object) -> None:
        self._owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size_bytes,),
            "typestr": "|u1",
        }


class _Block:
    """A block is a private mapping. It is unmapped when nothing refers to it any more."""

    def __init__(self, size_bytes: int, *, is_offered: bool) -> None:
        """If the block `is_offered`, the kernel may take its pages whenever it is a spare."""
        self.size_bytes = size_bytes + -size_bytes % mmap.PAGESIZE
        self._offered_bytes = self.size_bytes if is_offered else 0
        skip = _HUGE_PAGE_BYTES if size_bytes >= _HUGE_PAGE_BYTES else 0
        self._mapping = mmap.mmap(-1, self.size_bytes + skip, mmap.MAP_PRIVATE)
        self.address: int = np.frombuffer(self._mapping, np.uint8).ctypes.data
        if skip and hasattr(mmap, "MADV_HUGEPAGE"):
            self.address += -self.address % skip
            _madvise(self.address, self.size_bytes, mmap.MADV_HUGEPAGE)
        self.idle_looks = 0
        self.watch: weakref.ref[Addresses] | None = None

    def lend(self, size_bytes: int, give_back: Callable[["_Block"], None]) -> NDArray[np.uint8]:
        """Return the start of the block, and call `give_back` once no view of that is left.

        The callback runs no Python code, in which a KeyboardInterrupt would be lost. It advances
        an iterator whose only step makes both calls.
        """
        offer = map(_madvise, [self.address], [self._offered_bytes], [_MADV_FREE])
        calls: Any = zip(offer, map(give_back, [self]), strict=False)
        addresses = Addresses(self.address, size_bytes, self)
        self.idle_looks, self.watch = 0, weakref.ref(addresses, functools.partial(next, calls))
        return np.asarray(addresses)


class Pool:
    """The pool lends blocks. For as long as it has any, a thread unmaps the idle ones."""

    def __init__(self) -> None:
        self._blocks: set[_Block] = set()
        self._spares: list[_Block] = []  # The one that was dropped last comes last.
        self._sweeping = threading.Lock()

    def take(self, size_bytes: int) -> NDArray[np.uint8] | None:
        """Return uncleared memory, or None if the caller should ask the heap instead."""
        if size_bytes < MIN_RECYCLED_BYTES or tracemalloc.is_tracing():  # It sees only the heap.
            return None
        block = self._reuse(size_bytes) or self._add(size_bytes)
        return block.lend(size_bytes, self._spares.append) if block else None

    def forget(self) -> None:
        """Unmap the spares, and the other blocks when they are dropped. This is for a fork."""
        for block in self._blocks:
            block.watch = None
        self._blocks, self._spares, self._sweeping = set(), [], threading.Lock()

    def _reuse(self, size_bytes: int) -> _Block | None:
        for block in self._spares[::-1]:
            if size_bytes <= block.size_bytes <= size_bytes * 5 // 4 and self._claim(block):
                return block
        return None

    def _add(self, size_bytes: int) -> _Block | None:
        size_bytes += size_bytes // 32  # The next request may be a little larger.
        self._unmap_oldest(min(size_bytes, _total_bytes(self._spares) - SLACK_BYTES))
        total_bytes = size_bytes + _total_bytes(self._blocks)
        is_watched = any(name in sys.modules for name in _RSS_WATCHERS)
        if len(self._blocks) >= MAX_BLOCKS or (is_watched and total_bytes > _MAX_WATCHED_BYTES):
            return None
        try:
            self._blocks.add(block := _Block(size_bytes, is_offered=total_bytes > SLACK_BYTES))
        except (OSError, OverflowError):
            self._unmap_oldest(sys.maxsize)
            return None
        if self._sweeping.acquire(blocking=False):
            try:
                threading.Thread(target=self._sweep, name="spare memory", daemon=True).start()
            except RuntimeError:
                self._sweeping.release()
                self._blocks.discard(block)
                return None
        return block

    def _claim(self, block: _Block) -> bool:
        with contextlib.suppress(ValueError):  # Another thread was first.
            self._spares.remove(block)
            return True
        return False

    def _unmap_oldest(self, size_bytes: int) -> None:
        for block in self._spares[:]:
            if size_bytes > 0 and self._claim(block):
                self._blocks.discard(block)
                size_bytes -= block.size_bytes

    def _sweep(self) -> None:
        while True:
            time.sleep(KEEP_SPARES_S / _LOOKS)
            self._unmap_idle()
            if not self._blocks:
                self._sweeping.release()
                if not (self._blocks and self._sweeping.acquire(blocking=False)):
                    return

    def _unmap_idle(self) -> None:
        for block in self._spares[:]:
            block.idle_looks += 1
            if block.idle_looks >= _LOOKS and self._claim(block):
                self._blocks.discard(block)


def _total_bytes(blocks: list[_Block] | set[_Block]) -> int:
    return sum(block.size_bytes for block in blocks.copy())


_pool = Pool()
take = _pool.take
os.register_at_fork(after_in_child=_pool.forget)
