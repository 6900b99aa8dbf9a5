"""Claims: of all processes that miss an output, one at a time writes it. No I/O."""

import dataclasses
from collections.abc import Iterable, Iterator

from shuffled.registry.model import Claimant, Collection, Peer
from shuffled.registry.records import Effects

CLAIM_S = 15.0  # unless it is renewed
LOADING_CLAIM_S = 6.0  # shorter, as a whole job waits for a shard, and loading one twice is safe


def unwritten(collection: Collection) -> Iterator[int]:
    """Those that were claimed before, and the first of the others."""
    outputs, claimants = collection.outputs, collection.claimants
    yield from (number for number in list(claimants) if number not in outputs)
    while collection.first_unclaimed in outputs or collection.first_unclaimed in claimants:
        collection.first_unclaimed += 1
    if collection.first_unclaimed < collection.record.spec.outputs:
        yield collection.first_unclaimed


def first_free(
    collection: Collection, wanted: Iterable[int], peer: Peer, hold: int | None, now: float
) -> int | None:
    """The claim that this hold has already comes first, so that a repeated request gets it."""
    free = None
    for number in wanted:
        if _is(claimant := collection.claimants.get(number), peer, hold):
            return number
        if free is None and (claimant is None or claimant.until <= now):
            free = number
    return free


def take(effects: Effects, collection: Collection, number: int, claimant: Claimant) -> None:
    if claimant.peer.claims.get(claimant.hold) != (collection, number):
        give_up(effects, claimant.peer, claimant.hold)
    collection.claimants[number] = claimant
    claimant.peer.claims[claimant.hold] = collection, number


def give_up(effects: Effects, peer: Peer, hold: int) -> None:
    if claim := peer.claims.pop(hold, None):
        collection, number = claim
        if (claimant := collection.claimants.get(number)) and _is(claimant, peer, hold):
            collection.claimants[number] = dataclasses.replace(claimant, hold=-1, until=0.0)
            effects.wake(collection)


def _is(claimant: Claimant | None, peer: Peer, hold: int | None) -> bool:
    return claimant is not None and claimant.peer is peer and claimant.hold == hold
