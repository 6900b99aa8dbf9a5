"""`shuffled.ray`, on a Ray cluster of two raylets."""

from tests.engines.support import (
    FailsAfterCommit,
    count,
    need,
    node_processes,
    run_example,
    run_page,
    sample,
    trainer,
    whole,
    write_arrays,
)

need("ray", "ray.data")

import os
import time

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import ray
from ray.cluster_utils import Cluster

import shuffled
from shuffled.engines.nodes import NodeGroup
from shuffled.ray import from_dataset, start_nodes, to_dataset
from tests.support import eventually, has_ended


@pytest.fixture(scope="module", autouse=True)
def ray_cluster():
    machine = {"num_cpus": 1, "object_store_memory": 256 << 20}
    cluster = Cluster(initialize_head=True, head_node_args={**machine, "include_dashboard": False})
    try:
        cluster.add_node(**machine)
        ray.init(cluster.address, log_to_driver=False)
        ray.data.DataContext.get_current().enable_progress_bars = False
        ray.data.DataContext.get_current().execution_options.preserve_order = True
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def test_rows_go_there_and_back_as_ray_has_them(client):
    table = sample().append_column("category", pa.array(["a", None, "b"] * 40).dictionary_encode())
    ds = ray.data.from_arrow([table[:0], table[:4], table[4:4], table[4:]])
    with trainer(client, "d") as waiting:
        dataset = to_dataset(ds, client, "d")
    assert (waiting.result(), client.stats()["bytes_sent"]) == (1, 0)
    assert whole(dataset).equals(table)
    back = from_dataset(dataset)
    assert (back.count(), back.schema(), back.take_all()) == (120, ds.schema(), ds.take_all())
    assert back.limit(5).take_all() == ds.take(5)


def test_tensors_keep_their_shape_for_a_trainer_without_ray(client):
    def images(batch):
        ragged = np.empty(len(batch["id"]), object)
        ragged[:] = [np.ones((2, 1 + i % 2)) for i in batch["id"]]
        return {
            "image": np.ones((1, 2, 3), np.uint8) * batch["id"][:, None, None],
            "ragged": ragged,
        }

    ds = ray.data.range(8, override_num_blocks=2).map_batches(images, batch_size=4).materialize()
    dataset = to_dataset(ds, client, "d")
    column = whole(dataset)["image"].combine_chunks()
    assert column.type == pa.fixed_shape_tensor(pa.int64(), (2, 3))
    assert column.to_numpy_ndarray()[:, 1, 2].tolist() == list(range(8))
    np.testing.assert_equal(from_dataset(dataset).take_all(), ds.take_all())


def test_a_null_tensor_stays_null_or_is_refused_by_a_ray_without_arrows_tensors(client):
    kind = pa.fixed_shape_tensor(pa.int8(), (1, 2))
    column = kind.wrap_array(pa.array([[1, 2], None], kind.storage_type))
    (dataset := client.dataset("d", shards=1)).write(0, pa.table({"x": column}))
    batches = from_dataset(dataset).iter_batches(batch_format="pyarrow")
    if hasattr(ray.data.extensions, "FixedShapeTensorType"):
        assert [batch["x"].combine_chunks() for batch in batches] == [column]
    else:
        with pytest.raises(Exception, match="column 'x' has tensors with nulls"):
            list(batches)


def test_pandas_blocks_and_blocks_that_a_filter_emptied_are_written(client):
    frames = [pd.DataFrame({"id": range(start, start + 3), "text": "a"}) for start in (0, 3, 6)]
    ds = ray.data.from_pandas(frames).filter(lambda row: row["id"] > 3)
    assert whole(to_dataset(ds, client, "d")).to_pylist() == ds.take_all()
    nothing = to_dataset(ds.filter(lambda row: False), client, "nothing")
    assert (len(nothing), from_dataset(nothing).take_all()) == (0, [])


def test_arrays_that_a_trainer_wrote_become_a_ray_dataset(client):
    dataset, rows = write_arrays(client)
    batch = from_dataset(dataset).take_batch(9)
    assert list(zip(batch["id"].tolist(), batch["logits"].tolist(), strict=True)) == rows


def test_a_task_that_dies_after_its_commit_and_is_retried_gives_every_row_once(
    client, tmp_path, monkeypatch
):
    FailsAfterCommit.install(client, tmp_path, monkeypatch)
    dataset = to_dataset(ray.data.range(300, override_num_blocks=3), client, "d").dataset
    assert [count(tmp_path, shard_id) for shard_id in range(3)] == [1, 2, 1]
    assert whole(dataset)["id"].to_pylist() == list(range(300))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda row: {"x": 1 // int(row["id"])}, "ZeroDivisionError"),
        (lambda _: {"x": object()}, "column 'x' holds Python objects"),
    ],
    ids=["in the pipeline", "in the write"],
)
def test_a_job_that_fails_tells_the_trainers_why(client, step, message):
    with trainer(client, "d") as waiting, pytest.raises(Exception, match=message):
        to_dataset(ray.data.range(4, override_num_blocks=2).map(step), client, "d")
    with pytest.raises(shuffled.AbortedError, match=message):
        waiting.result()


def test_wrong_options_are_refused_before_the_pipeline_runs(client):
    failing = ray.data.range(1).map(lambda row: {"x": 1 // int(row["id"])})
    for option in ("replicas", "ttl"):
        with pytest.raises(ValueError, match=f"^{option} must be"):
            to_dataset(failing, client, "d", **{option: -1})
    assert client.list() == []


@pytest.mark.exhaustive
def test_each_machine_gets_a_node_which_outlives_task_workers_and_comes_back_with_its_actor(
    tmp_path, monkeypatch
):
    with shuffled.LocalCluster(0) as cluster, cluster.connect(timeout=100) as client:
        with start_nodes(cluster.address, token=cluster.token, memory="64MiB"):
            before = client.nodes()
            assert {node.name for node in before} == {f"ray-{m['NodeID'][:8]}" for m in ray.nodes()}
            assert {process.nice() for process in node_processes(cluster)} == {os.nice(0)}
            FailsAfterCommit.install(client, tmp_path, monkeypatch)
            ds = ray.data.range(300, override_num_blocks=3)
            dataset = to_dataset(ds, client, "d", replicas=2).dataset
            assert client.nodes() == before
            node_processes(cluster)[0].parent().kill()
            eventually(lambda: len(set(client.nodes()) - set(before)) == 1, 100)
            assert whole(dataset)["id"].to_pylist() == list(range(300))
            dataset.release()
            nodes = node_processes(cluster)
        assert all(has_ended(node.pid) for node in nodes)


@pytest.mark.exhaustive
def test_the_nodes_stop_although_an_actor_is_restarting_and_a_machine_is_gone(
    ray_cluster, monkeypatch
):
    class SlowToStart(NodeGroup):
        def serve(self, name):
            client = super().serve(name)
            time.sleep(3)
            return client

    monkeypatch.setattr("shuffled.engines.ray.NodeGroup", SlowToStart)
    machine = ray_cluster.add_node(num_cpus=0, object_store_memory=80 << 20)
    with shuffled.LocalCluster(0) as cluster, cluster.connect() as client:
        with start_nodes(cluster.address, token=cluster.token, memory="64MiB"):
            before = set(client.nodes())
            ray_cluster.remove_node(machine)
            eventually(lambda: len(node_processes(cluster)) == 2, 100)
            node_processes(cluster)[0].parent().kill()
            eventually(lambda: set(client.nodes()) - before, 100)
            nodes = node_processes(cluster)
        assert all(has_ended(node.pid) for node in nodes)


@pytest.mark.usefixtures("among_samples")
def test_the_page_runs(cluster, client, namespace, monkeypatch):
    assert run_page("ray.md", cluster, namespace, monkeypatch)["features"].count() == 1000


@pytest.mark.exhaustive
def test_the_example_runs(ray_cluster):
    assert "all 2,000 predictions" in run_example(
        "ray_predictions.py", RAY_ADDRESS=ray_cluster.address
    )
