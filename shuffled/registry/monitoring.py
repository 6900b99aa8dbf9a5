"""What the registry records only so that people can see it, and the overview made of it. No I/O."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from shuffled.base.units import format_size
from shuffled.base.wording import counted, list_ids
from shuffled.net.latencies import Latencies
from shuffled.protocol import registry as m
from shuffled.protocol.kinds.weights import FindVersion
from shuffled.protocol.monitoring import Overview, PastEvent, Progress, RetryCause, Skew, Waiting
from shuffled.registry.members import outdated_journal
from shuffled.registry.model import Collection, Peer
from shuffled.registry.records import Event, EventKind
from shuffled.registry.state import Registry
from shuffled.registry.waits import Waits
from shuffled.rows.stored.tally import Tally

SHOWN_NAMES = 50
SHOWN_WAITS = 20
SHOWN_EVENTS = 20
SHOWN_BARS = 64


_ROUTINE: set[EventKind] = {"node_joined", "copy_failed"}  # would crowd out the rest
_MOST_IDS = 12
_MOST_WAITERS = 3


class Monitor:
    def __init__(self, state: Registry, clock: Callable[[], float]) -> None:
        self.waits = Waits(clock)
        self.latencies = Latencies()
        self.events = Counter[EventKind]()
        self.retries = Counter[RetryCause]()
        self.state = state
        self.leader: str | None = None
        self._clock = clock
        self._history = deque[tuple[Event, float]](maxlen=SHOWN_EVENTS)

    def note(self, event: Event) -> None:
        self.events[event.kind] += 1
        if event.kind not in _ROUTINE:
            self._history.appendleft((event, self._clock()))

    def nodes(self) -> list[m.NodeStatus]:
        statuses = (member.status for member in self.state.members.all.values())
        return sorted(statuses, key=lambda node: (node.info.name, node.info.incarnation))

    def entries(self) -> list[m.Entry]:
        return sorted(self.state.entries(m.ListNames(None), self._clock()), key=_by_name)

    def missing_copies(self) -> int:
        return sum(
            collection.replicas - len(output.copies)
            for collection in self.state.collections.named.values()
            for output in collection.outputs.values()
            if len(output.copies) < collection.replicas
        )

    def overview(self) -> Overview:
        entries, waits, now = self.entries(), self._waiting(), self._clock()
        shown = heapq.nsmallest(SHOWN_NAMES, entries, key=_urgency)
        named = self.state.collections.named
        return Overview(
            nodes=self.nodes(),
            names=[_progress(entry, named[entry.name]) for entry in shown],
            more_names=len(entries) - len(shown),
            waits=waits[:SHOWN_WAITS],
            more_waits=len(waits[SHOWN_WAITS:]),
            history=[PastEvent(event.kind, event.text, now - at) for event, at in self._history],
            faults=self.faults(),
            leader=self.leader,
        )

    def faults(self) -> list[str]:
        """What is wrong with the journal."""
        fault, members = self.state.effects.journal_fault, self.state.members.all.values()
        outdated = [outdated_journal(member) for member in members if member.unknown]
        return [*([str(fault)] if fault else []), *outdated[:1]]

    def _waiting(self) -> list[Waiting]:
        """One for all who wait for the same, with the age of the first of them."""
        groups: dict[str, tuple[float, dict[Peer, None]]] = {}
        for peer, request, age_s in self.waits.current():
            if what := self._awaited(request):
                groups.setdefault(what, (age_s, {}))[1][peer] = None
        return [Waiting(_who(list(who)), what, age_s) for what, (age_s, who) in groups.items()]

    def _awaited(self, request: m.Wait[Any]) -> str | None:
        match request:
            case m.ListNodes(at_least):
                return counted(at_least, "live node")
            case m.AwaitName(name, after_version):
                newer = f"a version after {after_version} of " if after_version else ""
                return f"{newer}{name.name!r} in namespace {name.namespace!r}"
            case FindVersion(id, after) if series := self.state.collections.all.get(id):
                return f"a version{f' after {after}' * (after >= 0)} of {series}"
            case m.Locate(id) | m.AwaitCopies(id) | m.Claim(id) | m.ClaimShard(id) | m.Bring(id):
                if collection := self.state.collections.all.get(id):
                    where = f"{collection} in namespace {collection.record.name.namespace!r}"
                    return f"{_lack(request, collection)} of {where}"
        return None


def _lack(request: m.Wait[Any], collection: Collection) -> str:
    spec = collection.record.spec
    if isinstance(request, m.AwaitCopies):
        return f"{collection.replicas} replicas"
    if isinstance(request, m.Bring):
        return "this host's copy"
    if isinstance(request, m.Claim):
        return f"another reader to recompute lost {spec.noun}s"
    unwritten = spec.outputs - len(collection.outputs)
    if isinstance(request, m.ClaimShard):
        return "other processes to load shards"
    if unwritten and isinstance(request, m.Locate) and request.only is None:
        return counted(unwritten, f"more {spec.noun}")
    return "a live copy"


def _who(peers: list[Peer]) -> str:
    names = [str(s.member.info) if s.member else s.process for s in peers[:_MOST_WAITERS]]
    more = len(peers) - len(names)
    return ", ".join(name or "a client" for name in names) + (f" and {more} more" if more else "")


def _by_name(entry: m.Entry) -> tuple[str, str]:
    return entry.name.namespace, entry.name.name


def _urgency(entry: m.Entry) -> tuple[bool, ...]:
    """Lower comes first."""
    is_under_way = entry.written < entry.outputs and entry.aborted is None
    return not entry.lost, not is_under_way, not entry.short, entry.kind == "block"


def _progress(entry: m.Entry, collection: Collection) -> Progress:
    outputs, noun, gaps = collection.outputs, collection.record.spec.noun, []
    unavailable = sorted(number for number, each in outputs.items() if not each.has_live_copy)
    if entry.aborted is not None or entry.kind == "block" or entry.variant:
        return Progress(entry, len(unavailable), "", None)
    if unavailable:
        gaps.append(f"no live copy of {list_ids(noun, unavailable, _MOST_IDS)}")
    if count := entry.outputs - entry.written:
        unwritten = (number for number in range(entry.outputs) if number not in outputs)
        more = f" and {count - _MOST_IDS} more" if count > _MOST_IDS else ""
        gaps.append(f"{list_ids(noun, itertools.islice(unwritten, _MOST_IDS))}{more} not written")
    skew = _skew(collection.tally, entry.written) if collection.tally else None
    return Progress(entry, len(unavailable), "; ".join(gaps), skew)


def _skew(tally: Tally, written: int) -> Skew | None:
    if (total_bytes := int(tally.sizes.sum())) <= 0:
        return None
    sizes = tally.sizes / np.diff(tally.edges)  # of a partition, on average in its bin
    peak = int(sizes.argmax())
    first, stop = tally.edges[peak : peak + 2].tolist()
    which = f"partition {first} has"
    if stop - first > 1:
        which = f"partitions {first} to {stop - 1} have"
    ratio = sizes[peak] * tally.edges[-1] / total_bytes
    summary = f"{which} {format_size(int(tally.sizes[peak]))}, {ratio:.1f} times the mean"
    if tally.maps < written:  # tallies are not journaled
        summary += f" (from {tally.maps} of the maps)"
    count = min(len(sizes), SHOWN_BARS)
    bars = np.maximum.reduceat(sizes, np.arange(count) * len(sizes) // count)
    return Skew((bars / sizes[peak]).tolist(), summary)
