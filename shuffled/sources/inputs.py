"""From a user's arguments to files and their one format, for the command and the loaders."""

import dataclasses
import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shuffled.base.extras import need_arrow
from shuffled.sources import compression, hive, listing
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import Context, Format
from shuffled.sources.listing import ListedFile
from shuffled.sources.options import FormatOptions
from shuffled.sources.storage import File, Options


class _FormatEntry(NamedTuple):
    """This is what is known of a format before its module is imported."""

    home: str  # This names its module in `formats`, and its class.
    suffixes: tuple[str, ...]  # The first is the usual one.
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
    "text": _FormatEntry("lines.Lines", (".txt", ".text", ".log", ".md", ".rst")),
    "csv": _FormatEntry("delimited.Csv", (".csv",), None, True),
    "tsv": _FormatEntry("delimited.Tsv", (".tsv", ".tab"), None, True),
    "webdataset": _FormatEntry("webdataset.WebDataset", (".tar", ".tgz")),
    "files": _FormatEntry("files.WholeFiles", ()),
}


@dataclass(frozen=True)
class Inputs:
    """These are the files that some arguments lead to, with the name of their one format."""

    files: list[File]
    format_name: str
    context: Context
    note: str  # This tells the user what was left out.

    def new_format(self, **more: Any) -> Format:
        """Make a format for these files. The keywords are further fields of its `Context`."""
        return new_format(self.format_name, dataclasses.replace(self.context, **more))


def find(
    arguments: Sequence[str],
    format_name: str | None = None,
    options: FormatOptions | None = None,
    storage_options: Options | None = None,
    *,
    label: str = "",
) -> Inputs:
    """List the files, and open one only if its name does not tell its format.

    Args:
        arguments: Paths, folders, globs and fsspec URLs.
        format_name: One of `FORMATS`, in place of what the files' names and first bytes say.
        options: How to read the files.
        storage_options: Keywords for the fsspec file system of a URL.
        label: What messages call the file, in place of its name.
    """
    if format_name not in (None, *FORMATS):
        raise ValueError(f"format must be one of {sorted(FORMATS)}, not {format_name!r}")
    listed, note = listing.list_files(arguments, storage_options)
    options = options or FormatOptions()
    files = hive.with_keys(listed) if options.hive else [each.file for each in listed]
    if label:
        files = [dataclasses.replace(file, label=label) for file in files]
    if format_name == "files":
        files = _below_shared_folder(files, listed)
    name = format_name or _format_of(files)
    options.check_format(name, files[0])
    if FORMATS[name].needs_arrow:
        need_arrow(f"reading {files[0]}")
    text_keys = frozenset(n for file in files for n, key in file.keys if isinstance(key, str))
    context = Context(options, text_keys, format_name is None, len(files) == 1)
    return Inputs(files, name, context, note)


def new_format(name: str, context: Context) -> Format:
    module, _, home = FORMATS[name].home.partition(".")
    new = getattr(importlib.import_module(f"shuffled.sources.formats.{module}"), home)
    format: Format = new(context)
    return format


def suffix_of(name: str) -> str:
    """Return the suffix that tells a file's format, which may lie before that of a compression."""
    stem, dot, suffix = name.lower().rpartition(".")
    if stem and compression.of_suffix(dot + suffix):
        stem, dot, suffix = stem.rpartition(".")
    return dot + suffix if stem else ""


def format_of_suffix(suffix: str) -> str | None:
    return next((name for name, entry in FORMATS.items() if suffix in entry.suffixes), None)


def _format_of(files: list[File]) -> str:
    by_suffix: dict[str, File] = {}
    for file in files:
        name = file.name.rpartition("/")[2] if file.is_local else file.path.name
        by_suffix.setdefault(suffix_of(name), file)
    found: dict[str, File] = {}
    for suffix, file in by_suffix.items():
        found.setdefault(format_of_suffix(suffix) or _format_of_bytes(file, suffix), file)
    if len(found) > 1:
        (first, a), (second, b), *_ = found.items()
        raise ValueError(
            f"the files must have one format, but {a} is {first} and {b} is {second}: leave one "
            "out with a glob"
        )
    if "text" in found and "" in by_suffix and len(by_suffix) > 1:
        raise ValueError(
            f"{by_suffix['']} has no suffix, unlike other inputs: leave it out with a glob, or "
            "pass --format text (format='text') if it is data"
        )
    return next(iter(found))


def _format_of_bytes(file: File, suffix: str) -> str:
    head = streams.first_bytes(file)
    for name, entry in FORMATS.items():
        if entry.magic and re.match(entry.magic, head, re.DOTALL):
            return name
    if suffix:
        raise ValueError(
            f"{file} has a format that shuffled does not know; it reads Parquet, Arrow IPC, .npy, "
            "JSON Lines, text, CSV, TSV and WebDataset. Leave the file out with a glob, or say "
            "what it is with --format (format=)"
        )
    return "text"


def _below_shared_folder(files: list[File], listed: list[ListedFile]) -> list[File]:
    """Give each file its path from the folder that all inputs share."""
    parts = [each.address.split("/") for each in listed]
    roots = [each[: -1 - file.below.count("/")] for each, file in zip(parts, files, strict=True)]
    depth, pairs = listing.shared_depth(roots), zip(files, parts, strict=True)
    return [dataclasses.replace(file, below="/".join(each[depth:])) for file, each in pairs]
