"""The messages of a block. Each version of a block is a collection with one output."""

from shuffled.base.units import KIB
from shuffled.protocol.codec import Request, Struct
from shuffled.protocol.common import Located, Name, NodeInfo, Spec

MIN_BROADCAST_BYTES = 256 * KIB  # a smaller block is read as one chunk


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


class SmallBlock(Struct):
    """This is all that a client needs to read a small block with one request to a node."""

    collection: bytes
    version: int
    size_bytes: int
    footer_bytes: int
    meta: bytes
    copies: list[CopyLocation]  # the live ones, of which there is at least one


class Peek(Request[SmallBlock | None]):
    """This request finds a block that is too small to broadcast, without a hold.

    Others need `HoldBlock`.
    """

    name: Name
    after_version: int


class NewestBlock(Struct):
    """This is the newest version of a block, which the asker now holds."""

    collection: bytes
    version: int
    located: Located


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
