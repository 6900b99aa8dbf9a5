"""The order of the rows: which row of which window of which source is at each position.

Nothing here does I/O. A mixture may have thousands of sources and a plan thousands of steps, so
nothing here is done for each source at each step either.
"""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.caching import cached
from shuffled.loader.batching import NO_ROWS_ADVICE, Batching
from shuffled.loader.checkpoints import Identity, Position
from shuffled.loader.cursor import Bookmark
from shuffled.loader.dealing import deal
from shuffled.loader.schedule import NEVER, Schedule, Weights
from shuffled.loader.source_order import KnownWindows, SourceOrder, WindowOrder
from shuffled.rows.ranges import Ints

_MOST_EPOCHS = 512  # One plan takes rows from so many further epochs of small sources.


class WindowPick(NamedTuple):
    """These are the rows that a plan takes from one window in one epoch."""

    source: int
    window: WindowOrder
    positions: Ints  # They count from the start of the window's permutation.
    slots: Ints  # They rise, and say where each row goes among all rows of the plan.

    def rows(self) -> Ints:
        """Return the numbers that the rows have in the window. This is most of an order's work."""
        return self.window.permutation.rows_at(self.positions)


class Picks(Sequence[WindowPick]):
    """This holds the picks of a plan as columns, and makes each `WindowPick` only on demand.

    Thousands of objects that live as long as a plan would set off full garbage collections.
    """

    def __init__(self, picks: Iterable[WindowPick]) -> None:
        self._columns: tuple[list[Any], ...] = [], [], [], []
        for pick in picks:
            for column, value in zip(self._columns, pick, strict=True):
                column.append(value)
        self.sources, self.windows, self.positions, self.slots = self._columns

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: Any) -> Any:
        return WindowPick(*[column[index] for column in self._columns])

    def pop(self) -> WindowPick:
        """Remove the last pick and return it."""
        return WindowPick(*[column.pop() for column in self._columns])

    @cached
    def by_slot(self) -> tuple[Ints, Ints]:
        """For each slot, this has the number of the pick that fills it, and the row's position."""
        slots = np.concatenate(self.slots)
        numbers, positions = np.empty((2, len(slots)), np.int64)
        numbers[slots] = np.repeat(np.arange(len(self)), list(map(len, self.slots)))
        positions[slots] = np.concatenate(self.positions)
        return numbers, positions


class StepPlan(NamedTuple):
    """A plan says which rows are in one rank's batches of some consecutive steps."""

    picks: Picks
    bounds: list[int]  # Each batch has the slots between two of these.
    padding: int  # So many of the last slots repeat a row, to fill the last step of an epoch.
    bookmarks: Iterator[Bookmark]  # There is one after each step.
    end: Bookmark  # This is the last of them.


class _MixturePositions(Sequence[Position]):
    """These are the sources' positions after some step. They are worked out only on demand."""

    def __init__(
        self, schedule: Schedule, start: Bookmark, known: dict[int, KnownWindows], total: int
    ) -> None:
        self._schedule, self._start, self._known, self._total = schedule, start, known, total

    @cached
    def _offsets(self) -> list[int]:
        return list(self._schedule.counts(self._total).tolist())

    def __len__(self) -> int:
        return len(self._start.positions)

    def __getitem__(self, index: Any) -> Any:
        offset = self._offsets[index]
        return self._known[index].position_at(offset) if offset else self._start.positions[index]


class Order:
    """An order plans one rank's steps, from a bookmark to the end of that bookmark's epoch.

    The positions of all ranks count from the same start, and each step takes the next ones. With
    `weights` the sources are a mixture, whose order has no end.

    A step is planned only once the row after it is known. So a bookmark always lies within a known
    window, and has that window's digest on all ranks, however far ahead each has loaded.
    """

    def __init__(
        self,
        identities: Sequence[Identity],
        weights: Sequence[Weights] | None,
        batching: Batching,
        start: Bookmark,
    ) -> None:
        names = [identity.name for identity in identities]
        self._schedule = Schedule(names, weights or [{0: 1}], start.total)
        self._batching = batching
        self._start = start._replace(positions=tuple(start.positions))
        self._is_mixture = weights is not None
        self._position = start.total  # The next step begins here.
        self._margin = 1 if self._is_mixture else batching.lookahead_rows
        self.sources = {
            number: SourceOrder(identities[number], batching.seed, at, wraps=self._is_mixture)
            for number, at in enumerate(self._start.positions)
            if self.has_weight_left(number, start.total)
        }
        self._first_weights = self._schedule.weights_in(0)
        self._soon: tuple[int, list[int]] = -1, []  # This is a phase, and `used_soon` in it.
        self._is_legacy = any(at.legacy_window is not None for at in self._start.positions)

    def has_weight_left(self, source: int, position: int) -> bool:
        return bool(self._schedule.ends[source] > position)

    def used_soon(self) -> list[int]:
        """Return the sources that have a weight in this phase of the schedule or in the next."""
        if (phase := self._schedule.phase_at(self._position)) != self._soon[0]:
            now, later = map(self._schedule.weights_in, (phase, phase + 1))
            self._soon = phase, [number for number in self.sources if now[number] or later[number]]
        return self._soon[1]

    def _offsets(self, steps: int) -> Ints:
        """Return for each source its offset after so many further steps."""
        bounds = self._batching.step_bounds(self._position, steps, self._end)
        return self._schedule.counts(int(bounds[-1]))

    @property
    def _end(self) -> int | None:
        """The position at which the epoch ends, once that is known."""
        return None if self._is_mixture or not self.sources[0].has_ended else self.sources[0].end

    @property
    def has_ended(self) -> bool:
        """Whether all steps of the epoch are planned."""
        return (end := self._end) is not None and self._batching.steps_in(end - self._position) <= 0

    def lacking(self) -> Iterator[int]:
        """Yield a source for as long as the next step needs another window of it.

        The first step also waits for all sources that have a weight then, to learn their columns.
        """
        offsets = self._offsets(1).tolist()
        for number, source in self.sources.items():
            if offsets[number] or self._first_weights[number]:
                while not source.is_complete and source.end < offsets[number] + self._margin:
                    yield number

    def upcoming(self) -> Iterator[tuple[int, WindowOrder, int]]:
        """Yield the sources whose next row is known, each with its window and position there."""
        offsets = self._offsets(0).tolist()
        for number, source in self.sources.items():
            offset = offsets[number]
            if source.has(offset) and self.has_weight_left(number, self._position):
                window = source.window_at(offset)
                yield number, window, offset - window.first

    def count_ready_steps(self, most: int) -> int:
        """Return how many steps the next plan can have with the windows that are known.

        A plan ends with the step that leaves a window of a stream, so that it can be freed then.
        """
        if (end := self._end) is not None:
            most = min(most, self._batching.steps_in(end - self._position))
        first = self._offsets(0)
        known, leaves, epoch_rows = np.full((3, len(first)), NEVER)
        for number, source in self.sources.items():
            if not source.is_complete:
                known[number] = max(source.end - self._margin, 0)
            if source.known.windows:
                window = source.known.listed_at(offset := first.item(number))
                if source.known.cycles and window is source.known.windows[-1]:
                    epoch_rows[number] = max(window.start.rows, self._batching.world_size)
                elif offset < window.end:
                    leaves[number] = window.end

        def is_too_many(steps: int) -> bool:
            if ((offsets := self._offsets(steps)) > known).any():
                return True
            epochs = ((offsets - first) // epoch_rows).sum()
            return steps > 1 and (
                epochs > _MOST_EPOCHS or (self._offsets(steps - 1) >= leaves).any()
            )

        if most <= 0 or not is_too_many(most):
            return max(most, 0)
        return bisect.bisect_left(range(1, most), True, key=is_too_many)

    def plan(self, steps: int) -> StepPlan:
        """Plan the next steps, which `count_ready_steps` must have allowed, and move past them."""
        step_bounds = self._batching.step_bounds(self._position, steps, self._end)
        positions, bounds, padding = self._batching.select(step_bounds, self._end)
        if padding:  # These positions lie past the end, and go round the last window again.
            last = self.sources[0].window_at(self.sources[0].end - 1)
            positions[-padding:] = last.first + (positions[-padding:] - last.end) % last.start.rows
        known = {number: source.known for number, source in self.sources.items()}
        if self._is_mixture and self._batching.world_size > 1:
            kept = self._count_legacy_steps(known, step_bounds[:-1])
            positions[bounds[kept] :] = deal(self._batching, step_bounds[kept:-1])
        picks = Picks(self._pick(positions))
        totals = step_bounds[1:].tolist()
        self._position = totals[-1]
        bookmarks_at = functools.partial(_mixture_bookmarks, self._schedule, self._start, known)
        if not self._is_mixture:
            bookmarks_at = functools.partial(_source_bookmarks, known[0])
        if self.has_ended:  # The last step leads to the next epoch, whatever its tail.
            repeated = padding > 0 and self._batching.tail == "even"
            end = Bookmark((self.sources[0].following,), repeated=repeated)
        else:
            [end] = bookmarks_at(totals[-1:])
        offsets = self._offsets(0).tolist()
        for number, source in self.sources.items():
            source.forget_before(offsets[number])
        bookmarks = itertools.chain(bookmarks_at(totals[:-1]), [end])
        return StepPlan(picks, bounds, padding, bookmarks, end)

    def _count_legacy_steps(self, known: dict[int, KnownWindows], firsts: Ints) -> int:
        """Release 0.2.0 dealt no step at random, and its order holds until all its epochs end."""

        def is_over(first: int) -> bool:
            positions = _MixturePositions(self._schedule, self._start, known, first)
            legacy = (n for n, at in enumerate(positions) if at.legacy_window is not None)
            return not any(self.has_weight_left(number, first) for number in legacy)

        if not self._is_legacy:
            return 0
        if not is_over(int(firsts[-1])):
            return len(firsts)
        self._is_legacy = False
        return bisect.bisect_left(firsts.tolist(), True, key=is_over)

    def _pick(self, positions: Ints) -> Iterator[WindowPick]:
        if not len(positions):  # A batch without rows still needs the columns of some window.
            return (WindowPick(n, window, positions, positions) for n, window, _ in self.upcoming())
        if not self._is_mixture:
            return self._pick_from(0, positions, np.arange(len(positions)))
        sources, offsets = self._schedule.locate(positions)
        slots = np.argsort(sources.astype(np.min_scalar_type(sources.max())), kind="stable")
        offsets, stops = offsets[slots], np.bincount(sources).cumsum().tolist()
        return (
            pick
            for number, (start, stop) in enumerate(itertools.pairwise([0, *stops]))
            if start < stop
            for pick in self._pick_from(number, offsets[start:stop], slots[start:stop])
        )

    def _pick_from(self, source: int, offsets: Ints, slots: Ints) -> Iterator[WindowPick]:
        for window, some in self.sources[source].split(offsets):
            yield WindowPick(source, window, offsets[some] - window.first, slots[some])

    def check_epoch(self, repeats: bool) -> None:
        """Raise if the epoch that has ended was whole, and yet too short for a step."""
        source = self.sources[0]
        if source.epoch_rows is not None:
            self._batching.check_has_a_step(source.epoch_rows, source.identity.kind)
        if repeats and source.epoch_rows == 0:
            raise ValueError(f"{source.identity.label} has no rows: {NO_ROWS_ADVICE}")

    def next_epoch(self) -> "Order":
        """Return the order of the epoch after this one, which must have ended."""
        source = self.sources[0]
        return Order([source.identity], None, self._batching, Bookmark((source.following,)))


def _mixture_bookmarks(
    schedule: Schedule, start: Bookmark, known: dict[int, KnownWindows], totals: list[int]
) -> Iterator[Bookmark]:
    return (Bookmark(_MixturePositions(schedule, start, known, total), total) for total in totals)


def _source_bookmarks(known: KnownWindows, offsets: list[int]) -> Iterator[Bookmark]:
    """This runs at each step of a plain loader, so it looks a window up only on entering it."""
    end, new = 0, tuple.__new__  # The constructor of a named tuple takes twice as long.
    for offset in offsets:
        if offset >= end:
            _, (epoch, number, _, rows, digest, legacy), first, end = known.listed_at(offset)
        position = new(Position, (epoch, number, offset - first, rows, digest, legacy))
        yield new(Bookmark, ((position,), 0, (), False))
