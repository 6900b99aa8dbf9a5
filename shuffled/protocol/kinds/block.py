"""The messages of a block. Each version of a block is a collection with one output."""

from shuffled.base.units import KIB
from shuffled.protocol.codec import Request, Struct, Tagged
from shuffled.protocol.common import Located, Name, NodeInfo, Spec

MIN_BROADCAST_BYTES = 256 * KIB  # a smaller block is read as one chunk
MAX_CACHED_BLOCK_BYTES = 65 * KIB  # for the registry to keep; 64 KiB and a footer


class BlockSpec(Spec, kw_only=True):
    """These are the arguments of `Client.put` that stay with the block."""

    kind = category = noun = "block"


class NewBlock(Struct):
    """This message goes with the commit of a put, which creates the block's new version."""

    name: Name
    spec: BlockSpec
    overwrite: bool


class Publish(Request[int]):
    """This request makes a staged block the newest version of its name, and returns its number."""

    collection: bytes


class Abandon(Request[None]):
    """This request says that a put has failed.

    Should its commit still come, it must not overwrite anything.
    """

    name: Name
    nonce: bytes


class CopyLocation(Struct):
    """This message says which node has a copy, and under which id."""

    node: NodeInfo
    copy_id: int


class SmallBlock(Tagged):
    """This message has the bytes of a small block, or else says where one request gets them."""

    collection: bytes
    version: int
    size_bytes: int
    footer_bytes: int
    meta: bytes
    digest: bytes
    content: bytes | None = None
    copies: list[CopyLocation] = []  # the live ones, if there is no content


class NewestBlock(Tagged):
    """This is the newest version of a block, which the asker now holds."""

    collection: bytes
    version: int
    located: Located


class Peek(Request[SmallBlock | NewestBlock | None]):
    """This request finds a newer version that is too small to broadcast, and does not hold it.

    If there is none, a request with a `hold` is answered like `HoldBlock`.
    """

    name: Name
    after_version: int
    hold: int | None = None


class HoldBlock(Request[NewestBlock | None]):
    """This request finds and holds the newest version of a block.

    Any other kind is a `ConflictError`.
    """

    name: Name
    hold: int


class NameNews(Struct):
    """This message explains why a name has no block yet."""

    fate: str | None  # of its last use, if that is remembered
    writer_idle_s: float | None  # if someone is putting it


class AskAbout(Request[NameNews]):
    """This request asks what someone who waits for a block wants to know before giving up."""

    name: Name
