"""One reader's knowledge of where a collection's outputs are, kept fresh from the registry."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable

import numpy as np

from shuffled.base.deadline import TICK_S, Deadline
from shuffled.base.errors import DataLostError, DeadlineError, LinkError
from shuffled.base.units import MIB
from shuffled.base.wording import list_ids
from shuffled.protocol import registry as m
from shuffled.protocol.common import Located, LocationTable, NodeInfo, Spec
from shuffled.rows.ranges import Ints
from shuffled.transfer.registry_client import RegistryClient

NOWHERE = -1
MAX_PICKLED_TABLE_BYTES = 8 * MIB

Repair = Callable[[DataLostError], Awaitable[None]]  # has the lost outputs written again, or raises


def _array(packed: bytes) -> Ints:
    return np.frombuffer(packed, "<i8")


class Locations:
    """This class holds a location table as arrays, and chooses among the copies in it."""

    def __init__(self, table: LocationTable) -> None:
        self.table = table
        self.version = table.version
        self.sizes = _array(table.sizes)
        self.footers = _array(table.footers)
        self.meta_of = _array(table.meta_of)
        self.metas = table.metas
        self.nodes = table.nodes
        self._outputs = _array(table.copy_outputs)
        self._holders = _array(table.copy_nodes)
        self._copy_ids = _array(table.copy_ids)
        self._salt = secrets.randbits(10)
        self._only_choice: tuple[Ints, Ints] | None = None

    def choose(self, distance: Callable[[NodeInfo], int]) -> tuple[Ints, Ints]:
        """Return for each output the nearest live holder, or NOWHERE, and the id of its copy."""
        if self._only_choice:
            return self._only_choice
        live = np.array([node.state != "suspect" for node in self.nodes], np.bool_)
        copies = np.flatnonzero(live[self._holders])
        if has_replicas := (np.diff(self._outputs) == 0).any():
            distances = np.array([distance(node.info) for node in self.nodes])[self._holders]
            # Among equals each reader has its own order, which spreads the load.
            salted = (self._copy_ids ^ self._salt) % 1024
            copies = copies[np.lexsort((salted[copies], distances[copies], self._outputs[copies]))]
            copies = copies[np.diff(self._outputs[copies], prepend=-1) != 0]
        holders, copy_ids = np.full((2, len(self.sizes)), NOWHERE)
        holders[self._outputs[copies]] = self._holders[copies]
        copy_ids[self._outputs[copies]] = self._copy_ids[copies]
        if not has_replicas:
            self._only_choice = holders, copy_ids
        return holders, copy_ids

    def explain_absence(self, output: int) -> LinkError:
        holders = self._holders[self._outputs == output]
        if len(holders) == 0:
            return LinkError("a copy is awaited, from its writer or after the registry's restart")
        return LinkError(f"{self.nodes[holders[0]].info} has stopped answering the registry")


class Locator:
    """This class keeps the locations of one collection, and asks the registry when they may have
    changed.
    """

    def __init__(
        self,
        registry: RegistryClient,
        collection: bytes,
        label: str,
        spec: Spec | None = None,
        only: int | None = None,
    ) -> None:
        """Without `spec` there is one output: a block, or the `only` one that is of interest."""
        self.label = label
        self.registry = registry
        self.collection = collection
        self._spec = spec
        self.only = only
        self._locations: Locations | None = None
        self._located: Located | None = None

    @property
    def locations(self) -> Locations:
        assert self._locations is not None, "the collection is not known to be complete"
        return self._locations

    def snapshot(self) -> Located | None:
        """Return what another process can `learn`, to read without asking the registry."""
        if self._locations is None:
            return None
        table = self._locations.table
        parts = [*table.metas, *filter(None, table.known_footers)]
        if 6 * len(table.sizes) + sum(map(len, parts)) > MAX_PICKLED_TABLE_BYTES:
            return None
        return Located(len(self._locations.sizes), 0.0, [], "", table)

    def learn(self, located: Located) -> None:
        self._located = located
        if located.table is not None:
            self._locations = Locations(located.table)

    def invalidate(self) -> None:
        """Has the next read ask the registry first."""
        self._located = None

    async def refresh(self, deadline: Deadline, wait_s: float = 0.0) -> Located:
        known = -1 if self._locations is None else self._locations.version
        request = m.Locate(self.collection, known, self.only, wait_s=wait_s)
        self.learn(located := await self.registry.call(request, deadline))
        return located

    async def check_exists(self, deadline: Deadline) -> None:
        """Ask the registry on behalf of a call that asks no node, and so would miss a release."""
        if await self.registry.is_up():
            await self.refresh(deadline)

    def loss(self, outputs: Ints | None = None) -> DataLostError | None:
        """Return an error if the registry last said that one of these outputs, or any, is lost."""
        lost = self._located.lost if self._located else []
        if not (self._located and lost and (outputs is None or np.isin(outputs, lost).any())):
            return None
        if self._spec is None:
            what, remedy = "is lost", "put it again"
        else:
            what = f"has lost {list_ids(self._spec.noun, lost)}"
            remedy = "write them again, or pass recompute"
        return DataLostError(f"{self.label} {what}, as {self._located.loss}: {remedy}", lost)

    async def recover(self, loss: DataLostError, repair: Repair | None, deadline: Deadline) -> None:
        if repair is None:
            raise loss
        await repair(loss)
        deadline.progress()
        await self.refresh(deadline)

    async def wait_until_complete(self, deadline: Deadline, repair: Repair | None) -> None:
        """Once the locations are known, the registry is asked only after a node has failed."""
        assert self._spec is not None
        if self._located and self._locations and not (self._located.lost and self.registry.channel):
            return None
        noun, outputs = self._spec.noun, self._spec.outputs
        wait_s = deadline.poll_s if self._locations is None else 0.0
        while True:
            located = await self.refresh(deadline, wait_s)
            # Many reads of a dataset can do without a lost shard.
            if (loss := self.loss()) and (repair or self._spec.reads_all_outputs):
                await self.recover(loss, repair, deadline)
                wait_s = 0.0
                continue
            if located.written == outputs:
                return deadline.progress()
            deadline.progress(located.idle_s)
            if deadline.expired or deadline.report_due:
                gaps = await self.registry.call(m.FindGaps(self.collection), deadline)
                if unwritten := gaps.unwritten:
                    state = f"{list_ids(noun, unwritten)} of {outputs} not yet written"
                    if deadline.expired:
                        advice = "look at their writers, or pass a longer timeout"
                        raise DeadlineError(f"{deadline.summary(state)}; {advice}", unwritten)
                    deadline.report(state)
            if located.lost:  # the registry answers at once
                await asyncio.sleep(min(TICK_S, deadline.remaining_s))
            wait_s = deadline.poll_s
