"""A pandas frame as an Arrow table, and back with the labels, dtypes and index of a template.

It goes column by column, as Arrow's own conversion turns labels into text, drops a range index,
and cannot restore every dtype.
"""

import contextlib
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa


def _labels(frame: pd.DataFrame) -> list[Hashable]:
    return [*frame.columns, *frame.index.names]


def _columns(frame: pd.DataFrame) -> list[Any]:
    """The columns, and then the levels of the index."""
    levels = map(frame.index.get_level_values, range(frame.index.nlevels))
    return [*(column for _, column in frame.items()), *levels]


def _names(frame: pd.DataFrame) -> list[str]:
    """A name for each of `_columns`: its label, wherever that will do."""
    names = ["index" if label is None else str(label) for label in _labels(frame)]
    if len(set(names)) == len(names):
        return names
    return [f"{name} ({position})" for position, name in enumerate(names)]


def key_names(template: pd.DataFrame, on: Sequence[Hashable]) -> list[str]:
    """What the table calls these columns or levels of the index."""
    labels, names = _labels(template), _names(template)
    if not on:
        raise ValueError("on must name at least one column")
    for label in on:
        if not isinstance(label, Hashable) or hasattr(label, "dask"):
            raise TypeError(f"on takes the labels of columns, not a {type(label).__name__}")
        if label is None or label not in labels:
            raise ValueError(f"there is no column {label!r} to shuffle on: see {list(template)}")
    return [names[labels.index(label)] for label in on]


def to_table(frame: pd.DataFrame, template: pd.DataFrame) -> pa.Table:
    if list(frame) != list(template):
        if sorted(map(repr, frame)) != sorted(map(repr, template)):
            raise ValueError(
                f"a partition has the columns {list(frame)}, but Dask's meta has {list(template)}"
            )
        frame = frame[template.columns]
    if frame.index.nlevels != template.index.nlevels:
        raise ValueError(
            f"a partition's index has {frame.index.nlevels} levels, "
            f"but that of Dask's meta has {template.index.nlevels}"
        )
    names = _names(template)
    return pa.table(list(map(_to_arrow, names, _columns(frame))), names)


def _is_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def _to_arrow(name: str, column: Any) -> Any:
    # NaN need only become null if there may be nothing else, which then joins with any type.
    is_plain = _is_number(column.dtype) and len(column) and not np.isnan(column.array[0])
    try:
        return pa.array(column.to_numpy()) if is_plain else pa.array(column, from_pandas=True)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise TypeError(
            f"column {name!r}, of dtype {column.dtype}, has no Arrow type: {error}"
        ) from None


def to_frame(table: pa.Table, template: pd.DataFrame) -> pd.DataFrame:
    if table.num_rows == 0:
        return template.copy()
    dtypes, width = [column.dtype for column in _columns(template)], template.shape[1]
    columns = list(map(_from_arrow, table.columns, dtypes))
    frame = pd.DataFrame(dict(enumerate(columns[:width])), pd.RangeIndex(len(table)), copy=False)
    frame.columns = template.columns
    if isinstance(template.index, pd.MultiIndex):
        frame.index = pd.MultiIndex.from_arrays(columns[width:], names=template.index.names)
    else:
        frame.index = pd.Index(columns[width], copy=False).rename(template.index.name)
    return frame


def _from_arrow(column: pa.ChunkedArray, dtype: Any) -> pd.Series:
    """In `dtype` if it holds the values. Dask's meta is a guess, and the data has the last word."""
    if _is_number(dtype) and column.type == pa.from_numpy_dtype(dtype) and not column.null_count:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        values = np.frombuffer(array.buffers()[1], dtype)[array.offset :][: len(array)]
        return pd.Series(values, copy=not values.flags.writeable)
    return _converted(column, dtype).copy()  # as Arrow hands out its own memory read-only


def _converted(column: pa.ChunkedArray, dtype: Any) -> pd.Series:
    if isinstance(dtype, pd.CategoricalDtype):
        return _categorical(column, dtype)
    if dtype == np.dtype(object):
        if column.type in (pa.string(), pa.large_string()):
            return pd.Series(column.to_numpy(), dtype=object)
        return column.to_pandas(integer_object_nulls=True).astype(object)
    if pa.types.is_null(column.type):
        return pd.Series(dtype=dtype).reindex(range(len(column)))
    if hasattr(dtype, "__from_arrow__"):
        with contextlib.suppress(pa.ArrowException, TypeError, ValueError):
            return pd.Series(dtype.__from_arrow__(column), copy=False)
    return column.to_pandas()


def _categorical(column: pa.ChunkedArray, dtype: pd.CategoricalDtype) -> pd.Series:
    if pa.types.is_dictionary(column.type):
        values = column.to_pandas()
    else:  # such as intervals, whose dtype could not hold the nulls
        present = _converted(column.drop_null(), dtype.categories.dtype).astype("category")
        values = present.set_axis(np.flatnonzero(column.is_valid())).reindex(range(len(column)))
    if values.cat.categories.isin(dtype.categories).all():
        return values.cat.set_categories(dtype.categories, ordered=dtype.ordered)
    return values
