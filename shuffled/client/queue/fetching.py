"""Fetching the values of a loader's items, many steps in one request and ahead of their use."""

import asyncio
import contextlib
from collections import deque

import numpy as np

from shuffled.base.deadline import Deadline
from shuffled.base.errors import DataLostError, ShuffledError
from shuffled.base.tasks import abandon, start_ahead
from shuffled.base.units import KIB, MIB
from shuffled.client.core.reference import Operation
from shuffled.protocol.common import Located
from shuffled.protocol.kinds import queue as q
from shuffled.rows import ranges
from shuffled.rows.ranges import ALIGNMENT, Bytes, Extents, Ints
from shuffled.transfer.download import Downloader
from shuffled.transfer.locations import Locator

FIRST_AHEAD_BYTES = 256 * KIB  # Each further fetch is four times as large.
MAX_AHEAD_BYTES = 4 * MIB
LARGE_ITEM_BYTES = 128 * KIB


class _OutputsLocator(Locator):
    """This class locates some outputs of a queue, and numbers them from 0."""

    def __init__(self, operation: Operation, access: q.Access, outputs: tuple[int, ...]) -> None:
        super().__init__(operation.session.registry, access.queue, operation.locator.label)
        self._access = access
        self._outputs = outputs

    async def refresh(self, deadline: Deadline, wait_s: float = 0.0) -> Located:
        known = -1 if self._locations is None else self._locations.version
        request = q.LocateOutputs(self._access, self._outputs, known, wait_s=wait_s)
        self.learn(located := await self.registry.call(request, deadline))
        if located.lost:
            raise DataLostError(f"{self.label} has lost or freed an item while it was being read")
        return located

    def loss(self, outputs: Ints | None = None) -> None:
        """`refresh` has raised it."""


async def fetch(operation: Operation, access: q.Access, items: list[q.Item]) -> list[Bytes]:
    """Return the bytes of each item. Large items have memory of their own, and others share it."""
    if not items:
        return []
    numbers: dict[int, int] = {}
    outputs = [numbers.setdefault(item.output, len(numbers)) for item in items]
    deadline, locator = operation.deadline(), _OutputsLocator(operation, access, tuple(numbers))
    await locator.refresh(deadline)
    sizes = np.array([item.size_bytes for item in items], np.int64)
    shared_sizes = np.where(sizes < LARGE_ITEM_BYTES, sizes, 0)
    starts = ranges.offsets_of(shared_sizes + -shared_sizes % ALIGNMENT)
    ranges.keep_steps_on_the_heap()
    shared = ranges.allocate(starts.item(-1))
    data = [shared[at : at + n] for at, n in zip(starts.tolist(), sizes.tolist(), strict=False)]
    addresses = starts[:-1] + shared.ctypes.data
    for number in np.flatnonzero(sizes >= LARGE_ITEM_BYTES).tolist():
        data[number] = ranges.allocate(sizes.item(number))
        addresses[number] = data[number].ctypes.data
    memory, places = ranges.spanning(addresses, sizes, data)
    extents = Extents.of(outputs, [item.offset for item in items], sizes, places)
    await Downloader(operation.session.routes, locator).fetch(extents, memory, deadline)
    return data


class Fetcher:
    """This class keeps the items that a rank is expected to get at its next steps.

    A discard can change those steps. What was fetched is then used only if it is still the same
    item, so a wrong guess costs nothing but time.
    """

    def __init__(self, access: q.Access, share: q.Share, position: int) -> None:
        self._access = access
        self._share = share
        self._ready = deque[tuple[q.Item, Bytes]]()
        self._ready_bytes = 0
        self._end = position  # of the steps that are ready
        self._ahead_bytes = FIRST_AHEAD_BYTES
        self._task: asyncio.Task[None] | None = None

    async def get(self, operation: Operation, step: q.Step) -> list[Bytes]:
        if self._task and self._task.get_loop() is not asyncio.get_running_loop():
            self._task = None
        if self._task and self._end < step.end:
            await asyncio.wait([self._task])
        ready, found = self._ready, dict[q.Item, Bytes]()
        while ready and ready[0][0].position < step.end:
            item, data = ready.popleft()
            found[item] = data
            self._ready_bytes -= item.size_bytes
        if absent := [item for item in step.items if item not in found]:
            self._start_over(step.end)
            found |= zip(absent, await fetch(operation, self._access, absent), strict=True)
        self._end = max(self._end, step.end)
        has_more = step.following >= self._end - step.end + self._share.step_items
        is_idle = self._task is None or self._task.done()
        if has_more and is_idle and self._ready_bytes <= self._ahead_bytes:
            self._task = start_ahead(self._fetch_ahead(operation))
        return [found[item] for item in step.items]

    def _start_over(self, position: int) -> None:
        abandon(filter(None, [self._task]))
        self._ready.clear()
        self._ready_bytes, self._end, self._task = 0, position, None
        self._ahead_bytes = FIRST_AHEAD_BYTES

    async def _fetch_ahead(self, operation: Operation) -> None:
        with contextlib.suppress(ShuffledError):  # The step that needs the items will say why.
            request = q.PreviewSteps(self._access, self._share, self._end, self._ahead_bytes)
            steps = await operation.call(request)
            data = await fetch(operation, self._access, steps.items)
            self._ready += zip(steps.items, data, strict=True)
            self._ready_bytes += sum([item.size_bytes for item in steps.items])
            self._end = steps.end
            self._ahead_bytes = min(4 * self._ahead_bytes, MAX_AHEAD_BYTES)
