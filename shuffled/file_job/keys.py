"""Sort keys: for each row, bytes that compare as its values do, and are equal only if they are.

A value has the same key whatever its type's width or unit, so files of different types agree. A key
is a byte for the kind of value and then the value, and no key is the start of another.
"""

import decimal
import json
import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Bytes, Ints

# Inverted for a descending order, each of these still comes before the last two.
END, _NUMBER, _DECIMAL, _TIME, _TEXT, NESTED, _JSON, _BOOLEAN = 0, *range(0x10, 0x80, 0x10)
_NAN, _NULL = 0xFE, 0xFF

_EXACT = 2**53  # up to here, a float holds every integer
_SIGN = np.uint64(1 << 63)
# The nearest float, and what an integer has beyond it.
_NUMBER_KEY = np.dtype([("kind", "u1"), ("float", ">u8"), ("rest", ">u2")])
_TIME_KEY = np.dtype([("kind", "u1"), ("seconds", ">u8"), ("attoseconds", ">u8")])
_PER_SECOND = {unit: 1000**n for n, unit in enumerate(["s", "ms", "us", "ns", "ps", "fs", "as"])}


class SortKeys(NamedTuple):
    """These are the sort keys of some rows, as strings of bytes that lie end to end."""

    data: Bytes
    offsets: Ints

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def nulls(self) -> NDArray[np.bool_]:
        """This marks the keys that stand for null. The keys must be those of one column."""
        found: NDArray[np.bool_] = self.lengths == 1
        found[found] = self.data[self.offsets[:-1][found]] == _NULL
        return found

    def at(self, row: int) -> bytes:
        return self.data[self.offsets[row] : self.offsets[row + 1]].tobytes()


def of_objects(values: list[Any]) -> SortKeys:
    return of_bytes([_of_object(value) for value in values])


def plain(value: Any) -> Any:
    """Return what stands for a JSON value or some bytes, in a key and in the key hash."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return json.dumps(value, sort_keys=True) if isinstance(value, list | dict) else value


def of_bytes(keys: list[bytes]) -> SortKeys:
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    return SortKeys(np.frombuffer(b"".join(keys), np.uint8), ranges.offsets_of(lengths))


def of_fixed(items: NDArray[Any]) -> SortKeys:
    """Take the bytes of each row of an array as its key."""
    width = items.nbytes // max(len(items), 1)
    return SortKeys(ranges.bytes_of(items), np.arange(len(items) + 1) * width)


def marks(count: int, byte: int) -> SortKeys:
    return of_fixed(np.full(count, byte, np.uint8))


def side_by_side(parts: Sequence[SortKeys]) -> SortKeys:
    """Join each row's keys from all parts into one key."""
    if len(parts) == 1:
        return parts[0]
    offsets = np.sum([part.offsets - part.offsets[0] for part in parts], axis=0)
    data, to = np.empty(offsets[-1], np.uint8), offsets[:-1].copy()
    for part in parts:
        kernels.copy_ranges(data, to, part.data, part.offsets[:-1], lengths := part.lengths)
        to += lengths
    return SortKeys(data, offsets)


def with_nulls(keys: SortKeys, nulls: NDArray[np.bool_], mark: int = _NULL) -> SortKeys:
    if not nulls.any():
        return keys
    source = np.append(keys.data, np.uint8(mark))
    starts = np.where(nulls, len(keys.data), keys.offsets[:-1])
    lengths = np.where(nulls, 1, keys.lengths)
    return SortKeys(ranges.gather(source, starts, lengths), ranges.offsets_of(lengths))


def inverted(keys: SortKeys) -> SortKeys:
    data, starts = ~keys.data, keys.offsets[:-1]
    last = starts[keys.data[starts] >= _NAN]
    data[last] = keys.data[last]
    return SortKeys(data, keys.offsets)


def of_array(values: NDArray[Any]) -> SortKeys:
    count, kind = len(values), values.dtype.kind
    if values.ndim > 1:
        items = of_array(values.reshape(-1))
        return SortKeys(
            items.data, items.offsets[np.arange(count + 1) * math.prod(values.shape[1:])]
        )
    if values.dtype.names:
        return side_by_side([of_array(values[name]) for name in values.dtype.names])
    if kind == "b":
        return of_fixed(np.stack([np.full(count, _BOOLEAN), values], 1).astype(np.uint8))
    if kind == "c":
        return side_by_side([of_array(values.real), of_array(values.imag)])
    if kind in "iuf":
        return _of_numbers(values)
    if kind in "Mm":
        return _of_times(values)
    return of_objects(values.tolist())


def _of_numbers(values: NDArray[Any]) -> SortKeys:
    items = np.empty(len(values), _NUMBER_KEY)
    with np.errstate(invalid="ignore", over="ignore"):
        floats = np.add(values, 0.0, dtype=np.float64, casting="unsafe")  # -0.0 becomes 0.0
    bits = floats.view(np.int64) >> 63
    bits |= np.int64(-(2**63))
    bits ^= floats.view(np.int64)
    # NumPy is slow to change the byte order of a field, but not of a whole array.
    swapped = items.view(_NUMBER_KEY.newbyteorder("="))
    swapped["kind"], swapped["rest"] = _NUMBER, np.array(0x8000, ">u2").view(np.uint16)
    swapped["float"] = bits.astype(">i8").view(np.uint64)
    if values.dtype.kind == "f":
        return with_nulls(of_fixed(items), np.isnan(floats), _NAN)
    if len(values) and max(-floats.min(), floats.max()) >= _EXACT:
        halves = (floats / 2).astype(values.dtype)  # the float itself may be too large
        rests = (values - halves - halves).astype(np.int64)
        items["rest"] = np.where(abs(floats) >= _EXACT, rests, 0) + 0x8000
    return of_fixed(items)


def _of_times(values: NDArray[Any]) -> SortKeys:
    unit = np.datetime_data(values.dtype)[0]
    unit = unit if unit in _PER_SECOND else "s"
    ticks = values.astype(f"{values.dtype.kind}8[{unit}]").view(np.int64)
    seconds, rest = np.divmod(ticks, _PER_SECOND[unit])
    items = np.empty(len(values), _TIME_KEY)
    items["kind"], items["seconds"] = _TIME, seconds.view(np.uint64) ^ _SIGN
    items["attoseconds"] = rest * (10**18 // _PER_SECOND[unit])
    return with_nulls(of_fixed(items), np.isnat(values))


def of_texts(data: Bytes, offsets: Ints) -> SortKeys:
    """Make the keys of some texts.

    A text ends with the byte 0. So within it, 0 becomes 1 1, and 1 becomes 1 2.
    """
    if len(data) and data.min() < 2:
        low = np.flatnonzero(data < 2)
        data = np.insert(data + (data < 2), low, 1)
        offsets = offsets + np.searchsorted(low, offsets)
    count = len(offsets) - 1
    keys = SortKeys(np.empty(len(data) + 2 * count, np.uint8), offsets + 2 * np.arange(count + 1))
    keys.data[keys.offsets[:-1]], keys.data[keys.offsets[1:] - 1] = _TEXT, END
    kernels.copy_ranges(keys.data, keys.offsets[:-1] + 1, data, offsets[:-1], np.diff(offsets))
    return keys


def _of_object(value: Any) -> bytes:
    if value is None:
        return bytes([_NULL])
    if isinstance(value, bool):
        return bytes([_BOOLEAN, value])
    if isinstance(value, int | float):
        return _of_number(value)
    if isinstance(value, decimal.Decimal):
        return bytes([_DECIMAL]) + _of_decimal(value)
    kind = _JSON if isinstance(value, list | dict) else _TEXT
    text = value if isinstance(value, bytes) else plain(value).encode(errors="surrogatepass")
    return bytes([kind]) + text.replace(b"\1", b"\1\2").replace(b"\0", b"\1\1") + b"\0"


def _of_number(value: float) -> bytes:
    if value != value:
        return bytes([_NAN])
    nearest = float(decimal.Decimal(value) if abs(value) >= 2**1023 else value) + 0.0
    [bits] = struct.unpack(">Q", struct.pack(">d", nearest))
    start: bytes = bytes([_NUMBER]) + (bits ^ (2**64 - 1 if bits >> 63 else 1 << 63)).to_bytes(8)
    if value == nearest or abs(value) < 2**64:
        return start + (0x8000 + (value != nearest and int(value) - int(nearest))).to_bytes(2)
    return (
        start + (b"\xff\xff" if value > nearest else b"\0\0") + _of_decimal(decimal.Decimal(value))
    )


def _of_decimal(value: decimal.Decimal) -> bytes:
    if not value:
        return b"\1"
    if value.is_infinite():
        return b"\3" if value > 0 else b"\0\0"
    digits = bytes(digit + 1 for digit in value.as_tuple().digits).rstrip(b"\1")
    size = (value.adjusted() + 2**31).to_bytes(4) + digits + b"\0"
    return b"\2" + size if value > 0 else b"\0" + bytes(255 - byte for byte in size)
