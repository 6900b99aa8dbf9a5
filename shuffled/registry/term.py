"""One term of the registry: a state machine, and the connections whose requests drive it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from shuffled.base.deadline import POLL_S
from shuffled.base.errors import JournalFullError, LinkError, ShuffledError
from shuffled.base.tasks import Background
from shuffled.net.connection import Connection
from shuffled.protocol import registry as m
from shuffled.protocol.codec import MAX_REQUEST_BYTES, Answer, Call, Request, replace
from shuffled.protocol.common import Wait
from shuffled.protocol.registry import MAX_CALLS
from shuffled.registry import monitoring
from shuffled.registry.effects import EventKind
from shuffled.registry.handlers import Blocked
from shuffled.registry.journals.journal import Journal
from shuffled.registry.members import DROPS_TOPIC
from shuffled.registry.model import Peer
from shuffled.registry.monitoring import Monitor
from shuffled.registry.records import Change
from shuffled.registry.state import Registry

log = logging.getLogger("shuffled")

RELEASE_WAIT_S = 1.0  # the longest that the answer to a release waits for the nodes
_ROOM_TOPIC = "room"
_ALARMS: set[EventKind] = {
    "node_died",
    "node_refused",
    "data_lost",
    "journal_full",
    "journal_outdated",
}
_MONITORING_REQUESTS = {each.__name__: each for each in monitoring.REQUESTS}


class Term:
    """This class drives one state machine with the requests of its connections, and carries out its
    effects.

    A term ends when the registry stops leading, or has to start again from its journal.
    """

    def __init__(
        self, state: Registry, clock: Callable[[], float], monitor: Monitor, journal: Journal | None
    ) -> None:
        self.state = state
        self.requests: dict[str, type[Request[Any]]] = {**state.requests, **_MONITORING_REQUESTS}
        self.unwritten: list[Change] = []
        self._clock = clock
        self._monitor = monitor
        self._journal = journal
        self._has_ended = False
        self._connections: dict[Connection, None] = {}
        self._waiters: dict[Hashable, list[asyncio.Future[None]]] = {}
        self._has_unwritten = asyncio.Event()
        self._next_group = asyncio.Event()
        self._newest_group: asyncio.Event | None = None

    @property
    def is_current(self) -> bool:
        return not self._has_ended and (self._journal is None or self._journal.is_held)

    def end(self) -> None:
        """Answers that have not left yet never will."""
        self._has_ended = True
        for connection in self._connections:
            connection.close()

    async def next_group(self) -> tuple[list[Change], asyncio.Event]:
        """Return the changes to write at once, and an event to set when they are on the disk."""
        await self._has_unwritten.wait()
        self._has_unwritten.clear()
        changes, self.unwritten = self.unwritten, []
        group, self._next_group = self._next_group, asyncio.Event()
        return changes, group

    def set_journal_fault(self, fault: JournalFullError | None) -> None:
        effects = self.state.effects
        effects.journal_fault = fault
        if fault:
            effects.tell("journal_full", str(fault))
        else:
            effects.tell("journal_writable", "the journal can be written again")
        effects.wake(_ROOM_TOPIC)
        self.carry_out()

    def carry_out(self) -> None:
        effects = self.state.effects
        if effects.changes and self._journal:
            self.unwritten += effects.changes
            if effects.journal_fault is None:
                self._newest_group = self._next_group
                self._has_unwritten.set()
        for topic in effects.topics:
            for waiter in self._waiters.get(topic, ()):
                if not waiter.done():
                    waiter.set_result(None)
        for event in effects.events:
            level = logging.WARNING if event.kind in _ALARMS else logging.INFO
            log.log(level, "%s", event.text, extra={"event": event.kind})
            self._monitor.note(event)
        for warning in effects.warnings:
            log.warning("%s", warning)
        effects.warnings.clear()
        effects.changes.clear()
        effects.topics.clear()
        effects.events.clear()

    async def serve(self, connection: Connection) -> None:
        """Requests take effect as they come. Only one whose answer may have to wait gets a task."""
        peer, calls = Peer(ip=connection.stream.peer.host), Background()
        room = asyncio.Semaphore(MAX_CALLS - 1)
        self._connections[connection] = None
        try:
            while self.is_current:
                call = await connection.receive(Call, MAX_REQUEST_BYTES, idle=True)
                if reply := await self._take(connection, peer, call):
                    calls.start(reply).add_done_callback(lambda _: room.release())
                    await asyncio.sleep(0)  # lets it begin before the next request takes effect
                    await room.acquire()
        finally:
            del self._connections[connection]
            self.state.disconnect(peer, self._clock())
            self.carry_out()
            await calls.close()

    async def _take(
        self, connection: Connection, peer: Peer, call: Call
    ) -> Coroutine[Any, Any, None] | None:
        """Answer a call, or return the coroutine that will."""
        began = time.monotonic()
        self.state.heard(peer, self._clock())
        try:
            request = call.request(self.requests)
        except ShuffledError as error:
            await self._reply(connection, Answer.failure(error, call.number), None, began)
            return None
        if isinstance(request, Wait) and request.wait_s:
            return self._reply_on_news(connection, peer, call.number, request)
        answer = self._answer(peer, call.number, request)
        group = self._group_shown(request, answer)
        if request.frees_copies:
            return self._reply_once_freed(connection, answer, group)
        if group:
            return self._reply(connection, answer, group, began)
        await self._reply(connection, answer, None, began)
        return None

    def _answer(self, peer: Peer, number: int, request: Request[Any]) -> Answer:
        try:
            if isinstance(request, monitoring.REQUESTS):
                return Answer(number, self._monitor.answer(peer, request))
            return Answer(number, self.state.answer(peer, request, self._clock()))
        except ShuffledError as error:
            return Answer.failure(error, number)
        finally:
            self.carry_out()

    def _group_shown(self, request: Request[Any], answer: Answer) -> asyncio.Event | None:
        """Return the changes that must reach the disk first, as a crash would undo the answer."""
        group, body = self._newest_group, answer.body
        is_harmless = isinstance(body, m.Orders) and not (body.drop or body.pull)
        if group is None or group.is_set() or is_harmless or not request.shows_journal:
            return None
        return group

    async def _reply(
        self,
        connection: Connection,
        answer: Answer,
        group: asyncio.Event | None,
        began: float | None = None,
    ) -> None:
        if group is not None:
            await group.wait()
        if not self.is_current:
            connection.close()
            return
        if began is not None:
            self._monitor.latencies.add(time.monotonic() - began)
        with contextlib.suppress(LinkError):
            try:
                await connection.send(answer)
            except ShuffledError as error:
                await connection.send(Answer.failure(error, answer.number))

    async def _reply_on_news(
        self, connection: Connection, peer: Peer, number: int, request: Wait[Any]
    ) -> None:
        try:
            with self._monitor.waits.polling(peer, request) as wait:
                async with asyncio.timeout(min(request.wait_s, POLL_S)):
                    answer = self._answer(peer, number, request)
                    while isinstance(blocked := answer.body, Blocked):
                        wait.awaited = blocked.awaited
                        await self._news_on(blocked.topic)
                        answer = self._answer(peer, number, request)
        except TimeoutError:
            answer = self._answer(peer, number, replace(request, wait_s=0.0))
        await self._reply(connection, answer, self._group_shown(request, answer))

    async def _reply_once_freed(
        self, connection: Connection, answer: Answer, group: asyncio.Event | None
    ) -> None:
        """Readers go straight to the nodes, so a release counts only once those have obeyed."""
        goals = self.state.members.pending_drops()
        if group is not None:
            await group.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(RELEASE_WAIT_S):
                for member, goal in goals.items():
                    while member.live and member.drops_done < goal:
                        await self._news_on(DROPS_TOPIC)
                if goals and self.state.effects.journal_fault:
                    await self._news_on(_ROOM_TOPIC)
        await self._reply(connection, answer, None)

    async def _news_on(self, topic: Hashable) -> None:
        self.carry_out()
        waiters = self._waiters.setdefault(topic, [])
        waiters.append(waiter := asyncio.get_running_loop().create_future())
        try:
            await waiter
        finally:
            waiters.remove(waiter)
            if not waiters:
                del self._waiters[topic]
