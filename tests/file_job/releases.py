"""Commands whose output a release has fixed, and the digest by which to compare it."""

import gzip
import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

# In place of the product's sizes, so that small inputs have several splits, maps and partitions.
SMALL_PLAN = {"SPLIT_BYTES": 5000, "SMALL_PARTITION_BYTES": 20_000, "MAX_FILE_MAPS": 8}

COMMANDS = [
    "parquet --seed 7",
    "parquet --by user --by text --partitions 5",
    "arrow --seed 7",
    "stream --seed 7 --partitions 2",
    "npy --seed 7",
    "npy --by user",
    "jsonl --seed 7",
    "jsonl --by user --partitions 3",
    "jsonl --by text --by odd --partitions 7",
    "jsonl/b.jsonl.gz jsonl/a.jsonl --seed 18446744073709551615",
    "text --seed 7",
    "text/*/*.txt text --seed 0 --partitions 1",
    "described --seed 7",
    "hive --seed 7",
]


def _rows(start, stop):
    odd = [None, 1, 1.0, 2.5, True, "1", [1], {"b": 1, "a": 2}, 2**70, -(2**63)]
    return [
        {"id": n, "user": n * n % 101, "text": "é" * (n % 23), "odd": odd[n % 10]}
        for n in range(start, stop)
    ]


def _lines(start, stop, end=b"\n"):
    return b"".join(json.dumps(row).encode() + end for row in _rows(start, stop))


def _put(name, data=b""):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return name


def write_inputs():
    for name, span in {"a": (0, 900), "b": (900, 900), "c": (900, 1500)}.items():
        schema = pa.schema({"id": pa.int64(), "user": pa.int64(), "text": pa.string()})
        table = pa.Table.from_pylist(_rows(*span), schema)
        pq.write_table(table, _put(f"parquet/{name}.parquet"), row_group_size=70)
        for folder, new in {"arrow": pa.ipc.new_file, "stream": pa.ipc.new_stream}.items():
            with new(_put(f"{folder}/{name}.arrow"), schema) as writer:
                writer.write_table(table, max_chunksize=70)
        pairs = [(row["id"], row["user"]) for row in _rows(*span)]
        np.save(_put(f"npy/{name}.npy"), np.array(pairs, [("id", "<i8"), ("user", "<i8")]))
    _put("jsonl/a.jsonl", _lines(0, 700))
    _put("jsonl/b.jsonl.gz", gzip.compress(_lines(700, 900, b"\r\n"), 0))
    _put("text/a/z.txt", b"\xef\xbb\xbf" + _lines(0, 300, b"\r\n \n"))
    _put("text/a-b/y.txt", _lines(300, 600, b"\r"))
    _put("text/a.txt", _lines(600, 900) + b"no end\r")
    _put("text/README.txt", b"What this is\n")
    _put("described/metadata.json", b'{"rows": 50}')
    _put("described/train.jsonl", _lines(0, 50))
    _put("hive/year=2023/a.jsonl", _lines(0, 50))
    _put("hive/year=2024/a.jsonl", _lines(50, 90))


def _content(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pydict()
    if path.suffix == ".arrow":
        data = path.read_bytes()
        opener = pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream
        return opener(data).read_all().to_pydict()
    if path.suffix == ".npy":
        return np.load(path).tolist()
    return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()


def digest(folder):
    """Of the files' names and rows, whatever library encoded them."""
    files = [(path.name, _content(path)) for path in sorted(Path(folder).iterdir())]
    return hashlib.sha256(repr(files).encode()).hexdigest()[:16]
