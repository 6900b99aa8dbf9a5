"""Opens the files of a shard, and downloads the small ones whole."""

import functools
from collections.abc import Iterator

from shuffled.base.units import MIB
from shuffled.sources import storage, workers
from shuffled.sources.downloads import PrefetchedFile
from shuffled.sources.loading.shards import FileRange, ShardRanges

WHOLE_BYTES = 64 * MIB  # Up to this size, one request downloads a whole file.
_WHOLE_FOR_COLUMNS_BYTES = 4 * MIB  # This is that size if only some of its columns are wanted.


def opened(piece: FileRange, *, reads_all: bool) -> FileRange:
    """Check a range's file, and download it if it is small."""
    file, data = piece.file, b""
    most_bytes = WHOLE_BYTES if reads_all else _WHOLE_FOR_COLUMNS_BYTES
    if not file.is_local and piece.is_whole and file.size_bytes <= most_bytes:
        data = storage.RemoteFile(file).readall()
    file.check_unchanged()
    if not file.is_local:
        file = PrefetchedFile(**vars(file), parts=[(0, data)])
    return piece._replace(file=file)


def open_all(shard: ShardRanges, *, reads_all: bool) -> Iterator[FileRange]:
    """Open a shard's files. A shard of several is small, so they are all downloaded at once."""
    tasks = [functools.partial(opened, piece, reads_all=reads_all) for piece in shard]
    if len(shard) == 1 or all(piece.file.is_local for piece in shard):
        return (task() for task in tasks)
    with workers.pool(storage.REQUESTS_AT_ONCE) as pool:
        return iter(list(workers.results(pool, tasks)))
