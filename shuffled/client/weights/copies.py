"""Lists which bytes of a version go where, in steps that each cost one fetch from each piece.

A model may have tens of thousands of small tensors, so little is done for each. The geometry is
computed once for all tensors that are cut alike, and a step fills many tensors at once.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from shuffled.base.units import MIB
from shuffled.client.weights.boxes import MAX_SLAB_RUNS, Box
from shuffled.client.weights.manifests import PublishedSlice
from shuffled.client.weights.slices import Dtype, TensorSlice, staging
from shuffled.rows import ranges
from shuffled.rows.ranges import ALIGNMENT, Bytes, Extents

SLAB_BYTES = 8 * MIB
SHARED_BYTES = 32 * MIB  # New arrays may share an allocation of this size, which gets huge pages.

T = TypeVar("T")
PieceKey = tuple[int, int]  # This is a rank, and a number among its pieces.


class Region(NamedTuple):
    """A region is a box of a published tensor, with the slices that hold the tensor's bytes."""

    sources: Sequence[PublishedSlice]
    dtype: Dtype
    box: Box

    @property
    def size_bytes(self) -> int:
        return self.box.size * self.dtype.carrier.itemsize

    def cut(self) -> Iterator["Region"]:
        """Cut this region into small ones, in C order."""
        most = max(1, SLAB_BYTES // max(self.dtype.carrier.itemsize, 1))
        if self.box.size <= most:
            yield self
        else:
            for box in self.box.slabs(self.box, most):
                yield Region(
                    [each for each in self.sources if each.box.overlap(box)], self.dtype, box
                )


class _Slab(msgspec.Struct, frozen=True, gc=False):
    """A slab is a block of a published slice that is small enough to be copied in one step."""

    box: Box
    size_bytes: int
    runs: int  # It has this many contiguous runs in the published slice.
    skip_bytes: int  # The first run begins here in that slice.
    target_skip_bytes: int | None  # It begins here in its target, if it is contiguous there.


@functools.lru_cache(maxsize=4096)
def _slabs(source: Box, target: Box, item_bytes: int, most_bytes: int) -> tuple[_Slab, ...]:
    if not item_bytes or not (box := source.overlap(target)):
        return ()
    most = max(1, most_bytes // max(item_bytes, 2))  # A cast may widen the elements.
    return tuple(
        _Slab(
            slab,
            slab.size * item_bytes,
            slab.count_runs(source),
            slab.first_in(source) * item_bytes,
            slab.first_in(target) * item_bytes if slab.count_runs(target) == 1 else None,
        )
        for slab in box.slabs(source, most)
    )


class _Copy(msgspec.Struct, gc=False):
    """This is one slab on its way to a target."""

    offset: int  # The slab begins here in its rank's bytes.
    slab: _Slab
    source: PublishedSlice
    dtype: Dtype
    target: TensorSlice
    place: int  # This is its address, or for a staged copy its position in the step's buffer.


class Step:
    """A step has copies from one rank, which are fetched together.

    A direct step fetches them straight to their targets. A staged step fetches them to a buffer,
    from which they are cast, spread over strides, or sent to a device.
    """

    def __init__(self, copies: list[_Copy], *, is_staged: bool) -> None:
        self.is_staged = is_staged
        self._copies = copies
        self._rank, self._piece_bytes = copies[0].source.rank, copies[0].source.piece_bytes
        self._base = min(copy.place for copy in copies)
        self._size_bytes = max(copy.place + copy.slab.size_bytes for copy in copies) - self._base
        self._strided = [copy for copy in copies if copy.slab.runs > 1]
        self._contiguous = [
            np.array(column, np.int64)
            for column in (
                [copy.offset for copy in copies if copy.slab.runs == 1],
                [copy.slab.size_bytes for copy in copies if copy.slab.runs == 1],
                [copy.place for copy in copies if copy.slab.runs == 1],
            )
        ]

    def extents(self) -> dict[PieceKey, Extents]:
        """Return the extents in each piece. Their targets are positions in `memory`."""
        runs = [self._contiguous, *map(_runs, self._strided)]
        starts, lengths, places = map(np.concatenate, zip(*runs, strict=True))
        stops, piece_bytes, found = starts + lengths, self._piece_bytes, {}
        firsts, lasts = starts // piece_bytes, (stops - 1) // piece_bytes
        for piece in np.unique(ranges.expand(firsts, lasts - firsts + 1)).tolist():
            begins = np.maximum(starts, first := piece * piece_bytes)
            sizes = np.minimum(stops, first + piece_bytes) - begins
            targets = places - self._base + begins - starts
            found[self._rank, piece] = Extents.of(0, begins - first, sizes, targets)
        return found

    def memory(self) -> Bytes:
        """Return the memory to fetch to, of which only the targets of `extents` may be touched.

        For a direct step, it reaches from the lowest target to the highest, over whatever lies
        between them. So one fetch fills many tensors without a second copy.
        """
        if self.is_staged:
            targets = [copy.target for copy in self._copies]
            on_devices = [target for target in targets if target.is_on_device]
            return staging(self._size_bytes, (on_devices or targets)[0])
        return ranges.at_address(self._base, self._size_bytes, self)

    def staged(self, memory: Bytes) -> Iterator[tuple[TensorSlice, Box, Bytes, Dtype]]:
        """Yield the target, the box, the bytes and the published dtype of each fetched slab."""
        for copy in self._copies:
            data = memory[copy.place : copy.place + copy.slab.size_bytes]
            yield copy.target, copy.slab.box, data, copy.dtype

    def write(self, memory: Bytes) -> None:
        for target, box, data, dtype in self.staged(memory):
            target.write(box, data, dtype)


def _runs(copy: _Copy) -> list[NDArray[np.int64]]:
    starts, count = copy.slab.box.runs_in(copy.source.box)
    length = count * (item_bytes := copy.dtype.carrier.itemsize)
    offsets = copy.offset + (starts - starts[0]) * item_bytes
    return [offsets, np.full(len(starts), length), copy.place + np.arange(len(starts)) * length]


class Copies:
    """This class collects copies from a version, and groups them into steps."""

    def __init__(self) -> None:
        self._direct: dict[int, list[_Copy]] = {}  # The keys are ranks.
        self._staged: dict[int, list[_Copy]] = {}

    def add(
        self,
        sources: Iterable[PublishedSlice],
        dtype: Dtype,
        target: TensorSlice,
        address: int | None,
    ) -> None:
        """Fill `target`. With the address of its elements, they may be fetched straight there."""
        for source in sources:
            assert source.offset is not None
            for slab in _slabs(source.box, target.box, dtype.carrier.itemsize, SLAB_BYTES):
                if address is None or slab.target_skip_bytes is None:
                    group, place = self._staged, 0
                else:
                    group, place = self._direct, address + slab.target_skip_bytes
                copy = _Copy(source.offset + slab.skip_bytes, slab, source, dtype, target, place)
                group.setdefault(source.rank, []).append(copy)

    def add_new(self, regions: Iterable[Region], *, may_share: bool) -> list[NDArray[Any]]:
        """Allocate and fill an array of the carrier for each region.

        With `may_share`, small arrays share their memory, which is only freed with the last one.
        """
        arrays = []
        sized = ((each, each.size_bytes) for each in regions)
        for group, size_bytes in grouped(sized, SHARED_BYTES * may_share):
            address = (memory := ranges.allocate(size_bytes)).ctypes.data
            for (sources, dtype, box), at in group:
                arrays.append(array := np.ndarray(box.shape, dtype.carrier, memory, at))
                plain = _plain(dtype)
                self.add(sources, plain, TensorSlice(array, plain, box.shape, box), address + at)
        return arrays

    def steps(self) -> list[Step]:
        """Return the steps. The ranks take turns, so that all of their hosts send at once."""
        steps = []
        for is_staged, by_rank in enumerate((self._direct, self._staged)):
            for rank, copies in by_rank.items():
                copies.sort(key=operator.attrgetter("offset"))
                for group in _cut(copies, is_staged=bool(is_staged)):
                    turn = group[-1].offset, rank
                    steps.append((turn, Step(group, is_staged=bool(is_staged))))
        return [step for _, step in sorted(steps, key=operator.itemgetter(0))]


@functools.lru_cache(maxsize=64)
def _plain(dtype: Dtype) -> Dtype:
    return Dtype(dtype.carrier, None)


def grouped(
    sized: Iterable[tuple[T, int]], most_bytes: int
) -> Iterator[tuple[list[tuple[T, int]], int]]:
    """Lay items of these sizes end to end, each aligned, in groups of `most_bytes` or of one item.

    Yield each group as its items with their positions, and its size.
    """
    group: list[tuple[T, int]] = []
    at = 0
    for item, size_bytes in sized:
        if group and at + size_bytes > most_bytes:
            yield group, at
            group, at = [], 0
        group.append((item, at))
        at += size_bytes + -size_bytes % ALIGNMENT
    if group:
        yield group, at


def _cut(copies: list[_Copy], *, is_staged: bool) -> Iterator[list[_Copy]]:
    """Cut copies into those of each step, and give staged ones their places in its buffer."""
    first = at = runs = 0
    for number, copy in enumerate(copies):
        size_bytes, runs = copy.slab.size_bytes, runs + copy.slab.runs
        if at and (at + size_bytes > SLAB_BYTES or runs > MAX_SLAB_RUNS):
            yield copies[first:number]
            first, at, runs = number, 0, copy.slab.runs
        if is_staged:
            copy.place = at
        at += size_bytes + -size_bytes % ALIGNMENT
    yield copies[first:]


def wanted_bytes(steps: Iterable[Step]) -> dict[PieceKey, int]:
    """Return how many bytes the steps want of each piece, in the order of their first use."""
    wanted: dict[PieceKey, int] = {}
    for step in steps:
        for key, extents in step.extents().items():
            wanted[key] = wanted.get(key, 0) + extents.size_bytes
    return wanted
