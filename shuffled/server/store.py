"""A node's copies, and the budgets for their memory and disk.

A segment goes to memory if the budget has room, and else straight to a file. Nothing is moved
later, so a full or failing disk can only refuse new data and never harms what is there.
"""

import asyncio
import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from shuffled import config
from shuffled.config import format_size
from shuffled.errors import OutOfSpaceError
from shuffled.registry.messages import Held, Usage
from shuffled.server.segments import DiskSegment, MemorySegment, Segment
from shuffled.tasks import Background, in_thread

_BOOKKEEPING_BYTES = 1024  # per segment, so that tiny ones are bounded too


@dataclass(eq=False, slots=True)
class Copy:
    id: int
    size_bytes: int = 0
    segments: list[Segment] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    held: Held | None = None  # what it is a copy of, once it is finished

    def add(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.starts.append(self.size_bytes)
        self.size_bytes += segment.size_bytes


class Store:
    def __init__(self, directory: Path, memory_bytes: int, disk_bytes: int | None) -> None:
        self.copies: dict[int, Copy] = {}
        self.changed = asyncio.Event()
        self.spilled_bytes = 0
        self._directory = directory
        self._memory_limit_bytes = memory_bytes
        self._disk_limit_bytes = disk_bytes
        self._memory_bytes = self._disk_bytes = 0
        self._file_numbers = itertools.count()
        self._deletions = Background()

    @property
    def usage(self) -> Usage:
        return Usage(
            self._memory_bytes,
            self._memory_limit_bytes,
            self._disk_bytes,
            self._disk_limit_bytes,
            len(self.copies),
        )

    async def reserve(self, copy_id: int, size_bytes: int) -> Segment:
        """Room for a segment, which must end up in a copy or be given to `free`."""
        self.changed.set()
        if self._memory_bytes + _memory_cost(size_bytes) <= self._memory_limit_bytes:
            segment = MemorySegment(size_bytes)
            self._memory_bytes += _memory_cost(size_bytes)
            return segment
        if not self._has_disk_for(size_bytes):
            await self._deletions.wait()
        if not self._has_disk_for(size_bytes):
            raise OutOfSpaceError(
                f"its --memory of {format_size(self._memory_limit_bytes)} and its --disk of "
                f"{format_size(self._disk_limit_bytes or 0)} are full"
            )
        self._disk_bytes += _disk_cost(size_bytes)
        self.spilled_bytes += size_bytes
        return DiskSegment(self._directory / str(next(self._file_numbers)), copy_id, size_bytes)

    def _has_disk_for(self, size_bytes: int) -> bool:
        limit_bytes = self._disk_limit_bytes
        return limit_bytes is None or self._disk_bytes + _disk_cost(size_bytes) <= limit_bytes

    def free(self, segments: Iterable[Segment]) -> None:
        files = []
        for segment in segments:
            if isinstance(segment, MemorySegment):
                self._memory_bytes -= _memory_cost(segment.size_bytes)
            else:
                files.append(segment)
        if files:
            self._deletions.start(self._delete(files))
        self.changed.set()

    async def _delete(self, files: list[DiskSegment]) -> None:
        await in_thread(_delete_files, files)
        self._disk_bytes -= sum(_disk_cost(file.size_bytes) for file in files)
        self.changed.set()

    def drop(self, copy_ids: Iterable[int]) -> None:
        dropped = [self.copies.pop(id) for id in set(copy_ids) if id in self.copies]
        if dropped:
            self.free(segment for copy in dropped for segment in copy.segments)

    async def close(self) -> None:
        await self._deletions.close()


def _delete_files(files: list[DiskSegment]) -> None:
    for file in files:
        file.delete()


def _memory_cost(size_bytes: int) -> int:
    return size_bytes + _BOOKKEEPING_BYTES


def _disk_cost(size_bytes: int) -> int:
    return max(DiskSegment.file_bytes(size_bytes), config.DISK_PAGE_BYTES)
