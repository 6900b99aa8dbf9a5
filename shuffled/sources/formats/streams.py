"""What the formats share whose files are a stream of bytes, which may be compressed."""

import codecs
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.base.units import KIB, MIB
from shuffled.rows.ranges import Bytes, Ints
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, workers
from shuffled.sources.formats.format import BATCH_ROWS, Split
from shuffled.sources.storage import File

HEAD_BYTES = 1 * MIB
WHOLE_FILE = 2**63

_WIDE_BOMS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


def read_head(file: File) -> tuple[bytes, bool]:
    """Return the start of the content, and whether the file is compressed."""
    with compression.reader(file, HEAD_BYTES) as (stream, packed):
        return stream.read(HEAD_BYTES), packed is not None


def check_text(file: File, head: bytes) -> None:
    if head.startswith(_WIDE_BOMS):
        raise ValueError(f"{file} is UTF-16 or UTF-32: convert it to UTF-8 first, with iconv")
    if b"\0" in head[: 8 * KIB]:
        raise ValueError(f"{file} is not text in UTF-8 or the like: it has NUL bytes")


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


def bounded(data: Bytes, lengths: Ints) -> Iterator[Strings]:
    """Yield at least one batch, and bound the rows in each.

    In larger batches, very short rows would cost many times their size.
    """
    for start in range(0, max(len(lengths), 1), BATCH_ROWS):
        some = lengths[start : start + BATCH_ROWS]
        yield Strings(data[: (size_bytes := int(some.sum()))], some)
        data = data[size_bytes:]


def write(path: Path, batches: Iterable[Strings], first: bytes = b"", last: bytes = b"") -> None:
    with compression.writer(path) as stream:
        stream.write(first)
        for batch in batches:
            for start in range(0, len(batch.data), 2 * MIB):  # xz takes a second for as much
                workers.check()
                stream.write(batch.data[start : start + 2 * MIB].data)
        stream.write(last)
