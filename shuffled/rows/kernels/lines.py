"""Cutting text into lines."""

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memchr, memmove

from shuffled.rows.kernels.arrays import (
    WRITE,
    Array,
    as_bytes,
    as_words,
    begin_loop,
    end_loop,
    set_word,
)
from shuffled.rows.kernels.types import Bytes, Ints


def tidy_lines(data: Bytes, found: Ints) -> None:
    """Move the lines to the start of `data`, without a BOM before them or a CR before their LF.

    Lines of white space, and bytes after the last LF, are left out. `found` gets the number of
    lines, and then the length of each with its LF. It needs room for a line in every two bytes.
    """
    text, lengths = as_bytes(data, WRITE), as_words(found, WRITE)
    thread = begin_loop(text)
    is_sound = _tidy_lines(text, lengths)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _tidy_lines(data: Array, found: Array) -> cython.bint:
    if found.rows <= data.rows // 2:
        return False
    count: uint64_t = 0
    target, start, end = data.data, data.data, data.data + data.rows
    while start < end:
        feed = cython.cast(cython.p_uchar, memchr(start, ord("\n"), end - start))
        if not feed:
            break
        length: uint64_t = feed - start
        if length > 0 and feed[-1] == ord("\r"):
            length -= 1
        # Any line can have a BOM, since `cat` may have joined files that each had one.
        if length >= 3 and start[0] == 0xEF and start[1] == 0xBB and start[2] == 0xBF:
            start += 3
            length -= 3
        if not _is_blank(start, length):
            if target + length != feed:  # Otherwise, nothing has been left out so far.
                memmove(target, start, length)
                target[length] = ord("\n")
            target += length + 1
            count += 1
            set_word(found, count, length + 1)
        start = feed + 1
    set_word(found, 0, count)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_blank(line: cython.p_uchar, length: uint64_t) -> cython.bint:
    at: uint64_t = 0
    while at < length and (line[at] == ord(" ") or ord("\t") <= line[at] <= ord("\r")):
        at += 1
    return at == length
