"""Heeds what writers say about their folders: the logs of tables, and signs of unfinished work."""

import functools
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

from shuffled.base.partial_folders import PARTIAL
from shuffled.sources import storage, workers
from shuffled.sources.selection import names
from shuffled.sources.selection.places import LocalPlace, Place
from shuffled.sources.storage import File
from shuffled.sources.stores.store import Entry

_TABLE_LOGS = ("_delta_log", ".hoodie")
_SPARK_LOG = "_spark_metadata"
_BATCH = re.compile(r"(\d+)(\.compact)?")
_STAGING = re.compile(r"\.(spark-staging-|hive-staging).*|__magic(_job-.*)?|.*\._COPYING_")
_ATTEMPT = re.compile(r"\d+|_?attempt_.*")  # Hadoop keeps such folders in `_temporary`.
_COPYING_S = 60  # A copy of a folder may give its files later times than its `_SUCCESS`.


def committed(place: Place, files: list[Entry]) -> list[Entry]:
    """Return the files that their writer has committed, and refuse an input where that is unknown.

    The folders above the input count too, since an input or a glob may enter an output anywhere.
    """
    examples = {_parent(path): path for path in (*(file.path for file in files), *place.skipped)}
    folders = {folder: _parent(place.absolute(path)) for folder, path in examples.items()}
    above = {each for folder in folders.values() for each in _upwards(folder)}
    roots = {each for folder in folders.values() for each in _upwards(folder, through_keys=True)}
    outputs = {*folders.values(), *map(_parent, folders.values())}  # `--split` adds a level.

    def files_in(root: str) -> list[Entry]:
        return [f for f in files if f"{folders[_parent(f.path)]}/".startswith(f"{root}/")]

    def uncommitted(folder: str) -> list[Entry]:
        _refuse_table(place, folder, has_data=f"{folder}/data" in above)
        if folder in outputs:
            _refuse_own_unfinished(place, folder)
        if folder not in roots:
            return []
        if sign := _sign_of_work(place, folder):
            _refuse_unfinished(place, folder, sign, files_in(folder))
        if (logged := _logged_names(place, folder)) is None:
            return []
        return [f for f in files_in(folder) if f.path.rpartition("/")[2] not in logged]

    checks = [functools.partial(uncommitted, folder) for folder in sorted(above)]
    if isinstance(place, LocalPlace):
        found = [check() for check in checks]
    else:
        with workers.pool(storage.REQUESTS_AT_ONCE) as pool:
            found = list(workers.results(pool, checks))
    failed = {file.path for some in found for file in some}
    place.skipped |= failed
    return [file for file in files if file.path not in failed]


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _upwards(folder: str, *, through_keys: bool = False) -> Iterator[str]:
    """Yield a folder and those above it, if need be only up to the first that is no Hive key."""
    yield folder
    while "=" in posixpath.basename(folder) or not through_keys:
        if not (folder := _parent(folder)):
            return
        yield folder


def _shown(place: Place, path: str) -> str:
    return storage.shown(place.name(path))


def _refuse_table(place: Place, folder: str, *, has_data: bool) -> None:
    """Refuse a Delta, Hudi or Iceberg table. Only its log says which files and rows still count."""
    metadata = place.names_in(folder, "metadata") if has_data else []
    if any(place.names_in(folder, log) for log in _TABLE_LOGS):
        kind = "a Delta or Hudi"
    elif any(name.endswith(".metadata.json") for name in metadata):
        kind = "an Iceberg"
    else:
        return
    raise ValueError(
        f"{_shown(place, folder)} is {kind} table, whose files also hold deleted rows: export it "
        "to plain Parquet first"
    )


def _refuse_own_unfinished(place: Place, folder: str) -> None:
    is_marked = place.has_file(folder, names.UNFINISHED)
    if PARTIAL.fullmatch(posixpath.basename(folder)) or (
        is_marked and not place.has_file(folder, names.SUCCESS)
    ):
        raise ValueError(
            f"{_shown(place, folder)} is the output of a run that has not finished: wait for that "
            "run, or if it has died, remove the folder and run it again"
        )


def _sign_of_work(place: Place, folder: str) -> str | None:
    """Return the name of something that Spark, Hadoop or Hive removes when its job is done."""
    if any(map(_ATTEMPT.fullmatch, place.names_in(folder, "_temporary"))):
        return "_temporary"
    found = place.bookkeeping.get(folder, [])
    started = (name for name in found if name.startswith("_started_"))
    open_ended = (name for name in started if name.replace("started", "committed") not in found)
    return min((*filter(_STAGING.fullmatch, found), *open_ended), default=None)


def _refuse_unfinished(place: Place, folder: str, sign: str, files: Sequence[Entry]) -> None:
    """Refuse a folder with a sign of work, unless a job has succeeded since its last file came."""
    success = place.info(f"{folder}/{names.SUCCESS}")
    if success is None or any(file.time_s > success.time_s + _COPYING_S for file in files):
        raise ValueError(
            f"{_shown(place, folder)} is the output of a job that has not finished, as {sign} in "
            f"it shows: wait for that job or run it again. If the files are complete, remove {sign}"
        )


def _logged_names(place: Place, folder: str) -> set[str] | None:
    """Return the names of the files in the log of a Spark stream, or None if there is no log.

    Each attempt of a task puts an ID into its files' names, and the folder may have been moved.
    """
    if not (found := place.names_in(folder, _SPARK_LOG)):
        return None
    batches = sorted((int(m[1]), m[0]) for m in map(_BATCH.fullmatch, found) if m)
    first = max((number for number, name in batches if name.endswith(".compact")), default=0)
    logged: set[str] = set()
    for path in (f"{folder}/{_SPARK_LOG}/{name}" for number, name in batches if number >= first):
        try:
            for record in map(json.loads, _lines_of_batch(place, path)):
                change = logged.discard if record.get("action") == "delete" else logged.add
                change(unquote(posixpath.basename(record["path"])))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(
                f"{_shown(place, path)} cannot be read as the log of a Spark stream, which alone "
                "tells the data from failed attempts: export the data with Spark first"
            ) from None
    return logged


def _lines_of_batch(place: Place, path: str) -> list[bytes]:
    if (entry := place.info(path)) is None:
        raise ValueError(path)
    file = File(place.name(path), entry.size_bytes, "", (), place.places.options, entry.version)
    with file.open() as stream:
        version, *lines = stream.read().splitlines()
    if version != b"v1":
        raise ValueError(version)
    return list(filter(None, lines))
