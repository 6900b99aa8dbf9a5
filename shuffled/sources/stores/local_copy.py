"""Keeps a file from a server without ranges on the local disk, so that it is downloaded once."""

import errno
import functools
import os
import secrets
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from shuffled.base.errors import OutOfSpaceError

_UNPICKLED_COPIES = 16  # A process keeps so many copies between the tasks that it is sent.


class LocalCopy:
    """This is a temporary file that lasts as long as the listing of the file that it copies."""

    def __init__(self, identity: str | None = None) -> None:
        self._identity = identity or secrets.token_hex(8)
        self._path: Path | None = None
        self.lock = threading.Lock()  # A thread holds it while it fills the copy.

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self._identity,)

    @property
    def is_filled(self) -> bool:
        return self._path is not None and self._path.exists()

    def fill(self, chunks: Iterable[bytes]) -> int:
        """Write the copy, and return its size."""
        descriptor, name = tempfile.mkstemp(prefix="shuffled-download-")
        remove = weakref.finalize(self, (path := Path(name)).unlink, missing_ok=True)
        try:
            with os.fdopen(descriptor, "wb") as file:
                size_bytes = sum(map(file.write, chunks))
        except BaseException as error:
            remove()
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise OutOfSpaceError(
                    f"{path.parent} has no room for a file from a server that gives no ranges: "
                    "set TMPDIR to a larger folder"
                ) from None
            raise
        self._path = path
        return size_bytes

    def read(self, start: int, stop: int) -> bytes:
        assert self._path is not None
        with self._path.open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


@functools.lru_cache(_UNPICKLED_COPIES)
def _unpickled(identity: str) -> LocalCopy:
    return LocalCopy(identity)
