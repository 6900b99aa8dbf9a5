"""The one port: accepts, tells frames, HTTP and TLS apart by the first byte, and admits."""

import asyncio
import contextlib
import importlib
import logging
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING

from shuffled import config
from shuffled.config import Address
from shuffled.errors import AuthError, ShuffledError
from shuffled.server.parts import Parts
from shuffled.tasks import Background, in_thread
from shuffled.wire import frames, tls
from shuffled.wire.connection import Connection
from shuffled.wire.handshake import Hello, Service
from shuffled.wire.stream import Stream

if TYPE_CHECKING:
    from shuffled.server.web.app import Web

log = logging.getLogger("shuffled")

Handler = Callable[[Connection], Awaitable[None]]


def bind(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        sock = socket.create_server(
            address,
            family=family,
            backlog=config.MAX_STRANGERS,
            dualstack_ipv6=address.host == "::" and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]
        raise ShuffledError(f"cannot listen on {address}: {reason}; try another --listen") from None
    return sock


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        token: str | None,
        tls_context: ssl.SSLContext | None,
        services: Mapping[Service, Handler],
        parts: Callable[[], Parts],
    ) -> None:
        self._sock = sock
        self._token = token
        self._tls = tls_context
        self._services = services
        self._parts = parts
        self._connections = Background()
        self._strangers: dict[asyncio.Task[None], None] = {}  # oldest first
        self._web: Web | None = None
        self._web_lock = asyncio.Lock()

    async def run(self) -> None:
        try:
            while True:
                await _readable(self._sock)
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
            self._evict_stranger()
            await asyncio.sleep(config.TICK_S)
            return
        is_full = len(self._connections) >= config.MAX_CONNECTIONS
        if is_full and not self._strangers:
            sock.close()
            return
        if is_full or len(self._strangers) >= config.MAX_STRANGERS:
            self._evict_stranger()
        task = self._connections.start(self._serve(sock))
        self._strangers[task] = None
        task.add_done_callback(lambda _: self._strangers.pop(task, None))
        task.add_done_callback(lambda _: sock.close())  # even if it was cancelled before it began

    def _evict_stranger(self) -> None:
        """The oldest goes, so that idle connections cannot lock out one that means business."""
        if oldest := next(iter(self._strangers), None):
            del self._strangers[oldest]
            oldest.cancel()

    async def _serve(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        with contextlib.suppress(OSError):
            async with asyncio.timeout(config.HANDSHAKE_S) as unproved:
                await _readable(sock)
                first = sock.recv(1, socket.MSG_PEEK)
                if not (first.isalpha() or first in (tls.FIRST_BYTE, bytes([frames.MAGIC]))):
                    return
                context = self._tls if first == tls.FIRST_BYTE else None
                stream = await _take_over(sock, context)
                if stream.tls:
                    is_http = stream.tls.selected_alpn_protocol() != tls.PROTOCOL_NAME
                else:
                    is_http = first.isalpha()
                async with (connection := Connection(stream)).serving():
                    if is_http:
                        await self._serve_http(stream, unproved)
                    else:
                        await self._serve_frames(connection, unproved)

    async def _serve_frames(self, connection: Connection, unproved: asyncio.Timeout) -> None:
        if self._tls and not connection.stream.tls:
            await connection.receive(Hello, config.MAX_HANDSHAKE_BYTES)
            raise AuthError("it needs TLS: pass the cluster's CA as --tls-ca or tls_ca=")
        service = await connection.admit(self._services, self._token)
        unproved.reschedule(None)
        self._strangers.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        await self._services[service](connection)

    async def _serve_http(self, stream: Stream, deadline: asyncio.Timeout) -> None:
        task = asyncio.current_task()

        def renew() -> None:
            if stream.is_open and not deadline.expired():
                self._strangers.pop(task, None)  # type: ignore[arg-type]
                deadline.reschedule(asyncio.get_running_loop().time() + config.MAX_PATIENCE_S)

        async with self._web_lock:
            if self._web is None:
                module = await in_thread(importlib.import_module, "shuffled.server.web.app")
                await (web := module.Web(self._parts())).start()
                self._web = web
        assert self._web is not None
        if stream.is_open:
            await self._web.serve(stream, renew)


async def _take_over(sock: socket.socket, context: ssl.SSLContext | None) -> Stream:
    stream = Stream()  # not taken from the result, where uvloop puts its own TLS layer
    await asyncio.get_running_loop().connect_accepted_socket(lambda: stream, sock, ssl=context)
    return stream


async def _readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor := sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
