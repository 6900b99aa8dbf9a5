"""Ways from JSON Lines to one shuffled epoch of int32 tensors of packed tokens.

Each is a context that gives the batches. It keeps what it has prepared in the job's cache, and uses
what an earlier process has left there.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

import shuffled
from bench.training import texts
from bench.training.texts import END, FILLER, LENGTH

BATCH = 32
CHUNK_ROWS = 8012  # LitData's guide to pretraining puts so many rows into a chunk.


class Job(NamedTuple):
    paths: list[Path]
    cache: Path
    is_stale: bool  # A file has changed since the cache was filled.
    tokenizer: Any


class Contender(NamedTuple):
    library: str  # This module is imported before the clock starts.
    epoch: Callable


def prepare(tokenizer, table, has_labels=False):
    tokens = texts.tokenize(tokenizer, table["text"].to_pylist())
    rows = shuffled.pack(tokens, LENGTH, separator=END, pad={"input_ids": FILLER})
    return rows if has_labels else {"input_ids": rows["input_ids"].astype(np.int32)}


@contextlib.contextmanager
def ours(job, method="dataset_from_files", has_labels=False):
    function = functools.partial(prepare, job.tokenizer, has_labels=has_labels)
    with shuffled.torch.init() as client:
        source = getattr(client, method)("text", job.paths, prepare=function, cache=job.cache)
        yield (batch["input_ids"] for batch in shuffled.torch.DataLoader(source, BATCH, seed=7))


def _packed(tokenizer, documents):
    """Return the tokens of the documents in one array, which is padded to whole rows."""
    sequences = texts.tokenize(tokenizer, documents)
    for sequence in sequences:
        sequence.append(END)
    count = sum(map(len, sequences))
    tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int32, count)
    return np.pad(tokens, (0, -count % LENGTH), constant_values=FILLER)


def _packed_table(table, tokenizer):
    tokens = _packed(tokenizer, table["text"].to_pylist())
    return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(tokens, LENGTH)})


@contextlib.contextmanager
def hugging_face(job, num_proc, by_file=False):
    """The rows stay in Arrow, which is the fastest format for both `map` and `iter`.

    With `by_file`, each file is a dataset of its own, so that a change spares the others.
    """
    import datasets
    import torch

    def prepared(paths):
        options = {"split": "train", "cache_dir": str(job.cache)}
        raw = datasets.load_dataset("json", data_files=list(map(str, paths)), **options)
        options = {"batched": True, "remove_columns": "text", "num_proc": num_proc}
        options["fn_kwargs"] = {"tokenizer": job.tokenizer}
        return raw.with_format("arrow").map(_packed_table, **options)

    def tensor(table):
        tokens = table["input_ids"].combine_chunks().flatten().to_numpy()
        return torch.from_numpy(tokens.reshape(-1, LENGTH))

    if by_file:
        rows = datasets.concatenate_datasets([prepared([path]) for path in job.paths])
    else:
        rows = prepared(job.paths)
    yield map(tensor, rows.shuffle(seed=7, keep_in_memory=True).with_format("arrow").iter(BATCH))


def _packed_file(path, tokenizer):
    yield _packed(tokenizer, texts.read(Path(path)))


@contextlib.contextmanager
def lit_data(job, num_workers):
    """LitData does not notice a change, so it is told of one. Forks spare it all imports."""
    import litdata

    output = job.cache / "optimized"
    os.environ["DATA_OPTIMIZER_CACHE_FOLDER"] = str(job.cache / "chunks")
    os.environ["DATA_OPTIMIZER_DATA_CACHE_FOLDER"] = str(job.cache / "data")
    if num_workers > 1:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers fill the cores.
    if job.is_stale or not output.exists():
        litdata.optimize(
            functools.partial(_packed_file, tokenizer=job.tokenizer),
            list(map(str, job.paths)),
            str(output),
            chunk_size=CHUNK_ROWS * LENGTH,
            item_loader=litdata.TokensLoader(),
            num_workers=num_workers,
            mode="overwrite" if job.is_stale else None,
            start_method="fork",
            verbose=False,
        )
    loader = litdata.TokensLoader(block_size=LENGTH)
    rows = litdata.StreamingDataset(str(output), item_loader=loader, shuffle=True, drop_last=False)
    yield litdata.StreamingDataLoader(rows, batch_size=BATCH)


def _contender(library, epoch, **options):
    return Contender(library, functools.partial(epoch, **options))


OURS = "shuffled.torch"
USUAL = {
    "shuffled": _contender(OURS, ours),
    "datasets": _contender("datasets", hugging_face, num_proc=None),
    "datasets-1": _contender("datasets", hugging_face, num_proc=1),
    "datasets-2": _contender("datasets", hugging_face, num_proc=2),
    "litdata-1": _contender("litdata", lit_data, num_workers=1),
    "litdata-2": _contender("litdata", lit_data, num_workers=2),
}
CONTENDERS = USUAL | {
    "shuffled-stream": _contender(OURS, ours, method="stream_from_files"),
    "shuffled-labels": _contender(OURS, ours, has_labels=True),
    "datasets-by-file": _contender("datasets", hugging_face, num_proc=None, by_file=True),
}
