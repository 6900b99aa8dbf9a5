"""Arrow's tensors, at any depth of a column, for users who would otherwise see them flattened."""

import itertools
import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.MapType


def to_rows(table: pa.Table) -> list[dict[str, Any]]:
    """Return what `to_pylist` does, except that a tensor is a NumPy array of its shape."""
    names, columns = table.column_names, map(to_list, table.columns)
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def to_list(column: pa.ChunkedArray) -> list[Any]:
    if column.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        texts: list[Any] = column.to_numpy().tolist()  # Older pyarrow's `to_pylist` is much slower.
        return texts
    return [value for chunk in column.chunks for value in _values(chunk)]


def to_array(column: pa.ChunkedArray) -> np.ndarray[Any, Any] | None:
    """Convert numbers, or fixed-size lists or tensors of them. All else, or a null, gives None."""
    if not _is_block(column.type):
        return None
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    shape = [len(array)]
    while not (array.null_count or pa.types.is_primitive(array.type)):
        if isinstance(array.type, pa.FixedShapeTensorType):
            array, axes = items_of(array)
        else:
            array, axes = _list_items(array)[0], [array.type.list_size]
        shape += axes
    if array.null_count:
        return None
    values = array.to_numpy(zero_copy_only=False)
    if not values.flags.writeable and len(values):  # torch needs that, if the memory allows it.
        values = np.ndarray(
            len(values), values.dtype, array.buffers()[1], array.offset * values.itemsize
        )
    shaped: np.ndarray[Any, Any] = values.reshape(shape)
    return shaped


def _is_block(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.FixedSizeListType | pa.FixedShapeTensorType):
        return _is_block(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def is_list_of_numbers(kind: pa.DataType) -> bool:
    """Lists that are all empty have items of the type null, and count too."""
    if not isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return False
    item = kind.value_type
    return bool(item == pa.null() or (_is_block(item) and pa.types.is_primitive(item)))


def find_null(lists: pa.ChunkedArray) -> int | None:
    """Return the number of a list that is null or holds a null, if there is one."""
    if lists.null_count:
        return int(pc.index(lists.is_null(), True).as_py())
    if not (items := pc.list_flatten(lists)).null_count:
        return None
    return int(pc.list_parent_indices(lists)[pc.index(items.is_null(), True).as_py()].as_py())


def flatten(lists: pa.ChunkedArray) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]:
    """Return the numbers of lists without nulls end to end, and the length of each list."""
    items, lengths = pc.list_flatten(lists), np.asarray(pc.list_value_length(lists), np.int64)
    return np.empty(0, np.int64) if items.type == pa.null() else np.asarray(items), lengths


def as_lists(table: pa.Table) -> pa.Table:
    """Replace each tensor by a level of lists for each axis, for engines without tensors."""
    for number, field in enumerate(table.schema):
        if _has_tensors(field.type):
            table = table.set_column(number, field.name, _nested(table[number].combine_chunks()))
    return table


def _has_tensors(kind: pa.DataType) -> bool:
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return isinstance(kind, pa.FixedShapeTensorType) or any(map(_has_tensors, inner))


def _values(array: pa.Array) -> list[Any]:
    values: list[Any]
    if isinstance(array.type, pa.FixedShapeTensorType):
        items, shape = items_of(array.drop_null())
        # NumPy's numbers hold no null. They are copied, as torch wants to write to arrays.
        is_plain = not items.null_count
        flat = items.to_numpy(False, writable=True) if is_plain else np.array(items.to_pylist())
        present = iter(flat.reshape(len(array) - array.null_count, *shape))
        return [next(present) if valid else None for valid in array.is_valid().to_pylist()]
    if isinstance(array.type, pa.StructType) and _has_tensors(array.type):
        names, rows = array.type.names, zip(*map(_values, array.flatten()), strict=True)
        values = [dict(zip(names, row, strict=True)) for row in rows]
    elif isinstance(array.type, _LISTS) and _has_tensors(array.type):
        items, offsets = _list_items(array)
        flat_values = _values(items)
        if isinstance(array.type, pa.MapType):
            flat_values = [tuple(entry.values()) for entry in flat_values]
        values = [flat_values[start:stop] for start, stop in itertools.pairwise(offsets)]
    else:
        return list(array.to_pylist())
    is_valid = array.is_valid().to_pylist()
    return [value if valid else None for value, valid in zip(values, is_valid, strict=True)]


def _nested(array: pa.Array) -> pa.Array:
    kind = array.type
    if not _has_tensors(kind):
        return array
    if isinstance(kind, pa.FixedShapeTensorType):
        items, shape = items_of(array)
        for axis in reversed(range(len(shape))):
            offsets = np.arange(len(array) * math.prod(shape[:axis]) + 1) * shape[axis]
            mask = None if axis else array.is_null()
            items = pa.LargeListArray.from_arrays(offsets, items, mask=mask)
        return items
    if isinstance(kind, pa.StructType):
        fields = list(map(_nested, array.flatten()))
        return pa.StructArray.from_arrays(fields, kind.names, mask=array.is_null())
    if isinstance(kind, _LISTS):
        items, offsets = _list_items(array)
        if isinstance(kind, pa.MapType):
            return pa.MapArray.from_arrays(offsets, *_nested(items).flatten(), mask=array.is_null())
        return pa.LargeListArray.from_arrays(offsets, _nested(items), mask=array.is_null())
    return array


def _list_items(array: pa.Array) -> tuple[pa.Array, np.ndarray[Any, Any]]:
    """Return the items of all lists, also of null ones, and where each list begins among them."""
    if isinstance(array.type, pa.FixedSizeListType):
        offsets = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
    else:
        offsets = array.offsets.to_numpy() if len(array) else np.zeros(1, np.int32)
    return array.values[offsets[0] : offsets[-1]], offsets - offsets[0]


def items_of(array: pa.FixedShapeTensorArray) -> tuple[pa.Array, list[int]]:
    """Return the items in C order and a tensor's shape. Its axes may be stored permuted."""
    items, _ = _list_items(array.storage)
    shape, axes = array.type.shape, array.type.permutation
    if not axes or axes == sorted(axes):
        return items, shape
    positions = np.arange(len(items)).reshape(len(array), *shape)
    positions = positions.transpose(0, *(axis + 1 for axis in axes))
    return items.take(positions.reshape(-1)), [shape[axis] for axis in axes]
