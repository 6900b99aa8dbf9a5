"""The two steps that find duplicates. They move only keys and positions, and never whole rows.

Equal keys meet in one bucket, in the order of the input. Sorting it puts them side by side, and
the positions of all but the first go back to their maps.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from shuffled.file_job import columns, fragments, keys, ordering
from shuffled.file_job.exchange import Exchange
from shuffled.file_job.fragments import BucketSizes, RoutedRows
from shuffled.file_job.keys import SortKeys
from shuffled.file_job.map_input import POSITIONS, ROW_BITS, MapInput
from shuffled.rows import ranges
from shuffled.rows.hashing import keys as hashing
from shuffled.rows.kernels import kernels
from shuffled.rows.lanes import LENGTH, Lane, RowLayout, Rows, lengths_lane

_KEYED = RowLayout((Lane(0, 8), Lane(0, LENGTH.itemsize, opens=1), Lane(1, 1)))


def send_keys(
    map_input: MapInput, names: Sequence[str], exchange: Exchange, buckets: int
) -> tuple[BucketSizes, int]:
    """Send the keys of a map's rows to their buckets, each with its position.

    A row whose key is all null is no duplicate of another, so it sends none. Return the buckets'
    sizes and the number of all rows.
    """
    count = 0

    def routed() -> Iterator[RoutedRows]:
        nonlocal count
        for batch in (batch for batch in map_input.batches(names) if batch.count):
            count += batch.count
            parts = [columns.sort_keys([values]) for values in batch.keys(names)]
            found, numbers = keys.side_by_side(parts), batch.position + np.arange(batch.count)
            positions = ranges.bytes_of(numbers).reshape(-1, 8)
            lanes = [positions, lengths_lane(found.lengths), found.data.reshape(-1, 1)]
            rows = Rows(_KEYED, batch.count, lanes)
            ids = hashing.partitions_of([hashing.of_ranges(*found)], buckets)
            if (is_null := np.logical_and.reduce([part.nulls for part in parts])).any():
                rows, ids = rows.take(np.flatnonzero(~is_null)), ids[~is_null]
            yield RoutedRows(rows, ids)

    sizes = BucketSizes(buckets)
    exchange.write(map_input.map_id, sizes.counting(fragments.runs(routed(), buckets)))
    return sizes, count


def _keys(rows: Rows) -> SortKeys:
    return SortKeys(rows.lanes[2].reshape(-1), rows.offsets[1])


def send_duplicates(
    exchange: Exchange,
    number: int,
    size: tuple[int, int],
    duplicates: Exchange,
    maps: int,
    limits: ordering.WorkerLimits,
) -> int:
    """Send the positions of a bucket's duplicates to their maps, and return how many there are."""

    def read(size_bytes: float) -> Iterator[Rows]:
        return fragments.rows_of(exchange.read(number), _KEYED, size_bytes)

    def routed() -> Iterator[RoutedRows]:
        last = None
        bucket = ordering.Bucket(read, _KEYED, *size)
        for rows, order in ordering.sorted_parts(bucket, _keys, limits):
            found, repeats = _keys(rows), np.empty(rows.count, np.uint8)
            kernels.mark_repeats(repeats, order, *found)
            repeats[0], last = found.at(order[0]) == last, found.at(order[-1])
            numbers = rows.lanes[0].reshape(-1).view(np.int64).take(order[repeats.view(np.bool_)])
            del rows, order, found  # The next part needs their memory.
            ids = (numbers >> ROW_BITS).astype(hashing.id_type(maps))
            lane = ranges.bytes_of(numbers).reshape(-1, 8)
            yield RoutedRows(Rows(POSITIONS, len(numbers), [lane]), ids)

    sizes = BucketSizes(maps)
    duplicates.write(number, sizes.counting(fragments.runs(routed(), maps)))
    return int(sizes.rows.sum())
