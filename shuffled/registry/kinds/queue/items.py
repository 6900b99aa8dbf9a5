"""The items that a queue holds, in their order, and their records in the journal. No I/O."""

import bisect
import operator
from collections import Counter
from collections.abc import Iterable, Sequence

from shuffled.protocol.codec import astuple
from shuffled.protocol.kinds.queue import Item
from shuffled.registry.effects import Effects
from shuffled.registry.kinds.queue.records import ItemsRecord

HOLE = -1  # This stands for the output of an item that was given up, but keeps its place in a step.

_position = operator.attrgetter("position")


class Items:
    """This class keeps the list of items, and finds them by their position, key and output."""

    def __init__(self, queue: bytes, effects: Effects) -> None:
        self.all: list[Item] = []
        self.by_key: dict[bytes, Item] = {}
        self.in_output = Counter[int]()
        self.emptied: list[int] = []  # outputs that have lost their last item
        self._queue = queue
        self._effects = effects
        self._starts: list[int] = []  # the numbers of the records

    def index(self, position: int) -> int:
        """Count the items before a position."""
        return bisect.bisect_left(self.all, position, key=_position)

    def append(self, items: list[Item]) -> None:
        self._extend(items[0].position, items)
        self._save(items[0].position, items)

    def restore(self, record: ItemsRecord) -> None:
        self._extend(record.number, [Item(*fields) for fields in record.items])

    def _extend(self, start: int, items: list[Item]) -> None:
        self._starts.append(start)
        self.all += items
        self._enter(items)

    def replace(self, items: Sequence[Item]) -> None:
        """Put each of these in the place of the item at its position."""
        for item in items:
            index = self.index(item.position)
            self._leave([self.all[index]])
            self._enter([item])
            self.all[index] = item
        self._rewrite(items)

    def remove(self, items: Sequence[Item]) -> None:
        """Remove some items, which must be in their order."""
        if not items:
            return
        start, stop = self.index(items[0].position), self.index(items[-1].position) + 1
        gone = set(map(_position, items))
        self.all[start:stop] = [item for item in self.all[start:stop] if item.position not in gone]
        self._leave(items)
        self._rewrite(items)

    def _enter(self, items: Sequence[Item]) -> None:
        self.in_output.update([item.output for item in items])
        self.by_key.update({item.key: item for item in items if item.key is not None})

    def _leave(self, items: Iterable[Item]) -> None:
        in_output = self.in_output
        for item in items:
            if item.key is not None:
                del self.by_key[item.key]
            in_output[item.output] -= 1
            if not in_output[item.output]:
                del in_output[item.output]
                self.emptied.append(item.output)

    def _rewrite(self, changed: Sequence[Item]) -> None:
        """Write the records again that had these items, and delete those that are now empty."""
        starts = self._starts
        records = sorted({bisect.bisect_right(starts, item.position) - 1 for item in changed})
        empty = set()
        for record in records:
            start = starts[record]
            stop = self.index(starts[record + 1]) if record + 1 < len(starts) else None
            if left := self.all[self.index(start) : stop]:
                self._save(start, left)
            else:
                self._effects.delete(ItemsRecord(self._queue, start, []))
                empty.add(start)
        if empty:
            touched = slice(records[0], records[-1] + 1)
            starts[touched] = [start for start in starts[touched] if start not in empty]

    def _save(self, start: int, items: list[Item]) -> None:
        self._effects.save(ItemsRecord(self._queue, start, list(map(astuple, items))))
