"""The messages by which the cluster is watched. The state machine knows nothing of them."""

from dataclasses import dataclass
from typing import Literal

from shuffled import config
from shuffled.registry.messages import Entry, NodeStatus
from shuffled.wire.messages import Request

RetryCause = Literal["link", "stale", "corrupt", "lost", "registry"]


@dataclass(frozen=True)
class Retried(Request[None]):
    """Most retries are those of clients, which nobody scrapes. It is never sent twice."""

    cause: RetryCause
    count: int

    def __post_init__(self) -> None:
        config.check_int(self.count, "a count of retries", 1, 2**32)


@dataclass(frozen=True)
class Skew:
    bars: list[float]  # the largest of each range of partitions, as a share of the largest of all
    summary: str


@dataclass(frozen=True)
class Progress:
    entry: Entry
    unavailable: int  # outputs that were written, and have no live copy
    missing: str  # names those, and the ones that are not yet written
    skew: Skew | None


@dataclass(frozen=True)
class Waiting:
    who: str
    what: str
    age_s: float


@dataclass(frozen=True)
class Happening:
    kind: str
    text: str
    age_s: float


@dataclass(frozen=True)
class Overview:
    """What the status page shows. Its size does not grow with the data or the clients."""

    nodes: list[NodeStatus]
    names: list[Progress]
    more_names: int
    waits: list[Waiting]
    more_waits: int
    history: list[Happening]  # newest first


@dataclass(frozen=True)
class Survey(Request[Overview]):
    pass
