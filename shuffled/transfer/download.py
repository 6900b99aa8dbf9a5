"""Fetching extents from whichever nodes hold them. A retry asks only for what has not arrived."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from shuffled.base import early
from shuffled.base.deadline import Deadline
from shuffled.base.errors import TRANSIENT, CorruptionError, ShuffledError, drop_tracebacks
from shuffled.base.tasks import pop, together
from shuffled.net.connection import BULK_BYTES, Connection
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.frames import Compression
from shuffled.protocol.node import INDEX, MAX_EXTENTS, SUM, Read, Sum
from shuffled.rows.checksums import PageSums
from shuffled.rows.ranges import Extents, Ints, expand
from shuffled.rows.scatter import Target
from shuffled.transfer.locations import NOWHERE, Locations, Locator, Repair
from shuffled.transfer.prefetch import READ_STEP_BYTES
from shuffled.transfer.receiving import extent_list, receive
from shuffled.transfer.routes import MIN_STRIPE_BYTES, Routes, cause_of


@dataclass
class _Part:
    """A part is the extents of one request. A retry skips the bytes that have been delivered."""

    wanted: Extents
    copy_ids: Ints  # of all outputs
    deadline: Deadline
    done_bytes: int = 0

    @property
    def of_copies(self) -> Extents:
        return _of_copies(self.wanted, self.copy_ids)

    def add(self, size_bytes: int) -> None:
        self.done_bytes += size_bytes
        self.deadline.progress()


class _Query(Protocol):
    """A query is what a downloader asks each node about some extents of its copies."""

    def cut(self, wanted: Extents, size_bytes: int) -> Iterable[Extents]:
        """Cut extents into groups that different connections can ask for at once."""

    async def ask(self, connection: Connection, node: NodeInfo, part: _Part) -> None: ...


@dataclass
class _ReadQuery:
    """This query reads the extents, and verifies the writer's checksums.

    After a mismatch it has the node do that, since only the node can tell damage to a copy from
    damage on the way, or from a copy that was freed.
    """

    into: Target
    compression: Compression
    sums: PageSums | None
    has_mismatched: bool = False

    def cut(self, wanted: Extents, size_bytes: int) -> Iterable[Extents]:
        if self.sums and len(wanted) > 1:  # Each is what a failure has left of a stripe.
            return (wanted[number : number + 1] for number in range(len(wanted)))
        return wanted.cut(size_bytes)

    async def ask(self, connection: Connection, node: NodeInfo, part: _Part) -> None:
        wanted, end_to_end = part.of_copies, not self.has_mismatched
        is_large = end_to_end and connection.is_fast
        request = Read(
            node.incarnation, extent_list(wanted), self.compression, end_to_end, is_large
        )
        await connection.request(request)
        try:
            await receive(connection, request, wanted, self.into, part.add, self.sums)
        except CorruptionError:
            self.has_mismatched = True
            raise


class _SumQuery(NamedTuple):
    """This query has the nodes add up the extents, as arrays of numbers."""

    total: Ints

    def cut(self, wanted: Extents, size_bytes: int) -> Iterable[Extents]:
        return [wanted]

    async def ask(self, connection: Connection, node: NodeInfo, part: _Part) -> None:
        extents = extent_list(part.of_copies)
        total = await connection.call(Sum(node.incarnation, extents, len(self.total)))
        np.add(self.total, np.frombuffer(total, SUM), out=self.total)
        part.add(part.wanted.size_bytes)


class Downloader:
    """This class fetches from one collection.

    Without `repair`, the loss of a wanted output is an error.
    """

    def __init__(
        self,
        routes: Routes,
        locator: Locator,
        repair: Repair | None = None,
        prefer: str | None = None,
    ) -> None:
        """`prefer` is the incarnation to take among copies that are equally near."""
        self.locator = locator
        self.repair = repair
        self._routes = routes
        self._prefer = prefer

    def _distance(self, node: NodeInfo) -> int:
        return 2 * self._routes.distance(node) + (node.incarnation != self._prefer)

    def holder_of(self, output: int) -> tuple[NodeInfo, int] | None:
        """Return the node that a fetch would ask first, and the id of its copy."""
        holders, copy_ids = (locations := self.locator.locations).choose(self._distance)
        holder = holders.item(output)
        return None if holder == NOWHERE else (locations.nodes[holder].info, copy_ids.item(output))

    async def fetch(
        self, extents: Extents, into: Target, deadline: Deadline, sums: PageSums | None = None
    ) -> None:
        """Fetch extents to their targets. Once this has ended in any way, nothing writes there.

        `sums` are those of a segment that the one extent lies in, and take in its bytes.
        """
        query = _ReadQuery(into, self._routes.compression, sums)
        if early.loop() and not sums and await self._read_early(extents, query):
            return
        await early.on_loop()
        await self._from_holders(extents, deadline, query)

    async def _read_early(self, extents: Extents, query: _ReadQuery) -> bool:
        """Copy a little from places in shared memory that are known. Tell whether that was all."""
        locations, routes = self.locator.locations, self._routes
        if not 0 < extents.size_bytes < BULK_BYTES or _lie_outside(extents, locations):
            return False
        holders, copy_ids = locations.choose(lambda node: not routes.is_near(node))
        for holder, share in _by_holder(extents, holders):
            if holder == NOWHERE or not (arena := routes.arena_of(locations.nodes[holder].info)):
                return False
            wanted = _of_copies(share, copy_ids)
            places = [arena.places.get(id, b"") for id in wanted.outputs()]
            if not all(places):
                return False
            if not await arena.read(places, wanted, query.into):
                query.has_mismatched = True
                return False
        return True

    async def add_up(self, extents: Extents, deadline: Deadline) -> Ints:
        """Have the nodes add up extents of equal length, as arrays of uint32."""
        total = np.zeros(extents.length[0] // INDEX.itemsize, np.int64)
        most = max(1, READ_STEP_BYTES // int(extents.length[0]))
        for start in range(0, len(extents), most):  # so that no node is silent for long
            await self._from_holders(extents[start : start + most], deadline, _SumQuery(total))
        return total

    async def _from_holders(self, extents: Extents, deadline: Deadline, query: _Query) -> None:
        locator = self.locator
        while len(extents):
            locations = locator.locations
            if _lie_outside(extents, locations):
                raise CorruptionError(f"an index of {locator.label} points outside its output")
            holders, copy_ids = locations.choose(self._distance)
            shares = dict(_by_holder(extents, holders))
            absent = shares.pop(NOWHERE, extents[:0])
            if loss := locator.loss(absent.output):
                await locator.recover(loss, self.repair, deadline)
                continue
            outcomes = await together(
                self._from_node(locations.nodes[holder].info, share, copy_ids, deadline, query)
                for holder, share in shares.items()
            )
            failures = [outcome for outcome in outcomes if outcome]
            if not (failures or len(absent)):
                return
            extents = Extents.join([absent, *(left for left, _ in failures)])
            if failures:
                locator.registry.count_retry(cause_of(failures[0][1]))
                # Without the registry's answer, another copy may still be had.
                if locator.registry.channel or locator.registry.refuses_us:
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(deadline.peer_timeout_s / 2):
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
        query: _Query,
    ) -> tuple[Extents, ShuffledError] | None:
        """Ask one node. If that fails, return the extents that are left and the reason."""
        routes, is_read = self._routes, isinstance(query, _ReadQuery)
        if isinstance(query, _ReadQuery) and routes.is_near(node) and not query.has_mismatched:
            try:
                of_copies = _of_copies(wanted, copy_ids)
                is_left = await read_shared(routes, node, of_copies, query.into, deadline)
            except TRANSIENT as error:
                return wanted, error
            if is_left is None:
                query.has_mismatched = True
            elif not is_left.any():
                return None
            else:
                wanted = wanted[is_left]
        size_bytes = wanted.size_bytes * is_read

        async def ask_in_turn(connection: Connection) -> None:
            while (part := pop(waiting)) is not None:
                await query.ask(connection, node, part)

        with routes.reading(size_bytes) as step_bytes:
            groups = _requests(query.cut(wanted, step_bytes))
            waiting = deque(parts := [_Part(each, copy_ids, deadline) for each in groups])
            try:
                async with routes.fetches, routes.connection(node, deadline.peer_timeout_s) as own:
                    count = min(len(parts), size_bytes // MIN_STRIPE_BYTES)
                    await routes.in_stripes(
                        own, node, count, lambda each: each.off_loop(ask_in_turn, size_bytes)
                    )
            except TRANSIENT as error:
                drop_tracebacks(error)
                left = Extents.join([part.wanted.after(part.done_bytes) for part in parts])
                return (left, error) if len(left) else None
        return None


def _of_copies(extents: Extents, copy_ids: Ints) -> Extents:
    return Extents(copy_ids[extents.output], extents.offset, extents.length, extents.target)


async def read_shared(
    routes: Routes, node: NodeInfo, extents: Extents, into: Target, deadline: Deadline
) -> NDArray[np.bool_] | None:
    """Copy what lies in the memory of a node on this host. `extents.output` has copy ids.

    Returns which extents are left to ask the node for, or None after a mismatch.
    """
    arena, copy_ids = routes.arena_of(node), extents.outputs()
    places = {id: arena.places.get(id) if arena else None for id in copy_ids}
    if unknown := [id for id, place in places.items() if place is None]:
        async with routes.fetches, routes.connection(node, deadline.peer_timeout_s) as connection:
            if (arena := routes.arena_of(node)) and connection.stream.is_unix:
                places |= await arena.find(connection, node.incarnation, unknown)
    elsewhere = [id for id, place in places.items() if not place]
    if arena is None or len(elsewhere) == len(places):
        return np.ones(len(extents), np.bool_)
    is_left = np.isin(extents.output, elsewhere) if elsewhere else np.zeros(len(extents), np.bool_)
    shared = extents[~is_left] if elsewhere else extents
    if not await arena.read(filter(None, places.values()), shared, into):
        return None
    deadline.progress()
    return is_left


def _lie_outside(extents: Extents, locations: Locations) -> bool:
    return bool((extents.offset + extents.length > locations.sizes[extents.output]).any())


def _by_holder(extents: Extents, holders: Ints) -> Iterator[tuple[int, Extents]]:
    """Neighbours mostly lie in one output, so this sorts stretches of extents."""
    if len(extents) == 1 or (holders == holders.item(0)).all():
        yield holders.item(extents.output.item(0)), extents
        return
    starts = np.append(0, np.flatnonzero(extents.output[1:] != extents.output[:-1]) + 1)
    of_stretch, stops = holders[extents.output[starts]], np.append(starts[1:], len(extents))
    order = np.argsort(of_stretch, kind="stable")
    for some in np.split(order, np.flatnonzero(np.diff(of_stretch[order])) + 1):
        first, last = some.item(0), some.item(-1)
        if last - first < len(some):
            yield of_stretch.item(first), extents[starts.item(first) : stops.item(last)]
        else:
            yield of_stretch.item(first), extents[expand(starts[some], stops[some] - starts[some])]


def _requests(groups: Iterable[Extents]) -> Iterator[Extents]:
    for group in groups:
        if len(group) <= MAX_EXTENTS:
            yield group
            continue
        bounds = [*group.range_starts()[::MAX_EXTENTS].tolist(), len(group)]
        for start, stop in itertools.pairwise(bounds):
            yield group[start:stop]
