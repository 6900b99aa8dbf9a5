"""Names, what was committed under them, and how long it stays. No I/O."""

import heapq
import math
import struct
from collections import OrderedDict

from shuffled.base.checks import MAX_NAME_CHARS
from shuffled.base.deadline import MAX_BACKOFF_S
from shuffled.base.errors import (
    AbortedError,
    ConflictError,
    LimitError,
    ProtocolError,
    ReleasedError,
)
from shuffled.base.units import MIB
from shuffled.protocol.codec import asdict, replace
from shuffled.protocol.kinds import weights
from shuffled.protocol.registry import Destination, Held, Name, NameNews, NewBlock, Seal, Spec
from shuffled.registry import conflicts
from shuffled.registry.members import SUSPECT_S, Members
from shuffled.registry.model import Collection, Output, Peer
from shuffled.registry.records import (
    CollectionRecord,
    DigestRecord,
    Effects,
    MetaRecord,
    OfCollection,
    OutputRecord,
    Tombstone,
)

DEFAULT_TTL_S = 3600.0
MAX_SHUFFLE_SCHEMA_BYTES = 192 * MIB
MAX_PUTS_WATCHED = 4096  # whose progress is remembered for those who wait
MAX_TOMBSTONES = 16384  # that are remembered of named data, and as many of parts and failed puts
BASE_S = 60.0  # for which a superseded version stays, so that readers' hosts can fetch a difference
STAGED_S = 60.0  # a new version waits this long for its silent writer to publish it


class Collections:
    def __init__(self, effects: Effects, members: Members, cluster_id: bytes) -> None:
        self.all: dict[bytes, Collection] = {}
        self.named: dict[Name, Collection] = {}
        self.parts: dict[bytes, dict[str, Collection]] = {}  # by their whole, and their key
        self.bases: dict[Name, Collection] = {}  # the version before, of blocks
        self.tombstones: dict[bytes, Tombstone] = {}
        self._effects = effects
        self._members = members
        self._cluster_id = cluster_id
        self._buried = OrderedDict[bytes, None](), OrderedDict[bytes, None]()
        self._last_ended: dict[Name, Tombstone] = {}
        self._put_progress_at = OrderedDict[Name, float]()
        self._expiries: list[tuple[float, bytes]] = []

    def restore(self, record: OfCollection, now: float) -> None:
        if isinstance(record, CollectionRecord):
            # Its holders need time to find the restarted registry.
            self._add(record, now, at_least_s=MAX_BACKOFF_S + SUSPECT_S)
        elif isinstance(record, MetaRecord):
            self.all[record.collection].add_meta(record)
        elif isinstance(record, OutputRecord):
            self.all[record.collection].add(record)
        elif isinstance(record, DigestRecord):
            self.all[record.collection].digests[record.number] = record
        else:
            self._bury(record)

    def id_for(self, nonce: bytes) -> bytes:
        """Ids begin with the cluster's, so one from before a lost journal can be told apart."""
        return self._cluster_id + nonce

    def is_ours(self, id: bytes) -> bool:
        return id.startswith(self._cluster_id)

    def has_forgotten(self, held: Held) -> bool:
        """Whether this cluster has acknowledged the copy, but kept no record of that."""
        if held.pending or not self.is_ours(held.collection) or held.collection in self.tombstones:
            return False
        collection = self.all.get(held.collection)
        return collection is None or collection.record.aborted is None

    def get(self, id: bytes) -> Collection:
        if (collection := self.all.get(id)) is None:
            if tombstone := self.tombstones.get(id):
                raise ReleasedError(tombstone.fate)
            if self.is_ours(id):
                raise ReleasedError("the data of this handle was released or has expired")
            raise ReleasedError(
                "this handle is from another registry, or the registry was restarted without its "
                "journal: write the data again, and give `shuffled serve` a --dir that lasts"
            )
        if collection.record.aborted is not None:
            raise AbortedError(f"{collection} was aborted: {collection.record.aborted}")
        return collection

    def output(self, id: bytes, number: int) -> Output:
        collection = self.get(id)
        if number not in collection.outputs:
            raise ProtocolError(f"output {number} of {collection} is not written")
        return collection.outputs[number]

    def open(self, name: Name, spec: Spec, nonce: bytes | None, now: float) -> Collection | None:
        collection = self.named.get(name)
        if spec.part:
            collection = self.parts.get(self.get(spec.part.whole).record.id, {}).get(spec.part.key)
        if collection is not None:
            if nonce is None:
                spec = replace(spec, outputs=collection.record.spec.outputs)
            if spec.variant == weights.VARIANT == collection.record.spec.variant:
                self._settle(collection, spec)
            conflicts.check_same(collection, spec)
            return collection
        if nonce is None:
            return None
        if past := self.ended(nonce):
            raise ReleasedError(past.fate)
        return self._create(self.id_for(nonce), name, spec, now)

    def _settle(self, series: Collection, spec: Spec) -> None:
        """A reader may come first, so the first to state `keep` or `replicas` decides it."""
        known = series.record.spec
        keep, replicas = known.keep or spec.keep, known.replicas or spec.replicas
        if (keep, replicas) != (known.keep, known.replicas):
            self._effects.check_room()
            self.update(series, spec=replace(known, keep=keep, replicas=replicas))

    def ended(self, nonce: bytes) -> Tombstone | None:
        return self.tombstones.get(self.id_for(nonce))

    def abandon(self, nonce: bytes, name: Name) -> None:
        if collection := self.all.get(id := self.id_for(nonce)):
            if not collection.record.version:
                self.end(collection, "was given up by its writer")
        elif id not in self.tombstones:
            self._effects.check_room()
            self._effects.save(tombstone := Tombstone(id, name, 0, "the put was given up"))
            self._bury(tombstone)

    def for_block(self, nonce: bytes, block: NewBlock, now: float) -> Collection:
        """The collection that a named block's output belongs to, made now if it is new."""
        if (id := self.id_for(nonce)) in self.all:
            return self.all[id]
        if (current := self.named.get(block.name)) is None:
            return self._create(id, block.name, block.spec, now)
        if not block.overwrite or current.record.spec.kind != "block":
            conflicts.check_same(current, block.spec)
            return current
        stated = {key: value for key, value in asdict(block.spec).items() if value is not None}
        spec = replace(current.record.spec, **stated)
        staged = self._create(id, block.name, spec, now, version=0)
        if staged.replicas == 1:  # else the old version stays until the new one is as safe
            self.publish(staged, now)
        return staged

    def publish(self, collection: Collection, now: float) -> int:
        if not collection.record.version:
            self._effects.check_room()
            name = collection.record.name
            if (current := self.named.get(name)) and current.record.spec.kind != "block":
                conflicts.check_same(current, collection.record.spec)
            self.update(collection, version=self._next_version(name))
            self.named[name], collection.expires_at = collection, math.inf
            self._start_ttl(collection, now, 0)
            self._effects.wake(name)
            if current:
                self.end_base(name, now)
                self.supersede(current, now)
                if current.base_until:
                    self.bases[name] = current
        return collection.record.version

    def supersede(self, collection: Collection, now: float) -> None:
        """It stays for reads that have begun, and for a while if it was brought to its readers."""
        parts = self.parts.get(collection.record.id, {}).values()
        outputs = (output for each in (collection, *parts) for output in each.outputs.values())
        is_spread = any(output.spread and output.spread.extra for output in outputs)
        self.update(collection, superseded=True)
        self.keep_as_base(collection, now, BASE_S if is_spread else 0)

    def keep_as_base(self, collection: Collection, now: float, for_s: float) -> None:
        collection.base_until = now + for_s if for_s else 0.0
        if collection.holds or for_s:
            self._start_ttl(collection, now, 0)
        else:
            self.end(collection, "was overwritten")

    def end_base(self, name: Name, now: float) -> None:
        if base := self.bases.pop(name, None):
            self.keep_as_base(base, now, 0)

    def keep_staged(self, collection: Collection, now: float) -> None:
        if not collection.record.version:
            self._start_ttl(collection, now, 0)

    def _next_version(self, name: Name) -> int:
        earlier = self.named[name].record if name in self.named else self._last_ended.get(name)
        return earlier.version + 1 if earlier else 1

    def _create(
        self, id: bytes, name: Name, spec: Spec, now: float, version: int | None = None
    ) -> Collection:
        self._effects.check_room()
        if spec.ttl_s is None:
            spec = replace(spec, ttl_s=DEFAULT_TTL_S)
        version = self._next_version(name) if version is None else version
        self._effects.save(record := CollectionRecord(id, name, spec, version))
        self._effects.wake(name)
        return self._add(record, now)

    def _add(self, record: CollectionRecord, now: float, at_least_s: float = 0) -> Collection:
        collection = self.all[record.id] = Collection(record, progress_at=now)
        if part := record.spec.part:
            self.parts.setdefault(part.whole, {})[part.key] = collection
        elif record.version and not record.superseded:
            self.named[record.name] = collection
        self._members.changed(collection)
        self._start_ttl(collection, now, at_least_s)
        return collection

    def update(self, collection: Collection, **changes: object) -> None:
        collection.record = replace(collection.record, **changes)
        self._effects.save(collection.record)

    def commit(
        self, collection: Collection, destination: Destination, seal: Seal, now: float
    ) -> Output | None:
        """The output that has this content, or None if another is to be kept in its place."""
        number, id = destination.output, collection.record.id
        if not 0 <= number < collection.record.spec.outputs:
            raise ProtocolError(f"{collection} has no output {number}")
        if (output := collection.outputs.get(number)) is None:
            self._effects.check_room()
            self._remember_digest(collection, number, seal.digest)
            if seal.meta not in collection.metas:
                _check_schema_bytes(collection, seal.meta)
                collection.add_meta(MetaRecord(id, len(collection.metas), seal.meta))
                self._effects.save(collection.metas[seal.meta])
            meta = collection.metas[seal.meta].number
            record = OutputRecord(
                id, number, seal.digest, seal.size_bytes, seal.footer_bytes, meta, seal.footer
            )
            self._effects.save(record)
            output = collection.add(record)
            collection.add_tally(seal.tally)
        elif output.record.digest != seal.digest:
            if destination.keep_existing and output.has_live_copy:
                return None
            raise ConflictError(conflicts.other_content(output))
        if not output.copies:
            self._progress(collection, now)
        return output

    def _progress(self, collection: Collection, now: float) -> None:
        collection.progress_at = now
        if part := collection.record.spec.part:
            self._progress(self.all[part.whole], now)

    def _remember_digest(self, window: Collection, number: int, digest: bytes) -> None:
        """A slow rank may load a window again, and must then get the rows that its peers did."""
        if (part := window.record.spec.part) and part.shards:
            stream, shard = (
                self.get(part.whole),
                struct.unpack_from("<I", part.shards, 4 * number)[0],
            )
            if shard not in stream.digests:
                stream.digests[shard] = DigestRecord(part.whole, shard, digest)
                self._effects.save(stream.digests[shard])
            elif stream.digests[shard].digest != digest:
                raise ConflictError(
                    f"shard {shard} of {stream} had other rows when it was first loaded"
                )

    def note_progress(self, destination: Destination, now: float) -> None:
        if destination.block is None:
            collection = self.get(destination.collection)
            output = collection.outputs.get(destination.output)
            if output is None or not output.copies:  # nobody waits for any other
                self._progress(collection, now)
            return
        self._put_progress_at[destination.block.name] = now
        self._put_progress_at.move_to_end(destination.block.name)
        if len(self._put_progress_at) > MAX_PUTS_WATCHED:
            self._put_progress_at.popitem(last=False)

    def news_of(self, name: Name, now: float) -> NameNews:
        ended, progress_at = self._last_ended.get(name), self._put_progress_at.get(name)
        fate = ended.fate if ended and ended.version else None
        return NameNews(fate, None if progress_at is None else now - progress_at)

    def hold(self, peer: Peer, hold: int, collection: Collection, now: float) -> None:
        collection.holds += 1
        self.unhold(peer, hold, now)
        peer.holds[hold] = collection

    def unhold(self, peer: Peer, hold: int, now: float, at_least_s: float = 0) -> None:
        collection = peer.holds.pop(hold, None)
        if collection is not None:
            collection.holds -= 1
            if not collection.holds and self.all.get(collection.record.id) is collection:
                self._start_ttl(collection, now, at_least_s)

    def _start_ttl(self, collection: Collection, now: float, at_least_s: float) -> None:
        record = collection.record
        if record.superseded:
            ends_at = max(now, collection.base_until)
        elif record.spec.part and record.spec.part.lasts:
            return
        elif not record.version:
            ends_at = now + STAGED_S
        elif record.spec.kind == "block" and collection.expires_at < math.inf:
            ends_at = collection.expires_at  # a read puts a block's end off only while it lasts
        else:
            ends_at = now + (record.spec.ttl_s or 0)
        collection.expires_at = max(ends_at, now + at_least_s)
        heapq.heappush(self._expiries, (collection.expires_at, record.id))
        if len(self._expiries) > 2 * len(self.all) + 64:  # most entries are out of date
            self._expiries = sorted((each.expires_at, id) for id, each in self.all.items())

    def tick(self, now: float) -> None:
        while self._expiries and self._expiries[0][0] <= now:
            collection = self.all.get(heapq.heappop(self._expiries)[1])
            if collection and not collection.holds and collection.expires_at <= now:
                expired = f"expired after its ttl of {collection.record.spec.ttl_s:g} s"
                if not collection.record.version:
                    expired = "was dropped unpublished, as its writer fell silent"
                self.end(collection, "was overwritten" if collection.record.superseded else expired)

    def abort(self, collection: Collection, reason: str) -> None:
        if collection.record.aborted is None:
            self.update(collection, aborted=reason)
            self._free(collection, "was aborted")

    def end(self, collection: Collection, fate: str) -> None:
        record = collection.record
        self._free(collection, fate)
        del self.all[record.id]
        if self.named.get(record.name) is collection:
            del self.named[record.name]
            self.end_base(record.name, 0.0)
        if self.bases.get(record.name) is collection:
            del self.bases[record.name]
        if part := record.spec.part:
            del self.parts[part.whole][part.key]
        if record.aborted is not None:
            fate += f", after it was aborted: {record.aborted[:MAX_NAME_CHARS]}"
        version = 0 if part else record.version  # a part's fate is not that of its name
        tombstone = Tombstone(record.id, record.name, version, f"{collection} {fate}")
        self._effects.delete(record)
        self._effects.save(tombstone)
        self._bury(tombstone)

    def _free(self, collection: Collection, fate: str) -> None:
        for part in list(self.parts.get(collection.record.id, {}).values()):
            self.end(part, fate)
        self.parts.pop(collection.record.id, None)
        for output in collection.outputs.values():
            for member, copy_id in list(output.copies.items()):
                self._members.drop(member, copy_id)
            self._effects.delete(output.record)
        for meta in collection.metas.values():
            self._effects.delete(meta)
        while collection.digests:
            self._effects.delete(collection.digests.popitem()[1])
        collection.outputs.clear()
        collection.metas.clear()
        collection.without_copy.clear()
        self._effects.wake(collection)

    def _bury(self, tombstone: Tombstone) -> None:
        """Those without a version come by the thousand, and must not push out the counters."""
        self.tombstones[tombstone.id] = tombstone
        (buried := self._buried[bool(tombstone.version)])[tombstone.id] = None
        self._buried[not tombstone.version].pop(tombstone.id, None)
        if self._last_ended.get(tombstone.name, tombstone).version <= tombstone.version:
            self._last_ended[tombstone.name] = tombstone
        if len(buried) > MAX_TOMBSTONES:
            oldest = self.tombstones.pop(buried.popitem(last=False)[0])
            self._effects.delete(oldest)
            if self._last_ended.get(oldest.name) is oldest:
                del self._last_ended[oldest.name]


def _check_schema_bytes(collection: Collection, meta: bytes) -> None:
    """Every reader is sent all of them."""
    if collection.meta_bytes + len(meta) > MAX_SHUFFLE_SCHEMA_BYTES:
        raise LimitError(
            f"the differing schemas in {collection} take more than "
            f"{MAX_SHUFFLE_SCHEMA_BYTES} bytes: pass a schema to cast to"
        )
