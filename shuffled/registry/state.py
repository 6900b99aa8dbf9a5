"""The registry as a state machine: requests and the time go in, answers and effects come out."""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import Any, cast

from shuffled import config
from shuffled.errors import ProtocolError, ReleasedError, StaleError
from shuffled.registry import broadcast, claims
from shuffled.registry import messages as m
from shuffled.registry.collections import Collections
from shuffled.registry.locating import Locating
from shuffled.registry.members import NODES_TOPIC, Members
from shuffled.registry.model import Member, Output, Session
from shuffled.registry.records import ClusterRecord, Effects, NodeRecord, Record
from shuffled.registry.replicas import Replicas
from shuffled.wire.messages import Reply, Request

_SAMPLES = 4


class Registry:
    def __init__(
        self, records: Iterable[Record], *, lease_s: float, entropy: bytes, now: float
    ) -> None:
        """`records` are the journal's, oldest first. `entropy` is 14 fresh random bytes."""
        records = list(records)
        self.effects = Effects()
        clusters = (record for record in records if isinstance(record, ClusterRecord))
        cluster = next(clusters, ClusterRecord(entropy[:8]))
        self.effects.save(cluster)
        self.effects.tell("registry_started", f"the registry {'re' if records else ''}started")
        self._heartbeat_s = min(config.HEARTBEAT_S, lease_s / 4)
        # A table's version must not repeat one that a client has from before a restart.
        self.members = Members(self.effects, lease_s, int.from_bytes(entropy[8:14]) << 12)
        self.collections = Collections(self.effects, self.members, cluster.id)
        self._replicas = Replicas(self.effects, self.members)
        self._locating = Locating(self.members)
        self._clients = collections.Counter[str]()  # by namespace
        self._settles_at = now + (config.RESTART_SETTLE_S if records else 0)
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
        """Have a registered node, and nothing else, dial the relay with this ticket."""
        member = self.members.all.get(incarnation)
        if member is None or not member.live:
            raise StaleError("the registry has no such live node")
        member.tickets = [*member.tickets[-config.MAX_TUNNELS :], ticket]
        self.effects.wake(member)
        return member

    def heard(self, session: Session, now: float) -> None:
        """Note that a request has arrived, whenever it may be answered."""
        if session.member is not None:
            self.members.heard(session.member, now)
            self._review(now)

    def disconnect(self, session: Session, now: float) -> None:
        for hold in list(session.holds):
            self.collections.unhold(session, hold, now, config.CLIENT_RECONNECT_S)
        for hold in list(session.claims):
            claims.give_up(self.effects, session, hold)
        self._set_namespace(session, None)
        if session.member is not None:
            self.members.disconnect(session.member, now)
            session.member = None
        self._review(now)

    def _set_namespace(self, session: Session, namespace: str | None) -> None:
        if session.namespace is not None:
            self._clients[session.namespace] -= 1
            if not self._clients[session.namespace]:
                del self._clients[session.namespace]
        if namespace is not None:
            self._clients[namespace] += 1
        session.namespace = namespace

    def blocked_on(self, session: Session, request: m.Wait[Any], now: float) -> Hashable | None:
        """The topic on which news for this request will come, or None if there is news now."""
        match request:
            case m.TakeOrders():
                member = _member(session)
                return None if member.has_orders else member
            case m.Locate(id, known_version, None):
                collection = self.collections.get(id)
                if collection.complete:
                    return collection if collection.table_version == known_version else None
                return None if self._locating.lost(collection, now) else collection
            case m.Locate(id, known_version, int(only)):
                output = self._output(id, only)
                return output if output.collection.table_version == known_version else None
            case m.AwaitCopies(id, number):
                copies = self._attend(output := self._output(id, number), now)
                return None if copies.lost or copies.settled >= copies.wanted else output
            case m.Bring(id, host_id, is_first):
                output = self._output(id, 0)
                is_coming = broadcast.is_coming(output, host_id) and not is_first
                return (output, host_id) if is_coming else None
            case m.Claim(id, hold):
                collection = self.collections.get(id)
                lost = self._locating.lost(collection, now)
                return (
                    None if not lost or claims.first_free(lost, session, hold, now) else collection
                )
            case m.AwaitName(name, after_version):
                return None if self._has_newer(name, after_version) else name
            case m.ListNodes(at_least):
                live = sum(member.is_settled for member in self.members.all.values())
                return None if live >= at_least else NODES_TOPIC
        raise AssertionError(request)

    def answer(self, session: Session, request: Request[Reply], now: float) -> Reply:
        try:
            return cast(Reply, self._answer(request, session, now))
        finally:
            self._review(now)

    @functools.singledispatchmethod
    def _answer(self, request: object, session: Session, now: float) -> object:
        raise AssertionError(request)

    # From nodes.

    @_answer.register
    def _join(self, request: m.Join, session: Session, now: float) -> m.Welcome:
        if session.member is not None:
            raise ProtocolError("a node has already joined on this connection")
        self.members.join(session, request.info, now)
        if request.draining:
            self.members.drain(_member(session), now)
        return m.Welcome(self._heartbeat_s)

    @_answer.register
    def _report(self, request: m.Report, session: Session, now: float) -> None:
        member, foreign = _member(session), 0
        for held in request.copies:
            foreign += not (held.pending or self.collections.is_ours(held.collection))
            collection = self.collections.all.get(held.collection)
            output = collection.outputs.get(held.output) if collection else None
            known = output is not None and output.record.digest == held.digest
            if known and output and self.members.attach(member, held.copy_id, output):
                if member.unreported is not None:
                    member.unreported.discard(held.copy_id)
            elif held.pending and member.unreported is not None:
                member.unreported.discard(held.copy_id)
            else:
                self.members.drop(member, held.copy_id)
        if foreign:
            self.effects.warnings.append(
                f"{member.info} must drop {foreign} copies from a registry with another journal"
            )
        if request.last:
            self.members.finish_joining(member, now)

    @_answer.register
    def _heartbeat(self, request: m.Heartbeat, session: Session, now: float) -> None:
        _member(session).usage = request.usage

    @_answer.register
    def _take_orders(self, request: m.TakeOrders, session: Session, now: float) -> m.Orders:
        # Orders that are lost with the connection are given again when the node reports.
        member = _member(session)
        drops = list(itertools.islice(member.drops, config.PAGE_ENTRIES))
        for copy_id in drops:
            del member.drops[copy_id]
        pulls = [
            self._locating.pull(output, broadcast.source_for(member, output))
            for output in self._replicas.start_pulls(member)
        ]
        tickets, member.tickets, member.knows_draining = member.tickets, [], member.draining
        return m.Orders(drops, pulls, tickets, member.draining)

    @_answer.register
    def _commit(self, request: m.Commit, session: Session, now: float) -> m.Committed:
        member, destination = _member(session), request.destination
        if destination.block is None:
            collection = self.collections.get(destination.collection)
        elif past := self.collections.ended(destination.collection):  # the commit comes late
            if not past.version:
                raise ReleasedError(past.fate)
            return m.Committed(past.id, past.version, wanted=False)
        else:
            collection = self.collections.for_block(destination.collection, destination.block, now)
        output = self.collections.commit(collection, destination, request.seal, now)
        wanted = output is not None and self.members.attach(member, request.copy_id, output)
        if output and collection.replicas > 1:
            self._attend(output, now)
        record = collection.record
        return m.Committed(
            record.id, record.version, wanted, collection.replicas, not record.version
        )

    @_answer.register
    def _pull_failed(self, request: m.PullFailed, session: Session, now: float) -> None:
        output = self._output(request.collection, request.output)
        self._replicas.pull_failed(_member(session), output, request.reason, now)

    @_answer.register
    def _lose(self, request: m.Lose, session: Session, now: float) -> None:
        self.members.lose(_member(session), [request.copy_id], request.reason)

    @_answer.register
    def _leave(self, request: m.Leave, session: Session, now: float) -> None:
        self.members.remove(_member(session), "was stopped", "node_stopped")

    # From clients.

    @_answer.register
    def _introduce(self, request: m.Introduce, session: Session, now: float) -> None:
        self._set_namespace(session, request.namespace)
        session.process = request.process[: config.MAX_NAME_CHARS]

    @_answer.register
    def _open(self, request: m.Open, session: Session, now: float) -> m.Opened | None:
        collection = self.collections.open(request.name, request.spec, request.nonce, now)
        if collection is None:
            return None
        self.collections.hold(session, request.hold, collection, now)
        return m.Opened(collection.record.id, collection.record.spec)

    @_answer.register
    def _hold(self, request: m.Hold, session: Session, now: float) -> None:
        if collection := self.collections.all.get(request.collection):
            self.collections.hold(session, request.hold, collection, now)

    @_answer.register
    def _unhold(self, request: m.Unhold, session: Session, now: float) -> None:
        self.collections.unhold(session, request.hold, now)
        claims.give_up(self.effects, session, request.hold)

    @_answer.register
    def _locate(self, request: m.Locate, session: Session, now: float) -> m.Located:
        if request.only is not None:
            return self._locating.alone(self._output(request.collection, request.only))
        return self._locating.collection(
            self.collections.get(request.collection), request.known_version, now
        )

    def _output(self, id: bytes, number: int) -> Output:
        collection = self.collections.get(id)
        if number not in collection.outputs:
            raise ProtocolError(f"output {number} of {collection} is not written")
        return collection.outputs[number]

    @_answer.register
    def _await_copies(self, request: m.AwaitCopies, session: Session, now: float) -> m.Copies:
        output = self._output(request.collection, request.output)
        self.collections.keep_staged(output.collection, now)
        return self._attend(output, now)

    def _attend(self, output: Output, now: float) -> m.Copies:
        is_short = len(output.settled) < output.collection.replicas
        output.attended_until = now + config.REWRITE_S if is_short else 0.0
        return m.Copies(
            settled=len(output.settled),
            wanted=output.collection.replicas,
            lost=self._locating.is_gone(output),
            is_growing=self._replicas.is_growing([output]),
            obstacle=self._replicas.obstacle([output]),
        )

    @_answer.register
    def _bring(self, request: m.Bring, session: Session, now: float) -> m.Located | None:
        output = self._output(request.collection, 0)
        if request.is_first:
            broadcast.want(self.members, output, request.host_id, now)
        if broadcast.is_coming(output, request.host_id):
            return None
        return self._locating.collection(output.collection, -1, now)

    @_answer.register
    def _claim(self, request: m.Claim, session: Session, now: float) -> m.Claimed:
        collection = self.collections.get(request.collection)
        lost = self._locating.lost(collection, now)
        wanted = [output for output in lost if request.renew in (None, output.record.number)]
        if output := claims.first_free(wanted, session, request.hold, now):
            claims.take(self.effects, output, session, request.hold, now)
        numbers = [each.record.number for each in lost]
        granted = output.record.number if output else None
        return m.Claimed(granted, numbers, now - collection.progress_at)

    @_answer.register
    def _drain(self, request: m.Drain, session: Session, now: float) -> m.Draining:
        others = 0
        if request.closing is not None:
            self._set_namespace(session, None)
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
    def _find_gaps(self, request: m.FindGaps, session: Session, now: float) -> m.Gaps:
        collection = self.collections.get(request.collection)
        outputs = collection.outputs
        return m.Gaps(
            [number for number in range(collection.record.spec.outputs) if number not in outputs],
            sorted(number for number, output in outputs.items() if not output.has_live_copy),
        )

    @_answer.register
    def _preview(self, request: m.Preview, session: Session, now: float) -> m.Outlook:
        collection = self.collections.get(request.collection)
        output = collection.outputs.get(request.output)
        samples = [
            m.Sample(collection.first_with_meta[record.number], record.meta)
            for record in itertools.islice(collection.metas.values(), _SAMPLES)
        ]
        return m.Outlook(output.record.digest if output and output.has_live_copy else None, samples)

    @_answer.register
    def _lookup(self, request: m.Lookup, session: Session, now: float) -> m.Found | None:
        if (collection := self.collections.named.get(request.name)) is None:
            return None
        record, located = collection.record, None
        if request.hold is not None and record.spec.kind == "block":
            self.collections.hold(session, request.hold, collection, now)
            located = self._locating.collection(collection, -1, now)
        return m.Found(record.id, record.spec.kind, record.version, located)

    @_answer.register
    def _peek(self, request: m.Peek, session: Session, now: float) -> m.SmallBlock | None:
        if not self._has_newer(request.name, request.after_version):
            return None
        return self._locating.small_block(self.collections.named[request.name])

    @_answer.register
    def _await_name(self, request: m.AwaitName, session: Session, now: float) -> bool:
        return self._has_newer(request.name, request.after_version)

    def _has_newer(self, name: m.Name, version: int) -> bool:
        collection = self.collections.named.get(name)
        return collection is not None and collection.record.version > version

    @_answer.register
    def _abort(self, request: m.Abort, session: Session, now: float) -> None:
        if collection := self.collections.all.get(request.collection):
            self.collections.abort(collection, request.reason[: config.MAX_REASON_CHARS])

    @_answer.register
    def _release(self, request: m.Release, session: Session, now: float) -> None:
        if collection := self.collections.all.get(request.collection):
            is_block = collection.record.spec.kind == "block"
            self.collections.end(collection, "was deleted" if is_block else "was released")

    @_answer.register
    def _list_nodes(self, request: m.ListNodes, session: Session, now: float) -> list[m.NodeStatus]:
        return [member.status for member in self.members.all.values()]

    @_answer.register
    def _publish(self, request: m.Publish, session: Session, now: float) -> int:
        if (past := self.collections.tombstones.get(request.collection)) and past.version:
            return past.version  # a repeat, come late
        return self.collections.publish(self.collections.get(request.collection), now)

    @_answer.register
    def _abandon(self, request: m.Abandon, session: Session, now: float) -> None:
        self.collections.abandon(request.nonce, request.name)

    @_answer.register
    def _ask_version(self, request: m.AskVersion, session: Session, now: float) -> str:
        return config.VERSION

    @_answer.register
    def _list_names(self, request: m.ListNames, session: Session, now: float) -> list[m.Entry]:
        return self.entries(request, now)

    def entries(self, request: m.ListNames, now: float) -> list[m.Entry]:
        return [
            collection.entry(len(self._locating.lost(collection, now)))
            for name, collection in self.collections.named.items()
            if request.namespace in (None, name.namespace) and name.name.startswith(request.prefix)
        ]


def _member(session: Session) -> Member:
    if session.member is None:
        raise StaleError("the registry does not know this node, which must join again")
    return session.member
