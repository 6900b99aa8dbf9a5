"""The format of a persisted copy. No I/O.

A copy's bytes lie in numbered files, exactly as spilled ones do. Its manifest says what the copy is
and which files it has. The manifest is written last, so a copy without one was never complete.
"""

import struct
from typing import NamedTuple, Self

import xxhash

from shuffled.protocol.registry import Held
from shuffled.rows.checksums import SEGMENT

FORMAT_VERSION = 1
SUFFIX = ".copy"

_MAGIC = b"SHUFCOPY"
_HEADER = struct.Struct("<8sIqqqHH")
_CHECKSUM_BYTES = 8


class Manifest(NamedTuple):
    """A manifest says which output a persisted copy holds, and which files have its bytes."""

    held: Held
    disk_bytes: int  # All of the copy's files count as this much.
    segments: bytes  # They are in the form that `describe_segment` gives.

    @property
    def size_bytes(self) -> int:
        last = self.segments[-SEGMENT.size :] or bytes(SEGMENT.size)
        _, start, size_bytes, _ = SEGMENT.unpack(last)
        return int(start + size_bytes)

    def pack(self) -> bytes:
        held = self.held
        numbers = held.copy_id, held.output, self.disk_bytes, len(held.collection), len(held.digest)
        body = _HEADER.pack(_MAGIC, FORMAT_VERSION, *numbers)
        body += held.collection + held.digest + self.segments
        return body + xxhash.xxh3_64_digest(body)

    @classmethod
    def unpack(cls, data: bytes) -> Self | None:
        """Read a manifest, or return None if it is damaged or cut short."""
        body = data[:-_CHECKSUM_BYTES]
        if len(body) < _HEADER.size or xxhash.xxh3_64_digest(body) != data[-_CHECKSUM_BYTES:]:
            return None
        magic, version, copy_id, output, disk_bytes, *lengths = _HEADER.unpack_from(body)
        digest_at, segments_at = _HEADER.size + lengths[0], _HEADER.size + sum(lengths)
        is_whole = segments_at <= len(body) and (len(body) - segments_at) % SEGMENT.size == 0
        if not is_whole or (magic, version) != (_MAGIC, FORMAT_VERSION):
            return None
        collection, digest = body[_HEADER.size : digest_at], body[digest_at:segments_at]
        return cls(Held(copy_id, collection, output, digest), disk_bytes, body[segments_at:])


def file_names(segments: bytes) -> list[str]:
    return [str(~base) for *_, base in SEGMENT.iter_unpack(segments)]
