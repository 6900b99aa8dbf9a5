"""A stream under TLS whose state is its own, and not the event loop's, so that it can be lent."""

import contextlib
import ssl
from collections.abc import Iterator, Sequence
from typing import Self, cast

import numpy as np

from shuffled.base.errors import LinkError
from shuffled.base.units import KIB
from shuffled.net.blocking_socket import FileRange
from shuffled.net.byte_stream import CLOSED_BY_PEER, ByteStream
from shuffled.protocol.frames import Buffer

_STEP_BYTES = 256 * KIB  # OpenSSL keeps a buffer of the largest step for each direction.
_RECORD_BYTES = 17 * KIB  # at most, on the wire


class TlsStream(ByteStream):
    """This class encrypts what its base class sends, and decrypts what that receives."""

    tls: ssl.SSLObject

    def __init__(self) -> None:
        super().__init__()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()

    async def shake_hands(self, context: ssl.SSLContext, host: str | None, limit_s: float) -> None:
        """The listener's side has no `host`. A refusal is an `SSLError`."""
        try:
            self.tls = context.wrap_bio(self._incoming, self._outgoing, host is None, host)
            while True:
                try:
                    return self.tls.do_handshake()
                except ssl.SSLWantReadError:
                    pass
                finally:
                    if self._outgoing.pending:
                        await super().write([self._outgoing.read()], limit_s)
                await self._take_in(0, limit_s)
        except BaseException:
            self.close()
            raise

    def _twin(self) -> Self:
        twin = super()._twin()
        twin.tls, twin._incoming, twin._outgoing = self.tls, self._incoming, self._outgoing
        return twin

    async def read_into(self, views: Sequence[memoryview], peer_timeout_s: float | None) -> None:
        left_bytes = sum(map(len, views))
        for view in views:
            left_bytes -= len(view)
            while view := view[self._decrypt(view) :]:
                await self._take_in(len(view) + left_bytes, peer_timeout_s)

    def take(self, size_bytes: int) -> bytes | None:
        return self.tls.read(size_bytes) if 0 < size_bytes <= self.tls.pending() else None

    async def wait_for_data(self, peer_timeout_s: float | None = None) -> None:
        if not (self.tls.pending() or self._incoming.pending):
            await self._take_in(0, peer_timeout_s)

    async def read_some(self, view: memoryview) -> int:
        left = view[(size_bytes := self._decrypt(view)) :]
        if left:
            self._incoming.write(left[: await super().read_some(left[:_STEP_BYTES])])
        return size_bytes + self._decrypt(left)

    async def _take_in(self, wanted_bytes: int, peer_timeout_s: float | None) -> None:
        """Receive more records. All but one record's worth of the wanted bytes are yet to come."""
        if wanted_bytes < 2 * _RECORD_BYTES:
            await super().wait_for_data(peer_timeout_s)
            self._incoming.write(super().take(self._staged_to - self._staged_from) or b"")
            return
        step = np.empty(min(wanted_bytes - _RECORD_BYTES, _STEP_BYTES), np.uint8).data
        await super().read_into([step], peer_timeout_s)
        self._incoming.write(step)

    def _decrypt(self, view: memoryview) -> int:
        """Fill as much of a view as has arrived, and return the number of bytes."""
        done_bytes, read = 0, self.tls.read
        with self._closing_on_errors(), contextlib.suppress(ssl.SSLWantReadError):
            while left_bytes := len(view) - done_bytes:
                if not (size_bytes := cast(int, read(left_bytes, view[done_bytes:]))):
                    raise ssl.SSLZeroReturnError
                done_bytes += size_bytes
        return done_bytes

    async def write(self, buffers: Sequence[Buffer | FileRange], peer_timeout_s: float) -> None:
        """All is encrypted before any wait, so that the records of two writers never mix."""
        records = []
        with self._closing_on_errors():
            for step in _steps(cast(Sequence[Buffer], buffers)):
                while step := step[self.tls.write(step) :]:
                    pass
                records.append(self._outgoing.read())
        await super().write(records, peer_timeout_s)

    @contextlib.contextmanager
    def _closing_on_errors(self) -> Iterator[None]:
        try:
            yield
        except ssl.SSLError as error:
            is_end = isinstance(error, ssl.SSLZeroReturnError)
            self.close(CLOSED_BY_PEER if is_end else f"the connection broke ({error})")
            raise LinkError(self.failure) from None


def _steps(buffers: Sequence[Buffer]) -> Iterator[memoryview]:
    """Short buffers are joined, since each step ends a record."""
    short: list[Buffer] = []
    for buffer in buffers:
        if len(buffer) < _RECORD_BYTES:
            short.append(buffer)
            continue
        if short:
            yield memoryview(b"".join(short))
            short = []
        view = memoryview(buffer)
        yield from (view[at : at + _STEP_BYTES] for at in range(0, len(view), _STEP_BYTES))
    if short:
        yield memoryview(b"".join(short))
