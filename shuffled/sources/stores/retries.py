"""Repeats a request while a server fails, and explains the errors that last."""

import errno
import itertools
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import TypeVar

from shuffled.base.deadline import Deadline
from shuffled.base.errors import ShuffledError
from shuffled.sources import urls, workers

T = TypeVar("T")

OUTAGE_S = 30.0  # A request is tried again for this long after its first failure.
_LONGEST_PAUSE_S = 2.0

# botocore, aiohttp and httpx give these names to a failed connection. None is an OSError.
_PASSING = {
    "ConnectionError", "HTTPClientError", "IncompleteReadError", "ClientConnectionError",
    "ClientPayloadError", "TransportError",
}  # fmt: skip
_LASTING = {errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.EROFS}
_ANSWERS = (
    FileNotFoundError, PermissionError, FileExistsError, NotADirectoryError, IsADirectoryError,
)  # fmt: skip


class StorageError(OSError):
    """A server has failed, which says nothing about the file's content."""


class OutageError(StorageError):
    """A server has failed for so long that the request was given up."""


class OtherVersionError(Exception):
    """A store has found another version of a file than the one that was listed."""


def changed(name: str) -> StorageError:
    return StorageError(
        f"{name} has changed since it was listed: start again once nothing writes to it"
    )


def request(url: str, call: Callable[[], T]) -> T:
    """Make a call to a server until it works, fails for good, or has failed for `OUTAGE_S`.

    The library's own error is not chained, since a traceback would show the secrets in it.
    """
    deadline = None
    for attempt in itertools.count():
        try:
            return call()
        except (StorageError, ShuffledError, CancelledError):
            raise
        except Exception as raised:
            error = _cause(raised)
            if not _may_pass(error):
                raise _explained(url, error) from None
            name = urls.shown(url)
            deadline = deadline or Deadline(OUTAGE_S, f"a request for {name}")
            if deadline.expired:
                raise OutageError(
                    f"{name}: the server has failed for {OUTAGE_S:g} s ({_text(url, error)})"
                ) from None
        workers.check()
        time.sleep(min(0.05 * 2**attempt, _LONGEST_PAUSE_S))
    raise AssertionError


def _cause(error: Exception) -> Exception:
    """Look behind fsspec's HTTP client, which reports every failure as a missing file."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError) and isinstance(cause, Exception):
        return cause if type(cause).__module__.startswith("aiohttp") else error
    return error


def _status(error: Exception) -> int | None:
    """Return the HTTP status of an error from aiohttp, huggingface_hub or gcsfs."""
    if str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    places = (error, "status"), (response, "status_code"), (error, "code")
    found = (getattr(holder, name, None) for holder, name in places)
    return next((each for each in found if isinstance(each, int) and each >= 300), None)


def _may_pass(error: Exception) -> bool:
    names = {kind.__name__ for kind in type(error).__mro__}
    if isinstance(error, _ANSWERS) or names & {"CertificateError", "SSLCertVerificationError"}:
        return False
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    if isinstance(error, OSError):
        return error.errno not in _LASTING and "FileExpired" not in names
    return bool(names & _PASSING)


def _text(url: str, error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if hasattr(error, "request_info") and _status(error):  # aiohttp would repeat the URL.
        text = f"{_status(error)} {getattr(error, 'message', '')}"
    return " ".join(urls.without_secrets(text, url).split())


def _explained(url: str, error: Exception) -> Exception:
    name, text, status = urls.shown(url), _text(url, error), _status(error)
    if isinstance(error, OtherVersionError):
        return changed(name)
    if "Credentials" in type(error).__name__ and urls.is_s3(url):
        return StorageError(
            f"{name} needs credentials ({text}): set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY "
            "or AWS_PROFILE, or FSSPEC_S3_ANON=true for a public bucket"
        )
    if isinstance(error, PermissionError) or status in (401, 403):
        return StorageError(f"{name}: {text}; {_advice(url)}")
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return FileNotFoundError(errno.ENOENT, text, name)
    return StorageError(f"{name}: {text}")


def _advice(url: str) -> str:
    if urls.is_s3(url):
        return (
            "the credentials are wrong, have expired or do not allow this: "
            "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
        )
    if urls.is_web(url):
        return "check the credentials, or sign the URL again if its signature has expired"
    if urls.scheme(url) == "hf":
        return "check the credentials: set HF_TOKEN to the token of an account that has access"
    return "check the credentials, and what they allow"
