"""The rules of a dataset, and those that it shares with a stream when it has files. No I/O."""

from shuffled.protocol.codec import Struct, asdict, replace
from shuffled.protocol.common import Spec
from shuffled.protocol.kinds.dataset import DatasetSpec, GetTypes, Origin, ShareTypes
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import handler
from shuffled.registry.locating import Locating
from shuffled.registry.model import Collection, Peer
from shuffled.registry.records import CollectionRecord


class StoredOrigin(Struct):
    """This class says which files a dataset or a stream was loaded from, and how."""

    files: str
    format: str
    columns: list[str] | None
    fingerprint: str | None
    window: int | None
    cutting: int
    schema: str | None = None
    is_prepared: bool = False
    format_options: str | None = None


class DatasetRecord(CollectionRecord, tag="dataset", kw_only=True):
    """This record keeps the arguments of a dataset."""

    schema: bytes | None = None
    fingerprint: str | None = None
    origin: StoredOrigin | None = None
    surveys: bool | None = None


class LoadableState(Collection):
    """This is the base of the collections that can be loaded from files."""

    inferred_types: bytes | None = None  # not journaled, as they can be inferred again

    def check_origin(self, found: StoredOrigin | None, origin: Origin) -> None:
        if found is None:
            self.refuse("exists, and was not loaded from files")
        if origin.files != found.files:
            self.refuse("exists with other files, or with other sizes or another order of them")
        for key, stated in asdict(origin).items():
            if key == "is_prepared" and stated != found.is_prepared:
                self.refuse(f"exists, and was loaded {'without' if stated else 'with'} prepare")
            self.check_argument(key, getattr(found, key), stated)


class DatasetState(LoadableState):
    """This collection is a dataset, whose shards are written by users or loaded from files."""

    spec_type = DatasetSpec
    record_type = DatasetRecord
    lists_gaps = True
    record: DatasetRecord

    def reopen(self, spec: Spec) -> None:
        assert isinstance(spec, DatasetSpec)
        origin = self.record.origin
        if spec.origin:
            self.check_origin(origin, spec.origin)
        if origin and spec.fingerprint is not None:
            self.check_argument("fingerprint", origin.fingerprint, spec.fingerprint)
            spec = replace(spec, fingerprint=None)
        super().reopen(replace(spec, surveys=None))


class DatasetHandlers:
    """This class passes the types that one process has inferred from files on to the others."""

    def __init__(self, collections: Collections, locating: Locating) -> None:
        self._collections = collections

    @handler
    def _share_types(self, request: ShareTypes, peer: Peer, now: float) -> None:
        collection = self._collections.get_as(LoadableState, request.collection)
        collection.inferred_types = collection.inferred_types or request.schema
        collection.note_progress(now)
        collection.effects.wake(collection)

    @handler
    def _get_types(self, request: GetTypes, peer: Peer, now: float) -> bytes | None:
        return self._collections.get_as(LoadableState, request.collection).inferred_types
