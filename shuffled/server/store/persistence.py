"""`--persist`: writing committed copies to disk behind their writers, and adopting such copies."""

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shuffled.base.files import sync
from shuffled.base.tasks import Background, in_pool
from shuffled.base.units import MIB, format_size
from shuffled.rows.checksums import PageSums
from shuffled.server.store.disk import LEAST_FILE_BYTES, SpillFile, check_room, cost_of
from shuffled.server.store.folders import Adoption, PersistedFolder, foreign
from shuffled.server.store.manifests import Manifest, file_names
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import DurableFiles, FileSegment, MappedSegment, Segment

log = logging.getLogger("shuffled")

# This often, a node looks for folders without an owner, and for room for the copies it has put off.
RETRY_S = 1.0
# Their files are synced one after another, which costs little more than one sync.
_BATCH_COPIES = 256
_BATCH_BYTES = 64 * MIB
_NO_SUMS = PageSums(0, np.empty(0, np.uint64))

_Faults = dict[int, str | None]  # This says why each of some copies could not be written.


@dataclass(eq=False)
class PersistedFiles(DurableFiles):
    """This stands for a manifest, and for the files that exist only because of it.

    An adopted copy is one such segment, so that a start costs no work for each of its files.
    """

    descriptions: bytes
    disk_bytes: int
    manifest: Manifest

    def whole(self) -> FileSegment:
        whole = self.manifest
        return dataclasses.replace(self, descriptions=whole.segments, disk_bytes=whole.disk_bytes)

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
    files: PersistedFiles


class Persister:
    """The persister writes committed copies to the disk, and adopts those of nodes that ended."""

    def __init__(self, store: CopyStore, directory: Path, incarnation: str) -> None:
        self.cluster = b""  # The folder belongs to this cluster, once the node has joined one.
        self.fault: str | None = None  # This says why a copy could not be written.
        # The registry has yet to hear of these three.
        self.predecessors: list[str] = []  # These incarnations had the files before.
        self.adopted: list[int] = []
        self.outcomes: dict[int, bool] = {}  # These copies were written, or put off.
        self._store = store
        self._directory = directory
        self._incarnation = incarnation
        self._folder: PersistedFolder | None = None
        self._wanted_cluster = b""
        # Each unpersisted copy is in one of these, unless it is being written.
        self._fresh = OrderedDict[int, None]()
        self._put_off = OrderedDict[int, None]()
        self._is_writing = self._is_stopping = False
        self._changed = asyncio.Event()
        self._background = Background()

    async def foreign_folders(self) -> list[str]:
        threads = self._store.disk.threads
        return list(map(str, await in_pool(threads, foreign, self._directory, self.cluster)))

    async def enter(self, cluster: bytes) -> None:
        """Wait until the store has this cluster's copies, and no other's."""
        self._wanted_cluster = cluster
        self._notify()
        await self.until(lambda: self.cluster == cluster)

    def add(self, copy: Copy) -> None:
        self._store.unpersisted[copy.id] = copy
        self._fresh[copy.id] = None
        self._notify()

    def outcomes_of(self, copy_ids: Iterable[int]) -> list[tuple[int, bool]]:
        """Return what `outcomes` has said so far about these copies."""
        copies = filter(None, map(self._store.copies.get, copy_ids))
        return [(c.id, c.is_on_disk) for c in copies if c.is_on_disk or c.id in self._put_off]

    async def flush(self) -> None:
        """Wait until each copy is on the disk, or one more attempt at it has failed."""
        self._is_stopping = True
        await self.until(lambda: not self._is_writing)
        self._fresh |= self._put_off
        self._put_off.clear()
        self._notify()
        await self.until(lambda: not (self._fresh or self._is_writing))

    async def until(self, is_met: Callable[[], object]) -> None:
        while not is_met():
            await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def run(self) -> None:
        """Adopt and write copies for good. This ends only if the folder cannot be used."""
        retry_at = 0.0
        while True:
            if self._wanted_cluster != self.cluster:
                await self._open(self._wanted_cluster)
            elif time.monotonic() >= retry_at:
                if self._folder and not self._is_stopping:
                    self._adopt(await in_pool(self._store.disk.threads, self._folder.adopt))
                has_found_room = await self._write_some(self._put_off)
                retry_at = time.monotonic() + (0 if has_found_room else RETRY_S)
                await self._write_some(self._fresh)
            elif self._fresh:
                await self._write_some(self._fresh)
            else:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(retry_at - time.monotonic()):
                        await self.until(
                            lambda: self._fresh or self._wanted_cluster != self.cluster
                        )

    async def close(self) -> None:
        """Leave the folder to other nodes."""
        await self._background.close()
        if self._folder:
            self._folder.close()

    async def _open(self, cluster: bytes) -> None:
        store, threads = self._store, self._store.disk.threads
        if self._folder:
            log.warning("the registry is of another cluster, so %s is left", self._folder.path)
            store.disown()
            self._folder.close()
        self._folder = await in_pool(
            threads, PersistedFolder, self._directory, cluster, self._incarnation
        )
        store.disk.move_to(self._folder.path)
        self.cluster, self.predecessors = cluster, []
        self._adopt(self._folder.adopt())
        for path in await self.foreign_folders():
            log.warning("keeping %s, which is of another cluster or a later release", path)

    def _adopt(self, adoption: Adoption | None) -> None:
        if not (adoption and self._folder):
            return
        store = self._store
        manifests = [each for each in adoption.manifests if each.held.copy_id not in store.copies]
        for manifest in manifests:
            copy = Copy(manifest.held.copy_id, held=manifest.held, is_on_disk=True)
            copy.add(self._files(manifest, manifest.segments, manifest.disk_bytes))
            store.copies[copy.id] = copy
            self.adopted.append(copy.id)
        if manifests:
            size = format_size(sum(manifest.size_bytes for manifest in manifests))
            log.info("found %d copies (%s) in %s", len(manifests), size, self._folder.path)
        self._background.start(in_pool(store.disk.threads, _delete, adoption.unfinished))
        self.predecessors += adoption.predecessors
        self._notify()

    def _files(self, manifest: Manifest, descriptions: bytes, cost_bytes: int) -> PersistedFiles:
        """Describe a copy's files. They count against --disk from now on, even if that is full."""
        assert self._folder is not None
        disk, id = self._store.disk, manifest.held.copy_id
        disk.account(cost_bytes)
        path = self._folder.manifest_path(id)
        return PersistedFiles(
            disk, id, 0, manifest.size_bytes, _NO_SUMS, 0, path, descriptions, cost_bytes, manifest
        )

    async def _write_some(self, queue: OrderedDict[int, None]) -> bool:
        """Try the first copies of a queue, and tell whether any of them was written."""
        store, self._is_writing = self._store, True
        if queue:
            await store.disk.settle()
        plans = self._plan_some(queue)
        faults = await self._try_each(_write_data, plans)
        # The memory of a copy that was dropped meanwhile may have held anything.
        whole = [p for p in plans if p.copy.id in store.unpersisted and p.copy.id not in faults]
        faults |= await self._try_each(_write_manifests, whole)
        for plan in plans:
            copy = plan.copy
            if copy.id not in faults and copy.id in store.unpersisted:
                del store.unpersisted[copy.id]
                copy.persisted, copy.is_on_disk = plan.files, True
                self.outcomes[copy.id] = True
                continue
            store.free([plan.files])
            if copy.id in store.unpersisted:
                self._postpone(copy, f"it cannot write to its disk: {faults[copy.id]}", queue)
        self.fault, self._is_writing = self.fault if store.unpersisted else None, False
        self._notify()
        return any(plan.copy.is_on_disk for plan in plans)

    async def _try_each(
        self, write: Callable[[list[_PendingWrite]], _Faults], plans: list[_PendingWrite]
    ) -> _Faults:
        return await in_pool(self._store.disk.threads, write, plans) if plans else {}

    def _postpone(self, copy: Copy, fault: str, queue: OrderedDict[int, None]) -> None:
        self._put_off[copy.id] = None
        if queue is self._fresh:
            self.outcomes[copy.id] = False
        if self.fault is None:
            count = len(self._store.unpersisted)
            log.warning("%d copies would not survive a restart, as %s", count, fault)
        self.fault = fault

    def _plan_some(self, queue: OrderedDict[int, None]) -> list[_PendingWrite]:
        plans, left_bytes, unfit = list[_PendingWrite](), _BATCH_BYTES, list[Copy]()
        while queue and left_bytes > 0 and len(plans) + len(unfit) < _BATCH_COPIES:
            if (copy := self._store.unpersisted.get(queue.popitem(last=False)[0])) is None:
                continue
            if plan := self._plan(copy):
                plans.append(plan)
                left_bytes -= copy.size_bytes
            else:
                unfit.append(copy)
        for copy in unfit:
            self._postpone(copy, "its --disk is full", queue)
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
        return _PendingWrite(copy, [(twins[each], each.view) for each in in_memory], files)


def _cost(segments: Sequence[Segment]) -> int:
    return LEAST_FILE_BYTES + sum(cost_of(each.start, each.size_bytes) for each in segments)


@contextlib.contextmanager
def _noting(faults: _Faults, plan: _PendingWrite) -> Iterator[None]:
    """A copy that fails gives back its room at once, for the others of its batch."""
    try:
        yield
    except OSError as error:
        faults[plan.copy.id] = error.strerror
        plan.files.delete()


def _write_data(plans: list[_PendingWrite]) -> _Faults:
    faults: _Faults = {}
    for plan in plans:
        with _noting(faults, plan):
            if plan.twins:
                check_room(plan.files.path.parent, plan.files.cost_bytes)
            for twin, view in plan.twins:
                twin.write(0, view)
    for plan in plans:
        with _noting(faults, plan):
            for name in file_names(plan.files.manifest.segments):
                # The files of a copy that has failed, or was just dropped, may be gone.
                sync(plan.files.path.with_name(name), FileNotFoundError)
    return faults


def _write_manifests(plans: list[_PendingWrite]) -> _Faults:
    faults: _Faults = {}
    for plan in plans:
        with _noting(faults, plan):
            plan.files.write(0, memoryview(plan.files.manifest.pack()))
    for plan in plans:
        with _noting(faults, plan):
            sync(plan.files.path, FileNotFoundError)
    try:
        sync(plans[0].files.path.parent, FileNotFoundError)
    except OSError as error:
        return {plan.copy.id: error.strerror for plan in plans}
    return faults


def _delete(paths: list[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
