"""Decides where sequences go among rows of one length. It sees only their lengths."""

from typing import Literal, NamedTuple

import numpy as np

from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Ints

TooLong = Literal["raise", "split", "truncate"]


class Layout(NamedTuple):
    """A layout places runs of tokens, each of which is a sequence or a part of one.

    A place counts through all rows, and the runs are in the order of their places. A separator
    counts as the last token of its sequence.
    """

    length: int
    used: Ints  # Each row begins with so many tokens, and the rest of it is padding.
    places: Ints
    sizes: Ints
    sequences: Ints  # Each run is from the sequence of this number,
    skipped: Ints  # and begins after so many of its tokens.

    @property
    def row_places(self) -> Ints:
        return np.arange(len(self.used)) * self.length

    def starts(self) -> Ints:
        """Return the places at which a run, a row or a row's padding begins, in rising order."""
        rows = self.row_places
        padding = (rows + self.used)[self.used < self.length]
        starts = np.sort(
            np.concatenate([self.places[self.sizes > 0], rows, padding]), kind="stable"
        )
        return starts[np.diff(starts, prepend=-1) > 0]


def end_to_end(sizes: Ints, length: int) -> Layout:
    """Join the sequences in their order, so that a sequence may go on in the next row."""
    offsets = ranges.offsets_of(sizes)
    used = np.minimum(offsets[-1] - np.arange(0, offsets[-1], length), length)
    return Layout(length, used, offsets[:-1], sizes, np.arange(len(sizes)), np.zeros_like(sizes))


def best_fit(sizes: Ints, length: int, too_long: TooLong) -> Layout:
    """Take the sequences from the longest down, and put each into the fullest row that has room."""
    if too_long == "raise" and len(long := np.flatnonzero(sizes > length)):
        raise ValueError(
            f"sequence {long[0]} has {sizes[long[0]]} tokens with any separator, and whole=True "
            f"cannot fit it into a row of {length}. The longest has {sizes.max()}: pass a larger "
            "length to pack, or too_long='split' or too_long='truncate'"
        )
    counts = -(-sizes // length) if too_long == "split" else np.minimum(sizes, 1)
    sequences = np.repeat(np.arange(len(sizes)), counts)
    skipped = ranges.expand(np.zeros_like(counts), counts) * length
    sizes = np.minimum(sizes[sequences] - skipped, length)

    order = _stable_order(length - sizes, length)
    places, used, links = np.empty((3, len(sizes)), np.int64)
    waiting = np.empty(sizes.max(initial=0), np.int64)
    kernels.best_fit(places, sizes[order], length, used, links, waiting)
    used = used[: np.count_nonzero(used)]

    by_place = _stable_order(places // length, len(used))
    order = order[by_place]
    return Layout(length, used, places[by_place], sizes[order], sequences[order], skipped[order])


def _stable_order(keys: Ints, limit: int) -> Ints:
    """NumPy sorts keys of 16 bits in linear time."""
    return np.argsort(keys.astype(np.uint16) if limit <= 1 << 16 else keys, kind="stable")
