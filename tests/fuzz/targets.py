"""Each target takes any bytes, and may raise nothing but a `ShuffledError`."""

import contextlib

import numpy as np
import pyarrow as pa

from shuffled import ShuffledError, config
from shuffled.registry import messages as m
from shuffled.registry import service
from shuffled.rows import batches, values
from shuffled.rows.lanes import Rows
from shuffled.rows.runs import MapMeta
from shuffled.rows.schema import decoding
from shuffled.server import blocks
from shuffled.transfer.messages import Append, Ping
from shuffled.wire import frames, handshake, messages
from shuffled.wire.frames import PREFIX_BYTES, Kind, Prefix
from shuffled.wire.messages import Answer, Call


def frame(data):
    """A mutation would never get past the prefix's CRC, so one is also made to fit."""
    with contextlib.suppress(ShuffledError):
        Prefix.unpack(data.ljust(PREFIX_BYTES))
    size = int.from_bytes(data[:3], "little") % config.CHUNK_BYTES
    for kind in (Kind.LZ4_CHUNK, Kind.LZ4_PLANES_CHUNK):
        with contextlib.suppress(ShuffledError):
            prefix = Prefix.unpack(Prefix(kind, len(data[3:]), size, 0).pack())
            frames.expand(prefix, data[3:], [memoryview(bytearray(size))])


def greeting(data):
    hello = messages.unpack(handshake.Hello, data)
    handshake.Proofs.of(hello, handshake.challenge(hello, "token"), "token")


def message(data):
    with contextlib.suppress(ShuffledError):
        messages.unpack(Answer, data).result(m.Located)
    messages.unpack(Call, data).request(service._REQUESTS | blocks._REQUESTS)


def schema(data):
    found = MapMeta.unpack(data).schema if data[:1] == b"\x92" and data[1:2] > b"\xbf" else None
    found = found or batches.unpack_schema(data)
    with decoding("rows"):
        found.merge(found).decode(Rows.empty(found.layout))


def value(data):
    footer_bytes = min(int.from_bytes(data[:2], "little"), len(data[2:]))
    values.read_value(np.frombuffer(data[2:], np.uint8), footer_bytes)


TABLE = pa.table(
    {
        "c": pa.array(["a", None]).dictionary_encode(),
        "l": [[{"t": 1.5}], None],
        "f": pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
    }
)
ARRAYS = {"x": np.ones((2, 3), "f4"), "s": np.ones(2, [("a", "U2"), ("b", "M8[s]", (2,))])}


def _value_seed(example):
    [piece] = values.write_value(example)
    return piece.seal.footer_bytes.to_bytes(2, "little") + b"".join(piece.views)


def _requests():
    name, spec = m.Name("ns", "s"), m.Spec("shuffle", 2, 3, ["key"], ttl_s=1.5)
    yield m.Open(name, spec, b"nonce", 1)
    yield m.Join(m.NodeInfo("0a", "n", "10.0.0.1", 1, "h"))
    yield m.Report([m.Held(1, b"c", 0, b"d")], True)
    yield from (Ping("0a"), Append("0a", 1, 0, 5, None), m.Locate(b"c", wait_s=1.0))


_SCHEMAS = [found for data in (TABLE, ARRAYS) for found, _ in batches.typed_batches(data)]

# Each with valid inputs to start from.
TARGETS = {
    "frame": (frame, [b"\x2c\x01\0" + frames.smallest_frame([b"abc" * 100])[1]]),
    "handshake": (greeting, [messages.pack(handshake.Hello(1, "node", bytes(16), True))]),
    "message": (message, [messages.pack(Call.of(request)) for request in _requests()]),
    "schema": (schema, [d for s in _SCHEMAS for d in (s.pack(), MapMeta(s, []).pack())]),
    "value": (value, list(map(_value_seed, [ARRAYS, [TABLE], {(1, None): [2**70, 1j, b"b"]}]))),
}


def attempt(name, data):
    with contextlib.suppress(
        ShuffledError, ImportError
    ):  # of torch, for what claims to be a tensor
        TARGETS[name][0](data)
