"""JSON Lines. A line is checked and copied as it is, and parsed for the columns that are used."""

import collections
import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.base.caching import cached
from shuffled.base.errors import ContentError, LimitError
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.cells import cells
from shuffled.sources.cells.cells import Cells, Objects
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import MAX_ROW_BYTES, Columns, Split
from shuffled.sources.formats.lines import Lines, open_lines
from shuffled.sources.formats.untyped import CellColumns
from shuffled.sources.storage import File

_STACK_WORDS = 1 << 14  # Python checks the rare line whose keys or depth need more.
_JQ = " (version 1.7 or later, as older ones round long integers)"
_DOCUMENT = (
    "is one JSON document, and not JSON Lines: write it with `orient='records', lines=True` or "
    "convert it with `jq -c`, or pass --format jsonl (format='jsonl') if it is one row"
)


@dataclass(frozen=True)
class _CheckedLines(Strings):
    """These lines come with their shapes. Lines of one shape have the same keys and types."""

    shapes: Any = None

    def one_of_each(self) -> Strings:
        changes = np.flatnonzero(np.append(True, self.shapes[1:] != self.shapes[:-1]))
        rows = np.sort(changes[np.unique(self.shapes[changes], return_index=True)[1]])
        starts, lengths = ranges.offsets_of(self.lengths)[rows], self.lengths[rows]
        return Strings(ranges.gather(self.data, starts, lengths), lengths)


class JsonLines(Lines):
    """This format copies JSON Lines as they are, and parses only the fields that are needed."""

    infers = has_late_columns = takes_keys = writes_tables = True

    def _inspect(self, file: File, head: bytes) -> None:
        if len(head) == streams.HEAD_BYTES and b"\n" not in head.strip():
            # The first line is longer than the head.
            with open_lines(file, self.context.options.encoding, False) as stream:
                if len(head := stream.readline(MAX_ROW_BYTES) + stream.read(2)) > MAX_ROW_BYTES:
                    return  # `read` refuses it.
        lines = _first_lines(head)
        first = lines[0].strip() if lines else b"null"
        is_json = len(lines) == 1 and ".json" in file.path.suffixes
        if first.startswith(b"[") and (is_json or not first.endswith(b"]")):
            raise ValueError(f"{file} is one JSON array: convert it with `jq -c '.[]'`{_JQ}")
        if first == b"{":
            raise ValueError(
                f"{file} is JSON that is spread over lines: convert it with `jq -c`{_JQ}"
            )
        if len(lines) == 1 and self.context.is_guessed and first.startswith(b"{"):
            record = {}
            with contextlib.suppress(ValueError, RecursionError):  # `read` names the fault.
                record = json.loads(first)
            sizes = (len(each) for each in record.values() if isinstance(each, list | dict))
            holds_rows = is_json and self.context.is_alone and max(sizes, default=0) > 1
            if holds_rows or (not head.endswith(b"\n") and _is_frame(record)):
                raise ValueError(f"{file} {_DOCUMENT}")

    def check_column(self, split: Split, column: str) -> None:
        """Accept every column, since any line may have any field."""

    def absence(self, column: str, file: File, first: Sequence[str]) -> str:
        whole = "; to compare whole lines, pass --format text" * (column == "line")
        return super().absence(column, file, first) + whole

    def _finish(self, file: File, lines: Strings) -> Strings:
        shapes, stack = np.empty(len(lines.lengths), np.uint64), np.empty(_STACK_WORDS, np.uint64)
        kernels.check_json(shapes, lines.data, lines.lengths, stack)
        if not shapes.all():
            rows = streams.separate(lines)
            for row in np.flatnonzero(shapes == 0).tolist():
                self._check(file, rows[row])
                shapes[row] = 2 * row
        for name, key in file.keys:
            lines = self._with_key(file, lines, name, key)
        return _CheckedLines(lines.data, lines.lengths, None, shapes)

    def _check(self, file: File, line: bytes) -> None:
        """Say what is wrong with a line, unless it is only too much for the kernel."""

        def refuse_twins(pairs: list[tuple[str, Any]]) -> None:
            for name, count in collections.Counter(name for name, _ in pairs).most_common(1):
                if count > 1:
                    raise ContentError(f"{place()} has the key {name!r} twice in one object")

        place = functools.partial(streams.place_of, file, self.context.options.encoding, line)
        try:
            json.loads(line.decode(), strict=False, object_pairs_hook=refuse_twins, parse_int=len)
        except json.JSONDecodeError as error:
            raise ContentError(
                f"{place()} is not a whole JSON value ({error.msg}): the file is cut short, or is "
                "not JSON Lines. --format text (format='text') takes lines as they are"
            ) from None
        except RecursionError:
            raise LimitError(f"{place()} is nested too deeply to be parsed") from None

    def _with_key(self, file: File, lines: Strings, name: str, key: object) -> Strings:
        """Add a Hive key at the end of each object that lacks such a field."""
        objects, ends = _JsonColumns(self, lines, file).objects, lines.lengths.cumsum()
        before_end = np.full(len(ends), 2)
        while (is_space := lines.data[ends - before_end] != ord("}")).any():
            before_end += is_space
        text = json.dumps({name: key}, ensure_ascii=False)[1:-1].encode(errors="backslashreplace")
        own = objects.find(name)
        lengths = np.where(own.starts < own.stops, 0, len(text) + 2 * (objects.counts > 0))
        return streams.inserted(lines, before_end, b", " + text, lengths)

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return _JsonColumns(self, batch, file)

    def write_tables(self, path: Path, batches: Iterable[Any], *, has_header: bool = True) -> None:
        from shuffled.sources.formats import table_text

        streams.write(path, (lines for table in batches for lines in table_text.json_lines(table)))


class _JsonColumns(CellColumns):
    """These are the fields of a batch's objects."""

    @cached
    def objects(self) -> Objects:
        objects = cells.of_lines(self._batch.data, self._batch.lengths).objects
        if len(odd := np.flatnonzero(objects.counts < 0)):
            raise ContentError(f"columns need objects, and {self._place(odd[0])} is not one")
        return objects

    def scan(self, known: Types, wanted: Sequence[str] | None, *, as_keys: bool = False) -> Types:
        """Unless what the strings spell counts, one line of each shape tells all."""
        if as_keys or self._context.options.types or self._context.schema is not None:
            return super().scan(known, wanted, as_keys=as_keys)
        if isinstance(self._batch, _CheckedLines) and len(self._batch.lengths):
            some = self._batch.one_of_each()
            return _JsonColumns(self._format, some, self._file).scan(known, wanted)
        return super().scan(known, wanted)

    def names(self, known: Types) -> list[str]:
        if odd := next((name for name in self.objects.names if not cells.is_utf8(name)), None):
            place = self._place(int(self.objects.has(odd).argmax()))
            raise ContentError(f"{place} has the key {odd!r}, which no column can be named")
        return self.objects.names

    def cells(self, name: str, *, is_asked: bool) -> tuple[Cells, bool]:
        others = self._context.needed or ()
        found = self.objects.find(name, others) if is_asked else self.objects.field(name)
        return found, bool((found.starts < found.stops).any())


def _first_lines(head: bytes) -> list[bytes]:
    """Return up to two lines, of which the second may be cut short."""
    lines = (match[0].removeprefix(b"\xef\xbb\xbf") for match in re.finditer(rb"[^\n]+", head))
    return [line for _, line in zip(range(2), filter(bytes.strip, lines), strict=False)]


def _is_frame(record: dict[str, Any]) -> bool:
    """Return whether pandas' `to_json` would write this for a whole frame."""
    if {"columns", "data"} <= record.keys() <= {"columns", "data", "index"}:
        return True
    if record.keys() == {"schema", "data"}:
        return True
    inner = [list(each) if isinstance(each, dict) else [] for each in record.values()]
    labels = (label for label in [*record, *(inner[0] if inner else ())])
    return bool(inner and inner[0] and inner.count(inner[0]) == len(inner)) and (
        len(inner) > 1 or any(map(str.isdigit, labels))
    )
