"""Claims: of all readers that miss a lost output, one at a time writes it again. No I/O."""

from collections.abc import Iterable

from shuffled import config
from shuffled.registry.model import Claimant, Output, Session
from shuffled.registry.records import Effects


def first_free(lost: Iterable[Output], session: Session, hold: int, now: float) -> Output | None:
    for output in lost:
        claimant = output.claimant
        if claimant is None or claimant.until <= now or _is(claimant, session, hold):
            return output
    return None


def take(effects: Effects, output: Output, session: Session, hold: int, now: float) -> None:
    if session.claims.get(hold) is not output:
        give_up(effects, session, hold)
    output.claimant = Claimant(session, hold, now + config.CLAIM_S)
    session.claims[hold] = output


def give_up(effects: Effects, session: Session, hold: int) -> None:
    output = session.claims.pop(hold, None)
    if output and output.claimant and _is(output.claimant, session, hold):
        output.claimant = None
        effects.wake(output.collection)


def _is(claimant: Claimant, session: Session, hold: int) -> bool:
    return claimant.session is session and claimant.hold == hold
