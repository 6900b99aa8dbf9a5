"""From the extents of a request to the bytes of its chunks, wherever the store keeps them."""

import bisect
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shuffled.errors import ProtocolError
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Bytes, Ints
from shuffled.server.segments import DiskSegment, MemorySegment
from shuffled.server.store import Store
from shuffled.tasks import in_thread
from shuffled.transfer.messages import ExtentList

_SHORT_BYTES = 16384  # up to here, copying an extent costs less than sending it from where it is
_WORTH_A_BUNDLE = 12


class _Bundle(NamedTuple):
    """Many short ranges of memory, such as rows, that are gathered without a loop."""

    segment: MemorySegment
    offsets: Ints
    lengths: Ints
    size_bytes: int

    def gather(self, into: Bytes) -> None:
        memory, to = np.frombuffer(self.segment.view, np.uint8), ranges.offsets_of(self.lengths)
        kernels.copy_ranges(into, to[:-1], memory, self.offsets, self.lengths)


class _FileRange(NamedTuple):
    segment: DiskSegment
    offset: int
    size_bytes: int


Source = memoryview | _Bundle | _FileRange


class UnknownCopyError(Exception):
    def __init__(self, copy_id: int) -> None:
        self.copy_id = copy_id


class _Bundler:
    """Finds series of short extents that go forward through one copy."""

    def __init__(self, copy_ids: Ints, offsets: Ints, lengths: Ints) -> None:
        ranges.keep_steps_on_the_heap()
        self._offsets, self._lengths, ends = offsets, lengths, offsets + lengths
        # A memoryview gives single items much faster than an array.
        self._ends, self._totals = ends.data, ranges.offsets_of(lengths).data
        is_short = (lengths > 0) & (lengths <= _SHORT_BYTES) & (ends > offsets)
        goes_on = is_short[1:] & is_short[:-1] & (copy_ids[1:] == copy_ids[:-1])
        goes_on &= (offsets[1:] >= offsets[:-1]) & (ends[1:] >= ends[:-1])
        self._breaks: list[int] = [*(np.flatnonzero(~goes_on) + 1).tolist(), len(lengths)]
        self._useless_until = 0

    def take(self, first: int, segment: MemorySegment, start: int, room: int) -> _Bundle | None:
        """As many extents from `first` on as lie in a segment at `start`, and fit into `room`."""
        if first < self._useless_until:
            return None
        stop, totals = self._breaks[bisect.bisect_right(self._breaks, first)], self._totals
        if stop - first >= _WORTH_A_BUNDLE:
            stop = bisect.bisect_right(self._ends, start + segment.size_bytes, first, stop)
            stop = bisect.bisect_right(totals, totals[first] + room, first, stop + 1) - 1
        if stop - first < _WORTH_A_BUNDLE:
            self._useless_until = stop
            return None
        offsets, lengths = self._offsets[first:stop] - start, self._lengths[first:stop]
        return _Bundle(segment, offsets, lengths, totals[stop] - totals[first])


def chunks(store: Store, extents: ExtentList, size_bytes: int) -> Iterator[list[Source]]:
    """Where the bytes of the extents are, in groups of `size_bytes`."""
    copy_ids, offsets, lengths = extents.columns()
    bundler = _Bundler(copy_ids, offsets, lengths) if len(lengths) >= _WORTH_A_BUNDLE else None
    chunk: list[Source] = []
    room, following = size_bytes, 0
    while following < len(lengths):
        this, following = following, following + 1
        copy_id, offset, length = copy_ids.item(this), offsets.item(this), lengths.item(this)
        if (copy := store.copies.get(copy_id)) is None:
            raise UnknownCopyError(copy_id)
        if not 0 <= offset <= offset + length <= copy.size_bytes:
            raise ProtocolError(
                f"a read of {length} bytes at {offset} lies outside a copy of {copy.size_bytes}"
            )
        may_bundle = bundler
        while length:
            number = bisect.bisect_right(copy.starts, offset) - 1
            segment, at = copy.segments[number], offset - copy.starts[number]
            size = min(length, room, segment.size_bytes - at)
            if isinstance(segment, DiskSegment):
                chunk.append(_FileRange(segment, at, size))
            elif may_bundle and (bundle := may_bundle.take(this, segment, offset - at, room)):
                chunk.append(bundle)
                following, size = this + len(bundle.offsets), bundle.size_bytes
                length = size
            else:
                chunk.append(segment.view[at : at + size])
            offset, length, room, may_bundle = offset + size, length - size, room - size, None
            if not room:
                yield chunk
                chunk, room = [], size_bytes
    if chunk:
        yield chunk


async def load(chunk: list[Source]) -> list[memoryview]:
    """The bytes of a chunk. Long ranges of memory are not copied."""
    copied = [source for source in chunk if not isinstance(source, memoryview)]
    left = buffer = np.empty(sum(source.size_bytes for source in copied), np.uint8)
    views: list[memoryview] = []
    pieces: dict[DiskSegment, list[tuple[int, memoryview]]] = {}
    for source in chunk:
        if isinstance(source, memoryview):
            views.append(source)
            continue
        into, left = left[: source.size_bytes], left[source.size_bytes :]
        views.append(into.data)
        if isinstance(source, _Bundle):
            source.gather(into)
        else:
            pieces.setdefault(source.segment, []).append((source.offset, views[-1]))
    if pieces:
        await in_thread(_read_files, pieces)
    return [buffer.data] if len(copied) == len(chunk) else views


def _read_files(pieces: dict[DiskSegment, list[tuple[int, memoryview]]]) -> None:
    if len(pieces) > 1:
        for segment, wanted in pieces.items():
            segment.announce(wanted)
    for segment, wanted in pieces.items():
        segment.read(wanted)
