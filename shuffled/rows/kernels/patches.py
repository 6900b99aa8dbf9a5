"""Patches from one version of some bytes to the next.

A patch is a list of changes of three bytes each. The first byte is a step forward, counted in pairs
of bytes from just before the first pair. The other two are the new value of the pair that the step
leads to.
"""

import cython
from cython.cimports.libc.stdint import uint8_t, uint64_t
from cython.cimports.libc.string import memcpy, memset
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_totals,
    begin_loop,
    end_loop,
    load_16_bits,
    load_word,
    set_word,
)
from shuffled.rows.kernels.types import Bytes, Words

_CHANGE_BYTES = cython.declare(cython.const[uint64_t], 3)
_LONGEST_STEP = cython.declare(cython.const[uint64_t], 255)
_BEFORE_FIRST_PAIR = cython.declare(cython.const[uint64_t], -1)  # Sums with it wrap around.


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
    size: uint64_t = 0
    last: uint64_t = _BEFORE_FIRST_PAIR
    pairs = after.rows // 2
    for first in range(0, pairs, 64):
        new, old = after.data + 2 * first, before.data + 2 * first
        if pairs - first >= 64:
            changed = _changed_pairs(new, old, 64)  # A constant count makes this faster.
        else:
            changed = _changed_pairs(new, old, pairs - first)
        while changed:
            pair = first + machine.trailing_zeros(changed)
            if pair - last > _LONGEST_STEP:
                pair = last + _LONGEST_STEP  # A long gap takes steps that lead to unchanged pairs.
            else:
                changed &= changed - 1
            if patch.rows - size < _CHANGE_BYTES:
                set_word(totals, 0, patch.rows + 1)
                return True
            patch.data[size] = cython.cast(uint8_t, pair - last)
            memcpy(patch.data + size + 1, after.data + 2 * pair, 2)
            size += _CHANGE_BYTES
            last = pair
    set_word(totals, 0, size)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _changed_pairs(new: cython.p_uchar, old: cython.p_uchar, count: uint64_t) -> uint64_t:
    """Return a bit for each of up to 64 pairs, which is set if the pair differs."""
    flags = cython.declare(uint8_t[64])
    if count < 64:
        memset(flags, 0, 64)
    for i in range(count):
        flags[i] = load_16_bits(new + 2 * i) != load_16_bits(old + 2 * i)

    # Eight words of flags are laid over each other, which puts flag `8 * a + b` at bit `8 * b + a`.
    bits: uint64_t = 0
    for i in range(8):
        bits |= load_word(flags + 8 * i) << i
    if bits == 0:
        return 0
    # Three swaps transpose those eight by eight bits.
    bits = _swap_bits(bits, 0x00AA_00AA_00AA_00AA, 7)
    bits = _swap_bits(bits, 0x0000_CCCC_0000_CCCC, 14)
    return _swap_bits(bits, 0x0000_0000_F0F0_F0F0, 28)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _swap_bits(bits: uint64_t, mask: uint64_t, distance: uint64_t) -> uint64_t:
    """Swap each bit in `mask` with the one that is `distance` places above it."""
    differing = (bits ^ bits >> distance) & mask
    return bits ^ differing ^ differing << distance


def apply_patch(data: Bytes, patch: Bytes) -> None:
    """Make the changes of `patch` in `data`."""
    target, source = as_bytes(data, WRITE), as_bytes(patch, READ)
    thread = begin_loop(target)
    is_sound = _apply_patch(target, source)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _apply_patch(data: Array, patch: Array) -> cython.bint:
    if patch.rows % _CHANGE_BYTES != 0:
        return False
    pair: uint64_t = _BEFORE_FIRST_PAIR
    at: uint64_t = 0
    while at < patch.rows:
        pair += patch.data[at]
        if pair >= data.rows // 2:
            return False
        memcpy(data.data + 2 * pair, patch.data + at + 1, 2)
        at += _CHANGE_BYTES
    return True
