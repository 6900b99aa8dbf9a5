"""Knows files and rows by their content. A file's place and times only spare the hashing."""

import contextlib
import email.utils
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import xxhash

from shuffled.base.units import MIB
from shuffled.rows.partitioners import SinglePartitioner, partition
from shuffled.rows.schemas.batches import convert
from shuffled.rows.schemas.schema import pack
from shuffled.rows.stored.formats import ShardFormat
from shuffled.rows.stored.runs import encode
from shuffled.sources import urls
from shuffled.sources.storage import File

SETTLED_S = 2.0  # Some file systems count time so coarsely that a second write may not show.
_BLOCK_BYTES = 1 * MIB
_CONTENT_VERSIONS = "ETag", "etag", "generation", "commit", "CRC"


def key_of(*parts: object) -> bytes:
    return xxhash.xxh3_128_digest(pack(parts))


def rows_digest(batches: Iterable[Any]) -> bytes:
    """Return the digest that some rows would have as a shard, however they are batched."""
    rows = partition(convert(batches), SinglePartitioner())
    pieces = encode(rows, ShardFormat(), 1, volatile=False)
    return next(piece.seal.digest for piece in pieces if piece.seal)


def blocks(path: str, start: int = 0, stop: int = 2**63) -> Iterator[bytes]:
    """Yield a range of a local file's bytes."""
    file = os.open(path, os.O_RDONLY)  # Python's own files take twice as many system calls.
    try:
        while start < stop and (block := os.pread(file, min(_BLOCK_BYTES, stop - start), start)):
            start += len(block)
            yield block
    finally:
        os.close(file)


def digest_of_blocks(parts: Iterable[Any]) -> bytes:
    hasher = xxhash.xxh3_128()
    for part in parts:
        hasher.update(part)
    return hasher.digest()


class Stamp(NamedTuple):
    """Any write to a local file changes its stamp. Unlike `mtime`, no program can set `ctime`."""

    inode: int
    size_bytes: int
    mtime_ns: int
    ctime_ns: int

    @property
    def is_settled(self) -> bool:
        return time.time() - self.ctime_ns / 1e9 > SETTLED_S


def stamp_of(path: str) -> Stamp | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)  # noqa: PTH116
        return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return None


@dataclass
class KnownFile:
    """This is a local file with the content that it had once."""

    path: str
    stamp: Stamp | None
    digest: bytes

    @classmethod
    def of(cls, path: str) -> Self:
        stamp = stamp_of(path)
        return cls(path, stamp, digest_of_blocks(blocks(path)) if stamp else b"")

    def has_changed(self) -> bool:
        if stamp_of(self.path) != self.stamp:
            if (now := self.of(self.path)).digest != self.digest:
                return True
            self.stamp = now.stamp
        return False


def remote_version(file: File) -> list[str] | None:
    """Return what stands for the content of a remote file, or None if its server tells too little.

    The ETag of S3 is a hash, so it holds in any place. A signature is no part of the place.
    A time in whole seconds stands for the content only once no further write can have that time.
    """
    kind, _, value = file.version.partition(":")
    if kind in _CONTENT_VERSIONS:
        return [value] if urls.is_s3(file.name) else [urls.shown(file.name), value]
    try:
        is_date = kind == "Last-Modified"
        changed_at = (
            email.utils.parsedate_to_datetime(value).timestamp() if is_date else float(value)
        )
    except ValueError:
        return None
    if (
        changed_at.is_integer()
        and 0 < (wait_s := changed_at + SETTLED_S - time.time()) < 3 * SETTLED_S
    ):
        time.sleep(wait_s)
    return [file.name, value]
