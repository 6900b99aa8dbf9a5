"""What Parquet and Arrow IPC share: their batches are Arrow's, with a schema for each file."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shuffled.base.errors import SchemaError, ShuffledError
from shuffled.rows.conversion import arrow_types
from shuffled.rows.conversion.pandas_metadata import spell_out_index
from shuffled.sources.formats.format import Format, Split, Values, no_column
from shuffled.sources.storage import File

ROW_LABELS = "__index_level_0__"  # pandas gives this name to the column of an index without one.


@dataclass(frozen=True)
class TableFacts:
    """This is what a file's schema says about its columns."""

    names: list[str]  # They include the Hive keys, and an index that pandas keeps as metadata.
    has_rows: bool
    has_row_numbers: bool  # pandas has written its row numbers as a column.


class Tables(Format):
    """This is the base of the formats whose batches are Arrow tables."""

    takes_keys = True
    shows_batches = True

    def __init__(self, suffix: str, *, is_forced: bool = False) -> None:
        super().__init__(suffix, is_forced=is_forced)
        self._drops_row_numbers = False
        self._text_keys: set[str] = set()

    def _facts(self, file: File, schema: pa.Schema, has_rows: bool) -> TableFacts:
        """Describe a file's columns, and refuse those that no shuffle can hold."""
        for field in schema:
            if len(schema.get_all_field_indices(field.name)) > 1:
                raise ValueError(f"{file} has several columns that are named {field.name!r}")
            try:
                arrow_types.stored_type(field.type)
            except (TypeError, ShuffledError) as error:
                raise type(error)(f"column {field.name!r} of {file}: {error}") from None
        names = spell_out_index(pa.Table.from_batches([], schema), 0).schema.names
        names += [name for name, _ in file.keys if name not in names]
        has_numbers = ROW_LABELS in schema.names and pa.types.is_integer(
            schema.field(ROW_LABELS).type
        )
        return TableFacts(names, has_rows, has_numbers)

    def _agree_on_columns(self, files: Sequence[tuple[File, TableFacts]]) -> list[str]:
        self._text_keys = {n for file, _ in files for n, key in file.keys if isinstance(key, str)}
        files = [(file, facts) for file, facts in files if facts.has_rows]
        numbered = [file for file, facts in files if facts.has_row_numbers]
        self._drops_row_numbers = bool(numbered) and any(
            ROW_LABELS not in facts.names for _, facts in files
        )
        columns = [
            (file, set(facts.names) - ({ROW_LABELS} if facts.has_row_numbers else set()))
            if self._drops_row_numbers
            else (file, set(facts.names))
            for file, facts in files
        ]
        for file, names in columns[1:]:
            first, expected = columns[0]
            if odd := min(names ^ expected, default=None):
                here, there = (first, file) if odd in expected else (file, first)
                raise SchemaError(f"column {odd!r} is present in {here} but absent in {there}")
        if self._drops_row_numbers:
            return [f"left out pandas' row numbers, which {numbered[0]} has and other files lack"]
        return []

    def check_column(self, split: Split, column: str, flag: str) -> None:
        if column not in (names := split.details.table.names):
            raise no_column(split.file, column, flag, names)

    def _completed(
        self, file: File, schema: pa.Schema, batches: Iterable[Any], first_row: int
    ) -> Iterator[Any]:
        """Yield an empty table for the schema and then the batches, with the implied columns."""
        yield self._complete(file, schema, pa.Table.from_batches([], schema), first_row)
        for batch in batches:
            yield self._complete(file, schema, batch, first_row)
            first_row += batch.num_rows

    def _complete(self, file: File, schema: pa.Schema, batch: Any, first_row: int) -> Any:
        if self._drops_row_numbers and ROW_LABELS in batch.schema.names:
            batch = without_row_labels(batch)
        batch = spell_out_index(batch, first_row)
        for name, key in file.keys:
            if name not in schema.names and name not in batch.schema.names:
                value = pa.scalar(key, pa.string() if name in self._text_keys else pa.int64())
                batch = batch.append_column(name, pa.repeat(value, batch.num_rows))
        return batch

    def values(self, batch: Any, columns: Sequence[str], file: File | None = None) -> list[Values]:
        return [batch.column(name) for name in columns]


def without_row_labels(batch: Any) -> Any:
    metadata = dict(batch.schema.metadata or {})
    with contextlib.suppress(KeyError, ValueError, TypeError):
        pandas = json.loads(metadata[b"pandas"])
        pandas["index_columns"] = [each for each in pandas["index_columns"] if each != ROW_LABELS]
        pandas["columns"] = [c for c in pandas["columns"] if c["field_name"] != ROW_LABELS]
        metadata[b"pandas"] = json.dumps(pandas)
    return batch.drop_columns([ROW_LABELS]).replace_schema_metadata(metadata)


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


def source(file: File) -> Any:
    """Open a file for pyarrow, which reads one of its own without the GIL and without a copy."""
    if file.is_local:
        return pa.OSFile(os.fsencode(file.name))
    return pa.PythonFile(file.open(), "r")


def sink(path: Path) -> Any:
    return pa.OSFile(os.fsencode(path), "w")
