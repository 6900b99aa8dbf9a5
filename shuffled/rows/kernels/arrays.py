"""How a kernel takes its arguments, lets other threads run, and reads and writes arrays.

The kernels do not use typed memoryviews, as getting one takes longer than a whole small call.
"""

from typing import Any

import cython
from cython.cimports import numpy as cnp
from cython.cimports.cpython.pystate import PyThreadState
from cython.cimports.libc.stdint import uint16_t, uint32_t, uint64_t, uintptr_t
from cython.cimports.libc.string import memcpy
from cython.cimports.shuffled.rows.kernels import machine

if not cython.compiled:
    raise ImportError("this is the source of a kernel: use `shuffled.rows.kernels.kernels`")

cnp.import_array()

READ = cython.declare(cython.const[cython.int], 0)
WRITE = cython.declare(cython.const[cython.int], 1)

CACHE_LINE_BYTES = cython.declare(cython.const[uint64_t], 64)
# Of a longer row, the processor sees the rest coming by itself.
_MOST_PREFETCHED_BYTES = cython.declare(cython.const[uint64_t], 1024)
# A shorter loop keeps the GIL, because getting it back from a busy thread takes milliseconds.
_LONG_LOOP_BYTES = cython.declare(cython.const[uint64_t], 1 << 16)

# An `Array` points into a NumPy array, which the kernel's caller keeps alive. A row is an item of
# an array of one dimension, or the bytes of a row of an array of two. `width` is the size of a row,
# and `stride` is the distance from one row to the next. Rows need not be aligned.
Array: Any = cython.struct(
    data=cython.p_uchar, rows=uint64_t, width=uint64_t, stride=cython.Py_ssize_t
)


@cython.cfunc
def _as_array(argument: object, dimensions: cython.int, access: cython.int) -> Array:
    if not isinstance(argument, cnp.ndarray):
        raise TypeError(f"a kernel takes NumPy arrays, not {type(argument).__name__}")
    array = cython.cast(cnp.ndarray, argument)
    if cnp.PyArray_NDIM(array) != dimensions:
        raise TypeError(f"the kernel needs {dimensions} dimensions, not {cnp.PyArray_NDIM(array)}")
    if access == WRITE and not cnp.PyArray_ISWRITEABLE(array):
        raise ValueError("the kernel cannot write to a read-only array")
    return Array(
        data=cython.cast(cython.p_uchar, cnp.PyArray_DATA(array)),
        rows=cnp.PyArray_DIM(array, 0),
        width=cnp.PyArray_ITEMSIZE(array),
        stride=cnp.PyArray_STRIDE(array, 0),
    )


@cython.cfunc
def as_bytes(argument: object, access: cython.int) -> Array:
    """Take an array of bytes without gaps."""
    array = _as_array(argument, 1, access)
    if array.width != 1 or (array.stride != 1 and array.rows > 1):
        raise TypeError("the kernel needs an array of bytes without gaps")
    array.stride = 1
    return array


@cython.cfunc
def as_rows(argument: object, access: cython.int) -> Array:
    """Take a two-dimensional array of bytes, which may have gaps between its rows."""
    array = _as_array(argument, 2, access)
    width = cnp.PyArray_DIM(cython.cast(cnp.ndarray, argument), 1)
    step = cnp.PyArray_STRIDE(cython.cast(cnp.ndarray, argument), 1)
    if array.width != 1 or (step != 1 and width > 1 and array.rows > 0):
        raise TypeError("the kernel needs rows of bytes without gaps inside them")
    array.width = width
    return array


@cython.cfunc
def as_words(argument: object, access: cython.int) -> Array:
    """Take an array of 64-bit integers."""
    array = _as_array(argument, 1, access)
    if array.width != 8:
        raise TypeError(f"the kernel needs items of 8 bytes, not {array.width}")
    return array


@cython.cfunc
def as_totals(argument: object) -> Array:
    """Take the two words in which a kernel returns its results."""
    array = as_words(argument, WRITE)
    if array.rows != 2:
        raise TypeError(f"the kernel needs room for 2 totals, not {array.rows}")
    return array


@cython.cfunc
def as_lengths(argument: object) -> Array:
    """Take an array of integers of 32 or 64 bits."""
    array = _as_array(argument, 1, READ)
    if array.width not in (4, 8):
        raise TypeError(f"the kernel needs lengths of 4 or 8 bytes, not {array.width}")
    return array


@cython.cfunc
def as_ids(argument: object, access: cython.int) -> Array:
    """Take an array of partition ids, which have 8, 16 or 32 bits."""
    array = _as_array(argument, 1, access)
    if array.width not in (1, 2, 4):
        raise TypeError(f"the kernel needs ids of 1, 2 or 4 bytes, not {array.width}")
    return array


@cython.cfunc
@cython.exceptval(check=False)
def begin_loop(array: Array) -> cython.pointer[PyThreadState]:
    """Release the GIL if a loop over this array is long. `end_loop` must get the result.

    Between the two, a kernel calls one `nogil` function and does nothing else. The statement
    `with cython.nogil` would be safer, but it cannot depend on a size.
    """
    if array.rows * array.width < _LONG_LOOP_BYTES:
        return cython.NULL
    return machine.PyEval_SaveThread()


@cython.cfunc
@cython.exceptval(-1)
def end_loop(thread: cython.pointer[PyThreadState], is_sound: cython.bint) -> cython.int:
    """Take the GIL back, and raise if the loop met a bad position or arrays that do not match."""
    if thread:
        machine.PyEval_RestoreThread(thread)
    if not is_sound:
        raise IndexError("a position lies outside its array")
    return 0


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def holds(array: Array, start: uint64_t, length: uint64_t) -> cython.bint:
    """Tell whether the array has `length` rows from `start` on. No sum here can overflow."""
    return start <= array.rows and length <= array.rows - start


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def row_at(array: Array, number: uint64_t) -> cython.p_uchar:
    return array.data + cython.cast(cython.Py_ssize_t, number) * array.stride


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def aligned(room: cython.p_uchar) -> cython.p_uchar:
    """Return the first cache line of some room. A vector that spans two pages is slow to store."""
    return room + -cython.cast(uintptr_t, room) % CACHE_LINE_BYTES


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def load_word(place: cython.p_uchar) -> uint64_t:
    """Read 64 bits that need not be aligned. The compiler turns such a copy into one move."""
    word: uint64_t = 0
    memcpy(cython.address(word), place, 8)
    return word


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def load_32_bits(place: cython.p_uchar) -> uint32_t:
    value: uint32_t = 0
    memcpy(cython.address(value), place, 4)
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def load_16_bits(place: cython.p_uchar) -> uint16_t:
    value: uint16_t = 0
    memcpy(cython.address(value), place, 2)
    return value


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def load_bytes(place: cython.p_uchar, count: uint64_t, readable: uint64_t) -> uint64_t:
    """Read the first `count` bytes, or eight if that is less, as a little-endian word.

    It may look at `readable` bytes, since reading a whole word is faster than reading a part.
    """
    word: uint64_t = 0
    if readable >= 8:
        word = load_word(place)
    else:
        for at in range(readable):
            word |= cython.cast(uint64_t, place[at]) << 8 * at
    return word if count >= 8 else word & ((cython.cast(uint64_t, 1) << 8 * count) - 1)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def store_word(place: cython.p_uchar, word: uint64_t) -> cython.void:
    memcpy(place, cython.address(word), 8)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def word_at(words: Array, number: uint64_t) -> uint64_t:
    """Read an item as unsigned, so that a negative position lies outside every array."""
    return load_word(row_at(words, number))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def set_word(words: Array, number: uint64_t, word: uint64_t) -> cython.void:
    store_word(row_at(words, number), word)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def id_at(ids: Array, number: uint64_t, width: uint64_t) -> uint64_t:
    """Read an id. A loop is faster if it gives the `width` of its ids as a constant."""
    if width == 1:
        return row_at(ids, number)[0]
    if width == 2:
        return load_16_bits(row_at(ids, number))
    return load_32_bits(row_at(ids, number))


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def set_id(ids: Array, number: uint64_t, width: uint64_t, value: uint64_t) -> cython.void:
    if width == 1:
        row_at(ids, number)[0] = cython.cast(cython.uchar, value)
    elif width == 2:
        narrow = cython.cast(uint16_t, value)
        memcpy(row_at(ids, number), cython.address(narrow), 2)
    else:
        wide = cython.cast(uint32_t, value)
        memcpy(row_at(ids, number), cython.address(wide), 4)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def prefetch_row(array: Array, number: uint64_t, length: uint64_t) -> cython.void:
    """Have the processor begin to load `length` bytes from this row on, if the row exists."""
    if number < array.rows:
        at: uint64_t = 0
        while at < length and at < _MOST_PREFETCHED_BYTES:
            machine.prefetch(row_at(array, number) + at)
            at += CACHE_LINE_BYTES


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def is_dense(array: Array) -> cython.bint:
    return array.stride == cython.cast(cython.Py_ssize_t, array.width)


@cython.cfunc
@cython.inline
@cython.nogil
@cython.exceptval(check=False)
def dense(array: Array, width: uint64_t) -> Array:
    """Tell the compiler the width of a dense array. A loop then needs no stride of its own."""
    return Array(data=array.data, rows=array.rows, width=width, stride=width)
