"""Small blocking calls, which run on the caller's thread over connections of their own."""

import asyncio
import concurrent.futures
import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest

import shuffled
from shuffled.client.core.user_thread import UserThread
from shuffled.net.connection import Connection
from shuffled.protocol.node import Borrow
from shuffled.transfer.placement import Placement
from tests.support import eventually, noise, python


@pytest.fixture
def stays_here(monkeypatch):
    """Gives a function that makes a call, and tells whether it did without the event loop."""
    serve, waits = UserThread.serve, []

    def noted(self, *args):
        waits.append(threading.current_thread())
        serve(self, *args)

    def check(call, *args, **options):
        waits.clear()
        call(*args, **options)
        return threading.current_thread() not in waits

    monkeypatch.setattr(UserThread, "serve", noted)
    return check


def open_shortcuts(client, stays_here):
    eventually(lambda: stays_here(client.put, "v", b"first", overwrite=True))
    eventually(lambda: stays_here(client.get, "v"))


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "tcp"])
@pytest.mark.parametrize("rows", [0, 10, 100_000])
def test_small_maps_are_written_without_the_loop(
    cluster, client, namespace, stays_here, rows, is_shared
):
    with cluster.connect(namespace=namespace, shared_memory=is_shared) as writer:
        shuffle, keys = writer.shuffle("s", maps=1, partitions=1, by="x"), np.arange(rows)
        eventually(lambda: stays_here(shuffle.write, 0, {"x": keys}))
        with pytest.raises(shuffled.ConflictError):
            shuffle.write(0, {"x": np.arange(rows + 1)})
        assert shuffle.read_all(0)["x"].tolist() == keys.tolist()
        shuffle.release()
        with pytest.raises(shuffled.ReleasedError):
            shuffle.write(0, {"x": keys})


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "tcp"])
def test_a_few_rows_are_taken_without_the_loop_until_they_are_released(
    cluster, client, namespace, stays_here, is_shared
):
    written = client.dataset("d", shards=2)
    for shard in range(2):
        written.write(shard, {"text": ["x" * (100 * shard + n) for n in range(100)]})
    with cluster.connect(namespace=namespace, shared_memory=is_shared) as reader:
        dataset = reader.dataset("d")
        for wanted in [7], [150, 3, 3], [], [199, 0]:
            assert list(map(len, dataset.take(wanted)["text"].to_pylist())) == wanted
        assert stays_here(dataset.take, [1, 101]) == is_shared
        dataset.release()
        with pytest.raises(shuffled.ReleasedError):
            dataset.take([1])


def test_maps_in_quick_succession_fill_loans_that_were_made_ahead(client, monkeypatch):
    def write_all():
        client.delete("s")
        shuffle = client.shuffle("s", maps=len(sizes), partitions=1, by="x")
        borrowed.clear()
        for map_id, size in enumerate(sizes):
            shuffle.write(map_id, {"x": np.full(size, map_id)})
        return len(borrowed) <= 3 and shuffle

    async def noted(self, request):
        if isinstance(request, Borrow):
            borrowed.append(request)
        return await call(self, request)

    call, borrowed = Connection.call, []
    monkeypatch.setattr(Connection, "call", noted)
    monkeypatch.setattr(Placement, "usual", lambda self, *_: next(iter(self._live), None))
    sizes = [50_000, 50_000, 50_001, 45_000, 20_000, 20_000, 90_000, 90_000, 10]
    rows = eventually(write_all).read_all(0)["x"]
    assert np.array_equal(rows, np.repeat(np.arange(len(sizes)), sizes))
    for number in range(3):  # The last leaves a loan, which the fixture sees come back.
        client.put("v", value := noise(200_000, number), overwrite=True)
    assert client.get("v") == value


def test_threads_never_get_a_version_older_than_a_put_that_has_returned(client, stays_here):
    def put_and_get(name):
        for number in range(30):
            assert client.put(name, number, overwrite=True) == number + 1
            assert client.latest(name) == (number + 1, number)

    open_shortcuts(client, stays_here)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(put_and_get, "abcd"))
    client.delete("v")
    with pytest.raises(shuffled.DeadlineError, match="deleted"):
        client.get("v", timeout=0)


def test_a_generator_may_use_either_client_and_the_caller_may_run_a_loop(
    cluster, client, namespace, stays_here
):
    async def get():
        options = {"token": cluster.token, "namespace": namespace}
        async with await shuffled.aio.connect(cluster.address, **options) as other:
            return await other.get("v")

    def batches():
        yield {"x": np.array([len(client.get("v")), len(asyncio.run(get()))])}

    async def put_in_a_loop():
        for number in range(8):
            packing.put("w", bytes(number * 1000), overwrite=True)

    open_shortcuts(client, stays_here)
    (shuffle := client.shuffle("s", maps=1, partitions=1, by="x")).write(0, batches())
    assert shuffle.read_all(0)["x"].tolist() == [5, 5]
    with cluster.connect(namespace=namespace, compression="lz4") as packing:
        asyncio.run(put_in_a_loop())
    assert client.get("w") == bytes(7000)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_shortcuts_alone(client, stays_here):
    open_shortcuts(client, stays_here)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: client.put("v", client.get("v") + b" again", overwrite=True)
    )
    child.start()
    child.join()
    assert stays_here(client.get, "v")
    assert client.get("v") == b"first again"


def test_idle_shortcuts_are_closed(client, stays_here, set_limits):
    set_limits(SHORTCUT_IDLE_S=0.1)
    open_shortcuts(client, stays_here)
    eventually(lambda: not client._aio._connector._session.shortcuts._slots)
    assert client.get("v") == b"first"


def test_a_frozen_peer_is_noticed_and_a_closed_client_ends_its_calls(daemons, stays_here):
    daemon = daemons.start()
    writer, reader = daemons.connect(daemon, timeout=0), daemons.connect(daemon)
    for each in (reader, writer):
        open_shortcuts(each, stays_here)
    os.kill(daemon.pid, signal.SIGSTOP)
    try:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            read = pool.submit(reader.get, "v")
            with pytest.raises(shuffled.UnreachableError, match="no answer"):
                writer.put("v", b"first")
            reader.close()
            assert "closed" in str(read.exception())
    finally:
        os.kill(daemon.pid, signal.SIGCONT)
    assert writer.get("v", timeout=30) == b"first"


def test_the_client_stays_usable_wherever_ctrl_c_strikes(client, cluster, namespace):
    program = """
import sys, shuffled
from shuffled.transfer import shortcuts
from tests.interrupts import interrupts

shortcuts.SHORTCUT_IDLE_S = 0.01
with shuffled.connect(sys.argv[1], token=sys.argv[2], namespace=sys.argv[3]) as client:
    kept, value = client._aio._connector._session.shortcuts, b""

    def have_shortcuts():
        assert client.put("v", value, overwrite=True) and client.get("v") == value
        return sum(len(each.idle) for each in list(kept._slots.values())) == 2

    for interrupted in interrupts():
        value += b"!"
        any(have_shortcuts() for _ in range(100))
        with interrupted:
            client.put("w", value, overwrite=True)
            assert client.get("v") == value
    print(client.get("w") == value)
"""
    assert python(program, cluster.address, cluster.token, namespace) == "True"
