"""Waits last while there is progress, end when there is none, and say what is the case."""

import concurrent.futures
import os
import threading
import time

import pytest

import shuffled
from shuffled.base.tasks import in_thread
from shuffled.client import block
from shuffled.client.admin import Admin
from tests.limits import command_with
from tests.support import TOKEN, assert_rows, cli, eventually, fill, fill_dataset, rows_numbered


def slowly(items):
    for item in items:
        time.sleep(0.3)
        yield item


def test_a_reader_waits_for_as_long_as_a_writer_yields_batches(client, cluster, namespace):
    dataset = client.dataset("d", shards=1)
    with (
        cluster.connect(namespace=namespace, timeout=1.5) as impatient,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        pool.submit(dataset.write, 0, slowly(rows_numbered([n]) for n in range(10)))
        assert len(impatient.dataset("d", shards=1)) == 10


def test_a_get_waits_for_as_long_as_a_pipe_trickles_into_its_block(client, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")

    def trickle():
        with pipe.open("wb", buffering=0) as file:
            file.writelines(slowly([b"x"] * 10))

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(trickle), pool.submit(client.put_file, "f", pipe)
        assert client.get("f", timeout=1.5) == b"x" * 10


def test_a_blocking_call_from_an_async_source_of_a_write_is_an_error(client):
    async def batches():
        yield rows_numbered([len(client.list())])

    with pytest.raises(RuntimeError, match="use a plain generator"):
        client.dataset("d", shards=1).write(0, batches())


async def test_work_runs_once_when_a_thread_cannot_be_started(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    runs = []
    with monkeypatch.context() as without_threads:
        without_threads.setattr(threading.Thread, "start", refuse)
        await in_thread(runs.append, "first")
    await in_thread(runs.append, "second")
    assert runs == ["first", "second"]


def test_a_follower_goes_on_when_the_registry_has_forgotten_the_versions(daemons):
    registry = daemons.start(command=command_with(MAX_TOMBSTONES=2))
    writer, follower = daemons.connect(registry), daemons.connect(registry)
    for value in range(3):
        writer.put("v", value, overwrite=True)
    assert follower.latest("v") == (3, 2)
    for name in "vabc":
        writer.put(name, 0, overwrite=True)
        writer.delete(name)
    writer.put("v", "anew")
    assert follower.latest("v", after=3) == (1, "anew")
    with pytest.raises(shuffled.DeadlineError, match="counts from 1 again"):
        daemons.connect(registry).latest("v", after=3, timeout=0.2)


def test_only_the_reads_that_need_a_lost_shard_fail(new_cluster):
    cluster, client = new_cluster()
    fill_dataset(client)
    cluster.nodes[1].kill()
    dataset = client.dataset("d", shards=4)
    eventually(lambda: Admin(client).names()[0].lost)
    assert len(dataset) == 4000
    assert_rows(dataset.take([5, 2500]), [5, 2500])
    with pytest.raises(shuffled.DataLostError, match="shards 1, 3"):
        dataset.take([5, 1500])


@pytest.mark.parametrize("fate", ["expired", "deleted"])
def test_a_block_that_has_ended_is_not_said_to_be_missing(client, fate):
    client.put("v", 1, ttl=0.1 if fate == "expired" else 60)
    if fate == "deleted":
        client.delete("v")
    eventually(lambda: not client.list())
    with pytest.raises(shuffled.DeadlineError, match="expired|deleted|released") as caught:
        client.get("v", timeout=0.1)
    assert "has not been put" not in str(caught.value)


def test_a_get_ends_when_its_small_block_is_deleted_under_it(client, monkeypatch):
    client.put("v", bytes(100_000))
    read = block._read_small

    async def read_too_late(*arguments):
        await in_thread(client.delete, "v")
        return await read(*arguments)

    monkeypatch.setattr(block, "_read_small", read_too_late)
    with pytest.raises(shuffled.ReleasedError, match="was deleted"):
        client.get("v")


def test_a_listing_shows_what_no_node_has_reported_since_the_registrys_restart(daemons):
    registry = daemons.start("--registry-only")
    node = daemons.start("--join", registry.address)
    fill(daemons.connect(registry))
    registry.kill()
    node.kill()
    registry.restart()
    env = {"SHUFFLED_REGISTRY": registry.address, "SHUFFLED_TOKEN": TOKEN}
    assert "4 without a live copy" in cli("ls", env=env).stdout


def test_a_preferred_node_that_does_not_exist_is_reported(cluster, caplog):
    cluster.connect(node="node-1").close()
    assert not caplog.text
    cluster.connect(node="typo").close()
    assert "no node is named 'typo'" in caplog.text
    assert "'node-0', 'node-1'" in caplog.text
