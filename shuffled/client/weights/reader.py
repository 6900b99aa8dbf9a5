"""Reads one version of some weights: its manifests, and then slabs of its tensors."""

import asyncio
import itertools
from collections.abc import Iterator

import numpy as np

from shuffled.base.deadline import Deadline
from shuffled.base.tasks import cancel, in_thread
from shuffled.client.core.reading import bring_near
from shuffled.client.core.session import Session
from shuffled.client.weights import manifests, plans, slices
from shuffled.client.weights.plans import Slab
from shuffled.client.weights.slices import TensorSlice
from shuffled.protocol.kinds import weights as w
from shuffled.protocol.registry import MAX_PULLS
from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes, Extents
from shuffled.transfer.download import Downloader
from shuffled.transfer.locations import Locator

SLABS_AT_ONCE = 4  # each of which may need a buffer
PIECES_AHEAD = 2 * MAX_PULLS  # that this host's node is asked for at once
LEAST_SHARE = 1 / 16  # of a piece, below which a reader fetches its bytes and not the whole piece
SETTLE_S = 2.0  # that a load which has failed waits for the slabs that are being written

PieceKey = tuple[int, int]  # a rank, and a number among its pieces


class VersionReader:
    """This class fetches the manifests of one version, and copies its tensors to where they are
    wanted.
    """

    def __init__(
        self, session: Session, version: w.LocatedVersion, label: str, deadline: Deadline
    ) -> None:
        self.label = f"version {version.number} of {label}"
        self.has_written = False
        self._session = session
        self._version = version
        self._deadline = deadline
        self._bringing = asyncio.Semaphore(PIECES_AHEAD)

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
        for overlap in await in_thread(list, manifests.unverified_overlaps(await self.state())):
            first, second = overlap.slices
            for slab in plans.slabs(first, overlap.tensor.dtype, overlap.box):
                for other in plans.slabs(second, slab.dtype, slab.box):
                    mine, theirs = [
                        await self._read(each) for each in (other._replace(source=first), other)
                    ]
                    if not np.array_equal(mine, theirs):
                        raise overlap.conflict

    async def _read(self, slab: Slab) -> Bytes:
        data = ranges.allocate(slab.size_bytes)
        for number, extents in slab.extents().items():
            downloader = await self._locate((slab.source.rank, number), 0)
            await downloader.fetch(extents, data, self._deadline)
        return data

    async def copy(self, copies: list[tuple[Slab, TensorSlice]]) -> None:
        """The ranks take turns, so that the pieces come from all of their hosts at once."""
        wanted, order = await in_thread(_wanted_bytes, copies)
        pieces = {
            key: asyncio.create_task(self._locate(key, wanted[key]))
            for key in sorted(wanted, key=lambda key: key[::-1])
        }
        remaining = (copies[number] for number in order)
        lanes = [
            asyncio.create_task(self._copy_each(remaining, pieces)) for _ in range(SLABS_AT_ONCE)
        ]
        try:
            await asyncio.wait(lanes, return_when=asyncio.FIRST_EXCEPTION)
            for lane in filter(asyncio.Task.done, lanes):
                lane.result()
        finally:
            # A thread cannot be cancelled, and could write over what the caller loads next.
            remaining.close()
            try:
                await cancel(pieces.values())
                await asyncio.wait(lanes, timeout=SETTLE_S)
            finally:
                await cancel(lanes)

    async def _locate(self, piece: PieceKey, wanted_bytes: int) -> Downloader:
        rank, number = piece
        session, deadline = self._session, self._deadline
        locator = Locator(session.registry, self._version.tensors[rank], self.label, only=number)
        async with self._bringing:
            await locator.refresh(deadline)
            if wanted_bytes >= LEAST_SHARE * locator.locations.sizes[0] and not locator.loss():
                await bring_near(session, locator, deadline)
        return Downloader(session.routes, locator)

    async def _copy_each(
        self,
        copies: Iterator[tuple[Slab, TensorSlice]],
        pieces: dict[PieceKey, asyncio.Task[Downloader]],
    ) -> None:
        for slab, target in copies:
            memory = target.memory(slab.box, slab.dtype)
            into = slices.staging(slab.size_bytes, target) if memory is None else memory
            for number, extents in slab.extents().items():
                downloader = await asyncio.shield(pieces[slab.source.rank, number])
                self.has_written = True
                await downloader.fetch(extents, into, self._deadline)
            if memory is None:
                await in_thread(target.write, slab.box, into, slab.dtype)


def _wanted_bytes(copies: list[tuple[Slab, TensorSlice]]) -> tuple[dict[PieceKey, int], list[int]]:
    """Return the bytes wanted of each piece, and the copies ordered by their last piece."""
    wanted, lasts = dict[PieceKey, int](), []
    for slab, _ in copies:
        for number, extents in slab.extents().items():
            key = slab.source.rank, number
            wanted[key] = wanted.get(key, 0) + extents.size_bytes
        lasts.append(key[::-1])
    return wanted, sorted(range(len(copies)), key=lasts.__getitem__)
