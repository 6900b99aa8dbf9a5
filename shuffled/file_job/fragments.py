"""Rows on their way between the workers. A fragment is the rows of one bucket in one run.

A fragment is a header and then its lanes. The header has a tag for the layout, the items of each
level, and the width of each lane, which is 0 for a mask that was left out.

A shuffle's stored runs are sorted by the same `Rows.sorted_by`, but keep each lane in one piece.
Reading a bucket back from a spill file would then take a read for each lane, where a fragment takes
one. For a wide table, that costs a tenth to a fifth more CPU time.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shuffled.base.units import KIB, MIB
from shuffled.rows import ranges
from shuffled.rows.hashing.keys import PartitionIds
from shuffled.rows.kernels import kernels
from shuffled.rows.lanes import RowLayout, Rows
from shuffled.rows.ranges import Bytes, Ints

MIN_RUN_BYTES = 4 * MIB
MAX_RUN_BYTES = 64 * MIB
_FRAGMENT_BYTES = 32 * KIB  # Runs grow with the number of buckets, to keep fragments this large.
_MAX_WAITING = 1024  # A run is made of at most this many pieces.

_WORD = np.dtype("<u4")
_TAG_WORDS = 2


class RoutedRows(NamedTuple):
    """These rows come with the bucket of each, and a tag that stands for their layout."""

    rows: Rows
    ids: PartitionIds
    tag: bytes = bytes(8)


class FragmentRun(NamedTuple):
    """A run holds the fragments that are not empty, end to end and sorted by bucket."""

    data: Bytes
    offsets: Ints
    buckets: Ints
    rows: Ints


class BucketSizes:
    """This counts the rows and the bytes of each bucket."""

    def __init__(self, buckets: int) -> None:
        self.rows, self.bytes = np.zeros((2, buckets), np.int64)

    def counting(self, runs: Iterable[FragmentRun]) -> Iterator[FragmentRun]:
        for run in runs:
            self.rows[run.buckets] += run.rows
            self.bytes[run.buckets] += np.diff(run.offsets)
            yield run

    def of(self, bucket: int) -> tuple[int, int]:
        return int(self.rows[bucket]), int(self.bytes[bucket])

    def add(self, other: "BucketSizes") -> None:
        self.rows += other.rows
        self.bytes += other.bytes


def runs(pieces: Iterable[RoutedRows], buckets: int) -> Iterator[FragmentRun]:
    """Pack rows into runs, and join small pieces. The pieces' memory must not be reused."""
    enough = min(max(MIN_RUN_BYTES, buckets * _FRAGMENT_BYTES), MAX_RUN_BYTES)
    waiting: list[RoutedRows] = []
    waiting_weight = 0
    for piece in (piece for piece in pieces if piece.rows.count):
        weight = piece.rows.weight()
        if waiting and (piece.tag != waiting[0].tag or weight >= enough):
            yield _pack(waiting, buckets)
            waiting, waiting_weight = [], 0
        waiting.append(piece)
        if (waiting_weight := waiting_weight + weight) >= enough or len(waiting) == _MAX_WAITING:
            yield _pack(waiting, buckets)
            waiting, waiting_weight = [], 0
    if waiting:
        yield _pack(waiting, buckets)


def _pack(pieces: list[RoutedRows], buckets: int) -> FragmentRun:
    rows = Rows.concat([piece.rows for piece in pieces])
    index, lanes = rows.sorted_by(np.concatenate([piece.ids for piece in pieces]), buckets)
    filled = np.flatnonzero(np.diff(index[:, 0]))
    starts, items = index[filled], index[filled + 1] - index[filled]
    widths = np.array([data.shape[1] for data in rows.lanes], np.int64)
    levels = rows.layout.lane_levels

    headers = np.empty((len(filled), _header_words(rows.layout)), _WORD)
    headers[:, :_TAG_WORDS] = np.frombuffer(pieces[0].tag, _WORD)
    headers[:, _TAG_WORDS : _TAG_WORDS + items.shape[1]] = items
    headers[:, _TAG_WORDS + items.shape[1] :] = widths
    lengths = np.column_stack([np.full(len(filled), headers[0].nbytes), items[:, levels] * widths])
    bounds = ranges.offsets_of(lengths.reshape(-1))
    to, data = bounds[:-1].reshape(lengths.shape), ranges.allocate(int(bounds[-1]))
    header_at = np.arange(len(filled)) * headers[0].nbytes
    kernels.copy_ranges(data, to[:, 0], ranges.bytes_of(headers), header_at, lengths[:, 0])
    lane_at = ranges.offsets_of(np.array([each.size for each in rows.lanes], np.int64))[:-1]
    at = (lane_at + starts[:, levels] * widths).reshape(-1)
    kernels.copy_ranges(data, to[:, 1:].reshape(-1), lanes, at, lengths[:, 1:].reshape(-1))
    return FragmentRun(data, np.append(to[:, 0], len(data)), filled, items[:, 0])


def _header_words(layout: RowLayout) -> int:
    return _TAG_WORDS + layout.levels + len(layout.lanes)


def groups(fragments: Iterable[Bytes], size_bytes: float) -> Iterator[tuple[bytes, list[Bytes]]]:
    """Yield consecutive fragments with one tag, in groups of about `size_bytes`."""
    for tag, alike in itertools.groupby(fragments, lambda each: each[:8].tobytes()):
        group: list[Bytes] = []
        group_bytes = 0
        for fragment in alike:
            group.append(fragment)
            if (group_bytes := group_bytes + len(fragment)) >= size_bytes:
                yield tag, group
                group, group_bytes = [], 0
        if group:
            yield tag, group


def join(fragments: list[Bytes], layout: RowLayout) -> Rows:
    """Return the rows of some fragments in new memory, and empty the list on the way."""
    header_bytes = _header_words(layout) * _WORD.itemsize
    joined = np.concatenate([fragment[:header_bytes] for fragment in fragments])
    headers = joined.view(_WORD).reshape(len(fragments), -1)[:, _TAG_WORDS:].astype(np.int64)
    items, stored_widths = headers[:, layout.lane_levels], headers[:, layout.levels :]
    widths = stored_widths.max(axis=0)
    room, lengths = items * widths, items * stored_widths
    sizes = room.sum(axis=0)
    bounds = ranges.offsets_of(-(-sizes // ranges.ALIGNMENT) * ranges.ALIGNMENT)
    data = ranges.allocate(int(bounds[-1]))
    shapes = zip(bounds.tolist(), items.sum(axis=0).tolist(), widths.tolist(), strict=False)
    lanes: Sequence[Bytes] = [
        data[at : at + n * width].reshape(n, width) for at, n, width in shapes
    ]
    for lane in np.flatnonzero((room != lengths).any(axis=0)).tolist():
        lanes[lane][:] = 0
    to = bounds[:-1] + room.cumsum(axis=0) - room
    at = header_bytes + lengths.cumsum(axis=1) - lengths
    for number in reversed(range(len(fragments))):
        kernels.copy_ranges(data, to[number], fragments.pop(), at[number], lengths[number])
    return Rows(layout, int(headers[:, 0].sum()), lanes)


def rows_of(fragments: Iterable[Bytes], layout: RowLayout, size_bytes: float) -> Iterator[Rows]:
    """Yield the rows of fragments that all have one layout, about `size_bytes` at a time."""
    return (join(group, layout) for _, group in groups(fragments, size_bytes))
