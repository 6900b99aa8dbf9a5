"""What the registry records only so that people can see it, and the overview made of it. No I/O."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from shuffled.base.wording import list_ids
from shuffled.net.latencies import Latencies
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Request
from shuffled.protocol.common import NodeStatus
from shuffled.protocol.monitoring import (
    DeadNode,
    FoundNoRoom,
    Moved,
    Overview,
    PastEvent,
    Progress,
    Retried,
    RetryCause,
    Survey,
    Waiting,
)
from shuffled.registry.effects import Event, EventKind
from shuffled.registry.health import Health
from shuffled.registry.model import Collection, Peer
from shuffled.registry.state import Registry
from shuffled.registry.throughput import Meter
from shuffled.registry.waits import Waits

SHOWN_NAMES = 50
SHOWN_LOSSES = 10
SHOWN_NAMESPACES = 20
SHOWN_WAITS = 20
SHOWN_EVENTS = 20
REQUESTS = Survey, Retried, Moved, FoundNoRoom


_ROUTINE: set[EventKind] = {
    "node_joined",
    "copy_failed",
    "data_removed",
}  # would crowd out the rest
_MOST_IDS = 12
_MOST_WAITERS = 3


class Monitor:
    """The monitor keeps events, waits and retries, and makes the overview from them."""

    def __init__(self, state: Registry, clock: Callable[[], float]) -> None:
        self.waits = Waits(clock)
        self.latencies = Latencies()
        self.events = Counter[EventKind]()
        self.retries = Counter[RetryCause]()
        self.health = Health()
        self.meter = Meter()
        self.state = state
        self.leader: str | None = None
        self._clock = clock
        self._history = deque[tuple[Event, float]](maxlen=SHOWN_EVENTS)

    def note(self, event: Event) -> None:
        self.events[event.kind] += 1
        self.health.note(event, self._clock())
        if event.kind not in _ROUTINE:
            self._history.appendleft((event, self._clock()))

    def answer(self, peer: Peer, request: Request[Any]) -> Overview | None:
        """Answer one of the `REQUESTS`."""
        match request:
            case Retried():
                self.retries[request.cause] += request.count
            case Moved():
                self.meter.add(request, self._clock())
            case FoundNoRoom():
                self.health.note_refusal(self.state, peer.namespace, request, self._clock())
            case _:
                return self.overview()
        return None

    def dead_nodes(self) -> list[DeadNode]:
        return self.health.dead_nodes(self.state, self._clock())

    def nodes(self) -> list[NodeStatus]:
        statuses = (member.status for member in self.state.members.all.values())
        return sorted(statuses, key=lambda node: (node.info.name, node.info.incarnation))

    def entries(self) -> list[m.Entry]:
        return sorted(self.state.entries(self._clock()), key=_by_name)

    def missing_copies(self) -> int:
        return sum(
            collection.replicas - len(output.copies)
            for collection in self.state.collections.named.values()
            for output in collection.outputs.values()
            if len(output.copies) < collection.replicas
        )

    def overview(self, matches: Callable[[str], bool] = lambda text: True) -> Overview:
        """`matches` chooses the names, namespaces and waits, before those are cut to a few."""
        now, named = self._clock(), self.state.collections.named
        entries, totals = self.entries(), self.state.quotas.totals()
        losses = sorted((each for each in entries if each.lost or each.unavailable), key=_urgency)
        chosen = [each for each in entries if matches(_words_of(each))]
        spaces = [each for each in totals if matches(each.namespace)]
        spaces.sort(key=lambda each: -each.size_bytes)
        waits = [each for each in self._waiting() if matches(f"{each.who} {each.what}")]
        shown = heapq.nsmallest(SHOWN_NAMES, chosen, key=_urgency)
        return Overview(
            problems=self.health.problems(self.state, entries, totals, now),
            losses=[_progress(entry, named[entry.name]) for entry in losses[:SHOWN_LOSSES]],
            more_losses=len(losses[SHOWN_LOSSES:]),
            throughput=self.meter.rates(now),
            stored_names=len(entries),
            stored_bytes=sum(each.size_bytes for each in totals),
            nodes=self.nodes(),
            dead_nodes=self.dead_nodes(),
            namespaces=spaces[:SHOWN_NAMESPACES],
            more_namespaces=len(spaces[SHOWN_NAMESPACES:]),
            names=[_progress(entry, named[entry.name]) for entry in shown],
            more_names=len(chosen) - len(shown),
            waits=waits[:SHOWN_WAITS],
            more_waits=len(waits[SHOWN_WAITS:]),
            history=[PastEvent(event.kind, event.text, now - at) for event, at in self._history],
            leader=self.leader,
        )

    def _waiting(self) -> list[Waiting]:
        """Make one line for all who wait for the same, with the age of the first of them."""
        groups: dict[str, tuple[float, dict[Peer, None]]] = {}
        for peer, awaited, age_s in self.waits.current():
            groups.setdefault(awaited(), (age_s, {}))[1][peer] = None
        return [Waiting(_who(list(who)), what, age_s) for what, (age_s, who) in groups.items()]


def _who(peers: list[Peer]) -> str:
    names = [str(s.member.info) if s.member else s.process for s in peers[:_MOST_WAITERS]]
    more = len(peers) - len(names)
    return ", ".join(name or "a client" for name in names) + (f" and {more} more" if more else "")


def _words_of(entry: m.Entry) -> str:
    return f"{entry.name.namespace} {entry.name.name} {entry.kind} {entry.summary}"


def _by_name(entry: m.Entry) -> tuple[str, str]:
    return entry.name.namespace, entry.name.name


def _urgency(entry: m.Entry) -> tuple[bool, ...]:
    """Return a sort key that puts losses first, then writes and queues, then missing replicas."""
    is_under_way = entry.written < entry.outputs and entry.aborted is None
    is_under_way |= entry.backlog is not None
    return not entry.lost, not is_under_way, not entry.short, entry.category == "block"


def _progress(entry: m.Entry, collection: Collection) -> Progress:
    outputs, noun, gaps = collection.outputs, entry.noun, []
    unavailable = sorted(number for number, each in outputs.items() if not each.has_live_copy)
    if entry.aborted is not None or not collection.lists_gaps:
        return Progress(entry, len(unavailable), "", None)
    if unavailable:
        gaps.append(f"no live copy of {list_ids(noun, unavailable, _MOST_IDS)}")
    if count := entry.outputs - entry.written:
        unwritten = (number for number in range(entry.outputs) if number not in outputs)
        more = f" and {count - _MOST_IDS} more" if count > _MOST_IDS else ""
        gaps.append(f"{list_ids(noun, itertools.islice(unwritten, _MOST_IDS))}{more} not written")
    return Progress(entry, len(unavailable), "; ".join(gaps), collection.skew())
