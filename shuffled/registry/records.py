"""What the registry must not forget. Each kind of data adds its own records in `kinds`.

The records are the journal's format: a field may be added with a default, but never renamed. They
contain no message, so the protocol can change without changing the journal. Copies are not among
them, because nodes report what they hold whenever they join.
"""

from typing import ClassVar

from shuffled.protocol.codec import Struct, Tagged


class JournalRecord(Struct):
    """A record is one row of the journal. A later one with its `table` and `key` replaces it."""

    table: ClassVar[str]

    @property
    def key(self) -> bytes:
        raise NotImplementedError


Change = tuple[JournalRecord, bool]  # and whether it is saved or deleted


class ClusterRecord(JournalRecord):
    """This record keeps the cluster's id, with which the id of each collection begins."""

    table = "cluster"
    id: bytes
    secret: str = ""  # with which clients encrypt the credentials of stores in their pickles

    @property
    def key(self) -> bytes:
        return b""


class QuotaRecord(JournalRecord):
    """This record keeps the quota of a namespace."""

    table = "quota"
    namespace: str
    quota_bytes: int

    @property
    def key(self) -> bytes:
        return self.namespace.encode(errors="surrogatepass")


class StoredNodeInfo(Struct):
    """This is what a node said of itself when it joined."""

    incarnation: str
    name: str
    ip: str
    port: int
    host_id: str
    daemon: bool = True
    embedded: bool = False
    persists: bool = False


class NodeRecord(JournalRecord):
    """This record names a node to wait for after a restart, before an output without copies counts
    as lost.
    """

    table = "node"
    info: StoredNodeInfo

    @property
    def key(self) -> bytes:
        return self.info.incarnation.encode(errors="surrogatepass")


class StoredName(Struct):
    """This is a name together with its namespace."""

    namespace: str
    name: str


class StoredFailure(Struct):
    """These are the code and the message of an error."""

    code: str | None
    message: str


class CollectionRecord(JournalRecord, Tagged, kw_only=True):
    """This record keeps what every collection has.

    The subclass of each kind has a tag that never changes.
    """

    table = "collection"
    id: bytes
    name: StoredName  # for a part, that of its parent
    version: int  # counts the uses of the name; 0 for a collection that has not taken it
    outputs: int
    ttl_s: float
    replicas: int | None = None
    parent: bytes | None = None  # the collection of which this one is a part
    part_key: str = ""  # tells it from the other parts of its parent
    aborted: str | None = None  # the reason
    cause: StoredFailure | None = None  # of the abort
    superseded: bool = False  # by a newer version, and kept only for reads that have begun
    # It stays until a later version is on disk. This orders the fallbacks of a name, from 1 on.
    fallback: int = 0
    # These nodes are taken for dead, but may bring back a part of it. So no fallback replaces it.
    awaits: tuple[str, ...] = ()

    @property
    def key(self) -> bytes:
        return self.id


class ItemRecord(JournalRecord):
    """This is the base of the numbered records that live and end with a collection."""

    collection: bytes
    number: int

    @property
    def key(self) -> bytes:
        return self.collection + self.number.to_bytes(4 if self.number < 2**32 else 8)


class MetaRecord(ItemRecord):
    """This record keeps what many outputs of a collection have in common, such as their schema."""

    table = "meta"
    meta: bytes


class OutputRecord(ItemRecord):
    """This record keeps the seal of an output, so that no other bytes can take its place."""

    table = "output"
    digest: bytes
    size_bytes: int
    footer_bytes: int
    meta: int
    footer: bytes | None = None


class Tombstone(JournalRecord):
    """This record tells old handles what happened to a collection, and lets a name's versions count
    on.
    """

    table = "tombstone"
    id: bytes
    name: StoredName
    version: int
    fate: str
    cause: StoredFailure | None = None

    @property
    def key(self) -> bytes:
        return self.id
