"""The messages of a dataset, whose outputs are its shards."""

from shuffled.base.units import MIB
from shuffled.protocol.codec import Request, Struct, replace
from shuffled.protocol.common import Seal, Spec

MAX_NOTE_BYTES = 1 * MIB


class Origin(Struct):
    """This message says which files a dataset or a stream is loaded from, and how."""

    files: str  # a digest of their paths, sizes and order
    format: str
    columns: list[str] | None
    fingerprint: str | None
    window: int | None  # of a stream, in bytes
    cutting: int  # the version of the rules that cut files into shards and tables
    schema: str | None = None  # a digest of the types that were given
    format_options: str | None = None  # as JSON
    content: str | None = None  # a digest of the files' bytes; for a stream, of its sample's
    # These are digests of `prepare`: of its code, of all else that it uses, and of its result for
    # a few rows.
    source: str | None = None
    values: str | None = None
    trial: str | None = None

    @property
    def recipe(self) -> "Origin":
        """This is all but the files. Datasets with one recipe may have shards in common."""
        return replace(self, files="", content=self.content and "known")


class DatasetSpec(Spec, kw_only=True):
    """These are the arguments of `Client.dataset` and of `Client.dataset_from_files`."""

    kind = category = "dataset"
    noun = "shard"

    schema: bytes | None = None
    fingerprint: str | None = None
    origin: Origin | None = None
    # Its types are inferred from all rows before any is loaded. Only its creator has a say in that.
    surveys: bool | None = None


class ShareTypes(Request[None]):
    """This request leaves the types that one process has inferred from the files for all the
    others.
    """

    shows_journal = False
    collection: bytes  # a dataset or a stream
    schema: bytes | None  # None only says that the process is making progress.


class GetTypes(Request[bytes | None]):
    """This request asks for the types that were shared. A registry that restarts forgets them."""

    shows_journal = False
    collection: bytes


class Remember(Request[list[bytes]]):
    """This request leaves notes under their keys. The registry may forget them at any time."""

    shows_journal = False
    namespace: str
    notes: list[tuple[bytes, bytes]]
    keeps_first: bool = False  # Earlier notes stay, and the answer has those that count.


class Recall(Request[list[bytes | None]]):
    """This request asks for the notes under some keys."""

    shows_journal = False
    namespace: str
    keys: list[bytes]


class GetSeal(Request[Seal | None]):
    """This request asks for the seal of a dataset's shard, if it has a live copy."""

    collection: bytes
    number: int


class DropBases(Request[None]):
    """This request says that no more shards will be copied from a dataset's earlier versions."""

    collection: bytes
