"""The slice that this process has of an array, a tensor on any device, or a DTensor."""

import functools
import inspect
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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
        return self == other or (self.carrier == other.carrier and str(self) == str(other))

    def wrap(self, array: NDArray[Any]) -> Any:
        """Turn an array of the carrier into the kind of value that was published."""
        return array if self.of_torch is None else tensors.from_array(array, self.of_torch)

    def view(self, data: Bytes, shape: tuple[int, ...], *, for_torch: bool) -> Any:
        array = np.ndarray(shape, self.carrier, data)
        if for_torch and not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        return tensors.from_array(array, self.of_torch or array.dtype.name) if for_torch else array


@functools.cache
def _dtype_of(kind: tensors.TensorType) -> Dtype:
    return Dtype(kind.carrier, kind.name)


def is_tensor(value: object) -> bool:
    return tensors.is_tensor(value) or isinstance(value, np.ndarray)


@dataclass(slots=True)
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
        if type(value) is sys.modules["torch"].Tensor or not hasattr(value, "placements"):
            kind, shape = tensors.check_tensor(value, what), tuple(value.shape)
            return cls(value.detach(), _dtype_of(kind), shape, Box.whole(shape))
        orders, shape = _sharding_orders(value, what), tuple(value.shape)
        local = value.to_local().detach()
        dtype = _dtype_of(tensors.check_tensor(local, what))
        if (place := value.device_mesh.get_coordinate()) is None or local.numel() == 0:
            return cls(local, dtype, shape, Box((0,), (0,)))
        box = _local_box(shape, orders, value.device_mesh.shape, place)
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

    @property
    def address(self) -> int | None:
        """This is where the elements begin, if they lie in C order in the CPU's memory."""
        local = self.local
        if self.dtype.of_torch is None:
            return int(local.ctypes.data) if local.flags.c_contiguous else None
        if not (local.is_cpu and local.is_contiguous()) or local.is_conj() or local.is_neg():
            return None
        return int(local.data_ptr())

    @property
    def span(self) -> tuple[int, int]:
        """These are the lowest address of an element, and the one after the highest."""
        local = self.local
        if self.dtype.of_torch is None:
            return _byte_bounds(local)
        start = local.data_ptr()
        if local.is_contiguous():
            return start, start + local.nbytes
        steps = zip(local.shape, local.stride(), strict=True)
        return start, start + (1 + sum((size - 1) * step for size, step in steps)) * local.itemsize

    def has_storage_up_to(self, address: int) -> bool:
        """FSDP and offloading free a tensor's storage, and leave its shape as it was."""
        if self.dtype.of_torch is None:
            return True
        storage = self.local.untyped_storage()
        return bool(address <= storage.data_ptr() + storage.nbytes())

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
        index = ... if box == self.box else (*box.within(self.box), ...)
        if self.dtype.of_torch is not None:
            with sys.modules["torch"].inference_mode():
                self.local[index].copy_(dtype.view(data, box.shape, for_torch=True))
        elif str(dtype) != str(dtype.carrier):  # Only torch can cast a type such as bfloat16.
            self.local[index] = dtype.view(data, box.shape, for_torch=True).float().numpy()
        else:
            self.local[index] = dtype.view(data, box.shape, for_torch=False)


def _byte_bounds(array: Any) -> tuple[int, int]:
    start = array.ctypes.data
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [(size - 1) * step for size, step in zip(array.shape, array.strides, strict=True)]
    back = sum(reach for reach in reaches if reach < 0)
    return start + back, start + sum(reaches) - back + array.itemsize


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


def wait_for_devices(slices: Iterable[TensorSlice]) -> None:
    """Wait until the devices of these slices have finished their work.

    The copies run on other threads, whose streams and current device are not the caller's.
    """
    for device in {
        tensor_slice.local.device for tensor_slice in slices if tensor_slice.is_on_device
    }:
        synchronize = sys.modules["torch"].get_device_module(device).synchronize
        # It takes no argument for a kind of device that a host has once, such as Apple's.
        synchronize(*[device] * bool(inspect.signature(synchronize).parameters))


def _sharding_orders(tensor: Any, what: str) -> dict[int, list[int]]:
    """For each axis of a DTensor, list the mesh's axes in the order in which they cut it.

    A plain shard cuts before those to its right, and a strided one, which FSDP lays over tensor
    parallelism, after them. Refuse a DTensor whose local elements are not one box.
    """
    orders, sizes = dict[int, list[int]](), tensor.device_mesh.shape
    for number, placement in reversed(list(enumerate(tensor.placements))):
        if placement.is_partial():
            raise TypeError(f"{what} is a DTensor of partial values: redistribute it first")
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):
            raise TypeError(f"{what} is a DTensor placed as {placement}: redistribute it first")
        order = orders.setdefault(placement.dim % tensor.ndim, [])
        if (factor := getattr(placement, "split_factor", 1)) == 1:
            order.insert(0, number)
        elif factor == math.prod(sizes[later] for later in order):
            order.append(number)
        else:
            raise TypeError(f"{what} is a DTensor whose shards are strided: redistribute it first")
    # Before 2.5, FSDP gives a strided shard the placement of a plain one.
    if any(order[1:] for order in orders.values()) and sys.modules["torch"].__version__ < "2.5":
        raise TypeError(f"{what} is a DTensor that is sharded twice, which needs a later PyTorch")
    return orders


def _local_box(
    shape: tuple[int, ...], orders: dict[int, list[int]], mesh: Sequence[int], place: Sequence[int]
) -> Box:
    """Cut a shape as `torch.chunk` does. torch's own box is wrong for uneven strided shards."""
    start, sizes = [0] * len(shape), list(shape)
    for axis, order in orders.items():
        for number in order:
            chunk = -(-sizes[axis] // mesh[number])
            skipped = min(sizes[axis], chunk * place[number])
            start[axis] += skipped
            sizes[axis] = min(chunk, sizes[axis] - skipped)
    return Box(tuple(start), tuple(sizes))
