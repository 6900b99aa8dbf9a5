"""One fetch: it gathers the rows of a plan from their windows, and makes batches of them.

A plan of a large mixture reads from many windows, which takes long. So the windows are read in the
order of their first use, and each *instalment* of steps is handed on as soon as its rows are there.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np

from shuffled.base.tasks import in_thread, start_ahead, together
from shuffled.loader.order import StepPlan
from shuffled.loader.sources import Window
from shuffled.loader.step_rows import WindowRequest
from shuffled.rows.lanes import Rows

_INSTALMENT_WINDOWS = 16  # An instalment waits for about so many more windows than the one before.

# It makes a batch for each step from the steps' bounds, their padding, and the requests with rows.
Decode = Callable[[list[int], int, list[WindowRequest], list[Rows]], list[Any]]


class Fetch:
    """This starts a task for each instalment of a plan, whose result is a batch for each step.

    An instalment reads only while it holds one of the `turns`, which all fetches of a feed share.
    """

    def __init__(
        self,
        plan: StepPlan,
        requests: dict[Window, WindowRequest],
        decode: Decode,
        turns: asyncio.Semaphore,
    ) -> None:
        self._bounds, self._padding = plan.bounds, plan.padding
        self._windows = sorted(requests, key=lambda window: requests[window].first_slot)
        self._requests = [requests[window] for window in self._windows]
        self._decode = decode
        self._turns = turns
        self._rows: dict[int, Rows] = {}

    def start(self) -> list[asyncio.Task[list[Any]]]:
        first_slots = np.array([request.first_slot for request in self._requests])
        cuts = np.searchsorted(self._bounds, first_slots[::_INSTALMENT_WINDOWS][1:], "right") - 1
        stops = [*sorted(set(cuts.tolist()) - {0}), len(self._bounds) - 1]
        counts = first_slots.searchsorted([self._bounds[stop] for stop in stops[:-1]]).tolist()
        tasks: list[asyncio.Task[list[Any]]] = []
        steps = windows = range(0)
        for stop, count in zip(stops, [*counts, len(first_slots)], strict=True):
            steps, windows = range(steps.stop, stop), range(windows.stop, count)
            tasks.append(start_ahead(self._run(steps, windows, tasks[-1:])))
        return tasks

    async def _run(
        self, steps: range, windows: range, before: list[asyncio.Task[list[Any]]]
    ) -> list[Any]:
        async with self._turns:
            rows = await together(self._windows[n].gather(self._requests[n]) for n in windows)
        self._rows.update(zip(windows, rows, strict=True))
        if before:
            await before.pop()
        return await in_thread(self._batches, steps, windows.stop)

    def _batches(self, steps: range, windows: int) -> list[Any]:
        requests, rows = self._requests[:windows], [self._rows[n] for n in range(windows)]
        if len(steps) == len(self._bounds) - 1:
            return self._decode(self._bounds, self._padding, requests, rows)
        start, stop = self._bounds[steps.start], self._bounds[steps.stop]
        some_requests, some_rows = [], []
        for request, fetched in zip(requests, rows, strict=True):
            first, last = request.slots.searchsorted((start, stop)).tolist()
            if first < last:
                some_requests.append(request.between(start, stop))
                some_rows.append(fetched.slice(first, last))
        bounds = [bound - start for bound in self._bounds[steps.start : steps.stop + 1]]
        padding = self._padding if steps.stop == len(self._bounds) - 1 else 0
        return self._decode(bounds, padding, some_requests, some_rows)
