"""A pandas frame as an Arrow table, and back with the labels, dtypes and index of a template.

It goes column by column, as Arrow's own conversion turns labels into text, drops a range index,
and cannot restore every dtype.
"""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from shuffled.rows.conversion.columns import to_arrow
from shuffled.rows.conversion.json_text import JSON

NULLABLE = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
    for name in (f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
}
_TEXT = (pa.string(), pa.large_string())


@dataclass(frozen=True)
class FrameLayout:
    """This converts frames that are like `template` to tables and back.

    A table has the frame's columns, then the levels of its index, and then any other keys.
    """

    template: pd.DataFrame
    on: Sequence[Hashable]  # These keys are columns or levels of the index.
    other_keys: int = 0
    ignore_index: bool = False

    @functools.cached_property
    def _sends_index(self) -> bool:
        return not self.ignore_index or any(label not in self.template for label in self.on)

    @functools.cached_property
    def _labels(self) -> list[Hashable]:
        levels = self.template.index.names if self._sends_index else ()
        return [*self.template.columns, *levels]

    @functools.cached_property
    def _names(self) -> list[str]:
        """Each column of the table is named by its label, wherever that will do."""
        names = ["index" if label is None else str(label) for label in self._labels]
        names += [f"on[{number}]" for number in range(self.other_keys)]
        if len(set(names)) == len(names):
            return names
        return [f"{name} ({position})" for position, name in enumerate(names)]

    @property
    def key_names(self) -> list[str]:
        own = [self._names[self._labels.index(label)] for label in self.on]
        return own + self._names[len(self._labels) :]

    def to_table(self, frame: pd.DataFrame, *keys: pd.Series) -> pa.Table:
        template = self.template
        if list(frame) != list(template):
            if sorted(map(repr, frame)) != sorted(map(repr, template)):
                raise ValueError(
                    f"a partition has the columns {list(frame)}, "
                    f"but Dask's meta has {list(template)}"
                )
            frame = frame[template.columns]
        if self._sends_index and frame.index.nlevels != template.index.nlevels:
            raise ValueError(
                f"a partition's index has {frame.index.nlevels} levels, "
                f"but that of Dask's meta has {template.index.nlevels}"
            )
        if not all(key.index.equals(frame.index) for key in keys):
            raise ValueError(
                "on has other rows than the frame, or has them in another order: it must have "
                "the frame's index in each partition"
            )
        columns = [*_columns(frame, self._sends_index), *keys]
        return pa.table(list(map(_to_arrow, self._names, columns)), self._names)

    def to_frame(self, table: pa.Table) -> pd.DataFrame:
        """The frame gets the template's class and `attrs`, as pandas' own methods pass them on."""
        frame, template = self._to_plain_frame(table), self.template
        if type(template) is not pd.DataFrame:
            frame = template._constructor(frame)
        return frame.__finalize__(template)

    def _to_plain_frame(self, table: pa.Table) -> pd.DataFrame:
        template, width = self.template, self.template.shape[1]
        dtypes = [column.dtype for column in _columns(template, not self.ignore_index)]
        columns = list(map(_from_arrow, table.columns, dtypes))
        rows = pd.RangeIndex(len(table))
        frame = pd.DataFrame(dict(enumerate(columns[:width])), rows, copy=False)
        frame.columns = template.columns
        if self.ignore_index:
            return frame
        if isinstance(template.index, pd.MultiIndex):
            frame.index = pd.MultiIndex.from_arrays(columns[width:], names=template.index.names)
        else:
            frame.index = pd.Index(columns[width], copy=False).rename(template.index.name)
        return frame


def _columns(frame: pd.DataFrame, with_index: bool) -> list[Any]:
    levels = map(frame.index.get_level_values, range(frame.index.nlevels * with_index))
    return [*(column for _, column in frame.items()), *levels]


def _is_number(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def _to_arrow(name: str, column: Any) -> Any:
    # NaN need only become null if there may be nothing else, which then joins with any type.
    is_plain = _is_number(column.dtype) and len(column) and not np.isnan(column.array[0])
    return pa.array(column.to_numpy()) if is_plain else to_arrow(name, column)


def _from_arrow(column: pa.ChunkedArray, dtype: Any) -> pd.Series:
    """Convert a column, to `dtype` only if that is its type, since Dask's meta is a guess.

    The values play no part in the choice. If some partitions were cast, Dask would cast the others
    when it joins them.
    """
    is_plain = _is_number(dtype) and column.type == pa.from_numpy_dtype(dtype)
    if is_plain and len(column) and not column.null_count:
        array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
        values = np.frombuffer(array.buffers()[1], dtype)[array.offset :][: len(array)]
        return pd.Series(values, copy=not values.flags.writeable)
    return _converted(column, dtype).copy()  # Arrow hands out its own memory read-only.


def _converted(column: pa.ChunkedArray, dtype: Any) -> pd.Series:
    if pa.types.is_null(column.type):
        nulls = pd.Series(dtype=dtype).reindex(range(len(column)))
        return pd.Series([None] * len(column), dtype=object) if nulls.dtype == object else nulls
    if column.type == JSON and not isinstance(dtype, pd.ArrowDtype):
        return pd.Series(np.fromiter(column.to_pylist(), object, len(column)), dtype=object)
    if isinstance(dtype, pd.CategoricalDtype):
        return _categorical(column, dtype)
    if dtype == np.dtype(object):
        if column.type in _TEXT:
            return pd.Series(column.to_numpy(), dtype=object)
        return column.to_pandas(integer_object_nulls=True).astype(object)
    if hasattr(dtype, "__from_arrow__") and _is_type_of(column.type, dtype):
        return pd.Series(dtype.__from_arrow__(column), copy=False)
    return _as_it_is(column)


def _is_type_of(kind: pa.DataType, dtype: Any) -> bool:
    own = pa.array(pd.Series(dtype=dtype)).type
    return bool(kind == own or (kind in _TEXT and own in _TEXT))


def _as_it_is(column: pa.ChunkedArray) -> pd.Series:
    """NumPy's integers hold no null, and the floats that Arrow falls back on would round them."""
    if pa.types.is_integer(column.type) and column.null_count:
        return pd.Series(NULLABLE[column.type].__from_arrow__(column), copy=False)
    return column.to_pandas(integer_object_nulls=True)


def _categorical(column: pa.ChunkedArray, dtype: pd.CategoricalDtype) -> pd.Series:
    known = dtype.categories
    if pa.types.is_dictionary(column.type):
        values = column.to_pandas()
    else:  # These may be intervals, whose dtype could not hold the nulls.
        present = _converted(column.drop_null(), known.dtype).astype("category")
        values = present.set_axis(np.flatnonzero(column.is_valid())).reindex(range(len(column)))
    found = values.cat.categories
    # pandas would also match True with 1, and a time with its text.
    is_alike = found.empty or found.inferred_type == known.inferred_type
    if is_alike and set(found.tolist()) <= set(known.tolist()):
        return values.cat.set_categories(known, ordered=dtype.ordered)
    return values
