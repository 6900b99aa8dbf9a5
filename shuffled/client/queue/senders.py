"""The senders of one session, under whose tickets the registry makes each change once."""

import asyncio
import contextlib
import secrets
import weakref
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from shuffled.base.deadline import Deadline
from shuffled.client.core.session import Session
from shuffled.protocol.kinds.queue import Ticket

MAX_PUTS = 16  # that one client has under way for one queue; further ones wait their turn


@dataclass
class Sender:
    """A sender has one change under way at a time."""

    id: int = field(default_factory=lambda: secrets.randbits(63))
    sequence: int = 0

    def next_ticket(self) -> Ticket:
        self.sequence += 1
        return Ticket(self.id, self.sequence)


class Senders:
    """This class lends senders, so that a queue has few of each client to remember."""

    def __init__(self) -> None:
        self._idle: list[Sender] = []
        self._lines = weakref.WeakValueDictionary[bytes, _Line]()  # by queue

    @contextlib.asynccontextmanager
    async def lend(self, queue: bytes | None, deadline: Deadline) -> AsyncIterator[Sender]:
        """Lend a sender. With `queue`, wait for a turn among the puts to it."""
        line = None if queue is None else self._lines.setdefault(queue, _Line())
        if line:
            await line.enter(deadline)
        sender = self._idle.pop() if self._idle else Sender()
        try:
            yield sender
            if line:
                line.passed += 1
        finally:
            self._idle.append(sender)
            if line:
                line.turns.release()


class _Line:
    """This bounds the puts that wait at the registry, where they would crowd out other calls."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(MAX_PUTS)
        self.passed = 0

    async def enter(self, deadline: Deadline) -> None:
        while self.turns.locked():
            passed = self.passed
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline.remaining_s):
                    await self.turns.acquire()
                    if self.passed > passed:
                        deadline.progress()
                    return
            if self.passed > passed:
                deadline.progress()
            deadline.check(f"{MAX_PUTS} other puts of this client wait for room in it")
        await self.turns.acquire()


_of_session = weakref.WeakKeyDictionary[Session, Senders]()


def senders_of(session: Session) -> Senders:
    if session not in _of_session:
        _of_session[session] = Senders()
    return _of_session[session]
