"""The fetching of rows: a feed opens the windows of an order, and reads ahead of its consumer."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from shuffled.base.errors import SchemaError
from shuffled.base.tasks import abandon, in_thread, together
from shuffled.loader.batching import Batching
from shuffled.loader.cursor import Bookmark, Position
from shuffled.loader.order import Order, SourceOrder, StepPlan, WindowOrder
from shuffled.loader.sources import (
    DatasetSource,
    DatasetWindow,
    LoaderInput,
    StreamSource,
    StreamWindow,
    Window,
)
from shuffled.loader.step_rows import BatchColumns, StepRows, WindowRequest, joint_schema
from shuffled.rows.schemas.schema import MismatchError, Schema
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
        self._streams = {
            number: _HeldWindows(source, batching.seed, repeats)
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
        task = asyncio.create_task(self._fetch(plan, self._requests(plan)))
        size_bytes = int(READ_STEP_BYTES * max(steps / fitting, 1))
        if self._is_first:  # It takes the whole budget, so that no other fetch delays it.
            size_bytes, self._is_first = READ_AHEAD_BYTES, False
        self._pending.append(_PendingFetch(task, size_bytes, plan.bookmarks, plan.end))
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

    async def _fetch(self, plan: StepPlan, requests: dict[Window, WindowRequest]) -> list[Any]:
        rows = await together(window.gather(request) for window, request in requests.items())

        def decode() -> list[Any]:
            schemas = [(request.identity, request.schema) for request in requests.values()]
            if self._mixture_schema is not None:
                schemas.insert(0, (schemas[0][0], self._mixture_schema))
            schema = joint_schema(schemas)
            self._columns.check(schema, self._data.label)
            return self._decode(StepRows(plan, [*requests.values()], rows, schema, self._columns))

        return await in_thread(decode)


class _HeldWindows:
    """This holds the windows of one stream that a feed is reading, and loads the next meanwhile.

    It reports each loaded window to the stream's order. If the feed `repeats`, it also loads the
    first window of the next epoch ahead.
    """

    def __init__(self, source: StreamSource, seed: int | None, repeats: bool) -> None:
        self._source = source
        self._seed = seed
        self._repeats = repeats
        self._held: dict[tuple[int, int], StreamWindow] = {}  # The keys are epoch and window.
        self._loading: asyncio.Task[StreamWindow] | None = None
        # All windows must fit the columns of the first, and a message names a row that has those.
        self._first: tuple[Schema, str] | None = None

    def window_at(self, position: Position) -> StreamWindow:
        return self._held[position[:2]]

    def poll(self, order: SourceOrder) -> None:
        """Add the next window if it has loaded, and begin to load another if there is room."""
        if (task := self._loading) and task.done() and not (order.has_ended or task.exception()):
            self._loading = None
            self._add(task.result(), order)
        if len(self._held) < 2 and (self._repeats or not order.has_ended):
            self._load_next(order)

    async def add_next(self, order: SourceOrder) -> None:
        """Wait for the next window. Only this raises an error of loading, as the window is due."""
        await self._load_next(order)
        self.poll(order)

    def _load_next(self, order: SourceOrder) -> asyncio.Task[StreamWindow]:
        if self._loading is None:
            self._loading = asyncio.create_task(self._source.open(self._seed, *order.following[:2]))
        return self._loading

    def _add(self, window: StreamWindow, order: SourceOrder) -> None:
        (epoch, number, skipped, _), rows = order.following, window.shards.count
        self._held[epoch, number] = window
        order.add_window(rows, number + 1 == self._source.count_windows(self._seed, epoch))
        if rows:
            self._check_columns(window)
        if rows == skipped:
            self._held.pop((epoch, number)).close()

    def _check_columns(self, window: Window) -> None:
        schema, row = self._first = self._first or (window.schema, window.name_row(0))
        try:
            schema.merge(window.schema)
        except MismatchError as mismatch:
            raise SchemaError(
                f"{mismatch.between(row, window.name_row(0)).difference()}: pass schema or "
                "columns, or make prepare return the same types for all tables"
            ) from None

    def close_before(self, position: Position) -> None:
        for key in [key for key in self._held if key < position[:2]]:
            self._held.pop(key).close()

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].close()
        if loading := self._loading:
            loading.cancel()
            loading.add_done_callback(_close_if_loaded)
            self._loading = None


def _close_if_loaded(loading: asyncio.Task[StreamWindow]) -> None:
    if not (loading.cancelled() or loading.exception()):
        loading.result().close()
