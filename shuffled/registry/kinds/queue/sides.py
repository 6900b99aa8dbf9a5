"""Who produces for a queue, who trains on it, and who waits for whom. No I/O."""

from collections import OrderedDict

from shuffled.base.deadline import POLL_S
from shuffled.base.units import format_age
from shuffled.registry.model import Peer
from shuffled.registry.waits import BETWEEN_POLLS_S


class Side:
    """A side is the producers or the trainers of a queue. The journal knows nothing of it."""

    def __init__(self, role: str, deed: str, now: float) -> None:
        self.role = role
        self.progress_at = now
        self._deed = deed
        self._last = ""
        self._waiting = OrderedDict[Peer, float]()  # and until when, unless they ask again

    def note_progress(self, who: str, now: float) -> None:
        self._last, self.progress_at = who, now

    def describe(self, now: float, is_restored: bool) -> str:
        if not self._last:
            return f"none has {self._deed}" + " since the registry's restart" * is_restored
        age = format_age(now - self.progress_at)
        return f"the last to have {self._deed} was {self._last}, {age} ago"

    def begin_wait(self, peer: Peer, wait_s: float, now: float) -> None:
        waiting = self._waiting
        waiting[peer] = now + min(wait_s, POLL_S) + BETWEEN_POLLS_S
        waiting.move_to_end(peer)
        while next(iter(waiting.values())) < now:
            waiting.popitem(last=False)

    def end_wait(self, peer: Peer) -> None:
        self._waiting.pop(peer, None)

    def count_waiting(self, now: float) -> int:
        waits = self._waiting.items()
        return sum(now < until and peer.namespace is not None for peer, until in waits)
