"""Ways from Parquet files to batches of ids and Python strings, as one of two ranks.

Each is a context that starts with nothing cached. It gives a function from an epoch to its batches.
"""

import contextlib
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

import shuffled
from bench.ranks import WORKERS

BATCH = 256
BUFFER_ROWS = 10_000  # of Hugging Face's shuffle
TAKEN_ROWS = 64 * BATCH  # by one call to Lance, which is much slower for a single batch


class Setting(NamedTuple):
    folder: str  # a path or a URL
    scratch: str  # an empty folder that the ranks share
    rank: int
    client: Any
    barrier: Any


def _batch(table):
    return {"id": table["id"].to_numpy(), "text": table["text"].to_pylist()}


@contextlib.contextmanager
def ours(at, method, is_plain=False):
    def plain(epoch):
        return map(_batch, loader)

    source = getattr(at.client, method)(at.scratch, f"{at.folder}/*.parquet")
    if is_plain:
        loader = source.loader(BATCH, seed=7, rank=at.rank, world_size=WORKERS)
    else:
        loader = shuffled.torch.DataLoader(source, BATCH, seed=7)
    yield plain if is_plain else lambda epoch: loader
    at.barrier()
    source.release()


@contextlib.contextmanager
def hugging_face(at):
    import datasets
    from datasets.distributed import split_dataset_by_node

    def batches(epoch):
        mine.set_epoch(epoch)
        return map(_batch, mine.iter(BATCH))

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # else it sleeps for 5 s in each epoch
    files = f"{at.folder}/*.parquet"
    stream = datasets.load_dataset("parquet", data_files=files, split="train", streaming=True)
    mine = split_dataset_by_node(stream, at.rank, WORKERS).shuffle(7, buffer_size=BUFFER_ROWS)
    mine = mine.with_format("arrow")
    yield batches


@contextlib.contextmanager
def lit_data(at, low_memory):
    """It reads Parquet in place, after it has made an index, by row groups or by whole files."""
    import boto3
    import litdata.streaming.downloader
    from litdata.streaming.item_loader import ParquetLoader

    def batches(epoch):
        rows = (row for row in stream)  # its own iterator would start again for each `islice`
        while some := list(itertools.islice(rows, BATCH)):
            yield {"id": [row["id"] for row in some], "text": [row["text"] for row in some]}

    # Its fastest downloader has no setting for a server without TLS.
    litdata.streaming.downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True
    # It makes several sessions in each run, which is slow. The others keep theirs from the warm-up.
    if isinstance(boto3.Session, type):
        boto3.Session = functools.cache(boto3.Session)
    litdata.index_parquet_dataset(at.folder)
    options = {"cache_dir": f"{at.scratch}/cache"} if "://" in at.folder else {}
    loader = ParquetLoader(low_memory=low_memory)
    stream = litdata.StreamingDataset(at.folder, item_loader=loader, shuffle=True, **options)
    yield batches


@contextlib.contextmanager
def lance_take(at):
    """The files are converted to a local dataset, whose rows are taken in a random order."""
    import fsspec
    import lance
    import pyarrow.dataset

    def batches(epoch):
        order = np.random.default_rng(epoch).permutation(len(converted))[at.rank :: WORKERS]
        for start in range(0, len(order), TAKEN_ROWS):
            table = converted.take(order[start : start + TAKEN_ROWS])
            yield from (_batch(table[n : n + BATCH]) for n in range(0, len(table), BATCH))

    if at.rank == 0:  # on all cores
        system, folder = fsspec.url_to_fs(at.folder)
        options = {"filesystem": system} if "://" in at.folder else {}
        files = pyarrow.dataset.dataset(system.glob(f"{folder}/*.parquet"), **options)
        lance.write_dataset(files, f"{at.scratch}/lance")
    at.barrier()
    converted = lance.dataset(f"{at.scratch}/lance")
    yield batches


STREAM, DATASET, HUGGING_FACE = "shuffled, stream", "shuffled, dataset", "Hugging Face"
PEERS = {
    HUGGING_FACE: hugging_face,
    "LitData, row groups": functools.partial(lit_data, low_memory=True),
    "LitData, whole files": functools.partial(lit_data, low_memory=False),
    "Lance": lance_take,
}
CONTENDERS = {
    STREAM: functools.partial(ours, method="stream_from_files"),
    DATASET: functools.partial(ours, method="dataset_from_files"),
    "the same, plain loader": functools.partial(ours, method="dataset_from_files", is_plain=True),
    **PEERS,
}
