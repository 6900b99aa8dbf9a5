"""The two halves of a seeded shuffle: rows drawn into partitions, then each partition permuted.

Together they give a uniform permutation of all rows. Both count instead of keeping a generator's
state, so neither batching nor NumPy's version has a say. Golden values in the tests fix them.
"""

import struct

import numpy as np
import xxhash

from shuffled.rows import keys
from shuffled.rows.keys import PartitionIds, Words
from shuffled.rows.ranges import Ints


def _draws(purpose: bytes, seed: int, stream: int, start: int, count: int) -> Words:
    """Part of an endless sequence of random words, in which none comes twice."""
    digest = xxhash.xxh3_128_intdigest(purpose + struct.pack("<QQ", seed, stream))
    words = np.arange(start, start + count, dtype=np.uint64)
    words *= keys.GAMMA
    words += np.uint64(digest % 2**64)
    keys.mix(words)
    words ^= np.uint64(digest >> 64)  # else all streams would be windows on one sequence
    return words


def scatter(seed: int, map_id: int, first_row: int, count: int, partitions: int) -> PartitionIds:
    """The partitions of `count` rows of a map, from its row `first_row` on."""
    return keys.partitions_of([_draws(b"scatter", seed, map_id, first_row, count)], partitions)


def permutation(seed: int, partition: int, count: int) -> Ints:
    # There are no ties, so every sorting algorithm gives the same order.
    return np.argsort(keys.mix(_draws(b"permute", seed, partition, 0, count)))
