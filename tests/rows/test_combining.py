"""Columns whose types differ between maps, or from the declared type."""

from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from shuffled import SchemaError
from tests.rows.support import through

NESTINGS = [
    (lambda value: value, lambda kind: kind),
    (lambda value: [{"k": value}], lambda kind: pa.list_(pa.struct({"k": kind}))),
]


@pytest.mark.parametrize(("nest", "nest_type"), NESTINGS)
def test_decimals_of_two_scales_widen_unless_a_schema_keeps_them_readable_for_polars(
    nest, nest_type
):
    def table(text, scale):
        return pa.table({"v": pa.array([nest(Decimal(text))], nest_type(pa.decimal128(38, scale)))})

    tables = table("1.10", 2), table("1.12345", 5)
    assert through(*tables)["v"].type == nest_type(pa.decimal256(41, 5))
    result = through(*tables, schema=pa.schema({"v": nest_type(pa.decimal128(38, 5))}))
    assert pl.from_arrow(result)["v"].to_list() == [nest(Decimal("1.1")), nest(Decimal("1.12345"))]


@pytest.mark.parametrize(("nest", "nest_type"), NESTINGS)
def test_an_integer_becomes_a_declared_decimal_if_it_fits(nest, nest_type):
    schema = pa.schema({"v": nest_type(pa.decimal128(10, 2))})
    values = [nest(1), nest(None), nest(1 - 10**8)]
    assert through({"v": values}, schema=schema)["v"].to_pylist() == values
    with pytest.raises(SchemaError, match=r"column 'v' cannot go from .*int64"):
        through({"v": [nest(10**8)]}, schema=schema)


@pytest.mark.parametrize("missing", [None, float("nan")])
@pytest.mark.parametrize("place", range(3))
def test_pandas_does_not_round_integers_that_nulls_have_joined(missing, place):
    frames = [pd.DataFrame({"v": [2**62 + 1], "n": [1]})] * 2
    frames.insert(place, pd.DataFrame({"v": [missing], "n": [1]}))
    result = through(*frames).to_pandas()
    assert list(map(str, result.dtypes)) == ["Int64", "int64"]
    assert result["v"].dropna().tolist() == [2**62 + 1] * 2


def test_a_conflict_names_the_argument_that_resolves_it():
    times = [pd.to_datetime(["2024-01-01"]).tz_localize(zone) for zone in ("CET", "Asia/Tokyo")]
    for columns, kind in [
        (times, pa.timestamp("us", "UTC")),
        ([[{"a": 1}], [{"b": 2}]], pa.struct({"a": pa.int64(), "b": pa.int64()})),
    ]:
        frames = [pd.DataFrame({"v": each}) for each in columns]
        with pytest.raises(SchemaError, match=r"column 'v' is .* schema="):
            through(*frames)
        assert through(*frames, schema=pa.schema({"v": kind}))["v"].null_count == 0
