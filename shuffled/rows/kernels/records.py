"""Cutting CSV into records, and records into cells."""

from typing import Any

import cython
from cython.cimports.libc.stdint import uint64_t
from cython.cimports.libc.string import memcmp, memmove
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_words,
    begin_loop,
    end_loop,
    set_word,
)
from shuffled.rows.kernels.codes import HEADER_AGAIN, OTHER_WIDTH, STRAY_QUOTE
from shuffled.rows.kernels.scanning import find_byte, peek
from shuffled.rows.kernels.types import Bytes, Ints

# A scanner has a bit for each separator and line end among the 64 bytes at `base`, but for those
# that it has passed. Searching anew for each cell would have to wait for the search before it.
Scanner: Any = cython.struct(
    base=cython.p_uchar, bits=uint64_t, end=cython.p_uchar, separator=cython.uchar
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _look_at(scanner: cython.pointer[Scanner], at: cython.p_uchar) -> cython.void:
    bits: uint64_t = 0
    if scanner.end - at >= 64:
        for i in range(64 // machine.CHARS_AT_ONCE):
            first = i * machine.CHARS_AT_ONCE
            bits |= machine.bits_of(at + first, scanner.separator, ord("\n"), ord("\r")) << first
    else:
        for i in range(scanner.end - at):
            bits |= cython.cast(uint64_t, at[i] == scanner.separator or at[i] in b"\r\n") << i
    scanner.base, scanner.bits = at, bits


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _cell_end(
    scanner: cython.pointer[Scanner], at: cython.p_uchar, quotes: cython.bint
) -> cython.p_uchar:
    """Find the byte after the next cell, which begins here. After a quote, that may be any byte."""
    end = scanner.end
    if quotes and peek(at, end) == ord('"'):
        while peek(at, end) == ord('"'):
            at = find_byte(at + 1, end, end, ord('"'))
            at += at < end
        while peek(at, end) == ord(" ") and scanner.separator != ord(" "):
            at += 1
        if at - scanner.base < 63:  # The separators between the quotes are passed.
            scanner.bits &= ~cython.cast(uint64_t, 1) << (at - scanner.base)
        else:
            _look_at(scanner, min(at + 1, end))
        return at
    while not scanner.bits:
        if end - scanner.base <= 64:
            return end
        _look_at(scanner, scanner.base + 64)
    at = scanner.base + machine.trailing_zeros(scanner.bits)
    scanner.bits &= scanner.bits - 1
    return at


def tidy_records(
    data: Bytes,
    found: Ints,
    header: Bytes,
    width: uint64_t,
    separator: cython.uchar,
    quotes: cython.bint,
) -> None:
    """Move the records that end within `data` to its start, each with one LF at its end.

    Records of only separators and spaces are left out. It stops before a faulty record. `found`
    gets the number of records, the bytes that they had, the fault or 0, the cells of the faulty
    record, and then each record's length. It needs room for a record in every two bytes.
    """
    text, results, names = as_bytes(data, WRITE), as_words(found, WRITE), as_bytes(header, READ)
    thread = begin_loop(text)
    is_sound = _tidy_records(text, results, names, width, separator, quotes)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _tidy_records(
    data: Array,
    found: Array,
    header: Array,
    width: uint64_t,
    separator: cython.uchar,
    quotes: cython.bint,
) -> cython.bint:
    if found.rows < 4 + data.rows // 2:
        return False
    count: uint64_t = 0
    cells: uint64_t = 0
    fault: uint64_t = 0
    target, start, end = data.data, data.data, data.data + data.rows
    scanner = Scanner(base=data.data, bits=0, end=end, separator=separator)
    _look_at(cython.address(scanner), data.data)
    while start < end:
        at, cells = _cell_end(cython.address(scanner), start, quotes), 1
        while at < end and at[0] == separator:
            at, cells = _cell_end(cython.address(scanner), at + 1, quotes), cells + 1
        if at == end or (at + 1 == end and at[0] == ord("\r")):  # It may be half of a CRLF.
            break
        length: uint64_t = at - start
        following: cython.p_uchar = at + 1
        if at[0] == ord("\r") and at[1] == ord("\n"):
            following = _cell_end(cython.address(scanner), following, False) + 1
        if at[0] not in b"\r\n":
            fault = STRAY_QUOTE
        elif not _has_only_gaps(start, at, separator):
            if cells != width:
                fault = OTHER_WIDTH
            elif _is_header(start, length, header):
                fault = HEADER_AGAIN
            else:
                if target != start:
                    memmove(target, start, length)
                target[length] = ord("\n")
                target += length + 1
                set_word(found, 4 + count, length + 1)
                count += 1
        if fault:
            break
        start = following
    set_word(found, 0, count)
    set_word(found, 1, start - data.data)
    set_word(found, 2, fault)
    set_word(found, 3, cells)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _has_only_gaps(at: cython.p_uchar, end: cython.p_uchar, separator: cython.uchar) -> cython.bint:
    while at < end and (at[0] == separator or at[0] in b" \t"):
        at += 1
    return at == end


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _is_header(record: cython.p_uchar, length: uint64_t, header: Array) -> cython.bint:
    if length >= 3 and record[0] == 0xEF and record[1] == 0xBB and record[2] == 0xBF:
        record, length = record + 3, length - 3
    return length > 0 and length == header.rows and memcmp(record, header.data, length) == 0


def find_cells(
    starts: Ints, data: Bytes, width: uint64_t, separator: cython.uchar, quotes: cython.bint
) -> None:
    """Find where each cell of some tidy records begins.

    `starts` gets all rows of one column after another, and then where each record ends.
    """
    places, text = as_words(starts, WRITE), as_bytes(data, READ)
    thread = begin_loop(text)
    is_sound = _find_cells(places, text, width, separator, quotes)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _find_cells(
    starts: Array, data: Array, width: uint64_t, separator: cython.uchar, quotes: cython.bint
) -> cython.bint:
    if width >= starts.rows or starts.rows % (width + 1):
        return starts.rows == 0
    rows = starts.rows // (width + 1)
    at, end = data.data, data.data + data.rows
    scanner = Scanner(base=data.data, bits=0, end=end, separator=separator)
    _look_at(cython.address(scanner), data.data)
    for row in range(rows):
        for column in range(width):
            set_word(starts, column * rows + row, at - data.data)
            at = _cell_end(cython.address(scanner), at, quotes)
            if at == end:
                return False
            at += 1
        set_word(starts, width * rows + row, at - data.data)
    return at == end
