"""Which nodes live, and which copies each of them holds. No I/O."""

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator

from shuffled.base.errors import ConflictError
from shuffled.protocol.codec import recast
from shuffled.protocol.common import NodeInfo
from shuffled.registry.effects import Effects, EventKind
from shuffled.registry.lockouts import Lockouts
from shuffled.registry.model import Collection, Member, Output, Peer
from shuffled.registry.records import NodeRecord, StoredNodeInfo

MAX_DEPARTED = 4096  # nodes that are remembered, to know a restart from a new node
SUSPECT_S = 3.0  # of silence, after which a node gets no reads or writes
NODE_RECONNECT_S = 2.0  # before a node whose connection closed counts as dead


UNKNOWN_COPY_S = 3600.0  # for the operator to restore the journal that knows it
NODES_TOPIC = "nodes"
DROPS_TOPIC = "drops"

_MOST_LOSSES = 3  # collections that one event names


def record_of(info: NodeInfo) -> NodeRecord:
    return NodeRecord(recast(StoredNodeInfo, info))


class Members:
    """This class lists the nodes, ends their leases, and attaches their copies to outputs."""

    def __init__(self, effects: Effects, lease_s: float, first_table_version: int) -> None:
        self.all: dict[str, Member] = {}
        # What `Replicas.review` has yet to look at.
        self.unreviewed: dict[Output, None] = {}
        self.roster_changed = False
        self.lockouts = Lockouts()
        # These hear of a node that is taken for dead, and whether it has yet to report its copies,
        # and of the incarnations whose copies have all been reported since.
        self.on_death: Callable[[Member, bool], None] = lambda member, is_unreported: None
        self.on_report: Callable[[list[str]], None] = lambda incarnations: None
        self._effects = effects
        self._lease_s = lease_s
        self._table_versions = itertools.count(first_table_version)
        self._awaited: set[Member] = set()
        self._departed = OrderedDict[str, str]()  # the last incarnation of each name, oldest first

    @property
    def recovering(self) -> bool:
        """Whether a node from before the registry's restart may still report copies."""
        return bool(self._awaited)

    def restore(self, record: NodeRecord, now: float) -> None:
        info = recast(NodeInfo, record.info)
        member = Member(info, now + self._lease_s, "did not come back after the registry's restart")
        self.all[info.incarnation] = member
        self._awaited.add(member)
        self.lockouts.begin(info, now)

    def join(self, peer: Peer, info: NodeInfo, now: float) -> None:
        self.lockouts.end(info.incarnation)
        member = self.all.get(info.incarnation)
        if member is None:
            member = self.all[info.incarnation] = Member(info, now, "")
            member.follows = self._predecessor(info)
        if member.peer is not None:
            member.peer.member = None
        self._set_live(member, False)
        member.info, member.peer, peer.member = info, peer, member
        member.unreported, member.drops, member.knows_draining = set(member.copies), {}, False
        member.dropping = set()
        self.heard(member, now)
        if info.persists or not info.embedded:  # else its copies end with the registry
            self._effects.save(record_of(info))
        for other in self.all.values():
            if other.info.port == info.port and other.info.ip == info.ip and other is not member:
                self._suspect(other, now, "was replaced by a new incarnation at its address")

    def succeed(self, member: Member, incarnations: list[str]) -> None:
        """Stop waiting for the nodes whose folders this one has adopted."""
        for incarnation in incarnations:
            # A folder can be cloned, so its earlier owner may still be there.
            if (
                (earlier := self.all.get(incarnation))
                and not earlier.live
                and earlier is not member
            ):
                self.remove(earlier, "has left its folder to a successor", "node_stopped")
                self.lockouts.end(incarnation)
                if member.unreported is not None:
                    member.follows = incarnation
        self.on_report([member.info.incarnation, *incarnations])

    def finish_joining(self, member: Member, succeeds: list[str], now: float) -> None:
        self.succeed(member, succeeds)
        self.lose(member, sorted(member.unreported or ()), "no longer has its copy")
        member.unreported = None
        self._awaited.discard(member)
        self._tell_of_arrival(member)
        self.heard(member, now)

    def _predecessor(self, info: NodeInfo) -> str | None:
        for other in self.all.values():
            is_namesake = other.info.name == info.name and other.info is not info
            if is_namesake and (not other.live or other.info.address == info.address):
                return other.info.incarnation
        return self._departed.pop(info.name, None)

    def _tell_of_arrival(self, member: Member) -> None:
        earlier, member.follows = member.follows, None
        joined = f"{member.info} joined as {member.info.incarnation}"
        if earlier is None:
            self._effects.tell("node_joined", joined)
        elif earlier == member.info.incarnation:
            self._effects.tell("node_returned", f"{joined} again, after it was taken for dead")
        else:
            self._effects.tell("node_restarted", f"{joined}, restarted from {earlier}")

    def heard(self, member: Member, now: float) -> None:
        member.heard_at, member.dies_at = now, now + self._lease_s
        member.cause = f"was silent for its lease of {self._lease_s:g} s"
        self._set_live(member, member.unreported is None)

    def disconnect(self, member: Member, now: float) -> None:
        member.peer = None
        self.lockouts.begin(member.info, now)
        self._suspect(member, now, "closed its connection: it was stopped or killed")

    def note_refusal(self, incarnation: str, now: float) -> None:
        """Someone without a valid token claims to be this node, which shows that it still runs."""
        member = self.all.get(incarnation)
        if member and member.peer is None and member.info not in self.lockouts.refused():
            self.lockouts.begin(member.info, now)
            self._effects.tell("node_refused", f"{member.info} has another token than the registry")
        if (until := self.lockouts.note_refusal(incarnation, now)) and member:
            member.dies_at = max(member.dies_at, min(now + self._lease_s, until))
            member.cause = "was refused, as it has another token than the registry"

    def _suspect(self, member: Member, now: float, cause: str) -> None:
        """Give a node that is probably gone a moment to show that it is not.

        One that persists its copies keeps its lease, within which a successor may bring them back.
        """
        if not (member.info.persists and (member.copies or member in self._awaited)):
            member.dies_at = min(member.dies_at, now + NODE_RECONNECT_S)
        member.cause = cause
        self._set_live(member, False)

    def tick(self, now: float) -> None:
        self.lockouts.tick(now, self._lease_s)
        for member in list(self.all.values()):
            if now >= member.dies_at:
                self.on_death(member, member in self._awaited)
                self.remove(member, member.cause)
            elif now >= member.heard_at + SUSPECT_S:
                self._set_live(member, False)
            while member.unknown and next(iter(member.unknown.values())) <= now:
                del member.unknown[copy_id := next(iter(member.unknown))]
                self.drop(member, copy_id)

    def keep_unknown(self, member: Member, copy_ids: list[int], now: float) -> None:
        """A registry once acknowledged these copies, and this journal has no trace of that."""
        if news := [copy_id for copy_id in copy_ids if copy_id not in member.unknown]:
            member.unknown |= dict.fromkeys(news, now + UNKNOWN_COPY_S)
            self._effects.tell("journal_outdated", outdated_journal(member))

    def remove(self, member: Member, cause: str, event: EventKind = "node_died") -> None:
        self._effects.tell(event, f"{member.info} {cause}", member.info)
        self._set_live(member, False)
        if member.info.persists and event == "node_died":
            cause += " (a node that starts with its --dir brings back what it had persisted)"
        elif member.info.persists:
            cause = "ended before that was on its disk"
        self.lose(member, list(member.copies), cause)
        if member.peer is not None:
            member.peer.member = None
        del self.all[member.info.incarnation]
        self._awaited.discard(member)
        self._effects.delete(record_of(member.info))
        self._effects.wake(member)
        if not any(other.info.name == member.info.name for other in self.all.values()):
            self._departed[member.info.name] = member.info.incarnation
            if len(self._departed) > MAX_DEPARTED:
                self._departed.popitem(last=False)

    def drain(self, member: Member, now: float, *, is_stopping: bool = False) -> None:
        member.is_stopping |= is_stopping
        if not member.draining:
            member.draining_since = now
            self._effects.wake(member)
            self._effects.tell("node_draining", f"{member.info} is draining")
            self._state_changed(member)

    def peers_of(self, member: Member) -> Iterator[Member]:
        """Yield the other nodes that may take its copies, now or once they are back."""
        for other in self.all.values():
            if other is not member and (not other.draining or other.info.embedded):
                yield other

    def cancel_drain(self, member: Member) -> None:
        if member.is_stopping:
            raise ConflictError(f"{member.info} was told to stop, so its drain must go on")
        if member.draining:
            member.draining_since = None
            self._effects.wake(member)
            self._effects.tell("drain_cancelled", f"{member.info} takes data again")
            self._state_changed(member)

    def _set_live(self, member: Member, live: bool) -> None:
        if member.live != live:
            member.live = live
            self._state_changed(member)

    def _state_changed(self, member: Member) -> None:
        self.roster_changed = True
        self._effects.wake(NODES_TOPIC)
        for collection in dict.fromkeys(output.collection for output in member.copies.values()):
            self.changed(collection)
        self.unreviewed |= dict.fromkeys(member.copies.values())
        if not member.is_settled:
            self.cancel_pulls(member)

    def cancel_pulls(self, member: Member) -> None:
        for output in [*member.to_pull, *member.pulling]:
            self.end_pull(member, output)

    def end_pull(self, member: Member, output: Output) -> None:
        if member in output.pullers:
            output.pullers = tuple(other for other in output.pullers if other is not member)
            member.to_pull.pop(output, None)
            member.pulling.pop(output, None)
            self.unreviewed[output] = None
            self._effects.wake(member)

    def changed(self, collection: Collection) -> None:
        collection.table_version = next(self._table_versions)
        if collection.complete or collection.without_copy:
            self._effects.wake(collection)

    def attach(self, member: Member, copy_id: int, output: Output) -> bool:
        """Take a copy into account. Returns False if its node has another, or must drop it."""
        if member in output.pullers:
            member.cooldown_s = 0.0
            self.end_pull(member, output)
        if member in output.copies or copy_id in member.drops or copy_id in member.copies:
            return output.copies.get(member) == copy_id
        output.copies[member], member.copies[copy_id] = copy_id, output
        output.collection.without_copy.discard(output.record.number)
        output.pull_failure = None
        output.pulls_begun = ()
        self.unreviewed[output] = None
        self.changed(output.collection)
        return True

    def detach(self, member: Member, copy_id: int, why: str) -> None:
        if (output := member.copies.pop(copy_id, None)) is not None:
            del output.copies[member]
            member.on_disk.pop(copy_id, None)
            if not output.copies:
                output.collection.without_copy.add(output.record.number)
                output.loss = why
            self.unreviewed[output] = None
            self.changed(output.collection)

    def lose(self, member: Member, copy_ids: Iterable[int], cause: str) -> None:
        """Copies have gone that nobody ordered dropped. Tell of those that were the last."""
        losses, why = defaultdict[Collection, list[Output]](list), f"{member.info} {cause}"
        for copy_id in copy_ids:
            if (output := member.copies.get(copy_id)) and len(output.copies) == 1:
                losses[output.collection].append(output)
            self.detach(member, copy_id, why)
        if losses:
            named = ", ".join(
                f"{each.name_outputs(losses[each])} in namespace {each.name.namespace!r}"
                for each in sorted(losses, key=lambda each: -len(losses[each]))[:_MOST_LOSSES]
            )
            more = f" and {len(losses) - _MOST_LOSSES} more" if len(losses) > _MOST_LOSSES else ""
            self._effects.tell("data_lost", f"lost {named}{more} on {member.info}")

    def drop(self, member: Member, copy_id: int) -> None:
        self.detach(member, copy_id, "its copy was dropped")
        member.drops[copy_id] = None
        self._effects.wake(member)

    def confirm_drops(self, member: Member) -> None:
        if member.drops_done < member.drops_sent:
            member.drops_done = member.drops_sent
            self._effects.wake(DROPS_TOPIC)

    def pending_drops(self) -> dict[Member, int]:
        """Return what `drops_done` of each node will be, once it has obeyed the orders so far."""
        goals = {member: member.drops_sent + len(member.drops) for member in self.all.values()}
        return {member: goal for member, goal in goals.items() if member.drops_done < goal}


def outdated_journal(member: Member) -> str:
    return (
        "the journal seems to be an older copy or a new one, as it does not know "
        f"{len(member.unknown)} copies on {member.info}; they are kept for an hour, so that the "
        "registry can be restarted with the right journal"
    )
