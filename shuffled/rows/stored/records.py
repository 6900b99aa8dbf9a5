"""Runs of a shard, in which each row is one record, so that any row costs one read.

A record is the row's bytes of each lane in turn. Where rows differ in size, an index of the
records' offsets comes first.
"""

import numpy as np

from shuffled.base.errors import CorruptionError
from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.lanes import RowLayout, Rows
from shuffled.rows.ranges import Bytes, Ints

OFFSET = np.dtype("<i8")


def index_bytes(layout: RowLayout, rows: Ints) -> Ints:
    return (rows + 1) * OFFSET.itemsize * (layout.levels > 1)


def pack(rows: Rows) -> list[Bytes]:
    """Return the index if there is one, and the records, in new memory."""
    layout, count = rows.layout, rows.count
    widths = np.array([data.shape[1] for data in rows.lanes], np.int64)
    np.add.at(level_bytes := np.zeros(layout.levels, np.int64), layout.lane_levels, widths)
    positions = np.stack([np.arange(count + 1), *rows.positions(slice(None))[1:]])
    index = np.einsum("l,lr->r", level_bytes, positions)
    records, one_run = ranges.allocate(index.item(-1)), np.broadcast_to(np.int64(0), count)
    plan = positions.reshape(-1), layout.lane_levels, widths, one_run
    kernels.copy_records(records, index[:-1].copy(), *plan, True, *rows.lanes)
    return [ranges.bytes_of(index), records] if layout.levels > 1 else [records]


def unpack_even(layout: RowLayout, data: Bytes, widths: list[int], at: Ints) -> Rows:
    """Unpack records of one size that lie end to end. `at` has the record of each row."""
    records = data[: len(at) * sum(widths)].reshape(len(at), sum(widths))
    lanes = [ranges.allocate_rows(len(at), width) for width in widths]
    kernels.take_fields(records, at, *lanes)
    return Rows(layout, len(at), lanes)


def unpack(layout: RowLayout, data: Bytes, starts: Ints, lane_widths: Ints, runs: Ints) -> Rows:
    """Unpack the records at `starts` to new memory. Each has the lane widths of its run."""
    positions = np.zeros((layout.levels, len(starts) + 1), np.int64)
    positions[0] = np.arange(len(starts) + 1)
    plan = layout.lane_levels, lane_widths.reshape(-1), runs
    try:
        if layout.levels > 1:
            kernels.measure_records(positions.reshape(-1), data, starts, *plan, layout.opened)
        widths = lane_widths[np.flatnonzero(np.bincount(runs))].max(axis=0, initial=0)
        shapes = zip(positions[layout.lane_levels, -1].tolist(), widths.tolist(), strict=True)
        lanes = [  # Runs without a null have left its mask out.
            np.zeros(shape, np.uint8) if lane.mask else ranges.allocate_rows(shape[0], lane.width)
            for lane, shape in zip(layout.lanes, shapes, strict=True)
        ]
        kernels.copy_records(data, starts.copy(), positions.reshape(-1), *plan, False, *lanes)
    except IndexError as error:
        raise CorruptionError(f"the lengths in a row do not add up to its size: {error}") from error
    return Rows(layout, len(starts), lanes)
