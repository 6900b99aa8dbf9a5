"""Checking JSON, and finding the values in its objects and arrays."""

from typing import Any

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
    load_bytes,
    row_at,
    set_word,
    word_at,
)
from shuffled.rows.kernels.hashing import GAMMA, hash_string
from shuffled.rows.kernels.json_strings import after_string, unescape
from shuffled.rows.kernels.scanning import (
    after_digits,
    after_letters,
    after_many_digits,
    after_spaces,
    find_any,
    find_byte,
    is_among,
    peek,
)
from shuffled.rows.kernels.spelling import number_kinds
from shuffled.rows.kernels.types import Bytes, Ints, Words

# Python must be able to parse a value later, so a deeper one is left for it to check.
_MOST_DEPTH = cython.declare(cython.const[uint64_t], 256)

# These stand for scalars in a shape. A word is known by its first letter, which lies above them.
_TEXT = cython.declare(cython.const[uint64_t], 1)
_BROKEN_TEXT = cython.declare(cython.const[uint64_t], 2)
_FLOAT = cython.declare(cython.const[uint64_t], 3)
_SHORT_INTEGER = cython.declare(cython.const[uint64_t], 4)  # The next one is for negative ones.

# Most lines differ from an earlier one only in their scalars, and are quicker to compare with it
# than to check. The model is such a line. Its first and last byte, and each scalar's, are `bounds`.
_MOST_BOUNDS = cython.declare(cython.const[uint64_t], 128)
Model: Any = cython.struct(
    shape=uint64_t, count=uint64_t, bounds=cython.p_uchar[128], last_keys=uint64_t
)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _after_scalar(at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar) -> cython.p_uchar:
    """Step over a string, a number or a word, or return NULL if none is there."""
    if peek(at, end) == ord('"'):
        return after_string(at, end, limit)
    first: cython.p_uchar = at + (peek(at, end) == ord("-"))
    stop = after_many_digits(first, end, limit)
    if stop == first:
        stop = after_letters(first, end)
        is_word = is_among(at, stop, b"null true false NaN Infinity -Infinity ")
        return stop if is_word else cython.NULL
    if first[0] == ord("0") and stop > first + 1:
        return cython.NULL
    if peek(stop, end) == ord("."):
        first = stop + 1
        stop = after_many_digits(first, end, limit)
    if stop > first and peek(stop, end) in b"eE":
        first = stop + 1 + (peek(stop + 1, end) in b"+-")
        stop = after_digits(first, end)
    return stop if stop > first else cython.NULL


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _kind_of(at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar) -> uint64_t:
    """Return a word that two checked scalars share only if they are of the same kinds."""
    if at[0] == ord('"'):
        at, end = find_byte(at + 1, end - 1, limit, ord("\\")), end - 1
        while at < end:
            if at[1] == ord("u") and at[2] in b"dD":  # Surrogates begin like that.
                return _TEXT if unescape(at, end, limit, cython.NULL) >= 0 else _BROKEN_TEXT
            at = find_byte(at + 2, end, limit, ord("\\"))
        return _TEXT
    first: cython.p_uchar = at + (at[0] == ord("-"))
    if first[0] > ord("9"):
        return first[0]
    if after_many_digits(first, end, limit) < end:
        return _FLOAT
    if end - first < 16:
        return _SHORT_INTEGER + (first - at)
    return number_kinds(at, end, limit, ord(".")) << 8


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _hash_escaped_key(
    at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar, stack: Array, top: uint64_t
) -> uint64_t:
    """Hash the text that a key spells, for which the stack has room from `top` on, or return 0."""
    room = Array(data=row_at(stack, top), rows=8 * (stack.rows - top), width=1, stride=1)
    if not holds(room, 0, end - at):
        return 0
    length = unescape(at, end, limit, room.data)
    return hash_string(room, 0, length) if length >= 0 else 0


def check_json(shapes: Words, data: Bytes, lengths: Ints, stack: Words) -> None:
    """Check that each line is one JSON value, in which no object has a key twice.

    `shapes` gets 0 for any other line. It also does for one that is nested very deeply, whose open
    objects and their keys do not fit into `stack`, or that has half of a surrogate pair in a key.
    Other lines get the same word only if they have the same keys and kinds of values. The lengths
    include each line's LF.
    """
    words, text = as_words(shapes, WRITE), as_bytes(data, READ)
    sizes, room = as_words(lengths, READ), as_words(stack, WRITE)
    thread = begin_loop(text)
    is_sound = _check_json(words, text, sizes, room)
    end_loop(thread, is_sound)


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _check_json(shapes: Array, data: Array, lengths: Array, stack: Array) -> cython.bint:
    if shapes.rows != lengths.rows or (stack.stride != 8 and stack.rows > 1):
        return False
    start: uint64_t = 0
    model = cython.declare(Model)
    model.shape = model.count = model.last_keys = 0
    for i in range(lengths.rows):
        length = word_at(lengths, i)
        if length == 0 or not holds(data, start, length):
            return False
        at, end = data.data + start, data.data + start + length - 1
        shape = _shape_like(cython.address(model), at, end, data.data + data.rows)
        if not shape:
            shape = model.shape = _shape_of(data, at, end, stack, cython.address(model))
        set_word(shapes, i, shape)
        start += length
    return True


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _shape_like(
    model: cython.pointer[Model], at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar
) -> uint64_t:
    """Return a shape for a line that has the model's bytes between its scalars, or else 0."""
    shape = model.shape
    if not shape or model.count > _MOST_BOUNDS:
        return 0
    for i in range(0, model.count, 2):
        if i:
            stop = _after_scalar(at, end, limit)
            if not stop:
                return 0
            at, shape = stop, _extended(shape, _kind_of(at, stop, limit))
        size = model.bounds[i + 1] - model.bounds[i]
        if size > end - at or not _are_equal(at, model.bounds[i], size, limit):
            return 0
        at += size
    return shape | 1 if at == end else 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _add_bound(model: cython.pointer[Model], at: cython.p_uchar) -> cython.void:
    if model.count < _MOST_BOUNDS:
        model.bounds[model.count] = at
    model.count += 1


@cython.cfunc
@cython.nogil
@cython.exceptval(check=False)
def _shape_of(
    data: Array, at: cython.p_uchar, end: cython.p_uchar, stack: Array, model: cython.pointer[Model]
) -> uint64_t:
    """Check a line, and make it the model."""
    model.count = 0
    _add_bound(model, at)
    # For each open object or array, the stack has a word that leads back to the one around it, and
    # then the hashes of its keys from `base` on.
    limit = data.data + data.rows
    top: uint64_t = 0
    base: uint64_t = 0
    depth: uint64_t = 0
    closer: cython.uchar = 0
    shape: uint64_t = 0
    last_kind: uint64_t = 0  # Items that repeat the kind before them leave the shape as it is.
    while top + 2 < stack.rows:
        at = after_spaces(at, end)
        if closer == ord("}"):
            if peek(at, end) != ord('"'):
                return 0
            stop = find_any(at + 1, end, limit, ord('"'), ord("\\"), ord("\\"))
            if peek(stop, end) == ord('"'):
                key = hash_string(data, at + 1 - data.data, stop - data.data)
                stop += 1
            else:
                stop = after_string(at, end, limit)
                key = _hash_escaped_key(at + 1, stop - 1, limit, stack, top) if stop else 0
                if not key:
                    return 0
            set_word(stack, top, key)
            top, shape, last_kind = top + 1, _extended(shape, key), 0
            at = after_spaces(stop, end)
            if peek(at, end) != ord(":"):
                return 0
            at = after_spaces(at + 1, end)
        if peek(at, end) in b"{[":
            depth += 1
            if depth > _MOST_DEPTH:
                return 0
            set_word(stack, top, base << 8 | closer)
            top, shape, last_kind = top + 1, _extended(shape, at[0]), 0
            base, closer = top, at[0] + 2
            at = after_spaces(at + 1, end)
            if peek(at, end) != closer:
                continue
        else:
            stop = _after_scalar(at, end, limit)
            if not stop:
                return 0
            _add_bound(model, at)
            _add_bound(model, stop)
            kind = _kind_of(at, stop, limit)
            if kind != last_kind:
                shape, last_kind = _extended(shape, kind), kind
            at = after_spaces(stop, end)
        while closer and peek(at, end) == closer:
            if not _are_distinct(stack, base, top, cython.address(model.last_keys)):
                return 0
            depth -= 1
            top, shape, last_kind = base - 1, _extended(shape, closer), 0
            base, closer = word_at(stack, top) >> 8, word_at(stack, top) & 255
            at = after_spaces(at + 1, end)
        if not closer or peek(at, end) != ord(","):
            _add_bound(model, end)
            return shape | 1 if not closer and at == end else 0
        at += 1
    return 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _extended(shape: uint64_t, word: uint64_t) -> uint64_t:
    return (shape ^ shape >> 29 ^ word) * GAMMA


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _are_distinct(
    stack: Array, base: uint64_t, top: uint64_t, last_keys: cython.pointer[uint64_t]
) -> cython.bint:
    """Compare the hashes from `base` to `top`, in a hash table above them.

    `last_keys` has the sum of the last hashes that were distinct, as they often come again.
    """
    total: uint64_t = 0
    for i in range(base, top):
        total += word_at(stack, i)
    if top - base < 2 or total == last_keys[0]:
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
    last_keys[0] = total
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _after_value(at: cython.p_uchar, end: cython.p_uchar, limit: cython.p_uchar) -> cython.p_uchar:
    """Step over a value that was checked before. Other bytes may give NULL."""
    opener = peek(at, end)
    if opener == ord('"'):
        return after_string(at, end, limit)
    if opener not in b"{[":
        stop = min(find_any(at, end, limit, ord(","), ord("]"), ord("}")), end)
        while stop > at and stop[-1] <= ord(" "):
            stop -= 1
        return stop
    depth: uint64_t = 0
    while at and at < end:
        if at[0] == ord('"'):
            at = after_string(at, end, limit)
        else:
            depth, at = depth + 1 if at[0] == opener else depth - 1, at + 1
            if depth == 0:
                return at
        if at:
            at = find_any(at, end, limit, ord('"'), opener, opener + 2)
    return cython.NULL


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _are_equal(
    a: cython.p_uchar, b: cython.p_uchar, size: uint64_t, limit: cython.p_uchar
) -> cython.bint:
    for at in range(0, size, 8):
        word = load_bytes(a + at, size - at, limit - a - at)
        if word != load_bytes(b + at, size - at, limit - b - at):
            return False
    return True


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def _repeated_bytes(
    data: Array, at: cython.p_uchar, end: cython.p_uchar, members: Array, model: uint64_t
) -> uint64_t:
    """If what an earlier member has before its value is here too, return its size, or else 0."""
    start = word_at(members, model + 3)
    size = word_at(members, model) - start
    if size >= cython.cast(uint64_t, end - at) or not holds(data, start, size):
        return 0
    return size if _are_equal(at, data.data + start, size, data.data + data.rows) else 0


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
    limit = data.data + data.rows
    used: uint64_t = 0
    before: uint64_t = 0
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
        # Most objects have the keys of the one before them, so a key is first compared with that.
        model, before = before, used
        while peek(at, end) == ord(",") or used == before:
            at = after_spaces(at + 1, end)
            if peek(at, end) == opener + 2:
                break
            if not holds(members, used, step):
                return False
            if step == 4:
                set_word(members, used + 3, at - data.data)
                size = _repeated_bytes(data, at, end, members, model) if model < before else 0
                if size:
                    set_word(members, used + 2, word_at(members, model + 2))
                    at = after_spaces(at + size, end)
                else:
                    stop = after_string(at, end, limit)
                    if not stop or after_spaces(stop, end) == end:
                        return False
                    set_word(members, used + 2, hash_string(data, at - data.data, stop - data.data))
                    at = after_spaces(after_spaces(stop, end) + 1, end)
                model += 4
            stop = _after_value(at, end, limit)
            if not stop or stop == at:
                return False
            set_word(members, used, at - data.data)
            set_word(members, used + 1, stop - data.data)
            used += step
            at = after_spaces(stop, end)
        set_word(counts, i, (used - before) // step)
    return True
