"""Who waits for what. No I/O.

A long wait reaches the registry as one short poll after another, which are joined again here.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shuffled.protocol import registry as m
from shuffled.protocol.codec import replace
from shuffled.registry.model import Peer

BETWEEN_POLLS_S = 2.0  # of one wait; longer than MAX_BACKOFF_S


_Key = tuple[Peer, m.Wait[Any]]


@dataclass
class _Wait:
    since: float
    polls: int = 0  # that are open now
    lapses_at: float = 0.0  # unless another has begun by then


class Waits:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._all: dict[_Key, _Wait] = {}  # oldest first

    @contextlib.contextmanager
    def polling(self, peer: Peer, request: m.Wait[Any]) -> Iterator[None]:
        """A poll that ends in a `TimeoutError` is expected to be followed by another."""
        if isinstance(request, m.TakeOrders):  # every node does, all the time
            yield
            return
        key = peer, replace(request, wait_s=0.0)
        wait = self._all.setdefault(key, _Wait(self._clock()))
        wait.polls, wait.lapses_at = wait.polls + 1, 0.0
        try:
            yield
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

    def current(self) -> list[tuple[Peer, m.Wait[Any], float]]:
        """Each with its age in seconds, oldest first."""
        now = self._clock()
        return [(*key, now - wait.since) for key, wait in self._all.items()]
