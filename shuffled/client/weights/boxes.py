"""Boxes of a tensor's elements: where they overlap, and which bytes hold a part of one."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shuffled.base.errors import LimitError
from shuffled.rows.ranges import Ints

MAX_SLAB_RUNS = 1 << 15  # One slab has at most this many contiguous runs of bytes.
MAX_CELLS = 1 << 24  # The edges of its slices may cut a tensor into this many cells.


class Box(NamedTuple):
    """A box is a rectangular block of a tensor's elements, with a start and a size on each axis."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return _whole(tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(map(sum, zip(self.start, self.shape, strict=True)))

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.start, self.stop, strict=True))}]"

    def overlap(self, other: "Box") -> "Box | None":
        start, stop = tuple(map(max, self.start, other.start)), map(min, self.stop, other.stop)
        shape = tuple(b - a for a, b in zip(start, stop, strict=True))
        return Box(start, shape) if min(shape, default=1) > 0 else None

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Return the index of this box in an array that holds `outer`."""
        ends = zip(self.start, self.stop, outer.start, strict=True)
        return tuple(slice(start - origin, stop - origin) for start, stop, origin in ends)

    def _last_cut_axis(self, outer: "Box") -> int:
        cut = [axis for axis, size in enumerate(self.shape) if size != outer.shape[axis]]
        return cut[-1] if cut else 0

    def count_runs(self, outer: "Box") -> int:
        """Count the contiguous runs into which this box falls among the elements of `outer`."""
        return math.prod(self.shape[: self._last_cut_axis(outer)])

    def first_in(self, outer: "Box") -> int:
        """Return the position of this box's first element among the elements of `outer`."""
        position = 0
        for start, origin, size in zip(self.start, outer.start, outer.shape, strict=True):
            position = position * size + start - origin
        return position

    def runs_in(self, outer: "Box") -> tuple[Ints, int]:
        """Locate this box among the elements of `outer`, which lie in C order.

        The box falls into contiguous runs of one length. Return where each begins, and that length.
        """
        last, starts = self._last_cut_axis(outer), np.zeros(1, np.int64)
        for axis, index in enumerate(self.within(outer)[: last + 1]):
            steps = np.arange(index.start, index.start + 1 if axis == last else index.stop)
            starts = (starts[:, None] + steps * math.prod(outer.shape[axis + 1 :])).reshape(-1)
        return starts, math.prod(self.shape[last:])

    def slabs(self, outer: "Box", most: int, axis: int = 0) -> Iterator["Box"]:
        """Cut this box into boxes that each span at most `most` elements of `outer`, or one."""
        if axis == len(self.shape):
            yield self
            return
        span, last = math.prod(outer.shape[axis + 1 :]), self._last_cut_axis(outer)
        step = most // span
        if axis < last:
            step = min(step, MAX_SLAB_RUNS // math.prod(self.shape[axis + 1 : last]))
        for at in range(self.start[axis], self.stop[axis], step or 1):
            start, shape = list(self.start), list(self.shape)
            start[axis], shape[axis] = at, min(step or 1, self.stop[axis] - at)
            slab = Box(tuple(start), tuple(shape))
            yield from [slab] if step else slab.slabs(outer, most, axis + 1)


@functools.lru_cache(maxsize=1024)  # A model has many tensors, but few shapes.
def _whole(shape: tuple[int, ...]) -> Box:
    return Box((0,) * len(shape), shape)


def survey(shape: tuple[int, ...], boxes: Sequence[Box]) -> tuple[Box | None, bool]:
    """Return a box of elements that none of the boxes covers, and whether any two overlap."""
    if len(boxes) == 1 and boxes[0].shape == shape:
        return None, False
    edges = [
        sorted({0, size, *itertools.chain(*((b.start[axis], b.stop[axis]) for b in boxes))})
        for axis, size in enumerate(shape)
    ]
    if math.prod(len(each) - 1 for each in edges) > MAX_CELLS:
        raise LimitError(f"the shards of a tensor cut it into more than {MAX_CELLS} cells")
    numbers = [{edge: number for number, edge in enumerate(each)} for each in edges]
    cover = np.zeros([len(each) - 1 for each in edges], np.int32)
    for box in boxes:
        ends = zip(numbers, box.start, box.stop, strict=True)
        cover[tuple(slice(number[start], number[stop]) for number, start, stop in ends)] += 1
    if not cover.all():
        cell = np.unravel_index(cover.argmin(), cover.shape)
        spans = [each[at : at + 2] for each, at in zip(edges, cell, strict=True)]
        return Box(tuple(a for a, _ in spans), tuple(b - a for a, b in spans)), False
    return None, bool((cover > 1).any())
