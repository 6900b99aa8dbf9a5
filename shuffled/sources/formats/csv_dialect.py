"""What the start of a CSV file says: its separator, its header and where its records begin."""

import codecs
import csv
import itertools
import re
from collections import Counter
from typing import NamedTuple

from shuffled.base.errors import LimitError
from shuffled.base.units import format_size
from shuffled.sources.formats.streams import HEAD_BYTES

SEPARATORS = ",;\t|"

_SAMPLE_RECORDS = 100
# Excel writes this into a file's first line.
_HINT = re.compile(rb"sep=([^\r\n\"\x80-\xff])(?:\r\n?|\n)")


class Dialect(NamedTuple):
    """A dialect says how one CSV file is written, as far as its start shows."""

    separator: str
    names: list[str]  # Without a header they are "1", "2" and so on. An empty file has none.
    header: bytes = b""  # It is as it was typed, without its line end.
    hint: bytes = b""
    start_byte: int = 0  # The first record begins here.
    start_line: int = 1
    rival: str = ""  # This separator fits as well.
    is_utf8: bool | None = None  # This goes by the file's head, and is None if that is ASCII.


class _Record(NamedTuple):
    """This is one of a file's first records, with the lines that it takes up."""

    cells: list[str]
    lines: range


def find_dialect(name: object, head: bytes, separators: str, has_header: bool) -> Dialect:
    """Find a file's dialect. `head` is the whole file if it is shorter than `HEAD_BYTES`."""
    text = head.removeprefix(codecs.BOM_UTF8)
    lines = text.splitlines(keepends=True)
    if hint := _HINT.match(text):
        separators = hint[1].decode()
    is_whole = len(head) < HEAD_BYTES
    samples = {each: _sample(lines, bool(hint), each, is_whole) for each in separators}
    if any(not sample for sample in samples.values()):
        if is_whole:
            return Dialect(separators[0], [])
        if has_header or not any(samples.values()):
            raise LimitError(
                f"the first record of {name} does not end within {format_size(HEAD_BYTES)}, "
                "which is the limit; it may have a quote that is never closed"
            )
        samples = {each: sample for each, sample in samples.items() if sample}
    separator = _choose(name, samples)
    first, *others = samples[separator]
    start = first.lines.stop if has_header else first.lines.start
    start_byte = len(head) - len(text) + sum(map(len, lines[:start]))
    names, header = [str(number + 1) for number in range(len(first.cells))], b""
    if has_header:
        _refuse_title(name, first, others)
        names = [cell.encode("latin-1").decode(errors="surrogateescape") for cell in first.cells]
        header = b"".join(lines[first.lines.start : start]).rstrip(b"\r\n")
    said = hint[0].rstrip(b"\r\n") + b"\n" if hint else b""
    rivals = (each for each in samples if each != separator and _fit(samples[each])[0] == 1)
    rival = next(rivals, "")
    return Dialect(separator, names, header, said, start_byte, start + 1, rival, _is_utf8(head))


def _is_utf8(head: bytes) -> bool | None:
    try:
        codecs.utf_8_decode(head, "strict", len(head) < HEAD_BYTES)
    except UnicodeDecodeError:
        return False
    return None if head.isascii() else True


def _sample(lines: list[bytes], skip: int, separator: str, is_whole: bool) -> list[_Record]:
    """Return the first records that are not empty."""
    reader = csv.reader((line.decode("latin-1") for line in lines[skip:]), delimiter=separator)
    csv.field_size_limit(max(csv.field_size_limit(), HEAD_BYTES))
    records, start = [], skip
    for cells in reader:
        span = range(start, start := skip + reader.line_num)
        if lines[span.start].strip(b" \t\r\n" + separator.encode()):
            records.append(_Record(cells, span))
        if len(records) == _SAMPLE_RECORDS:
            break
    return [record for record in records if is_whole or record.lines.stop < len(lines)]


def _fit(sample: list[_Record]) -> tuple[float, int]:
    """Return the share of the records that have the width of the first, and that width."""
    widths = [len(record.cells) for record in sample]
    return (widths.count(widths[0]) / len(widths), widths[0]) if widths[0] > 1 else (0, 1)


def _choose(name: object, samples: dict[str, list[_Record]]) -> str:
    """Choose the separator that gives most records the first one's width, and then most columns."""
    best = max(samples, key=lambda separator: _fit(samples[separator]))
    for separator, (first, *others) in samples.items():
        # A title may hold any sign, so the records below it have the say.
        widths = Counter(len(record.cells) for record in others).most_common(1)
        for width, count in widths:
            is_table = width > len(first.cells) and count > max(1, len(others) / 2)
            if is_table and _fit(samples[best])[0] <= 0.5:
                line = next(each for each in others if len(each.cells) == width).lines.start + 1
                raise ValueError(
                    f"line {first.lines.start + 1} of {name} has {_cells(len(first.cells))}, but "
                    f"line {line} has {width}, with {separator!r} between them: if there is a "
                    "title above the header, remove it, and else pass --separator"
                )
    return best


def _cells(count: int) -> str:
    return f"{count} cell{'s' * (count != 1)}"


def _refuse_title(name: object, first: _Record, others: list[_Record]) -> None:
    """Refuse a title above the header, which a spreadsheet has filled up with separators."""
    title, *rest = first.cells
    below = (record.cells[1:] for record in itertools.islice(others, 10))
    if title and rest and not any(rest) and any(map(any, below)):
        raise ValueError(
            f"line {first.lines.start + 1} of {name} names only the first of its "
            f"{len(first.cells)} columns: if it is a title above the header, remove it, and if "
            "the file has no header, pass --no-header"
        )
