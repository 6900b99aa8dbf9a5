"""`--persist`: writing committed copies to disk behind their writers, and adopting such copies."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shuffled.base.files import sync
from shuffled.base.tasks import Background, in_pool
from shuffled.base.units import MIB, format_size
from shuffled.rows.checksums import PageSums
from shuffled.server.store.disk import LEAST_FILE_BYTES, SpillFile, cost_of
from shuffled.server.store.folders import PersistedFolder, foreign
from shuffled.server.store.manifests import Manifest, file_names
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import FileSegment, MappedSegment, Segment

log = logging.getLogger("shuffled")

RETRY_S = 1.0  # A copy that could not be written is tried again after this long.
# Their files are synced one after another, which costs little more than one sync.
_BATCH_COPIES = 256
_BATCH_BYTES = 64 * MIB
_NO_SUMS = PageSums(0, np.empty(0, np.uint64))


@dataclass(eq=False)
class PersistedFiles(FileSegment):
    """This stands for a manifest, and for the files that exist only because of it.

    An adopted copy is one such segment, so that a start costs no work for each of its files.
    """

    descriptions: bytes
    disk_bytes: int

    @property
    def cost_bytes(self) -> int:
        return self.disk_bytes

    def describe(self) -> bytes:
        return self.descriptions

    def write(self, offset: int, data: memoryview) -> None:
        self.path.write_bytes(data)

    def delete(self) -> None:
        for name in (self.path.name, *file_names(self.descriptions)):
            with contextlib.suppress(OSError):
                self.path.with_name(name).unlink()


class _PendingWrite(NamedTuple):
    """This lists the files that must be written to persist one copy."""

    copy: Copy
    twins: list[tuple[SpillFile, memoryview]]  # Each segment in memory gets a file.
    manifest: Manifest
    files: PersistedFiles


class Persister:
    """The persister writes committed copies to the disk, and adopts those of a predecessor."""

    def __init__(self, store: CopyStore, directory: Path, incarnation: str) -> None:
        self.cluster = b""  # The folder belongs to this cluster, once the node has joined one.
        self.fault: str | None = None  # This says why a copy could not be written.
        self.predecessors: list[str] = []  # These incarnations had the files before.
        self._store = store
        self._directory = directory
        self._incarnation = incarnation
        self._folder: PersistedFolder | None = None
        self._wanted_cluster = b""
        self._most_too_large: float = (
            _BATCH_COPIES  # One attempt passes over at most this many copies for lack of room.
        )
        self._changed = asyncio.Event()
        self._background = Background()

    async def foreign_folders(self) -> list[str]:
        threads = self._store.disk.threads
        return list(map(str, await in_pool(threads, foreign, self._directory, self.cluster)))

    async def enter(self, cluster: bytes) -> None:
        """Wait until the store has this cluster's copies, and no other's."""
        self._wanted_cluster = cluster
        self._notify()
        while self.cluster != cluster:
            await self._changed.wait()

    def add(self, copy: Copy) -> None:
        self._store.unpersisted[copy.id] = copy
        self._notify()

    async def flush(self) -> None:
        """Wait until all copies that fit are on the disk, or one more attempt has failed."""
        self.fault, self._most_too_large = None, math.inf
        while self._store.unpersisted and not self.fault:
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Adopt and write copies for good. This ends only if the folder cannot be used."""
        try:
            while True:
                if self._wanted_cluster != self.cluster:
                    await self._adopt(self._wanted_cluster)
                elif self._store.unpersisted:
                    await self._write_some()
                else:
                    self.fault = None
                    self._notify()
                    await self._changed.wait()
        finally:
            await self._background.close()
            if self._folder:
                self._folder.close()

    async def _adopt(self, cluster: bytes) -> None:
        store, threads = self._store, self._store.disk.threads
        if self._folder:
            log.warning("the registry is of another cluster, so %s is left", self._folder.path)
            store.disown()
            self._folder.close()
        folder = await in_pool(
            threads, PersistedFolder, self._directory, cluster, self._incarnation
        )
        self._folder, own_numbers = folder, store.disk.move_to(folder.path)
        for manifest in folder.manifests:
            copy = store.copies[manifest.held.copy_id] = Copy(manifest.held.copy_id)
            copy.held = manifest.held
            copy.add(self._files(manifest, manifest.segments, manifest.disk_bytes))
        if store.copies:
            size = format_size(sum(copy.size_bytes for copy in store.copies.values()))
            log.info("found %d copies (%s) in %s", len(store.copies), size, folder.path)
        self._background.start(in_pool(threads, folder.sweep, own_numbers))
        self.cluster, self.predecessors = cluster, folder.predecessors
        self._notify()
        for path in await self.foreign_folders():
            log.warning("keeping %s, which is of another cluster or a later release", path)

    def _files(self, manifest: Manifest, descriptions: bytes, cost_bytes: int) -> PersistedFiles:
        """Describe a copy's files. They count against --disk from now on, even if that is full."""
        assert self._folder is not None
        disk, id = self._store.disk, manifest.held.copy_id
        disk.account(cost_bytes)
        path = self._folder.manifest_path(id)
        return PersistedFiles(
            disk, id, 0, manifest.size_bytes, _NO_SUMS, 0, path, descriptions, cost_bytes
        )

    async def _write_some(self) -> None:
        store = self._store
        if not (plans := await self._plan_some()):
            await self._put_off("its --disk is full")
            return
        try:
            await in_pool(store.disk.threads, _write_data, plans)
            # The memory of a copy that was dropped meanwhile may have held anything.
            whole = [plan for plan in plans if plan.copy.id in store.unpersisted]
            await in_pool(store.disk.threads, _write_manifests, whole)
        except OSError as error:
            store.free(plan.files for plan in plans)
            await self._put_off(f"it cannot write to its disk: {error.strerror}")
            return
        for plan in plans:
            if store.unpersisted.pop(plan.copy.id, None):
                plan.copy.persisted = plan.files
            else:
                store.free([plan.files])

    async def _put_off(self, fault: str) -> None:
        """Wait after a failure. The first copy goes last, since the others may be smaller."""
        if not (waiting := self._store.unpersisted):
            return
        waiting.move_to_end(next(iter(waiting)))
        if self.fault is None:
            log.warning("%d copies would not survive a restart, as %s", len(waiting), fault)
        self.fault = fault
        self._notify()
        await asyncio.sleep(RETRY_S)

    async def _plan_some(self) -> list[_PendingWrite]:
        await self._store.disk.settle()
        plans: list[_PendingWrite] = []
        waiting, too_large, left_bytes = self._store.unpersisted, list[int](), _BATCH_BYTES
        for copy in waiting.values():
            if (
                left_bytes <= 0
                or len(plans) == _BATCH_COPIES
                or len(too_large) == self._most_too_large
            ):
                break
            if plan := self._plan(copy):
                plans.append(plan)
                left_bytes -= copy.size_bytes
            else:
                too_large.append(copy.id)
        for id in too_large:
            waiting.move_to_end(id)
        return plans

    def _plan(self, copy: Copy) -> _PendingWrite | None:
        """Plan the files for a copy's segments in memory, or return None if they have no room.

        Segments that were spilled are in the folder already.
        """
        assert copy.held is not None
        disk = self._store.disk
        in_memory = [each for each in copy.segments if isinstance(each, MappedSegment)]
        if not disk.has_room(cost_bytes := _cost(in_memory)):
            return None
        twins: dict[Segment, SpillFile] = {
            each: disk.new_file(copy.id, each.size_bytes, each.sums) for each in in_memory
        }
        segments = b"".join(twins.get(each, each).describe() for each in copy.segments)
        manifest = Manifest(copy.held, _cost(copy.segments), segments)
        files = self._files(manifest, b"".join(t.describe() for t in twins.values()), cost_bytes)
        return _PendingWrite(
            copy, [(twins[each], each.view) for each in in_memory], manifest, files
        )


def _cost(segments: Sequence[Segment]) -> int:
    return LEAST_FILE_BYTES + sum(cost_of(each.start, each.size_bytes) for each in segments)


def _write_data(plans: list[_PendingWrite]) -> None:
    for plan in plans:
        for twin, view in plan.twins:
            twin.write(0, view)
    for plan in plans:
        for name in file_names(plan.manifest.segments):
            # The spill files of a copy that was just dropped may be gone.
            sync(plan.files.path.with_name(name), FileNotFoundError)


def _write_manifests(plans: list[_PendingWrite]) -> None:
    for plan in plans:
        plan.files.write(0, memoryview(plan.manifest.pack()))
    paths = [plan.files.path for plan in plans]
    for path in (*paths, *{path.parent for path in paths}):
        sync(path, FileNotFoundError)
