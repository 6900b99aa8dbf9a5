"""Which shards each window of a stream's epoch has. Golden values in the tests fix it.

Files are often sorted, by topic or by date, so a window mixes well only if it draws evenly from
all of them. The shards are therefore lined up file by file, and dealt to the windows like cards.
"""

from typing import NamedTuple

import numpy as np
import xxhash

from shuffled.base.caching import cached
from shuffled.base.units import GIB, MIB, format_size
from shuffled.rows import ranges
from shuffled.rows.hashing.permutation import EpochOrder, derived_seed
from shuffled.rows.ranges import Ints

DEFAULT_WINDOW_BYTES = 1 * GIB, 2 * GIB, 4 * GIB, 8 * GIB  # The first that mixes well is taken.
MIXING_SHARDS = 16  # A window with so many mixes well.
MIXING_FILES = 14  # They should come from so many files.
FEWEST_SHARDS = 4  # A default window with fewer is refused.
MAX_WINDOW_SHARDS = 1 << 16
FIRST_CONSECUTIVE_BYTES = 32 * MIB


class ShardLayout(NamedTuple):
    """This is all that the windows depend on. It has nothing that a copy of the files changes."""

    sizes: Ints  # Each shard takes up so many bytes of the files.
    files: Ints  # This numbers the file of each shard. Files that share a shard count as one.
    # A row group is as large as so many shards, and only one of them has its rows.
    shards_per_row_group: int = 1


class _Cards(NamedTuple):
    """These are what is dealt. A card is one shard, or enough neighbours to hold a row group."""

    bounds: Ints  # Each card has the shards between two of these.
    sizes: Ints
    files: Ints

    @classmethod
    def of(cls, layout: ShardLayout) -> "_Cards":
        counts = np.bincount(layout.files)
        cards = np.maximum(counts // layout.shards_per_row_group, 1)
        files = np.repeat(np.arange(len(counts)), cards)
        within = np.arange(len(files)) - ranges.offsets_of(cards)[files]
        firsts = ranges.offsets_of(counts)[files] + within * counts[files] // cards[files]
        return cls(np.append(firsts, counts.sum()), np.add.reduceat(layout.sizes, firsts), files)

    def count_windows(self, window_bytes: int) -> int:
        """A card that is larger than a window fills only one."""
        size_bytes = int(np.minimum(self.sizes, window_bytes).sum())
        fewest = -(-int(self.bounds[-1]) // MAX_WINDOW_SHARDS)
        return max((2 * size_bytes + window_bytes) // (2 * window_bytes), fewest)

    def deal(self, windows: int, seed: int, epoch: int) -> list[Ints]:
        """Return the cards of each window. It has its share of each file, give or take one card.

        Files whose cards have about the same size lie together, so the windows are even in bytes
        too. Files change places only within one round of dealing, so neighbours stay apart.
        """

        def random(purpose: bytes, count: int) -> Ints:
            order = EpochOrder(derived_seed(seed, purpose, 0), epoch, count)
            return order.rows_at(np.arange(count))

        counts = np.bincount(self.files)
        _, magnitudes = np.frexp(self.sizes[ranges.offsets_of(counts)[:-1]])
        by_size, rounds = np.argsort(magnitudes, kind="stable"), np.empty_like(counts)
        rounds[by_size] = ranges.offsets_of(counts[by_size])[:-1] // windows
        of_files = [key[self.files] for key in (random(b"files", len(counts)), rounds, magnitudes)]
        line = np.lexsort([random(b"cards", len(self.files)), *of_files])
        return [line[first::windows] for first in random(b"windows", windows).tolist()]

    def ramp(self, window: Ints) -> list[Ints]:
        """Cut a window into a small one and ones that double, as far as all still mix well."""
        enough = min(self._count_files(window), MIXING_FILES)
        windows, count = [], MIXING_SHARDS
        while 2 * count <= len(window):
            places = (2 * np.arange(count) + 1) * len(window) // (2 * count)
            head, rest = window[places], np.delete(window, places)
            if min(self._count_files(head), self._count_files(rest)) >= enough:
                windows.append(head)
                window = rest
            count *= 2
        return [*windows, window]

    def _count_files(self, cards: Ints) -> int:
        return len(set(self.files[cards].tolist()))

    def shards_of(self, cards: Ints) -> Ints:
        cards = np.sort(cards)
        firsts, counts = self.bounds[cards], self.bounds[cards + 1] - self.bounds[cards]
        starts = ranges.offsets_of(counts)
        return np.repeat(firsts - starts[:-1], counts) + np.arange(starts[-1])


def default_window_bytes(layout: ShardLayout) -> int:
    """Return the smallest default window that mixes well, or raise if none mixes at all."""
    cards, largest = _Cards.of(layout), DEFAULT_WINDOW_BYTES[-1]
    total_bytes = int(cards.sizes.sum())
    if total_bytes > largest and total_bytes * FEWEST_SHARDS > largest * len(cards.sizes):
        raise ValueError(
            f"the files can be read only in shards of about "
            f"{format_size(total_bytes // len(cards.sizes))}, so even a window of "
            f"{format_size(largest)} holds fewer than {FEWEST_SHARDS}, and would hardly mix them: "
            "pass window, which may be small if the rows are shuffled already, or run "
            "`shuffled shuffle` first to get small, shuffled files"
        )
    # Large shards count by their bytes, since many tiny ones beside them do not help to mix.
    count = total_bytes**2 / max(float(np.square(cards.sizes, dtype=float).sum()), 1)
    counts, fitting = np.bincount(cards.files), []
    for size_bytes in DEFAULT_WINDOW_BYTES:
        windows = cards.count_windows(size_bytes)
        if windows == 1 or round(count / windows) >= MIXING_SHARDS:
            if np.minimum(counts / windows, 1).sum() >= min(len(counts), MIXING_FILES):
                return size_bytes
            fitting.append(size_bytes)
    return min(fitting, default=largest)


def cut_consecutively(sizes: Ints, window_bytes: int, seed: int | None, epoch: int) -> list[Ints]:
    """Cut the shards' order into windows, which in epoch 0 begin small and double.

    Without a seed, this keeps the order of the files. With one, it is the cut of release 0.2.0. A
    window ends at the shard that brings it nearest to its size.
    """
    order = EpochOrder(derived_seed(seed, b"shards", 0), epoch, len(sizes))
    shards = order.rows_at(np.arange(len(sizes)))
    offsets = ranges.offsets_of(sizes[shards])
    middles, windows, start = offsets[:-1] + sizes[shards] // 2, [], 0
    first_bytes = max(1, min(window_bytes // 4, FIRST_CONSECUTIVE_BYTES))
    size_bytes = window_bytes if epoch else first_bytes
    while start < len(shards):
        fits = int(middles.searchsorted(offsets[start] + size_bytes, "right"))
        stop = min(max(fits, start + 1), start + MAX_WINDOW_SHARDS)
        windows.append(np.sort(shards[start:stop]))
        start, size_bytes = stop, min(2 * size_bytes, window_bytes)
    return windows


class EpochWindows:
    """These are the sorted shards of each window of one epoch."""

    def __init__(self, shards: list[Ints], layout: ShardLayout) -> None:
        self.shards = shards
        self._layout = layout

    @cached
    def digests(self) -> list[str]:
        """For each window, a digest of which parts of the files have come up to its end.

        While that stays the same, the later windows have all other rows, whatever those are.
        """
        sizes, files, _ = self._layout
        file_sizes = np.bincount(files, sizes).astype(np.int64)[files]
        so_far, digests = xxhash.xxh3_64(seed=len(sizes)), []
        for shards in self.shards:
            so_far.update(np.r_[len(shards), shards, file_sizes[shards]].astype("<i8").tobytes())
            digests.append(so_far.hexdigest())
        return digests


class WindowCutter:
    """This cuts the epochs of one stream into windows, and remembers the last few."""

    def __init__(self, layout: ShardLayout, window_bytes: int) -> None:
        self._layout = layout
        self._window_bytes = window_bytes
        self._cards = _Cards.of(layout)
        self._count = self._cards.count_windows(window_bytes)
        self._whole = EpochWindows([np.arange(len(layout.sizes))], layout)
        self._recent: dict[object, EpochWindows] = {}

    def cut(self, seed: int | None, epoch: int, legacy_window: int | None = None) -> EpochWindows:
        """With a `legacy_window`, the epoch is cut as release 0.2.0 did for that many bytes."""
        if seed is not None and legacy_window is None and epoch and self._count == 1:
            return self._whole
        if (windows := self._recent.get(key := (seed, epoch, legacy_window))) is None:
            windows = EpochWindows(self._cut(seed, epoch, legacy_window), self._layout)
            # Two threads may be here, so the dict is replaced and never changed.
            self._recent = dict([*self._recent.items()][-2:]) | {key: windows}
        return windows

    def _cut(self, seed: int | None, epoch: int, legacy_window: int | None) -> list[Ints]:
        if seed is None or legacy_window is not None:
            size_bytes = legacy_window or self._window_bytes
            return cut_consecutively(self._layout.sizes, size_bytes, seed, epoch)
        windows = self._cards.deal(self._count, seed, epoch)
        if epoch == 0:
            windows[:1] = self._cards.ramp(windows[0])
        return list(map(self._cards.shards_of, windows))
