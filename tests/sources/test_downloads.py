"""Which requests the files of a server cost, here with fsspec's file system in memory."""

import gzip
import io
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shuffled.base.units import KIB
from shuffled.sources import downloads
from shuffled.sources.formats import lines, parquet
from shuffled.sources.loading import cutting, shards
from tests.loader.corpora import flat, numbered, write_jsonl
from tests.sources.test_loading import CSV, JSONL, tar


class Server:
    def __init__(self, url):
        self.url, self.sizes, self.before_a_request = url, [], lambda path, start: None

    def put(self, name, data):
        MemoryFileSystem().pipe(f"{self.url}/{name}", data)
        return len(data)

    def put_parquet(self, name, table, **options):
        pq.write_table(table, sink := io.BytesIO(), **options)
        return self.put(name, sink.getvalue())


@pytest.fixture
def server(namespace, monkeypatch):
    def cat_file(self, path, start=None, end=None):
        server.before_a_request(path, start)
        data = self.store[path].getvalue()[start:end]
        server.sizes.append(len(data))
        return data

    server = Server(f"memory://{namespace}")
    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    return server


SAMPLED = {
    "a.jsonl": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL),
    "a.csv": CSV,
    "a.tar": tar({f"{number}.text": b"x" for number in range(20)}),
}


@pytest.mark.parametrize("name", SAMPLED)
def test_the_rows_that_give_the_types_are_downloaded_by_one_rank_for_all(
    cluster, client, namespace, stack, server, name
):
    size_bytes = server.put(name, SAMPLED[name])
    ranks = [client, stack.enter_context(cluster.connect(namespace=namespace))]
    with ThreadPoolExecutor(2) as pool:
        dataset, _ = pool.map(lambda rank: rank.dataset_from_files("d", server.url), ranks)
    # The rank that has found the types need not be the one that loads the shard.
    assert (for_dataset := sum(server.sizes)) in (size_bytes, 2 * size_bytes)
    for stream in [rank.stream_from_files("s", server.url) for rank in ranks]:
        [batch] = stream.loader(len(dataset), seed=None)
        assert batch.equals(dataset.take(range(len(dataset))))
    # The second rank may come too late for the first one's window.
    assert sum(server.sizes) in [for_dataset + loads * size_bytes for loads in (1, 2)]


def test_small_files_are_downloaded_side_by_side(client, server):
    for number in range(4):
        server.put_parquet(f"{number}.parquet", numbered(5 * number, 5 * number + 5))
    everyone = threading.Barrier(4)
    server.before_a_request = lambda path, start: everyone.wait(30)
    assert flat(client.dataset_from_files("d", server.url).loader(5, seed=None)) == [*range(20)]


@pytest.mark.parametrize("ahead_bytes", [1, 300 * KIB, 10**9])
def test_of_a_large_parquet_file_only_the_wanted_columns_are_downloaded(
    client, server, monkeypatch, ahead_bytes
):
    monkeypatch.setattr(parquet, "_GROUPS_AHEAD_BYTES", ahead_bytes)
    monkeypatch.setattr(downloads, "_REQUEST_BYTES", 100 * KIB)
    values = np.random.default_rng(0).integers(0, 2**62, (12, 80_000))
    table = pa.table({f"c{number}": each for number, each in enumerate(values[:10])})
    table = table.append_column("pair", pa.StructArray.from_arrays(values[10:], ["a", "b"]))
    size_bytes = server.put_parquet("a.parquet", table, row_group_size=8000)
    threads, wanted = Counter(), ["pair", "c1"]
    server.before_a_request = lambda *_: threads.update([threading.current_thread().name])
    with mock.patch.dict(shards.PIECE_BYTES, parquet=size_bytes // 2):
        dataset = client.dataset_from_files("d", server.url, columns=wanted)
    assert dataset.take(range(len(table))).equals(table.select(wanted))
    if ahead_bytes > 1:
        assert sum(server.sizes) < 0.28 * size_bytes
        assert threads["shuffled-loading"] == dataset.shards == 2  # which ask only for the footer


@pytest.mark.parametrize("wanted", ["time", "c1"])
def test_each_shard_downloads_only_its_own_int96_times(client, server, monkeypatch, wanted):
    monkeypatch.setattr(downloads, "_REQUEST_BYTES", 100 * KIB)
    values = np.random.default_rng(0).integers(0, 2**62, (10, 160_000))
    table = pa.table({f"c{number}": each for number, each in enumerate(values[1:])})
    table = table.append_column("time", pa.array(values[0], pa.timestamp("ns")))
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    size_bytes = server.put_parquet("a.parquet", table, row_group_size=20_000, **options)
    with mock.patch.dict(shards.PIECE_BYTES, parquet=size_bytes // 8):
        dataset = client.dataset_from_files("d", server.url, columns=[wanted])
    assert dataset.shards >= 8
    assert dataset.take(range(len(table))).equals(table.select([wanted]))
    assert sum(server.sizes) < 0.22 * size_bytes  # a tenth, and a footer for each shard


def test_a_file_that_is_cut_at_a_line_while_it_is_read_is_named(client, tmp_path, monkeypatch):
    def prepare(table):
        path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:20_000]))
        return table

    monkeypatch.setattr(lines, "BATCH_BYTES", 100_000)
    monkeypatch.setattr(cutting, "TABLE_BYTES", 100_000)
    path = write_jsonl(tmp_path / "a.jsonl", [{"id": number} for number in range(30_000)])
    with pytest.raises(OSError, match=r"a\.jsonl has changed since it was listed"):
        client.dataset_from_files("d", path, prepare=prepare)
