"""The small steps through text that the kernels for CSV and JSON share."""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcmp, strchr
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import load_word

_EACH_BYTE = cython.declare(cython.const[uint64_t], 0x0101_0101_0101_0101)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _marks_of(word: uint64_t, byte: cython.uchar) -> uint64_t:
    """Set the top bit of the word's first byte that equals `byte`, and perhaps of later ones."""
    word ^= _EACH_BYTE * byte
    return (word - _EACH_BYTE) & ~word & _EACH_BYTE << 7


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def find_any(
    at: cython.p_uchar, end: cython.p_uchar, a: cython.uchar, b: cython.uchar, c: cython.uchar
) -> cython.p_uchar:
    """Return the place of the first of these three bytes, or else `end`."""
    while end - at >= 8:
        word = load_word(at)
        marks = _marks_of(word, a) | _marks_of(word, b) | _marks_of(word, c)
        if marks:
            return at + machine.trailing_zeros(marks) // 8
        at += 8
    while at < end and at[0] != a and at[0] != b and at[0] != c:
        at += 1
    return at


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
