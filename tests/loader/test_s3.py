"""Datasets and streams from a real S3 server: what they download, and faults of the server."""

from tests.engines.support import need

need("s3", "s3fs")

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shuffled.base.units import MIB
from shuffled.sources.loading import shards
from tests.loader.corpora import Gate, flat, in_step, take, write_parquet
from tests.s3 import proxy, server, url
from tests.support import cli, eventually, shards_in_windows
from tools.s3_server import SERVER

ROWS = 240


@pytest.fixture
def small(server, url, tmp_path, small_shards):
    server.put(f"{write_parquet(tmp_path / 'data', [20] * 12, compression=None)}/", url, True)
    return url


def upload(server, url, suffix, files, rows):
    """Rows of 1 KB that do not compress. Returns the bytes of all files."""
    for number in range(files):
        ids, rng = range(number * rows, (number + 1) * rows), np.random.default_rng(number)
        table = pa.table({"id": ids, "text": [rng.bytes(500).hex() for _ in ids]})
        if suffix == "parquet":
            pq.write_table(table, sink := pa.BufferOutputStream(), row_group_size=4000)
            data = sink.getvalue().to_pybytes()
        else:
            data = "".join(f"{json.dumps(row)}\n" for row in table.to_pylist()).encode()
        server.pipe(f"{url}/{number}.{suffix}", data)
    return server.du(url)


@pytest.mark.parametrize(
    ("suffix", "files", "rows"),
    [("parquet", 4, 2000), ("parquet", 1, 52_000), ("jsonl", 1, 26_000)],
)
def test_four_ranks_download_each_byte_once_and_nothing_that_the_daemons_hold(
    cluster, client, namespace, server, proxy, url, stack, suffix, files, rows
):
    def downloaded():
        proxy.passed["down"], count = 0, proxy.passed["down"]
        return count / total_bytes

    def load(rank):
        return len(rank.dataset_from_files("d", url))

    total_bytes = upload(server, url, suffix, files, rows)
    # One rank infers the types of JSON from the first shard.
    head_bytes = shards.PIECE_BYTES[suffix] if suffix == "jsonl" else 0
    most = 1.05 + head_bytes / total_bytes
    ranks = [stack.enter_context(cluster.connect(namespace=namespace)) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load, ranks)) == [files * rows] * 4
    assert 1 < downloaded() < most
    assert load(client) == files * rows
    assert downloaded() < 0.005  # the listing
    loaders = [
        rank.stream_from_files("s", url, window=8 * MIB).loader(500, seed=7, rank=n, world_size=4)
        for n, rank in enumerate(ranks)
    ]
    assert sorted(in_step(loaders)) == list(range(files * rows))
    assert 1 < downloaded() < most


def test_a_checkpoint_of_local_files_goes_on_with_their_copy_on_s3(client, small, tmp_path):
    local = client.stream_from_files("local", tmp_path / "data", window=3000).loader(8, seed=7)
    remote = client.stream_from_files("remote", small, window=3000).loader(8, seed=7)
    take(local, 11)
    remote.load_state_dict(local.state_dict())
    assert flat(remote) == flat(local)


def test_a_server_that_is_down_for_20_seconds_only_delays_a_stream(client, proxy, small):
    stream = client.stream_from_files("s", small, window=3000)
    order, loader = flat(stream.loader(8, seed=7)), stream.loader(8, seed=7)
    eventually(lambda: not shards_in_windows(client))
    head, proxy.target = take(loader, 1), None
    proxy.cut_all()
    (recovery := threading.Timer(20, setattr, [proxy, "target", SERVER])).start()
    try:
        assert flat(head + list(loader)) == order
        assert proxy.target == SERVER
    finally:
        recovery.cancel()
        recovery.join()


def test_a_server_that_stays_down_is_named_and_the_loader_goes_on_later(
    client, proxy, small, set_limits
):
    set_limits(OUTAGE_S=0.1)
    loader, proxy.target = client.stream_from_files("s", small).loader(8, seed=7), None
    proxy.cut_all()
    with pytest.raises(OSError, match=rf"{small}/\d+\.parquet: the server has failed"):
        take(loader, 1)
    proxy.target = SERVER
    assert sorted(flat(loader)) == list(range(ROWS))


@pytest.mark.parametrize(
    ("change", "error", "complaint"),
    [
        (lambda data: data[:-100], OSError, "has changed since it was listed"),
        (lambda data: data + b"more", OSError, "has changed since it was listed"),
        (
            lambda data: data.replace(b"row 10", b"cow 10"),
            OSError,
            "has changed since it was listed",
        ),
        (None, FileNotFoundError, ""),
    ],
    ids=["truncated", "grown", "replaced", "deleted"],
)
def test_a_file_that_changes_between_epochs_is_named(
    client, server, small, change, error, complaint
):
    loader, name = client.stream_from_files("s", small).loader(8, seed=7), f"{small}/005.parquet"
    assert sorted(flat(loader)) == list(range(ROWS))
    eventually(lambda: not shards_in_windows(client))
    if change:
        server.pipe(name, change(server.cat(name)))
    else:
        server.rm(name)
    with pytest.raises(error, match=f"{name}.*{complaint}"):
        list(loader)


def test_a_file_that_was_uploaded_in_part_is_named(client, server, small):
    server.pipe(name := f"{small}/005.parquet", server.cat(name)[:-100])
    with pytest.raises(ValueError, match=name):
        client.dataset_from_files("d", small)


def test_a_cache_on_s3_serves_a_copy_of_the_files_and_can_be_pruned(
    cluster, namespace, server, small, url, tmp_path
):
    gate, cache = Gate(tmp_path / "gate").open(), f"{url}/prepared"

    def load(paths):
        with cluster.connect(namespace=f"{namespace} {len(gate.calls())} {paths}") as client:
            dataset = client.dataset_from_files("d", paths, prepare=gate, cache=cache)
            assert flat(dataset.loader(ROWS, seed=None)) == list(range(ROWS))
            dataset.release()
        return len(gate.calls())

    assert (load(small), load(tmp_path / "data")) == (12, 12)
    assert "d, by Gate" in cli("cache", "ls", cache).stdout
    assert "removed 0 entries" in cli("cache", "prune", cache, "--max-age", "1d").stdout
    cli("cache", "prune", cache, "--max-size", "0")
    assert "has 0 entries" in cli("cache", "ls", cache).stdout
    assert load(small) == 24
