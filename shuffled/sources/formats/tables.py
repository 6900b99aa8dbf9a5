"""What Parquet and Arrow IPC share: their batches are Arrow's, with a schema for each file."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shuffled.base.errors import ContentError, SchemaError, ShuffledError
from shuffled.rows.conversion import arrow_lanes, arrow_types, json_text
from shuffled.rows.conversion import compute as pc
from shuffled.rows.conversion.pandas_metadata import spell_out_index
from shuffled.rows.kernels import codes
from shuffled.rows.schemas.categories import Categories
from shuffled.rows.schemas.metadata import for_any_rows
from shuffled.sources import naming
from shuffled.sources.cells import arrays
from shuffled.sources.cells.cells import Cells
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.downloads import PrefetchedFile
from shuffled.sources.formats.format import Columns, Context, Format, Split, Values, no_column
from shuffled.sources.options import columns_advice
from shuffled.sources.storage import File

ROW_LABELS = "__index_level_0__"  # pandas gives this name to the column of an index without one.


@dataclass(frozen=True)
class TableFacts:
    """This is what a file's schema says about its columns."""

    schema: pa.Schema  # It includes the Hive keys, and an index that pandas keeps as metadata.
    has_rows: bool
    stored: pa.Schema  # This is the schema as the file has it.


class Tables(Format):
    """This is the base of the formats whose batches are Arrow tables."""

    takes_keys = shows_batches = writes_tables = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._drops_row_numbers = False
        self._orders: dict[str, pa.Array] = {}  # These columns sort as their categories do.
        self._last_facts: tuple[pa.Schema, object, TableFacts] | None = None

    def _facts(self, file: File, schema: pa.Schema, has_rows: bool) -> TableFacts:
        """Describe a file's columns, and refuse those that no shuffle can hold."""
        rest, last = ([name for name, _ in file.keys], has_rows), self._last_facts
        if last is None or last[1] != rest or not arrow_types.are_same(last[0], schema):
            last = self._last_facts = schema, rest, self._new_facts(file, schema, has_rows)
        return last[2]

    def _new_facts(self, file: File, schema: pa.Schema, has_rows: bool) -> TableFacts:
        if len({*(names := schema.names)}) < len(names):
            twin = next(name for name in names if names.count(name) > 1)
            raise ValueError(f"{file} has several columns that are named {twin!r}")
        for field in schema if (used := self._used(schema)) is None else map(schema.field, used):
            try:
                arrow_types.stored_type(field.type)
            except (TypeError, ShuffledError) as error:
                raise type(error)(f"column {field.name!r} of {file}: {error}") from None
        empty = pa.Table.from_batches([], schema)
        return TableFacts(self._complete(file, schema, empty, 0).schema, has_rows, schema)

    def _used(self, schema: pa.Schema, columns: Sequence[str] | None = None) -> list[str] | None:
        """List the columns that must be read, or return None for all. One counts the rows."""
        if (columns := self.context.needed if columns is None else columns) is None:
            return None
        return naming.needed(schema.names, columns) or schema.names[:1]

    def _agree_on_columns(self, files: Sequence[tuple[File, TableFacts]]) -> None:
        alike = itertools.groupby(files, lambda pair: id(pair[1]))
        firsts = (next(pairs) for _, pairs in alike)
        schemas = [(file, facts.schema) for file, facts in firsts if facts.has_rows]
        if any(ROW_LABELS not in schema.names for _, schema in schemas):
            self._drops_row_numbers = True
        if self.context.needed is not None:
            return
        columns = [
            (file, {*schema.names} - ({ROW_LABELS} if has_row_numbers(schema) else set()))
            for file, schema in schemas
        ]
        for file, names in columns[1:]:
            first, expected = columns[0]
            if odd := min(names ^ expected, default=None):
                here, there = (first, file) if odd in expected else (file, first)
                shared = [n for n in schemas[0][1].names if all(n in each for _, each in columns)]
                way = columns_advice(shared) if shared else "leave one of them out with a glob"
                raise SchemaError(
                    f"column {odd!r} is present in {here} but absent in {there}: {way}"
                )

    def check_column(self, split: Split, column: str) -> None:
        schema = split.details.table.schema
        if column not in schema.names and find_column(schema.empty_table(), column) is None:
            raise no_column(split.file, column, schema.names)

    def check_in_rows(self, splits: Sequence[Split], column: str) -> None:
        if is_by_row(splits[0].details.table.schema, column):
            batches = (batch for split in splits for batch in self.read(split, [column]))
            if not has_value(batches, column):
                raise no_value(column)

    def _completed(
        self,
        file: File,
        schema: pa.Schema,
        batches: Iterable[Any],
        first_row: int,
        used: list[str] | None,
    ) -> Iterator[Any]:
        """Yield an empty table for the schema and then the batches, with the implied columns."""
        empty = pa.Table.from_batches([], schema)
        yield self._complete(file, schema, empty if used is None else empty.select(used), first_row)
        for batch in batches:
            yield self._complete(file, schema, batch, first_row)
            first_row += batch.num_rows

    def _complete(self, file: File, schema: pa.Schema, batch: Any, first_row: int) -> Any:
        if self._drops_row_numbers:
            batch = without_row_numbers(batch)
        batch = spell_out_index(batch, first_row)
        return with_keys(batch, file, self.context, schema.names) if file.keys else batch

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return TableColumns(batch)

    def settle_order(self, column: str, splits: Sequence[Split]) -> None:
        def columns(some: Sequence[Split]) -> Iterator[Any]:
            return (find_column(b, column) for split in some for b in self.read(split, [column]))

        kind = next(columns(splits[:1])).type
        if not (pa.types.is_dictionary(kind) and kind.ordered):
            return
        joint = None
        for chunk in (chunk for each in columns(splits) for chunk in _chunks(each) if len(chunk)):
            if not (pa.types.is_dictionary(chunk.type) and chunk.type.ordered):
                joint = Categories(None, False)
                break
            more = Categories(chunk.dictionary.cast(arrow_types.stored_type(chunk.type)))
            joint = joint.union(more) if joint else more
        if joint and not joint.settled.in_order:
            raise SchemaError(
                f"the files disagree on the order of the categories of column {column!r}: save "
                "them all with one list of categories"
            )
        if joint:
            self._orders[column] = joint.settled.first

    def ranks(self, column: str, values: Values) -> Values:
        if (order := self._orders.get(column)) is None:
            return values
        return pc.index_in(values.cast(order.type), value_set=order)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        self.write_tables(path, batches)


class TableColumns(Columns):
    """These are the columns of a table or a record batch."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch

    def key(self, name: str, types: Types) -> Values:
        if (column := find_column(self._batch, name)) is None:
            return pa.nulls(len(self._batch))
        return column.to_pylist() if column.type == json_text.JSON else column

    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        is_table = isinstance(self._batch, pa.Table)
        return selected(self._batch if is_table else pa.Table.from_batches([self._batch]), wanted)


def _chunks(column: Any) -> list[pa.Array]:
    return list(column.chunks) if isinstance(column, pa.ChunkedArray) else [column]


def find_column(batch: Any, asked: str) -> Any:
    """Return the column or the nested field that a user's name means, or None."""
    if (name := naming.find(batch.schema.names, asked)) is not None:
        return batch.column(name)
    for head, rest in naming.paths(asked):
        if (name := naming.find(batch.schema.names, head)) is not None:
            outer = batch.column(name)
            outer = outer.combine_chunks() if isinstance(outer, pa.ChunkedArray) else outer
            if (found := _find_field(outer, rest)) is not None:
                return found
    return None


def _find_field(outer: pa.Array, asked: str) -> Any:
    kind = outer.type
    if pa.types.is_struct(kind):
        return find_column(pa.table(outer.flatten(), [field.name for field in kind]), asked)
    if pa.types.is_map(kind) and arrow_types.is_text(kind.key_type):
        return pc.map_lookup(outer, pa.scalar(asked, kind.key_type), "first")
    if kind != json_text.JSON:
        return None
    data, offsets = arrow_lanes.strings_of(outer.storage)
    objects = Cells(data, offsets[:-1], offsets[1:], codes.JSON).objects
    return arrays.of_cells(objects.find(asked), Seen(), json_text.JSON)


def is_by_row(schema: pa.Schema, asked: str) -> bool:
    """Tell whether a name leads into JSON or a map, where only the rows show if it is there."""
    empty = schema.empty_table()
    if naming.matches(schema.names, asked):
        return False
    outer = (find_column(empty, head) for head, _ in naming.paths(asked))
    kinds = [each.type for each in outer if each is not None]
    return any(kind == json_text.JSON or pa.types.is_map(kind) for kind in kinds)


def has_value(batches: Iterable[Any], asked: str) -> bool:
    columns = (find_column(batch, asked) for batch in batches)
    return any(each is not None and each.null_count < len(each) for each in columns)


def no_value(asked: str) -> ContentError:
    return ContentError(f"no row has a value in the nested field {asked!r}: check its name")


def selected(table: pa.Table, wanted: Sequence[str] | None) -> pa.Table:
    """Return those of the wanted columns that a table has, under the names that were asked for."""
    if wanted is None:
        return table
    if {*wanted} <= {*table.column_names}:
        return table.select(list(wanted))
    for name in wanted:
        if name not in table.column_names and (column := find_column(table, name)) is not None:
            table = table.append_column(name, column)
    return table.select([name for name in wanted if name in table.column_names])


def with_keys(batch: Any, file: File, context: Context, present: Sequence[str] = ()) -> Any:
    """Add the Hive keys of a file, unless its rows have such a column."""
    for name, key in file.keys:
        if not naming.matches([*present, *batch.schema.names], name):
            value = pa.scalar(key, pa.string() if name in context.text_keys else pa.int64())
            batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
    return batch


def has_row_numbers(schema: pa.Schema) -> bool:
    number = schema.get_field_index(ROW_LABELS)
    return bool(number >= 0 and pa.types.is_integer(schema.field(number).type))


def without_row_numbers(batch: Any) -> Any:
    """Leave out the row numbers that pandas has written as a column."""
    if not has_row_numbers(batch.schema):
        return batch
    metadata = dict(batch.schema.metadata or {})
    with contextlib.suppress(KeyError, ValueError, TypeError):
        pandas = json.loads(metadata[b"pandas"])
        pandas["index_columns"] = [each for each in pandas["index_columns"] if each != ROW_LABELS]
        pandas["columns"] = [c for c in pandas["columns"] if c["field_name"] != ROW_LABELS]
        metadata[b"pandas"] = json.dumps(pandas)
    return batch.drop_columns([ROW_LABELS]).replace_schema_metadata(metadata)


def is_alike(one: pa.Schema, other: pa.Schema) -> bool:
    """Tell whether two schemas differ at most in what they say of their own rows as a whole."""
    return arrow_types.are_same(one, other) or arrow_types.are_same(
        *map(for_any_rows, (one, other))
    )


def joined(batches: Sequence[Any]) -> pa.Table:
    """Copy tables or record batches whose schemas are alike to one table."""
    parts = [part for b in batches for part in (b.to_batches() if isinstance(b, pa.Table) else [b])]
    return pa.Table.from_batches(parts).combine_chunks()


def grouped(file: File, sizes: Iterable[int], size_bytes: int, details: Any) -> list[Split]:
    """Gather whole row groups or record batches into splits."""
    splits = []
    start = stop = total_bytes = 0
    for stop, size in enumerate(sizes, 1):
        total_bytes += size
        if total_bytes >= size_bytes:
            splits.append(Split(file, start, stop, total_bytes, details))
            start, total_bytes = stop, 0
    if start < stop or stop == 0:
        splits.append(Split(file, start, stop, total_bytes, details))
    return splits


def share(file: File, start: int, stop: int, sizes: Sequence[int]) -> range:
    """Return the row groups or batches that belong to a range of a file, given their sizes.

    Each gets a share of the file's bytes by its size, and belongs to the range that holds the
    middle of that share.
    """
    ends, total = np.cumsum(sizes, dtype=object), max(sum(sizes), 1)
    middles = [(2 * end - size) * file.size_bytes for end, size in zip(ends, sizes, strict=True)]
    first, last = (sum(middle < 2 * total * at for middle in middles) for at in (start, stop))
    return range(first, len(sizes) if stop == file.size_bytes else last)


def source(file: File) -> Any:
    """Open a file for pyarrow, which reads one of its own without the GIL and without a copy."""
    if isinstance(file, PrefetchedFile) and file.is_complete:
        return pa.BufferReader(file.parts[0][1])
    if file.is_local:
        return pa.OSFile(os.fsencode(file.name))
    return pa.PythonFile(file.open(), "r")


def sink(path: Path) -> Any:
    return pa.OSFile(os.fsencode(path), "w")
