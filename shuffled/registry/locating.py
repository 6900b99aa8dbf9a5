"""What readers are told of where a collection is, and of what it has lost. No I/O."""

from shuffled.protocol.common import Located
from shuffled.registry.members import Members
from shuffled.registry.model import Collection, Output


class Locating:
    """This class decides which outputs count as lost, and builds the answers that say so."""

    def __init__(self, members: Members) -> None:
        self._members = members

    def is_gone(self, output: Output) -> bool:
        return not output.copies and not self._members.recovering

    def lost(self, collection: Collection, now: float) -> list[Output]:
        """Return the outputs that have no copy, but for those that their writer will send again."""
        outputs = (collection.outputs[number] for number in sorted(collection.without_copy))
        return [each for each in outputs if self.is_gone(each) and each.writer_waits_until <= now]

    def collection(self, collection: Collection, known_version: int, now: float) -> Located:
        lost = self.lost(collection, now)
        is_news = collection.complete and collection.table_version != known_version
        return Located(
            written=len(collection.outputs),
            idle_s=now - collection.progress_at,
            lost=[output.record.number for output in lost],
            loss=lost[0].loss if lost else "",
            table=collection.table() if is_news else None,
        )

    def alone(self, output: Output) -> Located:
        """Locate one output as if it were the whole of its collection."""
        lost = [0] if self.is_gone(output) else []
        return Located(1, 0.0, lost, output.loss, output.collection.table(output.record.number))
