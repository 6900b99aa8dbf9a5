"""Fetching copies from other nodes, as the registry orders for replicas, drains and broadcast."""

import asyncio
import contextlib
import secrets

import numpy as np

from shuffled import config
from shuffled.deadline import Deadline
from shuffled.errors import DataLostError, ShuffledError
from shuffled.registry import messages as m
from shuffled.rows.outputs import Seal
from shuffled.rows.ranges import Extents
from shuffled.server.membership import Membership
from shuffled.server.segments import MemorySegment, Segment
from shuffled.server.store import Copy, Store
from shuffled.tasks import in_thread
from shuffled.transfer.fetch import Fetcher
from shuffled.transfer.locations import Locator
from shuffled.transfer.messages import Finish
from shuffled.transfer.routes import Routes


class Puller:
    def __init__(self, store: Store, membership: Membership, routes: Routes) -> None:
        self._store = store
        self._membership = membership
        self._routes = routes
        # The registry keeps to this too, but gives orders again after it has lost sight of them.
        self._turns = asyncio.Semaphore(config.MAX_PULLS)

    async def pull(self, order: m.Pull) -> None:
        locator = Locator(self._membership.registry, order.collection, "it", only=order.output)
        locator.learn(order.located)
        size_bytes, footer_bytes = locator.locations.sizes[0], locator.locations.footers[0]
        seal = Seal(order.digest, int(size_bytes), int(footer_bytes), meta=b"")
        with contextlib.suppress(ShuffledError):  # a refusal ends the order as well
            try:
                async with self._turns:
                    fetcher = Fetcher(self._routes, locator, prefer=order.source)
                    copy = await self._fetch(fetcher, seal.size_bytes)
            except (ShuffledError, OSError) as error:
                reason = None if isinstance(error, DataLostError) else str(error)
                await self._membership.call(m.PullFailed(order.collection, order.output, reason))
            else:
                self._store.copies[copy.id] = copy
                destination = m.Destination(order.collection, order.output)
                await self._membership.commit(copy, Finish(destination, seal))

    async def _fetch(self, fetcher: Fetcher, size_bytes: int) -> Copy:
        copy = Copy(secrets.randbits(63))
        deadline = Deadline(config.PULL_TIMEOUT_S, "fetching a copy")
        try:
            for offset in range(0, size_bytes, config.RUN_BYTES):
                segment_bytes = min(config.RUN_BYTES, size_bytes - offset)
                copy.add(segment := await self._store.reserve(copy.id, segment_bytes))
                await _fill(segment, offset, fetcher, deadline)
        except BaseException:
            self._store.free(copy.segments)
            raise
        return copy


async def _fill(segment: Segment, offset: int, fetcher: Fetcher, deadline: Deadline) -> None:
    if isinstance(segment, MemorySegment):
        into = np.frombuffer(segment.view, np.uint8)
        await fetcher.fetch(Extents.of(0, offset, len(into)), into, deadline)
        return
    for start in range(0, segment.size_bytes, config.PULL_STEP_BYTES):
        into = np.empty(min(config.PULL_STEP_BYTES, segment.size_bytes - start), np.uint8)
        await fetcher.fetch(Extents.of(0, offset + start, len(into)), into, deadline)
        await in_thread(segment.write, start, into.data)
