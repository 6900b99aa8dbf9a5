"""Batches that are Arrow data.

A dictionary column is stored as its values, so a row means the same wherever it goes. Its
categories travel with the schema, which keeps their order and the unused ones.
"""

import functools
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shuffled import config
from shuffled.errors import LimitError, SchemaError
from shuffled.rows import arrow_lanes, schema
from shuffled.rows import arrow_types as kinds
from shuffled.rows.arrow_types import Path
from shuffled.rows.keys import Words
from shuffled.rows.lanes import Layout, Rows
from shuffled.rows.schema import Batch, MismatchError, Schema, check_key, check_same_columns

Categories = dict[Path, pa.Array | None]  # None: too many to keep


def open_stream(data: Any) -> pa.RecordBatchReader:
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(data, pandas.DataFrame):
        # An index without a name only numbers the rows, and would be a column in some maps only.
        named = any(name is not None for name in data.index.names)
        try:
            data = pa.Table.from_pandas(data, preserve_index=named, nthreads=1)
        except pa.ArrowException as error:
            raise TypeError("; ".join(map(str, reversed(error.args)))) from error
    if isinstance(data, pa.Table):
        return data.to_reader()
    if isinstance(data, pa.RecordBatchReader):
        return data
    try:
        return pa.RecordBatchReader.from_stream(data)
    except pa.ArrowInvalid as error:
        raise TypeError(f"a {type(data).__name__} is not a table of columns: {error}") from error


def record_batches(data: Any) -> Iterator[pa.RecordBatch]:
    """At least one, so that an empty table still shows its schema."""
    stream, empty = open_stream(data), True
    for batch in stream:
        empty = False
        yield batch
    if empty:
        columns = [pa.nulls(0, field.type) for field in stream.schema]
        yield pa.RecordBatch.from_arrays(columns, schema=stream.schema)


class ArrowSchema(Schema):
    kind = "arrow"
    noun = "an Arrow table"

    def __init__(self, fields: pa.Schema, categories: Categories | None = None) -> None:
        self.fields = fields
        self.categories = _bounded(categories or {})
        self._stored_fields, self.layout = _storage(fields.serialize().to_pybytes())

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> Self:
        categories: Categories = {}
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            kinds.stored_type(column.type)  # refuses what `_dictionaries` could not read
            categories.update(_dictionaries(column, (name,)))
        return cls(_without_row_numbers(batch.schema), categories)

    @classmethod
    def build(cls, described: Any) -> Self:
        fields, listed = described
        categories = {
            tuple(path): None if values is None else read_table(values).column(0).combine_chunks()
            for path, values in listed
        }
        return cls(pa.ipc.read_schema(pa.py_buffer(fields)), categories)

    def describe(self) -> Any:
        listed = [
            [path, None if values is None else write_table(pa.table({"": values})).to_pybytes()]
            for path, values in self.categories.items()
        ]
        return [self.fields.serialize().to_pybytes(), listed]

    @functools.cached_property
    def stored(self) -> "ArrowSchema":
        return ArrowSchema(self._stored_fields)

    def identity(self) -> bytes:
        return schema.pack([[field.name, str(field.type)] for field in self.fields])

    def _merge(self, other: Self) -> Self:
        if self.fields == other.fields and not (self.categories or other.categories):
            return self
        check_same_columns(self.fields.names, other.fields.names)
        categories, unordered = dict(self.categories), set()
        for path, theirs in other.categories.items():
            categories[path], in_order = _union(categories.get(path, theirs), theirs)
            if not in_order:
                unordered.add(path)

        def settle(kind: pa.DataType, path: Path) -> pa.DataType:
            ordered = kind.ordered and path not in unordered
            return pa.dictionary(kind.index_type, kind.value_type, ordered)

        fields = []
        for mine in self.fields:
            theirs = other.fields.field(mine.name)
            if (field := kinds.common_field(mine, theirs)) is None:
                raise MismatchError(f"column {mine.name!r} is", mine.type, theirs.type)
            fields.append(field.with_type(kinds.map_dictionaries(field.type, (mine.name,), settle)))
        # pandas keeps dtypes in the metadata, so it is right only for the types that it came with.
        merged = pa.schema(fields)
        origins = (s.fields for s in (self, other) if s._stored_fields == _stored_fields(merged))
        return type(self)(pa.schema(fields, next((s.metadata for s in origins), None)), categories)

    def convert(self, rows: Rows, source: Schema) -> Rows:
        table = source.decode(rows)
        return Rows.concat([self.encode(batch) for batch in record_batches(self.cast(table))])

    def cast(self, batch: Batch) -> pa.Table:
        table = pa.table(dict(batch) if isinstance(batch, Mapping) else batch)
        check_same_columns(self.fields.names, table.column_names)
        columns = []
        for field in self.fields:
            column = table.column(field.name)
            try:
                columns.append(column.cast(field.type))
            except pa.ArrowException as error:
                raise SchemaError(
                    f"column {field.name!r} cannot go from {column.type} to {field.type}: {error}"
                ) from error
            if column.null_count and not field.nullable:
                raise SchemaError(f"column {field.name!r} has nulls, which the schema forbids")
        return pa.Table.from_arrays(columns, schema=self.fields)

    def slices(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        if batch.num_rows:
            row_bytes = sum(map(_decoded_bytes, batch.columns)) // batch.num_rows
            step = -(-config.RUN_BYTES // max(row_bytes, config.MIN_ROW_BYTES))
            for start in range(0, batch.num_rows, step):
                yield batch.slice(start, step)

    def keys(self, batch: pa.RecordBatch, column: str) -> Words:
        check_key(column, self.fields.names)
        array = batch.column(column)
        if (words := arrow_lanes.words_of(array)) is None:
            raise TypeError(f"column {column!r} is {array.type}, which cannot be a key")
        return words

    def encode(self, batch: pa.RecordBatch) -> Rows:
        lanes = [lane for column in batch.columns for lane in arrow_lanes.encode(column)]
        return Rows(self.layout, batch.num_rows, lanes)

    @functools.cached_property
    def _result_fields(self) -> pa.Schema:
        """The fields, with codes that are wide enough for the categories of all maps."""

        def fit(kind: pa.DataType, path: Path) -> pa.DataType:
            values = self.categories.get(path)
            count = config.MAX_ARROW_OFFSET if values is None else len(values)
            choices = (kind.index_type, pa.int16(), pa.int32())
            index = next(k for k in choices if count <= np.iinfo(str(k)).max + 1)
            return pa.dictionary(index, kind.value_type, kind.ordered and values is not None)

        fields = [f.with_type(kinds.map_dictionaries(f.type, (f.name,), fit)) for f in self.fields]
        return pa.schema(fields, self.fields.metadata)

    def decode(self, rows: Rows) -> pa.Table:
        return pa.Table.from_batches(self._batches(rows), self._result_fields)

    def _batches(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """One batch, or as many as 32-bit offsets need."""
        if max(rows.positions(rows.count)) > config.MAX_ARROW_OFFSET and rows.count > 1:
            yield from self._batches(rows.slice(0, rows.count // 2))
            yield from self._batches(rows.slice(rows.count // 2, rows.count))
            return
        decoder, fields = arrow_lanes.Decoder(rows, self.categories), self._result_fields
        columns = [decoder.array(field.type, rows.count, (field.name,)) for field in fields]
        yield pa.RecordBatch.from_arrays(columns, schema=fields)


def write_table(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def read_table(data: Any) -> pa.Table:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    table.validate(full=True)
    return table


def compact(table: pa.Table) -> pa.Table:
    """Cut string views loose from their parent's buffers, which IPC would write whole."""
    for number, field in enumerate(table.schema):
        if kinds.is_view(field.type) and kinds.is_bytes(field.type):
            column = table.column(number).cast(kinds.stored_type(field.type)).cast(field.type)
            table = table.set_column(number, field, column)
    return table


def _stored_fields(fields: pa.Schema) -> pa.Schema:
    return pa.schema([(field.name, kinds.stored_type(field.type)) for field in fields])


@functools.lru_cache(maxsize=64)
def _storage(serialized: bytes) -> tuple[pa.Schema, Layout]:
    fields = pa.ipc.read_schema(pa.py_buffer(serialized))
    if len(set(fields.names)) < len(fields):
        raise ValueError(f"each column needs a name of its own, and these have {fields.names}")
    if len(serialized) > config.MAX_SCHEMA_BYTES:
        raise LimitError(
            f"a schema has {len(serialized)} bytes, and the limit is {config.MAX_SCHEMA_BYTES}"
        )
    stored = _stored_fields(fields)
    return stored, arrow_lanes.layout_of(stored)


def _without_row_numbers(fields: pa.Schema) -> pa.Schema:
    """Drop pandas' note of a RangeIndex, which would number shuffled rows wrongly."""
    notes = fields.pandas_metadata
    if notes and any(isinstance(index, dict) for index in notes.get("index_columns", ())):
        pandas = json.dumps({**notes, "index_columns": []})
        return fields.with_metadata({**fields.metadata, b"pandas": pandas})
    return fields


def _decoded_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        return int(len(array) * values.get_total_buffer_size() // max(len(values), 1))
    return int(array.get_total_buffer_size() if kinds.is_view(array.type) else array.nbytes)


def _dictionaries(array: pa.Array, path: Path) -> Iterator[tuple[Path, pa.Array | None]]:
    kind = array.type
    if pa.types.is_dictionary(kind):
        if array.dictionary.get_total_buffer_size() > 8 * config.MAX_CATEGORY_BYTES:
            yield path, None
        else:
            yield path, pc.unique(array.dictionary.cast(kinds.stored_type(kind))).drop_null()
    elif pa.types.is_struct(kind):
        for number, field in enumerate(kind):
            yield from _dictionaries(array.field(number), (*path, field.name))
    elif kinds.is_list(kind):
        yield from _dictionaries(array.values, (*path, ""))


def _union(first: pa.Array | None, second: pa.Array | None) -> tuple[pa.Array | None, bool]:
    """The categories of both, and whether they stand in an order that both agree with."""
    if first is None or second is None or first.type != second.type:
        return None, False
    if first.equals(second):
        return first, True
    both = pc.unique(pa.concat_arrays([first, second]))
    if len(both) == len(second):
        both, second = second, first
    elif len(both) > len(first):
        return both, False
    places = pc.index_in(second, value_set=both).to_numpy()
    return both, bool((np.diff(places) > 0).all())


def _bounded(categories: Categories) -> Categories:
    kept: Categories = {}
    room = config.MAX_CATEGORY_BYTES
    for path, values in categories.items():
        fits = values is not None and values.nbytes <= room
        kept[path] = values if fits else None
        room -= values.nbytes if fits and values is not None else 0
    return kept
