"""`to_dataset` and `from_dataset` of `shuffled.dask`, with what they share with all engines."""

from tests.engines.support import need, run_example, run_page, sample, trainer, whole, write_arrays

need("dask", "dask.dataframe", "distributed")

import dask.dataframe as dd
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import shuffled
from shuffled.dask import from_dataset, to_dataset
from tests.engines.dask.test_shuffle import (
    cut,
    every_dtype,
    numbers,
    objects_stay_objects,
    of_parts,
)

__all__ = ["objects_stay_objects"]


def test_a_frame_with_empty_partitions_goes_there_and_back(client):
    frame = every_dtype().drop(columns=["lists", "dicts"])
    with trainer(client, "d") as waiting:
        dataset = to_dataset(cut(frame), client, "d")
    assert (waiting.result(), [size.rows for size in dataset.sizes()]) == (1, [0, 4, 0, 86, 30])
    assert client.stats()["bytes_sent"] == 0
    back = from_dataset(dataset)
    texts = dict.fromkeys(["object", "str", "string[python]"], "string[pyarrow]")
    assert_frame_equal(back.compute(), frame.astype(texts))
    assert list(map(str, back.dtypes)) == list(map(str, frame.astype(texts).dtypes))


def test_nested_columns_come_back_as_they_are_and_not_as_text(client):
    frame = sample().to_pandas(types_mapper=pd.ArrowDtype)
    dataset = to_dataset(cut(frame), client, "d")
    assert whole(dataset).equals(sample())
    back = pa.Table.from_pandas(from_dataset(dataset).compute(), preserve_index=False)
    assert back.to_pylist() == sample().to_pylist()


def test_integers_and_booleans_with_nulls_keep_their_values_and_one_dtype(client):
    rows = {"i": [2**60 + 1, 5, None, 2**60 + 3], "b": [True, False, None, True]}
    dataset = client.dataset("d", shards=2)
    for shard in range(2):
        dataset.write(shard, pa.table(rows).slice(2 * shard, 2))
    frame = from_dataset(dataset)
    assert list(map(str, frame.dtypes)) == ["Int64", "boolean"]
    computed = frame.compute(scheduler="sync")
    assert pa.Table.from_pandas(computed, preserve_index=False).to_pydict() == rows


def test_arrays_that_a_trainer_wrote_become_a_frame(client):
    dataset, rows = write_arrays(client)
    frame = from_dataset(dataset).compute()
    assert list(zip(frame["id"], frame["logits"], strict=True)) == rows


def test_tensors_that_a_trainer_wrote_become_a_frame(client):
    torch = pytest.importorskip("torch")
    dataset = client.dataset("d", shards=1)
    dataset.write(0, {"id": torch.arange(2), "x": torch.tensor([[0.5], [3]], dtype=torch.bfloat16)})
    frame = from_dataset(dataset).compute(scheduler="sync")
    assert frame.to_dict("list") == {"id": [0, 1], "x": [[0.5], [3.0]]}


def test_a_job_that_fails_tells_the_trainers_why_and_can_be_run_again(client):
    failing = dd.from_map(
        lambda part: numbers().assign(x=1 // part), [1, 0], meta=numbers().assign(x=0)
    )
    with trainer(client, "d") as waiting, pytest.raises(ZeroDivisionError):
        to_dataset(failing, client, "d")
    with pytest.raises(shuffled.AbortedError, match="ZeroDivisionError: integer division"):
        waiting.result()
    assert len(to_dataset(cut(numbers()), client, "d")) == len(numbers())


def test_partitions_that_cannot_be_joined_fail_the_job_and_not_the_trainer(client):
    with pytest.raises(shuffled.SchemaError, match="'key'"):
        to_dataset(of_parts(numbers(), numbers().assign(key="text")), client, "d")


def test_a_second_job_is_refused_and_harms_nothing_unless_its_fingerprint_is_the_same(client):
    dataset = to_dataset(cut(numbers()), client, "d", fingerprint="v1")
    for fingerprint in (None, "v2"):
        with pytest.raises(shuffled.ConflictError):
            to_dataset(cut(numbers(100)), client, "d", fingerprint=fingerprint)
    failing = dd.from_map(lambda part: 1 // part, [0], meta=numbers())
    to_dataset(failing, client, "d", fingerprint="v1")
    assert_frame_equal(whole(dataset).to_pandas(), numbers())


def test_a_job_does_not_finish_what_another_has_cut_differently(client):
    rows = numbers()
    client.dataset("d", shards=2, fingerprint="v1").write(0, rows[:10])
    with pytest.raises(shuffled.ConflictError, match="shard 0"):
        to_dataset(of_parts(rows[10:], rows[:10]), client, "d", fingerprint="v1")
    client.delete("d")
    client.dataset("d", shards=2, fingerprint="v1").write(0, rows[:10])
    assert len(to_dataset(of_parts(rows[:10], rows[10:]), client, "d", fingerprint="v1")) == len(
        rows
    )


def test_a_schema_casts_and_replicas_are_made(client):
    schema = pa.schema({"id": pa.int16(), "key": pa.float32()})
    assert (
        whole(to_dataset(cut(numbers()), client, "d", schema=schema, replicas=2)).schema == schema
    )
    with pytest.raises(shuffled.ConflictError, match="replicas=2"):
        client.dataset("d", replicas=1)


def test_wrong_arguments_are_refused_before_anything_is_stored(client, dask_client):
    with pytest.raises(TypeError, match="Dask DataFrame"):
        to_dataset(numbers(), client, "d")
    with pytest.raises(TypeError, match="shuffled.connect"):
        to_dataset(cut(numbers()), dask_client, "d")
    with pytest.raises(TypeError, match="pyarrow.Schema"):
        to_dataset(cut(numbers()), client, "d", schema={"x": "int32"})
    with pytest.raises(TypeError, match="client.dataset"):
        from_dataset("d")
    assert client.list() == []


@pytest.mark.usefixtures("among_samples")
def test_the_page_runs(cluster, client, namespace, monkeypatch):
    assert len(run_page("dask.md", cluster, namespace, monkeypatch)["joined"].compute()) == 1000


@pytest.mark.exhaustive
def test_the_example_runs():
    assert "all 200,000 clicks" in run_example("dask_join.py")
