"""The tier of spill files, which have a checksum for each page."""

import asyncio
import contextlib
import errno
import itertools
import os
import secrets
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from shuffled.base.tasks import Background, in_pool
from shuffled.base.units import KIB, MIB
from shuffled.protocol.frames import CHUNK_BYTES
from shuffled.rows import checksums
from shuffled.rows.checksums import PageSums, StoredSegments
from shuffled.rows.ranges import Extents
from shuffled.server.store.tier import FileSegment, Tier

# This much of a disk is left for a journal, or a quarter of a small disk.
MAX_RESERVE_BYTES = 64 * MIB
DISK_THREADS = 16
LEAST_FILE_BYTES = 8 * KIB  # A smaller file counts as this much.


class SpillFile(FileSegment):
    """A spill file holds a segment's data and then the sums of its pages, as memory does."""

    @property
    def cost_bytes(self) -> int:
        return cost_of(self.start, self.size_bytes)

    def write(self, offset: int, data: memoryview) -> None:
        """Write without a sync, since only the files of a persisted copy outlive the node."""
        check_room(self.path.parent, len(data))
        parts = [(offset, data)]
        if offset + len(data) == self.size_bytes:
            parts.append((checksums.sums_offset(self.size_bytes), self.sums.sums.data.cast("B")))
            self.sums = PageSums(self.start, np.empty(0, np.uint64))
        descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            for at, left in parts:
                while left:
                    written = os.pwrite(descriptor, left, at)
                    at, left = at + written, left[written:]
        finally:
            os.close(descriptor)

    def delete(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()


class DiskTier(Tier):
    """This tier keeps each segment in a numbered file of one folder, within --disk."""

    def __init__(self, directory: Path, limit_bytes: int | None, changed: asyncio.Event) -> None:
        super().__init__(limit_bytes, changed)
        self.folder = os.fsencode(directory)
        self.threads = ThreadPoolExecutor(DISK_THREADS, "shuffled-disk")
        self._directory = directory
        self._file_numbers = itertools.count()
        self._deletions = Background()

    def move_to(self, directory: Path) -> None:
        """Move a tier without files to a folder, where other incarnations have other numbers."""
        self.folder, self._directory = os.fsencode(directory), directory
        self._file_numbers = itertools.count(secrets.randbits(62))

    async def allocate(self, copy_id: int, start: int, size_bytes: int) -> SpillFile | None:
        if not self.has_room(cost_bytes := cost_of(start, size_bytes)):
            await self.settle()
        if not self.has_room(cost_bytes):
            return None
        self.account(cost_bytes)
        return self.new_file(copy_id, size_bytes, PageSums.blank(start, size_bytes, copy_id))

    def new_file(self, copy_id: int, size_bytes: int, sums: PageSums) -> SpillFile:
        """Name a new file, which is not yet written and not yet accounted for."""
        number = next(self._file_numbers)
        path = self._directory / str(number)
        return SpillFile(self, copy_id, sums.start, size_bytes, sums, ~number, path)

    async def settle(self) -> None:
        """Wait for the room that is being freed."""
        await self._deletions.wait()

    def free(self, segments: Sequence[FileSegment]) -> None:
        self._deletions.start(self._delete(segments))

    async def _delete(self, files: Sequence[FileSegment]) -> None:
        await in_pool(self.threads, _delete_files, files)
        self.account(-sum(file.cost_bytes for file in files))

    def probe(self) -> tuple[str | None, int]:
        """Try the disk. Return its fault, if it has one, and its free bytes."""
        data = memoryview(secrets.token_bytes(CHUNK_BYTES))
        (file := self.new_file(0, len(data), PageSums.blank(0, len(data)))).sums.add(0, [data])
        try:
            file.write(0, data)
            stored = StoredSegments(
                into := np.empty(len(data), np.uint8), [file.describe()], self.folder
            )
            if stored.copy(Extents.of(0, 0, len(data)), into) is None:
                raise OSError(errno.EIO, "a new file failed its checksum")
            return None, shutil.disk_usage(self._directory).free
        except OSError as error:
            return f"{error.strerror} in {self._directory.parent}", 0
        finally:
            file.delete()

    async def close(self) -> None:
        await self._deletions.close()


def check_room(folder: Path, size_bytes: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.free - size_bytes < min(MAX_RESERVE_BYTES, disk.total // 4):
        raise OSError(errno.ENOSPC, "the disk is full, but for the room that a journal needs")


def cost_of(start: int, size_bytes: int) -> int:
    return max(checksums.stored_bytes(start, size_bytes), LEAST_FILE_BYTES)


def _delete_files(files: Sequence[FileSegment]) -> None:
    for file in files:
        file.delete()
