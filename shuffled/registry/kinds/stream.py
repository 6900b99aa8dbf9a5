"""The rules of a stream, and of the windows that hold its shards for a while. No I/O."""

import functools
import struct

import xxhash

from shuffled.base.errors import ConflictError
from shuffled.base.wording import counted
from shuffled.protocol.common import Seal
from shuffled.protocol.kinds.stream import CONTENT_BYTES, OpenWindow, StreamSpec, WindowSpec
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import handler
from shuffled.registry.kinds.dataset import LoadableState, StoredOrigin
from shuffled.registry.locating import Locating
from shuffled.registry.model import Collection, Peer
from shuffled.registry.records import CollectionRecord, ItemRecord


class StreamRecord(CollectionRecord, tag="stream", kw_only=True):
    """This record keeps the arguments of a stream."""

    origin: StoredOrigin


class WindowRecord(CollectionRecord, tag="window", kw_only=True):
    """This record keeps which shards of its stream a window has."""

    shards: bytes  # the number in the stream of each output, as little-endian uint32
    contents: bytes = b""  # the digest of each one's bytes in the files


class DigestRecord(ItemRecord):
    """This record keeps what a shard of a stream held when it was first loaded, into whichever
    window.
    """

    table = "digest"
    digest: bytes
    content: bytes = b""  # The shard was loaded from bytes with this digest.


class StreamState(LoadableState):
    """This collection is a stream.

    It has its windows as parts, and remembers the digest of each shard.
    """

    spec_type = StreamSpec
    record_type = StreamRecord
    record: StreamRecord

    @functools.cached_property
    def _digests(self) -> dict[int, DigestRecord]:
        return {}

    def check_digest(self, shard: int, content: bytes, digest: bytes) -> None:
        """A slow rank may load a window again, and must then get the rows that its peers did."""
        if shard not in self._digests or self._digests[shard].content != content:
            self.take_in(record := DigestRecord(self.record.id, shard, digest, content))
            self.effects.save(record)
        elif self._digests[shard].digest != digest:
            raise ConflictError(f"shard {shard} of {self} had other rows when it was first loaded")

    def take_in(self, record: ItemRecord) -> None:
        if isinstance(record, DigestRecord):
            self._digests[record.number] = record
        super().take_in(record)

    def clear(self) -> None:
        super().clear()
        while self._digests:
            self.effects.delete(self._digests.popitem()[1])

    def holders(self) -> list[Collection]:
        return list(self.parts.values())

    def summary(self, written: int, expected: int, lost: int) -> str:
        """Only the shards of open windows are ever stored, so no progress is to be expected."""
        windows = f"{written} of the {expected} in open windows loaded"
        notes = [counted(self.record.outputs, "shard"), windows if expected else "no open window"]
        return ", ".join(notes + [f"{lost} lost"] * bool(lost))


class WindowState(Collection):
    """A window holds some shards of a stream. Its ttl is 0, so it ends with its last hold."""

    spec_type = WindowSpec
    record_type = WindowRecord
    record: WindowRecord

    def admit(self, number: int, seal: Seal) -> None:
        assert isinstance(self.parent, StreamState)
        (shard,) = struct.unpack_from("<I", self.record.shards, 4 * number)
        content = self.record.contents[CONTENT_BYTES * number : CONTENT_BYTES * (number + 1)]
        self.parent.check_digest(shard, content, seal.digest)


class StreamHandlers:
    """This class opens the windows of streams."""

    def __init__(self, collections: Collections, locating: Locating) -> None:
        self._collections = collections

    @handler
    def _open_window(self, request: OpenWindow, peer: Peer, now: float) -> bytes:
        stream, shards = self._collections.get_as(StreamState, request.stream), request.shards
        key = xxhash.xxh3_128_hexdigest(shards + request.contents)
        fields = {"outputs": len(shards) // 4, "shards": shards, "contents": request.contents}
        window = self._collections.open_part(WindowState, stream, key, request.nonce, now, **fields)
        self._collections.hold(peer, request.hold, window, now)
        return window.record.id
