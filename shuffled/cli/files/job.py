"""The file shuffle from end to end: plan, write the maps, write the files, publish the folder.

The plan depends on the input alone, so a seed gives the same files on any machine.
"""

import contextlib
import functools
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from shuffled.cli.files import inputs, workers
from shuffled.cli.files.formats import Format, Split
from shuffled.cli.files.venues import Venue
from shuffled.client.blocking import Shuffle
from shuffled.config import MIB
from shuffled.errors import SchemaError

_SPLIT_BYTES = 32 * MIB
_SMALL_PARTITION_BYTES = 32 * MIB  # up to _MANY_PARTITIONS, so that all cores have work
_LARGE_PARTITION_BYTES = 256 * MIB
_MANY_PARTITIONS = 64
_MAX_MAPS = 4096
_TTL_S = 60.0  # of the data on a running cluster, should this process be killed


def run(
    arguments: Sequence[str],
    out: Path,
    *,
    format_name: str | None,
    partitions: int | None,
    by: list[str],
    seed: int | None,
    venue: Venue,
) -> tuple[int, int, int]:
    """Returns the numbers of rows, of files read and of files written."""
    files = [venue.locate(file) for file in inputs.find_files(arguments)]
    format = inputs.choose_format(files, inputs.find_root(arguments, files), format_name, by)
    splits = [split for file in files for split in format.splits(file, _SPLIT_BYTES)]
    step = -(-len(splits) // _MAX_MAPS)
    maps = [splits[start : start + step] for start in range(0, len(splits), step)]
    partitions = partitions or choose_partitions(sum(split.size_bytes for split in splits))
    with (
        _publishing(out) as folder,
        venue.open(max(len(maps), partitions), [folder, files[0]]) as (client, pool),
        _naming_files(maps),
    ):
        columns = format.key_columns or None
        shuffle = client.shuffle(
            "files", maps=len(maps), partitions=partitions, by=columns, seed=seed, ttl=_TTL_S
        )
        reads = [functools.partial(_read, shuffle, format, *each) for each in enumerate(maps)]
        unseen = set.intersection(*workers.run_all(pool, reads, "read"))
        rows = [partition.rows for partition in shuffle.sizes()]
        if unseen and any(rows):
            raise ValueError(f"no line has a field {min(unseen)!r} at its top level, for --by")
        digits = max(5, len(str(partitions - 1)))
        paths = [folder / f"part-{p:0{digits}}{format.suffix}" for p in range(partitions)]
        writes = [
            functools.partial(_write, shuffle, format, partition, path, rows[partition])
            for partition, path in enumerate(paths)
        ]
        for path, attempt in zip(paths, workers.run_all(pool, writes, "write"), strict=True):
            attempt.rename(path)
        for attempt in folder.glob(".*"):  # of workers that died
            attempt.unlink()
    return sum(rows), len(files), partitions


def choose_partitions(size_bytes: int) -> int:
    small = min(-(-size_bytes // _SMALL_PARTITION_BYTES), _MANY_PARTITIONS)
    return max(1, small, -(-size_bytes // _LARGE_PARTITION_BYTES))


def _read(shuffle: Shuffle, format: Format, map_id: int, splits: list[Split]) -> set[str]:
    shuffle.write(map_id, (batch for split in splits for batch in format.read(split)))
    return format.unseen_keys()


def _write(shuffle: Shuffle, format: Format, partition: int, path: Path, rows: int) -> Path:
    """Returns a file of this attempt's own, as Dask may run a task again."""
    attempt = path.with_name(f".{secrets.token_hex(4)}-{path.name}")
    format.write(attempt, shuffle.read(partition), rows)
    with attempt.open("rb") as file:
        os.fsync(file.fileno())
    return attempt


@contextlib.contextmanager
def _naming_files(maps: list[list[Split]]) -> Iterator[None]:
    """The user of this command has given files, and knows nothing of maps."""
    try:
        yield
    except SchemaError as error:
        text = str(error).partition(": write the same")[0]
        raise SchemaError(
            re.sub(r"(?<= in )map (\d+)", lambda found: str(maps[int(found[1])][0].path), text)
        ) from None


@contextlib.contextmanager
def _publishing(out: Path) -> Iterator[Path]:
    """A hidden folder that becomes `out` once it is complete, and else leaves no trace."""
    target = out.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{out} already exists, and nothing is replaced: name a new folder")
    if target.is_mount() or target == Path.cwd():
        raise FileExistsError(f"{out} cannot appear all at once: name a new folder inside it")
    new_parents = [parent for parent in target.parents if not parent.exists()]
    partial = target.with_name(f".{target.name[:100]}.partial-{secrets.token_hex(4)}")
    try:
        partial.mkdir(parents=True)
        yield partial
        try:
            partial.rename(target)  # replaces nothing but an empty folder
        except OSError as error:
            raise OSError(f"the output could not be moved to {out}: {error.strerror}") from None
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        with contextlib.suppress(OSError):
            for parent in new_parents:
                parent.rmdir()
        raise
