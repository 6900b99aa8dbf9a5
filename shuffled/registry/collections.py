"""Names, what was committed under them, and how long it stays, for data of any kind. No I/O."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import TypeVar

from shuffled.base.checks import MAX_NAME_CHARS
from shuffled.base.deadline import MAX_BACKOFF_S
from shuffled.base.errors import (
    AbortedError,
    ConflictError,
    LimitError,
    ProtocolError,
    ReleasedError,
    ShuffledError,
)
from shuffled.base.units import MIB
from shuffled.protocol.codec import Failure, asdict, recast, replace
from shuffled.protocol.common import Name, Seal, Spec
from shuffled.protocol.registry import Destination, Held
from shuffled.registry.effects import Effects
from shuffled.registry.members import SUSPECT_S, Members
from shuffled.registry.model import Collection, Output, Peer
from shuffled.registry.records import (
    CollectionRecord,
    ItemRecord,
    JournalRecord,
    MetaRecord,
    OutputRecord,
    StoredFailure,
    StoredName,
    Tombstone,
)

MAX_SHUFFLE_SCHEMA_BYTES = 192 * MIB
MAX_TOMBSTONES = 16384  # that are remembered of named data, and as many of parts and failed puts
BASE_S = 60.0  # for which a superseded version stays, so that readers' hosts can fetch a difference

Kind = TypeVar("Kind", bound=Collection)


class Collections:
    """This class creates, finds, holds and ends all collections, and remembers those that have
    ended.
    """

    def __init__(
        self,
        kinds: Iterable[type[Collection]],
        effects: Effects,
        members: Members,
        cluster_id: bytes,
    ) -> None:
        self.all: dict[bytes, Collection] = {}
        self.named: dict[Name, Collection] = {}
        self.tombstones: dict[bytes, Tombstone] = {}
        self.fallbacks: dict[Name, list[Collection]] = {}
        self.unreviewed: dict[Name, None] = {}  # what `Fallbacks.review` has yet to look at
        self._kinds = {kind.record_type: kind for kind in kinds}
        self._named_kinds: dict[type[Spec], type[Collection]] = {}
        for kind in self._kinds.values():
            self._named_kinds.setdefault(kind.spec_type, kind)  # its parts are listed after it
        self.effects = effects
        self.on_revival: Callable[[Name], object] = lambda name: None  # of a replaced version
        self._members = members
        self._cluster_id = cluster_id
        self._buried = OrderedDict[bytes, None](), OrderedDict[bytes, None]()
        self._last_ended: dict[StoredName, Tombstone] = {}
        self._expiries: list[tuple[float, bytes]] = []

    def restore(self, record: JournalRecord, now: float) -> None:
        if isinstance(record, CollectionRecord):
            # Its holders need time to find the restarted registry.
            self._add(record, now, at_least_s=MAX_BACKOFF_S + SUSPECT_S).is_restored = True
        elif isinstance(record, ItemRecord):
            self.all[record.collection].take_in(record)
        elif isinstance(record, Tombstone):
            self._bury(record)

    # Finding.

    def id_for(self, nonce: bytes) -> bytes:
        """An id begins with the cluster's, so one from before a lost journal can be told apart."""
        return self._cluster_id + nonce

    def is_ours(self, id: bytes) -> bool:
        return id.startswith(self._cluster_id)

    def has_forgotten(self, held: Held) -> bool:
        """Tell whether this cluster has acknowledged the copy, but kept no record of that."""
        if held.pending or not self.is_ours(held.collection) or held.collection in self.tombstones:
            return False
        collection = self.all.get(held.collection)
        return collection is None or not (
            collection.record.aborted is not None or collection.frees_outputs
        )

    def get(self, id: bytes) -> Collection:
        if (collection := self.all.get(id)) is None:
            if tombstone := self.tombstones.get(id):
                raise released(tombstone)
            if self.is_ours(id):
                raise ReleasedError("the data of this handle was released or has expired")
            raise ReleasedError(
                "this handle is from another registry, or the registry was restarted without its "
                "journal: write the data again, and give `shuffled serve` a --dir that lasts, and "
                "--persist"
            )
        if collection.record.aborted is not None:
            error = AbortedError(f"{collection} was aborted: {collection.record.aborted}")
            raise _with_cause(error, collection.record.cause)
        return collection

    def get_as(self, kind: type[Kind], id: bytes) -> Kind:
        if not isinstance(collection := self.get(id), kind):
            raise ProtocolError(f"{collection} is of the wrong kind for this request")
        return collection

    def output(self, id: bytes, number: int) -> Output:
        collection = self.get(id)
        if number not in collection.outputs:
            raise ProtocolError(f"output {number} of {collection} is not written")
        return collection.outputs[number]

    def ended(self, nonce: bytes) -> Tombstone | None:
        return self.tombstones.get(self.id_for(nonce))

    def last_ended(self, name: Name) -> Tombstone | None:
        return self._last_ended.get(StoredName(name.namespace, name.name))

    # Creating.

    def open(self, name: Name, spec: Spec, nonce: bytes | None, now: float) -> Collection | None:
        """Find the collection of a name, or create it if there is a nonce."""
        if collection := self.named.get(name):
            check_kind(collection, spec)
            if nonce is not None and collection.is_outdated_by(spec):
                return self._replace(collection, spec, nonce, now)
            outputs = collection.record.outputs if nonce is None else spec.outputs
            replicas = collection.replicas
            collection.reopen(replace(spec, outputs=outputs))
            if collection.replicas != replicas:
                self._members.unreviewed |= dict.fromkeys(collection.outputs.values())
            return collection
        if nonce is None:
            return None
        return self.create(name, spec, nonce, self._next_version(name), now)

    def outdated(self, collection: Collection) -> list[Collection]:
        """Return the versions from other files that are still kept under a collection's name."""
        if not collection.can_be_outdated:
            return []
        kept = (each for each in self.all.values() if each.record.superseded)
        return [e for e in kept if e.name == collection.name and type(e) is type(collection)]

    def _replace(self, old: Collection, spec: Spec, nonce: bytes, now: float) -> Collection:
        """Give a name to another collection, which may be an earlier one that is still held."""
        for new in self.outdated(old):
            if new.record.aborted is None and not new.is_outdated_by(spec):
                new.reopen(spec)
                self.effects.check_room()
                self._revive(new)
                self.give_name(new, now)
                break
        else:
            new = self.create(old.name, spec, nonce, self._next_version(old.name), now)
        new.replaced = old.spec
        self.keep_as_fallback(old)
        old.update(superseded=True)
        bases = new.take_over(old)
        for each in (*old.kept_bases(), old):
            self.keep_as_base(each, now, each.record.ttl_s if each in bases else 0)
        return new

    def create(self, name: Name, spec: Spec, nonce: bytes, version: int, now: float) -> Collection:
        """Create a collection for a name. With version 0, it has the name only once it is given."""
        fields = asdict(spec) | {"name": name, "version": version}
        kind = self._named_kinds[type(spec)]
        fields["ttl_s"] = kind.default_ttl_s if spec.ttl_s is None else spec.ttl_s
        self.effects.wake(name)
        return self._create(kind, nonce, fields, now)

    def open_part(
        self,
        kind: type[Kind],
        parent: Collection,
        key: str,
        nonce: bytes,
        now: float,
        **fields: object,
    ) -> Kind:
        """Find a part of a collection, or create it with these fields in its record."""
        if (part := parent.parts.get(key)) is None:
            shared = {"name": parent.name, "version": 0, "ttl_s": 0, "replicas": parent.replicas}
            place = {"parent": parent.record.id, "part_key": key}
            part = self._create(kind, nonce, shared | place | fields, now)
        assert isinstance(part, kind)
        return part

    def give_name(self, collection: Collection, now: float) -> None:
        """Make a collection of version 0 the next version of its name."""
        self.effects.check_room()
        collection.update(version=self._next_version(collection.name))
        self.named[collection.name] = collection
        self.start_ttl(collection, now)
        self.effects.wake(collection.name)

    def _next_version(self, name: Name) -> int:
        named, ended = self.named.get(name), self.last_ended(name)
        return max(named.record.version if named else 0, ended.version if ended else 0) + 1

    def _create(
        self, kind: type[Collection], nonce: bytes, fields: dict[str, object], now: float
    ) -> Collection:
        if past := self.ended(nonce):
            raise released(past)
        self.effects.check_room()
        self.effects.save(record := recast(kind.record_type, fields | {"id": self.id_for(nonce)}))
        return self._add(record, now)

    def _add(self, record: CollectionRecord, now: float, at_least_s: float = 0) -> Collection:
        parent = self.all[record.parent] if record.parent else None
        collection = self._kinds[type(record)](record, parent, self.effects, now)
        self.all[record.id] = collection
        if parent:
            parent.parts[record.part_key] = collection
        elif record.version and not record.superseded:
            self.named[collection.name] = collection
        if record.fallback:
            self.fallbacks.setdefault(collection.name, []).append(collection)
            self.touch(collection)
        self._members.changed(collection)
        self.start_ttl(collection, now, at_least_s)
        return collection

    # Writing.

    def commit(
        self, collection: Collection, destination: Destination, seal: Seal, now: float
    ) -> Output | None:
        """Return the output with this content, or None if the content is not to be kept."""
        number, id = destination.output, collection.record.id
        if collection.lacks(destination):
            self.effects.check_room()
            if seal.meta not in collection.metas:
                _check_schema_bytes(collection, seal.meta)
            collection.admit(number, seal)
            if seal.meta not in collection.metas:
                self._keep(collection, MetaRecord(id, len(collection.metas), seal.meta))
            meta = collection.metas[seal.meta].number
            sizes = seal.size_bytes, seal.footer_bytes
            self._keep(collection, OutputRecord(id, number, seal.digest, *sizes, meta, seal.footer))
        if (output := collection.outputs.get(number)) is None:
            return None
        if output.record.digest != seal.digest:
            if destination.keep_existing and output.has_live_copy:
                return None
            raise ConflictError(collection.explain_conflict(number))
        if not output.copies:
            collection.note_progress(now)
        return output

    def _keep(self, collection: Collection, record: ItemRecord) -> None:
        self.effects.save(record)
        collection.take_in(record)

    # Holding and ending.

    def hold(self, peer: Peer, hold: int, collection: Collection, now: float) -> None:
        collection.holds += 1
        self.unhold(peer, hold, now)
        peer.holds[hold] = collection

    def unhold(self, peer: Peer, hold: int, now: float, at_least_s: float = 0) -> None:
        collection = peer.holds.pop(hold, None)
        if collection is not None:
            collection.holds -= 1
            if not collection.holds and not collection.has_ended:
                self.start_ttl(collection, now, at_least_s)
                self.touch(collection)

    def start_ttl(self, collection: Collection, now: float, at_least_s: float = 0) -> None:
        if collection.record.superseded:
            ends_at = max(now, collection.base_until)
        else:
            ends_at, _ = collection.expiry(now)
        collection.expires_at = max(ends_at, now + at_least_s)
        heapq.heappush(self._expiries, (collection.expires_at, collection.record.id))
        if len(self._expiries) > 2 * len(self.all) + 64:  # most entries are out of date
            self._expiries = sorted((each.expires_at, id) for id, each in self.all.items())

    def tick(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            collection = self.all.get(heapq.heappop(self._expiries)[1])
            if collection and not collection.is_needed and collection.expires_at <= now:
                _, fate = collection.expiry(now)
                self.end(collection, "was overwritten" if collection.record.superseded else fate)

    def supersede(self, collection: Collection, now: float) -> None:
        """Keep an old version for reads that have begun, and for a while if it was broadcast."""
        outputs = (output for each in collection.family() for output in each.outputs.values())
        is_spread = any(output.spread and output.spread.extra for output in outputs)
        collection.update(superseded=True)
        self.keep_as_base(collection, now, BASE_S if is_spread else 0)

    def keep_as_base(self, collection: Collection, now: float, for_s: float) -> None:
        if collection.has_ended:  # It has gone with another, whose base it was.
            return
        collection.base_until = now + for_s if for_s else 0.0
        if collection.is_needed or for_s:
            self.start_ttl(collection, now)
        else:
            self.end(collection, "was overwritten")

    def abort(self, collection: Collection, reason: str, cause: StoredFailure | None) -> None:
        if collection.record.aborted is None:
            collection.update(aborted=reason, cause=cause)
            self._free(collection, "was aborted", cause)

    def end(self, collection: Collection, fate: str, cause: StoredFailure | None = None) -> None:
        """A part is given the cause for which its parent was aborted."""
        record, cause = collection.record, cause or collection.record.cause
        self._free(collection, fate, cause)
        del self.all[record.id]
        collection.has_ended = True
        self._unlist_fallback(collection)
        self.touch(collection)
        if self.named.get(collection.name) is collection:
            del self.named[collection.name]
        for base in collection.kept_bases():
            self.keep_as_base(base, 0.0, 0)
        if collection.parent:
            del collection.parent.parts[record.part_key]
        if record.aborted is not None:
            fate += f", after it was aborted: {record.aborted[:MAX_NAME_CHARS]}"
        self.effects.delete(record)
        self.add_tombstone(
            Tombstone(record.id, record.name, record.version, f"{collection} {fate}", cause)
        )

    def _free(self, collection: Collection, fate: str, cause: StoredFailure | None) -> None:
        for part in list(collection.parts.values()):
            self.end(part, fate, cause)
        for output in collection.outputs.values():
            self._drop_copies(output)
        collection.clear()
        self.effects.wake(collection)

    def free_spent(self, collection: Collection, now: float) -> None:
        for output in collection.spent_outputs(now):
            self._drop_copies(output)
            del collection.outputs[output.record.number]
            collection.without_copy.discard(output.record.number)
            self.effects.delete(output.record)

    def _drop_copies(self, output: Output) -> None:
        for member, copy_id in list(output.copies.items()):
            self._members.drop(member, copy_id)

    # Fallbacks, whose rules are in `Fallbacks`.

    def touch(self, collection: Collection) -> None:
        """Have the fallbacks of a collection's name reviewed."""
        if collection.name in self.fallbacks:
            self.unreviewed[collection.name] = None

    def keep_as_fallback(self, old: Collection) -> None:
        """Call this for a version that is being replaced, before it is superseded."""
        if any(member.info.persists for member in self._members.all.values()):
            self._unlist_fallback(old)
            others = self.fallbacks.setdefault(old.name, [])
            old.update(fallback=max((each.record.fallback for each in others), default=0) + 1)
            others.append(old)
            self.touch(old)

    def end_fallback(self, collection: Collection, now: float) -> None:
        if not collection.has_ended:
            self._unlist_fallback(collection)
            collection.update(fallback=0)
            if collection.record.superseded:
                self.keep_as_base(collection, now, max(0.0, collection.base_until - now))
            else:
                self.start_ttl(collection, now)

    def _revive(self, collection: Collection) -> None:
        collection.update(superseded=False)
        self.on_revival(collection.name)

    def reinstate(self, fallback: Collection, now: float) -> None:
        """Make a fallback the newest version again. It keeps its number."""
        self._revive(fallback)
        fallback.base_until = 0.0
        if fallback.parent is None:
            self.named[fallback.name] = fallback
        self.end_fallback(fallback, now)
        self.effects.wake(fallback.parent or fallback.name)

    def _unlist_fallback(self, collection: Collection) -> None:
        if collection.record.fallback:
            self.fallbacks[collection.name].remove(collection)
            if not self.fallbacks[collection.name]:
                del self.fallbacks[collection.name]

    # Tombstones.

    def add_tombstone(self, tombstone: Tombstone) -> None:
        self.effects.save(tombstone)
        self._bury(tombstone)

    def _bury(self, tombstone: Tombstone) -> None:
        """Tombstones without a version come by the thousand, so they have a limit of their own."""
        self.tombstones[tombstone.id] = tombstone
        (buried := self._buried[bool(tombstone.version)])[tombstone.id] = None
        self._buried[not tombstone.version].pop(tombstone.id, None)
        if self._last_ended.get(tombstone.name, tombstone).version <= tombstone.version:
            self._last_ended[tombstone.name] = tombstone
        if len(buried) > MAX_TOMBSTONES:
            oldest = self.tombstones.pop(buried.popitem(last=False)[0])
            self.effects.delete(oldest)
            if self._last_ended.get(oldest.name) is oldest:
                del self._last_ended[oldest.name]


def released(tombstone: Tombstone) -> ShuffledError:
    return _with_cause(ReleasedError(tombstone.fate), tombstone.cause)


def _with_cause(error: ShuffledError, cause: StoredFailure | None) -> ShuffledError:
    error.cause = recast(Failure, cause).error() if cause else None
    return error


def check_kind(collection: Collection, spec: Spec) -> None:
    if type(spec) is not collection.spec_type:
        collection.refuse(f"exists, so the name is not free for a {spec.long_kind or spec.kind}")


def _check_schema_bytes(collection: Collection, meta: bytes) -> None:
    """The schemas of a collection are limited, because every reader is sent all of them."""
    if collection.meta_bytes + len(meta) > MAX_SHUFFLE_SCHEMA_BYTES:
        raise LimitError(
            f"the differing schemas in {collection} take more than "
            f"{MAX_SHUFFLE_SCHEMA_BYTES} bytes: pass a schema to cast to"
        )
