"""The sort that random orders and strings share.

It sorts entries. An entry is a word that has the start of a row's key above the row's number. So no
two entries are equal, and rows with equal keys keep their order.
"""

import cython
from cython.cimports.libc.stdint import UINT64_MAX, uint64_t, uintptr_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    Array,
)

# Up to this many entries, an insertion sort is the fastest.
_FEW_ENTRIES = cython.declare(cython.const[uint64_t], 24)
_MOST_DIGIT_BITS = cython.declare(cython.const[uint64_t], 11)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bit_length(word: uint64_t) -> uint64_t:
    return 64 - machine.leading_zeros(word) if word else 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def entries_of(array: Array) -> cython.pointer[uint64_t]:
    """Return the words of an array that has passed `has_entries`."""
    return cython.cast(cython.pointer[uint64_t], array.data)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def has_entries(array: Array, count: uint64_t) -> cython.bint:
    """Tell whether the array has `count` aligned words without gaps."""
    is_aligned: cython.bint = cython.cast(uintptr_t, array.data) % 8 == 0
    return array.rows == count and (count < 2 or array.stride == 8) and is_aligned


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sort_entries(
    entries: cython.pointer[uint64_t], scratch: cython.pointer[uint64_t], count: uint64_t
) -> cython.void:
    """Sort by radix from the top, with a digit that covers just the range of these entries."""
    if count > _FEW_ENTRIES:
        low: uint64_t = UINT64_MAX
        high: uint64_t = 0
        rising: uint64_t = 0
        for i in range(count):
            rising += entries[i] >= high
            low, high = min(low, entries[i]), max(high, entries[i])
        if rising == count:
            return
        _sort_by_digit(entries, scratch, count, low, high)

    # Each entry is now near its place, so an insertion sort has little to do.
    for i in range(1, count):
        entry, at = entries[i], i
        while at > 0 and entries[at - 1] > entry:
            entries[at] = entries[at - 1]
            at -= 1
        entries[at] = entry


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sort_by_digit(
    entries: cython.pointer[uint64_t],
    scratch: cython.pointer[uint64_t],
    count: uint64_t,
    low: uint64_t,
    high: uint64_t,
) -> cython.void:
    """Group the entries by their top digit, and sort each group that has more than a few."""
    ends = cython.declare(uint64_t[2049])  # This is one more than the most values of a digit.
    digit_bits, range_bits = min(bit_length(count), _MOST_DIGIT_BITS), bit_length(high - low)
    shift = range_bits - min(range_bits, digit_bits)
    digits = ((high - low) >> shift) + 1

    memset(ends, 0, 8 * (digits + 1))
    for i in range(count):
        ends[((entries[i] - low) >> shift) + 1] += 1
    for digit in range(digits):
        ends[digit + 1] += ends[digit]
    for i in range(count):
        entry = entries[i]
        digit = (entry - low) >> shift
        place = ends[digit]
        ends[digit] = place + 1
        scratch[place] = entry
    memcpy(entries, scratch, 8 * count)

    if shift > 0:
        start: uint64_t = 0
        for digit in range(digits):
            if ends[digit] - start > _FEW_ENTRIES:
                sort_entries(entries + start, scratch, ends[digit] - start)
            start = ends[digit]
