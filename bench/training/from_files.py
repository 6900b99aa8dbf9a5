"""From Parquet files to batches: all contenders in turns, on the same two ranks."""

import contextlib
import functools
import itertools
import logging
import os
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import shuffled
from bench import turns
from bench.ranks import STOP_S, WORKERS, process, receive
from bench.training.contenders import CONTENDERS, DATASET, HUGGING_FACE, PEERS, STREAM, Setting
from bench.training.corpora import ROW_BYTES, Shape
from shuffled.base.units import GIB

WARM_UP = Shape(4, 1024)


def _run(name, at, epochs):
    """The seconds to the first batch and of each epoch, and the ids. 0 `epochs` is one batch."""
    at.barrier()
    began, seconds, ids = time.perf_counter(), [], []
    with CONTENDERS[name](at) as batches_of:
        for epoch in range(epochs or 1):
            ids.append([])
            for batch in itertools.islice(batches_of(epoch), None if epochs else 1):
                seconds = seconds or [time.perf_counter() - began]
                assert len(batch["text"][-1]) == ROW_BYTES
                ids[-1].append(np.asarray(batch["id"]))
            at.barrier()
            seconds.append(time.perf_counter() - began)
            began = time.perf_counter()
    return seconds, ids


def _serve(pipe, rank, scratch):
    # LitData counts the hosts by LOCAL_WORLD_SIZE, and shuffled shares the cores by it.
    os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(WORKERS))
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "MASTER_ADDR": "127.0.0.1"}
    os.environ |= {"HF_HOME": f"{scratch}/hf", "TQDM_DISABLE": "1"}
    import torch.distributed as dist

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    dist.init_process_group("gloo", f"file://{scratch}/store", rank=rank, world_size=WORKERS)
    init, began = shuffled.torch.init, time.perf_counter()
    with init() as client, contextlib.redirect_stdout(None):
        pipe.send(time.perf_counter() - began)
        while order := pipe.recv():
            name, folder, place, epochs = order
            pipe.send(_run(name, Setting(folder, place, rank, client, dist.barrier), epochs))
    pipe.send("stopped")


class Ranks:
    def __init__(self, stack, scratch, corpora):
        self._scratch, self._corpora, self._warm = scratch, corpora, set()
        self._pipes = [stack.enter_context(process(_serve, n, scratch)) for n in range(WORKERS)]
        self.start_s = max(map(receive, self._pipes))
        stack.callback(self._stop)

    def _stop(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for pipe in self._pipes:
            pipe.poll(STOP_S)

    def _measure(self, name, shape, on_s3, epochs):
        """The seconds of the slower rank, and then the mean number of labels in a batch."""
        place = tempfile.mkdtemp(dir=self._scratch)
        for pipe in self._pipes:
            pipe.send((name, self._corpora.folder(shape, on_s3), place, epochs))
        seconds, ids = zip(*map(receive, self._pipes), strict=True)
        shutil.rmtree(Path(place))
        for epoch in zip(*ids, strict=True) if epochs else ():
            came = np.sort(np.concatenate([batch for rank in epoch for batch in rank]))
            assert np.array_equal(came, np.arange(shape.rows)), f"{name} gave other rows"
        labels = [len(np.unique(batch // shape.file_rows)) for rank in ids for batch in rank[0]]
        return [*np.max(seconds, axis=0), np.mean(labels)]

    def medians(self, names, shape, on_s3, epochs, repeats):
        """A first run on a few rows imports what each contender needs."""
        for name in names:
            if (name, on_s3) not in self._warm:
                self._measure(name, WARM_UP, on_s3, 1)
                self._warm.add((name, on_s3))
        self._corpora.folder(shape, on_s3)
        runs = (functools.partial(self._measure, name, shape, on_s3, epochs) for name in names)
        rounds = itertools.islice(turns.rounds(*runs, warm_bytes=GIB), repeats)
        return dict(zip(names, np.median(list(rounds), axis=0), strict=True))


def epochs(bench, shape, on_s3):
    found = bench.ranks.medians(list(CONTENDERS), shape, on_s3, 2, bench.repeats)
    yield f"{'':<24}{'first batch':>12}{'first epoch':>12}{'next epoch':>12}  labels in a batch"
    for name, (*seconds, labels) in found.items():
        times = "".join(f"{each:>10.2f} s" for each in seconds)
        yield f"{name:<24}{times}  {labels:.1f} of {shape.files}"
    _, first, later, _ = np.min([found[name] for name in PEERS], axis=0)
    yield _first_batch_ratio(found)
    for name in (STREAM, DATASET):
        yield f"first epoch of {name}: {first / found[name][1]:.2f} times as fast as the best peer"
    yield f"next epoch of {DATASET}: {later / found[DATASET][2]:.2f} times as fast as the best peer"
    yield f"off the clock, shuffled.torch.init took {bench.ranks.start_s:.2f} s"


def first_batch(bench, shape, on_s3):
    found = bench.ranks.medians([STREAM, HUGGING_FACE], shape, on_s3, 0, bench.repeats)
    for name, (seconds, *_) in found.items():
        yield f"{name:<24}{seconds:>10.2f} s to the first batch"
    yield _first_batch_ratio(found)


def _first_batch_ratio(found):
    ratio = found[STREAM][0] / found[HUGGING_FACE][0]
    return f"first batch of {STREAM}: {ratio:.2f} times the wait for {HUGGING_FACE}"
