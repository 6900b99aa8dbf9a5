"""Where verified bytes go: to a buffer, or to the rows of lanes for which a `Scatter` stands."""

from typing import Any

import cython
from cython.cimports.libc.stdint import uint8_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    CACHE_LINE_BYTES,
    READ,
    WRITE,
    Array,
    aligned,
    as_bytes,
    as_rows,
    as_totals,
    as_words,
    begin_loop,
    end_loop,
    holds,
    row_at,
    set_word,
    word_at,
)
from shuffled.rows.kernels.checksums import PAGE_BYTES, sum_and_stream, sum_bytes
from shuffled.rows.kernels.copying import ROWS_AHEAD, is_streamed, stream_row
from shuffled.rows.kernels.types import Bytes, Ints, Words

# A range of this size would only push other data out of the caches.
_LONG_RANGE_BYTES = cython.declare(cython.const[uint64_t], 1 << 20)
# So much is copied and summed, and then scattered while it is still in the nearest cache.
_SCATTERED_BYTES = cython.declare(cython.const[uint64_t], 8192)

# A `Target` is a buffer, unless it has lanes. `buffer` then has only a size, and the other members
# are those of a `Scatter`.
Target: Any = cython.struct(
    buffer=Array,
    places=Array,
    starts=Array,
    strides=Array,
    lanes=cython.pointer[Array],
    lane_count=uint64_t,
)


@cython.cfunc
def as_target(target: cython.pointer[Target], buffer: object, scatter: tuple[Any, ...]) -> object:
    """Take a buffer, or else the arrays of a `Scatter`. The result must outlive the target."""
    memset(target, 0, cython.sizeof(Target))
    target.buffer = as_bytes(buffer, WRITE)
    if len(scatter) < 4:
        return None
    target.places = as_words(scatter[0], READ)
    target.starts, target.strides = as_words(scatter[1], READ), as_words(scatter[2], READ)
    target.lane_count = len(scatter) - 3
    if target.starts.rows != target.lane_count or target.strides.rows != target.lane_count:
        raise IndexError("a scatter needs a start and a stride for each lane")
    memory = bytearray(target.lane_count * cython.sizeof(Array))
    target.lanes = cython.cast(cython.pointer[Array], cython.cast(cython.p_char, memory))
    for i in range(target.lane_count):
        target.lanes[i] = as_rows(scatter[3 + i], WRITE)
        end = word_at(target.starts, i) + word_at(target.strides, i) * target.places.rows
        target.buffer.rows = max(target.buffer.rows, end)
    return memory


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def copy_and_sum(
    target: cython.pointer[Target],
    place: uint64_t,
    data: cython.p_uchar,
    position: uint64_t,
    length: uint64_t,
    total: cython.pointer[uint64_t],
) -> cython.bint:
    """Copy bytes that lie at `position` in their output, and add the checksum of the copy."""
    if not holds(target.buffer, place, length):
        return False
    if not target.lane_count:
        into = target.buffer.data + place
        if length >= _LONG_RANGE_BYTES:
            total[0] += sum_and_stream(data, position, length, into)
        else:
            total[0] += sum_bytes(data, position, length, cython.NULL, into)
        return True
    room = cython.declare(uint8_t[8256])  # This has `_SCATTERED_BYTES` and a cache line.
    block = aligned(room)
    while length:
        count = min(length, _SCATTERED_BYTES - position % PAGE_BYTES)
        total[0] += sum_bytes(data, position, count, cython.NULL, block)
        for lane in range(target.lane_count):
            if not _scatter_lane(target, lane, place, block, count):
                return False
        data += count
        position += count
        place += count
        length -= count
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _scatter_lane(
    target: cython.pointer[Target],
    number: uint64_t,
    place: uint64_t,
    data: cython.p_uchar,
    length: uint64_t,
) -> cython.bint:
    """Copy what belongs to one lane, of some bytes that may begin and end within rows."""
    lane, places, end = target.lanes[number], target.places, place + length
    start, stride = word_at(target.starts, number), word_at(target.strides, number)
    if not lane.width or not stride:
        return not lane.width
    row: uint64_t = (place - start) // stride if place > start else 0
    start += row * stride
    while start < end and row < places.rows:
        first, last, to = max(start, place), min(start + lane.width, end), word_at(places, row)
        if to >= lane.rows:
            return False
        later = row_at(lane, word_at(places, min(row + ROWS_AHEAD, places.rows - 1)))
        machine.prefetch(later)
        machine.prefetch(later + lane.width - 1)
        if first < last:
            into, out_of = row_at(lane, to) + (first - start), data + (first - place)
            if is_streamed(lane, last - first):
                stream_row(into, out_of, last - first)
            else:
                memcpy(into, out_of, last - first)
        row += 1
        start += stride
    return True


def sum_ranges(
    totals: Words,
    data: Bytes,
    at: Ints,
    positions: Ints,
    lengths: Ints,
    target: Bytes,
    to: Ints,
    *scatter: Ints | Bytes,
) -> None:
    """Make the first total the checksum of some ranges.

    They begin at `at` in `data`, and at `positions` in their outputs. On the way, they are copied
    to the places `to` in the `scatter` if there is one, or else in `target` unless that is empty.
    """
    results, source, starts = as_totals(totals), as_bytes(data, READ), as_words(at, READ)
    places, sizes, targets = as_words(positions, READ), as_words(lengths, READ), as_words(to, READ)
    into = cython.declare(Target)
    _lanes = as_target(cython.address(into), target, scatter)
    thread = begin_loop(source)
    is_sound = _sum_ranges(results, source, starts, places, sizes, cython.address(into), targets)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sum_ranges(
    totals: Array,
    data: Array,
    at: Array,
    positions: Array,
    lengths: Array,
    target: cython.pointer[Target],
    to: Array,
) -> cython.bint:
    if at.rows != lengths.rows or positions.rows != lengths.rows or to.rows != lengths.rows:
        return False
    total: uint64_t = 0
    for i in range(lengths.rows):
        start, position, length = word_at(at, i), word_at(positions, i), word_at(lengths, i)
        if not holds(data, start, length):
            return False
        if not target.buffer.rows:
            total += sum_bytes(data.data + start, position, length, cython.NULL, cython.NULL)
            continue
        if not target.lane_count:
            _announce_target(target.buffer, to, lengths, min(i + 2, lengths.rows - 1))
        first = data.data + start
        if not copy_and_sum(target, word_at(to, i), first, position, length, cython.address(total)):
            return False
    machine.finish_streaming()
    set_word(totals, 0, total)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _announce_target(target: Array, to: Array, lengths: Array, i: uint64_t) -> cython.void:
    """The processor cannot foresee a jump to a distant place."""
    for line in range(min(word_at(lengths, i), 4 * PAGE_BYTES) // CACHE_LINE_BYTES + 1):
        machine.prefetch(target.data + word_at(to, i) + line * CACHE_LINE_BYTES)
