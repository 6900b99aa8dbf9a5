"""The types that the messages of all kinds of data are made of."""

from typing import Any, ClassVar, Literal

from shuffled.base.address import Address, is_ip
from shuffled.base.checks import check_int, check_name, check_seconds
from shuffled.protocol.codec import Reply, Request, Struct, Tagged

MAX_MAPS = 1 << 20
MAX_REPLICAS = 16

NodeState = Literal["live", "draining", "suspect"]
Category = Literal["shuffle", "dataset", "block", "queue"]


def check_replicas(value: Any) -> int | None:
    return None if value is None else check_int(value, "replicas", 1, MAX_REPLICAS)


def check_ttl(value: Any) -> float | None:
    return None if value is None else check_seconds(value, "ttl")


class Name(Struct):
    """This is a name together with the namespace in which it is unique."""

    namespace: str
    name: str

    def __post_init__(self) -> None:
        check_name(self.namespace, "a namespace")
        check_name(self.name, "a name")


class Spec(Tagged, kw_only=True):
    """These are the arguments of a call that creates data. Each kind of data has a subclass.

    In a request, None stands for an argument that was left out, which an opener inherits.
    """

    kind: ClassVar[str]  # what messages and listings put before the name
    long_kind: ClassVar[str | None] = None  # what follows "a" in a sentence, if `kind` cannot
    noun: ClassVar[str]  # what users call one output
    category: ClassVar[Category]  # the list of the HTTP API and the label of the metrics
    reads_all_outputs: ClassVar[bool] = False  # if so, the loss of one output fails every read

    outputs: int = 1
    ttl_s: float | None = None
    replicas: int | None = None

    def __post_init__(self) -> None:
        check_int(self.outputs, f"{self.noun}s", 1, MAX_MAPS)
        check_ttl(self.ttl_s)
        check_replicas(self.replicas)


class Wait(Request[Reply], kw_only=True):
    """This is a request whose answer may be held back for `wait_s`, until there is news."""

    wait_s: float = 0.0

    def __post_init__(self) -> None:
        check_seconds(self.wait_s, "a wait")


class NodeInfo(Struct):
    """This is what a node says of itself when it joins."""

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
    """This is how much of its memory and its disk a node has filled."""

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
    """This is what the registry knows of a node at the moment."""

    info: NodeInfo
    state: NodeState
    usage: Usage = Usage()


class Seal(Struct):
    """A seal comes with the last bytes of an output, and is what the registry keeps of it."""

    digest: bytes
    size_bytes: int
    footer_bytes: int  # at the output's end, where it says what lies where
    meta: bytes  # what is alike in many outputs, such as a schema; opaque to the registry
    tally: bytes = b""  # of a map's bytes by partition, for the status page
    footer: bytes | None = None  # if it is small, so that readers need not ask the node


class LocationTable(Struct):
    """This is where the outputs of a complete collection are. Its bytes are little-endian int64."""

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
    digest: bytes  # of the digests of all outputs, in their order


class Located(Struct):
    """This message tells a reader how far a collection is written, what it has lost, and where it
    is.
    """

    written: int
    idle_s: float  # since a writer last made progress
    lost: list[int]
    loss: str  # what became of the first of them
    table: LocationTable | None  # if the collection is complete and the asker's is out of date
