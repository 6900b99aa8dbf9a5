from dataclasses import dataclass

import lz4.block
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled import AuthError, CorruptionError, ShuffledError
from shuffled.config import MIB
from shuffled.errors import ProtocolError
from shuffled.wire import frames, handshake, messages
from shuffled.wire.frames import PREFIX_BYTES, Kind, Prefix
from shuffled.wire.governor import Governor
from tests.support import noise


def decode(data):
    prefix, payload = Prefix.unpack(data[:PREFIX_BYTES]), data[PREFIX_BYTES:]
    if prefix.kind != Kind.LZ4_CHUNK:
        prefix.verify([payload])
        return payload
    frames.expand(prefix, payload, [memoryview(raw := bytearray(prefix.raw_bytes))])
    return raw


@pytest.mark.parametrize("payload", [noise(40), b"abc" * 100], ids=["plain", "compressed"])
def test_no_flipped_bit_gives_other_bytes(payload):
    frame = b"".join(frames.smallest_frame([payload[:7], payload[7:]]))
    assert decode(frame) == payload
    assert len(frame) <= PREFIX_BYTES + 40
    refused = 0
    for bit in range(8 * len(frame)):
        damaged = bytearray(frame)
        damaged[bit // 8] ^= 1 << bit % 8
        try:
            assert decode(damaged) == payload  # lz4 has a few bits that mean nothing
        except ShuffledError:
            refused += 1
    assert refused > 7.5 * len(frame)


def test_a_compressed_chunk_that_is_shorter_than_it_claims_is_refused():
    packed = lz4.block.compress(bytes(100), store_size=False)
    prefix = Prefix(Kind.LZ4_CHUNK, len(packed), 200, frames.checksum([bytes(100)]))
    with pytest.raises(CorruptionError):
        decode(prefix.pack() + packed)


@dataclass(frozen=True)
class Example:
    name: str
    sizes: list[int]
    note: float | None = None


def test_a_message_may_gain_and_lack_optional_fields():
    packed = messages.pack({"name": "\udc80", "sizes": [1], "later": True})
    assert messages.unpack(Example, packed) == Example("\udc80", [1])


@pytest.mark.parametrize(
    "value", [[], {"name": "x"}, {"name": 1, "sizes": []}, {"name": "x", "sizes": [True]}]
)
def test_a_message_of_the_wrong_shape_is_refused(value):
    with pytest.raises(ProtocolError):
        messages.unpack(Example, messages.pack(value))


@given(st.binary(max_size=40) | st.just(b"\x91" * 5000))
def test_garbage_is_no_message(data):
    with pytest.raises(ProtocolError):
        messages.unpack(Example, data)


def test_a_proof_holds_for_one_token_one_direction_and_one_connection():
    hello = handshake.hello("node", "secret")
    answer = handshake.challenge(hello, "secret")
    proofs = handshake.Proofs.of(hello, answer, "secret")
    handshake.check(handshake.Proofs.of(hello, answer, "secret").dialler, proofs.dialler)
    for wrong in (
        handshake.Proofs.of(hello, answer, "other").dialler,
        handshake.Proofs.of(hello, handshake.challenge(hello, "secret"), "secret").dialler,
        proofs.listener,
    ):
        with pytest.raises(AuthError):
            handshake.check(wrong, proofs.dialler)


def test_another_protocol_version_is_named():
    with pytest.raises(ProtocolError, match="version 1 and the caller 2"):
        handshake.challenge(handshake.Hello(2, "node", bytes(16), False), None)


@pytest.mark.parametrize(
    ("link_s", "ratio", "compresses"),
    [(0.008, 2, True), (0.008, 1, False), (0.0004, 2, False)],
    ids=["slow link", "slow link and noise", "fast link"],
)
def test_auto_compresses_only_where_that_is_faster(link_s, ratio, compresses):
    governor, tried = Governor(), 0
    for _ in range(320):
        if governor.should_try:
            tried += 1
            governor.record(MIB, MIB // ratio, 0.002, max(0.0001, link_s / ratio - 0.002))
        else:
            governor.record(MIB, MIB, None, link_s)
    assert tried > 300 if compresses else tried < 40
