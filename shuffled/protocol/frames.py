"""Frames: a fixed prefix and a checksummed payload, which is a message or a chunk. No I/O."""

import enum
import struct
import threading
import zlib
from collections.abc import Callable, Sequence
from typing import Literal, Self, get_args

import lz4.block
import msgspec
import numpy as np
import numpy.typing as npt
import xxhash

from shuffled.base.errors import CorruptionError, LinkError
from shuffled.base.units import KIB, MIB

CHUNK_BYTES = 1 * MIB
LARGE_CHUNK_BYTES = 4 * MIB  # on a link so fast that the work for each chunk would hold it back


MAGIC = 0xD5  # neither the first byte of an HTTP request nor of a TLS record

_FIELDS = struct.Struct("<BBIIQ")
_CRC = struct.Struct("<I")
PREFIX_BYTES = _FIELDS.size + _CRC.size

_PLANES = 8  # suits numbers of 8, 4 and 2 bytes alike
_PLANES_ACCELERATION = 8  # lz4 hurries through the low bytes: half the time, for 2% in size
_SAMPLES = 8
_SAMPLE_BYTES = 4 * KIB
_PLANES_GAIN = 0.97  # on the samples, below which they are worth their two copies

Buffer = bytes | bytearray | memoryview

Checksum = Callable[[Sequence[Buffer]], int]  # of a payload
Compression = Literal["auto", "lz4", "none"]

_per_thread = threading.local()


def xxh3(buffers: Sequence[Buffer]) -> int:
    if len(buffers) == 1:
        return xxhash.xxh3_64_intdigest(buffers[0])
    state = xxhash.xxh3_64()
    for buffer in buffers:
        state.update(buffer)
    return state.intdigest()


def check_compression(value: Compression) -> Compression:
    if value not in get_args(Compression):
        raise ValueError(f"compression must be 'auto', 'lz4' or 'none', not {value!r}")
    return value


class FrameKind(enum.IntEnum):
    """A frame's kind says whether its payload is a message or a chunk, and how it is packed."""

    MESSAGE = 1
    CHUNK = 2
    LZ4_CHUNK = 3
    LZ4_PLANES_CHUNK = 4


_KINDS = {kind.value: kind for kind in FrameKind}
_PACKED_KINDS = FrameKind.LZ4_CHUNK, FrameKind.LZ4_PLANES_CHUNK


class Prefix(msgspec.Struct, frozen=True, gc=False):
    """The prefix of a frame gives the kind, the sizes and the checksum of its payload."""

    kind: FrameKind
    wire_bytes: int
    raw_bytes: int
    checksum: int  # of the payload before compression

    def pack(self) -> bytes:
        # With a check of its own, a damaged length is refused at once instead of waited for.
        fields = _FIELDS.pack(MAGIC, self.kind, self.wire_bytes, self.raw_bytes, self.checksum)
        return fields + _CRC.pack(zlib.crc32(fields))

    @classmethod
    def unpack(cls, data: Buffer) -> Self:
        magic, kind, wire_bytes, raw_bytes, checksum = _FIELDS.unpack_from(data)
        if magic != MAGIC:
            raise LinkError("the peer does not speak shuffled's protocol")
        if _CRC.unpack_from(data, _FIELDS.size)[0] != zlib.crc32(data[: _FIELDS.size]):
            raise CorruptionError("a frame's prefix was damaged on the link")
        sound = wire_bytes < raw_bytes if kind in _PACKED_KINDS else wire_bytes == raw_bytes
        if not (sound and kind in _KINDS):
            raise LinkError(f"a frame of kind {kind} claims {wire_bytes} and {raw_bytes} bytes")
        return cls(_KINDS[kind], wire_bytes, raw_bytes, checksum)

    def verify(self, payload: Sequence[Buffer], checksum: Checksum = xxh3) -> None:
        if checksum(payload) != self.checksum:
            raise CorruptionError("a frame was damaged on the link")


def plain_frame(
    kind: FrameKind, payload: Sequence[Buffer], checksum: Checksum = xxh3
) -> list[Buffer]:
    size = sum(map(len, payload))
    return [Prefix(kind, size, size, checksum(payload)).pack(), *payload]


def smallest_frame(payload: Sequence[Buffer], checksum: Checksum = xxh3) -> list[Buffer]:
    """Frame a chunk, and compress it if that makes it smaller."""
    raw = payload[0] if len(payload) == 1 else b"".join(payload)
    if _suits_planes(raw):
        kind, packed = FrameKind.LZ4_PLANES_CHUNK, _compress_planes(raw)
    else:
        kind, packed = FrameKind.LZ4_CHUNK, _compress(raw)
    if len(packed) >= len(raw):
        return plain_frame(FrameKind.CHUNK, payload, checksum)
    return [Prefix(kind, len(packed), len(raw), checksum([raw])).pack(), packed]


def expand(
    prefix: Prefix, packed: Buffer, into: Sequence[memoryview], checksum: Checksum = xxh3
) -> None:
    """Decompress and verify a chunk. The caller has checked `raw_bytes` against `into`."""
    try:
        raw = memoryview(lz4.block.decompress(packed, uncompressed_size=prefix.raw_bytes))
    except lz4.block.LZ4BlockError:
        raw = memoryview(b"")
    if len(raw) != prefix.raw_bytes:
        raise CorruptionError("a compressed chunk was damaged on the link")
    if prefix.kind == FrameKind.LZ4_PLANES_CHUNK:
        raw = _from_planes(raw)
    for view in into:
        view[:], raw = raw[: len(view)], raw[len(view) :]
    prefix.verify(into, checksum)


def _compress(data: Buffer, acceleration: int = 1) -> bytes:
    return bytes(lz4.block.compress(data, "fast", acceleration=acceleration, store_size=False))


def _compress_planes(raw: Buffer) -> bytes:
    return _compress(_to_planes(raw), _PLANES_ACCELERATION)


def _suits_planes(raw: Buffer) -> bool:
    """Numbers do, and text does not. A node knows no types, so this goes by samples."""
    step = max(_SAMPLE_BYTES, len(raw) // _SAMPLES // _PLANES * _PLANES)
    sample = b"".join(raw[at : at + _SAMPLE_BYTES] for at in range(0, len(raw), step))
    return len(_compress_planes(sample)) < _PLANES_GAIN * len(_compress(sample))


def _to_planes(raw: Buffer) -> memoryview:
    """Put the first byte of every word first, then the second of each, and last the rest.

    lz4 finds only repeats of four bytes or more. In planes, the numbers' high bytes form long runs.
    """
    source, planes = np.frombuffer(raw, np.uint8), _scratch(len(raw))
    whole = len(raw) - len(raw) % _PLANES
    planes[:whole].reshape(_PLANES, -1)[:] = source[:whole].reshape(-1, _PLANES).T
    planes[whole:] = source[whole:]
    return planes.data


def _from_planes(planes: Buffer) -> memoryview:
    source, raw = np.frombuffer(planes, np.uint8), _scratch(len(planes))
    whole = len(planes) - len(planes) % _PLANES
    for at, plane in enumerate(source[:whole].reshape(_PLANES, -1)):  # twice as fast as `.T`
        raw[at:whole:_PLANES] = plane
    raw[whole:] = source[whole:]
    return raw.data


def _scratch(size_bytes: int) -> npt.NDArray[np.uint8]:
    """This thread's buffer, until its next call. Faulting in a new one costs as much as lz4."""
    buffer: npt.NDArray[np.uint8] | None = getattr(_per_thread, "buffer", None)
    if buffer is None or len(buffer) < size_bytes:
        buffer = _per_thread.buffer = np.empty(size_bytes, np.uint8)
    return buffer[:size_bytes]
