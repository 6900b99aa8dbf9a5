"""An incarnation's own spill directory, and the sweeping of those whose owner is gone."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import xxhash

from shuffled.base.deadline import MAX_PEER_TIMEOUT_S
from shuffled.base.environment import boot_id
from shuffled.base.files import locked
from shuffled.base.mounts import file_system_of

# On these, a lock is seen by all who see the files.
_LOCAL = {"bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


def prepare(parent: Path | None) -> Path:
    """Make --dir, or the default one, which must not be another user's to tamper with."""
    path = parent or _default_dir()
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"--dir {path} cannot be made a folder: {error.strerror}") from None
    if parent is None and path.lstat().st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user: pass --dir")
    return path


@contextlib.contextmanager
def own_directory(parent: Path, incarnation: str) -> Iterator[Path]:
    """Make a directory that is locked while this process lives, and removed on the way out."""
    suffix = _lock_domain(parent)
    path = parent / f"incarnation-{incarnation}{suffix}"
    pattern = re.compile(f"incarnation-(?!{incarnation})[0-9a-f]{{16}}{suffix}")
    # The sweep comes first, as a full disk may have no room for another directory.
    with contextlib.ExitStack() as orphans:
        with locked(parent, wait_s=MAX_PEER_TIMEOUT_S):
            siblings = [each for each in parent.iterdir() if pattern.fullmatch(each.name)]
            paths = [each for each in siblings if _claim(each, orphans)]
        for orphan in paths:
            shutil.rmtree(orphan, ignore_errors=True)
    with contextlib.ExitStack() as stack:
        # Without this lock, a sibling's sweep could come between our mkdir and our flock.
        with locked(parent, wait_s=MAX_PEER_TIMEOUT_S):
            path.mkdir(mode=0o700)
            stack.enter_context(locked(path))
            stack.callback(shutil.rmtree, path, ignore_errors=True)
        yield path


def _lock_domain(parent: Path) -> str:
    """Return the ending of the names of the directories whose locks this process can see.

    On NFS, FUSE and the like, a lock on a directory holds only within one mount on one host.
    """
    if file_system_of(parent) in _LOCAL:
        return ""
    return "-" + xxhash.xxh3_64_hexdigest(f"{boot_id()} {parent.stat().st_dev}".encode())


def _claim(path: Path, locks: contextlib.ExitStack) -> bool:
    try:
        locks.enter_context(locked(path))
    except OSError:
        return False  # its owner lives, or it is not ours to open
    return True


def _default_dir() -> Path:
    return Path(tempfile.gettempdir()) / f"shuffled-{os.getuid()}"
