"""One reader's knowledge of where a collection's outputs are, kept fresh from the registry."""

import numpy as np

from shuffled.deadline import Deadline
from shuffled.errors import DataLostError, DeadlineError, LinkError, list_ids
from shuffled.registry import messages as m
from shuffled.registry.client import RegistryClient
from shuffled.rows.ranges import Ints

NOWHERE = -1


def _array(packed: bytes) -> Ints:
    return np.frombuffer(packed, "<i8")


class Locations:
    """A location table as arrays."""

    def __init__(self, table: m.Table) -> None:
        self.version = table.version
        self.sizes = _array(table.sizes)
        self.footers = _array(table.footers)
        self.meta_of = _array(table.meta_of)
        self.metas = table.metas
        self.nodes = table.nodes
        self._outputs = _array(table.copy_outputs)
        self._holders = _array(table.copy_nodes)
        self._copy_ids = _array(table.copy_ids)

    def choose(self) -> tuple[Ints, Ints]:
        """For each output, a live node that holds it, or NOWHERE, and its copy's id there."""
        live = np.array([node.state == "live" for node in self.nodes], np.bool_)[self._holders]
        holders, copy_ids = np.full((2, len(self.sizes)), NOWHERE)
        holders[self._outputs[live]] = self._holders[live]
        copy_ids[self._outputs[live]] = self._copy_ids[live]
        return holders, copy_ids

    def explain_absence(self, output: int) -> LinkError:
        holders = self._holders[self._outputs == output]
        if len(holders) == 0:
            return LinkError("its nodes have yet to report to the restarted registry")
        return LinkError(f"{self.nodes[holders[0]].info} has stopped answering the registry")


class Locator:
    def __init__(
        self, registry: RegistryClient, collection: bytes, kind: m.Kind, name: str, outputs: int
    ) -> None:
        self.label = f"{kind} {name!r}"
        self._registry = registry
        self._collection = collection
        self._kind = kind
        self._outputs = outputs
        self._locations: Locations | None = None
        self._located: m.Located | None = None

    @property
    def locations(self) -> Locations:
        assert self._locations is not None, "the collection is not known to be complete"
        return self._locations

    def learn(self, located: m.Located) -> None:
        self._located = located
        if located.table is not None:
            self._locations = Locations(located.table)

    async def refresh(self, deadline: Deadline, wait_s: float = 0.0) -> m.Located:
        known = -1 if self._locations is None else self._locations.version
        request = m.Locate(self._collection, known, wait_s=wait_s)
        self.learn(located := await self._registry.call(request, deadline))
        return located

    def check_not_lost(self, outputs: Ints | None = None) -> None:
        """Raise if the registry last said that one of these outputs, or any, is lost."""
        lost = self._located.lost if self._located else []
        if self._located and lost and (outputs is None or np.isin(outputs, lost).any()):
            if self._kind == "block":
                what, remedy = "is lost", "put it again"
            else:
                what, remedy = f"has lost {list_ids('map', lost)}", "write them again"
            raise DataLostError(f"{self.label} {what}, as {self._located.loss}: {remedy}", lost)

    async def wait_until_complete(self, deadline: Deadline) -> None:
        wait_s = deadline.poll_s if self._locations is None else 0.0
        while True:
            located = await self.refresh(deadline, wait_s)
            self.check_not_lost()
            if located.written == self._outputs:
                return deadline.progress()
            deadline.progress(located.idle_s)
            if deadline.expired or deadline.report_due:
                gaps = await self._registry.call(m.FindGaps(self._collection), deadline)
                if unwritten := gaps.unwritten:
                    state = f"{list_ids('map', unwritten)} of {self._outputs} not yet written"
                    if deadline.expired:
                        advice = "look at their writers, or pass a longer timeout"
                        raise DeadlineError(f"{deadline.summary(state)}; {advice}", unwritten)
                    deadline.report(state)
            wait_s = deadline.poll_s
