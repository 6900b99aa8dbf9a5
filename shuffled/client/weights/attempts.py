"""The attempt of a publisher that was given none."""

import contextlib
import os
import secrets
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from shuffled.client.core.reference import Reference
from shuffled.client.core.session import Connector
from shuffled.protocol.kinds.weights import WeightsSpec

MAX_SERIES = 1024  # for which a client remembers its attempt


@dataclass
class _Attempt:
    """This is one process's attempt at one series."""

    name: str = field(default_factory=lambda: f"pid {os.getpid()} {secrets.token_hex(8)}")
    pid: int = field(default_factory=os.getpid)
    highest: int = -1  # of the numbers that it has published


_latest = weakref.WeakKeyDictionary[Connector, OrderedDict[bytes, _Attempt]]()


class OwnAttempt:
    """This class gives a handle the attempt with which it publishes alone.

    A program may open the series anew for each step, or use several handles in turn. So a new
    handle joins its client's attempt if it goes on from there, and begins another if it goes back.
    A copy of the handle in another process is another publisher.
    """

    def __init__(self, reference: Reference[WeightsSpec]) -> None:
        self._reference = reference
        self._attempt: _Attempt | None = None

    @contextlib.contextmanager
    def publishing(self, number: int) -> Iterator[str]:
        """Give the attempt's name to a block that publishes this number."""
        if (attempt := self._attempt) is None or attempt.pid != os.getpid():
            attempt = self._attempt = self._join(number)
        yield attempt.name
        attempt.highest = max(attempt.highest, number)

    def _join(self, number: int) -> _Attempt:
        by_series = _latest.setdefault(self._reference.connector, OrderedDict())
        attempt = by_series.pop(self._reference.id, None)
        if attempt is None or attempt.pid != os.getpid() or number <= attempt.highest:
            attempt = _Attempt()
        by_series[self._reference.id] = attempt
        if len(by_series) > MAX_SERIES:
            by_series.popitem(last=False)
        return attempt
