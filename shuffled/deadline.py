"""The one policy for waiting: a deadline that progress renews, backoff, and reports to the log."""

import asyncio
import logging
import random
import time

from shuffled import config
from shuffled.errors import CorruptionError, ShuffledError, UnreachableError

log = logging.getLogger("shuffled")

# Its own generator, because jitter must neither use up nor follow the host program's seed.
_jitter = random.SystemRandom()


def backoff_s(failures: int) -> float:
    ceiling_s = min(config.FIRST_BACKOFF_S * 2.0 ** min(failures, 32), config.MAX_BACKOFF_S)
    return _jitter.uniform(ceiling_s / 2, ceiling_s)


class Deadline:
    """Ends `timeout_s` after an operation's last progress. `doing` names it: "reading x"."""

    def __init__(self, timeout_s: float, doing: str) -> None:
        self.timeout_s = timeout_s
        self.doing = doing
        self._failures = 0
        self._progress_at = time.monotonic()
        self._report_at = self._progress_at + min(config.FIRST_REPORT_S, timeout_s / 2)

    def progress(self, ago_s: float = 0.0) -> None:
        self._progress_at = max(self._progress_at, time.monotonic() - ago_s)
        self._failures = 0

    @property
    def remaining_s(self) -> float:
        return max(0.0, self._progress_at + self.timeout_s - time.monotonic())

    @property
    def expired(self) -> bool:
        return self.remaining_s == 0

    @property
    def poll_s(self) -> float:
        """How long to wait before looking up to report or to give up."""
        return max(0.0, min(self.remaining_s, config.POLL_S, self._report_at - time.monotonic()))

    @property
    def patience_s(self) -> float:
        """How long a node may be silent. It doubles with each failure, so slow ones get through."""
        return self.allow_s(config.FIRST_PATIENCE_S * 2.0 ** min(self._failures, 8))

    def allow_s(self, wanted_s: float = config.MAX_PATIENCE_S) -> float:
        """Cut the time that a peer gets for an answer to what this deadline has left."""
        return min(wanted_s, config.MAX_PATIENCE_S, max(self.remaining_s, config.MIN_PATIENCE_S))

    @property
    def report_due(self) -> bool:
        return time.monotonic() >= self._report_at

    def report(self, state: object) -> None:
        """Say what the wait is for, unless that was said a moment ago."""
        if self.report_due:
            self._report_at = time.monotonic() + config.REPORT_EVERY_S
            log.warning("still %s: %s", self.doing, state)

    def summary(self, state: object) -> str:
        return f"gave up {self.doing} after {self.timeout_s:g} s without progress: {state}"

    def survive(self, failure: ShuffledError) -> None:
        """Report a failure that may pass, or raise its public form if time is up."""
        if self.expired:
            kind = CorruptionError if isinstance(failure, CorruptionError) else UnreachableError
            raise kind(self.summary(failure)) from failure
        self.report(failure)

    async def back_off(self, failure: ShuffledError) -> None:
        self.survive(failure)
        await asyncio.sleep(min(backoff_s(self._failures), self.remaining_s))
        self._failures += 1
