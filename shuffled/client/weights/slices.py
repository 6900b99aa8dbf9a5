"""The slice that this process has of an array, a tensor on any device, or a DTensor."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shuffled.client.weights.boxes import Box
from shuffled.rows import ranges
from shuffled.rows.conversion import tensors
from shuffled.rows.conversion.ndarrays import check_array, stable_bytes
from shuffled.rows.ranges import Bytes


class Dtype(NamedTuple):
    """This is a tensor's element type. The carrier is the NumPy dtype that holds its bits."""

    carrier: np.dtype[Any]
    of_torch: str | None  # This is torch's name for it, or None for a NumPy array.

    def __str__(self) -> str:
        return self.of_torch or str(self.carrier)

    @property
    def is_float(self) -> bool:
        return self.carrier.kind == "f" or "float" in (self.of_torch or "")

    def same_as(self, other: "Dtype") -> bool:
        return self.carrier == other.carrier and str(self) == str(other)

    def view(self, data: Bytes, shape: tuple[int, ...], *, for_torch: bool) -> Any:
        array = np.ndarray(shape, self.carrier, data)
        if for_torch and not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return tensors.from_array(array, self.of_torch or array.dtype.name) if for_torch else array


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


@dataclass(frozen=True)
class TensorSlice:
    """This reads and writes the elements of a tensor that this process has.

    For an array or a plain tensor, that is all of them. For a DTensor, it is the local box.
    """

    local: Any  # This is an array, or a plain tensor.
    dtype: Dtype
    shape: tuple[int, ...]  # This is the shape of the whole tensor.
    box: Box
    may_repeat: bool = True  # Other ranks may have the same elements.
    is_replica: bool = False  # A rank earlier in the mesh has the same slice.

    @classmethod
    def of(cls, value: Any, what: str) -> "TensorSlice":
        if isinstance(value, np.ndarray):
            array = check_array(value, what)
            return cls(array, Dtype(array.dtype, None), array.shape, Box.whole(array.shape))
        shape, is_sharded = tuple(value.shape), hasattr(value, "__create_chunk_list__")
        if is_sharded:
            _check_layout(value, what)
        local = (value.to_local() if is_sharded else value).detach()
        kind = tensors.check_tensor(local, what)
        dtype = Dtype(kind.carrier, kind.name)
        if not is_sharded:
            return cls(local, dtype, shape, Box.whole(shape))
        if (place := value.device_mesh.get_coordinate()) is None or local.numel() == 0:
            return cls(local, dtype, shape, Box((0,), (0,)))
        [chunk] = value.__create_chunk_list__()
        box = Box(tuple(map(int, chunk.offsets)), tuple(map(int, chunk.sizes)))
        if box.shape != tuple(local.shape):
            raise TypeError(
                f"{what} is a DTensor whose shard has the shape {list(local.shape)}, where its "
                f"placements say {list(box.shape)}: pass shape and stride to from_local"
            )
        repeats = [
            at for at, each in zip(place, value.placements, strict=True) if each.is_replicate()
        ]
        return cls(local, dtype, shape, box, bool(repeats), any(repeats))

    @property
    def size_bytes(self) -> int:
        return self.box.size * self.dtype.carrier.itemsize

    @property
    def is_on_device(self) -> bool:
        return self.dtype.of_torch is not None and not self.local.is_cpu

    @property
    def tie_key(self) -> tuple[object, ...]:
        """Two slices have the same key if they hold the same elements of tied tensors."""
        return self.box, *tensors.tie_key(self.local)

    def memory(self, box: Box, dtype: Dtype) -> Bytes | None:
        """Return the memory of a box, if it is contiguous, on the CPU and of type `dtype`."""
        if not self.dtype.same_as(dtype):
            return None
        part = self.local[(*box.within(self.box), ...)]
        if self.dtype.of_torch is not None:
            if self.is_on_device or part.is_conj() or part.is_neg():
                return None
            part = tensors.to_array(part)
        return ranges.bytes_of(part) if part.flags.c_contiguous else None

    def slabs(self, most_bytes: int) -> Iterator[Box]:
        most = max(1, most_bytes // max(self.dtype.carrier.itemsize, 1))
        return self.box.slabs(self.box, most) if self.size_bytes else iter(())

    def read(self, box: Box) -> Bytes:
        """Return the bytes of a box in C order, without a copy if they are stored so."""
        part = self.local[(*box.within(self.box), ...)]
        if self.is_on_device:
            staged = self.dtype.view(
                staging(box.size * part.itemsize, self), box.shape, for_torch=True
            )
            part = staged.copy_(part)
        return stable_bytes(part if self.dtype.of_torch is None else tensors.to_array(part))

    def write(self, box: Box, data: Bytes, dtype: Dtype) -> None:
        index = (*box.within(self.box), ...)
        if self.dtype.of_torch is not None:
            with sys.modules["torch"].inference_mode():
                self.local[index].copy_(dtype.view(data, box.shape, for_torch=True))
        elif str(dtype) != str(dtype.carrier):  # Only torch can cast a type such as bfloat16.
            self.local[index] = dtype.view(data, box.shape, for_torch=True).float().numpy()
        else:
            self.local[index] = dtype.view(data, box.shape, for_torch=False)


def staging(size_bytes: int, tensor_slice: TensorSlice) -> Bytes:
    """Allocate a buffer for a copy to or from a slice, in pinned memory for a CUDA device.

    torch keeps such memory for its next use.
    """
    if not (tensor_slice.is_on_device and tensor_slice.local.is_cuda):
        return ranges.allocate(size_bytes)
    torch = sys.modules["torch"]
    pinned: Bytes = torch.empty(
        size_bytes, dtype=torch.uint8, device="cpu", pin_memory=True
    ).numpy()
    return pinned


def wait_for_devices(slices: list[TensorSlice]) -> None:
    """Wait until the devices of these slices have finished their work.

    The copies run on other threads, whose streams do not follow the caller's.
    """
    for device in {
        tensor_slice.local.device for tensor_slice in slices if tensor_slice.is_on_device
    }:
        sys.modules["torch"].get_device_module(device).synchronize(
            *[device] * (device.type == "cuda")
        )


def _check_layout(tensor: Any, what: str) -> None:
    """Refuse a DTensor whose local elements are not one box, as torch would describe them."""
    placements, sizes = tensor.placements, tensor.device_mesh.shape
    for number, placement in enumerate(placements):
        if placement.is_partial():
            raise TypeError(f"{what} is a DTensor of partial values: redistribute it first")
        later = zip(placements[number + 1 :], sizes[number + 1 :], strict=True)
        if (factor := getattr(placement, "split_factor", 1)) != 1 and factor != math.prod(
            size for each, size in later if getattr(each, "dim", None) == placement.dim
        ):
            raise TypeError(f"{what} is a DTensor whose shards are strided: redistribute it first")
