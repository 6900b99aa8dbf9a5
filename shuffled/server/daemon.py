"""Puts a process together from its settings: the listener, the registry and the node."""

import asyncio
import contextlib
import functools
import logging
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shuffled import config
from shuffled.config import Address, ServeSettings
from shuffled.registry.journal import open_for_port
from shuffled.registry.messages import NodeInfo
from shuffled.registry.service import RegistryService
from shuffled.server import directory
from shuffled.server.listener import Handler, Listener, bind
from shuffled.server.node import Node
from shuffled.server.parts import Parts, RegistryParts
from shuffled.server.relay import Relay
from shuffled.tasks import cancel
from shuffled.wire import tls
from shuffled.wire.handshake import Service
from shuffled.wire.tls import Credentials

log = logging.getLogger("shuffled")


@dataclass(frozen=True)
class Started:
    address: Address
    node: NodeInfo | None = None
    directory: Path | None = None


@dataclass(frozen=True)
class Signals:
    stop: asyncio.Event = field(default_factory=asyncio.Event)
    drain: asyncio.Event = field(default_factory=asyncio.Event)  # and then stop


class Daemon:
    def __init__(
        self,
        settings: ServeSettings,
        token: str | None,
        *,
        private: bool,
        is_child: bool,
        descriptor: int | None = None,
    ) -> None:
        """A `private` node belongs to one client, and is the last resort for others' writes.

        The registry of a child ends with its program, and leaves no journal for the next to find.
        `descriptor` is that of a socket that already listens, for the daemon to take over.
        """
        self._settings = settings
        self._credentials = Credentials.load(token, settings.tls.ca if settings.tls else None)
        self._tls = tls.listening_context(settings.tls, self._credentials) if settings.tls else None
        self._private = private
        self._descriptor = descriptor
        self._journal_dir = None if is_child else settings.dir
        self._incarnation = secrets.token_hex(8)
        self._services: dict[Service, Handler] = {}
        self._node: Node | None = None
        self._registry: RegistryParts | None = None
        self._parts: list[asyncio.Task[None]] = []

    async def run(self, signals: Signals, announce: Callable[[Started], None]) -> None:
        """Serve until a signal comes or a part fails. `announce` is called once it is ready."""
        settings, token = self._settings, self._credentials.token
        async with contextlib.AsyncExitStack() as stack:
            if self._descriptor is None:
                sock = stack.enter_context(bind(settings.listen))
            else:
                sock = stack.enter_context(socket.socket(fileno=self._descriptor))
            sock.setblocking(False)
            address = Address(*sock.getsockname()[:2])
            if settings.join is None:
                self._add_registry(stack, address)
            listener = Listener(sock, token, self._tls, self._services, self._show)
            self._start(stack, listener.run())
            if settings.registry_only:
                announce(Started(address))
            else:
                self._add_node(stack, address, announce)
            self._start(stack, signals.stop.wait())
            self._start(stack, self._drain_on(signals.drain))
            done, _ = await asyncio.wait(self._parts, return_when=asyncio.FIRST_COMPLETED)
            for part in done:
                part.result()

    def _start(self, stack: contextlib.AsyncExitStack, part: Coroutine[Any, Any, Any]) -> None:
        self._parts.append(task := asyncio.create_task(part))
        stack.push_async_callback(cancel, [task])

    async def _drain_on(self, signal: asyncio.Event) -> None:
        await signal.wait()
        settings = self._settings
        # A registry without a journal takes all knowledge of the copies with it.
        if self._node is None or not (settings.join or self._journal_dir):
            return
        if not self._private:
            await self._node.drain(settings.grace_s, config.DRAIN_ALONE_S)
        elif self._node.membership.registry.channel:  # a program is waiting to exit
            await self._node.drain(settings.grace_s, 0)

    def _add_registry(self, stack: contextlib.AsyncExitStack, address: Address) -> None:
        journal = None
        if self._journal_dir is None:
            log.info("without --dir the registry keeps no journal: a restart empties the cluster")
        else:
            journal = open_for_port(directory.prepare(self._journal_dir), address.port)
            stack.callback(journal.close)
        registry = RegistryService(journal, self._settings.lease_s)
        relay = Relay(registry)
        self._registry = RegistryParts(registry, relay, _dialable(address))
        self._services |= {
            "registry": registry.serve,
            "relay": relay.serve_dialler,
            "tunnel": relay.serve_node,
        }
        self._start(stack, registry.run())

    def _add_node(
        self,
        stack: contextlib.AsyncExitStack,
        address: Address,
        announce: Callable[[Started], None],
    ) -> None:
        settings = self._settings
        parent = directory.prepare(settings.dir)
        own = stack.enter_context(directory.own_directory(parent, self._incarnation))
        registry = settings.join or _dialable(address)
        describe = functools.partial(self._describe, address)
        node = Node(self._incarnation, own, settings, registry, self._credentials, describe)
        self._node, self._services["node"] = node, node.serve
        self._start(stack, node.run(lambda: announce(Started(address, node.membership.info, own))))

    def _describe(self, listening: Address, towards_registry: Address) -> NodeInfo:
        settings, pod_ip = self._settings, os.environ.get("POD_IP", "")
        if settings.advertise:
            address = Address(settings.advertise.host, settings.advertise.port or listening.port)
        elif not listening.is_wildcard:
            address = listening  # it could be reached at no other
        else:
            ip = pod_ip if config.is_ip(pod_ip) else towards_registry.host
            address = Address(ip, listening.port)
        return NodeInfo(
            incarnation=self._incarnation,
            name=settings.name or f"{socket.gethostname()}:{address.port}",
            ip=address.host,
            port=address.port,
            host_id=settings.host_id,
            daemon=not self._private,
            embedded=settings.join is None,
        )

    def _show(self) -> Parts:
        host_id = self._settings.host_id
        return Parts(self._credentials, host_id, self._not_ready, self._node, self._registry)

    def _not_ready(self) -> str | None:
        if self._node and not self._node.membership.registry.channel:
            return "not connected to the registry"
        # A process that also runs the registry must stay in its Service while its node drains.
        is_draining = self._node and self._node.membership.draining and self._settings.join
        return "draining" if is_draining else None


def _dialable(listening: Address) -> Address:
    if listening.is_wildcard:
        return Address("::1" if ":" in listening.host else "127.0.0.1", listening.port)
    return listening
