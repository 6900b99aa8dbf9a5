import asyncio
import gc
import inspect
import itertools
import json
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from shuffled.client import event_loop
from shuffled.rows.hashing.permutation import EpochOrder
from tests.support import assert_rows, eventually, fill_dataset, numbered


def order_of(dataset, seed, epoch):
    return EpochOrder(seed, epoch, len(dataset)).rows_at(np.arange(len(dataset)))


def ids(batches):
    return [np.asarray(batch["id"]).tolist() for batch in batches]


def test_the_ranks_batches_in_rank_order_are_the_epochs_one_order(client):
    dataset = fill_dataset(client, sizes=[0, 1, 50, 952])
    loaders = [dataset.loader(8, seed=7, rank=n, world_size=4, tail="drop") for n in range(4)]
    orders = []
    for epoch in range(2):
        steps = list(zip(*(loader.epoch(epoch) for loader in loaders), strict=True))
        order = order_of(dataset, 7, epoch)
        assert len(steps) == 1003 // 32
        for number, batch in enumerate(itertools.chain(*steps)):
            assert_rows(batch, order[8 * number :][:8])
        orders.append(order.tolist())
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(1003))


@pytest.mark.parametrize("wrap", [dict, pa.table])
def test_validation_over_ten_rows_on_three_ranks_counts_each_row_once(client, wrap):
    dataset = client.dataset("d", shards=1)
    dataset.write(0, wrap(numbered(0, 10)))

    def epochs(batch_size, tail):
        options = {"seed": None, "world_size": 3, "tail": tail}
        return [list(dataset.loader(batch_size, rank=r, **options).epoch(0)) for r in range(3)]

    assert list(map(ids, epochs(3, "keep"))) == [[[0, 1, 2], [9]], [[3, 4, 5], []], [[6, 7, 8], []]]
    padded = epochs(2, "pad")
    assert list(map(ids, padded)) == [[[0, 1], [6, 7]], [[2, 3], [8, 9]], [[4, 5], [0, 1]]]
    flags = [[np.asarray(batch["_pad"]).tolist() for batch in rank] for rank in padded]
    assert flags == [[[False] * 2] * 2] * 2 + [[[False] * 2, [True] * 2]]


@pytest.mark.parametrize(
    ("size", "last_steps"),
    [
        (3, [[[0, 1, 2], [3, 4], [5, 6]], [[7], [8], [9]]]),
        (2, [[[0, 1], [2, 3], [4, 5]], [[6, 7], [8], [9]]]),
        (1, [[[6], [7], [8]], [[9], "repeated", "repeated"]]),
    ],
)
def test_by_default_every_row_comes_and_no_batch_is_empty(client, size, last_steps):
    dataset = fill_dataset(client, sizes=[10])
    loaders = [dataset.loader(size, seed=None, rank=n, world_size=3) for n in range(3)]
    ranks = [["repeated" if each.repeated else ids([b])[0] for b in each] for each in loaders]
    assert list(map(list, zip(*ranks, strict=True)))[-2:] == last_steps
    assert len(ranks[0]) == len(loaders[0])
    next(iter(loaders[2]))
    assert not loaders[2].repeated


def test_a_checkpoint_resumes_at_the_exact_row_on_another_number_of_ranks(client):
    dataset = fill_dataset(client)
    before = dataset.loader(10, seed=3, rank=1, world_size=3)
    assert len(list(itertools.islice(before.epoch(5), 7))) == 7  # it has fetched many more
    state = json.loads(json.dumps(before.state_dict()))
    after = dataset.loader(25, seed=3, tail="keep")
    after.load_state_dict(state)
    assert after.current_epoch == 5
    next(after.epoch(5))  # a look at the first batch
    assert len(after.epoch(5)) == 152
    assert sum(ids(after.epoch(5)), []) == order_of(dataset, 3, 5)[210:].tolist()  # noqa: RUF017
    assert (after.current_epoch, len(after.epoch(5))) == (6, 160)


def test_the_checkpoint_moves_to_the_next_epoch_with_the_last_batch(client):
    loader = fill_dataset(client).loader(2500, seed=0)
    epoch = loader.epoch(0)
    seen = [(len(epoch), loader.current_epoch, loader.state_dict()["position"]) for _ in epoch]
    assert seen == [(1, 0, 2500), (0, 1, 0)]


def test_an_epoch_from_before_a_load_cannot_overwrite_the_checkpoint(client):
    loader = fill_dataset(client).loader(100, seed=0)
    epoch, state = loader.epoch(0), {**loader.state_dict(), "position": 700}
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="call epoch again"):
        next(epoch)
    assert loader.state_dict() == state


def test_an_epoch_that_is_collected_in_a_cycle_ends_without_a_word(client, caplog):
    cycle = [fill_dataset(client).loader(1, seed=0).epoch(0)]
    cycle.append(cycle)
    next(cycle[0])
    del cycle
    for _ in range(3):
        gc.collect()
        client.nodes()
    assert caplog.text == ""


def test_a_client_that_is_closed_during_a_prefetch_ends_without_a_word(
    cluster, namespace, client, caplog
):
    name = fill_dataset(client).name

    async def read():
        address, token = cluster.address, cluster.token
        async with await shuffled.aio.connect(address, token=token, namespace=namespace) as other:
            dataset = await other.dataset(name)
            cycle = [(await dataset.loader(1, seed=0)).epoch(0)]
            cycle.append(cycle)
            await anext(cycle[0])
        await asyncio.sleep(0.1)  # The fetches that had begun fail now.
        del cycle
        for _ in range(3):
            gc.collect()
            await asyncio.sleep(0)

    asyncio.run(read())
    assert caplog.text == ""


def test_ctrl_c_before_a_call_has_reached_the_loop_leaves_no_coroutine_behind(monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    monkeypatch.setattr(event_loop, "UserThread", interrupt)
    with pytest.raises(KeyboardInterrupt):
        event_loop.run(coroutine := asyncio.sleep(0))
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


def test_a_pickled_loader_has_the_place_of_the_original(client):
    loader = fill_dataset(client).loader(100, seed=0)
    next(loader.epoch(2))
    copy = pickle.loads(pickle.dumps(loader))
    assert copy.state_dict() == loader.state_dict()
    assert ids(copy.epoch(3)) == ids(loader.epoch(3))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"batch_size": 11, "tail": "drop"}, ValueError, "would have no step"),
        ({"rank": 1}, ValueError, "rank"),
        ({"seed": "7"}, TypeError, "seed"),
        ({"tail": "wrap"}, ValueError, "tail"),
        ({"tail": "pad"}, ValueError, "adds a column '_pad'"),
        ({"transform": 3}, TypeError, "transform"),
        ({"recompute": 3}, TypeError, "recompute"),
    ],
)
def test_a_wrong_argument_is_refused_when_the_loader_is_made(client, options, error, message):
    dataset = client.dataset("d", shards=1)
    dataset.write(0, {"_pad": np.arange(10)})
    with pytest.raises(error, match=message):
        dataset.loader(**{"batch_size": 1, "seed": 0, **options})


def test_transforms_run_on_threads_at_once_and_keep_their_order(client):
    dataset, together = fill_dataset(client), threading.Barrier(3, timeout=20)

    def transform(batch):
        if batch["id"][0] < 300:
            together.wait()
        time.sleep(batch["id"][0] % 3 / 1000)
        return int(batch["id"][0])

    loader = dataset.loader(100, seed=None, transform=transform, workers=3)
    assert list(loader.epoch(0)) == list(range(0, 4000, 100))
    eventually(lambda: not any("transform" in thread.name for thread in threading.enumerate()))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("error", [OSError, StopIteration])
def test_a_batch_whose_transform_fails_is_still_due_and_comes_afresh(client, workers, error):
    faults = [error()]

    def transform(batch):
        batch["id"] += 1
        if batch["id"][0] == 201 and faults:
            raise faults.pop()
        return int(batch["id"][0])

    loader = fill_dataset(client).loader(100, seed=None, transform=transform, workers=workers)
    epoch, firsts = loader.epoch(0), []
    with pytest.raises(OSError if error is OSError else RuntimeError):
        firsts.extend(epoch)
    assert loader.state_dict()["position"] == 200
    assert [*firsts, *epoch] == list(range(1, 4000, 100))


def test_an_epoch_fetches_a_bounded_way_ahead_and_stops_when_dropped(client, set_limits):
    set_limits(READ_STEP_BYTES=24_000)
    set_limits(READ_AHEAD_BYTES=72_000)
    loader = fill_dataset(client, sizes=[100_000]).loader(100, seed=1)

    async def tasks():
        return len(asyncio.all_tasks())

    before = event_loop.run(tasks())
    gc.disable()
    try:
        for _ in range(3):
            assert len(list(itertools.islice(loader.epoch(0), 20))) == 20
        eventually(lambda: event_loop.run(tasks()) <= before)
    finally:
        gc.enable()
    assert client.stats()["bytes_received"] < 3 * (48_000 + 24_000 + 72_000)


@pytest.mark.parametrize("remedy", ["replicas", "recompute", "the caller"])
def test_a_node_lost_in_mid_epoch_changes_no_batch(new_cluster, set_limits, remedy):
    set_limits(READ_STEP_ROWS=100)
    cluster, client = new_cluster()
    dataset = fill_dataset(client, replicas=2 if remedy == "replicas" else 1)

    def write(shard):
        dataset.write(shard, numbered(shard))

    epoch = dataset.loader(50, seed=9, recompute=write if remedy == "recompute" else None).epoch(0)
    batches = list(itertools.islice(epoch, 10))
    os.kill(cluster.nodes[0].pid, signal.SIGKILL)
    if remedy == "the caller":
        with pytest.raises(shuffled.DataLostError) as caught:
            batches.extend(epoch)
        for shard in caught.value.missing:
            write(shard)
    batches.extend(epoch)
    for batch, expected in zip(batches, order_of(dataset, 9, 0).reshape(-1, 50), strict=True):
        assert_rows(batch, expected)


async def test_the_loader_works_under_asyncio(cluster, client, namespace):
    options = {"token": cluster.token, "namespace": namespace}
    async with await shuffled.aio.connect(cluster.address, **options) as mine:
        dataset = await mine.dataset("d", shards=2)
        await asyncio.gather(*(dataset.write(shard, numbered(shard)) for shard in range(2)))
        assert await dataset.count() == 2000
        assert_rows(await dataset.take([1999, 3]), [1999, 3])
        expected = EpochOrder(1, 4, 2000).rows_at(np.arange(2000)).reshape(-1, 100).tolist()
        for options in ({}, {"transform": dict}, {"transform": dict, "workers": 2}):
            loader = await dataset.loader(100, seed=1, **options)
            assert ids([batch async for batch in loader.epoch(4)]) == expected


def test_a_second_thread_on_one_epoch_is_refused_and_no_row_comes_twice(client):
    def transform(batch):
        inside.set()
        go.wait(60)
        return batch

    inside, go = threading.Event(), threading.Event()
    epoch = fill_dataset(client, sizes=[6]).loader(2, seed=None, transform=transform).epoch(0)
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(next, epoch)
        assert inside.wait(60)
        with pytest.raises(RuntimeError, match="another thread or task"):
            next(epoch)
        go.set()
        assert ids([first.result(), *epoch]) == [[0, 1], [2, 3], [4, 5]]


async def test_a_second_task_on_one_epoch_is_refused_and_no_row_comes_twice(
    cluster, client, namespace
):
    dataset = await asyncio.to_thread(fill_dataset, client, sizes=[6])
    options = {"token": cluster.token, "namespace": namespace}
    async with await shuffled.aio.connect(cluster.address, **options) as other:
        epoch = (await (await other.dataset(dataset.name)).loader(2, seed=None)).epoch(0)
        first, second = await asyncio.gather(anext(epoch), anext(epoch), return_exceptions=True)
        assert isinstance(second, RuntimeError)
        assert ids([first, *[batch async for batch in epoch]]) == [[0, 1], [2, 3], [4, 5]]
