"""What the journal keeps of a queue."""

from shuffled.registry.records import CollectionRecord, ItemRecord

# The position, the output, the offset, the size, the size of the footer, the key and the version.
StoredItem = tuple[int, int, int, int, int, bytes | None, int | None]


class QueueRecord(CollectionRecord, tag="queue", kw_only=True):
    """This record keeps the arguments of a queue, and what has rarely changed since."""

    capacity: int | None = None
    is_finished: bool = False
    aborts: int = 0
    reasons: tuple[str, ...] = ()  # of the last few aborts


class MarksRecord(ItemRecord):
    """This record keeps how far a queue is committed and handed out. Its number is 0."""

    table = "queue marks"
    committed: int = 0
    handed: int = 0
    recuts: int = 0


class ItemsRecord(ItemRecord):
    """This record keeps what is left of the items that came together, from position `number` on."""

    table = "queue items"
    items: list[StoredItem]


class KeysRecord(ItemRecord):
    """This record keeps one page of the digests of committed keys, the oldest first."""

    table = "queue keys"
    digests: bytes


class ReceiptRecord(ItemRecord):
    """This record keeps the answer to the last change of the sender `number`."""

    table = "queue receipt"
    sequence: int
    receipt: bytes


ITEM_RECORD_TYPES = MarksRecord, ItemsRecord, KeysRecord, ReceiptRecord
