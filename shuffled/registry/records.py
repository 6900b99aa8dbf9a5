"""What the registry must not forget, and the effects by which its state machine asks for I/O.

The records are the journal's format: a field may be added with a default, but never renamed.
Copies are not among them, because nodes report what they hold whenever they join.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shuffled.base.errors import JournalFullError, again
from shuffled.protocol.codec import Struct
from shuffled.protocol.registry import Name, NodeInfo, Spec


class ClusterRecord(Struct):
    id: bytes

    @property
    def key(self) -> bytes:
        return b""


class NodeRecord(Struct):
    """A node to wait for after a restart, before an output without copies counts as lost."""

    info: NodeInfo

    @property
    def key(self) -> bytes:
        return self.info.incarnation.encode(errors="surrogatepass")


class CollectionRecord(Struct):
    id: bytes
    name: Name
    spec: Spec
    version: int  # 0 while it is staged
    aborted: str | None = None
    superseded: bool = False  # by a newer version, and kept only for reads that have begun
    has_appeared: bool = False  # of a version of weights
    attempts: list[str] = []  # noqa: RUF012  # of a series of weights, the latest last

    @property
    def key(self) -> bytes:
        return self.id


class MetaRecord(Struct):
    collection: bytes
    number: int
    meta: bytes

    @property
    def key(self) -> bytes:
        return self.collection + self.number.to_bytes(4)


class OutputRecord(Struct):
    collection: bytes
    number: int
    digest: bytes
    size_bytes: int
    footer_bytes: int
    meta: int
    footer: bytes | None = None

    @property
    def key(self) -> bytes:
        return self.collection + self.number.to_bytes(4)


class DigestRecord(Struct):
    """What a shard of a stream held when it was first loaded, into whichever window."""

    collection: bytes
    number: int
    digest: bytes

    @property
    def key(self) -> bytes:
        return self.collection + self.number.to_bytes(4)


class Tombstone(Struct):
    """Tells old handles what happened, and lets a name's versions go on counting."""

    id: bytes
    name: Name
    version: int
    fate: str

    @property
    def key(self) -> bytes:
        return self.id


OfCollection = CollectionRecord | MetaRecord | OutputRecord | DigestRecord | Tombstone
Record = ClusterRecord | NodeRecord | OfCollection
Change = tuple[Record, bool]  # and whether it is saved or deleted

RECORD_KINDS: dict[str, type[Record]] = {
    "cluster": ClusterRecord,
    "node": NodeRecord,
    "collection": CollectionRecord,
    "meta": MetaRecord,
    "output": OutputRecord,
    "digest": DigestRecord,
    "tombstone": Tombstone,
}


EventKind = Literal[
    "registry_started",
    "node_joined",
    "node_restarted",
    "node_returned",
    "node_draining",
    "node_stopped",
    "node_died",
    "data_lost",
    "copy_failed",
    "journal_full",
    "journal_writable",
    "journal_outdated",
]


class Event(NamedTuple):
    """For the log, the metrics and the status page."""

    kind: EventKind
    text: str


@dataclass
class Effects:
    """Work for whoever drives the state machine. Changes must be durable before any answer."""

    changes: list[Change] = field(default_factory=list)
    topics: dict[Hashable, None] = field(default_factory=dict)  # whose waiters should look again
    events: list[Event] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    journal_fault: JournalFullError | None = None  # set by the driver, while the disk is full

    def check_room(self) -> None:
        """Call this ahead of a change that a crash must not undo. All others free something."""
        if self.journal_fault:
            raise again(self.journal_fault)

    def wake(self, topic: Hashable) -> None:
        self.topics[topic] = None

    def tell(self, kind: EventKind, text: str) -> None:
        self.events.append(Event(kind, text))

    def save(self, record: Record) -> None:
        self.changes.append((record, True))

    def delete(self, record: Record) -> None:
        self.changes.append((record, False))
