"""Plans a load: checks `into` against a version, and lists which tensors go where."""

import difflib
import operator
from typing import Any

import msgspec
import numpy as np

from shuffled.base import collector
from shuffled.base.errors import SchemaError
from shuffled.client.weights import casts
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.copies import Copies, NewArrays, Region, Step
from shuffled.client.weights.destination import Destination
from shuffled.client.weights.manifests import PublishedTensor, tensors_of
from shuffled.client.weights.slices import TensorSlice
from shuffled.rows.conversion import trees

_ABSENT = object()


@collector.paused
def plan_new(version: Any, label: str) -> tuple[Any, list[Step]]:
    """Allocate a state for a whole version, and return it with the steps that fill it.

    Tensors that were tied become one tensor again.
    """
    regions: list[Region] = []
    numbers: list[int] = []  # Each tensor has the number of its region here.
    by_first_byte: dict[object, int] = {}
    for tensor in tensors_of(version):
        region = Region(sources := tensor.sources(label), tensor.dtype, Box.whole(tensor.shape))
        key = (sources[0].rank, sources[0].offset) if sources else object()
        number = by_first_byte.setdefault(key, len(regions))
        if number == len(regions) or regions[number] != region:
            number = len(regions)
            regions.append(region)
        numbers.append(number)
    new = NewArrays(regions, may_share=True)
    made = [region.dtype.wrap(array) for region, array in zip(regions, new.arrays, strict=True)]
    values = map(made.__getitem__, numbers)
    state = trees.rebuild(
        version, lambda _, leaf: next(values) if type(leaf) is PublishedTensor else leaf
    )
    return state, new.steps()


class Fill(msgspec.Struct, gc=False):
    """This is a tensor of the version, and the local one that it goes to."""

    tensor: PublishedTensor
    region: Region
    target: TensorSlice
    start: int  # The target's elements lie between these addresses.
    stop: int

    @property
    def name(self) -> str:
        return trees.name_of(self.tensor.path)


@collector.paused
def steps_of(fills: list[Fill]) -> list[Step]:
    copies = Copies()
    for fill in fills:
        dtype, target = fill.tensor.dtype, fill.target
        address = target.address if dtype.same_as(target.dtype) else None
        copies.add(fill.region, target, address)
    return copies.steps()


class LoadPlan:
    """This plans a load with `into`. Once `fills` are made, `state` is the load's result.

    Attributes:
        fills: One for each tensor of `into` that has elements, and one for all names that it ties.
        ties: Pairs that `into` ties but the version does not. Only their bytes show if they agree.
        entangled: Pairs whose targets may have only some elements in common, or in another order.
        narrowed: The fills with a cast that a large value would not survive.
    """

    def __init__(
        self, version: Any, into: Destination, *, cast: bool, strict: bool, label: str
    ) -> None:
        self.fills: list[Fill] = []
        self.ties: list[tuple[Fill, Fill]] = []
        self.entangled: list[tuple[Fill, Fill]] = []
        self.narrowed: list[Fill] = []
        self._version, self._label = version, label
        self._check_others(into, strict)
        given, fills = {}, []
        for path, value in into.tensors.items():
            if type(tensor := trees.find(version, path, _ABSENT)) is PublishedTensor:
                given[path] = value
                if fill := self._fill(tensor, value, cast):
                    fills.append(fill)
            elif strict or tensor is not _ABSENT:
                raise self._lacking(path, may_leave_out=tensor is _ABSENT)
        if not strict:
            self._check_modules(into, given)
        self._untie(fills)
        self.state = trees.rebuild(
            version,
            lambda path, leaf: (
                given.get(path, trees.LEFT_OUT) if type(leaf) is PublishedTensor else leaf
            ),
        )

    def _check_others(self, into: Destination, strict: bool) -> None:
        """Refuse a plain value in `into` where the caller expects a tensor to be filled."""
        for path, value in into.others.items():
            if value is None and path and isinstance(path[-1], int):
                continue  # None keeps the place of a tensor that a list leaves out.
            name, found = trees.name_of(path), trees.find(self._version, path, _ABSENT)
            if tensors_of(found):
                raise SchemaError(
                    f"into has {value!r:.40} for {name}, where {self._label} has tensors, so none "
                    "would be filled: leave out a key that you do not want. A new optimizer has "
                    "tensors only if you take its state from torch's get_state_dict"
                )
            if strict and found is _ABSENT and (isinstance(value, dict) or not into.tensors):
                raise SchemaError(f"into has the name {name}, and {self._label} has none")

    def _check_modules(self, into: Destination, given: dict[trees.Path, Any]) -> None:
        """Refuse a module that would get nothing at all, as if a wrapper has changed its names."""
        for root in into.modules:
            paths = [path for path in into.tensors if path[: len(root)] == root]
            if paths and given.keys().isdisjoint(paths):
                raise self._lacking(paths[0], may_leave_out=False)

    def _lacking(self, path: trees.Path, *, may_leave_out: bool) -> SchemaError:
        name = trees.name_of(path)
        names = [trees.name_of(tensor.path) for tensor in tensors_of(self._version)]
        near = difflib.get_close_matches(name, names, 1, 0)
        hint = f"; the nearest name is {near[0]}" if near else ""
        advice = ". With strict=False, such a tensor is left as it is" * may_leave_out
        return SchemaError(f"into has the tensor {name}, and {self._label} has none{hint}{advice}")

    def _fill(self, tensor: PublishedTensor, value: Any, cast: bool) -> Fill | None:
        target = TensorSlice.of(value, name := trees.name_of(tensor.path))
        is_cast = not target.dtype.same_as(tensor.dtype)
        if is_cast or target.shape != tensor.shape:
            self._check_cast(tensor, target, cast)
        if isinstance(value, np.ndarray) and not value.flags.writeable:
            raise ValueError(f"{name} in into is an array that cannot be written to")
        if not target.local.nbytes:
            return None
        region = Region(tensor.sources(self._label), tensor.dtype, target.box)
        fill = Fill(tensor, region, target, *target.span)
        if not target.has_storage_up_to(fill.stop):
            raise TypeError(f"{name} in into is a tensor whose storage has been freed")
        if is_cast and casts.may_overflow(tensor.dtype, target.dtype):
            self.narrowed.append(fill)
        return fill

    def _check_cast(self, tensor: PublishedTensor, target: TensorSlice, cast: bool) -> None:
        advice = ""
        if target.shape == tensor.shape and target.dtype.is_float and tensor.dtype.is_float:
            if casts.is_quantized(target.dtype) or casts.is_quantized(tensor.dtype):
                advice = (
                    ": floats of fewer than 16 bits are never cast, since their scales would be "
                    "ignored. Publish the type that the reader has, or give the result of "
                    "tensors() to a loader that converts them"
                )
            elif cast:
                return
            else:
                advice = ": pass cast=True"
        name, found = trees.name_of(tensor.path), f"{target.dtype}{list(target.shape)}"
        raise SchemaError(f"{name} is {found} in into, but {tensor} in {self._label}{advice}")

    def _untie(self, fills: list[Fill]) -> None:
        """Keep one fill for each tensor, and find those whose targets have memory in common."""
        reaching: dict[object, Fill] = {}  # Of each device, this one has the highest address.
        distinct: dict[object, Fill] = {}  # This has only the fills whose addresses overlap.
        for fill in sorted(fills, key=operator.attrgetter("start")):
            device = fill.target.local.device if fill.target.is_on_device else None
            before = reaching.setdefault(device, fill)
            if before is not fill and fill.start < before.stop:
                distinct.setdefault(before.target.tie_key, before)
                if (twin := distinct.setdefault(fill.target.tie_key, fill)) is not fill:
                    self._tie(twin, fill)
                    continue
                self.entangled.append((before, fill))
            if fill.stop > before.stop:
                reaching[device] = fill
            self.fills.append(fill)

    def _tie(self, first: Fill, second: Fill) -> None:
        if not first.tensor.dtype.same_as(second.tensor.dtype):
            raise different_tensors(first, second, self._label)
        if first.region != second.region:
            self.ties.append((first, second))


def different_tensors(first: Fill, second: Fill, label: str) -> SchemaError:
    return SchemaError(
        f"into ties {first.name} to {second.name}, but {label} has different tensors for them: "
        "untie them, as tie_word_embeddings=False does in transformers, or leave one name out"
    )
