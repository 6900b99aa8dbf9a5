"""Files on this machine or behind an fsspec URL, each read in the version that was listed."""

import contextlib
import errno
import functools
import importlib
import io
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from shuffled.base.errors import OutOfSpaceError
from shuffled.base.extras import need_extra
from shuffled.base.units import MIB
from shuffled.sources import urls
from shuffled.sources.stores.local_copy import LocalCopy
from shuffled.sources.stores.retries import StorageError, changed, request
from shuffled.sources.stores.store import Entry, Store, check_version
from shuffled.sources.urls import is_s3, is_url, shown, without_file_scheme

__all__ = [
    "REQUESTS_AT_ONCE", "File", "Options", "RemoteFile", "StorageError", "filesystem", "is_s3",
    "is_url", "local_version", "needing_room", "request", "shown", "store_of",
    "without_file_scheme",
]  # fmt: skip

Options = Mapping[str, Any]  # These are fsspec's `storage_options`.

REQUESTS_AT_ONCE = 16  # So many run at once while files are listed and first looked at.

_S3_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_PROFILE", "AWS_ENDPOINT_URL")
# Each scheme has a module in `stores` and a class. A module imports the client that it needs.
_STORES = {
    **dict.fromkeys(("s3", "s3a"), "s3.S3Store"),
    **dict.fromkeys(("gs", "gcs"), "gcs.GcsStore"),
    **dict.fromkeys(("http", "https"), "web.WebStore"),
    "hf": "hub.HubStore",
}


@contextlib.contextmanager
def needing_room(place: object, advice: str) -> Iterator[None]:
    """Turn the error of a full disk into one that says which disk it is, and what to do."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OutOfSpaceError(f"{place}: {os.strerror(error.errno)}; {advice}") from None
        raise


def filesystem(url: str, options: Options | None = None) -> tuple[Any, str]:
    """Return the fsspec file system of a URL, and the path in it."""
    import fsspec

    settings = dict(options or {})
    if is_s3(url):
        need_extra("s3", "s3fs", needed_by=shown(url))
        _renew_s3_clients(tuple(map(os.environ.get, _S3_VARIABLES)))
        # `request` tries again by the clock. botocore would by count, with random pauses.
        settings.setdefault("config_kwargs", {"retries": {"total_max_attempts": 1}})
    if is_s3(url) or urls.scheme(url) in ("gs", "gcs"):
        settings.setdefault("use_listings_cache", False)

    def connect() -> Any:
        try:
            return fsspec.url_to_fs(url, **settings)
        except (ValueError, ImportError) as error:
            return error
        except FileNotFoundError:
            if not urls.is_web(archive := url.rpartition("::")[2]):
                raise
        # fsspec calls an archive on the web missing, whatever has failed. Its server knows better.
        store, path = store_of(archive, settings.get(urls.scheme(archive)))
        store.info(path)
        raise ConnectionError("the archive could not be opened")

    # Some file systems reach their server at once, as one for an archive does.
    if isinstance(result := request(url, connect), Exception):
        kind = ImportError if isinstance(result, ImportError) else ValueError
        raise kind(f"{shown(url)} cannot be opened: {urls.without_secrets(str(result), url)}")
    return result[0], str(result[1])


@functools.lru_cache(1)
def _renew_s3_clients(variables: tuple[str | None, ...]) -> None:
    """Drop fsspec's clients when the variables change, since each keeps those that it first saw."""
    importlib.import_module("s3fs").S3FileSystem.clear_instance_cache()


def store_of(url: str, options: Options | None = None) -> tuple[Store, str]:
    """Return the store of a URL, and the path in it."""
    system, path = filesystem(url, options)
    if (home := _STORES.get(urls.scheme(url))) is None:
        return Store(system), path
    module, _, name = home.partition(".")
    return getattr(importlib.import_module(f"shuffled.sources.stores.{module}"), name)(system), path


@dataclass(frozen=True)
class File:
    """This is an input file. It can be pickled, and any process that sees it can open it.

    Its name may hold a password or a signature, so a message shows `str(file)`.
    """

    name: str = field(repr=False)  # This is a path or a URL.
    size_bytes: int
    below: str = ""  # This is its path below the input that led to it.
    keys: tuple[tuple[str, int | str | None], ...] = ()  # Its Hive folders give it these columns.
    options: Options | None = field(default=None, compare=False, repr=False)
    version: str = ""  # This is its ETag, its time of change or the like, if its store tells one.
    copy: LocalCopy | None = field(default=None, compare=False, repr=False)
    label: str = ""  # If it is set, messages show it in place of the name.

    def __str__(self) -> str:
        return self.label or shown(self.name)

    @property
    def is_local(self) -> bool:
        return not is_url(self.name)

    @property
    def path(self) -> PurePosixPath:
        """This path has the file's suffixes, without a web query or an archive around the file."""
        if self.is_local:
            return PurePosixPath(self.name)
        url = next(part for part in shown(self.name).split("::") if is_url(part))
        if urls.is_web(url):
            return PurePosixPath(urlsplit(self.name if urls.scheme(self.name) else url).path)
        return PurePosixPath(url)

    def open(self, buffer_bytes: int = MIB // 16) -> io.BufferedReader:
        """Open the file. One request to a server asks for at least `buffer_bytes`."""
        raw = io.FileIO(self.name) if self.is_local else RemoteFile(self)
        return io.BufferedReader(raw, buffer_bytes)

    def check_unchanged(self) -> None:
        """Check that the file is as it was listed, unless each read has made sure of that."""
        if not self.is_local:
            RemoteFile(self).check_unchanged()
            return
        status = os.stat(self.name)  # noqa: PTH116  `Path` is slow for many small files.
        if status.st_size != self.size_bytes or self.version not in ("", local_version(status)):
            raise changed(str(self))


def local_version(status: os.stat_result) -> str:
    return f"mtime:{status.st_mtime_ns}"


class RemoteFile(io.RawIOBase):
    """This reads a remote file by ranges, and repeats the requests that fail."""

    def __init__(self, file: File) -> None:
        self._url = file.name
        self._store, path = store_of(file.name, file.options)
        self._listed = Entry(path, file.size_bytes, file.version, copy=file.copy)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._listed.size_bytes)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read_range(self._position, self._position + len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        """Read the rest with one request, where the base class would make one for each 8 KiB."""
        data = self.read_range(self._position, self._listed.size_bytes)
        self._position += len(data)
        return data

    def read_range(self, start: int, stop: int) -> bytes:
        if start >= (stop := min(stop, self._listed.size_bytes)):
            return b""
        data = request(self._url, lambda: self._store.read(self._listed, start, stop))
        if len(data) != stop - start:
            raise changed(shown(self._url))
        return data

    def check_unchanged(self) -> None:
        def check() -> None:
            self._store.forget_listings()
            now = self._store.info(self._listed.path)
            check_version(self._listed, now.version, now.size_bytes)

        if not self._store.is_pinned(self._listed):
            request(self._url, check)
