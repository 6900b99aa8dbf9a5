"""What is asked of a node. Every request names the incarnation that it is meant for."""

import struct
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from shuffled.base.checks import check_int
from shuffled.base.units import MIB
from shuffled.protocol.codec import Reply, Request, Struct
from shuffled.protocol.common import Seal
from shuffled.protocol.frames import CHUNK_BYTES, LARGE_CHUNK_BYTES, Compression
from shuffled.protocol.registry import Committed, Destination

MAX_SEGMENT_BYTES = 32 * MIB
MAX_ROUND_BYTES = 256 * MIB  # that a transfer has on the way at once, on all its connections
MAX_EXTENTS = 32768


_Ints = NDArray[np.int64]

_EXTENT = np.dtype([("copy_id", "<i8"), ("offset", "<i8"), ("length", "<i8")])
INDEX = np.dtype("<u4")  # an entry in the index of a map, which nodes add up
SUM = np.dtype("<i8")


class NodeRequest(Request[Reply]):
    """This is the base of the requests to a node, which any other incarnation refuses."""

    incarnation: str


class Ping(NodeRequest[bool]):
    """This request opens each connection, and fails if another incarnation has the address.

    The answer is whether the node is draining.
    """

    is_stripe: bool = False  # The client can do without this connection, so a busy node refuses it.


class OpenTunnel(NodeRequest[None]):
    """This request asks the relay for a tunnel.

    After its answer, the connection leads to the node.
    """


class Examination(Struct):
    """This message tells `shuffled doctor` what a node has found."""

    version: str
    disk_fault: str | None
    disk_free_bytes: int
    route_faults: list[str | None]  # for each peer
    tasks: int
    persist_fault: str | None
    foreign_folders: list[str]  # of persisted copies
    registries: list[str]  # as in its --join


class Examine(NodeRequest[Examination]):
    """This request has a node try its disk, and connect to other registered nodes."""

    peers: list[str]  # their incarnations


class ExtentList(Struct):
    """This message has byte ranges of copies in one array, which costs no object per range."""

    packed: bytes

    def __post_init__(self) -> None:
        count, rest = divmod(len(self.packed), _EXTENT.itemsize)
        check_int(0 if rest else count, "the number of whole extents", 1, MAX_EXTENTS)

    @classmethod
    def of(cls, copy_ids: _Ints, offsets: _Ints, lengths: _Ints) -> Self:
        array = np.empty(len(lengths), _EXTENT)
        array["copy_id"], array["offset"], array["length"] = copy_ids, offsets, lengths
        return cls(array.tobytes())

    @classmethod
    def one(cls, copy_id: int, offset: int, length: int) -> Self:
        return cls(struct.pack("<3q", copy_id, offset, length))

    def only(self) -> tuple[int, int, int] | None:
        """Return the extent, if there is just one."""
        return struct.unpack("<3q", self.packed) if len(self.packed) == _EXTENT.itemsize else None

    def _array(self) -> np.ndarray[tuple[int, ...], np.dtype[np.void]]:
        return np.frombuffer(self.packed, _EXTENT)

    def columns(self) -> tuple[_Ints, _Ints, _Ints]:
        """Return the copy ids, the offsets and the lengths."""
        array: Any = self._array()
        return array["copy_id"], array["offset"], array["length"]


class Read(NodeRequest[None]):
    """This request is answered by the extents' bytes, end to end, in chunks."""

    extents: ExtentList
    compression: Compression
    # The chunks carry the writer's checksums, for the reader to verify. Else the node does that.
    end_to_end: bool = False
    large_chunks: bool = False

    @property
    def chunk_bytes(self) -> int:
        return LARGE_CHUNK_BYTES if self.large_chunks else CHUNK_BYTES


class Differ(NodeRequest[bool]):
    """This request asks for a range of a copy, as patches to the same range of the copy `base_id`.

    The answer tells whether the range seems worth them. If so, another answer follows for each
    step. It is None for a step without a patch, and else has the patch's size and the writer's
    checksum of the step. The patch then follows as one chunk, unless it is empty.
    """

    STEP_BYTES = LARGE_CHUNK_BYTES
    copy_id: int
    base_id: int
    offset: int
    size_bytes: int

    def __post_init__(self) -> None:
        check_int(self.offset, "an offset", 0, 2**62)
        check_int(self.size_bytes, "the size of a difference", 1, MAX_SEGMENT_BYTES)

    def steps(self) -> list[tuple[int, int]]:
        """Return the offset and the size of each step."""
        end, most = self.offset + self.size_bytes, self.STEP_BYTES
        return [(at, min(most, end - at)) for at in range(self.offset, end, most)]


class Sum(NodeRequest[bytes]):
    """This request adds up arrays of `entries` uint32 each, which the extents hold end to end."""

    extents: ExtentList
    entries: int

    def __post_init__(self) -> None:
        check_int(self.entries, "the length of a sum", 1, CHUNK_BYTES // SUM.itemsize)


class Finish(Struct):
    """This message goes with the last `Append` of a copy, and says what to commit it as."""

    destination: Destination
    seal: Seal


LentAhead = tuple[Committed, int]  # with the place of the loan


class Append(NodeRequest[Committed | LentAhead | None]):
    """This request adds a segment to a copy, and is followed by `size_bytes` in chunks.

    With `finish`, the copy is then committed. Over a Unix socket, the node may then lend memory
    ahead. The next request can use that for the first segment of any copy, without a `Borrow`.
    """

    copy_id: int  # random, and chosen by the writer
    offset: int
    size_bytes: int
    finish: Finish | None
    borrowed: bool = False  # no chunks follow, as the data is in the memory that was just lent
    ahead_bytes: int = 0  # So many bytes before it may still be on their way.
    next_loan_bytes: int = 0  # that the writer would like to be lent ahead

    def __post_init__(self) -> None:
        check_int(self.next_loan_bytes, "a loan's size", 0, MAX_SEGMENT_BYTES)
        check_int(self.copy_id, "a copy's id", 0, 2**63 - 1)
        check_int(self.size_bytes, "a segment's size", 0, MAX_SEGMENT_BYTES)
        check_int(self.offset, "a segment's offset", 0, 2**62)
        check_int(self.ahead_bytes, "the bytes on the way", 0, min(self.offset, MAX_ROUND_BYTES))


class Discard(NodeRequest[None]):
    """This request gives up a copy that was not finished."""

    copy_id: int


# Over a node's Unix socket only.


class Attach(NodeRequest[None]):
    """This request is answered by one byte, which carries the descriptor of the node's memory."""


class Find(NodeRequest[list[bytes]]):
    """This request asks for the segments of those copies that lie wholly in memory."""

    copy_ids: list[int]


class Borrow(NodeRequest[int | None]):
    """This request asks for the place of a segment in memory, to fill it there and then `Append`
    it.

    The loan ends when the client closes the connection or begins its next request, and no sooner.
    """

    segment: Append
