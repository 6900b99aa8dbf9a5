"""`-` as the input and as the output of `shuffled shuffle`."""

import gzip
import json
import subprocess
from pathlib import Path

import pytest

from tests.file_job.readers import BEYOND_MEMORY, rows_of
from tests.file_job.support import put, put_rows
from tests.limits import command_with
from tests.support import COMMAND

ROWS = [{"id": n, "key": n * 7 % 11, "text": f"w{n}"} for n in range(600)]
SORTED = sorted(ROWS, key=lambda row: row["key"])


@pytest.fixture(autouse=True)
def tests_on_the_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")


def command_for(arguments, is_beyond_memory):
    words = ["shuffle", *arguments.split(), "--dir", "scratch"]
    if not is_beyond_memory:
        return [*COMMAND, *words]
    return [*command_with(**BEYOND_MEMORY), *words, "--memory", "0"]


def piped(arguments, data=b"", *, is_beyond_memory=False, status=0):
    """Run a real process, which must leave nothing in its folder for temporary files."""
    done = subprocess.run(command_for(arguments, is_beyond_memory), input=data, capture_output=True)
    assert done.returncode == status, done.stderr
    assert not list(Path("scratch").glob("*"))
    return done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize("is_beyond_memory", [False, True])
def test_csv_goes_through_a_pipe_with_one_header(is_beyond_memory):
    data = put_rows("a.csv", ROWS).read_bytes()
    arguments = "- --format csv --sort key --partitions 12 --out -"
    out, err = piped(arguments, data, is_beyond_memory=is_beyond_memory)
    assert out == put_rows("sorted.csv", SORTED).read_text()
    assert "sorted 600 rows of 1 file by key into standard output" in err


def test_a_table_is_converted_into_a_pipe_with_one_header_though_its_first_file_is_empty():
    put_rows("a.parquet", rows := [row | {"key": 1} for row in ROWS])
    out, _ = piped("in --by key --partitions 40 --to csv --out -", is_beyond_memory=True)
    assert out == put_rows("expected.csv", rows).read_text()


def test_compressed_lines_come_out_plain_and_as_a_seed_orders_a_file(shuffle):
    data = put_rows("a.jsonl.gz", ROWS).read_bytes()
    out, _ = piped("- --format jsonl --seed 3 --partitions 2 --columns id --out -", data)
    expected = rows_of(shuffle("in --seed 3 --partitions 2 --columns id").files)
    assert list(map(json.loads, out.splitlines())) == expected


def test_standard_input_is_text_unless_its_format_is_named():
    piped("- --sort line --compression gzip --out out", b"b\na")
    [file] = Path("out").iterdir()
    assert gzip.decompress(file.read_bytes()) == b"a\nb\n"
    assert piped("- --out -", b"")[0] == ""


def test_an_error_names_the_line_of_standard_input_and_prints_no_row():
    out, err = piped("- --format jsonl --out -", b'{"a": 1}\n{"a"\n', status=1)
    assert "line 2 of standard input" in err
    assert out == ""


@pytest.mark.parametrize("is_beyond_memory", [False, True])
def test_a_closed_pipe_ends_the_command_quietly(is_beyond_memory):
    put("a.txt", ("x" * 999 + "\n") * 300)  # A pipe does not hold that much.
    command = command_for("in --partitions 3 --out -", is_beyond_memory)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"x" * 999 + b"\n"
        process.stdout.close()
        assert all(line.startswith((b"read: ", b"write: ")) for line in process.stderr)
    assert process.returncode == 0
    assert not list(Path("scratch").iterdir())


def test_what_a_pipe_cannot_do_is_refused(refusal):
    put_rows("a.parquet", ROWS)
    assert "parquet cannot go to standard output" in refusal("in", "-")
    assert "--out cannot be -" in refusal("in --split a=1 --to csv", "-")
    assert "standard input must be the only input" in refusal("in -")


def test_standard_input_is_converted_only_if_its_format_is_known():
    assert piped("- --to csv --out -", b'{"a": 1}\n')[0] == "a\n1\n"
    assert "with --format" in piped("- --to jsonl --out -", b"a\n1\n", status=1)[1]
    assert piped("- --to jsonl --format csv --out -", b"a\n1\n")[0] == '{"a":1}\n'


def test_input_that_may_be_csv_needs_its_format():
    data = b"a,b\n1,2\n3,4\n"
    assert "may be CSV: say what it is with --format" in piped("- --out -", data, status=1)[1]
    assert piped("- --format csv --sort a:desc --out -", data)[0] == "a,b\n3,4\n1,2\n"
