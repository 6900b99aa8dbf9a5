"""Drives the registry's state machine with connections, a clock and the journal."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Hashable
from typing import Any

from shuffled import config
from shuffled.errors import LinkError, ShuffledError
from shuffled.registry import messages, overview
from shuffled.registry.journal import Journal
from shuffled.registry.lookout import Lookout
from shuffled.registry.model import Member, Session
from shuffled.registry.records import Change
from shuffled.registry.state import Registry
from shuffled.tasks import Background, in_thread, together
from shuffled.wire.connection import Connection
from shuffled.wire.messages import Answer, Call, Request

log = logging.getLogger("shuffled")

_REQUESTS: dict[str, type[Request[Any]]] = {
    name: kind
    for name, kind in (vars(messages) | vars(overview)).items()
    if isinstance(kind, type) and issubclass(kind, Request) and kind not in (Request, messages.Wait)
}
_LONGEST_STEP_S = 5 * config.TICK_S


class RunningClock:
    """Counts only time in which this process ran, so that its own pause ends nobody's lease."""

    def __init__(self) -> None:
        self._now = 0.0
        self._read_at = time.monotonic()

    def __call__(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        self._now += min(self._read_at - before, _LONGEST_STEP_S)
        return self._now


class RegistryService:
    def __init__(self, journal: Journal | None, lease_s: float) -> None:
        self._journal = journal
        self._clock = RunningClock()
        self.state = Registry(
            journal.read() if journal else (),
            lease_s=lease_s,
            entropy=secrets.token_bytes(14),
            now=self._clock(),
        )
        self.lookout = Lookout(self.state, self._clock)
        self._waiters: dict[Hashable, list[asyncio.Future[None]]] = {}
        self._unwritten: list[Change] = []
        self._has_unwritten = asyncio.Event()
        self._next_group = asyncio.Event()
        self._newest_group: asyncio.Event | None = None

    async def run(self) -> None:
        """Ends only if the journal fails: the registry must not go on ahead of it."""
        await together([self._keep_time(), self._write_groups()])

    async def _keep_time(self) -> None:
        while True:
            self.state.tick(self._clock())
            self.lookout.waits.forget_lapsed()
            self._carry_out()
            await asyncio.sleep(config.TICK_S)

    async def _write_groups(self) -> None:
        while self._journal:
            await self._has_unwritten.wait()
            self._has_unwritten.clear()
            changes, self._unwritten = self._unwritten, []
            group, self._next_group = self._next_group, asyncio.Event()
            await in_thread(self._journal.write, changes)
            group.set()

    def _carry_out(self) -> None:
        effects = self.state.effects
        if effects.changes and self._journal:
            self._unwritten += effects.changes
            self._newest_group = self._next_group
            self._has_unwritten.set()
        for topic in effects.topics:
            for waiter in self._waiters.get(topic, ()):
                if not waiter.done():
                    waiter.set_result(None)
        for event in effects.events:
            level = logging.WARNING if event.kind in ("node_died", "data_lost") else logging.INFO
            log.log(level, "%s", event.text, extra={"event": event.kind})
            self.lookout.note(event)
        for warning in effects.warnings:
            log.warning("%s", warning)
        effects.warnings.clear()
        effects.changes.clear()
        effects.topics.clear()
        effects.events.clear()

    def ask_for_tunnel(self, incarnation: str, ticket: bytes) -> Member:
        member = self.state.ask_for_tunnel(incarnation, ticket)
        self._carry_out()
        return member

    async def serve(self, connection: Connection) -> None:
        """Requests take effect as they come. Only one whose answer may have to wait gets a task."""
        session, calls = Session(), Background()
        room = asyncio.Semaphore(config.MAX_CALLS - 1)
        try:
            while True:
                call = await connection.receive(Call, config.MAX_REQUEST_BYTES, idle=True)
                began, outcome = time.monotonic(), self._take(session, call)
                if not isinstance(outcome, Answer):
                    reply = self._reply_on_news(connection, session, call.number, outcome)
                elif self._newest_group and not self._newest_group.is_set():
                    reply = self._reply(connection, outcome, self._newest_group, began)
                else:
                    await self._reply(connection, outcome, None, began)
                    continue
                calls.start(reply).add_done_callback(lambda _: room.release())
                await asyncio.sleep(0)  # lets it begin before the next request takes effect
                await room.acquire()
        finally:
            self.state.disconnect(session, self._clock())
            self._carry_out()
            await calls.close()

    def _take(self, session: Session, call: Call) -> Answer | messages.Wait[Any]:
        """The answer, or else the request, if that may be held back."""
        try:
            self.state.heard(session, self._clock())
            request = call.request(_REQUESTS)
            if isinstance(request, messages.Wait) and request.wait_s > 0:
                return request
            return Answer(call.number, self._answer(session, request))
        except ShuffledError as error:
            return Answer.failure(error, call.number)
        finally:
            self._carry_out()

    async def _reply_on_news(
        self, connection: Connection, session: Session, number: int, request: messages.Wait[Any]
    ) -> None:
        try:
            await self._wait_for_news(session, request)
            answer = Answer(number, self._answer(session, request))
        except ShuffledError as error:
            answer = Answer.failure(error, number)
        self._carry_out()
        await self._reply(connection, answer, self._newest_group, None)

    async def _reply(
        self,
        connection: Connection,
        answer: Answer,
        group: asyncio.Event | None,
        began: float | None,
    ) -> None:
        if group is not None:
            await group.wait()  # no answer may show what a crash would undo
        if began is not None:
            self.lookout.latencies.add(time.monotonic() - began)
        with contextlib.suppress(LinkError):
            try:
                await connection.send(answer)
            except ShuffledError as error:
                await connection.send(Answer.failure(error, answer.number))

    def _answer(self, session: Session, request: Request[Any]) -> object:
        if isinstance(request, overview.Survey):
            return self.lookout.overview()
        if isinstance(request, overview.Retried):
            self.lookout.retries[request.cause] += request.count
            return None
        return self.state.answer(session, request, self._clock())

    async def _wait_for_news(self, session: Session, request: messages.Wait[Any]) -> None:
        with contextlib.suppress(TimeoutError), self.lookout.waits.polling(session, request):
            async with asyncio.timeout(min(request.wait_s, config.POLL_S)):
                while (topic := self.state.blocked_on(session, request, self._clock())) is not None:
                    waiters = self._waiters.setdefault(topic, [])
                    waiters.append(waiter := asyncio.get_running_loop().create_future())
                    self._carry_out()
                    try:
                        await waiter
                    finally:
                        waiters.remove(waiter)
                        if not waiters:
                            del self._waiters[topic]
