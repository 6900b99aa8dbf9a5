"""Sort keys and hash words of Arrow's columns."""

from typing import Any

import numpy as np
import pyarrow as pa

from shuffled.file_job import keys
from shuffled.file_job.keys import SortKeys
from shuffled.rows import ranges
from shuffled.rows.conversion import arrow_lanes, arrow_types
from shuffled.rows.conversion import compute as pc
from shuffled.rows.hashing import keys as hashing
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import LENGTH
from shuffled.rows.ranges import Bytes, Ints


def _whole(column: Any) -> pa.Array:
    if not isinstance(column, pa.ChunkedArray):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def words(column: Any) -> Words:
    found = arrow_lanes.words_of(array := _whole(column))
    return hashing.of_ranges(*of_column(array)) if found is None else found


def strings(column: Any) -> tuple[Bytes, Ints] | None:
    """Return the bytes and the offsets of a column of text."""
    if not arrow_types.is_text(arrow_types.stored_type(column.type)):
        return None
    return arrow_lanes.strings_of(arrow_lanes.plain(_whole(column)))


def take(column: Any, rows: Ints) -> pa.Array:
    array = arrow_lanes.plain(_whole(column))
    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:  # Arrow cannot take from views within a list or a struct.
        return pa.concat_arrays([array.slice(row, 1) for row in rows.tolist()])


def of_column(column: Any) -> SortKeys:
    array = arrow_lanes.plain(_whole(column))
    kind, count = array.type, len(array)
    if pa.types.is_null(kind) or pa.types.is_decimal(kind):
        return keys.of_objects(array.to_pylist())
    if pa.types.is_struct(kind):
        found = keys.side_by_side(
            [keys.marks(count, keys.NESTED), *map(of_column, array.flatten())]
        )
    elif arrow_types.is_list(kind):
        items = of_column(array.flatten())
        firsts = ranges.offsets_of(pc.list_value_length(array).fill_null(0).to_numpy())
        lists = SortKeys(items.data, items.offsets[firsts])
        found = keys.side_by_side(
            [keys.marks(count, keys.NESTED), lists, keys.marks(count, keys.END)]
        )
    else:
        found = _of_plain(array)
    if not array.null_count:
        return found
    return keys.with_nulls(found, array.is_null().to_numpy(zero_copy_only=False))


def _of_plain(array: pa.Array) -> SortKeys:
    _, *lanes = arrow_lanes.encode([array], len(array))
    data = lanes[-1].reshape(-1)
    if arrow_types.is_bytes(array.type):
        return keys.of_texts(data, ranges.offsets_of(lanes[0].reshape(-1).view(LENGTH)))
    if pa.types.is_boolean(array.type):
        return keys.of_array(data.view(np.bool_))
    if dtypes := arrow_types.numpy_types(array.type):
        return keys.of_array(data.view(dtypes[0]).astype(dtypes[1], copy=False))
    return keys.of_texts(data, np.arange(len(array) + 1) * array.type.byte_width)
