"""Which source of a mixture fills each position. Golden values in the tests fix it.

The sources are the leaves of a Huffman tree over their weights. Each branch deals its positions to
its two sides as evenly as can be, so it errs by half a row at most. The branches above a source
grow at least as the Fibonacci numbers do, so their errors add up to less than 1.7 rows for it.
"""

import heapq
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from shuffled.rows.ranges import Ints

_ALL = 1 << 50  # The weights are made integers that add up to this.


class _Subtree(NamedTuple):
    """This is a part of the Huffman tree: either one source, or a branch with two sides."""

    weight: int
    name: str  # It breaks ties, so that the order of the sources has no say
    source: int = -1
    sides: tuple["_Subtree", ...] = ()

    def to_first_side(self, counts: Ints) -> Ints:
        """Return how many of so many positions go to the first side.

        Floats come close, and the exact remainder corrects them.
        """
        share = self.sides[0].weight
        close = (counts * (share / self.weight)).astype(np.int64)
        # Both products overflow alike, so their difference is right.
        remainders = counts * share + self.weight // 2 - close * self.weight
        return close + remainders // self.weight


class Schedule:
    """A schedule gives each position to a source, in the shares of the weights."""

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        total = sum(map(Fraction, weights))
        nodes = [
            _Subtree(max(1, round(Fraction(weight) / total * _ALL)), name, source)
            for source, (name, weight) in enumerate(zip(names, weights, strict=True))
            if weight
        ]
        heapq.heapify(nodes)
        while len(nodes) > 1:
            a, b = heapq.heappop(nodes), heapq.heappop(nodes)
            heapq.heappush(nodes, _Subtree(a.weight + b.weight, min(a.name, b.name), sides=(a, b)))
        self._root, self._sources = nodes[0], len(names)

    def counts(self, totals: Ints) -> Ints:
        """Return for each source how many of the first `totals` positions it fills."""
        counts, waiting = np.zeros((self._sources, len(totals)), np.int64), [(self._root, totals)]
        for node, mine in waiting:
            if node.sides:
                first = node.to_first_side(mine)
                waiting += zip(node.sides, (first, mine - first), strict=True)
            else:
                counts[node.source] = mine
        return counts

    def locate(self, positions: Ints) -> list[tuple[int, Ints, Ints]]:
        """Return each source, which of `positions` it fills, and how many it filled before each."""
        found, waiting = [], [(self._root, np.arange(len(positions)), positions)]
        for node, which, mine in waiting:
            if node.sides:
                before = node.to_first_side(mine)
                is_first = node.to_first_side(mine + 1) > before
                waiting.append((node.sides[0], which[is_first], before[is_first]))
                waiting.append((node.sides[1], which[~is_first], (mine - before)[~is_first]))
            else:
                found.append((node.source, which, mine))
        return found
