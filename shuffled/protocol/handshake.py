"""The handshake: compare protocols, and prove the token both ways without sending it. No I/O.

The initiator proves first, so whoever connects gets nothing to guess the token against.
"""

import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shuffled.base.environment import MAX_TOKENS, token_lines
from shuffled.base.errors import AuthError, ProtocolError, ShuffledError, VersionError, code_of
from shuffled.base.version import VERSION
from shuffled.protocol.codec import Answer, Struct, parse

MAX_HANDSHAKE_BYTES = 512
HANDSHAKE_S = 10.0  # for a new connection to prove the token


PROTOCOL_VERSION = 2
_NONCE_BYTES = 16
_RELEASE_CHARS = 32  # that a message shows of the peer's release
_UPGRADE = (
    "install the same release on both. A cluster keeps its data if you follow the upgrade steps in "
    "the changelog: drain each node and turn on --persist under the earlier release, stop "
    "everything, and start the later one"
)
_HINT = "give both the same one, with SHUFFLED_TOKEN, --token-file or token="

Service = Literal["registry", "node", "relay", "tunnel"]
Tokens = Sequence[str | None]  # that a process accepts, and that it tries in turn


def split_tokens(text: str) -> list[str]:
    """Return the one or two tokens in a text. A text of more lines is one token."""
    lines = token_lines(text)
    return lines if 0 < len(lines) <= MAX_TOKENS else [text]


class PeerVersion(Struct):
    """These are the two fields that every release can read from the first message of any other.

    Under protocol 1, a hello had no release, and a refusal had neither field.
    """

    version: int = 1
    release: str = "0.2.0 or earlier"


class Hello(Struct):
    """This is the first message of each side, which has the nonce that the other side must sign."""

    version: int
    release: str
    service: Service
    nonce: bytes
    has_token: bool


class Refusal(Struct):
    """This is a listener's answer to a hello of another protocol. It is also a valid `Answer`."""

    version: int
    release: str
    error: str
    body: str
    number: int = 0

    @classmethod
    def of(cls, error: ShuffledError) -> "Refusal":
        return cls(PROTOCOL_VERSION, VERSION, code_of(error), str(error))


def hello(service: Service, token: str | None) -> Hello:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return Hello(PROTOCOL_VERSION, VERSION, service, nonce, token is not None)


def read_hello(received: object) -> Hello:
    """Return the initiator's hello, or raise `VersionError` if it is of another protocol."""
    if (theirs := parse(PeerVersion, received)).version != PROTOCOL_VERSION:
        raise _mismatch(listener=PeerVersion(PROTOCOL_VERSION, VERSION), caller=theirs)
    return parse(Hello, received)


def read_challenge(received: object) -> Hello:
    """Return the listener's hello, or raise the error that it has sent instead."""
    try:
        return parse(Answer, received).result(Hello)
    except ProtocolError:
        if (theirs := parse(PeerVersion, received)).version == PROTOCOL_VERSION:
            raise
        raise _mismatch(listener=theirs, caller=PeerVersion(PROTOCOL_VERSION, VERSION)) from None


def _mismatch(listener: PeerVersion, caller: PeerVersion) -> VersionError:
    daemon, other = (
        f"shuffled {side.release[:_RELEASE_CHARS]} (protocol {side.version})"
        for side in (listener, caller)
    )
    return VersionError(f"the daemon runs {daemon} and the caller {other}: {_UPGRADE}")


def challenge(theirs: Hello, token: str | None) -> Hello:
    """Return the listener's answer to an initiator's hello."""
    if token is not None and not theirs.has_token:
        raise AuthError(f"it needs a token and the caller has none: {_HINT}")
    if token is None and theirs.has_token:
        raise AuthError(f"it has no token, so it cannot prove the caller's: {_HINT}")
    return hello(theirs.service, token)


@dataclass(frozen=True)
class Proofs:
    """These are the proofs that the two sides must show for one pair of nonces."""

    initiator: bytes
    listener: bytes

    @classmethod
    def of(cls, initiator: Hello, listener: Hello, token: str | None) -> "Proofs":
        if not len(initiator.nonce) == len(listener.nonce) == _NONCE_BYTES:
            raise ProtocolError(f"a nonce must have {_NONCE_BYTES} bytes")
        key = (token or "").encode(errors="surrogatepass")
        transcript = initiator.nonce + listener.nonce + initiator.service.encode()
        return cls(
            hmac.digest(key, b"shuffled dialler" + transcript, "sha256"),
            hmac.digest(key, b"shuffled listener" + transcript, "sha256"),
        )


def check(shown: bytes, *accepted: bytes) -> int:
    """Return the index of the proof that was shown."""
    for number, expected in enumerate(accepted):
        if hmac.compare_digest(shown, expected):
            return number
    raise AuthError(f"the two sides have different tokens: {_HINT}")
