"""Folders of files whose rows are numbered, and what the tests ask of loaders."""

import itertools
import json
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shuffled.sources.loading import shards


def numbered(start, stop):
    ids = np.arange(start, stop)
    return pa.table({"id": ids, "text": [f"row {number}" for number in ids]})


def write_parquet(folder, sizes, first=0, **options):
    folder.mkdir(exist_ok=True)
    bounds = itertools.pairwise(np.cumsum([first, *sizes]))
    for number, (start, stop) in enumerate(bounds):
        pq.write_table(numbered(start, stop), folder / f"{number:03}.parquet", **options)
    return folder


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def a_shard_for_each_file():
    return mock.patch.object(shards, "GROUP_BYTES", (1, 1))


def ids(batches):
    return [batch["id"].to_pylist() for batch in batches]


def flat(batches):
    return [number for batch in ids(batches) for number in batch]


def take(loader, steps):
    return list(itertools.islice(loader, steps))


def in_step(loaders, steps=None):
    """The rows of all ranks, in the order of their positions."""
    rows = []
    for batches in itertools.islice(zip(*loaders, strict=True), steps):
        rows += flat(batches)
        assert all(each.state_dict() == loaders[0].state_dict() for each in loaders)
    return rows
