"""Cuts CSV into records without changing a byte of them."""

import codecs
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.formats.csv_dialect import Dialect
from shuffled.sources.formats.format import BATCH_BYTES, MAX_ROW_BYTES, row_too_long

_LF, _CR = b"\n\r"
_LINE_END = re.compile(r"\r\n?|\n")
_AS_ASCII = bytes(range(128)) + b"?" * 128  # pyarrow decodes a row to report it


def _parse(data: Any, separator: str, width: int, wanted: Sequence[int], on_odd: Any = None) -> Any:
    names = [str(number) for number in range(width)]
    return pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_odd,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.large_binary()),
            include_columns=[names[number] for number in dict.fromkeys(wanted)],
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


def cells(records: Strings, separator: str, width: int, wanted: Sequence[int]) -> list[pa.Array]:
    """Return some columns as bytes, with null for an empty cell."""
    table = _parse(records.data, separator, width, wanted)
    return [table[str(number)].combine_chunks() for number in wanted]


def read(stream: Any, dialect: Dialect, name: object) -> Iterator[Strings]:
    """Yield the records after the header, but none that is empty or has only separators."""
    rest, line = b"", dialect.start_line
    while True:
        block = stream.read(min(max(BATCH_BYTES, len(rest)), MAX_ROW_BYTES + 2 - len(rest)))
        data = rest + (block or b"\n")
        # A CR at the very end may be half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        records, used_bytes, lines = _whole_records(data[:end], dialect, name, line)
        if len(records.lengths):
            yield records
        rest, line = data[used_bytes:], line + lines
        if len(rest) > MAX_ROW_BYTES + 1:
            raise row_too_long(f"the record at line {line} of {name}, which may lack a quote,")
        if not block:
            if rest:
                raise _open_quote(line, name)
            return


def _open_quote(line: int, name: object) -> ValueError:
    return ValueError(
        f"line {line} of {name} opens a quote that is never closed at the end of a cell: fix that "
        "line, or if quotes mean nothing in this file, pass --format text to take it line by line"
    )


def _whole_records(
    text: bytes, dialect: Dialect, name: object, first_line: int
) -> tuple[Strings, int, int]:
    """Return the records that end within these lines, and the bytes and lines that they take."""
    data = np.frombuffer(text, np.uint8)
    ends = _line_ends(text, data)
    spans, widths = _measure(text, dialect, len(ends) - 1)
    firsts = ranges.offsets_of(spans)
    starts, stops = ends[firsts[:-1]], ends[firsts[1:]]
    lengths = stops - starts - 1
    lengths -= (lengths > 0) & (data[stops - 1] == _LF) & (data[stops - 2] == _CR)
    keep = _filled(text, starts, lengths, dialect.separator)
    several = np.flatnonzero(spans > 1)
    runaways = several[_is_runaway(data, starts[several], lengths[several], dialect.separator)]
    odd = np.flatnonzero(keep & (widths != len(dialect.names)))
    if len(runaways) and not (len(odd) and odd[0] < runaways[0]):
        raise _open_quote(first_line + firsts[runaways[0]], name)
    if len(odd):
        raise ValueError(
            f"line {first_line + firsts[odd[0]]} of {name} has {widths[odd[0]]} "
            f"cell{'s' * int(widths[odd[0]] != 1)}, but the first line has {len(dialect.names)}, "
            f"with {dialect.separator!r} between them: fix that line, or pass --separator"
        )
    if len(dialect.names) > 1 and (header := dialect.header) and header in text:
        for record in np.flatnonzero(np.isin(lengths, [len(header), len(header) + 3])).tolist():
            typed = text[starts[record] : starts[record] + lengths[record]]
            if typed.removeprefix(codecs.BOM_UTF8) == header:
                raise ValueError(
                    f"line {first_line + firsts[record]} of {name} repeats the header, as in "
                    "files that were joined: remove that line, or pass the files themselves"
                )
    starts, lengths = starts[keep], lengths[keep] + 1
    records = ranges.gather(data, starts, lengths)
    records[lengths.cumsum() - 1] = _LF
    return Strings(records, lengths), int(ends[firsts[-1]]), int(firsts[-1])


def _is_runaway(data: Bytes, starts: Ints, lengths: Ints, separator: str) -> Any:
    """Mark the records with a quote that spans lines, and then closes in the middle of a cell.

    That is how a stray quote pairs up with a later one, which would make one row of several.
    """
    if not len(starts):
        return np.zeros(0, np.bool_)
    sign = f"\\x{ord(separator):02x}"
    rest = rf'(?:[^"{sign}\r\n][^{sign}\r\n]*)?'
    cell = rf'(?:"(?:[^"]|"")*" *|(?:"(?:[^"\r\n]|"")*")?{rest})'
    buffers = map(pa.py_buffer, (ranges.offsets_of(lengths), ranges.gather(data, starts, lengths)))
    records = pa.Array.from_buffers(pa.large_binary(), len(starts), [None, *buffers])
    is_sound = pc.match_substring_regex(records, f"^{cell}(?:{sign}{cell})*$")
    return ~is_sound.to_numpy(zero_copy_only=False)


def _line_ends(text: bytes, data: Bytes) -> Ints:
    """Return where each line begins, and where the last ends."""
    is_end = data == _LF
    if b"\r" in text:
        is_lone = data == _CR
        is_lone[:-1] &= ~is_end[1:]
        is_end |= is_lone
    return np.append(0, np.flatnonzero(is_end) + 1)


def _measure(text: bytes, dialect: Dialect, lines: int) -> tuple[Ints, Ints]:
    """Count the lines and the cells of each record that ends within the text."""
    odd: list[tuple[int, int, int]] = []

    def note(row: Any) -> str:
        odd.append((row.number - 1, 1 + len(_LINE_END.findall(row.text)), row.actual_columns))
        return "skip"

    # A further line becomes the last record, or else a part of one whose quote is still open.
    width = len(dialect.names)
    data = (text if text.isascii() else text.translate(_AS_ASCII)) + b"end"
    table = _parse(data, dialect.separator, width, range(width) if b'"' in text else [0], note)
    spans, widths = np.ones(len(table) + len(odd), np.int64), np.full(len(table) + len(odd), width)
    is_usual = np.ones(len(spans), np.bool_)
    if odd:
        numbers, odd_spans, odd_widths = np.array(odd).T
        is_usual[numbers], spans[numbers], widths[numbers] = False, odd_spans, odd_widths
    if len(spans) <= lines and len(table):
        signs = {"\n": 1, "\r": 1, "\r\n": -1} if b"\r" in text else {"\n": 1}
        for column in table.columns:
            for end, sign in signs.items():
                spans[is_usual] += sign * pc.count_substring(column, end).fill_null(0).to_numpy()
    return spans[:-1], widths[:-1]


def _filled(text: bytes, starts: Ints, lengths: Ints, separator: str) -> Any:
    """Mark the records that have more than separators and spaces."""
    blank = b" \t" + separator.encode()
    data, keep = np.frombuffer(text, np.uint8), lengths > 0
    ends = data[starts], data[starts + lengths - 1]
    doubtful = keep & np.isin(ends[0], list(blank)) & np.isin(ends[1], list(blank))
    for record in np.flatnonzero(doubtful).tolist():
        keep[record] = bool(text[starts[record] : starts[record] + lengths[record]].strip(blank))
    return keep
