"""TLS, and what a dialler needs to be let in.

A certificate is checked against the cluster's CA and not against a name, since nobody knows a pod's
IP beforehand. So the CA must sign nothing but this cluster's certificates.
"""

import contextlib
import functools
import ssl
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from shuffled.config import FilePath, TlsFiles
from shuffled.errors import AuthError, LinkError, ShuffledError

FIRST_BYTE = b"\x16"
PROTOCOL_NAME = "shuffled"  # under ALPN. Whoever does not ask for it gets HTTP.


@dataclass(frozen=True)
class Credentials:
    token: str | None = field(repr=False)
    ca_pem: str | None = field(default=None, repr=False)  # not a path, which a copy might lack

    @classmethod
    def load(cls, token: str | None, tls_ca: FilePath | None) -> Self:
        if tls_ca is None:
            return cls(token)
        with _reading(f"--tls-ca {tls_ca}"):
            self = cls(token, Path(tls_ca).read_text("ascii", "ignore") or "empty")
            self.tls_context()
        return self

    def tls_context(self) -> ssl.SSLContext | None:
        return None if self.ca_pem is None else _dialling_context(self.ca_pem)


@functools.lru_cache(maxsize=8)
def _dialling_context(ca_pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(cadata=ca_pem)
    context.set_alpn_protocols([PROTOCOL_NAME])
    return context


def listening_context(files: TlsFiles, credentials: Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with _reading(f"--tls-cert {files.cert} with --tls-key {files.key}"):
        context.load_cert_chain(files.cert, files.key, password="")  # never prompt for one
    context.set_alpn_protocols([PROTOCOL_NAME, "http/1.1"])
    with _reading(f"--tls-cert {files.cert} with --tls-ca {files.ca}"):
        _shake_hands(_dialling_context(credentials.ca_pem or ""), context)
    return context


def _shake_hands(dialler: ssl.SSLContext, listener: ssl.SSLContext) -> None:
    """In memory. A node never dials itself, so it would not notice that nobody trusts it."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = dialler.wrap_bio(back, there), listener.wrap_bio(there, back, server_side=True)
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()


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
    """Why a dial failed in the TLS handshake."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return AuthError(
            f"its certificate is not trusted ({error.verify_message}): "
            "--tls-ca or tls_ca= must be the CA that signed its --tls-cert"
        )
    if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return AuthError("it does not speak TLS: give it --tls-cert, or leave out --tls-ca here")
    return LinkError(f"the TLS handshake failed: {error.reason or error}")
