"""What nodes and clients ask of the registry about data of any kind, and what it answers.

Every request may be sent again after a lost answer, to the same effect.
"""

from shuffled.protocol.codec import Failure, Request, Struct
from shuffled.protocol.common import (
    Category,
    Located,
    Name,
    NodeInfo,
    NodeState,
    NodeStatus,
    Seal,
    Usage,
    Wait,
)
from shuffled.protocol.kinds import OpenableSpec
from shuffled.protocol.kinds.block import NewBlock

DEFAULT_NAMESPACE = "default"
MAX_REASON_CHARS = 8192  # of an abort
PAGE_ENTRIES = 4096  # of an inventory or of drop orders, per message
MAX_CALLS = 4096  # unanswered, per connection to the registry
MAX_PULLS = 4  # copies that one node fetches at once
MAX_TUNNELS = 2048  # two connections each, which leaves half of all for heartbeats and clients
HEARTBEAT_S = 1.0


# From nodes.


class Welcome(Struct):
    """This message tells a node that has joined which cluster and which leader it has reached."""

    heartbeat_s: float
    cluster: bytes  # its id
    epoch: int  # of a registry that has standbys, and higher for each later leader


class Join(Request[Welcome]):
    """This request opens a node's connection. `Report`s of all that it holds must follow."""

    shows_journal = False
    info: NodeInfo
    draining: bool = False


class Held(Struct):
    """This message describes a copy that a node holds."""

    copy_id: int
    collection: bytes
    output: int
    digest: bytes
    pending: bool = False  # its commit has had no answer, and will be sent again


class Report(Request[None]):
    """This request lists one page of the copies that a node holds as it joins, or adopts."""

    shows_journal = False
    copies: list[Held]
    last: bool
    succeeds: list[str] = []  # the incarnations whose files it has
    # What `Persisted` would say of these copies. It decides which copy is one too many.
    outcomes: list[tuple[int, bool]] = []


class Persisted(Request[None]):
    """This request tells which copies `--persist` has written, and which it has had to put off."""

    shows_journal = False
    copies: list[tuple[int, bool]]  # The id of each, and whether it is on disk.


class Heartbeat(Request[None]):
    """This request renews a node's lease, and tells how full the node is."""

    shows_journal = False
    usage: Usage


class PatchBase(Struct):
    """This is an earlier version of an output, of which a node need fetch only the difference."""

    copy_id: int  # on the node that fetches
    holders: list[str]  # the incarnations that have both versions
    holders_copy_ids: list[int]  # of the earlier one


class Pull(Struct):
    """This is an order to fetch a copy, which ends in a `Commit` or a `PullFailed`."""

    collection: bytes
    output: int
    digest: bytes
    located: Located
    source: str | None = None  # the incarnation to prefer
    base: PatchBase | None = None


class PullFailed(Request[None]):
    """This request tells the registry that a node could not carry out a `Pull`."""

    collection: bytes
    output: int
    reason: str | None  # None if the fault was not this node's: the last copy was lost


class Orders(Struct):
    """This is all that the registry wants a node to do next."""

    drop: list[int] = []
    pull: list[Pull] = []
    tunnels: list[bytes] = []  # tickets, to connect to the relay with
    draining: bool = False
    # Once the registry was told to stop, and may not come back: some nodes that could take copies.
    last_peers: list[NodeInfo] | None = None


class TakeOrders(Wait[Orders]):
    """This request waits for a node's next orders.

    It also confirms that the earlier drops are done.
    """


class Destination(Struct):
    """This message says what an output is written as. A block comes into being with its commit."""

    collection: bytes  # for a block, the nonce that makes its id
    output: int
    keep_existing: bool = False
    block: NewBlock | None = None
    source: bytes | None = None  # the collection from which it is copied, and which goes afterwards
    attachment: bytes = b""  # for the rules of its kind, which answer with a receipt


class Committed(Struct):
    """This message tells a node, and through it the writer, that an output is in the journal."""

    collection: bytes
    version: int
    wanted: bool  # else the node drops this copy
    replicas: int = 1
    staged: bool = False  # a block that overwrites once it has its replicas, and gets `Publish`
    receipt: bytes = b""  # for the destination's attachment


class Commit(Request[Committed]):
    """This request asks the registry to count a complete copy as an output."""

    copy_id: int
    destination: Destination
    seal: Seal
    has_copy: bool = True  # else it is a repeat, and the node has had to drop the copy since
    content: bytes | None = None  # of a small block, with which the registry can answer a `Peek`


class Lose(Request[None]):
    """This request tells the registry that a node has lost a copy."""

    copy_id: int
    reason: str


class Leave(Request[None]):
    """This request tells the registry that a node is stopping, and that its copies end with it."""

    shows_journal = False


# From clients.


class Introduce(Request[None]):
    """This request opens a client's connection."""

    shows_journal = False
    namespace: str
    process: str = ""  # for the status page


class AskForShortcut(Request[bool]):
    """This request opens a client's second connection, if the registry has room for one."""

    shows_journal = False


class Opened(Struct):
    """This is the id of a collection, and the arguments with which it was created."""

    collection: bytes
    spec: OpenableSpec
    replaced: OpenableSpec | None = None  # the arguments that the name had, if they gave other rows


class Open(Request[Opened | None]):
    """This request creates or finds the collection of a name, and holds it.

    Without a nonce it creates nothing, and leaves the number of outputs to the creator.
    """

    name: Name
    spec: OpenableSpec
    nonce: bytes | None  # makes the collection's id, if this creates it
    hold: int


class Hold(Request[None]):
    """This request keeps a collection from expiring, until `Unhold` or the connection's end."""

    shows_journal = False
    collection: bytes
    hold: int


class Unhold(Request[None]):
    """This request ends a hold. The ttl of a collection runs from the end of its last one."""

    shows_journal = False
    hold: int


class Locate(Wait[Located]):
    """This request waits until the collection is complete in another version, or has lost an
    output.
    """

    collection: bytes
    known_version: int = -1
    only: int | None = None  # treat this one output as the whole collection


class Copies(Struct):
    """This message tells a writer how far its output is from having all of its replicas."""

    settled: int  # on live nodes that are not draining
    wanted: int
    lost: bool
    is_growing: bool  # more are being fetched, by nodes that have not just failed at it
    obstacle: str


class AwaitCopies(Wait[Copies]):
    """This request waits until an output has all its replicas, or none."""

    collection: bytes
    output: int


class Bring(Wait[Located | None]):
    """This request waits for an output to come to a node on this host.

    It answers None until then.
    """

    collection: bytes
    host_id: str
    is_first: bool  # of a read's calls. A later one starts no new attempt.
    only: int | None = None  # treat this one output as the whole collection


class Draining(Struct):
    """This message tells how far the drain of a node has come."""

    state: NodeState | None  # None for a node that is gone
    copies: int
    is_moving: bool  # some node is trying to fetch one
    is_growing: bool
    obstacle: str
    other_clients: int  # of that namespace, which are not closing
    last_copies: int = 0  # that no node which stays has too
    has_peers: bool = False  # which are not draining, though they may be out of reach or full


class Drain(Request[Draining]):
    """This request has a node's copies moved to others, and tells how far that has come."""

    incarnation: str
    closing: str | None = None  # the namespace of the asker, if that is a client on its way out
    has_begun: bool = False  # so it only asks, and does not undo a `CancelDrain`


class CancelDrain(Request[None]):
    """This request lets a draining node take data again."""

    incarnation: str


class ListLockedOut(Request[list[NodeInfo]]):
    """This request lists the nodes that are, or may turn out to be, refused for their token."""

    shows_journal = False


class Gaps(Struct):
    """This message lists the outputs that a read of the whole collection would lack."""

    unwritten: list[int]
    without_live_copy: list[int]


class FindGaps(Request[Gaps]):
    """This request asks which outputs of a collection cannot be read at the moment."""

    collection: bytes


class KnownMeta(Struct):
    """This is one of the distinct metas of a collection, with the first output that had it."""

    output: int
    meta: bytes


class OutputPreview(Struct):
    """This message tells a writer whether its output is there, and what schemas the others have
    written.
    """

    live_digest: bytes | None  # if the output has a live copy
    metas: list[KnownMeta]  # the first few


class Preview(Request[OutputPreview]):
    """This request asks what a writer wants to know before it commits."""

    collection: bytes
    output: int


class Writing(Request[None]):
    """This request says that a write has made progress, so those who wait for it should go on
    waiting.
    """

    shows_journal = False
    destination: Destination


class Found(Struct):
    """This is the collection that has a name at the moment."""

    collection: bytes
    version: int


class Lookup(Request[Found | None]):
    """This request finds the collection of a name, whatever its kind, without holding it."""

    name: Name


class AwaitName(Wait[bool]):
    """This request waits until a name has a version above `after_version`."""

    name: Name
    after_version: int


class Abort(Request[None]):
    """This request frees the data of a collection, but keeps its name to tell the reason."""

    frees_copies = True
    collection: bytes
    reason: str
    cause: Failure | None = None  # which the errors of all other processes then carry


class Release(Request[None]):
    """This request frees the data of a collection and its name."""

    frees_copies = True
    collection: bytes
    with_earlier: bool = False  # also frees the versions that it has outdated, if they are held


class ListNodes(Wait[list[NodeStatus]]):
    """This request waits until `at_least` nodes are live."""

    shows_journal = False
    at_least: int = 0


class AskVersion(Request[str]):
    """This request asks which release the registry runs."""

    shows_journal = False


class AskSecret(Request[str]):
    """This request asks for the secret with which this cluster's clients encrypt their pickles."""


class Backlog(Struct):
    """This message counts the items of a queue."""

    capacity: int
    unread: int
    uncommitted: int  # that were handed out
    is_finished: bool
    waiting_producers: int = 0  # clients
    waiting_trainers: int = 0


class Entry(Struct):
    """This message describes one name in a listing.

    The counts include the parts of its collection.
    """

    name: Name
    kind: str
    category: Category
    noun: str
    summary: str  # how far it is written and what it has lost, in the words of its kind
    version: int
    outputs: int
    partitions: int | None  # if its kind has them
    written: int
    lost: int
    size_bytes: int
    aborted: str | None
    replicas: int
    short: int  # outputs that have a copy, but fewer than `replicas`
    unavailable: int  # outputs that are not yet lost, but have no live copy
    backlog: Backlog | None = None  # of a queue, whose other counts are of items too


class ListNames(Request[list[Entry]]):
    """This request lists the names that begin with `prefix`."""

    namespace: str | None  # None for all
    prefix: str = ""
