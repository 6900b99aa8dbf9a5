"""Which node a write goes to."""

import time
from collections.abc import Collection

from shuffled.base.deadline import Deadline
from shuffled.protocol.common import NodeInfo, NodeStatus
from shuffled.protocol.registry import ListNodes
from shuffled.transfer.registry_client import RegistryClient

NODE_LIST_AGE_S = 1.0  # after which a writer asks the registry again


class Placement:
    """This class chooses the node for each write, from a recent list of the live ones."""

    def __init__(self, registry: RegistryClient, host_id: str, preferred_name: str | None) -> None:
        self._own_incarnation: str | None = None
        self.registry = registry
        self._host_id = host_id
        self._preferred_name = preferred_name
        self._nodes: list[NodeStatus] = []
        self._live: list[NodeInfo] = []
        self._usual: dict[bool, list[NodeInfo]] = {}  # for writes that must last, and others
        self._listed_at = 0.0

    def adopt(self, incarnation: str) -> None:
        """Make this node the client's own."""
        self._own_incarnation, self._usual = incarnation, {}

    async def refresh(self, deadline: Deadline, wait_s: float = 0.0) -> list[NodeStatus]:
        nodes = await self.registry.call(ListNodes(1, wait_s=wait_s), deadline)
        self._nodes = sorted(nodes, key=lambda node: (node.info.name, node.info.incarnation))
        self._listed_at = time.monotonic()
        self._live = [node.info for node in self._nodes if node.state == "live"]
        self._usual = {must_last: self._best((), (), must_last) for must_last in (False, True)}
        return self._nodes

    def usual(self, turn: int, must_last: bool) -> NodeInfo | None:
        """Choose for a first attempt, if the list of nodes is recent. Any thread may call this."""
        is_recent = time.monotonic() - self._listed_at < NODE_LIST_AGE_S
        best = self._usual.get(must_last)
        return best[turn % len(best)] if best and is_recent else None

    async def choose(
        self,
        turn: int,
        deadline: Deadline,
        *,
        full: Collection[str],
        failed: Collection[str],
        must_last: bool,
    ) -> NodeInfo | None:
        """Return the node whose `turn` it is among the best, or None if all are `full`.

        A write that `must_last` beyond a crash of this client prefers a daemon to its own node.
        """
        if (usual := self.usual(turn, must_last)) and not (full or failed):
            return usual
        if usual is None or full:
            await self.refresh(deadline)
        while not self._live:
            state = "the cluster has no live node; start one with `shuffled serve --join`"
            deadline.check(state)
            await self.refresh(deadline, deadline.poll_s)
        best = self._best(full, failed, must_last)
        return best[turn % len(best)] if best else None

    def _best(
        self, full: Collection[str], failed: Collection[str], must_last: bool
    ) -> list[NodeInfo]:
        ranks = {
            node: (node.incarnation in failed, *self._rank(node, must_last))
            for node in self._live
            if node.incarnation not in full
        }
        best_rank = min(ranks.values(), default=None)
        return [node for node, rank in ranks.items() if rank == best_rank]

    def _rank(self, node: NodeInfo, must_last: bool) -> tuple[bool, ...]:
        """A lower rank is better.

        Another client's own node comes last, as it ends with that client.
        """
        return (
            node.name != self._preferred_name,
            must_last and not node.daemon,
            node.incarnation != self._own_incarnation,
            not node.daemon,
            node.host_id != self._host_id,
        )
