"""The handshake: list features, and prove the token both ways without sending it. No I/O.

The initiator proves first, so whoever connects gets nothing to guess the token against.
"""

import hmac
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from shuffled.base.environment import MAX_TOKENS, token_lines
from shuffled.base.errors import AuthError, ProtocolError
from shuffled.protocol.codec import message
from shuffled.protocol.features import Capabilities

MAX_HANDSHAKE_BYTES = 512
HANDSHAKE_S = 10.0  # for a new connection to prove the token


PROTOCOL_VERSION = 1
_NONCE_BYTES = 16
_HINT = "give both the same one, with SHUFFLED_TOKEN, --token-file or token="

Service = Literal["registry", "node", "relay", "tunnel"]
Tokens = Sequence[str | None]  # that a process accepts, and that it tries in turn


def split_tokens(text: str) -> list[str]:
    """Each line is a token. Release 0.1.0 takes all for one, so that is accepted too."""
    lines = token_lines(text)
    return [*lines, text] if "\n" in text and len(lines) <= MAX_TOKENS else [text]


@message
class Hello:
    version: int
    service: Service
    nonce: bytes
    has_token: bool
    capabilities: Capabilities = Capabilities()


def hello(service: Service, token: str | None) -> Hello:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return Hello(PROTOCOL_VERSION, service, nonce, token is not None, Capabilities.own())


def challenge(theirs: Hello, token: str | None) -> Hello:
    """The listener's answer to an initiator's hello."""
    if theirs.version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"it speaks protocol version {PROTOCOL_VERSION} and the caller {theirs.version}: "
            "install the same release of shuffled on both"
        )
    if token is not None and not theirs.has_token:
        raise AuthError(f"it needs a token and the caller has none: {_HINT}")
    if token is None and theirs.has_token:
        raise AuthError(f"it has no token, so it cannot prove the caller's: {_HINT}")
    return hello(theirs.service, token)


@dataclass(frozen=True)
class Proofs:
    """What each side must show, for one pair of nonces."""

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
    """Which of the proofs was shown."""
    for number, expected in enumerate(accepted):
        if hmac.compare_digest(shown, expected):
            return number
    raise AuthError(f"the two sides have different tokens: {_HINT}")
