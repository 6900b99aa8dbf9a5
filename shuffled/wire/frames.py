"""Frames: a fixed prefix and a checksummed payload, which is a message or a chunk. No I/O."""

import enum
import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import lz4.block
import xxhash

from shuffled.errors import CorruptionError, LinkError

MAGIC = 0xD5  # neither the first byte of an HTTP request nor of a TLS record

_FIELDS = struct.Struct("<BBIIQ")
_CRC = struct.Struct("<I")
PREFIX_BYTES = _FIELDS.size + _CRC.size

Buffer = bytes | bytearray | memoryview


class Kind(enum.IntEnum):
    MESSAGE = 1
    CHUNK = 2
    LZ4_CHUNK = 3


class Prefix(NamedTuple):
    kind: Kind
    wire_bytes: int
    raw_bytes: int
    checksum: int  # of the payload before compression

    def pack(self) -> bytes:
        # With a check of its own, a damaged length is refused at once instead of waited for.
        fields = _FIELDS.pack(MAGIC, *self)
        return fields + _CRC.pack(zlib.crc32(fields))

    @classmethod
    def unpack(cls, data: Buffer) -> Self:
        magic, kind, wire_bytes, raw_bytes, checksum = _FIELDS.unpack_from(data)
        if magic != MAGIC:
            raise LinkError("the peer does not speak shuffled's protocol")
        if _CRC.unpack_from(data, _FIELDS.size)[0] != zlib.crc32(data[: _FIELDS.size]):
            raise CorruptionError("a frame's prefix was damaged on the link")
        if kind == Kind.LZ4_CHUNK:
            sound = wire_bytes < raw_bytes
        else:
            sound = kind in (Kind.MESSAGE, Kind.CHUNK) and wire_bytes == raw_bytes
        if not sound:
            raise LinkError(f"a frame of kind {kind} claims {wire_bytes} and {raw_bytes} bytes")
        return cls(Kind(kind), wire_bytes, raw_bytes, checksum)

    def verify(self, payload: Sequence[Buffer]) -> None:
        if checksum(payload) != self.checksum:
            raise CorruptionError("a frame was damaged on the link")


def checksum(buffers: Sequence[Buffer]) -> int:
    if len(buffers) == 1:
        return xxhash.xxh3_64_intdigest(buffers[0])
    state = xxhash.xxh3_64()
    for buffer in buffers:
        state.update(buffer)
    return state.intdigest()


def plain_frame(kind: Kind, payload: Sequence[Buffer]) -> list[Buffer]:
    size = sum(map(len, payload))
    return [Prefix(kind, size, size, checksum(payload)).pack(), *payload]


def smallest_frame(payload: Sequence[Buffer]) -> list[Buffer]:
    """A chunk, compressed if that makes it smaller."""
    raw = payload[0] if len(payload) == 1 else b"".join(payload)
    packed = lz4.block.compress(raw, store_size=False)
    if len(packed) >= len(raw):
        return plain_frame(Kind.CHUNK, payload)
    return [Prefix(Kind.LZ4_CHUNK, len(packed), len(raw), checksum([raw])).pack(), packed]


def expand(prefix: Prefix, packed: Buffer, into: Sequence[memoryview]) -> None:
    """Decompress and verify a chunk. The caller has checked `raw_bytes` against `into`."""
    try:
        raw = memoryview(lz4.block.decompress(packed, uncompressed_size=prefix.raw_bytes))
    except lz4.block.LZ4BlockError:
        raw = memoryview(b"")
    if len(raw) != prefix.raw_bytes:
        raise CorruptionError("a compressed chunk was damaged on the link")
    prefix.verify([raw])
    for view in into:
        view[:], raw = raw[: len(view)], raw[len(view) :]
