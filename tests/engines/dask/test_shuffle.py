"""`shuffled.dask.shuffle`, beside Dask's own."""

from tests.engines.support import count, need, note, sample

need("dask", "dask.dataframe", "distributed")

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import shuffled
from shuffled.dask import shuffle
from tests.support import eventually

ROWS = 120


@pytest.fixture(autouse=True)
def objects_stay_objects():
    with dask.config.set({"dataframe.convert-string": False}):
        yield


def of_parts(*parts, meta=None):
    meta = parts[0].iloc[:0] if meta is None else meta
    return dd.from_map(lambda number: parts[number], range(len(parts)), meta=meta)


def cut(frame):
    """Uneven partitions, of which the first and one more are empty."""
    return of_parts(*(frame.iloc[a:b] for a, b in [(0, 0), (0, 4), (4, 4), (4, 90), (90, None)]))


def partitions(ddf):
    return dask.compute(*ddf.to_delayed())


def by_id(frame):
    return frame.sort_values("id")


def numbers(rows=ROWS):
    return pd.DataFrame({"id": np.arange(rows), "key": np.arange(rows) % 11})


def every_dtype():
    ids = np.arange(ROWS)
    gaps = pd.Series(ids).where(ids % 7 != 3)
    words = pd.Series([None if i % 7 == 3 else f"wört {i % 5}" for i in ids], dtype=object)
    hours = pd.Series(pd.date_range("2024-03-30", periods=ROWS, freq="h")).where(gaps.notna())
    columns = {
        "id": ids,
        "skewed": np.where(ids % 20, 1, ids),
        **{kind: ids.astype(kind) for kind in ("bool", "int8", "uint64", "float16")},
        **{kind: gaps.astype(kind) for kind in ("float32", "Int16", "UInt64", "Float64")},
        "boolean": (gaps.astype("Int8") > 50),
        **{kind: words.astype(kind) for kind in ("object", "str", "string[python]", "category")},
        "string[pyarrow]": words.astype("string[pyarrow]"),
        "ordered": pd.Categorical.from_codes(ids % 3 - 1, ["low", "high", "unused"], ordered=True),
        "naive": hours.astype("datetime64[ns]"),
        "seconds": hours.astype("datetime64[s]"),
        "zoned": hours.dt.tz_localize("UTC").dt.tz_convert("Europe/Oslo"),
        "duration": hours - hours[0],
        "period": hours.dt.to_period("D"),
        "interval": pd.interval_range(0, ROWS),
        "lists": [[float(i)] * (i % 3) for i in ids],
        "dicts": [{"a": int(i), "b": "x"} if i % 2 else None for i in ids],
    }
    return pd.DataFrame(columns).set_axis(pd.Index(ids * 0.5, name="position"))


@pytest.mark.parametrize(
    "on", ["skewed", "float32", "object", "category", "zoned", ["bool", "str"], "position"], ids=str
)
def test_the_result_is_that_of_dasks_own_shuffle_with_each_key_in_one_partition(client, on):
    ddf = cut(frame := every_dtype())
    parts = partitions(shuffle(ddf, on, client=client, npartitions=4))
    assert_frame_equal(by_id(ours := pd.concat(parts)), frame)
    if on == "skewed":
        theirs = by_id(ddf.shuffle(on, npartitions=4, shuffle_method="p2p").compute())
        assert_frame_equal(
            by_id(ours), theirs.astype(frame.dtypes.to_dict()).fillna({"object": None})
        )
    groups = [part.groupby(on, dropna=False, observed=True).ngroups for part in (ours, *parts)]
    assert groups[0] == sum(groups[1:])
    assert max(groups[1:]) < groups[0]
    assert all(part["id"].is_monotonic_increasing for part in parts)
    assert all(part.dtypes.equals(frame.dtypes) for part in parts)


def test_arrow_dtypes_and_binned_values_are_kept(client):
    frame = sample().to_pandas(types_mapper=pd.ArrowDtype)
    frame["fixed"] = pd.array([b"ab"] * ROWS, pd.ArrowDtype(pa.binary(2)))
    frame["bin"] = pd.cut(np.arange(ROWS), [10, 50, 100, 500, 900])
    assert_frame_equal(by_id(shuffle(cut(frame), "key", client=client).compute()), frame)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(500, 500 + ROWS),
        pd.Index([f"row {i % 9}" for i in range(ROWS)], name="key"),
        pd.date_range("2024-01-01", periods=ROWS, tz="Asia/Tokyo", name="when")._with_freq(None),
        pd.CategoricalIndex(["b", "a"] * (ROWS // 2)),
        pd.MultiIndex.from_product([range(ROWS // 2), list("xy")], names=["n", None]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_the_index_is_kept(client, index):
    frame = numbers().set_axis(index)
    assert_frame_equal(by_id(shuffle(cut(frame), "key", client=client).compute()), frame)


def test_labels_that_are_not_text_are_kept(client):
    frame = numbers().assign(other=1.5).set_axis(["id", 0, "0"], axis=1).rename_axis(columns="c")
    assert_frame_equal(by_id(shuffle(cut(frame), 0, client=client).compute()), frame)


@pytest.mark.parametrize("rows", [0, 3])
def test_partitions_without_rows_have_all_columns_and_dtypes(client, rows):
    frame = every_dtype().iloc[:rows]
    parts = partitions(shuffle(of_parts(frame), "id", client=client, npartitions=8))
    assert (len(parts), sum(map(len, parts))) == (8, rows)
    assert all(part.dtypes.equals(frame.dtypes) for part in parts)


def test_partitions_that_differ_from_the_meta_lose_no_value(client):
    parts = [
        pd.DataFrame({"id": [0, 1], "n": [1, 2], "x": [0.5, 1.5], "c": pd.Categorical(["a", "b"])}),
        pd.DataFrame({"n": [2.5, None], "id": [2, 3], "x": None, "c": pd.Categorical(["z", "a"])}),
    ]
    result = by_id(shuffle(of_parts(*parts), "id", client=client, npartitions=1).compute())
    expected = {"id": range(4), "n": [1, 2, 2.5, None], "x": [0.5, 1.5, None, None]}
    assert_frame_equal(result[["id", "n", "x"]].reset_index(drop=True), pd.DataFrame(expected))
    assert list(result["c"]) == ["a", "b", "z", "a"]


def test_partitions_that_cannot_be_joined_are_an_error_that_names_the_column(client):
    ddf = of_parts(numbers(), numbers().assign(key="text"))
    with pytest.raises(shuffled.SchemaError, match="'key'"):
        shuffle(ddf, "id", client=client).compute()
    eventually(lambda: not client.list(), 30)


def test_both_sides_of_a_join_meet_in_the_same_partition(client):
    left = numbers().astype({"key": "int8"})
    right = pd.DataFrame({"other": [*np.arange(0.0, 9.0), None], "name": list("abcdefghij")})
    options = {"client": client, "npartitions": 5}
    sides = shuffle(cut(left), "key", **options), shuffle(cut(right), "other", **options)
    joined = dd.map_partitions(
        pd.merge, *sides, left_on="key", right_on="other", align_dataframes=False
    )
    expected = left.merge(right, left_on="key", right_on="other")
    assert_frame_equal(by_id(joined.compute()).reset_index(drop=True), expected)


def test_dask_does_not_take_the_partitions_for_those_of_its_own_hash(client):
    ours = shuffle(cut(numbers()), "key", client=client)
    theirs = cut(numbers(11).rename(columns={"id": "other"})).shuffle("key")
    assert len(ours.merge(theirs, on="key", broadcast=False).compute()) == ROWS


def test_it_is_lazy_and_each_computation_reads_the_input_anew_and_frees_its_data(client, tmp_path):
    def load(number):
        return numbers().assign(run=note(tmp_path, number))

    result = shuffle(dd.from_map(load, range(3), meta=load("meta")), "key", client=client)
    assert (client.list(), count(tmp_path, 0)) == ([], 0)
    for run in (1, 2):
        assert list(result.compute()["run"]) == [run] * 3 * ROWS
        eventually(lambda: not client.list(), 30)
    assert [len(result.compute()) for _ in range(4)] == [3 * ROWS] * 4  # with no pause between


def test_some_partitions_can_be_computed_now_and_the_others_later(client):
    result = shuffle(cut(numbers()), "key", client=client, npartitions=4)
    distributed.wait(first := result.partitions[:2].persist())
    eventually(lambda: not client.list(), 30)
    last = result.partitions[3].compute()
    assert_frame_equal(result.tail(2), last.tail(2))
    parts = [first.compute(), result.partitions[2].compute(), last]
    assert_frame_equal(by_id(pd.concat(parts)), numbers())


def test_only_the_columns_that_are_used_travel(client):
    frame = numbers().assign(no_arrow_type=[object()] * ROWS)
    result = shuffle(cut(frame), "key", client=client)
    assert sorted(result["id"].compute()) == list(range(ROWS))
    with pytest.raises(TypeError, match="column 'no_arrow_type'"):
        result.compute()


def test_it_follows_and_feeds_other_shuffles_and_persisted_frames(client):
    ddf = dd.from_pandas(numbers(), npartitions=4).persist().shuffle("id", shuffle_method="p2p")
    twice = shuffle(
        shuffle(ddf, "key", client=client, npartitions=1), "id", client=client, npartitions=3
    )
    result, total = dask.compute(twice.set_index("id"), ddf["id"].sum())
    assert_frame_equal(result, numbers().set_index("id"))
    assert total == sum(range(ROWS))


def test_an_input_that_something_else_uses_too_is_computed_once(client, tmp_path):
    ddf = dd.from_map(
        lambda part: numbers().assign(run=note(tmp_path, part)),
        range(3),
        meta=numbers().assign(run=0),
    )
    first, second = (shuffle(ddf, on, client=client) for on in ("id", "key"))
    assert [list(each["run"]) for each in dask.compute(first, second, ddf)] == [[1] * 3 * ROWS] * 3


def test_it_takes_frames_of_futures_and_of_other_graphs(client, dask_client):
    scattered = dask_client.scatter([numbers()[:50], numbers()[50:]])
    graph = (
        dd.from_pandas(numbers(), npartitions=2)
        .shuffle("id", npartitions=1, force=True)
        .to_delayed()
    )
    for parts in (scattered, graph):
        result = shuffle(dd.from_delayed(parts, meta=numbers()), "key", client=client)
        assert_frame_equal(by_id(result.compute()), numbers())


def test_a_task_may_change_its_partition_in_place(client):
    def change(part):
        for column in range(part.shape[1]):
            part.iloc[0, column] = part.iloc[1, column]
        return part

    frame = every_dtype().drop(columns=["lists", "dicts"])
    result = shuffle(cut(frame), "id", client=client, npartitions=1)
    result = result.map_partitions(change, meta=frame, enforce_metadata=False).compute()
    assert_frame_equal(result[:1].set_axis([0.5]), frame[1:2].set_axis([0.5]))


@pytest.mark.parametrize("scheduler", ["sync", "threads", "processes"])
def test_it_needs_no_dask_cluster(client, scheduler):
    result = shuffle(cut(numbers()), "key", client=client)
    assert_frame_equal(by_id(result.compute(scheduler=scheduler)), numbers())
    eventually(lambda: not client.list(), 30)


class Priced(pd.DataFrame):
    @property
    def _constructor(self):
        return Priced


def test_partitions_keep_their_class_their_attrs_and_the_keys_of_their_dicts(client):
    dicts = [{"a": 1}, {"a": 2}, {"a": 3}, {"b": "x"}]
    frame = Priced(numbers(4).assign(dicts=dicts))
    frame.attrs["currency"] = "EUR"
    result = shuffle(of_parts(frame[:2], frame[2:]), "key", client=client, npartitions=1)
    [part] = dask.compute(*result.to_delayed(), scheduler="sync")
    assert (type(part), part.attrs, part["dicts"].tolist()) == (Priced, frame.attrs, dicts)


def test_wrong_arguments_are_refused_before_anything_runs(client, dask_client):
    ddf = cut(numbers())
    for error, text, frame, on, options in [
        (ValueError, "no column 'nope'", ddf, "nope", {}),
        (ValueError, "at least one", ddf, [], {}),
        (TypeError, "labels of columns", ddf, [ddf["key"]], {}),
        (TypeError, "labels of columns", ddf, numbers()["key"], {}),
        (TypeError, "row by row", ddf, cut(numbers(99))["key"], {}),
        (TypeError, "complex128", ddf, ddf["key"] * 1j, {}),
        (ValueError, "npartitions", ddf, "key", {"npartitions": 0}),
        (ValueError, "replicas", ddf, "key", {"replicas": 0}),
        (ValueError, "timeout", ddf, "key", {"timeout": -1}),
        (TypeError, "shuffled.connect", ddf, "key", {"client": dask_client}),
        (TypeError, "Dask DataFrame", numbers(), "key", {}),
        (TypeError, "column 'z', of dtype complex128", ddf.assign(z=1j), "key", {}),
    ]:
        with pytest.raises(error, match=text):
            shuffle(frame, on, **{"client": client, **options})
    assert client.list() == []
