"""Named values as outputs, without pickle.

Bytes and files are stored as they are. Any other value is its arrays, tensors, tables and bytes end
to end, then a footer with the tree of containers and scalars around them. If some of those have a
subclass, a list of the classes lies between the last array and the footer.
"""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.base import collector
from shuffled.base.errors import LimitError
from shuffled.base.extras import need_arrow
from shuffled.protocol import codec
from shuffled.protocol.node import MAX_ROUND_BYTES
from shuffled.rows.conversion import subclasses, tensors, trees
from shuffled.rows.conversion.ndarrays import (
    build_dtype,
    check_array,
    describe_dtype,
    flat_view,
    stable_bytes,
)
from shuffled.rows.kernels import kernels
from shuffled.rows.lanes import MAX_NESTING, RUN_BYTES
from shuffled.rows.ranges import ALIGNMENT, Bytes
from shuffled.rows.schemas.schema import decoding, pack, unpack
from shuffled.rows.stored.outputs import MAX_FOOTER_BYTES, OutputBuffers, Sealer

RAW = b"raw"
TREE = b"tree"

_BYTES = bytes, bytearray, memoryview
_WHAT = "the value"
_STATE_HEAD = b"\x93" + pack("state")  # This begins a node of three items.


def write_raw(views: Iterable[memoryview]) -> Iterator[OutputBuffers]:
    return _pieces(views, b"", RAW)


def write_value(value: object) -> Iterator[OutputBuffers]:
    if isinstance(value, _BYTES):
        yield from write_raw([flat_view(value, _WHAT)])
    else:
        flattener = _Flattener(value)
        yield from _pieces(flattener.body(), flattener.footer, TREE)


def flatten(value: object) -> tuple[int, int, Iterable[memoryview]]:
    """Return the size of a value, the size of its footer, and its bytes, which are made on demand.

    Only plain bytes have no footer.
    """
    if isinstance(value, _BYTES):
        view = flat_view(value, _WHAT)
        return len(view), 0, [view]
    flattener = _Flattener(value)
    return flattener.size_bytes + len(flattener.footer), len(flattener.footer), flattener


def to_bytes(value: object) -> tuple[bytes, int]:
    """Encode a small value that is not bytes itself, as the arguments of `read_value`."""
    flattener = _Flattener(value)
    return b"".join(flattener), len(flattener.footer)


def _pieces(views: Iterable[memoryview], footer: bytes, meta: bytes) -> Iterator[OutputBuffers]:
    """Later pieces of one large view are longer, as they take no memory of their own."""
    sealer = Sealer()
    for view in views:
        while view:
            most_bytes = min(max(RUN_BYTES, sealer.size_bytes), MAX_ROUND_BYTES)
            room = (most_bytes if len(view) > RUN_BYTES else RUN_BYTES) - sealer.held_bytes
            sealer.add(view[:room])
            view = view[room:]
            if sealer.held_bytes >= RUN_BYTES:
                yield sealer.piece()
    yield sealer.last_piece(footer, meta, [meta])


class _Flattener(kernels.NodeWriter):
    """This splits a value into the arrays that form the body and the tree for the footer."""

    __slots__ = "_classes", "_tensors", "footer"

    def __init__(self, value: object) -> None:
        super().__init__(ALIGNMENT, MAX_NESTING, MAX_FOOTER_BYTES)
        # This has each tensor's offset, so that tied ones are stored once.
        self._tensors: dict[object, int] = {}
        self._classes: list[Any] = []  # Each class comes with the number of its node.
        try:
            self.write(value, 0)
        except TypeError as error:
            if not str(error).startswith(_WHAT):
                raise
            where = _WHAT
            for step in reversed(self.trail):
                where = f"{where}[{step[0]!r}]" if step else f"a key of {where}"
            raise TypeError(where + str(error).removeprefix(_WHAT)) from None
        self.footer = self.finish()
        if self._classes:
            self._place(memoryview(pack(self._classes)), is_aligned=False)

    def refuse(self, depth: int) -> None:
        trees.check_depth(depth, _WHAT)
        raise LimitError(
            "the structure of the data, which is its containers, scalars and text, takes more "
            f"than the limit of {MAX_FOOTER_BYTES} bytes: put long text as bytes or in a table"
        )

    def other(self, value: Any, depth: int) -> None:
        if isinstance(value, OrderedDict):
            # These are the versions of a model's modules, which `load_state_dict` goes by.
            if has_versions := hasattr(value, "_metadata"):
                self.write_packed(_STATE_HEAD)
            self.write_container(b"ordered", dict(value.items()), depth)
            if has_versions:
                self.write(getattr(value, "_metadata", None), depth + 1)
        elif isinstance(value, dict):
            self.write_container(b"dict", dict(value.items()), depth)
        elif isinstance(value, list | tuple):
            self.write_container(b"list" if isinstance(value, list) else b"tuple", value, depth)
        else:
            self.write_packed(codec.pack(self._leaf(value)))
        if described := subclasses.describe(value, _WHAT):
            self._classes.append([self.count, described])

    def _leaf(self, value: Any) -> Any:
        if tensors.is_tensor(value):
            return self._tensor(value)
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            array = check_array(np.asanyarray(value), _WHAT)
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, self._place(array), describe_dtype(array.dtype), array.shape]
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            return ["int", hex(value)]
        if isinstance(value, int | float | str):
            return value
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, _BYTES):
            data = flat_view(value, _WHAT)
            return ["bytes", self._place(data, is_aligned=False), len(data)]
        if hasattr(value, "__arrow_c_stream__"):
            need_arrow(f"a value of type {type(value).__name__}")
            from shuffled.rows.conversion import arrow_tables
            from shuffled.rows.schemas import arrow

            table = arrow.compact(arrow_tables.open_stream(value).read_all())
            start = self._place(memoryview(b""))
            for part in arrow_tables.table_parts(table):
                self._place(part, is_aligned=False)
            return ["table", start, self.size_bytes - start]
        raise TypeError(
            f"{_WHAT} is a {type(value).__name__}, and nothing is pickled: put bytes, arrays, "
            "tensors, Arrow tables, plain scalars, or dicts, lists and tuples of those"
        )

    def _tensor(self, tensor: Any) -> Any:
        """Store a tensor in the order of its strides, so a transposed one stays so, and tied."""
        kind, leaf = tensors.check_tensor(tensor, _WHAT), tensor
        axes = inverse = list(range(tensor.ndim))
        if not tensor.is_contiguous() and 0 not in (strides := tensor.stride()):
            axes = sorted(axes, key=lambda axis: -strides[axis])
            leaf, inverse = tensor.detach().permute(axes), np.argsort(axes).tolist()
        if (offset := self._tensors.get(key := tensors.tie_key(leaf))) is None:
            offset = self._tensors[key] = self._place(leaf)
        return ["tensor", ["array", offset, kind.carrier.str, list(leaf.shape)], kind.name, inverse]

    def _place(self, leaf: Any, *, is_aligned: bool = True) -> int:
        """A leaf is a view of bytes, an array, or a tensor that may be on another device."""
        return int(self.place(leaf, leaf.nbytes, is_aligned))

    def body(self) -> Iterator[memoryview]:
        for leaf in self.leaves:
            if type(leaf) is list:
                yield memoryview(b"".join(leaf))
            elif type(leaf) is memoryview:
                yield leaf
            else:
                yield from _slabs(tensors.to_array(leaf) if tensors.is_tensor(leaf) else leaf)

    def __iter__(self) -> Iterator[memoryview]:
        if not self.leaves:
            return iter([memoryview(self.footer)])
        return itertools.chain(self.body(), [memoryview(self.footer)])


def _slabs(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield an array's bytes in C order.

    One that is stored otherwise is copied a little at a time.
    """
    is_as_stored = array.flags.c_contiguous and array.dtype.names is None
    if is_as_stored or array.nbytes <= RUN_BYTES or array.ndim == 0:
        yield stable_bytes(array).data
    elif len(array) == 1:
        yield from _slabs(array[0, ...])
    else:
        step = max(1, RUN_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from _slabs(array[start : start + step])


@collector.paused
def read_value(data: Bytes, footer_bytes: int) -> Any:
    """Decode a `TREE` output. Its arrays, tensors and tables are views of `data`."""
    with decoding("a value"):
        return decode(data, footer_bytes)


def decode(data: Bytes, footer_bytes: int) -> Any:
    """This is `read_value` for a caller that decodes many values within one `decoding`."""
    size_bytes = len(data) - footer_bytes
    builder = _Builder(data, size_bytes, MAX_NESTING)
    value = builder.read(None)
    if builder.end == size_bytes:
        return value
    return builder.read(dict(unpack(data.data[builder.end : size_bytes])))


class _Builder(kernels.NodeReader):
    """This builds a value again from its footer's tree and the bytes of its body."""

    __slots__ = ()

    def dtype(self, described: Any) -> Any:
        return build_dtype(described)

    def restore(self, value: Any, described: Any) -> Any:
        return subclasses.restore(value, described)

    def other(self, node: list[Any]) -> Any:
        match node:
            case ["tensor", ["array", *_] as leaf, str(name), axes]:
                tensor = tensors.from_array(array := self.array(leaf), name)
                return tensor if axes == list(range(array.ndim)) else tensor.permute(axes)
            case ["table", offset, size]:
                need_arrow("a value that holds an Arrow table")
                from shuffled.rows.conversion import arrow_tables

                self.take(offset, size)
                return arrow_tables.read_table(self.data[offset : offset + size])
            case ["int", digits]:
                return int(digits, 16)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
        raise ValueError("it has a node of an unknown kind")
