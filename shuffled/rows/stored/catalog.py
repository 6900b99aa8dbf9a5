"""Reads map outputs: works out which bytes hold which rows, and makes rows of them again.

A fragment is the rows of one partition in one run. A read has three steps, each one request to each
node: the footers (once), the index entries of the wanted partitions, and the fragments. This module
plans them; the client fetches.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shuffled.protocol.node import INDEX
from shuffled.rows import ranges, scatter
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import ALIGNMENT, Bytes, Extents, Ints
from shuffled.rows.scatter import Scatter, Target
from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import Schema, decoding, unpack
from shuffled.rows.stored.formats import RunFormat
from shuffled.rows.stored.meta import OutputMeta, joint_schema

_INDEX_GAP = 64  # Up to this many unwanted entries are cheaper to fetch than to skip.

# This returns the order for the rows of a partition, from its place in a plan and their number.
Order = Callable[[int, int], Ints]


@dataclass(frozen=True)
class RunGroup:
    """A group is all runs that have one stored schema. Each array has a row for each run."""

    schema: Schema
    position: Ints  # This numbers the runs of all groups, in the order of their rows.
    map_id: Ints
    offset: Ints  # The run's index begins here in its output.
    items: Ints  # This counts the items of each level.
    lane_offsets: Ints  # In a map, the run's lanes begin here.
    lane_widths: Ints  # A mask that was left out has the width 0.

    def __getitem__(self, runs: slice) -> Self:
        schema, *arrays = vars(self).values()
        return type(self)(schema, *(array[runs] for array in arrays))

    @property
    def entry_bytes(self) -> int:
        return self.schema.layout.levels * INDEX.itemsize


class Catalog:
    """The catalog locates every run of a complete collection, and has their joint schema."""

    def __init__(
        self,
        metas: Sequence[bytes],
        meta_of: Ints,
        footers: Sequence[memoryview],
        format: RunFormat,
    ) -> None:
        parsed = [OutputMeta.unpack(meta) for meta in metas]
        firsts = sorted(np.unique(meta_of, return_index=True)[1].tolist())
        self.schema = joint_schema(
            ((first, parsed[meta_of[first]]) for first in firsts), format.noun
        )
        self.runs = 0
        listed: dict[bytes, list[tuple[int, int, Any, Any]]] = {}
        with decoding("an output's footer"):
            for map_id, (meta, footer) in enumerate(zip(meta_of.tolist(), footers, strict=True)):
                for stored, items, masked in unpack(footer):
                    run = (self.runs, map_id, items, masked)
                    listed.setdefault(parsed[meta].stored[stored], []).append(run)
                    self.runs += 1
            self.groups = self._lay_out(listed, format)

    def _lay_out(
        self, listed: dict[bytes, list[tuple[int, int, Any, Any]]], format: RunFormat
    ) -> list[RunGroup]:
        sizes, maps = np.zeros(self.runs, np.int64), np.zeros(self.runs, np.int64)
        drafts = []
        for stored, runs in listed.items():
            schema = unpack_schema(stored)
            layout = schema.layout
            position, map_id, items = (np.array([r[i] for r in runs], np.int64) for i in range(3))
            usual = np.array([0 if lane.mask else lane.width for lane in layout.lanes], np.int64)
            widths = np.tile(usual, (len(runs), 1))
            for row, (*_, masked) in enumerate(runs):
                if masked:
                    widths[row, masked] = 1
            lane_bytes = items[:, layout.lane_levels] * widths
            index_bytes = format.index_bytes(layout, items[:, 0])
            sizes[position], maps[position] = index_bytes + lane_bytes.sum(axis=1), map_id
            within = index_bytes[:, None] + lane_bytes.cumsum(axis=1) - lane_bytes
            drafts.append((schema, position, map_id, items, within, widths))
        starts = ranges.offsets_of(sizes)[:-1]
        starts -= starts[np.searchsorted(maps, maps)]  # Count from the first run of each map.
        return [
            RunGroup(schema, runs, map_id, starts[runs], items, starts[runs, None] + at, widths)
            for schema, runs, map_id, items, at, widths in drafts
        ]


@dataclass(frozen=True)
class GroupFragments:
    """This says where some partitions lie in one group of runs.

    The arrays count items, and their axes are the run, the partition and the level.
    """

    group: RunGroup
    starts: Ints
    counts: Ints


class IndexPlan:
    """This plans the read of the index entries that say where some partitions lie.

    Fetch `extents` into `buffer`, and then call `fragments`.
    """

    def __init__(self, catalog: Catalog, partitions: Sequence[int]) -> None:
        self._catalog = catalog
        self._partitions = np.array(partitions, np.int64)
        wanted = np.unique(self._partitions)
        breaks = np.flatnonzero(np.diff(wanted) > _INDEX_GAP) + 1
        firsts = wanted[np.append(0, breaks)]
        counts = wanted[np.append(breaks - 1, -1)] + 2 - firsts
        self._entries = ranges.expand(firsts, counts)
        parts = [
            Extents.of(
                group.map_id[:, None],
                group.offset[:, None] + firsts * group.entry_bytes,
                counts * group.entry_bytes,
            )
            for group in catalog.groups
        ]
        self._bounds = ranges.offsets_of(np.array([part.length.sum() for part in parts], np.int64))
        joined = Extents.join([Extents.of(0, 0, 0), *parts])
        self.extents = Extents.of(joined.output, joined.offset, joined.length)
        self.buffer = ranges.allocate(int(self._bounds[-1]))

    def fragments(self) -> "Fragments":
        at = np.searchsorted(self._entries, self._partitions)
        found = []
        for number, group in enumerate(self._catalog.groups):
            data = self.buffer[self._bounds[number] : self._bounds[number + 1]].view(INDEX)
            index = data.reshape(len(group.position), len(self._entries), -1)
            starts = index[:, at].astype(np.int64)
            found.append(GroupFragments(group, starts, index[:, at + 1] - starts))
        return Fragments(found, self._catalog.runs, len(self._partitions))


@dataclass(frozen=True)
class Fragments:
    """This says where some partitions lie in some runs, for all groups."""

    groups: list[GroupFragments]
    runs: int
    partitions: int

    def weights(self) -> Ints:
        """Estimate the bytes of each partition in each run."""
        weights = np.zeros((self.runs, self.partitions), np.int64)
        for each in self.groups:
            weights[each.group.position] = each.counts @ each.group.schema.layout.weights
        return weights

    def select(self, runs: range, partitions: range) -> "Fragments":
        """Keep only some runs and partitions. The runs keep their positions."""
        groups = []
        for each in self.groups:
            rows = slice(*np.searchsorted(each.group.position, (runs.start, runs.stop)))
            which = rows, slice(partitions.start, partitions.stop)
            groups.append(GroupFragments(each.group[rows], each.starts[which], each.counts[which]))
        return Fragments(groups, self.runs, len(partitions))


class FragmentPlan:
    """This plans the read of some fragments, and turns their bytes into rows.

    Fetch `extents` into the result of `allocate`, which takes `size_bytes`, and then call `rows`.

    Each fragment goes straight to its place: in the buffer, a partition's lanes are whole.
    """

    def __init__(self, fragments: Fragments, order: Order | None = None) -> None:
        self._fragments = fragments
        self._order = order
        self._scattered: Rows | None = None
        self._lanes: list[tuple[Ints, Ints, Ints]] = []  # Each group has offsets, items and widths.
        parts, size_bytes = [Extents.of(0, 0, 0)], 0
        for each in fragments.groups:
            group, levels = each.group, each.group.schema.layout.lane_levels
            # (run, lane, partition), which is the order of the bytes in an output
            items = each.counts.transpose(0, 2, 1).take(levels, axis=1)
            starts = each.starts.transpose(0, 2, 1).take(levels, axis=1)
            stored_widths = group.lane_widths[:, :, None]
            widths = group.lane_widths.max(axis=0, initial=0)
            sizes, totals = items * widths[:, None], items.sum(axis=0)
            padded = -(-totals * widths[:, None] // ALIGNMENT) * ALIGNMENT
            bounds = size_bytes + ranges.offsets_of(padded.reshape(-1))
            offsets, size_bytes = bounds[:-1].reshape(padded.shape), int(bounds[-1])
            self._lanes.append((offsets, totals, widths))
            parts.append(
                Extents.of(
                    group.map_id[:, None, None],
                    group.lane_offsets[:, :, None] + starts * stored_widths,
                    items * stored_widths,
                    offsets + sizes.cumsum(axis=0) - sizes,
                )
            )
        self.extents = Extents.join(parts)
        self.size_bytes = size_bytes

    def allocate(self) -> Target:
        if self._order and self._fragments.partitions == len(self._lanes) == 1:
            [each], [(offsets, items, widths)] = self._fragments.groups, self._lanes
            layout = each.group.schema.layout
            if layout.levels == 1 and scatter.pays_for(widths.tolist()):
                order = self._order(0, count := items.item(0))
                lanes = [ranges.allocate_rows(count, width) for width in widths.tolist()]
                for lane, data in zip(layout.lanes, lanes, strict=True):
                    if lane.mask:
                        data[:] = 0
                self._scattered = Rows(layout, count, lanes)
                return Scatter(ranges.inverse(order), offsets[:, 0], widths, lanes)
        self.buffer = buffer = ranges.allocate(self.size_bytes)
        for each, (offsets, items, widths) in zip(self._fragments.groups, self._lanes, strict=True):
            for number, lane in enumerate(each.group.schema.layout.lanes):
                if lane.mask and widths[number]:  # some runs may have left it out
                    buffer[offsets[number, 0] : offsets[number, -1] + items[number, -1]] = 0
        return buffer

    def _group_rows(self, partition: int) -> Iterator[tuple[GroupFragments, Rows]]:
        for each, (offsets, items, widths) in zip(self._fragments.groups, self._lanes, strict=True):
            if count := int(each.counts[:, partition, 0].sum()):
                shapes = zip(offsets[:, partition], items[:, partition], widths, strict=True)
                lanes: list[Bytes] = [
                    self.buffer[at : at + n * width].reshape(n, width) for at, n, width in shapes
                ]
                yield each, Rows(each.group.schema.layout, count, lanes)

    def rows(self, partition: int, stored: Schema) -> Rows:
        """Return the rows of one of the plan's partitions as `stored`, in the plan's order."""
        if self._scattered:
            return stored.adopt(self._scattered, self._fragments.groups[0].group.schema)
        rows = self._in_map_order(partition, stored)
        return rows.take(self._order(partition, rows.count)) if self._order else rows

    def _in_map_order(self, partition: int, stored: Schema) -> Rows:
        found = list(self._group_rows(partition))
        parts = [stored.adopt(rows, each.group.schema) for each, rows in found]
        if len(parts) <= 1:
            return parts[0] if parts else Rows.empty(stored.layout)
        counts = np.concatenate([each.counts[:, partition, 0] for each, _ in found])
        order = np.argsort(np.concatenate([each.group.position for each, _ in found]))
        starts = ranges.offsets_of(counts)[:-1]
        return Rows.concat(parts).take(ranges.expand(starts[order], counts[order]))

    def map_ids(self, partition: int) -> Ints:
        """Return the map of each row that `rows` gives."""
        groups = self._fragments.groups
        ids = [np.repeat(each.group.map_id, each.counts[:, partition, 0]) for each in groups]
        return np.sort(np.concatenate(ids))
