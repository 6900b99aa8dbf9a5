"""Connections to nodes: how each is dialled, and a bounded pool of idle ones."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator

from shuffled import config
from shuffled.config import Address, Compression
from shuffled.errors import (
    AuthError,
    CorruptionError,
    LinkError,
    OutOfSpaceError,
    ProtocolError,
    ShuffledError,
    StaleError,
)
from shuffled.registry.messages import NodeInfo
from shuffled.wire.connection import Connection, Counters

# What another attempt, another copy or a newer table may mend.
PASSING = (LinkError, StaleError, CorruptionError)


class Routes:
    def __init__(
        self, registry: Address, token: str | None, compression: Compression, counters: Counters
    ) -> None:
        self.compression: Compression = compression
        self.counters = counters
        self.fetches = asyncio.Semaphore(config.MAX_FETCHES)
        self._registry = registry
        self._token = token
        self._idle: dict[Connection, str] = {}  # oldest first, each with its incarnation
        self._busy: set[Connection] = set()
        self._closed = False

    async def take(self, node: NodeInfo, patience_s: float) -> Connection:
        """A connection that must be handed to `give_back`."""
        connection = self._take_idle(node) or await self._dial(node, patience_s)
        if self._closed:
            connection.close()
            raise ShuffledError("the client is closed")
        connection.patience_s = patience_s
        self._busy.add(connection)
        return connection

    def _take_idle(self, node: NodeInfo) -> Connection | None:
        for connection, incarnation in reversed(list(self._idle.items())):
            if incarnation == node.incarnation:
                del self._idle[connection]
                if connection.stream.is_open:
                    return connection
        return None

    async def _dial(self, node: NodeInfo, patience_s: float) -> Connection:
        address = self._registry if node.embedded else node.address
        try:
            return await Connection.dial(address, "node", self._token, patience_s, self.counters)
        except (AuthError, ProtocolError) as error:
            # The registry took our token, so this is something else that now has the address.
            raise StaleError(f"a stranger answers at its address: {error}") from error

    def give_back(self, connection: Connection, node: NodeInfo) -> None:
        """The connection is either closed, or between two requests."""
        self._busy.discard(connection)
        if connection.stream.is_open:
            self._idle[connection] = node.incarnation
            if len(self._idle) > config.MAX_IDLE_CONNECTIONS:
                oldest = next(iter(self._idle))
                del self._idle[oldest]
                oldest.close()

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

    def close(self) -> None:
        self._closed = True
        for connection in (*self._idle, *self._busy):
            connection.close()
        self._idle.clear()


@contextlib.contextmanager
def blaming(node: NodeInfo) -> Iterator[None]:
    try:
        yield
    except (*PASSING, OutOfSpaceError) as error:
        raise type(error)(f"{node}: {error}") from error
