"""What the start of a CSV file says: its separator, its quotes, its header and its decimal mark.

Convention holds unless the records speak against it. If two readings fit, the file is refused.
"""

import codecs
import csv
import functools
import io
import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.errors import ContentError, LimitError
from shuffled.base.units import format_size
from shuffled.base.wording import counted
from shuffled.rows.kernels import codes
from shuffled.sources.cells import cells
from shuffled.sources.formats import csv_records
from shuffled.sources.formats.csv_records import Dialect
from shuffled.sources.formats.streams import HEAD_BYTES
from shuffled.sources.options import FormatOptions, advice

SEPARATORS = ",;\t|"
UNNAMED = "Unnamed: "  # As in pandas, this and its position name a column without a name.

_SAMPLE_RECORDS = 40
# Excel writes this into a file's first line.
_HINT = re.compile(rb"sep=([^\r\n\"\x80-\xff])(?:\r\n?|\n)")
_MISSING = ("NA", "N/A", "NULL", "\\N")
_YEAR = re.compile(r"\s*(1[89]|20)\d\d\s*")


class _Record(NamedTuple):
    """This is one of a file's first records, with the lines and the bytes that it takes up."""

    cells: list[str]
    lines: range
    span: slice


def find_dialect(name: object, head: bytes, separators: str, options: FormatOptions) -> Dialect:
    """Find a file's dialect. `head` is the whole file if it is shorter than `HEAD_BYTES`."""
    hint = _HINT.match(head.removeprefix(codecs.BOM_UTF8))
    separators = options.separator or (hint[1].decode() if hint else separators)
    skip, quotes = max(options.skip_lines, bool(hint)), options.quotes is not False
    if options.quotes is None and csv_records.has_backslash_quotes(head):
        raise ContentError(f"{name} {csv_records.BACKSLASH_QUOTES}")
    present = [each for each in separators if each.encode() in head] or [separators[0]]
    samples = {each: _sample(head, skip, each, quotes) for each in present}
    if not (samples := {each: sample for each, sample in samples.items() if sample}):
        if len(head) < HEAD_BYTES:
            return Dialect(separators[0], [])
        raise LimitError(
            f"the first record of {name} does not end within {format_size(HEAD_BYTES)}, "
            "which is the limit; it may have a quote that is never closed"
        )
    separator = _choose(name, samples, separators[0])
    sample = samples.get(separator) or _sample(head, skip, separator, quotes)
    if options.quotes is None and _has_plain_quotes(head, separator, sample):
        sample, quotes = _sample(head, skip, separator, False), False
    first, *others = sample
    dialect = Dialect(separator, [str(n + 1) for n in range(len(first.cells))], quotes)
    dialect = dialect._replace(hint=hint[0].rstrip(b"\r\n") + b"\n" if hint else b"")
    if options.header is False:
        dialect = dialect._replace(start_byte=first.span.start, lines_before=first.lines.start)
    else:
        if options.header is None:
            _check_header(name, first, others)
        header, names = head[first.span].rstrip(b"\r\n"), _names(first.cells)
        dialect = dialect._replace(
            names=names, header=header, start_byte=first.span.stop, lines_before=first.lines.stop
        )
    return dialect._replace(decimal=_decimal_mark(others)) if separator == ";" else dialect


def _sample(head: bytes, skip: int, separator: str, quotes: bool) -> list[_Record]:
    """Return the first records that are not empty."""
    at = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
    lines = io.TextIOWrapper(io.BytesIO(head[at:]), "latin-1", newline="")
    at += sum(map(len, itertools.islice(lines, skip)))
    sizes: list[int] = []
    counting = (sizes.append(len(line)) or line for line in lines)  # type: ignore[func-returns-value]
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    records, line = list[_Record](), 0
    for found in csv.reader(counting, delimiter=separator, quoting=quoting):
        span = slice(at, at := at + sum(sizes[line:]))
        if at == HEAD_BYTES or len(records) == _SAMPLE_RECORDS:
            break
        if head[span].strip(b" \t\r\n" + separator.encode()):
            records.append(_Record(found, range(skip + line, skip + len(sizes)), span))
        line = len(sizes)
    return records


def _fit(sample: list[_Record]) -> tuple[float, int]:
    """Return the share of the records that have the width of the first, and that width."""
    widths = [len(record.cells) for record in sample]
    return (widths.count(widths[0]) / len(widths), widths[0]) if widths[0] > 1 else (0, 1)


def _choose(name: object, samples: dict[str, list[_Record]], usual: str) -> str:
    """Choose the separator that gives most records the first one's width."""
    best = max(samples, key=lambda separator: _fit(samples[separator]))
    if len(rivals := [each for each in samples if _fit(samples[each])[0] == 1]) > 1:
        raise ContentError(
            f"both {rivals[0]!r} and {rivals[1]!r} fit as the separator of {name}: pass "
            f"{advice('separator', rivals[0])} or {advice('separator', rivals[1])}"
        )
    for separator, (first, *others) in samples.items():
        # A title may hold any sign, so the records below it have the say.
        for width, count in Counter(len(record.cells) for record in others).most_common(1):
            is_table = width > len(first.cells) and count > max(1, len(others) / 2)
            if is_table and _fit(samples[best])[0] <= 0.5:
                above = next(each for each in others if len(each.cells) == width).lines.start
                other = advice("separator", usual if usual != separator else ";")
                if width == len(first.cells) + 1 > 2 and above == first.lines.stop:
                    other += (
                        ". If the header only lacks a name for the rows' labels, as from R's "
                        f"write.table, pass {advice('header', False)} with "
                        f"{advice('skip_lines', above)}"
                    )
                raise ContentError(
                    f"line {first.lines.start + 1} of {name} has "
                    f"{counted(len(first.cells), 'cell')}, but line {above + 1} has {width}, with "
                    f"{separator!r} between them: if there is a title above the header, pass "
                    f"{advice('skip_lines', above)}, and else name the separator, as in {other}"
                )
    return best if _fit(samples[best])[0] else usual


def _has_plain_quotes(head: bytes, separator: str, sample: list[_Record]) -> bool:
    """Tell whether the head fits only if a quote is a character like any other.

    Between tabs that is common. Elsewhere one cell in quotes shows a damaged file instead.
    """
    first, rest = sample[0], head[sample[0].span.start :]
    if b'"' not in rest:
        return False
    is_whole = len(head) < HEAD_BYTES

    def fault(quotes: bool) -> int:
        block = np.frombuffer(bytearray(rest + b"\n" * is_whole), np.uint8)
        found = csv_records.tidy(block, Dialect(separator, first.cells, quotes))
        return found.fault or (is_whole and found.used_bytes < len(block) and -1)

    sign = re.escape(separator.encode())
    is_enclosed = re.search(rb'(?m)(^|%s)"[^\n]*" *(%s|\r?$)' % (sign, sign), rest)
    if separator == "\t":
        return bool(fault(True)) and not fault(False) and not head[first.span].startswith(b'"')
    return fault(True) == codes.STRAY_QUOTE and not is_enclosed and not fault(False)


def _names(typed: list[str]) -> list[str]:
    """Name the columns. Of those without a name, only the first keeps the empty one."""
    names = [cell.encode("latin-1").decode().strip() for cell in typed]
    return [name or f"{UNNAMED}{n}" * (n > names.index("")) for n, name in enumerate(names)]


def _kinds(texts: Sequence[str]) -> tuple[int, int]:
    return cells.of_texts([text.encode("latin-1") for text in texts]).kinds()


@functools.lru_cache(maxsize=4096)  # Many files have one header.
def _is_value(cell: str) -> bool:
    return any(kinds & ~codes.NA and not kinds & codes.TEXT for kinds in _kinds([cell]))


def _check_header(name: object, first: _Record, others: list[_Record]) -> None:
    """Refuse a first record that is more like a title, or more like data, than like a header."""
    place = f"line {first.lines.start + 1} of {name}"
    header, no_header = advice("header", True), advice("header", False)
    named = [number for number, cell in enumerate(first.cells) if cell.strip()]
    rows = (record.cells[: len(first.cells)] for record in others[:10])
    filled = {number for row in rows for number, cell in enumerate(row) if cell.strip()}
    if _is_like_data(first, others):
        raise ContentError(
            f"{place} has values like those below it, and may be a row: pass {no_header} if it "
            f"is, and {header} if it holds the names of the columns"
        )
    if named and max(filled.difference(named), default=-1) > named[0]:
        below = (each for each in others if sum(map(bool, each.cells)) > len(named))
        above = next(below, others[0]).lines.start
        raise ContentError(
            f"{place} names only {len(named)} of its {len(first.cells)} columns: pass "
            f"{advice('skip_lines', above)} if it is a title above the header, {header} if it is "
            f"the header, and {no_header} if it is a row"
        )


def _is_like_data(first: _Record, others: list[_Record]) -> bool:
    rows = [record.cells for record in others[:20] if len(record.cells) == len(first.cells)]
    values = [n for n, cell in enumerate(first.cells) if _is_value(cell) or cell in _MISSING]
    # A label comes again in its column, as a name hardly does.
    repeated = [
        n
        for n, cell in enumerate(first.cells)
        if cell.strip()
        and 5 * sum(row[n] == cell and row != first.cells for row in rows) >= len(rows) > 0
    ]
    if not (values or repeated):
        return False
    columns = ([row[n] for row in rows if row[n].strip()] for n in range(len(first.cells)))
    typed = [
        n for n, each in enumerate(columns) if each and 2 * sum(map(_is_value, each)) >= len(each)
    ]
    names = [n for n in typed if n not in values and _kinds([first.cells[n]])[0] & codes.TEXT]
    # Wide tables have a column for each year.
    years = [int(cell) for cell in first.cells if _YEAR.fullmatch(cell)]
    is_wide = len(years) == len(values) > 1 and years == sorted(set(years))
    if is_wide and not any(_YEAR.fullmatch(row[values[0]]) for row in rows[:1]):
        return False
    return bool(values and not rows) or len({*typed} & {*values} | {*repeated}) > len(names)


def _decimal_mark(records: list[_Record]) -> str | None:
    """Return the decimal mark of a file with semicolons, if its first numbers allow only one."""
    marks = set()
    for column in itertools.zip_longest(*(record.cells for record in records), fillvalue=""):
        kinds = _kinds(column)
        for mark, mine, other in zip(".,", kinds, kinds[::-1], strict=True):
            if mine & codes.FLOAT and not mine & codes.TEXT and other & codes.TEXT:
                marks.add(mark)
    return marks.pop() if len(marks) == 1 else None
