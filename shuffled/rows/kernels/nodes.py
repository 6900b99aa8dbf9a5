"""Writing a Python value as the nodes of its footer, and reading it back.

The footer is msgpack. A node is a scalar that stands for itself, or an array that begins with a
tag. These classes know the nodes that values have by the thousand, and leave all others to their
subclasses in `rows/stored/values.py`. Both number the nodes alike, each after its children.

A library for msgpack would need the whole tree of nodes as Python objects, and to build that takes
twice as long as all else. Unlike the other kernels, these keep the GIL.
"""

from collections import OrderedDict
from typing import Any

import cython
import numpy as np
from cython.cimports import numpy as cnp
from cython.cimports.cpython.bytearray import PyByteArray_AsString, PyByteArray_Resize
from cython.cimports.cpython.bytes import PyBytes_FromStringAndSize
from cython.cimports.cpython.long import PyLong_AsLongLongAndOverflow
from cython.cimports.cpython.unicode import PyUnicode_AsUTF8AndSize, PyUnicode_DecodeUTF8
from cython.cimports.libc.stdint import int64_t, uint64_t
from cython.cimports.libc.string import memcmp, memcpy
from cython.cimports.shuffled.rows.kernels import machine

from shuffled.rows.kernels.arrays import (
    READ,
    Array,
    as_bytes,
    holds,
    load_bytes,
    row_at,
    store_word,
)
from shuffled.rows.kernels.types import Bytes

# To copy a smaller leaf together with its neighbours costs less than to handle it alone.
_SMALL_LEAF_BYTES = cython.declare(cython.const[uint64_t], 1 << 14)
_LEAF_RUN_BYTES = cython.declare(cython.const[uint64_t], 1 << 20)
_MOST_PLAIN_DEPTH = cython.declare(cython.const[cython.int], 512)

_NUMBERS = [np.dtype(code) for code in "?bBhHiIlLqQefd"]
_NAME_OF_DTYPE = cython.declare(dict, {each: each.str for each in _NUMBERS})
_NAME_OF_SCALAR = cython.declare(dict, {each.type: each.str for each in _NUMBERS})
_DTYPE_OF_NAME = cython.declare(dict, {each.str: each for each in _NUMBERS})


@cython.cclass
class NodeWriter:
    """This class writes the nodes of a value, and gives each array a place in the value's body.

    Attributes:
        leaves: The contents of the body. A list among them has small buffers, which are to be
            joined.
        size_bytes: The size of the body.
        count: The number of nodes so far.
        trail: After a `TypeError`, the steps from the node at fault up to the root. Each is a key
            or an index in a tuple, which is empty if the fault lies in a key.
    """

    leaves = cython.declare(list, visibility="readonly")
    size_bytes = cython.declare(uint64_t, visibility="readonly")
    count = cython.declare(uint64_t, visibility="readonly")
    trail = cython.declare(list, visibility="readonly")
    _run: list[Any]
    _run_end: uint64_t
    _alignment: uint64_t
    _most_depth: cython.int
    _nodes_left: int64_t  # A character of text counts as a node.
    _footer: bytearray
    _start: cython.p_uchar
    _used: uint64_t
    _capacity: uint64_t

    def __init__(self, alignment: int, most_depth: int, most_nodes: int) -> None:
        self.leaves, self.trail, self._footer = [], [], bytearray()
        self._alignment, self._most_depth, self._nodes_left = alignment, most_depth, most_nodes

    def other(self, value: Any, depth: int) -> None:
        """Write the node of a value that this class does not know."""
        raise NotImplementedError

    def refuse(self, depth: int) -> None:
        """Raise because the value is too deep, or else because it has too many nodes."""
        raise NotImplementedError

    def write(self, value: Any, depth: int) -> None:
        self._node(value, depth)

    def write_packed(self, packed: bytes) -> None:
        self._copy(packed, len(packed))

    def write_container(self, tag: bytes, items: Any, depth: int) -> None:
        """Write the items of a plain dict, list or tuple under any tag."""
        if type(items) is dict:
            self._mapping(tag, items, depth)
        else:
            self._sequence(tag, items, depth)

    def finish(self) -> bytes:
        """Return the footer."""
        return bytes(PyBytes_FromStringAndSize(cython.cast(cython.p_char, self._start), self._used))

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _node(self, value: Any, depth: cython.int) -> cython.int:
        overflow: cython.int = 0
        word: uint64_t = 0
        self._nodes_left -= 1
        if depth > self._most_depth or self._nodes_left < 0:
            self.refuse(depth)
        if type(value) is int:
            number: int64_t = PyLong_AsLongLongAndOverflow(value, cython.address(overflow))
            if overflow:
                self.other(value, depth)
            else:
                self._integer(number)
        elif type(value) is str:
            self._nodes_left -= len(value)
            if self._nodes_left < 0:
                self.refuse(depth)
            self._text(value)
        elif type(value) is float:
            real: cython.double = value
            memcpy(cython.address(word), cython.address(real), 8)
            self._head(0xCB, word, 8)
        elif value is None or value is False or value is True:
            self._head(0xC0 if value is None else 0xC3 if value is True else 0xC2, 0, 0)
        elif type(value) is dict:
            self._mapping(b"dict", value, depth)
        elif type(value) is list:
            self._sequence(b"list", value, depth)
        elif type(value) is tuple:
            self._sequence(b"tuple", value, depth)
        elif type(value) is bytes:
            self._begin(b"bytes", 2)
            self._integer(self._place_buffer(value, len(value), False))
            self._integer(len(value))
        elif not self._numbers(value):
            self.other(value, depth)
        self.count += 1

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _numbers(self, value: Any) -> cython.bint:
        """Write a NumPy array or scalar of numbers, if that is what the value is."""
        is_array: cython.bint = type(value) is cnp.ndarray
        name = _NAME_OF_DTYPE.get(value.dtype) if is_array else _NAME_OF_SCALAR.get(type(value))
        if name is None or (is_array and not cnp.PyArray_IS_C_CONTIGUOUS(value)):
            return False
        self._begin(b"array" if is_array else b"scalar", 3)
        self._integer(self._place_buffer(value, value.nbytes, True))
        self._text(name)
        shape = value.shape
        self._array_head(len(shape))
        for size in shape:
            self._integer(size)
        return True

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _sequence(self, tag: bytes, items: Any, depth: cython.int) -> cython.int:
        at: cython.Py_ssize_t = 0
        count: cython.Py_ssize_t = len(items)
        self._begin(tag, count)
        try:
            for item in items:
                self._node(item, depth + 1)
                at += 1
        except TypeError:
            self.trail.append((at,))
            raise
        if at != count:
            raise RuntimeError("a list has changed its size while it was being stored")

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _mapping(self, tag: bytes, items: dict[Any, Any], depth: cython.int) -> cython.int:
        key, is_in_key = None, True
        nodes_left: cython.Py_ssize_t = 2 * len(items)
        self._begin(tag, nodes_left)
        try:
            for key, item in items.items():
                is_in_key = True
                self._node(key, depth + 1)
                is_in_key = False
                self._node(item, depth + 1)
                nodes_left -= 2
        except TypeError:
            self.trail.append(() if is_in_key else (key,))
            raise
        if nodes_left:
            raise RuntimeError("a dict has changed its keys while it was being stored")

    # The body.

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1, check=True)
    def _place_buffer(self, leaf: Any, size_bytes: uint64_t, is_aligned: cython.bint) -> uint64_t:
        if size_bytes >= _SMALL_LEAF_BYTES:
            return self.place(memoryview(leaf).cast("B"), size_bytes, is_aligned)
        offset: uint64_t = self._reserve(size_bytes, is_aligned)
        self._add_small(leaf)
        return offset

    @cython.ccall
    def place(self, leaf: Any, size_bytes: uint64_t, is_aligned: cython.bint) -> uint64_t:
        """Add a leaf of any kind to the body, and return its offset."""
        offset: uint64_t = self._reserve(size_bytes, is_aligned)
        self.leaves.append(leaf)
        self._run_end = 0
        return offset

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1, check=True)
    def _reserve(self, size_bytes: uint64_t, is_aligned: cython.bint) -> uint64_t:
        if is_aligned and self.size_bytes % self._alignment:
            padding: uint64_t = self._alignment - self.size_bytes % self._alignment
            self._add_small(b"\0" * padding)
            self.size_bytes += padding
        self.size_bytes += size_bytes
        return self.size_bytes - size_bytes

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _add_small(self, leaf: Any) -> cython.int:
        if self.size_bytes >= self._run_end:
            self._run, self._run_end = [], self.size_bytes + _LEAF_RUN_BYTES
            self.leaves.append(self._run)
        self._run.append(leaf)

    # The bytes of msgpack. Each item takes its shortest form, as it does in the libraries.

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _begin(self, tag: bytes, children: uint64_t) -> cython.int:
        self._array_head(children + 1)
        self._head(0xA0 + len(tag), 0, 0)
        self._copy(tag, len(tag))

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _array_head(self, count: uint64_t) -> cython.int:
        if count < 16:
            self._head(0x90 + count, 0, 0)
        else:
            self._head(0xDC + (count > 0xFFFF), count, 4 if count > 0xFFFF else 2)

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _integer(self, number: int64_t) -> cython.int:
        if -32 <= number < 128:
            self._head(number & 0xFF, 0, 0)
        else:
            power: cython.int = _width_power(number if number > 0 else ~number << 1)
            self._head((0xCC if number > 0 else 0xD0) + power, number, 1 << power)

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _text(self, text: Any) -> cython.int:
        size: cython.Py_ssize_t = 0
        try:
            chars: cython.p_const_char = PyUnicode_AsUTF8AndSize(text, cython.address(size))
        except UnicodeEncodeError:
            encoded: bytes = text.encode(errors="surrogatepass")
            chars, size = encoded, len(encoded)
        if size < 32:
            self._head(0xA0 + size, 0, 0)
        elif _width_power(size) < 3:
            self._head(0xD9 + _width_power(size), size, 1 << _width_power(size))
        else:
            self.refuse(0)
        self._copy(chars, size)

    @cython.cfunc
    @cython.final
    @cython.inline
    @cython.exceptval(-1)
    def _head(self, first: uint64_t, word: uint64_t, width: cython.int) -> cython.int:
        """Write one byte, and then the lowest `width` bytes of a word, from the highest on."""
        if self._used + 9 > self._capacity:
            self._grow(9)
        self._start[self._used] = cython.cast(cython.uchar, first)
        if width:
            store_word(self._start + self._used + 1, machine.swap_bytes(word << 64 - 8 * width))
        self._used += 1 + width

    @cython.cfunc
    @cython.final
    @cython.inline
    @cython.exceptval(-1)
    def _copy(self, chars: cython.p_const_char, size: uint64_t) -> cython.int:
        if self._used + size > self._capacity:
            self._grow(size)
        memcpy(self._start + self._used, chars, size)
        self._used += size

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1)
    def _grow(self, size: uint64_t) -> cython.int:
        PyByteArray_Resize(self._footer, 2 * self._used + size + 256)
        self._start = cython.cast(cython.p_uchar, PyByteArray_AsString(self._footer))
        self._capacity = len(self._footer)


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _width_power(word: uint64_t) -> cython.int:
    """Return 0, 1, 2 or 3 for a word that needs 1, 2, 4 or 8 bytes."""
    return (word >> 8 != 0) + (word >> 16 != 0) + (word >> 32 != 0)


@cython.cclass
class NodeReader:
    """This class builds a value from its body and its footer, either of which may be malformed.

    Attributes:
        data: The bytes of the body and then the footer. The value's arrays are views of them.
        end: The last leaf so far ends here in the body.
    """

    data = cython.declare(object, visibility="readonly")
    end = cython.declare(uint64_t, visibility="readonly")
    _bytes: Array
    _body_bytes: uint64_t
    _at: uint64_t
    _most_depth: cython.int
    _classes: dict[int, Any] | None
    _count: uint64_t
    _keys: list[Any] | None  # Many dicts have the same keys, so recent ones are used again.
    _key_places = cython.declare(uint64_t[64])

    def __init__(self, data: Bytes, body_bytes: uint64_t, most_depth: int) -> None:
        self.data, self._bytes = data, as_bytes(data, READ)
        self._body_bytes, self._most_depth = min(body_bytes, self._bytes.rows), most_depth

    def other(self, node: list[Any]) -> Any:
        """Return the value of a node that this class does not know, which has no children."""
        raise NotImplementedError

    def dtype(self, described: Any) -> Any:
        """Return a dtype that this class does not know."""
        raise NotImplementedError

    def restore(self, value: Any, described: Any) -> Any:
        """Give a value the class that `classes` has for its node."""
        raise NotImplementedError

    def read(self, classes: dict[int, Any] | None) -> Any:
        """Return the value. `classes` has an entry for the numbers of some nodes."""
        self._at, self._count, self._classes = self._body_bytes, 0, classes
        self._keys = [None] * 64 if self._bytes.rows - self._at > 1024 else None
        value = self._value(0)
        if self._at < self._bytes.rows:
            raise ValueError("its footer goes on after its end")
        return value

    @cython.ccall
    def array(self, node: list[Any]) -> Any:
        _, offset, described, shape = node
        dtype = _DTYPE_OF_NAME.get(described) if type(described) is str else None
        self.take(offset, 0)
        for length in shape:
            if length < 0:  # NumPy would divide by the size of an item, which may be 0.
                raise ValueError("an array has a negative length")
        array: Any = cnp.ndarray(
            shape, self.dtype(described) if dtype is None else dtype, self.data, offset
        )
        self.take(offset, array.nbytes)
        return array

    def take(self, offset: uint64_t, size_bytes: uint64_t) -> None:
        """Note that a leaf has these bytes of the body, or raise if there are none such."""
        self._leaf(offset, size_bytes)

    @cython.cfunc
    @cython.final
    def _leaf(self, offset: uint64_t, size_bytes: uint64_t) -> cython.p_char:
        if offset > self._body_bytes or size_bytes > self._body_bytes - offset:
            raise ValueError(f"{size_bytes} bytes at {offset} lie outside its {self._body_bytes}")
        self.end = max(self.end, offset + size_bytes)
        return cython.cast(cython.p_char, row_at(self._bytes, offset))

    @cython.cfunc
    @cython.final
    def _value(self, depth: cython.int) -> Any:
        first: uint64_t = self._word(1)
        value: Any
        if first < 0x80:  # The most frequent items are spared a call.
            value = first
        elif 0xCC <= first <= 0xCE:
            value = cython.cast(int64_t, self._word(1 << first - 0xCC))
        else:
            value = self._tagged(first, depth) if _is_array(first) else self._plain(first, 0)
        if self._classes is not None and self._count in self._classes:
            value = self.restore(value, self._classes[self._count])
        self._count += 1
        return value

    @cython.cfunc
    @cython.final
    def _tagged(self, first: uint64_t, depth: cython.int) -> Any:
        count: uint64_t = self._count_of(first)
        if depth > self._most_depth or not count:
            raise ValueError("it is nested too deeply, or has an empty node")
        count -= 1
        if self._has_tag(b"\xa4dict"):
            return self._dict(count, depth)
        if self._has_tag(b"\xa4list"):
            return self._list(count, depth)
        if self._has_tag(b"\xa5tuple"):
            return tuple(self._list(count, depth))
        if count == 2 and self._has_tag(b"\xa5bytes"):
            offset: uint64_t = self._size()
            size_bytes: uint64_t = self._size()
            return PyBytes_FromStringAndSize(self._leaf(offset, size_bytes), size_bytes)
        if self._has_tag(b"\xa7ordered"):
            return OrderedDict(self._dict(count, depth))
        if count == 2 and self._has_tag(b"\xa5state"):
            count = self._count_of(self._word(1))
            if not (count and self._has_tag(b"\xa7ordered")):
                raise ValueError("it has a state without a dict")
            state: Any = OrderedDict(self._dict(count - 1, depth))
            state._metadata = self._value(depth + 1)
            return state
        node = self._plain_list(count + 1, 0)
        if node[0] == "array":
            return self.array(node)
        return self.array(node)[()] if node[0] == "scalar" else self.other(node)

    @cython.cfunc
    @cython.final
    def _list(self, count: uint64_t, depth: cython.int) -> list[Any]:
        return [self._value(depth + 1) for _ in range(count)]

    @cython.cfunc
    @cython.final
    def _dict(self, count: uint64_t, depth: cython.int) -> dict[Any, Any]:
        if count % 2:
            raise ValueError("it has a key without a value")
        found: dict[Any, Any] = {}
        for _ in range(count // 2):
            key = self._key(depth + 1)
            found[key] = self._value(depth + 1)
        return found

    @cython.cfunc
    @cython.final
    def _key(self, depth: cython.int) -> Any:
        start: uint64_t = self._at
        if self._keys is None or self._classes is not None or not holds(self._bytes, start, 32):
            return self._value(depth)
        packed = row_at(self._bytes, start)
        if packed[0] >> 5 != 5:  # It is not a short text.
            return self._value(depth)
        size: uint64_t = 1 + (packed[0] & 31)
        slot: uint64_t = (size * 7 + packed[size // 2] * 3 + packed[size - 1]) % 64
        key = self._keys[slot]
        if key is None or memcmp(row_at(self._bytes, self._key_places[slot]), packed, size):
            key = self._value(depth)
            self._keys[slot], self._key_places[slot] = key, start
        self._at = start + size
        return key

    # The bytes of msgpack.

    @cython.cfunc
    @cython.final
    def _plain(self, first: uint64_t, depth: cython.int) -> Any:
        """Read any item that begins with this byte, without regard to tags."""
        real: cython.double = 0
        if first < 0x80:
            return first
        if 0xCC <= first <= 0xCF:
            return self._word(1 << first - 0xCC)
        if 0xA0 <= first <= 0xBF or 0xD9 <= first <= 0xDB:
            size: uint64_t = first & 31 if first <= 0xBF else self._word(1 << first - 0xD9)
            return PyUnicode_DecodeUTF8(self._next(size), size, "surrogatepass")
        if first == 0xCB:
            word: uint64_t = self._word(8)
            memcpy(cython.address(real), cython.address(word), 8)
            return real
        if first in (0xC0, 0xC2, 0xC3):
            return None if first == 0xC0 else first == 0xC3
        if first >= 0xE0:
            return cython.cast(int64_t, first) - 256
        if 0xD0 <= first <= 0xD3:
            unused: cython.int = 64 - (8 << first - 0xD0)
            return cython.cast(int64_t, self._word(1 << first - 0xD0) << unused) >> unused
        if 0xC4 <= first <= 0xC6:
            size = self._word(1 << first - 0xC4)
            return PyBytes_FromStringAndSize(self._next(size), size)
        if first >> 4 == 8:  # This is a small map, which describes a dtype with fields.
            items = self._plain_list(2 * (first & 15), depth)
            return dict(zip(items[::2], items[1::2], strict=True))
        return self._plain_list(self._count_of(first), depth)

    @cython.cfunc
    @cython.final
    def _plain_list(self, count: uint64_t, depth: cython.int) -> list[Any]:
        if depth > _MOST_PLAIN_DEPTH:
            raise ValueError("it is nested too deeply")
        return [self._plain(self._word(1), depth + 1) for _ in range(count)]

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1, check=True)
    def _count_of(self, first: uint64_t) -> uint64_t:
        if not _is_array(first):
            raise ValueError("it has an item of an unknown kind")
        return first & 15 if first < 0xDC else self._word(2 << first - 0xDC)

    @cython.cfunc
    @cython.final
    @cython.exceptval(-1, check=True)
    def _size(self) -> uint64_t:
        first: uint64_t = self._word(1)
        return self._word(1 << first - 0xCC) if 0xCC <= first <= 0xCF else self._plain(first, 0)

    @cython.cfunc
    @cython.final
    @cython.inline
    @cython.exceptval(check=False)
    def _has_tag(self, packed: cython.p_const_char) -> cython.bint:
        """Go past this short text, if it comes next."""
        size: uint64_t = 1 + (packed[0] & 31)
        if not holds(self._bytes, self._at, size):
            return False
        if memcmp(row_at(self._bytes, self._at), packed, size):
            return False
        self._at += size
        return True

    @cython.cfunc
    @cython.final
    @cython.inline
    @cython.exceptval(-1, check=True)
    def _word(self, width: uint64_t) -> uint64_t:
        left: uint64_t = self._bytes.rows - self._at
        if width > left:
            raise ValueError("its footer ends too early")
        word = load_bytes(row_at(self._bytes, self._at), 8, left)
        self._at += width
        return machine.swap_bytes(word) >> 64 - 8 * width

    @cython.cfunc
    @cython.final
    @cython.inline
    def _next(self, size: uint64_t) -> cython.p_char:
        if not holds(self._bytes, self._at, size):
            raise ValueError("its footer ends too early")
        self._at += size
        return cython.cast(cython.p_char, row_at(self._bytes, self._at - size))


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _is_array(first: uint64_t) -> cython.bint:
    return first >> 4 == 9 or first in (0xDC, 0xDD)
