"""A node, without its port: the store, its service, and the carrying out of orders."""

import asyncio
import contextlib
import logging
import secrets
import shutil
from collections.abc import Callable
from pathlib import Path

from shuffled import config
from shuffled.config import Address, ServeSettings
from shuffled.deadline import Deadline
from shuffled.errors import ShuffledError
from shuffled.registry import messages as m
from shuffled.server.blocks import BlockService
from shuffled.server.membership import Membership
from shuffled.server.pulls import Puller
from shuffled.server.segments import DiskFaultError, DiskSegment
from shuffled.server.store import Store
from shuffled.tasks import Background, in_thread, together
from shuffled.transfer.messages import Examination
from shuffled.transfer.routes import Routes
from shuffled.wire.connection import Connection
from shuffled.wire.tls import Credentials

log = logging.getLogger("shuffled")


class Node:
    def __init__(
        self,
        incarnation: str,
        directory: Path,
        settings: ServeSettings,
        registry: Address,
        credentials: Credentials,
        describe: Callable[[Address], m.NodeInfo],
    ) -> None:
        self.store = Store(directory, settings.memory_bytes, settings.disk_bytes)
        self.membership = Membership(self.store, registry, credentials, describe)
        self.service = BlockService(incarnation, self.store, self.membership, self._examine)
        self.serve = self.service.serve
        self._incarnation = incarnation
        self._directory = directory
        self._credentials = credentials
        self._routes = Routes(registry, credentials, settings.host_id, "auto", self.service.traffic)
        self._puller = Puller(self.store, self.membership, self._routes)
        self._errands = Background()

    async def run(self, joined: Callable[[], None]) -> None:
        try:
            await self.membership.start()
            joined()
            await together([self.membership.send_heartbeats(), self._follow_orders()])
        finally:
            self._routes.close()
            await self._errands.close()
            await self.membership.close()
            await self.store.close()

    async def _follow_orders(self) -> None:
        while True:
            orders = await self.membership.call(m.TakeOrders(wait_s=config.POLL_S))
            self.membership.draining |= orders.draining
            self.store.drop(orders.drop)
            for order in orders.pull:
                self._errands.start(self._puller.pull(order))
            for ticket in orders.tunnels:
                self._errands.start(self._serve_tunnel(ticket))

    async def _serve_tunnel(self, ticket: bytes) -> None:
        """If this fails, the other end's dial does, and that side tries again."""
        with contextlib.suppress(ShuffledError):
            address = self.membership.registry.address
            connection = await Connection.dial(address, "tunnel", self._credentials, config.DIAL_S)
            connection.patience_s = config.MAX_PATIENCE_S
            connection.note_relayed()
            async with connection.serving():
                await connection.send(ticket)
                await self.serve(connection)

    async def drain(self, grace_s: float, alone_s: float) -> None:
        """Move all copies away. Gives up after `alone_s` in which no node would take one."""
        obstacle = "the registry did not answer"
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_s):
                idle_s = 0.0
                while self.store.copies and idle_s <= alone_s:
                    state = await self.membership.call(m.Drain(self._incarnation))
                    self.membership.draining, obstacle = True, state.obstacle
                    is_stuck = state.copies and not state.is_moving
                    idle_s = idle_s + config.TICK_S if is_stuck else 0.0
                    await asyncio.sleep(config.TICK_S)
        if self.store.copies and alone_s:
            log.warning("stopping with %d copies not moved: %s", len(self.store.copies), obstacle)

    async def _examine(self, peers: list[str]) -> Examination:
        deadline = Deadline(config.MIN_PATIENCE_S, "listing nodes")
        listed = await self.membership.registry.call(m.ListNodes(), deadline)
        nodes = {node.info.incarnation: node.info for node in listed}
        faults = await together(self._try_route(nodes.get(p)) for p in peers[: config.MAX_FETCHES])
        disk_fault, free_bytes = await in_thread(_try_disk, self._directory)
        return Examination(config.VERSION, disk_fault, free_bytes, faults, len(asyncio.all_tasks()))

    async def _try_route(self, peer: m.NodeInfo | None) -> str | None:
        if peer is None:
            return "it is no longer registered"
        try:
            (await self._routes.dial_direct(peer, config.MIN_PATIENCE_S)).close()
        except ShuffledError as error:
            return str(error)
        return None


def _try_disk(directory: Path) -> tuple[str | None, int]:
    data = memoryview(secrets.token_bytes(config.CHUNK_BYTES))
    probe = DiskSegment(directory / f"probe-{secrets.token_hex(4)}", 0, len(data))
    try:
        probe.write(0, data)
        probe.read([(0, memoryview(bytearray(len(data))))])
        return None, shutil.disk_usage(directory).free
    except (OSError, DiskFaultError) as error:
        return f"{getattr(error, 'strerror', error)} in {directory.parent}", 0
    finally:
        probe.delete()
