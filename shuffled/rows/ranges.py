"""Byte ranges by the million: describing, cutting and copying them without a loop per range."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shuffled.base.caching import cached
from shuffled.rows import recycling
from shuffled.rows.kernels import kernels

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]

ALIGNMENT = 64
_TILE_ITEMS = 32


def offsets_of(lengths: Ints | NDArray[np.uint32]) -> Ints:
    """Return where each range starts if these lengths lie end to end, and where the last ends."""
    offsets = np.empty(len(lengths) + 1, np.int64)
    kernels.add_up(offsets, lengths)
    return offsets


def expand(starts: Ints, lengths: Ints) -> Ints:
    """Return every number in every range, in order."""
    offsets = offsets_of(lengths)
    numbers: Ints = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
    return numbers


def inverse(order: Ints) -> Ints:
    """Return the place of each number in a permutation."""
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return places


def allocate(size_bytes: int) -> Bytes:
    """Allocate aligned memory, and leave it uncleared. If it is large, it may be recycled."""
    if (recycled := recycling.take(size_bytes)) is not None:
        return recycled
    memory = np.empty(size_bytes + ALIGNMENT, np.uint8)
    skip = -memory.ctypes.data % ALIGNMENT
    return memory[skip : skip + size_bytes]


def allocate_rows(count: int, width: int) -> Bytes:
    """Allocate uncleared rows of bytes. Small ones are aligned only as NumPy's own arrays are."""
    recycled = recycling.take(count * width)
    if recycled is None:
        return np.empty((count, width), np.uint8)
    return recycled.reshape(count, width)


def at_address(address: int, size_bytes: int, owner: object) -> Bytes:
    """Return a range of addresses as an array, which keeps their owner alive."""
    return np.asarray(recycling.Addresses(address, size_bytes, owner))


def spanning(addresses: Ints, sizes: Ints, owner: object) -> tuple[Bytes, Ints]:
    """Return one array that spans ranges anywhere in memory, and the place of each range in it.

    One call can then copy all of them. Whatever lies between them must not be touched.
    """
    lowest = int(addresses.min())
    return at_address(lowest, int((addresses + sizes).max()) - lowest, owner), addresses - lowest


@functools.cache
def keep_steps_on_the_heap() -> None:
    """Make glibc keep the memory of the arrays that NumPy itself allocates for the next step.

    It keeps up to twice the largest block that it has seen freed, so this frees a large one that
    was never touched. Otherwise it gives each step's arrays back to the system, and faults them in
    again for the next.
    """
    np.empty(31 << 20, np.uint8)


def bytes_of(array: NDArray[Any]) -> Bytes:
    """Return an array's bytes in C order, without a copy if it is stored so."""
    if array.nbytes == 0:
        return np.empty(0, np.uint8)
    if array.ndim > 1 and abs(array.strides[-1]) > ALIGNMENT and array.shape[-1] > _TILE_ITEMS:
        # It is transposed. The cache lines of a few columns stay at hand for the next row.
        array, given = np.empty(array.shape, array.dtype), array
        for at in range(0, array.shape[-1], _TILE_ITEMS):
            array[..., at : at + _TILE_ITEMS] = given[..., at : at + _TILE_ITEMS]
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def recut(views: Iterable[memoryview], size_bytes: int) -> Iterator[list[memoryview]]:
    """Regroup bytes into groups of exactly `size_bytes`, but for the last. No view is empty."""
    group: list[memoryview] = []
    room = size_bytes
    for view in views:
        while len(view) >= room:
            yield [*group, view[:room]]
            group, view, room = [], view[room:], size_bytes
        if view:
            group.append(view)
            room -= len(view)
    if group:
        yield group


def gather(source: Bytes, at: Ints, lengths: Ints) -> Bytes:
    """Copy these ranges of `source` end to end."""
    offsets = offsets_of(lengths)
    target = allocate_rows(offsets.item(-1), 1).reshape(-1)
    kernels.copy_ranges(target, offsets[:-1], source, at, lengths)
    return target


@dataclass(frozen=True)
class Extents:
    """These are byte ranges of outputs, each with the place in a buffer where it belongs."""

    output: Ints
    offset: Ints
    length: Ints
    target: Ints

    @classmethod
    def of(cls, output: Any, offset: Any, length: Any, target: Any = None) -> Self:
        """Broadcast, flatten and drop the empty. Without `target`, they lie end to end."""
        if type(output) is type(offset) is type(length) is int and length > 0 and target is None:
            return cls(*np.array([[output], [offset], [length], [0]], np.int64))
        arrays = np.broadcast_arrays(output, offset, length, 0 if target is None else target)
        columns = [array.astype(np.int64, order="C").reshape(-1) for array in arrays]
        if not (is_wanted := columns[2] > 0).all():
            wanted = np.flatnonzero(is_wanted)
            columns = [column.take(wanted) for column in columns]
        outputs, offsets, lengths, targets = columns
        if target is None:
            targets = offsets_of(lengths)[:-1]
        return cls(outputs, offsets, lengths, targets)

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        if len(filled := [part for part in parts if len(part)]) == 1:
            return filled[0]
        columns = zip(*((p.output, p.offset, p.length, p.target) for p in parts), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.length)

    @cached
    def size_bytes(self) -> int:
        return self.length.item() if len(self.length) == 1 else int(self.length.sum())

    def __getitem__(self, which: slice | NDArray[Any]) -> Self:
        columns = self.output, self.offset, self.length, self.target
        if isinstance(which, np.ndarray) and which.dtype.kind == "i":  # This is faster.
            return type(self)(*(column.take(which) for column in columns))
        return type(self)(*(column[which] for column in columns))

    def after(self, done_bytes: int) -> Self:
        """Return what is left once the first `done_bytes` have arrived."""
        skip = np.clip(done_bytes - offsets_of(self.length)[:-1], 0, self.length)
        return self.of(self.output, self.offset + skip, self.length - skip, self.target + skip)

    def cut(self, size_bytes: int) -> Iterator[Self]:
        """Cut these extents into groups of exactly `size_bytes`, but for the last."""
        if (total_bytes := self.size_bytes) <= size_bytes:
            yield self
            return
        starts = offsets_of(self.length)
        for begin in range(0, total_bytes, size_bytes):
            end = min(begin + size_bytes, total_bytes)
            after_first, stop = starts.searchsorted((begin + 1, end)).tolist()
            some, skip = slice(after_first - 1, stop), begin - starts.item(after_first - 1)
            offset, length, target = (
                self.offset[some].copy(),
                self.length[some].copy(),
                self.target[some].copy(),
            )
            offset[0] += skip
            target[0] += skip
            length[0] -= skip
            length[-1] -= starts.item(stop) - end
            yield type(self)(self.output[some], offset, length, target)

    def outputs(self) -> list[int]:
        """List the outputs that the extents lie in, sorted and each once."""
        if len(output := self.output) > 64:
            return sorted({output.item(0), *output[1:][output[1:] != output[:-1]].tolist()})
        return sorted(set(output.tolist()))

    def places(self) -> tuple[Ints, Ints]:
        """Return the targets and lengths, and join those that follow each other in the buffer."""
        if len(self) == 1:
            return self.target, self.length
        begins = np.ones(len(self), np.bool_)
        begins[1:] = self.target[1:] != self.target[:-1] + self.length[:-1]
        return self.target[begins], np.add.reduceat(self.length, np.flatnonzero(begins))

    def range_starts(self) -> Ints:
        """Return the positions of the extents that do not begin where the one before ends."""
        begins = np.ones(len(self), np.bool_)
        begins[1:] = (self.output[1:] != self.output[:-1]) | (
            self.offset[1:] != self.offset[:-1] + self.length[:-1]
        )
        return np.flatnonzero(begins)
