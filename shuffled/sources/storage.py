"""Files on this machine or behind an fsspec URL, and patience with a server that fails."""

import contextlib
import errno
import io
import itertools
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import urlsplit

from shuffled.base.deadline import Deadline
from shuffled.base.errors import OutOfSpaceError
from shuffled.base.extras import need_extra
from shuffled.base.units import MIB
from shuffled.sources import workers

T = TypeVar("T")

Options = Mapping[str, Any]  # These are fsspec's `storage_options`.

OUTAGE_S = 30.0  # One request is tried again for this long.
REQUESTS_AT_ONCE = 16  # So many run at once while files are listed and first looked at.
_LONGEST_PAUSE_S = 2.0

_URL = re.compile(r"(?:\w+::)*([A-Za-z][\w+.-]+)://")
_S3 = ("s3", "s3a")
# botocore and aiohttp give these names to a failed connection or server. None is an OSError.
_PASSING = {"ConnectionError", "HTTPClientError", "IncompleteReadError", "ClientError"}
_LASTING = {errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS}
_ANSWERS = (
    FileNotFoundError, PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError,
)  # fmt: skip


class StorageError(OSError):
    """A server has failed, which says nothing about the file's content."""


def is_url(name: str) -> bool:
    return bool(_URL.match(name))


def is_s3(url: str) -> bool:
    return bool((match := _URL.match(url)) and match[1] in _S3)


def without_file_scheme(name: str) -> str:
    return name.removeprefix("file://")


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

    options = dict(options or {})
    if is_s3(url):
        need_extra("s3", "s3fs", needed_by=url)
        # `request` tries again by the clock. botocore would by count, with random pauses.
        options.setdefault("config_kwargs", {"retries": {"total_max_attempts": 1}})
        options.setdefault("use_listings_cache", False)
    try:
        system, path = fsspec.url_to_fs(url, **options)
    except (ValueError, ImportError) as error:
        raise type(error)(f"{url} cannot be opened: {error}") from None
    return system, str(path)


def request(url: str, call: Callable[[], T]) -> T:
    """Make a call to a server until it works, fails for good, or has failed for `OUTAGE_S`."""
    deadline = Deadline(OUTAGE_S, f"a request for {url}")
    for attempt in itertools.count():
        try:
            return call()
        except Exception as error:
            if not _may_pass(error):
                raise _explained(url, error) from error
            if deadline.expired:
                message = f"{url}: the server has failed for {OUTAGE_S:g} s ({_text(error)})"
                raise StorageError(message) from error
        workers.check()
        time.sleep(min(0.05 * 2**attempt, _LONGEST_PAUSE_S))
    raise AssertionError


def _may_pass(error: Exception) -> bool:
    # That is how gcsfs reports a 403.
    if isinstance(error, _ANSWERS) or str(error).startswith("Forbidden"):
        return False
    if isinstance(error, OSError):
        return error.errno not in _LASTING and type(error).__name__ != "FileExpired"
    status = getattr(error, "status", 500)
    is_named = any(kind.__name__ in _PASSING for kind in type(error).__mro__)
    return is_named and (status >= 500 or status == 429)


def _text(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _explained(url: str, error: Exception) -> OSError:
    if "Credentials" in type(error).__name__:
        return StorageError(
            f"{url} needs credentials ({error}): set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
            "or AWS_PROFILE, or FSSPEC_S3_ANON=true for a public bucket"
        )
    if isinstance(error, PermissionError) and is_s3(url):
        return StorageError(
            f"{url}: {_text(error)}; the credentials are wrong, have expired or do not allow this: "
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return StorageError(f"{url}: {_text(error)}; check the credentials, and what they allow")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, _text(error), url)
    return StorageError(f"{url}: {_text(error)}")


@dataclass(frozen=True)
class File:
    """This is an input file. It can be pickled, and any process that sees it can open it."""

    name: str  # This is a path or a URL.
    size_bytes: int
    below: str = ""  # This is its path below the input that led to it.
    keys: tuple[tuple[str, int | str | None], ...] = ()  # Its Hive folders give it these columns.
    options: Options | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return self.name

    @property
    def is_local(self) -> bool:
        return not is_url(self.name)

    @property
    def path(self) -> PurePosixPath:
        """This path has the file's suffixes, without a web query or an archive around the file."""
        if self.is_local:
            return PurePosixPath(self.name)
        url = next(part for part in self.name.split("::") if is_url(part))
        return PurePosixPath(urlsplit(url).path if url.startswith(("http:", "https:")) else url)

    def open(self, buffer_bytes: int = MIB // 16) -> io.BufferedReader:
        """Open the file. One request to a server asks for at least `buffer_bytes`."""
        raw = io.FileIO(self.name) if self.is_local else _RemoteFile(self)
        return io.BufferedReader(raw, buffer_bytes)


class _RemoteFile(io.RawIOBase):
    """This reads a remote file by ranges, and repeats the requests that fail."""

    def __init__(self, file: File) -> None:
        self._file = file
        self._system, self._path = filesystem(file.name, file.options)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._file.size_bytes)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        view, name = memoryview(buffer).cast("B"), self._file.name
        start, stop = self._position, min(self._position + len(view), self._file.size_bytes)
        if start >= stop:
            return 0
        data = request(name, lambda: self._system.cat_file(self._path, start=start, end=stop))
        if len(data) != stop - start:
            raise StorageError(
                f"{name} has changed since it was listed, or its server ignores ranges"
            )
        view[: len(data)] = data
        self._position = stop
        return len(data)
