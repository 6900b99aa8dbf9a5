"""What readers are told of where a collection is, and of what it has lost. No I/O."""

from shuffled.protocol import registry as m
from shuffled.protocol.registry import MIN_BROADCAST_BYTES
from shuffled.registry import claims
from shuffled.registry.members import Members
from shuffled.registry.model import Collection, Output


class Locating:
    def __init__(self, members: Members) -> None:
        self._members = members

    def is_gone(self, output: Output) -> bool:
        return not output.copies and not self._members.recovering

    def lost(self, collection: Collection, now: float) -> list[Output]:
        """Readers need not hear of a loss that the writer will repair."""
        outputs = (collection.outputs[number] for number in sorted(collection.without_copy))
        return [each for each in outputs if self.is_gone(each) and each.attended_until <= now]

    def lost_numbers(self, collection: Collection, now: float) -> list[int]:
        return [output.record.number for output in self.lost(collection, now)]

    def to_load(self, collection: Collection, now: float) -> tuple[list[int], int]:
        """The outputs that may be free to claim, and how many are missing in all."""
        lost = self.lost_numbers(collection, now)
        unwritten = collection.record.spec.outputs - len(collection.outputs)
        return [*lost, *claims.unwritten(collection)], len(lost) + unwritten

    def collection(self, collection: Collection, known_version: int, now: float) -> m.Located:
        lost = self.lost(collection, now)
        is_news = collection.complete and collection.table_version != known_version
        return m.Located(
            written=len(collection.outputs),
            idle_s=now - collection.progress_at,
            lost=[output.record.number for output in lost],
            loss=lost[0].loss if lost else "",
            table=collection.table() if is_news else None,
        )

    def alone(self, output: Output) -> m.Located:
        """As if it were the whole of its collection."""
        lost = [0] if self.is_gone(output) else []
        return m.Located(1, 0.0, lost, output.loss, output.collection.table(output.record.number))

    def small_block(self, collection: Collection) -> m.SmallBlock | None:
        if collection.record.spec.kind != "block" or not (output := collection.outputs.get(0)):
            return None
        record, version = output.record, collection.record.version
        if record.size_bytes >= MIN_BROADCAST_BYTES or not output.has_live_copy:
            return None
        places = [m.Place(member.info, id) for member, id in output.copies.items() if member.live]
        meta = next(iter(collection.metas))
        return m.SmallBlock(
            version, record.size_bytes, record.footer_bytes, meta, places, record.collection
        )

    def pull(self, output: Output, source: str | None, base: m.Base | None) -> m.Pull:
        record, located = output.record, self.alone(output)
        return m.Pull(record.collection, record.number, record.digest, located, source, base)
