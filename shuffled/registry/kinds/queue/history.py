"""What a queue remembers of the past, so that nothing is put twice. No I/O."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator

import xxhash

from shuffled.protocol.kinds.queue import MAX_KEYS, Ticket
from shuffled.registry.effects import Effects
from shuffled.registry.kinds.queue.records import KeysRecord, ReceiptRecord

MAX_SENDERS = 1 << 16
PAGE_KEYS = 240  # so that a record nearly fills a page of SQLite
_DIGEST_BYTES = 16


class KeyHistory:
    """This class remembers the keys of the last `MAX_KEYS` committed items, by their digests.

    The digests lie end to end in small buckets, which takes a third of the memory of a set.
    """

    def __init__(self, queue: bytes, effects: Effects) -> None:
        self._queue = queue
        self._effects = effects
        self._pages = deque[KeysRecord]()
        self._buckets = defaultdict[int, bytearray](bytearray)

    def __contains__(self, key: bytes) -> bool:
        digest = xxhash.xxh3_128_digest(key)
        return digest in self._buckets.get(_bucket_of(digest), b"")

    def add(self, keys: Iterable[bytes]) -> None:
        pages, page_bytes = self._pages, PAGE_KEYS * _DIGEST_BYTES
        if not (digests := b"".join(map(xxhash.xxh3_128_digest, keys))):
            return
        self._index(digests)
        number = pages[-1].number + 1 if pages else 0
        if pages and len(pages[-1].digests) < page_bytes:
            number, digests = number - 1, pages.pop().digests + digests
        for page, start in enumerate(range(0, len(digests), page_bytes), number):
            pages.append(KeysRecord(self._queue, page, digests[start : start + page_bytes]))
            self._effects.save(pages[-1])
        while (len(pages) - 2) * PAGE_KEYS >= MAX_KEYS:
            self._effects.delete(oldest := pages.popleft())
            for digest in _each(oldest.digests):  # It is also the oldest of its bucket.
                del self._buckets[_bucket_of(digest)][:_DIGEST_BYTES]

    def restore(self, record: KeysRecord) -> None:
        self._pages.append(record)
        self._index(record.digests)

    def _index(self, digests: bytes) -> None:
        for digest in _each(digests):
            self._buckets[_bucket_of(digest)] += digest

    def clear(self) -> None:
        while self._pages:
            self._effects.delete(self._pages.pop())
        self._buckets.clear()


def _each(digests: bytes) -> Iterator[bytes]:
    return (digests[at : at + _DIGEST_BYTES] for at in range(0, len(digests), _DIGEST_BYTES))


def _bucket_of(digest: bytes) -> int:
    return digest[0] << 6 | digest[1] >> 2


class Receipts:
    """This class keeps the answer to each sender's last change, which a repeat gets again."""

    def __init__(self, queue: bytes, effects: Effects) -> None:
        self._queue = queue
        self._effects = effects
        self._last = OrderedDict[int, ReceiptRecord]()  # by sender, the least recent first

    def find(self, ticket: Ticket) -> bytes | None:
        """Return None for a new change. Nobody awaits the answer to one before the last."""
        last = self._last.get(ticket.sender)
        if last is None or last.sequence < ticket.sequence:
            return None
        return last.receipt if last.sequence == ticket.sequence else b""

    def add(self, ticket: Ticket, receipt: bytes) -> None:
        self._effects.save(record := ReceiptRecord(self._queue, *ticket, receipt))
        self.restore(record)
        if len(self._last) > MAX_SENDERS:
            self._effects.delete(self._last.popitem(last=False)[1])

    def restore(self, record: ReceiptRecord) -> None:
        self._last[record.number] = record
        self._last.move_to_end(record.number)

    def clear(self) -> None:
        while self._last:
            self._effects.delete(self._last.popitem()[1])
