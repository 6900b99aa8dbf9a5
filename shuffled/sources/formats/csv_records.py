"""Cuts CSV into records without changing a byte of them, and records into cells."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.errors import ContentError
from shuffled.base.wording import counted
from shuffled.rows.kernels import codes, kernels
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.cells.cells import Cells
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import BATCH_BYTES, MAX_ROW_BYTES, row_too_long
from shuffled.sources.options import advice
from shuffled.sources.storage import File

BACKSLASH_QUOTES = (
    "escapes quotes with a backslash, as Spark does by default: write it with the option "
    f"escape='\"', or if quotes mean nothing in it, pass {advice('quotes', False)}"
)
# This is a cell in quotes whose first inner quote has a backslash, and could not end the cell.
_BACKSLASH_CELL = re.compile(rb'(?m)(?:^|[,;\t|])"[^"\n]*+(?<=\\)"[^",;\t|\r\n ]')


def has_backslash_quotes(text: bytes) -> bool:
    return b'\\"' in text and bool(_BACKSLASH_CELL.search(text))


class Dialect(NamedTuple):
    """A dialect says how one CSV file is written."""

    separator: str
    names: list[str]  # Without a header they are "1", "2" and so on. An empty file has none.
    quotes: bool = True
    decimal: str | None = "."  # This mark is the convention, if any. Several files may have both.
    header: bytes = b""  # It is as it was typed, without its line end.
    hint: bytes = b""  # This is Excel's line about the separator.
    start_byte: int = 0  # The first record begins here.
    lines_before: int = 0


class Tidied(NamedTuple):
    """These are the sound records at the start of a block, and the reason why no more follow."""

    records: Strings
    used_bytes: int
    fault: int  # It is 0 if the next record does not end within the block.
    cells: int  # The faulty record has so many.


def tidy(block: Bytes, dialect: Dialect) -> Tidied:
    """Find the records of a block, which is changed in place."""
    found, width = np.empty(4 + len(block) // 2, np.int64), len(dialect.names)
    header = np.frombuffer(dialect.header if width > 1 else b"", np.uint8)
    kernels.tidy_records(block, found, header, width, ord(dialect.separator), dialect.quotes)
    lengths = found[4 : 4 + found[0]].copy()
    return Tidied(Strings(block[: lengths.sum()], lengths), *found[1:4].tolist())


def read(file: File, dialect: Dialect, encoding: str | None) -> Iterator[Strings]:
    """Yield the records after the header, but none that is empty or has only separators."""

    def place(rest: Bytes) -> str:
        start = rest[:4096].tobytes()
        is_whole = len(start.splitlines()[0]) < len(start)
        return streams.place_of(
            file, encoding, start, is_whole=is_whole, after=dialect.lines_before
        )

    rest = np.empty(0, np.uint8)
    with streams.content(file, encoding) as (stream, _):
        stream.read(dialect.start_byte)
        while True:
            block, has_ended = _next_block(stream, rest)
            records, used_bytes, fault, cells = tidy(block, dialect)
            rest = block[used_bytes:]
            streams.check_utf8(file, records.data)
            if fault or (has_ended and len(rest)):
                is_escaped = dialect.quotes and has_backslash_quotes(rest[:4096].tobytes())
                problem = BACKSLASH_QUOTES if is_escaped else _explain(fault, cells, dialect)
                raise ContentError(f"{place(rest)} {problem}")
            if len(rest) > MAX_ROW_BYTES + 1:
                raise row_too_long(f"the record at {place(rest)}, which may lack a quote,")
            if len(records.lengths):
                yield records
            if has_ended:
                return


def _next_block(stream: Any, rest: Bytes) -> tuple[Bytes, bool]:
    """Read on behind `rest`. At the end of the file, add an LF and say so."""
    wanted = min(max(BATCH_BYTES, len(rest)), MAX_ROW_BYTES + 2 - len(rest))
    block = np.empty(len(rest) + wanted, np.uint8)
    block[: len(rest)] = rest
    stop = len(rest) + stream.readinto(block[len(rest) :].data)
    if has_ended := stop < len(block):
        block[stop] = ord("\n")
    return block[: stop + has_ended], has_ended


def _explain(fault: int, cells: int, dialect: Dialect) -> str:
    if fault == codes.HEADER_AGAIN:
        return (
            "repeats the header, as in files that were joined: remove that line, or pass the "
            "files themselves"
        )
    if fault == codes.OTHER_WIDTH:
        return (
            f"has {counted(cells, 'cell')}, but the first line has {len(dialect.names)}, with "
            f"{dialect.separator!r} between them: fix that line, or name another separator, as in "
            f"{advice('separator', ';' if dialect.separator == ',' else ',')}"
        )
    return (
        "opens a quote that is not closed at the end of a cell: fix that line, or if quotes mean "
        f"nothing in this file, pass {advice('quotes', False)}"
    )


def find_cells(records: Strings, dialect: Dialect) -> Ints:
    """Return where each column's cells begin, and in a last row where the records end."""
    starts = np.empty((len(dialect.names) + 1, len(records.lengths)), np.int64)
    layout = len(dialect.names), ord(dialect.separator), dialect.quotes
    kernels.find_cells(starts.reshape(-1), records.data, *layout)
    return starts


def cells_of(records: Strings, dialect: Dialect, starts: Ints, column: int) -> Cells:
    style = codes.QUOTED if dialect.quotes else codes.PLAIN
    return Cells(records.data, starts[column], starts[column + 1] - 1, style, dialect.decimal)
