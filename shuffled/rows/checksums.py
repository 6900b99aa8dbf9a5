"""Checksums that a writer makes once, and against which a reader can verify any range of bytes.

The checksum of some bytes is a sum: each 32-bit word times a factor that depends on its position in
the output, modulo 2**64. So the checksums of parts add up to that of the whole. A segment stores
the sum of each of its pages behind its data. The checksum of any range follows from those, by
taking away the few bytes that share a page with it.

Each stored sum also has the id of its copy added. Memory that has gone to another copy therefore
fails the check, although it is intact.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from shuffled.protocol.frames import Buffer
from shuffled.rows.kernels import PAGE_BYTES, kernels
from shuffled.rows.kernels.types import Words
from shuffled.rows.ranges import Bytes, Extents, Ints
from shuffled.rows.scatter import Scatter, Target

SUM_BYTES = 8
SEGMENT = struct.Struct("<4q")
_NOWHERE = np.empty(0, np.uint8)


def page_count(start: int, size_bytes: int) -> int:
    return -(-(start + size_bytes) // PAGE_BYTES) - start // PAGE_BYTES


def sums_offset(size_bytes: int) -> int:
    """Return where the sums of a segment begin."""
    return size_bytes + -size_bytes % SUM_BYTES


def stored_bytes(start: int, size_bytes: int) -> int:
    """Return the size, with its sums, of a segment that begins at `start` in its output."""
    return sums_offset(size_bytes) + SUM_BYTES * page_count(start, size_bytes)


class PageSums(NamedTuple):
    """These are the stored sums of a segment that begins at `start` in its output."""

    start: int
    sums: Words

    @classmethod
    def within(cls, stored: Bytes, start: int, size_bytes: int) -> Self:
        return cls(start, stored[sums_offset(size_bytes) :].view(np.uint64))

    @classmethod
    def blank(cls, start: int, size_bytes: int, copy_id: int = 0) -> Self:
        return cls(start, np.full(page_count(start, size_bytes), copy_id, np.uint64))

    def add(self, offset: int, views: Iterable[Buffer], copy: Bytes = _NOWHERE) -> int:
        """Take in the bytes from `offset` in the segment on, and return their checksum.

        On the way, they can be copied to the start of `copy`.
        """
        position, total, totals = self.start + offset, 0, np.empty(2, np.uint64)
        for view in views:
            sums = self.sums[position // PAGE_BYTES - self.start // PAGE_BYTES :]
            data = np.frombuffer(view, np.uint8)
            kernels.sum_pages(totals, data, sums, copy[: len(data)], position)
            position, total, copy = position + len(data), total + totals.item(0), copy[len(data) :]
        return total % 2**64

    def include(self, other: "PageSums") -> None:
        """Add the sums of some bytes of this segment, which were taken apart from it."""
        first = other.start // PAGE_BYTES - self.start // PAGE_BYTES
        self.sums[first : first + len(other.sums)] += other.sums


def of_views(position: int, views: Sequence[Buffer]) -> int:
    """Return the checksum of bytes that lie at `position` in their output."""
    sums = np.empty(page_count(position, sum(map(len, views))), np.uint64)
    return PageSums(position, sums).add(0, views)


def of_extents(data: Bytes, at: Ints, extents: Extents, into: Target = _NOWHERE) -> int:
    """Return the checksum of extents whose bytes lie at `at` in `data`.

    On the way, they can be copied to their targets in `into`.
    """
    totals, (buffer, scatter) = np.empty(2, np.uint64), _arguments(into)
    summed = data, at, extents.offset, extents.length
    kernels.sum_ranges(totals, *summed, buffer, extents.target, *scatter)
    return totals.item(0)


def _arguments(into: Target) -> tuple[Bytes, Sequence[Ints | Bytes]]:
    if isinstance(into, Scatter):
        return _NOWHERE, (into.places, into.starts, into.strides, *into.lanes)
    return into, ()


def describe_segment(copy_id: int, start: int, size_bytes: int, base: int) -> bytes:
    """Describe a segment whose data and sums lie at `base` in memory, or in the file `~base`."""
    return SEGMENT.pack(copy_id, start, size_bytes, base)


class StoredSegments:
    """This reads and verifies segments in one block of memory and in one folder's files.

    The extents for them have copy ids as their `output`. With a folder, calls wait for the disk.
    """

    def __init__(self, memory: Bytes, descriptions: Iterable[Buffer], folder: bytes = b"") -> None:
        """The descriptions are in the order of the copies' ids, and then of their bytes."""
        self._memory = memory
        self._folder = folder
        self._table = np.frombuffer(b"".join(descriptions), np.uint8).reshape(-1, SEGMENT.size)

    def checksum(self, extents: Extents, into: Bytes = _NOWHERE) -> int:
        """Return the checksum that the extents were written with, without reading all bytes.

        On the way, they can be copied to their targets in `into`, unverified.
        """
        return self._read(extents, into, verify=False)[1]

    def copy(self, extents: Extents, into: Target) -> int | None:
        """Copy the extents to their targets. Return their checksum, or None if they fail it."""
        copied, stored = self._read(extents, into)
        return stored if copied == stored else None

    def _read(self, at: Extents, into: Target, verify: bool = True) -> list[int]:
        totals, stored = np.empty(2, np.uint64), (self._memory, self._folder, self._table)
        wanted, (buffer, scatter) = (at.output, at.offset, at.length), _arguments(into)
        kernels.read_stored(totals, buffer, at.target, *stored, *wanted, verify, *scatter)
        return totals.tolist()
