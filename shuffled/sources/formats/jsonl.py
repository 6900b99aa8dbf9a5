"""JSON Lines. Lines are copied as they are, and parsed only for the columns that are asked for."""

import contextlib
import importlib.util
import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.errors import LimitError
from shuffled.rows import ranges
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import MAX_ROW_BYTES, Absent, Split, Values
from shuffled.sources.formats.lines import Lines, open_lines, tidy
from shuffled.sources.storage import File

_SAMPLE_LINES = 100
_SHOWN_FIELDS = 50
_OPENING = re.compile(rb"(?m)^[ \t]*\{(?:[ \t]*(\}))?")
_DOCUMENT = (
    "is one JSON document, and not JSON Lines: write it with `orient='records', lines=True` or "
    "convert it with `jq -c`, or pass --format jsonl if it is one row"
)


class _JsonLinesFacts(NamedTuple):
    """This is what the first lines have shown about one JSON Lines file."""

    keys: bytes  # These are the Hive keys that its lines lack, as members of an object.
    may_be_document: bool


class JsonLines(Lines):
    """This format copies JSON Lines as they are, and parses only the fields that are needed."""

    takes_keys = True

    def _inspect(self, file: File, head: bytes) -> _JsonLinesFacts:
        if len(head) == streams.HEAD_BYTES and b"\n" not in head.strip():
            with open_lines(file, False) as stream:  # the first line is longer than the head
                if len(head := stream.readline(MAX_ROW_BYTES) + stream.read(2)) > MAX_ROW_BYTES:
                    return _JsonLinesFacts(_members(file, {}), False)  # `read` refuses it
        lines = _first_lines(head)
        first = lines[0].strip() if lines else b"null"
        is_alone = len(lines) == 1
        is_json = ".json" in file.path.suffixes
        if first.startswith(b"[") and ((is_alone and is_json) or not first.endswith(b"]")):
            raise ValueError(f"{file} is one JSON array: convert it with `jq -c '.[]'`")
        if first == b"{":
            raise ValueError(f"{file} is JSON that is spread over lines: convert it with `jq -c`")
        record = _check(file, lines[0]) if lines else None
        record = record if isinstance(record, dict) else {}
        is_suspect = is_alone and not self._is_forced
        if is_suspect and not head.endswith(b"\n") and _is_frame(record):
            raise ValueError(f"{file} {_DOCUMENT}")
        holds_rows = any(
            isinstance(each, list | dict) and len(each) > 1 for each in record.values()
        )
        return _JsonLinesFacts(_members(file, record), is_suspect and is_json and holds_rows)

    def agree(self, splits: Sequence[Split]) -> list[str]:
        if splits[0].file == splits[-1].file and splits[0].details[1].may_be_document:
            raise ValueError(f"{splits[0].file} {_DOCUMENT}")
        return []

    def check_column(self, split: Split, column: str, flag: str) -> None:
        """Accept every column, since any line may have any field."""

    def first_columns(self, file: File) -> list[str]:
        names = dict.fromkeys(name for name, _ in file.keys)
        head = streams.read_head(file)[0].removeprefix(b"\xef\xbb\xbf")
        for line in head.splitlines()[:_SAMPLE_LINES]:
            with contextlib.suppress(ValueError, LimitError):
                if isinstance(record := _parse(None, line), dict):
                    names |= dict.fromkeys(record)
        return list(names)

    def absence(self, column: str, flag: str, file: File) -> str:
        message = f"no line has a field {column!r} at its top level, for {flag}"
        if names := self.first_columns(file):
            message += f"; the first lines of {file} have {names[:_SHOWN_FIELDS]}"
        if column == "line":
            message += f"; to compare whole lines, pass --format text {flag} line"
        return message

    def _finish(self, split: Split, lines: Strings) -> Strings:
        if len(lines.lengths) == 0:
            return lines
        # Parsing every line would take most of the time. The ends show a file that was cut
        # short, and JSON that is spread over lines.
        for line in (lines.data[: lines.lengths[0]], lines.data[-lines.lengths[-1] :]):
            _check(split.file, line.tobytes())
        if not (keys := split.details[1].keys):
            return lines
        data, count = _OPENING.subn(lambda m: b"{" + keys + (m[1] or b", "), lines.data.tobytes())
        if count < len(lines.lengths):
            odd = next(each for each in streams.separate(lines) if not _OPENING.match(each))
            raise ValueError(f"Hive keys need objects, and {place_of(split.file, odd)} is not one")
        return tidy(np.frombuffer(bytearray(data), np.uint8))

    def values(self, batch: Any, columns: Sequence[str], file: File | None = None) -> list[Values]:
        with contextlib.suppress(ValueError, LimitError):  # Python takes the line, or names it
            if importlib.util.find_spec("pyarrow"):
                return _plain_columns(batch, columns)
        found: list[list[Any]] = [[] for _ in columns]
        unseen = set(columns)
        for line in streams.separate(batch):
            if not isinstance(record := _parse(file, line), dict):
                raise ValueError(f"columns need objects, and {place_of(file, line)} is not one")
            if unseen:
                unseen -= record.keys()
            for name, values in zip(columns, found, strict=True):
                values.append(record.get(name))
        return [Absent(v) if name in unseen else v for name, v in zip(columns, found, strict=True)]


def _plain_columns(batch: Strings, columns: Sequence[str]) -> list[Values]:
    """Parse columns with pyarrow, which is several times as fast but needs plain types."""
    import pyarrow as pa
    import pyarrow.json

    offsets = ranges.offsets_of(batch.lengths)
    if (batch.data[offsets[:-1]] != ord("{")).any():
        raise ValueError("not all lines are objects")
    kinds = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
    fields: dict[str, Any] = {}
    for row in range(0, len(batch.lengths), -(-len(batch.lengths) // 16)):
        record = _parse(None, batch.data[offsets[row] : offsets[row + 1]].tobytes())
        for name in columns:
            if (kind := kinds.get(type(record.get(name)))) and fields.get(name) != pa.float64():
                fields[name] = kind
    if fields.keys() != set(columns):
        raise ValueError("a column has no plain type")
    table = pyarrow.json.read_json(
        pa.BufferReader(pa.py_buffer(batch.data)),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(batch.data) + 1),
        pyarrow.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore"),
    )
    table.validate(full=True)
    arrays = [table[name].combine_chunks() for name in columns]
    floats = (each.to_numpy(zero_copy_only=False) for each in arrays if each.type == pa.float64())
    if len(table) != len(batch.lengths) or any((abs(each) >= 2**53).any() for each in floats):
        raise ValueError("a line has several values, or an integer may have been rounded")
    return arrays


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


def _members(file: File, record: dict[str, Any]) -> bytes:
    keys = {name: value for name, value in file.keys if name not in record}
    return json.dumps(keys, ensure_ascii=False)[1:-1].encode(errors="surrogateescape")


def _check(file: File, line: bytes) -> Any:
    """Parse a line as `_parse` does, but let one pass that is only too much for Python."""
    with contextlib.suppress(LimitError):
        return _parse(file, line)


def _parse(file: File | None, line: bytes) -> Any:
    try:
        return json.loads(line.decode(errors="surrogateescape"), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"{place_of(file, line)} is not a whole JSON value ({error.msg}): the file is cut "
            "short, or is not JSON Lines. --format text takes lines as they are"
        ) from None
    except RecursionError:
        raise LimitError(f"{place_of(file, line)} is nested too deeply to be parsed") from None
    except ValueError:
        raise LimitError(f"{place_of(file, line)} has an integer with too many digits") from None


def place_of(file: File | None, wanted: bytes) -> str:
    """Name a line in a message. Splits do not know their line numbers, so this searches for it."""
    if file is None:
        return "a line"
    head, _ = streams.read_head(file)
    with open_lines(file, b"\n" not in head and b"\r" in head) as stream:
        for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES), b""), 1):
            if line.removeprefix(b"\xef\xbb\xbf").strip() == wanted.strip():
                return f"line {number} of {file}"
    return f"a line of {file}"
