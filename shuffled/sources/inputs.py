"""From a user's arguments to one format and the splits of its files."""

import dataclasses
import functools
import importlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shuffled.base.extras import need_arrow
from shuffled.base.units import MIB
from shuffled.sources import compression, hive, listing, workers
from shuffled.sources.compression import Compression
from shuffled.sources.formats.format import Format, Split
from shuffled.sources.listing import ListedFile
from shuffled.sources.storage import REQUESTS_AT_ONCE, File, Options

SPLIT_BYTES = 32 * MIB  # the order of a seeded shuffle depends on this


class _FormatEntry(NamedTuple):
    """This is what is known of a format before its module is imported."""

    home: str  # This names its module in `formats`, and its class.
    suffixes: tuple[str, ...]
    magic: bytes | None = None  # A file's first bytes match this pattern.
    needs_arrow: bool = False


FORMATS = {
    "parquet": _FormatEntry("parquet.Parquet", (".parquet", ".parq", ".pq"), b"PAR1", True),
    "arrow": _FormatEntry(
        "ipc.ArrowIpc",
        (".arrow", ".arrows", ".feather", ".ipc"),
        rb"ARROW1|(\xff{4})?...\x00[\x04-\x20]\x00\x00\x00",  # a stream begins with a flatbuffer
        True,
    ),
    "npy": _FormatEntry("npy.Npy", (".npy",), rb"\x93NUMPY"),
    "jsonl": _FormatEntry("jsonl.JsonLines", (".jsonl", ".ndjson", ".jsonlines", ".json")),
    "text": _FormatEntry("lines.Lines", (".txt", ".text", ".log", "")),
    "csv": _FormatEntry("delimited.Csv", (".csv",), None, True),
    "tsv": _FormatEntry("delimited.Tsv", (".tsv", ".tab"), None, True),
    "webdataset": _FormatEntry("webdataset.WebDataset", (".tar", ".tgz")),
}
_COMPRESSED_INSIDE = ("parquet", "arrow", "npy")
_NO_DATA = {
    b"PK\3\4": "is packed with zip: unpack it first",
    b"FEA1": "is Feather V1: save it again as V2, which is Arrow IPC",
    b"version https://git-lfs": "is a Git LFS pointer, and not the data: run `git lfs pull`",
}


@dataclass(frozen=True)
class Inputs:
    """These are the files of a job, with their one format and their splits."""

    format: Format
    files: list[File]
    splits: list[Split]  # They are in the order of the rows, and each file has at least one.
    notes: list[str]  # They tell the user what was left out or may be a surprise.


class _DetectedFormat(NamedTuple):
    """This is the format and the compression that a file's name and first bytes show."""

    name: str
    suffix: str
    compression: Compression | None


def find(
    arguments: Sequence[str],
    *,
    format_name: str | None = None,
    settings: Options | None = None,
    storage_options: Options | None = None,
    threads: int = 4,
    as_in_0_1_0: Collection[str] | None = None,
) -> Inputs:
    """Find the files, check each as far as is quick, and cut them into splits.

    Args:
        arguments: Paths, folders, globs and fsspec URLs.
        format_name: One of `FORMATS`, in place of what the files' names and first bytes say.
        settings: Keywords for the format's class, such as `has_header` for CSV.
        storage_options: Keywords for the fsspec file system of a URL.
        threads: How many local files to look at together.
        as_in_0_1_0: The `--by` columns of a command that release 0.1.0 could have run. If it
            would have, describing files stay data and lines get no Hive keys, as they did then.
    """
    listed = listing.list_files(arguments, storage_options)
    data = [each for each in listed if not each.is_describing] or listed
    is_local = all(each.file.is_local for each in listed)
    with workers.pool(threads if is_local else REQUESTS_AT_ONCE) as pool:
        tasks = [functools.partial(identify, each.file, format_name) for each in data]
        identities = list(workers.results(pool, tasks))
        _check_alike([each.file for each in data], identities, format_name)
        first, notes = identities[0], list[str]()
        is_old = as_in_0_1_0 is not None and is_local and all(map(_is_old, identities))
        others = [each for each in listed if each.is_describing] if data is not listed else []
        is_old = is_old and all(_was_data(each, first, format_name) for each in others)
        if others and is_old:
            notes.append(f"{_some(others)} may only describe the data, but counts as data: to "
                         "leave it out, name the other files")  # fmt: skip
            data, first = listed, identify(listed[0].file, format_name)
        elif others:
            notes.append(f"left out what only describes the data: {_some(others)}")
        format = _new_format(first, data[0].file, format_name, settings)
        files = hive.with_keys(data)
        keys = [name for name, _ in files[0].keys]
        copies_lines = first.name == "jsonl" and is_old and not set(as_in_0_1_0 or ()) & set(keys)
        if keys and (copies_lines or not format.takes_keys):
            notes.append(f"rows are copied as they are, without the folders' {', '.join(keys)}")
            files = [dataclasses.replace(file, keys=()) for file in files]
        cuts = [functools.partial(format.splits, file, SPLIT_BYTES) for file in files]
        splits = [split for each in workers.results(pool, cuts) for split in each]
    return Inputs(format, files, splits, notes + format.agree(splits))


def _some(listed: Sequence[ListedFile]) -> str:
    more = f" and {len(listed) - 5} more" if len(listed) > 5 else ""
    return ", ".join(each.file.name for each in listed[:5]) + more


def identify(file: File, forced: str | None) -> _DetectedFormat:
    with file.open(512) as stream:
        head = stream.read(32)
    for magic, problem in _NO_DATA.items():
        if head.startswith(magic):
            raise ValueError(f"{file} {problem}")
    path, packed = file.path, compression.of_bytes(head)
    suffix = (path.with_suffix("") if compression.of_suffix(path.suffix.lower()) else path).suffix
    suffix = suffix.lower()
    kinds = FORMATS.items()
    by_magic = next((n for n, k in kinds if k.magic and re.match(k.magic, head, re.DOTALL)), None)
    by_suffix = next((name for name, kind in kinds if suffix in kind.suffixes), None)
    if (name := forced or (None if suffix else by_magic) or by_suffix or by_magic) is None:
        raise ValueError(
            f"{file} has a format that shuffled does not know; it reads Parquet, Arrow IPC, .npy, "
            "JSON Lines, text, CSV, TSV and WebDataset. Leave the file out with a glob, or say "
            "what it is with --format"
        )
    if name not in _COMPRESSED_INSIDE:
        return _DetectedFormat(name, ".tar" if suffix == ".tgz" else suffix, packed)
    if packed:
        raise ValueError(
            f"{file} is compressed with {packed.name}, which only line files, CSV and tar may be: "
            "unpack it first"
        )
    return _DetectedFormat(name, suffix or f".{name}", None)


def _check_alike(files: list[File], identities: list[_DetectedFormat], forced: str | None) -> None:
    name, suffix, packed = identities[0]
    for file, other in zip(files, identities, strict=True):
        has_suffix = [bool(suffix or packed), bool(other.suffix or other.compression)]
        if name == other.name == "text" and not forced and has_suffix[0] != has_suffix[1]:
            raise ValueError(
                f"{file if has_suffix[0] else files[0]} has no suffix, unlike other inputs: leave "
                "it out with a glob, or pass --format text if it is data"
            )
        if other.name != name:
            raise ValueError(
                f"the inputs must have one format, but {files[0]} is {name} and {file} is "
                f"{other.name}"
            )


def _new_format(
    identity: _DetectedFormat, file: File, forced: str | None, settings: Options | None
) -> Format:
    kind = FORMATS[identity.name]
    if kind.needs_arrow:
        need_arrow(f"reading {file}")
    if settings and identity.name not in ("csv", "tsv"):
        raise ValueError(f"--no-header and --separator are for CSV, and {file} is {identity.name}")
    module, _, name = kind.home.partition(".")
    new = getattr(importlib.import_module(f"shuffled.sources.formats.{module}"), name)
    suffix = identity.suffix + (identity.compression.suffixes[0] if identity.compression else "")
    format: Format = new(suffix, is_forced=bool(forced), **settings or {})
    return format


def _is_old(identity: _DetectedFormat) -> bool:
    """Return whether this is a line file that release 0.1.0 read."""
    is_readable = identity.compression is None or identity.compression.name == "gzip"
    return identity.name in ("jsonl", "text") and is_readable


def _was_data(listed: ListedFile, data: _DetectedFormat, forced: str | None) -> bool:
    """Return whether release 0.1.0 took a describing file for more of the data."""
    try:
        identity = identify(listed.file, forced)
        _check_alike([listed.file] * 2, [data, identity], forced)
        format = _new_format(identity, listed.file, identity.name, None)
        format.splits(listed.file, SPLIT_BYTES)
    except ValueError:
        return False
    return _is_old(identity)
