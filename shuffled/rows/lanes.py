"""The row layout: every kind of batch as flat lanes of fixed-width items.

Level 0 has one item per row. A string or a list adds a level for its bytes or elements, and a
lane of lengths that says how many of them each item has. No lane holds an offset or a packed bit,
so consecutive rows are one byte range of each lane, and such ranges can be joined as they are.
"""

import bisect
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shuffled.base.caching import cached
from shuffled.base.errors import CorruptionError, LimitError
from shuffled.base.units import KIB, MIB
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.kernels.types import PartitionIds
from shuffled.rows.ranges import Bytes, Ints

MAX_NESTING = 64
# This bounds the bytes of a string and the items of a list, and the sum of either in one run.
MAX_ITEMS = (1 << 32) - 1
# These two decide where runs end. Digests depend on them, so they are part of the journal's format.
RUN_BYTES = 16 * MIB
MIN_ROW_BYTES = 16  # A narrower row counts as this much, which bounds the rows of a run.
_LARGE_LANE_BYTES = 64 * KIB

LENGTH = np.dtype("<u4")


@dataclass(frozen=True)
class Lane:
    """A lane is one flat array of a batch, whose items all have the same width."""

    level: int
    width: int
    opens: int | None = None  # A lane of lengths counts the items of this level.
    mask: bool = False  # 1 marks a null; where there is none, the lane may have width 0


@dataclass(frozen=True)
class RowLayout:
    """This lists a schema's lanes. A level's lengths come before the lanes of that level."""

    lanes: tuple[Lane, ...]

    @cached
    def levels(self) -> int:
        return 1 + sum(lane.opens is not None for lane in self.lanes)

    @cached
    def lane_levels(self) -> Ints:
        return np.array([lane.level for lane in self.lanes], np.int64)

    @cached
    def opened(self) -> Ints:
        """This has the level whose items each lane counts, or 0."""
        return np.array([lane.opens or 0 for lane in self.lanes], np.int64)

    @cached
    def widths(self) -> Ints:
        return np.array([lane.width for lane in self.lanes], np.int64)

    @cached
    def item_bytes(self) -> Ints:
        """This has the bytes of one item of each level, without null masks."""
        sizes = np.zeros(self.levels, np.int64)
        for lane in self.lanes:
            sizes[lane.level] += 0 if lane.mask else lane.width
        return sizes

    @cached
    def weights(self) -> Ints:
        """An item of each level counts for this much when rows are cut into bounded pieces."""
        weights = np.maximum(self.item_bytes, 1)
        weights[0] = max(weights[0], MIN_ROW_BYTES)
        return weights


def lengths_lane(lengths: NDArray[Any]) -> Bytes:
    if len(lengths) and (longest := int(lengths.max())) > MAX_ITEMS:
        raise LimitError(f"one value has {longest} items, and the limit is {MAX_ITEMS}")
    return ranges.bytes_of(lengths.astype(LENGTH)).reshape(-1, LENGTH.itemsize)


def _rejoined(pieces: Sequence[Bytes]) -> Bytes:
    """Do as `_joined`, but without a copy for large pieces that were cut from one array."""
    width, count = pieces[0].shape[1], sum(map(len, pieces))
    if count * width < _LARGE_LANE_BYTES * len(pieces):
        return _joined(pieces)
    start = end = pieces[0].ctypes.data
    for piece in pieces:
        if piece.ctypes.data != end or piece.shape[1] != width or not piece.flags.c_contiguous:
            return _joined(pieces)
        end += piece.size
    return ranges.at_address(start, end - start, pieces).reshape(count, width)


def _joined(pieces: Sequence[Bytes]) -> Bytes:
    """Copy pieces of a lane end to end. A mask that was left out of some becomes zeros there."""
    width = max(piece.shape[1] for piece in pieces)
    whole = [p if p.shape[1] == width else np.zeros((len(p), width), "u1") for p in pieces]
    return np.concatenate(whole, out=ranges.allocate_rows(sum(map(len, pieces)), width))


class Rows:
    """This holds `count` rows as lanes. Each is an array of shape (items of its level, width)."""

    def __init__(self, layout: RowLayout, count: int, lanes: Sequence[Bytes]) -> None:
        self.layout = layout
        self.count = count
        self.lanes = lanes

    @classmethod
    def empty(cls, layout: RowLayout) -> Self:
        return cls(layout, 0, [np.empty((0, lane.width), np.uint8) for lane in layout.lanes])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        lanes = [_rejoined(each) for each in zip(*(part.lanes for part in parts), strict=True)]
        return cls(parts[0].layout, sum(part.count for part in parts), lanes)

    @cached
    def offsets(self) -> dict[int, Ints]:
        """For each level but the first, this says where the items of each parent start."""
        offsets: dict[int, Ints] = {}
        for lane, data in zip(self.layout.lanes, self.lanes, strict=True):
            if lane.level and len(data) != offsets[lane.level][-1]:
                raise CorruptionError("the lengths in a fragment do not add up to its size")
            if lane.opens is not None:
                offsets[lane.opens] = ranges.offsets_of(data.reshape(-1).view(LENGTH))
        return offsets

    def positions(self, rows: Any) -> list[Any]:
        """Return the first item at each level, for a row number or an array or slice of them."""
        positions = [rows]
        for lane in self.layout.lanes:
            if lane.opens is not None:
                positions.append(self.offsets[lane.opens][positions[lane.level]])
        return positions

    def weight(self, rows: int | None = None) -> int:
        """Estimate the bytes of the first `rows` rows, or of all, from the values alone."""
        items = map(int, self.positions(self.count if rows is None else rows))
        return sum(map(operator.mul, self.layout.weights.tolist(), items))

    def reaching(self, weight: int) -> int:
        """Return the fewest rows that have this weight, or all rows if they do not."""
        if self.weight() <= weight:
            return self.count
        return bisect.bisect_left(range(self.count), weight, key=self.weight)

    def slice(self, start: int, stop: int) -> Self:
        if (start, stop) == (0, self.count):
            return self
        starts, stops = self.positions(start), self.positions(stop)
        pairs = zip(self.layout.lanes, self.lanes, strict=True)
        lanes = [data[starts[lane.level] : stops[lane.level]] for lane, data in pairs]
        return type(self)(self.layout, stop - start, lanes)

    def copy(self) -> Self:
        return type(self)(self.layout, self.count, [_joined([data]) for data in self.lanes])

    def take(self, order: Ints) -> Self:
        """Copy the rows with these numbers to new memory."""
        starts, lanes = self.positions(order), []
        items: dict[int, Ints] = {}  # This counts the items that each row has at an inner level.
        for lane, data in zip(self.layout.lanes, self.lanes, strict=True):
            width = data.shape[1]
            if lane.level == 0:
                lanes.append(ranges.allocate_rows(len(order), width))
                if width:
                    kernels.take(lanes[-1], data, order)
                if lane.opens is not None:
                    items[lane.opens] = lanes[-1].reshape(-1).view(LENGTH).astype(np.int64)
                continue
            at, counts = starts[lane.level], items[lane.level]
            spans = (at, counts) if width == 1 else (at * width, counts * width)
            taken = ranges.gather(data.reshape(-1), *spans) if width else data[:0]
            lanes.append(taken.reshape(len(taken) // width if width else counts.sum(), width))
            if lane.opens is not None:
                items[lane.opens] = self.offsets[lane.opens][at + counts] - starts[lane.opens]
        return type(self)(self.layout, len(order), lanes)

    def sorted_by(self, ids: PartitionIds, partitions: int) -> tuple[Ints, Bytes]:
        """Sort the rows by partition.

        Return the first item of each partition at each level, and the lanes end to end in new
        memory.

        Reading in order and writing to a few places at a time is faster than `take`.
        """
        index = np.empty((partitions + 1, self.layout.levels), np.int64)
        kernels.rank(places := np.empty(self.count, np.int64), index[:, 0], ids)
        into = lanes = ranges.allocate(sum(data.size for data in self.lanes))
        filled: dict[int, list[tuple[Bytes, Bytes]]] = {}
        for lane, data in zip(self.layout.lanes, self.lanes, strict=True):
            if data.size:
                filled.setdefault(lane.level, []).append((into[: data.size], data))
                into = into[data.size :]
        for target, data in filled.get(0, ()):
            kernels.scatter(target.reshape(data.shape), data, places)
        for level, starts in enumerate(self.positions(slice(None))[1:], 1):
            firsts, scratch = index[:, level], np.empty(partitions + 1, np.int64)
            for target, data in filled.get(level, [(into, into.reshape(0, 0))]):
                kernels.deal(target, firsts, scratch, data.reshape(-1), starts, ids, data.shape[1])
        return index, lanes
