"""CSV and TSV. A row is a record, which is stored as it was typed, and with an LF."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shuffled.base.caching import cached
from shuffled.base.errors import ContentError
from shuffled.base.units import KIB
from shuffled.rows.ranges import Ints
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import naming
from shuffled.sources.cells import arrays
from shuffled.sources.cells.cells import Cells
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import csv_records, streams, table_text, untyped
from shuffled.sources.formats.csv_dialect import SEPARATORS, UNNAMED, find_dialect
from shuffled.sources.formats.csv_records import Dialect
from shuffled.sources.formats.format import (
    PARSED_BYTES,
    Columns,
    Context,
    Format,
    Split,
    no_column,
)
from shuffled.sources.options import advice, columns_advice
from shuffled.sources.storage import File


class Csv(Format):
    """This format reads and writes CSV, and keeps each record as it was typed."""

    infers = takes_keys = writes_tables = True
    _separators = SEPARATORS  # These are considered, and the first is the usual one.

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.own = Dialect(self._separators[0], [])  # `read` brings each file to this dialect.
        self.keys: list[str] = []  # It then adds these Hive keys.

    @property
    def dialect(self) -> Dialect:
        """The batches have this dialect."""
        return self.own._replace(names=self.own.names + self.keys)

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        options = self.context.options
        head, is_compressed = streams.read_head(file, options.encoding)
        streams.check_text(file, head)
        streams.check_utf8(
            file, np.frombuffer(head, np.uint8), is_whole=len(head) < streams.HEAD_BYTES
        )
        dialect = find_dialect(file, head, self._separators, options)
        return [streams.whole_file(file, head, is_compressed, dialect)]

    def agree(self, splits: Sequence[Split]) -> None:
        if not (splits := [split for split in splits if split.details.names]):
            return
        first, own = splits[0].file, splits[0].details
        keys = [name for name, _ in first.keys if naming.find(own.names, name) is None]
        if any(split.details.names != own.names for split in splits):
            headers = {tuple(split.details.names) for split in splits}
            shared = [n for n in own.names if all(naming.matches(each, n) for each in headers)]
            if (needed := self.context.needed) is not None:
                counting = (shared or own.names)[:1]  # The rows need at least one column.
                own = own._replace(names=naming.needed(own.names, needed) or counting)
            for split in splits:
                if needed is None:
                    check_header(split.file, split.details.names, own.names, shared)
                for name in own.names if needed else ():
                    number_of(split.details.names, name, split.file)
        # Files with semicolons that show no decimal mark follow the others.
        marks = {split.details.decimal for split in splits}
        if all(split.details.separator == ";" for split in splits):
            marks.discard(None)
        if {".", ","} <= marks and self.context.copies and not self.context.options.decimal:
            a, b = (next(s.file for s in splits if s.details.decimal == mark) for mark in ".,")
            raise ContentError(
                f"{a} has decimal points and {b} has decimal commas, so their records cannot share "
                "a file: pass --decimal with the one mark that all numbers have, or convert the "
                "files of each kind to Parquet first"
            )
        decimal = ".," if {".", ","} <= marks else marks.pop() if len(marks) == 1 else None
        quotes = any(split.details.quotes for split in splits)
        self.own, self.keys = own._replace(quotes=quotes, decimal=decimal), keys
        for column in self.context.options.types:
            number_of(splits[0].details.names + keys, column, first)

    def check_column(self, split: Split, column: str) -> None:
        if self.own.names:
            number_of(self.dialect.names, column, split.file)

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        yield streams.joined([])
        file, dialect, keys = split.file, split.details, dict(split.file.keys)
        if not dialect.names:
            return
        ending = self._more_cells([keys[name] for name in self.keys])
        for records in csv_records.read(file, dialect, self.context.options.encoding):
            if dialect[:3] != self.own[:3]:
                records = self._rewritten(records, dialect, file)
            if ending:
                records = streams.inserted(records, 1, ending, len(ending))
            yield from streams.bounded(records, self.parsed_bytes)

    @property
    def parsed_bytes(self) -> int:
        """Each column of a batch costs some calls, so wide records need larger batches."""
        return max(PARSED_BYTES, len(self.own.names) * 64 * KIB)

    def _line(self, cells: Sequence[object]) -> bytes:
        texts = [pa.array([None if cell is None else str(cell)], pa.string()) for cell in cells]
        return table_text.records_of(texts, self.own.separator, self.own.quotes).data.tobytes()

    def _more_cells(self, cells: Sequence[object]) -> bytes:
        return self._line(["x", *cells])[1:-1] if cells else b""

    def _rewritten(self, records: Strings, dialect: Dialect, file: File) -> Strings:
        """Give records the separator, the quotes and the order of columns that all files get."""
        names, starts = self.own.names, csv_records.find_cells(records, dialect)
        is_in_order = names == dialect.names
        order = [
            n if is_in_order else number_of(dialect.names, name, file)
            for n, name in enumerate(names)
        ]
        columns = (csv_records.cells_of(records, dialect, starts, number) for number in order)
        texts = [arrays.of_cells(cells, Seen(), pa.string()) for cells in columns]
        return table_text.records_of(texts, self.own.separator, self.own.quotes)

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return _CsvColumns(self, batch, file)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        if header := self.own.header:
            header += self._more_cells(self.keys) + b"\n"
        streams.write(path, batches, (self.own.hint + header) * has_header)

    def write_tables(self, path: Path, batches: Iterable[Any], *, has_header: bool = True) -> None:
        first = next(rest := iter(batches))
        is_named = first.num_columns and (self.own.header or not self.own.names)
        header = self._line(first.column_names) if is_named else b""
        layout = self.own.separator, self.own.quotes
        batches = (
            b for t in itertools.chain([first], rest) for b in table_text.records(t, *layout)
        )
        streams.write(path, batches, (self.own.hint + header) * has_header)


class Tsv(Csv):
    """This format is CSV with a tab between the cells."""

    _separators = "\t"


def number_of(names: list[str], column: str, file: File | None) -> int:
    if (name := naming.find(names, column)) is None:
        raise no_column(file, column, names)
    if names.count(name) > 1:
        raise ContentError(f"{file} has several columns that are named {name!r}")
    return names.index(name)


def check_header(
    file: File | None, names: list[str], expected: list[str], shared: list[str]
) -> None:
    """Refuse a header whose columns differ from the first file's. All files have those `shared`."""
    lacking = [name for name in expected if not naming.matches(names, name)]
    extra = [name for name in names if not naming.matches(expected, name)]
    if lacking or extra:
        no_header = f"pass {advice('header', False)} if they have no header"
        way = columns_advice(shared) if shared else no_header
        problem = f"no column {lacking[0]!r}" if lacking else f"a column {extra[0]!r}"
        raise ContentError(f"{file} has {problem}, unlike the first file; it has {names}: {way}")


class _CsvColumns(untyped.CellColumns):
    """These are the columns of a batch of records."""

    _format: Csv

    @cached
    def _dialect(self) -> Dialect:
        return self._format.dialect

    @cached
    def _starts(self) -> Ints:
        return csv_records.find_cells(self._batch, self._dialect)

    @cached
    def _numbers(self) -> dict[str, int]:
        names = self._dialect.names
        return {name: n for n, name in enumerate(names)} if len({*names}) == len(names) else {}

    @property
    def _text_keys(self) -> frozenset[str]:
        return self._context.text_keys.intersection(self._format.keys)

    def _is_unnamed(self, name: str) -> bool:
        return not name or name.startswith(UNNAMED)

    def names(self, known: Types) -> list[str]:
        """A column without a name at the header's end counts only once it has a value."""
        names = [name for name in self._dialect.names if not self._is_unnamed(name)]
        expected = [name for name in known if not self._is_unnamed(name)]
        if names and expected and names != expected:
            shared = [name for name in expected if naming.matches(names, name)]
            check_header(self._file, names, expected, shared)
        own = enumerate(self._format.own.names)
        last = max((number for number, name in own if not self._is_unnamed(name)), default=0)
        earlier = tuple(known)
        return [
            naming.find(earlier, name) or name
            for number, name in enumerate(self._dialect.names)
            if number < last
            or not self._is_unnamed(name)
            or self.cells(name, is_asked=False)[0].kinds()[0]
        ]

    def cells(self, name: str, *, is_asked: bool) -> tuple[Cells, bool]:
        dialect = self._dialect
        if not dialect.names or (self._is_unnamed(name) and name not in dialect.names):
            nowhere = np.zeros(len(self._batch.lengths), np.int64)
            return Cells(self._batch.data, nowhere, nowhere, 0), False
        number = self._numbers.get(name)
        number = number_of(dialect.names, name, self._file) if number is None else number
        return csv_records.cells_of(self._batch, dialect, self._starts, number), True
