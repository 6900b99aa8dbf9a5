"""Connections to nodes: direct or through the relay, with a bounded pool of idle ones."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from shuffled import config
from shuffled.config import Address, Compression
from shuffled.errors import (
    CLOSED,
    AuthError,
    CorruptionError,
    LinkError,
    OutOfSpaceError,
    ProtocolError,
    ShuffledError,
    StaleError,
    again,
)
from shuffled.registry.messages import NodeInfo
from shuffled.registry.overview import RetryCause
from shuffled.tasks import cancel
from shuffled.transfer.messages import OpenTunnel, Ping
from shuffled.wire.connection import Connection, Counters
from shuffled.wire.tls import Credentials

log = logging.getLogger("shuffled")

# What another attempt, another copy or a newer table may mend.
PASSING = (LinkError, StaleError, CorruptionError)


def cause_of(failure: BaseException) -> RetryCause:
    if isinstance(failure, CorruptionError):
        return "corrupt"
    if isinstance(failure, StaleError):
        return "stale"
    return cause_of(failure.__cause__) if failure.__cause__ else "link"


@dataclass
class _Experience:
    """With one incarnation, lately."""

    relay_until: float = 0.0
    relay_for_s: float = 0.0
    shun_until: float = 0.0
    silences: int = 0


class Routes:
    def __init__(
        self,
        registry: Address,
        credentials: Credentials,
        host_id: str,
        compression: Compression,
        counters: Counters,
    ) -> None:
        self.compression: Compression = compression
        self._counters = counters
        self.fetches = asyncio.Semaphore(config.MAX_FETCHES)
        self._registry = registry
        self._credentials = credentials
        self._host_id = host_id
        self._idle: dict[Connection, str] = {}  # oldest first, each with its incarnation
        self._busy: dict[Connection, None] = {}
        self._experiences: dict[str, _Experience] = {}
        self._has_logged_relay = False
        self._closed: ShuffledError | None = None

    def _recall(self, node: NodeInfo) -> _Experience:
        return self._experiences.get(node.incarnation) or _Experience()

    def _note(self, node: NodeInfo) -> _Experience:
        if node.incarnation not in self._experiences:
            now = time.monotonic()
            self._experiences = {
                incarnation: each
                for incarnation, each in self._experiences.items()
                if max(each.relay_until + config.MAX_RELAY_S, each.shun_until) > now
            }
        return self._experiences.setdefault(node.incarnation, _Experience())

    def distance(self, node: NodeInfo) -> int:
        """A node that has just failed is farthest, then one behind the relay, then other hosts."""
        experience, now = self._recall(node), time.monotonic()
        shunned, relayed = experience.shun_until > now, experience.relay_until > now
        return 4 * shunned + 2 * relayed + (node.host_id != self._host_id)

    async def take(self, node: NodeInfo, patience_s: float) -> Connection:
        """A connection that must be handed to `give_back`."""
        if self._closed:
            raise again(self._closed)
        relay_first = self._recall(node).relay_until > time.monotonic()
        connection = self._take_idle(node, relay_first)
        if connection is None:
            try:
                connection = await self._dial(node, relay_first, patience_s)
            except PASSING:
                self._note(node).shun_until = time.monotonic() + config.SHUN_S
                raise
        if self._closed:
            connection.close()
            raise again(self._closed)
        connection.patience_s = patience_s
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

    async def _dial(self, node: NodeInfo, relay_first: bool, patience_s: float) -> Connection:
        """The route that worked last gets a head start, and the first to connect is taken."""
        if node.embedded:
            return await self.dial_direct(node, patience_s)
        dials = [self.dial_direct, self.dial_relayed][:: -1 if relay_first else 1]
        tasks = [asyncio.create_task(dials[0](node, patience_s))]
        winner = None
        try:
            await asyncio.wait(tasks, timeout=config.HEAD_START_S)
            if not _connections(tasks):
                left_s = patience_s - config.HEAD_START_S
                tasks.append(asyncio.create_task(dials[1](node, left_s)))
            while not _connections(tasks) and (pending := [t for t in tasks if not t.done()]):
                await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            failures = [task.exception() if task.done() else "no answer" for task in tasks]
            winner = next(iter(_connections(tasks)), None)
        finally:
            for connection in _connections(tasks):
                if connection is not winner:
                    connection.close()
            if pending := [task for task in tasks if not task.done()]:
                await cancel(pending)
        if winner is None:
            direct, relayed = failures[:: -1 if relay_first else 1]
            why = f"no route, direct ({direct}) or through the registry ({relayed})"
            raise LinkError(why) from direct if isinstance(direct, BaseException) else None
        if winner.relayed != relay_first or (self._recall(node).relay_for_s and not winner.relayed):
            self._set_relayed(node, winner.relayed, failures[0])
        return winner

    def _set_relayed(self, node: NodeInfo, relayed: bool, why: object) -> None:
        """For a time that doubles, so that one bad dial costs little and a missing route too."""
        experience = self._note(node)
        longer_s = min(max(2 * experience.relay_for_s, config.FIRST_RELAY_S), config.MAX_RELAY_S)
        experience.relay_for_s = longer_s * relayed
        experience.relay_until = time.monotonic() + experience.relay_for_s
        if relayed and not self._has_logged_relay:
            self._has_logged_relay = True
            log.warning(
                "no direct route to %s (%s): relaying through the registry, which is slower; "
                "`shuffled doctor` shows all routes",
                node,
                why,
            )

    async def dial_direct(self, node: NodeInfo, patience_s: float) -> Connection:
        address = self._registry if node.embedded else node.address
        with _as_route_failure():
            connection = await Connection.dial(
                address, "node", self._credentials, patience_s, self._counters
            )
            with connection.exchange():
                await connection.call(Ping(node.incarnation))
        return connection

    async def dial_relayed(self, node: NodeInfo, patience_s: float) -> Connection:
        with _as_route_failure():
            connection = await Connection.dial(
                self._registry, "relay", self._credentials, patience_s, self._counters
            )
            with connection.exchange():
                await connection.call(OpenTunnel(node.incarnation))
        connection.note_relayed()
        return connection

    def give_back(self, connection: Connection, node: NodeInfo) -> None:
        """The connection is either closed, or between two requests."""
        del self._busy[connection]
        if connection.stream.is_open:
            self._idle[connection] = node.incarnation
            self._recall(node).silences = 0
            if len(self._idle) > config.MAX_IDLE_CONNECTIONS:
                oldest = next(iter(self._idle))
                del self._idle[oldest]
                oldest.close()
        elif connection.stream.fell_silent:
            experience = self._note(node)
            experience.shun_until = time.monotonic() + config.SHUN_S
            experience.silences += 1
            if experience.silences % 2 == 0 and not node.embedded:  # it dials, but carries no data
                self._set_relayed(node, not connection.relayed, connection.stream.failure)

    @contextlib.asynccontextmanager
    async def connection(self, node: NodeInfo, patience_s: float) -> AsyncIterator[Connection]:
        """A connection for one request. After any error it is not used again."""
        with blaming(node):
            connection = await self.take(node, patience_s)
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


def _connections(dials: list[asyncio.Task[Connection]]) -> list[Connection]:
    return [t.result() for t in dials if t.done() and not t.cancelled() and not t.exception()]


@contextlib.contextmanager
def _as_route_failure() -> Iterator[None]:
    try:
        yield
    except (AuthError, ProtocolError) as error:
        # The registry let us in, so this is something else that now has the address.
        raise StaleError(f"a stranger answers at its address: {error}") from error


@contextlib.contextmanager
def blaming(node: NodeInfo) -> Iterator[None]:
    try:
        yield
    except (*PASSING, OutOfSpaceError) as error:
        raise type(error)(f"{node}: {error}") from error
