"""Sending only what has changed since the version before, where the link is slow enough to gain.

Neither side verifies the bytes that a patch is made from or applied to. The node that fetches
verifies the result against the writer's checksum, in the pass that makes it.
"""

import asyncio
import contextlib
import logging
import math
import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.errors import CorruptionError
from shuffled.base.tasks import in_thread, write_in_thread
from shuffled.base.units import KIB, MIB
from shuffled.net.connection import Connection
from shuffled.net.limiter import TransferLimiter
from shuffled.protocol.codec import Answer
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.node import Differ
from shuffled.rows import ranges
from shuffled.rows.checksums import PageSums
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Bytes, Extents
from shuffled.server.store.chunks import load
from shuffled.server.store.store import CopyStore
from shuffled.server.store.tier import Segment
from shuffled.server.turns import in_turns

log = logging.getLogger("shuffled")

FAST_BYTES_PER_S = 4e9  # From here on, the plain bytes take no longer than a dense patch does.
_BRISK_BYTES_PER_S = 3e8  # From here on, a missed patch costs little, and asking in vain shows.
_ASK_EVERY = 8  # ranges of a collection, once two in a row have had no patch
MAX_RECENT_BYTES = 32 * MIB
KEEP_RECENT_S = 5.0
_ENTRY_BYTES = 1 * KIB  # Each patch counts as so much more, which bounds the empty ones too.
_WINDOW_BYTES = 64 * MIB  # over which a link's speed is measured
_MAX_REMEMBERED = 4096  # links, and collections
_SAMPLES, _SAMPLE_BYTES = 64, 256  # of a range, which show whether any patch of it would pay

_HEADER: Any = tuple[int, int] | None
_Key = tuple[int, int, int, int]  # These are a copy, its base, and the offset and size of a step.


class _Patch(NamedTuple):
    """This is the patch for one step, with the writer's checksum of its result."""

    data: Bytes
    checksum: int


class _Recent:
    """This class keeps the patches that a node has just made or applied, for any thread.

    The nodes of a broadcast ask for the same ones in turn, so each is made only once.
    """

    def __init__(self) -> None:
        self.patches = OrderedDict[_Key, _Patch]()
        self._size_bytes = 0
        self._lock = threading.Lock()

    def add(self, key: _Key, patch: _Patch) -> None:
        with self._lock:
            if self.patches.setdefault(key, patch) is patch:
                self._size_bytes += len(patch.data) + _ENTRY_BYTES
            while self._size_bytes > MAX_RECENT_BYTES:
                self._size_bytes -= len(self.patches.popitem(last=False)[1].data) + _ENTRY_BYTES


_recent = weakref.WeakKeyDictionary[CopyStore, tuple[_Recent, asyncio.TimerHandle]]()


def _recent_of(store: CopyStore) -> _Recent:
    """Return a node's recent patches, which are forgotten once nobody has asked for a while."""
    recent, timer = _recent.get(store) or (_Recent(), None)
    if timer:
        timer.cancel()
    _recent[store] = (
        recent,
        asyncio.get_running_loop().call_later(KEEP_RECENT_S, _recent.pop, store),
    )
    return recent


def _patchable_bytes(store: CopyStore, base_id: int, offset: int, size_bytes: int) -> int:
    """Return how much of a range lies in whole steps that the base has too."""
    base = store.copies.get(base_id)
    has_bytes = max(0, (base.size_bytes if base else 0) - offset)
    if has_bytes >= size_bytes and size_bytes % 2 == 0:
        return size_bytes
    common_bytes = min(has_bytes, size_bytes)
    return common_bytes - common_bytes % Differ.STEP_BYTES


def _joined(views: Sequence[memoryview]) -> Bytes:
    parts = [np.frombuffer(view, np.uint8) for view in views]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


async def _is_unlike(store: CopyStore, request: Differ) -> bool:
    """Tell whether most pairs of bytes differ in each sample of the range."""
    if (stride := request.size_bytes // (2 * _SAMPLES) * 2) < _SAMPLE_BYTES:
        return False
    offsets, samples = request.offset + stride * np.arange(_SAMPLES), []
    for id in (request.copy_id, request.base_id):
        [view] = (await load(store, Extents.of(id, offsets, _SAMPLE_BYTES), verify=True)).views
        samples.append(np.frombuffer(view, np.uint16).reshape(_SAMPLES, -1))
    return bool(np.not_equal(*samples).sum(axis=1).min() > _SAMPLE_BYTES // 4)


async def _make(store: CopyStore, key: _Key) -> _Patch | None:
    """A patch of more than three quarters of the plain bytes is not worth applying."""
    *ids, offset, size_bytes = key
    new, old = [await load(store, Extents.of(id, offset, size_bytes), verify=False) for id in ids]

    def make() -> _Patch | None:
        room, totals = np.empty(size_bytes * 3 // 4, np.uint8), np.empty(2, np.uint64)
        kernels.make_patch(totals, room, _joined(new.views), _joined(old.views))
        fits = totals.item(0) <= len(room)
        return _Patch(room[: totals.item(0)].copy(), new.checksum) if fits else None

    return await in_thread(make)


async def send(
    connection: Connection, store: CopyStore, limiter: TransferLimiter, request: Differ
) -> None:
    recent, size_bytes, has_answered = _recent_of(store), request.size_bytes, False
    keys = deque((request.copy_id, request.base_id, *step) for step in request.steps())

    async def send_next() -> bool:
        nonlocal has_answered
        if not has_answered:
            common_bytes = _patchable_bytes(store, request.base_id, request.offset, size_bytes)
            is_worth_it = common_bytes == size_bytes and (
                keys[0] in recent.patches or not await _is_unlike(store, request)
            )
            await connection.send(Answer(0, is_worth_it))
            has_answered = True
            return is_worth_it
        if patch := recent.patches.get(key := keys.popleft()) or await _make(store, key):
            recent.add(key, patch)
        await connection.send(Answer(0, patch and (len(patch.data), patch.checksum)))
        if patch and len(patch.data):
            await connection.send_chunk([patch.data.data], "none")
        return bool(keys)

    buffer_bytes = min(size_bytes, Differ.STEP_BYTES)
    await in_turns(connection, limiter, size_bytes, lambda: buffer_bytes, send_next)


class _MismatchError(Exception):
    """The step with this offset and size has failed its checksum."""


class Patcher(NamedTuple):
    """This class fetches ranges of a copy on `node`, as patches to a copy in this node's store."""

    store: CopyStore
    own_base_id: int
    node: NodeInfo
    copy_id: int
    base_id: int

    async def fill(
        self, connection: Connection, segment: Segment, offset: int, into: Bytes, done: set[int]
    ) -> None:
        """Fill the steps of `into` that have a patch, and add them to the sums of their segment.

        `into` is for the bytes from `offset` in the copy on. `done` gets the offset of each step
        that is filled. No other step is in the sums, even after an error. A `DamageError` means
        that the base is at fault.
        """
        if not (size_bytes := _patchable_bytes(self.store, self.own_base_id, offset, len(into))):
            return
        # A thread that writes to the segment is awaited to its end, so it must not wait for a disk.
        has_files = self.store.copies[self.own_base_id].has_files
        span_bytes = Differ.STEP_BYTES if has_files else size_bytes
        for start in range(0, size_bytes, span_bytes):
            part = into[start : min(start + span_bytes, size_bytes)]
            ids = self.copy_id, self.base_id
            request = Differ(self.node.incarnation, *ids, offset + start, len(part))
            if await connection.call(request):
                await self._receive(connection, request, segment, part, done)

    async def _receive(
        self, connection: Connection, request: Differ, segment: Segment, into: Bytes, done: set[int]
    ) -> None:
        extents = Extents.of(self.own_base_id, request.offset, request.size_bytes)
        base, recent = await load(self.store, extents, verify=False), _recent_of(self.store)
        olds = ranges.recut(base.views, Differ.STEP_BYTES)

        async def apply_patches(connection: Connection) -> None:
            for (offset, size_bytes), old in zip(request.steps(), olds, strict=True):
                if (patch := await _receive_patch(connection, size_bytes)) is None:
                    continue
                new = into[offset - request.offset :][:size_bytes]
                if not await write_in_thread(_apply, patch, old, new, segment, offset):
                    raise _MismatchError(offset, size_bytes)
                recent.add((segment.copy_id, self.own_base_id, offset, size_bytes), patch)
                done.add(offset)

        try:
            await connection.off_loop(apply_patches, request.size_bytes)
        except _MismatchError as mismatch:
            log.info("a patch from %s gave other bytes, so the plain ones are fetched", self.node)
            await load(self.store, Extents.of(self.own_base_id, *mismatch.args), verify=True)
            raise CorruptionError("a patch has given other bytes than the writer's") from None


async def _receive_patch(connection: Connection, most_bytes: int) -> _Patch | None:
    if (header := await connection.answer(_HEADER)) is None:
        return None
    size_bytes, checksum = header
    if not 0 <= size_bytes <= most_bytes:
        raise CorruptionError("a patch is larger than the bytes that it stands for")
    data = np.empty(size_bytes, np.uint8)
    if size_bytes:
        await connection.receive_chunk([data.data])
    return _Patch(data, checksum)


def _apply(
    patch: _Patch, old: Sequence[memoryview], new: Bytes, segment: Segment, offset: int
) -> bool:
    """Fill `new`, and tell whether it has the writer's bytes. If so, add it to the sums."""
    totals, shares = np.empty(2, np.uint64), PageSums.blank(offset, len(new))
    try:
        kernels.apply_patch(totals, new, shares.sums, _joined(old), patch.data, offset)
    except (IndexError, ValueError):
        return False
    if is_sound := totals.item(0) == patch.checksum:
        segment.sums.include(shares)
    return is_sound


@dataclass
class _Link:
    """This class adds up the time and the bytes of the fetches from one host."""

    fetches: int = 0
    busy_since: float = 0.0
    busy_s: float = 0.0
    size_bytes: int = 0
    bytes_per_s: float = 0.0


class Links:
    """This class decides whether to ask for patches, by how fast plain bytes have lately come."""

    def __init__(self) -> None:
        self._links = OrderedDict[str, _Link]()
        self._unpatched = OrderedDict[bytes, int]()  # This counts a collection's ranges in a row.

    def should_ask(self, host_id: str, collection: bytes) -> bool:
        """Tell whether to ask for patches of the next range. In any case, `note` follows."""
        bytes_per_s = self._links[host_id].bytes_per_s if host_id in self._links else 0.0
        count = self._unpatched.get(collection, 0)
        is_hopeless = count >= 2 and count % _ASK_EVERY > 0
        return bytes_per_s <= (_BRISK_BYTES_PER_S if is_hopeless else FAST_BYTES_PER_S)

    def note(self, collection: bytes, *, was_patched: bool) -> None:
        count = self._unpatched.pop(collection, 0)
        if not was_patched:
            self._unpatched[collection] = count + 1
            if len(self._unpatched) > _MAX_REMEMBERED:
                self._unpatched.popitem(last=False)

    @contextlib.contextmanager
    def timing(self, host_id: str, size_bytes: int) -> Iterator[None]:
        link = self._links.setdefault(host_id, _Link())
        if len(self._links) > _MAX_REMEMBERED:
            self._links.popitem(last=False)
        if not link.fetches:
            link.busy_since = time.monotonic()
        link.fetches += 1
        try:
            yield
            link.size_bytes += size_bytes
        finally:
            now = time.monotonic()
            link.fetches, link.busy_s = link.fetches - 1, link.busy_s + now - link.busy_since
            link.busy_since = now
            if link.size_bytes >= _WINDOW_BYTES:
                link.bytes_per_s = link.size_bytes / link.busy_s if link.busy_s else math.inf
                link.size_bytes, link.busy_s = 0, 0.0
