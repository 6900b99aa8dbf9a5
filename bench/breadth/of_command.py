"""`shuffled shuffle` on tables, beside DuckDB. Each run is a whole process."""

import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from bench.breadth import tables
from bench.breadth.cases import TOOL, Contest, add

_PARTITIONS = 32
_READERS = {"parquet": "read_parquet", "jsonl": "read_json", "csv": "read_csv", "tsv": "read_csv"}
_WRITERS = {"parquet": "parquet", "jsonl": "json", "csv": "csv", "tsv": "csv, DELIMITER '\t'"}
_PACKED = {"gz": "gzip", "zst": "zstd"}


class Job(NamedTuple):
    """A job is some flags of the command, the same in SQL, and the order that must result."""

    flags: str
    rows: str  # This selects the rows of the output from `input`.
    order: str = "random"
    options: str = ""  # DuckDB's COPY gets these.


def _sorted(by):
    return Job(
        " ".join(f"--sort {each.replace(' DESC', ':desc')}" for each in by), "*", ", ".join(by)
    )


def _grouped(key):
    rows = f"*, hash({key}) % {_PARTITIONS} AS part FROM input"
    return Job(f"--by {key} --partitions {_PARTITIONS}", rows, f"by {key}", ", PARTITION_BY part")


RANDOM = Job("--seed 7", "*")
UNIQUE = Job("--seed 7 --unique user", "* FROM input QUALIFY id = min(id) OVER (PARTITION BY user)")
SPLIT = Job(
    "--seed 7 --split train=0.9,test=0.1 --split-by user",
    "*, hash(user) % 10 = 0 AS part FROM input",
    "random",
    ", PARTITION_BY part",
)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr


def shuffled(*arguments):
    run(sys.executable, "-m", "shuffled", "shuffle", *arguments)


def fresh_output(setting):
    """Return a folder for the output, and a function that empties it."""
    out = setting.scratch / "out"

    def reset():
        shutil.rmtree(out, ignore_errors=True)
        out.mkdir()

    return out, reset


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def check_random(ids):
    rising = (np.diff(ids) > 0).mean()
    assert abs(rising - 0.5) < 3 / len(ids) ** 0.5, "the order is not random"


def _relation(files, kind):
    """Return SQL for the rows of some files, with types that do not depend on their format."""
    options = "hive_partitioning = false, filename = true"
    return f"{_READERS[kind]}({[str(each) for each in files]}, {options})"


def _verify(job, source, kind, out, to, columns):
    import duckdb

    found = duckdb.connect()
    files = files_in(out)
    if to == "arrow":
        parts = [pa.ipc.open_file(each).read_all() for each in files]
        named = [
            t.append_column("filename", pa.repeat(str(n), len(t))) for n, t in enumerate(parts)
        ]
        found.register("output", pa.concat_tables(named))
    else:
        found.execute(f"CREATE TABLE output AS FROM {_relation(files, to)}")
    found.execute(f"CREATE VIEW input AS FROM {_relation(files_in(source), kind)}")
    names = columns or [name for name in found.table("input").columns if name != "filename"]
    # A time that has passed through text may be spelled with a T, or be a timestamp.
    cells = ", ".join(f'"{n}"' + "::TIMESTAMP" * (n == "at") for n in names)
    rows = job.rows if "FROM" in job.rows else "* FROM input"
    sums = f"SELECT count(*), sum(hash({cells})) FROM "
    expected, got = (found.sql(sums + each).fetchall() for each in (f"(SELECT {rows})", "output"))
    assert got == expected, "rows are lost, repeated or changed"
    if job.order == "random":
        if not job.options:  # DuckDB keeps no order within the partitions that it writes.
            check_random(found.sql("SELECT id FROM output").fetchnumpy()["id"])
    elif job.order.startswith("by "):
        homes = f"SELECT count(DISTINCT filename) AS n FROM output GROUP BY {job.order[3:]}"
        assert found.sql(f"SELECT max(n) FROM ({homes})").fetchall() == [(1,)], "a key is split"
    else:
        keys = f"SELECT {job.order.replace(' DESC', '')} FROM output"
        as_written = found.sql(keys).to_arrow_table()
        assert as_written == found.sql(f"{keys} ORDER BY {job.order}").to_arrow_table(), "unsorted"


def _query(job, source, suffix, out, to, columns, codec):
    kind, _, packed = suffix.partition(".")
    rows = job.rows if "FROM" in job.rows else f"{', '.join(columns or '*')} FROM input"
    order = {"random": " ORDER BY random()"}.get(job.order, f" ORDER BY {job.order}")
    order = "" if job.order.startswith("by ") else order
    options = f"FORMAT {_WRITERS[to]}{job.options}"
    if codec := codec or (to != "parquet" and _PACKED.get(packed)):
        options += f", COMPRESSION {codec}"
    name = "" if job.options else f"/all.{to}" + f".{packed}" * bool(packed and to != "parquet")
    return (
        "SET preserve_insertion_order = false; " * (not order)
        + f"CREATE VIEW input AS FROM {_READERS[kind]}('{source}/*.{suffix}'); "
        + f"COPY (SELECT {rows}{order}) TO '{out}{name}' ({options})"
    )


def _contest(setting, job, shape, suffix, files, rows, *, to=None, columns=(), codec=None, more=""):
    """Many files grow in number, and a few in size."""
    files, rows = (setting.scaled(files), rows) if files > 100 else (files, setting.scaled(rows))
    source = setting.made(tables.write, shape, suffix, files, rows, None)
    kind, (out, reset) = suffix.partition(".")[0], fresh_output(setting)
    flags = [*job.flags.split(), *more.split()]
    flags += ["--to", to] * bool(to) + ["--columns", ",".join(columns)] * bool(columns)
    flags += ["--compression", codec] * bool(codec)
    query = _query(job, source, suffix, out, to or kind, columns, codec)
    if memory := more.partition("--memory ")[2]:
        query = f"SET memory_limit = '{memory}'; SET temp_directory = '{setting.scratch}'; {query}"
    duckdb = "import duckdb, sys; duckdb.sql(sys.argv[1])"
    return Contest(
        lambda: shuffled(source, "--out", out, *flags),
        {"DuckDB": lambda: run(sys.executable, "-c", duckdb, query)},
        lambda _: _verify(job, source, kind, out, to or kind, columns),
        reset,
    )


def _case(name, job, *source, **options):
    add(f"`shuffle`: {name}", TOOL, _contest, job, *source, **options)


_SMALL_FILES = "records", "parquet", 2000, 300
_PARQUET = "records", "parquet", 8, 250_000
_CSV = "records", "csv", 1, 1_500_000
_JSONL = "records", "jsonl", 4, 250_000
_CHATS = "chats", "jsonl", 4, 40_000

_case("2,000 small Parquet files", RANDOM, *_SMALL_FILES)
_case("2,000 small Parquet files, `--by`", _grouped("user"), *_SMALL_FILES)
_case("2,000 small CSV files", RANDOM, "records", "csv", 2000, 300)
_case("2,000 small JSON Lines files", RANDOM, "records", "jsonl", 2000, 300)
_case("one Parquet file of 1,000 rows", RANDOM, "records", "parquet", 1, 1000)
_case("one CSV file of 1,000 rows, `--sort`", _sorted(["user"]), "records", "csv", 1, 1000)
_case("one JSON Lines file of 1,000 rows", RANDOM, "records", "jsonl", 1, 1000)
_case("one Parquet file with one row group", RANDOM, "records", "parquet", 1, 1_000_000)
_case("Parquet with 600 columns", RANDOM, "wide", "parquet", 4, 20_000)
_case(
    "3 of 600 columns, `--columns`",
    RANDOM,
    "wide",
    "parquet",
    4,
    20_000,
    columns=["id", "f1", "f2"],
)
_case("Parquet with token lists", RANDOM, "tokens", "parquet", 4, 40_000)
_case("Parquet with embeddings", RANDOM, "embeddings", "parquet", 4, 25_000)
_case("Parquet with images", RANDOM, "images", "parquet", 4, 5_000)
_case("Parquet with nested chats", RANDOM, "chats", "parquet", 4, 50_000)
_case("Parquet, `--sort` by a number", _sorted(["score DESC"]), *_PARQUET)
_case("Parquet, `--sort` by text", _sorted(["text"]), *_PARQUET)
_case("Parquet, `--sort` by two columns", _sorted(["city", "user"]), *_PARQUET)
_case("Parquet, `--by` text", _grouped("city"), *_PARQUET)
_case("Parquet, `--unique`", UNIQUE, *_PARQUET)
_case("Parquet, `--split-by`", SPLIT, *_PARQUET)
_case("Parquet, `--compression zstd`", RANDOM, "documents", "parquet", 4, 50_000, codec="zstd")
_case("Parquet, `--compression gzip`", RANDOM, "documents", "parquet", 4, 10_000, codec="gzip")
_case("Parquet, `--memory`", RANDOM, "documents", "parquet", 8, 65_000, more="--memory 768MiB")
_case("Parquet `--to jsonl`", RANDOM, *_PARQUET, to="jsonl")
_case("Parquet `--to csv`", RANDOM, *_PARQUET, to="csv")
_case("Parquet with nested chats `--to jsonl`", RANDOM, "chats", "parquet", 4, 50_000, to="jsonl")
_case("one CSV file", RANDOM, *_CSV)
_case("one CSV file, `--sort`", _sorted(["score"]), *_CSV)
_case("one CSV file, `--sort` by a time", _sorted(['"at"'])._replace(flags="--sort at"), *_CSV)
_case("one CSV file, `--by`", _grouped("user"), *_CSV)
_case("one CSV file, `--unique`", UNIQUE, *_CSV)
_case("one CSV file, `--columns`", RANDOM, *_CSV, columns=["id", "text"])
_case("one CSV file `--to parquet`", RANDOM, *_CSV, to="parquet")
_case("CSV with 600 columns `--to parquet`", RANDOM, "wide", "csv", 1, 15_000, to="parquet")
_case("TSV `--to jsonl`", RANDOM, "records", "tsv", 4, 250_000, to="jsonl")
_case("one gzipped CSV file", RANDOM, "records", "csv.gz", 1, 400_000)
_case("JSON Lines, `--sort`", _sorted(["score"]), *_JSONL)
_case("JSON Lines, `--by`", _grouped("user"), *_JSONL)
_case("JSON Lines `--to parquet`", RANDOM, *_JSONL, to="parquet")
_case("JSON Lines `--to csv`", RANDOM, *_JSONL, to="csv")
_case("gzipped JSON Lines, `--unique`", UNIQUE, "documents", "jsonl.gz", 4, 20_000)
_case("JSON Lines in zstd", RANDOM, "documents", "jsonl.zst", 4, 40_000)
_case("nested JSON Lines, `--by meta.url`", _grouped("meta.url"), *_CHATS)
_case("nested JSON Lines `--to parquet`", RANDOM, *_CHATS, to="parquet")
