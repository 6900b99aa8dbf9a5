"""Users' tables on their way in: opened as streams, cast without loss, or written as Arrow IPC."""

import sys
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from shuffled.errors import SchemaError
from shuffled.rows import arrow_lanes, pandas_notes
from shuffled.rows import arrow_types as kinds


def open_stream(data: Any) -> pa.RecordBatchReader:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        # Integers without a name only number the rows, and would be a column in some maps only.
        numbers_rows = data.index.names == [None] and (
            data.index.dtype.kind in "iu" or len(data.index) == 0
        )
        try:
            data = pa.Table.from_pandas(data, preserve_index=not numbers_rows, nthreads=1)
        except pa.ArrowException as error:
            raise TypeError("; ".join(map(str, reversed(error.args)))) from error
    if isinstance(data, pa.Table):
        if (index := pandas_notes.named_range(data.schema)) and len(index) == len(data):
            data = pandas_notes.spell_out_index(data, 0)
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


def record_batches(data: Any) -> Iterator[pa.RecordBatch]:
    """At least one, so that an empty table still shows its schema."""
    stream, empty = open_stream(data), True
    for batch in stream:
        empty = False
        yield batch
    if empty:
        columns = [pa.nulls(0, field.type) for field in stream.schema]
        yield pa.RecordBatch.from_arrays(columns, schema=stream.schema)


def cast_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Arrow's safe cast still drops the time of a date, or a struct's field, so this checks."""
    if column.null_count and not field.nullable:
        raise SchemaError(f"column {field.name!r} has nulls, which the schema forbids")
    if column.type == field.type:
        return column
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), field.type)])
    try:
        chunks = [chunk.cast(field.type) for chunk in column.chunks]
        if all(map(_is_kept, column.chunks, chunks)):
            return pa.chunked_array(chunks, field.type)
        reason = "a value would change"
    except pa.ArrowException as error:
        reason = str(error)
    raise SchemaError(
        f"column {field.name!r} cannot go from {column.type} to {field.type}: {reason}"
    )


def _is_kept(before: pa.Array, after: pa.Array) -> bool:
    """Whether a cast has kept every value, but for rounding floats."""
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
    return bool(after.cast(old).equals(before))


def write_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def read_table(data: Any) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table
