"""Seeded random words, and the order that sorts them. Checkpoints depend on their values."""

import cython
from cython.cimports.libc.stdint import uint64_t

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_words,
    begin_loop,
    end_loop,
    set_word,
    word_at,
)
from shuffled.rows.kernels.hashing import GAMMA, bin_of, mix_word
from shuffled.rows.kernels.sorting import bit_length, entries_of, has_entries, sort_entries
from shuffled.rows.kernels.types import Ints, Words


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _random_word(seeds: Array, number: uint64_t) -> uint64_t:
    """Count up from the first seed, and mix the result with each further seed."""
    word = number * GAMMA + word_at(seeds, 0)
    for i in range(1, seeds.rows):
        word = mix_word(word) ^ word_at(seeds, i)
    return word


def draw(words: Words, seeds: Words, first: uint64_t) -> None:
    """Fill `words` with the random words of these seeds, from number `first` on."""
    target, keys = as_words(words, WRITE), as_words(seeds, READ)
    thread = begin_loop(target)
    is_sound = _draw(target, keys, first)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _draw(words: Array, seeds: Array, first: uint64_t) -> cython.bint:
    if seeds.rows == 0:
        return False
    for i in range(words.rows):
        set_word(words, i, _random_word(seeds, first + i))
    return True


def permute(order: Ints, scratch: Ints, seeds: Words) -> None:
    """Fill `order` with the `argsort` of the first words that `draw` gives for these seeds.

    `scratch` is as long as `order`.
    """
    target, spare, keys = as_words(order, WRITE), as_words(scratch, WRITE), as_words(seeds, READ)
    thread = begin_loop(target)
    is_sound = _permute(target, spare, keys)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _permute(order: Array, scratch: Array, seeds: Array) -> cython.bint:
    count = order.rows
    if not has_entries(order, count) or not has_entries(scratch, count) or seeds.rows == 0:
        return False
    entries = entries_of(order)
    number_mask = (cython.cast(uint64_t, 1) << bit_length(count)) - 1
    for i in range(count):
        entries[i] = _random_word(seeds, i) & ~number_mask | i
    sort_entries(entries, entries_of(scratch), count)

    # The low bits of each word gave way to its number. They decide the order of a few neighbours.
    for i in range(1, count):
        entry, at = entries[i], i
        while at > 0 and entries[at - 1] ^ entry <= number_mask:
            before = entries[at - 1]
            if _random_word(seeds, before & number_mask) < _random_word(seeds, entry & number_mask):
                break
            entries[at - 1], entries[at] = entry, before
            at -= 1

    for i in range(count):
        entries[i] &= number_mask
    return True


def feistel(numbers: Ints, keys: Words, base: uint64_t) -> None:
    """Put each number through a Feistel network over its two digits, with a round for each key."""
    target, round_keys = as_words(numbers, WRITE), as_words(keys, READ)
    thread = begin_loop(target)
    is_sound = _feistel(target, round_keys, base)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _feistel(numbers: Array, keys: Array, base: uint64_t) -> cython.bint:
    if base == 0:
        return False
    # Each round goes over a block of numbers, so that the processor can work on many at once.
    highs = cython.declare(uint64_t[256])
    lows = cython.declare(uint64_t[256])
    most: uint64_t = 256
    first: uint64_t = 0
    while first < numbers.rows:
        count: uint64_t = min(numbers.rows - first, most)
        for i in range(count):
            number = word_at(numbers, first + i)
            highs[i], lows[i] = number // base, number % base
        for turn in range(keys.rows):
            key = word_at(keys, turn)
            for i in range(count):
                total = highs[i] + bin_of(lows[i] * GAMMA ^ key, base)
                highs[i], lows[i] = lows[i], min(total, total - base)
        for i in range(count):
            set_word(numbers, first + i, highs[i] * base + lows[i])
        first += count
    return True
