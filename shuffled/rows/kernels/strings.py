"""Sorting strings of bytes, and finding their places among sorted ones.

The strings lie end to end in `data`. String `i` is `data[offsets[i]:offsets[i + 1]]`.
"""

from typing import Any

import cython
from cython.cimports.libc.stdint import UINT64_MAX, uint64_t
from cython.cimports.libc.string import memcmp
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_ids,
    as_words,
    begin_loop,
    end_loop,
    load_bytes,
    prefetch_row,
    set_id,
    word_at,
)
from shuffled.rows.kernels.sorting import bit_length, entries_of, has_entries, sort_entries
from shuffled.rows.kernels.types import Bytes, Ints, PartitionIds

_MOST_PREFIXES = cython.declare(cython.const[uint64_t], 4096)
_STRINGS_AHEAD = cython.declare(cython.const[uint64_t], 16)

# A `String` is a range of `data`.
String: Any = cython.struct(start=uint64_t, length=uint64_t)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _has_strings(data: Array, offsets: Array) -> cython.bint:
    """Tell whether the offsets never fall, and end within the data."""
    for i in range(1, offsets.rows):
        if word_at(offsets, i - 1) > word_at(offsets, i):
            return False
    return offsets.rows > 0 and word_at(offsets, offsets.rows - 1) <= data.rows


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _string_at(offsets: Array, number: uint64_t, skip: uint64_t) -> String:
    """Return what is left of a string after `skip` bytes. The offsets have been checked."""
    end = word_at(offsets, number + 1)
    start = min(word_at(offsets, number) + skip, end)
    return String(start=start, length=end - start)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _prefix(data: Array, text: String) -> uint64_t:
    """Return the first eight bytes, filled up with zeros, as a number that compares as they do."""
    word = load_bytes(data.data + text.start, text.length, data.rows - text.start)
    return machine.swap_bytes(word)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _shared_bytes(data: Array, one: String, other: String, most: uint64_t) -> uint64_t:
    """Count the first bytes that two strings share, up to `most`. `one` is at least that long."""
    most = min(most, other.length)
    for at in range(0, most, 8):
        difference = _prefix(data, String(start=one.start + at, length=most - at))
        difference ^= _prefix(data, String(start=other.start + at, length=most - at))
        if difference:
            return at + machine.leading_zeros(difference) // 8
    return most


def sort_strings(order: Ints, scratch: Ints, data: Bytes, offsets: Ints) -> None:
    """Fill `order` with the stable `argsort` of the strings.

    No string may begin with another, unless the two are equal. `scratch` is as long as `order`.
    """
    target, spare = as_words(order, WRITE), as_words(scratch, WRITE)
    source, cuts = as_bytes(data, READ), as_words(offsets, READ)
    thread = begin_loop(target)
    is_sound = _sort_strings(target, spare, source, cuts)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sort_strings(order: Array, scratch: Array, data: Array, offsets: Array) -> cython.bint:
    if not _has_strings(data, offsets):
        return False
    count = offsets.rows - 1
    if not has_entries(order, count) or not has_entries(scratch, count):
        return False
    numbers = entries_of(order)
    for i in range(count):
        numbers[i] = i
    _sort_from(data, offsets, numbers, entries_of(scratch), count, 0)
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sort_from(
    data: Array,
    offsets: Array,
    numbers: cython.pointer[uint64_t],
    scratch: cython.pointer[uint64_t],
    count: uint64_t,
    depth: uint64_t,
) -> cython.void:
    """Sort the numbers of strings that agree in their first `depth` bytes.

    Each round skips the bytes that all the strings share, and sorts by as many of the next bytes as
    fit into an entry. Strings that tie in those go into a further round.
    """
    key_bytes = (64 - bit_length(offsets.rows)) // 8
    number_mask: uint64_t = UINT64_MAX >> 8 * key_bytes
    while count > 1:
        first = _string_at(offsets, numbers[0], depth)
        shared = first.length
        for i in range(1, count):
            if shared == 0:
                break
            shared = _shared_bytes(data, first, _string_at(offsets, numbers[i], depth), shared)
        if shared == first.length:
            return  # As no string begins with another, all are equal.
        depth += shared

        # Keys that are numbers often all end alike. Then no tie needs another look at its strings,
        # which would miss the cache.
        end = _string_at(offsets, numbers[0], depth + key_bytes)
        end_prefix = _prefix(data, end)
        end_alike: cython.bint = end.length <= 8
        for i in range(count):
            if end_alike:
                other = _string_at(offsets, numbers[i], depth + key_bytes)
                end_alike = other.length == end.length and _prefix(data, other) == end_prefix
            numbers[i] |= _prefix(data, _string_at(offsets, numbers[i], depth)) & ~number_mask
        sort_entries(numbers, scratch, count)
        depth += key_bytes
        if end_alike:
            for i in range(count):
                numbers[i] &= number_mask
            return

        # A tie of more than half the strings goes on in this loop, which bounds the recursion.
        largest_start: uint64_t = 0
        largest_count: uint64_t = 0
        stop: uint64_t = 0
        while stop < count:
            start = stop
            key = numbers[start] & ~number_mask
            while stop < count and numbers[stop] & ~number_mask == key:
                numbers[stop] &= number_mask
                stop += 1
            if stop - start > count // 2:
                largest_start, largest_count = start, stop - start
            elif stop - start > 1:
                _sort_from(data, offsets, numbers + start, scratch, stop - start, depth)
        numbers += largest_start
        count = largest_count


def mark_repeats(marks: Bytes, order: Ints, data: Bytes, offsets: Ints) -> None:
    """Set a mark for each string in `order` that equals the one before it, and clear the others."""
    target, numbers = as_bytes(marks, WRITE), as_words(order, READ)
    source, cuts = as_bytes(data, READ), as_words(offsets, READ)
    thread = begin_loop(numbers)
    is_sound = _mark_repeats(target, numbers, source, cuts)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mark_repeats(marks: Array, order: Array, data: Array, offsets: Array) -> cython.bint:
    if marks.rows != order.rows or not _has_strings(data, offsets):
        return False
    last = String(start=0, length=UINT64_MAX)
    for i in range(order.rows):
        if word_at(order, i) >= offsets.rows - 1:
            return False
        if i + 2 * _STRINGS_AHEAD < order.rows:
            prefetch_row(offsets, word_at(order, i + 2 * _STRINGS_AHEAD), 8)
            soon = min(word_at(order, i + _STRINGS_AHEAD), offsets.rows - 1)
            prefetch_row(data, word_at(offsets, soon), 8)
        text = _string_at(offsets, word_at(order, i), 0)
        marks.data[i] = text.length == last.length and (
            memcmp(data.data + text.start, data.data + last.start, text.length) == 0
        )
        last = text
    return True


def bisect_strings(
    ids: PartitionIds,
    data: Bytes,
    offsets: Ints,
    bounds: Bytes,
    bound_offsets: Ints,
    first: uint64_t,
) -> None:
    """Fill `ids` with how many of the sorted strings in `bounds` are not above each string.

    Each string counts as followed by its number, from `first` on, in eight big-endian bytes.
    """
    target, source, cuts = as_ids(ids, WRITE), as_bytes(data, READ), as_words(offsets, READ)
    limits, limit_cuts = as_bytes(bounds, READ), as_words(bound_offsets, READ)
    thread = begin_loop(target)
    is_sound = _bisect_strings(target, source, cuts, limits, limit_cuts, first)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _bisect_strings(
    ids: Array, data: Array, offsets: Array, bounds: Array, bound_offsets: Array, first: uint64_t
) -> cython.bint:
    if offsets.rows != ids.rows + 1:
        return False
    if not _has_strings(data, offsets) or not _has_strings(bounds, bound_offsets):
        return False

    # Most strings find their place by their prefix alone.
    prefixes = cython.declare(uint64_t[4097])  # This is one more than `_MOST_PREFIXES`.
    count = bound_offsets.rows - 1
    has_prefixes: cython.bint = count <= _MOST_PREFIXES
    if has_prefixes:
        for i in range(count):
            prefixes[i] = _prefix(bounds, _string_at(bound_offsets, i, 0))
        prefixes[count] = UINT64_MAX

    for i in range(ids.rows):
        text = _string_at(offsets, i, 0)
        low: uint64_t = 0
        high = count
        if has_prefixes:
            prefix = _prefix(data, text)
            if text.length < 8:
                prefix |= (first + i) >> 8 * text.length
            low = _count_below(prefixes, count, prefix)
            if prefixes[low] != prefix:
                high = low
        while low < high:
            middle = (low + high) // 2
            if _is_not_above(bounds, _string_at(bound_offsets, middle, 0), data, text, first + i):
                low = middle + 1
            else:
                high = middle
        set_id(ids, i, ids.width, low)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _count_below(words: cython.pointer[uint64_t], count: uint64_t, word: uint64_t) -> uint64_t:
    """Count the sorted words that are below `word`, by a binary search that needs no branches."""
    low: uint64_t = 0
    left = count + 1
    while left > 1:
        half = left // 2
        low += half & -cython.cast(uint64_t, words[low + half - 1] < word)
        left -= half
    return low


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_not_above(
    bounds: Array, bound: String, data: Array, text: String, number: uint64_t
) -> cython.bint:
    """Tell whether the bound is at most the text followed by its number."""
    start = bounds.data + bound.start
    sign = memcmp(start, data.data + text.start, min(bound.length, text.length))
    if sign != 0 or bound.length <= text.length:
        return sign <= 0
    big_endian = machine.swap_bytes(number)
    rest = bound.length - text.length
    sign = memcmp(start + text.length, cython.address(big_endian), min(rest, cython.sizeof(number)))
    return sign < 0 or (sign == 0 and rest <= 8)
