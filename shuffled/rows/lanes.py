"""The row layout: every kind of batch as flat lanes of fixed-width items.

Level 0 has one item per row. A string or a list adds a level for its bytes or elements, and a
lane of lengths that says how many of them each item has. No lane holds an offset or a packed bit,
so any stretch of rows is one byte range of each lane, and such ranges can be joined as they are.
"""

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shuffled import config
from shuffled.errors import CorruptionError, LimitError
from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes, Ints

LENGTH = np.dtype("<u4")


@dataclass(frozen=True)
class Lane:
    level: int
    width: int
    opens: int | None = None  # for a lane of lengths, the level whose items it counts
    mask: bool = False  # 1 marks a null; where there is none, the lane may have width 0


@dataclass(frozen=True)
class Layout:
    """Lanes, in an order in which a level's lengths come before the lanes of that level."""

    lanes: tuple[Lane, ...]

    @functools.cached_property
    def levels(self) -> int:
        return 1 + sum(lane.opens is not None for lane in self.lanes)

    @functools.cached_property
    def lane_levels(self) -> Ints:
        return np.array([lane.level for lane in self.lanes], np.int64)

    @functools.cached_property
    def widths(self) -> Ints:
        return np.array([lane.width for lane in self.lanes], np.int64)

    @functools.cached_property
    def item_bytes(self) -> Ints:
        """The bytes of one item of each level, without null masks."""
        sizes = np.zeros(self.levels, np.int64)
        for lane in self.lanes:
            sizes[lane.level] += 0 if lane.mask else lane.width
        return sizes

    @functools.cached_property
    def weights(self) -> Ints:
        """What an item of each level counts for when rows are cut into bounded pieces."""
        weights = np.maximum(self.item_bytes, 1)
        weights[0] = max(weights[0], config.MIN_ROW_BYTES)
        return weights


def lengths_lane(lengths: NDArray[Any]) -> Bytes:
    if len(lengths) and (longest := int(lengths.max())) > config.MAX_ITEMS:
        raise LimitError(f"one value has {longest} items, and the limit is {config.MAX_ITEMS}")
    return ranges.bytes_of(lengths.astype(LENGTH)).reshape(-1, LENGTH.itemsize)


class Rows:
    """`count` rows. Each lane is an array of shape (items of its level, width)."""

    def __init__(self, layout: Layout, count: int, lanes: Sequence[Bytes]) -> None:
        self.layout = layout
        self.count = count
        self.lanes = lanes

    @classmethod
    def empty(cls, layout: Layout) -> Self:
        return cls(layout, 0, [np.empty((0, lane.width), np.uint8) for lane in layout.lanes])

    @classmethod
    def concat(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        lanes = []
        for pieces in zip(*(part.lanes for part in parts), strict=True):
            width = max(piece.shape[1] for piece in pieces)
            whole = [p if p.shape[1] == width else np.zeros((len(p), width), "u1") for p in pieces]
            lanes.append(np.concatenate(whole))
        return cls(parts[0].layout, sum(part.count for part in parts), lanes)

    @functools.cached_property
    def offsets(self) -> dict[int, Ints]:
        """For each level but the first, where the items of each of its parents start."""
        offsets: dict[int, Ints] = {}
        for lane, data in zip(self.layout.lanes, self.lanes, strict=True):
            if lane.level and len(data) != offsets[lane.level][-1]:
                raise CorruptionError("the lengths in a block do not add up to its size")
            if lane.opens is not None:
                offsets[lane.opens] = ranges.offsets_of(data.reshape(-1).view(LENGTH))
        return offsets

    def positions(self, rows: Any) -> list[Any]:
        """For a row number, or an array of them: the first item at each level."""
        positions = [rows]
        for lane in self.layout.lanes:
            if lane.opens is not None:
                positions.append(self.offsets[lane.opens][positions[lane.level]])
        return positions

    def weight(self, rows: int | None = None) -> int:
        """About the bytes of the first `rows` rows, or of all; a function of the values alone."""
        return int(self.layout.weights @ self.positions(self.count if rows is None else rows))

    def reaching(self, weight: int) -> int:
        """The fewest rows that have this weight, or all rows if they do not."""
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
        return type(self)(self.layout, self.count, [data.copy() for data in self.lanes])

    def take(self, order: Ints, *, in_one_block: bool = False) -> Self:
        """These rows, in new memory. `order` must be in range.

        One block for the first level gets huge pages where each of its lanes would be too small.
        """
        starts = self.positions(order)
        stops = self.positions(order + 1) if self.layout.levels > 1 else starts
        lanes, places = [], self._places(len(order)) if in_one_block else {}
        for number, (lane, data) in enumerate(zip(self.layout.lanes, self.lanes, strict=True)):
            if lane.level == 0:  # "clip" is faster than the checked mode
                lanes.append(data.take(order, axis=0, out=places.get(number), mode="clip"))
                continue
            at, width = starts[lane.level], data.shape[1]
            counts = stops[lane.level] - at
            if width:
                taken = ranges.gather(data.reshape(-1), at * width, counts * width)
                lanes.append(taken.reshape(-1, width))
            else:
                lanes.append(np.empty((counts.sum(), 0), np.uint8))
        return type(self)(self.layout, len(order), lanes)

    def _places(self, count: int) -> dict[int, Bytes]:
        """Room for `count` rows in each lane of the first level, by the lane's number."""
        widths = {
            number: self.lanes[number].shape[1]
            for number, lane in enumerate(self.layout.lanes)
            if lane.level == 0
        }
        block = ranges.allocate(count * sum(widths.values()) + ranges.ALIGNMENT * len(widths))
        places = {}
        for number, width in widths.items():
            size_bytes = count * width
            places[number] = block[:size_bytes].reshape(count, width)
            block = block[size_bytes + -size_bytes % ranges.ALIGNMENT :]
        return places
