"""TLS.

A certificate is checked against the cluster's CA and not against a name, since nobody knows a pod's
IP beforehand. So the CA must sign nothing but this cluster's certificates.
"""

import contextlib
import functools
import math
import ssl
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.base.errors import AuthError, LinkError, ShuffledError

FIRST_BYTE = b"\x16"
PROTOCOL_NAME = "shuffled"  # under ALPN. Whoever does not ask for it gets HTTP.
_NAME = bytes([len(PROTOCOL_NAME)]) + PROTOCOL_NAME.encode()
# This extension of a client's first message asks for that protocol, and for no other.
OFFER = struct.pack(">3H", 16, len(_NAME) + 2, len(_NAME)) + _NAME


class TlsFiles(NamedTuple):
    """These are the paths of a daemon's certificate, its key and the cluster's CA."""

    cert: str
    key: str
    ca: str


class ListenerTls(NamedTuple):
    """This is the TLS context of a listener, with the time at which its certificate expires."""

    context: ssl.SSLContext
    expires_at: float  # in seconds since 1970


def read_ca(path: Path) -> str:
    with _reading(f"--tls-ca {path}"):
        client_context(pem := path.read_text("ascii", "ignore") or "empty")
    return pem


@functools.lru_cache(maxsize=8)
def client_context(ca_pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=ca_pem)
    context.set_alpn_protocols([PROTOCOL_NAME])
    return context


def certify(files: TlsFiles, ca_pem: Callable[[], str]) -> ListenerTls:
    """Make the context for a listener."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _reading(f"--tls-cert {files.cert} with --tls-key {files.key}"):
        context.load_cert_chain(files.cert, files.key, password="")  # never prompt for one
    context.set_alpn_protocols([PROTOCOL_NAME, "http/1.1"])
    with _reading(f"--tls-cert {files.cert} with --tls-ca {files.ca}"):
        return ListenerTls(context, expiry(_shake_hands(client_context(ca_pem()), context)))


def _shake_hands(initiator: ssl.SSLContext, listener: ssl.SSLContext) -> ssl.SSLObject:
    """Try a handshake in memory.

    A node never connects to itself, so it would not notice that nobody trusts it.
    """
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = initiator.wrap_bio(back, there), listener.wrap_bio(there, back, server_side=True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0]


def expiry(initiator: ssl.SSLObject) -> float:
    """When the peer's certificate expires, or the CA that signed it if that comes first."""
    peer: Any = initiator.getpeercert()
    signers = [ca for ca in initiator.context.get_ca_certs() if ca["subject"] == peer["issuer"]]
    return min(_end(peer), max(map(_end, signers), default=math.inf))


def _end(certificate: Any) -> float:
    return ssl.cert_time_to_seconds(certificate["notAfter"])


@contextlib.contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError as error:
        reason = getattr(error, "verify_message", None) or error.reason or "not PEM, or encrypted"
        raise ValueError(f"{what} cannot be used: {reason}") from error
    except OSError as error:
        raise ValueError(f"{what} cannot be read: {error.strerror}") from error


def explain(error: ssl.SSLError) -> ShuffledError:
    """Say why a connection failed in the TLS handshake."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return AuthError(
            f"its certificate is not trusted ({error.verify_message}): "
            "--tls-ca or tls_ca= must be the CA that signed its --tls-cert"
        )
    if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return AuthError("it does not speak TLS: give it --tls-cert, or leave out --tls-ca here")
    return LinkError(f"the TLS handshake failed: {error.reason or error}")
