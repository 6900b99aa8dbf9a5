"""A value comes back with its meaning, or the write is refused with the column's name."""

import collections
import datetime as dt
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from shuffled import LimitError, SchemaError
from shuffled.rows.stored.values import write_value
from tests.rows.support import through

DAY, EVENING = dt.date(2025, 3, 1), dt.datetime(2025, 3, 2, 18, 45)
ZONED = EVENING.replace(tzinfo=dt.timezone(dt.timedelta(hours=2)))
Point = collections.namedtuple("Point", "x y")


def objects(values):
    return pd.Series(values, dtype=object)


ROUTES = {
    "pandas": lambda values: pd.DataFrame({"v": objects(values)}),
    "index": lambda values: pd.DataFrame(
        {"n": 0}, pd.Index(objects(values), object, name="v", tupleize_cols=False)
    ),
    "in lists": lambda values: pd.DataFrame({"v": [[value] for value in values]}),
    "in dicts": lambda values: pd.DataFrame({"v": [{"k": value} for value in values]}),
    "list": lambda values: {"v": values},
    "array": lambda values: {"v": objects(values).to_numpy(), "n": [0] * len(values)},
}


@pytest.mark.parametrize("route", ROUTES)
def test_objects_that_arrow_would_change_are_refused(route):
    for values in [
        [DAY, EVENING],
        [DAY, 5],
        [EVENING, 5],
        [EVENING, ZONED],
        [ZONED, EVENING],
        [dt.timedelta(1), 5],
        [dt.time(1, tzinfo=dt.UTC)],
        [pd.DateOffset(years=1, day=3)],
        [b"\xff", "text"],
        ["text", b"bytes"],
        [uuid.UUID(int=1), bytes(16)],
        [1.5, True],
        [np.True_, 2],
        [np.array([2**53 + 1]), np.array([0.5])],
        [np.ma.array([1, 2], mask=[False, True])],
        [{b"key": 1}],
        [{"a", "b"}],
        [Point(1, 2)],
        [np.datetime64(1, "ns"), np.int8(1)],
        [np.array([1], "M8[s]"), np.array([1])],
        [7, "seven"],
        [2**64],
        ["\ud800"],
        [Decimal("Infinity")],
        [object()],
    ]:
        with pytest.raises(TypeError, match="column 'v'"):
            through(ROUTES[route](values))


@pytest.mark.parametrize("value", [pd.Timestamp(1), pd.Timedelta(1)])
def test_nanoseconds_among_objects_are_not_cut_off(value):
    with pytest.raises(TypeError, match=r"column 'v' has the Time.*000000001.* as \w+\[us\]"):
        through(pd.DataFrame({"v": objects([value])}))


@pytest.mark.parametrize("route", ROUTES)
def test_an_infinite_decimal_is_named(route):
    with pytest.raises(TypeError, match=r"column 'v' has Decimal\('-Infinity'\)"):
        through(ROUTES[route]([Decimal(1), Decimal("-Infinity")]))


def test_a_list_that_holds_itself_is_refused():
    (cycle := []).append(cycle)
    with pytest.raises(LimitError, match="column 'v' is nested more than"):
        through({"v": [cycle]})


def test_the_categories_of_a_column_are_checked_too():
    mixed = pd.Categorical.from_codes([0, 1], pd.Index([b"a", "b"], object))
    with pytest.raises(TypeError, match="column 'v' has the str 'b'"):
        through(pd.DataFrame({"v": mixed}))


@pytest.mark.parametrize("route", ["pandas", "index", "list", "array"])
def test_objects_that_one_type_holds_come_back_equal(route):
    for values in [
        [1, None, 2.5],
        [Decimal("1.5"), 2],
        [ZONED, EVENING.replace(tzinfo=dt.UTC)],
        [DAY, None],
        [pa.MonthDayNano([1, 2, 3])],
        ["a\0b", None],
        [[1], [], None],
        [{"a": [{"b": EVENING}]}, {"a": None}],
    ]:
        assert through(ROUTES[route](values))["v"].to_pylist() == values


def test_nan_is_a_missing_value_only_in_pandas():
    missing = objects(["a", np.nan, pd.NA, pd.NaT])
    assert through(pd.DataFrame({"v": missing}))["v"].to_pylist() == ["a", None, None, None]
    assert repr(through({"v": [np.nan, None]})["v"].to_pylist()) == "[nan, None]"
    with pytest.raises(TypeError, match="column 'v'"):
        through({"v": [EVENING, pd.NaT]})


@pytest.mark.parametrize(
    "column", [pl.Series(["red"], dtype=pl.Object), pl.Series([[1]], dtype=pl.List(pl.Int128))]
)
def test_polars_types_that_arrow_lacks_are_refused(column):
    frame = pl.DataFrame({"v": column})
    for data in (frame, [frame], {"v": column, "n": [0]}):
        with pytest.raises(TypeError, match="column 'v' is .* which Arrow does not have"):
            through(data)
    with pytest.raises(TypeError, match="column 'v'"):
        list(write_value({"table": frame}))


def test_polars_text_may_lie_in_lists_and_structs():
    text = "longer than a view holds inline"
    frame = pl.DataFrame(
        {"l": [[text], None], "s": [{"t": text}, None], "d": [[{"t": [text]}], []]}
    )
    assert through(frame).to_pylist() == frame.to_dicts()


def test_a_dict_of_lists_is_a_table():
    columns = {"tokens": [[1, 2, 3, 4], [5, 6]], "text": ("a", None), "x": np.ones((2, 1, 2))}
    assert through(columns, {"tokens": [], "text": [], "x": []}).to_pylist() == [
        {"tokens": [1, 2, 3, 4], "text": "a", "x": [[1, 1]]},
        {"tokens": [5, 6], "text": None, "x": [[1, 1]]},
    ]


def test_a_row_is_not_taken_for_a_dict_of_lists():
    for label in (1, "ab"):
        with pytest.raises(TypeError, match="column 'label' must be a list or an array"):
            through({"tokens": [1, 2], "label": label})
    with pytest.raises(ValueError, match="the same length"):
        through({"tokens": [1, 2], "label": [1]})


def test_lists_become_arrays_under_a_schema_of_dtypes():
    result = through({"v": [[1, 2], [3, 4]]}, schema={"v": "int16"})["v"]
    assert (result.dtype, result.tolist()) == (np.int16, [[1, 2], [3, 4]])
    for values, dtype in [
        ([[1], []], int),
        ([1, "a"], str),
        ([2**53 + 1, 0.5], float),
        ([None], int),
    ]:
        with pytest.raises(TypeError, match="column 'v'"):
            through({"v": values}, schema={"v": dtype})


def test_arrays_keep_their_values_under_an_arrow_schema():
    text = through({"v": np.array(["a\0b"])}, schema=pa.schema({"v": pa.string()}))
    assert text["v"].to_pylist() == ["a\0b"]
    dates = pa.schema({"v": pa.date32()})
    assert through({"v": np.array([DAY, "NaT"], "M8[D]")}, schema=dates)["v"][0].as_py() == DAY
    with pytest.raises(TypeError, match="column 'v'"):
        through({"v": np.array([2**40], "M8[D]")}, schema=dates)


@pytest.mark.parametrize(
    ("kind_of", "value_of"),
    [
        (lambda kind: kind, lambda size: size),
        (pa.list_, lambda size: [size, None]),
        (lambda kind: pa.list_(kind, 1), lambda size: [size]),
        (lambda kind: pa.map_(pa.string(), kind), lambda size: [("k", size)]),
        (lambda kind: pa.struct({"s": kind}), lambda size: {"s": size}),
    ],
)
def test_the_fields_of_a_struct_may_come_in_any_order(kind_of, value_of):
    fields = [("w", pa.int64()), ("h", pa.int8())]
    values = [None, value_of({"w": 1, "h": 2}), None, value_of({"w": 3, "h": None})]
    first, second = (
        pa.table({"v": pa.array(values, kind_of(pa.struct(each)))}).slice(1)
        for each in (fields, fields[::-1])
    )
    for result in (
        through(first, second),
        through([first, second]),
        through(first, second, schema=first.schema),
    ):
        assert result.schema == first.schema
        assert result["v"].to_pylist() == values[1:] * 2


def test_the_fields_of_a_structured_array_may_come_in_any_order():
    first = {"v": np.array([(1, 2)], [("w", "i4"), ("h", "i4")])}
    second = {"v": np.array([(4, 3)], [("h", "i4"), ("w", "i2")])}
    for result in (through(first, second), through(first, second, schema={"v": first["v"].dtype})):
        assert (result["v"]["w"].tolist(), result["v"]["h"].tolist()) == ([1, 3], [2, 4])


def test_structs_with_other_fields_are_refused():
    with pytest.raises(SchemaError, match="column 'v' is struct"):
        through(pa.table({"v": [{"w": 1, "h": 2}]}), pa.table({"v": [{"w": 1, "d": 2}]}))


def test_run_end_encoding_is_refused_by_name():
    runs = pa.RunEndEncodedArray.from_arrays([2], ["low"])
    with pytest.raises(TypeError, match="column 'v' cannot be stored"):
        through(pa.table({"v": runs}))


@pytest.mark.skipif(not hasattr(pa, "month_interval"), reason="this pyarrow cannot make them")
@pytest.mark.parametrize("name", ["month_interval", "day_time_interval"])
def test_intervals_are_kept_or_the_pyarrow_that_lacks_them_is_named(name, monkeypatch):
    kind = getattr(pa, name)()
    spans = pa.Array.from_buffers(kind, 2, [None, pa.py_buffer(bytes(range(16)))])
    table = pa.table({"v": pa.ListArray.from_arrays([0, 2], spans)})
    assert through(table).equals(table)
    monkeypatch.delattr(pa, "month_interval")
    with pytest.raises(SchemaError, match=f"column 'v' has the type {name}.* upgrade pyarrow"):
        through(table)


DIFFERING = [{"a": 2**53 + 1}, {"b": [{"x": "é"}, {}], "a": None}, None, {}, {"a": 0.5}]


@pytest.mark.parametrize("route", ["pandas", "list", "array"])
def test_dicts_do_not_gain_each_others_keys(route):
    for values in (DIFFERING, [[{"role": "user"}, {"role": "tool", "id": 1}], []]):
        table = through(ROUTES[route](values))
        assert table["v"].to_pylist() == table.to_pandas()["v"].tolist() == values
    of_numpy = [{"a": np.arange(2)}, {"b": np.float32(0.5)}]
    assert through(ROUTES[route](of_numpy))["v"].to_pylist() == [{"a": [0, 1]}, {"b": 0.5}]


def test_dicts_with_different_keys_leave_the_frame_alone_and_may_be_missing():
    frame = pd.DataFrame({"v": [{"a": 1}, {"b": pd.NA}, np.nan]})
    assert through(frame)["v"].to_pylist() == [{"a": 1}, {"b": None}, None]
    assert frame["v"][0] == {"a": 1}


@pytest.mark.parametrize("route", ROUTES)
def test_dicts_with_different_keys_are_refused_if_json_cannot_hold_them(route):
    for odd in (
        {"b": EVENING},
        {"b": b""},
        {1: 2},
        {"b": Point(1, 2)},
        {"b": np.zeros(1, "M8[s]")},
    ):
        with pytest.raises(TypeError, match="column 'v' has dicts with different keys"):
            through(ROUTES[route]([{"a": 1}, odd]))


def test_dicts_with_different_keys_join_those_that_are_alike():
    alike = [{"a": 1, "c": ["x"]}, None]
    for first, second in ((alike, DIFFERING), (DIFFERING, alike)):
        assert through({"v": first}, {"v": second})["v"].to_pylist() == first + second
        assert through([{"v": first}, {"v": second}])["v"].to_pylist() == first + second


@pytest.mark.parametrize("route", [name for name in ROUTES if not name.startswith("in ")])
def test_under_a_schema_dicts_with_different_keys_may_hold_what_json_cannot(route):
    schema = pa.schema({"v": pa.struct({"b": pa.binary(), "t": pa.date32()})})
    if "n" in (data := ROUTES[route]([{"b": b"x"}, {"t": DAY}])):
        schema = schema.append(pa.field("n", pa.int64()))
    rows = through(data, schema=schema)["v"].to_pylist()
    assert rows == [{"b": b"x", "t": None}, {"b": None, "t": DAY}]


def test_extension_types_that_differ_only_in_a_parameter_stay_apart():
    class Unit(pa.ExtensionType):
        def __init__(self, unit):
            self.unit = unit
            super().__init__(pa.int64(), "tests.unit")

        def __arrow_ext_serialize__(self):
            return self.unit.encode()

        @classmethod
        def __arrow_ext_deserialize__(cls, _, serialized):
            return cls(serialized.decode())

    pa.register_extension_type(Unit(""))
    try:
        for unit in ("metres", "feet"):
            table = pa.table({"v": Unit(unit).wrap_array(pa.array([1, 2]))})
            assert through(table).schema.field("v").type.unit == unit
    finally:
        pa.unregister_extension_type("tests.unit")


def test_a_schema_makes_structs_of_dicts_with_different_keys():
    schema = pa.schema({"v": pa.struct({"a": pa.int8(), "b": pa.string()})})
    table = through({"v": [{"b": "x"}, {"a": 1}]}, schema=schema)
    assert table["v"].to_pylist() == [{"a": None, "b": "x"}, {"a": 1, "b": None}]
