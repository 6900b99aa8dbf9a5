"""The messages of a dataset, whose outputs are its shards."""

from shuffled.protocol.codec import Request, Struct
from shuffled.protocol.common import Spec


class Origin(Struct):
    """This message says which files a dataset or a stream is loaded from, and how."""

    files: str  # a digest of their paths, sizes and order
    format: str
    columns: list[str] | None
    fingerprint: str | None
    window: int | None  # of a stream, in bytes
    cutting: int  # the version of the rules that cut files into shards and tables
    schema: str | None = None  # a digest of the types that were given
    is_prepared: bool = False
    format_options: str | None = None  # as JSON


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
