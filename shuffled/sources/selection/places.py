"""Walks through one input, which is a file, a folder or a glob, here or on a server."""

import abc
import contextlib
import functools
import glob
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from shuffled.sources import storage, urls, workers
from shuffled.sources.selection import globs, names
from shuffled.sources.storage import Options
from shuffled.sources.stores.retries import OutageError
from shuffled.sources.stores.store import Entry, Store

T = TypeVar("T")


class Places:
    """This opens the inputs of one listing, which share their stores and their look-ups."""

    def __init__(self, options: Options | None) -> None:
        self.options = options
        self.answers: dict[tuple[str, str], Any] = {}
        self._stores: dict[int, Store] = {}

    def open(self, argument: str) -> "Place":
        if not storage.is_url(argument):
            return LocalPlace(self, argument)
        store, path = storage.store_of(argument, self.options)
        if id(store.system) not in self._stores:
            store.forget_listings()
        return RemotePlace(self, argument, self._stores.setdefault(id(store.system), store), path)


class Place(abc.ABC):
    """This is one input. `walk` finds its files, and notes the bookkeeping that it passes."""

    def __init__(self, places: Places, argument: str, path: str) -> None:
        self.places = places
        self.argument = argument
        self.path = path  # This is the input as its file system spells it.
        self.exists = False
        self.is_glob = False
        self.skipped: set[str] = set()  # These paths of the input are bookkeeping.
        # This has the bookkeeping in each folder that was listed, by the folder's absolute path.
        self.bookkeeping: dict[str, list[str]] = {}
        self._spelled = set(path.split("/"))

    def walk(self) -> list[Entry]:
        """Return the input's files in the order of their paths."""
        found = {file.path: file for file in self._files()}
        return [found[path] for path in sorted(found, key=lambda path: path.replace("/", "\0"))]

    def has_file(self, folder: str, name: str) -> bool:
        """Return whether a folder has a file of a writer's bookkeeping."""
        if folder in self.bookkeeping:
            return name in self.bookkeeping[folder]
        return self.info(f"{folder}/{name}") is not None

    def names_in(self, folder: str, name: str) -> list[str]:
        """List the names in a subfolder, which need not exist."""
        if names.is_bookkeeping(name) and name not in self.bookkeeping.get(folder, [name]):
            return []
        return self._look_up(self._names, f"{folder}/{name}") or []

    def info(self, path: str) -> Entry | None:
        return self._look_up(self._info, path)

    def _look_up(self, ask: Callable[[str], T], path: str) -> T | None:
        """Ask about a path once. Above the input, the user may have no right to look."""
        if (key := (ask.__name__, self.name(path))) not in self.places.answers:
            try:
                self.places.answers[key] = ask(path)
            except OutageError:
                raise
            except OSError:
                self.places.answers[key] = None
        answer: T | None = self.places.answers[key]
        return answer

    def _is_bookkeeping(self, name: str) -> bool:
        """Bookkeeping is read like data if the input spells its name."""
        return names.is_bookkeeping(name) and name not in self._spelled

    @abc.abstractmethod
    def name(self, path: str) -> str:
        """Return the path or URL by which a file is opened."""

    @abc.abstractmethod
    def absolute(self, path: str) -> str: ...

    @abc.abstractmethod
    def identity(self, folder: str) -> str:
        """Return a name that is equal for all ways to a folder."""

    @abc.abstractmethod
    def _files(self) -> Iterator[Entry]: ...

    @abc.abstractmethod
    def _info(self, path: str) -> Entry: ...

    @abc.abstractmethod
    def _names(self, folder: str) -> list[str]: ...


class LocalPlace(Place):
    """Unlike fsspec's local file system, this follows links, and reports those that are broken."""

    def __init__(self, places: Places, argument: str) -> None:
        super().__init__(places, argument, str(Path(argument)))

    def name(self, path: str) -> str:
        return path

    def absolute(self, path: str) -> str:
        return os.path.abspath(path)  # noqa: PTH100 (it also takes out `..`)

    def identity(self, folder: str) -> str:
        return self._look_up(os.path.realpath, folder) or folder

    def _info(self, path: str) -> Entry:
        return _local_entry(path, os.stat(path))  # noqa: PTH116 (pathlib takes longer than this)

    def _names(self, folder: str) -> list[str]:
        return os.listdir(folder)  # noqa: PTH208

    def _files(self) -> Iterator[Entry]:
        self.is_glob = not Path(self.argument).exists()
        found = glob.glob(self.argument, recursive=True) if self.is_glob else [self.path]  # noqa: PTH207
        matched_in = set[str]()
        for path in (str(Path(each)) for each in found):
            parts = path.split("/")
            if depth := next((n for n, p in enumerate(parts, 1) if self._is_bookkeeping(p)), 0):
                self.skipped.add("/".join(parts[:depth]))
                continue
            self.exists = True
            if not (entry := self._info(path)).is_folder:
                matched_in.add(path.removesuffix(parts[-1]))
                yield entry
            elif self.absolute(path) not in self.bookkeeping:
                yield from self._below(path)
        for folder in map(self.absolute, matched_in if self.is_glob else ()):
            with contextlib.suppress(PermissionError):
                self.bookkeeping[folder] = list(filter(names.is_bookkeeping, self._names(folder)))

    def _below(self, folder: str) -> list[Entry]:
        prefix, files = "" if folder == "." else f"{folder.rstrip('/')}/", list[Entry]()
        bookkeeping = self.bookkeeping[self.absolute(folder)] = []
        with os.scandir(folder) as scan:
            children = list(scan)
        for child in children:
            path = prefix + child.name
            if names.is_bookkeeping(child.name):
                bookkeeping.append(child.name)
                self.skipped.add(path)
            elif not child.is_dir():
                files.append(_local_entry(path, child.stat()))
            elif child.is_symlink() and Path(folder).resolve().is_relative_to(Path(path).resolve()):
                raise ValueError(
                    f"{path} links to a folder above itself: remove the link, or leave it out "
                    "with a glob"
                )
            else:
                files += self._below(path)
        return files


def _local_entry(path: str, status: os.stat_result) -> Entry:
    if stat.S_ISREG(status.st_mode):
        return Entry(path, status.st_size, storage.local_version(status), status.st_mtime)
    if stat.S_ISDIR(status.st_mode):
        return Entry(path, is_folder=True)
    raise ValueError(f"{path} is not a regular file: save its data to one first")


class RemotePlace(Place):
    """This lists a URL one level of folders at a time.

    fsspec's own `glob` and `find` leave out a folder whose listing fails, without a word.
    """

    def __init__(self, places: Places, url: str, store: Store, path: str) -> None:
        super().__init__(places, url, path if storage.is_url(path) else path.rstrip("/"))
        self._store = store

    def name(self, path: str) -> str:
        url = self.argument
        if not urls.scheme(url):  # The URL is a chain of file systems.
            old, new = (self.path, path) if self.path else ("://", f"://{path}")
            start = 0 if storage.is_url(old) else url.index("://")
            if old in url[start:]:
                return url[:start] + url[start:].replace(old, new, 1)
        elif self.path and self.path in url:
            return url.rpartition(self.path)[0] + path
        return str(self._store.system.unstrip_protocol(path))

    def absolute(self, path: str) -> str:
        return path

    def identity(self, folder: str) -> str:
        return self.name(folder)

    def _info(self, path: str) -> Entry:
        if not self._store.can_list(path.rpartition("/")[0]):
            raise FileNotFoundError(path)
        return storage.request(self.argument, lambda: self._store.info(path))

    def _names(self, folder: str) -> list[str]:
        if not self._store.can_list(folder.rpartition("/")[0]):
            return []
        return [entry.path.rpartition("/")[2] for entry in self._ls(folder)]

    def _ls(self, folder: str) -> list[Entry]:
        try:
            return storage.request(self.argument, lambda: self._store.ls(folder))
        except FileNotFoundError:
            return []

    def _files(self) -> Iterator[Entry]:
        try:
            named = storage.request(self.argument, lambda: self._store.info(self.path))
        except FileNotFoundError:
            self.is_glob = glob.has_magic(self.path) and self._store.can_list(self.path)
            if self.is_glob:
                yield from self._below(globs.root_of(self.path), globs.parts_of(self.path))
            return
        self.exists = True
        if named.is_folder or (self._store.is_flat and self._names_of_twin()):
            yield from self._below(self.path, [])
            if named.is_folder or self.argument.endswith("/") or not named.size_bytes:
                return
        yield named

    def _names_of_twin(self) -> list[str]:
        """List the folder that has the name of the object that the input names."""
        return self._look_up(self._names, self.path) or []

    def _below(self, root: str, pattern: list[str]) -> Iterator[Entry]:
        level = [root]
        with workers.pool(storage.REQUESTS_AT_ONCE) as pool:
            while level:
                listings = workers.results(pool, [functools.partial(self._ls, f) for f in level])
                pairs = list(zip(level, listings, strict=True))
                taken = [each for pair in pairs for each in self._taken(*pair, pattern)]
                yield from (entry for entry in taken if not entry.is_folder)
                level = [entry.path for entry in taken if entry.is_folder]

    def _taken(self, folder: str, entries: list[Entry], pattern: list[str]) -> Iterator[Entry]:
        """Yield the files of a folder that belong to the input, and the subfolders to look into."""
        bookkeeping = self.bookkeeping[folder] = []
        # Some tools mark a folder with an empty object that has its name, with or without a slash.
        folders = {entry.path for entry in entries if entry.is_folder}
        for entry in entries:
            name, parts = entry.path.rpartition("/")[2], globs.parts_of(entry.path)
            if names.is_bookkeeping(name):
                bookkeeping.append(name)
            is_marker = not entry.is_folder and (
                not name or (entry.path in folders and not entry.size_bytes)
            )
            if self._is_bookkeeping(name):
                if globs.matches(pattern, parts):
                    self.skipped.add(entry.path)
            elif not is_marker and globs.matches(pattern, parts, entry.is_folder):
                yield entry
