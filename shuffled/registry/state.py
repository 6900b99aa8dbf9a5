"""The registry as a state machine: requests and the time go in, answers and effects come out."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import Any, cast

from shuffled.base.checks import MAX_NAME_CHARS
from shuffled.base.errors import StaleError
from shuffled.base.version import VERSION
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Reply, Request
from shuffled.protocol.kinds import weights as w
from shuffled.protocol.registry import HEARTBEAT_S, MAX_REASON_CHARS, MAX_TUNNELS
from shuffled.registry import broadcast, claims
from shuffled.registry.bases import Bases
from shuffled.registry.collections import Collections
from shuffled.registry.from_nodes import FromNodes, member_of
from shuffled.registry.kinds.weights import Series
from shuffled.registry.locating import Locating
from shuffled.registry.members import NODES_TOPIC, Members
from shuffled.registry.model import Claimant, Member, Output, Peer
from shuffled.registry.records import ClusterRecord, Effects, NodeRecord, Record
from shuffled.registry.replicas import Replicas

CLIENT_RECONNECT_S = 1.0  # for which the holds of a closed connection still count
RESTART_SETTLE_S = 3.0  # for nodes and clients to find a restarted registry
_SAMPLES = 4


class Registry:
    def __init__(
        self,
        records: Iterable[Record],
        *,
        lease_s: float,
        entropy: bytes,
        now: float,
        epoch: int = 0,
    ) -> None:
        """`records` are the journal's, oldest first. `entropy` is 14 fresh random bytes."""
        records = list(records)
        self.effects = Effects()
        clusters = (record for record in records if isinstance(record, ClusterRecord))
        cluster = next(clusters, ClusterRecord(entropy[:8]))
        self.effects.save(cluster)
        welcome = m.Welcome(min(HEARTBEAT_S, lease_s / 4), cluster.id, epoch)
        # A table's version must not repeat one that a client has from before a restart.
        self.members = Members(self.effects, lease_s, int.from_bytes(entropy[8:14]) << 12)
        self.collections = Collections(self.effects, self.members, cluster.id)
        self._replicas = Replicas(self.effects, self.members)
        self._locating = Locating(self.members)
        self._series = Series(self.effects, self.collections, self._locating)
        bases = Bases(self.collections, self._series)
        self._from_nodes = FromNodes(
            welcome,
            self.effects,
            self.members,
            self.collections,
            self._replicas,
            self._locating,
            bases,
        )
        self._clients = collections.Counter[str]()  # by namespace
        self._settles_at = now + (RESTART_SETTLE_S if records else 0)
        self._recovering = False
        for record in records:
            if isinstance(record, NodeRecord):
                self.members.restore(record.info, now)
                self._recovering = True
            elif not isinstance(record, ClusterRecord):
                self.collections.restore(record, now)

    def tick(self, now: float) -> None:
        self.members.tick(now)
        self.collections.tick(now)
        if self._recovering and not self.members.recovering:
            self._recovering = False
            for collection in self.collections.all.values():
                self.members.changed(collection)
        self._review(now)

    def _review(self, now: float) -> None:
        # After a restart, most outputs are short of copies only until their nodes have reported.
        if not (self.members.recovering and now < self._settles_at):
            self._replicas.review(now)

    def ask_for_tunnel(self, incarnation: str, ticket: bytes) -> Member:
        """Have a registered node, and nothing else, connect to the relay with this ticket."""
        member = self.members.all.get(incarnation)
        if member is None or not member.live:
            raise StaleError("the registry has no such live node")
        member.tickets = [*member.tickets[-MAX_TUNNELS:], ticket]
        self.effects.wake(member)
        return member

    def announce_stop(self) -> None:
        self._from_nodes.is_stopping = True
        for member in self.members.all.values():
            self.effects.wake(member)

    def heard(self, peer: Peer, now: float) -> None:
        """Note that a request has arrived, whenever it may be answered."""
        if peer.member is not None:
            self.members.heard(peer.member, now)
            self._review(now)

    def disconnect(self, peer: Peer, now: float) -> None:
        for hold in list(peer.holds):
            self.collections.unhold(peer, hold, now, CLIENT_RECONNECT_S)
        for hold in list(peer.claims):
            claims.give_up(self.effects, peer, hold)
        self._set_namespace(peer, None)
        if peer.member is not None:
            self.members.disconnect(peer.member, now)
            peer.member = None
        self._review(now)

    def _set_namespace(self, peer: Peer, namespace: str | None) -> None:
        if peer.namespace is not None:
            self._clients[peer.namespace] -= 1
            if not self._clients[peer.namespace]:
                del self._clients[peer.namespace]
        if namespace is not None:
            self._clients[namespace] += 1
        peer.namespace = namespace

    def blocked_on(self, peer: Peer, request: m.Wait[Any], now: float) -> Hashable | None:
        """The topic on which news for this request will come, or None if there is news now."""
        match request:
            case m.TakeOrders():
                self.members.confirm_drops(member := member_of(peer))
                return None if member.has_orders or self._from_nodes.is_stopping else member
            case m.Locate(id, known_version, None):
                collection = self.collections.get(id)
                if collection.complete:
                    return collection if collection.table_version == known_version else None
                return None if self._locating.lost(collection, now) else collection
            case m.Locate(id, known_version, int(only)):
                output = self.collections.output(id, only)
                return output if output.collection.table_version == known_version else None
            case m.AwaitCopies(id, number):
                copies = self._attend(output := self.collections.output(id, number), now)
                return None if copies.lost or copies.settled >= copies.wanted else output
            case w.FindVersion():
                return self._series.blocked_on(request)
            case m.Bring(id, host_id, is_first, only):
                output = self.collections.output(id, only or 0)
                is_coming = broadcast.is_coming(output, host_id) and not is_first
                return (output, host_id) if is_coming else None
            case m.Claim(id, hold):
                collection = self.collections.get(id)
                lost = self._locating.lost_numbers(collection, now)
                free = claims.first_free(collection, lost, peer, hold, now)
                return collection if lost and free is None else None
            case m.ClaimShard(id, hold):
                wanted, left = self._locating.to_load(collection := self.collections.get(id), now)
                free = claims.first_free(collection, wanted, peer, hold, now)
                return collection if left and free is None else None
            case m.AwaitName(name, after_version):
                return None if self._has_newer(name, after_version) else name
            case m.ListNodes(at_least):
                live = sum(member.is_settled for member in self.members.all.values())
                return None if live >= at_least else NODES_TOPIC
        raise AssertionError(request)

    def answer(self, peer: Peer, request: Request[Reply], now: float) -> Reply:
        try:
            return cast(Reply, self._handler_of(type(request))(self, request, peer, now))
        finally:
            self._review(now)

    @functools.singledispatchmethod
    def _answer(self, request: object, peer: Peer, now: float) -> object:
        """The handlers below answer clients. Any other request is a node's."""
        return self._from_nodes.answer(request, peer, now)

    # Python 3.11 makes a new wrapper at each call of `_answer`, which costs more than most answers.
    _handler_of = staticmethod(_answer.dispatcher.dispatch)

    @_answer.register
    def _introduce(self, request: m.Introduce, peer: Peer, now: float) -> None:
        self._set_namespace(peer, request.namespace)
        peer.process = request.process[:MAX_NAME_CHARS]

    @_answer.register
    def _open(self, request: m.Open, peer: Peer, now: float) -> m.Opened | None:
        collection = self.collections.open(request.name, request.spec, request.nonce, now)
        if collection is None:
            return None
        self.collections.hold(peer, request.hold, collection, now)
        return m.Opened(collection.record.id, collection.record.spec)

    @_answer.register
    def _hold(self, request: m.Hold, peer: Peer, now: float) -> None:
        if collection := self.collections.all.get(request.collection):
            self.collections.hold(peer, request.hold, collection, now)

    @_answer.register
    def _unhold(self, request: m.Unhold, peer: Peer, now: float) -> None:
        self.collections.unhold(peer, request.hold, now)
        claims.give_up(self.effects, peer, request.hold)

    @_answer.register
    def _locate(self, request: m.Locate, peer: Peer, now: float) -> m.Located:
        if request.only is not None:
            return self._locating.alone(self.collections.output(request.collection, request.only))
        return self._locating.collection(
            self.collections.get(request.collection), request.known_version, now
        )

    @_answer.register
    def _await_copies(self, request: m.AwaitCopies, peer: Peer, now: float) -> m.Copies:
        output = self.collections.output(request.collection, request.output)
        self.collections.keep_staged(output.collection, now)
        return self._attend(output, now)

    def _attend(self, output: Output, now: float) -> m.Copies:
        self._replicas.attend(output, now)
        return m.Copies(
            settled=len(output.settled),
            wanted=output.collection.replicas,
            lost=self._locating.is_gone(output),
            is_growing=self._replicas.is_growing([output]),
            obstacle=self._replicas.obstacle([output]),
        )

    @_answer.register
    def _bring(self, request: m.Bring, peer: Peer, now: float) -> m.Located | None:
        output = self.collections.output(request.collection, request.only or 0)
        if request.is_first:
            broadcast.want(self.members, output, request.host_id, now)
        if broadcast.is_coming(output, request.host_id):
            return None
        if request.only is not None:
            return self._locating.alone(output)
        return self._locating.collection(output.collection, -1, now)

    @_answer.register
    def _begin_version(self, request: w.BeginVersion, peer: Peer, now: float) -> w.Begun:
        return self._series.begin(request, now)

    @_answer.register
    def _describe(self, request: w.DescribeVersion, peer: Peer, now: float) -> w.Version | None:
        return self._series.describe(request.version, now)

    @_answer.register
    def _reveal_version(self, request: w.RevealVersion, peer: Peer, now: float) -> None:
        self._series.reveal(request, now)

    @_answer.register
    def _find_version(self, request: w.FindVersion, peer: Peer, now: float) -> w.Versions:
        return self._series.find(request, peer, now)

    @_answer.register
    def _claim(self, request: m.Claim, peer: Peer, now: float) -> m.Claimed:
        collection = self.collections.get(request.collection)
        lost = self._locating.lost_numbers(collection, now)
        wanted = [number for number in lost if request.renew in (None, number)]
        if (granted := claims.first_free(collection, wanted, peer, request.hold, now)) is not None:
            claimant = Claimant(peer, request.hold, now + claims.CLAIM_S)
            claims.take(self.effects, collection, granted, claimant)
        return m.Claimed(granted, lost, now - collection.progress_at)

    @_answer.register
    def _claim_shard(self, request: m.ClaimShard, peer: Peer, now: float) -> m.Shard:
        collection = self.collections.get(request.collection)
        wanted, left = self._locating.to_load(collection, now)
        wanted = [number for number in wanted if request.renew in (None, number)]
        granted = claims.first_free(collection, wanted, peer, request.hold, now)
        if granted is not None and request.hold is not None:
            claimant = Claimant(peer, request.hold, now + claims.LOADING_CLAIM_S)
            claims.take(self.effects, collection, granted, claimant)
        return m.Shard(granted, left, now - collection.progress_at)

    @_answer.register
    def _drain(self, request: m.Drain, peer: Peer, now: float) -> m.Draining:
        others = 0
        if request.closing is not None:
            self._set_namespace(peer, None)
            others = self._clients[request.closing] + (now < self._settles_at)
        if (member := self.members.all.get(request.incarnation)) is None:
            return m.Draining(None, 0, False, False, "", others)
        self.members.drain(member, now)
        self._review(now)
        outputs = member.copies.values()
        return m.Draining(
            state=member.status.state,
            copies=len(outputs),
            is_moving=any(output.pullers for output in outputs),
            is_growing=self._replicas.is_growing(outputs),
            obstacle=self._replicas.obstacle(outputs),
            other_clients=others,
        )

    @_answer.register
    def _find_gaps(self, request: m.FindGaps, peer: Peer, now: float) -> m.Gaps:
        collection = self.collections.get(request.collection)
        outputs = collection.outputs
        return m.Gaps(
            [number for number in range(collection.record.spec.outputs) if number not in outputs],
            sorted(number for number, output in outputs.items() if not output.has_live_copy),
        )

    @_answer.register
    def _preview(self, request: m.Preview, peer: Peer, now: float) -> m.OutputPreview:
        collection = self.collections.get(request.collection)
        output = collection.outputs.get(request.output)
        samples = [
            m.Sample(collection.first_with_meta[record.number], record.meta)
            for record in itertools.islice(collection.metas.values(), _SAMPLES)
        ]
        return m.OutputPreview(
            output.record.digest if output and output.has_live_copy else None, samples
        )

    @_answer.register
    def _writing(self, request: m.Writing, peer: Peer, now: float) -> None:
        self.collections.note_progress(request.destination, now)

    @_answer.register
    def _ask_about(self, request: m.AskAbout, peer: Peer, now: float) -> m.NameNews:
        return self.collections.news_of(request.name, now)

    @_answer.register
    def _lookup(self, request: m.Lookup, peer: Peer, now: float) -> m.Found | None:
        if (collection := self.collections.named.get(request.name)) is None:
            return None
        record, located = collection.record, None
        if request.hold is not None and record.spec.kind == "block":
            self.collections.hold(peer, request.hold, collection, now)
            located = self._locating.collection(collection, -1, now)
        return m.Found(record.id, record.spec.kind, record.version, located)

    @_answer.register
    def _peek(self, request: m.Peek, peer: Peer, now: float) -> m.SmallBlock | None:
        if not self._has_newer(request.name, request.after_version):
            return None
        return self._locating.small_block(self.collections.named[request.name])

    @_answer.register
    def _await_name(self, request: m.AwaitName, peer: Peer, now: float) -> bool:
        return self._has_newer(request.name, request.after_version)

    def _has_newer(self, name: m.Name, version: int) -> bool:
        collection = self.collections.named.get(name)
        return collection is not None and collection.record.version > version

    @_answer.register
    def _abort(self, request: m.Abort, peer: Peer, now: float) -> None:
        if collection := self.collections.all.get(request.collection):
            self.collections.abort(collection, request.reason[:MAX_REASON_CHARS])

    @_answer.register
    def _release(self, request: m.Release, peer: Peer, now: float) -> None:
        if collection := self.collections.all.get(request.collection):
            is_block = collection.record.spec.kind == "block"
            self.collections.end(collection, "was deleted" if is_block else "was released")

    @_answer.register
    def _list_nodes(self, request: m.ListNodes, peer: Peer, now: float) -> list[m.NodeStatus]:
        return [member.status for member in self.members.all.values()]

    @_answer.register
    def _publish(self, request: m.Publish, peer: Peer, now: float) -> int:
        if (past := self.collections.tombstones.get(request.collection)) and past.version:
            return past.version  # a repeat, come late
        return self.collections.publish(self.collections.get(request.collection), now)

    @_answer.register
    def _abandon(self, request: m.Abandon, peer: Peer, now: float) -> None:
        self.collections.abandon(request.nonce, request.name)

    @_answer.register
    def _ask_version(self, request: m.AskVersion, peer: Peer, now: float) -> str:
        return VERSION

    @_answer.register
    def _list_names(self, request: m.ListNames, peer: Peer, now: float) -> list[m.Entry]:
        return self.entries(request, now)

    def entries(self, request: m.ListNames, now: float) -> list[m.Entry]:
        return [
            collection.entry(len(self._locating.lost(collection, now)), self.collections.parts)
            for name, collection in self.collections.named.items()
            if request.namespace in (None, name.namespace) and name.name.startswith(request.prefix)
        ]
