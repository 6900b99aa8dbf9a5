"""The strings of JSON, and their escapes."""

import cython
from cython.cimports.libc.stdint import int64_t
from cython.cimports.libc.string import memcmp, memcpy

from shuffled.rows.kernels.scanning import find_any, find_byte, peek


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _read_hex(at: cython.p_uchar, end: cython.p_uchar) -> cython.int:
    """Read four hexadecimal digits, or return -1."""
    value: cython.int = 0
    if end - at < 4:
        return -1
    for i in range(4):
        if ord("0") <= at[i] <= ord("9"):
            value = value * 16 + (at[i] - ord("0"))
        elif ord("a") <= at[i] | 32 <= ord("f"):
            value = value * 16 + ((at[i] | 32) - ord("a") + 10)
        else:
            return -1
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def after_string(at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar) -> cython.p_uchar:
    """Step over a string, or return NULL if none is there."""
    if peek(at, end) != ord('"'):
        return cython.NULL
    while True:
        at = find_any(at + 1, end, limit, ord('"'), ord("\\"), ord("\\"))
        if at >= end:
            return cython.NULL
        at += 1
        if at[-1] == ord('"'):
            return at
        letter = peek(at, end)
        if letter not in b'"\\/bfnrt' and (letter != ord("u") or _read_hex(at + 1, end) < 0):
            return cython.NULL


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def unescape(
    at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar, target: cython.p_uchar
) -> int64_t:
    """Write what is between a string's quotes as UTF-8, which is never longer, to any target.

    Return its length, or -1 if it has half of a surrogate pair.
    """
    length: int64_t = 0
    while True:
        stop = find_byte(at, end, limit, ord("\\"))
        if target:
            memcpy(target + length, at, stop - at)
        length += stop - at
        if end - stop < 2:
            return length
        code: cython.int = stop[1]
        at = stop + 2
        if code == ord("u"):
            code = _read_hex(at, end)
            if 0xD800 <= code < 0xDC00 and end - at >= 10 and memcmp(at + 4, b"\\u", 2) == 0:
                low = _read_hex(at + 6, end)
                if 0xDC00 <= low < 0xE000:
                    code, at = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF), at + 6
            if code < 0 or 0xD800 <= code < 0xE000:
                return -1
            at += 4
        elif code in (ord("b"), ord("t"), ord("n")):
            code = 8 if code == ord("b") else 9 if code == ord("t") else 10
        elif code in (ord("f"), ord("r")):
            code = 12 if code == ord("f") else 13
        more: cython.int = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        if target:
            target[length] = code >> 6 * more | (0xFF80 >> more if more else 0)
            for i in range(more):
                target[length + more - i] = 0x80 | code >> 6 * i & 0x3F
        length += 1 + more
