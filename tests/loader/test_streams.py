"""Streams: their order, their checkpoints, and how long they keep a window."""

import asyncio
import gc
import json
import logging
import pickle
import threading
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shuffled
from tests.loader.corpora import Gate, flat, ids, in_step, take, write_parquet
from tests.support import eventually, shards_in_windows, status

pytestmark = pytest.mark.usefixtures("small_shards")

SIZES = [40, 0, 25, 61, 33, 7, 50, 48, 19, 30, 44, 43]
ROWS = sum(SIZES)


@pytest.fixture
def folder(tmp_path):
    return write_parquet(tmp_path / "data", SIZES)


@pytest.fixture
def stream(client, folder):
    return client.stream_from_files("s", folder, window=3500)


def ranks(stream, size, world, **options):
    return [stream.loader(size, seed=7, rank=n, world_size=world, **options) for n in range(world)]


def copies(client):
    return sum(node.usage.copies for node in status(client))


def test_each_epoch_has_each_row_once_in_an_order_of_its_own(stream):
    loader = stream.loader(16, seed=7, tail="keep")
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(ROWS))
    assert first != second == flat(stream.loader(5, seed=7, tail="keep").epoch(1))
    assert first != flat(stream.loader(16, seed=8, tail="keep"))
    assert flat(stream.loader(16, seed=None, tail="keep")) == list(range(ROWS))
    assert loader.current_epoch == 2


@pytest.mark.parametrize(("size", "world"), [(1, 3), (7, 2), (150, 2)])
def test_ranks_share_one_order_and_tail_applies_only_at_the_end(stream, size, world):
    order = flat(stream.loader(ROWS, seed=7))
    assert in_step(ranks(stream, size, world))[:ROWS] == order
    assert in_step(ranks(stream, size, world, tail="drop")) == order[: -(ROWS % (size * world))]
    assert in_step(ranks(stream, size, world, tail="keep")) == order
    batches = [
        b for step in zip(*ranks(stream, size, world, tail="pad"), strict=True) for b in step
    ]
    assert {len(batch) for batch in batches} == {size}
    rows = [row for batch in batches for row in batch.to_pylist()]
    assert [row["id"] for row in rows if not row["_pad"]] == order


def test_a_checkpoint_resumes_at_its_row_on_any_ranks_without_the_windows_before(client, folder):
    seen = []

    def prepare(table):
        seen.extend(table["id"].to_pylist())
        return table

    stream = client.stream_from_files("s", folder, window=3500, prepare=prepare, prepare_workers=0)
    order, state, done = flat(stream.loader(ROWS, seed=7)), None, []
    for size, world, steps in [(3, 2, 4), (16, 1, 5), (5, 3, 1), (50, 2, 2), (1, 4, None)]:
        loaders = ranks(stream, size, world, tail="keep")
        for loader in loaders if state else ():
            loader.load_state_dict(json.loads(json.dumps(state)))
        eventually(lambda: not shards_in_windows(client))
        seen.clear()
        done += in_step(loaders, steps)
        state, loaders, loader = loaders[0].state_dict(), None, None
    assert done == order
    assert set(seen).isdisjoint(order[:200])
    assert (state["epoch"], state["window"], state["position"]) == (1, 0, 0)


def test_a_loop_goes_on_after_a_break_and_set_epoch_keeps_only_the_current_epoch(stream):
    whole, loader = ids(stream.loader(32, seed=7)), stream.loader(32, seed=7)
    head, rest = take(loader, 3), iter(loader)
    loader.set_epoch(0)
    assert ids(head + take(loader, 2) + list(rest)) == whole
    take(loader, 2)
    loader.set_epoch(0)
    assert ids(loader) == whole
    with pytest.raises(TypeError, match="no length"):
        len(loader)


def test_ranks_in_step_load_each_shard_once_and_hold_three_windows_at_most(client, tmp_path):
    folder, prepare = write_parquet(tmp_path / "data", [50] * 30), Gate(tmp_path / "gate").open()
    size_bytes = (folder / "029.parquet").stat().st_size
    stream = client.stream_from_files("s", folder, window=3 * size_bytes, prepare=prepare)
    shards = []

    def holds_three_at_most():
        shards.append(shards_in_windows(client))
        return shards[-1] <= 9

    for _ in zip(*ranks(stream, 10, 3), strict=True):
        eventually(holds_three_at_most)  # the registry frees a window at its next tick
    assert sorted(first for _, first in prepare.calls()) == list(range(0, 1500, 50))
    assert max(shards) > 3
    eventually(lambda: not copies(client))


def test_the_next_window_loads_while_the_caller_is_elsewhere_and_goes_with_the_loader(
    client, stream
):
    loader = stream.loader(1, seed=7)
    take(loader, 1)
    eventually(lambda: copies(client) >= 2)
    del loader
    gc.collect()
    eventually(lambda: not copies(client))


def test_a_window_that_was_freed_too_early_is_loaded_again(client, folder):
    stream = client.stream_from_files("s", folder, window="1GiB")
    order, loader = flat(stream.loader(ROWS, seed=7)), stream.loader(1, seed=7)
    head = take(loader, 1)
    for each in gc.get_objects():
        if type(each).__name__ == "_LoadedWindow":
            each.close()
    eventually(lambda: not shards_in_windows(client))
    assert flat(head + list(loader)) == order


def test_a_shard_that_gives_other_rows_the_next_time_is_refused_by_name(client, folder):
    stream = client.stream_from_files(
        "s", folder, window=3500, prepare=lambda table: {"id": np.full(len(table), time.time_ns())}
    )
    loader = stream.loader(16, seed=7)
    list(loader)
    with pytest.raises(
        shuffled.ConflictError, match=r"\d+\.parquet gave other rows.*deterministic"
    ):
        list(loader)


def test_an_error_of_prepare_comes_at_its_window_and_the_loader_can_go_on(client, folder):
    is_broken = threading.Event()

    def prepare(table):
        if is_broken.is_set() and table["id"][0].as_py() == 65:
            raise KeyError("no such token")
        return table

    stream = client.stream_from_files("s", folder, window=1, prepare=prepare)
    is_broken.set()
    loader, batches = stream.loader(5, seed=None), []
    with pytest.raises(KeyError, match=r"rows 0 to 60 of .*003\.parquet"):
        batches.extend(loader)
    assert len(batches) >= 11
    is_broken.clear()
    assert flat(batches + list(loader)) == list(range(ROWS))


@pytest.mark.parametrize("size", [10, 7], ids=["between batches", "within a batch"])
def test_a_window_with_other_columns_is_named(client, tmp_path, size):
    write_parquet(tmp_path, [10])
    pq.write_table(pa.table({"id": range(10)}), tmp_path / "odd.parquet")
    with pytest.raises(shuffled.SchemaError, match=r"(?=.*000\.parquet).*odd\.parquet"):
        list(client.stream_from_files("s", tmp_path, window=1).loader(size, seed=None))


def test_a_stream_takes_one_name_and_a_release_frees_its_windows(client, stream):
    loader = stream.loader(1, seed=7)
    take(loader, 1)
    assert client.list() == ["s"]
    with pytest.raises(shuffled.ConflictError, match="stream 's' exists"):
        client.dataset("s")
    stream.release()
    eventually(lambda: not copies(client))
    with pytest.raises(shuffled.ReleasedError, match="stream 's' was released"):
        list(loader)


def test_an_epoch_without_a_step_is_an_error(client, stream, folder):
    with pytest.raises(ValueError, match=f"the stream has {ROWS}"):
        list(stream.loader(ROWS + 1, seed=7, tail="drop"))
    empty = client.stream_from_files("e", folder, window=3500, prepare=lambda table: table[:0])
    assert list(empty.loader(4, seed=7, tail="keep")) == []
    with pytest.raises(ValueError, match="no step: if it has a prepare"):
        list(empty.loader(4, seed=7))
    with pytest.raises(ValueError, match="has no rows"):
        take(shuffled.mix({empty: 1}).loader(4, seed=7), 1)


def test_a_pickled_copy_and_the_asyncio_client_get_the_same_batches(
    cluster, namespace, stream, folder
):
    async def read():
        address, token = cluster.address, cluster.token
        async with await shuffled.aio.connect(address, token=token, namespace=namespace) as client:
            opened = await client.stream_from_files("s", folder, window=3500)
            return [batch async for batch in await opened.loader(16, seed=7, columns=["id"])]

    copy = pickle.loads(pickle.dumps(stream))
    assert (
        ids(asyncio.run(read())) == ids(copy.loader(16, seed=7)) == ids(stream.loader(16, seed=7))
    )


def test_windows_that_do_not_fit_spill_and_the_log_says_so_once(folder, caplog):
    with shuffled.LocalCluster(1, memory=1000) as cluster, cluster.connect() as client:
        loader = client.stream_from_files("s", folder, window=3500).loader(ROWS, seed=7)
        assert sorted(flat(loader)) == list(range(ROWS))
    [warning] = [each.message for each in caplog.records if each.levelno == logging.WARNING]
    assert "smaller window" in warning


def test_a_node_that_is_lost_in_the_middle_of_a_window_costs_no_row(folder):
    with shuffled.LocalCluster(2, lease=1) as cluster, cluster.connect() as client:
        stream = client.stream_from_files("s", folder, window=8000)
        order, loader = flat(stream.loader(ROWS, seed=7).epoch(1)), stream.loader(1, seed=7)
        loader.set_epoch(1)
        head = take(loader, 1)
        cluster.nodes[0].kill()
        assert flat(head + list(loader)) == order


def test_a_restarted_registry_remembers_what_each_shard_held(daemons, folder):
    registry, shift = daemons.start(), [0]
    stream = daemons.connect(registry).stream_from_files(
        "s", folder, window=3500, prepare=lambda table: table[shift[0] :], prepare_workers=0
    )
    order = flat(stream.loader(ROWS, seed=7))
    registry.restart()
    assert flat(stream.loader(ROWS, seed=7)) == order
    shift[0] = 1
    with pytest.raises(shuffled.ConflictError, match="gave other rows"):
        list(stream.loader(1, seed=8))
