"""A store is an fsspec file system, with the few calls that shuffled makes to it."""

import datetime
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from shuffled.sources.stores.local_copy import LocalCopy
from shuffled.sources.stores.retries import OtherVersionError, request
from shuffled.sources.urls import is_url

_TIME_KEYS = ("LastModified", "last_modified", "mtime", "modificationTime", "created")
_VERSION_KEYS = ("generation", "ETag", "etag", "CRC", "Last-Modified", "modify", *_TIME_KEYS)


class Entry(NamedTuple):
    """This is a file or a folder, as a listing has shown it."""

    path: str
    size_bytes: int = 0
    version: str = ""  # It is empty if the store tells none.
    time_s: float = 0  # The file was last changed then. It is 0 if the store does not tell.
    is_folder: bool = False
    copy: LocalCopy | None = None


def version_in(facts: Mapping[str, Any]) -> str:
    """Return the best sign of a version in fsspec's details or HTTP's headers, as `kind:value`."""
    for key in _VERSION_KEYS:
        if value := facts.get(key):
            return f"{key}:" + str(_plain(value)).removeprefix("W/").strip('"')
    return ""


def _plain(value: Any) -> Any:
    return value.timestamp() if isinstance(value, datetime.datetime) else value


def entry_of(path: str, details: Mapping[str, Any]) -> Entry:
    if details["type"] == "directory":
        return Entry(path, is_folder=True)
    if details["size"] is None:
        raise ValueError("its server gives no size: download it first")
    times = (_plain(details.get(key)) for key in _TIME_KEYS)
    time_s = next((each for each in times if isinstance(each, int | float)), 0)
    return Entry(path, details["size"], version_in(details), time_s)


def check_version(listed: Entry, version: str, size_bytes: int | None) -> None:
    """Compare what a server says of a file now with what it said in the listing."""
    is_comparable = version.partition(":")[0] == listed.version.partition(":")[0]
    if size_bytes not in (None, listed.size_bytes) or (is_comparable and version != listed.version):
        raise OtherVersionError


def total_bytes(content_range: str | None) -> int | None:
    """Return the size of the whole file from a header such as `bytes 0-9/1234`."""
    total = (content_range or "").rpartition("/")[2]
    return int(total) if total.isdigit() else None


class Store:
    """This serves any file system of fsspec. Subclasses do better for the stores that they know.

    `write` and `upload` repeat what fails. The other methods must be called through `request`.
    """

    is_flat = False  # In a flat store, `day` may name a file and a folder at once.

    def __init__(self, system: Any) -> None:
        self.system = system

    def forget_listings(self) -> None:
        """Empty the cache of listings, which fsspec shares within a process."""
        self.system.invalidate_cache()

    def can_list(self, folder: str) -> bool:
        """Return whether a path may be a folder at all. A cache may stand before a web server."""
        return not is_url(folder)

    def info(self, path: str) -> Entry:
        return self._entry(path, self.system.info(path))

    def ls(self, folder: str) -> list[Entry]:
        """List a folder's files and subfolders, without links and the like."""
        found = [
            (each["name"].rstrip("/") if each["type"] == "directory" else each["name"], each)
            for each in self.system.ls(folder, detail=True)
            if each["type"] in ("file", "directory")
        ]
        return [self._entry(path, each) for path, each in found if len(path) > len(folder)]

    def _entry(self, path: str, details: Mapping[str, Any]) -> Entry:
        return entry_of(path, details)

    def read(self, file: Entry, start: int, stop: int) -> bytes:
        data: bytes = self.system.cat_file(file.path, start=start, end=stop)
        return data

    def is_pinned(self, file: Entry) -> bool:
        """Return whether `read` gives nothing but the listed version of a file."""
        return False

    def write(self, path: str, data: bytes, url: str) -> None:
        if not self.is_flat:
            request(url, lambda: self.system.makedirs(path.rpartition("/")[0], True))
        request(url, functools.partial(self.system.pipe_file, path, data))

    def upload(self, local: Path, path: str, url: str) -> None:
        request(url, lambda: self.system.makedirs(path.rpartition("/")[0], True))
        request(url, functools.partial(self.system.put_file, str(local), path))
