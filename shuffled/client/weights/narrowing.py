"""The `dtype` of `publish`: which tensors it casts to which type, and the cast of one slab."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shuffled.base.errors import SchemaError
from shuffled.client.weights import casts
from shuffled.client.weights.boxes import Box
from shuffled.client.weights.slices import Dtype, TensorSlice
from shuffled.rows import ranges
from shuffled.rows.conversion import tensors, trees
from shuffled.rows.ranges import Bytes

_TARGETS = ("bfloat16", "float16", "float32", "float64")
_INFINITY_BITS = {"bfloat16": 0x7F80, "float16": 0x7C00, "float32": 0x7F80_0000}


class Narrowing:
    """This class chooses the type in which each tensor is sent."""

    def __init__(self, dtype: Any) -> None:
        is_function = callable(dtype) and not isinstance(dtype, type)  # as `np.float16` is
        self._function: Callable[[str, Any], Any] | None = dtype if is_function else None
        self._target = None if is_function else _check_target(dtype, "dtype")

    def choose(self, path: trees.Path, tensor: Any, given: Dtype) -> Dtype | None:
        """Return the type to cast a tensor to, or None if it keeps its own."""
        item_bytes, target = given.carrier.itemsize, self._target
        if not given.is_float:
            return None
        if casts.is_quantized(given) and self._function is None:
            raise ValueError(
                f"{trees.name_of(path)} is {given}, and its scales have to keep their type: pass "
                "as dtype a function of the name and the tensor, which returns None for the scales"
            )
        if item_bytes not in (4, 8):
            return None
        if self._function is not None:
            name = ".".join(map(str, path))
            target = _check_target(self._function(name, tensor), f"the dtype for {name!r}")
        if target is None or target == f"float{8 * item_bytes}":
            return None
        return _dtype(target, given.of_torch is not None)


def _check_target(dtype: Any, what: str) -> str | None:
    if dtype is None:
        return None
    name = kind.name if (kind := tensors.type_of(dtype)) else None
    if isinstance(dtype, str):
        name = dtype
    elif isinstance(dtype, np.dtype | type):
        with contextlib.suppress(TypeError):
            name = np.dtype(dtype).name
    if name is None:
        raise TypeError(f"{what} must be a dtype or None, not {type(dtype).__name__}")
    if name not in _TARGETS:
        raise ValueError(
            f"{what} must be one of {', '.join(_TARGETS)}, not {name}: a narrower type needs "
            "scales, so quantize the tensors before you publish them"
        )
    return name


@functools.cache
def _dtype(name: str, of_torch: bool) -> Dtype:
    """NumPy has no bfloat16, so an array of that type comes back as a tensor."""
    if name == "bfloat16":
        return Dtype(np.dtype("i2"), name)
    return Dtype(np.dtype(name), name if of_torch else None)


def read_as(source: TensorSlice, box: Box, dtype: Dtype, path: trees.Path) -> Bytes:
    """Return the bytes of a box in another type. A tensor is cast on its own device."""
    given = source.local if box is source.box else source.local[(*box.within(source.box), ...)]
    if dtype.of_torch is None:
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            cast = given.astype(dtype.carrier, order="C")
    else:
        if isinstance(given, np.ndarray):
            native = given.astype(given.dtype.newbyteorder("="), order="C")
            given = tensors.from_array(native, native.dtype.name)
        cast = given.to(getattr(sys.modules["torch"], dtype.of_torch))
    result = TensorSlice.of(cast, "a slab")
    if (address := result.address) is None:
        data = result.read(result.box)
    else:
        data = ranges.at_address(address, result.size_bytes, result)
    if not _is_finite(data, dtype) and (
        value := casts.overflowing(source.read(box), source.dtype, dtype)
    ):
        raise SchemaError(
            f"{trees.name_of(path)} has the value {value:g}, which would be infinite in {dtype}: "
            "pass a dtype with a wider range, or a function that returns None for this tensor"
        )
    return data


def _is_finite(data: Bytes, dtype: Dtype) -> bool:
    """Compare the bits as integers, which needs no memory and works for bfloat16 too."""
    if (infinity := _INFINITY_BITS.get(str(dtype))) is None:
        return True  # Nothing is beyond float64.
    width = dtype.carrier.itemsize
    positive, negative = data.view(f"i{width}").max(), data.view(f"u{width}").max()
    return bool(positive < infinity and negative < (1 << (8 * width - 1)) + infinity)
