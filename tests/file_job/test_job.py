"""`shuffled shuffle`, from the outside."""

import datetime
import functools
import gzip
import io
import json
import signal
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from vega_datasets import local_data

from shuffled.rows.conversion.arrow_tables import write_table
from tests.support import COMMAND, cli, cli_error, eventually


def outputs(tmp_path, name="out"):
    return sorted((tmp_path / name).iterdir())


def test_a_real_data_set_by_key_agrees_with_pandas(tmp_path):
    airports = local_data.airports()
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "_SUCCESS").touch()
    airports[:2000].to_parquet("in/a.parquet", row_group_size=300, compression="zstd")
    airports[2000:].to_parquet("in/b.parquet")
    assert (
        "3,376 rows of 2 files by state into 5 files"
        in cli("shuffle", "in", "--out", "out", "--by", "state", "--partitions", 5).stdout
    )
    parts = [pd.read_parquet(path) for path in outputs(tmp_path)]
    for part in parts:
        expected = airports[airports["state"].isin(part["state"])].reset_index(drop=True)
        pd.testing.assert_frame_equal(part, expected)
    assert sum(map(len, parts)) == len(airports)
    assert pq.read_metadata(outputs(tmp_path)[0]).row_group(0).column(0).compression == "ZSTD"


def test_json_lines_by_key_go_where_parquet_rows_do(tmp_path, shuffle):
    cars = pd.DataFrame(json.loads(local_data.cars.raw()))
    cars.to_json("cars.jsonl", orient="records", lines=True)
    cars.to_parquet("cars.parquet")
    for name in ("jsonl", "parquet"):
        shuffle(f"cars.{name} --by Origin --by Horsepower --partitions 4", name)
    for lines, table in zip(outputs(tmp_path, "jsonl"), outputs(tmp_path, "parquet"), strict=True):
        names = [json.loads(line)["Name"] for line in lines.read_bytes().splitlines()]
        assert names == pq.read_table(table)["Name"].to_pylist()


def test_lines_come_out_byte_for_byte_and_a_seed_repeats(tmp_path, shuffle):
    lines = [
        b"  spaced\t",
        "café".encode(),
        b"a\rb",
        b'"\xe2\x80\xa8',
        *(b"%d" % n for n in range(500)),
    ]
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + b"\r\n\r\n".join(lines[:100]))
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"\n \n".join(lines[100:]) + b"\n"))
    (tmp_path / "c.txt").touch()
    seed = shuffle("*.txt* a.txt").summary.split("--seed ")[1].split()[0]
    shuffle(f"*.txt* --seed {seed}", "again")
    [first], [second] = outputs(tmp_path), outputs(tmp_path, "again")
    assert first.name == "part-00000.txt"
    assert first.read_bytes() == second.read_bytes()
    result = first.read_bytes().split(b"\n")
    assert result.pop() == b""
    assert result != lines
    assert sorted(result) == sorted(lines)


def test_gzip_comes_out_as_gzip_with_every_file_valid(tmp_path, shuffle):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n'))
    files = shuffle("a.jsonl.gz --partitions 3", "deep/er/out").files
    assert [path.name for path in files] == [f"part-0000{n}.jsonl.gz" for n in range(3)]
    assert b"".join(gzip.decompress(path.read_bytes()) for path in files) == b'{"a": 1}\n'


def test_npy_rows_keep_their_type_and_shape(tmp_path, shuffle):
    np.save("a.npy", array := np.asfortranarray(np.arange(600, dtype=">f4").reshape(100, 2, 3)))
    shuffle("a.npy --partitions 3")
    parts = [np.load(path) for path in outputs(tmp_path)]
    assert {part.dtype for part in parts} == {array.dtype}
    assert sorted(np.concatenate(parts).tolist()) == array.tolist()

    np.save("b.npy", np.array([(n % 2, n) for n in range(10)], [("k", "i1"), ("v", "f8")]))
    shuffle("b.npy --by k --partitions 16", "keyed")
    groups = [np.load(path)["v"].tolist() for path in outputs(tmp_path, "keyed")]
    assert sorted(filter(None, groups)) == [[0, 2, 4, 6, 8], [1, 3, 5, 7, 9]]


@pytest.mark.parametrize("kind", ["file", "stream"])
def test_arrow_ipc_keeps_its_kind(tmp_path, shuffle, kind):
    table = pa.table({"n": range(50), "c": pa.array(["x", "y"] * 25).dictionary_encode()})
    with getattr(pa.ipc, f"new_{kind}")("a.arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=7)
    shuffle("a.arrow --partitions 2")
    parts = [getattr(pa.ipc, f"open_{kind}")(p.read_bytes()).read_all() for p in outputs(tmp_path)]
    assert pa.concat_tables(parts).sort_by("n").equals(table)


def test_an_index_that_pandas_keeps_only_as_metadata_is_not_lost():
    """In a process of its own, where the command cannot use pandas."""
    frame = pd.DataFrame({"v": list("abcdef")}, pd.RangeIndex(100, 112, 2, name="id"))
    frame.to_parquet("a.parquet", row_group_size=2)
    cli("shuffle", "a.parquet", "--out", "out", "--by", "id", "--partitions", 2)
    pd.testing.assert_frame_equal(pd.read_parquet("out").sort_index(), frame)


def test_sparks_timestamps_keep_their_years_and_their_nanoseconds(shuffle):
    wide = pa.array([datetime.datetime(9999, 12, 31), None, datetime.datetime(1, 1, 1)])
    for name, times in {"wide": wide, "fine": pa.array([1, 2], pa.timestamp("ns"))}.items():
        table = pa.table({"n": range(len(times)), "t": times})
        pq.write_table(
            table, f"{name}.pq", use_deprecated_int96_timestamps=True, store_schema=False
        )
        shuffle(f"{name}.pq", name)
        assert pq.read_table(name).sort_by("n").equals(table)


def test_a_glob_skips_what_a_folder_would(tmp_path, shuffle):
    (tmp_path / "in" / "_temporary").mkdir(parents=True)
    for name in ("a.txt", "_temporary/a.txt"):
        (tmp_path / "in" / name).write_text("x\n")
    assert "1 row of 1 file" in shuffle("in/**/*.txt").summary


def parquet(**columns):
    pq.write_table(pa.table(columns), sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


def npz():
    np.savez(sink := io.BytesIO(), a=[1])
    return sink.getvalue()


NPY = b"\x93NUMPY\x01\x00v\x00" + b"{'descr': '<i8', 'fortran_order': False, 'shape': (9,)}".ljust(
    118
)
STREAM = write_table(pa.table({"v": [1]})).to_pybytes()
BAD_INPUT = {
    "unknown": ({"a.xlsx": b"PK"}, [], "--format"),
    "mixed": ({"a.txt": b"x\n", "b.parquet": parquet(v=[1])}, [], "one format"),
    "cut Parquet": ({"a.parquet": parquet(v=[1])[:-9]}, [], "a.parquet is cut short"),
    "cut Arrow": ({"a.arrow": b"ARROW1\0\0"}, [], "a.arrow is cut short"),
    "cut npy": ({"a.npy": NPY + bytes(16)}, [], "a.npy is cut short"),
    "cut gzip": ({"a.txt.gz": gzip.compress(b"x\n" * 10**6)[:-20]}, [], "a.txt.gz is cut short"),
    "cut JSON": ({"a.jsonl": b'{"a": 1}\n\n{"a": '}, [], "line 3 of in/a.jsonl is not a whole"),
    "indented JSON": ({"a.json": b'[\n {"a": 1}\n]\n'}, [], "one JSON array"),
    "JSON array": ({"a.json": b'[{"a": 1}]'}, [], "one JSON array"),
    "UTF-16": ({"a.txt": "x\n".encode("utf-16")}, [], "--encoding"),
    "text by key": ({"a.txt": b"x\n"}, ["--by", "k"], "whose only column is 'line'"),
    "no such field": ({"a.jsonl": b'{"a": 1}\n'}, ["--by", "k"], "no column 'k'"),
    "no such column": ({"a.parquet": parquet(v=[1])}, ["--by", "k"], "no column 'k'"),
    "types": ({"a.pq": parquet(v=[1]), "b.pq": parquet(v=["x"])}, [], "int64 in in/a.pq"),
    "Delta": ({"_delta_log/0.json": b"{}", "a.pq": parquet(v=[1])}, [], "is a Delta or Hudi table"),
    "two arrays": ({"a.npy": NPY + bytes(200)}, [], "goes on after its first array"),
    "two streams": ({"a.arrows": STREAM * 2}, [], "goes on after its first Arrow stream"),
    "cut stream": ({"a.arrows": STREAM[:-8]}, [], "lacks the end marker"),
    "stray file": ({"a.txt": b"x\n", "Makefile": b"y\n"}, [], "Makefile has no suffix"),
    "npz": ({"a.npz": npz()}, [], "is an .npz of several arrays"),
    "bad line": ({"a.jsonl": b"{}\n{'a': 1}\n{}\n"}, [], "line 2 of in/a.jsonl is not a whole"),
    "key twice": ({"a.jsonl": b'{}\n{"a": [{"b": 1, "b": 2}]}\n{}'}, [], "the key 'b' twice"),
    "Latin-1": ({"a.txt": b"a\ncaf\xe9\n"}, [], "line 2 of in/a.txt is not UTF-8"),
    "packed Parquet": ({"a.parquet.gz": gzip.compress(parquet(v=[1]))}, [], "unpack it first"),
    "nothing": ({}, [], "in has no files"),
}


@pytest.mark.parametrize(("files", "flags", "message"), BAD_INPUT.values(), ids=BAD_INPUT)
def test_bad_input_is_named_and_leaves_no_output(tmp_path, refusal, files, flags, message):
    (tmp_path / "in").mkdir()
    for name, data in files.items():
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    assert message in refusal(" ".join(["in", *flags]))


def test_existing_files_are_never_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "a.txt").write_text("precious\n")
    assert "already exists" in cli_error("shuffle", "out", "--out", "out")
    assert [path.read_text() for path in outputs(tmp_path)] == ["precious\n"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_nothing_behind(tmp_path, number):
    (tmp_path / "a.txt").write_bytes(b"line\n" * 10**5)
    command = [*COMMAND, "shuffle", "a.txt", "--out", "out", "--partitions", "20000"]
    # A child would inherit that `nohup` ignores SIGHUP, and that a shell's `&` ignores SIGINT.
    heed = functools.partial(signal.signal, number, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed) as process:
        eventually(lambda: any(tmp_path.glob(".out.partial-*/part-*")), 60)
        process.send_signal(number)
        errors = process.stderr.read()
    assert process.returncode == 128 + number
    assert "Traceback" not in errors
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]
