"""Blocking connections, over which the early part of a small call needs no event loop."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import dataclass, field
from typing import Any

from shuffled.base import early
from shuffled.base.deadline import FIRST_PEER_TIMEOUT_S
from shuffled.base.errors import LinkError, ShuffledError
from shuffled.net.connection import Connection
from shuffled.protocol.codec import Reply, Request
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.registry import AskForShortcut
from shuffled.transfer.registry_client import RegistryClient
from shuffled.transfer.routes import Routes

SHORTCUT_IDLE_S = 5.0  # A shortcut is closed after one or two spells of this length without use.
CALLS_BEFORE_SHORTCUTS = 2  # A client that makes no more would not gain from them.
_REGISTRY_SILENCE_S = 0.25  # After this long, the usual connection finds out what is the matter.

Connect = Callable[[], Awaitable[Connection | None]]


@dataclass(slots=True)
class _Shortcut:
    """This has the connection to one peer. The thread that pops it from `idle` may use it."""

    idle: list[Connection] = field(default_factory=list)
    is_used: bool = True  # lately

    def take(self) -> Connection | None:
        try:
            connection = self.idle.pop()
        except IndexError:
            return None
        self.is_used = True
        return connection


class Shortcuts:
    """This class keeps one blocking connection to each peer that small calls go to.

    A call that finds none, or finds it in use, takes the usual way. A shortcut that is refused or
    breaks is replaced only after a spell of `SHORTCUT_IDLE_S`. There are none under TLS.
    """

    def __init__(
        self,
        registry: RegistryClient,
        routes: Routes,
        start_soon: Callable[[Callable[[], Coroutine[Any, Any, None]]], None],
    ) -> None:
        """`start_soon` lets any thread start a task, which ends with the client at the latest."""
        self._registry = registry
        self._routes = routes
        self._start_soon = start_soon
        self._misses = 0
        self._all: dict[Hashable, _Shortcut] = {}  # Only the event loop changes this.

    async def ask_registry(self, request: Request[Reply]) -> Reply | None:
        """Return the answer to a request that changes nothing, or None for any mishap."""
        # A shortcut counts only beside the usual connection, which follows a change of leader.
        if not (early.loop() and (channel := self._registry.channel)):
            return None
        if (connection := self._take(channel, self._to_registry)) is None:
            return None
        try:
            reply = await connection.call(request)
        except BaseException as error:
            connection.close()
            if isinstance(error, ShuffledError):
                return None
            raise
        self._give_back(channel, connection)
        return reply

    def take(self, node: NodeInfo) -> Connection | None:
        """Lend the shortcut to a node, if there is one, until `give_back`."""
        connection = self._take(node.incarnation, functools.partial(self._to_node, node))
        if connection is None:
            return None
        # Compressing would wait on the event loop that the caller is blocking.
        if asyncio._get_running_loop() and connection.will_compress(self._routes.compression):
            self.give_back(connection, node)
            return None
        try:
            connection.stream.check_is_open()
        except LinkError:
            return None
        return connection

    def give_back(self, connection: Connection, node: NodeInfo) -> None:
        """The connection is either closed, or between two requests."""
        self._give_back(node.incarnation, connection)

    def _take(self, peer: Hashable, connect: Connect) -> Connection | None:
        if shortcut := self._all.get(peer):
            return shortcut.take()
        self._misses += 1
        if self._misses > CALLS_BEFORE_SHORTCUTS:
            self._start_soon(functools.partial(self._keep, peer, connect))
        return None

    def _give_back(self, peer: Hashable, connection: Connection) -> None:
        if connection.stream.is_open and (shortcut := self._all.get(peer)):
            shortcut.idle.append(connection)
        else:
            connection.close()

    async def _keep(self, peer: Hashable, connect: Connect) -> None:
        if peer in self._all:
            return
        shortcut = self._all[peer] = _Shortcut()
        connection = None
        try:
            with contextlib.suppress(ShuffledError):
                if connection := await connect():
                    shortcut.idle.append(connection)
            while shortcut.is_used:
                shortcut.is_used = False
                await asyncio.sleep(SHORTCUT_IDLE_S)
        except asyncio.CancelledError:
            # To close a Unix socket would end a loan of memory that its user may be filling.
            if connection and not connection.stream.is_unix:
                connection.close()
            raise
        finally:
            del self._all[peer]
            while idle := shortcut.take():
                idle.close()

    async def _to_registry(self) -> Connection | None:
        if (channel := self._registry.channel) is None or channel.connection.stream.tls:
            return None
        with contextlib.closing(await self._registry.dial(self._registry.leader())) as connection:
            if not await connection.call(AskForShortcut()):
                return None
            connection.peer_timeout_s = _REGISTRY_SILENCE_S
            return connection.blocking()

    async def _to_node(self, node: NodeInfo) -> Connection | None:
        connection = await self._routes.take(node, FIRST_PEER_TIMEOUT_S)
        try:
            return None if connection.relayed else connection.blocking()
        finally:
            self._routes.give_back(connection, node)
