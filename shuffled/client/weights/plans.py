"""Plans a load: checks `into` against a version, and lists which bytes go where."""

import difflib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.errors import SchemaError
from shuffled.base.units import MIB
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.manifests import PublishedSlice, PublishedTensor, check_whole
from shuffled.client.weights.slices import Dtype, TensorSlice, is_tensor
from shuffled.rows import ranges
from shuffled.rows.conversion import trees
from shuffled.rows.ranges import Extents

SLAB_BYTES = 8 * MIB


class Slab(NamedTuple):
    """A slab is a block of a published slice that is small enough to be copied in one step."""

    source: PublishedSlice
    dtype: Dtype
    box: Box

    @property
    def size_bytes(self) -> int:
        return self.box.size * self.dtype.carrier.itemsize

    def extents(self) -> dict[int, Extents]:
        """Return the slab's extents in each of its rank's pieces. The targets lie end to end."""
        assert self.source.offset is not None
        item_bytes, piece_bytes = self.dtype.carrier.itemsize, self.source.piece_bytes
        starts, count = self.box.runs_in(self.source.box)
        starts, length = self.source.offset + starts * item_bytes, count * item_bytes
        targets, found = np.arange(len(starts)) * length, {}
        for piece in range(
            starts.item(0) // piece_bytes, -(-(starts.item(-1) + length) // piece_bytes)
        ):
            begins = np.maximum(starts, first := piece * piece_bytes)
            lengths = np.minimum(starts + length, first + piece_bytes) - begins
            if len(extents := Extents.of(0, begins - first, lengths, targets + begins - starts)):
                found[piece] = extents
        return found


def slabs(
    source: PublishedSlice, dtype: Dtype, box: Box, needs_buffer: bool = True
) -> Iterator[Slab]:
    most_bytes = SLAB_BYTES if needs_buffer else max(SLAB_BYTES, source.piece_bytes)
    most = max(1, most_bytes // max(dtype.carrier.itemsize, 2))  # a cast may widen them
    return (Slab(source, dtype, slab) for slab in box.slabs(source.box, most))


def check_into(into: Any) -> None:
    if not isinstance(into, dict):
        raise TypeError(
            f"into must be a dict, such as model.state_dict(), not {type(into).__name__}"
        )
    for path, value in trees.leaves(into):
        if callable(value) or hasattr(value, "state_dict"):
            raise TypeError(
                f"{trees.name_of(path)} in into is of type {type(value).__name__}, which cannot be "
                "filled: pass the result of state_dict()"
            )


class LoadPlan:
    """This plans a load: it checks `into`, and lists which slab goes to which local tensor.

    Once all `copies` are made, `state` is the result of the load.
    """

    def __init__(self, version: Any, into: Any, *, cast: bool, label: str) -> None:
        self.copies: list[tuple[Slab, TensorSlice]] = []
        self._label = label
        self._planned: dict[object, Any] = {}
        check_whole(version, label)
        if into is None:
            self.state = trees.rebuild(version, lambda _, leaf: self._new(leaf))
            return
        stored = dict(trees.leaves(version))
        given = {path: value for path, value in trees.leaves(into) if is_tensor(value)}
        self._check_others(version, into, has_tensors=bool(given))
        targets = {path: self._target(path, value, stored, cast) for path, value in given.items()}
        # Of names that are tied in `into`, the last counts, as it does in `load_state_dict`.
        for path in {target.tie_key: path for path, target in targets.items()}.values():
            self._add(stored[path], targets[path])
        self.state = trees.rebuild(
            version,
            lambda path, leaf: (
                given.get(path, trees.LEFT_OUT) if isinstance(leaf, PublishedTensor) else leaf
            ),
        )

    def _check_others(self, version: Any, into: Any, *, has_tensors: bool) -> None:
        """Refuse a plain value in `into` where the caller expects a tensor to be filled."""
        holds_tensors: dict[trees.Path, bool] = {}
        for path, leaf in trees.leaves(version, with_empty=True):
            for at in (path[:depth] for depth in range(len(path) + 1)):
                holds_tensors[at] = holds_tensors.get(at) or isinstance(leaf, PublishedTensor)
        for path, value in trees.leaves(into, with_empty=True):
            if is_tensor(value) or (value is None and path and isinstance(path[-1], int)):
                continue  # None keeps the place of a tensor that a list leaves out
            name = trees.name_of(path)
            if holds_tensors.get(path):
                raise SchemaError(
                    f"into has {value!r:.40} for {name}, where {self._label} has tensors, so none "
                    "would be filled: leave out a key that you do not want. A new optimizer has "
                    "tensors only if you take its state from torch's get_state_dict"
                )
            if path not in holds_tensors and (isinstance(value, dict) or not has_tensors):
                raise SchemaError(f"into has the name {name}, and {self._label} has none")

    def _new(self, leaf: Any) -> Any:
        """Allocate a tensor to load into. Tensors that were tied become one tensor again."""
        if not isinstance(leaf, PublishedTensor):
            return leaf
        key = leaf.dtype, leaf.shape, tuple(leaf.distinct) or id(leaf)
        if key not in self._planned:
            data = ranges.allocate(Box.whole(leaf.shape).size * leaf.dtype.carrier.itemsize)
            value = leaf.dtype.view(data, leaf.shape, for_torch=leaf.dtype.of_torch is not None)
            self._planned[key] = value
            self._add(leaf, TensorSlice.of(value, "a tensor"))
        return self._planned[key]

    def _target(
        self, path: trees.Path, value: Any, stored: dict[trees.Path, Any], cast: bool
    ) -> TensorSlice:
        name = trees.name_of(path)
        if not isinstance(tensor := stored.get(path), PublishedTensor):
            names = [
                trees.name_of(at)
                for at, leaf in stored.items()
                if isinstance(leaf, PublishedTensor)
            ]
            near = difflib.get_close_matches(name, names, 1, 0)
            hint = f"; the nearest name is {near[0]}" if near else ""
            raise SchemaError(f"into has the tensor {name}, and {self._label} has none{hint}")
        target = TensorSlice.of(value, name)
        is_castable = target.dtype.is_float and tensor.dtype.is_float
        if target.shape != tensor.shape or not (
            target.dtype.same_as(tensor.dtype) or (cast and is_castable)
        ):
            advice = ": pass cast=True" * (is_castable and target.shape == tensor.shape)
            found = f"{target.dtype}{list(target.shape)}"
            raise SchemaError(f"{name} is {found} in into, but {tensor} in {self._label}{advice}")
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            raise ValueError(f"{name} in into is an array that cannot be written to")
        return target

    def _add(self, tensor: PublishedTensor, target: TensorSlice) -> None:
        for source in tensor.distinct if target.size_bytes else ():
            if box := source.box.overlap(target.box):
                is_large = box.size * tensor.dtype.carrier.itemsize > SLAB_BYTES
                is_direct = is_large and target.memory(box, tensor.dtype) is not None
                found = slabs(source, tensor.dtype, box, needs_buffer=not is_direct)
                self.copies += ((slab, target) for slab in found)
