"""From the command's arguments to a list of files and their one format."""

import glob
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from shuffled.cli.files.formats import Format
from shuffled.cli.files.lines import GZIP_MAGIC, JsonLines, Lines
from shuffled.cli.files.npy import Npy
from shuffled.rows.schema import need_arrow

_BY_SUFFIX = {
    **dict.fromkeys([".parquet", ".parq", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    ".npy": "npy",
    **dict.fromkeys([".jsonl", ".ndjson", ".jsonlines", ".json"], "jsonl"),
    **dict.fromkeys([".txt", ".text", ".log", ""], "text"),
}
_BY_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\x93NUMPY": "npy"}
_PACKERS = {b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"PK\3\4": "zip"}
_TABLE_LOGS = ("_delta_log", ".hoodie")
_READS = "it reads Parquet, Arrow IPC, .npy, JSON Lines and text"


def find_files(arguments: Sequence[str]) -> list[Path]:
    """In the order given, and by name within a folder or glob. No file comes twice."""
    files: dict[Path, Path] = {}
    for argument in arguments:
        if Path(argument).exists():
            matches = [Path(argument)]
        else:
            matches = sorted(map(Path, glob.glob(argument, recursive=True)))  # noqa: PTH207
            named = Path(argument).parts  # what the user has spelled out is wanted
            matches = [
                match
                for match in matches
                if not any(_is_bookkeeping(part) and part not in named for part in match.parts)
            ]
        if not (found := [file for match in matches for file in _files_in(match)]):
            problem = "has no files" if matches else "is no file or folder, and matches none"
            raise FileNotFoundError(f"{argument} {problem}")
        for file in found:
            files.setdefault(file.resolve(), file)
    return list(files.values())


def find_root(arguments: Sequence[str], files: Sequence[Path]) -> Path:
    """The deepest folder that the user has spelled out, and that holds all of the files."""
    paths = [path.absolute() for path in (*map(Path, arguments), *files)]
    folders = [next(filter(Path.is_dir, (path, *path.parents))) for path in paths]
    return Path(os.path.commonpath(folders))


def _is_bookkeeping(name: str) -> bool:
    """Hidden files, and what Spark and Hadoop leave beside data, such as _SUCCESS."""
    return name.startswith(".") or (name.startswith("_") and not Path(name).suffix)


def _files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        if any((path / log).is_dir() for log in _TABLE_LOGS):
            raise ValueError(
                f"{path} is a Delta or Hudi table, whose files also hold deleted rows: "
                "export it to plain Parquet first"
            )
        for child in sorted(path.iterdir()):
            if not _is_bookkeeping(child.name):
                yield from _files_in(child)
    elif path.is_file():
        yield path
    else:
        path.stat()
        raise ValueError(f"{path} is not a regular file: save its data to one first")


def _identify(path: Path, forced: str | None) -> tuple[str, str]:
    """A file's format, and the suffix for files like it."""
    with path.open("rb") as file:
        head = file.read(8)
    if packer := next((name for magic, name in _PACKERS.items() if head.startswith(magic)), None):
        raise ValueError(f"{path} is packed with {packer}; {_READS}, the last two also gzipped")
    if head.startswith(b"FEA1"):
        raise ValueError(f"{path} is Feather V1: save it again as V2, which is Arrow IPC")
    plain = path.with_suffix("") if path.suffix.lower() == ".gz" else path
    suffix = plain.suffix.lower()
    by_magic = next((name for magic, name in _BY_MAGIC.items() if head.startswith(magic)), None)
    name = forced or (by_magic if not suffix else None) or _BY_SUFFIX.get(suffix) or by_magic
    if name is None and suffix in (".csv", ".tsv"):
        raise ValueError(
            f"{path} is {suffix[1:].upper()}, which shuffled does not read: a shuffle of its lines "
            "would move the header and cut quoted newlines. Convert it to Parquet or JSON Lines"
        )
    if name is None:
        raise ValueError(
            f"{path} has a format that shuffled does not know; {_READS}. "
            "Leave the file out with a glob, or say what it is with --format"
        )
    if name in ("jsonl", "text"):
        return name, suffix + (".gz" if head.startswith(GZIP_MAGIC) else "")
    if head.startswith(GZIP_MAGIC):
        raise ValueError(f"{path} is gzipped, which only line files may be: unpack it first")
    return name, suffix or f".{name}"


def choose_format(files: Sequence[Path], root: Path, forced: str | None, by: list[str]) -> Format:
    name, suffix = _identify(files[0], forced)
    for file in files[1:]:
        other, other_suffix = _identify(file, forced)
        if name == other == "text" and not forced and bool(suffix) != bool(other_suffix):
            raise ValueError(
                f"{file if suffix else files[0]} has no suffix, unlike other inputs: leave it out "
                "with a glob, or pass --format text if it is data"
            )
        if other != name:
            raise ValueError(
                f"the inputs must have one format, but {files[0]} is {name} and {file} is {other}"
            )
    if name in ("parquet", "arrow"):
        need_arrow(f"reading {files[0]}")
        from shuffled.cli.files.tables import ArrowIpc, Parquet

        return (Parquet if name == "parquet" else ArrowIpc)(suffix, by, files[0], root)
    kinds: dict[str, type[Format]] = {"npy": Npy, "jsonl": JsonLines, "text": Lines}
    return kinds[name](suffix, by)
