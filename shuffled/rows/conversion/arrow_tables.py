"""Users' tables on their way in: opened as streams, cast without loss, or written as Arrow IPC."""

import io
import sys
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shuffled.base.errors import SchemaError
from shuffled.rows.conversion import arrow_lanes, columns, pandas_metadata
from shuffled.rows.conversion import arrow_types as kinds
from shuffled.rows.conversion import compute as pc


def open_stream(data: Any, structs: Container[str] = ()) -> pa.RecordBatchReader:
    """Open a table of any library as Arrow's record batches.

    Every table that a user writes or puts comes in here. The dicts in the columns `structs` become
    structs, whatever their keys.
    """
    stream = _open(data, structs)
    kinds.check_readable(stream.schema)
    return stream


def _open(data: Any, structs: Container[str]) -> pa.RecordBatchReader:
    # Another thread may be half way through importing pandas.
    if isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        data = columns.table_of_pandas(data, structs)
    elif isinstance(data, Mapping):
        data = columns.table_of_dict(data, structs)
    columns.check_polars(data)
    if isinstance(data, pa.Table):
        if (index := pandas_metadata.named_range(data.schema)) and len(index) == len(data):
            data = pandas_metadata.spell_out_index(data, 0)
        return data.to_reader()
    if isinstance(data, pa.RecordBatchReader):
        return data
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise TypeError(
            f"pyarrow cannot read this {type(data).__name__} as a table ({error}): "
            "it must have columns, and each a type that Arrow has"
        ) from error


def record_batches(data: Any, structs: Container[str] = ()) -> Iterator[pa.RecordBatch]:
    """Yield at least one batch, so that an empty table still shows its schema."""
    stream, empty = open_stream(data, structs), True
    for batch in stream:
        empty = False
        yield batch
    if empty:
        arrays = [pa.nulls(0, field.type) for field in stream.schema]
        yield pa.RecordBatch.from_arrays(arrays, schema=stream.schema)


def cast_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Cast a column, and refuse to change a value.

    Even Arrow's safe cast drops the time of a date, or a struct's field.
    """
    if column.null_count and not field.nullable:
        raise SchemaError(f"column {field.name!r} has nulls, which the schema forbids")
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), field.type)])
    try:
        ordered = [_in_order(chunk, field.type) for chunk in column.chunks]
        chunks = [chunk.cast(field.type) for chunk in ordered]
        if all(map(_is_kept, ordered, chunks)):
            return pa.chunked_array(chunks, field.type)
        reason = "a value would change"
    except pa.ArrowException as error:
        reason = str(error)
    old, new = kinds.shown(column.type), kinds.shown(field.type)
    raise SchemaError(f"column {field.name!r} cannot go from {old} to {new}: {reason}")


def _in_order(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Put the fields of all structs in the order that they have in `kind`, as old casts need."""
    old = array.type
    if pa.types.is_struct(old) and pa.types.is_struct(kind):
        places = kinds.field_places(old, kind)
        if not places:
            return array
        children = [_in_order(array.field(at), kind.field(n).type) for n, at in enumerate(places)]
        fields = [old.field(at).with_type(c.type) for at, c in zip(places, children, strict=True)]
        if pa.struct(fields) == old:
            return array
        mask = array.is_null() if array.null_count else None  # a map's entries must not have one
        return pa.StructArray.from_arrays(children, fields=fields, mask=mask)
    if kinds.is_list(old) and kinds.is_list(kind):
        items = _in_order(array.values, kinds.item_field(kind).type)
        if items.type != array.values.type:
            new = kinds.with_items(old, kinds.item_field(old).with_type(items.type))
            buffers = array.buffers()[: old.num_buffers]
            return pa.Array.from_buffers(new, len(array), buffers, -1, array.offset, [items])
    return array


def _is_kept(before: pa.Array, after: pa.Array) -> bool:
    """Return whether a cast has kept every value, but for rounding floats."""
    before, after = arrow_lanes.plain(before), arrow_lanes.plain(after)
    old, new = before.type, after.type
    if before.null_count == len(before) or kinds.stored_type(old) == kinds.stored_type(new):
        return True
    if pa.types.is_struct(old) and pa.types.is_struct(new):
        children = dict(zip((field.name for field in new), after.flatten(), strict=True))
        pairs = zip((field.name for field in old), before.flatten(), strict=True)
        return all(name in children and _is_kept(child, children[name]) for name, child in pairs)
    if kinds.is_list(old) and kinds.is_list(new):
        return _is_kept(before.flatten(), after.flatten())
    if pa.types.is_floating(old) and pa.types.is_floating(new):
        finite = [pc.is_finite(each.cast(pa.float64())) for each in (before, after)]
        return bool(finite[0].equals(finite[1]))
    if pa.types.is_timestamp(old) and pa.types.is_timestamp(new) and bool(old.tz) != bool(new.tz):
        # Arrow takes a time without a zone for UTC, which would move the clock of any other zone.
        before, after = pc.local_timestamp(before), pc.local_timestamp(after)
    return bool(after.cast(before.type).equals(before))


def flat_array(values: NDArray[Any]) -> pa.Array:
    """Convert all items of a NumPy array. pyarrow by itself would end a string at its first NUL."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
    codes = flat.view(np.uint32) if flat.dtype.kind == "U" and flat.nbytes else np.zeros(0, int)
    if ((codes >> 11 == 0x1B) | (codes > sys.maxunicode)).any():
        raise SchemaError("an array of text has a character that UTF-8 cannot hold")
    if flat.dtype.kind in "SU":
        return pa.array(flat.astype(object), pa.binary() if flat.dtype.kind == "S" else pa.string())
    return pa.array(flat)


def write_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


class _Parts(io.RawIOBase):
    """This file keeps the buffers that are written to it, and copies none."""

    def __init__(self) -> None:
        self.views: list[memoryview] = []

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.views.append(view := memoryview(data).cast("B"))
        return len(view)


def table_parts(table: pa.Table) -> list[memoryview]:
    """Return the bytes that `write_table` gives, mostly as views of the table's own buffers."""
    with pa.ipc.new_stream(parts := _Parts(), table.schema) as writer:
        writer.write_table(table)
    return parts.views


def read_table(data: Any) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table
