"""Checksums of ranges of bytes. `shuffled.rows.checksums` explains how they are used.

An output is cut into pages. The sum of a page is that of its 32-bit words, each times a factor for
its place in the page, and the result is multiplied by a factor for the page's number.
"""

import cython
from cython.cimports.libc.stdint import uint8_t, uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    CACHE_LINE_BYTES,
    READ,
    WRITE,
    Array,
    aligned,
    as_bytes,
    as_totals,
    as_words,
    begin_loop,
    end_loop,
    load_32_bits,
    load_word,
    row_at,
    set_word,
    store_word,
)
from shuffled.rows.kernels.hashing import GAMMA, mix_word
from shuffled.rows.kernels.types import Bytes, Words

PAGE_BYTES = cython.declare(cython.const[uint64_t], 512)
# This many bytes are copied, and then summed while they are still in the nearest cache.
BLOCK_BYTES = cython.declare(cython.const[uint64_t], 2048)

# Each word of a page has a factor. One more item follows, which `_sum_page` loads and ignores.
_WORD_FACTORS = cython.declare(uint32_t[129])


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _fill_word_factors() -> cython.void:
    for i in range(PAGE_BYTES // 4):
        _WORD_FACTORS[i] = cython.cast(uint32_t, mix_word((i + 1) * GAMMA) >> 32) | 1


_fill_word_factors()


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def page_count(position: uint64_t, length: uint64_t) -> uint64_t:
    """Count the pages that a range touches."""
    return (position % PAGE_BYTES + length - 1) // PAGE_BYTES + 1 if length else 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sum_words(data: cython.p_uchar, first: uint64_t, count: uint64_t) -> uint64_t:
    """Sum `count` words, of which the first is word number `first` of its page."""
    total: uint64_t = 0
    for i in range(count):
        total += cython.cast(uint64_t, load_32_bits(data + 4 * i)) * _WORD_FACTORS[first + i]
    return total


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sum_byte(byte: uint64_t, at: uint64_t) -> uint64_t:
    return (byte << 8 * (at % 4)) * _WORD_FACTORS[at // 4]


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sum_part_of_page(
    data: cython.p_uchar, copy: cython.p_uchar, at: uint64_t, end: uint64_t
) -> uint64_t:
    """Sum bytes that lie from `at` to `end` in their page, and copy them unless `copy` is null."""
    if copy:
        memcpy(copy, data, end - at)
        data = copy
    total: uint64_t = 0
    while at % 4 != 0 and at < end:
        total += _sum_byte(data[0], at)
        data += 1
        at += 1
    while end % 4 != 0 and at < end:
        end -= 1
        total += _sum_byte(data[end - at], end)
    return total + _sum_words(data, at // 4, (end - at) // 4)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _sum_page(data: cython.p_uchar, copy: cython.p_uchar) -> uint64_t:
    """Sum a whole page, and copy it on the way unless `copy` is null.

    On x86-64, GCC's own vectors for `_sum_words` spend half their time on spreading the words out.
    This loop leaves them in place, and multiplies first the even ones and then the odd ones.
    """
    vector_bytes: uint64_t = cython.sizeof(machine.Vector)
    if vector_bytes == 8:
        return _sum_part_of_page(data, copy, 0, PAGE_BYTES)
    words = cython.declare(machine.Vector)
    even = cython.declare(machine.Vector)
    odd = cython.declare(machine.Vector)
    totals = cython.declare(machine.Vector)
    memset(cython.address(totals), 0, vector_bytes)
    for i in range(PAGE_BYTES // vector_bytes):
        at = i * vector_bytes
        memcpy(cython.address(words), data + at, vector_bytes)
        if copy:
            memcpy(copy + at, cython.address(words), vector_bytes)
        memcpy(cython.address(even), _WORD_FACTORS + at // 4, vector_bytes)
        memcpy(cython.address(odd), _WORD_FACTORS + at // 4 + 1, vector_bytes)
        even = machine.multiply_low_halves(words, even)
        odd = machine.multiply_low_halves(words >> 32, odd)
        totals += even + odd
    total: uint64_t = 0
    for i in range(vector_bytes // 8):
        total += load_word(cython.cast(cython.p_uchar, cython.address(totals)) + 8 * i)
    return total


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sum_bytes(
    data: cython.p_uchar,
    position: uint64_t,
    length: uint64_t,
    sums: cython.p_uchar,
    copy: cython.p_uchar,
) -> uint64_t:
    """Return the checksum of bytes that lie at `position` in their output.

    Unless `sums` is null, each page's share is added to a word there. Unless `copy` is null, the
    bytes are copied there. The checksum is then of the copy, even if the bytes change meanwhile.
    """
    total: uint64_t = 0
    while length:
        at = position % PAGE_BYTES
        count = min(length, PAGE_BYTES - at)
        if count == PAGE_BYTES:
            share = _sum_page(data, copy)
        else:
            share = _sum_part_of_page(data, copy, at, at + count)
        share *= mix_word(position // PAGE_BYTES + GAMMA) | 1
        total += share
        if sums:
            store_word(sums, load_word(sums) + share)
            sums += 8
        if copy:
            copy += count
        data += count
        position += count
        length -= count
    return total


def sum_pages(totals: Words, data: Bytes, sums: Words, copy: Bytes, position: uint64_t) -> None:
    """Make the first total the checksum of `data`, which lies at `position` in its output.

    Each page's share is also added to its item of `sums`. Unless `copy` is empty, it is filled with
    the data.
    """
    results, source = as_totals(totals), as_bytes(data, READ)
    shares, target = as_words(sums, WRITE), as_bytes(copy, WRITE)
    thread = begin_loop(source)
    is_sound = _sum_pages(results, source, shares, target, position)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _sum_pages(
    totals: Array, data: Array, sums: Array, copy: Array, position: uint64_t
) -> cython.bint:
    if sums.rows < page_count(position, data.rows) or (sums.rows > 1 and sums.stride != 8):
        return False
    if copy.rows != 0 and copy.rows != data.rows:
        return False
    total: uint64_t = 0
    summed: uint64_t = 0
    copied: uint64_t = 0
    # The sum advances by whole pages. The copy advances by whole cache lines, and stays ahead.
    while summed < data.rows:
        at = position % PAGE_BYTES + summed
        count = min(data.rows - summed, BLOCK_BYTES - at % PAGE_BYTES)
        while copied < min(summed + count, copy.rows):
            copied += _stream(copy.data + copied, data.data + copied, copy.rows - copied)
        shares = row_at(sums, at // PAGE_BYTES)
        total += sum_bytes(data.data + summed, position + summed, count, shares, cython.NULL)
        summed += count
    machine.finish_streaming()
    set_word(totals, 0, total)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _stream(target: cython.p_uchar, source: cython.p_uchar, most: uint64_t) -> uint64_t:
    """Copy the next bytes, up to `most`, and return their number.

    Whole cache lines bypass the caches, so that the memory which they overwrite is not read first.
    """
    count = min(most, BLOCK_BYTES - cython.cast(uintptr_t, target) % CACHE_LINE_BYTES)
    if count == BLOCK_BYTES:
        for at in range(0, BLOCK_BYTES, 16):
            machine.stream_16_bytes(target + at, source + at)
    else:
        memcpy(target, source, count)
    return count


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def store_block(
    target: cython.p_uchar, block: cython.p_uchar, count: uint64_t, later: cython.p_uchar
) -> cython.void:
    """Copy a block past the caches if it can, and meanwhile have the one at `later` fetched."""
    if count < BLOCK_BYTES or cython.cast(uintptr_t, target) % 16 != 0:
        memcpy(target, block, count)
        return
    for line in range(BLOCK_BYTES // CACHE_LINE_BYTES):
        at = line * CACHE_LINE_BYTES
        machine.prefetch(later + at)
        for part in range(CACHE_LINE_BYTES // 16):
            machine.stream_16_bytes(target + at + 16 * part, block + at + 16 * part)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def sum_and_stream(
    data: cython.p_uchar, position: uint64_t, length: uint64_t, copy: cython.p_uchar
) -> uint64_t:
    """Copy a long range past the caches, and return the checksum of what was copied."""
    room = cython.declare(uint8_t[2112])  # This has `BLOCK_BYTES` and a cache line.
    block = aligned(room)
    total: uint64_t = 0
    while length:
        count = min(length, BLOCK_BYTES - position % PAGE_BYTES)
        total += sum_bytes(data, position, count, cython.NULL, block)
        store_block(copy, block, count, data + 2 * BLOCK_BYTES)
        data += count
        copy += count
        position += count
        length -= count
    machine.finish_streaming()
    return total
