"""Connections to nodes: direct or through the relay, with a bounded pool of idle ones."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass

from shuffled.base.address import Address
from shuffled.base.deadline import MIN_PEER_TIMEOUT_S
from shuffled.base.errors import (
    CLOSED,
    TRANSIENT,
    AuthError,
    CorruptionError,
    LinkError,
    OutOfSpaceError,
    ProtocolError,
    RegistrySpaceError,
    ShuffledError,
    StaleError,
    again,
)
from shuffled.base.tasks import abandon, start_ahead, together
from shuffled.base.units import MIB
from shuffled.net.connection import Connection, Counters
from shuffled.net.credentials import Credentials
from shuffled.net.racing import race
from shuffled.net.shared_memory import NotSharedError
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.frames import Compression
from shuffled.protocol.monitoring import RetryCause
from shuffled.protocol.node import MAX_SEGMENT_BYTES, OpenTunnel, Ping
from shuffled.rows.kernels import PAGE_BYTES
from shuffled.transfer.arenas import Arena, Arenas

log = logging.getLogger("shuffled")

MAX_FETCHES = 32  # requests for data that a process has open at once
MAX_IDLE_CONNECTIONS = 64
# Clouds limit each flow, so a large transfer adds connections until its node has this many.
MAX_STRIPES = 8
MAX_ADDED_STRIPES = 32  # of all transfers of a process
MIN_STRIPE_BYTES = 8 * MIB  # For less, the event loops' work for each request would show.
HEAD_START_S = 0.5  # of the preferred route over the other
FIRST_RELAY_S = 5.0  # before a direct connection is tried again
MAX_RELAY_S = 300.0
AVOID_S = 30.0  # other copies are preferred to those of a node that failed


def cause_of(failure: BaseException) -> RetryCause:
    if isinstance(failure, CorruptionError):
        return "corrupt"
    if isinstance(failure, StaleError):
        return "stale"
    return cause_of(failure.__cause__) if failure.__cause__ else "link"


def stripe_bytes(size_bytes: int, stripes: int = MAX_STRIPES) -> int:
    """Return the size of each request of a transfer. No two of them share a page's sum."""
    count = max(1, min(size_bytes // MIN_STRIPE_BYTES, stripes))
    return min(-(-size_bytes // count // PAGE_BYTES) * PAGE_BYTES, MAX_SEGMENT_BYTES)


@dataclass
class _NodeHealth:
    """This class remembers how the connections to one incarnation have fared lately."""

    relay_until: float = 0.0
    relay_for_s: float = 0.0
    avoid_until: float = 0.0
    no_stripes_until: float = 0.0
    silences: int = 0
    silent_at: float = -math.inf


class Routes:
    """This class finds a way to each node, and keeps a pool of the idle connections."""

    def __init__(
        self,
        registry: Callable[[], Address],
        credentials: Credentials,
        host_id: str,
        compression: Compression,
        counters: Counters,
        *,
        shared_memory: bool = False,
    ) -> None:
        self.arenas = Arenas(credentials, counters) if shared_memory else None
        self.compression: Compression = compression
        self._counters = counters
        self.fetches = asyncio.Semaphore(MAX_FETCHES)
        self._registry = registry
        self._credentials = credentials
        self._host_id = host_id
        self._idle: dict[Connection, str] = {}  # oldest first, each with its incarnation
        self._busy: dict[Connection, None] = {}
        self._health: dict[str, _NodeHealth] = {}
        self._stripes = Counter[str]()  # of the large transfers, by incarnation
        self._added_stripes = 0
        self._large_reads = 0
        self._has_logged_relay = False
        self._closed: ShuffledError | None = None

    def _recall(self, node: NodeInfo) -> _NodeHealth:
        return self._health.get(node.incarnation) or _NodeHealth()

    def _note(self, node: NodeInfo) -> _NodeHealth:
        if node.incarnation not in self._health:
            now = time.monotonic()
            self._health = {
                incarnation: each
                for incarnation, each in self._health.items()
                if max(each.relay_until + MAX_RELAY_S, each.avoid_until, each.no_stripes_until)
                > now
            }
        return self._health.setdefault(node.incarnation, _NodeHealth())

    def distance(self, node: NodeInfo) -> int:
        """A node that has just failed is farthest, then one behind the relay, then other hosts."""
        health, now = self._recall(node), time.monotonic()
        avoided, relayed = health.avoid_until > now, health.relay_until > now
        return 4 * avoided + 2 * relayed + (node.host_id != self._host_id)

    def is_near(self, node: NodeInfo) -> bool:
        """Tell whether the node's memory may be shared."""
        return self.arenas is not None and node.host_id == self._host_id

    def arena_of(self, node: NodeInfo) -> Arena | None:
        """Return the node's memory, if a connection has brought it."""
        return self.arenas.attached.get(node.incarnation) if self.arenas else None

    @contextlib.contextmanager
    def reading(self, size_bytes: int) -> Iterator[int]:
        """Give the size of a read's requests. Beside other large reads, it needs fewer stripes."""
        self._large_reads += (is_large := size_bytes >= MIN_STRIPE_BYTES)
        try:
            yield stripe_bytes(size_bytes, MAX_STRIPES // max(1, self._large_reads))
        finally:
            self._large_reads -= is_large

    async def in_stripes(
        self,
        own: Connection,
        node: NodeInfo,
        wanted: int,
        work: Callable[[Connection], Awaitable[None]],
    ) -> None:
        """Run `work` on a connection and on some more, each of which takes what is left to do.

        It never waits for more connections, and does without those that cannot be made.
        """
        room = MAX_STRIPES - self._stripes[node.incarnation]
        added = min(min(wanted, room) - 1, MAX_ADDED_STRIPES - self._added_stripes)
        if added <= 0 or own.relayed or self._recall(node).no_stripes_until > time.monotonic():
            return await work(own)
        connecting = [start_ahead(self._add_stripe(own, node)) for _ in range(added)]
        unused = list(connecting)

        async def on_own() -> None:
            await work(own)
            abandon(connecting)

        async def on_added(task: asyncio.Task[Connection]) -> None:
            await asyncio.wait([task])
            if not (task.cancelled() or task.exception()):
                unused.remove(task)
                try:
                    with task.result().exchange():
                        await work(task.result())
                finally:
                    self.give_back(task.result(), node)

        def give_back(task: asyncio.Task[Connection]) -> None:
            if not (task.cancelled() or task.exception()):
                self.give_back(task.result(), node)

        counted = Counter({node.incarnation: 1 + added})
        self._stripes += counted
        self._added_stripes += added
        try:
            await together([on_own(), *map(on_added, connecting)])
        finally:
            self._stripes -= counted
            self._added_stripes -= added
            for task in unused:
                task.cancel()
                task.add_done_callback(give_back)

    async def _add_stripe(self, own: Connection, node: NodeInfo) -> Connection:
        """Take the same route as `own`. How that fares beside a busy link says nothing of it."""
        try:
            if (connection := self._take_idle(node, False)) is None:
                if self.arenas and own.stream.is_unix:
                    connection = await self.arenas.connect(node, own.peer_timeout_s)
                else:
                    connection = await self.connect_direct(node, own.peer_timeout_s, is_stripe=True)
        except TRANSIENT:
            self._note(node).no_stripes_until = time.monotonic() + AVOID_S
            raise
        return self._hand_out(connection, own.peer_timeout_s)

    async def take(self, node: NodeInfo, peer_timeout_s: float) -> Connection:
        """Return a connection, which must be handed to `give_back`."""
        if self._closed:
            raise again(self._closed)
        relay_first = self._recall(node).relay_until > time.monotonic()
        connection = self._take_idle(node, relay_first)
        if connection is None:
            try:
                connection = await self._connect(node, relay_first, peer_timeout_s)
            except TRANSIENT:
                self._note(node).avoid_until = time.monotonic() + AVOID_S
                raise
        return self._hand_out(connection, peer_timeout_s)

    def _hand_out(self, connection: Connection, peer_timeout_s: float) -> Connection:
        if self._closed:
            connection.close()
            self.close(self._closed)  # of memory that was mapped meanwhile
            raise again(self._closed)
        connection.peer_timeout_s = peer_timeout_s
        self._busy[connection] = None
        return connection

    def _take_idle(self, node: NodeInfo, relayed: bool) -> Connection | None:
        for connection, incarnation in reversed(list(self._idle.items())):
            if incarnation == node.incarnation:
                del self._idle[connection]
                if connection.stream.is_open and connection.relayed == relayed:
                    return connection
                connection.close()
        return None

    async def _connect(
        self, node: NodeInfo, relay_first: bool, peer_timeout_s: float
    ) -> Connection:
        """The route that worked last gets a head start, and the first to connect is taken."""
        if self.arenas and self.is_near(node):
            with contextlib.suppress(NotSharedError):
                return await self.arenas.connect(node, peer_timeout_s)
        if node.embedded:
            return await self.connect_direct(node, peer_timeout_s)
        first, second = [self.connect_direct, self.connect_relayed][:: -1 if relay_first else 1]
        attempts = (
            functools.partial(first, node, peer_timeout_s),
            functools.partial(second, node, peer_timeout_s - HEAD_START_S),
        )
        winner, _, failures = await race(attempts, HEAD_START_S)
        if winner is None:
            direct, relayed = failures[:: -1 if relay_first else 1]
            why = f"no route, direct ({direct}) or through the registry ({relayed})"
            raise LinkError(why) from direct
        if winner.relayed != relay_first or (self._recall(node).relay_for_s and not winner.relayed):
            self._set_relayed(node, winner.relayed, failures[0] or "no answer")
        return winner

    def _set_relayed(self, node: NodeInfo, relayed: bool, why: object) -> None:
        """Switch routes for a time that doubles, so that a single bad attempt costs little."""
        health = self._note(node)
        longer_s = min(max(2 * health.relay_for_s, FIRST_RELAY_S), MAX_RELAY_S)
        health.relay_for_s = longer_s * relayed
        health.relay_until = time.monotonic() + health.relay_for_s
        if relayed and not self._has_logged_relay:
            self._has_logged_relay = True
            log.warning(
                "no direct route to %s (%s): relaying through the registry, which is slower; "
                "`shuffled doctor` shows all routes",
                node,
                why,
            )

    async def connect_direct(
        self, node: NodeInfo, peer_timeout_s: float, *, is_stripe: bool = False
    ) -> Connection:
        address = self._registry() if node.embedded else node.address
        with _as_route_failure():
            connection = await Connection.connect(
                address, "node", self._credentials, peer_timeout_s, self._counters
            )
            with connection.exchange():
                await connection.call(Ping(node.incarnation, is_stripe))
        return connection

    async def connect_relayed(self, node: NodeInfo, peer_timeout_s: float) -> Connection:
        with _as_route_failure():
            connection = await Connection.connect(
                self._registry(), "relay", self._credentials, peer_timeout_s, self._counters
            )
            with connection.exchange():
                await connection.call(OpenTunnel(node.incarnation))
                connection.note_relayed()
                await connection.call(Ping(node.incarnation))
        return connection

    def give_back(self, connection: Connection, node: NodeInfo) -> None:
        """The connection is either closed, or between two requests."""
        del self._busy[connection]
        if connection.stream.is_open:
            self._idle[connection] = node.incarnation
            self._recall(node).silences = 0
            if len(self._idle) > MAX_IDLE_CONNECTIONS:
                oldest = next(iter(self._idle))
                del self._idle[oldest]
                oldest.close()
        elif connection.stream.fell_silent:
            health, now = self._note(node), time.monotonic()
            health.avoid_until = now + AVOID_S
            if now < health.silent_at + MIN_PEER_TIMEOUT_S:  # with another, which has counted
                return
            health.silences, health.silent_at = health.silences + 1, now
            if health.silences % 2 == 0 and not node.embedded:  # it connects, but carries no data
                self._set_relayed(node, not connection.relayed, connection.stream.failure)

    @contextlib.asynccontextmanager
    async def connection(self, node: NodeInfo, peer_timeout_s: float) -> AsyncIterator[Connection]:
        """Lend a connection for one request. After any error it is not used again."""
        with blaming(node):
            connection = await self.take(node, peer_timeout_s)
            try:
                with connection.exchange():
                    yield connection
            finally:
                self.give_back(connection, node)

    def close(self, reason: ShuffledError = CLOSED) -> None:
        self._closed = reason
        for connection in (*self._idle, *self._busy):
            connection.close()
        self._idle.clear()
        if self.arenas:
            self.arenas.close()


@contextlib.contextmanager
def _as_route_failure() -> Iterator[None]:
    try:
        yield
    except (AuthError, ProtocolError) as error:
        # The registry let us in, so a token is being replaced, or the address has changed hands.
        raise StaleError(f"whatever answers at its address has refused: {error}") from error


@contextlib.contextmanager
def blaming(node: NodeInfo) -> Iterator[None]:
    try:
        yield
    except RegistrySpaceError:
        raise
    except (*TRANSIENT, OutOfSpaceError) as error:
        raise type(error)(f"{node}: {error}") from error
