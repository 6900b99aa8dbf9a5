"""Batches that are Arrow data.

A dictionary column is stored as its values, so a row means the same wherever it goes. Its
categories travel with the schema, which keeps their order and the unused ones.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shuffled.base.caching import cached
from shuffled.base.errors import LimitError, SchemaError
from shuffled.rows.conversion import arrow_lanes
from shuffled.rows.conversion import arrow_types as kinds
from shuffled.rows.conversion import compute as pc
from shuffled.rows.conversion.arrow_tables import (
    cast_column,
    read_table,
    record_batches,
    write_table,
)
from shuffled.rows.conversion.arrow_types import Path
from shuffled.rows.conversion.json_text import JSON
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import MIN_ROW_BYTES, RUN_BYTES, Rows
from shuffled.rows.schemas import metadata, schema, widening
from shuffled.rows.schemas.categories import MAX_CATEGORY_BYTES, Categories
from shuffled.rows.schemas.schema import (
    MAX_SCHEMA_BYTES,
    MismatchError,
    Schema,
    check_key,
    check_same_columns,
)
from shuffled.rows.schemas.widening import Hint, Hints

MAX_ARROW_OFFSET = (1 << 31) - 1

_ANY_INTEGER = pa.decimal128(20, 0)


class ArrowSchema(Schema):
    """This is the schema of Arrow data: its fields, and the categories of its dictionaries."""

    kind = "arrow"
    noun = "an Arrow table"

    def __init__(
        self,
        fields: pa.Schema,
        categories: dict[Path, Categories] | None = None,
        blank: frozenset[str] = frozenset(),
        hints: Hints | None = None,
    ) -> None:
        """`blank` names the columns that hold nothing but nulls."""
        self.blank = blank
        self.hints = hints or {}  # Only the columns whose types were inferred have an entry.
        self.fields = fields
        self._gathered = categories or {}
        self._storage = _storage(_Fields(fields))
        self.layout, self.with_dictionaries = self._storage.layout, self._storage.with_dictionaries

    @classmethod
    def of(cls, batch: pa.RecordBatch) -> "ArrowSchema":
        """Batches with the same fields mostly get the same object, which then merges for free."""
        usual = _usual_schema(_Fields(batch.schema))
        columns, names, count = batch.columns, usual.fields.names, batch.num_rows
        blank = {n for n, column in zip(names, columns, strict=True) if column.null_count == count}
        if blank <= usual.blank and not usual.with_dictionaries:
            return usual
        categories: dict[Path, Categories] = {}
        for number in usual.with_dictionaries:
            categories.update(_dictionaries(columns[number], (names[number],)))
        return cls(usual.fields, categories, usual.blank | blank, usual.hints)

    @classmethod
    def build(cls, described: Any) -> Self:
        fields, listed, blank, *hints = described
        categories = {
            tuple(path): Categories(None if data is None else read_table(data)[0].combine_chunks())
            for path, data in listed
        }
        return cls(pa.ipc.read_schema(pa.py_buffer(fields)), categories, frozenset(blank), *hints)

    def describe(self) -> Any:
        listed = [
            [path, None if values is None else write_table(pa.table({"": values})).to_pybytes()]
            for path, values in self.categories.items()
        ]
        described = [self._settled_fields.serialize().to_pybytes(), listed, sorted(self.blank)]
        return [*described, self.hints] if self.hints else described

    @cached
    def categories(self) -> dict[Path, pa.Array | None]:
        """This has each dictionary's categories, or None where they are too many to keep."""
        settled = {path: each.settled.first for path, each in self._gathered.items()}
        return _bounded(settled, MAX_CATEGORY_BYTES)

    @cached
    def _settled_fields(self) -> pa.Schema:
        """In these fields, categories have no order if their sources disagree on it."""
        unordered = {path for path, each in self._gathered.items() if not each.settled.in_order}

        def settle(kind: pa.DataType, path: Path) -> pa.DataType:
            ordered = kind.ordered and path not in unordered
            return pa.dictionary(kind.index_type, kind.value_type, ordered)

        return _map_dictionaries(self.fields, settle) if unordered else self.fields

    @cached
    def _meanings(self) -> metadata.Meanings:
        return metadata.meanings(self._source)

    @property
    def _source(self) -> metadata.SourceSchema:
        return metadata.SourceSchema(self.fields, self.blank)

    @property
    def stored(self) -> "ArrowSchema":
        return self._storage.schema

    @property
    def names(self) -> list[str]:
        return list(self.fields.names)

    @cached
    def nested_names(self) -> frozenset[str]:
        return frozenset(field.name for field in self.fields if pa.types.is_nested(field.type))

    @property
    def is_inferred(self) -> bool:
        return bool(self.hints)

    @property
    def public(self) -> pa.Schema:
        return self._result_fields

    def identity(self) -> bytes:
        return self._identity

    @cached
    def _identity(self) -> bytes:
        return schema.pack([[field.name, str(field.type)] for field in self.fields])

    def with_less(self, category_bytes: int) -> "ArrowSchema":
        kept = _bounded(self.categories, category_bytes)
        categories = {path: Categories(values) for path, values in kept.items()}
        return ArrowSchema(self._settled_fields, categories, self.blank, self.hints)

    def _merge(self, other: Self) -> Self:
        is_alike = self.fields.equals(other.fields, check_metadata=True)
        has_news = self._gathered or other._gathered or other.hints != self.hints
        if is_alike and self.blank <= other.blank and not has_news:
            return self
        if not is_alike and (pair := (self._with_late(other), other._with_late(self))) != (
            self,
            other,
        ):
            return pair[0]._merge(pair[1])
        meanings = metadata.join_meanings(self._meanings, other._meanings)
        fields, silent = self.fields, dict[str, ArrowSchema]()
        if not is_alike:
            check_same_columns(self.names, other.names)
            merged = pa.schema([self._merge_column(other, name, silent) for name in self.names])
            fields = metadata.merge(self._source, other._source, merged, meanings)
        categories: dict[Path, Categories] = {}
        for side in (self, other):
            for path, listed in side._gathered.items():
                if silent.get(path[0]) is not side:
                    categories[path] = (
                        categories[path].union(listed) if path in categories else listed
                    )
        hints = {n: self.hints.get(n, 0) | other.hints.get(n, 0) for n in self.hints | other.hints}
        joint = type(self)(fields, categories, self.blank & other.blank, hints)
        # They include those that were dropped, which a third schema may contradict.
        joint._meanings = meanings
        return joint

    def _with_late(self, other: Self) -> Self:
        """Add a column of nulls for each late column that only the other schema has."""
        absent = set(other.names).difference(self.names)
        if not (
            late := [n for n in other.names if n in absent and other.hints.get(n, 0) & Hint.LATE]
        ):
            return self
        fields = pa.schema([*self.fields, *((n, pa.null()) for n in late)], self.fields.metadata)
        return type(self)(fields, self._gathered, self.blank.union(late), self.hints)

    def _merge_column(self, other: Self, name: str, silent: dict[str, "ArrowSchema"]) -> pa.Field:
        """Return a field for one column of both schemas.

        If one side has no say in the column, it is entered into `silent`.
        """
        mine, theirs = self.fields.field(name), other.fields.field(name)
        # A column without a value has whatever type its library falls back on.
        if mine.type != theirs.type and (name in self.blank) != (name in other.blank):
            silent[name], field = (self, theirs) if name in self.blank else (other, mine)
            return field.with_nullable(True)
        if name in self.hints and name in other.hints:
            field = widening.common_field(mine, theirs, self.hints[name], other.hints[name])
        else:
            field = kinds.common_field(mine, theirs) or widening.json_field(mine, theirs)
        if field is not None:
            return metadata.merge_field(field, [mine, theirs])
        if name not in self.blank:
            raise MismatchError(f"column {name!r} is", *map(kinds.shown, (mine.type, theirs.type)))
        silent[name] = other
        return mine

    def convert(self, rows: Rows, source: Schema) -> Rows:
        try:
            table = self.widen(source.decode(rows))
        except SchemaError as error:
            raise SchemaError(
                f"{error}; give the column one type that holds all its values, in Python with "
                "schema="
            ) from None
        return Rows.concat([self.encode(batch) for batch in record_batches(table)])

    def widen(self, table: Any) -> pa.Table:
        """Give this schema to a table whose own was merged into it."""
        return self.cast(widening.prepared_for(table, self.fields))

    def cast(self, batch: Any) -> pa.Table:
        table = pa.table(batch)
        check_same_columns(self.fields.names, table.column_names)
        if self._meanings:
            blank = [name for name in self.names if table[name].null_count == len(table)]
            said = metadata.meanings(metadata.SourceSchema(table.schema, frozenset(blank)))
            metadata.join_meanings(self._meanings, said)
        columns = [_cast_column(table.column(field.name), field) for field in self.fields]
        return pa.Table.from_arrays(columns, schema=self.fields)

    def slices(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        if batch.num_rows:
            row_bytes = self.layout.item_bytes.item(0)
            if self.layout.levels > 1:
                row_bytes = sum(map(_decoded_bytes, batch.columns)) // batch.num_rows
            step = -(-RUN_BYTES // max(row_bytes, MIN_ROW_BYTES))
            for start in range(0, batch.num_rows, step):
                yield batch.slice(start, step)

    def keys(self, batch: pa.RecordBatch, column: str) -> Words:
        check_key(column, self.fields.names)
        array = batch.column(column)
        if array.type == JSON or (words := arrow_lanes.words_of(array)) is None:
            raise TypeError(f"column {column!r} is {array.type}, which cannot be a key")
        return words

    def encode(self, batch: pa.RecordBatch) -> Rows:
        return Rows(self.layout, len(batch), list(arrow_lanes.encode(batch.columns, len(batch))))

    @cached
    def _result_fields(self) -> pa.Schema:
        """In these fields, the codes are wide enough for the categories of all maps."""

        def fit(kind: pa.DataType, path: Path) -> pa.DataType:
            values = self.categories.get(path)
            count = MAX_ARROW_OFFSET if values is None else len(values)
            choices = (kind.index_type, pa.int16(), pa.int32())
            index = next(k for k in choices if count <= np.iinfo(str(k)).max + 1)
            return pa.dictionary(index, kind.value_type, kind.ordered and values is not None)

        fields = self._settled_fields
        return _map_dictionaries(fields, fit) if self.with_dictionaries else fields

    @cached
    def _result_types(self) -> list[tuple[pa.DataType, Path]]:
        return [(field.type, (field.name,)) for field in self._result_fields]

    def decode(self, rows: Rows) -> pa.Table:
        return pa.Table.from_batches(self._batches(rows), self._result_fields)

    def decode_parts(self, rows: Rows, bounds: list[int]) -> list[pa.Table]:
        table = self.decode(rows)
        return [table.slice(start, stop - start) for start, stop in itertools.pairwise(bounds)]

    def with_column(self, batch: pa.Table, name: str, values: NDArray[Any]) -> pa.Table:
        return batch.append_column(name, pa.array(values))

    def _batches(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        """Yield one batch, or as many as 32-bit offsets need."""
        if max(rows.positions(rows.count)) > MAX_ARROW_OFFSET and rows.count > 1:
            yield from self._batches(rows.slice(0, rows.count // 2))
            yield from self._batches(rows.slice(rows.count // 2, rows.count))
            return
        decoder, fields = arrow_lanes.LaneDecoder(rows, self.categories), self._result_fields
        columns = [decoder.array(kind, rows.count, path) for kind, path in self._result_types]
        yield pa.RecordBatch.from_arrays(columns, schema=fields)


def compact(table: pa.Table) -> pa.Table:
    """Copy a table to one chunk, without the parent's buffers that IPC would write for a slice."""
    for number, (field, column) in enumerate(zip(table.schema, table.columns, strict=True)):
        if any(map(_shares_buffers, column.chunks)):
            alone = pa.table([column], schema=pa.schema([field]))
            typed = [(ArrowSchema.of(batch), batch) for batch in alone.to_batches()]
            tables = [schema.decode(schema.encode(batch)) for schema, batch in typed]
            table = table.set_column(number, field, pa.concat_tables(tables)[0].cast(field.type))
    return table.combine_chunks()


def for_pickle(table: pa.Table) -> pa.Table:
    """Copy a table to buffers of its own. Unlike IPC, a pickle takes all of a slice's buffers."""
    columns = [
        pa.concat_arrays(c.chunks) if c.num_chunks == 1 else c for c in compact(table).columns
    ]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _shares_buffers(array: pa.Array) -> bool:
    kind = array.type
    if pa.types.is_dictionary(kind) and not kind.ordered and kinds.has_categories(kind):
        size_bytes = array.dictionary.get_total_buffer_size()
        return bool(size_bytes > MAX_CATEGORY_BYTES and len(array.dictionary) > len(array))
    if pa.types.is_struct(kind):
        return any(_shares_buffers(array.field(number)) for number in range(kind.num_fields))
    return kinds.is_view(kind) or (kinds.is_list(kind) and _shares_buffers(array.values))


class _Fields:
    """This makes fields the key of a cache."""

    def __init__(self, fields: pa.Schema) -> None:
        self.fields = fields

    def __hash__(self) -> int:
        return hash(tuple(self.fields.names))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Fields) and kinds.are_same(self.fields, other.fields)


class _Storage:
    """This says how some fields are stored, and refuses those that cannot be."""

    def __init__(self, key: _Fields) -> None:
        if len(set(names := key.fields.names)) < len(names):
            raise ValueError(f"each column needs a name of its own, and these have {names}")
        if (size_bytes := len(serialized := key.fields.serialize())) > MAX_SCHEMA_BYTES:
            raise LimitError(
                f"a schema has {size_bytes} bytes, and the limit is {MAX_SCHEMA_BYTES}"
            )
        fields = pa.ipc.read_schema(serialized)  # Other processes will see these.
        stored = pa.schema(map(kinds.stored_field, fields))
        # JSON has the lanes of text, but text must be converted to become it.
        pairs = zip(fields, stored, strict=True)
        self._marked = pa.schema(old if old.type == JSON else new for old, new in pairs)
        self.layout = arrow_lanes.layout_of(stored)
        self.with_dictionaries = [  # These are the numbers of the columns.
            number
            for number, kind in enumerate(key.fields.types)
            if any(map(pa.types.is_dictionary, kinds.parts(kind)))
        ]

    @cached
    def schema(self) -> ArrowSchema:
        return ArrowSchema(self._marked)


_storage = functools.lru_cache(maxsize=64)(_Storage)


@functools.lru_cache(maxsize=64)
def _usual_schema(key: _Fields) -> ArrowSchema:
    """Return the schema of a batch that has no categories, and a value in each column."""
    for field in key.fields:
        kinds.stored_field(field)  # This refuses what could not be walked or serialized.
    fields, hints = widening.take_hints(key.fields)
    fields = kinds.with_plain_values(metadata.for_any_rows(fields))
    blank = frozenset(name for name, hint in hints.items() if hint & Hint.BLANK)
    return ArrowSchema(fields, None, blank, hints)


def _has_decimals(kind: pa.DataType) -> bool:
    return any(map(pa.types.is_decimal, kinds.parts(kind)))


def _cast_column(column: pa.ChunkedArray, field: pa.Field) -> pa.ChunkedArray:
    """Cast a column, and turn integers into decimals by way of a type that holds them all.

    For decimals, Arrow goes by what a type could hold. The detour lets each value decide.
    """
    old = column.type
    if (
        old == field.type
        or not _has_decimals(field.type)
        or (step := _decimal_step(old, field.type)) == old
    ):
        return cast_column(column, field)
    try:
        column = cast_column(column, field.with_type(step))
        return cast_column(column, field)
    except SchemaError as error:
        raise SchemaError(str(error).replace(f"from {step}", f"from {old}", 1)) from None


def _decimal_step(old: pa.DataType, new: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(old) and pa.types.is_struct(new):
        wanted = {field.name: field.type for field in new}
        return pa.struct(
            [f.with_type(_decimal_step(f.type, wanted.get(f.name, f.type))) for f in old]
        )
    if kinds.is_list(old) and kinds.is_list(new):
        items = kinds.item_field(old)
        return kinds.with_items(
            old, items.with_type(_decimal_step(items.type, kinds.item_field(new).type))
        )
    return _ANY_INTEGER if pa.types.is_integer(old) and pa.types.is_decimal(new) else old


def _decoded_bytes(array: pa.Array) -> int:
    if pa.types.is_dictionary(array.type):
        values = array.dictionary
        return int(len(array) * values.get_total_buffer_size() // max(len(values), 1))
    if kinds.is_simple(array.type):
        return int(len(array) * array.type.byte_width)
    has_views = any(map(kinds.is_view, kinds.parts(array.type)))  # old pyarrow has no `nbytes`
    return int(array.get_total_buffer_size() if has_views else array.nbytes)


def _dictionaries(array: pa.Array, path: Path) -> Iterator[tuple[Path, Categories]]:
    kind = array.type
    if pa.types.is_dictionary(kind) and kinds.has_categories(kind):
        if array.dictionary.get_total_buffer_size() > 8 * MAX_CATEGORY_BYTES:
            yield path, Categories(None)
        else:
            values = pc.unique(array.dictionary.cast(kinds.stored_type(kind)))
            yield path, Categories(values.drop_null())
    elif pa.types.is_struct(kind):
        for number, field in enumerate(kind):
            yield from _dictionaries(array.field(number), (*path, field.name))
    elif kinds.is_list(kind):
        yield from _dictionaries(array.values, (*path, ""))


def _map_dictionaries(
    fields: pa.Schema, change: Callable[[pa.DataType, Path], pa.DataType]
) -> pa.Schema:
    changed = [f.with_type(kinds.map_dictionaries(f.type, (f.name,), change)) for f in fields]
    return pa.schema(changed, fields.metadata)


def _bounded(categories: dict[Path, pa.Array | None], room: int) -> dict[Path, pa.Array | None]:
    kept = {}
    for path, values in categories.items():
        fits = values is not None and values.nbytes <= room
        kept[path] = values if fits else None
        room -= values.nbytes if fits and values is not None else 0
    return kept
