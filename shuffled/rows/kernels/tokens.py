"""Packing and padding sequences of tokens."""

from typing import Any

import cython
from cython.cimports.cpython.list import PyList_GetItem, PyList_Size
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.libc.stdint import int32_t, int64_t, uint64_t
from cython.cimports.libc.string import memcpy

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_lengths,
    as_words,
    begin_loop,
    end_loop,
    holds,
    load_32_bits,
    row_at,
    set_word,
    store_word,
    word_at,
)
from shuffled.rows.kernels.types import Ints


def join_lists(target: Ints, lists: list[Any]) -> bool:
    """Copy lists of `int` end to end. Return False unless they fill `target` with just those."""
    into = as_words(target, WRITE)
    count: uint64_t = 0
    overflow: cython.int = 0
    for each in lists:
        if type(each) is not list or not holds(into, count, PyList_Size(each)):
            return False
        for at in range(PyList_Size(each)):
            item = cython.cast(object, PyList_GetItem(each, at))
            if type(item) is not int:
                return False
            set_word(into, count, PyLong_AsLongLongAndOverflow(item, cython.address(overflow)))
            if overflow:
                return False
            count += 1
    return bool(count == into.rows)


def spread(target: Ints, to: Ints, source: Any, at: Ints, lengths: Ints, filler: int) -> None:
    """Copy ranges of `source` to rising places in `target`, and put `filler` everywhere else.

    The source has signed integers of 32 bits, or any items of 64. Neither array may have gaps.
    """
    into, out_of = as_words(target, WRITE), as_lengths(source)
    places, starts, sizes = as_words(to, READ), as_words(at, READ), as_words(lengths, READ)
    word: int64_t = filler
    if into.rows > 1 and into.stride != 8:
        raise TypeError("the kernel needs a target without gaps")
    if out_of.rows > 1 and out_of.stride != cython.cast(cython.Py_ssize_t, out_of.width):
        raise TypeError("the kernel needs a source without gaps")
    thread = begin_loop(into)
    is_sound = _spread(into, places, out_of, starts, sizes, word)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _spread(
    target: Array, to: Array, source: Array, at: Array, lengths: Array, filler: uint64_t
) -> cython.bint:
    if to.rows != lengths.rows or at.rows != lengths.rows:
        return False
    done: uint64_t = 0
    for i in range(lengths.rows):
        place, start, length = word_at(to, i), word_at(at, i), word_at(lengths, i)
        if place < done or not holds(target, place, length) or not holds(source, start, length):
            return False
        _fill_words(target.data + 8 * done, place - done, filler)
        into, out_of = target.data + 8 * place, row_at(source, start)
        if source.width == 8:
            memcpy(into, out_of, 8 * length)
        else:
            for n in range(length):
                token: int64_t = cython.cast(int32_t, load_32_bits(out_of + 4 * n))
                store_word(into + 8 * n, token)
        done = place + length
    _fill_words(target.data + 8 * done, target.rows - done, filler)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _fill_words(place: cython.p_uchar, count: uint64_t, word: uint64_t) -> cython.void:
    for n in range(count):
        store_word(place + 8 * n, word)


def best_fit(to: Ints, sizes: Ints, length: int, used: Ints, links: Ints, waiting: Ints) -> None:
    """Put each of `sizes`, which must not rise, into the fullest row of `length` that has room.

    `to` gets the place of each, counted through all rows, and `used` the filled part of each row.
    `links` and `waiting` are working space. `used` and `links` have an item for each size, and
    `waiting` has as many as the largest size.
    """
    places, wanted, filled = as_words(to, WRITE), as_words(sizes, READ), as_words(used, WRITE)
    below, lists = as_words(links, WRITE), as_words(waiting, WRITE)
    row_length: uint64_t = length
    thread = begin_loop(wanted)
    is_sound = _best_fit(places, wanted, row_length, filled, below, lists)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _best_fit(
    to: Array, sizes: Array, length: uint64_t, used: Array, links: Array, waiting: Array
) -> cython.bint:
    """This takes linear time, as it never searches for a row.

    The rows that have room for the current size are a stack with the fullest on top. Any other row
    waits in the list for its room, and goes on the stack once the sizes have fallen that far. It
    is then fuller than all rows below it. A link is a row's number plus 1, so 0 ends a list.
    """
    if to.rows != sizes.rows or used.rows != sizes.rows or links.rows != sizes.rows:
        return False
    for n in range(used.rows):
        set_word(used, n, 0)
    for n in range(waiting.rows):
        set_word(waiting, n, 0)
    rows: uint64_t = 0
    top: uint64_t = 0
    least_room = waiting.rows  # The rows with at least this much room are on the stack.
    for i in range(sizes.rows):
        size = word_at(sizes, i)
        if size == 0 or size > least_room or size > length:
            return False
        while least_room > size:
            least_room -= 1
            link = word_at(waiting, least_room)
            while link:
                if link > rows:
                    return False
                following = word_at(links, link - 1)
                set_word(links, link - 1, top)
                top, link = link, following
        if not top:
            set_word(links, rows, 0)
            rows += 1
            top = rows
        if top > rows:
            return False
        row: uint64_t = top - 1
        set_word(to, i, row * length + word_at(used, row))
        set_word(used, row, word_at(used, row) + size)
        room = length - word_at(used, row)
        if room < size:
            top = word_at(links, row)
            set_word(links, row, word_at(waiting, room))
            set_word(waiting, room, row + 1)
    return True
