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
from shuffled.rows.stored.catalog import Catalog, RunGroup
from shuffled.rows.stored.records import OFFSET

T_co = TypeVar("T_co", covariant=True)


_FEW_ROWS = 256  # To look up so many takes less time than a further call of NumPy.
_NO_EXTENTS = Extents.of([], [], [])
# A reader keeps the indexes of up to so many rows, once it has asked for this share of them. To
# verify one entry takes about as long as to fetch those of a whole page.
_MOST_KEPT_ROWS, _KEPT_FROM_SHARE = 1 << 21, 1 / 64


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
        self.has_index, self.all_have_index = self.index_bytes.any(), self.index_bytes.all()
        self.first_row, self._first_byte = map(ranges.offsets_of, columns[6:])
        self.count = int(self.first_row[-1])
        # These are the widths of the lanes, if all records are alike.
        self.even_widths: list[int] | None = None
        if len(self.groups) == 1 and not self.has_index:
            widths = self.groups[0].lane_widths
            self.even_widths = widths[0].tolist() if (widths == widths[0]).all() else None
        self._asked_rows = 0
        self._is_kept = np.zeros(catalog.runs, np.bool_)
        # The index of a run begins at its first row plus its number. Unused pages take no memory.
        can_keep = self.has_index and self.count <= _MOST_KEPT_ROWS
        self._kept = np.empty((self.count + catalog.runs) * can_keep, OFFSET)

    def runs_to_keep(self, runs: Ints) -> Ints | None:
        """Count a read of a row from each of these sorted runs.

        Return those whose whole index must be fetched for `keep`, or None to fetch single entries.
        """
        self._asked_rows += len(runs)
        if not len(self._kept) or self._asked_rows < self.count * _KEPT_FROM_SHARE:
            return None
        absent: Ints = runs[~self._is_kept.take(runs)]
        return absent[np.diff(absent, prepend=-1) > 0] if len(absent) else absent

    def keep(self, runs: Ints, indexes: Ints) -> None:
        """Several threads may do this at once, since they all write the same values."""
        counts = self.index_bytes[runs] // OFFSET.itemsize
        self._kept[ranges.expand(self.first_row[runs] + runs, counts)] = indexes
        self._is_kept[runs] = True

    def kept_bounds(self, rows: Ints, runs: Ints) -> tuple[Ints, Ints]:
        """Return where the records of some rows begin and end in their runs."""
        return self._kept.take(places := rows + runs), self._kept[1:].take(places)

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
        self._wanted = wanted
        self._runs = runs = shards.runs_of(wanted)
        self._within = wanted - shards.first_row.take(runs)
        self._indexed: slice | Ints = slice(None if shards.has_index else 0)
        if shards.has_index and not shards.all_have_index:
            self._indexed = shards.index_bytes.take(runs).nonzero()[0]
        runs = runs[self._indexed]
        self._new_runs = new = shards.runs_to_keep(runs)
        self.index_extents = _NO_EXTENTS
        if new is None and len(runs):
            entries = shards.offset[runs] + self._within[self._indexed] * OFFSET.itemsize
            self.index_extents = Extents.of(shards.shard[runs], entries, 2 * OFFSET.itemsize)
        elif new is not None and len(new):
            whole = shards.shard[new], shards.offset[new], shards.index_bytes[new]
            self.index_extents = Extents.of(*whole)
        self.index = np.empty(self.index_extents.size_bytes, np.uint8)

    def _bounds(self) -> tuple[Ints, Ints]:
        """Return where the records that have an index begin and end in their runs."""
        entries = self.index.view(OFFSET)
        if self._new_runs is None:
            return entries[::2], entries[1::2]
        if len(self._new_runs):
            self._shards.keep(self._new_runs, entries)
        return self._shards.kept_bounds(self._wanted[self._indexed], self._runs[self._indexed])

    def extents(self) -> tuple[Extents, int]:
        """Return the extents of the records, and their size."""
        shards, runs = self._shards, self._runs
        sizes = shards.record_bytes.take(runs)
        starts = self._within * sizes
        if shards.has_index:
            firsts, stops = self._bounds()
            starts[self._indexed], sizes[self._indexed] = firsts, stops - firsts
            if (firsts | stops | sizes[self._indexed]).min(initial=0) < 0:
                raise CorruptionError("the index of a shard is not in order")
        starts += shards.records_offset.take(runs)
        self._targets = ranges.offsets_of(sizes)
        extents = Extents(shards.shard.take(runs), starts, sizes, self._targets[:-1])
        has_neighbours = len(runs) > _FEW_ROWS and starts[0] + sizes[0] == starts[1]
        if has_neighbours and not scatter.pays_for(shards.even_widths or []):
            firsts = extents.range_starts()  # A whole shard is then read in a few long extents.
            sizes = np.add.reduceat(sizes, firsts)
            extents = Extents(extents.output[firsts], starts[firsts], sizes, self._targets[firsts])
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

        def unpack(group: RunGroup, mine: slice | Ints) -> Rows:
            in_group = shards.place_in_group[runs[mine]]
            layout, widths = group.schema.layout, group.lane_widths
            rows = records.unpack(layout, buffer, starts[mine], widths, in_group)
            return stored.adopt(rows, group.schema)

        if len(shards.groups) == 1 and len(runs):
            return unpack(shards.groups[0], slice(None))
        parts, places = [], []
        for number, group in enumerate(shards.groups):
            if len(mine := np.flatnonzero(shards.group[runs] == number)):
                parts.append(unpack(group, mine))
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
