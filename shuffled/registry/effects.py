"""The effects by which the registry's state machine asks for I/O. No I/O."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shuffled.base.errors import JournalFullError, again
from shuffled.protocol.common import NodeInfo
from shuffled.registry.records import Change, JournalRecord

EventKind = Literal[
    "registry_started",
    "node_joined",
    "node_restarted",
    "node_returned",
    "node_draining",
    "drain_cancelled",
    "node_refused",
    "node_stopped",
    "node_died",
    "data_lost",
    "data_removed",
    "quota_set",
    "queue_aborted",
    "copy_failed",
    "journal_full",
    "journal_writable",
    "journal_outdated",
]


class Event(NamedTuple):
    """This is something that has happened, for the log, the metrics and the status page."""

    kind: EventKind
    text: str
    node: NodeInfo | None = None  # that has ended


@dataclass
class Effects:
    """This class collects the work for whoever drives the state machine.

    The changes must be durable before any answer that could show them is sent.
    """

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

    def tell(self, kind: EventKind, text: str, node: NodeInfo | None = None) -> None:
        self.events.append(Event(kind, text, node))

    def save(self, record: JournalRecord) -> None:
        self.changes.append((record, True))

    def delete(self, record: JournalRecord) -> None:
        self.changes.append((record, False))
