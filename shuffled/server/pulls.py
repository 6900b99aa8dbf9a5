"""Fetching copies from other nodes, as the registry orders for replicas, drains and broadcast."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Awaitable, Callable, Iterator

import numpy as np

from shuffled.base.deadline import FIRST_PEER_TIMEOUT_S, Deadline
from shuffled.base.errors import TRANSIENT, DataLostError, ShuffledError
from shuffled.base.tasks import in_pool, together
from shuffled.protocol import registry as m
from shuffled.protocol.common import Seal
from shuffled.protocol.node import Differ, Finish
from shuffled.protocol.registry import MAX_PULLS
from shuffled.rows.lanes import RUN_BYTES
from shuffled.rows.ranges import Bytes, Extents
from shuffled.server.differences import Links, Patcher
from shuffled.server.membership import Membership
from shuffled.server.store.chunks import UnknownCopyError
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import DamageError, FileSegment, MappedSegment, Segment
from shuffled.transfer.download import Downloader
from shuffled.transfer.locations import Locator
from shuffled.transfer.routes import Routes

SEGMENTS_AT_ONCE = 4  # A pull fills so many, and the downloader uses several connections for each.
PULL_STEP_BYTES = Differ.STEP_BYTES
PULL_TIMEOUT_S = 15.0

# This fills an array with a segment's bytes from an offset in the copy on, and adds to its sums.
Fill = Callable[[Segment, int, Bytes], Awaitable[None]]


class Puller:
    """The puller fetches the copies that the registry orders, and commits them."""

    def __init__(self, store: CopyStore, membership: Membership, routes: Routes) -> None:
        self._store = store
        self._membership = membership
        self._routes = routes
        self._links = Links()
        # The registry keeps to this too, but gives orders again after it has lost sight of them.
        self._slots = asyncio.Semaphore(MAX_PULLS)
        # All pulls share the buffers, each of one step, so that a lone pull can use them all.
        self._patch_buffers = asyncio.Semaphore(MAX_PULLS)
        self._file_buffers = asyncio.Semaphore(MAX_PULLS)

    async def pull(self, order: m.Pull) -> None:
        locator = Locator(self._membership.registry, order.collection, "it", only=order.output)
        locator.learn(order.located)
        size_bytes, footer_bytes = locator.locations.sizes[0], locator.locations.footers[0]
        seal = Seal(order.digest, int(size_bytes), int(footer_bytes), meta=b"")
        downloader = Downloader(self._routes, locator, prefer=order.source)
        with contextlib.suppress(ShuffledError):  # a refusal ends the order as well
            try:
                async with self._slots:
                    copy = await self._fetch(self._filler(order, downloader), seal.size_bytes)
            except (ShuffledError, OSError) as error:
                reason = None if isinstance(error, DataLostError) else str(error)
                await self._membership.call(m.PullFailed(order.collection, order.output, reason))
            else:
                self._store.copies[copy.id] = copy
                destination = m.Destination(order.collection, order.output)
                await self._membership.commit(copy, Finish(destination, seal))

    def _filler(self, order: m.Pull, downloader: Downloader) -> Fill:
        """Patch the steps that can be patched, until a patch fails, and fetch all others plain."""
        base, holder, patcher = order.base, downloader.holder_of(0), None
        host_id = holder[0].host_id if holder else ""
        if base and holder and holder[0].incarnation in base.holders:
            base_id = base.holders_copy_ids[base.holders.index(holder[0].incarnation)]
            patcher = Patcher(self._store, base.copy_id, *holder, base_id)

        async def fill(segment: Segment, offset: int, into: Bytes) -> None:
            nonlocal patcher
            done = set[int]()
            if patcher:
                should_ask = self._links.should_ask(host_id, order.collection)
                if should_ask and not await self._patch(patcher, segment, offset, into, done):
                    patcher = None
                self._links.note(order.collection, was_patched=bool(done))
            for left in _without(done, offset, len(into)):
                deadline = Deadline(PULL_TIMEOUT_S, "fetching a copy")
                with self._links.timing(host_id, left.size_bytes):
                    await downloader.fetch(left, into, deadline, sums=segment.sums)

        return fill

    async def _patch(
        self, patcher: Patcher, segment: Segment, offset: int, into: Bytes, done: set[int]
    ) -> bool:
        """Tell whether nothing has failed."""
        connect = self._routes.connection(patcher.node, FIRST_PEER_TIMEOUT_S)
        with contextlib.suppress(ShuffledError, UnknownCopyError):
            try:
                async with self._patch_buffers, connect as connection:
                    await patcher.fill(connection, segment, offset, into, done)
            except DamageError as fault:
                with contextlib.suppress(*TRANSIENT):
                    self._store.check_is_real(fault)
                    await self._membership.give_up(fault)
            else:
                return True
        return False

    async def _fetch(self, fill: Fill, size_bytes: int) -> Copy:
        copy, reserving = Copy(secrets.randbits(63)), asyncio.Lock()
        most_bytes = 2 * RUN_BYTES  # So a piece of weights is one segment.

        async def fill_each() -> None:
            while True:
                async with reserving:
                    if not (segment_bytes := min(most_bytes, size_bytes - copy.size_bytes)):
                        return
                    copy.add(segment := await self._store.reserve(copy, segment_bytes))
                if isinstance(segment, MappedSegment):
                    await fill(segment, segment.start, np.frombuffer(segment.view, np.uint8))
                else:
                    await self._fill_file(segment, fill)

        try:
            lanes = min(SEGMENTS_AT_ONCE, -(-size_bytes // most_bytes))
            await together(fill_each() for _ in range(lanes))
        except BaseException:
            self._store.free(copy.segments)  # No thread writes to its memory any more.
            raise
        return copy

    async def _fill_file(self, segment: FileSegment, fill: Fill) -> None:
        """Fetch several steps at once, and write them in order."""
        starts = range(0, segment.size_bytes, PULL_STEP_BYTES)
        written = {start: asyncio.Event() for start in starts}

        async def fill_step(start: int) -> None:
            async with self._file_buffers:
                into = np.empty(min(PULL_STEP_BYTES, segment.size_bytes - start), np.uint8)
                await fill(segment, segment.start + start, into)
                if start:
                    await written[start - PULL_STEP_BYTES].wait()
                try:
                    async with asyncio.timeout(PULL_TIMEOUT_S):
                        await in_pool(self._store.disk.threads, segment.write, start, into.data)
                except TimeoutError:
                    raise OSError(f"its disk took no data for {PULL_TIMEOUT_S:g} s") from None
            written[start].set()

        await together(map(fill_step, starts))


def _without(done: set[int], offset: int, size_bytes: int) -> Iterator[Extents]:
    """Yield each run of a range's steps that are not `done`, with its place in the range."""
    steps = range(offset, end := offset + size_bytes, PULL_STEP_BYTES)
    for is_done, (*run,) in itertools.groupby(steps, done.__contains__):
        if not is_done:
            stop = min(run[-1] + PULL_STEP_BYTES, end)
            yield Extents.of(0, run[0], stop - run[0], run[0] - offset)
