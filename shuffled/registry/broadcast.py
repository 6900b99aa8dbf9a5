"""Brings a block to its readers' hosts, along a tree in which each copy feeds a few. No I/O.

Such a copy is an extra one: it does not count as a replica, and is no surplus either.
"""

from shuffled.registry.effects import Effects
from shuffled.registry.members import Members
from shuffled.registry.model import Broadcast, Member, Output

MAX_FAN_OUT = 3  # copies that one holder sends of a block that many hosts read


def want(members: Members, output: Output, host_id: str, now: float) -> None:
    """Queue a node of this host for a copy, unless one has it or none has room."""
    if is_coming(output, host_id) or any(m.info.host_id == host_id for m in output.settled):
        return
    takers = [
        member
        for member in members.all.values()
        if member.info.host_id == host_id and member.is_settled and member.cooldown_until <= now
        if member.usage.has_room_for(output.record.size_bytes)
    ]
    if takers and output.has_live_copy:
        taker = max(takers, key=lambda member: (member in output.pullers, member.info.daemon))
        output.spread = spread = output.spread or Broadcast()
        spread.queue[taker] = None
        spread.awaited_on.add(host_id)
        members.unreviewed[output] = None


def is_coming(output: Output, host_id: str) -> bool:
    """Tell whether a host still awaits its copy. The topic `(output, host_id)` has the news."""
    return output.spread is not None and host_id in output.spread.awaited_on


def source_for(puller: Member, output: Output) -> str | None:
    source = output.spread.sources.get(puller) if output.spread else None
    return source.info.incarnation if source else None


def feed(effects: Effects, output: Output, spread: Broadcast) -> None:
    """Give each idle copy the next node in the queue."""
    holders = [member for member in output.copies if member.live]
    _forget_the_finished(output, spread, can_feed=bool(holders))
    busy = set(spread.sources.values())
    for source in sorted(holders, key=spread.fed.__getitem__):
        if not spread.queue or (spread.fed[source] >= MAX_FAN_OUT and spread.sources):
            break  # in the second case a fresh copy is on its way
        if source not in busy:
            del spread.queue[target := next(iter(spread.queue))]
            output.pullers += (target,)
            target.to_pull = {output: None, **target.to_pull}  # before repairs, as a reader waits
            effects.wake(target)
            spread.sources[target] = source
            spread.fed[source] += 1
            spread.extra.add(target)
    still = {member.info.host_id for member in (*spread.queue, *output.pullers)}
    for host_id in sorted(spread.awaited_on - still):
        spread.awaited_on.remove(host_id)
        effects.wake((output, host_id))


def _forget_the_finished(output: Output, spread: Broadcast, can_feed: bool) -> None:
    pullers = set(output.pullers)
    involved = pullers | output.copies.keys()
    spread.extra &= involved
    spread.sources = {m: source for m, source in spread.sources.items() if m in pullers}
    spread.queue = {m: None for m in spread.queue if can_feed and m.is_settled if m not in involved}
    for member in spread.fed.keys() - involved:
        del spread.fed[member]
