"""Fetching extents from whichever nodes hold them. A retry asks only for what has not arrived."""

import dataclasses
import itertools
from collections.abc import Awaitable, Callable, Iterator

import numpy as np

from shuffled import config
from shuffled.deadline import Deadline
from shuffled.errors import CorruptionError, ShuffledError
from shuffled.registry.messages import NodeInfo
from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes, Extents, Ints
from shuffled.rows.runs import INDEX
from shuffled.tasks import together
from shuffled.transfer.locations import NOWHERE, Locator
from shuffled.transfer.messages import SUM, ExtentList, Read, Sum
from shuffled.transfer.routes import PASSING, Routes
from shuffled.wire.connection import Connection

# Makes one request for extents of copies, and calls back with the bytes done as they are.
_Exchange = Callable[[Connection, NodeInfo, Extents, Callable[[int], None]], Awaitable[None]]


async def fetch(
    routes: Routes, locator: Locator, extents: Extents, into: Bytes, deadline: Deadline
) -> None:
    async def read(
        connection: Connection, node: NodeInfo, wanted: Extents, done: Callable[[int], None]
    ) -> None:
        await connection.request(Read(node.incarnation, ExtentList.of(wanted), routes.compression))
        await receive(connection, wanted, into, done)

    await _from_holders(routes, locator, extents, deadline, read)


async def add_up(routes: Routes, locator: Locator, extents: Extents, deadline: Deadline) -> Ints:
    """The sum of extents of equal length, as arrays of uint32. The nodes do the adding."""
    total = np.zeros(extents.length[0] // INDEX.itemsize, np.int64)

    async def add(
        connection: Connection, node: NodeInfo, wanted: Extents, done: Callable[[int], None]
    ) -> None:
        await connection.request(Sum(node.incarnation, ExtentList.of(wanted), len(total)))
        total[:] += np.frombuffer(await connection.answer(bytes), SUM)
        done(int(wanted.length.sum()))

    most = max(1, config.READ_STEP_BYTES // int(extents.length[0]))
    for start in range(0, len(extents), most):  # so that no node is silent for long
        await _from_holders(routes, locator, extents[start : start + most], deadline, add)
    return total


async def receive(
    connection: Connection, extents: Extents, into: Bytes, done: Callable[[int], None]
) -> None:
    """Take the answer to a `Read`, and put each byte in its place."""
    starts = ranges.offsets_of(extents.length)
    target, scratch = into.data, None
    for begin in range(0, size_bytes := int(starts[-1]), config.CHUNK_BYTES):
        end = min(begin + config.CHUNK_BYTES, size_bytes)
        first, last = starts.searchsorted((begin + 1, end)).tolist()
        edges = starts[first - 1 : last + 1].copy()
        to = extents.target[first - 1 : last].copy()
        to[0] += begin - edges[0]
        edges[0], edges[-1] = begin, end
        lengths = edges[1:] - edges[:-1]
        if len(to) <= config.MAX_CHUNK_VIEWS:
            places = zip(to.tolist(), lengths.tolist(), strict=True)
            await connection.receive_chunk([target[at : at + length] for at, length in places])
        else:
            if scratch is None:
                scratch = np.empty(end - begin, np.uint8)
            await connection.receive_chunk([scratch.data[: end - begin]])
            ranges.copy_ranges(into, to, scratch, edges[:-1] - begin, lengths)
        done(end - begin)


async def _from_holders(
    routes: Routes, locator: Locator, extents: Extents, deadline: Deadline, exchange: _Exchange
) -> None:
    async def from_node(node: NodeInfo, wanted: Extents, copy_ids: Ints) -> None:
        done_bytes = 0

        def done(size_bytes: int) -> None:
            nonlocal done_bytes
            done_bytes += size_bytes
            deadline.progress()

        try:
            async with routes.fetches, routes.connection(node, deadline.patience_s) as connection:
                of_copies = dataclasses.replace(wanted, output=copy_ids[wanted.output])
                for request in _requests(of_copies):
                    await exchange(connection, node, request, done)
        except PASSING as error:
            failures.append(error)
            left.append(wanted.after(done_bytes))

    while len(extents):
        locations = locator.locations
        if (extents.offset + extents.length > locations.sizes[extents.output]).any():
            raise CorruptionError(f"an index of {locator.label} points outside its output")
        holders, copy_ids = locations.choose()
        shares = dict(_by_holder(extents, holders))
        left = [shares.pop(NOWHERE)] if NOWHERE in shares else []
        failures: list[ShuffledError] = []
        if left:
            locator.check_not_lost(left[0].output)
        await together(
            from_node(locations.nodes[holder].info, share, copy_ids)
            for holder, share in shares.items()
        )
        if not left:
            return
        extents = Extents.join(left)
        await locator.refresh(deadline)
        if not failures and locator.locations.version == locations.version:
            # Nothing can be done until the holder is heard from or given up.
            locator.check_not_lost(extents.output)
            deadline.survive(locations.explain_absence(int(extents.output[0])))
            await locator.refresh(deadline, deadline.poll_s)
        elif failures:
            routes.counters.retries += 1
            if locator.locations.version == locations.version:
                await deadline.back_off(failures[0])


def _by_holder(extents: Extents, holders: Ints) -> Iterator[tuple[int, Extents]]:
    of_extent = holders[extents.output]
    if (of_extent == of_extent[0]).all():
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
