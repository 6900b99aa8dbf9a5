"""Which casts a load makes, and which values they would destroy."""

import numpy as np

from shuffled.client.weights.slices import Dtype
from shuffled.rows.ranges import Bytes

_BFLOAT16_OVERFLOWS_FROM = (2 - 2**-8) * 2.0**127  # It lies half a step above the largest value.


def is_quantized(dtype: Dtype) -> bool:
    """Floats of fewer than 16 bits mean nothing without scales, which are tensors of their own."""
    return dtype.is_float and dtype.carrier.itemsize < 2


def may_overflow(source: Dtype, target: Dtype) -> bool:
    """Tell whether a cast between floats of at least 16 bits narrows their range."""
    source_bytes, target_bytes = source.carrier.itemsize, target.carrier.itemsize
    is_to_half = source.of_torch == "bfloat16" and target.of_torch != "bfloat16"
    return target_bytes < source_bytes or (target_bytes == source_bytes and is_to_half)


def overflowing(data: Bytes, source: Dtype, target: Dtype) -> float | None:
    """Return a finite value among these bytes that would be infinite after the cast."""
    if source.of_torch == "bfloat16":
        values = (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = data.view(source.carrier)
    with np.errstate(all="ignore"):
        extremes = np.array([values.min(), values.max()])
        if not np.isfinite(extremes).all():
            finite = values[np.isfinite(values)]
            extremes = np.array([finite.min(initial=0), finite.max(initial=0)])
        # torch rounds to float32 on its way to a narrower type.
        cast = extremes.astype(np.float32) if target.carrier.itemsize <= 4 else extremes
        if target.of_torch == "bfloat16":
            is_lost = np.abs(cast.astype(np.float64)) >= _BFLOAT16_OVERFLOWS_FROM
        else:
            is_lost = np.isinf(cast.astype(target.carrier))
    return float(extremes[is_lost][0]) if is_lost.any() else None
