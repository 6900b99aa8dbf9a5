"""What the cells of a column of CSV or JSON hold: their kinds, and their values.

A cell is a range of `data`. Some cells have two readings. The first has a decimal point and puts
the month first, and the second has a decimal comma and puts the day first.
"""

from typing import Any

import cython
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcpy

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_totals,
    as_words,
    begin_loop,
    end_loop,
    holds,
    set_word,
    word_at,
)
from shuffled.rows.kernels.codes import (
    BOOLEAN,
    CODE,
    DIFFERS,
    FLOAT,
    JSON,
    LIST,
    NA,
    OBJECT,
    PLAIN,
    QUOTED,
    SURROGATE,
    TEXT,
)
from shuffled.rows.kernels.json_strings import unescape
from shuffled.rows.kernels.scanning import (
    after_many_digits,
    after_spaces,
    digits_value,
    few_digits_value,
    find_any,
    find_byte,
    is_among,
    peek,
)
from shuffled.rows.kernels.spelling import number_kinds, time_kinds
from shuffled.rows.kernels.types import Bytes, Ints

Column: Any = cython.struct(data=Array, starts=Array, stops=Array, style=cython.int)
# A cell that lies outside its data has NULL for its start. Bytes up to `limit` may be read.
Cell: Any = cython.struct(
    start=cython.p_uchar, end=cython.p_uchar, limit=cython.p_uchar, is_quoted=cython.bint
)


@cython.cfunc
def _as_column(data: object, starts: object, stops: object, style: cython.int) -> Column:
    if style not in (PLAIN, QUOTED, JSON):
        raise TypeError(f"cells have no style {style}")
    column = cython.declare(Column)
    column.data, column.style = as_bytes(data, READ), style
    column.starts, column.stops = as_words(starts, READ), as_words(stops, READ)
    if column.starts.rows != column.stops.rows:
        raise TypeError("the kernel needs a stop for each start")
    return column


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _cell_at(column: Column, row: uint64_t) -> Cell:
    """Return a cell without the quotes around it."""
    start, stop = word_at(column.starts, row), word_at(column.stops, row)
    cell = Cell(
        start=cython.NULL,
        end=cython.NULL,
        limit=column.data.data + column.data.rows,
        is_quoted=False,
    )
    if not holds(column.data, start, stop - start):
        return cell
    cell.start, cell.end = column.data.data + start, column.data.data + stop
    if column.style != PLAIN and stop - start >= 2 and cell.start[0] == ord('"'):
        cell.start, cell.end, cell.is_quoted = cell.start + 1, cell.end - 1, True
        while cell.end > cell.start and cell.end[0] == ord(" "):
            cell.end -= 1
    return cell


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _trimmed(cell: Cell) -> Cell:
    cell.start = after_spaces(cell.start, cell.end)
    while cell.end > cell.start and cell.end[-1] <= ord(" ") and cell.end[-1] in b" \t\r":
        cell.end -= 1
    return cell


def classify_cells(kinds: Ints, data: Bytes, starts: Ints, stops: Ints, style: cython.int) -> None:
    """Put the kinds of all cells into `kinds`, which has a word for each reading.

    Outside JSON, it stops once both readings have met text.
    """
    results, column = as_totals(kinds), _as_column(data, starts, stops, style)
    thread = begin_loop(column.starts)
    is_sound = _classify_cells(results, column)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _classify_cells(results: Array, column: Column) -> cython.bint:
    kinds: uint64_t = 0  # The high half is for the second reading.
    for row in range(column.starts.rows):
        cell = _cell_at(column, row)
        if not cell.start:
            return False
        if column.style == JSON:
            found = _json_kinds(cell)
            kinds |= found | found << 32
        elif cell.start < cell.end:
            kinds |= _spelled_kinds(_trimmed(cell), not kinds >> 32 & TEXT)
            if kinds & kinds >> 32 & TEXT:
                break
    set_word(results, 0, kinds << 32 >> 32)
    set_word(results, 1, kinds >> 32)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _spelled_kinds(cell: Cell, wants_second: cython.bint) -> uint64_t:
    """Return the kinds in the first reading, and in the high half those in any wanted second."""
    at, end, limit = cell.start, cell.end, cell.limit
    first: uint64_t = 0
    second: uint64_t = 0
    differs: cython.bint = False
    is_year_first: cython.bint = end - at >= 10 and at[4] == ord("-") and at[7] == ord("-")
    if not is_year_first:
        first = second = number_kinds(at, end, limit, ord("."))
        if wants_second and find_any(at, end, limit, ord("."), ord(","), ord(",")) < end:
            second, differs = number_kinds(at, end, limit, ord(",")), True
    if not (first or second):
        times = cython.declare(cython.longlong[4])
        first = second = time_kinds(at, end, False, times)
        if wants_second and not is_year_first:
            second = time_kinds(at, end, True, cython.address(times[2]))
            differs = times[0] != times[2]
    if not (first or second):
        first = second = _word_kinds(cell)
    if first and second and differs:
        first, second = first | DIFFERS, second | DIFFERS
    return (first or TEXT) | (second or TEXT) << 32


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _word_kinds(cell: Cell) -> uint64_t:
    if is_among(cell.start, cell.end, b"true false True False TRUE FALSE "):
        return BOOLEAN
    # The first of these words is the empty one.
    words: cython.p_const_char = b" NA N/A n/a #N/A <NA> NaT NULL null None \\N "
    return NA if is_among(cell.start, cell.end, words) else TEXT


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _json_kinds(cell: Cell) -> uint64_t:
    if cell.is_quoted:
        length = unescape(cell.start, cell.end, cell.limit, cython.NULL)
        return TEXT if length >= 0 else TEXT | SURROGATE
    first = peek(cell.start, cell.end)
    if first in b"\0n":
        return 0
    if first in b"tf{[":
        return OBJECT if first == ord("{") else LIST if first == ord("[") else BOOLEAN
    kinds = number_kinds(cell.start, cell.end, cell.limit, ord(".")) & ~CODE
    return FLOAT if kinds & FLOAT else kinds  # Python rounds a fraction, however long it is.


def copy_texts(
    target: Bytes, offsets: Ints, data: Bytes, starts: Ints, stops: Ints, style: cython.int
) -> None:
    """Copy the text of each cell, without its quotes and escapes. `offsets` cuts the result."""
    text, bounds = as_bytes(target, WRITE), as_words(offsets, WRITE)
    column = _as_column(data, starts, stops, style)
    thread = begin_loop(text)
    is_sound = _copy_texts(text, bounds, column)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_texts(target: Array, offsets: Array, column: Column) -> cython.bint:
    if offsets.rows != column.starts.rows + 1:
        return False
    used: uint64_t = 0
    set_word(offsets, 0, 0)
    for row in range(column.starts.rows):
        cell = _cell_at(column, row)
        if not (cell.start and holds(target, used, cell.end - cell.start)):
            return False
        if cell.is_quoted and column.style == JSON:
            length = unescape(cell.start, cell.end, cell.limit, target.data + used)
            if length < 0:
                return False
            used += length
        else:
            while cell.start < cell.end:
                stop = cell.end
                if cell.is_quoted:
                    stop = find_byte(cell.start, cell.end - 1, cell.limit, ord('"')) + 1
                memcpy(target.data + used, cell.start, stop - cell.start)
                used += stop - cell.start
                cell.start = stop + (stop < cell.end)  # The second quote of a pair is left out.
        set_word(offsets, row + 1, used)
    return True


def copy_numbers(
    target: Bytes,
    offsets: Ints,
    data: Bytes,
    starts: Ints,
    stops: Ints,
    style: cython.int,
    is_second: cython.bint,
) -> None:
    """Copy each number with a decimal point and no other mark, and nothing of a null.

    The cells must have been classified as numbers.
    """
    text, bounds = as_bytes(target, WRITE), as_words(offsets, WRITE)
    column = _as_column(data, starts, stops, style)
    thread = begin_loop(text)
    is_sound = _copy_numbers(text, bounds, column, ord(",") if is_second else ord("."))
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_numbers(target: Array, offsets: Array, column: Column, mark: cython.uchar) -> cython.bint:
    if offsets.rows != column.starts.rows + 1:
        return False
    used: uint64_t = 0
    set_word(offsets, 0, 0)
    for row in range(column.starts.rows):
        cell = _trimmed(_cell_at(column, row))
        if not (cell.start and holds(target, used, cell.end - cell.start)):
            return False
        end, limit = cell.end, cell.limit
        at: cython.p_uchar = cell.start + (peek(cell.start, end) == ord("+"))
        # No word for a null begins with a sign, a mark or a digit.
        if ord("+") <= peek(at, end) <= ord("9") or number_kinds(at, end, limit, mark):
            if mark == ord(".") and find_byte(at, end, limit, ord(",")) == end:
                memcpy(target.data + used, at, end - at)
                used, at = used + (end - at), end
            while at < end:
                target.data[used] = ord(".") if at[0] == mark else at[0]
                used += at[0] != ord(".") + ord(",") - mark
                at += 1
        set_word(offsets, row + 1, used)
    return True


def read_ticks(
    values: Ints,
    valid: Bytes,
    data: Bytes,
    starts: Ints,
    stops: Ints,
    style: cython.int,
    is_second: cython.bint,
    per_second: int64_t,
) -> None:
    """Read times in ticks of which so many make a second, or with 0 read integers.

    The cells must have been classified as such. `valid` marks those that have a value.
    """
    numbers, marks = as_words(values, WRITE), as_bytes(valid, WRITE)
    column = _as_column(data, starts, stops, style)
    thread = begin_loop(numbers)
    is_sound = _read_ticks(numbers, marks, column, is_second, per_second)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _read_ticks(
    values: Array, valid: Array, column: Column, is_second: cython.bint, per_second: uint64_t
) -> cython.bint:
    if values.rows != column.starts.rows or valid.rows != values.rows or per_second >> 30:
        return False
    time = cython.declare(cython.longlong[2])
    for row in range(values.rows):
        cell = _trimmed(_cell_at(column, row))
        if not cell.start:
            return False
        if per_second:
            valid.data[row] = time_kinds(cell.start, cell.end, is_second, time) != 0
            value: uint64_t = time[0] * per_second + time[1] * per_second // 1_000_000_000
        else:
            valid.data[row] = cell.start < cell.end and ord("0") <= cell.end[-1] <= ord("9")
            first: cython.p_uchar = cell.start + (peek(cell.start, cell.end) == ord("-"))
            is_plain: cython.bint = after_many_digits(first, cell.end, cell.limit) == cell.end
            if is_plain and 0 < cell.end - first <= 8 <= cell.limit - first:
                value = few_digits_value(first, cell.end - first)
            else:
                value = digits_value(cell.start, cell.end)
            value = -value if peek(cell.start, cell.end) == ord("-") else value
        set_word(values, row, value if valid.data[row] else 0)
    return True
