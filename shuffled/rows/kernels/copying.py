"""Copying rows and ranges of bytes to other places."""

import cython
from cython.cimports.libc.stdint import uint64_t, uintptr_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    CACHE_LINE_BYTES,
    READ,
    WRITE,
    Array,
    as_bytes,
    as_lengths,
    as_rows,
    as_words,
    begin_loop,
    dense,
    end_loop,
    holds,
    is_dense,
    load_32_bits,
    prefetch_row,
    row_at,
    set_word,
    word_at,
)
from shuffled.rows.kernels.types import Bytes, Ints, Lengths

# The loops prefetch this many rows ahead. A narrow row has up to eight bytes.
ROWS_AHEAD = cython.declare(cython.const[uint64_t], 4)
_NARROW_ROWS_AHEAD = cython.declare(cython.const[uint64_t], 48)
_SHORT_RANGES_AHEAD = cython.declare(cython.const[uint64_t], 24)
# So much is taken at a time, field by field.
_TAKEN_BYTES = cython.declare(cython.const[uint64_t], 1 << 15)
_LEAST_TAKEN_ROWS = cython.declare(cython.const[uint64_t], 16)
# Rows of this width bypass the caches, if their target is too large to stay there anyway.
_STREAMED_ROW_BYTES = cython.declare(cython.const[uint64_t], 256)
_UNCACHED_BYTES = cython.declare(cython.const[uint64_t], 1 << 23)


def take(target: Bytes, source: Bytes, at: Ints) -> None:
    """Do `target[:] = source[at]` for rows of bytes."""
    into, out_of, numbers = as_rows(target, WRITE), as_rows(source, READ), as_words(at, READ)
    thread = begin_loop(into)
    is_sound = _take_fields(out_of, numbers, cython.address(into), 1)
    end_loop(thread, is_sound)


def take_fields(source: Bytes, at: Ints, *targets: Bytes) -> None:
    """Cut each row of `source[at]` into one field for each target, which has that field's width."""
    out_of, numbers, count = as_rows(source, READ), as_words(at, READ), len(targets)
    memory = bytearray(count * cython.sizeof(Array))
    fields = cython.cast(cython.pointer[Array], cython.cast(cython.p_char, memory))
    for i in range(count):
        fields[i] = as_rows(targets[i], WRITE)
    thread = begin_loop(out_of)
    is_sound = _take_fields(out_of, numbers, fields, count)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _take_fields(
    source: Array, at: Array, targets: cython.pointer[Array], count: uint64_t
) -> cython.bint:
    width: uint64_t = 0
    for i in range(count):
        if targets[i].rows != at.rows:
            return False
        width += targets[i].width
    if width != source.width:
        return False
    # All fields of a few rows are copied while those are in the cache.
    step = max(_TAKEN_BYTES // (width + 1), _LEAST_TAKEN_ROWS)
    first: uint64_t = 0
    is_sound: cython.bint = True
    while is_sound and first < at.rows:
        field, stop = source, min(first + step, at.rows)
        for i in range(count):
            is_sound &= _take(targets[i], field, at, first, stop)
            field.data += targets[i].width
        first = stop
    machine.finish_streaming()
    return is_sound


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _take(target: Array, source: Array, at: Array, first: uint64_t, stop: uint64_t) -> cython.bint:
    # With a constant width, the compiler turns the copy of a row into one move.
    if is_dense(target) and is_dense(source) and is_dense(at) and target.width == source.width:
        if target.width == 4:
            return _take_rows(dense(target, 4), dense(source, 4), dense(at, 8), first, stop, 4)
        if target.width == 8:
            return _take_rows(dense(target, 8), dense(source, 8), dense(at, 8), first, stop, 8)
    if target.width == 1:
        return _take_rows(target, source, at, first, stop, 1)
    if target.width == 2:
        return _take_rows(target, source, at, first, stop, 2)
    if target.width == 4:
        return _take_rows(target, source, at, first, stop, 4)
    if target.width == 8:
        return _take_rows(target, source, at, first, stop, 8)
    return _take_rows(target, source, at, first, stop, target.width)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _take_rows(
    target: Array, source: Array, at: Array, first: uint64_t, stop: uint64_t, width: uint64_t
) -> cython.bint:
    streams = is_streamed(target, width)
    for i in range(first, stop):
        number = word_at(at, i)
        if number >= source.rows:
            return False
        ahead = i + (ROWS_AHEAD if width > 8 else _NARROW_ROWS_AHEAD)
        if ahead < at.rows:
            prefetch_row(source, word_at(at, ahead), width)
        if streams:
            prefetch_row(target, ahead, 1)  # Two rows share that line.
            stream_row(row_at(target, i), row_at(source, number), width)
        else:
            memcpy(row_at(target, i), row_at(source, number), width)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def is_streamed(target: Array, length: uint64_t) -> cython.bint:
    """Tell whether so many bytes of one row had better bypass the caches."""
    return length >= _STREAMED_ROW_BYTES and target.rows * target.width >= _UNCACHED_BYTES


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def stream_row(target: cython.p_uchar, source: cython.p_uchar, width: uint64_t) -> cython.void:
    """Whole cache lines bypass the caches, so the memory that they overwrite is not read first."""
    at: uint64_t = -cython.cast(uintptr_t, target) % CACHE_LINE_BYTES
    memcpy(target, source, at)
    while at + CACHE_LINE_BYTES <= width:
        for part in range(4):
            machine.stream_16_bytes(target + at + 16 * part, source + at + 16 * part)
        at += CACHE_LINE_BYTES
    memcpy(target + at, source + at, width - at)


def scatter(target: Bytes, source: Bytes, to: Ints) -> None:
    """Do `target[to] = source` for rows of bytes."""
    into, out_of, numbers = as_rows(target, WRITE), as_rows(source, READ), as_words(to, READ)
    thread = begin_loop(into)
    is_sound = _scatter(into, out_of, numbers)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _scatter(target: Array, source: Array, to: Array) -> cython.bint:
    if source.rows != to.rows or target.width != source.width:
        return False
    if is_dense(target) and is_dense(source) and is_dense(to):
        if target.width == 4:
            return _scatter_rows(dense(target, 4), dense(source, 4), dense(to, 8), 4)
        if target.width == 8:
            return _scatter_rows(dense(target, 8), dense(source, 8), dense(to, 8), 8)
    if target.width == 1:
        return _scatter_rows(target, source, to, 1)
    if target.width == 2:
        return _scatter_rows(target, source, to, 2)
    if target.width == 4:
        return _scatter_rows(target, source, to, 4)
    if target.width == 8:
        return _scatter_rows(target, source, to, 8)
    return _scatter_rows(target, source, to, target.width)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _scatter_rows(target: Array, source: Array, to: Array, width: uint64_t) -> cython.bint:
    for i in range(to.rows):
        number = word_at(to, i)
        if number >= target.rows:
            return False
        if width <= 8:
            # When rows are sorted into partitions, this partition needs these cache lines next.
            machine.prefetch(row_at(target, number) + 2 * CACHE_LINE_BYTES)
            machine.prefetch(row_at(source, i) + 16 * CACHE_LINE_BYTES)
        elif i + ROWS_AHEAD < to.rows:
            prefetch_row(target, word_at(to, i + ROWS_AHEAD), width)
        memcpy(row_at(target, number), row_at(source, i), width)
    return True


def copy_ranges(target: Bytes, to: Ints, source: Bytes, at: Ints, lengths: Ints) -> None:
    """Do `target[to:to + length] = source[at:at + length]` for each range."""
    into, out_of = as_bytes(target, WRITE), as_bytes(source, READ)
    places, starts, sizes = as_words(to, READ), as_words(at, READ), as_words(lengths, READ)
    thread = begin_loop(into)
    is_sound = _copy_ranges(into, places, out_of, starts, sizes)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _copy_ranges(target: Array, to: Array, source: Array, at: Array, lengths: Array) -> cython.bint:
    if to.rows != lengths.rows or at.rows != lengths.rows:
        return False
    for i in range(lengths.rows):
        place, start, length = word_at(to, i), word_at(at, i), word_at(lengths, i)
        if length == 0:
            continue
        if not holds(target, place, length) or not holds(source, start, length):
            return False
        ahead = i + (ROWS_AHEAD if length > 2 * CACHE_LINE_BYTES else _SHORT_RANGES_AHEAD)
        if ahead < lengths.rows:
            prefetch_row(target, word_at(to, ahead), word_at(lengths, ahead))
            prefetch_row(source, word_at(at, ahead), word_at(lengths, ahead))
        memcpy(target.data + place, source.data + start, length)
    return True


def add_up(offsets: Ints, lengths: Lengths) -> None:
    """Fill `offsets` with 0 and then the running total of the lengths."""
    target, source = as_words(offsets, WRITE), as_lengths(lengths)
    thread = begin_loop(target)
    is_sound = _add_up(target, source)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _add_up(offsets: Array, lengths: Array) -> cython.bint:
    if offsets.rows != lengths.rows + 1:
        return False
    total: uint64_t = 0
    set_word(offsets, 0, 0)
    for i in range(lengths.rows):
        total += word_at(lengths, i) if lengths.width == 8 else load_32_bits(row_at(lengths, i))
        set_word(offsets, i + 1, total)
    return True
