"""Named values as outputs, without pickle.

Bytes and files are stored as they are. Any other value is its arrays, tensors, tables and bytes
end to end, then a footer with the tree of containers and scalars around them.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled import config
from shuffled.errors import LimitError
from shuffled.rows import ranges, tensors
from shuffled.rows.arrays import build_dtype, check_array, describe_dtype, stable_bytes
from shuffled.rows.outputs import Piece, Sealer
from shuffled.rows.ranges import ALIGNMENT, Bytes
from shuffled.rows.routing import flat_view
from shuffled.rows.schema import decoding, need_arrow, pack, unpack

RAW = b"raw"
TREE = b"tree"

_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, type] = {"ordered": OrderedDict, "dict": dict}


def write_raw(views: Iterable[memoryview]) -> Iterator[Piece]:
    return _pieces(views, b"", RAW)


def write_value(value: object) -> Iterator[Piece]:
    if isinstance(value, bytes | bytearray | memoryview):
        yield from write_raw([flat_view(value, "the value")])
    else:
        flattener = _Flattener()
        footer = pack(flattener.tree(value, "the value", 0))
        yield from _pieces(flattener.views(), footer, TREE)


def _pieces(views: Iterable[memoryview], footer: bytes, meta: bytes) -> Iterator[Piece]:
    sealer = Sealer()
    for group in ranges.recut(views, config.RUN_BYTES):
        for view in group:
            sealer.add(view)
        if sealer.held_bytes == config.RUN_BYTES:
            yield sealer.piece()
    yield sealer.last_piece(footer, meta, [meta])


class _Flattener:
    def __init__(self) -> None:
        self._leaves: list[Any] = []  # arrays, and tensors that may be on another device
        self._tensors: dict[object, int] = {}  # their offsets, so that tied ones are stored once
        self._size_bytes = 0

    def tree(self, value: Any, where: str, depth: int) -> Any:
        if depth > config.MAX_NESTING:
            raise LimitError(f"the value is nested more than {config.MAX_NESTING} deep, or a cycle")
        if isinstance(value, np.ndarray | np.generic) and not isinstance(value, str | bytes):
            array = check_array(np.asanyarray(value), where)
            tag = "array" if isinstance(value, np.ndarray) else "scalar"
            return [tag, self._place(array, ALIGNMENT), describe_dtype(array.dtype), array.shape]
        if tensors.is_tensor(value):
            return self._tensor(value, where)
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            return ["int", hex(value)]
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, complex):
            return ["complex", value.real, value.imag]
        if isinstance(value, bytes | bytearray | memoryview):
            data = np.frombuffer(flat_view(value, where), np.uint8)
            return ["bytes", self._place(data, 1), len(data)]
        for tag, kind in _SEQUENCES.items():
            if isinstance(value, kind):
                items = enumerate(value)  # type: ignore[var-annotated, arg-type]
                return [tag, *(self.tree(v, f"{where}[{i}]", depth + 1) for i, v in items)]
        if isinstance(value, dict):
            node: list[Any] = ["ordered" if isinstance(value, OrderedDict) else "dict"]
            for key, item in value.items():
                node.append(self.tree(key, f"a key of {where}", depth + 1))
                node.append(self.tree(item, f"{where}[{key!r}]", depth + 1))
            if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
                versions = value._metadata  # of its modules, which `load_state_dict` goes by
                return ["state", node, self.tree(versions, f"{where}._metadata", depth + 1)]
            return node
        if hasattr(value, "__arrow_c_stream__"):
            need_arrow(f"a value of type {type(value).__name__}")
            from shuffled.rows import arrow, arrow_tables

            table = arrow.compact(arrow_tables.open_stream(value).read_all())
            data = np.frombuffer(arrow_tables.write_table(table), np.uint8)
            return ["table", self._place(data, ALIGNMENT), len(data)]
        raise TypeError(
            f"{where} is a {type(value).__name__}, and nothing is pickled: put bytes, arrays, "
            "tensors, Arrow tables, plain scalars, or dicts, lists and tuples of those"
        )

    def _tensor(self, tensor: Any, where: str) -> Any:
        """Stored in the order of its strides, a transposed one stays so, and stays tied."""
        kind, strides = tensors.check_tensor(tensor, where), tensor.stride()
        axes = list(range(tensor.ndim))
        if not tensor.is_contiguous() and 0 not in strides:
            axes.sort(key=lambda axis: -strides[axis])
        leaf = tensor.detach().permute(axes)
        place = (leaf.device, leaf.data_ptr(), leaf.shape, leaf.stride())
        if (key := (*place, kind, leaf.is_conj(), leaf.is_neg())) not in self._tensors:
            self._tensors[key] = self._place(leaf, ALIGNMENT)
        array = ["array", self._tensors[key], describe_dtype(kind.carrier), list(leaf.shape)]
        return ["tensor", array, kind.name, np.argsort(axes).tolist()]

    def _place(self, leaf: Any, alignment: int) -> int:
        if padding := -self._size_bytes % alignment:
            self._leaves.append(np.zeros(padding, np.uint8))
        offset = self._size_bytes + padding
        self._leaves.append(leaf)
        self._size_bytes = offset + leaf.nbytes
        return offset

    def views(self) -> Iterator[memoryview]:
        for leaf in self._leaves:
            yield from _slabs(tensors.to_array(leaf) if tensors.is_tensor(leaf) else leaf)


def _slabs(array: NDArray[Any]) -> Iterator[memoryview]:
    """An array's bytes in C order. One that is stored otherwise is copied a little at a time."""
    if array.nbytes <= config.RUN_BYTES or array.ndim == 0:
        yield stable_bytes(array).data
    elif len(array) == 1:
        yield from _slabs(array[0, ...])
    else:
        step = max(1, config.RUN_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            yield from _slabs(array[start : start + step])


def read_value(data: Bytes, footer_bytes: int) -> Any:
    """The value of a `TREE` output. Its arrays, tensors and tables are views of `data`."""
    with decoding("a value"):
        body, footer = data[: len(data) - footer_bytes], data[len(data) - footer_bytes :]
        return _build(unpack(footer.data), body, 0)


def _build(node: Any, body: Bytes, depth: int) -> Any:
    if not isinstance(node, list):
        return node
    if depth > config.MAX_NESTING:
        raise ValueError("it is nested too deeply")
    match node:
        case ["array" | "scalar" as tag, offset, described, shape]:
            dtype = build_dtype(described)
            data = _within(body, offset, dtype.itemsize * math.prod(shape))
            array: NDArray[Any] = np.ndarray(shape, dtype, data)
            return array if tag == "array" else array[()]
        case ["tensor", ["array", *_] as array, str(name), axes]:
            return tensors.from_array(_build(array, body, depth), name).permute(axes)
        case ["state", ["ordered", *_] as mapping, versions]:
            state = _build(mapping, body, depth)
            state._metadata = _build(versions, body, depth + 1)
            return state
        case ["bytes", offset, size]:
            return _within(body, offset, size).tobytes()
        case ["table", offset, size]:
            need_arrow("a value that holds an Arrow table")
            from shuffled.rows import arrow_tables

            return arrow_tables.read_table(_within(body, offset, size))
        case ["int", digits]:
            return int(digits, 16)
        case ["complex", real, imaginary]:
            return complex(real, imaginary)
    tag, *children = node
    items = [_build(child, body, depth + 1) for child in children]
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](items)
    return _MAPPINGS[tag](zip(items[::2], items[1::2], strict=True))


def _within(body: Bytes, offset: int, size_bytes: int) -> Bytes:
    if not 0 <= offset <= offset + size_bytes <= len(body):
        raise ValueError(f"{size_bytes} bytes at {offset} lie outside its {len(body)} bytes")
    return body[offset : offset + size_bytes]
