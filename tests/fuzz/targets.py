"""Each target takes any bytes, and may raise nothing but a `ShuffledError`."""

import contextlib

import numpy as np
import pyarrow as pa
import xxhash

from shuffled import AuthError, ShuffledError
from shuffled.client.queue.keys import pack_key, unpack_keys
from shuffled.client.weights import manifests
from shuffled.client.weights.copies import wanted_bytes
from shuffled.client.weights.destination import Destination
from shuffled.client.weights.plans import LoadPlan, steps_of
from shuffled.client.weights.rank_state import RankState
from shuffled.protocol import codec, frames, handshake
from shuffled.protocol import registry as m
from shuffled.protocol.claims import Claim, NameLock
from shuffled.protocol.codec import Answer, Call
from shuffled.protocol.common import Located, Name, NodeInfo
from shuffled.protocol.frames import CHUNK_BYTES, PREFIX_BYTES, FrameKind, Prefix
from shuffled.protocol.keys import Grant, Key
from shuffled.protocol.kinds.queue import Access, NewItem, Offer, Ticket, offer_in, ticket_in
from shuffled.protocol.kinds.shuffle import ShuffleSpec
from shuffled.protocol.node import Append, Ping
from shuffled.registry.journals.rows import unpack_rows
from shuffled.registry.state import Registry
from shuffled.rows.lanes import Rows
from shuffled.rows.schemas import batches
from shuffled.rows.schemas.schema import decoding
from shuffled.rows.stored import values
from shuffled.rows.stored.meta import OutputMeta
from shuffled.server import service as node
from shuffled.server.store.manifests import Manifest, file_names
from tests.fuzz import files, kernels

_REGISTRY_REQUESTS = Registry([], lease_s=1, entropy=bytes(14), now=0).requests


def frame(data):
    """A mutation would never get past the prefix's CRC, so one is also made to fit."""
    with contextlib.suppress(ShuffledError):
        Prefix.unpack(data.ljust(PREFIX_BYTES))
    size = int.from_bytes(data[:3], "little") % CHUNK_BYTES
    for kind in (FrameKind.LZ4_CHUNK, FrameKind.LZ4_PLANES_CHUNK):
        with contextlib.suppress(ShuffledError):
            prefix = Prefix.unpack(Prefix(kind, len(data[3:]), size, 0).pack())
            frames.expand(prefix, data[3:], [memoryview(bytearray(size))])


def greeting(data):
    with contextlib.suppress(ShuffledError):
        handshake.read_challenge(codec.unpack(object, data))
    hello = handshake.read_hello(codec.unpack(object, data))
    handshake.Transcript(hello, hello)


def login(data):
    transcript = handshake.Transcript(hello := handshake.hello("node"), hello)
    with contextlib.suppress(ShuffledError):
        transcript.check(codec.unpack(handshake.Admission, data), [Key("token")])
    with contextlib.suppress(AuthError):
        transcript.admit(codec.unpack(handshake.Login, data), ["token"])


def message(data):
    with contextlib.suppress(ShuffledError):
        codec.unpack(Answer, data).result(Located)
    codec.unpack(Call, data).request(_REGISTRY_REQUESTS | node._LOCAL_REQUESTS)


def offer(data):
    """The attachment of a commit to a queue, and the keys that a loader gets from it."""
    ticket_in(data)
    unpack_keys([item.key for item in offer_in(data).items])


def journal(data):
    """A row of a collection, which may be of any format."""
    unpack_rows([("collection", data)])


def schema(data):
    found = OutputMeta.unpack(data).schema if data[:1] == b"\x92" and data[1:2] > b"\xbf" else None
    found = found or batches.unpack_schema(data)
    with decoding("rows"):
        found.merge(found).decode(Rows.empty(found.layout))


def persisted(data):
    """A mutation would never get past the checksum, so one is also made to fit."""
    if found := Manifest.unpack(whole := data[:-8] + xxhash.xxh3_64_digest(data[:-8])):
        assert len(file_names(found.segments)) == len(found.segments) // 32
        assert found.pack() == whole
        assert isinstance(found.size_bytes, int)
    if Manifest.unpack(data) is None:
        raise ShuffledError("it is refused")


def value(data):
    footer_bytes = min(int.from_bytes(data[:2], "little"), len(data[2:]))
    values.read_value(np.frombuffer(data[2:], np.uint8), footer_bytes)


def manifest(data):
    """Of one rank, and of a second beside a sound one."""
    for ranks in ([data], [_MANIFEST, data]):
        version = manifests.join(ranks)
        list(manifests.unverified_overlaps(version))
        into = {"x": np.empty_like(ARRAYS["x"])}
        plan = LoadPlan(version, Destination(into), cast=True, strict=False, label="it")
        wanted_bytes(steps_of(plan.fills))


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
    name, spec = Name("ns", "s"), ShuffleSpec(outputs=2, partitions=3, by=["key"], ttl_s=1.5)
    yield m.Open(name, spec, b"nonce", 1)
    yield Claim(NameLock(name), 7)
    yield m.Join(NodeInfo("0a", "n", "10.0.0.1", 1, "h"))
    yield m.Report([m.Held(1, b"c", 0, b"d")], True)
    yield from (Ping("0a"), Append("0a", 1, 0, 5, None), m.Locate(b"c", wait_s=1.0))


_SCHEMAS = [found for data in (TABLE, ARRAYS) for found, _ in batches.convert(data)]
_MANIFEST = RankState(
    ARRAYS | {"rest": [1, (b"b",)]}, is_alone=False, has_all_ranks=False
).manifest()

_ITEMS = NewItem(0, 5, 1, pack_key(("a", 1))), NewItem(5, 0, 0, None)
_OFFER = Offer(Access(b"q", 0), Ticket(1, 1), 7, _ITEMS, 3, "p")

_ROW = {"id": b"id", "name": {"namespace": "ns", "name": "w"}, "version": 1}
_SPEC = {"kind": "dataset", "variant": "weights", "outputs": 1, "ttl_s": 1.0}
_PART = {"whole": b"w", "key": "k", "shards": b"", "edition": {"number": 1, "attempt": "a"}}
_ROWS = [_ROW | _SPEC | {"type": "weights"}, _ROW | {"spec": _SPEC | {"part": _PART}}]

# Each with valid inputs to start from.
TARGETS = {
    "frame": (frame, [b"\x2c\x01\0" + frames.smallest_frame([b"abc" * 100])[1]]),
    "handshake": (greeting, [codec.pack(handshake.Hello(2, "0.3.0", "node", bytes(16), True))]),
    "login": (
        login,
        [codec.pack(handshake.Login([handshake.Proof(Grant("client", 9), b"x")], "n"))],
    ),
    "message": (message, [codec.pack(Call.of(request)) for request in _requests()]),
    "offer": (offer, [_OFFER.attachment()]),
    "journal": (journal, [codec.pack(row) for row in _ROWS]),
    "schema": (schema, [d for s in _SCHEMAS for d in (s.pack(), OutputMeta(s, []).pack())]),
    "value": (
        value,
        list(
            map(
                _value_seed,
                [ARRAYS, [TABLE], [{"key": n} for n in range(120)], {(1, None): [2**70, 1j, b"b"]}],
            )
        ),
    ),
    "persisted": (persisted, [Manifest(m.Held(1, b"c", 0, b"d"), 9, bytes(64)).pack()]),
    "manifest": (manifest, [_MANIFEST]),
    **files.TARGETS,
    **kernels.TARGETS,
}


def attempt(name, data):
    with contextlib.suppress(
        ShuffledError, ImportError
    ):  # of torch, for what claims to be a tensor
        TARGETS[name][0](data)
