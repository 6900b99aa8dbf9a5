"""Small files are read once and shuffled together, which must not show in the output."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shuffled.file_job import joining


def write_files(suffix, count=40):
    """The files differ in their length, so pandas' metadata differs too. Some are empty."""
    Path("in").mkdir()
    rng, first = np.random.default_rng(0), 0
    for number in range(count):
        ids = np.arange(first, first := first + number % 7 * 5)
        frame = pd.DataFrame({"id": ids, "user": rng.integers(0, 200, len(ids))})
        frame["text"] = pd.array([None if number % 3 else f"t{n}" for n in ids], "string")
        if suffix == "parquet":
            frame.to_parquet(f"in/{number:02}.parquet")
        elif suffix == "csv":
            frame.to_csv(f"in/{number:02}.csv", index=False)
        else:
            frame.to_json(f"in/{number:02}.jsonl", orient="records", lines=True)


@pytest.mark.parametrize("suffix", ["parquet", "csv", "jsonl"])
@pytest.mark.parametrize(
    "flags",
    [
        "--seed 3",
        "--seed 3 --unique user",
        "--seed 3 --split a=0.7,b=0.3",
        "--by user",
        "--sort text",
    ],
)
def test_the_output_is_that_of_reading_each_file_alone(shuffle, monkeypatch, suffix, flags):
    def rows(out, more=""):
        files = shuffle(f"in {flags} --partitions 3 --to parquet {more}", out).files
        return [pq.read_table(file).to_pylist() for file in files]

    write_files(suffix)
    together, without_room = rows("together"), rows("without-room", "--memory 0")
    monkeypatch.setattr(joining, "groups", lambda batches: ([each] for each in batches))
    assert together == without_room == rows("alone")
    assert sum(map(len, together)) > 150


def test_an_error_names_its_own_file_and_line(refusal):
    write_files("jsonl")
    with Path("in/20.jsonl").open("a") as file:
        file.write(json.dumps([1]) + "\n")
    assert "line 31 of in/20.jsonl" in refusal("in --by user")


def test_files_that_disagree_on_the_order_of_categories_give_no_order(shuffle):
    Path("in").mkdir()
    for name, categories in ("a", ["low", "high"]), ("b", ["high", "low"]):
        column = pa.DictionaryArray.from_arrays([0, 1], categories, ordered=True)
        pq.write_table(pa.table({"level": column}), f"in/{name}.parquet")
    [file] = shuffle().files
    assert not pq.read_schema(file).field("level").type.ordered


def test_a_small_file_that_unpacks_to_many_large_rows_is_read_whole(shuffle, set_limits):
    set_limits(SPLIT_BYTES=1 << 20)
    Path("in").mkdir()
    table = pa.table({"id": range(3000), "text": ["x" * 1000] * 3000})
    pq.write_table(table, "in/a.parquet")
    assert pq.read_table(shuffle().files[0]).sort_by("id") == table


def test_the_command_starts_without_the_client_and_without_arrows_functions():
    write_files("parquet", 3)
    command = [sys.executable, "-Ximporttime", "-m", "shuffled", "shuffle", "in", "--out", "out"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "shuffled.file_job.run" in imported
    assert [
        name for name in ("asyncio", "shuffled.client", "pyarrow.compute") if name in imported
    ] == []
