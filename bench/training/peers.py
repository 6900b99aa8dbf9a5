"""What the loader is measured against, each in the fastest plain way that its docs offer."""

import contextlib
import functools
import logging
import os
import tempfile
import warnings

import numpy as np

from bench import tables, workloads
from bench.ranks import WORKERS, on_ranks
from bench.training.ours import BATCH, EPOCH, sample, summariser

_verify = functools.partial(workloads.verify, EPOCH)


def _matrix(workload, shards):
    batches = map(workload.batch, shards)
    return np.vstack([np.hstack([b["id"][:, None], b["x"].view(np.int64)]) for b in batches])


@contextlib.contextmanager
def _gloo_job(rank, workload, folder, reuse):
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORKERS)
    rows, rng = _matrix(workload, range(rank, workload.maps, WORKERS)), np.random.default_rng()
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

    summarise = summariser(workload, rank, WORKERS, dict)
    yield run, lambda out: summarise([{"id": out[:, 0].copy(), "x": out[:, 1:]}])


@contextlib.contextmanager
def gloo(reuse, workload=EPOCH):
    """Rows go to random ranks by one all-to-all, and each rank permutes its own."""
    with (
        tempfile.TemporaryDirectory() as folder,
        on_ranks(
            _gloo_job, functools.partial(workloads.verify, workload), workload, folder, reuse
        ) as run,
    ):
        yield run


@contextlib.contextmanager
def _hugging_face_job(rank, folder):
    import datasets

    dataset, seeds = datasets.load_from_disk(folder), iter(range(1000))

    def run():
        mine = dataset.shuffle(seed=next(seeds), keep_in_memory=True).shard(WORKERS, rank)
        return [sample(tables.arrays(table)) for table in mine.with_format("arrow").iter(BATCH)]

    yield run, summariser(EPOCH, rank, WORKERS, sample)


@contextlib.contextmanager
def hugging_face():
    """A global shuffle of memory-mapped Arrow files, read as Arrow, its fastest format."""
    import datasets
    import pyarrow as pa

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        table = pa.concat_tables(tables.table(EPOCH, shard) for shard in range(EPOCH.maps))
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
