"""What a process needs to be let in, and to let others in."""

import functools
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from shuffled.base.checks import FilePath
from shuffled.base.watched import Watched
from shuffled.net import tls
from shuffled.protocol.handshake import Tokens, split_tokens


@dataclass(frozen=True)
class Credentials:
    """This class holds a process's token and the cluster's CA, and follows their files."""

    token: Watched[str] | None = field(repr=False)
    ca_pem: Watched[str] | None = field(default=None, repr=False)

    @classmethod
    def load(cls, token: Watched[str] | str | None, tls_ca: FilePath | None = None) -> Self:
        watched = Watched.constant(token) if isinstance(token, str) else token
        if tls_ca is None:
            return cls(watched)
        return cls(
            watched, Watched(functools.partial(tls.read_ca, Path(tls_ca).absolute()), tls_ca)
        )

    def tokens(self) -> Tokens:
        return split_tokens(self.token.get()) if self.token else [None]

    def tls_context(self) -> ssl.SSLContext | None:
        return tls.client_context(self.ca_pem.get()) if self.ca_pem else None
