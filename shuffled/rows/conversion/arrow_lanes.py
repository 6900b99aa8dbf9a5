"""Arrow arrays as lanes, and back.

Whatever Arrow leaves open (the bytes under a null, offsets, a dictionary's codes) is left out or
set to zero, so equal values always give equal lanes.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shuffled.rows import ranges
from shuffled.rows.conversion import arrow_types as kinds
from shuffled.rows.conversion import compute as pc
from shuffled.rows.conversion.arrow_types import Path
from shuffled.rows.hashing import keys
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import LENGTH, Lane, RowLayout, Rows, lengths_lane
from shuffled.rows.ranges import Bytes, Ints


def layout_of(stored: pa.Schema) -> RowLayout:
    lanes: list[Lane] = []
    levels = 1

    def add(kind: pa.DataType, level: int) -> None:
        nonlocal levels
        if pa.types.is_null(kind):
            return
        lanes.append(Lane(level, 1, mask=True))
        if pa.types.is_struct(kind):
            for field in kind:
                add(field.type, level)
        elif kinds.is_list(kind) or kinds.is_bytes(kind):
            inner, levels = levels, levels + 1
            lanes.append(Lane(level, LENGTH.itemsize, opens=inner))
            if kinds.is_list(kind):
                add(kind.value_type, inner)
            else:
                lanes.append(Lane(inner, 1))
        else:
            lanes.append(Lane(level, 1 if pa.types.is_boolean(kind) else kind.byte_width))

    for field in stored:
        add(field.type, 0)
    return RowLayout(tuple(lanes))


def encode(arrays: Iterable[pa.Array], count: int) -> Iterator[Bytes]:
    """Yield the lanes of some arrays, each of which has `count` items."""
    no_mask = np.empty((count, 0), np.uint8)
    for array in arrays:
        if not kinds.is_simple(kind := array.type):
            kind = (array := plain(array)).type
            if pa.types.is_null(kind):
                continue
        nulls = _nulls(array)
        yield no_mask if nulls is None else nulls.view(np.uint8).reshape(-1, 1)
        if kinds.is_bytes(kind):
            data, offsets = strings_of(array)
            yield lengths_lane(offsets[1:] - offsets[:-1])
            yield data.reshape(-1, 1)
        elif kinds.is_list(kind):
            yield lengths_lane(pc.list_value_length(array).fill_null(0).to_numpy())
            yield from encode([items := array.flatten()], len(items))
        elif pa.types.is_struct(kind):
            yield from encode(array.flatten(), count)
        else:
            values = _fixed(array)
            yield values if nulls is None else _cleared(values, nulls)


def _cleared(values: Bytes, nulls: NDArray[np.bool_]) -> Bytes:
    """Copy rows of bytes with zeros for the nulls, in words that are as wide as possible."""
    words = values.view(f"u{math.gcd(values.shape[1], 8)}") if values.size else values
    return (words * ~nulls[:, None]).view(np.uint8)


def words_of(array: pa.Array) -> Words | None:
    """Return the key hash's words for a column, or None if its type cannot be a key."""
    array = plain(array)
    kind = array.type
    if pa.types.is_null(kind):
        return np.full(len(array), keys.NULL)
    if pa.types.is_decimal(kind):
        return keys.of_objects(array.to_pylist())
    if kinds.is_bytes(kind):
        words = keys.of_ranges(*strings_of(array))
    elif pa.types.is_fixed_size_binary(kind):
        words = keys.of_ranges(_fixed(array), np.arange(len(array) + 1) * kind.byte_width)
    elif dtypes := kinds.numpy_types(kind):
        values = _fixed(array).reshape(-1).view(dtypes[0])
        words = keys.of_array(values.astype(dtypes[1], copy=False))
    else:
        return None
    nulls = _nulls(array)
    return words if nulls is None else np.where(nulls, keys.NULL, words)


def sampled_words(array: pa.Array, rows: Ints) -> Words | None:
    """Return a hash of the bytes of those rows that are not null, if the array is flat."""
    if (nulls := _nulls(array)) is not None:
        rows = rows[~nulls[rows]]
    if kinds.is_bytes(array.type):
        data, offsets = strings_of(array)
        lengths = offsets[rows + 1] - (starts := offsets[rows])
        return keys.of_ranges(ranges.gather(data, starts, lengths), ranges.offsets_of(lengths))
    if pa.types.is_boolean(array.type) or not (width := getattr(array.type, "byte_width", 0)):
        return None
    return keys.of_ranges(_fixed(array)[rows].reshape(-1), np.arange(len(rows) + 1) * width)


def plain(array: pa.Array) -> pa.Array:
    """Return the same values without an extension, a dictionary, views or a map around them."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(kind):
        values = plain(array.dictionary)
        return plain(values.cast(kinds.stored_type(kind)).take(array.indices))
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return array.cast(kinds.stored_type(kind))
    if pa.types.is_map(kind):
        entries = pa.list_(array.values.type)
        buffers = array.buffers()[:2]
        return pa.Array.from_buffers(entries, len(array), buffers, -1, array.offset, [array.values])
    return array


def _nulls(array: pa.Array) -> NDArray[np.bool_] | None:
    if not array.null_count:
        return None
    valid, skip = np.frombuffer(array.buffers()[0], np.uint8)[array.offset // 8 :], array.offset % 8
    bits = np.unpackbits(valid, count=skip + len(array), bitorder="little")
    nulls: NDArray[np.bool_] = bits[skip:] == 0
    return nulls


def _fixed(array: pa.Array) -> Bytes:
    if pa.types.is_boolean(kind := array.type):
        flags: NDArray[np.bool_] = array.fill_null(False).to_numpy(zero_copy_only=False)
        return flags.view(np.uint8).reshape(-1, 1)
    count, width = len(array), kind.byte_width
    if count * width == 0:
        return np.empty((count, width), np.uint8)
    return np.ndarray((count, width), np.uint8, array.buffers()[1], array.offset * width)


def strings_of(array: pa.Array) -> tuple[Bytes, Ints]:
    if len(array) == 0:
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = array.buffers()
    dtype = np.dtype(kinds.offset_type(array.type))
    offsets = np.frombuffer(offsets, dtype, len(array) + 1, array.offset * dtype.itemsize)
    offsets, data = offsets.astype(np.int64), np.frombuffer(data or b"", np.uint8)
    nulls = _nulls(array)
    if nulls is not None and np.diff(offsets)[nulls].any():
        lengths = np.where(nulls, 0, np.diff(offsets))
        return ranges.gather(data, offsets[:-1], lengths), ranges.offsets_of(lengths)
    return data[offsets[0] : offsets[-1]], offsets - offsets[0]


class LaneDecoder:
    """This builds Arrow's columns from the lanes of some rows. Ask for the columns in order."""

    def __init__(self, rows: Rows, categories: Mapping[Path, pa.Array | None]) -> None:
        self._offsets = rows.offsets
        self._lanes = zip(rows.layout.lanes, rows.lanes, strict=True)
        self._categories = categories

    def array(self, kind: pa.DataType, count: int, path: Path) -> pa.Array:
        if kinds.is_simple(kind):
            (_, mask), (_, data) = next(self._lanes), next(self._lanes)
            return pa.Array.from_buffers(kind, count, [_validity(mask), _buffer(data)])
        if isinstance(kind, pa.BaseExtensionType):
            return kind.wrap_array(self.array(kind.storage_type, count, path))
        if pa.types.is_dictionary(kind):
            values = self.array(kinds.stored_type(kind), count, path)
            return _categorical(values, kind, self._categories.get(path))
        if pa.types.is_null(kind):
            return pa.nulls(count)
        if kinds.is_view(kind) and kinds.is_bytes(kind):
            return _cast(self.array(kinds.stored_type(kind), count, path), kind)
        _, mask = next(self._lanes)
        valid = _validity(mask)
        if pa.types.is_struct(kind):
            children = [self._field(field, count, (*path, field.name), mask) for field in kind]
            return pa.Array.from_buffers(kind, count, [valid], children=children)
        lane, data = next(self._lanes)
        if lane.opens is None:
            values = _bits(data) if pa.types.is_boolean(kind) else _buffer(data)
            return pa.Array.from_buffers(kind, count, [valid, values])
        offsets = self._offsets[lane.opens]
        if kinds.is_list(kind):
            items = self.array(kinds.item_field(kind).type, int(offsets[-1]), (*path, ""))
            return _list(kind, valid, offsets, items)
        starts = _buffer(offsets.astype(kinds.offset_type(kind)))
        return pa.Array.from_buffers(kind, count, [valid, starts, _buffer(next(self._lanes)[1])])

    def _field(self, field: pa.Field, count: int, path: Path, parent_mask: Bytes) -> pa.Array:
        array = self.array(field.type, count, path)
        if field.nullable or not array.null_count or array.null_count != parent_mask.sum():
            return array
        # Its nulls are only its parent's, and Parquet refuses nulls in a required field.
        if not (pa.types.is_primitive(array.type) or kinds.is_bytes(array.type)):
            return array
        return pa.Array.from_buffers(array.type, count, [None, *array.buffers()[1:]])


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Cast an array.

    Old pyarrow gives short views a data buffer that is null, and crashes when it exports it.
    """
    array = array.cast(kind)
    if kinds.is_view(kind) and any(data is None for data in array.buffers()[2:]):
        return pa.Array.from_buffers(kind, len(array), array.buffers()[:2], -1, array.offset)
    return array


def _buffer(data: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(data if data.size and data.flags.c_contiguous else ranges.bytes_of(data))


def _validity(mask: Bytes) -> pa.Buffer | None:
    return _bits(mask == 0) if mask.size and mask.any() else None


def _bits(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags.reshape(-1), bitorder="little"))


def _list(kind: pa.DataType, valid: pa.Buffer | None, offsets: Ints, items: pa.Array) -> pa.Array:
    lengths = offsets[1:] - offsets[:-1]
    if pa.types.is_fixed_size_list(kind):
        buffers = []
        if len(items) != len(lengths) * kind.list_size:  # Arrow keeps slots under a null list
            items = _with_gaps(items, np.repeat(lengths > 0, kind.list_size))
    else:
        arrays = [offsets[:-1], lengths] if kinds.is_view(kind) else [offsets]
        buffers = [_buffer(array.astype(kinds.offset_type(kind))) for array in arrays]
    return pa.Array.from_buffers(kind, len(lengths), [valid, *buffers], children=[items])


def _with_gaps(items: pa.Array, is_item: NDArray[np.bool_]) -> pa.Array:
    """Spread the items over the slots that `is_item` marks. The other slots may hold anything."""
    if len(items) == 0:
        return pa.nulls(len(is_item), items.type)
    slots = np.maximum(np.cumsum(is_item) - 1, 0)
    try:
        return items.take(slots)
    except pa.ArrowNotImplementedError:  # Arrow cannot take from views.
        consecutive = np.split(slots, np.flatnonzero(np.diff(slots) != 1) + 1)
        return pa.concat_arrays([items.slice(each[0], len(each)) for each in consecutive])


def _categorical(values: pa.Array, kind: pa.DataType, categories: pa.Array | None) -> pa.Array:
    if categories is None:
        categories = pc.unique(values).drop_null()
    codes = pc.index_in(values, value_set=categories).cast(kind.index_type)
    assert codes.null_count == values.null_count, "a value is not among its column's categories"
    dictionary = _cast(categories, kind.value_type)
    return pa.DictionaryArray.from_arrays(codes, dictionary, ordered=kind.ordered)
