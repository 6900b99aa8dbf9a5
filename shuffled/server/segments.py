"""The two places for a segment of a copy: memory, and a file with a checksum for each page."""

import contextlib
import errno
import io
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from shuffled import config
from shuffled.config import DISK_PAGE_BYTES, KIB

_SUM = np.dtype("<u8")
_MAP_FROM_BYTES = 128 * KIB
_HUGE_PAGE_BYTES = 2048 * KIB
_READ_SPAN_BYTES = config.CHUNK_BYTES


class MemorySegment:
    def __init__(self, size_bytes: int) -> None:
        self.size_bytes = size_bytes
        if size_bytes < _MAP_FROM_BYTES:
            self.view = memoryview(bytearray(size_bytes))
            return
        # Unlike the allocator's heap, a mapping goes back to the system when it is dropped.
        if size_bytes < _HUGE_PAGE_BYTES:
            memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0))
        else:  # Linux aligns only whole huge pages. The rest of the last one is never touched.
            memory = mmap.mmap(-1, size_bytes + -size_bytes % _HUGE_PAGE_BYTES, mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE, 0, size_bytes - size_bytes % _HUGE_PAGE_BYTES)
        self.view = memoryview(memory)[:size_bytes]


class DiskFaultError(Exception):
    """A file does not hold what was written to it."""

    def __init__(self, segment: "DiskSegment", reason: str) -> None:
        super().__init__(reason)
        self.segment = segment


class DiskSegment:
    """The data, then the checksums of its pages. Its calls block."""

    def __init__(self, path: Path, copy_id: int, size_bytes: int) -> None:
        self.path = path
        self.copy_id = copy_id
        self.size_bytes = size_bytes

    @staticmethod
    def file_bytes(size_bytes: int) -> int:
        return size_bytes + -(-size_bytes // DISK_PAGE_BYTES) * _SUM.itemsize

    def _sums(self, offset: int, data: memoryview) -> bytes:
        # Seeded by its place, a page fails its check when it is intact but somewhere else.
        seed = self.copy_id + offset
        sums = [
            xxhash.xxh3_64_intdigest(data[at : at + DISK_PAGE_BYTES]) ^ (seed + at)
            for at in range(0, len(data), DISK_PAGE_BYTES)
        ]
        return np.array(sums, _SUM).tobytes()

    def _sums_at(self, offset: int) -> int:
        return self.size_bytes + offset // DISK_PAGE_BYTES * _SUM.itemsize

    def write(self, offset: int, data: memoryview) -> None:
        """`offset` is that of a page. Nothing is synced: the file dies with its incarnation."""
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            sums = memoryview(self._sums(offset, data))
            for at, left in ((offset, data), (self._sums_at(offset), sums)):
                while left:
                    written = os.pwrite(descriptor, left, at)
                    at, left = at + written, left[written:]
        finally:
            os.close(descriptor)

    def announce(self, pieces: Sequence[tuple[int, memoryview]]) -> None:
        """Have the disk begin on pieces, as it does many reads at once faster than one by one."""
        with contextlib.suppress(OSError, AttributeError), io.FileIO(self.path) as file:
            for offset, into in pieces:
                start, end = offset - offset % DISK_PAGE_BYTES, offset + len(into)
                size_bytes = end + -end % DISK_PAGE_BYTES - start
                os.posix_fadvise(file.fileno(), start, size_bytes, os.POSIX_FADV_WILLNEED)

    def read(self, pieces: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each view from its offset, verified. Pieces that lie close are read together."""
        try:
            with io.FileIO(self.path) as file:
                first = 0
                while first < len(pieces):
                    first += self._read_span(file.fileno(), pieces, first)
        except (FileNotFoundError, IsADirectoryError):
            raise DiskFaultError(self, "its spill file is gone from the disk") from None
        except OSError as error:
            if error.errno != errno.EIO:
                raise  # such as a lack of descriptors, which says nothing about the file
            raise DiskFaultError(self, f"its disk failed: {error.strerror}") from error

    def _read_span(
        self, descriptor: int, pieces: Sequence[tuple[int, memoryview]], first: int
    ) -> int:
        start = end = pieces[first][0] - pieces[first][0] % DISK_PAGE_BYTES
        last = first
        while last < len(pieces) and start <= pieces[last][0] <= end + DISK_PAGE_BYTES:
            if end - start >= _READ_SPAN_BYTES:
                break
            end = max(end, pieces[last][0] + len(pieces[last][1]))
            last += 1
        end = min(end + -end % DISK_PAGE_BYTES, self.size_bytes)
        data = memoryview(os.pread(descriptor, end - start, start))
        sums = self._sums(start, data)
        if len(data) < end - start:
            raise DiskFaultError(self, "its spill file was cut short on the disk")
        if os.pread(descriptor, len(sums), self._sums_at(start)) != sums:
            raise DiskFaultError(self, "its spill file failed its checksum on the disk")
        for offset, into in pieces[first:last]:
            into[:] = data[offset - start : offset - start + len(into)]
        return last - first

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


Segment = MemorySegment | DiskSegment
