"""The order of one source: which row of which window is at each offset. Nothing here does I/O.

The rows of a dataset are counted in advance. Those of a stream's window are known only once it is
loaded, so the caller reports each window to `SourceOrder.add_window`.
"""

import bisect
import secrets
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from shuffled.loader.batching import NO_ROWS_ADVICE
from shuffled.loader.checkpoints import Identity, Position
from shuffled.rows.hashing.permutation import MOST_SORTED, EpochOrder, derived_seed
from shuffled.rows.ranges import Ints

_KEPT_ROWS = 1 << 13


class Permutation:
    """This permutes a window for a reader who goes through it from start to end.

    The permutation of a small window is made by sorting all its rows. Only the stretch that comes
    next is kept of that, since a mixture may be in thousands of such windows at once.
    """

    def __init__(self, seed: int | None, start: Position) -> None:
        self._seed = derived_seed(seed, b"window", start.window) if start.window else seed
        self._epoch, self._count = start.epoch, start.rows
        self._kept: tuple[int, Ints] | None = None  # These are the rows from some position on.

    def rows_at(self, positions: Ints) -> Ints:
        order = EpochOrder(self._seed, self._epoch, self._count)
        if self._seed is None or self._count > MOST_SORTED or not len(positions):
            return order.rows_at(positions)
        first, last = int(positions.min()), int(positions.max())
        if (kept := self._kept) and kept[0] <= first and last < kept[0] + len(kept[1]):
            return kept[1][positions - kept[0]].astype(np.int64)
        # With equal stretches, all sources of a mixture would sort again in the same step.
        rows = _KEPT_ROWS // 4 + secrets.randbelow(_KEPT_ROWS)
        following = np.arange(last, min(last + rows, self._count))
        self._kept = last, order.rows_at(following).astype(np.uint16)
        return order.rows_at(positions)


class WindowOrder(NamedTuple):
    """This is the permutation of one window in one epoch, and its place in its `SourceOrder`."""

    permutation: Permutation
    start: Position
    first: int  # The window has the offsets from `first` up to `end`.
    end: int


class KnownWindows(NamedTuple):
    """These are some consecutive windows of a source. Later windows do not change this."""

    windows: tuple[WindowOrder, ...] = ()
    cycles: bool = False  # The last window is a whole epoch, and each later epoch has it again.

    def position_at(self, offset: int) -> Position:
        """Return what a checkpoint records at an offset, which must lie in a window."""
        _, (epoch, number, _, rows, digest, legacy_window), first, _ = self.listed_at(offset)
        later, row = divmod(offset - first, rows)
        return Position(epoch + later, number, row, rows, digest, None if later else legacy_window)

    def listed_at(self, offset: int) -> WindowOrder:
        """Return the window that has this offset, or the last one if it lies beyond them all."""
        if offset >= (last := self.windows[-1]).first:
            return last
        return self.windows[bisect.bisect_right(self.windows, offset, key=lambda each: each.end)]


class SourceOrder:
    """This is the order of one source from a position on, as far as its windows are known.

    An *offset* counts the rows from that position, through all windows. A source of a mixture
    `wraps` from each epoch into the next. Any other ends with its epoch.
    """

    def __init__(self, identity: Identity, seed: int | None, start: Position, wraps: bool) -> None:
        self.identity = identity
        self.known = KnownWindows()
        self.following = start  # The next window to be added is used from here on.
        self.end = 0  # The offsets before this one are known.
        self.has_ended = False  # No window follows.
        # The known windows of this epoch have so many rows. It is None if some were skipped.
        self.epoch_rows = None if start.window or start.row else 0
        self._seed = seed
        self._wraps = wraps
        self._latest: WindowOrder | None = None  # `window_at` has made this for a later epoch.
        if identity.rows is not None:
            self.add_window(identity.rows, is_last=True, recurs=True)

    @property
    def is_complete(self) -> bool:
        """Whether the order needs no further window."""
        return self.has_ended or self.known.cycles

    def add_window(
        self, rows: int, is_last: bool, digest: str | None = None, recurs: bool = False
    ) -> None:
        """Add the window at `following`, which has so many rows and may end its epoch.

        If it `recurs`, it is the only window of this epoch and of all later ones.
        """
        epoch, number, skipped, *_, legacy_window = at = self.following
        at.check_window(self.identity.label, rows, digest)
        self.following = Position(epoch, number + 1, legacy_window=legacy_window)
        if is_last:
            self.following = Position(epoch + 1)
        if rows > skipped or (rows and recurs):
            start = at._replace(row=0, rows=rows, digest=digest)
            first, self.end = self.end - skipped, self.end - skipped + rows
            window = WindowOrder(Permutation(self._seed, start), start, first, self.end)
            self.known = KnownWindows((*self.known.windows, window), recurs and self._wraps)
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

    def has(self, offset: int) -> bool:
        """Return whether the row at this offset is known."""
        return offset < self.end or self.known.cycles

    def window_at(self, offset: int) -> WindowOrder:
        if offset < (window := self.known.listed_at(offset)).end:
            return window
        if not (self._latest and self._latest.first <= offset < self._latest.end):
            at = self.known.position_at(offset)
            start, first = at._replace(row=0), offset - at.row
            permutation = Permutation(self._seed, start)
            self._latest = WindowOrder(permutation, start, first, first + start.rows)
        return self._latest

    def split(self, offsets: Ints) -> Iterator[tuple[WindowOrder, slice]]:
        """Cut `offsets` into a slice for each window. They must go through the windows in order."""
        start = 0
        while start < len(offsets):
            window = self.window_at(offsets.item(start))
            stop = int(offsets.searchsorted(window.end))
            yield window, slice(start, stop)
            start = stop

    def forget_before(self, offset: int) -> None:
        """Drop the windows that no call with this offset or a later one needs."""
        windows, cycles = self.known
        if len(windows) > 1 and windows[0].end <= offset:
            kept = (each for each in windows[:-1] if each.end > offset)
            self.known = KnownWindows((*kept, windows[-1]), cycles)
