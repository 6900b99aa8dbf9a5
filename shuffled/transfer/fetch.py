"""Fetching extents from whichever nodes hold them. A retry asks only for what has not arrived."""

import itertools
from collections.abc import Awaitable, Callable, Iterator

import numpy as np

from shuffled import config
from shuffled.deadline import Deadline
from shuffled.errors import CorruptionError, ShuffledError
from shuffled.registry.messages import NodeInfo
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Bytes, Extents, Ints
from shuffled.rows.runs import INDEX
from shuffled.tasks import together
from shuffled.transfer.locations import NOWHERE, Locator, Mend
from shuffled.transfer.messages import SUM, ExtentList, Read, Sum
from shuffled.transfer.routes import PASSING, Routes, cause_of
from shuffled.wire.connection import Connection

# Makes one request for extents of copies, and calls back with the bytes done as they are.
_Exchange = Callable[[Connection, NodeInfo, Extents, Callable[[int], None]], Awaitable[None]]


class Fetcher:
    """Fetches from one collection. Without `mend`, the loss of a wanted output is an error."""

    def __init__(
        self, routes: Routes, locator: Locator, mend: Mend | None = None, prefer: str | None = None
    ) -> None:
        """`prefer` is the incarnation to take among copies that are equally near."""
        self.locator = locator
        self.mend = mend
        self._routes = routes
        self._prefer = prefer

    def _distance(self, node: NodeInfo) -> int:
        return 2 * self._routes.distance(node) + (node.incarnation != self._prefer)

    async def fetch(self, extents: Extents, into: Bytes, deadline: Deadline) -> None:
        async def read(
            connection: Connection, node: NodeInfo, wanted: Extents, done: Callable[[int], None]
        ) -> None:
            compression = self._routes.compression
            await connection.request(Read(node.incarnation, ExtentList.of(wanted), compression))
            await receive(connection, wanted, into, done)

        await self._from_holders(extents, deadline, read)

    async def add_up(self, extents: Extents, deadline: Deadline) -> Ints:
        """The sum of extents of equal length, as arrays of uint32. The nodes do the adding."""
        total = np.zeros(extents.length[0] // INDEX.itemsize, np.int64)

        async def add(
            connection: Connection, node: NodeInfo, wanted: Extents, done: Callable[[int], None]
        ) -> None:
            part = await connection.call(Sum(node.incarnation, ExtentList.of(wanted), len(total)))
            np.add(total, np.frombuffer(part, SUM), out=total)
            done(int(wanted.length.sum()))

        most = max(1, config.READ_STEP_BYTES // int(extents.length[0]))
        for start in range(0, len(extents), most):  # so that no node is silent for long
            await self._from_holders(extents[start : start + most], deadline, add)
        return total

    async def _from_holders(
        self, extents: Extents, deadline: Deadline, exchange: _Exchange
    ) -> None:
        locator = self.locator
        while len(extents):
            locations = locator.locations
            if (extents.offset + extents.length > locations.sizes[extents.output]).any():
                raise CorruptionError(f"an index of {locator.label} points outside its output")
            holders, copy_ids = locations.choose(self._distance)
            shares = dict(_by_holder(extents, holders))
            absent = shares.pop(NOWHERE, extents[:0])
            if loss := locator.loss(absent.output):
                await locator.recover(loss, self.mend, deadline)
                continue
            outcomes = await together(
                self._from_node(locations.nodes[holder].info, share, copy_ids, deadline, exchange)
                for holder, share in shares.items()
            )
            failures = [outcome for outcome in outcomes if outcome]
            if not (failures or len(absent)):
                return
            extents = Extents.join([absent, *(left for left, _ in failures)])
            if failures:
                locator.registry.count_retry(cause_of(failures[0][1]))
                if locator.registry.channel:  # without it, another copy may still be had
                    await locator.refresh(deadline)
                if not locator.loss(extents.output):
                    await deadline.back_off(failures[0][1])
            else:
                await locator.refresh(deadline, deadline.poll_s)
                if not locator.loss(absent.output):
                    await self._check_still_absent(absent, deadline)

    async def _check_still_absent(self, absent: Extents, deadline: Deadline) -> None:
        locations = self.locator.locations
        is_absent = locations.choose(self._distance)[0][absent.output] == NOWHERE
        if is_absent.any():
            await deadline.back_off(locations.explain_absence(int(absent.output[is_absent][0])))

    async def _from_node(
        self,
        node: NodeInfo,
        wanted: Extents,
        copy_ids: Ints,
        deadline: Deadline,
        exchange: _Exchange,
    ) -> tuple[Extents, ShuffledError] | None:
        """If it fails: what is left, and why."""
        routes, done_bytes = self._routes, 0

        def done(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            deadline.progress()

        of_copies = Extents(copy_ids[wanted.output], wanted.offset, wanted.length, wanted.target)
        try:
            async with routes.fetches, routes.connection(node, deadline.patience_s) as connection:
                for part in _requests(of_copies):
                    await exchange(connection, node, part, done)
        except PASSING as error:
            return wanted.after(done_bytes), error
        return None


async def receive(
    connection: Connection, extents: Extents, into: Bytes, done: Callable[[int], None]
) -> None:
    """Take the answer to a `Read`, and put each byte in its place."""
    targets, sizes = extents.places()
    if len(targets) == 1:
        whole = into.data[targets.item() :][: sizes.item()]
        for chunk in ranges.recut([whole], config.CHUNK_BYTES):
            await connection.receive_chunk(chunk)
            done(len(chunk[0]))
        return
    starts = ranges.offsets_of(sizes)
    target, scratch = into.data, None
    for begin in range(0, size_bytes := int(starts[-1]), config.CHUNK_BYTES):
        end = min(begin + config.CHUNK_BYTES, size_bytes)
        first, last = starts.searchsorted((begin + 1, end)).tolist()
        edges = starts[first - 1 : last + 1].copy()
        to = targets[first - 1 : last].copy()
        to[0] += begin - edges[0]
        edges[0], edges[-1] = begin, end
        lengths = edges[1:] - edges[:-1]
        if len(to) <= config.MAX_RECEIVE_VIEWS:
            places = zip(to.tolist(), lengths.tolist(), strict=True)
            await connection.receive_chunk([target[at : at + length] for at, length in places])
        else:
            if scratch is None:
                scratch = np.empty(end - begin, np.uint8)
            await connection.receive_chunk([scratch.data[: end - begin]])
            kernels.copy_ranges(into, to, scratch, edges[:-1] - begin, lengths)
        done(end - begin)


def _by_holder(extents: Extents, holders: Ints) -> Iterator[tuple[int, Extents]]:
    of_extent = holders[extents.output]
    if len(extents) == 1 or (of_extent == of_extent[0]).all():
        yield int(of_extent[0]), extents
        return
    order = np.argsort(of_extent, kind="stable")
    of_extent = of_extent[order]
    bounds = [0, *(np.flatnonzero(np.diff(of_extent)) + 1).tolist(), len(order)]
    for start, stop in itertools.pairwise(bounds):
        yield int(of_extent[start]), extents[order[start:stop]]


def _requests(extents: Extents) -> Iterator[Extents]:
    if len(extents) <= config.MAX_EXTENTS:
        yield extents
        return
    bounds = [*extents.stretches()[:: config.MAX_EXTENTS].tolist(), len(extents)]
    for start, stop in itertools.pairwise(bounds):
        yield extents[start:stop]
