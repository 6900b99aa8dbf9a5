"""How a shuffle's bytes are spread over its partitions, in bounded space. No I/O.

A writer takes a map's tally from the indexes that it makes anyway, and the registry adds them up.
So skew shows while a shuffle is still being written, and looking at it reads no data.
"""

import functools

import numpy as np

from shuffled.rows.ranges import Ints

MAX_TALLY_BINS = 1024  # past so many partitions, neighbours are counted together


_BYTES = np.dtype("<i8")


@functools.lru_cache(maxsize=16)
def _edges(partitions: int) -> Ints:
    width = -(-partitions // MAX_TALLY_BINS)
    return np.append(np.arange(0, partitions, width), partitions)


class Tally:
    """A tally counts bytes by bin. A bin is one partition, or a range where there are many."""

    def __init__(self, partitions: int) -> None:
        self.edges = _edges(partitions)
        self.sizes = np.zeros(len(self.edges) - 1, _BYTES)
        self.maps = 0

    def add_run(self, index: Ints, item_bytes: Ints) -> None:
        starts = index.take(self.edges, axis=0) @ item_bytes
        self.sizes += starts[1:] - starts[:-1]

    def pack(self) -> bytes:
        return self.sizes.tobytes()

    def add_map(self, packed: bytes) -> None:
        """Add a map's tally. One of another length is left out, and does not fail its commit."""
        if len(packed) == self.sizes.nbytes:
            self.sizes += np.frombuffer(packed, _BYTES)
            self.maps += 1
