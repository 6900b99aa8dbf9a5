"""Puts the rows of one bucket in order, in bounded memory however large the bucket is.

A bucket that does not fit is cut into ranges of its keys, which wait on disk. Rows with equal keys
keep their order, and are told apart by their position, so no key is too frequent to be cut.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from shuffled.base.units import MIB
from shuffled.file_job import fragments, keys
from shuffled.file_job.exchange import LocalExchange, MemoryBudget
from shuffled.file_job.fragments import BucketSizes, RoutedRows
from shuffled.file_job.keys import SortKeys
from shuffled.rows.hashing import permutation
from shuffled.rows.hashing.keys import PartitionIds, id_type
from shuffled.rows.kernels import kernels, mix
from shuffled.rows.lanes import Lane, RowLayout, Rows
from shuffled.rows.ranges import Ints
from shuffled.sources import workers

STEP_BYTES = 16 * MIB  # Rows come in pieces of this size, and so do the output's row groups.
SAMPLES_PER_RANGE = 256
_MAX_RANGES = 64  # One pass cuts a bucket into at most this many ranges.
_PERMUTING_BYTES = 16  # Each row needs this much, beside two copies of the rows.
_SORTING_BYTES = 48

KeyOf = Callable[[Rows], SortKeys]


@dataclass(frozen=True)
class Bucket:
    """A bucket is the rows of one partition, which can be read as often as is needed."""

    # It yields all rows, in pieces of about the size that it is given.
    read: Callable[[float], Iterator[Rows]]
    layout: RowLayout
    rows: int
    size_bytes: int

    def load(self) -> Rows:
        return Rows.concat(list(self.read(math.inf)) or [Rows.empty(self.layout)])


@dataclass(frozen=True)
class WorkerLimits:
    """One worker may use this much memory, and spills to this folder."""

    memory_bytes: int
    folder: str | None


class KeyReservoir:
    """This takes a reservoir sample of keys, whose size stays the same however many come.

    Each row draws a number, and the rows with the least numbers stay.
    """

    def __init__(self, count: int, stream: int) -> None:
        self._count, self._next = count, stream
        self._draws = np.empty(0, np.uint64)
        self._entries: list[bytes] = []

    def choose(self, rows: int) -> Ints:
        """Choose those of the next rows whose keys the caller must pass to `add`."""
        draws = mix(np.arange(self._next + 1, self._next + 1 + rows, dtype=np.uint64))
        self._next += rows
        is_full = len(self._draws) == self._count
        chosen = np.flatnonzero(draws < self._draws.max()) if is_full else np.arange(rows)
        if len(chosen) > self._count:
            chosen = chosen[draws[chosen].argpartition(self._count)[: self._count]]
        self._draws = np.append(self._draws, draws[chosen])
        return chosen

    def add(self, found: list[bytes], positions: list[int]) -> None:
        entries = self._entries + [k + p.to_bytes(8) for k, p in zip(found, positions, strict=True)]
        least = self._draws.argsort()[: self._count]
        self._draws, self._entries = self._draws[least], [entries[at] for at in least.tolist()]

    def weighted(self, total: float) -> list[tuple[bytes, float]]:
        """Return each key with its position behind it, and its part of the `total` weight."""
        return [(entry, total / len(self._entries)) for entry in self._entries]


def bounds(entries: list[tuple[bytes, float]], count: int) -> SortKeys:
    """Choose up to `count - 1` of a sample's keys that cut it into ranges of equal weight."""
    if not entries:
        return keys.of_bytes([])
    entries = sorted(entries)
    weights = np.array([weight for _, weight in entries])
    middles = weights.cumsum() - weights / 2
    places = middles.searchsorted(np.arange(1, count) * (weights.sum() / count))
    return keys.of_bytes([entries[at][0] for at in places.clip(0, len(entries) - 1).tolist()])


def ranges_of(found: SortKeys, first: int, between: SortKeys) -> PartitionIds:
    """Find the range that each key lies in. The first key has the position `first`."""
    ids = np.empty(len(found.offsets) - 1, id_type(len(between.offsets)))
    kernels.bisect_strings(ids, *found, *between, first)
    return ids


def memory_to_permute(rows: int, size_bytes: int) -> int:
    return 2 * size_bytes + _PERMUTING_BYTES * rows


def memory_to_sort(rows: int, size_bytes: int) -> int:
    return 2 * size_bytes + _SORTING_BYTES * rows


def permuted(bucket: Bucket, seed: int, number: int, limits: WorkerLimits) -> Iterator[Rows]:
    """Yield the rows in the order that a shuffle with this seed gives to partition `number`."""
    if memory_to_permute(bucket.rows, bucket.size_bytes) <= limits.memory_bytes:
        order = permutation.permutation(seed, number, bucket.rows)
        yield from _taken(bucket.load(), order)
        return
    layout = RowLayout((*bucket.layout.lanes, Lane(0, 8)))

    def with_draws(size_bytes: float) -> Iterator[Rows]:
        done = 0
        for rows in bucket.read(size_bytes):
            draws = permutation.ranks(seed, number, done, rows.count).astype(">u8")
            yield Rows(layout, rows.count, [*rows.lanes, draws.view(np.uint8).reshape(-1, 8)])
            done += rows.count

    marked = Bucket(with_draws, layout, bucket.rows, bucket.size_bytes + 8 * bucket.rows)
    for rows in in_order(marked, lambda rows: keys.of_fixed(rows.lanes[-1]), limits):
        yield Rows(bucket.layout, rows.count, rows.lanes[:-1])


def in_order(bucket: Bucket, key_of: KeyOf, limits: WorkerLimits) -> Iterator[Rows]:
    for rows, order in sorted_parts(bucket, key_of, limits):
        yield from _taken(rows, order)
        del rows, order  # The next part needs their memory.


def sorted_parts(
    bucket: Bucket, key_of: KeyOf, limits: WorkerLimits
) -> Iterator[tuple[Rows, Ints]]:
    """Yield ranges of the keys that fit in memory, as rows with the order that sorts them."""
    needed = memory_to_sort(bucket.rows, bucket.size_bytes)
    if needed > limits.memory_bytes and bucket.rows > 2:
        count = min(math.ceil(1.5 * needed / limits.memory_bytes), _MAX_RANGES)
        yield from _by_ranges(bucket, key_of, limits, count)
    elif bucket.rows:
        rows, order = bucket.load(), np.empty(bucket.rows, np.int64)
        kernels.sort_strings(order, np.empty_like(order), *key_of(rows))
        yield rows, order


def _by_ranges(
    bucket: Bucket, key_of: KeyOf, limits: WorkerLimits, count: int
) -> Iterator[tuple[Rows, Ints]]:
    def numbered() -> Iterator[tuple[int, Rows]]:
        done = 0
        for rows in bucket.read(STEP_BYTES // 2):
            yield done, rows
            done += rows.count

    fitting = limits.memory_bytes * bucket.rows // (4 * bucket.size_bytes)
    sample = KeyReservoir(max(3, min(count * SAMPLES_PER_RANGE, fitting)), 0)
    for first, rows in numbered():
        if len(chosen := sample.choose(rows.count)):
            found = key_of(rows.take(chosen))
            sample.add([found.at(n) for n in range(len(chosen))], (first + chosen).tolist())
    between = bounds(sample.weighted(1), count)
    del sample
    exchange, sizes = LocalExchange(1, MemoryBudget(0), limits.folder), BucketSizes(count)
    try:
        routed = (RoutedRows(rows, ranges_of(key_of(rows), at, between)) for at, rows in numbered())
        exchange.write(0, sizes.counting(fragments.runs(routed, count)))

        def read(number: int, size_bytes: float) -> Iterator[Rows]:
            return fragments.rows_of(exchange.read(number), bucket.layout, size_bytes)

        for number in range(count):
            part = Bucket(functools.partial(read, number), bucket.layout, *sizes.of(number))
            # The part is smaller than the bucket, since a bound lies above a sampled row.
            yield from sorted_parts(part, key_of, limits)
    finally:
        exchange.release()


def _taken(rows: Rows, order: Ints) -> Iterator[Rows]:
    """Yield rows in an order, in the pieces that `recut` would make, which then need no copy."""
    weights, start = rows.layout.weights.tolist(), 0
    if len(weights) > 1:
        inner = zip(weights[1:], rows.positions(slice(None))[1:], strict=True)
        ends = (np.diff(sum(weight * firsts for weight, firsts in inner)) + weights[0])[order]
        np.cumsum(ends, out=ends)
    while start < rows.count:
        workers.check()
        if len(weights) > 1:
            stop = int(ends.searchsorted((ends[start - 1] if start else 0) + STEP_BYTES)) + 1
        else:
            stop = start + math.ceil(STEP_BYTES / weights[0])
        yield rows.take(order[start:stop])
        start = stop


def recut(pieces: Iterable[Rows]) -> Iterator[Rows]:
    """Cut rows into pieces whose ends depend on the values alone, and not on the memory."""
    waiting: list[Rows] = []
    room = STEP_BYTES
    for rows in pieces:
        while rows.weight() >= room:
            count = rows.reaching(room)
            yield Rows.concat([*waiting, rows.slice(0, count)])
            waiting, room, rows = [], STEP_BYTES, rows.slice(count, rows.count)
        if rows.count:
            waiting.append(rows)
            room -= rows.weight()
    if waiting:
        yield Rows.concat(waiting)
