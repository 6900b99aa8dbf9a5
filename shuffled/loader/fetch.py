"""One fetch: it gathers the rows of a plan from their windows, and makes batches of them.

A plan of a large mixture reads from many windows, which takes long. So the windows are read in the
order of their first use, and each *instalment* of steps is handed on as soon as its rows are there.
"""

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.caching import cached
from shuffled.base.tasks import abandon, in_thread, start_ahead, together
from shuffled.loader.order import StepPlan
from shuffled.loader.sources import Window
from shuffled.loader.step_rows import Bundle, WindowRequest
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Ints

_GROUP_WINDOWS = 16  # So many windows are read in one turn.
# If there are several such groups, an instalment has no more than this.
_INSTALMENT_STEPS, _INSTALMENT_ROWS = 1 << 11, 1 << 14

# It makes a batch for each step from the steps' bounds, their padding, and the requests with rows.
Decode = Callable[[list[int], int, list[WindowRequest], list[Rows]], list[Any]]


class Fetch:
    """This reads all rows of a plan at once, and decodes them one instalment ahead of their use.

    A group of windows is read only in one of the `turns`, which all fetches of a feed share.
    """

    def __init__(
        self,
        plan: StepPlan,
        requests: dict[Window, WindowRequest],
        decode: Decode,
        turns: asyncio.Semaphore,
    ) -> None:
        self._bounds, self._padding = plan.bounds, plan.padding
        pairs = sorted(requests.items(), key=lambda pair: pair[1].first_slot)
        self._requests = [request for _, request in pairs]
        self._decode = decode
        self._rows: list[Rows] = []  # The first requests have fetched these.
        self._used = [0] * len(pairs)  # So many rows of each are in the instalments so far.
        self._reads = deque[asyncio.Task[list[Rows]]]()
        if len(pairs) == 1 and not isinstance(window := pairs[0][0], Bundle):
            self._instalments = deque([range(len(self._bounds) - 1)])
            self._next = start_ahead(_read_whole(window, self._requests[0], plan, decode, turns))
            return
        for first in range(0, len(pairs), _GROUP_WINDOWS):
            self._reads.append(start_ahead(_read(pairs[first : first + _GROUP_WINDOWS], turns)))
        self._instalments = deque(itertools.starmap(range, itertools.pairwise(self._cuts())))
        self._next = start_ahead(self._make(self._instalments[0]))

    def _cuts(self) -> list[int]:
        """Return the steps at which instalments begin, and the number of all steps."""
        steps, slots = len(self._bounds) - 1, self._bounds[-1]
        if len(self._reads) == 1:
            return [0, steps]
        firsts = [request.first_slot for request in self._requests[::_GROUP_WINDOWS]]
        most = min(_INSTALMENT_ROWS, _INSTALMENT_STEPS * self._bounds[1])
        cuts = np.searchsorted(self._bounds, [*firsts, *range(0, slots, most)], "right") - 1
        return sorted({*cuts.tolist(), steps})

    @property
    def is_done(self) -> bool:
        return not self._instalments

    async def take(self) -> list[Any]:
        """Return a batch for each step of the next instalment."""
        batches = await self._next
        self._instalments.popleft()
        if self._instalments:
            self._next = start_ahead(self._make(self._instalments[0]))
        return batches

    def abandon(self) -> None:
        abandon([*self._reads, self._next])

    async def _make(self, steps: range) -> list[Any]:
        stop = max(self._bounds[steps.stop], 1)  # A batch without rows still needs the columns.
        while self._reads and self._requests[len(self._rows)].first_slot < stop:
            self._rows += await self._reads[0]
            self._reads.popleft()
        batches = await in_thread(self._batches, steps)
        if steps.stop == len(self._bounds) - 1:
            self._rows = []
        return batches

    @cached
    def _owners(self) -> Ints:
        """For each slot, this has the number of the request that fills it."""
        owners = np.empty(self._bounds[-1], np.int64)
        for number, request in enumerate(self._requests):
            owners[request.slots] = number
        return owners

    def _batches(self, steps: range) -> list[Any]:
        if len(steps) == len(self._bounds) - 1:
            return self._decode(self._bounds, self._padding, self._requests, self._rows)
        start, stop = self._bounds[steps.start], self._bounds[steps.stop]
        requests, rows = [], []
        counts = np.bincount(self._owners[start:stop])
        for number in np.flatnonzero(counts).tolist():
            first = self._used[number]
            last = self._used[number] = first + counts.item(number)
            requests.append(self._requests[number].part(first, last, start))
            rows.append(self._rows[number].slice(first, last))
        bounds = [bound - start for bound in self._bounds[steps.start : steps.stop + 1]]
        padding = self._padding if steps.stop == len(self._bounds) - 1 else 0
        return self._decode(bounds, padding, requests, rows)


async def _read(pairs: list[tuple[Window, WindowRequest]], turns: asyncio.Semaphore) -> list[Rows]:
    async with turns:
        return await together(window.gather(request) for window, request in pairs)


class _WholeRequest(NamedTuple):
    """This `RowRequest` asks for all rows of a plan, and makes the batches on the same thread."""

    request: WindowRequest
    make_batches: Callable[[list[Rows]], list[Any]]
    is_light: bool = False

    def numbers(self) -> Ints:
        return self.request.numbers()

    def decode(self, rows: Rows) -> list[Any]:
        return self.make_batches([rows])


async def _read_whole(
    window: Window, request: WindowRequest, plan: StepPlan, decode: Decode, turns: asyncio.Semaphore
) -> list[Any]:
    make_batches = functools.partial(decode, plan.bounds, plan.padding, [request])
    async with turns:
        return await window.gather(_WholeRequest(request, make_batches))
