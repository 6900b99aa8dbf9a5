"""The messages by which the cluster is watched. The state machine knows nothing of them."""

from dataclasses import field
from typing import Literal

from shuffled.base.checks import check_int
from shuffled.protocol.codec import Request, message
from shuffled.protocol.registry import Entry, NodeStatus

RetryCause = Literal["link", "stale", "corrupt", "lost", "registry"]


@message
class Retried(Request[None]):
    """Most retries are those of clients, which nobody scrapes. It is never sent twice."""

    shows_journal = False
    cause: RetryCause
    count: int

    def __post_init__(self) -> None:
        check_int(self.count, "a count of retries", 1, 2**32)


@message
class Skew:
    bars: list[float]  # the largest of each range of partitions, as a share of the largest of all
    summary: str


@message
class Progress:
    entry: Entry
    unavailable: int  # outputs that were written, and have no live copy
    missing: str  # names those, and the ones that are not yet written
    skew: Skew | None


@message
class Waiting:
    who: str
    what: str
    age_s: float


@message
class PastEvent:
    kind: str
    text: str
    age_s: float


@message
class Overview:
    """What the status page shows. Its size does not grow with the data or the clients."""

    nodes: list[NodeStatus]
    names: list[Progress]
    more_names: int
    waits: list[Waiting]
    more_waits: int
    history: list[PastEvent]  # newest first
    faults: list[str] = field(default_factory=list)  # of the journal
    leader: str | None = None  # the name of this registry, if others may stand by


@message
class Survey(Request[Overview]):
    shows_journal = False
