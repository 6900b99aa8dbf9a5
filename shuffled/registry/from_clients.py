"""The registry's answers to those requests of clients that are alike for all kinds. No I/O."""

import itertools
from collections import Counter

from shuffled.base.checks import MAX_NAME_CHARS
from shuffled.base.units import format_size
from shuffled.base.version import VERSION
from shuffled.base.wording import counted
from shuffled.protocol import registry as m
from shuffled.protocol.common import Located, NodeInfo, NodeStatus
from shuffled.protocol.kinds import OpenableSpec
from shuffled.protocol.registry import MAX_REASON_CHARS
from shuffled.registry import broadcast
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import Blocked, handler
from shuffled.registry.kinds.block import BlockHandlers
from shuffled.registry.locating import Locating
from shuffled.registry.members import NODES_TOPIC, Members
from shuffled.registry.model import Collection, Member, Output, Peer
from shuffled.registry.records import StoredFailure
from shuffled.registry.replicas import Replicas

CLIENT_RECONNECT_S = 1.0  # for which the holds of a closed connection still count
MAX_SHORTCUTS = 512  # So they take few of the connections that a registry can have.
_PREVIEWED_METAS = 4


class FromClients:
    """This class answers the clients that open, write, locate, list and end collections."""

    def __init__(
        self,
        members: Members,
        collections: Collections,
        replicas: Replicas,
        locating: Locating,
        blocks: BlockHandlers,
        settles_at: float,
        secret: str,
    ) -> None:
        self._members = members
        self._collections = collections
        self._replicas = replicas
        self._locating = locating
        self._blocks = blocks
        self._settles_at = settles_at
        self._secret = secret
        self._clients = Counter[str]()  # by namespace
        self._shortcuts: set[Peer] = set()

    # Connections.

    @handler
    def _introduce(self, request: m.Introduce, peer: Peer, now: float) -> None:
        self._set_namespace(peer, request.namespace)
        peer.process = request.process[:MAX_NAME_CHARS]

    @handler
    def _ask_for_shortcut(self, request: m.AskForShortcut, peer: Peer, now: float) -> bool:
        if len(self._shortcuts) < MAX_SHORTCUTS:
            self._shortcuts.add(peer)
        return peer in self._shortcuts

    def disconnect(self, peer: Peer, now: float) -> None:
        self._shortcuts.discard(peer)
        for hold in list(peer.holds):
            self._collections.unhold(peer, hold, now, CLIENT_RECONNECT_S)
        self._set_namespace(peer, None)

    def _set_namespace(self, peer: Peer, namespace: str | None) -> None:
        if peer.namespace is not None:
            self._clients[peer.namespace] -= 1
            if not self._clients[peer.namespace]:
                del self._clients[peer.namespace]
        if namespace is not None:
            self._clients[namespace] += 1
        peer.namespace = namespace

    # Names and holds.

    @handler
    def _open(self, request: m.Open, peer: Peer, now: float) -> m.Opened | None:
        collection = self._collections.open(request.name, request.spec, request.nonce, now)
        if collection is None:
            return None
        self._collections.hold(peer, request.hold, collection, now)
        spec, replaced = collection.spec, collection.replaced
        assert isinstance(spec, OpenableSpec)
        assert isinstance(replaced, OpenableSpec | None)
        if not collection.kept_bases():  # Later openers have no use for it.
            collection.replaced = None
        return m.Opened(collection.record.id, spec, replaced)

    @handler
    def _hold(self, request: m.Hold, peer: Peer, now: float) -> None:
        if collection := self._collections.all.get(request.collection):
            self._collections.hold(peer, request.hold, collection, now)

    @handler
    def _unhold(self, request: m.Unhold, peer: Peer, now: float) -> None:
        self._collections.unhold(peer, request.hold, now)

    @handler
    def _lookup(self, request: m.Lookup, peer: Peer, now: float) -> m.Found | None:
        collection = self._collections.named.get(request.name)
        return m.Found(collection.record.id, collection.record.version) if collection else None

    @handler
    def _await_name(self, request: m.AwaitName, peer: Peer, now: float) -> bool | Blocked:
        name, after = request.name, request.after_version
        collection = self._collections.named.get(name)
        has_newer = collection is not None and collection.record.version > after
        if request.wait_s and not has_newer:
            newer = f"a version after {after} of " if after else ""
            return Blocked(name, lambda: f"{newer}{name.name!r} in namespace {name.namespace!r}")
        return has_newer

    @handler
    def _abort(self, request: m.Abort, peer: Peer, now: float) -> None:
        if collection := self._collections.all.get(request.collection):
            cause = request.cause
            stored = StoredFailure(cause.code, cause.message[:MAX_REASON_CHARS]) if cause else None
            if collection.record.aborted is None:
                self._log_removal(peer, "aborted", collection, now)
            self._collections.abort(collection, request.reason[:MAX_REASON_CHARS], stored)

    @handler
    def _release(self, request: m.Release, peer: Peer, now: float) -> None:
        if collection := self._collections.all.get(request.collection):
            self._log_removal(
                peer, "deleted" if request.with_earlier else "released", collection, now
            )
            self._collections.end(collection, collection.release_fate)
            for each in self._collections.outdated(collection) if request.with_earlier else ():
                if not each.has_ended:
                    self._collections.end(each, each.release_fate)

    def _log_removal(self, peer: Peer, verb: str, collection: Collection, now: float) -> None:
        if not (collection.parent or collection.is_staged):
            size = format_size(collection.entry([], now).size_bytes)
            text = f"{peer} {verb} {collection.full_label} ({size})"
            self._collections.effects.tell("data_removed", text)

    @handler
    def _list_names(self, request: m.ListNames, peer: Peer, now: float) -> list[m.Entry]:
        return self.entries(request, now)

    def entries(self, request: m.ListNames, now: float) -> list[m.Entry]:
        return [
            collection.entry(self._locating.lost(collection, now), now)
            for name, collection in self._collections.named.items()
            if request.namespace in (None, name.namespace) and name.name.startswith(request.prefix)
        ]

    # Writing.

    @handler
    def _preview(self, request: m.Preview, peer: Peer, now: float) -> m.OutputPreview:
        collection = self._collections.get(request.collection)
        output = collection.outputs.get(request.output)
        metas = [
            m.KnownMeta(collection.first_with_meta[record.number], record.meta)
            for record in itertools.islice(collection.metas.values(), _PREVIEWED_METAS)
        ]
        digest = output.record.digest if output and output.has_live_copy else None
        return m.OutputPreview(digest, metas)

    @handler
    def _writing(self, request: m.Writing, peer: Peer, now: float) -> None:
        if block := request.destination.block:
            self._blocks.note_progress(block.name, now)
            return
        collection = self._collections.get(request.destination.collection)
        output = collection.outputs.get(request.destination.output)
        if output is None or not output.copies:  # nobody waits for any other
            collection.note_progress(now)

    @handler
    def _await_copies(self, request: m.AwaitCopies, peer: Peer, now: float) -> m.Copies | Blocked:
        collection = self._collections.get(request.collection)
        if collection.frees_outputs and request.output not in collection.outputs:
            return m.Copies(0, collection.replicas, True, False, "")  # Its writer was too slow.
        output = self._collections.output(request.collection, request.output)
        is_lost = self._locating.is_gone(output)
        self._replicas.note_writer_waits(output, now)
        if collection.is_staged:  # it stays for as long as its writer asks
            self._collections.start_ttl(collection, now)
        settled, wanted = len(output.settled), collection.replicas
        if request.wait_s and not is_lost and settled < wanted:
            return Blocked(output, lambda: f"{wanted} replicas of {collection.full_label}")
        is_growing = self._replicas.is_growing([output])
        return m.Copies(settled, wanted, is_lost, is_growing, self._replicas.obstacle([output]))

    # Reading.

    @handler
    def _locate(self, request: m.Locate, peer: Peer, now: float) -> Located | Blocked:
        collection = self._collections.get(request.collection)
        if request.only is not None:
            output = self._collections.output(request.collection, request.only)
            if request.wait_s and collection.table_version == request.known_version:
                return Blocked(output, lambda: f"a live copy of {collection.full_label}")
            return self._locating.alone(output)
        located = self._locating.collection(collection, request.known_version, now)
        has_news = located.table is not None if collection.complete else located.lost
        if request.wait_s and not has_news:
            return Blocked(collection, lambda: _lack(collection))
        return located

    @handler
    def _bring(self, request: m.Bring, peer: Peer, now: float) -> Located | Blocked | None:
        output = self._collections.output(request.collection, request.only or 0)
        collection, host_id = output.collection, request.host_id
        if request.is_first:
            broadcast.want(self._members, output, host_id, now)
        if broadcast.is_coming(output, host_id):
            if request.is_first or not request.wait_s:
                return None
            return Blocked(
                (output, host_id), lambda: f"this host's copy of {collection.full_label}"
            )
        if request.only is not None:
            return self._locating.alone(output)
        return self._locating.collection(collection, -1, now)

    @handler
    def _find_gaps(self, request: m.FindGaps, peer: Peer, now: float) -> m.Gaps:
        collection = self._collections.get(request.collection)
        outputs = collection.outputs
        return m.Gaps(
            [number for number in range(collection.record.outputs) if number not in outputs],
            sorted(number for number, output in outputs.items() if not output.has_live_copy),
        )

    # The cluster.

    @handler
    def _list_nodes(
        self, request: m.ListNodes, peer: Peer, now: float
    ) -> list[NodeStatus] | Blocked:
        members = self._members.all.values()
        if request.wait_s and sum(member.is_settled for member in members) < request.at_least:
            return Blocked(NODES_TOPIC, lambda: counted(request.at_least, "live node"))
        return [member.status for member in members]

    @handler
    def _drain(self, request: m.Drain, peer: Peer, now: float) -> m.Draining:
        others = 0
        if request.closing is not None:
            self._set_namespace(peer, None)
            others = self._clients[request.closing] + (now < self._settles_at)
        if (member := self._members.all.get(request.incarnation)) is None:
            return m.Draining(None, 0, False, False, "", others)
        is_stopping = peer.member is member or request.closing is not None
        if is_stopping or not request.has_begun:
            self._members.drain(member, now, is_stopping=is_stopping)
        self._replicas.review(now)
        outputs = member.copies.values()
        return m.Draining(
            state=member.status.state,
            copies=len(outputs),
            is_moving=any(output.pullers for output in outputs),
            is_growing=self._replicas.is_growing(outputs),
            obstacle=self._replicas.obstacle(outputs),
            other_clients=others,
            last_copies=sum(not _outlasts(output, member) for output in outputs),
            has_peers=any(self._members.peers_of(member)),
        )

    @handler
    def _cancel_drain(self, request: m.CancelDrain, peer: Peer, now: float) -> None:
        if member := self._members.all.get(request.incarnation):
            self._members.cancel_drain(member)

    @handler
    def _list_locked_out(self, request: m.ListLockedOut, peer: Peer, now: float) -> list[NodeInfo]:
        return self._members.lockouts.awaited()

    @handler
    def _ask_secret(self, request: m.AskSecret, peer: Peer, now: float) -> str:
        self._collections.effects.check_room()  # A new secret may not be in the journal yet.
        return self._secret

    @handler
    def _ask_version(self, request: m.AskVersion, peer: Peer, now: float) -> str:
        return VERSION


def _outlasts(output: Output, member: Member) -> bool:
    others = (each for each in output.copies if each is not member)
    return any(each.info.persists or (each.live and not each.is_stopping) for each in others)


def _lack(collection: Collection) -> str:
    unwritten = collection.record.outputs - len(collection.outputs)
    what = counted(unwritten, f"more {collection.spec_type.noun}") if unwritten else "a live copy"
    return f"{what} of {collection.full_label}"
