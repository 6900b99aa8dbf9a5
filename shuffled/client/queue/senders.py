"""The senders of one session, under whose tickets the registry makes each change once."""

import asyncio
import contextlib
import secrets
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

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
        self._turns = weakref.WeakValueDictionary[bytes, asyncio.Semaphore]()  # by queue

    def turns(self, queue: bytes) -> asyncio.Semaphore:
        """These bound the puts that wait at the registry, and that have values on the nodes."""
        return self._turns.get(queue) or self._turns.setdefault(queue, asyncio.Semaphore(MAX_PUTS))

    @contextlib.contextmanager
    def lend(self) -> Iterator[Sender]:
        sender = self._idle.pop() if self._idle else Sender()
        try:
            yield sender
        finally:
            self._idle.append(sender)


_of_session = weakref.WeakKeyDictionary[Session, Senders]()


def senders_of(session: Session) -> Senders:
    if session not in _of_session:
        _of_session[session] = Senders()
    return _of_session[session]
