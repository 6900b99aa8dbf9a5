"""The messages of a shuffle, whose outputs are its maps."""

from shuffled.base.checks import check_int
from shuffled.protocol.common import Spec

MAX_PARTITIONS = 1 << 20


class ShuffleSpec(Spec, kw_only=True):
    """These are the arguments of `Client.shuffle`."""

    kind = category = "shuffle"
    noun = "map"
    reads_all_outputs = True

    partitions: int = 1
    by: list[str] | None = None
    seed: int | None = None
    schema: bytes | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int(self.partitions, "partitions", 1, MAX_PARTITIONS)
