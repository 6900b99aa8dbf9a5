"""Folders of files whose rows are numbered, and what the tests ask of loaders."""

import itertools
import json
import os
import time
from pathlib import Path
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


class Gate:
    """A `prepare` that notes its calls, and holds them up until it is opened.

    It lets the few rows pass on which it is tried. With `holds`, it holds up only the table that
    begins with that id.
    """

    def __init__(self, folder, holds=None):
        self.folder, self.holds = Path(folder), holds
        self.folder.mkdir(exist_ok=True)

    def __call__(self, table):
        if len(table) > 8:
            first = table["id"][0].as_py()
            (self.folder / f"{os.getpid()} {first} {time.time_ns()}").touch()
            until = time.monotonic() + 60
            while self.holds in (None, first) and not self.is_open and time.monotonic() < until:
                time.sleep(0.02)
        return table

    @property
    def is_open(self):
        return (self.folder / "open").exists()

    def open(self):
        (self.folder / "open").touch()
        return self

    def calls(self):
        """Return the process and the first id of each call."""
        return [tuple(map(int, path.name.split()[:2])) for path in self.folder.glob("* *")]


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
