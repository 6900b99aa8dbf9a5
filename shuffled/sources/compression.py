"""The compressions that a whole file may have."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.base.units import KIB, MIB
from shuffled.sources.storage import File, StorageError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ZSTD_WINDOW_LOG = 31  # `zstd --long=31` writes windows of this size.
_CHUNK_BYTES = 64 * KIB
_MOST_UNPACKED_BYTES = 1 * MIB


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


class _JoinedStreams(io.RawIOBase):
    """This unpacks the compressed streams of a file one after another, and skips zeros between.

    Python's own readers end without an error at padding, and at a later stream that begins badly.
    """

    def __init__(self, packed: Any, new_decompressor: Callable[[], Any]) -> None:
        self._packed = packed
        self._new_decompressor = new_decompressor
        self._decompressor = new_decompressor()
        self._position = 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, content = memoryview(buffer).cast("B"), b""
        while view and not content:
            if self._decompressor.eof:
                if not (data := self._after_padding()):
                    break
                self._decompressor = self._new_decompressor()
            elif not self._decompressor.needs_input:
                data = b""
            elif not (data := self._packed.read(_CHUNK_BYTES)):
                raise EOFError("the file ends in the middle of a stream")
            content = self._decompressor.decompress(data, min(len(view), _MOST_UNPACKED_BYTES))
        view[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _after_padding(self) -> bytes:
        """Return the first bytes of the next stream, or none at the end of the file."""
        data: bytes = self._decompressor.unused_data.lstrip(b"\0")
        while not data and (more := self._packed.read(_CHUNK_BYTES)):
            data = more.lstrip(b"\0")
        return data


def _unpacking(stream: Any, compression: Compression) -> Any:
    if compression.name == "gzip":
        return gzip.GzipFile("", "rb", fileobj=stream)
    window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: _ZSTD_WINDOW_LOG}
    decompressors: dict[str, Callable[[], Any]] = {
        "zstd": lambda: zstd.ZstdDecompressor(options=window),
        "bzip2": bz2.BZ2Decompressor,
        "xz": lambda: lzma.LZMADecompressor(lzma.FORMAT_XZ),
    }
    return io.BufferedReader(_JoinedStreams(stream, decompressors[compression.name]))


def _packing(stream: Any, compression: Compression) -> Any:
    match compression.name:
        case "gzip":
            return gzip.GzipFile("", "wb", 6, stream, mtime=0)
        case "zstd":
            return zstd.open(stream, "wb", options={zstd.CompressionParameter.checksum_flag: 1})
    return (bz2 if compression.name == "bzip2" else lzma).open(stream, "wb")


@contextlib.contextmanager
def reader(file: File, buffer_bytes: int = 8 * MIB) -> Iterator[tuple[Any, Compression | None]]:
    """Open a file's content as a binary stream, and also give the file's compression.

    The stream of a compressed file cannot seek.
    """
    with file.open(MIB // 16 if file.is_local else buffer_bytes) as stream:
        if (compression := of_bytes(stream.peek(16))) is None:
            yield stream, None
            return
        try:
            with _unpacking(stream, compression) as content:
                yield content, compression
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            if isinstance(error, StorageError) or getattr(error, "errno", None):
                raise
            raise ValueError(
                f"{file} is cut short, damaged or not {compression.name}: {error}. Get a "
                "sound copy, or leave the file out"
            ) from None


@contextlib.contextmanager
def writer(path: Path) -> Iterator[Any]:
    """Open a new file, which is compressed as its suffix says."""
    with path.open("wb") as stream:
        if (compression := of_suffix(path.suffix)) is None:
            yield stream
            return
        with _packing(stream, compression) as content:
            # Otherwise zstd leaves a file without rows empty, which is not valid.
            content.write(b"")
            yield content
