"""An output as it leaves its writer: pieces of one string of bytes, the last with a seal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import xxhash

from shuffled import config
from shuffled.errors import LimitError


@dataclass(frozen=True)
class Seal:
    """What the registry keeps of an output."""

    digest: bytes
    size_bytes: int
    footer_bytes: int  # at the output's end, where it says what lies where
    meta: bytes  # what is alike in many outputs, such as a schema; opaque to the registry
    tally: bytes = b""  # of a map's bytes by partition, for the status page


@dataclass(frozen=True)
class Piece:
    views: list[memoryview]
    seal: Seal | None = None


@dataclass
class Sealer:
    """Gathers the bytes of an output into pieces, and takes its digest on the way."""

    size_bytes: int = 0
    held_bytes: int = 0
    _views: list[memoryview] = field(default_factory=list)
    _hash: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)

    def add(self, view: memoryview) -> None:
        if len(view):
            self._hash.update(view)
            self._views.append(view)
            self.size_bytes += len(view)
            self.held_bytes += len(view)

    def piece(self, seal: Seal | None = None) -> Piece:
        views, self._views, self.held_bytes = self._views, [], 0
        return Piece(views, seal)

    def last_piece(
        self, footer: bytes, meta: bytes, identity: Sequence[bytes], tally: bytes = b""
    ) -> Piece:
        """`identity` is what gives the bytes their meaning, and counts towards the digest."""
        for what, size, limit in (
            ("the structure of the data", len(footer), config.MAX_FOOTER_BYTES),
            ("the schema", len(meta), config.MAX_SCHEMA_BYTES),
        ):
            if size > limit:
                raise LimitError(f"{what} takes {size} bytes to describe, and the limit is {limit}")
        self.add(memoryview(footer))
        for part in identity:
            self._hash.update(xxhash.xxh3_128_digest(part))
        return self.piece(Seal(self._hash.digest(), self.size_bytes, len(footer), meta, tally))
