"""The fetching of rows: a feed opens the windows of an order, and reads ahead of its consumer."""

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shuffled.base.tasks import together
from shuffled.loader.batching import Batching
from shuffled.loader.checkpoints import Identity
from shuffled.loader.cursor import Bookmark
from shuffled.loader.fetch import Fetch
from shuffled.loader.held_windows import HeldWindows
from shuffled.loader.order import Order, StepPlan
from shuffled.loader.source_order import WindowOrder
from shuffled.loader.sources import (
    DatasetSource,
    DatasetWindow,
    LoaderInput,
    StreamSource,
    Window,
)
from shuffled.loader.step_rows import BatchColumns, StepRows, WindowRequest, joint_schema
from shuffled.rows.lanes import Rows
from shuffled.rows.schemas.schema import Schema
from shuffled.transfer.prefetch import READ_AHEAD_BYTES, READ_STEP_BYTES, READ_STEP_ROWS

_GROWTH = 4  # Each fetch has so many times the steps of the last, until they have their full size.

_READS_AT_ONCE = 3  # So many groups of windows are read at once.
_LOADS_AT_ONCE = 8  # So many windows load ahead of their use, or so many datasets are opened.

# A feed yields one of these at a time. It has some steps' batches, each with the bookmark after it.
Arrival = Iterator[tuple[Any, Bookmark]]


class _PendingFetch(NamedTuple):
    """This is a fetch that was started, and whose batches the consumer has not all been given."""

    fetch: Fetch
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
        self._read_turns = asyncio.Semaphore(_READS_AT_ONCE)
        load_turns = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._streams = {
            number: HeldWindows(source, batching.seed, repeats, self._types[number], load_turns)
            for number, source in enumerate(data.sources)
            if number in self._order.sources and isinstance(source, StreamSource)
        }
        self._mixture_schema: Schema | None = None
        self._first_schemas: dict[int, Schema] = {}  # It is made of these, one for each source.
        self._pending = deque[_PendingFetch]()
        self._is_first = True
        self._most_steps = 1  # The next fetch may have so many.

    async def arrivals(self) -> AsyncGenerator[Arrival]:
        """Yield the batches as they come. To ask for more frees the windows before those."""
        try:
            while self._pending or await self._start_when_ready():
                fetch, _, bookmarks, end = self._pending[0]
                batches = await self._with_recompute(fetch.take())
                arrival = zip(batches, bookmarks, strict=False)  # The others come with later ones.
                if not fetch.is_done:
                    yield arrival
                    continue
                self._pending.popleft()
                self._start_fetches()
                if self._order.has_ended and not (self._pending or self._repeats):
                    self._close()  # The consumer has no reason to ask again.
                yield arrival
                self._close_before(end)
                self._start_fetches()
        finally:
            self._close()  # This must not await, since the collector may be closing the generator.

    def _close(self) -> None:
        for pending in self._pending:
            pending.fetch.abandon()
        for stream in self._streams.values():
            stream.close()

    def _close_before(self, bookmark: Bookmark) -> None:
        for number, stream in self._streams.items():
            if self._order.has_weight_left(number, bookmark.total):
                stream.close_before(bookmark.positions[number])
            else:
                stream.close()

    def _with_recompute(self, waiting: Awaitable[Any]) -> Awaitable[Any]:
        has_one_dataset = self._data.weights is None and self._datasets
        return self._datasets[0].with_recompute(waiting) if has_one_dataset else waiting

    def _window(self, source: int, order: WindowOrder) -> Window:
        if source in self._datasets:
            return self._datasets[source]
        return self._streams[source].window_at(order.start)

    def _poll_streams(self) -> None:
        for number in self._order.used_soon() if self._streams else ():
            if stream := self._streams.get(number):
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
            for number, order, _ in self._order.upcoming():
                self._first_schemas[number] = self._window(number, order).schema
            self._mixture_schema = joint_schema(self._named(self._first_schemas.items()))
        self._start_fetches()
        return True

    async def _wait_for_windows(self) -> None:
        closed = (
            (number, source)
            for number in self._order.sources
            if number not in self._datasets
            and isinstance(source := self._data.sources[number], DatasetSource)
        )
        while some := dict(itertools.islice(closed, _LOADS_AT_ONCE)):
            opened = await together(_open(source) for source in some.values())
            self._datasets.update(zip(some, opened, strict=True))
        for number in self._order.lacking():
            await self._streams[number].add_next(self._order.sources[number])

    def _go_to_next_epoch(self) -> bool:
        self._order.check_epoch(self._repeats)
        if self._repeats:
            self._order = self._order.next_epoch()
        return self._repeats

    def _start_fetches(self) -> None:
        """Start as many fetches as the budget and the open windows allow, without waiting."""
        while not self._order.has_ended or (self._repeats and self._go_to_next_epoch()):
            self._poll_streams()
            ahead_bytes = sum(each.size_bytes for each in self._pending)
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
        requests = self._requests(plan)
        schemas = [*so_far.items(), *((r.picks[0].source, r.schema) for r in requests.values())]
        schema = functools.cache(functools.partial(self._joint_schema, schemas))
        fetch = Fetch(
            plan, requests, functools.partial(self._make_batches, schema), self._read_turns
        )
        bookmarks = plan.bookmarks
        for number in so_far:
            self._types[number] = self._streams[number].saved_types
        if any(types := tuple(self._types)):
            bookmarks = (bookmark._replace(types=types) for bookmark in bookmarks)
        size_bytes = int(READ_STEP_BYTES * max(steps / fitting, 1))
        if self._is_first:  # It takes the whole budget, so that no other fetch delays it.
            size_bytes, self._is_first = READ_AHEAD_BYTES, False
        self._pending.append(_PendingFetch(fetch, size_bytes, bookmarks, plan.end))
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

    def _named(self, schemas: Iterable[tuple[int, Schema]]) -> list[tuple[Identity, Schema]]:
        return [(self._data.sources[number].identity, schema) for number, schema in schemas]

    def _joint_schema(self, schemas: list[tuple[int, Schema]]) -> Schema:
        """Return the schema of a fetch's batches, from some schemas of the numbered sources."""
        new = [(n, schema) for n, schema in schemas if schema is not self._first_schemas.get(n)]
        if self._mixture_schema is not None:
            new.insert(0, (schemas[0][0], self._mixture_schema))
        self._columns.check(joint := joint_schema(self._named(new)), self._data.label)
        return joint

    def _make_batches(
        self,
        schema: Callable[[], Schema],
        bounds: list[int],
        padding: int,
        requests: list[WindowRequest],
        rows: list[Rows],
    ) -> list[Any]:
        return self._decode(StepRows(bounds, padding, requests, rows, schema(), self._columns))


async def _open(source: DatasetSource) -> DatasetWindow:
    return await source.open()
