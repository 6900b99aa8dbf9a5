"""Which shards each window of a stream's epoch has. Golden values in the tests fix it."""

import numpy as np

from shuffled.base.units import MIB
from shuffled.rows import ranges
from shuffled.rows.hashing.permutation import EpochOrder, derived_seed
from shuffled.rows.ranges import Ints

FIRST_WINDOW_BYTES = 32 * MIB  # The first window has at most this, and then they double.
MAX_WINDOW_SHARDS = 1 << 16


def cut_epoch(sizes: Ints, window_bytes: int, seed: int | None, epoch: int) -> list[Ints]:
    """Return the sorted shards of each window of an epoch.

    A window ends at the shard that brings it nearest to its size.
    """
    order = EpochOrder(derived_seed(seed, b"shards", 0), epoch, len(sizes))
    shards = order.rows_at(np.arange(len(sizes)))
    offsets = ranges.offsets_of(sizes[shards])
    middles, windows, start = offsets[:-1] + sizes[shards] // 2, [], 0
    size_bytes = window_bytes if epoch else max(1, min(window_bytes // 4, FIRST_WINDOW_BYTES))
    while start < len(shards):
        fits = int(middles.searchsorted(offsets[start] + size_bytes, "right"))
        stop = min(max(fits, start + 1), start + MAX_WINDOW_SHARDS)
        windows.append(np.sort(shards[start:stop]))
        start, size_bytes = stop, min(2 * size_bytes, window_bytes)
    return windows
