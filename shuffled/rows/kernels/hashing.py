"""The hash of keys, which decides the partition of each row. Stored data depends on its values."""

import cython
from cython.cimports.libc.stdint import uint64_t

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_ids,
    as_words,
    begin_loop,
    dense,
    end_loop,
    holds,
    is_dense,
    load_bytes,
    set_id,
    set_word,
    word_at,
)
from shuffled.rows.kernels.types import Bytes, Ints, PartitionIds, Words

# SplitMix64 counts in steps of 0x9E37_79B9_7F4A_7C15. That is the same as this negative number
# modulo 2**64, which Cython can write as a constant in C without a warning.
GAMMA = cython.declare(cython.const[uint64_t], -0x61C8_8646_80B5_83EB)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def mix_word(word: uint64_t) -> uint64_t:
    """Apply SplitMix64's finaliser. No two words give the same result."""
    word = (word ^ word >> 30) * cython.cast(uint64_t, 0xBF58_476D_1CE4_E5B9)
    word = (word ^ word >> 27) * cython.cast(uint64_t, 0x94D0_49BB_1331_11EB)
    return word ^ word >> 31


def mix(words: Words) -> Words:
    """Apply SplitMix64's finaliser to each word in place, and return the words."""
    array = as_words(words, WRITE)
    thread = begin_loop(array)
    _mix(array)
    end_loop(thread, True)
    return words


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _mix(words: Array) -> cython.void:
    for i in range(words.rows):
        set_word(words, i, mix_word(word_at(words, i)))


def hash_words(ids: PartitionIds, words: Words, partitions: uint64_t) -> None:
    """Fill `ids` with the partition of each word."""
    target, source = as_ids(ids, WRITE), as_words(words, READ)
    thread = begin_loop(target)
    is_sound = _hash_words(target, source, partitions)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _hash_words(ids: Array, words: Array, partitions: uint64_t) -> cython.bint:
    if ids.rows != words.rows:
        return False
    if ids.width == 1 and is_dense(ids) and is_dense(words):
        _hash_to_ids(dense(ids, 1), 1, dense(words, 8), partitions)
    elif ids.width == 1:
        _hash_to_ids(ids, 1, words, partitions)
    elif ids.width == 2:
        _hash_to_ids(ids, 2, words, partitions)
    else:
        _hash_to_ids(ids, 4, words, partitions)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _hash_to_ids(ids: Array, width: uint64_t, words: Array, partitions: uint64_t) -> cython.void:
    for i in range(ids.rows):
        set_id(ids, i, width, bin_of(word_at(words, i), partitions))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def bin_of(word: uint64_t, bins: uint64_t) -> uint64_t:
    """Hash a word to one of up to 2**32 bins."""
    return (mix_word(word + GAMMA) >> 32) * bins >> 32


def hash_strings(words: Words, data: Bytes, offsets: Ints) -> None:
    """Fill `words` with the hash of each string. `offsets` cuts `data` into the strings."""
    target = as_words(words, WRITE)
    source, bounds = as_bytes(data, READ), as_words(offsets, READ)
    thread = begin_loop(target)
    is_sound = _hash_strings(target, source, bounds)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _hash_strings(words: Array, data: Array, offsets: Array) -> cython.bint:
    if offsets.rows != words.rows + 1:
        return False
    for i in range(words.rows):
        start, end = word_at(offsets, i), word_at(offsets, i + 1)
        if not holds(data, start, end - start):
            return False
        set_word(words, i, hash_string(data, start, end))
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def hash_string(data: Array, start: uint64_t, end: uint64_t) -> uint64_t:
    total = end - start
    salt: uint64_t = 0
    for at in range(start, end, 8):
        salt += GAMMA
        total += mix_word(load_bytes(data.data + at, end - at, data.rows - at) + salt)
    return mix_word(total)
