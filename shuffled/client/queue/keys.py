"""The keys of items, in the form that the registry compares."""

import operator
from typing import Any

import msgpack

from shuffled.protocol import codec
from shuffled.protocol.kinds.queue import MAX_KEY_BYTES
from shuffled.rows.schemas.schema import decoding

Key = str | bytes | int | tuple[str | bytes | int, ...]


def pack_key(key: Any) -> bytes:
    """Equal keys give equal bytes, also if one holds NumPy's integers and the other Python's."""
    packed = codec.pack([_plain(part) for part in key] if isinstance(key, tuple) else _plain(key))
    if len(packed) > MAX_KEY_BYTES:
        raise ValueError(
            f"a key may take {MAX_KEY_BYTES} bytes, and this one takes {len(packed)}: use an id "
            "or a hash of it"
        )
    return packed


def _plain(part: Any) -> str | bytes | int:
    if isinstance(part, str | bytes):
        return part
    try:
        number = operator.index(part)
    except TypeError:
        raise TypeError(
            f"a key must be text, bytes, an integer or a tuple of those, not {type(part).__name__}"
        ) from None
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"an integer in a key must fit 64 bits: use text for {number}")
    return number


def unpack_keys(packed: list[bytes | None]) -> list[Any]:
    with decoding("the key of an item"):
        joined = b"".join([b"\xdd", len(packed).to_bytes(4), *[key or b"\xc0" for key in packed]])
        return list(msgpack.unpackb(joined, use_list=False, unicode_errors="surrogatepass"))
