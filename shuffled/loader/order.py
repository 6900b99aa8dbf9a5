"""The order of the rows: which row of which window of which source is at each position.

Nothing here does I/O. The rows of a dataset are counted in advance. Those of a stream's window are
known only once it is loaded, so the caller reports each window to `SourceOrder.add_window`.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shuffled.base.errors import ConflictError
from shuffled.loader.batching import NO_ROWS_ADVICE, Batching
from shuffled.loader.cursor import Bookmark, Identity, Position
from shuffled.loader.schedule import Schedule
from shuffled.rows.hashing.permutation import EpochOrder, derived_seed
from shuffled.rows.ranges import Ints


class WindowOrder(NamedTuple):
    """This is the permutation of one window in one epoch, and its place in its `SourceOrder`."""

    permutation: EpochOrder
    start: Position
    following: Position  # The next window starts here.
    first: int  # The window has the offsets from `first` up to `end`.
    end: int


class WindowPick(NamedTuple):
    """These are the rows that a plan takes from one window in one epoch."""

    source: int
    window: WindowOrder
    positions: Ints  # They count from the start of the window's permutation.
    slots: Ints  # They say where each row goes among all rows of the plan.

    def rows(self) -> Ints:
        """Return the numbers that the rows have in the window. This is most of an order's work."""
        return self.window.permutation.rows_at(self.positions)


class StepPlan(NamedTuple):
    """A plan says which rows are in one rank's batches of some consecutive steps."""

    picks: list[WindowPick]
    bounds: list[int]  # Each batch has the slots between two of these.
    padding: int  # So many of the last slots repeat a row, to fill the last step of an epoch.
    bookmarks: Iterator[Bookmark]  # There is one after each step.
    end: Bookmark  # This is the last of them.

    @property
    def repeated(self) -> list[bool]:
        """For each step, whether its batch only repeats a row. Only an epoch's last one can."""
        return [False] * (len(self.bounds) - 2) + [self.end.repeated]


class SourceOrder:
    """This is the order of one source from a position on, as far as its windows are known.

    An *offset* counts the rows from that position, through all windows. A source of a mixture
    `wraps` from each epoch into the next. Any other ends with its epoch.
    """

    def __init__(self, identity: Identity, seed: int | None, start: Position, wraps: bool) -> None:
        self.identity = identity
        self.following = start  # The next window to be added is used from here on.
        self.end = 0  # The offsets before this one are known.
        self.has_ended = False  # No window follows.
        # The known windows of this epoch have so many rows. It is None if some were skipped.
        self.epoch_rows = None if start.window or start.row else 0
        self._seed = seed
        self._start = start
        self._wraps = wraps
        self._windows: list[WindowOrder] = []

    def add_window(self, rows: int, is_last: bool) -> None:
        """Add the window at `following`, which has so many rows and may end its epoch."""
        epoch, number, skipped, expected = self.following
        if skipped and rows != expected:
            raise ConflictError(
                f"window {number} of {self.identity.label} has {rows} rows, but had {expected} "
                "when the checkpoint was made: its files or prepare have changed"
            )
        self.following = Position(epoch + 1) if is_last else Position(epoch, number + 1)
        if rows > skipped:
            seed = derived_seed(self._seed, b"window", number) if number else self._seed
            permutation, start = EpochOrder(seed, epoch, rows), Position(epoch, number, 0, rows)
            first, self.end = self.end - skipped, self.end - skipped + rows
            self._windows.append(WindowOrder(permutation, start, self.following, first, self.end))
        if self.epoch_rows is not None:
            self.epoch_rows += rows
        if is_last and self._wraps:
            if self.epoch_rows == 0:
                raise ValueError(
                    f"{self.identity.label} has no rows, so it cannot fill its share: "
                    f"{NO_ROWS_ADVICE}"
                )
            self.epoch_rows = 0
        self.has_ended = is_last and not self._wraps

    def reaches(self, end: int) -> bool:
        """Return whether the order is known up to that offset, or ends before it.

        A dataset always is, since each of its further epochs is the same window again.
        """
        while self.identity.rows is not None and self.end < end and not self.has_ended:
            self.add_window(self.identity.rows, is_last=True)
        return self.end >= end or self.has_ended

    def window_at(self, offset: int) -> WindowOrder:
        return self._windows[bisect.bisect_right(self._windows, offset, key=lambda each: each.end)]

    def split(self, offsets: Ints) -> Iterator[tuple[WindowOrder, slice]]:
        """Cut `offsets` into a slice for each window. They must go through the windows in order."""
        stops = offsets.searchsorted([window.end for window in self._windows]).tolist()
        for window, start, stop in zip(self._windows, [0, *stops], stops, strict=False):
            if start < stop:
                yield window, slice(start, stop)

    def positions_at(self, offsets: Ints) -> Iterator[Position]:
        """Return what a checkpoint records at each of these offsets, which must not fall."""
        return _positions_at(offsets.tolist(), self._start, iter(self._windows.copy()))

    def forget_before(self, offset: int) -> None:
        """Drop the windows that no call with this offset or a later one needs."""
        del self._windows[: bisect.bisect_left(self._windows, offset, key=lambda each: each.end)]


def _positions_at(
    offsets: list[int], position: Position, windows: Iterator[WindowOrder]
) -> Iterator[Position]:
    previous = end = 0
    for offset in offsets:
        if offset != previous:
            while end < offset:
                _, (epoch, number, _, rows), following, first, end = next(windows)
            position = Position(epoch, number, offset - first, rows) if offset < end else following
            previous = offset
        yield position


class Order:
    """An order plans one rank's steps, from a bookmark to the end of that bookmark's epoch.

    The positions of all ranks count from the same start, and each step takes the next ones. With
    `weights` the sources are a mixture, whose order has no end.
    """

    def __init__(
        self,
        identities: Sequence[Identity],
        weights: Sequence[float] | None,
        batching: Batching,
        start: Bookmark,
    ) -> None:
        self.sources = {
            number: SourceOrder(identity, batching.seed, position, wraps=weights is not None)
            for number, (identity, position) in enumerate(
                zip(identities, start.positions, strict=True)
            )
            if weights is None or weights[number]
        }
        self._batching = batching
        self._start = start
        self._is_mixture = weights is not None
        self._schedule = Schedule([identity.name for identity in identities], weights or [1])
        self._before = self._schedule.counts(np.array([start.total]))
        self._position = start.total  # The next step begins here.
        self._margin = batching.lookahead_rows if weights is None else 1

    def _offsets(self, steps: int) -> Ints:
        """Return for each source its offset before the next step, and after each of `steps`."""
        positions = self._batching.step_bounds(self._position, steps, self._end)
        return self._schedule.counts(positions) - self._before

    @property
    def _end(self) -> int | None:
        """The position at which the epoch ends, once that is known."""
        return None if self._is_mixture or not self.sources[0].has_ended else self.sources[0].end

    @property
    def has_ended(self) -> bool:
        """Whether all steps of the epoch are planned."""
        return (end := self._end) is not None and self._batching.steps_in(end - self._position) <= 0

    def lacks_window(self, source: int) -> bool:
        """Return whether the next step cannot be planned without another window of this source."""
        return not self.sources[source].reaches(self._offsets(1)[source, 1] + self._margin)

    def upcoming(self) -> Iterator[tuple[int, WindowOrder, int]]:
        """Yield each source's number, the window of its next row, and that row's position in it."""
        offsets = self._offsets(0)[:, 0].tolist()
        for number, source in self.sources.items():
            window = source.window_at(offsets[number])
            yield number, window, offsets[number] - window.first

    def count_ready_steps(self, most: int) -> int:
        """Return how many steps the next plan can have with the windows that are known.

        A plan ends with the step that leaves a window of a stream, so that it can be freed then.
        """
        steps, all_offsets = most, self._offsets(most)
        for number, source in self.sources.items():
            offsets = all_offsets[number]
            if not source.reaches(offsets[-1] + self._margin):
                steps = min(steps, int((offsets[1:] + self._margin <= source.end).sum()))
            elif source.has_ended:
                steps = min(steps, self._batching.steps_in(source.end - self._position))
            if steps > 0 and source.identity.rows is None:
                steps = min(steps, int(offsets.searchsorted(source.window_at(offsets[0]).end)))
        return max(steps, 0)

    def plan(self, steps: int) -> StepPlan:
        """Plan the next steps, which `count_ready_steps` must have allowed, and move past them."""
        offsets = self._offsets(steps)[:, 1:]
        step_bounds = self._batching.step_bounds(self._position, steps, self._end)
        positions, bounds, padding = self._batching.select(step_bounds, self._end)
        if padding:  # These positions lie past the end, and go round the last window again.
            last = self.sources[0].window_at(self.sources[0].end - 1)
            positions[-padding:] = last.first + (positions[-padding:] - last.end) % last.start.rows
        picks = self._pick(positions)
        self._position = int(step_bounds[-1])
        repeated = padding > 0 and self._batching.tail == "even"
        bookmarks = self._bookmarks(offsets, repeated)
        [end] = self._bookmarks(offsets[:, -1:], repeated)
        for number, source in self.sources.items():
            source.forget_before(offsets[number, -1])
        return StepPlan(picks, bounds, padding, bookmarks, end)

    def _pick(self, positions: Ints) -> list[WindowPick]:
        if not len(positions):  # A batch without rows still needs the columns of some window.
            return [WindowPick(n, window, positions, positions) for n, window, _ in self.upcoming()]
        picks = []
        for number, slots, counts in self._schedule.locate(positions):
            offsets = counts - self._before[number]
            for window, some in self.sources[number].split(offsets):
                picks.append(WindowPick(number, window, offsets[some] - window.first, slots[some]))
        return picks

    def _bookmarks(self, offsets: Ints, repeated: bool) -> Iterator[Bookmark]:
        """Return the bookmark after each of the last planned steps, given the offsets there."""
        if not self._is_mixture:  # The last step leads to the next epoch, whatever its tail.
            source = self.sources[0]
            positions = source.positions_at(offsets[0, :-1] if self.has_ended else offsets[0])
            ending = [Bookmark((source.following,), repeated=repeated)] if self.has_ended else []
            return itertools.chain(map(Bookmark, zip(positions)), ending)
        steps, step_rows = offsets.shape[1], self._batching.step_rows
        columns = [
            self.sources[number].positions_at(offsets[number])
            if number in self.sources
            else itertools.repeat(position, steps)
            for number, position in enumerate(self._start.positions)
        ]
        totals = itertools.count(self._position - (steps - 1) * step_rows, step_rows)
        return map(Bookmark, zip(*columns, strict=True), totals)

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
