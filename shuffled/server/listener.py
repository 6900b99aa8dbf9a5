"""The one port: accepts, tells frames, HTTP and TLS apart by the first byte, and admits."""

import asyncio
import contextlib
import importlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from shuffled.base.address import Address
from shuffled.base.deadline import MAX_PEER_TIMEOUT_S, TICK_S
from shuffled.base.errors import AuthError, LinkError, ShuffledError, StandbyError
from shuffled.base.tasks import Background, in_thread
from shuffled.base.watched import Watched
from shuffled.net import tls
from shuffled.net.byte_stream import ByteStream, readable
from shuffled.net.connection import MAX_UNAUTHENTICATED, Connection
from shuffled.net.tls_stream import TlsStream
from shuffled.protocol import frames
from shuffled.protocol.handshake import HANDSHAKE_S, Service
from shuffled.server.components import Components
from shuffled.server.gate import Gate

if TYPE_CHECKING:
    from shuffled.server.web.app import Web

log = logging.getLogger("shuffled")

MAX_CONNECTIONS = 8192


Handler = Callable[[Connection], Awaitable[None]]


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        sock = socket.create_server(
            address,
            family=family,
            backlog=MAX_UNAUTHENTICATED,
            dualstack_ipv6=address.host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        reason = getattr(error.__context__ or error, "strerror", error)  # without the address again
        raise ShuffledError(f"cannot listen on {address}: {reason}; try another --listen") from None
    return sock


class Listener:
    """The listener accepts connections, and hands each to its service once it is admitted."""

    def __init__(
        self,
        sock: socket.socket,
        gate: Gate,
        certified: Watched[tls.ListenerTls] | None,
        services: Mapping[Service, Handler],
        components: Callable[[], Components] | None,
        place: str = "",
    ) -> None:
        """Without `components`, there is no HTTP. Callers sign the `place` with their key."""
        self._sock = sock
        self._gate = gate
        self._place = place
        self._tls = certified
        self._services = services
        self._components = components
        self._connections = Background()
        self._unauthenticated: dict[asyncio.Task[None], None] = {}  # oldest first
        self._web: Web | None = None
        self._web_lock = asyncio.Lock()

    async def run(self) -> None:
        try:
            while True:
                await readable(self._sock)
                await self._accept()
        finally:
            await self._connections.close()
            if self._web is not None:
                await self._web.close()

    async def _accept(self) -> None:
        try:
            sock, _ = self._sock.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            log.warning("cannot accept a connection: %s", error)
            self._evict_unauthenticated()
            await asyncio.sleep(TICK_S)
            return
        is_full = len(self._connections) >= MAX_CONNECTIONS
        if is_full and not self._unauthenticated:
            sock.close()
            return
        if is_full or len(self._unauthenticated) >= MAX_UNAUTHENTICATED:
            self._evict_unauthenticated()
        task = self._connections.start(self._serve(sock))
        self._unauthenticated[task] = None
        task.add_done_callback(lambda _: self._unauthenticated.pop(task, None))
        task.add_done_callback(lambda _: sock.close())  # even if it was cancelled before it began

    def _evict_unauthenticated(self) -> None:
        """The oldest goes, so that idle connections cannot lock out one that means business."""
        if oldest := next(iter(self._unauthenticated), None):
            del self._unauthenticated[oldest]
            oldest.cancel()

    async def _serve(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        with contextlib.suppress(OSError, LinkError):
            async with asyncio.timeout(HANDSHAKE_S) as unproved:
                await readable(sock)
                first = (arrived := sock.recv(4096, socket.MSG_PEEK))[:1]
                if not (first.isalpha() or first in (tls.FIRST_BYTE, bytes([frames.MAGIC]))):
                    return
                context = self._tls.get().context if self._tls and first == tls.FIRST_BYTE else None
                stream = await _take_over(sock, context, tls.OFFER in arrived)
                if isinstance(stream, TlsStream):
                    is_http = False
                elif stream.tls:
                    is_http = stream.tls.selected_alpn_protocol() != tls.PROTOCOL_NAME
                else:
                    is_http = first.isalpha()
                async with (connection := Connection(stream)).serving():
                    with self._gate.watching(stream):
                        if is_http:
                            await self._serve_http(stream, unproved)
                        else:
                            await self._serve_frames(connection, unproved)

    async def _serve_frames(self, connection: Connection, unproved: asyncio.Timeout) -> None:
        hello = await connection.receive_hello()
        if self._tls and not connection.stream.tls:
            raise AuthError(
                "it needs TLS: pass the cluster's CA as --tls-ca or tls_ca=, and give a node its "
                "certificate and key too"
            )
        if self._components and self._components().is_standby:
            raise StandbyError("it stands by, or cannot reach its database")
        service = await self._gate.admit(connection, hello, self._services, self._place)
        unproved.reschedule(None)
        self._unauthenticated.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        await self._services[service](connection)

    async def _serve_http(self, stream: ByteStream, deadline: asyncio.Timeout) -> None:
        if self._components is None:
            return
        task = asyncio.current_task()

        def renew() -> None:
            if stream.is_open and not deadline.expired():
                self._unauthenticated.pop(task, None)  # type: ignore[arg-type]
                deadline.reschedule(asyncio.get_running_loop().time() + MAX_PEER_TIMEOUT_S)

        async with self._web_lock:
            if self._web is None:
                module = await in_thread(importlib.import_module, "shuffled.server.web.app")
                await (web := module.Web(self._components())).start()
                self._web = web
        assert self._web is not None
        if stream.is_open:
            await self._web.serve(stream, renew)


async def _take_over(
    sock: socket.socket, context: ssl.SSLContext | None, offers_frames: bool
) -> ByteStream:
    """Whatever may be HTTP gets the TLS of the event loop, as aiohttp needs its transport."""
    accept = asyncio.get_running_loop().connect_accepted_socket
    if context and offers_frames:
        _, secured = await accept(TlsStream, sock)
        await secured.shake_hands(context, None, HANDSHAKE_S)
        return secured
    stream = ByteStream()  # not taken from the result, where uvloop puts its own TLS layer
    await accept(lambda: stream, sock, ssl=context)
    return stream
