"""Keeps each output at its number of replicas. No I/O.

First copies, repair after a loss and draining are one thing here: an output has too few copies on
settled nodes, so a node is told to fetch one; or it has too many, so one is dropped.
"""

import math
from collections.abc import Iterable

from shuffled import config
from shuffled.registry.members import Members
from shuffled.registry.model import Member, Output
from shuffled.registry.records import Effects


class _Ring:
    """Nodes that take turns."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self._hosts = {member.info.host_id for member in members}

    def pick(self, turn: int, taken: list[Member], hosts_taken: set[str]) -> Member | None:
        if self._hosts <= hosts_taken:
            return None
        for step in range(len(self._members)):
            member = self._members[(turn + step) % len(self._members)]
            if member not in taken and member.info.host_id not in hosts_taken:
                return member
        return None


class Replicas:
    def __init__(self, effects: Effects, members: Members) -> None:
        self._effects = effects
        self._members = members
        self._rings: list[_Ring] = []
        self._next_rested_at = math.inf
        self._turn = 0
        self._stranded: dict[Output, None] = {}  # short of copies, with no node to take one

    def review(self, now: float) -> None:
        members = self._members
        if members.roster_changed or now >= self._next_rested_at:
            members.roster_changed, self._rings, self._next_rested_at = False, [], math.inf
            members.unreviewed |= self._stranded
        while members.unreviewed:
            outputs, members.unreviewed = members.unreviewed, {}
            for output in outputs:
                self._review(output, now)

    def _review(self, output: Output, now: float) -> None:
        members, wanted = self._members, output.collection.replicas
        self._stranded.pop(output, None)
        self._effects.wake(output)
        settled = output.settled
        while len(settled) > wanted:
            settled.remove(surplus := _most_dispensable(settled))
            members.drop(surplus, output.copies[surplus])
        if len(settled) == wanted or not output.has_live_copy:
            for member in output.pullers:
                members.end_pull(member, output)
        while output.has_live_copy and len(settled) + len(output.pullers) < wanted:
            if (target := self._pick([*settled, *output.pullers], now)) is None:
                self._stranded[output] = None
                break
            output.pullers += (target,)
            target.to_pull[output] = None
            self._effects.wake(target)
        if settled and not output.pullers:  # as many as there can be
            for member, copy_id in list(output.copies.items()):
                if member.draining:
                    members.drop(member, copy_id)

    def _pick(self, taken: list[Member], now: float) -> Member | None:
        """Another host if there is one, and a daemon before a client's own node."""
        if not self._rings:
            settled = [member for member in self._members.all.values() if member.is_settled]
            ready = [member for member in settled if member.rests_until <= now]
            rests = (member.rests_until for member in settled if member.rests_until > now)
            self._next_rested_at = min(rests, default=math.inf)
            self._rings = [_Ring([member for member in ready if member.info.daemon]), _Ring(ready)]
        self._turn += 1
        for hosts_taken in ({member.info.host_id for member in taken}, set()):
            for ring in self._rings:
                if member := ring.pick(self._turn, taken, hosts_taken):
                    return member
        return None

    def start_pulls(self, member: Member) -> list[Output]:
        started = []
        while member.to_pull and len(member.pulling) < config.MAX_PULLS:
            del member.to_pull[output := next(iter(member.to_pull))]
            member.pulling[output] = None
            started.append(output)
        return started

    def pull_failed(self, member: Member, output: Output, reason: str, now: float) -> None:
        if member in output.pullers:
            output.pull_failure = f"{member.info} could not take a copy: {reason}"
            self._effects.events.append(output.pull_failure)
            member.rests_until = now + config.PULL_REST_S
            self._members.roster_changed = True
            self._members.cancel_pulls(member)

    def is_growing(self, outputs: Iterable[Output]) -> bool:
        """A node gives up a fetch that stalls, so one that has not failed is progress."""
        return any(output.pullers and not output.pull_failure for output in outputs)

    def obstacle(self, outputs: Iterable[Output]) -> str:
        """Why these outputs do not have their copies yet."""
        obstacle = "no other live node can take a copy; start one with `shuffled serve --join`"
        for output in outputs:
            if output.pull_failure:
                return output.pull_failure
            if output.pullers:
                obstacle = f"{output.pullers[0].info} is fetching a copy"
        return obstacle


def _most_dispensable(holders: list[Member]) -> Member:
    """One that shares its host, else a client's own node, else the one least surely alive."""
    hosts = [member.info.host_id for member in holders]
    return max(holders, key=lambda m: (hosts.count(m.info.host_id), not m.info.daemon, -m.heard_at))
