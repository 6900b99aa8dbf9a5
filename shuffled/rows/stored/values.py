"""Named values as outputs, without pickle.

Bytes and files are stored as they are. Any other value is its arrays, tensors, tables and bytes end
to end, then a footer with the tree of containers and scalars around them. If some of those have a
subclass, a list of the classes lies between the last array and the footer.
"""

import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
from shuffled.rows.lanes import MAX_NESTING, RUN_BYTES
from shuffled.rows.ranges import ALIGNMENT, Bytes
from shuffled.rows.schemas.schema import decoding, pack, unpack
from shuffled.rows.stored.outputs import MAX_FOOTER_BYTES, OutputBuffers, Sealer

RAW = b"raw"
TREE = b"tree"

# The tag of each container in the footer. A subclass comes before its base.
_TAGS: dict[type, str] = {list: "list", tuple: "tuple", OrderedDict: "ordered", dict: "dict"}
_CONTAINERS: dict[str, Any] = {tag: cls for cls, tag in _TAGS.items()}
_OWN_NODES = frozenset([type(None), bool, float])  # Any value of these stands for itself.
_BYTES = bytes, bytearray, memoryview
# Arrays of these dtypes can be viewed as bytes as they are.
_VIEWABLE = {np.dtype(code): np.dtype(code).str for code in "?bBhHiIlLqQfd"}
_ZEROS = memoryview(bytes(ALIGNMENT))


def write_raw(views: Iterable[memoryview]) -> Iterator[OutputBuffers]:
    return _pieces(views, b"", RAW)


def write_value(value: object) -> Iterator[OutputBuffers]:
    if isinstance(value, _BYTES):
        yield from write_raw([flat_view(value, "the value")])
    else:
        flattener = _Flattener(value)
        yield from _pieces(flattener.body(), flattener.footer, TREE)


def flatten(value: object) -> tuple[int, int, Iterable[memoryview]]:
    """Return the size of a value, the size of its footer, and its bytes, which are made on demand.

    Only plain bytes have no footer.
    """
    if isinstance(value, _BYTES):
        view = flat_view(value, "the value")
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


class _Flattener:
    """This splits a value into the arrays that form the body and the tree for the footer."""

    def __init__(self, value: object) -> None:
        # These are views of bytes, other arrays, and tensors that may be on another device.
        self._leaves: list[Any] = []
        self._has_others = False  # than views
        # This has each tensor's offset, so that tied ones are stored once.
        self._tensors: dict[object, int] = {}
        self.size_bytes = 0  # of the body
        self._classes: list[Any] = []  # Each class comes with the number of its node.
        self._nodes = 0
        self._text_chars = 0
        self.footer = codec.pack(self._tree(value, "the value", 0))
        if self._classes:
            self._place(memoryview(pack(self._classes)), 1)

    def _tree(self, value: Any, where: str, depth: int) -> Any:
        children = trees.children(value, depth, "the value")
        if children is None:
            node = self._leaf(value, where)
        else:
            node = self._container(value, children, where, depth + 1)
        if described := subclasses.describe(value, where):
            self._classes.append([self._nodes, described])
        self._nodes += 1
        self._text_chars += len(node) if isinstance(node, str) else 0
        if self._nodes + self._text_chars > MAX_FOOTER_BYTES:  # It would take at least so many.
            raise LimitError(
                "the structure of the data, which is its containers, scalars and text, takes more "
                f"than the limit of {MAX_FOOTER_BYTES} bytes: put long text as bytes or in a table"
            )
        return node

    def _container(
        self, value: Any, children: Iterable[tuple[Any, Any]], where: str, depth: int
    ) -> Any:
        """Describe a list, a tuple or a dict. `depth` is that of its children.

        The children that most values consist of are spared the call of `_tree`.
        """
        cls = type(value)
        tag = _TAGS.get(cls) or next(t for each, t in _TAGS.items() if isinstance(value, each))
        is_dict, has_room = isinstance(value, dict), depth <= MAX_NESTING
        if has_room and not is_dict and _are_plain_numbers(value):
            self._nodes += len(value)
            return [tag, *value]
        node: list[Any] = [tag]
        for key, child in children:
            if is_dict and has_room and type(key) is str:
                node.append(key)
                self._nodes += 1
                self._text_chars += len(key)
            elif is_dict:
                node.append(self._tree(key, f"a key of {where}", depth))
            if has_room and (cls := type(child)) in _OWN_NODES:
                node.append(child)
                self._nodes += 1
            elif (
                has_room
                and cls is np.ndarray
                and (described := _VIEWABLE.get(child.dtype))
                and (view := child.data).c_contiguous
                and view.nbytes
            ):
                node.append(
                    ["array", self._place(view.cast("B"), ALIGNMENT), described, view.shape]
                )
                self._nodes += 1
            else:
                node.append(self._tree(child, f"{where}[{key!r}]", depth))
        if isinstance(value, OrderedDict) and hasattr(value, "_metadata"):
            # These are the versions of a model's modules, which `load_state_dict` goes by.
            return ["state", node, self._tree(value._metadata, f"{where}._metadata", depth)]
        return node

    def _leaf(self, value: Any, where: str) -> Any:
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
        if isinstance(value, _BYTES):
            data = np.frombuffer(flat_view(value, where), np.uint8)
            return ["bytes", self._place(data, 1), len(data)]
        if hasattr(value, "__arrow_c_stream__"):
            need_arrow(f"a value of type {type(value).__name__}")
            from shuffled.rows.conversion import arrow_tables
            from shuffled.rows.schemas import arrow

            table = arrow.compact(arrow_tables.open_stream(value).read_all())
            data = np.frombuffer(arrow_tables.write_table(table), np.uint8)
            return ["table", self._place(data, ALIGNMENT), len(data)]
        raise TypeError(
            f"{where} is a {type(value).__name__}, and nothing is pickled: put bytes, arrays, "
            "tensors, Arrow tables, plain scalars, or dicts, lists and tuples of those"
        )

    def _tensor(self, tensor: Any, where: str) -> Any:
        """Store a tensor in the order of its strides, so a transposed one stays so, and tied."""
        kind, leaf = tensors.check_tensor(tensor, where), tensor
        axes = inverse = list(range(tensor.ndim))
        if not tensor.is_contiguous() and 0 not in (strides := tensor.stride()):
            axes = sorted(axes, key=lambda axis: -strides[axis])
            leaf, inverse = tensor.detach().permute(axes), np.argsort(axes).tolist()
        if (key := tensors.tie_key(leaf)) not in self._tensors:
            self._tensors[key] = self._place(leaf, ALIGNMENT)
        array = ["array", self._tensors[key], kind.carrier.str, list(leaf.shape)]
        return ["tensor", array, kind.name, inverse]

    def _place(self, leaf: Any, alignment: int) -> int:
        if padding := -self.size_bytes % alignment:
            self._leaves.append(_ZEROS[:padding])
        offset = self.size_bytes + padding
        self._leaves.append(leaf)
        self._has_others |= type(leaf) is not memoryview
        self.size_bytes = offset + leaf.nbytes
        return offset

    def body(self) -> Iterator[memoryview]:
        for leaf in self._leaves:
            if type(leaf) is memoryview:
                yield leaf
            else:
                yield from _slabs(tensors.to_array(leaf) if tensors.is_tensor(leaf) else leaf)

    def __iter__(self) -> Iterator[memoryview]:
        body = self.body() if self._has_others else self._leaves
        return itertools.chain(body, [memoryview(self.footer)])


def _are_plain_numbers(values: Any) -> bool:
    """Tell whether the values of a list can stand in the footer as they are, such as tokens."""
    if (types := set(map(type, values))) == {int}:
        return bool(min(values) >= -(2**63) and max(values) < 2**64)
    return types <= _OWN_NODES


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


def read_value(data: Bytes, footer_bytes: int) -> Any:
    """Decode a `TREE` output. Its arrays, tensors and tables are views of `data`."""
    with decoding("a value"):
        return decode(data, footer_bytes)


def decode(data: Bytes, footer_bytes: int) -> Any:
    """This is `read_value` for a caller that decodes many values within one `decoding`."""
    size_bytes = len(data) - footer_bytes
    tree, builder = unpack(data.data[size_bytes:]), _Builder(data, size_bytes, {})
    value = builder.value(tree, 0)
    if builder.end == size_bytes:
        return value
    classes = dict(unpack(data.data[builder.end : size_bytes]))
    return _Builder(data, size_bytes, classes).value(tree, 0)


_named_dtype = functools.lru_cache(maxsize=64)(build_dtype)


class _Builder:
    """This builds a value again from its footer's tree and the bytes of its body."""

    def __init__(self, data: Bytes, size_bytes: int, classes: dict[int, Any]) -> None:
        """The body is the first `size_bytes` of `data`."""
        self.end = 0  # The last array in the body ends here.
        self._data = data
        self._size_bytes = size_bytes
        self._classes = classes
        self._nodes = 0

    def value(self, node: Any, depth: int) -> Any:
        """Build the value of a node. The nodes are numbered as in `_Flattener.tree`."""
        value = self._plain_value(node, depth) if isinstance(node, list) else node
        if self._nodes in self._classes:
            value = subclasses.restore(value, self._classes[self._nodes])
        self._nodes += 1
        return value

    def _plain_value(self, node: list[Any], depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError("it is nested too deeply")
        if (tag := node[0]) == "array" or tag == "scalar":
            _, offset, described, shape = node
            dtype = _named_dtype(described) if type(described) is str else build_dtype(described)
            self._take(offset, dtype.itemsize * math.prod(shape))
            array: NDArray[Any] = np.ndarray(shape, dtype, self._data, offset)
            return array if tag == "array" else array[()]
        if cls := _CONTAINERS.get(tag):
            items = self._children(node[1:], depth + 1)
            if cls is dict or cls is OrderedDict:
                return cls(zip(items[::2], items[1::2], strict=True))
            return items if cls is list else cls(items)
        match node:
            case ["tensor", ["array", *_] as leaf, str(name), axes]:
                tensor = tensors.from_array(self._plain_value(leaf, depth), name)
                return tensor if axes == list(range(tensor.ndim)) else tensor.permute(axes)
            case ["state", ["ordered", *_] as mapping, versions]:
                state = self._plain_value(mapping, depth)
                state._metadata = self.value(versions, depth + 1)
                return state
            case ["bytes", offset, size]:
                return self._within(offset, size).tobytes()
            case ["table", offset, size]:
                need_arrow("a value that holds an Arrow table")
                from shuffled.rows.conversion import arrow_tables

                return arrow_tables.read_table(self._within(offset, size))
            case ["int", digits]:
                return int(digits, 16)
            case ["complex", real, imaginary]:
                return complex(real, imaginary)
        raise ValueError("it has a node of an unknown kind")

    def _children(self, nodes: list[Any], depth: int) -> list[Any]:
        if self._classes:
            return [self.value(node, depth) for node in nodes]
        return [self._plain_value(node, depth) if type(node) is list else node for node in nodes]

    def _within(self, offset: int, size_bytes: int) -> Bytes:
        self._take(offset, size_bytes)
        return self._data[offset : offset + size_bytes]

    def _take(self, offset: int, size_bytes: int) -> None:
        if not 0 <= offset <= (end := offset + size_bytes) <= self._size_bytes:
            raise ValueError(f"{size_bytes} bytes at {offset} lie outside its {self._size_bytes}")
        if end > self.end:
            self.end = end
