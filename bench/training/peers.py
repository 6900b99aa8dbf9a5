"""What the loader is measured against, each in the fastest plain way that its docs offer."""

import contextlib
import functools
import logging
import os
import tempfile
import time
import warnings

import numpy as np

from bench import workloads
from bench.contenders import WORKERS
from bench.ranks import on_ranks
from bench.training.ours import BATCH, EPOCH, sample, summariser

_verify = functools.partial(workloads.verify, EPOCH)


def _matrix(shards):
    batches = map(EPOCH.batch, shards)
    return np.vstack([np.hstack([b["id"][:, None], b["x"].view(np.int64)]) for b in batches])


@contextlib.contextmanager
def _gloo_job(rank, folder, reuse):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORKERS)
    rows, rng = _matrix(range(rank, EPOCH.maps, WORKERS)), np.random.default_rng()
    kept = [np.ones((len(rows) * 51 // 50, rows.shape[1]), np.int64) for _ in range(2 * reuse)]

    def room(number, count):  # NumPy's memory has huge pages, and torch's has not
        return kept[number][:count] if reuse else np.empty((count, rows.shape[1]), np.int64)

    def run():
        targets = rng.integers(0, WORKERS, len(rows), np.uint8)
        outgoing = torch.from_numpy(np.bincount(targets, minlength=WORKERS))
        dist.all_to_all_single(incoming := torch.empty_like(outgoing), outgoing)
        by_target = rows.take(targets.argsort(kind="stable"), 0, room(0, len(rows)), "clip")
        arrived = room(1, count := int(incoming.sum()))
        tensors = map(torch.from_numpy, (arrived, by_target))
        dist.all_to_all_single(*tensors, incoming.tolist(), outgoing.tolist())
        del by_target, tensors
        return arrived.take(rng.permutation(count), 0, room(0, count), "clip")

    summarise = summariser(EPOCH, rank, WORKERS, dict)
    yield run, lambda out: summarise([{"id": out[:, 0].copy(), "x": out[:, 1:]}])


@contextlib.contextmanager
def gloo(reuse):
    """Rows go to random ranks by one all-to-all, and each rank permutes its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        on_ranks(_gloo_job, _verify, folder, reuse) as run,
    ):
        yield run


def _table(shard):
    import pyarrow as pa

    batch = EPOCH.batch(shard)
    kind, count = pa.binary(batch["x"].shape[1]), len(batch["id"])
    x = pa.Array.from_buffers(kind, count, [None, pa.py_buffer(batch["x"])])
    return pa.table({"id": batch["id"], "x": x})


def _arrays(table):
    x = table["x"].combine_chunks()
    data = np.frombuffer(x.buffers()[-1], np.uint8, len(x) * (EPOCH.row_bytes - 8))
    return {"id": table["id"].to_numpy(), "x": data.reshape(len(x), -1)}


@contextlib.contextmanager
def ray_data():
    """`random_shuffle` of blocks in its object store, before which no batch can come."""
    import ray

    quiet = {"include_dashboard": False, "log_to_driver": False, "logging_level": "ERROR"}
    with ray.init(address="local", num_cpus=WORKERS, object_store_memory=6 << 30, **quiet):
        ray.data.DataContext.get_current().enable_progress_bars = False
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        data = ray.data.from_arrow_refs([ray.put(_table(n)) for n in range(EPOCH.maps)])
        summarise = summariser(EPOCH, 0, 1, dict)

        def run():
            began = time.perf_counter()
            shuffled = data.random_shuffle().materialize()
            seconds = time.perf_counter() - began
            _verify([summarise([_arrays(table) for table in ray.get(shuffled.to_arrow_refs())])])
            return seconds

        yield run


@contextlib.contextmanager
def _hugging_face_job(rank, folder):
    import datasets

    dataset, seeds = datasets.load_from_disk(folder), iter(range(1000))

    def run():
        mine = dataset.shuffle(seed=next(seeds), keep_in_memory=True).shard(WORKERS, rank)
        return [sample(_arrays(table)) for table in mine.with_format("arrow").iter(BATCH)]

    yield run, summariser(EPOCH, rank, WORKERS, sample)


@contextlib.contextmanager
def hugging_face():
    """A global shuffle of memory-mapped Arrow files, read as Arrow, its fastest format."""
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        table = pa.concat_tables(map(_table, range(EPOCH.maps)))
        table = table.cast(pa.schema({"id": pa.int64(), "x": pa.large_binary()}))
        datasets.Dataset(table, fingerprint="epoch").save_to_disk(folder)
        del table
        with on_ranks(_hugging_face_job, _verify, folder) as run:
            yield run


@contextlib.contextmanager
def _mosaic_job(rank, folder):
    import torch.distributed as dist
    from streaming import StreamingDataset

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank)}
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(WORKERS))
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORKERS)
    dataset = StreamingDataset(
        local=f"{folder}/mds", shuffle=True, batch_size=BATCH, predownload=256 * BATCH
    )

    def run():
        ids, words = zip(*((row["id"], row["x"][:8]) for row in dataset), strict=True)
        return [{"id": np.array(ids), "x": np.frombuffer(b"".join(words), np.uint8)}]

    yield run, summariser(EPOCH, rank, WORKERS, sample)


@contextlib.contextmanager
def mosaic():
    """Uncompressed local MDS shards with the default shuffle, and no cost for collating."""
    from streaming import MDSWriter

    with tempfile.TemporaryDirectory() as folder:
        with MDSWriter(out=f"{folder}/mds", columns={"id": "int", "x": "bytes"}) as writer:
            for batch in map(EPOCH.batch, range(EPOCH.maps)):
                for number, x in zip(batch["id"].tolist(), batch["x"], strict=True):
                    writer.write({"id": number, "x": x.tobytes()})
        with on_ranks(_mosaic_job, _verify, folder) as run:
            yield run
