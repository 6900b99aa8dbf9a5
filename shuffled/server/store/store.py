"""A node's copies, and the choice of a tier for each of their segments.

A segment goes to memory if the budget has room, and else straight to a file. Nothing is spilled
later, so a full or failing disk can only refuse new data and never harms what is there.
"""

import asyncio
import bisect
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from shuffled.base.errors import LinkError, OutOfSpaceError, StaleError
from shuffled.base.units import format_size
from shuffled.protocol.common import Usage
from shuffled.protocol.registry import Committed, Held
from shuffled.server.store.disk import DiskTier
from shuffled.server.store.memory import MemoryTier
from shuffled.server.store.tier import DamageError, DurableFiles, FileSegment, Segment


@dataclass(eq=False, slots=True)
class Copy:
    """A copy is this node's bytes of one output, as a series of segments."""

    id: int
    size_bytes: int = 0
    segments: list[Segment] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    early: dict[int, Segment] | None = None  # These have overtaken others, and wait for them.
    # This describes the segments for their readers.
    description: bytearray = field(default_factory=bytearray)
    has_files: bool = False
    held: Held | None = None  # This names its output, once it is finished.
    committed: Committed | None = None
    persisted: DurableFiles | None = None  # --persist has added these files for it.
    is_on_disk: bool = False  # It would survive a restart.

    def lacks(self, start: int) -> bool:
        return start >= self.size_bytes and not (self.early and start in self.early)

    def add(self, segment: Segment) -> None:
        if segment.start > self.size_bytes:
            self.early = (self.early or {}) | {segment.start: segment}
            return
        self.segments.append(segment)
        self.starts.append(self.size_bytes)
        self.description += segment.describe()
        self.has_files |= isinstance(segment, FileSegment)
        self.size_bytes += segment.size_bytes
        if self.early and self.size_bytes in self.early:
            self.add(self.early.pop(self.size_bytes))

    @property
    def parts(self) -> list[Segment]:
        """All of these are freed with it. The manifest is first, so it never outlasts its files."""
        segments = [*self.segments, *self.early.values()] if self.early else self.segments
        return [self.persisted, *segments] if self.persisted else segments

    def pieces(self, offset: int, length: int) -> Iterator[tuple[Segment, int, int]]:
        """Yield the segments that a range lies in, each with its part of the range."""
        number = bisect.bisect_right(self.starts, offset) - 1
        while length:
            segment = self.segments[number]
            size = min(length, segment.start + segment.size_bytes - offset)
            yield segment, offset, size
            number, offset, length = number + 1, offset + size, length - size


class CopyStore:
    """The store holds a node's copies, and finds room for their segments in memory or on disk."""

    def __init__(
        self, directory: Path, memory_bytes: int, disk_bytes: int | None, *, shared: bool = False
    ) -> None:
        self.copies: dict[int, Copy] = {}
        self.unpersisted = dict[int, Copy]()  # --persist has yet to write these.
        self.spilled_bytes = 0
        self.changed = asyncio.Event()
        self.memory = MemoryTier(memory_bytes, self.changed, shared=shared)
        self.disk = DiskTier(directory, disk_bytes, self.changed)

    @property
    def usage(self) -> Usage:
        memory, disk = self.memory, self.disk
        limits = memory.used_bytes, memory.limit_bytes or 0, disk.used_bytes, disk.limit_bytes
        return Usage(*limits, len(self.copies))

    async def reserve(self, copy: Copy, size_bytes: int, start: int | None = None) -> Segment:
        """Reserve a segment, by default the next. It must be added or be given to `free`."""
        start = copy.size_bytes if start is None else start
        for tier in (self.memory, self.disk):
            if segment := await tier.allocate(copy.id, start, size_bytes):
                self.spilled_bytes += size_bytes * (tier is self.disk)
                return segment
        for id in [id for id, each in self.copies.items() if each.persisted]:
            if self.evict(id) and (
                segment := await self.memory.allocate(copy.id, start, size_bytes)
            ):
                return segment
        raise OutOfSpaceError(
            f"its --memory of {format_size(self.memory.limit_bytes or 0)} and its --disk of "
            f"{format_size(self.disk.limit_bytes or 0)} are full"
        )

    def check_is_real(self, fault: DamageError) -> None:
        """Raise another error if a read has failed only because its copy was freed meanwhile."""
        if self.memory.is_closed:
            raise LinkError("it is stopping") from None
        if (copy := self.copies.get(fault.copy_id)) is None:
            raise StaleError("it no longer has the copy") from None
        if fault.path is None and copy.is_on_disk and not copy.persisted:
            raise StaleError("it has moved the copy to its disk") from None

    def evict(self, copy_id: int) -> bool:
        """Give up a copy's memory, if its files can serve it. Tell whether they do from now on."""
        if (copy := self.copies.get(copy_id)) and copy.persisted:
            # A read that is under way goes on with the old segments, and then fails its checksum.
            served = Copy(copy.id, held=copy.held, committed=copy.committed, is_on_disk=True)
            served.add(copy.persisted.whole())
            self.copies[copy_id] = served
            self.free(each for each in copy.segments if each.tier is self.memory)
        return copy is not None and copy.is_on_disk

    def free(self, segments: Iterable[Segment]) -> None:
        for tier, group in itertools.groupby(segments, lambda segment: segment.tier):
            tier.free(list(group))
        self.changed.set()

    def drop(self, copy_ids: Iterable[int]) -> None:
        dropped = [self.copies.pop(id) for id in set(copy_ids) if id in self.copies]
        for copy in dropped:
            self.unpersisted.pop(copy.id, None)
        if dropped:
            self.free(segment for copy in dropped for segment in copy.parts)

    def disown(self) -> None:
        """Drop all copies, but leave the files of those that are persisted."""
        for copy in self.copies.values():
            if copy.is_on_disk:
                files = [part for part in copy.parts if isinstance(part, FileSegment)]
                self.disk.account(-sum(file.cost_bytes for file in files))
                copy.segments = [each for each in copy.segments if each.tier is self.memory]
                copy.persisted = None
        self.drop(list(self.copies))

    async def close(self) -> None:
        await self.memory.close()
        await self.disk.close()
