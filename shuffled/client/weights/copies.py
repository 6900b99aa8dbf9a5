"""Lists which bytes of a version go where, in steps that each cost one fetch from each piece.

A model may have tens of thousands of small tensors, so little is done for each. The geometry is
computed once for all tensors that are cut alike, and a step fills many tensors at once.
"""

import collections
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from shuffled.base.units import KIB, MIB
from shuffled.client.weights.boxes import MAX_SLAB_RUNS, Box
from shuffled.client.weights.manifests import PublishedSlice
from shuffled.client.weights.slices import Dtype, TensorSlice, staging
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import ALIGNMENT, Bytes, Extents

SLAB_BYTES = 8 * MIB
SHARED_BYTES = 32 * MIB  # New arrays may share an allocation of this size, which gets huge pages.
_SMALL_BYTES = 128 * KIB  # To copy a smaller slab costs less than to cast it on its own.

PieceKey = tuple[int, int]  # This is a rank, and a number among its pieces.


class Region(msgspec.Struct, frozen=True, gc=False):
    """A region is a box of a published tensor, with the slices that hold the tensor's bytes."""

    sources: Sequence[PublishedSlice]
    dtype: Dtype
    box: Box

    @property
    def size_bytes(self) -> int:
        return math.prod(self.box.shape) * self.dtype.carrier.itemsize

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
    target: Any  # This is a `TensorSlice`. A direct copy only needs the owner of its memory.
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
        offsets = np.array([copy.offset for copy in copies], np.int64)
        sizes = np.array([copy.slab.size_bytes for copy in copies], np.int64)
        places = np.array([copy.place for copy in copies], np.int64)
        self._base = int(places.min())
        self._size_bytes = int((places + sizes).max()) - self._base
        self._contiguous = [offsets, sizes, places]
        self._strided = [copy for copy in copies if copy.slab.runs > 1]
        if self._strided:
            is_contiguous = np.array([copy.slab.runs == 1 for copy in copies])
            self._contiguous = [column[is_contiguous] for column in self._contiguous]
        # A strided step has too many extents to keep them.
        self.known_extents = None if self._strided else self._find_extents()

    def extents(self) -> dict[PieceKey, Extents]:
        """Return the extents in each piece. Their targets are positions in `memory`."""
        return self.known_extents or self._find_extents()

    def _find_extents(self) -> dict[PieceKey, Extents]:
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

    def casts(self) -> set[tuple[Dtype, Dtype]]:
        """Return the pairs of a published dtype and a target's dtype that a staged step has."""
        return {(copy.dtype, copy.target.dtype) for copy in self._copies}

    def write(self, memory: Bytes) -> None:
        if len(memory) > _SMALL_BYTES * (len(self._copies) - 1) or not self._cast_at_once(memory):
            for target, box, data, dtype in self.staged(memory):
                target.write(box, data, dtype)

    def _cast_at_once(self, memory: Bytes) -> bool:
        """Cast the whole buffer and then deal it out, if the targets of the slabs allow that."""
        (source, cast), *others = self.casts()
        if others or not source.is_float or source.same_as(cast):
            return False
        rows = [
            (copy.target.address, copy.slab.target_skip_bytes, copy.place, copy.slab.size_bytes)
            for copy in self._copies
        ]
        if any(None in row for row in rows):
            return False
        addresses, *in_source = np.array(rows, np.int64).T
        skips, places, sizes = (
            np.array(in_source) // source.carrier.itemsize * cast.carrier.itemsize
        )
        data = ranges.allocate(int((places + sizes).max()))
        joined = TensorSlice.of(cast.wrap(data.view(cast.carrier)), "a slab")
        with np.errstate(all="ignore"):  # The gaps between the slabs may hold anything.
            joined.write(joined.box, memory, source)
        kernels.copy_ranges(*ranges.spanning(addresses + skips, sizes, self), data, places, sizes)
        return True


def _runs(copy: _Copy) -> list[NDArray[np.int64]]:
    starts, count = copy.slab.box.runs_in(copy.source.box)
    length = count * (item_bytes := copy.dtype.carrier.itemsize)
    offsets = copy.offset + (starts - starts[0]) * item_bytes
    return [offsets, np.full(len(starts), length), copy.place + np.arange(len(starts)) * length]


class Copies:
    """This class collects copies from a version, and groups them into steps."""

    def __init__(self) -> None:
        self._direct = collections.defaultdict[int, list[_Copy]](list)  # The keys are ranks.
        self._staged = collections.defaultdict[int, list[_Copy]](list)

    def add(self, region: Region, target: TensorSlice | NDArray[Any], address: int | None) -> None:
        """Fill a slice or an array. Given its address, the bytes may be fetched straight there."""
        dtype, box = region.dtype, region.box
        for source in region.sources:
            assert source.offset is not None
            for slab in _slabs(source.box, box, dtype.carrier.itemsize, SLAB_BYTES):
                if address is not None and slab.target_skip_bytes is not None:
                    group, place = self._direct, address + slab.target_skip_bytes
                else:
                    group, place = self._staged, 0
                    if isinstance(target, np.ndarray):
                        dtype = Dtype(dtype.carrier, None)
                        target = TensorSlice(target, dtype, box.shape, box)
                offset = source.offset + slab.skip_bytes
                group[source.rank].append(_Copy(offset, slab, source, dtype, target, place))

    def steps(self, *, are_small: bool = False) -> list[Step]:
        """Return the steps. The ranks take turns, so that all of their hosts send at once.

        A direct step takes up to a piece, which is fastest. With `are_small` it takes no more than
        a staged one, so that less of the node's memory is mapped at once.
        """
        steps = []
        for is_staged, by_rank in ((False, self._direct), (True, self._staged)):
            for rank, copies in by_rank.items():
                copies.sort(key=operator.attrgetter("offset"))
                most_bytes = SLAB_BYTES if is_staged or are_small else copies[0].source.piece_bytes
                for group in _cut(copies, most_bytes, is_staged=is_staged):
                    steps.append(((group[-1].offset, rank), Step(group, is_staged=is_staged)))
        return [step for _, step in sorted(steps, key=operator.itemgetter(0))]


class NewArrays:
    """This allocates an array of the carrier for each region.

    With `may_share`, small arrays share their memory, which is only freed with the last one.
    """

    def __init__(self, regions: list[Region], *, may_share: bool) -> None:
        self.arrays: list[NDArray[Any]] = []
        self._addresses: list[int] = []
        self._regions = regions
        for group, places, size_bytes in grouped(regions, SHARED_BYTES * may_share):
            address = (memory := ranges.allocate(size_bytes)).ctypes.data
            for region, at in zip(regions[group], places, strict=True):
                self.arrays.append(np.ndarray(region.box.shape, region.dtype.carrier, memory, at))
                self._addresses.append(address + at)

    def steps(self, *, are_small: bool = False) -> list[Step]:
        """Return the steps that fill the arrays."""
        copies = Copies()
        for region, array, address in zip(self._regions, self.arrays, self._addresses, strict=True):
            copies.add(region, array, address)
        return copies.steps(are_small=are_small)


def grouped(regions: list[Region], most_bytes: int) -> Iterator[tuple[slice, list[int], int]]:
    """Lay regions end to end, each aligned, in groups of at most `most_bytes` or of one region.

    Yield which regions each group has, their positions in it, and its size.
    """
    first, places, at = 0, list[int](), 0
    for number, region in enumerate(regions):
        size_bytes = region.size_bytes
        if places and at + size_bytes > most_bytes:
            yield slice(first, number), places, at
            first, places, at = number, [], 0
        places.append(at)
        at += size_bytes + -size_bytes % ALIGNMENT
    if places:
        yield slice(first, None), places, at


def _cut(copies: list[_Copy], most_bytes: int, *, is_staged: bool) -> Iterator[list[_Copy]]:
    """Cut copies into those of each step, and give staged ones their places in its buffer."""
    first = at = runs = 0
    for number, copy in enumerate(copies):
        size_bytes, runs = copy.slab.size_bytes, runs + copy.slab.runs
        if at and (at + size_bytes > most_bytes or runs > MAX_SLAB_RUNS):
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
