"""Python objects as Arrow values: whether the type that Arrow has guessed keeps their meaning.

Arrow takes a type from the first objects and then coerces the others. The checks go by class, so
that text, numbers and the items of arrays cost no Python code for each value.
"""

import collections
import datetime as dt
import itertools
import json
import operator
import reprlib
import sys
import uuid
from collections.abc import Callable, Collection, Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from shuffled.base.errors import LimitError
from shuffled.rows.conversion import arrow_types as kinds
from shuffled.rows.lanes import MAX_NESTING

_INTEGERS = (int, np.integer)
_FLOATS = (float, np.floating)
_LISTS: tuple[type, ...] = (list, tuple, type({}.values()))
_IN_JSON = (type(None), str, dict, list, tuple, np.ndarray, np.bool_, *_INTEGERS, *_FLOATS)

# For each family of types, the classes that it holds, and the subclasses of those that it does not.
_HOLDS: list[tuple[Callable[[pa.DataType], bool], tuple[type, ...], tuple[type, ...]]] = [
    (types.is_boolean, (bool, np.bool_), ()),
    (types.is_integer, _INTEGERS, (bool, np.timedelta64)),
    (types.is_floating, _FLOATS + _INTEGERS, (bool, np.timedelta64)),
    (types.is_decimal, (Decimal, *_INTEGERS), (bool, np.timedelta64)),
    (kinds.is_text, (str,), ()),
    (kinds.is_bytes, (bytes, bytearray, memoryview), ()),
    (types.is_date, (dt.date, np.datetime64), (dt.datetime,)),
    (types.is_timestamp, (dt.datetime, np.datetime64), ()),
    (types.is_time, (dt.time,), ()),
    (types.is_duration, (dt.timedelta, np.timedelta64), ()),
    (types.is_interval, (pa.MonthDayNano,), ()),
    (types.is_struct, (dict,), ()),
    (kinds.is_list, (*_LISTS, np.ndarray), ()),
    (lambda kind: getattr(kind, "extension_name", "") == "arrow.uuid", (uuid.UUID,), ()),
]


class ObjectColumn:
    """This checks that an Arrow type keeps the meaning of a column's Python objects.

    It groups the objects by class, and has a further `ObjectColumn` for each level inside them.
    """

    def __init__(
        self, name: str, values: Collection[Any], arrays: Iterable[Any] = (), depth: int = 0
    ) -> None:
        """`arrays` hold further values, in one of NumPy's dtypes."""
        if depth > MAX_NESTING:
            raise LimitError(f"column {name!r} is nested more than {MAX_NESTING} deep, or a cycle")
        self._name = name
        self._by_class = _grouped(values, type)
        self._by_dtype = _grouped(list(arrays), operator.attrgetter("dtype"))
        self._check_times()
        self._check_decimals()
        dicts, lists, typed = self._of(dict), self._of(*_LISTS, set), list[Any]()
        for array in self._of(np.ndarray):
            if array.ndim == 1:  # Arrow refuses the others
                is_plain = type(array) is np.ndarray and array.dtype.kind != "O"
                (typed if is_plain else lists).append(array)
        self._fields = {
            key: ObjectColumn(name, [each.get(key) for each in dicts], (), depth + 1)
            for key in dict.fromkeys(itertools.chain.from_iterable(dicts))
        }
        self._keys_differ = bool(dicts) and min(map(len, dicts)) < len(self._fields)
        items = list(itertools.chain.from_iterable(lists))
        self._items = ObjectColumn(name, items, typed, depth + 1) if lists or typed else None

    @property
    def _parts(self) -> list["ObjectColumn"]:
        return [*self._fields.values(), *filter(None, [self._items])]

    @property
    def has_differing_keys(self) -> bool:
        """Whether some dicts would gain the keys of others if they became one struct."""
        return self._keys_differ or any(part.has_differing_keys for part in self._parts)

    def check_json(self, from_pandas: bool) -> None:
        """Refuse any object that `spell` would not give back with its meaning."""
        odd: list[Any] = [key for key in self._fields if not isinstance(key, str)]
        odd += [dtype for dtype in self._by_dtype if dtype.kind not in "biufU"]
        for cls, alike in self._by_class.items():
            is_other = hasattr(cls, "_fields") or issubclass(cls, np.timedelta64 | np.longdouble)
            if is_other or not issubclass(cls, _IN_JSON):
                odd += [each for each in alike if not (from_pandas and _is_missing(each, True))]
        if odd:
            raise TypeError(
                f"column {self._name!r} has dicts with different keys, which only JSON keeps "
                f"apart, and JSON cannot hold the {type(odd[0]).__name__} {reprlib.repr(odd[0])}: "
                "give all dicts the same keys, or pass a schema with a struct"
            )
        for part in self._parts:
            part.check_json(from_pandas)

    def _of(self, *classes: type) -> list[Any]:
        groups = (each for cls, each in self._by_class.items() if issubclass(cls, classes))
        return list(itertools.chain.from_iterable(groups))

    def _check_times(self) -> None:
        """Refuse datetime64 beside other NumPy scalars, on which pyarrow's guess would crash."""
        scalars = {cls for cls in self._by_class if issubclass(cls, np.generic)}
        scalars |= {dtype.type for dtype in self._by_dtype}
        if np.datetime64 in scalars and len(scalars) > 1:
            names = " and ".join(sorted(cls.__name__ for cls in scalars))
            raise TypeError(f"column {self._name!r} mixes {names}, which no Arrow type holds")

    def _check_decimals(self) -> None:
        """Refuse infinite decimals, for which pyarrow's own error does not name the cause."""
        for value in filter(Decimal.is_infinite, self._of(Decimal)):
            raise TypeError(
                f"column {self._name!r} has {value!r}, which no Arrow decimal holds: use None, "
                "or floats"
            )

    def check(self, kind: pa.DataType, from_pandas: bool) -> None:
        """Refuse any object that would change if it were stored as `kind`.

        With `from_pandas`, NaN and pandas' own markers stand for missing values.
        """
        for cls, alike in self._by_class.items():
            self._check_class(cls, alike, kind, from_pandas)
        for dtype, arrays in self._by_dtype.items():
            if not _is_same(dtype, kind):
                values = itertools.chain.from_iterable(arrays)
                self._check_class(dtype.type, values, kind, from_pandas)
        for key, field in self._fields.items():
            if not isinstance(key, str):
                raise refusal(self._name, key, pa.string())
            field.check(kind.field(key).type, from_pandas)
        if self._items is not None and not types.is_interval(kind):  # an interval is a tuple
            self._items.check(kind.value_type, from_pandas)

    def _check_class(
        self, cls: type, values: Iterable[Any], kind: pa.DataType, from_pandas: bool
    ) -> None:
        if cls is type(None) or issubclass(cls, pa.Scalar):
            return
        if not _holds(kind, cls):
            changed = (each for each in values if not _is_missing(each, from_pandas))
        elif is_kept := _test_of_values(kind, cls):
            changed = (each for each in values if not is_kept(each))
        else:
            return
        for value in changed:
            raise refusal(self._name, value, kind)


def spell(value: Any, from_pandas: bool) -> str | None:
    """Return the JSON of a value that has passed `check_json`, or None if it is missing."""
    text = _ENCODER.encode(value)
    return None if text == "null" or (from_pandas and text == "NaN") else text


def _plain(value: Any) -> Any:
    """Turn NumPy's values into Python's. Any other value is a marker for a missing one."""
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None


_ENCODER = json.JSONEncoder(separators=(",", ":"), default=_plain)


def refusal(name: str, value: Any, kind: pa.DataType) -> TypeError:
    shown = reprlib.Repr()
    shown.maxother = 100
    return TypeError(
        f"column {name!r} has the {type(value).__name__} {shown.repr(value)}, which would change "
        f"if it were stored as {kind}: give the column a type that holds its values"
    )


def _grouped(values: Collection[Any], key_of: Callable[[Any], Any]) -> dict[Any, Collection[Any]]:
    if len(keys := set(map(key_of, values))) == 1:
        return {keys.pop(): values}
    groups: dict[Any, Any] = collections.defaultdict(list)
    for value in values:
        groups[key_of(value)].append(value)
    return groups


def _holds(kind: pa.DataType, cls: type) -> bool:
    if cls.__name__ == "NaTType" or (kinds.is_list(kind) and hasattr(cls, "_fields")):
        return False  # NaT is a datetime only by its class, and a named tuple would lose its names.
    for is_family, classes, exceptions in _HOLDS:
        if is_family(kind):
            return issubclass(cls, classes) and not issubclass(cls, exceptions)
    return False


def _is_missing(value: Any, from_pandas: bool) -> bool:
    if isinstance(value, np.datetime64 | np.timedelta64):
        return bool(np.isnat(value))
    return from_pandas and sys.modules["pandas"].isna(value) is True


def _is_same(dtype: np.dtype[Any], kind: pa.DataType) -> bool:
    return dtype.kind in "biuf" and pa.from_numpy_dtype(dtype) == kind


def _test_of_values(kind: pa.DataType, cls: type) -> Callable[[Any], bool] | None:
    """Return a test for each value, if `kind` holds only some values of this class."""
    if types.is_floating(kind) and not (kind == pa.float64() and issubclass(cls, float)):
        rounded = np.dtype(f"f{kind.byte_width}").type
        exact = int if issubclass(cls, _INTEGERS) else float
        return lambda value: value != value or float(rounded(value)) == exact(value)
    if issubclass(cls, np.datetime64 | np.timedelta64):
        dtype = f"{np.dtype(cls).kind}8[{getattr(kind, 'unit', 'D')}]"
        is_naive = getattr(kind, "tz", None) is None
        return lambda value: bool(np.isnat(value) or (is_naive and value.dtype == dtype))
    if types.is_timestamp(kind):
        is_naive, is_fine = kind.tz is None, kind.unit == "ns"
        return lambda value: (
            (value.utcoffset() is None) == is_naive
            and (is_fine or not getattr(value, "nanosecond", 0))
        )
    if types.is_duration(kind) and kind.unit != "ns":
        return lambda value: not getattr(value, "nanoseconds", 0)
    if types.is_time(kind):
        return lambda value: value.tzinfo is None
    return None
