"""The key hash. Equal keys get equal partitions whatever their type, on every platform.

Each value first becomes a 64-bit word that depends on what it means and not on how it is stored.
Golden values in the tests fix all of this: stored shuffles depend on it.
"""

import decimal
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.rows import ranges
from shuffled.rows.kernels import GAMMA, kernels, mix
from shuffled.rows.ranges import Bytes, Ints

Words = NDArray[np.uint64]
PartitionIds = NDArray[np.unsignedinteger[Any]]

NULL = np.uint64(0x7FF8_0000_0000_0000)

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9}
_NANOSECONDS |= {"h": 3600 * 10**9, "D": 86400 * 10**9, "W": 7 * 86400 * 10**9}


def id_type(partitions: int) -> np.dtype[Any]:
    """Return the narrowest type for partition ids, since NumPy sorts narrow ones much faster."""
    return np.min_scalar_type(partitions - 1)


def combine(columns: Sequence[Words]) -> Words:
    """Combine the words of several columns into one for each row. It may share their memory."""
    words = columns[0]
    for column in columns[1:]:
        words = mix(words + GAMMA) * GAMMA + column
    return words


def partitions_of(columns: Sequence[Words], partitions: int) -> PartitionIds:
    ids = np.empty(len(columns[0]), id_type(partitions))
    kernels.hash_words(ids, combine(columns), partitions)
    return ids


def of_array(values: NDArray[Any]) -> Words:
    """Return the words of a one-dimensional array. The result may share its memory."""
    match values.dtype.kind:
        case "b" | "u":
            return values.astype(np.uint64, copy=False)
        case "i":
            return values.astype(np.int64, copy=False).view(np.uint64)
        case "f":
            return _of_floats(values)
        case "M" | "m":
            return _of_times(values)
        case "S":
            return _of_strings(values.tolist())
        case "U":
            return _of_strings(text.encode(errors="surrogatepass") for text in values.tolist())
    raise TypeError(f"values of type {values.dtype} cannot be keys")


def of_ranges(data: Bytes, offsets: Ints) -> Words:
    """Return the words of strings that lie end to end."""
    words = np.empty(len(offsets) - 1, np.uint64)
    kernels.hash_strings(words, data.reshape(-1), offsets)
    return words


def of_objects(values: Sequence[str | int | float | decimal.Decimal | None]) -> Words:
    words = np.empty(len(values), np.uint64)
    floats, strings = {}, {}
    for row, value in enumerate(values):
        if value is None:
            words[row] = NULL
        elif isinstance(value, str):
            strings[row] = value.encode(errors="surrogatepass")
        elif not isinstance(value, float) and -(2**63) <= value < 2**64 and value == int(value):
            words[row] = int(value) % 2**64
        else:
            floats[row] = float(decimal.Decimal(value))  # a huge int becomes inf, not an error
    words[list(strings)] = _of_strings(strings.values())
    words[list(floats)] = _of_floats(np.array(list(floats.values())))
    return words


def _of_strings(strings: Iterable[bytes]) -> Words:
    strings = list(strings)
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    return of_ranges(np.frombuffer(b"".join(strings), np.uint8), ranges.offsets_of(lengths))


def _of_floats(values: NDArray[Any]) -> Words:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs are keys like any other
        floats = values.astype(np.float64)
        whole = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & (floats < 2.0**64)
        magnitudes = np.abs(np.where(whole, floats, 0)).astype(np.uint64)
        words = np.where(whole, np.where(floats < 0, -magnitudes, magnitudes), floats.view("u8"))
        words[np.isnan(floats)] = NULL
    return words


def _of_times(values: NDArray[Any]) -> Words:
    """Return times as nanoseconds modulo 2**64, which no unit and no date overflows."""
    unit, step = np.datetime_data(values.dtype)
    if unit not in _NANOSECONDS:
        unit, step = "s" if unit in ("Y", "M") else "ns", 1
        values = values.astype(f"{values.dtype.kind}8[{unit}]")
    words = values.astype(np.int64).view(np.uint64) * np.uint64(_NANOSECONDS[unit] * step % 2**64)
    words[np.isnat(values)] = NULL
    return words
