"""What publishers and readers of weights ask of the registry.

A series has versions as its parts. A version has one output for each rank, which is that rank's
manifest. It also has a part for each rank, whose outputs are the bytes of that rank's tensors.
"""

from shuffled.protocol.codec import Request, Struct
from shuffled.protocol.registry import Edition, Located, Wait

DEFAULT_KEEP = 2
MAX_KEEP = 1024
MAX_VERSION = 2**63 - 1
VARIANT = "weights"


class Begun(Struct):
    newest: int | None  # of the versions that have appeared
    version: bytes | None = None  # unless the edition is not above the newest, or is gone
    tensors: bytes | None = None  # the rank's own part


class BeginVersion(Request[Begun]):
    """Opens a version for one rank's part. Without a nonce it creates nothing."""

    series: bytes
    edition: Edition
    rank: int
    pieces: int
    nonce: bytes | None
    afresh: bool = False  # discards what other calls have sent of this edition


class RevealVersion(Request[None]):
    """Makes a complete version appear, or discards it if its ranks' parts do not fit together."""

    version: bytes
    refusal: str | None = None


class Version(Struct):
    number: int
    collection: bytes
    manifests: Located
    tensors: list[bytes]  # each rank's part
    short: list[int]  # the ranks whose manifests lack a replica


class Versions(Struct):
    loadable: list[int]
    newest: int | None
    idle_s: float  # since a publisher last made progress
    unfinished: str  # what the highest unfinished version lacks
    found: Version | None


class FindVersion(Wait[Versions]):
    """Waits for a version above `after`, and finds the newest or `exactly` that one.

    With a hold, the version stays until the hold ends.
    """

    series: bytes
    after: int
    exactly: int | None = None
    hold: int | None = None


class DescribeVersion(Request[Version | None]):
    """Answers None while a rank's part is missing."""

    version: bytes
