"""What the user has asked for, and the maps and buckets that follow from it and from the input.

Nothing here depends on the machine, so a command gives the same files everywhere.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from shuffled.base.units import MIB
from shuffled.sources.formats.format import Split

# Partitions stay this small up to _MANY_PARTITIONS, so that all cores have work.
SMALL_PARTITION_BYTES = 32 * MIB
LARGE_PARTITION_BYTES = 256 * MIB
MAX_FILE_MAPS = 4096
_MANY_PARTITIONS = 64
_MOST_SMALL_SPLITS = 256


class SortColumn(NamedTuple):
    """This is one column of `--sort`, with its direction."""

    name: str
    is_descending: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        name, colon, direction = text.rpartition(":")
        if colon and direction.lower() in ("asc", "desc"):
            return cls(name, direction.lower() == "desc")
        return cls(text, False)


@dataclass(frozen=True)
class JobOptions:
    """These are the command's options that decide which rows go to which file, and as what.

    Each row goes where `seed` says, or else `by`, or else `sort`.
    """

    seed: int | None = None
    by: Sequence[str] = ()
    sort: Sequence[SortColumn] = ()
    unique: Sequence[str] = ()
    # This maps each subfolder of `--split` to its share.
    shares: dict[str, float] = field(default_factory=dict)
    split_by: Sequence[str] = ()
    partitions: int | None = None
    columns: Sequence[str] = ()
    to: str | None = None
    compression: str | None = None

    @property
    def named_columns(self) -> dict[str, Sequence[str]]:
        """This maps each flag to the columns that it names."""
        return {
            "--by": self.by,
            "--sort": [column.name for column in self.sort],
            "--unique": self.unique,
            "--split-by": self.split_by,
            "--columns": self.columns,
        }

    @property
    def keys(self) -> list[str]:
        """These columns decide where a row goes."""
        sort = (column.name for column in self.sort)
        return list(dict.fromkeys([*self.by, *sort, *self.unique, *self.split_by]))


class Side(NamedTuple):
    """A side is one subfolder of `--split`, or all of the output.

    It has a bucket for each partition.
    """

    name: str
    buckets: range
    share_before_next: float  # This side and those before it get this share of all rows.


class SeededSplit(NamedTuple):
    """A split's rows draw their partitions from this one of the seed's random streams."""

    split: Split
    stream: int


def choose_partitions(size_bytes: int) -> int:
    small = min(-(-size_bytes // SMALL_PARTITION_BYTES), _MANY_PARTITIONS)
    return max(1, small, -(-size_bytes // LARGE_PARTITION_BYTES))


def choose_maps(splits: list[Split], most_bytes: int) -> list[list[SeededSplit]]:
    """Number the random streams, and gather small ones into maps of up to `most_bytes`."""
    step, size_bytes = -(-len(splits) // MAX_FILE_MAPS), 0
    maps: list[list[SeededSplit]] = []
    for stream, start in enumerate(range(0, len(splits), step)):
        more_bytes = sum(split.size_bytes for split in splits[start : start + step])
        if not maps or size_bytes + more_bytes > most_bytes or len(maps[-1]) >= _MOST_SMALL_SPLITS:
            maps.append([])
            size_bytes = 0
        maps[-1] += [SeededSplit(split, stream) for split in splits[start : start + step]]
        size_bytes += more_bytes
    return maps


def choose_sides(options: JobOptions, size_bytes: int) -> list[Side]:
    shares, sides, start = options.shares or {"": 1}, [], 0
    for (name, share), upto in zip(
        shares.items(), itertools.accumulate(shares.values()), strict=True
    ):
        count = options.partitions or choose_partitions(round(size_bytes * share))
        sides.append(Side(name, range(start, start := start + count), upto))
    return sides
