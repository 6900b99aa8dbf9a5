"""The three readers of files, which are the command, a dataset and a stream, behind one class."""

import itertools
import json
import secrets
import shlex

import numpy as np
import pytest

from tests.file_job.support import lines_of, put, records_of, table_of

# With these, a few hundred rows make many splits and batches, and buckets that exceed the memory.
BEYOND_MEMORY = {
    "SPLIT_BYTES": 3000,
    "PARSED_BYTES": 2000,
    "STEP_BYTES": 4000,
    "LEAST_WORKER_BYTES": 10_000,
}


def flags_of(format=None, columns=None, format_options=None):
    """Spell a loader's arguments as the flags of the command."""
    words = ["--format", format] if format else []
    words += ["--columns", ",".join(columns)] if columns else []
    for name, value in (format_options or {}).items():
        if isinstance(value, bool):
            words.append(f"--{'' if value else 'no-'}{name}")
        elif name == "types":
            words += [f"--type={column}={kind}" for column, kind in value.items()]
        else:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return shlex.join(words)


def put_all(files):
    """Write a dict of names and contents. A list becomes JSON Lines, and an array an .npy file."""
    for name, content in files.items():
        if isinstance(content, np.ndarray):
            np.save(put(name, b""), content)
        elif isinstance(content, list):
            put(name, "".join(json.dumps(row) + "\n" for row in content))
        else:
            put(name, content)


def spelled(value):
    """Spell a value so that 1, 1.0 and True differ, NaN equals NaN, and keys have no order."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {spelled(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(spelled, value)) + "]"
    return value.isoformat() if hasattr(value, "isoformat") else repr(value)


def in_order(rows):
    return list(map(spelled, rows))


def in_any_order(rows):
    return sorted(map(spelled, rows))


def rows_of(paths):
    """Read files that the command has written. The cells of CSV stay text."""
    suffix = paths[0].suffixes[0]
    if suffix == ".jsonl":
        return list(map(json.loads, lines_of(paths)))
    if suffix in (".csv", ".tsv"):
        files = [records_of(path, ",\t"[suffix == ".tsv"]) for path in paths]
        return [dict(zip(names, row, strict=True)) for names, *rows in files for row in rows]
    return table_of(paths).to_pylist()


class Readers:
    """Each method reads the same files in another way, and takes the arguments of a loader."""

    def __init__(self, shuffle, client):
        self._shuffle = shuffle
        self._client = client
        self._outs = (f"out{number}" for number in itertools.count())

    def written(self, arguments):
        return self._shuffle(arguments, next(self._outs)).files

    def converted(self, paths="in", to="arrow", **arguments):
        return table_of(self.written(f"{paths} --to {to} {flags_of(**arguments)}"))

    def dataset(self, paths="in", **arguments):
        dataset = self._client.dataset_from_files(secrets.token_hex(8), paths, **arguments)
        return dataset.take(np.arange(dataset.count()))

    def stream(self, paths="in", **arguments):
        stream = self._client.stream_from_files(secrets.token_hex(8), paths, **arguments)
        batches = stream.loader(100_000, seed=None, tail="keep")
        return [row for batch in batches for row in batch.to_pylist()]


@pytest.fixture
def read(shuffle, cluster, namespace):
    """Unlike `client`, this does not wait for a heartbeat that shows the nodes to be empty."""
    with cluster.connect(namespace=namespace, timeout=30) as client:
        yield Readers(shuffle, client)
        for name in client.list():
            client.delete(name)
