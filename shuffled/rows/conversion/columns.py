"""Columns of other libraries as Arrow arrays.

This module enforces the rule for conversions: a value comes back with its meaning, or the write is
refused with the column's name. Whatever is not Arrow data yet becomes so here.
"""

import sys
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from shuffled.rows.conversion import tensors
from shuffled.rows.conversion.json_text import JSON
from shuffled.rows.conversion.objects import ObjectColumn, refusal, spell

# pyarrow lets the errors of the objects that it looks at pass through.
_FAILURES = (pa.ArrowException, TypeError, ValueError, OverflowError)


def table_of_dict(columns: Mapping[Any, Any], structs: Container[str] = ()) -> pa.Table:
    for name in columns:
        if not isinstance(name, str):
            raise TypeError(f"column names must be text, and {name!r} is not")
    arrays = {name: to_arrow(name, column, name in structs) for name, column in columns.items()}
    lengths = {name: len(array) for name, array in arrays.items()}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns of a batch must have the same length, not {lengths}")
    return pa.table(arrays)


def table_of_pandas(frame: Any, structs: Container[str] = ()) -> pa.Table:
    # Integers without a name only number the rows, and would be a column in some maps only.
    index = frame.index
    numbers_rows = index.names == [None] and (index.dtype.kind in "iu" or len(index) == 0)
    levels = [] if numbers_rows else [index.get_level_values(n) for n in range(index.nlevels)]
    labels = [*frame.columns, *("index" if each.name is None else each.name for each in levels)]
    width = frame.shape[1]

    def column(number: int) -> tuple[str, Any]:
        values = frame.iloc[:, number] if number < width else levels[number - width]
        return str(labels[number]), values

    dtypes = [*frame.dtypes, *(level.dtype for level in levels)]
    checks, as_json = {}, {}
    for number in (n for n, dtype in enumerate(dtypes) if dtype.kind == "O"):
        name, values = column(number)
        objects = _objects_of(name, values)
        if number < width and name not in structs and objects and objects.has_differing_keys:
            as_json[number] = _as_json(objects, values, from_pandas=True)
        else:
            checks[number] = _checker(name, values, objects, name in structs)
    if as_json:
        frame = frame.copy(deep=False)
        for number in as_json:
            frame.isetitem(number, np.full(len(frame), None))
    try:
        table = pa.Table.from_pandas(frame, preserve_index=not numbers_rows, nthreads=1)
    except _FAILURES:
        for number in range(len(labels)):
            to_arrow(*column(number))  # This finds the column to blame.
        raise
    for number, check in checks.items():
        check(table.field(number).type)
    for number, array in as_json.items():
        table = table.set_column(number, table.field(number).name, array)
    return table


def to_arrow(name: str, column: Any, as_struct: bool = False) -> Any:
    """Convert a list, an array, a tensor, or a column of pandas or Polars to an Arrow array.

    Dicts with different keys become JSON, unless the user's schema wants them `as_struct`.
    """
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if tensors.is_tensor(column):
        if tensors.check_tensor(column, f"column {name!r}").is_opaque:
            raise TypeError(f"column {name!r} is {column.dtype}, which Arrow does not have")
        column = tensors.to_array(column)
    if isinstance(column, str | bytes | Mapping | set) or not isinstance(column, Iterable):
        raise TypeError(f"column {name!r} must be a list or an array, not {type(column).__name__}")
    if isinstance(column, np.ndarray):
        return _of_numpy(name, column, as_struct)
    if _is_from(column, "polars", "Series"):
        check_polars(frame := sys.modules["polars"].DataFrame({name: column}))
        return pa.table(frame).column(0)
    if _is_from(column, "pandas", "Series", "Index", "Categorical"):
        if (objects := _objects_of(name, column)) and objects.has_differing_keys and not as_struct:
            return _as_json(objects, column, from_pandas=True)
        check = _checker(name, column, objects, as_struct)
        check((array := _guess(name, column, from_pandas=True)).type)
        return array
    if hasattr(column, "__arrow_array__") or hasattr(column, "__arrow_c_array__"):
        return _guess(name, column)
    objects = ObjectColumn(name, values := list(column))
    if objects.has_differing_keys and not as_struct:
        return _as_json(objects, values, from_pandas=False)
    objects.check((array := _guess(name, values)).type, from_pandas=False)
    return array


def _as_json(objects: ObjectColumn, values: Iterable[Any], *, from_pandas: bool) -> Any:
    objects.check_json(from_pandas)
    return JSON.wrap_array(pa.array([spell(each, from_pandas) for each in values], pa.string()))


def check_polars(data: Any) -> None:
    """Refuse the types that Polars has and Arrow lacks. It exports an object as its address."""
    if _is_from(data, "polars", "Series") and hasattr(data.dtype, "fields"):
        data = data.struct.unnest()
    if not _is_from(data, "polars", "DataFrame"):
        return
    for name, dtype in data.schema.items():
        if _has_polars_type(dtype, "Object", "Int128", "UInt128"):
            raise TypeError(f"column {name!r} is {dtype}, which Arrow does not have: cast it first")


def _has_polars_type(dtype: Any, *names: str) -> bool:
    inner = [field.dtype for field in getattr(dtype, "fields", ())]
    inner += [getattr(dtype, part) for part in ("inner", "key", "value") if hasattr(dtype, part)]
    return str(dtype) in names or any(_has_polars_type(each, *names) for each in inner)


def _is_from(value: object, library: str, *classes: str) -> bool:
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, c) for c in classes))


def _of_numpy(name: str, array: Any, as_struct: bool = False) -> Any:
    if array.ndim == 0:
        raise ValueError(f"column {name!r} is a single value, not an array of rows")
    if array.ndim > 1 and array.shape[1]:
        items = _of_numpy(name, array.reshape(len(array) * array.shape[1], *array.shape[2:]))
        return pa.FixedSizeListArray.from_arrays(items, array.shape[1])
    if array.ndim > 1 or array.dtype.kind == "O":
        return to_arrow(name, array.tolist(), as_struct)
    if array.dtype.kind in "SU":  # Arrow would end each at its first zero
        return _guess(name, array.tolist(), pa.binary() if array.dtype.kind == "S" else pa.string())
    result = _guess(name, array)
    if pa.types.is_date32(result.type):  # Arrow drops the upper bits of the days
        days = np.ma.compressed(array)
        days = days[~np.isnat(days)]
        if len(far := days[abs(days.view("i8")) >= 2**31]):
            raise refusal(name, far[0], result.type)
    return result


def _guess(name: str, values: Any, kind: pa.DataType = None, from_pandas: bool = False) -> Any:
    try:
        return pa.array(values, kind, from_pandas=from_pandas)
    except _FAILURES as error:
        dtype = f", of dtype {values.dtype}," if hasattr(values, "dtype") else ""
        raise TypeError(f"column {name!r}{dtype} has no Arrow type: {error}") from None


def _objects_of(name: str, column: Any) -> ObjectColumn | None:
    return ObjectColumn(name, column.tolist()) if column.dtype == np.dtype(object) else None


def _checker(
    name: str, column: Any, objects: ObjectColumn | None, as_struct: bool
) -> Callable[[pa.DataType], None]:
    """Look at a pandas column before Arrow does, and return a check for the type that it gets."""
    if (categories := getattr(column.dtype, "categories", None)) is not None:
        check = _checker(name, categories, _objects_of(name, categories), as_struct)
        return lambda kind: check(kind.value_type)
    if objects is None:
        return lambda _: None
    if objects.has_differing_keys and not as_struct:
        raise TypeError(f"column {name!r} has dicts with different keys: make it a plain column")
    return lambda kind: objects.check(kind, from_pandas=True)
