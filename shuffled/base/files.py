"""Locking a folder against other processes, and making files durable. All calls block."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from shuffled.base.deadline import FIRST_BACKOFF_S


@contextlib.contextmanager
def locked(folder: Path, lock_file: str | None = None, *, wait_s: float = 0) -> Iterator[int]:
    """Hold the lock on a folder, and give the descriptor that holds it.

    The lock ends with this process at the latest. A network file system shows other hosts the lock
    on a file, but not that on a folder. So with `lock_file`, the lock is on that file in the
    folder, which is created if it is missing.

    Raises:
        BlockingIOError: Another holder has kept the lock for all of `wait_s`.
    """
    if lock_file is None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    else:
        descriptor = os.open(folder / lock_file, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        give_up_at = time.monotonic() + wait_s
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= give_up_at:
                    raise BlockingIOError(f"another process keeps {folder} locked") from None
                time.sleep(FIRST_BACKOFF_S)
        yield descriptor
    finally:
        os.close(descriptor)


def sync(target: Path | BinaryIO, *ignored: type[OSError]) -> None:
    """Wait until a file's bytes or a folder's entries are on the disk, or an `ignored` error."""
    with contextlib.suppress(*ignored), contextlib.ExitStack() as stack:
        if isinstance(target, Path):
            stack.callback(os.close, descriptor := os.open(target, os.O_RDONLY))
        else:
            target.flush()
            descriptor = target.fileno()
        os.fsync(descriptor)
