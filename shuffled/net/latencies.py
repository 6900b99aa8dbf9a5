"""How long requests took, in plain numbers that cost a request next to nothing. No I/O."""

import bisect
import math

BOUNDS_S = (0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10.0, math.inf)


class Latencies:
    """This class counts durations in the buckets of a histogram, for the metrics."""

    def __init__(self) -> None:
        self.counts = [0] * len(BOUNDS_S)  # each above the bound before, up to its own
        self.total_s = 0.0

    def add(self, duration_s: float) -> None:
        self.counts[bisect.bisect_left(BOUNDS_S, duration_s)] += 1
        self.total_s += duration_s
