"""The messages of a series of weights.

A series has versions as its parts. A version has one output for each rank, which is that rank's
manifest. It also has a part for each rank, whose outputs are the bytes of that rank's tensors.
"""

from shuffled.base.checks import check_int
from shuffled.protocol.codec import Request, Struct
from shuffled.protocol.common import MAX_MAPS, Located, Spec, Wait

DEFAULT_KEEP = 2
MAX_KEEP = 1024
MAX_VERSION = 2**63 - 1


class WeightsSpec(Spec, kw_only=True):
    """These are the arguments of `Client.weights`."""

    kind = "weights"
    long_kind = "series of weights"
    category = "dataset"
    noun = "shard"

    keep: int | None = None


class VersionKey(Struct):
    """This message identifies one version while it is published.

    All of its ranks give the same key.
    """

    number: int
    attempt: str
    world_size: int


class Begun(Struct):
    """This message tells a rank which collections to write to."""

    version: bytes
    tensors: bytes  # the rank's own part
    has_appeared: bool  # so the rank can only confirm what it has sent before


class BeginVersion(Request[Begun]):
    """This request opens a version for one rank's part."""

    series: bytes
    key: VersionKey
    rank: int
    pieces: int | None  # None leaves it to `CountPieces`
    nonce: bytes
    afresh: bool = False  # discards what other calls have left unfinished under this key

    def __post_init__(self) -> None:
        check_int(self.key.world_size, "world_size", 1, MAX_MAPS)
        if self.pieces is not None:
            check_int(self.pieces, "the number of pieces", 1, MAX_MAPS)


class CountPieces(Request[None]):
    """This request says that a rank's part has at least so many pieces, or in the end exactly."""

    tensors: bytes
    pieces: int
    is_final: bool

    def __post_init__(self) -> None:
        check_int(self.pieces, "the number of pieces", 1, MAX_MAPS)


class WithdrawPart(Request[None]):
    """This request frees what a rank has sent of its part, unless that has its manifest."""

    tensors: bytes


class CheckAttempt(Request[int | None]):
    """This request gives an attempt's newest version, or fails if a later attempt has begun."""

    series: bytes
    attempt: str


class RevealVersion(Request[None]):
    """This request makes a complete version appear, or discards it if its ranks' parts do not fit
    together.
    """

    version: bytes
    refusal: str | None = None


class LocatedVersion(Struct):
    """This message says where the manifests of a complete version are, and which parts have its
    tensors.
    """

    number: int
    serial: int  # counts the versions of the series in the order in which they have appeared
    collection: bytes
    manifests: Located
    tensors: list[bytes]  # each rank's part
    pieces: list[int]  # of each rank
    short: list[int]  # the ranks whose manifests lack a replica
    is_abandoned: bool


class Versions(Struct):
    """This message tells which versions a series has, and what the next one still lacks."""

    loadable: list[int]
    serials: list[int]  # of the loadable versions
    abandoned: list[int]  # that can be loaded
    newest: int | None
    is_awaited: bool  # What was asked for may still appear.
    idle_s: float  # since a publisher last made progress
    unfinished: str  # what the highest unfinished version lacks
    found: LocatedVersion | None
    is_abandoned: bool  # The reader has asked for the number of an abandoned version.


class FindVersion(Wait[Versions]):
    """This request waits for a version after `after`, and finds the newest or `exactly` that one.

    With a hold, the version stays until the hold ends.
    """

    series: bytes
    after: int
    exactly: int | None = None
    hold: int | None = None
    # The reader means the version with this serial by `exactly`, or else by `after`.
    serial: int | None = None
    abandoned: bool = False  # looks among the abandoned versions instead, and does not wait
    # The reader may not know that a job has gone back, and mean by `exactly` an abandoned version
    # with this serial or a later one. With -1, it has not got any version yet.
    since: int | None = None


class DescribeVersion(Request[LocatedVersion | None]):
    """This request locates a version that has not appeared.

    It answers None while a rank's part is missing.
    """

    version: bytes


def list_versions(loadable: list[int], abandoned: list[int]) -> str:
    """Tell a reader who has not got a version what else there is."""
    others = f", and with abandoned=True {abandoned}" if abandoned else ""
    return f"the versions that can be loaded are {loadable}{others}"


def other_values(rank: int, number: int, series: str) -> str:
    """Tell a publisher that its part differs from the one that was sent in its place."""
    return (
        f"rank {rank} has sent other values for version {number} of {series} before: give each "
        "version its own number, each process its own rank, and a restart a new attempt"
    )
