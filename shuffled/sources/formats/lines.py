"""Text files. A row is a line, which is never decoded, and which is stored with its LF."""

import contextlib
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.base.units import KIB
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Bytes
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    Format,
    Split,
    Texts,
    Values,
    row_too_long,
)
from shuffled.sources.storage import File

_ROOM_BYTES = 64 * KIB  # A block has this much room behind it, for the rest of its last line.


class Lines(Format):
    """This format reads and writes text files, in which each line is a row."""

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        head, is_compressed = streams.read_head(file)
        streams.check_text(file, head)
        # A lone CR ends lines only in a file that has no LF, as old Mac programs save them.
        ends_with_cr = b"\n" not in head and b"\r" in head
        details = (
            ends_with_cr,
            self._inspect(file, head.replace(b"\r", b"\n") if ends_with_cr else head),
        )
        if is_compressed or ends_with_cr:
            return [streams.whole_file(file, head, is_compressed, details)]
        return [
            Split(file, at, at + size_bytes, min(size_bytes, file.size_bytes - at), details)
            for at in range(0, max(file.size_bytes, 1), size_bytes)
        ]

    def _inspect(self, file: File, head: bytes) -> Any:
        """Return what a subclass wants to know of each file."""

    def check_column(self, split: Split, column: str, flag: str) -> None:
        if column != "line":
            raise ValueError(
                f"{flag} needs columns, and {split.file} is plain text, whose only column is "
                "'line'; if its lines are JSON, pass --format jsonl"
            )

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        yield streams.joined([])
        for block in _blocks(split):
            lines = self._finish(split, tidy(block))
            yield from streams.bounded(lines.data, lines.lengths)

    def _finish(self, split: Split, lines: Strings) -> Strings:
        return lines

    def values(self, batch: Any, columns: Sequence[str], file: File | None = None) -> list[Values]:
        starts = ranges.offsets_of(batch.lengths)[:-1]
        return [Texts(batch.data, starts, batch.lengths - 1)] * len(columns)

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        streams.write(path, batches)


def tidy(block: Bytes) -> Strings:
    """Split a block that ends with LF into its lines. The block is changed in place."""
    found = np.empty(len(block) // 2 + 1, np.int64)
    kernels.tidy_lines(block, found)
    lengths = found[1 : 1 + found[0]].copy()
    return Strings(block[: lengths.sum()], lengths)


class _CrAsLf(io.RawIOBase):
    """This reads a file whose lines end with CR as if they ended with LF."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer)).replace(b"\r", b"\n")
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def open_lines(file: File, ends_with_cr: bool, buffer_bytes: int = BATCH_BYTES) -> Iterator[Any]:
    with compression.reader(file, buffer_bytes) as (stream, _):
        yield io.BufferedReader(_CrAsLf(stream)) if ends_with_cr else stream


def _blocks(split: Split) -> Iterator[Bytes]:
    """Yield the lines that begin within a split, some at a time."""
    file, position = split.file, max(split.start - 1, 0)
    buffer_bytes = BATCH_BYTES if split.stop == streams.WHOLE_FILE else _ROOM_BYTES
    with open_lines(file, split.details[0], buffer_bytes) as stream:
        if split.start:
            stream.seek(position)
            while position < split.stop and (part := stream.readline(BATCH_BYTES)):
                position += len(part)
                if part.endswith(b"\n"):
                    break
        while (wanted := min(BATCH_BYTES, split.stop - position)) > 0:
            block = np.empty(wanted + _ROOM_BYTES, np.uint8)
            if not (count := stream.readinto(block[:wanted].data)):
                return
            rest = b"" if block[count - 1] == ord("\n") else _rest(stream, file, block[:count])
            position += count + len(rest)
            if len(rest) > _ROOM_BYTES:
                yield np.concatenate([block[:count], np.frombuffer(rest, np.uint8)])
            else:
                block[count : count + len(rest)] = np.frombuffer(rest, np.uint8)
                yield block[: count + len(rest)]


def _rest(stream: Any, file: File, before: Bytes) -> bytearray:
    """Read up to the next LF. At the file's end, add a CRLF so that a CR before it stays."""
    rest = bytearray()
    while not rest.endswith(b"\n"):
        rest += stream.readline(BATCH_BYTES) or b"\r\n"
        if len(rest) + len(before) > MAX_ROW_BYTES:
            begun = len(before) - 1 - before.tobytes().rfind(b"\n")
            if begun + len(rest) - rest.endswith(b"\n") - rest.endswith(b"\r\n") > MAX_ROW_BYTES:
                raise row_too_long(f"a line of {file}")
    return rest
