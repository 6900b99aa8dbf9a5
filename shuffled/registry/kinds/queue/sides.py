"""Who produces for a queue, who trains on it, and who waits for whom. No I/O."""

from collections import OrderedDict
from dataclasses import dataclass, field

from shuffled.base.deadline import POLL_S
from shuffled.base.errors import ConflictError
from shuffled.base.units import format_age
from shuffled.base.wording import counted
from shuffled.protocol.kinds.queue import Share
from shuffled.protocol.registry import Backlog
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


@dataclass
class Ranks:
    """These are the loaders that take the same steps at present, as far as they have asked."""

    batch_size: int = 0
    world_size: int = 0
    loaders: dict[int, int] = field(default_factory=dict)  # by rank
    served: int = 0  # Some rank may have had the steps before this position, and another not yet.

    def has(self, share: Share, loader: int) -> bool:
        return self.loaders.get(share.rank) == loader

    def has_place_for(self, share: Share) -> bool:
        return self._lacks_rank(share) and share.batch_size == self.batch_size

    def _lacks_rank(self, share: Share) -> bool:
        return share.world_size == self.world_size and share.rank not in self.loaders

    def check_batch_size(self, share: Share, label: str) -> None:
        """Call this for a loader that has had a step, and so is no sign of a resume."""
        if self._lacks_rank(share) and share.batch_size != self.batch_size:
            raise ConflictError(
                f"rank {share.rank} reads {label} with batch_size={share.batch_size} and rank "
                f"{min(self.loaders)} with {self.batch_size}, so they would repeat and skip items: "
                "give all ranks the same batch_size"
            )

    def serve(self, end: int) -> None:
        if self.world_size > 1:
            self.served = max(self.served, end)


def summarize(backlog: Backlog, lost: int) -> str:
    notes = {
        f"{backlog.unread} of {backlog.capacity} unread, {backlog.uncommitted} uncommitted": True,
        f"{lost} lost": lost,
        "finished": backlog.is_finished,
        f"{counted(backlog.waiting_producers, 'producer')} waiting": backlog.waiting_producers,
        f"{counted(backlog.waiting_trainers, 'trainer')} waiting": backlog.waiting_trainers,
    }
    return ", ".join(note for note, applies in notes.items() if applies)
