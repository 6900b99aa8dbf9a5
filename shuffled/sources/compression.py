"""The compressions that a whole file may have. Each is one call of Python's own library."""

import bz2
import contextlib
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.base.units import MIB
from shuffled.sources.storage import File, StorageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_WINDOW_LOG = 31  # `zstd --long=31` writes windows of this size.


class Compression(NamedTuple):
    """This describes one compression, and how to recognize a file that has it."""

    name: str
    suffixes: tuple[str, ...]  # the first is the usual one
    magic: bytes  # A file's first bytes match this pattern.


# The first bytes decide, since downloads often change a file's compression but not its name.
COMPRESSIONS = (
    Compression("gzip", (".gz", ".gzip"), rb"\x1f\x8b"),
    Compression("zstd", (".zst", ".zstd"), rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    Compression("bzip2", (".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P\x90)"),
    Compression("xz", (".xz",), rb"\xfd7zXZ\x00"),
)


def of_bytes(head: bytes) -> Compression | None:
    return next((each for each in COMPRESSIONS if re.match(each.magic, head)), None)


def of_suffix(suffix: str) -> Compression | None:
    return next((each for each in COMPRESSIONS if suffix in each.suffixes), None)


def _wrap(stream: Any, compression: Compression, mode: Any) -> Any:
    match compression.name:
        case "gzip":
            return gzip.GzipFile("", mode, 6, stream, mtime=0)
        case "zstd" if mode == "rb":
            window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
            return zstd.open(stream, mode, options=window)
        case "zstd":
            return zstd.open(stream, mode, options={zstd.CompressionParameter.checksum_flag: 1})
    return (bz2 if compression.name == "bzip2" else lzma).open(stream, mode)


@contextlib.contextmanager
def reader(file: File, buffer_bytes: int = 8 * MIB) -> Iterator[tuple[Any, Compression | None]]:
    """Open a file's content as a binary stream, and also give the file's compression."""
    with file.open(MIB // 16 if file.is_local else buffer_bytes) as stream:
        if (compression := of_bytes(stream.peek(16))) is None:
            yield stream, None
            return
        try:
            with _wrap(stream, compression, "rb") as content:
                yield content, compression
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, StorageError) or getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{file} is cut short, damaged or not {compression.name}: {error}"
            ) from None


@contextlib.contextmanager
def writer(path: Path) -> Iterator[Any]:
    """Open a new file, which is compressed as its suffix says."""
    with path.open("wb") as stream:
        if (compression := of_suffix(path.suffix)) is None:
            yield stream
            return
        with _wrap(stream, compression, "wb") as content:
            # Otherwise zstd leaves a file without rows empty, which is not valid.
            content.write(b"")
            yield content
