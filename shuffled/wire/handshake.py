"""The handshake: agree on a version, and prove the token both ways without sending it. No I/O.

The dialler proves first, so a stranger who connects gets nothing to guess the token against.
"""

import hmac
import secrets
from dataclasses import dataclass
from typing import Literal

from shuffled.errors import AuthError, ProtocolError

PROTOCOL_VERSION = 1
_NONCE_BYTES = 16
_HINT = "give both the same one, with SHUFFLED_TOKEN, --token-file or token="

Service = Literal["registry", "node", "relay", "tunnel"]


@dataclass(frozen=True)
class Hello:
    version: int
    service: Service
    nonce: bytes
    has_token: bool


def hello(service: Service, token: str | None) -> Hello:
    return Hello(PROTOCOL_VERSION, service, secrets.token_bytes(_NONCE_BYTES), token is not None)


def challenge(theirs: Hello, token: str | None) -> Hello:
    """The listener's answer to a dialler's hello."""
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

    dialler: bytes
    listener: bytes

    @classmethod
    def of(cls, dialler: Hello, listener: Hello, token: str | None) -> "Proofs":
        if not len(dialler.nonce) == len(listener.nonce) == _NONCE_BYTES:
            raise ProtocolError(f"a nonce must have {_NONCE_BYTES} bytes")
        key = (token or "").encode(errors="surrogatepass")
        transcript = dialler.nonce + listener.nonce + dialler.service.encode()
        return cls(
            hmac.digest(key, b"shuffled dialler" + transcript, "sha256"),
            hmac.digest(key, b"shuffled listener" + transcript, "sha256"),
        )


def check(shown: bytes, expected: bytes) -> None:
    if not hmac.compare_digest(shown, expected):
        raise AuthError(f"the two sides have different tokens: {_HINT}")
