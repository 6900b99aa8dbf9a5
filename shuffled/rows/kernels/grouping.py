"""Counting sorts that group rows by their partition id, and keep their order within a partition."""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcpy

from shuffled.rows.kernels.arrays import (
    CACHE_LINE_BYTES,
    READ,
    WRITE,
    Array,
    as_bytes,
    as_ids,
    as_words,
    begin_loop,
    dense,
    end_loop,
    holds,
    id_at,
    is_dense,
    prefetch_row,
    set_word,
    word_at,
)
from shuffled.rows.kernels.types import Bytes, Ints, PartitionIds

_COPY_STEP_BYTES = cython.declare(cython.const[uint64_t], 32)
_SHORT_RANGE_BYTES = cython.declare(cython.const[uint64_t], 256)


def rank(places: Ints, firsts: Ints, ids: PartitionIds) -> None:
    """Fill `places` with each row's place after a stable sort by id.

    `firsts` gets the place at which each id begins, and the number of rows as its last item.
    """
    target, starts, keys = as_words(places, WRITE), as_words(firsts, WRITE), as_ids(ids, READ)
    thread = begin_loop(target)
    is_sound = _rank(target, starts, keys)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _rank(places: Array, firsts: Array, ids: Array) -> cython.bint:
    if places.rows != ids.rows:
        return False
    if is_dense(places) and is_dense(firsts) and is_dense(ids):
        if ids.width == 1:
            return _rank_rows(dense(places, 8), dense(firsts, 8), dense(ids, 1), 1)
        if ids.width == 2:
            return _rank_rows(dense(places, 8), dense(firsts, 8), dense(ids, 2), 2)
    if ids.width == 1:
        return _rank_rows(places, firsts, ids, 1)
    if ids.width == 2:
        return _rank_rows(places, firsts, ids, 2)
    return _rank_rows(places, firsts, ids, 4)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _rank_rows(places: Array, firsts: Array, ids: Array, id_width: uint64_t) -> cython.bint:
    # `firsts[id + 1]` first counts the rows of that id.
    for i in range(firsts.rows):
        set_word(firsts, i, 0)
    for i in range(ids.rows):
        slot = id_at(ids, i, id_width) + 1
        if slot >= firsts.rows:
            return False
        set_word(firsts, slot, word_at(firsts, slot) + 1)

    # Then it is set to the start of that id.
    total: uint64_t = 0
    for i in range(firsts.rows):
        count = word_at(firsts, i)
        set_word(firsts, i, total)
        total += count

    # Each row moves it on by one, so it ends at the start of the next id.
    for i in range(ids.rows):
        slot = id_at(ids, i, id_width) + 1
        if slot >= firsts.rows:
            return False
        place = word_at(firsts, slot)
        set_word(places, i, place)
        set_word(firsts, slot, place + 1)
    return True


def deal(
    target: Bytes,
    firsts: Ints,
    scratch: Ints,
    source: Bytes,
    offsets: Ints,
    ids: PartitionIds,
    width: uint64_t,
) -> None:
    """Copy ranges of items to `target`, in a stable order by their ids.

    An item has `width` bytes, and `offsets` cuts the items of `source` into the ranges. `firsts`
    gets the item at which each id begins. `scratch` is as long as `firsts`.
    """
    into, out_of = as_bytes(target, WRITE), as_bytes(source, READ)
    starts, cursors = as_words(firsts, WRITE), as_words(scratch, WRITE)
    bounds, keys = as_words(offsets, READ), as_ids(ids, READ)
    thread = begin_loop(into)
    is_sound = _deal(into, starts, cursors, out_of, bounds, keys, width)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _deal(
    target: Array,
    firsts: Array,
    cursors: Array,
    source: Array,
    offsets: Array,
    ids: Array,
    width: uint64_t,
) -> cython.bint:
    if firsts.rows != cursors.rows or offsets.rows != ids.rows + 1:
        return False
    if ids.width == 1:
        return _deal_ranges(target, firsts, cursors, source, offsets, ids, 1, width)
    if ids.width == 2:
        return _deal_ranges(target, firsts, cursors, source, offsets, ids, 2, width)
    return _deal_ranges(target, firsts, cursors, source, offsets, ids, 4, width)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _deal_ranges(
    target: Array,
    firsts: Array,
    cursors: Array,
    source: Array,
    offsets: Array,
    ids: Array,
    id_width: uint64_t,
    width: uint64_t,
) -> cython.bint:
    for i in range(firsts.rows):
        set_word(firsts, i, 0)
    for i in range(ids.rows):
        slot = id_at(ids, i, id_width) + 1
        if slot >= firsts.rows:
            return False
        items = word_at(offsets, i + 1) - word_at(offsets, i)
        set_word(firsts, slot, word_at(firsts, slot) + items)

    # A cursor is the byte of the target at which the next range of its id goes.
    total: uint64_t = 0
    for i in range(firsts.rows):
        total += word_at(firsts, i)
        set_word(firsts, i, total)
        set_word(cursors, i, total * width)
    if width == 0:
        return True

    for i in range(ids.rows):
        slot = id_at(ids, i, id_width)
        if slot + 1 >= firsts.rows:
            return False
        start = word_at(offsets, i) * width
        length = word_at(offsets, i + 1) * width - start
        place = word_at(cursors, slot)
        end = min(word_at(firsts, slot + 1) * width, target.rows)
        if not holds(source, start, length) or place > end or length > end - place:
            return False
        prefetch_row(target, place + 2 * CACHE_LINE_BYTES, length)
        room = min(end - place, source.rows - start)
        _copy_with_room(target.data + place, source.data + start, length, room)
        set_word(cursors, slot, place + length)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _copy_with_room(
    target: cython.p_uchar, source: cython.p_uchar, length: uint64_t, room: uint64_t
) -> cython.void:
    """Copy `length` bytes, and perhaps more, but no more than `room`.

    A short range is copied faster in whole steps. Later ranges overwrite what was too much.
    """
    if length > _SHORT_RANGE_BYTES or room < length + _COPY_STEP_BYTES:
        memcpy(target, source, length)
        return
    at: uint64_t = 0
    while True:
        memcpy(target + at, source + at, _COPY_STEP_BYTES)
        at += _COPY_STEP_BYTES
        if at >= length:
            return
