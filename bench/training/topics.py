"""The wait for a stream's first batch, beside how well it mixes files that each hold a topic."""

import functools
import gzip
import json
import shutil
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

import shuffled
from bench.ranks import in_new_process
from bench.training import texts
from shuffled.base.units import MIB

TOPICS, PARTS, BATCH = 16, 20, 256
BLOCK_BYTES = MIB


class Files(NamedTuple):
    file_bytes: int  # before any compression
    suffix: str = ".jsonl"
    is_tokenized: bool = False


KINDS = {
    "small": Files(2 * MIB),
    "small, tokenized": Files(2 * MIB, is_tokenized=True),
    "large": Files(256 * MIB),
    "large, gzip": Files(256 * MIB, ".jsonl.gz"),
}


def fewest_topics(topics):
    """Return the fewest topics in any twentieth of an epoch's rows."""
    return min(len(np.unique(part)) for part in np.array_split(topics, PARTS))


def _write(folder, files):
    """Write files that each repeat one block of documents. Return how often each id occurs."""
    blocks, counts = -(-files.file_bytes // BLOCK_BYTES), []
    for topic in range(TOPICS):
        block, documents = bytearray(), texts.documents(topic)
        while len(block) < files.file_bytes / blocks:
            row = {"id": len(counts), "topic": topic, "text": next(documents)}
            block += f"{json.dumps(row)}\n".encode()
            counts.append(blocks)
        data = gzip.compress(block) if files.suffix.endswith(".gz") else block
        (folder / f"{topic:02}{files.suffix}").write_bytes(data * blocks)
    return counts


def _tokenized(tokenizer, table):
    import pyarrow as pa

    tokens = pa.array(texts.tokenize(tokenizer, table["text"].to_pylist()), pa.list_(pa.int32()))
    return table.drop_columns("text").append_column("input_ids", tokens)


def _run(folder, is_tokenized, expected):
    init = shuffled.torch.init  # This imports torch, which is not on the clock.
    prepare = functools.partial(_tokenized, texts.load_tokenizer()) if is_tokenized else None
    began, first_s, fewest = time.perf_counter(), None, []
    with init() as client:
        stream = client.stream_from_files("topics", folder, prepare=prepare)
        loader = shuffled.torch.DataLoader(stream, BATCH, seed=7, columns=["id", "topic"])
        for _ in range(2):
            rows = []
            for batch in loader:
                first_s = first_s or time.perf_counter() - began
                rows.append(np.stack([batch["id"], batch["topic"]]))
            ids, topics = np.hstack(rows)
            assert np.array_equal(np.bincount(ids), expected), "other rows came"
            fewest.append(fewest_topics(topics))
    return first_s, *fewest


def first_batch(bench):
    """Each run is a new process with the default window. The cluster starts on the clock."""
    yield f"{'':<18}{'each file':>13}{'first batch':>13}  fewest of {TOPICS} topics in a twentieth"
    for name, files in KINDS.items():
        files = files._replace(file_bytes=round(files.file_bytes * bench.size))
        folder = Path(tempfile.mkdtemp(dir=bench.scratch))
        expected = _write(folder, files)
        runs = [
            in_new_process(_run, folder, files.is_tokenized, expected) for _ in range(bench.repeats)
        ]
        shutil.rmtree(folder)
        seconds, (_, first, second) = np.median(runs, axis=0)[0], np.min(runs, axis=0)
        mixing = f"{first:.0f} in epoch 0, and {second:.0f} in epoch 1"
        yield f"{name:<18}{files.file_bytes / MIB:>9.1f} MiB{seconds:>11.2f} s  {mixing}"
