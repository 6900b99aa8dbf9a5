"""Line files: text and JSON Lines, plain or gzipped. A line is bytes, and is never decoded."""

import codecs
import contextlib
import gzip
import json
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np

from shuffled.cli.files.formats import BATCH_BYTES, Format, Split, reading
from shuffled.config import KIB, MIB
from shuffled.rows import keys
from shuffled.rows.strings import Strings

GZIP_MAGIC = b"\x1f\x8b"

_HEAD_BYTES = 1 * MIB
_WHOLE_FILE = 2**63
_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file, reading(path, "gzip", EOFError, gzip.BadGzipFile, zlib.error):
        if file.peek(2).startswith(GZIP_MAGIC):
            with gzip.GzipFile(fileobj=file) as unpacked:
                yield cast(IO[bytes], unpacked)
        else:
            yield file


def _line_end(head: bytes) -> bytes:
    """A lone CR ends lines only in a file that has no LF, as old Mac programs save them."""
    return b"\r" if b"\n" not in head and b"\r" in head else b"\n"


def _clean(block: bytes, end: bytes) -> list[bytes]:
    """The lines of a block without BOMs, line ends and blank lines."""
    if b"\r" in block and end == b"\n":
        block = block.replace(b"\r\n", b"\n")
    lines = block.split(end)
    if codecs.BOM_UTF8 in block:  # also where `cat` has joined files that each had one
        lines = [line.removeprefix(codecs.BOM_UTF8) for line in lines]
    return list(filter(bytes.strip, lines))


class Lines(Format):
    name = "text"

    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        if self.by and type(self) is Lines:
            raise ValueError(
                f"--by needs columns, and {path} is plain text; if its lines are JSON, "
                "pass --format jsonl"
            )
        file_bytes = path.stat().st_size
        with _open(path) as file:
            head = file.read(_HEAD_BYTES)
            is_packed = isinstance(file, gzip.GzipFile)
        if head.startswith(_WIDE_BOMS):
            raise ValueError(f"{path} is UTF-16 or UTF-32: convert it to UTF-8 first, with iconv")
        if b"\0" in head[: 8 * KIB]:
            raise ValueError(f"{path} is not text in UTF-8 or the like: it has NUL bytes")
        if is_packed:  # it can be read only from its start
            ratio = len(head) / len(zlib.compress(head))
            yield Split(path, 0, _WHOLE_FILE, int(file_bytes * ratio))
        elif _line_end(head) == b"\r":
            yield Split(path, 0, _WHOLE_FILE, file_bytes)
        else:
            for start in range(0, max(file_bytes, 1), size_bytes):
                yield Split(path, start, start + size_bytes, min(size_bytes, file_bytes - start))

    def _blocks(self, split: Split) -> Iterator[list[bytes]]:
        """The lines that begin within a split, some at a time."""
        with _open(split.path) as file:
            end = _line_end(file.read(_HEAD_BYTES))
            file.seek(max(split.start - 1, 0))
            if split.start:
                file.readline()
            rest = b""
            while (room := split.stop - file.tell()) > 0:
                if not (block := file.read(min(BATCH_BYTES, room))):
                    break
                if end == b"\r":
                    block, _, rest = (rest + block).replace(b"\n", end).rpartition(end)
                elif not block.endswith(end):
                    block += file.readline()
                yield _clean(block, end)
            yield _clean(rest, end)

    def read(self, split: Split) -> Iterator[Strings]:
        for lines in self._blocks(split):
            yield _strings(lines)

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        with path.open("xb") as file, contextlib.ExitStack() as stack:
            sink: Any = file
            if self.suffix.endswith(".gz"):
                sink = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
            for batch in batches if rows else ():
                sink.write(batch.data.data)


def _strings(lines: list[bytes], words: keys.Words | None = None) -> Strings:
    """Each line is stored with its LF, so that a partition's bytes are the file to write."""
    data = np.frombuffer(b"\n".join([*lines, b""]), np.uint8)
    return Strings(data, np.fromiter(map(len, lines), np.int64, len(lines)) + 1, words)


class JsonLines(Lines):
    name = "jsonl"

    def __init__(self, suffix: str, by: list[str]) -> None:
        super().__init__(suffix, by)
        self._unseen = set(by)

    @property
    def key_columns(self) -> list[str]:
        return self.by[:1]  # the lines carry one word for all columns

    def unseen_keys(self) -> set[str]:
        return self._unseen

    def read(self, split: Split) -> Iterator[Strings]:
        for lines in self._blocks(split):
            if self.by:
                yield _strings(lines, self._words(split.path, lines))
                continue
            # Parsing every line would take most of the time. The ends show a file that was cut
            # short, and JSON that is spread over lines.
            for line in lines[:1] + lines[-1:]:
                _parse(split.path, line)
            yield _strings(lines)

    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        splits = list(super().splits(path, size_bytes))
        head = next(self._blocks(Split(path, 0, _HEAD_BYTES, 0)))
        first = head[0].strip() if head else b""
        is_alone = len(head) == 1 and ".json" in path.suffixes
        if first.startswith(b"[") and (is_alone or not first.endswith(b"]")):
            raise ValueError(f"{path} is one JSON array: convert it with `jq -c '.[]'`")
        if first == b"{":
            raise ValueError(f"{path} is JSON that is spread over lines: convert it with `jq -c`")
        if first:
            _parse(path, head[0])
        return iter(splits)

    def _words(self, path: Path, lines: list[bytes]) -> keys.Words:
        columns: list[list[Any]] = [[] for _ in self.by]
        for line in lines:
            if not isinstance(record := _parse(path, line), dict):
                raise ValueError(f"--by needs objects, and {_place(path, line)} is none")
            if self._unseen:
                self._unseen -= record.keys()
            for name, values in zip(self.by, columns, strict=True):
                value = record.get(name)
                nested = isinstance(value, list | dict)
                values.append(json.dumps(value, sort_keys=True) if nested else value)
        return keys.combine([keys.of_objects(values) for values in columns])


def _parse(path: Path, line: bytes) -> Any:
    try:
        return json.loads(line.decode(errors="surrogateescape"), strict=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{_place(path, line)} is not a whole JSON value ({getattr(error, 'msg', error)}): "
            "the file is cut short, or is not JSON Lines. --format text takes lines as they are"
        ) from None


def _place(path: Path, wanted: bytes) -> str:
    """Splits do not know their line numbers, so a bad line is looked for again."""
    with _open(path) as file:
        for number, line in enumerate(file, 1):
            if wanted in line and _clean(line, b"\n") == [wanted]:
                return f"line {number} of {path}"
    return f"a line of {path}"
