"""Reads the shards of some files as batches, and makes the tables that were asked for of those."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from shuffled.base.errors import SchemaError
from shuffled.rows.conversion.arrow_tables import cast_column
from shuffled.sources import workers
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import as_tables, tables
from shuffled.sources.formats.format import Columns, Format, no_column
from shuffled.sources.inputs import Inputs
from shuffled.sources.loading import opening, shards
from shuffled.sources.storage import File

Progress = Callable[[], None]  # It is called for each batch that was read, and may raise to stop.


class ShardBatch(NamedTuple):
    """This is a batch of a shard, as its format has read it."""

    format: Format
    file: File
    source: str  # Messages count its rows from the start of this.
    first_row: int
    rows: Any
    columns: Columns

    def scan(self, known: Types) -> Types:
        return self.columns.scan(known, as_tables.own_columns(self.format, self.file))


class ShardReader:
    """This cuts files into shards, and reads the wanted columns of each."""

    def __init__(self, inputs: Inputs, wanted: list[str] | None, schema: pa.Schema | None) -> None:
        self.inputs = inputs
        self.wanted = wanted
        self.schema = schema
        self.shards = shards.cut(inputs.files, inputs.format_name, self.new_format().can_enter)
        self._in_some_file: set[str] = set()

    def new_format(self) -> Format:
        return self.inputs.new_format(needed=self.wanted, schema=self.schema)

    def read(
        self,
        numbers: Iterable[int] | None = None,
        progress: Progress = workers.check,
        *,
        only_head: bool = False,
    ) -> Iterator[ShardBatch]:
        """Yield the batches of some shards, or of all. Each file begins with one without rows.

        With `only_head`, the caller will soon stop, so no file is downloaded ahead.
        """
        name, format = self.inputs.format_name, self.new_format()
        reads_all = name not in ("parquet", "files") or self.wanted is None
        for number in range(len(self.shards)) if numbers is None else numbers:
            shard = self.shards[number]
            for piece in shard if only_head else opening.open_all(shard, reads_all=reads_all):
                # A format of tables knows a schema again. Others may learn one file's dialect.
                format = format if isinstance(format, tables.Tables) else self.new_format()
                file = piece.file
                source = str(piece if name in ("text", "jsonl") else file)
                for first_row, rows in format.read_range(*piece):
                    progress()
                    columns = format.columns(rows, file)
                    yield ShardBatch(format, file, source, first_row, rows, columns)
                file.check_unchanged()  # lines would end without a word where a file was cut

    def table(self, batch: ShardBatch, types: Types) -> pa.Table:
        table = as_tables.table_of(batch.format, batch.columns, batch.file, types)
        present = table.column_names
        for name in (name for name in self.wanted or () if name not in present):
            if self.schema is None or not self._is_in_some_file(name):
                error = no_column(batch.file, name, self._names_of(batch.file, None))
                way = ". If other files have it, pass schema to get nulls" * (self.schema is None)
                raise type(error)(f"{error}{way}")
            table = table.append_column(name, pa.nulls(len(table)))
        if self.schema is None:
            for name in self.wanted or () if isinstance(batch.format, tables.Tables) else ():
                if name not in self._in_some_file and len(table):
                    self._check_in_rows(batch, name)
            return table
        try:
            columns = [cast_column(table[field.name], field) for field in self.schema]
        except SchemaError as error:
            raise SchemaError(f"in {batch.file}, {error}") from None
        return pa.Table.from_arrays(columns, schema=self.schema)

    def _check_in_rows(self, batch: ShardBatch, name: str) -> None:
        """Refuse a field of JSON or of a map that no row has."""
        if tables.is_by_row(batch.rows.schema, name):
            rows = (each.rows for each in itertools.chain([batch], self.read()))
            if not tables.has_value(rows, name):
                raise tables.no_value(name)
        self._in_some_file.add(name)

    def _names_of(self, file: File, asked: list[str] | None) -> list[str]:
        """List those of some columns that a file has, in a format with types of its own."""
        format = self.inputs.new_format(needed=asked)
        _, rows = next(format.read_range(file, 0, file.size_bytes))
        return list(as_tables.table_of(format, format.columns(rows), file, {}).column_names)

    def _is_in_some_file(self, column: str) -> bool:
        """Tell a column that only some files have from a name that is mistyped."""
        found = (self._names_of(file, [column]) for file in self.inputs.files)
        if column not in self._in_some_file and any(found):
            self._in_some_file.add(column)
        return column in self._in_some_file
