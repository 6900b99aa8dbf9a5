"""`shuffled.dask.shuffle` with keys that are not columns, and with a meta that is wrong."""

from tests.engines.support import count, need, note

need("dask", "dask.dataframe", "distributed")

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

from shuffled.dask import shuffle
from tests.engines.dask.test_shuffle import (
    ROWS,
    by_id,
    cut,
    numbers,
    objects_stay_objects,
    of_parts,
    partitions,
)

__all__ = ["objects_stay_objects"]

BIG = 2**60 + 1
MORNING = pd.Timestamp("2025-03-01 09:00:00.000001")


def places(ddf):
    return [part["id"].tolist() for part in partitions(ddf)]


@pytest.mark.parametrize(
    ("on", "columns"),
    [
        (lambda ddf: ddf["key"], "key"),
        (lambda ddf: (ddf["id"] % 5).rename("key"), "fifth"),
        (lambda ddf: ddf.index, "label"),
        (lambda ddf: ddf[["key", "id"]] % 5, ["key fifth", "fifth"]),
    ],
    ids=["column", "computed", "index", "frame"],
)
def test_a_lazy_key_divides_the_rows_as_a_column_of_its_values_would(client, on, columns):
    frame = numbers().set_axis(pd.Index(list("abc") * (ROWS // 3), name="label"))
    result = shuffle(ddf := cut(frame), on(ddf), client=client)
    assert_frame_equal(by_id(result.compute()), frame)
    spelt_out = cut(frame.assign(**{"fifth": frame["id"] % 5, "key fifth": frame["key"] % 5}))
    assert places(result) == places(shuffle(spelt_out, columns, client=client))


def test_a_lazy_key_may_use_a_column_that_does_not_travel(client, tmp_path):
    frame = numbers().assign(wave=1j * np.arange(ROWS)).astype({"wave": object})
    ddf = dd.from_map(lambda part: note(tmp_path, part) and frame, range(2), meta=frame)
    key = ddf["wave"].map(abs, meta=("wave", float))
    assert sorted(shuffle(ddf, key, client=client)["id"].compute()) == sorted([*range(ROWS)] * 2)
    assert [count(tmp_path, part) for part in range(2)] == [1, 1]


def test_a_lazy_key_follows_the_columns_that_are_read_from_parquet(client, tmp_path):
    cut(numbers().assign(text="x" * 100)).to_parquet(tmp_path)
    ddf = dd.read_parquet(tmp_path)
    parts = places(shuffle(ddf, ddf["key"] + 0, client=client, npartitions=4)[["id"]])
    assert parts == places(shuffle(ddf, "key", client=client, npartitions=4))


def test_a_key_with_other_rows_is_refused(client):
    ddf = cut(numbers())
    with pytest.raises(ValueError, match="on has other rows"):
        shuffle(ddf, ddf["key"].map_partitions(lambda part: part[::-1]), client=client).compute()


@pytest.mark.parametrize("on", ["key", "label", None])
def test_ignore_index_numbers_the_rows_of_each_partition(client, on):
    index = pd.MultiIndex.from_arrays([numbers()["key"], ["x"] * ROWS], names=["label", None])
    ddf = cut(numbers().set_axis(index))
    result = shuffle(ddf, on or ddf["key"], client=client, npartitions=30, ignore_index=True)
    parts = partitions(result)
    assert all(part.index.identical(pd.RangeIndex(len(part))) for part in parts)
    assert_frame_equal(by_id(pd.concat(parts)).reset_index(drop=True), numbers())
    assert list(result.reset_index().columns) == ["index", "id", "key"]
    assert places(result) == places(shuffle(ddf, "key", client=client, npartitions=30))


def test_an_index_that_is_ignored_needs_no_arrow_type(client):
    ddf = cut(numbers().set_axis(pd.Index(1j * np.arange(ROWS))))
    assert len(shuffle(ddf, "key", client=client, ignore_index=True).compute()) == ROWS


@pytest.mark.parametrize(
    ("guess", "values"),
    [
        ("int64", pd.Series([1.5, None])),
        ("int64", pd.Series([BIG, None], dtype="Int64")),
        ("float64", pd.Series([BIG, 1])),
        ("Float64", pd.Series([BIG, 1])),
        ("Int64", pd.Series([1.5, 2])),
        ("Int8", pd.Series([1, 300])),
        ("Float32", pd.Series([0.1, 16_777_217.0])),
        ("float32[pyarrow]", pd.Series([0.1, 1])),
        ("bool[pyarrow]", pd.Series([0, 5])),
        ("boolean", pd.Series([0, 1])),
        ("int64[pyarrow]", pd.Series(["007", "8"])),
        ("string", pd.Series([1, 2])),
        ("string", pd.Series([b"a", b"b"])),
        ("datetime64[ns, UTC]", pd.Series([MORNING] * 2)),
        ("datetime64[s, UTC]", pd.Series([MORNING.tz_localize("Asia/Tokyo")] * 2)),
        ("datetime64[ns, UTC]", pd.Series([1, 2])),
        ("date32[pyarrow]", pd.Series([MORNING] * 2)),
        ("period[M]", pd.Series(pd.period_range("2025-03-01", periods=2, freq="D"))),
        ("interval[int64, right]", pd.Series(pd.interval_range(0, 2, closed="left"))),
        (pd.CategoricalDtype([0, 1]), pd.Series([False, True])),
        (pd.CategoricalDtype([str(MORNING)]), pd.Series([MORNING] * 2, dtype="category")),
        (pd.ArrowDtype(pa.list_(pa.bool_())), pd.Series([[BIG, None], [2]])),
        (pd.ArrowDtype(pa.struct({"a": pa.int64()})), pd.Series([{"a": 1, "b": 2}] * 2)),
    ],
    ids=lambda value: str(getattr(value, "dtype", value)),
)
@pytest.mark.parametrize("place", ["column", "index"])
def test_a_wrong_meta_changes_no_value(client, guess, values, place):
    def frame_of(column):
        frame = pd.DataFrame({"id": np.arange(len(column)), "value": column})
        return frame.set_index("value") if place == "index" else frame

    def shown(frame):
        column = by_id(frame).reset_index()["value"].dropna()
        return [repr(each.tolist() if type(each) is np.ndarray else each) for each in column]

    with dask.config.set(scheduler="sync"):
        ddf = of_parts(frame_of(values)).map_partitions(
            lambda part: part, meta=frame_of(pd.Series(dtype=guess)), enforce_metadata=False
        )
        result = shuffle(ddf, "id", client=client, npartitions=5).compute()
    assert shown(result) == shown(frame_of(values))
