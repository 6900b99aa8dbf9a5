"""A connection: messages and chunks over a stream, after the handshake."""

import asyncio
import contextlib
import functools
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar, cast

from shuffled.base.address import Address
from shuffled.base.deadline import MAX_PEER_TIMEOUT_S, MIN_PEER_TIMEOUT_S, REPORT_EVERY_S
from shuffled.base.errors import (
    AuthError,
    LimitError,
    LinkError,
    ShuffledError,
    VersionError,
)
from shuffled.base.tasks import in_thread, run_now, to_the_end, write_in_thread
from shuffled.base.units import MIB
from shuffled.net import names, tls
from shuffled.net.blocking_socket import FileRange
from shuffled.net.byte_stream import ByteStream
from shuffled.net.compression import AdaptiveCompression
from shuffled.net.credentials import Credentials
from shuffled.net.tls_stream import TlsStream
from shuffled.protocol import codec, frames, handshake
from shuffled.protocol.codec import MAX_REPLY_BYTES, MAX_REQUEST_BYTES, Answer, Call, Reply, Request
from shuffled.protocol.frames import PREFIX_BYTES, Buffer, Checksum, Compression, FrameKind, Prefix
from shuffled.protocol.handshake import (
    HINT,
    MAX_HANDSHAKE_BYTES,
    Admission,
    Hello,
    Refusal,
    Service,
)

log = logging.getLogger("shuffled")

BULK_BYTES = 1 * MIB  # From here on, a transfer is worth handing to a thread.
MAX_UNAUTHENTICATED = 1024  # connections that have not proved the token
CONNECT_TIMEOUT_S = 3.0
_FAST_BYTES_PER_S = 32e6
_MAX_ADMISSION_BYTES = 1 << 16  # It may hold a token.

T = TypeVar("T")


@dataclass
class Counters:
    """This class counts bytes of data, by the way that they went, and repeated attempts."""

    bytes_sent: int = 0
    wire_bytes_sent: int = 0
    bytes_received: int = 0
    wire_bytes_received: int = 0
    retries: int = 0
    shared_bytes_sent: int = 0
    shared_bytes_received: int = 0


class Connection:
    """A connection sends and receives checked frames over a byte stream, and shakes hands."""

    def __init__(self, stream: ByteStream, counters: Counters | None = None) -> None:
        self.stream = stream
        self.peer_timeout_s = MAX_PEER_TIMEOUT_S
        self.relayed = False
        self.is_fast = False  # whether the last whole chunk came quickly, plain and without TLS
        self.counters = counters or Counters()
        self._adaptive = None if stream.peer.is_loopback else AdaptiveCompression()
        self._held_back: list[Buffer] = []

    @classmethod
    async def connect(
        cls,
        address: Address,
        service: Service,
        credentials: Credentials,
        peer_timeout_s: float,
        counters: Counters | None = None,
    ) -> Self:
        self = await cls._dial(address, credentials.tls_context(), peer_timeout_s, counters)
        return await self.log_in(service, credentials)

    @classmethod
    async def _dial(
        cls,
        address: Address,
        context: ssl.SSLContext | None,
        peer_timeout_s: float,
        counters: Counters | None,
    ) -> Self:
        ips: list[str] = []
        try:
            async with asyncio.timeout(peer_timeout_s):
                ips = await names.resolve(address.host)
                stream = await _open_stream(address, ips, context, peer_timeout_s)
        except TimeoutError:
            what = "a connection attempt" if ips else f"the lookup of {address.host!r}"
            raise LinkError(f"no answer to {what} for {peer_timeout_s:.3g} s") from None
        except ssl.SSLError as error:
            raise tls.explain(error) from error
        except (OSError, UnicodeError) as error:
            number = getattr(error, "errno", None) or 0
            raise LinkError(os.strerror(number) if number > 0 else repr(error)) from error
        self = cls(stream, counters)
        self.peer_timeout_s = peer_timeout_s
        return self

    async def log_in(self, service: Service, credentials: Credentials, place: str = "") -> Self:
        """Do the initiator's side of the handshake."""
        with self.exchange():
            await self.send(mine := handshake.hello(service))
            theirs = handshake.read_challenge(await self.receive(object, MAX_HANDSHAKE_BYTES))
            keys = credentials.keys_for(theirs.has_token)
            if keys and not theirs.has_token:
                raise AuthError(
                    f"it has no token, so it cannot prove the caller's: {HINT}. A node that is to "
                    "have none needs --insecure"
                )
            transcript = handshake.Transcript(mine, theirs, place)
            await self.send(transcript.login(keys, credentials.node))
            admission = await self.answer(Admission, _MAX_ADMISSION_BYTES)
            credentials.note_admission(*(transcript.check(admission, keys) if keys else (None, {})))
        return self

    def note_relayed(self) -> None:
        """The peer's address says nothing of the link's speed: it may be a port-forward."""
        self.relayed = True
        self._adaptive = AdaptiveCompression()

    async def receive_hello(self) -> Hello:
        """Begin the listener's side of the handshake, and refuse a peer of another protocol."""
        return handshake.read_hello(await self.receive(object, MAX_HANDSHAKE_BYTES))

    def close(self, reason: str = "the connection was closed") -> None:
        self.stream.close(reason)

    async def off_loop(
        self,
        job: Callable[[Self], Coroutine[Any, Any, T]],
        size_bytes: int = BULK_BYTES,
        *,
        may_outlast: bool = False,
    ) -> T:
        """Run a job that moves so many bytes on a thread that has the socket, where it blocks.

        The job runs on the event loop if it is small, or if no thread can be had. A
        cancellation closes the connection, and waits for the job. One that a disk could stall
        `may_outlast` it, if it writes only to memory of its own.
        """
        running = size_bytes >= BULK_BYTES and self.stream.lend(lambda: run_now(job(self)))
        if not running:
            return await job(self)
        if may_outlast:
            with self.exchange():
                return await asyncio.shield(running)
        return await to_the_end(running, self.close)

    def blocking(self) -> Self | None:
        """Turn this idle connection into one for `run_now`, which one thread uses at a time.

        If that cannot be done, return None and leave the connection as it is.
        """
        if (stream := self.stream.detach()) is None:
            return None
        twin = type(self)(stream, self.counters)
        twin.peer_timeout_s = self.peer_timeout_s
        return twin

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
            if isinstance(error, AuthError | VersionError):
                _log_refusal(self.stream.peer.host, str(error), time.monotonic() // REPORT_EVERY_S)
            self.peer_timeout_s = MIN_PEER_TIMEOUT_S
            with contextlib.suppress(LinkError):
                is_mismatch = isinstance(error, VersionError)
                await self.send(Refusal.of(error) if is_mismatch else Answer.failure(error))
        finally:
            self.close()

    async def send(self, message: object, limit_bytes: int = MAX_REPLY_BYTES) -> None:
        await self.stream.write(_message_frame(message, limit_bytes), self.peer_timeout_s)

    async def request(self, request: Request[Reply], number: int = 0) -> None:
        await self.stream.write(self._request_frame(request, number), self.peer_timeout_s)

    def request_with_chunk(self, request: Request[Reply]) -> None:
        """Hold a request back until the next chunk, so that the peer is woken once for both."""
        self._held_back = self._request_frame(request, 0)

    def _request_frame(self, request: Request[Reply], number: int) -> list[Buffer]:
        return _message_frame(Call.of(request, number), MAX_REQUEST_BYTES)

    async def receive(self, kind: type[T], limit_bytes: int, *, idle: bool = False) -> T:
        """Return the next message. With `idle`, the peer may take any time to begin it."""
        peer_timeout_s = None if idle else self.peer_timeout_s
        await self.stream.wait_for_data(peer_timeout_s)
        prefix = Prefix.unpack(
            self.stream.take(PREFIX_BYTES) or await self._read(PREFIX_BYTES, peer_timeout_s)
        )
        if prefix.kind != FrameKind.MESSAGE:
            raise LinkError("a chunk came in place of a message")
        return await self._message(prefix, kind, limit_bytes)

    async def call(self, request: Request[Reply]) -> Reply:
        await self.request(request)
        return cast(Reply, await self.answer(request.reply_type))

    async def next_answer(self) -> Answer:
        return await self.receive(Answer, MAX_REQUEST_BYTES)

    async def answer(self, kind: type[T], limit_bytes: int = MAX_REQUEST_BYTES) -> T:
        return (await self.receive(Answer, limit_bytes)).result(kind)

    async def _read(self, size_bytes: int, peer_timeout_s: float | None) -> Buffer:
        data = memoryview(bytearray(size_bytes))
        await self.stream.read_into([data], peer_timeout_s)
        return data

    async def _message(self, prefix: Prefix, kind: type[T], limit_bytes: int) -> T:
        _check_size(size_bytes := prefix.wire_bytes, limit_bytes)
        payload = self.stream.take(size_bytes) or await self._read(size_bytes, self.peer_timeout_s)
        prefix.verify([payload])
        return codec.unpack(kind, payload)

    def will_compress(self, compression: Compression) -> bool:
        """Tell whether lz4 will be tried on the next chunk."""
        is_worth_it = self._adaptive is not None and self._adaptive.should_try
        return compression == "lz4" or (compression == "auto" and is_worth_it)

    async def send_chunk(
        self,
        parts: Sequence[Buffer | FileRange],
        compression: Compression,
        checksum: Checksum = frames.xxh3,
    ) -> None:
        """Ranges of files need a lent socket, no compression, and a checksum that ignores them."""
        views = cast(Sequence[Buffer], parts)
        adaptive = self._adaptive if compression == "auto" else None
        began = time.perf_counter()
        if self.will_compress(compression):
            frame = await in_thread(frames.smallest_frame, views, checksum)
            lz4_s = time.perf_counter() - began
        else:
            frame, lz4_s = frames.plain_frame(FrameKind.CHUNK, views, checksum), None
        held_back, self._held_back = self._held_back, []
        await self.stream.write([*held_back, *frame], self.peer_timeout_s)
        raw_bytes, wire_bytes = sum(map(len, views)), sum(map(len, frame))
        self.counters.bytes_sent += raw_bytes
        self.counters.wire_bytes_sent += wire_bytes
        if adaptive:
            send_s = time.perf_counter() - began - (lz4_s or 0)
            adaptive.record(raw_bytes, lz4_s, send_s)

    async def receive_chunk(
        self, views: Sequence[memoryview], checksum: Checksum = frames.xxh3
    ) -> None:
        """Fill `views` with the next chunk, verified. An error sent in its place is raised."""
        began = time.perf_counter()
        start = self.stream.take(PREFIX_BYTES) or await self._read(
            PREFIX_BYTES, self.peer_timeout_s
        )
        prefix = Prefix.unpack(start)
        if prefix.kind == FrameKind.MESSAGE:
            (await self._message(prefix, Answer, MAX_REQUEST_BYTES)).result(type(None))
            raise LinkError("the data ended early")
        if prefix.raw_bytes != (size := sum(map(len, views))):
            raise LinkError(f"a chunk of {prefix.raw_bytes} bytes came in place of one of {size}")
        if prefix.kind == FrameKind.CHUNK:
            await self.stream.read_into(views, self.peer_timeout_s)
            prefix.verify(views, checksum)
        else:
            packed = await self._read(prefix.wire_bytes, self.peer_timeout_s)
            await write_in_thread(frames.expand, prefix, packed, views, checksum)
        if size >= frames.CHUNK_BYTES:
            is_plain = prefix.kind == FrameKind.CHUNK and self.stream.tls is None
            self.is_fast = is_plain and size > _FAST_BYTES_PER_S * (time.perf_counter() - began)
        self.counters.bytes_received += size
        self.counters.wire_bytes_received += PREFIX_BYTES + prefix.wire_bytes


@functools.lru_cache(256)
def _log_refusal(host: str, reason: str, period: float) -> None:
    """Log each only once in a period, since a refused process tries again every second."""
    log.warning("refused %s: %s", host, reason)


async def _open_stream(
    address: Address, ips: list[str], context: ssl.SSLContext | None, timeout_s: float
) -> ByteStream:
    """Try the addresses of a name in turn. Each has its share of the time."""

    async def connect(ip: str) -> ByteStream:
        create = asyncio.get_running_loop().create_connection
        if context is None:
            return (await create(ByteStream, ip, address.port))[1]
        _, stream = await create(TlsStream, ip, address.port)
        await stream.shake_hands(context, address.host, MAX_PEER_TIMEOUT_S)
        return stream

    for ip in ips[:-1]:
        try:
            async with asyncio.timeout(timeout_s / len(ips)):
                return await connect(ip)
        except ssl.SSLError:
            raise
        except (OSError, LinkError):
            continue
    return await connect(ips[-1])


def _message_frame(message: object, limit_bytes: int) -> list[Buffer]:
    payload = codec.pack(message)
    _check_size(len(payload), limit_bytes)
    return frames.plain_frame(FrameKind.MESSAGE, [payload])


def _check_size(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise LimitError(f"a message has {size_bytes} bytes, and the limit is {limit_bytes}")
