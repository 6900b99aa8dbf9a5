"""A version as the union of its ranks' manifests, and the ways in which those may disagree."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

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


class PublishedSlice(NamedTuple):
    """This is a manifest's entry for the slice of a tensor that one rank has published."""

    box: Box
    rank: int
    # The slice begins here in its rank's bytes. None means that the rank has left it to a replica.
    offset: int | None
    digest: bytes | None
    piece_bytes: int


@dataclass
class PublishedTensor:
    """This stands for a tensor in a version's state, and lists the slices that hold it."""

    dtype: Dtype
    shape: tuple[int, ...]
    rank: int  # This is the first rank that has the tensor.
    slices: list[PublishedSlice] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def distinct(self) -> list[PublishedSlice]:
        """For each box, this has one slice whose rank has sent the bytes."""
        stored = (
            tensor_slice
            for tensor_slice in reversed(self.slices)
            if tensor_slice.offset is not None
        )
        return list({tensor_slice.box: tensor_slice for tensor_slice in stored}.values())[::-1]


class Overlap(NamedTuple):
    """Two ranks have both sent these elements, and only their bytes can show that they agree."""

    name: str
    tensor: PublishedTensor
    box: Box
    slices: tuple[PublishedSlice, PublishedSlice]

    @property
    def conflict(self) -> ConflictError:
        first, second = sorted(tensor_slice.rank for tensor_slice in self.slices)
        return ConflictError(
            f"ranks {first} and {second} have sent different values for {self.name}{self.box}: a "
            "plain tensor counts as a whole one, so give slices names of their own, or use DTensors"
        )


def parse(manifest: bytes, rank: int) -> Any:
    """Read one rank's state from its manifest, with a `PublishedTensor` in each tensor's place."""
    with decoding("a manifest of weights"):
        format, *fields = unpack(manifest)
        if format != MANIFEST_FORMAT:
            raise UnsupportedError(f"these weights have format {format!r}: upgrade shuffled")
        piece_bytes, packed, footer_bytes, listed = fields
        (data := ranges.allocate(len(packed)))[:] = np.frombuffer(packed, np.uint8)
        found = {}
        for leaf, carrier, of_torch, shape, start, size, offset, digest in listed:
            numbers = [*shape, *start, *size, piece_bytes - 1, 0 if offset is None else offset]
            if not (
                all(type(each) is int and 0 <= each < 2**62 for each in numbers)
                and len(shape) <= MAX_AXES
                and isinstance(of_torch, str | None)
                and isinstance(digest, bytes | None)
            ):
                raise ValueError(f"the description of tensor {leaf} is malformed")
            found[leaf] = PublishedTensor(Dtype(build_dtype(carrier), of_torch), tuple(shape), rank)
            if (box := Box(tuple(start), tuple(size))).size:
                if len(start) != len(shape) or box.overlap(Box.whole(shape)) != box:
                    raise ValueError(f"the shard {box} lies outside its tensor")
                found[leaf].slices.append(PublishedSlice(box, rank, offset, digest, piece_bytes))
        leaves, tree = itertools.count(), values.read_value(data, footer_bytes)
        state = trees.rebuild(tree, lambda _, value: found.pop(next(leaves), value))
        if found or not isinstance(state, dict):
            raise ValueError("its tensors do not fit its state")
        return state


def join(manifests: Sequence[bytes]) -> Any:
    """Join the manifests of all ranks into one state.

    Raise `ConflictError` if the ranks disagree on anything but the tensors' values.
    """
    joint = parse(manifests[0], 0)
    for rank, manifest in enumerate(manifests[1:], 1):
        joint = _union(joint, parse(manifest, rank), (), rank)
    return joint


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
        if known.shape == new.shape and known.dtype.same_as(new.dtype):
            known.slices += new.slices
            return known
        difference = f"is {known} on rank {known.rank}, but {new} on rank {rank}"
    elif any(isinstance(leaf, PublishedTensor) for _, leaf in trees.leaves([known, new])):
        difference = f"has another structure on rank {rank} than on an earlier rank"
    elif values.to_bytes([known]) == values.to_bytes([new]):
        return known
    else:
        difference = f"is {new!r:.80} on rank {rank}, but {known!r:.80} on an earlier rank"
    raise ConflictError(f"{trees.name_of(path)} {difference}")


def _with_bytes(state: Any) -> Iterator[tuple[trees.Path, PublishedTensor]]:
    for path, leaf in trees.leaves(state):
        if (
            isinstance(leaf, PublishedTensor)
            and Box.whole(leaf.shape).size * leaf.dtype.carrier.itemsize
        ):
            yield path, leaf


def check_whole(state: Any, label: str) -> None:
    """Refuse a version with a gap, where a reader would hand out whatever its memory held."""
    gapless = set[tuple[object, ...]]()  # most tensors share their layout with others
    for path, tensor in _with_bytes(state):
        held = [tensor_slice.box for tensor_slice in tensor.distinct]
        if (layout := (tensor.shape, *held)) not in gapless:
            if (gap := boxes.survey(tensor.shape, held)[0]) is not None:
                raise CorruptionError(f"{label} lacks the elements {gap} of {trees.name_of(path)}")
            gapless.add(layout)


def unverified_overlaps(state: Any) -> Iterator[Overlap]:
    """Yield the overlaps between ranks that digests cannot verify.

    Raise `ConflictError` for elements that no rank has sent, or whose digests differ.
    """
    for path, tensor in _with_bytes(state):
        name, distinct = (
            trees.name_of(path),
            {tensor_slice.box: tensor_slice for tensor_slice in tensor.distinct},
        )
        gap, has_overlaps = boxes.survey(tensor.shape, list(distinct))
        if gap is not None:
            raise ConflictError(
                f"no rank has sent the elements {gap} of {name}, which is {tensor}: every rank "
                "that has a shard must publish it, and world_size must count them all"
            )
        for tensor_slice in tensor.slices:
            if (first := distinct.get(tensor_slice.box, tensor_slice)) is not tensor_slice:
                overlap = Overlap(name, tensor, tensor_slice.box, (first, tensor_slice))
                if first.digest and tensor_slice.digest and first.digest != tensor_slice.digest:
                    raise overlap.conflict
                if not (first.digest and tensor_slice.digest) and tensor_slice.offset is not None:
                    yield overlap
        for pair in itertools.combinations(distinct.values(), 2) if has_overlaps else ():
            if box := pair[0].box.overlap(pair[1].box):
                yield Overlap(name, tensor, box, pair)
