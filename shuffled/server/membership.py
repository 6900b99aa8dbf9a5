"""A node's side of its connection to the registry: joining, heartbeats and commits."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

from shuffled.base.address import Address, Addresses
from shuffled.base.deadline import DISCARD_S, MIN_PEER_TIMEOUT_S, TICK_S, Deadline
from shuffled.base.errors import AuthError, LinkError, ProtocolError, ShuffledError, StaleError
from shuffled.base.tasks import Background
from shuffled.net.connection import Counters
from shuffled.net.credentials import Credentials
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Reply, replace
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.kinds.block import MAX_CACHED_BLOCK_BYTES
from shuffled.protocol.node import Finish
from shuffled.protocol.registry import HEARTBEAT_S, PAGE_ENTRIES
from shuffled.server.store.persistence import Persister
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import DamageError, MappedSegment
from shuffled.transfer.registry_client import REGISTRY_TIMEOUT_S, Channel, RegistryClient, Repeated

log = logging.getLogger("shuffled")

_USAGE_EVERY_S = 0.2
_CLONE_AFTER_S = 5.0  # A folder whose owner stays live for this long is a clone.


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
        self.draining = False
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
        if self.persister:
            self._background.start(self._report_outcomes(self.persister))
            self._background.start(self._report_adoptions(self.persister))

    async def close(self) -> None:
        await self._background.close()
        has_successor = self.persister and self._store.copies
        if channel := self.registry.channel:
            with contextlib.suppress(ShuffledError):
                if not has_successor:
                    await channel.call(m.Leave(), DISCARD_S)
                elif self.persister and self.persister.outcomes:
                    await channel.call(_outcomes(self.persister.outcomes)[0], DISCARD_S)
        await self.registry.close()
        if self.persister:
            await self.persister.close()

    async def _join(self, channel: Channel) -> None:
        self.info = self._describe(channel.connection.stream.local)
        self.info = replace(self.info, persists=self.persister is not None)
        welcome = await channel.call(m.Join(self.info, self.draining))
        if 0 < welcome.epoch < self._epochs.get(welcome.cluster, 0):
            raise LinkError("it was the leader before another that this node has had")
        if welcome.epoch:
            self._epochs[welcome.cluster] = welcome.epoch
        self._heartbeat_s, persister = welcome.heartbeat_s, self.persister
        if persister:
            await persister.enter(welcome.cluster)
        await channel.call(m.Heartbeat(self._store.usage))
        await self._report(channel, list(self._store.copies))

    async def _report(self, channel: Channel, copy_ids: list[int]) -> None:
        """Report these copies, which must include all that were adopted since the last report."""
        persister = self.persister
        succeeds = list(persister.predecessors) if persister else []
        adopted = len(persister.adopted) if persister else 0
        held = [copy.held for copy in map(self._store.copies.get, copy_ids) if copy and copy.held]
        for start in range(0, max(len(held), 1), PAGE_ENTRIES):
            page, is_last = held[start : start + PAGE_ENTRIES], start + PAGE_ENTRIES >= len(held)
            outcomes = persister.outcomes_of(each.copy_id for each in page) if persister else []
            await channel.call(m.Report(page, is_last, succeeds, outcomes))
        if persister:
            # The owner of a cloned folder still runs, and a later registry must wait for it.
            del persister.predecessors[: len(succeeds)], persister.adopted[:adopted]

    async def _report_outcomes(self, persister: Persister) -> None:
        while True:
            await persister.until(lambda: persister.outcomes)
            for page in _outcomes(persister.outcomes):
                await self.call(page)
                for copy_id, is_on_disk in page.copies:
                    if persister.outcomes[copy_id] == is_on_disk:
                        del persister.outcomes[copy_id]

    async def _report_adoptions(self, persister: Persister) -> None:
        """Report the folders that are adopted after joining, once their owners count as gone.

        Before then, the registry would see one copy too many, and might drop the only one.
        """
        while True:
            await persister.until(lambda: persister.predecessors or persister.adopted)
            patience = Deadline(_CLONE_AFTER_S, "adopting a folder")
            while True:
                nodes = await self.call(m.ListNodes())
                live = {node.info.incarnation for node in nodes if node.state != "suspect"}
                if patience.expired or live.isdisjoint(persister.predecessors):
                    break
                await asyncio.sleep(TICK_S)
            if channel := self.registry.channel:  # else joining again reports them
                with contextlib.suppress(ShuffledError):
                    await self._report(channel, list(persister.adopted))
            await asyncio.sleep(TICK_S)

    async def stop_commits(self) -> None:
        """Their writers try again, and in the end turn to another node or to the successor."""
        self._is_stopping = True
        if self._commits:
            await asyncio.wait(self._commits.values(), timeout=MIN_PEER_TIMEOUT_S)

    async def call(self, request: Repeated[Reply]) -> Reply:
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
        place, copies = (copy.id, finish.destination, finish.seal), self._store.copies
        content = _small_content(copy) if finish.destination.block else None
        try:
            committed = await self.call(lambda: m.Commit(*place, copy.id in copies, content))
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

    async def give_up(self, fault: DamageError) -> None:
        """Stop serving what is damaged. A copy's persisted files stand in for its memory."""
        if fault.path is None and self._store.evict(fault.copy_id):
            log.error("serving a copy from the disk, as %s: check this host's RAM", fault)
            return
        log.error("dropping a copy, as %s: %s", fault, fault.path or "check this host's RAM")
        await self.lose(fault.copy_id, f"dropped its copy: {fault}")

    async def lose(self, copy_id: int, reason: str) -> None:
        """Drop a copy, and tell the registry. If that fails, the next report will."""
        self._store.drop([copy_id])
        if channel := self.registry.channel:
            with contextlib.suppress(LinkError, StaleError):
                await channel.call(m.Lose(copy_id, reason), REGISTRY_TIMEOUT_S)


def _small_content(copy: Copy) -> bytes | None:
    if copy.size_bytes > MAX_CACHED_BLOCK_BYTES or copy.has_files:
        return None
    return b"".join(each.view for each in copy.segments if isinstance(each, MappedSegment))


def _outcomes(outcomes: dict[int, bool]) -> list[m.Persisted]:
    pairs = list(outcomes.items())
    return [m.Persisted(pairs[at : at + PAGE_ENTRIES]) for at in range(0, len(pairs), PAGE_ENTRIES)]
