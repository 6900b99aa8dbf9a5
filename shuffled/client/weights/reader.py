"""Reads one version of some weights: its manifests, and then the bytes of its tensors."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.base import collector
from shuffled.base.deadline import Deadline
from shuffled.base.tasks import cancel, in_thread, start_ahead
from shuffled.client.core.reading import bring_near
from shuffled.client.core.session import Session
from shuffled.client.weights import manifests
from shuffled.client.weights.copies import NewArrays, PieceKey, Region, Step
from shuffled.protocol.kinds import weights as w
from shuffled.protocol.registry import MAX_PULLS
from shuffled.rows import ranges
from shuffled.rows.conversion.ndarrays import stable_bytes
from shuffled.rows.ranges import Bytes, Extents
from shuffled.transfer.download import Downloader
from shuffled.transfer.locations import Locator

STEPS_AT_ONCE = 4  # each of which may need a buffer
PIECES_AHEAD = 2 * MAX_PULLS  # that this host's node is asked for at once
LEAST_SHARE = 1 / 16  # of a piece, below which a reader fetches its bytes and not the whole piece
SETTLE_S = 2.0  # that a load which has failed waits for the steps that are being written


@collector.paused
def _list_overlaps(state: object) -> list[manifests.Overlap]:
    return list(manifests.unverified_overlaps(state))


class VersionReader:
    """This class fetches the manifests of one version, and copies its tensors to where they are
    wanted.
    """

    def __init__(
        self, session: Session, version: w.LocatedVersion, label: str, deadline: Deadline
    ) -> None:
        self.label = f"version {version.number} of {label}"
        self.number = version.number
        self.has_written = False
        self._session = session
        self._version = version
        self._deadline = deadline
        self._bringing = asyncio.Semaphore(PIECES_AHEAD)
        self._pieces: dict[PieceKey, asyncio.Task[Downloader]] = {}

    def note_progress(self) -> None:
        self._deadline.progress()

    async def state(self) -> object:
        """Return the version's state, with a `PublishedTensor` in place of each tensor."""
        locator = Locator(self._session.registry, self._version.collection, self.label)
        locator.learn(self._version.manifests)
        sizes = locator.locations.sizes
        data = ranges.allocate((bounds := ranges.offsets_of(sizes)).item(-1))
        extents = Extents.of(np.arange(len(sizes)), 0, sizes)
        await Downloader(self._session.routes, locator).fetch(extents, data, self._deadline)
        found = [data[start:stop].tobytes() for start, stop in itertools.pairwise(bounds)]
        return await in_thread(manifests.join, found)

    async def check(self) -> None:
        """Raises `ConflictError` unless the ranks' parts make one whole version."""
        overlaps = await in_thread(_list_overlaps, await self.state())
        async with self.bringing({}):
            for overlap in overlaps:
                first, second = (
                    Region([source], overlap.tensor.dtype, overlap.box) for source in overlap.slices
                )
                if not await self.are_equal(first, second):
                    raise overlap.conflict

    @contextlib.asynccontextmanager
    async def bringing(self, wanted_bytes: Mapping[PieceKey, int]) -> AsyncIterator[None]:
        """Have this host's node fetch these pieces, in their order, while the block reads.

        All reads of tensors happen in such a block. Those of other pieces go to their holders.
        """
        try:
            for key, size_bytes in wanted_bytes.items():
                self._pieces[key] = start_ahead(self._locate(key, size_bytes))
            yield
        finally:
            pieces, self._pieces = self._pieces, {}
            await cancel(pieces.values())

    async def are_equal(self, first: Region, second: Region) -> bool:
        for pair in zip(first.cut(), second.cut(), strict=True):
            mine, theirs = map(stable_bytes, await self.read(list(pair), may_share=False))
            if not await in_thread(np.array_equal, mine, theirs):
                return False
        return True

    async def read(self, regions: list[Region], *, may_share: bool) -> list[NDArray[Any]]:
        """Return a new array for each region, and keep little of the node's memory mapped."""
        # glibc keeps freed memory for the thread that allocated it, so a pool would pile it up.
        new = NewArrays(regions, may_share=may_share)
        await self.run(await in_thread(lambda: new.steps(are_small=True)), Step.write, unmaps=True)
        return new.arrays

    async def copy(self, steps: list[Step]) -> None:
        """Fill the tensors that the caller gets."""
        await self.run(steps, Step.write, is_writing=True)

    async def run(
        self,
        steps: list[Step],
        use: Callable[[Step, Bytes], None],
        *,
        is_writing: bool = False,
        unmaps: bool = False,
    ) -> None:
        """Fetch the steps, and call `use` on a thread with the buffer of each staged one."""
        remaining, arenas = (step for step in steps), self._session.routes.arenas

        async def run_each() -> None:
            for step in remaining:
                await self._run_step(step, use, is_writing)
                if unmaps and arenas:
                    arenas.unmap_pages()

        lanes = [asyncio.create_task(run_each()) for _ in range(STEPS_AT_ONCE)]
        try:
            await asyncio.wait(lanes, return_when=asyncio.FIRST_EXCEPTION)
            for lane in filter(asyncio.Task.done, lanes):
                lane.result()
        except BaseException:
            # A thread cannot be cancelled, and could write over what the caller loads next.
            remaining.close()
            try:
                await cancel(self._pieces.values())
                await asyncio.wait(lanes, timeout=SETTLE_S)
            finally:
                await cancel(lanes)
            raise

    async def _run_step(
        self, step: Step, use: Callable[[Step, Bytes], None], is_writing: bool
    ) -> None:
        memory = step.memory()
        for key, extents in (step.known_extents or await in_thread(step.extents)).items():
            if key not in self._pieces:
                self._pieces[key] = start_ahead(self._locate(key, 0))
            downloader = await asyncio.shield(self._pieces[key])
            self.has_written |= is_writing
            await downloader.fetch(extents, memory, self._deadline)
        if step.is_staged:
            await in_thread(use, step, memory)

    async def _locate(self, piece: PieceKey, wanted_bytes: int) -> Downloader:
        rank, number = piece
        session, deadline = self._session, self._deadline
        locator = Locator(session.registry, self._version.tensors[rank], self.label, only=number)
        async with self._bringing:
            await locator.refresh(deadline)
            if wanted_bytes >= LEAST_SHARE * locator.locations.sizes[0] and not locator.loss():
                await bring_near(session, locator, deadline)
        return Downloader(session.routes, locator)
