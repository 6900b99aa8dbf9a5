"""A queue in the registry: how items come in, are handed out, and go. No I/O."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence

from shuffled.base.errors import AbortedError, ConflictError, ProtocolError
from shuffled.base.wording import counted
from shuffled.protocol.codec import replace
from shuffled.protocol.common import LocationTable, Spec
from shuffled.protocol.kinds import queue as m
from shuffled.protocol.kinds.queue import MAX_ITEMS, Item
from shuffled.protocol.registry import Backlog, Destination, Entry
from shuffled.registry.effects import Effects
from shuffled.registry.kinds.queue.history import KeyHistory, Receipts
from shuffled.registry.kinds.queue.items import HOLE, Items
from shuffled.registry.kinds.queue.records import (
    ItemsRecord,
    KeysRecord,
    MarksRecord,
    QueueRecord,
    ReceiptRecord,
)
from shuffled.registry.kinds.queue.sides import Ranks, Side, summarize
from shuffled.registry.model import Collection, IsGone, Output
from shuffled.registry.records import CollectionRecord, ItemRecord, OutputRecord

OFFER_S = 60.0  # for which an output waits for its silent producer to offer the rest of its items
_MOST_REASONS = 8


class QueueState(Collection):
    """This collection is a queue. Its producers choose the numbers of its outputs at random."""

    spec_type = m.QueueSpec
    record_type = QueueRecord
    record: QueueRecord
    default_ttl_s = math.inf  # A job may resume at any time, and would take a new queue for this.
    frees_outputs = True

    def __init__(
        self, record: CollectionRecord, parent: Collection | None, effects: Effects, now: float
    ) -> None:
        super().__init__(record, parent, effects, now)
        self.items = Items(record.id, effects)
        self.receipts = Receipts(record.id, effects)
        self.marks = MarksRecord(record.id, 0)
        self.producers = Side("producer", "put an item", now)
        self.trainers = Side("trainer", "taken a step", now)
        self._keys = KeyHistory(record.id, effects)
        self.room = self, "room"  # the topic of the producers that wait
        self._offered = OrderedDict[int, float]()  # outputs, and when their producers last asked
        self._waiting_offers: dict[int, m.Offer] = {}  # by output
        # No unread item has a version outside these, which spares most discards a search.
        self._lowest, self._highest = -math.inf, math.inf
        self._ranks = Ranks()

    @property
    def capacity(self) -> int:
        return self.record.capacity or m.DEFAULT_CAPACITY

    @property
    def first_unread(self) -> int:
        return self.items.index(self.marks.handed)

    @property
    def unread(self) -> int:
        return len(self.items.all) - self.first_unread

    def _mark(self, **changes: int) -> None:
        self.marks = replace(self.marks, **changes)
        self.effects.save(self.marks)
        self.wake_all()

    def wake_all(self) -> None:
        self.effects.wake(self)
        self.effects.wake(self.room)

    # Aborting.

    def abort_handles(self, reason: str) -> None:
        reasons = (*self.record.reasons[1 - _MOST_REASONS :], reason)
        self.update(aborts=self.record.aborts + 1, reasons=reasons)
        self.wake_all()

    def check_access(self, aborts: int) -> None:
        if (since := self.record.aborts - aborts) > 0:
            reason = self.record.reasons[-since:][0]
            raise AbortedError(f"{self} was aborted: {reason}; to resume, open it again")

    # Producing.

    def lacks(self, destination: Destination) -> bool:
        """A replica or a repeat may come after its output was freed, and must not bring it back."""
        if destination.output in self.outputs or not destination.attachment:
            return False
        return self.receipts.find(m.ticket_in(destination.attachment)) is None

    def acknowledge(self, destination: Destination, is_gone: IsGone, now: float) -> bytes:
        """Items that need replicas wait for them, or they could end with their producer's host."""
        if not destination.attachment:
            return b""
        offer = m.offer_in(destination.attachment)
        can_come_in = self.replicas == 1 and offer.access.aborts >= self.record.aborts
        return self.enqueue(offer, is_gone, now, can_come_in and not self.effects.journal_fault)

    def enqueue(self, offer: m.Offer, is_gone: IsGone, now: float, can_come_in: bool) -> bytes:
        """Take as many items of an offer as there is room for, and return the receipt."""
        output = self.outputs.get(offer.output)
        if (receipt := self.receipts.find(offer.ticket)) is None:
            receipt = b""
            if can_come_in and output and output.has_live_copy:
                receipt = self._admit(offer, is_gone, now)
        if len(receipt) == len(offer.items):
            self.end_offer(offer.output)
        elif output:
            self._offered[offer.output] = now
            self._offered.move_to_end(offer.output)
            self._waiting_offers[offer.output] = offer
        return receipt

    def _admit(self, offer: m.Offer, is_gone: IsGone, now: float) -> bytes:
        items, receipt, keys = self.items, bytearray(), set[bytes | None]()
        added, restored = list[Item](), list[Item]()
        room = min(self.capacity - self.unread, MAX_ITEMS - len(items.all))
        end = max(self.marks.handed, items.all[-1].position + 1 if items.all else 0)
        for new in offer.items:
            key = new.key
            if key is not None and (key in keys or key in self._keys):
                receipt.append(0)
            elif key is not None and (old := items.by_key.get(key)):
                if is_lost := is_gone(output := self.outputs[old.output]):
                    restored.append(new.at(old.position, offer.output, offer.version))
                elif not output.has_live_copy:
                    break  # It is not yet known whether the item is lost.
                receipt.append(is_lost)
            elif len(added) < room and not self.record.is_finished:
                added.append(new.at(end + len(added), offer.output, offer.version))
                receipt.append(1)
            else:
                break
            keys.add(key)
        if receipt:
            self.effects.check_room()
            self.receipts.add(offer.ticket, bytes(receipt))
            self.producers.note_progress(offer.producer, now)
        if restored:
            items.replace(restored)
        if added:
            items.append(added)
        if offer.version is not None:
            self._lowest = min(self._lowest, offer.version)
            self._highest = max(self._highest, offer.version)
        if added or restored:
            self.effects.wake(self)
        return bytes(receipt)

    def end_offer(self, output: int) -> None:
        self._offered.pop(output, None)
        self._waiting_offers.pop(output, None)
        if output not in self.items.in_output:
            self.items.emptied.append(output)

    def is_missing(self, key: bytes, is_gone: IsGone) -> bool:
        if item := self.items.by_key.get(key):
            return is_gone(self.outputs[item.output])
        return key not in self._keys

    # Reading.

    def enter(self, request: m.TakeStep) -> None:
        """Note which loaders take steps together, so that giving up items cannot set them apart."""
        share = request.share
        if self._ranks.has(share, request.loader):
            return
        if share.world_size > 1 and request.recuts not in (None, self.marks.recuts):
            raise ConflictError(
                f"lost items of {self} were given up between the steps of other loaders, so the "
                "ranks may no longer agree on their steps: load a checkpoint on all ranks"
            )
        if request.recuts is not None:
            self._ranks.check_batch_size(share, str(self))
        if not self._ranks.has_place_for(share):
            if request.recuts is None and self.items.in_output[HOLE]:
                self._remove_handed([item for item in self.items.all if item.output == HOLE])
            self._ranks = Ranks(share.batch_size, share.world_size)
        self._ranks.loaders[share.rank] = request.loader
        self._ranks.serve(request.position)

    def hand_out(self, end: int, trainer: str, now: float) -> None:
        if end > self.marks.handed:
            self.effects.check_room()
            self._mark(handed=end)
        self._ranks.serve(end)
        self.trainers.note_progress(trainer, now)

    def lost_among(self, items: Sequence[Item], is_gone: IsGone) -> list[Item]:
        gone, outputs = self.without_copy, self.outputs
        return [e for e in items if e.output in gone and is_gone(outputs[e.output])] if gone else []

    def is_readable(self, items: Sequence[Item]) -> bool:
        numbers = {item.output for item in items} - {HOLE}
        return all(self.outputs[number].has_live_copy for number in numbers)

    # Freeing.

    def commit(self, position: int) -> None:
        if position > self.marks.committed:
            freed = self.items.all[: self.items.index(position)]
            self._mark(committed=position)
            self._keys.add(item.key for item in freed if item.key is not None)
            self.items.remove(freed)

    def discard(self, request: m.DiscardItems, is_gone: IsGone) -> int:
        items, handed = self.items, self.marks.handed
        stale = self._find_stale(request.before, request.after)
        lost = self.lost_among(items.all, is_gone) if request.lost else []
        waiting = 0 if request.after is None else self._drop_waiting(request.after, is_gone)
        if not (dropped := sorted({*stale, *lost}, key=lambda item: item.position)):
            return waiting
        self.effects.check_room()
        items.remove([item for item in dropped if item.position >= handed])
        # A rank that lags must get the same step as the others did, but for what is lost.
        served = self._ranks.served
        holes = [item.position for item in lost if item.position < served]
        items.replace([Item(position, HOLE, 0, 0, 0, None, None) for position in holes])
        self._remove_handed([item for item in lost if served <= item.position < handed])
        self.wake_all()
        return len(dropped) + waiting

    def _find_stale(self, before: int | None, after: int | None) -> list[Item]:
        least, most = -math.inf if before is None else before, math.inf if after is None else after
        if least <= self._lowest and self._highest <= most:
            return []
        unread = self.items.all[self.first_unread :]
        versions = {item.version for item in unread if item.version is not None}
        self._lowest, self._highest = (
            min(versions, default=math.inf),
            max(versions, default=-math.inf),
        )
        stale = {version for version in versions if not least <= version <= most}
        return [item for item in unread if item.version in stale] if stale else []

    def _drop_waiting(self, after: int, is_gone: IsGone) -> int:
        """While a trainer is down, its queue fills, and more abandoned items wait for room.

        Their puts count as done just before the discard, or they would be the next step.
        """
        count = 0
        for offer in self._waiting_offers.values():
            is_abandoned = offer.version is not None and offer.version > after
            if is_abandoned and self.receipts.find(offer.ticket) is None:
                self.effects.check_room()
                keys = (item.key for item in offer.items)
                receipt = bytes(key is None or self.is_missing(key, is_gone) for key in keys)
                self.receipts.add(offer.ticket, receipt)
                self.wake_all()
                count += sum(receipt)
        return count

    def _remove_handed(self, items: list[Item]) -> None:
        if items:
            self.effects.check_room()
            self.items.remove(items)
            self._mark(recuts=self.marks.recuts + 1)

    def spent_outputs(self, now: float) -> list[Output]:
        offered, items = self._offered, self.items
        if not (offered or items.emptied):
            return []
        silent = list(itertools.takewhile(lambda n: offered[n] + OFFER_S <= now, offered))
        for number in silent:
            if self.outputs[number].writer_waits_until <= now:  # for its replicas
                self.end_offer(number)
        emptied, items.emptied = dict.fromkeys(items.emptied), []
        unused = (number for number in emptied if number not in items.in_output)
        return [self.outputs[n] for n in unused if n in self.outputs and n not in offered]

    # The rules of all kinds.

    @property
    def complete(self) -> bool:
        return True  # Those who wait are then woken by any change to the copies.

    def table(self, only: int | None = None) -> LocationTable:
        if only is None:
            raise ProtocolError(f"the outputs of {self} cannot be located all at once")
        return super().table(only)

    def reopen(self, spec: Spec) -> None:
        """Either side may come first, so the first caller to state an argument decides it."""
        assert isinstance(spec, m.QueueSpec)
        record = self.record
        settled = {
            "capacity": record.capacity or spec.capacity,
            "replicas": record.replicas or spec.replicas,
            "ttl_s": self.settled_ttl(spec),
        }
        if any(getattr(record, field) != value for field, value in settled.items()):
            self.effects.check_room()
            self.update(**settled)
            self.wake_all()
        super().reopen(spec)

    def explain_conflict(self, number: int) -> str:
        return f"a value for {self} was changed while it was being put"

    def take_in(self, record: ItemRecord) -> None:
        super().take_in(record)
        match record:
            case OutputRecord():
                self._offered[record.number] = self.progress_at
            case ItemsRecord():
                self.items.restore(record)
                for _, output, *_ in record.items:
                    self._offered.pop(output, None)
            case MarksRecord():
                self.marks = record
            case KeysRecord():
                self._keys.restore(record)
            case ReceiptRecord():
                self.receipts.restore(record)

    def clear(self) -> None:
        super().clear()
        self.items.remove(list(self.items.all))
        self._keys.clear()
        self.receipts.clear()
        self._offered.clear()
        self._waiting_offers.clear()
        self.wake_all()
        self.effects.delete(self.marks)

    def entry(self, lost_outputs: Sequence[Output], now: float) -> Entry:
        """A listing counts items, and not the outputs that hold them."""
        held, unread = len(self.items.all) - self.items.in_output[HOLE], self.unread
        waiting = self.producers.count_waiting(now), self.trainers.count_waiting(now)
        backlog = Backlog(self.capacity, unread, held - unread, self.record.is_finished, *waiting)
        lost, entry = self.count_items(lost_outputs), super().entry(lost_outputs, now)
        outputs = self.outputs.values() if entry.short or entry.unavailable or lost_outputs else ()
        return replace(
            entry,
            summary=summarize(backlog, lost),
            outputs=held,
            written=held,
            lost=lost,
            short=self.count_items([e for e in outputs if 0 < len(e.copies) < self.replicas]),
            unavailable=self.count_items([e for e in outputs if not e.has_live_copy]) - lost,
            backlog=backlog,
        )

    def count_items(self, outputs: Sequence[Output]) -> int:
        return sum(self.items.in_output[output.record.number] for output in outputs)

    def name_outputs(self, outputs: Sequence[Output]) -> str:
        return f"{counted(self.count_items(outputs), 'item')} of {self}"
