"""Checking JSON, and finding the values in its objects and arrays."""

import cython
from cython.cimports.libc.stdint import uint64_t

from shuffled.rows.kernels.arrays import (
    READ,
    WRITE,
    Array,
    as_bytes,
    as_words,
    begin_loop,
    end_loop,
    holds,
    set_word,
    word_at,
)
from shuffled.rows.kernels.hashing import hash_string
from shuffled.rows.kernels.scanning import (
    after_digits,
    after_letters,
    after_spaces,
    find_any,
    is_among,
    peek,
)
from shuffled.rows.kernels.types import Bytes, Ints, Words


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def read_hex(at: cython.p_uchar, end: cython.p_uchar) -> cython.int:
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
def _after_string(at: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    """Step over a string, or return NULL if none is there."""
    if peek(at, end) != ord('"'):
        return cython.NULL
    while True:
        at = find_any(at + 1, end, ord('"'), ord("\\"), ord("\\"))
        if at == end:
            return cython.NULL
        at += 1
        if at[-1] == ord('"'):
            return at
        letter = peek(at, end)
        if letter not in b'"\\/bfnrt' and (letter != ord("u") or read_hex(at + 1, end) < 0):
            return cython.NULL


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _after_scalar(at: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    """Step over a string, a number or a word, or return NULL if none is there."""
    if peek(at, end) == ord('"'):
        return _after_string(at, end)
    first: cython.p_uchar = at + (peek(at, end) == ord("-"))
    stop = after_digits(first, end)
    if stop == first:
        stop = after_letters(first, end)
        is_word = is_among(at, stop, b"null true false NaN Infinity -Infinity ")
        return stop if is_word else cython.NULL
    if first[0] == ord("0") and stop > first + 1:
        return cython.NULL
    if peek(stop, end) == ord("."):
        first = stop + 1
        stop = after_digits(first, end)
    if stop > first and peek(stop, end) in b"eE":
        first = stop + 1 + (peek(stop + 1, end) in b"+-")
        stop = after_digits(first, end)
    return stop if stop > first else cython.NULL


def check_json(sound: Bytes, data: Bytes, lengths: Ints, stack: Words) -> None:
    """Mark the lines that are sure to be one JSON value, in which no object has a key twice.

    The lengths include each line's LF. A line also stays unmarked if its open objects and their
    keys do not fit into `stack`.
    """
    marks, text = as_bytes(sound, WRITE), as_bytes(data, READ)
    sizes, room = as_words(lengths, READ), as_words(stack, WRITE)
    thread = begin_loop(text)
    is_sound = _check_json(marks, text, sizes, room)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _check_json(sound: Array, data: Array, lengths: Array, stack: Array) -> cython.bint:
    if sound.rows != lengths.rows:
        return False
    start: uint64_t = 0
    for i in range(lengths.rows):
        length = word_at(lengths, i)
        if length == 0 or not holds(data, start, length):
            return False
        sound.data[i] = _is_json(data, data.data + start, data.data + start + length - 1, stack)
        start += length
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _is_json(data: Array, at: cython.p_uchar, end: cython.p_uchar, stack: Array) -> cython.bint:
    # For each open object or array, the stack has a word that leads back to the one around it, and
    # then the hashes of its keys from `base` on.
    top: uint64_t = 0
    base: uint64_t = 0
    closer: cython.uchar = 0
    while top + 2 < stack.rows:
        at = after_spaces(at, end)
        if closer == ord("}"):
            stop = _after_string(at, end)
            if not stop:
                return False
            set_word(stack, top, hash_string(data, at - data.data, stop - data.data))
            top += 1
            at = after_spaces(stop, end)
            if peek(at, end) != ord(":"):
                return False
            at = after_spaces(at + 1, end)
        if peek(at, end) in b"{[":
            set_word(stack, top, base << 8 | closer)
            top += 1
            base, closer = top, at[0] + 2
            at = after_spaces(at + 1, end)
            if peek(at, end) != closer:
                continue
        else:
            at = _after_scalar(at, end)
            if not at:
                return False
            at = after_spaces(at, end)
        while closer and peek(at, end) == closer:
            if not _are_distinct(stack, base, top):
                return False
            top = base - 1
            base, closer = word_at(stack, top) >> 8, word_at(stack, top) & 255
            at = after_spaces(at + 1, end)
        if not closer or peek(at, end) != ord(","):
            return not closer and at == end
        at += 1
    return False


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _are_distinct(stack: Array, base: uint64_t, top: uint64_t) -> cython.bint:
    """Compare the hashes from `base` to `top`, in a hash table above them."""
    if top - base < 2:
        return True
    size: uint64_t = 4
    while size < 2 * (top - base):
        size *= 2
    if not holds(stack, top, size):
        return False
    for slot in range(size):
        set_word(stack, top + slot, 0)
    for i in range(base, top):
        key = word_at(stack, i) | 1
        slot = key >> 1 & size - 1
        while word_at(stack, top + slot):
            if word_at(stack, top + slot) == key:
                return False
            slot = slot + 1 & size - 1
        set_word(stack, top + slot, key)
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _after_value(at: cython.p_uchar, end: cython.p_uchar) -> cython.p_uchar:
    """Step over a value that was checked before. Other bytes may give NULL."""
    depth: uint64_t = 0
    if peek(at, end) not in b'"{[':
        while at < end and at[0] > ord(" ") and at[0] not in b",]}":
            at += 1
        return at
    while at and at < end:
        if at[0] == ord('"'):
            at = _after_string(at, end)
        else:
            depth += (at[0] | 32 == ord("{")) - (at[0] | 32 == ord("}"))
            at += 1
        if depth == 0:
            return at
    return cython.NULL


def find_members(
    counts: Ints, members: Ints, data: Bytes, starts: Ints, stops: Ints, opener: cython.uchar
) -> None:
    """Find the values in the objects, or in the arrays, among some JSON values that were checked.

    `opener` says which of the two. `counts` gets the number of values in each, or -1 for a value of
    another kind. For each of those values, `members` gets its start and its stop, and in an object
    also the hash and the start of its key.
    """
    sizes, found, text = as_words(counts, WRITE), as_words(members, WRITE), as_bytes(data, READ)
    firsts, lasts = as_words(starts, READ), as_words(stops, READ)
    thread = begin_loop(text)
    is_sound = _find_members(sizes, found, text, firsts, lasts, opener)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _find_members(
    counts: Array, members: Array, data: Array, starts: Array, stops: Array, opener: cython.uchar
) -> cython.bint:
    if counts.rows != starts.rows or counts.rows != stops.rows:
        return False
    used: uint64_t = 0
    step: uint64_t = 4 if opener == ord("{") else 2
    for i in range(counts.rows):
        start, length = word_at(starts, i), word_at(stops, i) - word_at(starts, i)
        if not holds(data, start, length):
            return False
        end = data.data + start + length
        at = after_spaces(data.data + start, end)
        if at == end or at[0] != opener:
            set_word(counts, i, -1)
            continue
        before = used
        while peek(at, end) == ord(",") or used == before:
            at = after_spaces(at + 1, end)
            if peek(at, end) == opener + 2:
                break
            if not holds(members, used, step):
                return False
            if step == 4:
                stop = _after_string(at, end)
                if not stop or after_spaces(stop, end) == end:
                    return False
                set_word(members, used + 2, hash_string(data, at - data.data, stop - data.data))
                set_word(members, used + 3, at - data.data)
                at = after_spaces(after_spaces(stop, end) + 1, end)
            stop = _after_value(at, end)
            if not stop or stop == at:
                return False
            set_word(members, used, at - data.data)
            set_word(members, used + 1, stop - data.data)
            used += step
            at = after_spaces(stop, end)
        set_word(counts, i, (used - before) // step)
    return True
