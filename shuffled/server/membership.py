"""A node's side of its connection to the registry: joining, heartbeats and commits."""

import asyncio
import contextlib
import math
from collections.abc import Callable

from shuffled.base.address import Address, Addresses
from shuffled.base.deadline import DISCARD_S, MIN_PEER_TIMEOUT_S, Deadline
from shuffled.base.errors import AuthError, LinkError, ProtocolError, ShuffledError, StaleError
from shuffled.base.tasks import Background
from shuffled.net.connection import Counters
from shuffled.net.credentials import Credentials
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Reply, Request, replace
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.node import Finish
from shuffled.protocol.registry import HEARTBEAT_S, PAGE_ENTRIES
from shuffled.server.store.persistence import Persister
from shuffled.server.store.store import Copy, CopyStore
from shuffled.transfer.registry_client import REGISTRY_TIMEOUT_S, Channel, RegistryClient

_USAGE_EVERY_S = 0.2


class Membership:
    """This class keeps a node joined to the cluster, and commits its copies there."""

    def __init__(
        self,
        store: CopyStore,
        registry: Addresses,
        credentials: Credentials,
        describe: Callable[[Address], NodeInfo],
        persister: Persister | None,
    ) -> None:
        """`describe` is given the local end of the connection to the registry."""
        self.registry = RegistryClient(registry, credentials, self._join, Counters())
        self.info: NodeInfo | None = None
        self.draining = self.registry_has_stopped = False
        self.persister = persister
        self._is_stopping = False
        self._epochs: dict[bytes, int] = {}  # the highest seen, by cluster
        self._store = store
        self._describe = describe
        self._heartbeat_s = HEARTBEAT_S
        self._commits: dict[int, asyncio.Task[m.Committed | ShuffledError]] = {}
        self._background = Background()

    async def start(self) -> None:
        """Returns once the node has joined, however late the registry starts."""
        self.registry.start()
        await self.registry.connected(Deadline(math.inf, "joining the cluster"))

    async def close(self) -> None:
        await self._background.close()
        has_successor = self.persister and self._store.copies
        if (channel := self.registry.channel) and not has_successor:
            with contextlib.suppress(ShuffledError):
                await channel.call(m.Leave(), DISCARD_S)
        await self.registry.close()

    async def _join(self, channel: Channel) -> None:
        self.registry_has_stopped = False
        self.info = self._describe(channel.connection.stream.local)
        self.info = replace(self.info, persists=self.persister is not None)
        welcome = await channel.call(m.Join(self.info, self.draining))
        if 0 < welcome.epoch < self._epochs.get(welcome.cluster, 0):
            raise LinkError("it was the leader before another that this node has had")
        if welcome.epoch:
            self._epochs[welcome.cluster] = welcome.epoch
        self._heartbeat_s, succeeds = welcome.heartbeat_s, await self._adopt(welcome.cluster)
        held = [copy.held for copy in self._store.copies.values() if copy.held]
        await channel.call(m.Heartbeat(self._store.usage))
        for start in range(0, max(len(held), 1), PAGE_ENTRIES):
            end = start + PAGE_ENTRIES
            await channel.call(m.Report(held[start:end], end >= len(held), succeeds))
        if self.persister:
            # The owner of a cloned folder still runs, and a later registry must wait for it.
            self.persister.predecessors.clear()

    async def _adopt(self, cluster: bytes) -> list[str]:
        """Returns the incarnations whose copies this node has taken over, and not yet reported."""
        if self.persister is None:
            return []
        await self.persister.enter(cluster)
        return self.persister.predecessors

    async def stop_commits(self) -> None:
        """Their writers try again, and in the end turn to another node or to the successor."""
        self._is_stopping = True
        if self._commits:
            await asyncio.wait(self._commits.values(), timeout=MIN_PEER_TIMEOUT_S)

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
            if self.registry.channel:  # else joining again sends one
                await self.call(m.Heartbeat(self._store.usage))

    async def commit(self, copy: Copy, finish: Finish) -> m.Committed:
        """Have a copy committed, or drop it and raise the refusal.

        The writer may go away meanwhile, but the node must still learn whether the copy counts.
        """
        if copy.committed:  # a repeat could cross an order to drop the copy, and have it counted
            return copy.committed
        if self._is_stopping:
            raise LinkError("it is stopping")
        if copy.id not in self._commits:
            destination = finish.destination
            copy.held = copy.held or m.Held(
                copy.id, destination.collection, destination.output, finish.seal.digest, True
            )
            self._commits[copy.id] = self._background.start(self._commit(copy, finish))
        task = self._commits[copy.id]
        await asyncio.wait([task], timeout=MIN_PEER_TIMEOUT_S * 0.75)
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
        copy.held = replace(copy.held, collection=committed.collection, pending=False)
        copy.committed = committed
        if not committed.wanted:
            self._store.drop([copy.id])
        elif copy.id not in self._store.copies:  # an order or a bad disk came in between
            await self.lose(copy.id, "no longer has its copy")
        elif self.persister:
            self.persister.add(copy)
        return committed

    async def lose(self, copy_id: int, reason: str) -> None:
        """Drop a copy, and tell the registry. If that fails, the next report will."""
        self._store.drop([copy_id])
        if channel := self.registry.channel:
            with contextlib.suppress(LinkError, StaleError):
                await channel.call(m.Lose(copy_id, reason), REGISTRY_TIMEOUT_S)
