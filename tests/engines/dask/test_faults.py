"""Dask's workers, and the nodes beside them, are killed."""

from tests.engines.support import count, need, note

need("dask", "dask.dataframe", "distributed")

import os
import signal
import subprocess
import sys

import dask
import dask.dataframe as dd
import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed.worker_state_machine import RescheduleEvent
from pandas.testing import assert_frame_equal

import shuffled
import shuffled.dask
from tests.support import eventually, has_ended

MAPS, ROWS = 12, 100


def rows_of(map_id):
    ids = np.arange(map_id * ROWS, (map_id + 1) * ROWS)
    return pd.DataFrame({"id": ids, "key": ids % 31}, index=ids)


def source(folder, before_map=lambda map_id: None, *, delayed=False):
    def load(map_id):
        before_map(map_id)
        note(folder, map_id)
        return rows_of(map_id)

    if delayed:
        parts = [dask.delayed(load)(map_id).copy() for map_id in range(MAPS)]
        return dd.from_delayed(parts, meta=rows_of(0))
    return dd.from_map(load, range(MAPS), meta=rows_of(0))


def kill_at(folder, name, turn):
    """A step that kills the worker that takes it as the `turn`th."""

    def step(value):
        if note(folder, name) == turn:
            os.kill(os.getpid(), signal.SIGKILL)
        return value

    return step


def runs(folder):
    return [count(folder, map_id) for map_id in range(MAPS)]


def assert_whole(frame):
    assert_frame_equal(frame.sort_index(), pd.concat(map(rows_of, range(MAPS))))


@pytest.mark.parametrize("how", ["computed", "persisted", "from delayed"])
def test_a_worker_killed_while_writing_and_another_while_reading_cost_no_map(client, tmp_path, how):
    ddf = source(tmp_path, kill_at(tmp_path, "write", 8), delayed=how == "from delayed")
    result = shuffled.dask.shuffle(ddf[ddf["id"] >= 0], "key", client=client)
    result = result.map_partitions(kill_at(tmp_path, "read", 4), meta=ddf._meta)
    assert_whole((result.persist() if how == "persisted" else result).compute())
    assert (count(tmp_path, "write"), runs(tmp_path)) == (MAPS + 1, [1] * MAPS)
    assert count(tmp_path, "read") > MAPS
    eventually(lambda: not client.list(), 30)


@pytest.mark.exhaustive
def test_the_loss_of_all_workers_at_once_costs_no_map_of_two_shuffles(
    client, dask_client, tmp_path
):
    pids = dask_client.run(os.getpid).values()

    def kill_all(part, pids=tuple(pids)):
        if note(tmp_path, "read") == MAPS:
            for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
                os.kill(pid, signal.SIGKILL)
        return part

    def between(part):
        note(tmp_path, "between")
        return part

    first = shuffled.dask.shuffle(source(tmp_path), "id", client=client)
    second = shuffled.dask.shuffle(
        first.map_partitions(between, meta=first._meta), "key", client=client
    )
    assert_whole(second.map_partitions(kill_all, meta=first._meta).compute())
    assert all(map(has_ended, pids))
    assert (runs(tmp_path), count(tmp_path, "between")) == ([1] * MAPS, MAPS)


def test_an_error_of_the_input_arrives_as_it_is_and_frees_the_data(client, tmp_path):
    ddf = source(tmp_path, lambda map_id: 1 / (map_id - 5))
    with pytest.raises(ZeroDivisionError):
        shuffled.dask.shuffle(ddf, "key", client=client).compute()
    eventually(lambda: not client.list(), 30)


def test_a_cancelled_computation_frees_its_data_and_does_not_spoil_the_next(
    client, dask_client, tmp_path
):
    def stall(map_id):
        if note(tmp_path, "began") == 1:
            distributed.secede()
            eventually((tmp_path / "go").exists, 100)

    def open_shuffle(name):
        return client.shuffle(name, maps=MAPS, partitions=MAPS)

    result = shuffled.dask.shuffle(source(tmp_path, stall), "key", client=client)
    one_worker = list(dask_client.nthreads())[:1]
    future = dask_client.compute(result, workers=one_worker)
    eventually(lambda: count(tmp_path, "began"), 60)
    del future
    eventually(lambda: not client.list(), 30)
    future = dask_client.compute(result, workers=one_worker)
    eventually(lambda: [len(open_shuffle(name).missing()) for name in client.list()] == [1], 60)
    (tmp_path / "go").touch()
    assert_whole(future.result())


@pytest.fixture
def registry():
    with shuffled.LocalCluster(0) as cluster, cluster.connect(timeout=60) as client:
        yield cluster, client


def node_pids(dask_client):
    workers = dask_client.run(os.getpid).values()
    return [child.pid for pid in workers for child in psutil.Process(pid).children()]


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_node_that_dies_with_its_worker_costs_its_own_maps_or_none_with_replicas(
    registry, dask_client, tmp_path, replicas
):
    cluster, client = registry

    def kill_with_node(part):
        if note(tmp_path, "read") == 2:
            for process in (*psutil.Process().children(), psutil.Process()):
                process.kill()
        return part

    with shuffled.dask.start_nodes(cluster.address, token=cluster.token, memory="64MiB"):
        before = {node.incarnation for node in client.nodes()}
        result = shuffled.dask.shuffle(source(tmp_path), "key", client=client, replicas=replicas)
        assert_whole(result.map_partitions(kill_with_node, meta=result._meta).compute())
        assert set(runs(tmp_path)) == ({1, 2} if replicas == 1 else {1})
        after = {node.incarnation for node in client.wait_for_nodes(2)}
        assert (len(before), len(before & after)) == (2, 1)
        dask_client.wait_for_workers(2, timeout=100)
        assert len(pids := node_pids(dask_client)) == 2
    assert all(map(has_ended, pids))


@pytest.mark.exhaustive
def test_one_reader_on_each_worker_waits_for_lost_maps_and_not_for_ever(
    new_cluster, dask_client, tmp_path
):
    cluster, client = new_cluster(1)

    def lose_maps_while_reading(folder, **options):
        """They are written again once the folder has a file named "write"."""

        def stall(map_id):
            if count(folder, map_id) and not (folder / "write").exists():
                distributed.secede()
                eventually((folder / "write").exists, 100)

        def hold(part):
            note(folder, "read")
            eventually((folder / "read").exists, 100)
            return part

        folder.mkdir()
        result = shuffled.dask.shuffle(source(folder, stall), "key", client=client, **options)
        future = dask_client.compute(result.map_partitions(hold, meta=result._meta))
        eventually(lambda: count(folder, "read"), 60)
        cluster.nodes[0].kill()
        cluster.nodes[0].restart()
        (folder / "read").touch()
        return future

    def readers(dask_worker):
        """Those that hold a thread of their own, and how often others have made way."""
        state = dask_worker.state
        waiting = [task for task in state.long_running if "write" not in task.key[0]]
        return len(waiting), sum(isinstance(e, RescheduleEvent) for e in state.stimulus_log)

    def made_way():
        return sum(times for _, times in dask_client.run(readers).values())

    before, future = made_way(), lose_maps_while_reading(tmp_path / "slow")
    eventually(lambda: made_way() > before + MAPS, 60)
    assert max(waiting for waiting, _ in dask_client.run(readers).values()) == 1
    (tmp_path / "slow" / "write").touch()
    assert_whole(future.result())

    with pytest.raises(shuffled.DeadlineError, match="Dask has written none") as caught:
        lose_maps_while_reading(tmp_path / "stuck", timeout=0.2).result()
    (tmp_path / "stuck" / "write").touch()
    assert caught.value.missing == list(range(MAPS))


@pytest.mark.exhaustive
def test_readers_that_go_back_to_the_scheduler_do_not_keep_lost_maps_in_its_queue(
    new_cluster, tmp_path
):
    cluster, client = new_cluster(1)

    def hold(part, _):
        note(tmp_path, "read")
        eventually((tmp_path / "go").exists, 100)
        return part

    # Readers with a second input, as in a join, are never queued, and so take up all slots.
    distributed.wait(other := dd.from_map(rows_of, range(MAPS)).persist())
    ddf = source(tmp_path).repartition(npartitions=2 * MAPS)
    result = shuffled.dask.shuffle(ddf, "key", client=client, npartitions=MAPS, timeout=20)
    parts = dd.map_partitions(hold, result, other, meta=ddf._meta, align_dataframes=False).persist()
    eventually(lambda: count(tmp_path, "read"), 60)
    cluster.nodes[0].kill()
    cluster.nodes[0].restart()
    (tmp_path / "go").touch()
    assert_whole(parts.compute())
    assert runs(tmp_path) == [2] * MAPS


@pytest.mark.exhaustive
def test_a_worker_that_is_retired_hands_its_data_to_the_other_nodes(
    registry, dask_client, tmp_path
):
    cluster, client = registry
    with shuffled.dask.start_nodes(cluster.address, token=cluster.token):
        dataset = shuffled.dask.to_dataset(source(tmp_path), client, "rows")
        try:
            dask_client.cluster.scale(1)
            eventually(lambda: len(client.nodes()) == 1, 60)
            assert dataset.missing() == []
            assert sorted(dataset.take(range(MAPS * ROWS))["id"].to_pylist()) == [
                *range(MAPS * ROWS)
            ]
        finally:
            dask_client.cluster.scale(2)
        assert len(client.wait_for_nodes(2)) == 2


def test_nodes_stop_when_their_driver_is_gone(registry, dask_client):
    cluster, _ = registry
    driver = distributed.Client(dask_client.scheduler.address, set_as_default=False)
    with driver, driver.as_current():
        shuffled.dask.start_nodes(cluster.address, token=cluster.token)
        pids = node_pids(dask_client)
    eventually(lambda: list(map(has_ended, pids)) == [True, True], 60)


DRIVER = """
import sys, distributed, shuffled
scheduler, registry, token = sys.argv[1:]
with distributed.Client(scheduler), shuffled.dask.start_nodes(registry, token=token):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.mark.parametrize("with_registry", [False, True])
@pytest.mark.exhaustive
def test_nodes_stop_when_their_driver_is_killed(registry, dask_client, with_registry):
    cluster, client = registry
    command = [sys.executable, "-c", DRIVER, dask_client.scheduler.address, cluster.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, cluster.token], **pipes) as driver:
        driver.stdout.readline()
        pids = node_pids(dask_client)
        client.put("held", 1)
        if with_registry:
            cluster.close()
        driver.kill()
    eventually(lambda: list(map(has_ended, pids)) == [True, True], 100)
    plugins = dask_client.run_on_scheduler(lambda dask_scheduler: [*dask_scheduler.worker_plugins])
    assert not [name for name in plugins if name.startswith("nodes-")]


def test_a_node_that_cannot_start_is_an_error_and_leaves_no_plugin(registry, dask_client):
    cluster, client = registry
    with pytest.raises(ValueError, match="memory must be a size"):
        shuffled.dask.start_nodes(cluster.address, token=cluster.token, memory="lots")
    with pytest.raises(shuffled.AuthError):
        shuffled.dask.start_nodes(cluster.address, token="another")
    with pytest.raises(TypeError, match="the registry's address"):
        shuffled.dask.start_nodes(client)
    plugins = dask_client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not [name for names in plugins.values() for name in names if name.startswith("nodes-")]


def test_a_worker_killed_while_it_writes_a_dataset_doubles_no_row(client, tmp_path):
    dataset = shuffled.dask.to_dataset(source(tmp_path, kill_at(tmp_path, "write", 8)), client, "d")
    assert count(tmp_path, "write") > MAPS
    assert dataset.take(range(len(dataset)))["id"].to_pylist() == list(range(MAPS * ROWS))
