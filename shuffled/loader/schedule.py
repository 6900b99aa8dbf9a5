"""Which source of a mixture fills each position. Golden values in the tests fix it.

The sources are the leaves of a Huffman tree over their weights. Each branch deals its positions to
its two sides as evenly as can be, so it errs by half a row at most. The branches above a source
grow at least as the Fibonacci numbers do, so their errors add up to less than 1.7 rows for it.

A *phase* is a range of positions in which no weight changes. Each has a tree of its own.
"""

import bisect
import heapq
import itertools
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

from shuffled.rows.ranges import Ints

_ALL = 1 << 50  # The weights are made integers that add up to this.
NEVER = np.iinfo(np.int64).max

# A source has each of these weights from the position that is its key on. The keys rise from 0.
Weights = Mapping[int, float]


class _Tree:
    """This Huffman tree is kept as arrays, so that one level takes a few calls for any width.

    The first nodes are the sources, and the last is the root.
    """

    def __init__(self, names: Sequence[str], weights: Sequence[float]) -> None:
        total = sum(map(Fraction, weights))
        sizes = [max(1, round(Fraction(each) / total * _ALL)) if each else 0 for each in weights]
        # The names break ties, so that the order of the sources has no say.
        nodes = [(size, names[node], node) for node, size in enumerate(sizes) if size]
        sides = [(node, node) for node in range(len(sizes))]
        heapq.heapify(nodes)
        while len(nodes) > 1:
            a, b = heapq.heappop(nodes), heapq.heappop(nodes)
            heapq.heappush(nodes, (a[0] + b[0], min(a[1], b[1]), len(sizes)))
            sizes.append(a[0] + b[0])
            sides.append((a[2], b[2]))
        self._sources, self._root = len(names), nodes[0][2]
        self._sizes, self._sides = np.array(sizes), np.array(sides)
        self._levels: list[Ints] = []  # These are the branches at each depth.
        level = np.array([self._root])
        while len(level := level[level >= self._sources]):
            self._levels.append(level)
            level = self._sides[level].reshape(-1)

    def _to_first_side(self, branches: Ints, counts: Ints) -> tuple[Ints, Ints]:
        """Return how many of so many positions go to the first side, and whether the next does.

        Floats come close, and the exact remainder corrects them.
        """
        size, share = self._sizes[branches], self._sizes[self._sides[branches, 0]]
        close = (counts * (share / size)).astype(np.int64)
        # Both products overflow alike, so their difference is right.
        error, remainders = np.divmod(counts * share + size // 2 - close * size, size)
        return close + error, (remainders + share >= size).astype(np.int64)

    def counts(self, total: int) -> Ints:
        counts = np.zeros(len(self._sizes), np.int64)
        counts[self._root] = total
        for branches in self._levels:
            first, _ = self._to_first_side(branches, counts[branches])
            counts[self._sides[branches]] = np.stack([first, counts[branches] - first], 1)
        return counts[: self._sources]

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        nodes, counts = np.full(len(positions), self._root), positions.copy()
        while len(open_ := np.flatnonzero(nodes >= self._sources)):
            branches, mine = nodes[open_], counts[open_]
            first, is_first = self._to_first_side(branches, mine)
            counts[open_] = np.where(is_first, first, mine - first)
            nodes[open_] = self._sides[branches, 1 - is_first]
        return nodes, counts


class Schedule:
    """A schedule gives each position from `start` on to a source, in the shares of the weights."""

    def __init__(self, names: Sequence[str], weights: Sequence[Weights], start: int = 0) -> None:
        self._names = names
        self._weights = [(list(each), list(each.values())) for each in weights]
        keys = sorted({key for each in weights for key in each})
        self._firsts = keys[bisect.bisect_right(keys, start) - 1 :]  # The phases begin here.
        self._trees: dict[int, _Tree] = {}
        self._before = [-self._tree(0).counts(start - self._firsts[0])]  # These precede each phase.
        # Each source has no weight from this position on.
        self.ends = np.array([_end_of(each) for each in weights])

    def phase_at(self, position: int) -> int:
        return bisect.bisect_right(self._firsts, position) - 1

    def weights_in(self, phase: int) -> list[float]:
        first = self._firsts[min(phase, len(self._firsts) - 1)]
        return [values[bisect.bisect_right(keys, first) - 1] for keys, values in self._weights]

    def _tree(self, phase: int) -> _Tree:
        if (tree := self._trees.get(phase)) is None:
            tree = _Tree(self._names, self.weights_in(phase))
            # Two threads may be here, so the dict is replaced and never changed.
            self._trees = dict([*self._trees.items()][-15:]) | {phase: tree}
        return tree

    def _counts_before(self, phase: int) -> Ints:
        for done in range(len(self._before) - 1, phase):
            rows = self._firsts[done + 1] - self._firsts[done]
            self._before.append(self._before[done] + self._tree(done).counts(rows))
        return self._before[phase]

    def counts(self, position: int) -> Ints:
        """Return for each source how many positions it fills from the start up to this one."""
        phase = self.phase_at(position)
        return self._counts_before(phase) + self._tree(phase).counts(position - self._firsts[phase])

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """Return the source of each position, and how many it has filled before that one.

        The positions must go through the phases in order.
        """
        phases = range(self.phase_at(positions[0]), self.phase_at(positions[-1]) + 1)
        cuts = positions.searchsorted(self._firsts[phases.start + 1 : phases.stop])
        found = []
        for phase, some in zip(phases, np.split(positions, cuts), strict=True):
            sources, counts = self._tree(phase).locate(some - self._firsts[phase])
            found.append((sources, counts + self._counts_before(phase)[sources]))
        all_sources, all_counts = zip(*found, strict=True)
        return np.concatenate(all_sources), np.concatenate(all_counts)


def _end_of(weights: Weights) -> int:
    ends = itertools.islice([*weights, NEVER], 1, None)
    return max((end for end, each in zip(ends, weights.values(), strict=True) if each), default=0)
