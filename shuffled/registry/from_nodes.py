"""The registry's answers to nodes. No I/O."""

import itertools

from shuffled.base.errors import ProtocolError, StaleError
from shuffled.protocol import registry as m
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.registry import PAGE_ENTRIES
from shuffled.registry import broadcast
from shuffled.registry.collections import Collections, released
from shuffled.registry.handlers import Blocked, handler
from shuffled.registry.kinds.block import BlockHandlers
from shuffled.registry.locating import Locating
from shuffled.registry.members import Members
from shuffled.registry.model import Member, Output, Peer
from shuffled.registry.quotas import Quotas
from shuffled.registry.replicas import Replicas

_MOST_PEERS = 8


def member_of(peer: Peer) -> Member:
    if peer.member is None:
        raise StaleError("the registry does not know this node, which must join again")
    return peer.member


class FromNodes:
    """This class has the handlers by which nodes join, commit copies, take orders and leave."""

    def __init__(
        self,
        members: Members,
        collections: Collections,
        replicas: Replicas,
        locating: Locating,
        blocks: BlockHandlers,
        quotas: Quotas,
        welcome: m.Welcome,
    ) -> None:
        self.is_stopping = False  # the registry is, which the nodes learn with their orders
        self._members = members
        self._collections = collections
        self._replicas = replicas
        self._locating = locating
        self._blocks = blocks
        self._quotas = quotas
        self._welcome = welcome

    @handler
    def _join(self, request: m.Join, peer: Peer, now: float) -> m.Welcome:
        if peer.member is not None:
            raise ProtocolError("a node has already joined on this connection")
        self._members.join(peer, request.info, now)
        if request.draining:
            self._members.drain(member_of(peer), now)
        return self._welcome

    @handler
    def _report(self, request: m.Report, peer: Peer, now: float) -> None:
        member, foreign, unknown = member_of(peer), 0, []
        for held in request.copies:
            is_foreign = not (held.pending or self._collections.is_ours(held.collection))
            if is_foreign and self._welcome.epoch:  # Someone may have yet to move the journal here.
                unknown.append(held.copy_id)
                continue
            foreign += is_foreign
            collection = self._collections.all.get(held.collection)
            output = collection.outputs.get(held.output) if collection else None
            known = output is not None and output.record.digest == held.digest
            if known and output and self._members.attach(member, held.copy_id, output):
                if member.unreported is not None:
                    member.unreported.discard(held.copy_id)
            elif held.pending and member.unreported is not None:
                member.unreported.discard(held.copy_id)
            elif not known and self._collections.has_forgotten(held):
                unknown.append(held.copy_id)
            else:
                self._members.drop(member, held.copy_id)
        self._persisted(m.Persisted(request.outcomes), peer, now)
        self._members.keep_unknown(member, unknown, now)
        if foreign:
            self._collections.effects.warnings.append(
                f"{member.info} must drop {foreign} copies from a registry with another journal"
            )
        if request.last and member.unreported is None:  # it has adopted a folder while it runs
            self._members.succeed(member, request.succeeds)
        elif request.last:
            self._members.finish_joining(member, request.succeeds, now)

    @handler
    def _persisted(self, request: m.Persisted, peer: Peer, now: float) -> None:
        member = member_of(peer)
        for copy_id, is_on_disk in request.copies:
            if output := member.copies.get(copy_id):
                member.on_disk[copy_id] = is_on_disk
                self._members.unreviewed[output] = None

    @handler
    def _heartbeat(self, request: m.Heartbeat, peer: Peer, now: float) -> None:
        member_of(peer).usage = request.usage

    @handler
    def _take_orders(self, request: m.TakeOrders, peer: Peer, now: float) -> m.Orders | Blocked:
        # Orders that are lost with the connection are given again when the node reports.
        self._members.confirm_drops(member := member_of(peer))
        if request.wait_s and not (member.has_orders or self.is_stopping):
            return Blocked(member, None)
        drops = list(itertools.islice(member.drops, PAGE_ENTRIES))
        member.drops_sent += len(drops)
        member.dropping = set(drops)
        for copy_id in drops:
            del member.drops[copy_id]
        pulls = [self._pull(member, output) for output in self._replicas.start_pulls(member)]
        tickets, member.tickets, member.knows_draining = member.tickets, [], member.draining
        return m.Orders(drops, pulls, tickets, member.draining, self._last_peers(member))

    def _last_peers(self, member: Member) -> list[NodeInfo] | None:
        if not self.is_stopping:
            return None
        return [each.info for each in itertools.islice(self._members.peers_of(member), _MOST_PEERS)]

    def _pull(self, member: Member, output: Output) -> m.Pull:
        record, located = output.record, self._locating.alone(output)
        source, base = broadcast.source_for(member, output), _patch_base(member, output)
        return m.Pull(record.collection, record.number, record.digest, located, source, base)

    @handler
    def _commit(self, request: m.Commit, peer: Peer, now: float) -> m.Committed:
        member, destination = member_of(peer), request.destination
        if destination.block and (past := self._collections.ended(destination.collection)):
            if not past.version:  # else the commit only comes late
                raise released(past)
            return m.Committed(past.id, past.version, wanted=False)
        self._quotas.admit(destination, request.seal.size_bytes)  # before a version is replaced
        if destination.block is None:
            collection = self._collections.get(destination.collection)
        else:
            collection = self._blocks.version_for(destination.collection, destination.block, now)
        output = self._collections.commit(collection, destination, request.seal, now)
        is_there = request.has_copy and request.copy_id not in member.dropping
        wanted = bool(output and is_there and self._members.attach(member, request.copy_id, output))
        if output and collection.replicas > 1:
            self._replicas.note_writer_waits(output, now)
        if output:
            self._blocks.note_copy(output, request.content, now)
        receipt = collection.acknowledge(destination, self._locating.is_gone, now)
        self._collections.free_spent(collection, now)
        record = collection.record
        return m.Committed(
            record.id, record.version, wanted, collection.replicas, collection.is_staged, receipt
        )

    @handler
    def _pull_failed(self, request: m.PullFailed, peer: Peer, now: float) -> None:
        output = self._collections.output(request.collection, request.output)
        self._replicas.pull_failed(member_of(peer), output, request.reason, now)

    @handler
    def _lose(self, request: m.Lose, peer: Peer, now: float) -> None:
        self._members.lose(member_of(peer), [request.copy_id], request.reason)

    @handler
    def _leave(self, request: m.Leave, peer: Peer, now: float) -> None:
        self._members.remove(member_of(peer), "was stopped", "node_stopped")


def _patch_base(puller: Member, output: Output) -> m.PatchBase | None:
    """Find an earlier version that this node has, and that a holder of the output has too."""
    for earlier in output.collection.earlier_versions(output):
        holders = [each for each in output.copies if each.live and each in earlier.copies]
        if holders and puller in earlier.copies:
            incarnations = [each.info.incarnation for each in holders]
            ids = [earlier.copies[each] for each in holders]
            return m.PatchBase(earlier.copies[puller], incarnations, ids)
    return None
