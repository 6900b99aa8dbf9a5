"""The key hash. Equal keys get equal partitions whatever their type, on every platform.

Each value first becomes a 64-bit word that depends on what it means and not on how it is stored.
Golden values in the tests fix all of this: stored shuffles depend on it.
"""

import decimal
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from shuffled.rows.ranges import Bytes, Ints

Words = NDArray[np.uint64]
PartitionIds = NDArray[np.unsignedinteger[Any]]

NULL = np.uint64(0x7FF8_0000_0000_0000)
GAMMA = np.uint64(0x9E37_79B9_7F4A_7C15)

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9}
_NANOSECONDS |= {"h": 3600 * 10**9, "D": 86400 * 10**9, "W": 7 * 86400 * 10**9}
_CACHED_ROWS = 1 << 15


def mix(words: Words, scratch: Words | None = None) -> Words:
    """SplitMix64's finaliser, in place. No two words give the same result."""
    words ^= np.right_shift(words, np.uint64(30), out=scratch)
    words *= np.uint64(0xBF58_476D_1CE4_E5B9)
    words ^= np.right_shift(words, np.uint64(27), out=scratch)
    words *= np.uint64(0x94D0_49BB_1331_11EB)
    words ^= np.right_shift(words, np.uint64(31), out=scratch)
    return words


def id_type(partitions: int) -> np.dtype[Any]:
    """The narrowest type for partition ids, since NumPy sorts narrow ones much faster."""
    return np.min_scalar_type(partitions - 1)


def combine(columns: Sequence[Words]) -> Words:
    """One word for the words of several columns. The result may share their memory."""
    words = columns[0]
    for column in columns[1:]:
        words = mix(words + GAMMA) * GAMMA + column
    return words


def partitions_of(columns: Sequence[Words], partitions: int) -> PartitionIds:
    ids = np.empty(len(columns[0]), id_type(partitions))
    # Made once: under MALLOC_TRIM_THRESHOLD_, which Dask sets, each new array is faulted in.
    buffers = np.empty((2, min(len(ids), _CACHED_ROWS)), np.uint64)
    for start in range(0, len(ids), _CACHED_ROWS):  # each pass over a slice finds it in the cache
        rows = slice(start, start + _CACHED_ROWS)
        hashed, scratch = buffers[:, : len(ids) - start]
        mix(np.add(combine([column[rows] for column in columns]), GAMMA, out=hashed), scratch)
        hashed >>= np.uint64(32)
        hashed *= np.uint64(partitions)
        hashed >>= np.uint64(32)
        ids[rows] = hashed
    return ids


def of_array(values: NDArray[Any]) -> Words:
    """The words of a one-dimensional array. The result may share its memory."""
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
    """The words of strings that lie end to end."""
    whole = data.tobytes()
    return _of_strings(whole[a:b] for a, b in itertools.pairwise(offsets.tolist()))


def of_objects(values: Sequence[str | int | float | decimal.Decimal | None]) -> Words:
    words = np.empty(len(values), np.uint64)
    floats = {}
    for row, value in enumerate(values):
        if value is None:
            words[row] = NULL
        elif isinstance(value, str):
            words[row] = xxhash.xxh3_64_intdigest(value.encode(errors="surrogatepass"))
        elif not isinstance(value, float) and -(2**63) <= value < 2**64 and value == int(value):
            words[row] = int(value) % 2**64
        else:
            floats[row] = float(decimal.Decimal(value))  # a huge int becomes inf, not an error
    words[list(floats)] = _of_floats(np.array(list(floats.values())))
    return words


def _of_strings(strings: Iterable[bytes]) -> Words:
    return np.fromiter(map(xxhash.xxh3_64_intdigest, strings), np.uint64)


def _of_floats(values: NDArray[Any]) -> Words:
    with np.errstate(invalid="ignore", over="ignore"):  # signalling NaNs are keys like any other
        floats = values.astype(np.float64)
        whole = (floats == np.floor(floats)) & (floats >= -(2.0**63)) & (floats < 2.0**64)
        magnitudes = np.abs(np.where(whole, floats, 0)).astype(np.uint64)
        words = np.where(whole, np.where(floats < 0, -magnitudes, magnitudes), floats.view("u8"))
        words[np.isnan(floats)] = NULL
    return words


def _of_times(values: NDArray[Any]) -> Words:
    """Nanoseconds modulo 2**64, which no unit and no date overflows."""
    unit, step = np.datetime_data(values.dtype)
    if unit not in _NANOSECONDS:
        unit, step = "s" if unit in ("Y", "M") else "ns", 1
        values = values.astype(f"{values.dtype.kind}8[{unit}]")
    words = values.astype(np.int64).view(np.uint64) * np.uint64(_NANOSECONDS[unit] * step % 2**64)
    words[np.isnat(values)] = NULL
    return words
