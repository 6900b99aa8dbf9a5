"""The hidden folders in which local outputs are written, and the removal of abandoned ones.

A run holds a lock on a file beside its folder for as long as the folder exists.
"""

import contextlib
import os
import re
import secrets
import shutil
import socket
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from shuffled.base.files import locked

PARTIAL = re.compile(r"(\..*)\.partial-([0-9a-f]{8})")  # A local output is written in this folder.

# Some network file systems hide another host's locks, so its folder is left alone for this long.
OTHER_HOST_S = 24 * 3600.0

_ACLS = ("system.posix_acl_access", "system.posix_acl_default")


@contextlib.contextmanager
def partial_folder(target: Path) -> Iterator[Path]:
    """Make a folder that can become `target`, and remove it at the end unless it was renamed."""
    _remove_abandoned(target.parent)
    partial = target.with_name(f".{target.name[:50]}.partial-{secrets.token_hex(4)}")
    lock = _lock_of(partial)
    with contextlib.ExitStack() as stack:
        stack.callback(lock.unlink, missing_ok=True)
        lock.write_text(" ".join(_this_host()))
        with contextlib.suppress(OSError):  # Where no locks exist, no later run gets one either.
            stack.enter_context(locked(lock.parent, lock.name))
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        if target.exists():
            partial.mkdir(0o700)
            _copy_rights(target, partial)
        else:
            partial.mkdir()
        yield partial


def _lock_of(partial: Path) -> Path:
    return partial.with_name(PARTIAL.sub(r"\1.lock-\2", partial.name))


def _this_host() -> list[str]:
    """Return this host's names. The first outlasts a restart, and containers share the second."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return [socket.gethostname(), *(boot.read_text().split() if os.access(boot, os.R_OK) else ())]


def _remove_abandoned(parent: Path) -> None:
    for partial in parent.glob(".*.partial-*"):
        if not PARTIAL.fullmatch(partial.name) or partial.is_symlink() or not partial.is_dir():
            continue
        lock = _lock_of(partial)
        with contextlib.suppress(OSError, ValueError), locked(parent, lock.name):
            host = lock.read_text().split()
            is_local = not host or set(host) & set(_this_host())
            if is_local or time.time() - partial.stat().st_mtime > OTHER_HOST_S:
                shutil.rmtree(partial, ignore_errors=True)
                lock.unlink()


def _copy_rights(source: Path, folder: Path) -> None:
    """Give a folder the owner, the group, the ACLs and the mode of the one that it will replace."""
    status = source.stat()
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError):
            os.chown(folder, owner, status.st_gid)
    mode = stat.S_IMODE(status.st_mode) | stat.S_IRWXU
    if folder.stat().st_gid != status.st_gid:  # The group's rights would go to other people.
        mode &= ~stat.S_IRWXG
    for name in _ACLS if hasattr(os, "getxattr") else ():
        with contextlib.suppress(OSError):
            os.removexattr(folder, name)
        with contextlib.suppress(OSError):
            os.setxattr(folder, name, os.getxattr(source, name))
    with contextlib.suppress(PermissionError):  # Some file systems have no modes.
        folder.chmod(mode)
