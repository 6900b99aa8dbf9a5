"""The registry's picture of the cluster: members, collections, their outputs, and copies."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NoReturn

import numpy as np
import xxhash

from shuffled.base.errors import ConflictError, ProtocolError
from shuffled.base.wording import counted
from shuffled.protocol.codec import asdict, recast, replace
from shuffled.protocol.common import (
    LocationTable,
    Name,
    NodeInfo,
    NodeState,
    NodeStatus,
    Seal,
    Spec,
    Usage,
)
from shuffled.protocol.monitoring import Skew
from shuffled.protocol.registry import MAX_PULLS, Destination, Entry
from shuffled.registry.effects import Effects
from shuffled.registry.records import CollectionRecord, ItemRecord, MetaRecord, OutputRecord


@dataclass(eq=False)
class Peer:
    """This is what the registry keeps for one connection, of a client or of a node."""

    member: "Member | None" = None
    namespace: str | None = None  # of a client that is not closing
    process: str = ""  # what a client calls itself
    ip: str = ""
    holds: dict[int, "Collection"] = field(default_factory=dict)
    claimants: dict[int, None] = field(default_factory=dict)  # that have a claim through it

    def __str__(self) -> str:
        return f"{self.process or 'a client'} at {self.ip}"


@dataclass(eq=False)
class Member:
    """This is what the registry knows of a node that has not been found dead."""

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
    # Its copies that --persist has written (True), or has had to put off (False).
    on_disk: dict[int, bool] = field(default_factory=dict)
    draining_since: float | None = None
    is_stopping: bool = False  # so its drain cannot be cancelled
    cooldown_until: float = 0.0
    cooldown_s: float = 0.0  # not zero if its last attempt to fetch a copy failed
    unknown: dict[int, float] = field(default_factory=dict)  # copies, and when they are dropped

    # Its orders.
    drops: dict[int, None] = field(default_factory=dict)
    # A commit may cross these orders. If it counted, a sound copy could be dropped as one too many.
    dropping: set[int] = field(default_factory=set)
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
        return bool(self.drops or can_pull or self.tickets or self.draining != self.knows_draining)


@dataclass
class Broadcast:
    """This class keeps track of how an output travels to its readers' hosts."""

    awaited_on: set[str] = field(default_factory=set)  # hosts
    queue: dict[Member, None] = field(default_factory=dict)
    sources: dict[Member, Member] = field(default_factory=dict)  # of those that are fetching it
    fed: collections.Counter[Member] = field(default_factory=collections.Counter)
    extra: set[Member] = field(default_factory=set)  # who have it, or fetch it, only for readers


@dataclass(eq=False, slots=True)
class Output:
    """An output is a committed string of bytes, of which some nodes have a copy."""

    collection: "Collection"
    record: OutputRecord
    copies: dict[Member, int] = field(default_factory=dict)
    loss: str = "no node reported a copy after the registry's restart"
    pullers: tuple[Member, ...] = ()
    writer_waits_until: float = 0.0  # for its replicas, and would send it again after a loss
    pull_failure: str | None = None
    pulls_begun: tuple[Member, ...] = ()  # since it last gained a copy; each node at most twice
    spread: Broadcast | None = None

    @property
    def settled(self) -> list[Member]:
        return [member for member in self.copies if member.is_settled]

    @property
    def has_live_copy(self) -> bool:
        return any(member.live for member in self.copies)


IsGone = Callable[[Output], bool]


class Collection:
    """A collection is one creation of a name, or a part of one, with its committed outputs.

    Each kind of data has a subclass in `kinds`, which overrides those of the rules at the end of
    this class that it needs to. `Collections` creates, holds and ends the instances.
    """

    spec_type: ClassVar[type[Spec]]  # which a part may share with its parent
    record_type: ClassVar[type[CollectionRecord]]
    default_ttl_s: ClassVar[float] = 3600.0
    release_fate: ClassVar[str] = "was released"
    lists_gaps: ClassVar[bool] = False  # whether the status page names its missing outputs
    frees_outputs: ClassVar[bool] = False  # whether `spent_outputs` may return any

    def __init__(
        self, record: CollectionRecord, parent: "Collection | None", effects: Effects, now: float
    ) -> None:
        self.record = record
        self.name = Name(record.name.namespace, record.name.name)
        self.parent = parent
        self.parts: dict[str, Collection] = {}  # by their key
        self.effects = effects
        self.has_ended = False
        self.is_restored = False  # from the journal, so a node that has not reported may have it
        self.progress_at = now
        self.expires_at = math.inf
        self.holds = 0
        self.base_until = 0.0  # it is superseded, but hosts may yet fetch a difference from it
        self.replaced: Spec | None = None  # what its name had before, if it has outdated that
        self.outputs: dict[int, Output] = {}
        self.metas: dict[bytes, MetaRecord] = {}
        self.meta_bytes = 0
        self.first_with_meta: dict[int, int] = {}
        self.without_copy: set[int] = set()
        self.claimed: dict[int, None] = {}  # outputs that were claimed, and may be unwritten
        self.first_unclaimed = 0  # all outputs before it are written, or in `claimed`
        self.table_version = 0
        self._table: LocationTable | None = None

    def __str__(self) -> str:
        return f"{self.spec_type.kind} {self.name.name!r}"

    @property
    def full_label(self) -> str:
        return f"{self} in namespace {self.name.namespace!r}"

    @property
    def spec(self) -> Spec:
        return recast(self.spec_type, self.record)

    @property
    def complete(self) -> bool:
        return len(self.outputs) == self.record.outputs

    @property
    def is_staged(self) -> bool:
        """Whether it was created for a name that it has not yet been given."""
        return not (self.record.version or self.parent)

    @property
    def is_needed(self) -> bool:
        """Whether it stays even if its time is over."""
        return bool(self.holds or self.record.fallback)

    @property
    def replicas(self) -> int:
        return self.record.replicas or 1

    def update(self, **changes: object) -> None:
        self.record = replace(self.record, **changes)
        self.effects.save(self.record)

    def note_progress(self, now: float) -> None:
        self.progress_at = now
        if self.parent:
            self.parent.note_progress(now)

    def family(self) -> list["Collection"]:
        """Return this collection, its parts, their parts, and so on."""
        return [self, *(each for part in self.parts.values() for each in part.family())]

    def table(self, only: int | None = None) -> LocationTable:
        if only is not None:
            return self.table_of([self.outputs[only]], metas=[])
        if self._table is None or self._table.version != self.table_version:
            outputs = [self.outputs[number] for number in range(len(self.outputs))]
            self._table = self.table_of(outputs, list(self.metas))
        return self._table

    def table_of(self, outputs: list[Output], metas: list[bytes]) -> LocationTable:
        places = dict.fromkeys(member for output in outputs for member in output.copies)
        numbers = {member: number for number, member in enumerate(places)}
        return LocationTable(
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
            digest=xxhash.xxh3_128_digest(b"".join(output.record.digest for output in outputs)),
        )

    def entry(self, lost_outputs: Sequence[Output], now: float) -> Entry:
        lost = len(lost_outputs)
        record, spec_type, holders = self.record, self.spec_type, self.holders()
        outputs = [output for holder in holders for output in holder.outputs.values()]
        expected = sum(holder.record.outputs for holder in holders)
        return Entry(
            name=self.name,
            kind=spec_type.kind,
            category=spec_type.category,
            noun=spec_type.noun,
            summary=self.summary(len(outputs), expected, lost),
            version=record.version,
            outputs=expected,
            partitions=None,
            written=len(outputs),
            lost=lost,
            size_bytes=sum(output.record.size_bytes for output in outputs),
            aborted=record.aborted,
            replicas=self.replicas,
            short=sum(0 < len(each.copies) < self.replicas for each in outputs),
            unavailable=sum(not each.has_live_copy for each in outputs) - lost,
        )

    def refuse(self, difference: str) -> NoReturn:
        raise ConflictError(
            f"{self} {difference}: release it first, as with client.delete({self.name.name!r}), "
            "or use another name"
        )

    def check_argument(self, argument: str, found: object, stated: object) -> None:
        if stated != found and argument == "schema":
            self.refuse("exists with another schema")
        if stated != found:
            self.refuse(f"exists with {argument}={found!r}, not {stated!r}")

    def settled_ttl(self, spec: Spec) -> float:
        """Return the ttl of a kind in which the first caller to state one decides it."""
        is_open = self.record.ttl_s == self.default_ttl_s
        return spec.ttl_s if is_open and spec.ttl_s is not None else self.record.ttl_s

    # The rules that a kind may override.

    def reopen(self, spec: Spec) -> None:
        """Raise `ConflictError` unless a call with this spec of the same kind may open it."""
        existing = asdict(self.spec) | {"replicas": self.replicas}
        arguments, stated = {"outputs": f"{spec.noun}s", "ttl_s": "ttl"}, asdict(spec)
        for key in sorted(stated, key=lambda key: key in ("ttl_s", "replicas")):  # those last
            if stated[key] is not None:
                self.check_argument(arguments.get(key, key), existing[key], stated[key])

    @property
    def can_be_outdated(self) -> bool:
        return False

    def is_outdated_by(self, spec: Spec) -> bool:
        """Tell whether a call with this spec of the same kind takes the name away from it."""
        return False

    def take_over(self, old: "Collection") -> list["Collection"]:
        """Succeed an outdated collection, and return the earlier versions that are still of use."""
        return []

    def newest_version(self) -> "Collection | None":
        """Return what a reader of this collection's name gets."""
        return self

    @property
    def is_replaced(self) -> bool:
        """Whether another version has taken its place, so that no quota counts it."""
        return self.record.superseded

    @property
    def can_give_way(self) -> bool:
        """Whether a fallback may take its place, now that some of it is lost."""
        return True

    def lacks(self, destination: Destination) -> bool:
        """Tell whether a commit to this destination makes a new output."""
        if not 0 <= destination.output < self.record.outputs:
            raise ProtocolError(f"{self} has no output {destination.output}")
        return destination.output not in self.outputs

    def acknowledge(self, destination: Destination, is_gone: IsGone, now: float) -> bytes:
        """Act on the attachment of a commit, also of a repeated one, and return the receipt."""
        return b""

    def spent_outputs(self, now: float) -> list[Output]:
        """Return the outputs that are no longer of use, although the collection stays."""
        return []

    def admit(self, number: int, seal: Seal) -> None:
        """Refuse an output, or take note of it, before it is committed for the first time."""

    def explain_conflict(self, number: int) -> str:
        """Say what to do about an output that is committed a second time with other bytes."""
        return (
            f"{self.spec_type.noun} {number} of {self} was committed with other rows, other types "
            "or in another order: make its producer deterministic, or release the "
            f"{self.spec_type.kind}"
        )

    def take_in(self, record: ItemRecord) -> None:
        """Add what a record says, whether the record is new or comes from the journal."""
        if isinstance(record, MetaRecord):
            self.metas[record.meta] = record
            self.meta_bytes += len(record.meta)
        elif isinstance(record, OutputRecord):
            self.outputs[record.number] = Output(self, record)
            self.first_with_meta.setdefault(record.meta, record.number)
            self.without_copy.add(record.number)

    def clear(self) -> None:
        """Forget all that `take_in` was given, and delete it from the journal."""
        for record in (*(each.record for each in self.outputs.values()), *self.metas.values()):
            self.effects.delete(record)
        self.outputs.clear()
        self.metas.clear()
        self.without_copy.clear()

    def expiry(self, now: float) -> tuple[float, str]:
        """Return when and how it ends, if nobody holds it from now on."""
        return now + self.record.ttl_s, f"expired after its ttl of {self.record.ttl_s:g} s"

    def kept_bases(self) -> list["Collection"]:
        """Return the superseded versions that are kept only for the sake of this one."""
        return []

    def earlier_versions(self, output: Output) -> list[Output]:
        """Return the outputs from which a node could fetch this one as a difference, best first."""
        return []

    def holders(self) -> list["Collection"]:
        """Return the collections whose outputs a listing counts for this name."""
        return [self]

    def summary(self, written: int, expected: int, lost: int) -> str:
        """Say for a listing how far the holders are written."""
        state = f"{written} of {expected} {self.spec_type.noun}s written"
        return state + (f", {lost} lost" if lost else "")

    def name_outputs(self, outputs: Sequence[Output]) -> str:
        """Name some of its outputs in a message."""
        return f"{counted(len(outputs), self.spec_type.noun)} of {self}"

    def skew(self) -> Skew | None:
        """Show for the status page how unevenly its bytes are spread, if that can matter."""
        return None


def _array(numbers: Iterable[int]) -> bytes:
    return np.fromiter(numbers, "<i8").tobytes()
