"""What the formats share whose files are a stream of bytes, which may be compressed."""

import codecs
import contextlib
import functools
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.base.errors import ContentError
from shuffled.base.units import KIB, MIB
from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, workers
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    BATCH_ROWS,
    MAX_ROW_BYTES,
    WHOLE_FILE,
    Split,
)
from shuffled.sources.options import advice
from shuffled.sources.storage import File

HEAD_BYTES = 1 * MIB

_NO_DATA = {
    rb"PK\x03\x04.{26}[^\x00]*?\.npy": "is an .npz of several arrays: save one with numpy.save",
    rb"PK\x03\x04.{26}(?:\[Content_Types|_rels/|xl/|docProps/)": "is a workbook: save it as CSV",
    rb"PK\x03\x04": "is packed with zip: unpack it first",
    rb"FEA1": "is Feather V1: save it again as V2, which is Arrow IPC",
    rb"version https://git-lfs": "is a Git LFS pointer, and not the data: run `git lfs pull`",
}
_NO_DATA_PATTERN = re.compile(b"|".join(b"(%s)" % each for each in _NO_DATA), re.DOTALL)


def _refuse_other_files(file: File, head: bytes) -> None:
    if match := _NO_DATA_PATTERN.match(head[:256]):
        raise ValueError(f"{file} {[*_NO_DATA.values()][(match.lastindex or 0) - 1]}")


def first_bytes(file: File) -> bytes:
    """Return the start of a file as it is stored. Refuse a file that only stands for data."""
    with file.open(256) as stream:
        _refuse_other_files(file, head := stream.read(256))
    return head


@contextlib.contextmanager
def explaining(file: File) -> Iterator[None]:
    """Say what a file is instead, if a format that compresses only inside cannot open it."""
    try:
        yield
    except ValueError:
        if packed := compression.of_bytes(first_bytes(file)):
            raise ValueError(
                f"{file} is compressed with {packed.name}, which only line files, CSV and tar may "
                "be: unpack it first"
            ) from None
        raise


class BlockStream(io.RawIOBase):
    """This is a stream of the blocks that an iterator yields."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self._blocks = filter(None, blocks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


def blocks_of(stream: Any) -> Iterator[bytes]:
    return iter(functools.partial(stream.read, MIB), b"")


@contextlib.contextmanager
def content(
    file: File, encoding: str | None, buffer_bytes: int = BATCH_BYTES
) -> Iterator[tuple[Any, bool]]:
    """Open a file's content, as UTF-8 if it has an encoding. Also tell whether it is compressed."""
    with compression.reader(file, buffer_bytes) as (stream, packed):
        if encoding is not None:
            blocks = map(str.encode, codecs.iterdecode(blocks_of(stream), encoding))
            stream = io.BufferedReader(BlockStream(blocks))
        try:
            yield stream, packed is not None
        except UnicodeError as error:
            raise ContentError(f"{file} does not have the encoding {encoding}: {error}") from None


def read_head(file: File, encoding: str | None = None) -> tuple[bytes, bool]:
    """Return the start of the content, and whether the file is compressed."""
    with content(file, encoding, HEAD_BYTES) as (stream, is_compressed):
        # A read sets aside all the memory that it is asked for.
        is_sized = not is_compressed and encoding is None and file.size_bytes
        head = stream.read(min(HEAD_BYTES, file.size_bytes + 1) if is_sized else HEAD_BYTES)
        _refuse_other_files(file, head)
    return head, is_compressed


def check_text(file: File, head: bytes) -> None:
    if b"\0" in head[: 8 * KIB]:
        raise ContentError(
            f"{file} has NUL bytes. If it is text, name its encoding, as in "
            f"{advice('encoding', 'utf-16')}"
        )


def check_utf8(file: File, data: Bytes, *, is_whole: bool = True) -> None:
    try:
        if data.max(initial=0) > 127:
            codecs.utf_8_decode(data.data, "strict", is_whole)
    except UnicodeDecodeError as error:
        before = error.object[: error.start + 1].splitlines()[-1]
        place = place_of(file, None, before, is_whole=False)
        raise ContentError(
            f"{place} is not UTF-8: name its encoding, as in {advice('encoding', 'cp1252')} for a "
            "file from Windows"
        ) from None


def place_of(
    file: File | None, encoding: str | None, row: bytes, *, is_whole: bool = True, after: int = 0
) -> str:
    """Name the first line that a row begins with, below the line `after`.

    Batches do not know their line numbers, so this searches the file.
    """
    if file is None:
        return "a row"

    def bare(line: bytes) -> bytes:
        return line.removeprefix(codecs.BOM_UTF8).strip()

    wanted = bare(row.splitlines()[0])
    with content(file, encoding) as (stream, _):
        text = io.TextIOWrapper(io.BufferedReader(BlockStream(blocks_of(stream))), "latin-1")
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_BYTES), ""), 1):
            found = bare(line.encode("latin-1"))
            if number > after and (found == wanted if is_whole else found.startswith(wanted)):
                return f"line {number} of {file}"
    return f"a line of {file}"


def whole_file(file: File, head: bytes, is_compressed: bool, details: Any = None) -> Split:
    """Return the one split of a file that can be read only from its start."""
    ratio = len(head) / len(zlib.compress(head)) if is_compressed else 1
    return Split(file, 0, WHOLE_FILE, int(file.size_bytes * ratio), details, is_compressed)


def joined(rows: list[bytes]) -> Strings:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return Strings(np.frombuffer(b"".join(rows), np.uint8), lengths)


def separate(batch: Strings) -> list[bytes]:
    data, ends = batch.data.tobytes(), batch.lengths.cumsum().tolist()
    return [data[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def inserted(rows: Strings, before_end: Any, text: bytes, lengths: Any) -> Strings:
    """Put the last `lengths` bytes of a text into each row, so many bytes before the row's end."""
    offsets, source = ranges.offsets_of(rows.lengths), np.append(rows.data, joined([text]).data)
    starts = np.broadcast_arrays(offsets[:-1], len(source) - lengths, offsets[1:] - before_end)
    sizes = np.broadcast_arrays(rows.lengths - before_end, lengths, before_end)
    data = ranges.gather(source, *(np.stack(each, 1).reshape(-1) for each in (starts, sizes)))
    return Strings(data, rows.lengths + lengths)


def bounded(rows: Strings, size_bytes: int) -> Iterator[Strings]:
    """Yield at least one batch, each of which ends with the row that reaches a size.

    Their rows are bounded too, since very short ones would cost many times their size.
    """
    offsets, start = ranges.offsets_of(rows.lengths), 0
    while True:
        stop = min(int(offsets.searchsorted(offsets[start] + size_bytes)), start + BATCH_ROWS)
        stop = min(stop, len(rows.lengths))
        yield Strings(rows.data[offsets[start] : offsets[stop]], rows.lengths[start:stop])
        if (start := stop) == len(rows.lengths):
            return


def write(path: Path, batches: Iterable[Strings], first: bytes = b"", last: bytes = b"") -> None:
    with compression.writer(path) as stream:
        stream.write(first)
        for batch in batches:
            for start in range(0, len(batch.data), 2 * MIB):  # xz takes a second for as much
                workers.check()
                stream.write(batch.data[start : start + 2 * MIB].data)
        stream.write(last)
