"""Who waits for what. No I/O.

A long wait reaches the registry as one short poll after another, which are joined again here.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shuffled.protocol.codec import replace
from shuffled.protocol.common import Wait
from shuffled.registry.model import Peer

BETWEEN_POLLS_S = 2.0  # of one wait; longer than MAX_BACKOFF_S


_Key = tuple[Peer, Wait[Any]]


@dataclass
class OpenWait:
    """This is one peer's wait for one thing, over all of its polls."""

    peer: Peer
    since: float
    awaited: Callable[[], str] | None = None  # says what for, once the request has had to wait
    polls: int = 0  # that are open now
    lapses_at: float = 0.0  # unless another has begun by then


class Waits:
    """This class keeps the waits that are going on, for the status page and the metrics."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._all: dict[_Key, OpenWait] = {}  # oldest first

    @contextlib.contextmanager
    def polling(self, peer: Peer, request: Wait[Any]) -> Iterator[OpenWait]:
        """A poll that ends in a `TimeoutError` is expected to be followed by another."""
        key = peer, replace(request, wait_s=0.0)
        wait = self._all.setdefault(key, OpenWait(peer, self._clock()))
        wait.polls, wait.lapses_at = wait.polls + 1, 0.0
        try:
            yield wait
        except TimeoutError:
            wait.lapses_at = self._clock() + BETWEEN_POLLS_S
            raise
        finally:
            wait.polls -= 1
            if not (wait.polls or wait.lapses_at):
                del self._all[key]

    def forget_lapsed(self) -> None:
        now = self._clock()
        for key in [key for key, w in self._all.items() if not w.polls and w.lapses_at <= now]:
            del self._all[key]

    def current(self) -> list[tuple[Peer, Callable[[], str], float]]:
        """Return who waits, a function that says for what, and for how many seconds so far."""
        now, waits = self._clock(), self._all.values()
        return [(wait.peer, wait.awaited, now - wait.since) for wait in waits if wait.awaited]
