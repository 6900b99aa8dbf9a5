"""Copies sequences of numbers into padded arrays, for packing and for a loader's batches."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Ints


def check_fillers(pad: Any) -> dict[str, Any]:
    """Check an argument `pad`, which maps columns to the numbers that fill them up."""
    if not isinstance(pad, Mapping):
        raise TypeError(f"pad must be a dict such as {{'input_ids': 0}}, not {pad!r}")
    for name, filler in pad.items():
        if not isinstance(filler, numbers.Real | np.bool_):
            hint = ": if a tokenizer has no pad_token_id, take 0" if filler is None else ""
            raise TypeError(f"pad must give {name!r} a number, not {filler!r}{hint}")
    return dict(pad)


class Spreader:
    """This copies ranges of one column's values to their places, and puts a filler between them.

    Integers become int64, which torch needs for labels. Floats and booleans keep their type.
    """

    def __init__(self, values: NDArray[Any], filler: Any, name: str) -> None:
        kind = values.dtype.kind
        self._wide = np.dtype(np.float64 if kind == "f" else np.int64)
        self._dtype = self._wide if kind in "iu" else values.dtype.newbyteorder("=")
        is_whole = -(2**63) <= filler < 2**63 and filler == int(filler)
        if (kind in "iu" and not is_whole) or (kind == "b" and filler not in (0, 1)):
            raise ValueError(f"the column {name!r} holds {values.dtype}, so {filler} cannot pad it")
        self._values = np.ascontiguousarray(
            values, None if values.dtype == np.int32 else self._wide
        )
        self._filler = np.array(filler, self._wide).view(np.int64).item()

    def spread(self, size: int, places: Ints, at: Ints, lengths: Ints) -> NDArray[Any]:
        """Return `size` items, with the range from each of `at` in its place. The places rise."""
        target: NDArray[Any] = np.empty(size, self._wide)
        kernels.spread(target, places, self._values, at, lengths, self._filler)
        return target if self._dtype is self._wide else target.astype(self._dtype, copy=False)
