"""The start of the read path: wait for all outputs, and fetch the catalog of their runs.

`PartitionReader` and `RowReader` go on from there: plan the extents, fetch them, and decode them.
"""

import contextlib
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shuffled.base.deadline import Deadline
from shuffled.base.early import on_loop
from shuffled.base.tasks import in_thread
from shuffled.client.core.recovery import Recompute, Recovery, check_recompute
from shuffled.client.core.reference import Operation
from shuffled.client.core.session import Session
from shuffled.protocol.kinds.block import MIN_BROADCAST_BYTES
from shuffled.protocol.registry import Bring
from shuffled.rows import ranges
from shuffled.rows.ranges import Extents, Ints
from shuffled.rows.scatter import Target
from shuffled.rows.stored.catalog import Catalog
from shuffled.rows.stored.formats import RunFormat
from shuffled.transfer.download import Downloader
from shuffled.transfer.locations import Locations, Locator, Repair
from shuffled.transfer.prefetch import Step, prefetch

T = TypeVar("T")


class Size(NamedTuple):
    """This named tuple tells how much a partition or a shard holds."""

    rows: int
    bytes: int


class Reading:
    """This class gives one read access to the bytes of a shuffle or a dataset.

    With `recompute`, lost outputs are written again while the caller waits in `run` or `prefetch`.
    """

    def __init__(
        self, operation: Operation, recompute: Recompute | None, repair: Repair | None
    ) -> None:
        self.label = operation.locator.label
        self._operation = operation
        recompute = check_recompute(recompute)
        self._recovery = Recovery(operation, recompute) if recompute else None
        repair = self._recovery.repair if self._recovery else repair
        self._downloader = Downloader(operation.session.routes, operation.locator, repair)

    @property
    def locations(self) -> Locations:
        return self._operation.locator.locations

    def run(self, step: Awaitable[T]) -> Awaitable[T]:
        return self._recovery.serve_during(step) if self._recovery else step

    async def prefetch(self, steps: AsyncIterator[Step[T]]) -> AsyncGenerator[T]:
        async with contextlib.aclosing(prefetch(steps)) as items:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield await self.run(anext(items))

    async def wait_until_complete(self) -> None:
        locator, deadline = self._operation.locator, self._operation.deadline()
        await self.run(locator.wait_until_complete(deadline, self._downloader.repair))

    async def catalog(self, format: RunFormat) -> Catalog:
        """The registry has the footers that are small, even of outputs that are lost."""
        at = self.locations
        footers: list[Any] = list(at.table.known_footers)
        if wanted := [number for number, footer in enumerate(footers) if footer is None]:
            sizes = at.footers[wanted]
            bounds = ranges.offsets_of(sizes).tolist()
            extents = Extents.of(np.array(wanted), at.sizes[wanted] - sizes, sizes)
            await self.run(self.fetch(extents, data := ranges.allocate(bounds[-1])))
            for number, (start, stop) in zip(wanted, itertools.pairwise(bounds), strict=True):
                footers[number] = data.data[start:stop]
        return await in_thread(Catalog, at.metas, at.meta_of, footers, format)

    async def fetch(self, extents: Extents, into: Target) -> None:
        if not len(extents):
            await on_loop()
            await self._operation.locator.check_exists(self._operation.deadline())
        await self._downloader.fetch(extents, into, self._operation.deadline())

    async def add_up(self, extents: Extents) -> Ints:
        return await self._downloader.add_up(extents, self._operation.deadline())


async def bring_near(session: Session, locator: Locator, deadline: Deadline) -> None:
    """Have a node on this host fetch an output, once for all of its readers, and pass it on."""
    host_id, locations = session.options.host_id, locator.locations
    is_here = any(n.info.host_id == host_id and n.state == "live" for n in locations.nodes)
    if is_here or locations.sizes[0] < MIN_BROADCAST_BYTES:
        return
    deadline.progress()
    request = Bring(locator.collection, host_id, is_first=True, only=locator.only)
    while (located := await session.registry.call(request, deadline)) is None:
        if deadline.expired:
            return  # to read it directly, where progress can be seen
        deadline.report("a node on this host is fetching it, or waiting for its turn")
        request = Bring(locator.collection, host_id, False, locator.only, wait_s=deadline.poll_s)
    locator.learn(located)
