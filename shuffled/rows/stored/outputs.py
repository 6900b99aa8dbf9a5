"""An output as it leaves its writer: one string of bytes in several buffers, and then a seal."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import xxhash

from shuffled.base.errors import LimitError
from shuffled.base.units import MIB
from shuffled.protocol.common import Seal
from shuffled.rows.schemas.schema import MAX_SCHEMA_BYTES

MAX_FOOTER_BYTES = 64 * MIB


@dataclass(frozen=True)
class OutputBuffers:
    """These are the next bytes of an output. The last of them come with the output's seal."""

    views: list[memoryview]
    seal: Seal | None = None


def digest_of(content: bytes, identity: Sequence[bytes]) -> bytes:
    """Return the digest that the seal of an output with these bytes has."""
    return _finish(xxhash.xxh3_128(content), identity)


def _finish(state: xxhash.xxh3_128, identity: Sequence[bytes]) -> bytes:
    for part in identity:
        state.update(xxhash.xxh3_128_digest(part))
    return state.digest()


@dataclass
class Sealer:
    """The sealer gathers the bytes of an output for sending, and takes their digest on the way."""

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

    def piece(self, seal: Seal | None = None) -> OutputBuffers:
        views, self._views, self.held_bytes = self._views, [], 0
        return OutputBuffers(views, seal)

    def digest(self, identity: Sequence[bytes]) -> bytes:
        """End the hash, and return the digest of the bytes and of `identity`."""
        return _finish(self._hash, identity)

    def last_piece(
        self,
        footer: bytes,
        meta: bytes,
        identity: Sequence[bytes],
        tally: bytes = b"",
        sealed_bytes: int = 0,
    ) -> OutputBuffers:
        """End the output with its footer, and seal it.

        `identity` is what gives the bytes their meaning, and counts towards the digest.

        A footer of up to `sealed_bytes` is also put into the seal.
        """
        for what, size, limit in (
            ("the structure of the data", len(footer), MAX_FOOTER_BYTES),
            ("the schema", len(meta), MAX_SCHEMA_BYTES),
        ):
            if size > limit:
                raise LimitError(f"{what} takes {size} bytes to describe, and the limit is {limit}")
        self.add(memoryview(footer))
        sealed = footer if 0 < len(footer) <= sealed_bytes else None
        return self.piece(
            Seal(self.digest(identity), self.size_bytes, len(footer), meta, tally, sealed)
        )
