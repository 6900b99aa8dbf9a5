"""From paths, folders, globs and URLs to files, in a fixed order."""

import errno
import fnmatch
import functools
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.sources import storage, workers
from shuffled.sources.storage import File, Options

_TABLE_LOGS = {"_delta_log": "a Delta or Hudi", ".hoodie": "a Delta or Hudi"}
_DESCRIBING = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors)"
    r"([-_.](mit|apache[-\d.]*|cc[-\w.]*))?(\.(md|rst|txt|cff|html|pdf))?"
    r"|.*\.(md|rst|cff|md5|sha1|sha256|crc)|(md5|sha\d+)sums(\.txt)?|checksums?(\.txt)?"
    r"|(state|_?metadata|_?info|_?manifest|schema|stats|sizes|features|config|croissant"
    r"|datapackage|dataset[-_](infos?|dict|metadata))\.(json|ya?ml)|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
# Hugging Face leaves the results of `map` and `filter` beside a data set that it has saved.
_CACHE = re.compile(r"cache-\w+\.arrow")


class ListedFile(NamedTuple):
    """This is a file that one of the user's inputs has led to."""

    file: File
    address: str  # This is its absolute path or its URL, without `..`.
    is_describing: bool  # it was not named, and its name is that of a README or the like


def list_files(arguments: Sequence[str], options: Options | None = None) -> list[ListedFile]:
    """List the files in the order given, and by name within a folder or glob. None comes twice."""
    listed: dict[str, ListedFile] = {}
    for argument in map(storage.without_file_scheme, arguments):
        place = (
            _RemoteInput(argument, options) if storage.is_url(argument) else _LocalInput(argument)
        )
        found = sorted(place.files(), key=lambda pair: pair[0].split("/"))
        if not found:
            problem = "has no files" if place.exists else "is no file or folder, and matches none"
            raise FileNotFoundError(f"{argument} {problem}")
        is_named = [path for path, _ in found] == [place.path]
        if not (is_named and len(arguments) == 1):
            _refuse_tables(place, {posixpath.dirname(place.absolute(path)) for path, _ in found})
        spelled = place.path.split("/")
        saved = {posixpath.dirname(p) for p, _ in found if posixpath.basename(p) == "state.json"}
        for path, size_bytes in found:
            parts = path.split("/")
            shared = min(shared_depth([spelled, parts]), len(parts) - 1)
            file = File(place.name(path), size_bytes, "/".join(parts[shared:]), (), options)
            is_cache = _CACHE.fullmatch(parts[-1]) and posixpath.dirname(path) in saved
            is_describing = not is_named and bool(is_cache or _DESCRIBING.fullmatch(parts[-1]))
            entry = ListedFile(file, place.name(place.absolute(path)), is_describing)
            listed.setdefault(place.identity(path), entry)
    return list(listed.values())


def shared_depth(paths: Sequence[list[str]]) -> int:
    """Count the leading parts that these paths have in common."""
    levels = (len(set(names)) == 1 for names in zip(*paths, strict=False))
    return sum(itertools.takewhile(bool, levels))


def _is_bookkeeping(name: str) -> bool:
    """Recognize hidden files, and what Spark and Hadoop leave beside data, such as _SUCCESS."""
    is_marker = name.startswith("_") and not Path(name).suffix and "=" not in name
    return name.startswith(".") or is_marker


def _is_wanted(path: str, spelled: str) -> bool:
    named = spelled.split("/")
    return not any(_is_bookkeeping(part) and part not in named for part in path.split("/"))


def _refuse_tables(place: "_LocalInput | _RemoteInput", folders: set[str]) -> None:
    """Refuse the files of a Delta, Hudi or Iceberg table, wherever a glob enters it.

    Only the table's log says which files and rows still count.
    """
    above = {str(each) for folder in folders for each in (Path(folder), *Path(folder).parents)}

    def check(folder: str) -> None:
        kind = next((kind for log, kind in _TABLE_LOGS.items() if place.names(folder, log)), None)
        if kind is None and f"{folder}/data" in above:
            names = place.names(folder, "metadata")
            kind = "an Iceberg" if any(name.endswith(".metadata.json") for name in names) else None
        if kind:
            raise ValueError(
                f"{place.name(folder)} is {kind} table, whose files also hold deleted rows: "
                "export it to plain Parquet first"
            )

    # A table's root is never a folder of Hive keys, of which there may be thousands.
    roots = sorted(each for each in above if "=" not in Path(each).name or len(above) < 64)
    with workers.pool(storage.REQUESTS_AT_ONCE if isinstance(place, _RemoteInput) else 1) as pool:
        list(workers.results(pool, [functools.partial(check, folder) for folder in roots]))


class _LocalInput:
    """This lists the files of a local path or glob.

    Unlike fsspec's local file system, it follows links, and reports those that are broken.
    """

    def __init__(self, argument: str) -> None:
        self.path = str(Path(argument))
        self.exists = Path(argument).exists()
        self._argument = argument

    def name(self, path: str) -> str:
        return path

    def absolute(self, path: str) -> str:
        return os.path.abspath(path)  # noqa: PTH100 (it also takes out `..`)

    def identity(self, path: str) -> str:
        return os.path.realpath(path)

    def names(self, folder: str, name: str) -> list[str]:
        """List the names in a subfolder, with one for the subfolder itself if it exists."""
        try:
            return [name, *(path.name for path in Path(folder, name).iterdir())]
        except OSError:
            return []

    def files(self) -> Iterator[tuple[str, int]]:
        matches = [self.path] if self.exists else glob.glob(self._argument, recursive=True)  # noqa: PTH207
        for match in map(Path, matches):
            if _is_wanted(str(match), self.path):
                self.exists = True
                yield from self._walk(match)

    def _walk(self, path: Path) -> Iterator[tuple[str, int]]:
        if path.is_dir():
            for child in path.iterdir():
                if not _is_bookkeeping(child.name):
                    yield from self._walk(child)
            return
        size_bytes = path.stat().st_size
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file: save its data to one first")
        yield str(path), size_bytes


class _RemoteInput:
    """This lists the files of a URL, which may be a folder or a glob, through fsspec."""

    def __init__(self, url: str, options: Options | None) -> None:
        self._url = url
        self._system, path = storage.filesystem(url, options)
        self.path = path.rstrip("/")
        self.exists = False

    def name(self, path: str) -> str:
        head, is_there, _ = self._url.partition(self.path)
        if is_there and "::" in self._url:  # The URL is a chain of file systems.
            return self._url.replace(self.path, path, 1)
        return head + path if is_there else str(self._system.unstrip_protocol(path))

    def absolute(self, path: str) -> str:
        return path

    def identity(self, path: str) -> str:
        return self.name(path)

    def names(self, folder: str, name: str) -> list[str]:
        if folder in (".", "/") or storage.is_url(self.path):  # a web server has no folders
            return []
        try:
            return [info["name"] for info in self._ls(f"{folder}/{name}")]
        except OSError:  # above the input, the user may have no right to look
            return []

    def files(self) -> Iterator[tuple[str, int]]:
        for info in self._entries():
            self.exists = True
            path = info["name"]
            is_file = info["type"] == "file" and not path.endswith(("/", "_$folder$"))
            if is_file and _is_wanted(path, self.path):
                if info["size"] is None:
                    raise OSError(errno.EINVAL, "its server gives no size", self.name(path))
                yield path, info["size"]

    def _entries(self) -> Iterator[Any]:
        """Yield the entries that the URL names, one level of folders at a time.

        fsspec's own `glob` and `find` leave out a folder whose listing fails, without a word.
        """
        pattern: list[str] = []
        try:
            info = storage.request(self._url, lambda: self._system.info(self.path))
            yield info | {"name": self.path}
            level = [self.path] if info["type"] == "directory" else []
        except FileNotFoundError:
            pattern = self.path.split("/")
            root = list(itertools.takewhile(lambda part: not glob.has_magic(part), pattern))
            level = ["/".join(root)] if root != pattern else []
        with workers.pool(storage.REQUESTS_AT_ONCE) as pool:
            while level:
                listings = workers.results(pool, [functools.partial(self._ls, f) for f in level])
                level = []
                for info in itertools.chain.from_iterable(listings):
                    is_folder, path = info["type"] == "directory", info["name"].rstrip("/")
                    if _matches(pattern, path.split("/"), is_folder):
                        if not is_folder:
                            yield info
                        elif _is_wanted(path, self.path):
                            level.append(path)

    def _ls(self, folder: str) -> list[Any]:
        try:
            found = storage.request(self._url, lambda: self._system.ls(folder, detail=True))
        except FileNotFoundError:
            return []
        return [info for info in found if len(info["name"].rstrip("/")) > len(folder)]


def _matches(pattern: list[str], parts: list[str], is_folder: bool) -> bool:
    """Return whether a glob takes a path or a folder above it.

    For a folder, return whether the glob may take a file in it.
    """
    if not (pattern and parts):
        return not pattern or is_folder
    if pattern[0] == "**":
        return _matches(pattern[1:], parts, is_folder) or _matches(pattern, parts[1:], is_folder)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(pattern[1:], parts[1:], is_folder)
