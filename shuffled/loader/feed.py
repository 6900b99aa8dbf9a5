"""The fetching of rows: a feed opens the windows of an order, and reads ahead of its consumer."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from shuffled.base.tasks import abandon, in_thread, together
from shuffled.loader.batching import Batching
from shuffled.loader.cursor import Bookmark
from shuffled.loader.held_windows import HeldWindows
from shuffled.loader.order import Order, StepPlan, WindowOrder
from shuffled.loader.sources import (
    DatasetSource,
    DatasetWindow,
    LoaderInput,
    StreamSource,
    Window,
)
from shuffled.loader.step_rows import BatchColumns, StepRows, WindowRequest, joint_schema
from shuffled.rows.schemas.schema import Schema
from shuffled.transfer.prefetch import READ_AHEAD_BYTES, READ_STEP_BYTES, READ_STEP_ROWS

_GROWTH = 4  # Each fetch has so many times the steps of the last, until they have their full size.

# A feed yields one of these for each fetch. It has each step's batch, and the bookmark after it.
Arrival = Iterator[tuple[Any, Bookmark]]


class _PendingFetch(NamedTuple):
    """This is a fetch that was started, and whose batches the consumer has not yet been given."""

    task: asyncio.Task[list[Any]]
    size_bytes: int
    bookmarks: Iterator[Bookmark]
    end: Bookmark


class Feed:
    """A feed fetches the steps of an order ahead of their use, within a budget of memory.

    The first fetch has one step, so that the first batch comes soon, and later ones grow. `decode`
    makes a batch for each step of a fetch, and runs off the event loop. The feed ends with the
    epoch of `start`, unless it `repeats` or reads a mixture.
    """

    def __init__(
        self,
        data: LoaderInput,
        batching: Batching,
        start: Bookmark,
        columns: list[str] | None,
        decode: Callable[[StepRows], list[Any]] = StepRows.batches,
        *,
        repeats: bool = False,
    ) -> None:
        self._data = data
        self._batching = batching
        self._columns = BatchColumns(columns, batching.tail == "pad", data.source_column)
        self._decode = decode
        self._repeats = repeats
        self._order = Order(data.identities, data.weights, batching, start)
        self._datasets: dict[int, DatasetWindow] = {}
        self._types = list(start.types or [""] * len(data.sources))
        self._streams = {
            number: HeldWindows(source, batching.seed, repeats, self._types[number])
            for number, source in enumerate(data.sources)
            if number in self._order.sources and isinstance(source, StreamSource)
        }
        self._mixture_schema: Schema | None = None
        self._pending = deque[_PendingFetch]()
        self._is_first = True
        self._most_steps = 1  # The next fetch may have so many.

    async def arrivals(self) -> AsyncGenerator[Arrival]:
        """Yield the batches of each fetch. To ask for the next frees the windows before it."""
        try:
            while self._pending or await self._start_when_ready():
                batches = await self._with_recompute(self._pending[0].task)
                _, _, bookmarks, end = self._pending.popleft()
                self._start_fetches()
                if self._order.has_ended and not (self._pending or self._repeats):
                    self._close()  # The consumer has no reason to ask again.
                yield zip(batches, bookmarks, strict=True)
                for number, stream in self._streams.items():
                    stream.close_before(end.positions[number])
                self._start_fetches()
        finally:
            self._close()  # This must not await, since the collector may be closing the generator.

    def _close(self) -> None:
        abandon(fetch.task for fetch in self._pending)
        for stream in self._streams.values():
            stream.close()

    def _with_recompute(self, waiting: Awaitable[Any]) -> Awaitable[Any]:
        for dataset in self._datasets.values():
            waiting = dataset.with_recompute(waiting)
        return waiting

    def _window(self, source: int, order: WindowOrder) -> Window:
        if source in self._datasets:
            return self._datasets[source]
        return self._streams[source].window_at(order.start)

    def _poll_streams(self) -> None:
        for number, stream in self._streams.items():
            stream.poll(self._order.sources[number])

    async def _start_when_ready(self) -> bool:
        """Wait for the windows of the next step and start fetching. Return False at the end."""
        self._poll_streams()
        await self._wait_for_windows()
        while self._order.has_ended:
            if not self._go_to_next_epoch():
                return False
            await self._wait_for_windows()
        if self._data.weights is not None and self._mixture_schema is None:
            self._mixture_schema = joint_schema(
                (self._data.sources[number].identity, self._window(number, order).schema)
                for number, order, _ in self._order.upcoming()
            )
        self._start_fetches()
        return True

    async def _wait_for_windows(self) -> None:
        for number, order in self._order.sources.items():
            source = self._data.sources[number]
            if isinstance(source, DatasetSource) and number not in self._datasets:
                self._datasets[number] = await source.open()
            while self._order.lacks_window(number):
                await self._streams[number].add_next(order)

    def _go_to_next_epoch(self) -> bool:
        self._order.check_epoch(self._repeats)
        if self._repeats:
            self._order = self._order.next_epoch()
        return self._repeats

    def _start_fetches(self) -> None:
        """Start as many fetches as the budget and the open windows allow, without waiting."""
        while not self._order.has_ended or (self._repeats and self._go_to_next_epoch()):
            self._poll_streams()
            ahead_bytes = sum(fetch.size_bytes for fetch in self._pending)
            if ahead_bytes + READ_STEP_BYTES > READ_AHEAD_BYTES:
                return
            if not (steps := self._order.count_ready_steps(self._most_steps)):
                return
            self._start_fetch(steps)
        self._poll_streams()

    def _start_fetch(self, steps: int) -> None:
        fitting = self._count_fitting_steps()
        plan = self._order.plan(steps)
        so_far = {number: each.so_far for number, each in self._streams.items() if each.so_far}
        task = asyncio.create_task(self._fetch(plan, self._requests(plan), so_far))
        bookmarks = plan.bookmarks
        for number in so_far:
            self._types[number] = self._streams[number].saved_types
        if any(types := tuple(self._types)):
            bookmarks = (bookmark._replace(types=types) for bookmark in bookmarks)
        size_bytes = int(READ_STEP_BYTES * max(steps / fitting, 1))
        if self._is_first:  # It takes the whole budget, so that no other fetch delays it.
            size_bytes, self._is_first = READ_AHEAD_BYTES, False
        self._pending.append(_PendingFetch(task, size_bytes, bookmarks, plan.end))
        self._most_steps = max(1, min(self._most_steps * _GROWTH, int(fitting)))

    def _count_fitting_steps(self) -> float:
        """Return how many steps make a fetch of full size, judging by the rows that come next."""
        size, seed, _, world_size, _ = self._batching
        rows = float(READ_STEP_ROWS)
        for number, order, position in self._order.upcoming():
            shards, start = self._window(number, order).shards, position if seed is None else None
            rows = min(rows, shards.rows_in(READ_STEP_BYTES * world_size, start) / world_size)
        return max(rows, 1) / size

    def _requests(self, plan: StepPlan) -> dict[Window, WindowRequest]:
        """Make one request for each window. A small dataset may be picked from in many epochs."""
        requests: dict[Window, WindowRequest] = {}
        for pick in plan.picks:
            if (window := self._window(pick.source, pick.window)) not in requests:
                identity = self._data.sources[pick.source].identity
                requests[window] = WindowRequest(identity, window.schema, window.name_row, [])
            requests[window].picks.append(pick)
        return requests

    async def _fetch(
        self, plan: StepPlan, requests: dict[Window, WindowRequest], so_far: dict[int, Schema]
    ) -> list[Any]:
        rows = await together(window.gather(request) for window, request in requests.items())

        def decode() -> list[Any]:
            schemas = [(self._data.sources[n].identity, schema) for n, schema in so_far.items()]
            schemas += [(request.identity, request.schema) for request in requests.values()]
            if self._mixture_schema is not None:
                schemas.insert(0, (schemas[0][0], self._mixture_schema))
            schema = joint_schema(schemas)
            self._columns.check(schema, self._data.label)
            return self._decode(StepRows(plan, [*requests.values()], rows, schema, self._columns))

        return await in_thread(decode)
