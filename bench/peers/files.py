"""`shuffled shuffle` beside DuckDB, Polars and GNU shuf. Each run is a whole process."""

import contextlib
import functools
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.json
import pyarrow.parquet as pq

FILES = 16
ROWS = {"text": 1 << 16, "lines": 1 << 16, "numbers": 1 << 21}  # of each file
ROWS |= dict.fromkeys(["records", "objects"], 3_000_000 // FILES)  # These make one file together.
KEY = "user"
PARTITIONS = 32  # by key
LARGE_COPIES = 8  # of the text, which then has 8 GB of rows
LARGE_MEMORY_MIB = 1024

_ROWS = "'{source}/*.parquet'"
_DUCKDB = {
    "random": f"COPY (FROM {_ROWS} ORDER BY random()) TO '{{out}}/all.parquet'",
    "converted": "COPY (FROM '{source}/*.{suffix}' ORDER BY random()) TO '{out}/all.parquet'",
    "sorted": f"COPY (FROM {_ROWS} ORDER BY {KEY}) TO '{{out}}/all.parquet'",
    "keyed": "SET preserve_insertion_order = false; "
    f"COPY (SELECT *, hash({KEY}) % {PARTITIONS} AS part FROM {_ROWS}) "
    "TO '{out}' (FORMAT parquet, PARTITION_BY part)",
}
_POLARS = """
import polars, sys
rows = polars.read_parquet(sys.argv[1] + "/*.parquet").sample(fraction=1, shuffle=True, seed=7)
rows.write_parquet(sys.argv[2] + "/all.parquet", compression="snappy")
"""
_FLAGS = {
    "random": ["--seed", "7"],
    "converted": ["--seed", "7", "--to", "parquet"],
    "sorted": ["--sort", KEY],
    "keyed": ["--by", KEY, "--partitions", str(PARTITIONS)],
}


def _table(kind, number, count):
    """Text has 20 to 279 words, of which a few are frequent. Numbers do not compress."""
    rng, ids = np.random.default_rng(number), np.arange(number * count, (number + 1) * count)
    if kind == "numbers":
        a, b = rng.random((2, count))
        return pa.table({"id": ids, KEY: rng.integers(0, 10**6, count), "a": a, "b": b})
    is_text = kind in ("text", "lines")
    ends = np.append(0, rng.integers(*(20, 280) if is_text else (1, 6), count).cumsum())
    words = _words().take((rng.zipf(1.2, ends[-1]) - 1) % len(_words()))
    text = pc.binary_join(pa.ListArray.from_arrays(ends.astype(np.int32), words), " ")
    columns = {"id": ids, KEY: rng.integers(0, 10**5, count), "text": text}
    if not is_text:
        times = pa.array(rng.integers(16 * 10**8, 17 * 10**8, count), pa.timestamp("s"))
        columns |= {"price": rng.integers(0, 10**5, count) / 100, "score": rng.random(count)}
        columns |= {"at": times.cast(pa.string()), "city": _words().take(ids % 200)}
    return pa.table(columns)


@functools.cache
def _words():
    rng = np.random.default_rng(0)
    lengths = rng.integers(2, 10, 30_000)
    return pa.array([rng.integers(97, 123, n, np.uint8).tobytes().decode() for n in lengths])


@functools.cache
def _scratch():
    return tempfile.TemporaryDirectory(prefix="bench-files-")  # goes when Python ends


@functools.cache
def _source(kind, scale, copies):
    (folder := Path(_scratch().name, f"{kind}-{scale}-{copies}")).mkdir()
    if copies > 1:
        for path in _source(kind, scale, 1).iterdir():
            for copy in range(copies):
                (folder / f"{copy}-{path.name}").hardlink_to(path)
        return folder
    for number in range(FILES):
        table = _table(kind, number, ROWS[kind] // scale)
        if kind in ("lines", "objects"):
            with (folder / f"{number * (kind == 'lines'):02}.jsonl").open("a") as file:
                file.writelines(json.dumps(row) + "\n" for row in table.to_pylist())
        elif kind == "records":
            options = pyarrow.csv.WriteOptions(include_header=not number, quoting_style="none")
            with (folder / "all.csv").open("ab") as file:
                pyarrow.csv.write_csv(table, file, options)
        else:
            group_rows = 1 << (14 if kind == "text" else 20)
            pq.write_table(table, folder / f"{number:02}.parquet", row_group_size=group_rows)
    return folder


def _files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def _ids_and_keys(path):
    if path.suffix == ".jsonl":
        schema = pa.schema({"id": pa.int64(), KEY: pa.int64()})
        options = pyarrow.json.ParseOptions(schema, unexpected_field_behavior="ignore")
        table = pyarrow.json.read_json(path, parse_options=options)
    elif path.suffix == ".csv":
        table = pyarrow.csv.read_csv(path)
    else:
        table = pq.ParquetFile(path).read(["id", KEY])
    return table["id"].to_numpy(), table[KEY].to_numpy()


def verify(source, out, order):
    """Each id comes as often as it did and with its key, and the order is the one asked for."""
    before, parts = ([*map(_ids_and_keys, _files(folder))] for folder in (source, out))
    (old_ids, old_keys), (ids, keys) = (np.concatenate(each, axis=1) for each in (before, parts))
    assert np.array_equal(np.bincount(ids), np.bincount(old_ids)), "rows are lost or repeated"
    (key_of := np.empty_like(old_keys))[old_ids] = old_keys
    assert (key_of[ids] == keys).all(), "rows have changed"
    if order in ("random", "converted"):
        assert abs((np.diff(ids) > 0).mean() - 0.5) < 0.02, "the order is not random"
    elif order == "sorted":
        assert (np.diff(keys) >= 0).all(), "the rows are not sorted"
    else:
        homes = np.concatenate([np.flatnonzero(np.bincount(each)) for _, each in parts])
        assert np.bincount(homes).max() == 1, "a key is in two files"


def ours(source, out, order, memory_mib):
    limit = ["--memory", f"{memory_mib}MiB", "--dir", out.parent] if memory_mib else []
    command = [sys.executable, "-m", "shuffled", "shuffle", source, "--out", out]
    return [*command, *_FLAGS[order], *limit]


def duckdb(source, out, order, memory_mib):
    limit = f"SET memory_limit = '{memory_mib}MiB'; SET temp_directory = '{out.parent}/spill'; "
    names = {"source": source, "out": out, "suffix": _files(source)[0].suffix[1:]}
    query = (limit if memory_mib else "") + _DUCKDB[order].format(**names)
    return [sys.executable, "-c", "import duckdb, sys; duckdb.sql(sys.argv[1])", query]


def polars(source, out, order, memory_mib):
    return [sys.executable, "-c", _POLARS, source, out]


def shuf(source, out, order, memory_mib):
    return ["sh", "-c", 'cat "$1"/*.jsonl | shuf -o "$2"/all.jsonl', "-", source, out]


# A child starts with its parent's peak, so a small process stands between them.
_PEAK = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


@contextlib.contextmanager
def contender(command_of, kind, order, scale, is_large=False):
    """Its runs give the seconds, the size of the output and the peak of memory."""
    source = _source(kind, scale, LARGE_COPIES if is_large else 1)
    out, memory_mib = source.with_name("out"), is_large and max(LARGE_MEMORY_MIB // scale, 256)
    command = [sys.executable, "-c", _PEAK, *command_of(source, out, order, memory_mib)]
    unchecked = [out]

    def run():
        out.mkdir()
        try:
            done = subprocess.run(command, capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            seconds, peak_mib = map(float, done.stdout.split())
            while unchecked:
                verify(source, unchecked.pop(), order)
            size_bytes = sum(path.stat().st_size for path in _files(out))
            return {"s": seconds, "MB": size_bytes / 1e6, "MiB": peak_mib}
        finally:
            shutil.rmtree(out)

    yield run
