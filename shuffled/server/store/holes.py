"""The free stretches of an arena. No I/O."""

import bisect
from collections.abc import Iterator


class Holes:
    """Gives out the lowest stretch that fits, so that the pages in use are those used before."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._holes = [(0, size_bytes)]  # sorted, and no two touch

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return iter(self._holes)

    @property
    def top(self) -> int:
        """Where the highest stretch in use ends."""
        is_free_above = self._holes and self._holes[-1][1] == self._size_bytes
        return self._holes[-1][0] if is_free_above else self._size_bytes

    def take(self, size_bytes: int) -> int | None:
        for place, (start, end) in enumerate(self._holes):
            if start + size_bytes <= end:
                rest = [(start + size_bytes, end)] if start + size_bytes < end else []
                self._holes[place : place + 1] = rest
                return start
        return None

    def give_back(self, start: int, size_bytes: int) -> tuple[int, int]:
        """Returns the hole that the stretch is now part of."""
        holes, end = self._holes, start + size_bytes
        first = stop = bisect.bisect(holes, (start, end))
        if first and holes[first - 1][1] == start:
            first -= 1
            start = holes[first][0]
        if stop < len(holes) and holes[stop][0] == end:
            end = holes[stop][1]
            stop += 1
        holes[first:stop] = [(start, end)]
        return start, end
