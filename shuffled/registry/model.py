"""The registry's picture of the cluster: members, collections, their outputs, and copies."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from shuffled.base.wording import counted
from shuffled.protocol.registry import (
    MAX_PULLS,
    Entry,
    NodeInfo,
    NodeState,
    NodeStatus,
    Table,
    Usage,
)
from shuffled.registry.records import CollectionRecord, DigestRecord, MetaRecord, OutputRecord
from shuffled.rows.stored.tally import Tally


@dataclass(eq=False)
class Peer:
    """One connection to the registry."""

    member: "Member | None" = None
    namespace: str | None = None  # of a client that is not closing
    process: str = ""  # what a client calls itself
    holds: dict[int, "Collection"] = field(default_factory=dict)
    claims: dict[int, tuple["Collection", int]] = field(default_factory=dict)


@dataclass(eq=False)
class Member:
    """A node that is not known to be dead."""

    info: NodeInfo
    dies_at: float
    cause: str  # of its death, should that come
    peer: Peer | None = None
    follows: str | None = None  # until it has joined: the incarnation that had its name before
    live: bool = False
    heard_at: float = 0.0
    unreported: set[int] | None = None  # while it joins: copies that it has yet to confirm
    usage: Usage = field(default_factory=Usage)
    copies: dict[int, "Output"] = field(default_factory=dict)
    draining_since: float | None = None
    cooldown_until: float = 0.0
    cooldown_s: float = 0.0  # not zero if its last attempt to fetch a copy failed
    unknown: dict[int, float] = field(default_factory=dict)  # copies, and when they are dropped

    # Its orders.
    drops: dict[int, None] = field(default_factory=dict)
    drops_sent: int = 0
    drops_done: int = 0  # a node asks for its next orders when it has dropped these
    to_pull: dict["Output", None] = field(default_factory=dict)
    pulling: dict["Output", None] = field(default_factory=dict)
    tickets: list[bytes] = field(default_factory=list)
    knows_draining: bool = False

    @property
    def draining(self) -> bool:
        return self.draining_since is not None

    @property
    def is_settled(self) -> bool:
        """Whether its copies count as replicas, and it may be given more."""
        return self.live and not self.draining

    @property
    def status(self) -> NodeStatus:
        state: NodeState = "live" if self.is_settled else "draining" if self.live else "suspect"
        return NodeStatus(self.info, state, self.usage)

    @property
    def has_orders(self) -> bool:
        can_pull = self.to_pull and len(self.pulling) < MAX_PULLS
        return bool(self.drops or can_pull or self.tickets or self.draining > self.knows_draining)


@dataclass(frozen=True)
class Claimant:
    peer: Peer
    hold: int
    until: float


@dataclass
class Broadcast:
    """How a block travels to its readers' hosts."""

    awaited_on: set[str] = field(default_factory=set)  # hosts
    queue: dict[Member, None] = field(default_factory=dict)
    sources: dict[Member, Member] = field(default_factory=dict)  # of those that are fetching it
    fed: collections.Counter[Member] = field(default_factory=collections.Counter)
    extra: set[Member] = field(default_factory=set)  # who have it, or fetch it, only for readers


@dataclass(eq=False, slots=True)
class Output:
    collection: "Collection"
    record: OutputRecord
    copies: dict[Member, int] = field(default_factory=dict)
    loss: str = "no node reported a copy after the registry's restart"
    pullers: tuple[Member, ...] = ()
    attended_until: float = 0.0  # by its writer, who waits for replicas and would send it again
    pull_failure: str | None = None
    pulls_begun: tuple[Member, ...] = ()  # since it last gained a copy; each node at most twice
    spread: Broadcast | None = None

    @property
    def settled(self) -> list[Member]:
        return [member for member in self.copies if member.is_settled]

    @property
    def has_live_copy(self) -> bool:
        return any(member.live for member in self.copies)


@dataclass(eq=False)
class Collection:
    """One creation of a name: a shuffle, a dataset, or one version of a named block."""

    record: CollectionRecord
    progress_at: float
    expires_at: float = math.inf
    holds: int = 0
    base_until: float = 0.0  # it is superseded, but hosts may yet fetch a difference from it
    outputs: dict[int, Output] = field(default_factory=dict)
    metas: dict[bytes, MetaRecord] = field(default_factory=dict)
    meta_bytes: int = 0
    first_with_meta: dict[int, int] = field(default_factory=dict)
    without_copy: set[int] = field(default_factory=set)
    claimants: dict[int, Claimant] = field(default_factory=dict)  # by output, until it has a copy
    first_unclaimed: int = 0  # all outputs before it are written, or in `claimants`
    digests: dict[int, DigestRecord] = field(default_factory=dict)
    tally: Tally | None = None
    table_version: int = 0
    _table: Table | None = None

    def __str__(self) -> str:
        return f"{self.record.spec.title} {self.record.name.name!r}"

    def part(self, count: int) -> str:
        """Name so many of its outputs in a message."""
        spec = self.record.spec
        return str(self) if spec.kind == "block" else f"{counted(count, spec.noun)} of {self}"

    @property
    def complete(self) -> bool:
        return len(self.outputs) == self.record.spec.outputs

    @property
    def replicas(self) -> int:
        return self.record.spec.replicas or 1

    def add_meta(self, record: MetaRecord) -> None:
        self.metas[record.meta] = record
        self.meta_bytes += len(record.meta)

    def add_tally(self, packed: bytes) -> None:
        if (partitions := self.record.spec.partitions) > 1:
            self.tally = self.tally or Tally(partitions)
            self.tally.add_map(packed)

    def add(self, record: OutputRecord) -> Output:
        output = self.outputs[record.number] = Output(self, record)
        self.first_with_meta.setdefault(record.meta, record.number)
        self.without_copy.add(record.number)
        return output

    def table(self, only: int | None = None) -> Table:
        if only is not None:
            return self._table_of([self.outputs[only]], metas=[])
        if self._table is None or self._table.version != self.table_version:
            outputs = [self.outputs[number] for number in range(len(self.outputs))]
            self._table = self._table_of(outputs, list(self.metas))
        return self._table

    def _table_of(self, outputs: list[Output], metas: list[bytes]) -> Table:
        places = dict.fromkeys(member for output in outputs for member in output.copies)
        numbers = {member: number for number, member in enumerate(places)}
        return Table(
            version=self.table_version,
            sizes=_array(output.record.size_bytes for output in outputs),
            footers=_array(output.record.footer_bytes for output in outputs),
            meta_of=_array(output.record.meta for output in outputs),
            metas=metas,
            copy_outputs=_array(n for n, output in enumerate(outputs) for _ in output.copies),
            copy_nodes=_array(numbers[member] for output in outputs for member in output.copies),
            copy_ids=_array(id for output in outputs for id in output.copies.values()),
            nodes=[member.status for member in numbers],
            known_footers=[output.record.footer for output in outputs],
        )

    def entry(self, lost: int, parts: dict[bytes, dict[str, "Collection"]]) -> Entry:
        """A stream or a series is listed with what its parts hold."""
        record, holders = self.record, [self]
        for holder in holders if record.spec.variant else ():
            holders += parts.get(holder.record.id, {}).values()
        holders = holders[1:] if record.spec.variant else holders
        outputs = [output for holder in holders for output in holder.outputs.values()]
        return Entry(
            name=record.name,
            kind=record.spec.kind,
            version=record.version,
            outputs=sum(holder.record.spec.outputs for holder in holders),
            partitions=record.spec.partitions,
            written=len(outputs),
            lost=lost,
            size_bytes=sum(output.record.size_bytes for output in outputs),
            aborted=record.aborted,
            replicas=self.replicas,
            short=sum(0 < len(each.copies) < self.replicas for each in outputs),
            unavailable=sum(not each.has_live_copy for each in outputs) - lost,
            variant=record.spec.variant,
        )


def _array(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, "<i8").tobytes()
