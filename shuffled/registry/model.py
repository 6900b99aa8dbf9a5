"""The registry's picture of the cluster: members, collections, their outputs, and copies."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from shuffled.registry.messages import Entry, NodeInfo, NodeStatus, Table, Usage
from shuffled.registry.records import CollectionRecord, MetaRecord, OutputRecord


@dataclass(eq=False)
class Session:
    """One connection to the registry."""

    member: "Member | None" = None
    holds: dict[int, "Collection"] = field(default_factory=dict)


@dataclass(eq=False)
class Member:
    """A node that is not known to be dead."""

    info: NodeInfo
    dies_at: float
    cause: str  # of its death, should that come
    session: Session | None = None
    live: bool = False
    heard_at: float = 0.0
    unreported: set[int] | None = None  # while it joins: copies that it has yet to confirm
    usage: Usage = field(default_factory=Usage)
    copies: dict[int, "Output"] = field(default_factory=dict)
    drops: list[int] = field(default_factory=list)

    @property
    def status(self) -> NodeStatus:
        return NodeStatus(self.info, "live" if self.live else "suspect", self.usage)


@dataclass(eq=False, slots=True)
class Output:
    collection: "Collection"
    record: OutputRecord
    copies: dict[Member, int] = field(default_factory=dict)
    loss: str = "no node reported a copy after the registry's restart"

    @property
    def has_live_copy(self) -> bool:
        return any(member.live for member in self.copies)


@dataclass(eq=False)
class Collection:
    """One creation of a name: a shuffle, or one version of a named block."""

    record: CollectionRecord
    progress_at: float
    expires_at: float = math.inf
    holds: int = 0
    outputs: dict[int, Output] = field(default_factory=dict)
    metas: dict[bytes, MetaRecord] = field(default_factory=dict)
    first_with_meta: dict[int, int] = field(default_factory=dict)
    without_copy: set[int] = field(default_factory=set)
    table_version: int = 0
    _table: Table | None = None

    def __str__(self) -> str:
        return f"{self.record.spec.kind} {self.record.name.name!r}"

    @property
    def complete(self) -> bool:
        return len(self.outputs) == self.record.spec.outputs

    def add(self, record: OutputRecord) -> Output:
        output = self.outputs[record.number] = Output(self, record)
        self.first_with_meta.setdefault(record.meta, record.number)
        self.without_copy.add(record.number)
        return output

    def table(self) -> Table:
        if self._table is None or self._table.version != self.table_version:
            outputs = [self.outputs[number] for number in range(len(self.outputs))]
            copies = [(o.record.number, m, id) for o in outputs for m, id in o.copies.items()]
            places = {member: n for n, member in enumerate({c[1]: None for c in copies})}
            self._table = Table(
                version=self.table_version,
                sizes=_array(output.record.size_bytes for output in outputs),
                footers=_array(output.record.footer_bytes for output in outputs),
                meta_of=_array(output.record.meta for output in outputs),
                metas=list(self.metas),
                copy_outputs=_array(number for number, _, _ in copies),
                copy_nodes=_array(places[member] for _, member, _ in copies),
                copy_ids=_array(id for _, _, id in copies),
                nodes=[member.status for member in places],
            )
        return self._table

    def entry(self, lost: int) -> Entry:
        record = self.record
        return Entry(
            name=record.name,
            kind=record.spec.kind,
            version=record.version,
            outputs=record.spec.outputs,
            partitions=record.spec.partitions,
            written=len(self.outputs),
            lost=lost,
            size_bytes=sum(output.record.size_bytes for output in self.outputs.values()),
            aborted=record.aborted,
        )


def _array(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, "<i8").tobytes()
