"""The notes that clients leave for each other, within a bound and only in memory. No I/O."""

from collections import OrderedDict

from shuffled.base.units import MIB
from shuffled.protocol.kinds.dataset import Recall, Remember
from shuffled.registry.handlers import handler
from shuffled.registry.model import Peer

MAX_MEMO_BYTES = 64 * MIB
_ENTRY_BYTES = 300  # Python needs about so much for a note beside its key and its text.


class Memo:
    """This keeps notes by namespace and key, and forgets those that were used longest ago."""

    def __init__(self) -> None:
        self._notes = OrderedDict[tuple[str, bytes], bytes]()
        self._size_bytes = 0

    @handler
    def _recall(self, request: Recall, peer: Peer, now: float) -> list[bytes | None]:
        return [self._use((request.namespace, key)) for key in request.keys]

    @handler
    def _remember(self, request: Remember, peer: Peer, now: float) -> list[bytes]:
        kept = []
        for name, note in request.notes:
            if (first := self._use(key := (request.namespace, name))) is not None:
                self._size_bytes -= _size(key, first)
            self._notes[key] = first if request.keeps_first and first is not None else note
            self._size_bytes += _size(key, self._notes[key])
            kept += [self._notes[key]] * request.keeps_first
        while self._size_bytes > MAX_MEMO_BYTES:
            self._size_bytes -= _size(*self._notes.popitem(last=False))
        return kept

    def _use(self, key: tuple[str, bytes]) -> bytes | None:
        if key in self._notes:
            self._notes.move_to_end(key)
        return self._notes.get(key)


def _size(key: tuple[str, bytes], note: bytes) -> int:
    return _ENTRY_BYTES + len(key[0]) + len(key[1]) + len(note)
