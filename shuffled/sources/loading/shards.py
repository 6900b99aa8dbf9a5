"""Cuts files into shards by their names and sizes, without opening them.

Checkpoints rest on these rules, and on those of `cutting`. Golden values in the tests fix them.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shuffled.base.errors import LimitError
from shuffled.base.units import MIB
from shuffled.protocol.common import MAX_MAPS
from shuffled.rows.ranges import Ints
from shuffled.sources import compression
from shuffled.sources.formats.format import Format
from shuffled.sources.storage import File

CUTTING_FORMAT = 1

# A large file is cut into ranges of about this size. A row group is never cut, so smaller ranges
# would often be empty.
PIECE_BYTES = {
    "parquet": 32 * MIB,
    "arrow": 32 * MIB,
    "npy": 16 * MIB,
    "jsonl": 16 * MIB,
    "text": 16 * MIB,
}
GROUP_BYTES = 1 * MIB, 16 * MIB  # Small files are gathered up to a size between these two.
_NEARLY = 0.1  # A row group that is larger than a shard by this fraction leaves few shards empty.
_MANY_GROUPS = 1 << 14
_MANY_PIECES = MAX_MAPS // 2


class FileRange(NamedTuple):
    """This is a range of a file's bytes, and stands for the rows that belong to it."""

    file: File
    start: int
    stop: int

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.file.size_bytes

    def __str__(self) -> str:
        return (
            str(self.file) if self.is_whole else f"bytes {self.start} to {self.stop} of {self.file}"
        )


ShardRanges = list[FileRange]


def cut(files: Sequence[File], format: str, can_enter: Callable[[File], bool]) -> list[ShardRanges]:
    """Cut files into shards. `can_enter` is asked about the first file that is large enough."""
    total_bytes = sum(file.size_bytes for file in files)
    group_bytes = min(max(GROUP_BYTES[0], total_bytes // _MANY_GROUPS), GROUP_BYTES[1])
    piece_bytes = max(PIECE_BYTES.get(format, total_bytes + 1), total_bytes // _MANY_PIECES)
    shards: list[ShardRanges] = []
    room_bytes, may_cut = 0, None
    for file in files:
        size_bytes, is_packed = file.size_bytes, format != "files" and _is_compressed(file)
        count = 1 if is_packed else max(1, (size_bytes + piece_bytes // 2) // piece_bytes)
        if count > 1 and (may_cut := can_enter(file) if may_cut is None else may_cut):
            bounds = [size_bytes * number // count for number in range(count + 1)]
            shards += ([FileRange(file, *bounds[n : n + 2])] for n in range(count))
            room_bytes = 0
        elif size_bytes < room_bytes and not is_packed:
            shards[-1].append(FileRange(file, 0, size_bytes))
            room_bytes -= size_bytes
        else:
            shards.append([FileRange(file, 0, size_bytes)])
            room_bytes = 0 if is_packed else group_bytes - size_bytes
    if len(shards) > MAX_MAPS:
        raise LimitError(f"the files make {len(shards)} shards, and the limit is {MAX_MAPS}")
    return shards


def number_files(shards: Sequence[ShardRanges]) -> Ints:
    """Return the number of each shard's file. The files that share a shard count as one."""
    return np.cumsum([0, *(shard[0].start == 0 for shard in shards[1:])])


def count_per_row_group(shards: Sequence[ShardRanges], format: Format) -> int:
    """Return how many shards are as large as a row group, judging by the first file that is cut.

    A row group is never cut, so of so many neighbours only one need have any rows.
    """
    if first := next((shard[0] for shard in shards if not shard[0].is_whole), None):
        with contextlib.suppress(ValueError):  # What is wrong with a file is left to its load.
            return max(1, math.ceil(format.uncut_bytes(first.file) / first.stop - _NEARLY))
    return 1


def _is_compressed(file: File) -> bool:
    suffix = file.path.suffix.lower()
    return suffix == ".tgz" or compression.of_suffix(suffix) is not None


def name(shard: ShardRanges) -> str:
    if len(shard) <= 3:
        return ", ".join(map(str, shard))
    return f"the {len(shard)} files from {shard[0]} to {shard[-1]}"
