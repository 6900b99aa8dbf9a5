"""Text files. A row is a line, which is stored with its LF."""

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
from shuffled.sources import compression, naming
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    MAX_ROW_BYTES,
    WHOLE_FILE,
    Columns,
    Format,
    Numbered,
    Split,
    Texts,
    Values,
    numbered,
    row_too_long,
)
from shuffled.sources.storage import File

_ROOM_BYTES = 64 * KIB  # A block has this much room behind it, for the rest of its last line.
_LINE_END_BYTES = 16 * KIB  # So much of a file's start tells a later range how its lines end.


class Lines(Format):
    """This format reads and writes text files, in which each line is a row."""

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        head, is_compressed = streams.read_head(file, encoding := self.context.options.encoding)
        streams.check_text(file, head)
        ends_with_cr = _ends_with_cr(head)
        self._inspect(file, head.replace(b"\r", b"\n") if ends_with_cr else head)
        if is_compressed or ends_with_cr or encoding:
            return [streams.whole_file(file, head, is_compressed, ends_with_cr)]
        return [
            Split(file, at, at + size_bytes, min(size_bytes, file.size_bytes - at), False)
            for at in range(0, max(file.size_bytes, 1), size_bytes)
        ]

    def _inspect(self, file: File, head: bytes) -> None:
        """Refuse a file whose start shows that it is not of this format."""

    def check_column(self, split: Split, column: str) -> None:
        if naming.folded(column) != "line":
            raise ValueError(
                f"{split.file} has no column {column!r}, as it is plain text, whose only column is "
                "'line'. If it is JSON Lines or CSV, say so with --format"
            )

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Strings]:
        yield streams.joined([])
        for block in _blocks(split, self.context.options.encoding):
            lines = tidy(block)
            streams.check_utf8(split.file, lines.data)
            for some in streams.bounded(lines, self.parsed_bytes):
                yield self._finish(split.file, some)

    def _finish(self, file: File, lines: Strings) -> Strings:
        return lines

    def can_enter(self, file: File) -> bool:
        return self.context.options.encoding is None

    def read_range(self, file: File, start: int, stop: int) -> Iterator[Numbered]:
        if stop - start < file.size_bytes:
            with file.open(_LINE_END_BYTES) as stream:
                head = stream.read(_LINE_END_BYTES)
            if not (compression.of_bytes(head) or _ends_with_cr(head)):
                if start == 0:
                    self.splits(file, WHOLE_FILE)
                return numbered(self.read(Split(file, start, stop, 0, False)))
        return super().read_range(file, start, stop)

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return _LineColumns(batch)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        streams.write(path, batches)


class _LineColumns(Columns):
    """This is the one column of text, which is named `line`."""

    def __init__(self, batch: Strings) -> None:
        self._lines = Texts(batch.data, ranges.offsets_of(batch.lengths)[:-1], batch.lengths - 1)

    def key(self, name: str, types: Types) -> Values:
        return self._lines

    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        import pyarrow as pa

        from shuffled.sources.formats import tables

        offsets = ranges.offsets_of(self._lines.lengths).astype(np.int32)
        buffers = map(pa.py_buffer, (offsets, ranges.gather(*self._lines)))
        lines = pa.StringArray.from_buffers(len(offsets) - 1, *buffers)
        return tables.selected(pa.table({"line": lines}), wanted)


def _ends_with_cr(head: bytes) -> bool:
    """A lone CR ends lines only in a file that has no LF, as old Mac programs save them."""
    return b"\n" not in head and b"\r" in head


def tidy(block: Bytes) -> Strings:
    """Split a block that ends with LF into its lines. The block is changed in place."""
    found = np.empty(len(block) // 2 + 1, np.int64)
    kernels.tidy_lines(block, found)
    lengths = found[1 : 1 + found[0]].copy()
    return Strings(block[: lengths.sum()], lengths)


@contextlib.contextmanager
def open_lines(
    file: File, encoding: str | None, ends_with_cr: bool, buffer_bytes: int = BATCH_BYTES
) -> Iterator[Any]:
    with streams.content(file, encoding, buffer_bytes) as (stream, _):
        if ends_with_cr:
            blocks = (block.replace(b"\r", b"\n") for block in streams.blocks_of(stream))
            yield io.BufferedReader(streams.BlockStream(blocks))
        else:
            yield stream


def _blocks(split: Split, encoding: str | None) -> Iterator[Bytes]:
    """Yield the lines that begin within a split, some at a time."""
    file, position = split.file, max(split.start - 1, 0)
    buffer_bytes = BATCH_BYTES if split.stop == WHOLE_FILE else _ROOM_BYTES
    with open_lines(file, encoding, split.details, buffer_bytes) as stream:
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
