"""Gives types to the raw rows of text, JSON Lines, CSV and WebDataset."""

import abc
import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json

from shuffled.base.errors import SchemaError
from shuffled.rows import ranges
from shuffled.rows.conversion import arrow_types
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.formats import csv_records, jsonl, streams, webdataset
from shuffled.sources.formats.delimited import Csv, Tsv
from shuffled.sources.formats.format import Format
from shuffled.sources.formats.lines import Lines
from shuffled.sources.storage import File

_PARSE_ERRORS = ValueError, TypeError, OverflowError, RecursionError, pa.ArrowNotImplementedError
_EXACT_INTEGERS = 2.0**53


class Parser(abc.ABC):
    """A parser turns the raw rows of one file into Arrow tables, and can infer their types."""

    infers: ClassVar[bool] = True  # If this is false, its columns are always the same.
    format: Format
    _advice = ": fix it, pass schema with types that hold all values, or leave it out with columns"

    def __init__(self, file: File) -> None:
        self._file = file

    @abc.abstractmethod
    def _infer(self, rows: Strings, columns: list[str] | None) -> pa.Schema: ...

    @abc.abstractmethod
    def _parse(self, rows: Strings, types: pa.Schema, *, is_all: bool, is_given: bool) -> pa.Table:
        """Parse rows.

        `is_all` refuses other columns. Types that are not `is_given` must hold a whole value.
        """

    def infer(self, rows: Strings, columns: list[str] | None) -> pa.Schema:
        """Infer the types of those `columns` that some row has."""
        return self._blaming(lambda some: self._infer(some, columns), rows)

    def parse(self, rows: Strings, types: pa.Schema, *, is_all: bool, is_given: bool) -> pa.Table:
        return self._blaming(
            lambda r: self._parse(r, types, is_all=is_all, is_given=is_given), rows
        )

    def _blaming(self, read: Callable[[Strings], Any], rows: Strings) -> Any:
        """Call `read`. After an error, halve the rows until the first faulty one is found."""
        try:
            return read(rows)
        except _PARSE_ERRORS as error:
            cause = error
        offsets, good, bad = ranges.offsets_of(rows.lengths), 0, len(rows.lengths)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                read(Strings(rows.data[: offsets[middle]], rows.lengths[:middle]))
                good = middle
            except _PARSE_ERRORS as error:
                bad, cause = middle, error
        place = self._place(rows.data[offsets[good] : offsets[bad]].tobytes())
        raise SchemaError(f"{place} does not fit ({cause}){self._advice}") from None

    def _place(self, row: bytes) -> str:
        return jsonl.place_of(self._file, row.splitlines()[0])


class TextParser(Parser):
    """This parser makes one column of text, `line`, from the lines of a file."""

    infers = False
    format = Lines("")
    _advice = ": convert the file to UTF-8"

    def _infer(self, rows: Strings, columns: list[str] | None) -> pa.Schema:
        return pa.schema({"line": pa.string()})

    def _parse(self, rows: Strings, types: pa.Schema, *, is_all: bool, is_given: bool) -> pa.Table:
        lengths = rows.lengths - 1
        data = ranges.gather(rows.data, ranges.offsets_of(rows.lengths)[:-1], lengths)
        offsets = ranges.offsets_of(lengths).astype(np.int32)
        lines = pa.StringArray.from_buffers(len(lengths), pa.py_buffer(offsets), pa.py_buffer(data))
        lines.validate(full=True)
        return pa.table({"line": lines})


class JsonLinesParser(Parser):
    """This parser makes a column of each field of the objects in JSON Lines."""

    format = jsonl.JsonLines("", is_forced=True)

    def _infer(self, rows: Strings, columns: list[str] | None) -> pa.Schema:
        """Infer with Python's parser, since pyarrow's makes a time of text that looks like one."""
        records = _records(rows)
        names = dict.fromkeys(name for record in records for name in record)
        fields = {}
        for name in names if columns is None else filter(names.__contains__, columns):
            try:
                fields[name] = pa.array([record.get(name) for record in records]).type
            except _PARSE_ERRORS as error:
                raise ValueError(f"field {name!r}: {error}") from None
        return pa.schema(fields)

    def _parse(self, rows: Strings, types: pa.Schema, *, is_all: bool, is_given: bool) -> pa.Table:
        if not (is_all or is_given) and "struct<" in str(types.types):
            # pyarrow ignores unknown fields at all depths or at none.
            chosen = (
                {n: record[n] for n in types.names if n in record} for record in _records(rows)
            )
            rows, is_all = (
                streams.joined([f"{json.dumps(each)}\n".encode() for each in chosen]),
                True,
            )
        table = pyarrow.json.read_json(
            pa.BufferReader(pa.py_buffer(rows.data)),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(rows.data) + 1),
            pyarrow.json.ParseOptions(
                pa.schema([(field.name, _parsed_as(field.type)) for field in types]),
                unexpected_field_behavior="error" if is_all else "ignore",
            ),
        )
        table.validate(full=True)
        if len(table) != len(rows.lengths):
            raise ValueError("a line must hold one object")
        for name in _large_floats(table):
            for value in (record.get(name) for record in _records(rows)):
                if isinstance(value, int) and float(value) != value:
                    raise ValueError(f"field {name!r} holds floats, which would round {value}")
        return table


def _records(rows: Strings) -> list[dict[str, Any]]:
    records = [json.loads(line.decode(), strict=False) for line in streams.separate(rows)]
    if not all(isinstance(record, dict) for record in records):
        raise ValueError("a line must hold one object")
    return records


def _parsed_as(kind: pa.DataType) -> pa.DataType:
    """Return a type that pyarrow's parsers know, and that can be cast to this one."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    return pa.list_(_parsed_as(kind.value_type)) if arrow_types.is_list(kind) else kind


def _large_floats(table: pa.Table) -> list[str]:
    floats = (field.name for field in table.schema if field.type == pa.float64())
    return [
        name for name in floats if (pc.max(pc.abs(table[name])).as_py() or 0) >= _EXACT_INTEGERS
    ]


class CsvParser(Parser):
    """This parser makes typed columns from the records of a CSV file."""

    format: Csv

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.format = Csv("")

    def _read(self, rows: Strings, types: dict[str, Any], wanted: list[str]) -> pa.Table:
        separator, names = self.format.dialect[:2]
        if twice := [name for name in wanted if names.count(name) > 1]:
            raise SchemaError(f"{self._file} has several columns that are named {twice[0]!r}")
        return pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(rows.data)),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(rows.data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
                include_columns=wanted,
                include_missing_columns=True,
            ),
        )

    def _cells(self, rows: Strings, name: str) -> pa.Array:
        separator, names = self.format.dialect[:2]
        return csv_records.cells(rows, separator, len(names), [names.index(name)])[0]

    def _infer(self, rows: Strings, columns: list[str] | None) -> pa.Schema:
        """Infer types, but keep codes such as 007 and integers beyond 64 bits as text."""
        names = self.format.dialect.names
        wanted = names if columns is None else [name for name in columns if name in names]
        fields = {}
        for field in self._read(rows, {}, wanted).schema if wanted else ():
            is_number = pa.types.is_integer(field.type) or pa.types.is_floating(field.type)
            code = r"^\s*[+-]?0[\dx]" + r"|^\s*[+-]?\d{16,}\s*$" * pa.types.is_floating(field.type)
            is_code = (
                is_number
                and pc.match_substring_regex(self._cells(rows, field.name), code).true_count
            )
            is_text = is_code or field.type in (pa.null(), pa.binary())
            fields[field.name] = pa.string() if is_text else field.type
        return pa.schema(fields)

    def _parse(self, rows: Strings, types: pa.Schema, *, is_all: bool, is_given: bool) -> pa.Table:
        if is_all and (extra := [n for n in self.format.dialect.names if n not in types.names]):
            raise SchemaError(
                f"line 1 of {self._file} has the column {extra[0]!r}, which the first file lacks: "
                "pass schema or columns"
            )
        table = self._read(
            rows, {field.name: _parsed_as(field.type) for field in types}, types.names
        )
        for name in _large_floats(table):
            for cell in self._cells(rows, name).drop_null().to_pylist():
                if cell.strip(b" +-").isdigit() and float(cell) != int(cell):
                    raise ValueError(f"column {name!r} holds floats, which would round {int(cell)}")
        return table


class TsvParser(CsvParser):
    """This parser reads CSV with a tab between the cells."""

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self.format = Tsv("")


class WebDatasetParser(Parser):
    """This parser makes a column of bytes from each suffix of WebDataset's samples."""

    format = webdataset.WebDataset("")
    _advice = ": name the suffixes that you want with columns"

    def _infer(self, rows: Strings, columns: list[str] | None) -> pa.Schema:
        samples = map(webdataset.sample_of, streams.separate(rows))
        names = dict.fromkeys(name for sample in samples for name in sample)
        wanted = names if columns is None else filter(names.__contains__, columns)
        return pa.schema({n: pa.string() if n == webdataset.KEY else pa.binary() for n in wanted})

    def _parse(self, rows: Strings, types: pa.Schema, *, is_all: bool, is_given: bool) -> pa.Table:
        samples = list(map(webdataset.sample_of, streams.separate(rows)))
        if is_all and (extra := set().union(*samples) - set(types.names)):
            raise ValueError(f"the first samples have no member with the suffix {min(extra)!r}")
        columns = (
            pa.array([each.get(name) for each in samples], pa.binary()) for name in types.names
        )
        return pa.table(list(columns), types.names).cast(types)

    def _place(self, row: bytes) -> str:
        return f"the sample {webdataset.sample_of(row)[webdataset.KEY]!r} of {self._file}"


PARSERS: dict[str, type[Parser]] = {
    "text": TextParser,
    "jsonl": JsonLinesParser,
    "csv": CsvParser,
    "tsv": TsvParser,
    "webdataset": WebDatasetParser,
}
