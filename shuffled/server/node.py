"""A node, without its port: the store, its service, and the carrying out of orders."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

from shuffled.base.address import Address, Addresses
from shuffled.base.deadline import MAX_PEER_TIMEOUT_S, MIN_PEER_TIMEOUT_S, POLL_S, TICK_S, Deadline
from shuffled.base.errors import ShuffledError
from shuffled.base.tasks import Background, in_pool, together
from shuffled.base.units import format_size
from shuffled.base.version import VERSION
from shuffled.net.connection import CONNECT_TIMEOUT_S, Connection
from shuffled.net.credentials import Credentials
from shuffled.protocol import registry as m
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.node import Examination
from shuffled.server.membership import Membership
from shuffled.server.pulls import Puller
from shuffled.server.service import NodeService
from shuffled.server.settings import ServeSettings
from shuffled.server.store import folders
from shuffled.server.store.manifests import SUFFIX
from shuffled.server.store.persistence import Persister
from shuffled.server.store.store import Copy, CopyStore
from shuffled.transfer.routes import MAX_FETCHES, Routes

log = logging.getLogger("shuffled")


class StorageNode:
    """A storage node ties a store to its service and its membership, and carries out orders."""

    def __init__(
        self,
        incarnation: str,
        directory: Path,
        settings: ServeSettings,
        registry: Addresses,
        credentials: Credentials,
        describe: Callable[[Address], NodeInfo],
        *,
        shared: bool = False,
    ) -> None:
        self.store = CopyStore(directory, settings.memory_bytes, settings.disk_bytes, shared=shared)
        persister = None
        if settings.persist and settings.dir:
            persister = Persister(self.store, settings.dir, incarnation)
        elif settings.dir and any((settings.dir / folders.ROOT).glob(f"*/*/*{SUFFIX}")):
            log.warning("--dir has persisted copies, which only a node with --persist serves")
        self.membership = Membership(self.store, registry, credentials, describe, persister)
        self.service = NodeService(incarnation, self.store, self.membership, self._examine)
        self.serve = self.service.serve
        self._incarnation = incarnation
        self._credentials = credentials
        leader = self.membership.registry.leader
        self._routes = Routes(leader, credentials, settings.host_id, "auto", self.service.traffic)
        self._puller = Puller(self.store, self.membership, self._routes)
        self._background = Background()

    async def run(self, joined: Callable[[], None]) -> None:
        try:
            persister = self.membership.persister
            await together([self._take_part(joined), *([persister.run()] if persister else [])])
        finally:
            self._routes.close()
            await self._background.close()
            await self.membership.close()
            await self.store.close()

    async def _take_part(self, joined: Callable[[], None]) -> None:
        await self.membership.start()
        joined()
        await together([self.membership.send_heartbeats(), self._follow_orders()])

    async def _follow_orders(self) -> None:
        while True:
            orders = await self.membership.call(m.TakeOrders(wait_s=POLL_S))
            self.membership.draining |= orders.draining
            self.store.drop(orders.drop)
            for order in orders.pull:
                self._background.start(self._puller.pull(order))
            for ticket in orders.tunnels:
                self._background.start(self._serve_tunnel(ticket))
            if orders.is_stopping:
                self.membership.registry_has_stopped = True
                await asyncio.sleep(TICK_S)

    async def _serve_tunnel(self, ticket: bytes) -> None:
        """If this fails, the other end's attempt does, and that side tries again."""
        with contextlib.suppress(ShuffledError):
            address = self.membership.registry.leader()
            connection = await Connection.connect(
                address, "tunnel", self._credentials, CONNECT_TIMEOUT_S
            )
            connection.peer_timeout_s = MAX_PEER_TIMEOUT_S
            connection.note_relayed()
            async with connection.serving():
                await connection.send(ticket)
                await self.serve(connection)

    async def persist(self, grace_s: float) -> None:
        """Finish writing all copies to the disk."""
        persister = self.membership.persister
        assert persister is not None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                await self.membership.stop_commits()
                await persister.flush()
        _report_left(self.store.unpersisted, "persisted", persister.fault or "--grace is over")

    async def drain(self, grace_s: float, alone_s: float) -> None:
        """Move all copies away. Gives up after `alone_s` in which none of them could move."""
        registry, obstacle = self.membership.registry, "the registry did not answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                deadline = Deadline(alone_s, "draining")
                while self.store.copies:
                    was_away = registry.channel is None  # so other nodes are only just rejoining
                    try:
                        state = await registry.call(m.Drain(self._incarnation), deadline)
                    except ShuffledError:
                        has_stopped = self.membership.registry_has_stopped
                        obstacle = f"the registry {'has stopped' if has_stopped else 'is away'}"
                        may_move = alone_s > 0 and not has_stopped
                    else:
                        self.membership.draining, obstacle = True, state.obstacle
                        is_emptied = bool(state.state and not state.copies)
                        may_move = was_away or state.is_moving or is_emptied
                    if may_move:
                        deadline.progress()
                    elif deadline.expired:
                        break
                    await asyncio.sleep(TICK_S)
        if alone_s:
            _report_left(self.store.copies, "moved", obstacle)

    async def _examine(self, peers: list[str]) -> Examination:
        deadline = Deadline(MIN_PEER_TIMEOUT_S, "listing nodes")
        listed = await self.membership.registry.call(m.ListNodes(), deadline)
        nodes = {node.info.incarnation: node.info for node in listed}
        faults = await together(self._try_route(nodes.get(p)) for p in peers[:MAX_FETCHES])
        disk_fault, free_bytes = await in_pool(self.store.disk.threads, self.store.disk.probe)
        persister = self.membership.persister
        return Examination(
            version=VERSION,
            disk_fault=disk_fault,
            disk_free_bytes=free_bytes,
            route_faults=faults,
            tasks=len(asyncio.all_tasks()),
            persist_fault=persister.fault if persister else None,
            foreign_folders=await persister.foreign_folders() if persister else [],
            registries=list(map(str, self.membership.registry.addresses)),
        )

    async def _try_route(self, peer: NodeInfo | None) -> str | None:
        if peer is None:
            return "it is no longer registered"
        try:
            (await self._routes.connect_direct(peer, MIN_PEER_TIMEOUT_S)).close()
        except ShuffledError as error:
            return str(error)
        return None


def _report_left(copies: Mapping[int, Copy], undone: str, obstacle: str) -> None:
    if copies:
        size = format_size(sum(copy.size_bytes for copy in copies.values()))
        message = "stopping with %d copies not %s (%s), and lost unless replicated: %s"
        log.warning(message, len(copies), undone, size, obstacle)
