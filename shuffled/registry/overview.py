"""The messages by which the cluster is watched. The state machine knows nothing of them."""

from typing import Literal

from shuffled import config
from shuffled.registry.messages import Entry, NodeStatus
from shuffled.wire.messages import Request, message

RetryCause = Literal["link", "stale", "corrupt", "lost", "registry"]


@message
class Retried(Request[None]):
    """Most retries are those of clients, which nobody scrapes. It is never sent twice."""

    cause: RetryCause
    count: int

    def __post_init__(self) -> None:
        config.check_int(self.count, "a count of retries", 1, 2**32)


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
class Happening:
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
    history: list[Happening]  # newest first


@message
class Survey(Request[Overview]):
    pass
