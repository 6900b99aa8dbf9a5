"""Fills a cluster with every kind of data, and records what a later release must read from it.

A released version runs this program. Its functions are also how the tests read the data back, so
that both sides open each name with the same call.

    python writer.py FOLDER            writes a fixture, with a daemon of its own in FOLDER/dir
    python writer.py FOLDER ADDRESS    writes to a running cluster, and holds on until stdin ends

Either way it writes the input files to FOLDER/files, and what it read to FOLDER/expected.json.
"""

import contextlib
import gzip
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shuffled

# Release 0.1.0 has no loading from files, no streams, no weights and no --persist.
IS_FIRST_RELEASE = shuffled.__version__ == "0.1.0"

ROWS = 12  # in each map, shard and file
FILE_BYTES = bytes(range(256)) * 3
ATTEMPT = "first run"
LOCK_NAMESPACE = "shuffled.to_dataset"


def arrays(number):
    ids = np.arange(number * ROWS, (number + 1) * ROWS)
    return {"id": ids, "key": ids % 5, "pair": np.stack([ids / 2, ids / 4], 1).astype("f4")}


def table(number):
    ids = range(number * ROWS, (number + 1) * ROWS)
    return pa.table(
        {
            "id": list(ids),
            "text": [None if id % 7 == 3 else f"row {id % 5} é" for id in ids],
            "tokens": [list(range(id % 4)) for id in ids],
        }
    )


def value(step):
    return {"step": step, "parts": [np.arange(4.0) + step, (b"raw", None, True)], "rows": table(0)}


def state(version, rank):
    """Return a rank's part of a version of the weights. One tensor is tied to another."""
    own = np.arange(6, dtype="f4").reshape(2, 3) + 10 * version + rank
    return {f"layer{rank}": {"w": own, "tied": own}, "bias": np.ones(3) * version, "step": version}


def add_square(rows):
    return {"id": (ids := rows["id"].to_numpy()), "square": ids * ids}


def plain(value):
    """Turn a batch or a block into JSON that shows its types as well as its values."""
    if isinstance(value, pa.Table):
        return [
            f"{field.name}: {field.type} = {value[field.name].to_pylist()}"
            for field in value.schema
        ]
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.tolist()}"
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return {type(value).__name__: list(map(plain, value))}
    return repr(value)


def write_files(folder):
    for name in ("jsonl", "csv", "parquet"):
        (folder / name).mkdir(parents=True)
    for number in range(4):  # a compressed file is a shard of its own, however small it is
        lines = "".join(json.dumps(row) + "\n" for row in table(number).to_pylist())
        (folder / f"jsonl/{number}.jsonl.gz").write_bytes(gzip.compress(lines.encode(), mtime=0))
    cells = "".join(f"{id},{id / 4},n{id}\n" for id in range(ROWS))
    (folder / "csv/rows.csv").write_text(f"id,x,name\n{cells}")
    pq.write_table(table(0), folder / "parquet/rows.parquet")


def open_shuffles(client):
    return {
        "keyed": client.shuffle("keyed", maps=2, partitions=3, by="key"),
        "keyed-arrow": client.shuffle("keyed-arrow", maps=2, partitions=2, by=["text", "id"]),
        "seeded": client.shuffle("seeded", maps=2, partitions=2, seed=7, schema=table(0).schema),
        "explicit": client.shuffle("explicit", maps=2, partitions=2),
    }


def open_raw(client):
    return client.shuffle("raw", maps=1, partitions=2)


def open_unfinished(client):
    return client.shuffle("unfinished", maps=2, partitions=1, by="key", ttl=86400)


def open_aborted(client):
    return client.shuffle("aborted", maps=2, partitions=1, seed=1)


def open_written(client):
    return {
        "written": client.dataset("written", shards=2, fingerprint="v1"),
        "written-arrow": client.dataset("written-arrow", shards=2),
    }


def open_loaded(client, files):
    schema = pa.schema({"id": pa.int32(), "text": pa.large_string()})
    calls = {
        "jsonl": ("jsonl", {}),
        "csv": ("csv", {"columns": ["name", "x"]}),
        "parquet": ("parquet", {}),
        "prepared": ("jsonl", {"prepare": add_square, "fingerprint": "squares"}),
        "typed": ("jsonl", {"schema": schema}),
    }
    return {
        name: client.dataset_from_files(name, files / folder, **options)
        for name, (folder, options) in calls.items()
    }


def open_held(client, files):
    """Open the stream whose only window is in use when the cluster stops."""
    return client.stream_from_files("held", files / "csv")


def open_streams(client, files):
    return {
        "stream": client.stream_from_files("stream", files / "jsonl", window=500),
        "prepared-stream": client.stream_from_files(
            "prepared-stream", files / "jsonl", window=500, prepare=add_square
        ),
    }


def open_weights(client):
    return client.weights("policy", keep=2)


def write_outputs(client):
    """Write all maps and shards. To write them again restores those that were lost."""
    shuffles, datasets = open_shuffles(client), open_written(client)
    for number in range(2):
        shuffles["keyed"].write(number, arrays(number))
        shuffles["keyed-arrow"].write(number, table(number))
        shuffles["seeded"].write(number, [table(number), table(number + 2)])
        shuffles["explicit"].write(number, arrays(number), partition_ids=np.arange(ROWS) % 2)
        datasets["written"].write(number, arrays(number))
        datasets["written-arrow"].write(number, table(number))
    open_raw(client).write_blocks(0, {0: b"left", 1: b"right"})
    open_unfinished(client).write(0, arrays(0))


def read_outputs(client):
    found = {
        name: [plain(shuffle.read_all(number)) for number in range(shuffle.partitions)]
        for name, shuffle in open_shuffles(client).items()
    }
    found["raw"] = [plain(list(open_raw(client).read_blocks(number))) for number in range(2)]
    return found | read_datasets(open_written(client))


def read_datasets(datasets):
    return {name: plain(each.take(np.arange(len(each)))) for name, each in datasets.items()}


def open_sources(client, files):
    """Open all that a loader can read, and so all that has checkpoints."""
    sources = open_written(client)
    if not IS_FIRST_RELEASE:
        sources |= open_loaded(client, files) | open_streams(client, files)
        weights = {sources["jsonl"]: 1, sources["stream"]: 2, sources["written-arrow"]: 1}
        sources["mixture"] = shuffled.mix(weights, source_column="source")
    return sources


def open_loader(source):
    tail = {} if type(source).__name__ == "Mixture" else {"tail": "drop"}
    return source.loader(2, seed=11, rank=1, world_size=2, **tail)


def take_batches(loader, count):
    """Return the next batches, and go on into the next epoch where one ends."""
    if IS_FIRST_RELEASE:
        epochs = map(loader.epoch, itertools.count(loader.current_epoch))
    else:
        epochs = itertools.repeat(loader)
    batches = itertools.chain.from_iterable(epochs)
    return [plain(batch) for batch in itertools.islice(batches, count)]


def take_checkpoints(source):
    """Return checkpoints from within the first epoch and a later one, with the next batches."""
    taken = []
    for steps in (2, 17):
        loader, resumed = open_loader(source), open_loader(source)
        take_batches(loader, steps)
        resumed.load_state_dict(checkpoint := loader.state_dict())
        following = take_batches(open_loader(source), steps + 12)[steps:]
        assert take_batches(resumed, 12) == following
        taken.append({"checkpoint": checkpoint, "following": following})
    return taken


def write_blocks(client, scratch):
    client.put("value", value(1))
    for step in (1, 2):
        client.put("overwritten", value(step), overwrite=True)
    client.put("deleted", b"gone")
    client.delete("deleted")
    (path := scratch / "file").write_bytes(FILE_BYTES)
    client.put_file("file", path)


def overwrite_during_read(client, scratch):
    """Leave a block whose first version the registry keeps only for a read that never ends."""
    has_begun = threading.Event()

    def stall(*_):
        has_begun.set()
        threading.Event().wait()

    client.put("being-read", b"old")
    read = {"name": "being-read", "path": scratch / "copy", "progress": stall}
    threading.Thread(target=client.get_file, kwargs=read, daemon=True).start()
    has_begun.wait()
    client.put("being-read", b"new", overwrite=True)


def publish(weights, version, ranks=(0, 1)):
    for rank in ranks:
        assert weights.publish(
            version, state(version, rank), rank=rank, world_size=2, attempt=ATTEMPT
        )


@contextlib.contextmanager
def filled(address, folder):
    """Write everything, and keep hold of what lasts only while a client uses it."""
    client, files = shuffled.connect(address, timeout=30), folder / "files"
    write_outputs(client)
    aborted = open_aborted(client)
    aborted.write(0, arrays(0))
    aborted.abort("its input is gone")
    released = client.shuffle("released", maps=1, partitions=1, seed=1)
    released.write(0, arrays(0))
    released.release()
    with shuffled.connect(address, namespace="team") as other:
        other.dataset("written", shards=1).write(0, arrays(9))
    with tempfile.TemporaryDirectory() as scratch:
        write_blocks(client, Path(scratch))
        overwrite_during_read(client, Path(scratch))
        expected = {"outputs": read_outputs(client)}
        if not IS_FIRST_RELEASE:
            write_files(files)
            expected["loaded"] = read_datasets(open_loaded(client, files))
        sources = open_sources(client, files)
        expected["checkpoints"] = {name: take_checkpoints(each) for name, each in sources.items()}
        if not IS_FIRST_RELEASE:
            weights = open_weights(client)
            for version in (1, 2, 3):
                publish(weights, version)
            publish(weights, 4, ranks=[0])
            expected["weights"] = {n: plain(weights.load(version=n)[1]) for n in (2, 3)}
            held = iter(open_loader(open_held(client, files)))
            expected["held"] = plain(next(held))
            # The engines take this lock in `to_dataset`. No public call takes it without an engine.
            from shuffled.engines.locks import JobLock

            lock = JobLock(client, "written")
            lock.take()
        expected["names"] = client.list()
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")
        yield


def write_fixture(folder):
    folder.mkdir()
    flags = ["--dir", folder / "dir", "--listen", "127.0.0.1:0", "--name", "a", "--host-id", "h"]
    command = [sys.executable, "-m", "shuffled", "serve", *flags]
    command += [] if IS_FIRST_RELEASE else ["--persist"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as daemon:
        try:
            with filled(daemon.stdout.readline().split()[-1], folder):
                daemon.terminate()
                daemon.wait()
        finally:
            daemon.kill()


if __name__ == "__main__":
    if len(sys.argv) == 2:
        write_fixture(Path(sys.argv[1]))
    else:
        with filled(sys.argv[2], Path(sys.argv[1])):
            print("filled", flush=True)
            sys.stdin.read()
    os._exit(0)  # one thread is stalled for good, and the cluster has stopped
