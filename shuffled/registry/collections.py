"""Names, what was committed under them, and how long it stays. No I/O."""

import dataclasses
import heapq
import math
from collections import OrderedDict

from shuffled import config
from shuffled.errors import AbortedError, ConflictError, LimitError, ProtocolError, ReleasedError
from shuffled.registry.members import Members
from shuffled.registry.messages import Destination, Name, NewBlock, Spec
from shuffled.registry.model import Collection, Output, Session
from shuffled.registry.records import (
    CollectionRecord,
    Effects,
    MetaRecord,
    OutputRecord,
    Tombstone,
)
from shuffled.rows.outputs import Seal


class Collections:
    def __init__(self, effects: Effects, members: Members, cluster_id: bytes) -> None:
        self.all: dict[bytes, Collection] = {}
        self.named: dict[Name, Collection] = {}
        self.tombstones: OrderedDict[bytes, Tombstone] = OrderedDict()
        self._effects = effects
        self._members = members
        self._cluster_id = cluster_id
        self._last_ended: dict[Name, Tombstone] = {}
        self._expiries: list[tuple[float, bytes]] = []

    def restore(
        self, record: CollectionRecord | MetaRecord | OutputRecord | Tombstone, now: float
    ) -> None:
        if isinstance(record, CollectionRecord):
            # Its holders need time to find the restarted registry.
            self._add(record, now, at_least_s=config.MAX_BACKOFF_S + config.SUSPECT_S)
        elif isinstance(record, MetaRecord):
            self.all[record.collection].add_meta(record)
        elif isinstance(record, OutputRecord):
            self.all[record.collection].add(record)
        else:
            self._bury(record)

    def id_for(self, nonce: bytes) -> bytes:
        """Ids begin with the cluster's, so one from before a lost journal can be told apart."""
        return self._cluster_id + nonce

    def is_ours(self, id: bytes) -> bool:
        return id.startswith(self._cluster_id)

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

    def open(self, name: Name, spec: Spec, nonce: bytes | None, now: float) -> Collection | None:
        if (collection := self.named.get(name)) is not None:
            if nonce is None:
                spec = dataclasses.replace(spec, outputs=collection.record.spec.outputs)
            _check_same(collection, spec)
            return collection
        if nonce is None:
            return None
        if past := self.ended(nonce):
            raise ReleasedError(past.fate)
        return self._create(self.id_for(nonce), name, spec, now)

    def ended(self, nonce: bytes) -> Tombstone | None:
        return self.tombstones.get(self.id_for(nonce))

    def abandon(self, nonce: bytes, name: Name) -> None:
        if collection := self.all.get(id := self.id_for(nonce)):
            if not collection.record.version:
                self.end(collection, "was given up by its writer")
        elif id not in self.tombstones:
            self._effects.save(tombstone := Tombstone(id, name, 0, "the put was given up"))
            self._bury(tombstone)

    def for_block(self, nonce: bytes, block: NewBlock, now: float) -> Collection:
        """The collection that a named block's output belongs to, made now if it is new."""
        if (id := self.id_for(nonce)) in self.all:
            return self.all[id]
        if (current := self.named.get(block.name)) is None:
            return self._create(id, block.name, block.spec, now)
        if not block.overwrite or current.record.spec.kind != "block":
            _check_same(current, block.spec)
            return current
        stated = {key: value for key, value in vars(block.spec).items() if value is not None}
        spec = dataclasses.replace(current.record.spec, **stated)
        staged = self._create(id, block.name, spec, now, version=0)
        if staged.replicas == 1:  # else the old version stays until the new one is as safe
            self.publish(staged, now)
        return staged

    def publish(self, collection: Collection, now: float) -> int:
        if not collection.record.version:
            name = collection.record.name
            if (current := self.named.get(name)) and current.record.spec.kind != "block":
                _check_same(current, collection.record.spec)
            self._update(collection, version=self._next_version(name))
            self.named[name], collection.expires_at = collection, math.inf
            self._start_ttl(collection, now, 0)
            self._effects.wake(name)
            if current:
                self._update(current, superseded=True)
                if not current.holds:
                    self.end(current, "was overwritten")
        return collection.record.version

    def keep_staged(self, collection: Collection, now: float) -> None:
        if not collection.record.version:
            self._start_ttl(collection, now, 0)

    def _next_version(self, name: Name) -> int:
        earlier = self.named[name].record if name in self.named else self._last_ended.get(name)
        return earlier.version + 1 if earlier else 1

    def _create(
        self, id: bytes, name: Name, spec: Spec, now: float, version: int | None = None
    ) -> Collection:
        if spec.ttl_s is None:
            spec = dataclasses.replace(spec, ttl_s=config.DEFAULT_TTL_S)
        version = self._next_version(name) if version is None else version
        self._effects.save(record := CollectionRecord(id, name, spec, version))
        self._effects.wake(name)
        return self._add(record, now)

    def _add(self, record: CollectionRecord, now: float, at_least_s: float = 0) -> Collection:
        collection = self.all[record.id] = Collection(record, progress_at=now)
        if record.version and not record.superseded:
            self.named[record.name] = collection
        self._members.changed(collection)
        self._start_ttl(collection, now, at_least_s)
        return collection

    def _update(self, collection: Collection, **changes: object) -> None:
        collection.record = dataclasses.replace(collection.record, **changes)  # type: ignore[arg-type]
        self._effects.save(collection.record)

    def commit(
        self, collection: Collection, destination: Destination, seal: Seal, now: float
    ) -> Output | None:
        """The output that has this content, or None if another is to be kept in its place."""
        number, id = destination.output, collection.record.id
        if not 0 <= number < collection.record.spec.outputs:
            raise ProtocolError(f"{collection} has no output {number}")
        if (output := collection.outputs.get(number)) is None:
            if seal.meta not in collection.metas:
                _check_room(collection, seal.meta)
                collection.add_meta(MetaRecord(id, len(collection.metas), seal.meta))
                self._effects.save(collection.metas[seal.meta])
            meta = collection.metas[seal.meta].number
            record = OutputRecord(id, number, seal.digest, seal.size_bytes, seal.footer_bytes, meta)
            self._effects.save(record)
            output = collection.add(record)
            collection.add_tally(seal.tally)
        elif output.record.digest != seal.digest:
            if destination.keep_existing and output.has_live_copy:
                return None
            raise ConflictError(_conflict(output))
        if not output.copies:
            collection.progress_at = now
        return output

    def hold(self, session: Session, hold: int, collection: Collection, now: float) -> None:
        collection.holds += 1
        self.unhold(session, hold, now)
        session.holds[hold] = collection

    def unhold(self, session: Session, hold: int, now: float, at_least_s: float = 0) -> None:
        collection = session.holds.pop(hold, None)
        if collection is not None:
            collection.holds -= 1
            if not collection.holds and self.all.get(collection.record.id) is collection:
                self._start_ttl(collection, now, at_least_s)

    def _start_ttl(self, collection: Collection, now: float, at_least_s: float) -> None:
        record = collection.record
        if record.superseded:
            ends_at = now
        elif not record.version:
            ends_at = now + config.STAGED_S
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
            self._update(collection, aborted=reason)
            self._free(collection)

    def end(self, collection: Collection, fate: str) -> None:
        record = collection.record
        self._free(collection)
        del self.all[record.id]
        if self.named.get(record.name) is collection:
            del self.named[record.name]
        if record.aborted is not None:
            fate += f", after it was aborted: {record.aborted[: config.MAX_NAME_CHARS]}"
        tombstone = Tombstone(record.id, record.name, record.version, f"{collection} {fate}")
        self._effects.delete(record)
        self._effects.save(tombstone)
        self._bury(tombstone)

    def _free(self, collection: Collection) -> None:
        for output in collection.outputs.values():
            for member, copy_id in list(output.copies.items()):
                self._members.drop(member, copy_id)
            self._effects.delete(output.record)
        for meta in collection.metas.values():
            self._effects.delete(meta)
        collection.outputs.clear()
        collection.metas.clear()
        collection.without_copy.clear()
        self._effects.wake(collection)

    def _bury(self, tombstone: Tombstone) -> None:
        self.tombstones[tombstone.id] = tombstone
        if self._last_ended.get(tombstone.name, tombstone).version <= tombstone.version:
            self._last_ended[tombstone.name] = tombstone
        if len(self.tombstones) > config.MAX_TOMBSTONES:
            _, oldest = self.tombstones.popitem(last=False)
            self._effects.delete(oldest)
            if self._last_ended.get(oldest.name) is oldest:
                del self._last_ended[oldest.name]


def _check_same(collection: Collection, spec: Spec) -> None:
    for key, stated in vars(spec).items():
        existing = (
            collection.replicas if key == "replicas" else getattr(collection.record.spec, key)
        )
        if stated is None or stated == existing:
            continue
        if key == "kind":
            difference = f"exists, so the name is not free for a {stated}"
        elif key == "schema":
            difference = "exists with another schema"
        else:
            argument = {"outputs": f"{spec.noun}s", "ttl_s": "ttl"}.get(key, key)
            difference = f"exists with {argument}={existing!r}, not {stated!r}"
        raise ConflictError(f"{collection} {difference}: release it first, or use another name")


def _check_room(collection: Collection, meta: bytes) -> None:
    """Every reader is sent all of them."""
    if collection.meta_bytes + len(meta) > config.MAX_SHUFFLE_SCHEMA_BYTES:
        raise LimitError(
            f"the differing schemas in {collection} take more than "
            f"{config.MAX_SHUFFLE_SCHEMA_BYTES} bytes: pass a schema to cast to"
        )


def _conflict(output: Output) -> str:
    collection, spec = output.collection, output.collection.record.spec
    if spec.kind == "block":
        return f"{collection} exists with other content: pass overwrite=True or --overwrite"
    return (
        f"{spec.noun} {output.record.number} of {collection} was committed with other rows, other "
        f"types or in another order: make its producer deterministic, or release the {spec.kind}"
    )
