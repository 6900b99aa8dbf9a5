"""The one policy for waiting: a deadline that progress renews, backoff, and reports to the log."""

import logging
import random
import time

from shuffled.base.errors import CorruptionError, DeadlineError, ShuffledError, UnreachableError

log = logging.getLogger("shuffled")

DEFAULT_TIMEOUT_S = 300.0
MIN_PEER_TIMEOUT_S = 2.0  # A peer gets this long to answer, however short the timeout is.
FIRST_PEER_TIMEOUT_S = 2.5  # A peer may be silent this long, which doubles with each failure.
MAX_PEER_TIMEOUT_S = 30.0
FIRST_BACKOFF_S = 0.02
MAX_BACKOFF_S = 1.0
POLL_S = 5.0  # The registry holds back an answer for at most this long.
FIRST_REPORT_S = 5.0  # A wait is first logged after this long.
REPORT_EVERY_S = 30.0
DISCARD_S = 0.5  # A clean-up gets this long if it would also happen by itself later.
TICK_S = 0.1  # What gives no signal is polled at this interval.


# Jitter has its own generator, since it must neither use up nor follow the host program's seed.
_jitter = random.SystemRandom()


def backoff_s(failures: int) -> float:
    ceiling_s = min(FIRST_BACKOFF_S * 2.0 ** min(failures, 32), MAX_BACKOFF_S)
    return _jitter.uniform(ceiling_s / 2, ceiling_s)


class Deadline:
    """A deadline ends a wait once its operation has made no progress for `timeout_s`.

    It also paces the retries, and reports a long wait to the log. `doing` names the operation in
    messages, as in "reading x".
    """

    def __init__(self, timeout_s: float, doing: str) -> None:
        self.timeout_s = timeout_s
        self.doing = doing
        self._failures = 0
        self._progress_at = time.monotonic()
        self._report_at = self._progress_at + min(FIRST_REPORT_S, timeout_s / 2)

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
        """The caller may wait this long before it has to report or to give up."""
        return max(0.0, min(self.remaining_s, POLL_S, self._report_at - time.monotonic()))

    @property
    def peer_timeout_s(self) -> float:
        """A node may be silent this long. Each failure doubles it, so slow nodes get through."""
        return self.allow_s(FIRST_PEER_TIMEOUT_S * 2.0 ** min(self._failures, 8))

    def allow_s(self, wanted_s: float = MAX_PEER_TIMEOUT_S) -> float:
        """Cut the time that a peer gets for an answer to what this deadline has left."""
        return min(wanted_s, MAX_PEER_TIMEOUT_S, max(self.remaining_s, MIN_PEER_TIMEOUT_S))

    @property
    def report_due(self) -> bool:
        return time.monotonic() >= self._report_at

    def report(self, state: object) -> None:
        """Say what the wait is for, unless that was said a moment ago."""
        if self.report_due:
            self._report_at = time.monotonic() + REPORT_EVERY_S
            log.warning("still %s: %s", self.doing, state)

    def summary(self, state: object) -> str:
        return f"gave up {self.doing} after {self.timeout_s:g} s without progress: {state}"

    def check(self, state: object, advice: str = "") -> None:
        """Raise `DeadlineError` if time is up, and else report what the wait is for."""
        if self.expired:
            raise DeadlineError(self.summary(state) + (advice and f"; {advice}"))
        self.report(state)

    def survive(self, failure: ShuffledError) -> None:
        """Report a failure that may pass, or raise its public form if time is up."""
        if self.expired:
            kind = CorruptionError if isinstance(failure, CorruptionError) else UnreachableError
            raise kind(self.summary(failure)) from failure
        self.report(failure)

    async def back_off(self, failure: ShuffledError) -> None:
        import asyncio  # The file command uses deadlines too, and starts faster without this.

        self.survive(failure)
        await asyncio.sleep(min(backoff_s(self._failures), self.remaining_s))
        self._failures += 1
