"""Sending only what has changed since the version before, where the link is slow enough to gain.

Neither side verifies a patch. The node that fetches takes the digest of the whole result, and
fetches the plain bytes if that is not the committed one.
"""

import contextlib
import time
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shuffled.base.errors import CorruptionError
from shuffled.base.units import MIB
from shuffled.net.connection import Connection
from shuffled.protocol.codec import Answer
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.node import Differ
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Bytes, Extents
from shuffled.server.store.chunks import load
from shuffled.server.store.store import CopyStore

FAST_BYTES_PER_S = 1.2e9  # from here on, the plain bytes take no longer than a patch does
_WINDOW_BYTES = 64 * MIB  # over which a link's speed is measured
_MAX_LINKS = 4096
_SAMPLES, _SAMPLE_BYTES = 64, 256  # of a copy, which show whether any patch of it would pay


class UnlikeError(Exception):
    """The copy has too little in common with its base."""


def _can_patch(store: CopyStore, base_id: int, offset: int, size_bytes: int) -> bool:
    base = store.copies.get(base_id)
    return base is not None and offset + size_bytes <= base.size_bytes and size_bytes % 2 == 0


async def _range(store: CopyStore, copy_id: int, request: Differ) -> Bytes:
    extents = Extents.of(copy_id, request.offset, request.size_bytes)
    parts = [
        np.frombuffer(view, np.uint8) for view in (await load(store, extents, verify=False)).views
    ]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


async def _is_unlike(store: CopyStore, request: Differ) -> bool:
    """Tell whether most pairs of bytes differ in each sample of the range that both copies have."""
    copies = [store.copies.get(id) for id in (request.copy_id, request.base_id)]
    stride = min(copy.size_bytes if copy else 0 for copy in copies) // (2 * _SAMPLES) * 2
    if stride < _SAMPLE_BYTES:
        return False
    offsets, samples = stride * np.arange(_SAMPLES), []
    for id in (request.copy_id, request.base_id):
        [view] = (await load(store, Extents.of(id, offsets, _SAMPLE_BYTES), verify=True)).views
        samples.append(np.frombuffer(view, np.uint16).reshape(_SAMPLES, -1))
    return bool(np.not_equal(*samples).mean(axis=1).min() > 0.5)


async def send(connection: Connection, store: CopyStore, request: Differ) -> None:
    """A patch of more than three quarters of the plain bytes is not worth applying."""
    if request.offset == 0 and await _is_unlike(store, request):
        await connection.send(Answer(0, Differ.UNLIKE))
        return
    data, size_bytes = await _range(store, request.copy_id, request), None
    if _can_patch(store, request.base_id, request.offset, request.size_bytes):
        patch, totals = np.empty(len(data) * 3 // 4, np.uint8), np.empty(2, np.uint64)
        kernels.make_patch(totals, patch, data, await _range(store, request.base_id, request))
        if totals.item(0) <= len(patch):
            data = patch[: (size_bytes := totals.item(0))]
    await connection.send(Answer(0, size_bytes))
    if len(data):
        await connection.send_chunk([data.data], "auto" if size_bytes is None else "none")


class Patcher(NamedTuple):
    """This class fetches ranges of a copy on `node`, as patches to a copy in this node's store."""

    store: CopyStore
    own_base_id: int
    node: NodeInfo
    copy_id: int
    base_id: int

    async def fill(self, connection: Connection, offset: int, into: Bytes) -> None:
        """After an `UnlikeError`, the connection can still be used."""
        request = Differ(self.node.incarnation, self.copy_id, self.base_id, offset, len(into))
        size_bytes = await connection.call(request)
        if size_bytes is None:
            return await connection.receive_chunk([into.data])
        if size_bytes == Differ.UNLIKE:
            raise UnlikeError
        has_base = _can_patch(self.store, self.own_base_id, offset, len(into))
        if not (has_base and 0 <= size_bytes <= len(into)):
            raise CorruptionError("a patch does not fit the version before")
        patch = np.empty(size_bytes, np.uint8)
        if size_bytes:
            await connection.receive_chunk([patch.data])
        extents = Extents.of(self.own_base_id, offset, len(into))
        await load(self.store, extents, verify=True, into=into)
        try:
            kernels.apply_patch(into, patch)
        except (IndexError, ValueError):
            raise CorruptionError("a patch leads outside its range") from None
        return None


@dataclass
class _Link:
    """This class adds up the time and the bytes of the fetches from one host."""

    fetches: int = 0
    busy_since: float = 0.0
    busy_s: float = 0.0
    size_bytes: int = 0
    is_fast: bool = False


class Links:
    """This class measures how fast plain bytes have lately come from each host."""

    def __init__(self) -> None:
        self._links = OrderedDict[str, _Link]()

    def is_fast(self, host_id: str) -> bool:
        return host_id in self._links and self._links[host_id].is_fast

    @contextlib.contextmanager
    def timing(self, host_id: str, size_bytes: int) -> Iterator[None]:
        link = self._links.setdefault(host_id, _Link())
        if len(self._links) > _MAX_LINKS:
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
                link.is_fast = link.size_bytes > FAST_BYTES_PER_S * link.busy_s
                link.size_bytes, link.busy_s = 0, 0.0
