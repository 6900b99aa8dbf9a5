"""Which positions of a mixture's step go to which rank. Golden values in the tests fix it.

The sources take turns in a fixed pattern, so with a fixed share of each step, a rank could get one
source alone. Each step is therefore permuted at random, and a rank works out only its own share.
"""

import math

import numpy as np

from shuffled.loader.batching import Batching
from shuffled.rows.hashing.keys import Words
from shuffled.rows.hashing.permutation import derived_seed
from shuffled.rows.kernels import GAMMA, mix
from shuffled.rows.ranges import Ints

_ROUNDS = 4


def deal(batching: Batching, firsts: Ints) -> Ints:
    """Return this rank's positions, in rising order, of the steps that begin at `firsts`."""
    size, count = batching.batch_size, batching.step_rows
    salt = np.uint64(derived_seed(batching.seed or 0, b"dealing", 0) or 0)
    keys = np.repeat(mix(firsts.astype(np.uint64) * GAMMA + salt), size)
    places = np.tile(batching.rank * size + np.arange(size), len(firsts))
    base, outside = math.isqrt(count - 1) + 1, np.arange(len(places))
    while len(outside):  # A place that leaves the step goes through the network again.
        places[outside] = _network(places[outside], keys[outside], base)
        outside = outside[places[outside] >= count]
    # A small network is uneven, but after a random rotation each place is as likely as any.
    places = (places + (keys % np.uint64(count)).astype(np.int64)) % count
    return (firsts[:, None] + np.sort(places.reshape(-1, size))).reshape(-1)


def _network(numbers: Ints, keys: Words, base: int) -> Ints:
    """Permute the pairs of digits in this base by a Feistel network, each number by its own key."""
    high, low = np.divmod(numbers, base)
    for number in range(_ROUNDS):
        words = mix((low * _ROUNDS + number + 1).astype(np.uint64) * GAMMA + keys)
        high += ((words >> np.uint64(32)) * np.uint64(base) >> np.uint64(32)).astype(np.int64)
        high, low = low, high - base * (high >= base)
    result: Ints = high * base + low
    return result
