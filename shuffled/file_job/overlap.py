"""Refuses an output that an input would take the next time."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from shuffled.sources import storage, urls
from shuffled.sources.selection import globs, names


def check_outside(out: str, arguments: Sequence[str], sides: Sequence[str]) -> None:
    """Refuse an `out` inside an input. `sides` names the subfolders that the output will have."""
    out = storage.without_file_scheme(out)
    for argument in map(storage.without_file_scheme, arguments):
        if "-" in (out, argument) or storage.is_url(out) != storage.is_url(argument):
            continue
        if os.path.isfile(argument):  # noqa: PTH113 (a shell's glob gives thousands of these)
            continue
        ways = _ways_on_server if storage.is_url(out) else _ways_on_disk
        for pattern, way in ways(out, argument):
            if any(globs.matches(pattern, way + file) for file in _files(pattern, sides)):
                relation = "is inside" if way or pattern else "already exists, and is inside"
                raise ValueError(
                    f"--out {storage.shown(out)} {relation} the input {storage.shown(argument)}, "
                    "so the next run would read this run's files too: name an --out outside of "
                    "it, or a narrower input"
                )


def _files(pattern: list[str], sides: Sequence[str]) -> list[list[str]]:
    """Return paths that the output may have, with the suffix that a glob asks for."""
    last = re.sub(r"\[(.)[^]]*\]", r"\1", pattern[-1]).replace("?", "0") if pattern else ""
    suffix = last.partition(".")[2].replace("*", "") if "." in last else last.strip("*")
    name = f"part-00000.{suffix if '.' in last or suffix.isalnum() else ''}"
    return [[name], *([side, name] for side in sides)]


def _ways_on_server(out: str, argument: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield an input's glob and the way to the output, both from the input's first folder."""
    if urls.is_web(argument) or not urls.scheme(argument):
        return
    (system, target), (other, path) = storage.filesystem(out), storage.filesystem(argument)
    hosts = (re.split(r"/+", storage.shown(url))[1] for url in (out, argument))
    if type(system) is type(other) and (system is other or len(set(hosts)) == 1):
        root, way = globs.parts_of(globs.root_of(path)), globs.parts_of(target)
        if way[: len(root)] == root:
            yield globs.parts_of(path)[len(root) :], way[len(root) :]


def _ways_on_disk(out: str, argument: str) -> Iterator[tuple[list[str], list[str]]]:
    """Yield the same for a local input, in which each link to a folder may be another way."""
    path, target = str(Path(argument)), Path(out).resolve()
    is_glob = glob.has_magic(path) and not Path(path).exists()
    root = globs.root_of(path) if is_glob else path
    pattern = globs.parts_of(path.removeprefix(root))
    folders: list[tuple[str, list[str], bool]] = [
        (root or ("/" if path[0] == "/" else "."), [], True)
    ]
    seen: set[Path] = set()
    while folders:
        folder, way, may_be_link = folders.pop()
        if not os.path.isdir(folder):  # noqa: PTH112 (pathlib takes longer than this)
            continue
        if may_be_link:
            if target.is_relative_to(real := Path(folder).resolve()):
                rest = list(target.relative_to(real).parts)
                if not (is_glob and any(map(names.is_bookkeeping, rest))):
                    yield pattern, way + rest
            if real in seen:
                continue
            seen.add(real)
        folders += [
            (child.path, [*way, child.name], child.is_symlink())
            for child in _subfolders(folder)
            if globs.matches(pattern, [*way, child.name], is_folder=True)
        ]


def _subfolders(folder: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as scan:
            return [each for each in scan if each.is_dir() and not names.is_bookkeeping(each.name)]
    except OSError:  # The listing reports that.
        return []
