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
    """This message tells a rank which collections to write to, if its version is still wanted."""

    newest: int | None  # of the versions that have appeared
    version: bytes | None = None  # unless the version is not above the newest, or is gone
    tensors: bytes | None = None  # the rank's own part


class BeginVersion(Request[Begun]):
    """This request opens a version for one rank's part. Without a nonce it creates nothing."""

    series: bytes
    key: VersionKey
    rank: int
    pieces: int
    nonce: bytes | None
    afresh: bool = False  # discards what other calls have sent under this key

    def __post_init__(self) -> None:
        check_int(self.key.world_size, "world_size", 1, MAX_MAPS)
        check_int(self.pieces, "the number of pieces", 1, MAX_MAPS)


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
    collection: bytes
    manifests: Located
    tensors: list[bytes]  # each rank's part
    short: list[int]  # the ranks whose manifests lack a replica


class Versions(Struct):
    """This message tells which versions a series has, and what the next one still lacks."""

    loadable: list[int]
    newest: int | None
    idle_s: float  # since a publisher last made progress
    unfinished: str  # what the highest unfinished version lacks
    found: LocatedVersion | None


class FindVersion(Wait[Versions]):
    """This request waits for a version above `after`, and finds the newest or `exactly` that one.

    With a hold, the version stays until the hold ends.
    """

    series: bytes
    after: int
    exactly: int | None = None
    hold: int | None = None


class DescribeVersion(Request[LocatedVersion | None]):
    """This request locates a version that has not appeared.

    It answers None while a rank's part is missing.
    """

    version: bytes
