"""A loader's way through the windows of one source, of which it holds this one and the next."""

import asyncio
import bisect
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from shuffled.base.errors import ConflictError, SchemaError
from shuffled.loader.batching import NO_ROWS_ADVICE
from shuffled.loader.cursor import Identity, Position
from shuffled.rows.hashing.permutation import EpochOrder, derived_seed
from shuffled.rows.ranges import Ints
from shuffled.rows.schemas.schema import MismatchError, Schema
from shuffled.rows.stored.shards import RowRequest, Shards

T = TypeVar("T")


class Window(Protocol):
    """Rows that are permuted together: a whole dataset, or some shards of a stream."""

    shards: Shards
    schema: Schema
    name_row: Callable[[int], str]  # for messages, also after `close`

    async def gather(self, request: RowRequest[T]) -> T: ...

    def attend(self, step: Awaitable[T]) -> Awaitable[T]:
        """Wait for a step, and meanwhile run the user's `recompute` if a `gather` needs it."""

    def close(self) -> None: ...


class Source(Protocol):
    @property
    def identity(self) -> Identity: ...

    def count_windows(self, seed: int | None, epoch: int) -> int: ...

    async def open(self, seed: int | None, epoch: int, number: int) -> Window:
        """Returns once all rows of the window can be read."""


class Span(NamedTuple):
    """A window in one epoch. A track numbers its rows on from where it began."""

    window: Window
    order: EpochOrder
    start: Position
    first: int
    end: int
    following: Position


class Track:
    def __init__(
        self, source: Source, seed: int | None, start: Position, *, stops: bool, goes_on: bool
    ) -> None:
        """`stops` makes it wait at each epoch's end. With `goes_on`, it loads beyond that end."""
        self.source = source
        self.spans: list[Span] = []  # from that of the next batch on
        self.end = 0  # of the rows that are known
        self.has_ended = False  # `end` is the end of an epoch
        self.epoch_rows = None if start.window or start.row else 0
        self.dataset: Window | None = None  # which is the one window of every epoch
        self.is_stream = source.identity.rows is None
        self._seed = seed
        self._next = start
        self._stops = stops
        self._goes_on = goes_on
        self._opening: asyncio.Task[Window] | None = None
        self._first: tuple[Schema, str] | None = None  # a stream's columns, and a row that has them

    def extend(self, wanted: int) -> None:
        """Take in the windows that are ready, and have the next one loaded if it is its turn."""
        while self.dataset and self.end < wanted and not self.has_ended:
            self._add(self.dataset)
        if (task := self._opening) and task.done() and not (self.has_ended or task.exception()):
            self._opening = None
            self._add(task.result())
        if self.is_stream and len(self.spans) < 2 and (self._goes_on or not self.has_ended):
            self._open_next()

    async def reach(self, wanted: int) -> None:
        while self.end < wanted and not self.has_ended:
            if self.is_stream:
                await self._open_next()
            elif self.dataset is None:
                self.dataset = await self.source.open(self._seed, *self._next[:2])
            self.extend(wanted)

    def _open_next(self) -> asyncio.Task[Window]:
        if self._opening is None:
            self._opening = asyncio.create_task(self.source.open(self._seed, *self._next[:2]))
        return self._opening

    def _add(self, window: Window) -> None:
        (epoch, number, skip, expected), rows = self._next, window.shards.count
        kind, name = self.source.identity.kind, self.source.identity.name
        is_last = number + 1 == self.source.count_windows(self._seed, epoch)
        self._next = Position(epoch + 1) if is_last else Position(epoch, number + 1)
        seed = derived_seed(self._seed, b"window", number) if number else self._seed
        first, self.end = self.end - skip, self.end - skip + rows
        order, start = EpochOrder(seed, epoch, rows), Position(epoch, number, 0, rows)
        self.spans.append(Span(window, order, start, first, self.end, self._next))
        if skip and rows != expected:
            raise ConflictError(
                f"window {number} of {kind} {name!r} has {rows} rows, but had {expected} when the "
                "checkpoint was made: its files or prepare have changed"
            )
        if rows and self.is_stream:
            self._check_columns(window)
        if rows == skip:
            self.spans.pop().window.close()
        if self.epoch_rows is not None:
            self.epoch_rows += rows
        if is_last and self._stops:
            self.has_ended = True
        elif is_last:
            if self.epoch_rows == 0:
                raise ValueError(
                    f"{kind} {name!r} has no rows, so it cannot fill its share: {NO_ROWS_ADVICE}"
                )
            self.epoch_rows = 0

    def _check_columns(self, window: Window) -> None:
        schema, row = self._first = self._first or (window.schema, window.name_row(0))
        try:
            schema.merge(window.schema)
        except MismatchError as mismatch:
            raise SchemaError(
                f"{mismatch.between(row, window.name_row(0)).difference()}: pass schema or "
                "columns, or make prepare return the same types for all tables"
            ) from None

    def begin_next_epoch(self) -> None:
        self.has_ended, self.epoch_rows = False, 0

    @property
    def next_epoch(self) -> Position:
        """Once it has ended."""
        return self._next

    def span_at(self, row: int) -> Span:
        return self.spans[bisect.bisect_right(self.spans, row, key=lambda span: span.end)]

    def split(self, rows: Ints) -> Iterator[tuple[Span, slice]]:
        """Stretches of `rows` that lie in one window."""
        numbers = np.searchsorted([span.end for span in self.spans], rows, "right")
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=False):
            yield self.spans[numbers[start]], slice(start, stop)

    def positions(self, rows: Ints) -> list[Position]:
        """Those of the next row, once so many have been handed out."""
        positions: list[Position] = []
        for span, some in self.split(np.minimum(rows, self.end) - 1):
            epoch, number, _, count = span.start
            positions += (
                Position(epoch, number, row, count) if row < count else span.following
                for row in (rows[some] - span.first).tolist()
            )
        return positions

    def leave(self, row: int) -> None:
        """The rows before this one have been handed out."""
        passed = bisect.bisect_right(self.spans, row, key=lambda span: span.end)
        for span in self.spans[:passed]:
            span.window.close()
        del self.spans[:passed]

    def close(self) -> None:
        self.leave(self.end)
        if opening := self._opening:
            opening.cancel()
            opening.add_done_callback(_close_window)
            self._opening = None


def _close_window(opening: asyncio.Task[Window]) -> None:
    if not (opening.cancelled() or opening.exception()):
        opening.result().close()
