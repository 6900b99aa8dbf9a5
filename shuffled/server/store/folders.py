"""The folders of persisted copies: DIR/persisted/CLUSTER/vFORMAT-RANDOM, each locked by one node.

The locks are on files, since a network file system does not share the lock on a directory.
"""

import contextlib
import logging
import math
import os
import re
import secrets
from pathlib import Path

from shuffled.base.files import locked
from shuffled.server.store.manifests import FORMAT_VERSION, SUFFIX, Manifest, file_names

log = logging.getLogger("shuffled")

ROOT = "persisted"

_OWNER = "owner"  # This lock file names the incarnation that took the folder last.
_TURN = "lock"  # This lock file lets one node at a time choose among the folders of a cluster.
_NAME = re.compile(f"v{FORMAT_VERSION}-[0-9a-f]{{16}}")


class PersistedFolder:
    """This is the folder in which one node keeps its persisted copies.

    Opening it takes in all folders of the same cluster that have no owner. All calls block.
    """

    def __init__(self, directory: Path, cluster: bytes, incarnation: str) -> None:
        self.predecessors: list[str] = []
        self.manifests: list[Manifest] = []
        self._is_fully_read = True
        parent = directory / ROOT / cluster.hex()
        for each in (parent.parent, parent):
            each.mkdir(mode=0o700, exist_ok=True)
        with locked(parent, _TURN, wait_s=math.inf):
            self._take_over(parent)
        os.ftruncate(self._owner_file, 0)
        with contextlib.suppress(OSError):  # On a full disk, a successor only waits for longer.
            os.pwrite(self._owner_file, incarnation.encode(), 0)
        self._read()

    def _take_over(self, parent: Path) -> None:
        """Lock the first folder that has no owner, and move the files of the others into it."""
        for path in sorted(path for path in parent.iterdir() if _NAME.fullmatch(path.name)):
            with contextlib.ExitStack() as lock:
                try:
                    owner_file = lock.enter_context(locked(path, _OWNER))
                except BlockingIOError:
                    continue
                self.predecessors.append(os.read(owner_file, 64).decode(errors="replace"))
                if len(self.predecessors) == 1:
                    self.path, self._owner_file, self._lock = path, owner_file, lock.pop_all()
                    continue
                for file in path.iterdir():
                    if file.name != _OWNER:
                        file.replace(self.path / file.name)
            (path / _OWNER).unlink()
            with contextlib.suppress(OSError):
                path.rmdir()
        if not self.predecessors:
            (parent / f"v{FORMAT_VERSION}-{secrets.token_hex(8)}").mkdir(mode=0o700)
            self._take_over(parent)

    def _read(self) -> None:
        """Read only the manifests, so that the time does not depend on the copies' size."""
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
    """List the folders with data that a node of this cluster and release leaves alone."""
    return [
        path
        for path in sorted((directory / ROOT).glob("*/*/"))
        if not (path.parent.name == cluster.hex() and _NAME.fullmatch(path.name))
        and any(file.name != _OWNER for file in path.glob("*"))
    ]
