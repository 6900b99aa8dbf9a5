"""Torch's tensors as NumPy arrays, and back. torch is imported only to hand one out."""

import functools
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shuffled.base.extras import need_extra

# NumPy has these under the same names. The bits of all others travel as integers.
_SHARED = {"bool", "float16", "float32", "float64", "complex64", "complex128"}
_SHARED |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}


class TensorType(NamedTuple):
    """This pairs a dtype of torch with the NumPy dtype that carries its bits."""

    name: str  # This is torch's name for it, such as "bfloat16".
    carrier: np.dtype[Any]

    @property
    def is_opaque(self) -> bool:
        """An opaque type's values are not those of its carrier, as with bfloat16."""
        return self.name not in _SHARED


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def type_of(dtype: Any) -> TensorType | None:
    """Describe a dtype of torch, or return None for anything else."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(dtype, torch.dtype):
        return None
    return _type_of(dtype)


@functools.cache
def _type_of(dtype: Any) -> TensorType:
    name = str(dtype).removeprefix("torch.")
    return TensorType(name, np.dtype(name if name in _SHARED else f"i{dtype.itemsize}"))


def check_tensor(tensor: Any, what: str) -> TensorType:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise TypeError(f"{what} is a sparse, quantized or nested tensor: make it a dense one")
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise TypeError(f"{what} is a tensor without data")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{what} is a {type(tensor).__name__}: make it a plain tensor")
    return _type_of(tensor.dtype)


def tie_key(tensor: Any) -> tuple[object, ...]:
    """Return a key that two tensors or arrays share only if they are tied.

    Tied tensors show the same memory in the same way, like an embedding and an output layer that
    share their weights. A key is valid only while its tensor lives.
    """
    if isinstance(tensor, np.ndarray):
        return tensor.ctypes.data, tensor.dtype, tensor.shape, tensor.strides
    memory = tensor.device, tensor.data_ptr()
    return *memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def to_array(tensor: Any, what: str = "a tensor") -> NDArray[Any]:
    """Return a tensor as an array, which shares the memory of a tensor on the CPU."""
    kind = check_tensor(tensor, what)
    if not kind.is_opaque:
        shared: NDArray[Any] = tensor.numpy(force=True)
        return shared
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    array: NDArray[Any] = plain.view(getattr(sys.modules["torch"], kind.carrier.name)).numpy()
    return array


def from_array(array: NDArray[Any], name: str) -> Any:
    if sys.modules.get("torch") is None:
        need_extra("torch", "torch", needed_by="data that holds tensors")
    dtype, torch = _find_dtype(name, array.dtype), sys.modules["torch"]
    if array.size == 0:
        return torch.empty(array.shape, dtype=dtype, device="cpu")
    return torch.from_numpy(array) if name in _SHARED else torch.from_numpy(array).view(dtype)


@functools.cache
def _find_dtype(name: str, carrier: np.dtype[Any]) -> Any:
    import torch

    # With `getattr`, a peer's text could import one of torch's modules.
    kind = type_of(dtype := vars(torch).get(name))
    if kind is None or name.startswith("q") or kind.carrier != carrier:
        raise ValueError(f"torch {torch.__version__} has no dtype {name!r} in {carrier}")
    return dtype
