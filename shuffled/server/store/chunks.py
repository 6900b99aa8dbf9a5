"""From the extents of a request to the bytes of its chunks, wherever the store keeps them."""

import contextlib
import dataclasses
import errno
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shuffled.base.errors import CorruptionError, ProtocolError
from shuffled.base.tasks import in_pool
from shuffled.base.units import KIB
from shuffled.protocol.node import ExtentList
from shuffled.rows import ranges
from shuffled.rows.checksums import StoredSegments
from shuffled.rows.ranges import Bytes, Extents
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import DamageError, FileSegment, MappedSegment, Segment

_SHORT_BYTES = 16 * KIB  # up to here, copying an extent costs less than sending it from where it is
# This bounds an extent, so that those of a request add up without an overflow.
_MOST_BYTES = 1 << 47
_FILE_FAULTS: dict[int | None, str] = {
    errno.ENOENT: "its spill file is gone from the disk",
    errno.EISDIR: "its spill file is gone from the disk",
    errno.ENODATA: "its spill file was cut short on the disk",
    errno.EIO: "its disk failed: Input/output error",
}


class UnknownCopyError(Exception):
    """A read has asked for a copy that this node does not have."""

    def __init__(self, copy_id: int) -> None:
        self.copy_id = copy_id


class Chunk(NamedTuple):
    """A chunk is the bytes of one step of a read, ready to be sent."""

    views: list[memoryview]
    checksum: int  # It is derived from the writer's checksums.

    def stored_checksum(self, _: object) -> int:
        return self.checksum


def chunks(extents: ExtentList, size_bytes: int) -> Iterator[Extents]:
    """Cut the extents of a request into groups of `size_bytes`. Their `output` is a copy's id."""
    if (only := extents.only()) and 0 <= only[1] <= _MOST_BYTES and 0 < only[2] <= size_bytes:
        yield Extents.of(*only)  # For a small block, the code below would be most of the work.
        return
    copy_ids, offsets, lengths = extents.columns()
    if min(offsets.min(), lengths.min()) < 0 or max(offsets.max(), lengths.max()) > _MOST_BYTES:
        raise ProtocolError("an extent of a read lies outside every copy")
    wanted = Extents(copy_ids, offsets, lengths, lengths)
    for group in (wanted if lengths.all() else wanted[lengths > 0]).cut(size_bytes):
        if len(group):
            yield dataclasses.replace(group, target=ranges.offsets_of(group.length)[:-1])


async def load(
    store: CopyStore, extents: Extents, *, verify: bool, into: Bytes | None = None
) -> Chunk:
    """Load a chunk. Without `verify`, long ranges of memory are neither read nor copied."""
    copies = _copies(store, extents)
    arena, has_files = store.memory.arena.data, any(copy.has_files for copy in copies.values())
    descriptions = (copy.description for copy in copies.values())
    stored = StoredSegments(arena, descriptions, store.disk.folder if has_files else b"")
    size_bytes = extents.target.item(-1) + extents.length.item(-1)
    if not (verify or has_files) and size_bytes > _SHORT_BYTES * len(extents):
        return Chunk(list(_views(copies, extents)), stored.checksum(extents))

    ranges.keep_steps_on_the_heap()
    into = np.empty(size_bytes, np.uint8) if into is None else into
    gather = functools.partial(_gather, stored, copies, extents, into)
    return Chunk([into.data], await in_pool(store.disk.threads, gather) if has_files else gather())


def _copies(store: CopyStore, extents: Extents) -> dict[int, Copy]:
    """Return the copies that the extents lie in, sorted by their ids."""
    try:
        copies = {copy_id: store.copies[copy_id] for copy_id in extents.outputs()}
    except KeyError as unknown:
        raise UnknownCopyError(*unknown.args) from None
    sizes = [copy.size_bytes for copy in copies.values()]
    if len(extents) == 1:
        is_outside = extents.offset.item() + extents.length.item() > sizes[0]
    else:
        ends = np.array(sizes)[np.searchsorted(list(copies), extents.output)]
        is_outside = bool((extents.offset + extents.length > ends).any())
    if is_outside:
        raise ProtocolError("an extent of a read lies outside a copy")
    return copies


def _rows(extents: Extents) -> Iterator[tuple[int, int, int, int]]:
    return zip(*(column.tolist() for column in vars(extents).values()), strict=True)


def _views(copies: dict[int, Copy], extents: Extents) -> Iterator[memoryview]:
    for copy_id, offset, length, _ in _rows(extents):
        for segment, start, size in copies[copy_id].pieces(offset, length):
            assert isinstance(segment, MappedSegment)
            yield segment.view[start - segment.start :][:size]


def _gather(stored: StoredSegments, copies: dict[int, Copy], extents: Extents, into: Bytes) -> int:
    with contextlib.suppress(OSError):
        if (checksum := stored.copy(extents, into)) is not None:
            return checksum
    for copy_id, offset, length, _ in _rows(extents):
        for segment, start, size in copies[copy_id].pieces(offset, length):
            if damage := _damage(stored, segment, Extents.of(copy_id, start, size), into):
                path = segment.path if isinstance(segment, FileSegment) else None
                raise DamageError(copy_id, damage, path)
    raise CorruptionError("a read of its store failed, and then succeeded")


def _damage(stored: StoredSegments, segment: Segment, extent: Extents, into: Bytes) -> str | None:
    try:
        if stored.copy(extent, into) is not None:
            return None
    except OSError as error:
        if error.errno not in _FILE_FAULTS:
            raise  # An error such as a lack of descriptors says nothing about the file.
        return _FILE_FAULTS[error.errno]
    if isinstance(segment, FileSegment):
        return "its spill file failed its checksum on the disk"
    return "its memory failed its checksum"
