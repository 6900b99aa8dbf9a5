"""Random orders: of a seeded shuffle, and of a dataset's epochs.

A shuffle draws rows into partitions and then permutes each, which together is a uniform
permutation of all rows. Everything here counts instead of keeping a generator's state, so neither
batching nor NumPy's version has a say. Golden values in the tests fix it.
"""

import math
import struct

import numpy as np
import xxhash

from shuffled.base.caching import cached
from shuffled.rows.hashing import keys
from shuffled.rows.hashing.keys import PartitionIds, Words
from shuffled.rows.kernels import kernels, mix
from shuffled.rows.ranges import Ints

MOST_SORTED = 1 << 16  # An epoch of up to so many rows is permuted by sorting them.
_ROUNDS = 8


def _seeds(purpose: bytes, seed: int, stream: int) -> Words:
    """Return the seeds of an endless sequence of random words, in which none comes twice."""
    digest = xxhash.xxh3_128_intdigest(purpose + struct.pack("<QQ", seed, stream))
    # Without the second, all streams would be windows on one sequence. A third mixes once more.
    return np.array([digest % 2**64, digest >> 64, 0], np.uint64)


def _draws(purpose: bytes, seed: int, stream: int, start: int, count: int) -> Words:
    kernels.draw(words := np.empty(count, np.uint64), _seeds(purpose, seed, stream)[:2], start)
    return words


def scatter(seed: int, map_id: int, first_row: int, count: int, partitions: int) -> PartitionIds:
    """Return the partitions of `count` rows of a map, from its row `first_row` on."""
    return keys.partitions_of([_draws(b"scatter", seed, map_id, first_row, count)], partitions)


def ranks(seed: int, partition: int, first_row: int, count: int) -> Words:
    """Return the words by which `permutation` sorts some rows of a partition."""
    return mix(_draws(b"permute", seed, partition, first_row, count))


def permutation(seed: int, partition: int, count: int) -> Ints:
    order = np.empty(count, np.int64)
    kernels.permute(order, np.empty_like(order), _seeds(b"permute", seed, partition))
    return order


def derived_seed(seed: int | None, purpose: bytes, number: int) -> int | None:
    """Derive a separate seed for each purpose and number. None stays None."""
    return None if seed is None else int(_seeds(purpose, seed, number)[0])


class EpochOrder:
    """This permutation of `count` rows is computed where it is needed, and never stored.

    It is a Feistel network over pairs of digits in base ceil(sqrt(count)). The few results that lie
    past `count` go through it again. A network over small digits is measurably uneven, so few rows
    are sorted by random words instead. Without a seed, the rows stay in their order.
    """

    def __init__(self, seed: int | None, epoch: int, count: int) -> None:
        self._count = count
        self._base = math.isqrt(max(count - 1, 0)) + 1
        self._stream = None if seed is None else (b"epoch" + struct.pack("<Q", count), seed, epoch)

    @cached
    def _sorted(self) -> Ints:
        assert self._stream is not None
        return np.argsort(mix(_draws(*self._stream, 0, self._count)))

    def rows_at(self, positions: Ints) -> Ints:
        if self._stream is None:
            return positions
        if self._count <= MOST_SORTED:
            return self._sorted[positions]
        round_keys = mix(_draws(*self._stream, 0, _ROUNDS))
        rows = self._network(positions, round_keys)
        while len(outside := np.flatnonzero(rows >= self._count)):
            rows[outside] = self._network(rows[outside], round_keys)
        return rows

    def _network(self, numbers: Ints, round_keys: Words) -> Ints:
        kernels.feistel(numbers := numbers.astype(np.int64), round_keys, self._base)
        return numbers
