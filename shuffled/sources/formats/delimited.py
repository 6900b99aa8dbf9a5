"""CSV and TSV. A row is a record, which is stored as it was typed, and with an LF.

pyarrow's parser says where each record ends, and what its cells are.
"""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.rows import ranges
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression
from shuffled.sources.formats import csv_numbers, csv_records, streams
from shuffled.sources.formats.csv_dialect import SEPARATORS, Dialect, find_dialect
from shuffled.sources.formats.format import Format, Split, Values, no_column
from shuffled.sources.storage import File

_CONVERT = "convert it first, as with `iconv -f WINDOWS-1252 -t UTF-8` if that is its encoding"


class Csv(Format):
    """This format reads and writes CSV, and keeps each record as it was typed."""

    takes_keys = True
    _separators = SEPARATORS  # These are considered, and the first wins a tie.

    def __init__(
        self,
        suffix: str,
        *,
        is_forced: bool = False,
        has_header: bool = True,
        separator: str | None = None,
    ) -> None:
        super().__init__(suffix, is_forced=is_forced)
        self._has_header = has_header
        self._separators = separator or self._separators
        self.dialect = Dialect(self._separators[0], [])  # The output gets this dialect.
        self._keys: list[str] = []

    @property
    def _names(self) -> list[str]:
        return self.dialect.names + self._keys

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        head, is_compressed = streams.read_head(file)
        streams.check_text(file, head)
        dialect = find_dialect(file, head, self._separators, self._has_header)
        return [streams.whole_file(file, head, is_compressed, dialect)]

    def agree(self, splits: Sequence[Split]) -> list[str]:
        if not (splits := [split for split in splits if split.details.names]):
            return []
        first, self.dialect = splits[0].file, splits[0].details
        expected = self.dialect.names
        for split in splits[1:]:
            names = split.details.names
            if names != expected and not sorted(names) == sorted(expected) == sorted(set(names)):
                if not self._has_header:
                    raise ValueError(
                        f"{first} has {len(expected)} columns, but {split.file} has {len(names)}"
                    )
                _check_names(splits[0], f"its columns differ from those of {split.file}", names)
                _check_names(split, f"its columns differ from those of {first}", expected)
                raise ValueError(
                    f"line 1 of {first} names the columns {expected}, but line 1 of {split.file} "
                    f"names {names}; if the files have no header, pass --no-header"
                )
        self._keys = [name for name, _ in first.keys if name not in expected]
        return [*self._guess_warnings(first), *_mixed_encodings(splits)]

    def _guess_warnings(self, first: File) -> Iterator[str]:
        separator, names = self.dialect[:2]
        if rival := self.dialect.rival:
            yield f"took {separator!r} for the separator of {first}, not {rival!r}; see --separator"
        if self._has_header and all(name.replace(".", "", 1).isdigit() for name in names):
            yield f"took the numbers in line 1 of {first} for a header; see --no-header"
        named = [number for number, name in enumerate(names) if name]
        if named and not all(names[named[0] : named[-1]]):
            yield (
                f"the header of {first} has gaps: if it goes on in a second line, that line is "
                "shuffled as a row"
            )

    def _numbers_of(self, column: str) -> list[int]:
        """Find a column in the header. In one such as `a, b`, the spaces are no part of a name."""
        names = self._names if column in self._names else map(str.strip, self._names)
        return [number for number, name in enumerate(names) if name == column]

    def check_column(self, split: Split, column: str, flag: str) -> None:
        if len(numbers := self._numbers_of(column)) > 1:
            raise ValueError(f"{split.file} has several columns that are named {column!r}")
        if self._names and not numbers:
            _check_names(split, f"it has no column {column!r} for {flag}", [])
            raise no_column(split.file, column, flag, self._names)

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        yield streams.joined([])
        file, dialect = split.file, split.details
        if not dialect.names:
            return
        keys = dict(file.keys)
        ending = self._more_cells([keys[name] for name in self._keys])
        with compression.reader(file) as (stream, _):
            stream.read(dialect.start_byte)
            for records in csv_records.read(stream, dialect, file):
                if dialect[:2] != self.dialect[:2]:
                    records = self._rewritten(records, dialect)
                records = _extended(records, ending) if ending else records
                yield from streams.bounded(records.data, records.lengths)

    def _line(self, cells: Iterable[object]) -> str:
        csv.writer(line := io.StringIO(), delimiter=self.dialect.separator).writerow(cells)
        return line.getvalue().removesuffix("\r\n")

    def _more_cells(self, cells: Sequence[object]) -> bytes:
        return self._line(["", *cells]).encode(errors="surrogateescape") if cells else b""

    def _rewritten(self, records: Strings, dialect: Dialect) -> Strings:
        """Rewrite records with the separator and the order of columns that the first file has."""
        is_in_order = dialect.names == self.dialect.names
        order = [n if is_in_order else dialect.names.index(name)
                 for n, name in enumerate(self.dialect.names)]  # fmt: skip
        cells = csv_records.cells(records, dialect.separator, len(order), order)
        rows = zip(*(column.fill_null(b"").to_pylist() for column in cells), strict=True)
        lines = (self._line(cell.decode("latin-1") for cell in row) + "\n" for row in rows)
        return streams.joined([line.encode("latin-1") for line in lines])

    def values(self, batch: Any, columns: Sequence[str], file: File | None = None) -> list[Values]:
        numbers = [self._numbers_of(name)[0] for name in columns]
        return csv_records.cells(batch, self.dialect.separator, len(self._names), numbers)

    @property
    def _notations(self) -> list[csv_numbers.Notation]:
        return csv_numbers.notations(self.dialect.separator)

    def as_numbers(self, values: Values, column: str, notation: int = 0) -> Values:
        return csv_numbers.parse(values, column, self._notations, notation)

    def clues(self, values: Values, notation: int) -> dict[str, str]:
        return csv_numbers.clues(values, self._notations[notation])

    def ambiguity_warning(self, column: str, notation: int, clues: Mapping[str, str]) -> str:
        return csv_numbers.ambiguity_warning(column, self._notations[notation], clues)

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        if header := self.dialect.header:
            header += self._more_cells(self._keys) + b"\n"
        streams.write(path, batches, self.dialect.hint + header)


class Tsv(Csv):
    """This format is CSV with a tab between the cells."""

    _separators = "\t"


def _check_names(split: Split, problem: str, matched: Sequence[str]) -> None:
    """Blame the encoding if a name in the header is not UTF-8, and is not among `matched`."""
    names = [name.encode(errors="surrogateescape").decode(errors="replace")
             for name in split.details.names]  # fmt: skip
    pairs = zip(split.details.names, names, strict=True)
    if any(name != shown and name not in matched for name, shown in pairs):
        raise ValueError(
            f"{split.file} is not UTF-8, and {problem}; its header reads {names}: {_CONVERT}"
        )


def _mixed_encodings(splits: Sequence[Split]) -> Iterator[str]:
    files = {split.details.is_utf8: split.file for split in reversed(splits)}
    if True in files and False in files:
        yield (
            f"{files[False]} is not UTF-8, but {files[True]} is, so the output mixes encodings, "
            f"and equal words may count as different: {_CONVERT}"
        )


def _extended(records: Strings, ending: bytes) -> Strings:
    """Put `ending` before the LF of each record."""
    count, size_bytes = len(records.lengths), len(records.data)
    source = np.concatenate([records.data, np.frombuffer(ending + b"\n", np.uint8)])
    starts = np.stack([ranges.offsets_of(records.lengths)[:-1], np.full(count, size_bytes)], 1)
    lengths = np.stack([records.lengths - 1, np.full(count, len(ending) + 1)], 1)
    data = ranges.gather(source, starts.reshape(-1), lengths.reshape(-1))
    return Strings(data, records.lengths + len(ending))
