"""What is asked of a node. Every request names the incarnation that it is meant for."""

import struct
from typing import Any, Self, TypeVar

import numpy as np

from shuffled import config
from shuffled.config import Compression
from shuffled.registry.messages import Committed, Destination
from shuffled.rows.outputs import Seal
from shuffled.rows.ranges import Extents, Ints
from shuffled.wire.messages import Request, message

Reply = TypeVar("Reply")

_EXTENT = np.dtype([("copy_id", "<i8"), ("offset", "<i8"), ("length", "<i8")])
SUM = np.dtype("<i8")


@message
class NodeRequest(Request[Reply]):
    incarnation: str


@message
class Ping(NodeRequest[None]):
    """Follows each dial, which has failed if another incarnation has the address."""


@message
class OpenTunnel(NodeRequest[None]):
    """Asked of the relay. After its answer, the connection leads to the node."""


@message
class Examination:
    version: str
    disk_fault: str | None
    disk_free_bytes: int
    route_faults: list[str | None]  # for each peer
    tasks: int


@message
class Examine(NodeRequest[Examination]):
    """Has a node try its disk, and dial other registered nodes."""

    peers: list[str]  # their incarnations


@message
class ExtentList:
    """Byte ranges of copies, as one binary array, which costs no Python object per range."""

    packed: bytes

    def __post_init__(self) -> None:
        config.check_int(len(self._array()), "the number of extents", 1, config.MAX_EXTENTS)

    @classmethod
    def of(cls, extents: Extents) -> Self:
        """`extents.output` has copy ids.

        Extents that follow each other become one, unless few do: rows of one size gather faster.
        """
        copy_ids, offsets, lengths = extents.output, extents.offset, extents.length
        firsts = extents.stretches() if len(extents) > 2 else None
        if firsts is not None and len(extents) > min(2 * len(firsts), config.MAX_EXTENTS):
            copy_ids, offsets = copy_ids[firsts], offsets[firsts]
            lengths = np.add.reduceat(lengths, firsts)
        array = np.empty(len(lengths), _EXTENT)
        array["copy_id"], array["offset"], array["length"] = copy_ids, offsets, lengths
        return cls(array.tobytes())

    @classmethod
    def one(cls, copy_id: int, offset: int, length: int) -> Self:
        return cls(struct.pack("<3q", copy_id, offset, length))

    def _array(self) -> np.ndarray[tuple[int, ...], np.dtype[np.void]]:
        return np.frombuffer(self.packed, _EXTENT)

    def columns(self) -> tuple[Ints, Ints, Ints]:
        """Their copy ids, offsets and lengths."""
        array: Any = self._array()
        return array["copy_id"], array["offset"], array["length"]


@message
class Read(NodeRequest[None]):
    """Answered by the extents' bytes, end to end, in chunks."""

    extents: ExtentList
    compression: Compression


@message
class Sum(NodeRequest[bytes]):
    """Adds up arrays of `entries` uint32 each, which the extents hold end to end."""

    extents: ExtentList
    entries: int

    def __post_init__(self) -> None:
        config.check_int(self.entries, "the length of a sum", 1, config.CHUNK_BYTES // SUM.itemsize)


@message
class Finish:
    destination: Destination
    seal: Seal


@message
class Append(NodeRequest[Committed | None]):
    """Followed by `size_bytes` in chunks. With `finish`, the copy is then committed."""

    copy_id: int  # random, and chosen by the writer
    offset: int
    size_bytes: int
    finish: Finish | None

    def __post_init__(self) -> None:
        config.check_int(self.copy_id, "a copy's id", 0, 2**63 - 1)
        config.check_int(self.size_bytes, "a segment's size", 0, config.MAX_SEGMENT_BYTES)


@message
class Discard(NodeRequest[None]):
    """Gives up a copy that was not finished."""

    copy_id: int
