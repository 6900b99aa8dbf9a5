"""A connection: messages and chunks over a stream, after the handshake."""

import asyncio
import contextlib
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar, cast

from shuffled import config
from shuffled.config import Address, Compression
from shuffled.errors import AuthError, LimitError, LinkError, ProtocolError, ShuffledError
from shuffled.tasks import in_thread
from shuffled.wire import frames, handshake, messages, tls
from shuffled.wire.frames import Buffer, Kind, Prefix
from shuffled.wire.governor import Governor
from shuffled.wire.handshake import Hello, Proofs, Service
from shuffled.wire.messages import Answer, Call, Reply, Request
from shuffled.wire.stream import Stream
from shuffled.wire.tls import Credentials

log = logging.getLogger("shuffled")

T = TypeVar("T")


@dataclass
class Counters:
    """Bytes of data before compression and on the wire, and attempts made again."""

    bytes_sent: int = 0
    wire_bytes_sent: int = 0
    bytes_received: int = 0
    wire_bytes_received: int = 0
    retries: int = 0


class Connection:
    def __init__(self, stream: Stream, counters: Counters | None = None) -> None:
        self.stream = stream
        self.patience_s = config.MAX_PATIENCE_S
        self.relayed = False
        self.counters = counters or Counters()
        self._governor = None if stream.peer.is_loopback else Governor()
        self._held_back: list[Buffer] = []
        self._prefix = memoryview(bytearray(frames.PREFIX_BYTES))

    @classmethod
    async def dial(
        cls,
        address: Address,
        service: Service,
        credentials: Credentials,
        patience_s: float,
        counters: Counters | None = None,
    ) -> Self:
        loop, context = asyncio.get_running_loop(), credentials.tls_context()
        try:
            async with asyncio.timeout(patience_s):
                _, stream = await loop.create_connection(Stream, *address, ssl=context)
        except TimeoutError:
            raise LinkError(f"no answer to a dial for {patience_s:.3g} s") from None
        except ssl.SSLError as error:
            raise tls.explain(error) from error
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            raise LinkError(os.strerror(number) if number > 0 else repr(error)) from error
        self = cls(stream, counters)
        self.patience_s = patience_s
        await self.introduce(service, credentials.token)
        return self

    async def introduce(self, service: Service, token: str | None) -> None:
        """The dialler's side of the handshake."""
        with self.exchange():
            await self.send(mine := handshake.hello(service, token))
            proofs = Proofs.of(mine, await self.answer(Hello, config.MAX_HANDSHAKE_BYTES), token)
            await self.send(proofs.dialler)
            handshake.check(await self.answer(bytes, config.MAX_HANDSHAKE_BYTES), proofs.listener)

    def note_relayed(self) -> None:
        """The peer's address says nothing of the link's speed: it may be a port-forward."""
        self.relayed = True
        self._governor = Governor()

    async def admit(self, services: Collection[Service], token: str | None) -> Service:
        """The listener's side of the handshake. Returns the service that the dialler wants."""
        theirs = await self.receive(Hello, config.MAX_HANDSHAKE_BYTES)
        mine = handshake.challenge(theirs, token)
        proofs = Proofs.of(theirs, mine, token)
        await self.send(Answer(0, mine))
        handshake.check(await self.receive(bytes, config.MAX_HANDSHAKE_BYTES), proofs.dialler)
        if theirs.service not in services:
            raise ProtocolError(f"it runs no {theirs.service}: check the address")
        await self.send(Answer(0, proofs.listener))
        return theirs.service

    def close(self, reason: str = "the connection was closed") -> None:
        self.stream.close(reason)

    @contextlib.contextmanager
    def exchange(self) -> Iterator[None]:
        """Close the connection if this is left half way, when nobody knows what comes next."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Close the connection in the end. If an error ends it, tell the peer which."""
        try:
            yield
        except ShuffledError as error:
            if isinstance(error, AuthError):
                log.warning("refused %s: %s", self.stream.peer.host, error)
            self.patience_s = config.MIN_PATIENCE_S
            with contextlib.suppress(LinkError):
                await self.send(Answer.failure(error))
        finally:
            self.close()

    async def send(self, message: object, limit_bytes: int = config.MAX_REPLY_BYTES) -> None:
        await self.stream.write(_message_frame(message, limit_bytes), self.patience_s)

    async def request(self, request: Request[Reply], number: int = 0) -> None:
        await self.send(Call.of(request, number), config.MAX_REQUEST_BYTES)

    def request_with_chunk(self, request: Request[Reply]) -> None:
        """Hold a request back until the next chunk, so that the peer is woken once for both."""
        self._held_back = _message_frame(Call.of(request), config.MAX_REQUEST_BYTES)

    async def receive(self, kind: type[T], limit_bytes: int, *, idle: bool = False) -> T:
        """The next message. With `idle`, the peer may take any time to begin it."""
        prefix = await self._next_prefix(None if idle else self.patience_s)
        if prefix.kind != Kind.MESSAGE:
            raise LinkError("a chunk came in place of a message")
        return await self._message(prefix, kind, limit_bytes)

    async def call(self, request: Request[Reply]) -> Reply:
        await self.request(request)
        return cast(Reply, await self.answer(request.reply_type))

    async def next_answer(self) -> Answer:
        return await self.receive(Answer, config.MAX_REQUEST_BYTES)

    async def answer(self, kind: type[T], limit_bytes: int = config.MAX_REQUEST_BYTES) -> T:
        return (await self.receive(Answer, limit_bytes)).result(kind)

    async def _next_prefix(self, patience_s: float | None) -> Prefix:
        await self.stream.read_into([self._prefix], patience_s)
        return Prefix.unpack(self._prefix)

    async def _message(self, prefix: Prefix, kind: type[T], limit_bytes: int) -> T:
        _check_size(prefix.wire_bytes, limit_bytes)
        payload = memoryview(bytearray(prefix.wire_bytes))
        await self.stream.read_into([payload], self.patience_s)
        prefix.verify([payload])
        return messages.unpack(kind, payload)

    async def send_chunk(self, views: Sequence[Buffer], compression: Compression) -> None:
        if len(views) > config.MAX_SEND_VIEWS:
            views = [b"".join(views)]
        governor = self._governor if compression == "auto" else None
        began = time.perf_counter()
        if compression == "lz4" or (governor and governor.should_try):
            frame = await in_thread(frames.smallest_frame, views)
            lz4_s = time.perf_counter() - began
        else:
            frame, lz4_s = frames.plain_frame(Kind.CHUNK, views), None
        held_back, self._held_back = self._held_back, []
        await self.stream.write([*held_back, *frame], self.patience_s)
        raw_bytes, wire_bytes = sum(map(len, views)), sum(map(len, frame))
        self.counters.bytes_sent += raw_bytes
        self.counters.wire_bytes_sent += wire_bytes
        if governor:
            send_s = time.perf_counter() - began - (lz4_s or 0)
            governor.record(raw_bytes, lz4_s, send_s)

    async def receive_chunk(self, views: Sequence[memoryview]) -> None:
        """Fill `views` with the next chunk, verified. An error sent in its place is raised."""
        prefix = await self._next_prefix(self.patience_s)
        if prefix.kind == Kind.MESSAGE:
            (await self._message(prefix, Answer, config.MAX_REQUEST_BYTES)).result(type(None))
            raise LinkError("the data ended early")
        if prefix.raw_bytes != (size := sum(map(len, views))):
            raise LinkError(f"a chunk of {prefix.raw_bytes} bytes came in place of one of {size}")
        if prefix.kind == Kind.CHUNK:
            await self.stream.read_into(views, self.patience_s)
            prefix.verify(views)
        else:
            packed = memoryview(bytearray(prefix.wire_bytes))
            await self.stream.read_into([packed], self.patience_s)
            await in_thread(frames.expand, prefix, packed, views)
        self.counters.bytes_received += size
        self.counters.wire_bytes_received += frames.PREFIX_BYTES + prefix.wire_bytes


def _message_frame(message: object, limit_bytes: int) -> list[Buffer]:
    payload = messages.pack(message)
    _check_size(len(payload), limit_bytes)
    return frames.plain_frame(Kind.MESSAGE, [payload])


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise LimitError(f"a message has {size_bytes} bytes, and the limit is {limit_bytes}")
