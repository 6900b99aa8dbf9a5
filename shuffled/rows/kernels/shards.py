"""Copying the lanes of rows into a shard's records, and back.

`positions` has one list of numbers for each level of the rows, end to end. Each list says at which
item of that level each row begins, and where the last row ends. `widths` has the widths of all
lanes for one run after another, since some runs leave a mask out. `runs` has the run of each row.
"""

from typing import Any

import cython
from cython.cimports.libc.stdint import UINT32_MAX, uint64_t
from cython.cimports.libc.string import memcpy

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_rows,
    as_words,
    begin_loop,
    end_loop,
    holds,
    load_32_bits,
    prefetch_row,
    row_at,
    set_word,
    word_at,
)
from shuffled.rows.kernels.types import Bytes, Ints

# All lanes of so many records are copied while those are in the cache.
_RECORDS_AT_ONCE = cython.declare(cython.const[uint64_t], 64)

# `RecordPlan` holds the arguments that both kernels take. `levels` has the level of each lane.
RecordPlan: Any = cython.struct(
    records=Array, starts=Array, positions=Array, levels=Array, widths=Array, runs=Array
)


@cython.cfunc
def _plan_of(levels: object, widths: object, runs: object) -> RecordPlan:
    plan = cython.declare(RecordPlan)
    plan.levels, plan.widths = as_words(levels, READ), as_words(widths, READ)
    plan.runs = as_words(runs, READ)
    return plan


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _has_level(plan: RecordPlan, level: uint64_t) -> cython.bint:
    return level < plan.positions.rows // (plan.starts.rows + 1)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_plan_sound(plan: RecordPlan) -> cython.bint:
    """Check that each row has its widths, and each lane its positions."""
    if plan.runs.rows != plan.starts.rows:
        return False
    for lane in range(plan.levels.rows):
        if not _has_level(plan, word_at(plan.levels, lane)):
            return False
    count: uint64_t = plan.widths.rows // plan.levels.rows if plan.levels.rows else 0
    for i in range(plan.runs.rows if plan.levels.rows else 0):
        if word_at(plan.runs, i) >= count:
            return False
    return True


def measure_records(
    positions: Ints,
    records: Bytes,
    starts: Ints,
    levels: Ints,
    widths: Ints,
    runs: Ints,
    opens: Ints,
) -> None:
    """Fill in the positions of all levels but the first, from the lengths in some records.

    Each level's first position must be there. `opens` has the level whose items each lane counts,
    or 0.
    """
    plan = _plan_of(levels, widths, runs)
    plan.records, plan.starts = as_bytes(records, READ), as_words(starts, READ)
    plan.positions = as_words(positions, WRITE)
    opened = as_words(opens, READ)
    thread = begin_loop(plan.positions)
    is_sound = _is_plan_sound(plan) and _measure_records(plan, opened)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _measure_records(plan: RecordPlan, opens: Array) -> cython.bint:
    lanes, rows = plan.levels.rows, plan.starts.rows
    if opens.rows != lanes:
        return False
    for lane in range(lanes):
        if not _has_level(plan, word_at(opens, lane)):
            return False
    for row in range(rows):
        if row + 16 < rows:
            prefetch_row(plan.records, word_at(plan.starts, row + 16), 65)
        at, first = word_at(plan.starts, row), word_at(plan.runs, row) * lanes
        for lane in range(lanes):
            place = word_at(plan.levels, lane) * (rows + 1) + row
            count = word_at(plan.positions, place + 1) - word_at(plan.positions, place)
            width = word_at(plan.widths, first + lane)
            size = count * width
            if (count | width) > UINT32_MAX or not holds(plan.records, at, size):
                return False
            if word_at(opens, lane):
                place = word_at(opens, lane) * (rows + 1) + row
                total = word_at(plan.positions, place)
                for i in range(size // 4):
                    total += load_32_bits(plan.records.data + at + 4 * i)
                set_word(plan.positions, place + 1, total)
            at += size
    return True


def copy_records(
    records: Bytes,
    starts: Ints,
    positions: Ints,
    levels: Ints,
    widths: Ints,
    runs: Ints,
    packs: cython.bint,
    *lanes: Bytes,
) -> None:
    """Copy lanes into the records at `starts` if it `packs`, and else out of those.

    It uses up `starts`, which it moves along the records.
    """
    plan = _plan_of(levels, widths, runs)
    plan.records = as_bytes(records, WRITE if packs else READ)
    plan.starts, plan.positions = as_words(starts, WRITE), as_words(positions, READ)
    count: uint64_t = len(lanes)
    memory = bytearray(count * cython.sizeof(Array))
    arrays = cython.cast(cython.pointer[Array], cython.cast(cython.p_char, memory))
    for i in range(count):
        arrays[i] = as_rows(lanes[i], READ if packs else WRITE)
    thread = begin_loop(plan.records)
    is_sound: cython.bint = count == plan.levels.rows and _is_plan_sound(plan)
    is_sound = is_sound and _copy_records(plan, arrays, packs)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_records(
    plan: RecordPlan, lanes: cython.pointer[Array], packs: cython.bint
) -> cython.bint:
    first: uint64_t = 0
    is_sound: cython.bint = True
    while is_sound and first < plan.starts.rows:
        stop = min(first + _RECORDS_AT_ONCE, plan.starts.rows)
        for number in range(plan.levels.rows):
            lane = lanes[number]
            if lane.width == 0:
                continue
            if word_at(plan.levels, number):
                is_sound &= _copy_lists(plan, lane, number, first, stop, packs)
            # With a constant width, the compiler turns the copy of an item into one move.
            elif lane.width == 4:
                is_sound &= _copy_items(plan, lane, number, first, stop, packs, 4)
            elif lane.width == 8:
                is_sound &= _copy_items(plan, lane, number, first, stop, packs, 8)
            elif lane.width == 1:
                is_sound &= _copy_items(plan, lane, number, first, stop, packs, 1)
            else:
                is_sound &= _copy_items(plan, lane, number, first, stop, packs, lane.width)
        first = stop
    return is_sound


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_stored(plan: RecordPlan, row: uint64_t, lane: uint64_t) -> cython.bint:
    return word_at(plan.widths, word_at(plan.runs, row) * plan.levels.rows + lane) != 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy_part(
    plan: RecordPlan, row: uint64_t, items: cython.p_uchar, size: uint64_t, packs: cython.bint
) -> cython.bint:
    """Copy the next bytes of a row's record."""
    at = word_at(plan.starts, row)
    if not holds(plan.records, at, size):
        return False
    if packs:
        memcpy(plan.records.data + at, items, size)
    else:
        memcpy(items, plan.records.data + at, size)
    set_word(plan.starts, row, at + size)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy_items(
    plan: RecordPlan,
    lane: Array,
    number: uint64_t,
    first: uint64_t,
    stop: uint64_t,
    packs: cython.bint,
    width: uint64_t,
) -> cython.bint:
    """Copy a lane that has one item for each row. Only one of single bytes can be a mask."""
    if stop > lane.rows:
        return False
    for row in range(first, stop):
        if width == 1 and not _is_stored(plan, row, number):
            continue
        if not _copy_part(plan, row, row_at(lane, row), width, packs):
            return False
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy_lists(
    plan: RecordPlan,
    lane: Array,
    number: uint64_t,
    first: uint64_t,
    stop: uint64_t,
    packs: cython.bint,
) -> cython.bint:
    """Copy a lane that has any number of items for each row."""
    if lane.rows > 1 and lane.stride != cython.cast(cython.Py_ssize_t, lane.width):
        return False
    place = word_at(plan.levels, number) * (plan.starts.rows + 1)
    for row in range(first, stop):
        item = word_at(plan.positions, place + row)
        count = word_at(plan.positions, place + row + 1) - item
        if not holds(lane, item, count):
            return False
        if count == 0 or not _is_stored(plan, row, number):
            continue
        if not _copy_part(plan, row, row_at(lane, item), count * lane.width, packs):
            return False
    return True
