"""Patches from one version of some bytes to the next.

A patch is a list of changes of three bytes each. The first byte is a step forward, counted in pairs
of bytes from just before the first pair. The other two are the new value of the pair that the step
leads to.
"""

import cython
from cython.cimports.libc.stdint import uint8_t, uint16_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    CACHE_LINE_BYTES,
    READ,
    WRITE,
    Array,
    as_bytes,
    as_totals,
    as_words,
    begin_loop,
    end_loop,
    load_16_bits,
    row_at,
    set_word,
)
from shuffled.rows.kernels.checksums import (
    BLOCK_BYTES,
    PAGE_BYTES,
    page_count,
    store_block,
    sum_bytes,
)
from shuffled.rows.kernels.types import Bytes, Words

_CHANGE_BYTES = cython.declare(cython.const[uint64_t], 3)
_LONGEST_STEP = cython.declare(cython.const[uint64_t], 255)
_BEFORE_FIRST_PAIR = cython.declare(cython.const[uint64_t], -1)


def make_patch(totals: Words, patch: Bytes, new: Bytes, old: Bytes) -> None:
    """Fill `patch` with the changes from `old` to `new`.

    The first total is the size of the patch, or `len(patch) + 1` if it does not fit.
    """
    results, target = as_totals(totals), as_bytes(patch, WRITE)
    after, before = as_bytes(new, READ), as_bytes(old, READ)
    thread = begin_loop(target)
    is_sound = _make_patch(results, target, after, before)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _make_patch(totals: Array, patch: Array, after: Array, before: Array) -> cython.bint:
    if after.rows != before.rows or after.rows % 2 != 0:
        return False
    changed = cython.declare(uint16_t[1028])  # This has room for a block's pairs, and four more.
    written = cython.declare(uint8_t[3072])  # This has room for a change of each pair of a block.
    size: uint64_t = 0
    last: uint64_t = _BEFORE_FIRST_PAIR
    for number in range((after.rows + BLOCK_BYTES - 1) // BLOCK_BYTES):
        start = number * BLOCK_BYTES
        pairs = min(after.rows - start, BLOCK_BYTES) // 2
        count = _find_changes(changed, after.data + start, before.data + start, pairs)
        if count == 0:
            continue
        while start // 2 + changed[0] - last > _LONGEST_STEP and patch.rows - size >= _CHANGE_BYTES:
            last += _LONGEST_STEP  # A long gap takes steps that lead to unchanged pairs.
            size += _write_change(patch.data + size, _LONGEST_STEP, after.data + 2 * last)
        added = patch.rows + 1
        if patch.rows - size >= _CHANGE_BYTES:
            added = _write_changes(written, changed, count, after.data + start, last - start // 2)
        room = patch.rows - size
        memcpy(patch.data + size, written, min(added, room - room % _CHANGE_BYTES))
        if added > room:
            set_word(totals, 0, patch.rows + 1)
            return True
        size += added
        last = start // 2 + changed[count - 1]
    set_word(totals, 0, size)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _write_changes(
    patch: cython.p_uchar,
    changed: cython.pointer[uint16_t],
    count: uint64_t,
    new: cython.p_uchar,
    last: uint64_t,
) -> uint64_t:
    """Write the changes of a block, of which the first is one step from `last`. Return the size."""
    size: uint64_t = 0
    for i in range(count):
        pair: uint64_t = changed[i]
        while pair - last > _LONGEST_STEP:
            last += _LONGEST_STEP
            size += _write_change(patch + size, _LONGEST_STEP, new + 2 * last)
        size += _write_change(patch + size, pair - last, new + 2 * pair)
        last = pair
    return size


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _write_change(at: cython.p_uchar, step: uint64_t, value: cython.p_uchar) -> uint64_t:
    at[0] = cython.cast(uint8_t, step)
    memcpy(at + 1, value, 2)
    return _CHANGE_BYTES


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _find_changes(
    changed: cython.pointer[uint16_t], new: cython.p_uchar, old: cython.p_uchar, pairs: uint64_t
) -> uint64_t:
    """List the pairs of a block that differ, and return their number."""
    flags = cython.declare(uint8_t[1088])  # This has room for a block's pairs, and 64 more.
    for i in range(pairs):
        flags[i] = load_16_bits(new + 2 * i) != load_16_bits(old + 2 * i)
    memset(flags + pairs, 0, 64)
    count: uint64_t = 0
    last_bit = cython.cast(uint64_t, 1) << 63
    for word in range((pairs + 63) // 64):
        first = 64 * word
        for line in range(2):
            machine.prefetch(new + BLOCK_BYTES + 2 * first + line * CACHE_LINE_BYTES)
            machine.prefetch(old + BLOCK_BYTES + 2 * first + line * CACHE_LINE_BYTES)
        bits: uint64_t = 0
        for part in range(64 // machine.CHARS_AT_ONCE):
            at = part * machine.CHARS_AT_ONCE
            bits |= machine.bits_of(flags + first + at, 1, 1, 1) << at
        # A branch for each bit could not be predicted, so four are taken whether or not they exist.
        while True:
            for _ in range(4):
                changed[count] = first + machine.trailing_zeros(bits | last_bit)
                count += bits != 0
                bits &= bits - 1
            if bits == 0:
                break
    return count


def apply_patch(
    totals: Words, new: Bytes, sums: Words, old: Bytes, patch: Bytes, position: uint64_t
) -> None:
    """Fill `new` with `old` and the changes of `patch`, and do for it what `sum_pages` does."""
    results, after, shares = as_totals(totals), as_bytes(new, WRITE), as_words(sums, WRITE)
    before, changes = as_bytes(old, READ), as_bytes(patch, READ)
    thread = begin_loop(after)
    is_sound = _apply_patch(results, after, shares, before, changes, position)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _apply_patch(
    totals: Array, after: Array, sums: Array, before: Array, patch: Array, position: uint64_t
) -> cython.bint:
    if after.rows != before.rows or patch.rows % _CHANGE_BYTES != 0:
        return False
    if sums.rows < page_count(position, after.rows) or (sums.rows > 1 and sums.stride != 8):
        return False
    block = cython.declare(uint8_t[2048])
    total: uint64_t = 0
    pair: uint64_t = _BEFORE_FIRST_PAIR
    at: uint64_t = 0
    for number in range((after.rows + BLOCK_BYTES - 1) // BLOCK_BYTES):
        start = number * BLOCK_BYTES
        count = min(after.rows - start, BLOCK_BYTES)
        memcpy(block, before.data + start, count)
        while at < patch.rows and pair + patch.data[at] - start // 2 < count // 2:
            pair += patch.data[at]
            memcpy(block + 2 * pair - start, patch.data + at + 1, 2)
            at += _CHANGE_BYTES
        shares = row_at(sums, (position % PAGE_BYTES + start) // PAGE_BYTES)
        total += sum_bytes(block, position + start, count, shares, cython.NULL)
        store_block(after.data + start, block, count, before.data + start + 2 * BLOCK_BYTES)
    machine.finish_streaming()
    set_word(totals, 0, total)
    return at == patch.rows
