"""The bucket of each row: first its side of `--split`, and then its partition on that side."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.units import KIB
from shuffled.file_job import columns, ordering
from shuffled.file_job.keys import SortKeys
from shuffled.file_job.map_input import ROW_BITS, InputBatch, MapInput
from shuffled.file_job.plan import JobOptions, Side, SortColumn
from shuffled.rows.hashing import keys as hashing
from shuffled.rows.hashing import permutation
from shuffled.rows.hashing.keys import PartitionIds
from shuffled.rows.kernels import mix
from shuffled.rows.ranges import Ints
from shuffled.sources.formats.format import Format, Values

_SAMPLED_KEY_BYTES = 1 * KIB
# This is mixed into the hash of `--split-by`, so that a side says nothing about a partition. Users
# rely on a value's side for ever.
_SPLIT_SALT = np.uint64(0x5350_4C49_545F_4259)


@dataclass(frozen=True)
class Sorting:
    """This turns the columns of `--sort` into sort keys."""

    format: Format
    columns: Sequence[SortColumn]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def keys(self, found: list[Values]) -> SortKeys:
        ranks = list(map(self.format.ranks, self.names, found))
        return columns.sort_keys(ranks, [column.is_descending for column in self.columns])


class MapSurvey(NamedTuple):
    """This is what a first pass has found out about one map, before any row is routed."""

    rows: int
    sample: list[tuple[bytes, float]]


def survey(map_input: MapInput, sorting: Sorting, keys: int, all_bytes: int) -> MapSurvey:
    """Count a map's rows, and sample its share of so many keys from an input of that size."""
    size_bytes = map_input.size_bytes
    sample = ordering.KeyReservoir(1 + keys * size_bytes // all_bytes, map_input.map_id << ROW_BITS)
    rows = 0
    for batch in map_input.batches(sorting.names):
        rows += batch.kept_count
        if keys and batch.kept_count and len(places := sample.choose(batch.kept_count)):
            chosen = places if batch.kept is None else batch.kept[places]
            found = sorting.keys([columns.take(each, chosen) for each in batch.keys(sorting.names)])
            starts = [found.at(number)[:_SAMPLED_KEY_BYTES] for number in range(len(chosen))]
            sample.add(starts, (batch.position + chosen).tolist())
    return MapSurvey(rows, sample.weighted(max(size_bytes, 1)))


@dataclass(frozen=True)
class Router:
    """The router decides which bucket each row goes to."""

    options: JobOptions
    sides: list[Side]
    sorting: Sorting
    bounds: list[SortKeys]  # For `--sort`, these keys lie between the partitions of each side.
    rows_before: Ints  # For `--split`, this counts the rows before each map, and then all rows.

    @property
    def buckets(self) -> int:
        return self.sides[-1].buckets.stop

    @property
    def _texts(self) -> list[str]:
        """The user has said that these columns are text."""
        types = self.sorting.format.context.options.types
        return [name for name, kind in types.items() if kind == "text"]

    def route(self, map_input: MapInput, batch: InputBatch) -> PartitionIds:
        """Return the bucket of each row that is kept."""
        options, counts = self.options, [len(side.buckets) for side in self.sides]
        if options.by:
            words = batch.words(options.by, self._texts)
            within = [hashing.partitions_of(words, count) for count in counts]
        elif options.sort:
            found = self.sorting.keys(batch.keys(self.sorting.names))
            within = [
                batch.of_kept(ordering.ranges_of(found, batch.position, b)) for b in self.bounds
            ]
        else:
            within = [
                np.concatenate([permutation.scatter(options.seed or 0, *d, n) for d in batch.draws])
                for n in counts
            ]
        if len(self.sides) == 1:
            return within[0]
        sides, ids = (
            self._sides(map_input, batch),
            np.empty(batch.kept_count, hashing.id_type(self.buckets)),
        )
        for number, side in enumerate(self.sides):
            here = sides == number
            ids[here] = within[number][here].astype(ids.dtype) + side.buckets.start
        return ids

    def _sides(self, map_input: MapInput, batch: InputBatch) -> Any:
        ends = [side.share_before_next for side in self.sides[:-1]]
        if self.options.split_by:
            words = hashing.combine(batch.words(self.options.split_by, self._texts))
            draws = mix(mix(words ^ _SPLIT_SALT)) >> np.uint64(11)
            return np.searchsorted(ends, draws / 2**53, "right")
        # The rows draw places in a random order of all rows, so the shares are exact.
        total = int(self.rows_before[-1])
        first = self.rows_before[map_input.map_id] + batch.kept_before
        if first + batch.kept_count > self.rows_before[map_input.map_id + 1]:
            raise ValueError(f"{batch.file} has changed while it was read")
        order = permutation.EpochOrder(self.options.seed or 0, 0, total)
        places = order.rows_at(np.arange(first, first + batch.kept_count))
        return np.searchsorted([round(end * total) for end in ends], places, "right")
