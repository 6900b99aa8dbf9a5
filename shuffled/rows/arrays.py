"""Batches that are dicts of NumPy arrays or tensors: one lane for each column."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shuffled import config
from shuffled.errors import SchemaError
from shuffled.rows import keys, ranges, tensors
from shuffled.rows.keys import Words
from shuffled.rows.lanes import Lane, Layout, Rows
from shuffled.rows.ranges import Bytes
from shuffled.rows.schema import Batch, MismatchError, Schema, check_key, check_same_columns
from shuffled.rows.tensors import TensorType

Arrays = dict[str, NDArray[Any]]

_FAMILIES = ("iufc", "U", "S", "M", "m")  # kinds of dtype that may be widened into each other


def check_array(value: object, what: str) -> NDArray[Any]:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{what} must be a NumPy array or a tensor, not {type(value).__name__}")
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost: use an Arrow table")
    _check_dtype(value.dtype, what)
    return np.asarray(value)


def _check_dtype(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(
            f"{what} has dtype {dtype}, which holds Python objects: use a fixed-size dtype, "
            "or an Arrow table for strings, nulls and ragged lists"
        )
    if dtype.isbuiltin == 2:
        raise TypeError(f"{what} has dtype {dtype}, which is not one of NumPy's own")
    return dtype


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return [describe_dtype(dtype.base), list(dtype.shape)]
    if dtype.fields is None or dtype.names is None:
        return dtype.str
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "names": list(dtype.names),
        "formats": [describe_dtype(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if len(field) > 2 else None for field in fields],
        "itemsize": dtype.itemsize,
    }


def build_dtype(described: Any) -> np.dtype[Any]:
    spec: Any = described
    if isinstance(described, list):
        spec = (build_dtype(described[0]), tuple(described[1]))
    elif isinstance(described, dict):
        spec = {**described, "formats": [build_dtype(each) for each in described["formats"]]}
    return _check_dtype(np.dtype(spec), "an array")  # object pointers must never come from bytes


def stable_bytes(array: NDArray[Any]) -> Bytes:
    """An array's bytes, with zeros in the gaps between fields, which may hold anything."""
    if array.dtype.names is not None:
        clean = np.zeros(array.shape, array.dtype)
        _copy_fields(clean, array)
        array = clean
    return ranges.bytes_of(array)


def _copy_fields(target: NDArray[Any], source: NDArray[Any]) -> None:
    if source.dtype.names is None:
        target[...] = source
    for name in source.dtype.names or ():
        _copy_fields(target[name], source[name])


class Column(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # of one row
    tensor: str | None = None  # torch's name for the dtype, if the column is a tensor

    @property
    def is_opaque(self) -> bool:
        return self.tensor is not None and TensorType(self.tensor, self.dtype).is_opaque

    def __str__(self) -> str:
        return f"{f'torch.{self.tensor}' if self.tensor else self.dtype}{list(self.shape) or ''}"


class ArraySchema(Schema):
    kind = "arrays"
    noun = "a dict of arrays"

    def __init__(self, columns: dict[str, Column]) -> None:
        self.columns = columns
        widths = (dtype.itemsize * math.prod(shape) for dtype, shape, _ in columns.values())
        self.layout = _layout(tuple(widths))

    @classmethod
    def of(cls, batch: Mapping[Any, Any]) -> tuple[Self, Arrays]:
        arrays, columns = {}, {}
        for name, value in batch.items():
            if not isinstance(name, str):
                raise TypeError(f"column names must be text, and {name!r} is not")
            what, kind = f"column {name!r}", None
            if tensors.is_tensor(value):
                kind, value = tensors.type_of(value.dtype), tensors.to_array(value, what)
            arrays[name] = check_array(value, what)
            if value.ndim == 0:
                raise ValueError(f"{what} is a single value, not an array of rows")
            columns[name] = Column(value.dtype, value.shape[1:], kind.name if kind else None)
        lengths = {name: len(array) for name, array in arrays.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"the columns of a batch must have the same length, not {lengths}")
        return cls(columns), arrays

    @classmethod
    def declared(cls, dtypes: Mapping[Any, Any]) -> Self:
        columns = {}
        for name, spec in dtypes.items():
            if kind := tensors.type_of(spec):
                column = Column(kind.carrier, (), kind.name)
            else:
                dtype = _check_dtype(np.dtype(spec), f"column {name!r} of the schema")
                column = Column(dtype.base, dtype.shape)
            columns[config.check_name(name, "a column's name", 0)] = column
        return cls(columns)

    @classmethod
    def build(cls, described: Any) -> Self:
        return cls({n: Column(build_dtype(d), tuple(s), *tensor) for n, d, s, *tensor in described})

    def describe(self) -> Any:
        return [
            [name, describe_dtype(dtype), shape, *([tensor] if tensor else [])]
            for name, (dtype, shape, tensor) in self.columns.items()
        ]

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    def _merge(self, other: Self) -> Self:
        if other.columns == self.columns:
            return self
        check_same_columns(list(self.columns), list(other.columns))
        merged = {}
        for name, mine in self.columns.items():
            theirs = other.columns[name]
            if mine == theirs:
                merged[name] = mine
            elif (
                mine.shape == theirs.shape
                and bool(mine.tensor) == bool(theirs.tensor)
                and not (mine.is_opaque or theirs.is_opaque)
                and (wider := _wider(mine.dtype, theirs.dtype)) is not None
            ):
                merged[name] = Column(wider, mine.shape, mine.tensor and wider.name)
            else:
                raise MismatchError(f"column {name!r} is", mine, theirs)
        return type(self)(merged)

    def convert(self, rows: Rows, source: Schema) -> Rows:
        assert isinstance(source, ArraySchema)
        batch = source._arrays(rows)
        return self.encode({n: _cast(n, batch[n], c.dtype) for n, c in self.columns.items()})

    def cast(self, batch: Batch) -> Batch:
        if not isinstance(batch, Mapping):
            raise SchemaError(f"the declared schema asks for {self.noun}, not for a table")
        given, arrays = self.of(batch)
        check_same_columns(list(self.columns), list(arrays))
        return {n: _declare(n, arrays[n], given.columns[n], c) for n, c in self.columns.items()}

    def slices(self, batch: Arrays) -> Iterator[Arrays]:
        step = -(-config.RUN_BYTES // int(self.layout.weights[0]))
        for start in range(0, len(next(iter(batch.values()))), step):
            yield {name: array[start : start + step] for name, array in batch.items()}

    def keys(self, batch: Arrays, column: str) -> Words:
        check_key(column, list(batch))
        if (found := self.columns[column]).shape or found.dtype.kind in "cV" or found.is_opaque:
            raise TypeError(f"column {column!r} is {found}, which cannot be a key")
        return keys.of_array(batch[column])

    def encode(self, batch: Arrays) -> Rows:
        count = len(next(iter(batch.values())))
        pairs = zip(self.columns, self.layout.lanes, strict=True)
        lanes = [stable_bytes(batch[name]).reshape(count, lane.width) for name, lane in pairs]
        return Rows(self.layout, count, lanes)

    def _arrays(self, rows: Rows) -> Arrays:
        return {
            name: np.ndarray((rows.count, *column.shape), column.dtype, data)
            for (name, column), data in zip(self.columns.items(), rows.lanes, strict=True)
        }

    def decode(self, rows: Rows) -> Batch:
        batch = self._arrays(rows)
        for name, column in self.columns.items():
            if column.tensor:
                batch[name] = tensors.from_array(batch[name], column.tensor)
        return batch

    def with_flags(self, batch: Batch, name: str, flags: NDArray[np.bool_]) -> Batch:
        has_tensors = any(column.tensor for column in self.columns.values())
        return {**batch, name: tensors.from_array(flags, "bool") if has_tensors else flags}


@functools.lru_cache(maxsize=64)
def _layout(widths: tuple[int, ...]) -> Layout:
    return Layout(tuple(Lane(0, width) for width in widths))


def _related(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    if not any(a.kind in family and b.kind in family for family in _FAMILIES):
        return False
    return np.can_cast(a, b, "same_kind") or np.can_cast(b, a, "same_kind")


def _wider(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any] | None:
    if not _related(a, b):
        return None
    wider = np.promote_types(a, b)
    return None if wider.kind == "f" and "f" not in (a.kind, b.kind) else wider  # uint64 and signed


def _declare(name: str, array: NDArray[Any], found: Column, declared: Column) -> Any:
    """A column in its declared type. It is a tensor if either is one."""
    if found.is_opaque or declared.is_opaque:
        fits = found.tensor == declared.tensor
    else:
        is_alike = found.dtype == declared.dtype or _related(found.dtype, declared.dtype)
        fits = is_alike or found.dtype.kind == "b" or not len(array)
    if not fits or declared.shape not in ((), found.shape):
        raise MismatchError(f"column {name!r} is", declared, found)
    array = _cast(name, array, declared.dtype, may_round=True)
    if not (found.tensor or declared.tensor):
        return array
    return tensors.from_array(
        np.require(array, None, ["C", "W"]), declared.tensor or array.dtype.name
    )


def _cast(
    name: str, array: NDArray[Any], dtype: np.dtype[Any], may_round: bool = False
) -> NDArray[Any]:
    """Cast without changing a value, except to round floats to a narrower float if allowed."""
    if array.dtype == dtype or (dtype.kind in "US" and not dtype.itemsize):
        return array
    if array.size == 0:
        return np.empty(array.shape, dtype)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise SchemaError(f"column {name!r} is {array.dtype}, which {dtype} cannot hold")
    with np.errstate(all="ignore"):
        try:
            cast = array.astype(dtype)
            if may_round and array.dtype.kind in "fc" and dtype.kind in "fc":
                kept = np.isfinite(cast) == np.isfinite(array)
            else:
                back = (cast if array.dtype.kind == "c" else cast.real).astype(array.dtype)
                kept = ((back == array) & (cast == array)) | ((array != array) & (cast != cast))
        except OverflowError as error:
            raise SchemaError(f"column {name!r} does not fit {dtype}: {error}") from None
    if not kept.all():
        raise SchemaError(
            f"column {name!r} has the {array.dtype} value {array[~kept].flat[0]}, "
            f"which {dtype} cannot hold"
        )
    return cast
