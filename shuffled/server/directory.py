"""An incarnation's own spill directory, and the sweeping of those whose owner is gone."""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from shuffled import config

_NAME = re.compile(r"incarnation-[0-9a-f]{16}")


def prepare(parent: Path | None) -> Path:
    """Make --dir, or the default one, which must not be another user's to tamper with."""
    path = parent or config.default_dir()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"--dir {path} cannot be made a folder: {error.strerror}") from None
    if parent is None and path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user: pass --dir")
    return path


@contextlib.contextmanager
def own_directory(parent: Path, incarnation: str) -> Iterator[Path]:
    """A new directory, locked for as long as this process lives, and removed on the way out."""
    path = parent / f"incarnation-{incarnation}"
    with contextlib.ExitStack() as stack:
        # Without this lock, a sibling's sweep could come between our mkdir and our flock.
        with _locked(parent, wait=True):
            path.mkdir(mode=0o700)
            stack.enter_context(_locked(path, wait=False))
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            orphans = contextlib.ExitStack()
            paths = [each for each in parent.iterdir() if _claim(each, orphans)]
        with orphans:
            for orphan in paths:
                shutil.rmtree(orphan, ignore_errors=True)
        yield path


def _claim(path: Path, locks: contextlib.ExitStack) -> bool:
    if not _NAME.fullmatch(path.name):
        return False
    try:
        locks.enter_context(_locked(path, wait=False))
    except OSError:
        return False  # its owner lives, or it is not ours to open
    return True


@contextlib.contextmanager
def _locked(directory: Path, *, wait: bool) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        give_up_at = time.monotonic() + (config.MAX_PATIENCE_S if wait else 0)
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= give_up_at:
                    raise BlockingIOError(f"another process keeps {directory} locked") from None
                time.sleep(config.FIRST_BACKOFF_S)
        yield
    finally:
        os.close(descriptor)
