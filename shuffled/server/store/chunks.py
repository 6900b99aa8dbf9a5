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
from shuffled.net.blocking_socket import FileRange
from shuffled.protocol.node import ExtentList
from shuffled.rows import ranges
from shuffled.rows.checksums import StoredSegments
from shuffled.rows.ranges import Bytes, Extents
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import DamageError, FileSegment, MappedSegment, Segment

_SHORT_BYTES = 16 * KIB  # up to here, copying an extent costs less than sending it from where it is
_SENDFILE_BYTES = 128 * KIB  # From here on, a range of memory is worth a call of its own.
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


def checked(extents: ExtentList) -> Extents:
    """Return the extents of a request that are not empty. Their `output` is a copy's id."""
    if (only := extents.only()) and 0 <= only[1] <= _MOST_BYTES and 0 < only[2] <= _MOST_BYTES:
        return Extents.of(*only)  # For a small block, the code below would be most of the work.
    copy_ids, offsets, lengths = extents.columns()
    if min(offsets.min(), lengths.min()) < 0 or max(offsets.max(), lengths.max()) > _MOST_BYTES:
        raise ProtocolError("an extent of a read lies outside every copy")
    wanted = Extents(copy_ids, offsets, lengths, ranges.offsets_of(lengths)[:-1])
    return wanted if lengths.all() else wanted[lengths > 0]


def chunks(extents: Extents, size_bytes: int) -> Iterator[Extents]:
    """Cut extents that lie end to end into groups of `size_bytes`, whose targets begin at 0."""
    for number, group in enumerate(extents.cut(size_bytes) if len(extents) else ()):
        target = group.target - number * size_bytes
        yield dataclasses.replace(group, target=target) if number else group


def are_long(extents: Extents) -> bool:
    return extents.size_bytes > _SHORT_BYTES * len(extents)


def has_files(store: CopyStore, extents: Extents) -> bool:
    return any(copy.has_files for copy in _copies(store, extents).values())


async def load(store: CopyStore, extents: Extents, *, verify: bool) -> Chunk:
    """Load a chunk. Without `verify`, long ranges of memory are neither read nor copied."""
    copies = _copies(store, extents)
    stored, uses_disk = _stored(store, copies)
    if not (verify or uses_disk) and are_long(extents):
        views = [_view(*piece) for piece in _pieces(copies, extents)]
        return Chunk(views, stored.checksum(extents))

    ranges.keep_steps_on_the_heap()
    into = np.empty(extents.size_bytes, np.uint8)
    gather = functools.partial(_gather, stored, copies, extents, into, verify)
    return Chunk([into.data], await in_pool(store.disk.threads, gather) if uses_disk else gather())


def in_place(store: CopyStore, extents: Extents) -> tuple[list[memoryview | FileRange], int]:
    """Return where a chunk lies, and its writer's checksum. This may wait for the disk.

    The place may go to other data before the system has sent it. The reader then finds a mismatch.
    """
    copies, descriptor = _copies(store, extents), store.memory.arena.descriptor
    parts: list[memoryview | FileRange] = []
    for segment, start, size in _pieces(copies, extents):
        if isinstance(segment, FileSegment):
            parts.append(FileRange(segment.path, start - segment.start, size))
        elif descriptor is not None and size >= _SENDFILE_BYTES:
            parts.append(FileRange(descriptor, segment.base + start - segment.start, size))
        else:
            parts.append(_view(segment, start, size))
    stored, _ = _stored(store, copies)
    try:
        return parts, stored.checksum(extents)
    except OSError:
        return parts, _gather(stored, copies, extents, np.empty(extents.size_bytes, np.uint8), True)


def _stored(store: CopyStore, copies: dict[int, Copy]) -> tuple[StoredSegments, bool]:
    """Return the segments of some copies, and whether any is a file."""
    uses_disk = any(copy.has_files for copy in copies.values())
    descriptions = (copy.description for copy in copies.values())
    folder = store.disk.folder if uses_disk else b""
    return StoredSegments(store.memory.arena.data, descriptions, folder), uses_disk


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


def _pieces(copies: dict[int, Copy], extents: Extents) -> Iterator[tuple[Segment, int, int]]:
    columns = extents.output.tolist(), extents.offset.tolist(), extents.length.tolist()
    for copy_id, offset, length in zip(*columns, strict=True):
        yield from copies[copy_id].pieces(offset, length)


def _view(segment: Segment, start: int, size_bytes: int) -> memoryview:
    assert isinstance(segment, MappedSegment)
    return segment.view[start - segment.start :][:size_bytes]


def _gather(
    stored: StoredSegments, copies: dict[int, Copy], extents: Extents, into: Bytes, verify: bool
) -> int:
    with contextlib.suppress(OSError):
        if (checksum := (stored.copy if verify else stored.checksum)(extents, into)) is not None:
            return checksum
    for segment, start, size in _pieces(copies, extents):
        if damage := _damage(stored, segment, Extents.of(segment.copy_id, start, size), into):
            path = segment.path if isinstance(segment, FileSegment) else None
            raise DamageError(segment.copy_id, damage, path)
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
