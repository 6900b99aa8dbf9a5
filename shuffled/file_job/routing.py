"""The bucket of each row: first its side of `--split`, and then its partition on that side."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.units import KIB
from shuffled.file_job import columns, ordering
from shuffled.file_job.keys import Keys
from shuffled.file_job.map_input import ROW_BITS, Piece, Source
from shuffled.file_job.plan import Request, Side, SortColumn
from shuffled.rows.hashing import keys as hashing
from shuffled.rows.hashing import permutation
from shuffled.rows.hashing.keys import PartitionIds
from shuffled.rows.kernels import mix
from shuffled.rows.ranges import Ints
from shuffled.sources.formats.format import Format, Values

_SAMPLED_KEY_BYTES = 1 * KIB
# Mixed into the hash of `--split-by`, so that a side says nothing about a partition. Users rely on
# a value's side for ever.
_SPLIT_SALT = np.uint64(0x5350_4C49_545F_4259)


@dataclass(frozen=True)
class Sorting:
    columns: Sequence[SortColumn]
    # For the columns of CSV that lack the first notation of numbers. None stands for text.
    notations: Mapping[str, int | None] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def notation(self, name: str) -> int | None:
        return self.notations.get(name, 0)

    def typed(self, format: Format, found: list[Values]) -> list[Values]:
        return [
            each if (how := self.notation(name)) is None else format.as_numbers(each, name, how)
            for name, each in zip(self.names, found, strict=True)
        ]

    def keys(self, typed: list[Values]) -> Keys:
        return columns.sort_keys(typed, [column.is_descending for column in self.columns])


class Survey(NamedTuple):
    rows: int
    sample: list[tuple[bytes, float]]
    clues: dict[str, dict[str, str]]  # about the notation of each column
    seen: set[str]


def survey(source: Source, sorting: Sorting, wanted: int) -> Survey:
    """Counts a map's rows, and for `--sort` samples up to `wanted` of its keys."""
    sample, rows = ordering.Sample(wanted, source.map_id << ROW_BITS), 0
    size_bytes = max(1, sum(split.size_bytes for split in source.splits))
    clues: dict[str, dict[str, str]] = {name: {} for name in sorting.names}
    for piece in source.pieces(sorting.names):
        rows += piece.kept_count
        if not (sorting.columns and piece.kept_count):
            continue
        places = sample.choose(piece.kept_count)
        chosen = places if piece.kept is None else piece.kept[places]
        typed = sorting.typed(source.format, cells := source.values(piece, sorting.names))
        for name, values in zip(sorting.names, cells, strict=True):
            if (notation := sorting.notation(name)) is not None:
                clues[name] = source.format.clues(values, notation) | clues[name]
        if len(chosen):
            found = sorting.keys([columns.take(values, chosen) for values in typed])
            starts = [found.at(number)[:_SAMPLED_KEY_BYTES] for number in range(len(chosen))]
            sample.add(starts, (piece.position + chosen).tolist())
    return Survey(rows, sample.weighted(size_bytes), clues, source.seen)


@dataclass(frozen=True)
class Router:
    request: Request
    sides: list[Side]
    sorting: Sorting
    bounds: list[Keys]  # for `--sort`, between the partitions of each side
    rows_before: Ints  # for `--split`, the rows before each map, and after the last

    @property
    def buckets(self) -> int:
        return self.sides[-1].buckets.stop

    def route(self, source: Source, piece: Piece) -> PartitionIds:
        """For the rows that are kept."""
        request, counts = self.request, [len(side.buckets) for side in self.sides]
        if request.by:
            words = [
                piece.of_kept(columns.words(each)) for each in source.values(piece, request.by)
            ]
            within = [hashing.partitions_of(words, count) for count in counts]
        elif request.sort:
            values = self.sorting.typed(source.format, source.values(piece, self.sorting.names))
            found = self.sorting.keys(values)
            within = [
                piece.of_kept(ordering.ranges_of(found, piece.position, b)) for b in self.bounds
            ]
        else:
            rows = source.map_id, piece.kept_before, piece.kept_count
            within = [permutation.scatter(request.seed or 0, *rows, count) for count in counts]
        if len(self.sides) == 1:
            return within[0]
        sides, ids = (
            self._sides(source, piece),
            np.empty(piece.kept_count, hashing.id_type(self.buckets)),
        )
        for number, side in enumerate(self.sides):
            here = sides == number
            ids[here] = within[number][here].astype(ids.dtype) + side.buckets.start
        return ids

    def _sides(self, source: Source, piece: Piece) -> Any:
        ends = [side.share_before_next for side in self.sides[:-1]]
        if self.request.split_by:
            words = hashing.combine(
                [columns.words(v) for v in source.values(piece, self.request.split_by)]
            )
            draws = mix(mix(piece.of_kept(words) ^ _SPLIT_SALT)) >> np.uint64(11)
            return np.searchsorted(ends, draws / 2**53, "right")
        # The rows draw places in a random order of all rows, so the shares are exact.
        total = int(self.rows_before[-1])
        first = self.rows_before[source.map_id] + piece.kept_before
        if first + piece.kept_count > self.rows_before[source.map_id + 1]:
            raise ValueError(f"{piece.file} has changed while it was read")
        order = permutation.EpochOrder(self.request.seed or 0, 0, total)
        places = order.rows_at(np.arange(first, first + piece.kept_count))
        return np.searchsorted([round(end * total) for end in ends], places, "right")
