"""NumPy arrays and buffers: which can be stored, their bytes, and their dtypes as plain data."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.rows import ranges
from shuffled.rows.ranges import Bytes


def check_array(value: object, what: str) -> NDArray[Any]:
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{what} must be a NumPy array or a tensor, not {type(value).__name__}")
    if type(value) is not np.ndarray and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{what} is a masked array, whose mask would be lost: use an Arrow table")
    check_dtype(value.dtype, what)
    return np.asarray(value)


def arrays_of_lists(columns: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the same columns, with an array in place of each list."""
    return {
        name: _of_list(column, f"column {name!r}") if isinstance(column, list | tuple) else column
        for name, column in columns.items()
    }


def _of_list(values: Any, what: str) -> NDArray[Any]:
    """Make an array of a list, and refuse to change a value.

    NumPy would make text of a number beside text, and round an integer beside a float.
    """
    try:
        array, objects = np.array(values), np.array(values, object)
        is_kept = ((array.astype(object) == objects) | (array != array)).all()
    except (TypeError, ValueError) as error:
        raise TypeError(f"{what} is a list that no array can hold: {error}") from None
    if not is_kept:
        raise TypeError(f"{what} is a list whose values would change in an array of {array.dtype}")
    return array


def check_dtype(dtype: np.dtype[Any], what: str) -> np.dtype[Any]:
    if dtype.hasobject or dtype.kind == "T":
        raise TypeError(
            f"{what} has dtype {dtype}, which holds Python objects: use a fixed-size dtype, "
            "or an Arrow table for strings, nulls and ragged lists"
        )
    if dtype.isbuiltin == 2:
        raise TypeError(f"{what} has dtype {dtype}, which is not one of NumPy's own")
    return dtype


def flat_view(value: Any, what: str) -> memoryview:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise TypeError(f"{what} must be bytes, not {type(value).__name__}") from None
    if "O" in view.format:
        raise TypeError(f"{what} must be bytes, not an array of objects")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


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
    return check_dtype(np.dtype(spec), "an array")  # object pointers must never come from bytes


def stable_bytes(array: NDArray[Any]) -> Bytes:
    """Return an array's bytes, with zeros in the gaps between fields, which may hold anything."""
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
