"""Claims: of all processes that want an item of some work done, one at a time does it. No I/O.

Claims are not journaled. After a restart of the registry, their holders renew them.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from shuffled.protocol import claims as m
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import Blocked, handler
from shuffled.registry.kinds.dataset import LoadableState
from shuffled.registry.locating import Locating
from shuffled.registry.model import Collection, Peer

_Item = tuple[Hashable, int]  # the scope of its backlog, and its number


class _Backlog(NamedTuple):
    """This is what is left of some work."""

    scope: Hashable  # in which the items are numbered
    topic: Hashable
    candidates: list[int]  # the items that may be free, which need not be all that are left
    left: int
    lost: list[int]
    idle_s: float
    awaited: Callable[[], str]


@dataclass
class _Grant:
    """This is one claimant's right to one item, until a time."""

    claimant: int
    item: _Item
    topic: Hashable
    peer: Peer
    until: float
    grace_s: float


class Claims:
    """This class grants, renews and ends the claims on all work."""

    def __init__(self, collections: Collections, locating: Locating, settles_at: float) -> None:
        """Until `settles_at`, the holders from before a restart may still be on their way."""
        self._collections = collections
        self._locating = locating
        self._settles_at = settles_at
        self._by_item: dict[_Item, _Grant] = {}
        self._by_claimant: dict[int, _Grant] = {}
        self._in_grace: dict[int, _Grant] = {}  # whose connections have ended

    @handler
    def _claim(self, request: m.Claim, peer: Peer, now: float) -> m.Claimed | Blocked:
        work, claimant = request.work, request.claimant
        backlog = self._backlog(work, now)
        candidates = [number for number in backlog.candidates if request.renew in (None, number)]
        if work.grace_s and request.renew is None and now < self._settles_at:
            candidates = []
        number = self._first_free(backlog.scope, candidates, claimant, now)
        if number is None and backlog.left and request.wait_s:
            return Blocked(backlog.topic, backlog.awaited)
        if number is not None and claimant is not None:
            item, until = (backlog.scope, number), now + work.lease_s
            self._add(_Grant(claimant, item, backlog.topic, peer, until, work.grace_s))
            if isinstance(work, m.MissingOutputs):
                self._collections.get(work.collection).claimed[number] = None
        return m.Claimed(number, backlog.left, backlog.lost, backlog.idle_s)

    @handler
    def _unclaim(self, request: m.Unclaim, peer: Peer, now: float) -> None:
        if grant := self._by_claimant.get(request.claimant):
            self._end(grant)

    def disconnect(self, peer: Peer, now: float) -> None:
        for claimant in peer.claimants:
            grant = self._in_grace[claimant] = self._by_claimant[claimant]
            grant.until = min(grant.until, now + grant.grace_s)
        self.tick(now)

    def tick(self, now: float) -> None:
        for grant in [each for each in self._in_grace.values() if each.until <= now]:
            self._end(grant)

    def _backlog(self, work: m.AnyWork, now: float) -> _Backlog:
        if isinstance(work, m.NameLock):
            lock = f"the lock of {work.name.name!r} in namespace {work.name.namespace!r}"
            return _Backlog(work, work, [0], 1, [], 0.0, lambda: lock)
        if isinstance(work, m.MissingTypes):
            loadable = self._collections.get_as(LoadableState, work.collection)
            left, idle_s = int(loadable.inferred_types is None), now - loadable.progress_at
            awaited = _awaiting("another process to infer the types", loadable)
            return _Backlog(work, loadable, [0] * left, left, [], idle_s, awaited)
        collection = self._collections.get(work.collection)
        lost = [output.record.number for output in self._locating.lost(collection, now)]
        noun, candidates, left = collection.spec_type.noun, lost, len(lost)
        awaited = _awaiting(f"another reader to recompute lost {noun}s", collection)
        if isinstance(work, m.MissingOutputs):
            candidates = [*lost, *_unwritten(collection)]
            left += collection.record.outputs - len(collection.outputs)
            awaited = _awaiting(f"other processes to load {noun}s", collection)
        idle_s = now - collection.progress_at
        return _Backlog(work.collection, collection, candidates, left, lost, idle_s, awaited)

    def _first_free(
        self, scope: Hashable, candidates: list[int], claimant: int | None, now: float
    ) -> int | None:
        """The item that this claimant has already comes first, so that a repeat gets it again."""
        free = None
        for number in candidates:
            grant = self._by_item.get((scope, number))
            if grant and grant.claimant == claimant:
                return number
            if free is None and (grant is None or grant.until <= now):
                free = number
        return free

    def _add(self, grant: _Grant) -> None:
        if earlier := self._by_item.get(grant.item):
            self._forget(earlier)
        if other_item := self._by_claimant.get(grant.claimant):
            self._end(other_item)
        self._by_item[grant.item] = self._by_claimant[grant.claimant] = grant
        grant.peer.claimants[grant.claimant] = None

    def _end(self, grant: _Grant) -> None:
        self._forget(grant)
        self._collections.effects.wake(grant.topic)

    def _forget(self, grant: _Grant) -> None:
        del self._by_item[grant.item], self._by_claimant[grant.claimant]
        del grant.peer.claimants[grant.claimant]
        self._in_grace.pop(grant.claimant, None)


def _awaiting(what: str, collection: Collection) -> Callable[[], str]:
    return lambda: f"{what} of {collection.full_label}"


def _unwritten(collection: Collection) -> list[int]:
    """Return the unwritten outputs that were claimed before, and the first of the others."""
    outputs = collection.outputs
    collection.claimed = {number: None for number in collection.claimed if number not in outputs}
    while collection.first_unclaimed in outputs or collection.first_unclaimed in collection.claimed:
        collection.first_unclaimed += 1
    is_left = collection.first_unclaimed < collection.record.outputs
    return [*collection.claimed, *[collection.first_unclaimed] * is_left]
