"""The fetching of rows: a feed opens the windows of an order, and reads ahead of its consumer."""

import asyncio
import functools
import itertools
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

from shuffled.base.tasks import together
from shuffled.loader.batching import Batching
from shuffled.loader.checkpoints import Identity
from shuffled.loader.cursor import Bookmark
from shuffled.loader.fetch import Fetch
from shuffled.loader.held_windows import HeldWindows
from shuffled.loader.order import Order, Picks
from shuffled.loader.source_order import WindowOrder
from shuffled.loader.sources import (
    DatasetSource,
    DatasetWindow,
    LoaderInput,
    StreamSource,
    Window,
)
from shuffled.loader.step_rows import BatchColumns, Bundle, StepRows, WindowRequest, joint_schema
from shuffled.rows.lanes import Rows
from shuffled.rows.schemas.schema import Schema
from shuffled.transfer.prefetch import READ_AHEAD_BYTES, READ_STEP_BYTES, READ_STEP_ROWS

_GROWTH = 4  # Each fetch has so many times the steps of the last, until they have their full size.

_READS_AT_ONCE = 3  # So many groups of windows are read at once.
_LOADS_AT_ONCE = 8  # So many windows load ahead of their use, or so many datasets are opened.

_WIDE_SOURCES = 64  # A mixture with more is *wide*: its time goes into the number of its reads.
# A bundle has up to so many windows, and up to this share of a plan's rows.
_BUNDLE_WINDOWS, _BUNDLE_SHARE = 16, 1 / 60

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

    The first fetch has one step, so that the first batch comes soon, and later ones grow. Only a
    wide mixture begins at full size. `decode` makes a batch for each step of a fetch, and runs off
    the event loop. The feed ends with the epoch of `start`, unless it `repeats` or reads a mixture.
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
        self._identities = data.identities
        self._order = Order(self._identities, data.weights, batching, start)
        self._datasets: dict[int, DatasetWindow] = {}
        self._types = list(start.types or [""] * len(data.sources))
        self._is_wide = len(self._order.sources) > _WIDE_SOURCES
        # Small reads keep the event loop busy, so more at once would only delay the first of them.
        self._read_turns = asyncio.Semaphore(1 if self._is_wide else _READS_AT_ONCE)
        load_turns = asyncio.Semaphore(_LOADS_AT_ONCE)
        self._streams = {
            number: HeldWindows(source, batching.seed, repeats, self._types[number], load_turns)
            for number, source in enumerate(data.sources)
            if number in self._order.sources and isinstance(source, StreamSource)
        }
        self._mixture_schema: Schema | None = None
        self._first_schemas: dict[int, Schema] = {}  # It is made of these, one for each source.
        self._pending = deque[_PendingFetch]()
        self._has_begun = False  # Some batches have arrived.
        self._most_steps = 1  # The next fetch may have so many.

    async def arrivals(self) -> AsyncGenerator[Arrival]:
        """Yield the batches as they come. To ask for more frees the windows before those."""
        try:
            while self._pending or await self._start_when_ready():
                fetch, _, bookmarks, end = self._pending[0]
                batches = await self._with_recompute(fetch.take())
                # The first read of each source is slow, so only the first batch waits for those.
                while self._is_wide and not (self._has_begun or fetch.is_done):
                    batches += await fetch.take()
                self._has_begun = True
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
            if self._is_wide:  # A short fetch would take as many reads as one of full size.
                self._most_steps = max(1, int(self._count_fitting_steps()))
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
        windows = list(map(self._window, plan.picks.sources, plan.picks.windows))
        numbers = [*so_far, *plan.picks.sources]
        schemas = [*so_far.values(), *(window.schema for window in windows)]
        schema = functools.cache(functools.partial(self._joint_schema, numbers, schemas))
        decode = functools.partial(self._make_batches, schema, [each.name_row for each in windows])
        fetch = Fetch(plan, _requests(plan.picks, windows, schema), decode, self._read_turns)
        bookmarks = plan.bookmarks
        for number in so_far:
            self._types[number] = self._streams[number].saved_types
        if any(types := tuple(self._types)):
            bookmarks = (bookmark._replace(types=types) for bookmark in bookmarks)
        size_bytes = int(READ_STEP_BYTES * max(steps / fitting, 1))
        if self._is_wide:  # Its rows are held twice while it is decoded.
            size_bytes += size_bytes // 2
        if not self._has_begun:  # The first takes the whole budget, so that no other delays it.
            size_bytes = READ_AHEAD_BYTES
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

    def _named(self, schemas: Iterable[tuple[int, Schema]]) -> Iterator[tuple[Identity, Schema]]:
        return ((self._identities[number], schema) for number, schema in schemas)

    def _joint_schema(self, numbers: list[int], schemas: list[Schema]) -> Schema:
        """Return the schema of a fetch's batches, from some schemas of the numbered sources."""
        pairs = zip(numbers, schemas, strict=True)
        new = itertools.chain(
            [] if self._mixture_schema is None else [(numbers[0], self._mixture_schema)],
            ((n, schema) for n, schema in pairs if schema is not self._first_schemas.get(n)),
        )
        self._columns.check(joint := joint_schema(self._named(new)), self._data.label)
        return joint

    def _make_batches(
        self,
        schema: Callable[[], Schema],
        name_rows: list[Callable[[int], str]],
        bounds: list[int],
        padding: int,
        requests: list[WindowRequest],
        rows: list[Rows],
    ) -> list[Any]:
        names = self._identities, name_rows
        return self._decode(
            StepRows(bounds, padding, requests, rows, schema(), self._columns, *names)
        )


def _requests(
    picks: Picks, windows: list[Window], schema: Callable[[], Schema]
) -> dict[Window, WindowRequest]:
    """Make one request for each window, or for each bundle of windows that are first used together.

    `windows` has the window of each pick. A small dataset may be picked from in many epochs.
    """
    chosen: dict[Window, tuple[int, ...]] = {}
    for number, window in enumerate(windows):
        chosen[window] = (*chosen.get(window, ()), number)
    counts = {each: sum(len(picks.slots[n]) for n in numbers) for each, numbers in chosen.items()}
    most_rows, room = sum(counts.values()) * _BUNDLE_SHARE, 0.0
    bundles: list[list[Window]] = []
    for window in sorted(chosen, key=lambda each: sum(picks.slots[chosen[each][0]][:1].tolist())):
        if counts[window] >= room or len(bundles[-1]) == _BUNDLE_WINDOWS:
            bundles.append([])
            room = most_rows
        bundles[-1].append(window)
        room -= counts[window]
    requests = {}
    for some in bundles:
        numbers = [number for window in some for number in chosen[window]]
        if len(some) == 1:
            requests[some[0]] = WindowRequest.of(picks, numbers, some[0].schema)
        else:  # A fetch needs nothing of a window but `gather`.
            bundle = cast(Window, Bundle(some, [counts[window] for window in some], schema))
            requests[bundle] = WindowRequest.of(picks, numbers, None)
    return requests


async def _open(source: DatasetSource) -> DatasetWindow:
    return await source.open()
