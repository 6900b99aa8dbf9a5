"""The messages of a stream. It has no outputs of its own: its windows hold its shards."""

from shuffled.base.checks import check_int
from shuffled.protocol.codec import Request
from shuffled.protocol.common import MAX_MAPS, Spec
from shuffled.protocol.kinds.dataset import Origin

CONTENT_BYTES = 16


class StreamSpec(Spec, kw_only=True):
    """These are the arguments of `Client.stream_from_files`.

    `outputs` counts the shards of all files.
    """

    kind = "stream"
    category = "dataset"
    noun = "shard"

    origin: Origin


class WindowSpec(Spec, kw_only=True):
    """This describes one window of a stream, which numbers its own shards from 0."""

    kind = "stream"
    category = "dataset"
    noun = "shard"


class OpenWindow(Request[bytes]):
    """This request creates or finds the window with these shards, holds it, and returns its id.

    Ranks that want the same window of the same bytes thus meet in it.
    A window ends with its last hold.
    """

    stream: bytes
    shards: bytes  # their numbers in the stream, as little-endian uint32
    contents: bytes  # the digest of each one's bytes in the files
    nonce: bytes
    hold: int

    def __post_init__(self) -> None:
        count, rest = divmod(len(self.shards), 4)
        rest += len(self.contents) != CONTENT_BYTES * count
        check_int(0 if rest else count, "the number of a window's shards", 1, MAX_MAPS)
