"""The small steps through text that the kernels for CSV and JSON share.

A text stops at `end`, but a step may read on up to `limit`, so that it can take many bytes at once.
"""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcmp, strchr
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import load_word


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def find_any(
    at: cython.p_uchar,
    end: cython.p_uchar,
    limit: cython.p_uchar,
    a: cython.uchar,
    b: cython.uchar,
    c: cython.uchar,
) -> cython.p_uchar:
    """Return the place of the first of these three bytes, or else one that is not before `end`."""
    while limit - at >= machine.CHARS_AT_ONCE:
        bits = machine.bits_of(at, a, b, c)
        if bits:
            return at + machine.trailing_zeros(bits)
        at += machine.CHARS_AT_ONCE
        if at >= end:
            return end
    while at < end and at[0] != a and at[0] != b and at[0] != c:
        at += 1
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def find_byte(
    at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar, byte: cython.uchar
) -> cython.p_uchar:
    """Return the first place of a byte, or else `end`."""
    return min(find_any(at, end, limit, byte, byte, byte), end)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def peek(at: cython.p_uchar, end: cython.p_uchar) -> cython.uchar:
    """Return the byte at a place, or 0 if the text has ended there."""
    return at[0] if at < end else 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def after_digits(at: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    while at < end and ord("0") <= at[0] <= ord("9"):
        at += 1
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def after_letters(at: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    while at < end and ord("a") <= at[0] | 32 <= ord("z"):
        at += 1
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def after_spaces(at: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    while at < end and at[0] <= ord(" ") and at[0] in b" \t\r":
        at += 1
    return at


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def after_many_digits(
    at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar
) -> cython.p_uchar:
    """Do what `after_digits` does, but faster if their number varies."""
    if limit - at >= machine.CHARS_AT_ONCE:
        bits = machine.bits_of_non_digits(at)
        if bits:
            return min(at + machine.trailing_zeros(bits), end)
    return after_digits(at, end)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def few_digits_value(at: cython.p_uchar, count: uint64_t) -> uint64_t:
    """Read from 1 to 8 digits without a loop, by joining pairs of them. It reads 8 bytes."""
    word: uint64_t = load_word(at) << 64 - 8 * count
    word &= cython.cast(uint64_t, 0x0F0F_0F0F_0F0F_0F0F)
    word = (word * 10 + (word >> 8)) & cython.cast(uint64_t, 0x00FF_00FF_00FF_00FF)
    word = (word * 100 + (word >> 16)) & cython.cast(uint64_t, 0x0000_FFFF_0000_FFFF)
    return cython.cast(cython.uint, word * 10000 + (word >> 32))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def digits_value(at: cython.p_uchar, end: cython.p_uchar) -> uint64_t:
    """Read the digits of a text as a number modulo 2**64, and pass over all other bytes."""
    value: uint64_t = 0
    while at < end:
        if ord("0") <= at[0] <= ord("9"):
            value = value * 10 + (at[0] - ord("0"))
        at += 1
    return value


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def is_among(at: cython.p_uchar, end: cython.p_uchar, words: cython.p_const_char) -> cython.bint:
    """Tell whether a text is one of some words, each of which is followed by a space."""
    while words[0]:
        space: cython.p_const_char = strchr(words, ord(" "))
        if space - words == end - at and memcmp(words, at, end - at) == 0:
            return True
        words = space + 1
    return False
