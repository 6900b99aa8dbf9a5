"""The folders of persisted copies: DIR/persisted/CLUSTER/vFORMAT-RANDOM, each locked by one node.

The locks are on files, since a network file system does not share the lock on a directory.
"""

import contextlib
import fcntl
import logging
import re
import secrets
from pathlib import Path
from typing import BinaryIO

from shuffled.server.store.manifests import FORMAT_VERSION, SUFFIX, Manifest, file_names

log = logging.getLogger("shuffled")

ROOT = "persisted"

_LOCK = "owner"  # which names the incarnation that took the folder last
_NAME = re.compile(f"v{FORMAT_VERSION}-[0-9a-f]{{16}}")


class PersistedFolder:
    """One node's folder. It takes in all of its cluster's that have no owner. All calls block."""

    def __init__(self, directory: Path, cluster: bytes, incarnation: str) -> None:
        self.predecessors: list[str] = []
        self.manifests: list[Manifest] = []
        self._is_fully_read = True
        parent = directory / ROOT / cluster.hex()
        for each in (parent.parent, parent):
            each.mkdir(mode=0o700, exist_ok=True)
        with (parent / "lock").open("ab") as turn:
            fcntl.flock(turn, fcntl.LOCK_EX)
            self._take_over(parent)
        self._lock.truncate(0)
        with contextlib.suppress(OSError):  # on a full disk, a successor only waits for longer
            self._lock.write(incarnation.encode())
        self._read()

    def _take_over(self, parent: Path) -> None:
        paths = sorted(path for path in parent.iterdir() if _NAME.fullmatch(path.name))
        free = [(path, lock) for path in paths if (lock := _try_lock(path))]
        if not free:
            (parent / f"v{FORMAT_VERSION}-{secrets.token_hex(8)}").mkdir(mode=0o700)
            self._take_over(parent)
            return
        self.predecessors = [lock.read(64).decode(errors="replace") for _, lock in free]
        (self.path, self._lock), *others = free
        for other, lock in others:
            with lock:
                for file in other.iterdir():
                    if file.name != _LOCK:
                        file.replace(self.path / file.name)
            (other / _LOCK).unlink()
            with contextlib.suppress(OSError):
                other.rmdir()

    def _read(self) -> None:
        """Only the manifests are read, so the time does not depend on the copies' size."""
        for path in self.path.glob(f"*{SUFFIX}"):
            try:
                if manifest := Manifest.unpack(path.read_bytes()):
                    self.manifests.append(manifest)
                else:
                    log.warning("deleting %s, which is cut short or damaged", path)
                    path.unlink()
            except OSError as error:
                log.error("cannot adopt the copy %s: %s", path, error.strerror)
                self._is_fully_read = False

    def sweep(self, own_numbers: range) -> None:
        """Delete the files of the copies that a predecessor left unfinished."""
        manifests, self.manifests = self.manifests, []
        wanted = {name for manifest in manifests for name in file_names(manifest.segments)}
        for path in self.path.iterdir() if self._is_fully_read else ():
            if (name := path.name).isdecimal() and not (name in wanted or int(name) in own_numbers):
                path.unlink(missing_ok=True)

    def manifest_path(self, copy_id: int) -> Path:
        return self.path / f"{copy_id}{SUFFIX}"

    def close(self) -> None:
        self._lock.close()


def foreign(directory: Path, cluster: bytes) -> list[Path]:
    """The folders with data that a node of this cluster and release leaves alone."""
    return [
        path
        for path in sorted((directory / ROOT).glob("*/*/"))
        if not (path.parent.name == cluster.hex() and _NAME.fullmatch(path.name))
        and any(file.name != _LOCK for file in path.glob("*"))
    ]


def _try_lock(folder: Path) -> BinaryIO | None:
    lock = (folder / _LOCK).open("a+b", buffering=0)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    lock.seek(0)
    return lock
