"""The messages by which the cluster is watched. The state machine knows nothing of them."""

from typing import Literal

from shuffled.base.checks import check_int
from shuffled.protocol.codec import Request, Struct
from shuffled.protocol.common import NodeStatus
from shuffled.protocol.registry import Entry

RetryCause = Literal["link", "stale", "corrupt", "lost", "registry"]


class Retried(Request[None]):
    """This request reports retries for the metrics, since nobody scrapes clients.

    It is never sent twice.
    """

    shows_journal = False
    cause: RetryCause
    count: int

    def __post_init__(self) -> None:
        check_int(self.count, "a count of retries", 1, 2**32)


class Skew(Struct):
    """This message shows how unevenly the bytes of a shuffle are spread over its partitions."""

    bars: list[float]  # the largest of each range of partitions, as a share of the largest of all
    summary: str


class Progress(Struct):
    """This message describes one name on the status page."""

    entry: Entry
    unavailable: int  # outputs that were written, and have no live copy
    missing: str  # names those, and the ones that are not yet written
    skew: Skew | None


class Waiting(Struct):
    """This message tells who waits for what, and for how long so far."""

    who: str
    what: str
    age_s: float


class PastEvent(Struct):
    """This message is one line of the history on the status page."""

    kind: str
    text: str
    age_s: float


class Overview(Struct):
    """This message has all that the status page shows.

    Its size does not grow with the data or the clients.
    """

    nodes: list[NodeStatus]
    names: list[Progress]
    more_names: int
    waits: list[Waiting]
    more_waits: int
    history: list[PastEvent]  # newest first
    faults: list[str] = []  # of the journal
    leader: str | None = None  # the name of this registry, if others may stand by


class Survey(Request[Overview]):
    """This request asks for the overview of the cluster."""

    shows_journal = False
