"""Batches that are Arrow data.

A dictionary column is stored as its values, so a row means the same wherever it goes. Its
categories travel with the schema, which keeps their order and the unused ones.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from shuffled import config
from shuffled.errors import LimitError
from shuffled.rows import arrow_lanes, pandas_notes, schema
from shuffled.rows import arrow_types as kinds
from shuffled.rows.arrow_tables import cast_column, read_table, record_batches, write_table
from shuffled.rows.arrow_types import Path
from shuffled.rows.keys import Words
from shuffled.rows.lanes import Layout, Rows
from shuffled.rows.schema import Batch, MismatchError, Schema, check_key, check_same_columns

Categories = dict[Path, pa.Array | None]  # None: too many to keep


class ArrowSchema(Schema):
    kind = "arrow"
    noun = "an Arrow table"

    def __init__(
        self,
        fields: pa.Schema,
        categories: Categories | None = None,
        blank: frozenset[str] = frozenset(),
    ) -> None:
        """`blank` names the columns that hold nothing but nulls."""
        self.blank = blank
        self.fields = fields
        self.categories = _bounded(categories or {}, config.MAX_CATEGORY_BYTES)
        self._stored_fields, self.layout = _storage(fields.serialize().to_pybytes())

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> Self:
        categories: Categories = {}
        blank = set()
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            kinds.stored_type(column.type)  # refuses what `_dictionaries` could not read
            categories.update(_dictionaries(column, (name,)))
            if column.null_count == len(column):
                blank.add(name)
        fields = kinds.with_plain_values(pandas_notes.without_row_numbers(batch.schema))
        return cls(fields, categories, frozenset(blank))

    @classmethod
    def build(cls, described: Any) -> Self:
        fields, listed, blank = described
        categories = {
            tuple(path): None if values is None else read_table(values).column(0).combine_chunks()
            for path, values in listed
        }
        return cls(pa.ipc.read_schema(pa.py_buffer(fields)), categories, frozenset(blank))

    def describe(self) -> Any:
        listed = [
            [path, None if values is None else write_table(pa.table({"": values})).to_pybytes()]
            for path, values in self.categories.items()
        ]
        return [self.fields.serialize().to_pybytes(), listed, sorted(self.blank)]

    @functools.cached_property
    def stored(self) -> "ArrowSchema":
        return ArrowSchema(self._stored_fields)

    @property
    def names(self) -> list[str]:
        return list(self.fields.names)

    def identity(self) -> bytes:
        return schema.pack([[field.name, str(field.type)] for field in self.fields])

    def with_less(self, category_bytes: int) -> "ArrowSchema":
        return ArrowSchema(self.fields, _bounded(self.categories, category_bytes), self.blank)

    def _merge(self, other: Self) -> Self:
        is_alike = self.fields.equals(other.fields, check_metadata=True)
        if is_alike and self.blank <= other.blank and not (self.categories or other.categories):
            return self
        check_same_columns(self.fields.names, other.fields.names)
        fields, categories = [], Categories()
        for name in self.fields.names:
            field, of_column = self._merge_column(other, name)
            fields.append(field)
            categories |= of_column
        merged = pandas_notes.merge(self.fields, other.fields, pa.schema(fields))
        return type(self)(merged, categories, self.blank & other.blank)

    def _merge_column(self, other: Self, name: str) -> tuple[pa.Field, Categories]:
        sides = [(s, s.fields.field(name)) for s in (self, other)]
        (_, mine), (_, theirs) = sides
        # A column without a value has whatever type its library falls back on, and so no say.
        if mine.type != theirs.type and (name in self.blank) != (name in other.blank):
            sides = [sides[name in self.blank]]
            field = sides[0][1].with_nullable(True)
        elif (field := kinds.common_field(mine, theirs)) is None:
            if name not in self.blank:
                raise MismatchError(f"column {name!r} is", mine.type, theirs.type)
            sides, field = sides[:1], mine
        categories: Categories = {}
        unordered = set()
        for side, _ in sides:
            for path, values in side.categories.items():
                if path[0] == name:
                    categories[path], in_order = _union(categories.get(path, values), values)
                    unordered |= set() if in_order else {path}

        def settle(kind: pa.DataType, path: Path) -> pa.DataType:
            ordered = kind.ordered and path not in unordered
            return pa.dictionary(kind.index_type, kind.value_type, ordered)

        return field.with_type(kinds.map_dictionaries(field.type, (name,), settle)), categories

    def convert(self, rows: Rows, source: Schema) -> Rows:
        table = self.cast(source.decode(rows))
        return Rows.concat([self.encode(batch) for batch in record_batches(table)])

    def cast(self, batch: Batch) -> pa.Table:
        table = pa.table(dict(batch) if isinstance(batch, Mapping) else batch)
        check_same_columns(self.fields.names, table.column_names)
        columns = [cast_column(table.column(field.name), field) for field in self.fields]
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

    def decode_parts(self, rows: Rows, bounds: list[int]) -> list[pa.Table]:
        table = self.decode(rows)
        return [table.slice(start, stop - start) for start, stop in itertools.pairwise(bounds)]

    def with_flags(self, batch: pa.Table, name: str, flags: NDArray[np.bool_]) -> pa.Table:
        return batch.append_column(name, pa.array(flags))

    def _batches(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """One batch, or as many as 32-bit offsets need."""
        if max(rows.positions(rows.count)) > config.MAX_ARROW_OFFSET and rows.count > 1:
            yield from self._batches(rows.slice(0, rows.count // 2))
            yield from self._batches(rows.slice(rows.count // 2, rows.count))
            return
        decoder, fields = arrow_lanes.Decoder(rows, self.categories), self._result_fields
        columns = [decoder.array(field.type, rows.count, (field.name,)) for field in fields]
        yield pa.RecordBatch.from_arrays(columns, schema=fields)


def compact(table: pa.Table) -> pa.Table:
    """One chunk, cut loose from the parent's buffers that IPC would write whole for a slice."""
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if any(map(_shares_buffers, column.chunks)):
            alone = pa.table([column], schema=pa.schema([field]))
            typed = [(ArrowSchema.of(batch), batch) for batch in alone.to_batches()]
            tables = [schema.decode(schema.encode(batch)) for schema, batch in typed]
            table = table.set_column(number, field, pa.concat_tables(tables)[0].cast(field.type))
    return table.combine_chunks()


def _shares_buffers(array: pa.Array) -> bool:
    kind = array.type
    if pa.types.is_dictionary(kind) and not kind.ordered and kinds.has_categories(kind):
        size_bytes = array.dictionary.get_total_buffer_size()
        return bool(size_bytes > config.MAX_CATEGORY_BYTES and len(array.dictionary) > len(array))
    if pa.types.is_struct(kind):
        return any(_shares_buffers(array.field(number)) for number in range(kind.num_fields))
    return kinds.is_view(kind) or (kinds.is_list(kind) and _shares_buffers(array.values))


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


def _decoded_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        return int(len(array) * values.get_total_buffer_size() // max(len(values), 1))
    return int(array.get_total_buffer_size() if kinds.is_view(array.type) else array.nbytes)


def _dictionaries(array: pa.Array, path: Path) -> Iterator[tuple[Path, pa.Array | None]]:
    kind = array.type
    if pa.types.is_dictionary(kind) and kinds.has_categories(kind):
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


def _bounded(categories: Categories, room: int) -> Categories:
    kept: Categories = {}
    for path, values in categories.items():
        fits = values is not None and values.nbytes <= room
        kept[path] = values if fits else None
        room -= values.nbytes if fits and values is not None else 0
    return kept
