"""A node's side of its connection to the registry: joining, heartbeats and commits."""

import asyncio
import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable

from shuffled import config
from shuffled.config import Address
from shuffled.deadline import Deadline
from shuffled.errors import AuthError, LinkError, ProtocolError, ShuffledError, StaleError
from shuffled.registry import messages as m
from shuffled.registry.client import Channel, RegistryClient
from shuffled.server.store import Copy, Store
from shuffled.tasks import Background
from shuffled.transfer.messages import Finish
from shuffled.wire.connection import Counters
from shuffled.wire.messages import Reply, Request
from shuffled.wire.tls import Credentials

log = logging.getLogger("shuffled")

_USAGE_EVERY_S = 0.2


class Membership:
    def __init__(
        self,
        store: Store,
        registry: Address,
        credentials: Credentials,
        describe: Callable[[Address], m.NodeInfo],
    ) -> None:
        """`describe` is given the local end of the connection to the registry."""
        self.registry = RegistryClient(registry, credentials, self._join, Counters())
        self.info: m.NodeInfo | None = None
        self.draining = False
        self._store = store
        self._describe = describe
        self._heartbeat_s = config.HEARTBEAT_S
        self._commits: dict[int, asyncio.Task[m.Committed | ShuffledError]] = {}
        self._background = Background()

    async def start(self) -> None:
        """Returns once the node has joined, however late the registry starts."""
        self.registry.start()
        await self.registry.connected(Deadline(math.inf, "joining the cluster"))

    async def close(self) -> None:
        await self._background.close()
        if channel := self.registry.channel:
            with contextlib.suppress(ShuffledError):
                await channel.call(m.Leave(), config.DISCARD_S)
        await self.registry.close()

    async def _join(self, channel: Channel) -> None:
        self.info = self._describe(channel.connection.stream.local)
        self._heartbeat_s = (await channel.call(m.Join(self.info, self.draining))).heartbeat_s
        held = [copy.held for copy in self._store.copies.values() if copy.held]
        await channel.call(m.Heartbeat(self._store.usage))
        for start in range(0, max(len(held), 1), config.PAGE_ENTRIES):
            end = start + config.PAGE_ENTRIES
            await channel.call(m.Report(held[start:end], last=end >= len(held)))

    async def call(self, request: Request[Reply]) -> Reply:
        """A node outlasts any absence of the registry."""
        deadline = Deadline(math.inf, "rejoining the cluster")
        while True:
            try:
                return await self.registry.call(request, deadline)
            except (AuthError, ProtocolError) as error:
                if self.registry.channel:
                    raise
                await deadline.back_off(error)

    async def send_heartbeats(self) -> None:
        while True:
            await asyncio.sleep(pause_s := min(_USAGE_EVERY_S, self._heartbeat_s / 2))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._heartbeat_s - pause_s):
                    await self._store.changed.wait()
            self._store.changed.clear()
            await self.call(m.Heartbeat(self._store.usage))

    async def commit(self, copy: Copy, finish: Finish) -> m.Committed:
        """Have a copy committed, or drop it and raise the refusal.

        The writer may go away meanwhile, but the node must still learn whether the copy counts.
        """
        if copy.id not in self._commits:
            destination = finish.destination
            copy.held = copy.held or m.Held(
                copy.id, destination.collection, destination.output, finish.seal.digest, True
            )
            self._commits[copy.id] = self._background.start(self._commit(copy, finish))
        task = self._commits[copy.id]
        await asyncio.wait([task], timeout=config.MIN_PATIENCE_S * 0.75)
        if not task.done():
            raise LinkError("it is waiting for the registry to take the commit")
        if isinstance(outcome := task.result(), ShuffledError):
            raise outcome
        return outcome

    async def _commit(self, copy: Copy, finish: Finish) -> m.Committed | ShuffledError:
        assert copy.held is not None
        try:
            committed = await self.call(m.Commit(copy.id, finish.destination, finish.seal))
        except ShuffledError as refusal:
            self._store.drop([copy.id])
            return refusal
        finally:
            del self._commits[copy.id]
        copy.held = dataclasses.replace(copy.held, collection=committed.collection, pending=False)
        if not committed.wanted:
            self._store.drop([copy.id])
        elif copy.id not in self._store.copies:  # an order or a bad disk came in between
            await self.lose(copy.id, "no longer has its copy")
        return committed

    async def lose(self, copy_id: int, reason: str) -> None:
        """Drop a copy, and tell the registry. If that fails, the next report will."""
        self._store.drop([copy_id])
        if channel := self.registry.channel:
            with contextlib.suppress(LinkError, StaleError):
                await channel.call(m.Lose(copy_id, reason), config.REGISTRY_PATIENCE_S)
