"""Runs of a shard, in which each row is one record, so that any row costs one read.

A record is the row's bytes of each lane in turn. Where rows differ in size, an index of the
records' offsets comes first.
"""

import numpy as np

from shuffled.base.errors import CorruptionError
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.lanes import LENGTH, RowLayout, Rows
from shuffled.rows.ranges import Bytes, Ints

OFFSET = np.dtype("<i8")


def index_bytes(layout: RowLayout, rows: Ints) -> Ints:
    return (rows + 1) * OFFSET.itemsize * (layout.levels > 1)


def pack(rows: Rows) -> list[Bytes]:
    """Return the index if there is one, and the records, in new memory."""
    if rows.layout.levels == 1:
        widths = [data.shape[1] for data in rows.lanes]
        records = ranges.allocate_rows(rows.count, sum(widths))
        in_order = np.arange(rows.count)
        for data, field in zip(rows.lanes, _fields(records, widths), strict=False):
            kernels.scatter(field, data, in_order)
        return [records.reshape(-1)]
    positions = rows.positions(np.arange(rows.count + 1))
    pairs = list(zip(rows.layout.lanes, rows.lanes, strict=True))
    index = np.zeros(rows.count + 1, OFFSET)
    for lane, data in pairs:
        index += positions[lane.level] * data.shape[1]
    flat, cursors = ranges.allocate(index.item(-1)), index[:-1].copy()
    for lane, data in pairs:
        if data.size:
            bounds = positions[lane.level] * data.shape[1]
            kernels.copy_ranges(flat, cursors, data.reshape(-1), bounds[:-1], np.diff(bounds))
            cursors += np.diff(bounds)
    return [ranges.bytes_of(index), flat]


def unpack_even(layout: RowLayout, data: Bytes, widths: list[int], at: Ints) -> Rows:
    """Unpack records of one size that lie end to end. `at` has the record of each row."""
    records = data[: len(at) * sum(widths)].reshape(len(at), sum(widths))
    lanes = [ranges.allocate_rows(len(at), width) for width in widths]
    kernels.take_fields(records, at, *lanes)
    return Rows(layout, len(at), lanes)


def _fields(records: Bytes, widths: list[int]) -> list[Bytes]:
    return np.split(records, np.cumsum(widths[:-1], dtype=np.int64), axis=1)


def unpack(layout: RowLayout, data: Bytes, starts: Ints, lane_widths: Ints, runs: Ints) -> Rows:
    """Unpack the records at `starts` to new memory. Each has the lane widths of its run."""
    cursors, lanes = starts.copy(), []
    items = {0: np.ones(len(starts), np.int64)}  # This counts each row's items at each level.
    try:
        for number, lane in enumerate(layout.lanes):
            counts = items[lane.level]
            sizes = counts * (lane_widths[runs, number] if lane.mask else lane.width)
            if lane.mask and sizes.any():  # runs without a null have left it out
                mask = np.zeros(counts.sum(), np.uint8)
                kernels.copy_ranges(mask, ranges.offsets_of(counts)[:-1], data, cursors, sizes)
                lanes.append(mask.reshape(-1, 1))
            else:
                width = 0 if lane.mask else lane.width
                lanes.append(ranges.gather(data, cursors, sizes).reshape(counts.sum(), width))
            cursors += sizes
            if lane.opens is not None:
                totals = ranges.offsets_of(lanes[-1].reshape(-1).view(LENGTH))
                items[lane.opens] = np.diff(totals[ranges.offsets_of(counts)])
    except (IndexError, ValueError) as error:
        raise CorruptionError(f"the lengths in a row do not add up to its size: {error}") from error
    return Rows(layout, len(starts), lanes)
