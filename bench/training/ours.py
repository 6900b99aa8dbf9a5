"""The loader's contenders."""

import contextlib
import functools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

import shuffled
from bench import hosts, workloads
from bench.ranks import WORKERS, on_ranks

EPOCH = workloads.WORKLOADS["epoch"]
BATCH = 256
LARGE = workloads.Workload(rows=1 << 14, row_bytes=100_000, maps=16, keyed=False)


@contextlib.contextmanager
def stored(workload, **node_options):
    """A cluster with the dataset "d", of which each host has written its share."""
    with hosts.cluster(**node_options) as cluster:
        for host in range(hosts.NODES):
            with cluster.connect(host) as client:
                dataset = client.dataset("d", shards=workload.maps)
                for shard in range(host, workload.maps, hosts.NODES):
                    dataset.write(shard, workload.batch(shard))
        yield cluster


@contextlib.contextmanager
def _opened(cluster, rank):
    with cluster.connect(rank) as client:
        yield client.dataset("d")


def sample(batch):
    """What is kept of a batch that a trainer would drop: each row's id and first word."""
    return {"id": batch["id"], "x": batch["x"].view(np.uint64)[:, 0].copy()}


def summariser(workload, rank, ranks, keep):
    mine = range(rank, workload.maps, ranks)
    expected = workloads.fingerprint(keep(workload.batch(shard)) for shard in mine)
    return lambda batches: workloads.summarise(expected, batches)


@contextlib.contextmanager
def _epoch_job(rank, cluster, workload, keep, as_tensors):
    def run():
        if as_tensors:
            return [keep({name: each.numpy() for name, each in batch.items()}) for batch in loader]
        return [keep(batch) for batch in loader]

    with _opened(cluster, rank) as dataset:
        new = shuffled.torch.DataLoader if as_tensors else shuffled.Dataset.loader
        loader = new(dataset, BATCH, seed=7, rank=rank, world_size=WORKERS)
        yield run, summariser(workload, rank, WORKERS, keep)


@contextlib.contextmanager
def epoch(keep, workload=EPOCH, as_tensors=False):
    verify, arguments = functools.partial(workloads.verify, workload), (workload, keep, as_tensors)
    with stored(workload) as cluster, on_ranks(_epoch_job, verify, cluster, *arguments) as run:
        yield run


@contextlib.contextmanager
def first_batch():
    """From a client that has never seen the dataset."""

    def run():
        began = time.perf_counter()
        with _opened(cluster, 0) as fresh:
            batch = next(fresh.loader(BATCH, seed=7, rank=0, world_size=WORKERS).epoch(0))
            seconds = time.perf_counter() - began
        assert workloads.fingerprint([batch]) == workloads.fingerprint([dataset.take(batch["id"])])
        return seconds

    with stored(EPOCH) as cluster, _opened(cluster, 0) as dataset:
        yield run


@contextlib.contextmanager
def _waiting_job(rank, cluster, steps, step_s):
    def run():
        batches, waited_s, ids = loader.epoch(loader.current_epoch + 1), 0.0, []
        start = time.perf_counter()
        for _ in range(steps):
            began = time.perf_counter()
            ids.append(next(batches)["id"])
            waited_s += (now := time.perf_counter()) - began
            while time.perf_counter() < now + step_s:  # holds the GIL, as Python code does
                pass
        assert len(np.unique(ids)) == steps * BATCH
        return waited_s, time.perf_counter() - start

    with _opened(cluster, rank) as dataset:
        loader = dataset.loader(BATCH, seed=7)
        yield run, tuple


def waiting(steps=500, step_s=0.01):
    """The seconds that a loop of pure Python waits for batches, and those that it takes in all."""
    with stored(EPOCH) as cluster:
        arguments = (_waiting_job, lambda summaries: summaries[0], cluster, steps, step_s)
        with on_ranks(*arguments, ranks=1) as run:
            return np.median([run() for _ in range(3)], axis=0)


def _drop_from_cache(folder):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _timed_cold(folder, read):
    _drop_from_cache(folder)
    began = time.perf_counter()
    batches = list(map(sample, read()))
    seconds = time.perf_counter() - began
    return seconds, batches


@contextlib.contextmanager
def _cold(folder, read):
    summarise = summariser(LARGE, 0, 1, sample)

    def run():
        seconds, batches = _timed_cold(folder, read)
        summary = summarise(batches)
        assert (summary["rows"], summary["difference"] % 2**64) == (LARGE.rows, 0)
        return seconds

    yield run


@contextlib.contextmanager
def from_spill():
    with (
        tempfile.TemporaryDirectory() as folder,
        stored(LARGE, memory=0, dir=folder) as cluster,
        _opened(cluster, 0) as dataset,
    ):
        loader = dataset.loader(32, seed=7)
        with _cold(folder, lambda: loader.epoch(loader.current_epoch)) as run:
            yield run


@contextlib.contextmanager
def from_a_file(threads):
    """The same rows in random order by `preadv`, unchecked, straight into their batches."""

    def load(rows):
        data = np.empty((len(rows), LARGE.row_bytes), np.uint8)
        for row, into in zip(rows.tolist(), data, strict=True):
            os.preadv(file.fileno(), [into], row * LARGE.row_bytes)
        return {"id": data[:, :8].copy().view(np.int64)[:, 0], "x": data[:, 8:]}

    def read():
        return pool.map(load, np.random.default_rng().permutation(LARGE.rows).reshape(-1, 32))

    with (
        tempfile.TemporaryDirectory() as folder,
        Path(folder, "rows").open("w+b", buffering=0) as file,
        ThreadPoolExecutor(threads) as pool,
    ):
        for shard in range(LARGE.maps):
            batch = LARGE.batch(shard)
            file.write(np.hstack([batch["id"][:, None].view(np.uint8), batch["x"]]))
        with _cold(folder, read) as run:
            yield run


@contextlib.contextmanager
def _memory_job(rank, cluster):
    def run():
        rows = peak = 0
        for step, batch in enumerate(dataset.loader(BATCH, seed=7).epoch(0)):
            rows += len(batch["id"])
            if step % 16 == 0:
                memory = psutil.Process().memory_info()
                peak = max(peak, memory.rss - memory.shared)  # which leaves out the node's pages
        assert rows == len(dataset)
        return peak / 2**20

    with _opened(cluster, rank) as dataset:
        yield run, float


@contextlib.contextmanager
def peak_memory(rows):
    workload = workloads.Workload(rows, 1024, maps=rows >> 16, keyed=False)
    with (
        stored(workload, memory="3GiB") as cluster,
        on_ranks(_memory_job, max, cluster, ranks=1) as run,
    ):
        yield run
