"""What nodes and clients ask of the registry, and what it answers.

Every request may be sent again after a lost answer, to the same effect.
"""

from typing import Any, Literal

from shuffled.base.address import Address, is_ip
from shuffled.base.checks import check_int, check_name, check_seconds
from shuffled.base.units import KIB
from shuffled.protocol.codec import Reply, Request, Struct

DEFAULT_NAMESPACE = "default"
MAX_REASON_CHARS = 8192  # of an abort
MAX_MAPS = 1 << 20
MAX_PARTITIONS = 1 << 20
MAX_REPLICAS = 16
PAGE_ENTRIES = 4096  # of an inventory or of drop orders, per message
MAX_CALLS = 4096  # unanswered, per connection to the registry
MAX_PULLS = 4  # copies that one node fetches at once
MIN_BROADCAST_BYTES = 256 * KIB  # a smaller block is read as one chunk
MAX_TUNNELS = 2048  # two connections each, which leaves half of all for heartbeats and clients
HEARTBEAT_S = 1.0


CollectionKind = Literal["shuffle", "dataset", "block"]
NodeState = Literal["live", "draining", "suspect"]


def noun_of(kind: CollectionKind) -> str:
    """What users call one output of such a collection."""
    return "shard" if kind == "dataset" else "map"


def check_replicas(value: Any) -> int | None:
    return None if value is None else check_int(value, "replicas", 1, MAX_REPLICAS)


class Name(Struct):
    namespace: str
    name: str

    def __post_init__(self) -> None:
        check_name(self.namespace, "a namespace")
        check_name(self.name, "a name")


class Origin(Struct):
    """The files that a dataset or a stream is loaded from, and how."""

    files: str  # a digest of their paths, sizes and order
    format: str
    columns: list[str] | None
    fingerprint: str | None
    window: int | None  # of a stream, in bytes
    cutting: int  # the version of the rules that cut files into shards and tables
    schema: str | None = None  # a digest of the types that were given
    is_prepared: bool = False


class Edition(Struct):
    """What the ranks that publish one version of some weights have in common."""

    number: int
    attempt: str
    world_size: int


class Part(Struct):
    """Makes a collection a part of another, such as a window of a stream. It takes no name."""

    whole: bytes
    key: str
    shards: bytes = b""  # each output's number in the whole, as little-endian uint32
    lasts: bool = False  # it does not end with its last hold
    edition: Edition | None = None  # if it is a version of weights


class Spec(Struct):
    """The arguments of a creating call. In a request, None is an argument that was left out."""

    kind: CollectionKind
    outputs: int = 1
    partitions: int = 1
    by: list[str] | None = None
    seed: int | None = None
    schema: bytes | None = None
    ttl_s: float | None = None
    replicas: int | None = None
    fingerprint: str | None = None
    variant: str = ""
    origin: Origin | None = None
    part: Part | None = None
    keep: int | None = None  # versions of weights

    def __post_init__(self) -> None:
        if self.part and len(self.part.shards) not in (0, 4 * self.outputs):
            raise ValueError("a part must number all of its outputs, or none")
        check_int(self.outputs, "maps", 1, MAX_MAPS)
        check_int(self.partitions, "partitions", 1, MAX_PARTITIONS)
        if self.ttl_s is not None:
            check_seconds(self.ttl_s, "ttl")
        if self.replicas is not None:
            check_int(self.replicas, "replicas", 1, MAX_REPLICAS)

    @property
    def noun(self) -> str:
        return noun_of(self.kind)

    @property
    def title(self) -> str:
        """What users call such a collection."""
        return self.variant or self.kind


class NodeInfo(Struct):
    """What a node says of itself when it joins."""

    incarnation: str
    name: str
    ip: str
    port: int
    host_id: str
    daemon: bool = True  # else it belongs to one client
    embedded: bool = False  # in the registry's process, and so reached at the registry's address
    persists: bool = False  # so a successor may bring back its copies

    def __post_init__(self) -> None:
        if not is_ip(self.ip):
            raise ValueError(f"a node registers by IP address, and {self.ip!r} is not one")
        check_int(self.port, "a node's port", 1, 65535)

    @property
    def address(self) -> Address:
        return Address(self.ip, self.port)

    def __str__(self) -> str:
        return f"node {self.name!r} at {self.address}"


class Usage(Struct):
    memory_bytes: int = 0
    memory_limit_bytes: int = 0
    disk_bytes: int = 0
    disk_limit_bytes: int | None = None
    copies: int = 0

    def has_room_for(self, size_bytes: int) -> bool:
        if self.disk_limit_bytes is None:
            return True
        free_memory_bytes = self.memory_limit_bytes - self.memory_bytes
        return size_bytes <= free_memory_bytes + self.disk_limit_bytes - self.disk_bytes


class NodeStatus(Struct):
    info: NodeInfo
    state: NodeState
    usage: Usage = Usage()


class Seal(Struct):
    """What the registry keeps of an output."""

    digest: bytes
    size_bytes: int
    footer_bytes: int  # at the output's end, where it says what lies where
    meta: bytes  # what is alike in many outputs, such as a schema; opaque to the registry
    tally: bytes = b""  # of a map's bytes by partition, for the status page
    footer: bytes | None = None  # if it is small, so that readers need not ask the node


class Table(Struct):
    """Where a complete collection is. The bytes are arrays of little-endian int64."""

    version: int
    sizes: bytes  # per output
    footers: bytes
    meta_of: bytes
    metas: list[bytes]
    copy_outputs: bytes  # per copy
    copy_nodes: bytes
    copy_ids: bytes
    nodes: list[NodeStatus]
    known_footers: list[bytes | None]  # per output


class Located(Struct):
    written: int
    idle_s: float  # since a writer last made progress
    lost: list[int]
    loss: str  # what became of the first of them
    table: Table | None  # if the collection is complete and the asker's version is out of date


class Wait(Request[Reply], kw_only=True):
    """A request whose answer may be held back for `wait_s`, until there is news."""

    wait_s: float = 0.0


# From nodes.


class Welcome(Struct):
    heartbeat_s: float
    cluster: bytes  # its id
    epoch: int  # of a registry that has standbys, and higher for each later leader


class Join(Request[Welcome]):
    """Opens a node's connection. `Report`s of all that it holds must follow."""

    shows_journal = False
    info: NodeInfo
    draining: bool = False


class Held(Struct):
    copy_id: int
    collection: bytes
    output: int
    digest: bytes
    pending: bool = False  # its commit has had no answer, and will be sent again


class Report(Request[None]):
    shows_journal = False
    copies: list[Held]
    last: bool
    succeeds: list[str] = []  # the incarnations whose files it has


class Heartbeat(Request[None]):
    shows_journal = False
    usage: Usage


class Base(Struct):
    """An earlier version of an output, of which a node need fetch only the difference."""

    copy_id: int  # on the node that fetches
    holders: list[str]  # the incarnations that have both versions
    holders_copy_ids: list[int]  # of the earlier one
    meta: bytes  # of the later one, which counts towards its digest


class Pull(Struct):
    """An order to fetch a copy, which ends in a `Commit` or a `PullFailed`."""

    collection: bytes
    output: int
    digest: bytes
    located: Located
    source: str | None = None  # the incarnation to prefer
    base: Base | None = None


class PullFailed(Request[None]):
    collection: bytes
    output: int
    reason: str | None  # None if the fault was not this node's: the last copy was lost


class Orders(Struct):
    drop: list[int] = []
    pull: list[Pull] = []
    tunnels: list[bytes] = []  # tickets, to connect to the relay with
    draining: bool = False
    is_stopping: bool = False  # the registry was told to stop, so it may not come back


class TakeOrders(Wait[Orders]):
    pass


class NewBlock(Struct):
    name: Name
    spec: Spec
    overwrite: bool


class Destination(Struct):
    """What an output is written as. A named block comes into being with its commit."""

    collection: bytes
    output: int
    keep_existing: bool = False
    block: NewBlock | None = None


class Committed(Struct):
    collection: bytes
    version: int
    wanted: bool  # else the node drops this copy
    replicas: int = 1
    staged: bool = False  # a block that overwrites once it has its replicas, and gets `Publish`


class Commit(Request[Committed]):
    copy_id: int
    destination: Destination
    seal: Seal


class Lose(Request[None]):
    copy_id: int
    reason: str


class Leave(Request[None]):
    shows_journal = False


# From clients.


class Introduce(Request[None]):
    """Opens a client's connection."""

    shows_journal = False
    namespace: str
    process: str = ""  # for the status page


class Opened(Struct):
    collection: bytes
    spec: Spec


class Open(Request[Opened | None]):
    """Without a nonce it creates nothing, and leaves the number of outputs to the creator."""

    name: Name
    spec: Spec
    nonce: bytes | None  # makes the collection's id, if this creates it
    hold: int


class Hold(Request[None]):
    """Keeps a collection from expiring, until `Unhold` or the end of the connection."""

    shows_journal = False

    collection: bytes
    hold: int


class Unhold(Request[None]):
    shows_journal = False
    hold: int


class Locate(Wait[Located]):
    """Waits until the collection is complete in another version, or has lost an output."""

    collection: bytes
    known_version: int = -1
    only: int | None = None  # treat this one output as the whole collection


class Copies(Struct):
    settled: int  # on live nodes that are not draining
    wanted: int
    lost: bool
    is_growing: bool  # more are being fetched, by nodes that have not just failed at it
    obstacle: str


class AwaitCopies(Wait[Copies]):
    """Waits until an output has all its replicas, or none."""

    collection: bytes
    output: int


class Bring(Wait[Located | None]):
    """Waits for a block to come to a node on this host. Answers None while it is on its way."""

    collection: bytes
    host_id: str
    is_first: bool  # of a read's calls. A later one starts no new attempt.
    only: int | None = None  # treat this one output as the whole collection


class Claimed(Struct):
    output: int | None  # None if the others have claimed all that is lost
    lost: list[int]
    idle_s: float


class Claim(Wait[Claimed]):
    """Takes or renews the right to write a lost output again. It ends like a hold."""

    collection: bytes
    hold: int
    renew: int | None = None


class Shard(Struct):
    granted: int | None
    left: int  # that are not written, or lost
    idle_s: float


class ClaimShard(Wait[Shard]):
    """Like `Claim`, but for unwritten outputs too. Without a hold, it only waits for a free one."""

    shows_journal = False
    collection: bytes
    hold: int | None = None
    renew: int | None = None


class Draining(Struct):
    state: NodeState | None  # None for a node that is gone
    copies: int
    is_moving: bool  # some node is trying to fetch one
    is_growing: bool
    obstacle: str
    other_clients: int  # of that namespace, which are not closing


class Drain(Request[Draining]):
    """Has a node's copies moved to others, and tells how far that has come."""

    incarnation: str
    closing: str | None = None  # the namespace of the asker, if that is a client on its way out


class Gaps(Struct):
    unwritten: list[int]
    without_live_copy: list[int]


class FindGaps(Request[Gaps]):
    collection: bytes


class Sample(Struct):
    output: int
    meta: bytes


class OutputPreview(Struct):
    live_digest: bytes | None  # if the output has a live copy
    samples: list[Sample]


class Preview(Request[OutputPreview]):
    """What a writer wants to know first: whether its output is there, and what others wrote."""

    collection: bytes
    output: int


class Writing(Request[None]):
    """A write has made progress, so those who wait for it should go on waiting."""

    shows_journal = False
    destination: Destination


class Found(Struct):
    collection: bytes
    kind: CollectionKind
    version: int
    located: Located | None  # for a block that is now held


class Lookup(Request[Found | None]):
    name: Name
    hold: int | None = None


class Place(Struct):
    node: NodeInfo
    copy_id: int


class SmallBlock(Struct):
    version: int
    size_bytes: int
    footer_bytes: int
    meta: bytes
    places: list[Place]  # of its live copies, of which there is at least one
    collection: bytes


class Peek(Request[SmallBlock | None]):
    """Finds a block that is too small to broadcast, without a hold. Others need `Lookup`."""

    name: Name
    after_version: int


class AwaitName(Wait[bool]):
    name: Name
    after_version: int


class NameNews(Struct):
    fate: str | None  # of its last use, if that is remembered
    writer_idle_s: float | None  # if someone is putting it


class AskAbout(Request[NameNews]):
    """What someone who waits for a name wants to know before giving up."""

    name: Name


class Abort(Request[None]):
    collection: bytes
    reason: str


class Release(Request[None]):
    collection: bytes


class ListNodes(Wait[list[NodeStatus]]):
    """Waits until `at_least` nodes are live."""

    shows_journal = False
    at_least: int = 0


class Publish(Request[int]):
    """Makes a staged block the newest version of its name, and returns its number."""

    collection: bytes


class Abandon(Request[None]):
    """A put has failed. Should its commit still come, it must not overwrite a later one."""

    name: Name
    nonce: bytes


class AskVersion(Request[str]):
    shows_journal = False


class Entry(Struct):
    name: Name
    kind: CollectionKind
    version: int
    outputs: int
    partitions: int
    written: int
    lost: int
    size_bytes: int
    aborted: str | None
    replicas: int = 1
    short: int = 0  # outputs that have a copy, but fewer than `replicas`
    unavailable: int = 0  # outputs that are not yet lost, but have no live copy
    variant: str = ""


class ListNames(Request[list[Entry]]):
    namespace: str | None  # None for all
    prefix: str = ""
