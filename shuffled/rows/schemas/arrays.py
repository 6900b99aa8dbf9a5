"""Batches that are dicts of NumPy arrays or tensors: one lane for each column."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from shuffled.base.caching import cached
from shuffled.base.checks import check_name
from shuffled.base.errors import SchemaError
from shuffled.rows.conversion import tensors
from shuffled.rows.conversion.ndarrays import (
    build_dtype,
    check_array,
    check_dtype,
    describe_dtype,
    stable_bytes,
)
from shuffled.rows.conversion.tensors import TensorType
from shuffled.rows.hashing import keys
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import RUN_BYTES, Lane, RowLayout, Rows
from shuffled.rows.schemas.schema import Batch, MismatchError, Schema, check_key, check_same_columns

Arrays = dict[str, NDArray[Any]]

# The kinds of dtype in one family may be widened into each other.
_FAMILIES = ("iufc", "U", "S", "M", "m")


class Column(NamedTuple):
    """This is the type of one column of arrays or tensors."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]  # This is the shape of one row.
    tensor: str | None = None  # This is torch's name for the dtype, if the column is a tensor.

    @property
    def is_opaque(self) -> bool:
        return self.tensor is not None and TensorType(self.tensor, self.dtype).is_opaque

    def __str__(self) -> str:
        return f"{f'torch.{self.tensor}' if self.tensor else self.dtype}{list(self.shape) or ''}"


class ArraySchema(Schema):
    """This is the schema of a dict of NumPy arrays or tensors. Each column is one lane."""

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
        if any(column.dtype.names or column.dtype.metadata for column in columns.values()):
            return cls(columns), arrays  # Such dtypes can be equal without being alike.
        return cls._shared(tuple(columns.items())), arrays

    @classmethod
    @functools.lru_cache(maxsize=16)
    def _shared(cls, columns: tuple[tuple[str, Column], ...]) -> Any:
        """Batches of one type share a schema, and so all that has been worked out for it."""
        return cls(dict(columns))

    @classmethod
    def declared(cls, dtypes: Mapping[Any, Any]) -> Self:
        columns = {}
        for name, spec in dtypes.items():
            if kind := tensors.type_of(spec):
                column = Column(kind.carrier, (), kind.name)
            else:
                dtype = check_dtype(np.dtype(spec), f"column {name!r} of the schema")
                column = Column(dtype.base, dtype.shape)
            columns[check_name(name, "a column's name", 0)] = column
        return cls(columns)

    @classmethod
    def build(cls, described: Any) -> Self:
        return cls({n: Column(build_dtype(d), tuple(s), *tensor) for n, d, s, *tensor in described})

    def pack(self) -> bytes:
        return self._packed

    @cached
    def _packed(self) -> bytes:
        return super().pack()

    def describe(self) -> Any:
        return [
            [name, describe_dtype(dtype), shape, *([tensor] if tensor else [])]
            for name, (dtype, shape, tensor) in self.columns.items()
        ]

    @property
    def names(self) -> list[str]:
        return list(self.columns)

    @property
    def public(self) -> dict[str, Any]:
        empty = self.decode(Rows.empty(self.layout))
        return {
            name: empty[name].dtype if tensor or not shape else np.dtype((dtype, shape))
            for name, (dtype, shape, tensor) in self.columns.items()
        }

    def _merge(self, other: Self) -> Self:
        if other is self or other.columns == self.columns:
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

    def cast(self, batch: Any) -> Any:
        if not isinstance(batch, Mapping):
            raise SchemaError(f"the declared schema asks for {self.noun}, not for a table")
        given, arrays = self.of(batch)
        check_same_columns(list(self.columns), list(arrays))
        return {n: _declare(n, arrays[n], given.columns[n], c) for n, c in self.columns.items()}

    def slices(self, batch: Arrays) -> Iterator[Arrays]:
        step = -(-RUN_BYTES // int(self.layout.weights[0]))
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

    def decode(self, rows: Rows) -> Any:
        return self._with_tensors(self._arrays(rows))

    def decode_parts(self, rows: Rows, bounds: list[int]) -> list[Batch]:
        """A tensor is made of each slice, as a sliced tensor would be saved with all its memory."""
        arrays = self._arrays(rows).items()
        spans = itertools.starmap(slice, itertools.pairwise(bounds))
        parts: list[Any] = [{name: array[span] for name, array in arrays} for span in spans]
        return list(map(self._with_tensors, parts)) if self._tensors else parts

    def _with_tensors(self, batch: Arrays) -> Any:
        for name, kind in self._tensors:
            batch[name] = tensors.from_array(batch[name], kind)
        return batch

    @cached
    def _tensors(self) -> list[tuple[str, str]]:
        return [(name, column.tensor) for name, column in self.columns.items() if column.tensor]

    def with_column(self, batch: Any, name: str, values: NDArray[Any]) -> Any:
        return {
            **batch,
            name: tensors.from_array(values, values.dtype.name) if self._tensors else values,
        }


@functools.lru_cache(maxsize=64)
def _layout(widths: tuple[int, ...]) -> RowLayout:
    return RowLayout(tuple(Lane(0, width) for width in widths))


def _related(a: np.dtype[Any], b: np.dtype[Any]) -> bool:
    if a.names and b.names and sorted(a.names) == sorted(b.names):
        return all(a[name] == b[name] or _related(a[name], b[name]) for name in a.names)
    if not any(a.kind in family and b.kind in family for family in _FAMILIES):
        return False
    return np.can_cast(a, b, "same_kind") or np.can_cast(b, a, "same_kind")


def _wider(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any] | None:
    if not _related(a, b):
        return None
    if a.names:
        fields = [(n, a[n] if a[n] == b[n] else _wider(a[n], b[n])) for n in a.names]
        return None if any(dtype is None for _, dtype in fields) else np.dtype(fields)
    wider = np.promote_types(a, b)
    # NumPy would join uint64 and a signed integer as floats.
    return None if wider.kind == "f" and "f" not in (a.kind, b.kind) else wider


def _declare(name: str, array: NDArray[Any], found: Column, declared: Column) -> Any:
    """Cast a column to its declared type. It becomes a tensor if either type is torch's."""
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
    if array.dtype.names and dtype.names:  # NumPy would match the fields by position
        records = np.zeros(array.shape, dtype)
        for field in dtype.names:
            records[field] = _cast(name, array[field], dtype[field].base, may_round)
        return records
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
