"""Reads shards: works out which bytes hold a dataset's rows, and makes rows of them again."""

from typing import Protocol, TypeVar

import numpy as np

from shuffled.base.errors import CorruptionError
from shuffled.rows import ranges, scatter
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Extents, Ints
from shuffled.rows.scatter import Scatter, Target
from shuffled.rows.schemas.schema import Schema
from shuffled.rows.stored import records
from shuffled.rows.stored.catalog import Catalog
from shuffled.rows.stored.records import OFFSET

T_co = TypeVar("T_co", covariant=True)


_FEW_ROWS = 256  # To look up so many takes less time than a further call of NumPy.
_NO_EXTENTS = Extents.of([], [], [])


class ShardIndex:
    """This finds the shard and the run that hold any row of a complete dataset.

    Each array has an item for each run, in the order of the rows.
    """

    def __init__(self, catalog: Catalog, digest: bytes) -> None:
        self.digest = digest.hex()  # Other rows, types, orders or shards give another.
        self.schema = catalog.schema
        self.groups = catalog.groups
        columns = np.zeros((8, catalog.runs), np.int64)
        for number, group in enumerate(catalog.groups):
            count, layout = len(group.position), group.schema.layout
            columns[:, group.position] = np.broadcast_arrays(
                number,
                np.arange(count),
                group.map_id,
                group.offset,
                records.index_bytes(layout, group.items[:, 0]),
                group.lane_widths.sum(axis=1),
                group.items[:, 0],
                group.items @ layout.item_bytes,
            )
        self.group, self.place_in_group, self.shard, self.offset = columns[:4]
        # `record_bytes` is valid only for a run without an index.
        self.index_bytes, self.record_bytes = columns[4:6]
        self.records_offset = self.offset + self.index_bytes
        self.has_index = bool(self.index_bytes.any())
        self.first_row, self._first_byte = map(ranges.offsets_of, columns[6:])
        self.count = int(self.first_row[-1])
        # These are the widths of the lanes, if all records are alike.
        self.even_widths: list[int] | None = None
        if len(self.groups) == 1 and not self.has_index:
            widths = self.groups[0].lane_widths
            self.even_widths = widths[0].tolist() if (widths == widths[0]).all() else None

    def rows_of(self, shard: int) -> range:
        return range(*self.first_row[self.shard.searchsorted([shard, shard + 1])].tolist())

    def runs_of(self, rows: Ints) -> Ints:
        """Find the run of each row.

        `rows` are sorted, so the shorter list can be looked up in the longer.
        """
        if len(rows) < max(len(self.first_row), _FEW_ROWS):
            return self.first_row.searchsorted(rows, "right") - 1
        return np.repeat(np.arange(len(self.shard)), np.diff(rows.searchsorted(self.first_row)))

    def sizes(self, shards: int) -> tuple[Ints, Ints]:
        """Return the rows and the bytes of each shard."""
        bounds = self.shard.searchsorted(np.arange(shards + 1))
        return np.diff(self.first_row[bounds]), np.diff(self._first_byte[bounds])

    def rows_in(self, size_bytes: int, start: int | None = None) -> int:
        """Estimate how many rows have this size: those from `start` on, or else random ones.

        The first row follows the last, as a small source of a mixture has many epochs in one fetch.
        """
        total_bytes = max(int(self._first_byte[-1]), 1)
        if start is None:
            return size_bytes * self.count // total_bytes
        start_byte = int(np.interp(start, self.first_row, self._first_byte))
        epochs, end_byte = divmod(start_byte + size_bytes, total_bytes)
        end = int(np.interp(end_byte, self._first_byte, self.first_row))
        return epochs * self.count + end - start


class RowRequest(Protocol[T_co]):
    """A request names some rows of a dataset, and says what to make of them.

    Both calls run off the event loop, unless the request is light and small.
    """

    @property
    def is_light(self) -> bool:
        """Whether both calls return at once."""

    def numbers(self) -> Ints: ...
    def decode(self, rows: Rows) -> T_co: ...


class TakePlan:
    """This plans the read of any rows of a dataset, and turns their records into rows.

    Fetch `index_extents` into `index`, then fetch the result of `extents` into a `target`, and
    then call `rows`.

    Records are asked for in stored order, in which a node gathers them fastest.
    """

    def __init__(self, shards: ShardIndex, wanted: Ints) -> None:
        self._shards = shards
        wanted, self._order = _sort(wanted, shards.count)
        self._runs = runs = shards.runs_of(wanted)
        self._within = wanted - shards.first_row.take(runs)
        self.index_extents = _NO_EXTENTS
        self._indexed = shards.index_bytes.take(runs).nonzero()[0] if shards.has_index else runs[:0]
        if len(self._indexed):
            runs, within = runs[self._indexed], self._within[self._indexed]
            entries = shards.offset[runs] + within * OFFSET.itemsize
            self.index_extents = Extents.of(shards.shard[runs], entries, 2 * OFFSET.itemsize)
        self.index = np.empty(len(self._indexed) * 2 * OFFSET.itemsize, np.uint8)

    def extents(self) -> tuple[Extents, int]:
        """Return the extents of the records, and their size."""
        shards, runs = self._shards, self._runs
        sizes = shards.record_bytes.take(runs)
        starts = self._within * sizes
        if len(self._indexed):
            bounds = self.index.view(OFFSET).reshape(-1, 2)
            starts[self._indexed], sizes[self._indexed] = bounds[:, 0], bounds[:, 1] - bounds[:, 0]
            if bounds.min() < 0 or sizes.min() < 0:
                raise CorruptionError("the index of a shard is not in order")
        starts += shards.records_offset.take(runs)
        self._targets = ranges.offsets_of(sizes)
        extents = Extents(shards.shard.take(runs), starts, sizes, self._targets[:-1])
        return extents if sizes.all() else extents[sizes > 0], self._targets.item(-1)

    def target(self) -> Target:
        """Allocate the memory that the records are fetched into."""
        if not scatter.pays_for(widths := self._shards.even_widths or []):
            return ranges.allocate(self._targets.item(-1))
        bounds = ranges.offsets_of(np.array(widths, np.int64))
        lanes = [ranges.allocate_rows(len(self._order), width) for width in widths]
        return Scatter(self._order, bounds[:-1], bounds[-1:].repeat(len(widths)), lanes)

    def rows(self, buffer: Target, stored: Schema) -> Rows:
        """Return the rows in the order asked and as `stored`."""
        shards = self._shards
        if isinstance(buffer, Scatter) or shards.even_widths is not None:
            schema, widths = shards.groups[0].schema, shards.even_widths or []
            if isinstance(buffer, Scatter):
                rows = Rows(schema.layout, len(self._order), buffer.lanes)
            else:
                rows = records.unpack_even(
                    schema.layout, buffer, widths, ranges.inverse(self._order)
                )
            return rows if stored is schema else stored.adopt(rows, schema)
        fetched = ranges.inverse(self._order)  # the number of each row's record in the buffer
        runs, starts = self._runs[fetched], self._targets[fetched]
        parts, places = [], []
        for number, group in enumerate(shards.groups):
            if len(mine := np.flatnonzero(shards.group[runs] == number)):
                in_group = shards.place_in_group[runs[mine]]
                layout = group.schema.layout
                rows = records.unpack(layout, buffer, starts[mine], group.lane_widths, in_group)
                parts.append(stored.adopt(rows, group.schema))
                places.append(mine)
        if len(parts) <= 1:
            return parts[0] if parts else Rows.empty(stored.layout)
        return Rows.concat(parts).take(np.argsort(np.concatenate(places)))


def _sort(rows: Ints, limit: int) -> tuple[Ints, Ints]:
    """Sort numbers below `limit`, and also return where each was."""
    bits = len(rows).bit_length()
    if len(rows) < _FEW_ROWS or limit >> (63 - bits):
        return rows[order := rows.argsort()], order
    # To sort words that hold both takes less than half as long.
    (words := rows << bits | np.arange(len(rows))).sort()
    return words >> bits, words & ((1 << bits) - 1)
