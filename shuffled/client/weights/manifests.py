"""A version as the union of its ranks' manifests, and the ways in which those may disagree."""

import functools
import io
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgpack
import msgspec
import numpy as np

from shuffled.base import collector
from shuffled.base.errors import ConflictError, CorruptionError, UnsupportedError
from shuffled.client.weights import boxes
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.rank_state import MANIFEST_FORMAT
from shuffled.client.weights.slices import Dtype
from shuffled.rows import ranges
from shuffled.rows.conversion import trees
from shuffled.rows.conversion.ndarrays import build_dtype
from shuffled.rows.schemas.schema import decoding, unpack
from shuffled.rows.stored import values

MAX_AXES = 64  # NumPy and torch have the same limit.
MAX_BYTES = 2**61  # No sum of an offset and a size can overflow.

_WHAT = "a manifest of weights"
_Size = Annotated[int, msgspec.Meta(ge=0, lt=MAX_BYTES)]
_Axes = Annotated[tuple[_Size, ...], msgspec.Meta(max_length=MAX_AXES)]


class _Manifest(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """This is one rank's manifest. The tree is its state, with None in place of each tensor."""

    format: int
    piece_bytes: Annotated[int, msgspec.Meta(ge=1, lt=MAX_BYTES)]
    tree: bytes
    footer_bytes: int
    entries: list[msgspec.Raw]


class _Entry(msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """This is a manifest's description of one tensor, and of the slice that the rank has of it."""

    leaf: int
    carrier: msgspec.Raw
    of_torch: str | None
    shape: _Axes
    start: _Axes
    size: _Axes
    offset: _Size | None
    digest: bytes | None


_Ranks = list[tuple[int, _Manifest]]  # These ranks have the same tree, and as many tensors.

_decode_manifest = msgspec.msgpack.Decoder(_Manifest).decode
_decode_entry = msgspec.msgpack.Decoder(_Entry).decode


class PublishedSlice(msgspec.Struct, frozen=True, gc=False):
    """This is the slice of a tensor that one rank has published."""

    box: Box
    rank: int
    # The slice begins here in its rank's bytes. None means that the rank has left it to a replica.
    offset: int | None
    digest: bytes | None
    piece_bytes: int


class PublishedTensor(msgspec.Struct, gc=False):
    """This stands for a tensor in a version's state.

    Of all ranks with the same tree, only the first has been read. The entries of the others are
    decoded on request, so a reader pays only for the tensors that it wants.
    """

    path: trees.Path
    dtype: Dtype
    shape: tuple[int, ...]
    first: PublishedSlice
    ranks: _Ranks
    number: int  # This is the position of its entry in the manifests of `ranks`.
    leaf: int
    others: tuple["PublishedTensor", ...] = ()  # These are from ranks with other trees.

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.carrier.itemsize

    def slices(self) -> list[PublishedSlice]:
        """List each rank's slice. Raise `ConflictError` if the ranks describe different tensors."""
        found = [self.first]
        with decoding(_WHAT):
            for rank, manifest in self.ranks[1:]:
                entry = _decode_entry(manifest.entries[self.number])
                dtype, box = _layout_of(entry)
                if entry.leaf != self.leaf:
                    raise _other_structure(self.path, rank)
                self.check_same(dtype, entry.shape, rank)
                found.append(
                    PublishedSlice(box, rank, entry.offset, entry.digest, manifest.piece_bytes)
                )
        for other in self.others:
            found += other.slices()
        return [each for each in found if 0 not in each.box.shape]

    def check_same(self, dtype: Dtype, shape: tuple[int, ...], rank: int) -> None:
        if shape != self.shape or not dtype.same_as(self.dtype):
            raise ConflictError(
                f"{trees.name_of(self.path)} is {self} on rank {self.first.rank}, but "
                f"{dtype}{list(shape)} on rank {rank}"
            )

    def sources(self, label: str) -> tuple[PublishedSlice, ...]:
        """Return one slice for each box whose bytes were sent. Together they cover the tensor."""
        if not self.size_bytes:
            return ()
        if (first := self.first).box.shape == self.shape and first.offset is not None:
            return (first,)
        distinct = _distinct(self.slices())
        # With a gap, a reader would hand out whatever its memory held.
        if (gap := _survey(self.shape, tuple(distinct))[0]) is not None:
            raise CorruptionError(f"{label} lacks the elements {gap} of {trees.name_of(self.path)}")
        return tuple(distinct.values())


def _distinct(slices: list[PublishedSlice]) -> dict[Box, PublishedSlice]:
    found: dict[Box, PublishedSlice] = {}
    for each in slices:
        if each.offset is not None:
            found.setdefault(each.box, each)
    return found


_survey = functools.lru_cache(maxsize=256)(boxes.survey)  # Most tensors are cut like some other.


class Overlap(NamedTuple):
    """Two ranks have both sent these elements, and only their bytes can show that they agree."""

    tensor: PublishedTensor
    box: Box
    slices: tuple[PublishedSlice, PublishedSlice]

    @property
    def conflict(self) -> ConflictError:
        first, second = sorted(tensor_slice.rank for tensor_slice in self.slices)
        name = trees.name_of(self.tensor.path)
        return ConflictError(
            f"ranks {first} and {second} have sent different values for {name}{self.box}: a "
            "plain tensor counts as a whole one, so give slices names of their own, or use DTensors"
        )


@collector.paused
def join(manifests: Sequence[bytes]) -> Any:
    """Join the manifests of all ranks into one state, with a `PublishedTensor` for each tensor.

    Raise `ConflictError` if the ranks disagree on anything but tensors.
    """
    alike: dict[tuple[bytes, int, int], _Ranks] = {}
    for rank, manifest in enumerate(map(_open, manifests)):
        key = manifest.tree, manifest.footer_bytes, len(manifest.entries)
        alike.setdefault(key, []).append((rank, manifest))
    first, *others = alike.values()
    joint = _parse(first)
    for ranks in others:
        joint = _union(joint, _parse(ranks), (), ranks[0][0])
    return joint


def _open(manifest: bytes) -> _Manifest:
    with decoding(_WHAT):
        # This pass allocates nothing, and refuses a list that claims more items than it has.
        msgspec.msgpack.decode(manifest, type=msgspec.Raw)
        header = msgpack.Unpacker(io.BytesIO(manifest), read_size=64)
        header.read_array_header()
        if (format := header.unpack()) != MANIFEST_FORMAT:
            raise UnsupportedError(f"these weights have format {format!r}: upgrade shuffled")
        return _decode_manifest(manifest)


def _parse(ranks: _Ranks) -> Any:
    rank, manifest = ranks[0]
    with decoding(_WHAT):
        (data := ranges.allocate(len(manifest.tree)))[:] = np.frombuffer(manifest.tree, np.uint8)
        entries = list(map(_decode_entry, manifest.entries))
        numbers = {entry.leaf: number for number, entry in enumerate(entries)}
        leaves = itertools.count()

        def place(path: trees.Path, value: Any) -> Any:
            if (number := numbers.pop(next(leaves), None)) is None:
                return value
            dtype, box = _layout_of(entry := entries[number])
            first = PublishedSlice(box, rank, entry.offset, entry.digest, manifest.piece_bytes)
            return PublishedTensor(path, dtype, entry.shape, first, ranks, number, entry.leaf)

        state = trees.rebuild(values.read_value(data, manifest.footer_bytes), place)
        if numbers or not isinstance(state, dict):
            raise ValueError("its tensors do not fit its state")
        return state


def _layout_of(entry: _Entry) -> tuple[Dtype, Box]:
    return _layout(bytes(entry.carrier), entry.of_torch, entry.shape, entry.start, entry.size)


@functools.lru_cache(maxsize=4096)
def _layout(
    carrier: bytes, of_torch: str | None, shape: _Axes, start: _Axes, size: _Axes
) -> tuple[Dtype, Box]:
    dtype, box = Dtype(build_dtype(unpack(carrier)), of_torch), Box(start, size)
    if dtype.carrier.subdtype or math.prod(shape) * dtype.carrier.itemsize >= MAX_BYTES:
        raise ValueError(f"no tensor is {dtype}{list(shape)}")
    if not box.size:
        return dtype, Box((0,), (0,))
    if not len(start) == len(size) == len(shape) or box.overlap(Box.whole(shape)) != box:
        raise ValueError(f"the shard {box} lies outside its tensor")
    return dtype, box


def _other_structure(path: trees.Path, rank: int) -> ConflictError:
    return ConflictError(
        f"{trees.name_of(path)} has another structure on rank {rank} than on an earlier rank"
    )


def _union(known: Any, new: Any, path: trees.Path, rank: int) -> Any:
    if isinstance(known, dict) and isinstance(new, dict):
        for key, value in new.items():
            known[key] = _union(known[key], value, (*path, key), rank) if key in known else value
        ours, theirs = (getattr(each, "_metadata", None) for each in (known, new))
        if isinstance(ours, dict) and isinstance(theirs, dict):
            ours.update(theirs)
        return known
    if isinstance(known, list | tuple) and type(new) is type(known) and len(new) == len(known):
        pairs = enumerate(zip(known, new, strict=True))
        return trees.like(known, {n: _union(a, b, (*path, n), rank) for n, (a, b) in pairs})
    if isinstance(known, PublishedTensor) and isinstance(new, PublishedTensor):
        known.check_same(new.dtype, new.shape, rank)
        known.others += (new,)
        return known
    if tensors_of([known, new]):
        raise _other_structure(path, rank)
    if values.to_bytes([known]) != values.to_bytes([new]):
        raise ConflictError(
            f"{trees.name_of(path)} is {new!r:.80} on rank {rank}, but {known!r:.80} on an earlier "
            "rank"
        )
    return known


def tensors_of(state: Any) -> list[PublishedTensor]:
    return [leaf for _, leaf in trees.leaves(state) if type(leaf) is PublishedTensor]


def unverified_overlaps(state: Any) -> Iterator[Overlap]:
    """Yield the overlaps between ranks that digests cannot verify.

    Raise `ConflictError` for a tensor that the ranks describe differently, and for elements that no
    rank has sent or whose digests differ.
    """
    for tensor in tensors_of(state):
        distinct = _distinct(slices := tensor.slices())
        if not tensor.size_bytes:
            continue
        gap, has_overlaps = _survey(tensor.shape, tuple(distinct))
        if gap is not None:
            raise ConflictError(
                f"no rank has sent the elements {gap} of {trees.name_of(tensor.path)}, which is "
                f"{tensor}: every rank that has a shard must publish it, and world_size must count "
                "them all"
            )
        for tensor_slice in slices:
            if (first := distinct.get(tensor_slice.box, tensor_slice)) is not tensor_slice:
                overlap = Overlap(tensor, tensor_slice.box, (first, tensor_slice))
                if first.digest and tensor_slice.digest and first.digest != tensor_slice.digest:
                    raise overlap.conflict
                if not (first.digest and tensor_slice.digest) and tensor_slice.offset is not None:
                    yield overlap
        for pair in itertools.combinations(distinct.values(), 2) if has_overlaps else ():
            if box := pair[0].box.overlap(pair[1].box):
                yield Overlap(tensor, box, pair)
