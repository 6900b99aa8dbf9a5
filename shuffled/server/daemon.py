"""Puts a process together from its settings: the listener, the registry and the node."""

import asyncio
import contextlib
import logging
import os
import secrets
import socket
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shuffled import config
from shuffled.config import Address, ServeSettings
from shuffled.errors import ConflictError
from shuffled.registry.journal import Journal
from shuffled.registry.messages import NodeInfo
from shuffled.registry.service import RegistryService
from shuffled.server import directory
from shuffled.server.blocks import BlockService
from shuffled.server.listener import Handler, Listener, bind
from shuffled.server.membership import Membership
from shuffled.server.store import Store
from shuffled.tasks import cancel
from shuffled.wire.handshake import Service

log = logging.getLogger("shuffled")


@dataclass(frozen=True)
class Started:
    address: Address
    node: NodeInfo | None = None
    directory: Path | None = None


class Daemon:
    def __init__(self, settings: ServeSettings, token: str | None, *, private: bool) -> None:
        """A `private` node belongs to one client, and is the last resort for others' writes."""
        self._settings = settings
        self._token = token
        self._private = private
        self._incarnation = secrets.token_hex(8)
        self._services: dict[Service, Handler] = {}
        self._membership: Membership | None = None
        self._parts: list[asyncio.Task[None]] = []

    async def run(self, stop: asyncio.Event, announce: Callable[[Started], None]) -> None:
        """Serve until `stop` is set or a part fails. `announce` is called once it is ready."""
        settings = self._settings
        async with contextlib.AsyncExitStack() as stack:
            sock = stack.enter_context(bind(settings.listen))
            address = Address(*sock.getsockname()[:2])
            if settings.join is None:
                self._add_registry(stack, address)
            self._start(stack, Listener(sock, self._token, self._services, self._not_ready).run())
            if settings.registry_only:
                announce(Started(address))
            else:
                self._add_node(stack, address, announce)
            self._start(stack, stop.wait())
            done, _ = await asyncio.wait(self._parts, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()

    def _start(self, stack: contextlib.AsyncExitStack, part: Coroutine[Any, Any, Any]) -> None:
        self._parts.append(task := asyncio.create_task(part))
        stack.push_async_callback(cancel, [task])

    def _add_registry(self, stack: contextlib.AsyncExitStack, address: Address) -> None:
        journal = None
        if self._settings.dir is None:
            log.info("without --dir the registry keeps no journal: a restart empties the cluster")
        else:
            journal = _open_journal(directory.prepare(self._settings.dir), address.port)
            stack.callback(journal.close)
        registry = RegistryService(journal, self._settings.lease_s)
        self._services["registry"] = registry.serve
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
        store = Store(own, settings.memory_bytes, settings.disk_bytes)
        stack.push_async_callback(store.close)
        registry = settings.join or _dialable(address)
        self._membership = membership = Membership(
            store, registry, self._token, lambda local: self._describe(address, local)
        )
        stack.push_async_callback(membership.close)
        self._services["node"] = BlockService(self._incarnation, store, membership).serve

        async def take_part() -> None:
            await membership.start()
            announce(Started(address, membership.info, own))
            await membership.run()

        self._start(stack, take_part())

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

    def _not_ready(self) -> str | None:
        if self._membership is None or self._membership.registry.channel:
            return None
        return "not connected to the registry"


def _dialable(listening: Address) -> Address:
    if listening.is_wildcard:
        return Address("::1" if ":" in listening.host else "127.0.0.1", listening.port)
    return listening


def _open_journal(folder: Path, port: int) -> Journal:
    """The folder's journal. A second registry in the same folder gets one for its port."""
    of_port = folder / f"registry-{port}.sqlite"
    if not of_port.exists():
        try:
            return Journal(folder / "registry.sqlite")
        except ConflictError as taken:
            log.warning("%s, so this one keeps its journal in %s", taken, of_port.name)
    return Journal(of_port)
