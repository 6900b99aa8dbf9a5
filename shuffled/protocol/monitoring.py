"""The messages by which the cluster is watched. The state machine knows nothing of them."""

from typing import Literal

from shuffled.base.checks import check_int
from shuffled.protocol.codec import Request, Struct
from shuffled.protocol.common import NodeStatus
from shuffled.protocol.registry import Entry

RetryCause = Literal["link", "stale", "corrupt", "lost", "registry"]


class Retried(Request[None]):
    """Most retries are those of clients, which nobody scrapes. It is never sent twice."""

    shows_journal = False
    cause: RetryCause
    count: int

    def __post_init__(self) -> None:
        check_int(self.count, "a count of retries", 1, 2**32)


class Skew(Struct):
    bars: list[float]  # the largest of each range of partitions, as a share of the largest of all
    summary: str


class Progress(Struct):
    entry: Entry
    unavailable: int  # outputs that were written, and have no live copy
    missing: str  # names those, and the ones that are not yet written
    skew: Skew | None


class Waiting(Struct):
    who: str
    what: str
    age_s: float


class PastEvent(Struct):
    kind: str
    text: str
    age_s: float


class Overview(Struct):
    """What the status page shows. Its size does not grow with the data or the clients."""

    nodes: list[NodeStatus]
    names: list[Progress]
    more_names: int
    waits: list[Waiting]
    more_waits: int
    history: list[PastEvent]  # newest first
    faults: list[str] = []  # of the journal
    leader: str | None = None  # the name of this registry, if others may stand by


class Survey(Request[Overview]):
    shows_journal = False
