"""Blocking connections, over which the early part of a small call needs no event loop."""

import asyncio
import contextlib
import functools
import math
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
from shuffled.transfer.arenas import Loan
from shuffled.transfer.registry_client import RegistryClient
from shuffled.transfer.routes import Routes

SHORTCUT_IDLE_S = 5.0  # A shortcut is closed after this long without use.
LOAN_IDLE_S = 0.25  # One that holds some of a node's memory is closed after this long.
CALLS_BEFORE_SHORTCUTS = 2  # A client that makes no more would not gain from them.
_REGISTRY_SILENCE_S = 0.25  # After this long, the usual connection finds out what is the matter.

Connect = Callable[[], Awaitable[Connection | None]]


@dataclass(slots=True)
class Shortcut:
    """A shortcut is a blocking connection, which one thread uses at a time."""

    peer: Hashable
    connection: Connection
    loan: Loan | None = None  # that its node has made for the next write
    filled_at: float = -math.inf  # the last loan


@dataclass(slots=True)
class _Slot:
    """This has the shortcut to one peer while it is idle. The thread that pops it may use it."""

    idle: list[Shortcut] = field(default_factory=list)
    idle_s: float = 0.0

    def take(self) -> Shortcut | None:
        try:
            shortcut = self.idle.pop()
        except IndexError:
            return None
        self.idle_s = 0.0
        return shortcut


class Shortcuts:
    """This class keeps one shortcut to each peer that small calls go to.

    A call that finds none, or finds it in use, takes the usual way. A shortcut that is refused or
    breaks is replaced only after `SHORTCUT_IDLE_S`.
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
        self._slots: dict[Hashable, _Slot] = {}  # Only the event loop changes this.

    async def ask_registry(self, request: Request[Reply]) -> Reply | None:
        """Return the answer to a request that changes nothing, or None for any mishap."""
        # A shortcut counts only beside the usual connection, which follows a change of leader.
        if not (early.loop() and (channel := self._registry.channel)):
            return None
        if (shortcut := self._take(channel, self._to_registry)) is None:
            return None
        try:
            reply = await shortcut.connection.call(request)
        except BaseException as error:
            shortcut.connection.close()
            if isinstance(error, ShuffledError):
                return None
            raise
        self.give_back(shortcut)
        return reply

    def take(self, node: NodeInfo) -> Shortcut | None:
        """Lend the shortcut to a node, if there is one, until `give_back`."""
        shortcut = self._take(node.incarnation, functools.partial(self._to_node, node))
        if shortcut is None:
            return None
        try:
            shortcut.connection.stream.check_is_open()
        except LinkError:
            return None
        return shortcut

    def give_back(self, shortcut: Shortcut) -> None:
        """Its connection is either closed, or between two requests."""
        if shortcut.connection.stream.is_open and (slot := self._slots.get(shortcut.peer)):
            slot.idle.append(shortcut)
        else:
            shortcut.connection.close()

    def _take(self, peer: Hashable, connect: Connect) -> Shortcut | None:
        if slot := self._slots.get(peer):
            return slot.take()
        self._misses += 1
        if self._misses > CALLS_BEFORE_SHORTCUTS:
            self._start_soon(functools.partial(self._keep, peer, connect))
        return None

    async def _keep(self, peer: Hashable, connect: Connect) -> None:
        if peer in self._slots:
            return
        slot = self._slots[peer] = _Slot()
        shortcut = None
        try:
            with contextlib.suppress(ShuffledError):
                if connection := await connect():
                    slot.idle.append(shortcut := Shortcut(peer, connection))
            while slot.idle_s < (LOAN_IDLE_S if shortcut and shortcut.loan else SHORTCUT_IDLE_S):
                slot.idle_s += (pause_s := min(LOAN_IDLE_S, SHORTCUT_IDLE_S))
                await asyncio.sleep(pause_s)
        except asyncio.CancelledError:
            # To close a Unix socket would end a loan of memory that its user may be filling.
            if shortcut and not shortcut.connection.stream.is_unix:
                shortcut.connection.close()
            raise
        finally:
            del self._slots[peer]
            while idle := slot.take():
                idle.connection.close()

    async def _to_registry(self) -> Connection | None:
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
