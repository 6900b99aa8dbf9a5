"""Whatever is written comes back equal, or is refused with the column's name."""

import contextlib
import datetime as dt
import itertools
import random
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from shuffled import SchemaError
from tests.rows.support import through

SEEDS = range(3)
NOON = dt.datetime(2025, 3, 30, 12, 0, 1)
ZONED = NOON.replace(tzinfo=dt.UTC)
TEXTS = ["", "a\0b", "7", "longer than a view holds inline é"]
BYTES = [b"", b"\xff\0", b"longer than a view holds inline"]
MIDNIGHTS = [dt.datetime(1, 1, 1), dt.datetime(2025, 3, 30)]
SPANS = [dt.timedelta(0), dt.timedelta(-3, 5)]
DECIMALS = [Decimal("0.10"), Decimal(-7)]

# The values of each type, with those at the ends of what other types hold.
ARROW = [
    (pa.null(), []),
    (pa.bool_(), [False, True]),
    (pa.int8(), [-128, 0, 5]),
    (pa.uint16(), [1, 65535]),
    (pa.int32(), [2**24 + 1, -1]),
    (pa.int64(), [2**53 + 1, -(2**63), 1]),
    (pa.uint64(), [2**64 - 1, 0]),
    (pa.float16(), [np.float16(0.5), np.float16(2048)]),
    (pa.float32(), [0.5, 2.0**100, float("nan")]),
    (pa.float64(), [0.1, -0.0, float("inf"), float("nan")]),
    (pa.decimal128(5, 2), DECIMALS),
    (pa.decimal128(38, 0), [Decimal(10**37)]),
    (pa.decimal256(50, 40), [Decimal("1e-40")]),
    *((kind, TEXTS) for kind in (pa.string(), pa.large_string(), pa.string_view())),
    *((kind, BYTES) for kind in (pa.binary(), pa.large_binary(), pa.binary_view())),
    (pa.binary(2), [b"\0\0", b"ab"]),
    *((kind, [each.date() for each in MIDNIGHTS]) for kind in (pa.date32(), pa.date64())),
    (pa.timestamp("s"), [NOON, *MIDNIGHTS]),
    (pa.timestamp("ns"), [pd.Timestamp(1), NOON]),
    *((pa.timestamp("us", zone), [ZONED]) for zone in ("UTC", "Europe/Paris")),
    (pa.time32("s"), [NOON.time()]),
    (pa.time64("us"), [dt.time(0, 0, 0, 1)]),
    (pa.duration("s"), [*SPANS, dt.timedelta(10**6)]),
    (pa.duration("ns"), [pd.Timedelta(1), *SPANS]),
    (pa.month_day_nano_interval(), [pa.MonthDayNano([1, -2, 3])]),
    (pa.dictionary(pa.int8(), pa.string()), TEXTS),
    (pa.dictionary(pa.int32(), pa.string(), ordered=True), TEXTS),
    (pa.dictionary(pa.uint8(), pa.int64()), [1, 2**53 + 1]),
    (pa.dictionary(pa.int16(), pa.float64()), [0.0, 0.1, float("nan")]),
]
ARROW_NESTING = [
    (pa.list_, lambda draw, rng: [draw() for _ in range(rng.randrange(3))]),
    (pa.large_list, lambda draw, rng: [draw() for _ in range(rng.randrange(3))]),
    (pa.list_view, lambda draw, rng: [draw() for _ in range(rng.randrange(3))]),
    (lambda kind: pa.list_(kind, 2), lambda draw, _: [draw(), draw()]),
    (lambda kind: pa.struct({"a": kind, "b": pa.int8()}), lambda draw, _: {"a": draw(), "b": 1}),
    (lambda kind: pa.struct({"b": pa.int8(), "a": kind}), lambda draw, _: {"a": draw(), "b": 2}),
    (lambda kind: pa.map_(pa.string(), kind), lambda draw, _: [("key", draw())]),
]

POLARS = [
    (pl.Null, []),
    (pl.Boolean, [False, True]),
    (pl.Int8, [-128, 5]),
    (pl.Int64, [2**53 + 1]),
    (pl.UInt64, [2**64 - 1]),
    (pl.Float32, [0.5, float("nan")]),
    (pl.Float64, [0.1, float("inf")]),
    (pl.Decimal(5, 2), DECIMALS),
    (pl.String, TEXTS),
    (pl.Binary, BYTES),
    (pl.Date, [NOON.date()]),
    (pl.Time, [NOON.time()]),
    (pl.Datetime("ms"), [NOON]),
    (pl.Datetime("ns", "UTC"), [ZONED]),
    (pl.Duration("us"), SPANS),
    (pl.Categorical, TEXTS),
    (pl.Enum(TEXTS), TEXTS),
]
POLARS_NESTING = [
    lambda column: pl.concat_list(pl.struct(column)),
    lambda column: pl.struct(column.alias("a"), pl.lit("text").alias("b")),
    lambda column: pl.when(pl.int_range(pl.len()) != 1).then(pl.struct(column)),
    lambda column: pl.concat_arr(pl.struct(column), pl.struct(column)),
    lambda column: column.implode().over(pl.int_range(pl.len()) // 2),
]

PANDAS = [
    *((dtype, [False, True]) for dtype in ("bool", "boolean", "bool[pyarrow]")),
    *((dtype, [-128, 5]) for dtype in ("int8", "Int8", "float32", "Float32")),
    *((dtype, [2**53 + 1, 0]) for dtype in ("int64", "Int64", "UInt64", "int64[pyarrow]")),
    *((dtype, [0.1, float("inf")]) for dtype in ("float64", "Float64", "double[pyarrow]")),
    *((dtype, TEXTS) for dtype in (object, "string", "string[pyarrow]", "category")),
    (pd.CategoricalDtype(TEXTS, ordered=True), TEXTS),
    (pd.CategoricalDtype([3, 1]), [1, 3]),
    *((f"datetime64[{unit}]", [NOON]) for unit in ("s", "ns")),
    *((f"datetime64[us, {zone}]", [ZONED]) for zone in ("UTC", "Europe/Paris")),
    *((f"timedelta64[{unit}]", SPANS) for unit in ("s", "ns")),
    *((f"period[{unit}]", [pd.Period(NOON, unit)]) for unit in "DM"),
    *((f"interval[float64, {side}]", [pd.Interval(0.0, 1.5, side)]) for side in ("left", "right")),
    ("complex128", [1j]),
    ("Sparse[int]", [0, 1]),
]

OBJECTS = [
    *(True, np.False_, 1, 2**53 + 1, 2**64, np.int8(-1), np.uint64(2**63), 0.1, np.float32(0.5)),
    *(np.float16(3), 2049, Decimal("0.1"), 1j, "7", b"7", NOON, ZONED, NOON.date(), NOON.time()),
    *(ZONED.timetz(), pd.Timestamp(1), pd.Timestamp(NOON), pd.Timedelta(1), dt.timedelta.max),
    *(SPANS[1], np.datetime64(1, "ns"), np.timedelta64(1, "s"), pd.Period(NOON, "D"), {1}),
]


def meaning(value):
    """What must stay. Numbers of any class are equal if their values are."""
    if isinstance(value, dict):
        return {key: meaning(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [meaning(item) for item in value]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return pd.Series([value])[0]
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool) or value != value:
        return ("not a number", str(value))
    return value


@contextlib.contextmanager
def or_refused():
    try:
        yield
    except (TypeError, SchemaError) as error:
        if "column 'v'" not in str(error):
            raise


def arrow_table(rng, leaf, nesting):
    def nest(kind, draw, level):
        kind_of, value_of = level
        return kind_of(kind), lambda: value_of(draw, rng) if rng.random() < 0.8 else None

    kind, draw = leaf[0], lambda: rng.choice([*leaf[1], None])
    for level in nesting:
        kind, draw = nest(kind, draw, level)
    return pa.table({"v": pa.array([draw() for _ in range(6)], kind)}).slice(1)


def values_of(*tables):
    return meaning([value for table in tables for value in table["v"].to_pylist()])


@pytest.mark.parametrize("seed", SEEDS)
def test_every_arrow_type_comes_back_equal(seed):
    rng = random.Random(seed)
    for leaf, depth in itertools.product(ARROW, range(3)):
        table = arrow_table(rng, leaf, rng.choices(ARROW_NESTING, k=depth))
        result = through(table, [table.slice(0, 2), table.slice(2)])
        result.validate(full=True)
        assert values_of(result) == values_of(table, table), table.schema


@pytest.mark.parametrize("seed", SEEDS)
def test_any_two_arrow_types_are_joined_without_a_change_or_refused(seed):
    rng = random.Random(seed)
    for number, leaf in enumerate(ARROW):
        for other in (*ARROW[max(number - 3, 0) : number + 1], *rng.sample(ARROW, 3)):
            nesting = rng.choices(ARROW_NESTING, k=rng.randrange(3))
            similar = [
                each if rng.random() < 0.6 else rng.choice(ARROW_NESTING) for each in nesting
            ]
            tables = [arrow_table(rng, leaf, nesting), arrow_table(rng, other, similar)]
            rng.shuffle(tables)
            with or_refused():
                result = through(*tables) if rng.random() < 0.5 else through(tables)
                result.validate(full=True)
                assert values_of(result) == values_of(*tables), [each.schema for each in tables]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_declared_type_changes_no_number(seed):
    rng = random.Random(seed)
    numbers = [
        leaf for leaf in ARROW if pa.types.is_integer(leaf[0]) or pa.types.is_decimal(leaf[0])
    ]
    floats = [leaf for leaf in ARROW if pa.types.is_floating(leaf[0])]
    for pair in itertools.product(numbers, numbers + floats):
        nesting = rng.choices(ARROW_NESTING, k=rng.randrange(2))
        source, target = rng.sample(pair, 2)
        table, declared = (arrow_table(rng, leaf, nesting) for leaf in (source, target))
        with or_refused():
            result = through(table, schema=declared.schema)
            if getattr(source[0], "scale", 0) and pa.types.is_floating(target[0]):
                result = result.cast(table.schema)  # no float is 0.10, but it must round to that
            assert values_of(result) == values_of(table), (table.schema, declared.schema)


def polars_frame(rng, leaf, nesting):
    frame = pl.DataFrame({"v": pl.Series(rng.choices([*leaf[1], None], k=5), dtype=leaf[0])})
    for level in nesting:
        frame = frame.select(level(pl.col("v")).alias("v"))
    return frame[1:]


@pytest.mark.parametrize("seed", SEEDS)
def test_polars_columns_come_back_equal_and_are_joined_or_refused(seed):
    rng = random.Random(seed)
    for leaf, depth in itertools.product(POLARS, range(3)):
        nesting = rng.choices(POLARS_NESTING, k=depth)
        frame, other = (polars_frame(rng, each, nesting) for each in (leaf, rng.choice(POLARS)))
        result = pl.DataFrame(through(frame[:1], frame[1:]))
        assert result.schema == frame.schema
        assert meaning(result.to_dicts()) == meaning(frame.to_dicts()), frame.schema
        with or_refused():
            result = pl.DataFrame(through(frame, other))
            assert meaning(result.to_dicts()) == meaning(frame.to_dicts() + other.to_dicts())


def pandas_frame(rng, dtype, values):
    column = pd.Series(rng.choices(values, k=3), dtype=dtype)
    may_be_missing = not isinstance(column.dtype, np.dtype) or column.dtype.kind in "fmMO"
    return pd.DataFrame({"v": column.reindex([0, 9, 2]) if may_be_missing else column})


def cells_of(*frames):
    cells = [cell for frame in frames for cell in frame["v"].array]
    return meaning([None if pd.isna(cell) else cell for cell in cells])


@pytest.mark.parametrize("seed", SEEDS)
def test_pandas_columns_come_back_equal_and_are_joined_or_refused(seed):
    rng = random.Random(seed)
    for number, (dtype, values) in enumerate(PANDAS):
        frame = pandas_frame(rng, dtype, values)
        if dtype not in ("complex128", "Sparse[int]"):
            assert cells_of(through(frame, frame).to_pandas()) == cells_of(frame, frame)
        for other in (PANDAS[number - 1], *rng.sample(PANDAS, 2)):
            frames = rng.sample([frame, pandas_frame(rng, *other)], 2)
            with or_refused():
                result = through(*frames).to_pandas()
                assert cells_of(result) == cells_of(*frames), [each.dtypes for each in frames]


@pytest.mark.parametrize("as_batch", [dict, lambda columns: pd.DataFrame(columns, dtype=object)])
def test_any_two_python_objects_come_back_equal_or_are_refused(as_batch):
    rng = random.Random(0)
    for pair in itertools.product(OBJECTS, repeat=2):
        wrap = rng.choice([lambda item: item, lambda item: [item], lambda item: {"k": item}])
        values = [*map(wrap, pair), None]
        with or_refused():
            assert values_of(through(as_batch({"v": values}))) == meaning(values), values
