"""Keeps each output at its number of replicas. No I/O.

First copies, repair after a loss and draining are one thing here: an output has too few copies on
settled nodes, so a node is told to fetch one; or it has too many, so one is dropped.
"""

import math
from collections.abc import Callable, Iterable

from shuffled.protocol.registry import MAX_PULLS
from shuffled.registry import broadcast
from shuffled.registry.effects import Effects
from shuffled.registry.members import Members
from shuffled.registry.model import Collection, Member, Output

FIRST_COOLDOWN_S = 3.0  # a node that failed to fetch a copy is given no other
MAX_COOLDOWN_S = 30.0
DRAIN_SHORT_S = 4.0  # before a drain makes do with fewer replicas; longer than SUSPECT_S
REWRITE_S = 10.0  # a writer whose only copy is lost before its replicas has this long to resend


def _hosts(members: list[Member]) -> set[str]:
    return {member.info.host_id for member in members}


def _is_being_persisted(output: Output, member: Member) -> bool:
    return member.info.persists and output.copies[member] not in member.on_disk


class _Ring:
    """This class picks among some nodes in turn, so that copies spread evenly."""

    def __init__(self, members: list[Member]) -> None:
        self._members = members
        self._hosts = _hosts(members)

    def pick(self, turn: int, taken: list[Member], hosts_taken: set[str]) -> Member | None:
        if self._hosts <= hosts_taken:
            return None
        for step in range(len(self._members)):
            member = self._members[(turn + step) % len(self._members)]
            if member not in taken and member.info.host_id not in hosts_taken:
                return member
        return None


class Replicas:
    """This class orders nodes to fetch and to drop copies, until each output has as many as it
    should.
    """

    def __init__(
        self,
        effects: Effects,
        members: Members,
        settles_at: float,
        on_change: Callable[[Collection], None],
    ) -> None:
        """`on_change` is given each collection whose copies may have changed."""
        self._on_change = on_change
        self._effects = effects
        self._members = members
        self._settles_at = settles_at
        self._rings: list[_Ring] = []
        self._look_again_at = math.inf
        self._turn = 0
        # Short of copies or hosts, with no node to take one.
        self._stranded: dict[Output, None] = {}

    def note_writer_waits(self, output: Output, now: float) -> None:
        """Note that the writer waits for the replicas, and could send the output again."""
        is_short = len(output.settled) < output.collection.replicas
        output.writer_waits_until = now + REWRITE_S if is_short else 0.0

    def review(self, now: float) -> None:
        members = self._members
        if members.recovering and now < self._settles_at:
            return  # after a restart, most outputs lack copies only until their nodes have reported
        if members.roster_changed or now >= self._look_again_at:
            members.roster_changed, self._rings, self._look_again_at = False, [], math.inf
            members.unreviewed |= self._stranded
        while members.unreviewed:
            outputs, members.unreviewed = members.unreviewed, {}
            for output in outputs:
                self._review(output, now)
                self._on_change(output.collection)

    def _review(self, output: Output, now: float) -> None:
        members, wanted = self._members, output.collection.replicas
        self._stranded.pop(output, None)
        self._effects.wake(output)
        extra = output.spread.extra if output.spread else set()
        settled = [member for member in output.settled if member not in extra]
        for member in output.settled if extra else ():
            is_elsewhere = member.info.host_id not in _hosts(settled)
            if member in extra and len(_hosts(settled) if is_elsewhere else settled) < wanted:
                extra.remove(member)
                settled.append(member)
        while len(settled) > wanted:
            settled.remove(surplus := _most_dispensable(output, settled))
            members.drop(surplus, output.copies[surplus])
        if not output.has_live_copy or len(_hosts(settled)) == wanted:
            for member in output.pullers:
                if not (member in extra and output.has_live_copy):
                    members.end_pull(member, output)
        else:
            self._order_pulls(output, settled, now)
        if output.spread:
            broadcast.feed(self._effects, output, output.spread)
        for member, copy_id in list(output.copies.items()):
            if member.draining_since is None or not settled:
                continue
            if member.on_disk.get(copy_id) and any(_is_being_persisted(output, e) for e in settled):
                continue
            # By then a replacement has had time to come, and a holder that is silent has shown it.
            makes_do_at = member.draining_since + DRAIN_SHORT_S
            if len(settled) == wanted or (now >= makes_do_at and not output.pullers):
                members.drop(member, copy_id)
            elif now < makes_do_at:
                self._look_again_at = min(self._look_again_at, makes_do_at)

    def _order_pulls(self, output: Output, settled: list[Member], now: float) -> None:
        """Order copies up to the number of replicas, and one more if that adds a host."""
        wanted = output.collection.replicas
        while len(taken := [*settled, *output.pullers]) < wanted or not output.pullers:
            target = self._pick(taken, _hosts(taken), now)
            if target is None and len(taken) < wanted:
                target = self._pick(taken, set(), now)
            if target is None:
                self._stranded[output] = None
                return
            output.pullers += (target,)
            target.to_pull[output] = None
            self._effects.wake(target)

    def _pick(self, taken: list[Member], hosts_taken: set[str], now: float) -> Member | None:
        """Pick a node for a new copy. A daemon is preferred to a client's own node."""
        if not self._rings:
            settled = [member for member in self._members.all.values() if member.is_settled]
            ready = [member for member in settled if member.cooldown_until <= now]
            rests = (member.cooldown_until for member in settled if member.cooldown_until > now)
            self._look_again_at = min([self._look_again_at, *rests])
            self._rings = [_Ring([member for member in ready if member.info.daemon]), _Ring(ready)]
        self._turn += 1
        picks = (ring.pick(self._turn, taken, hosts_taken) for ring in self._rings)
        return next(filter(None, picks), None)

    def start_pulls(self, member: Member) -> list[Output]:
        started = []
        while member.to_pull and len(member.pulling) < MAX_PULLS:
            del member.to_pull[output := next(iter(member.to_pull))]
            member.pulling[output] = None
            if output.pulls_begun.count(member) < 2:
                output.pulls_begun += (member,)
            started.append(output)
        return started

    def pull_failed(self, member: Member, output: Output, reason: str | None, now: float) -> None:
        if reason is None:
            self._members.end_pull(member, output)
        elif member in output.pullers:
            output.pull_failure = f"{member.info} could not take a copy: {reason}"
            self._effects.tell("copy_failed", output.pull_failure)
            member.cooldown_s = min(max(2 * member.cooldown_s, FIRST_COOLDOWN_S), MAX_COOLDOWN_S)
            member.cooldown_until = now + member.cooldown_s
            self._members.roster_changed = True
            self._members.cancel_pulls(member)

    def is_growing(self, outputs: Iterable[Output]) -> bool:
        """A node gives up a fetch that stalls, so its first attempt at an output is progress."""
        return any(
            not member.cooldown_s
            and output.pulls_begun.count(member) + (output in member.to_pull) < 2
            for output in outputs
            for member in output.pullers
        )

    def obstacle(self, outputs: Iterable[Output]) -> str:
        """Say why these outputs do not have their copies yet."""
        obstacle = "no other live node can take a copy; start one with `shuffled serve --join`"
        if silent := next((each for each in self._members.all.values() if not each.live), None):
            obstacle = f"{silent.info} does not answer, and {obstacle}"
        for output in outputs:
            if output.copies and not output.has_live_copy:  # So no other node can fetch it.
                return f"{next(iter(output.copies)).info} has the data, and does not answer"
            if any(_is_being_persisted(output, member) for member in output.settled):
                obstacle = "another node is writing a copy to its disk"
            if output.pull_failure:
                return output.pull_failure
            if output.pullers:
                obstacle = f"{output.pullers[0].info} is fetching a copy"
        return obstacle


def _most_dispensable(output: Output, holders: list[Member]) -> Member:
    """Prefer a node that shares its host, and then one whose copy is not on disk.

    After that come a client's own node, and the one that has been silent for longest.
    """
    hosts = [member.info.host_id for member in holders]

    def rank(member: Member) -> tuple[int, bool, bool, float]:
        info, is_on_disk = member.info, member.on_disk.get(output.copies[member])
        return hosts.count(info.host_id), not is_on_disk, not info.daemon, -member.heard_at

    return max(holders, key=rank)
