"""Random tables read back as they were written, wherever they are cut into files."""

import csv
import itertools
import json
import logging
import random
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import polars as pl
import pyarrow as pa
import pytest

import shuffled.sources.loading.corpus  # noqa: F401 (so that `set_limits` finds its constants)
from shuffled.base.errors import SchemaError
from tests.file_job import readers
from tests.file_job.readers import in_any_order, in_order, put_all, rows_of
from tests.loader.corpora import a_shard_for_each_file

read = readers.read

SEEDS = range(2)


def _text(rng):
    signs = ["a", "é", "😀", " ", ",", ";", "\t", '"', "'", "\\", "\n", "\r\n", "|", "1", "{"]
    return "w" + "".join(rng.choices(signs, k=rng.randrange(6)))


def _time(rng):
    return datetime(2020, 1, 1) + timedelta(seconds=rng.randrange(10**8))


def _json(rng, depth=0):
    """Make a value of any kind."""
    kind, count = rng.randrange(8 if depth < 2 else 6), rng.randrange(3)
    if kind == 6:
        return [_json(rng, depth + 1) for _ in range(count)]
    if kind == 7:
        return {key: _json(rng, depth + 1) for key in rng.sample(["a", "b", 'é"'], count)}
    return [None, count == 0, rng.randrange(9), 2**53 + 1, count + 0.5, _text(rng)][kind]


# Each makes a value of a column from a generator, and from whether the row is a late one.
FLAT = {
    "integer": lambda rng, late: rng.randrange(-(2**63), 2**63) if late else rng.randrange(99),
    "float": lambda rng, late: rng.randrange(-999, 999) / 16 if late else float(rng.randrange(9)),
    "text": lambda rng, late: _text(rng),
    "flag": lambda rng, late: rng.random() < 0.5,
    "sparse": lambda rng, late: _text(rng) if late else None,
    "code": lambda rng, late: f"0{rng.randrange(1, 99)}" if late else str(rng.randrange(99)),
}
ONLY_IN_CSV = {
    "day": lambda rng, late: _time(rng).date(),
    "time": lambda rng, late: _time(rng).replace(microsecond=late * rng.randrange(10**6)),
    "instant": lambda rng, late: _time(rng).replace(tzinfo=UTC),
    "tiny": lambda rng, late: rng.random() * 10.0 ** rng.randrange(-30, 30),
}
ONLY_IN_JSON = {
    "list": lambda rng, late: [rng.randrange(9) for _ in range(late * rng.randrange(3))],
    "object": lambda rng, late: {"a": rng.randrange(9), "b": [_text(rng)] if late else None},
}


def random_table(rng, makers, count=40):
    """The last row is a late one, and has no nulls."""
    columns = {"id": range(count)}
    for name, make in rng.sample(sorted(makers.items()), len(makers)):
        first_late = rng.randrange(1, count)
        columns[name] = [
            make(rng, n >= first_late) if n == count - 1 or rng.random() < 0.8 else None
            for n in range(count)
        ]
    return pa.table({name: list(values) for name, values in columns.items()})


def random_cuts(rng, count):
    return itertools.pairwise([0, *sorted(rng.sample(range(1, count), 3)), count])


def _csv_module(table, path):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([table.column_names, *map(dict.values, table.to_pylist())])


def _frame(table):
    return table.to_pandas(integer_object_nulls=True)


def _duckdb(table, path):
    with duckdb.connect(config={"threads": 1}) as connection:
        connection.register("source", table)
        connection.execute(f"copy source to '{path}' (format {path.suffix[1:5]})")


WRITERS = {
    "csv module.csv": _csv_module,
    "pandas.csv": lambda table, path: _frame(table).to_csv(path, index=False),
    "polars.csv": lambda table, path: pl.from_arrow(table).write_csv(path),
    "duckdb.csv": _duckdb,
    "json module.jsonl": lambda table, path: put_all({path.name: table.to_pylist()}),
    "pandas.jsonl": lambda table, path: _frame(table).to_json(path, orient="records", lines=True),
    "polars.jsonl": lambda table, path: pl.from_arrow(table).write_ndjson(path),
    "duckdb.jsonl": _duckdb,
}


@pytest.fixture(autouse=True)
def _small_samples(set_limits):
    set_limits(SAMPLE_BYTES=200, PARSED_BYTES=600)
    with a_shard_for_each_file():
        yield


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("writer", WRITERS)
def test_a_table_reads_back_as_other_programs_write_it(read, writer, seed):
    rng, suffix = random.Random(f"{writer}{seed}"), Path(writer).suffix
    table = random_table(rng, FLAT | (ONLY_IN_CSV if suffix == ".csv" else ONLY_IN_JSON))
    Path("in").mkdir()
    for start, stop in random_cuts(rng, len(table)):
        WRITERS[writer](table[start:stop], Path("in", f"{start:02}{suffix}"))
    dataset, converted = read.dataset(), read.converted(to="parquet")
    assert in_order(dataset.to_pylist()) == in_order(table.to_pylist())
    assert in_any_order(converted.to_pylist()) == in_any_order(table.to_pylist())


CELLS = [
    *("", "NA", "NaN", "7", "-7", "0.5", "1e3", "007", "x", "true", "10:11:12", '"1,5"'),
    *(str(2**53 + 1), str(2**63), str(10**30), "2024-01-05", "13/01/2024", "9999-12-31"),
    *("2024-01-05 06:07", "2024-01-05 06:07:08.5", "2024-01-05T06:07:08Z", '"1,234.5"'),
]
VALUES = [
    *(None, True, 7, -7, 0.5, 2**53 + 1, 2**63, 10**30, "x", "", "NA", "2024-01-05", [], [None]),
    *([7], [-7], [2**63], [0.5], ["x"], [[]], {}, {"a": None}, {"a": 7}, {"a": 0.5}, {"b": 7}),
    *({"a": 2**53 + 1}, {"a": [7]}, {"a": 7, "b": "x"}, {"b": "x", "a": 7}, [{"a": 7}], [{"b": 7}]),
]


def _put_mixed(rng, suffix, width):
    """Write four files, and `whole` with all their rows. A column has up to three odd values."""
    pools = [
        rng.sample(CELLS if suffix == "csv" else VALUES, rng.randrange(1, 4)) for _ in range(width)
    ]
    rows = [
        {"id": n} | {f"c{c}": rng.choice(pool) for c, pool in enumerate(pools)} for n in range(5)
    ]
    if suffix == "csv":
        header, lines = ",".join(rows[0]) + "\n", [",".join(map(str, row.values())) for row in rows]
    else:
        rows = [{k: v for k, v in row.items() if k == "id" or rng.random() < 0.9} for row in rows]
        header, lines = "", list(map(json.dumps, rows))
    files = {f"{a}.{suffix}": lines[a:b] for a, b in random_cuts(rng, len(rows))}
    put_all({f"cut/{name}": header + "\n".join(some) + "\n" for name, some in files.items()})
    put_all({f"whole.{suffix}": header + "\n".join(lines) + "\n"})
    return rows


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_types_and_values_are_those_of_one_file_with_all_rows(read, set_limits, suffix, seed):
    # One column that needs a second load would hide how the others widen, so most tables are slim.
    _put_mixed(random.Random(seed), suffix, 1 + seed % 3)
    set_limits(SAMPLE_BYTES=10**6)
    whole = read.dataset(f"in/whole.{suffix}")
    dataset, converted = read.dataset("in/cut"), read.converted("in/cut")
    assert dataset.schema == converted.schema == whole.schema
    assert in_order(dataset.to_pylist()) == in_order(whole.to_pylist())
    assert in_any_order(converted.to_pylist()) == in_any_order(whole.to_pylist())
    try:
        streamed = in_order(read.stream("in/cut"))
    except SchemaError as error:
        streamed = str(error)
    assert streamed == in_order(whole.to_pylist()) or "a stream cannot change" in streamed


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["", "13/02/2024", "02/13/2024"], [None, "13/02/2024", "02/13/2024"]),
        (["1", '"1,5"', "1.25"], ["1", "1,5", "1.25"]),
        (["1", '"1,5"', "1.234"], [1.0, 1.5, 1234.0]),
    ],
)
def test_all_shards_take_one_reading_that_the_sample_leaves_open(read, cells, expected):
    put_all({f"{n}.csv": f"n,v\n{n},{cell}\n" for n, cell in enumerate(cells)})
    assert read.dataset()["v"].to_pylist() == expected
    assert read.dataset(schema=pa.table({"v": expected}).schema)["v"].to_pylist() == expected
    assert read.converted().sort_by("n")["v"].to_pylist() == expected


def test_only_a_value_that_changes_earlier_rows_needs_a_second_load(read, caplog):
    caplog.set_level(logging.INFO, "shuffled")
    put_all({"a.csv": "v\n1\n", "b.csv": "v\n0.5\n"})
    assert read.dataset()["v"].to_pylist() == [1.0, 0.5]
    assert "from all rows" not in caplog.text
    put_all({"c.csv": "v\n007\n"})
    assert read.dataset()["v"].to_pylist() == ["1", "0.5", "007"]
    assert "from all rows" in caplog.text


@pytest.mark.parametrize("seed", SEEDS)
def test_any_json_reads_back_as_python_reads_it(read, seed):
    rng = random.Random(seed)
    rows = [{"id": n, "v": _json(rng), "w": {"x": _json(rng)}} for n in range(40)]
    put_all({f"{a:02}.jsonl": rows[a:b] for a, b in random_cuts(rng, len(rows))})
    assert in_order(read.dataset().to_pylist()) == in_order(rows)
    for to in ("parquet", "arrow"):
        [table] = read.written(f"in --to {to}")
        assert in_any_order(read.dataset(table).to_pylist()) == in_any_order(rows)
        assert in_any_order(rows_of(read.written(f"{table} --to jsonl"))) == in_any_order(rows)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("to", ["csv", "tsv", "jsonl"])
def test_a_table_comes_back_from_text_with_its_values(read, to, seed):
    rng = random.Random(f"{to}{seed}")
    table = random_table(rng, FLAT | (ONLY_IN_JSON if to == "jsonl" else ONLY_IN_CSV))
    put_all({"a.parquet": table})
    folder = read.written(f"in --to {to} --partitions 3 --seed {seed}")[0].parent
    assert in_any_order(read.dataset(folder).to_pylist()) == in_any_order(table.to_pylist())
    assert in_any_order(read.converted(folder).to_pylist()) == in_any_order(table.to_pylist())
