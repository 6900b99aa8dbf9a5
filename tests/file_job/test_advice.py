"""Each way out that a message names is taken from that message, and gives the right rows."""

import ast
import json
import re
import shlex
from datetime import UTC, date, datetime, timedelta

import pyarrow as pa
import pytest

from shuffled.base.errors import SchemaError
from shuffled.cli import console
from tests.file_job import readers
from tests.file_job.readers import in_any_order, in_order, put_all, rows_of
from tests.file_job.support import tar
from tests.loader.corpora import a_shard_for_each_file

read = readers.read

_WORD = r"""(?:'[^']*'|"'"|[^\s'])+"""
# A flag with its value is followed by the argument of a loader that means the same.
_PAIR = re.compile(
    rf"(--[a-z-]+(?: {_WORD})?) \((format_options|format|columns)=(\{{.*?\}}+|'\w+'|\[.*?\])\)"
)


@pytest.fixture(autouse=True)
def _only_the_first_file_is_sampled():
    with a_shard_for_each_file():
        yield


def failure(load, **arguments):
    with pytest.raises(console.EXPECTED) as caught:
        load(**arguments)
    return console.describe(caught.value)


def flag_in(message, flag):
    """Return each use of a flag with its value, without the sign that ends its clause."""
    return [each.rstrip(",.") for each in re.findall(rf"{flag} {_WORD}", message)]


def ambiguous(cell, day_first, month_first, name="v"):
    rows = [[{name: value}] for value in (day_first, month_first, cell)]
    return {"a.csv": f"{name}\n{cell}\n"}, rows


A_B = [{"a": 1, "b": 2}, {"a": 3, "b": 4}]
# Each case has files, and the rows for each way out in the message. None marks one for other files.
CASES = {
    "no header": (
        {"a.csv": "1,2\n3,4\n"},
        [[{"1": 1, "2": 2}, {"1": 3, "2": 4}], [{"1": 3, "2": 4}]],
    ),
    "no header in files of words": (
        {"a.csv": "a,b\n", "b.csv": "c,d\n"},
        [[{"1": "a", "2": "b"}, {"1": "c", "2": "d"}]],
    ),
    "a title": ({"a.csv": "Report\n\nof May\na,b\n1,2\n3,4\n"}, [A_B, None]),
    "a title in TSV": ({"a.tsv": "Report\na\tb\n1\t2\n3\t4\n"}, [A_B, None]),
    "a title below Excel's hint": ({"a.csv": "sep=;\nReport\na;b\n1;2\n3;4\n"}, [A_B, None]),
    "commas in the only column": (
        {"a.csv": "v\na, b\nc, d\n"},
        [None, [{"v": "a, b"}, {"v": "c, d"}]],
    ),
    "a title with separators": ({"a.csv": "Report,\n,\na,b\n1,2\n3,4\n"}, [A_B, None, None]),
    "a column without a name": (
        {"a.csv": "a,\nb,c\n"},
        [None, [{"a": "b", "": "c"}], [{"1": "a", "2": None}, {"1": "b", "2": "c"}]],
    ),
    "two separators": (
        {"a.csv": "a,b;c\nd,e;f\n"},
        [[{"a": "d", "b;c": "e;f"}], [{"a,b": "d,e", "c": "f"}]],
    ),
    "a tab or a comma": (
        {"a.csv": "a,b\tc\nd,e\tf\n"},
        [[{"a": "d", "b\tc": "e\tf"}], [{"a,b": "d,e", "c": "f"}]],
    ),
    "a late comma in the only column": (
        {"a.csv": "v\na\nb\nc, d\n"},
        [[{"v": "a"}, {"v": "b"}, {"v": "c, d"}]],
    ),
    "a quote that is not closed": (
        {"a.csv": 'n,v\n1,a\n2,"b\n'},
        [[{"n": 1, "v": "a"}, {"n": 2, "v": '"b'}]],
    ),
    "Windows-1252 in CSV": ({"a.csv": "v\né€\n".encode("cp1252")}, [[{"v": "é€"}]]),
    "Windows-1252 in JSON": ({"a.jsonl": '{"v": "é€"}\n'.encode("cp1252")}, [[{"v": "é€"}]]),
    "Windows-1252 in text": ({"a.txt": "é€\n".encode("cp1252")}, [[{"line": "é€"}]]),
    "UTF-16": ({"a.csv": "v\né€\n".encode("utf-16")}, [[{"v": "é€"}]]),
    "a decimal mark": (
        {"a.csv": "n;v\n1;1.234\n"},
        [[{"n": 1, "v": value}] for value in (1.234, 1234, "1.234")],
    ),
    "a date": ambiguous("01/02/2024", date(2024, 2, 1), date(2024, 1, 2), "Tom's day"),
    "a date with dashes": ambiguous("1-2-2024", date(2024, 2, 1), date(2024, 1, 2)),
    **{
        f"a date and {clock!r}": ambiguous(
            f"01/02/2024{clock}", datetime(2024, 2, 1, *at), datetime(2024, 1, 2, *at)
        )
        for clock, at in {
            " 13:04": (13, 4),
            " 1:04:05 PM": (13, 4, 5),
            " 1:04pm": (13, 4),
            " 13:04:05.5": (13, 4, 5, 500_000),
            "T13:04:05": (13, 4, 5),
            " 13:04:05+02:00": (11, 4, 5, 0, UTC),
            " 13:04:05Z": (13, 4, 5, 0, UTC),
        }.items()
    },
    "a column that a header lacks": (
        {"a.csv": 'user id,"b,c",d\n1,2,3\n', "b.csv": '"b,c",user id\n5,4\n'},
        [[{"user id": 1, "b,c": 2}, {"user id": 4, "b,c": 5}]],
    ),
    "a document": ({"a.json": '{"v": [1, 2]}'}, [[{"v": [1, 2]}]]),
    "lines that are not JSON": ({"a.jsonl": "a b\n"}, [[{"line": "a b"}]]),
    "a file without a suffix": ({"a.txt": "a\n", "b": "b\n"}, [[{"line": "a"}, {"line": "b"}]]),
}


@pytest.mark.parametrize("name", CASES)
def test_a_flag_and_its_argument_of_a_loader_give_the_rows(read, refusal, name):
    files, outcomes = CASES[name]
    put_all(files)
    ways = _PAIR.findall(refusal("in --to arrow"))
    for (flag, *_), rows in zip(ways, outcomes, strict=True):
        if rows is not None:
            assert in_any_order(rows_of(read.written(f"in --to arrow {flag}"))) == in_any_order(
                rows
            )
    ways = _PAIR.findall(failure(read.dataset))
    for (_, keyword, value), rows in zip(ways, outcomes, strict=True):
        if rows is not None:
            arguments = {keyword: ast.literal_eval(value)}
            assert in_order(read.dataset(**arguments).to_pylist()) == in_order(rows)
            assert in_order(read.stream(**arguments)) == in_order(rows)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.csv": "v,n,d\n1,1,2024-01-05\n", "b.csv": "v,n,d\nx,0.5,\n"}, ["1", "x"]),
        ({"a.csv": "v,t\n1,2024-01-05 06:07Z\n", "b.csv": "v,t\n007,NA\n"}, ["1", "007"]),
        ({"a.csv": "v\n2024-01-05\n", "b.csv": "v\nsoon\n"}, ["2024-01-05", "soon"]),
        ({"a.csv": "v,b\n,true\n", "b.csv": "v,b\n1,\n", "c.csv": "v,b\nx,\n"}, [None, "1", "x"]),
        ({"a.jsonl": [{"v": 1, "m": {"l": [1]}}], "b.jsonl": [{"v": "x", "w": 1}]}, ["1", "x"]),
        ({"a.jsonl": [{"v": 1, "odd": {}}], "b.jsonl": [{"v": "x", "odd": [1]}]}, ["1", "x"]),
        ({"a.jsonl": [{"v": 1, "m": []}], "b.jsonl": [{"v": "x", "n": None}]}, ["1", "x"]),
        ({"k=1/a.csv": "v\n1\n", "k=2/a.csv": "v\nx\n"}, ["1", "x"]),
        ({"k=1/a.jsonl": [{"v": 1}], "k=2/a.jsonl": [{"v": "x"}]}, ["1", "x"]),
    ],
)
def test_a_stream_with_text_after_numbers_names_types_and_a_schema(read, files, expected):
    put_all(files)
    with pytest.raises(SchemaError) as caught:
        read.stream()
    options, schema = re.search(
        r"format_options=(.*) to any .* schema=(.*)", str(caught.value)
    ).groups()
    rows = read.stream(format_options=ast.literal_eval(options))
    assert [row["v"] for row in rows] == expected
    # The schema has text for JSON values of no one type, which only the column `odd` has.
    rows = [row | {"odd": json.dumps(row["odd"])} if "odd" in row else row for row in rows]
    assert in_order(read.stream(schema=eval(schema, {"pa": pa}))) == in_order(rows)


def test_a_stream_takes_a_late_column_from_a_schema(read):
    put_all({"a.jsonl": [{"a": 1}], "b.jsonl": [{"b": 2}]})
    assert "pass schema if only later rows have it" in failure(read.stream, columns=["b"])
    assert read.stream(schema=pa.schema({"b": pa.int8()})) == [{"b": None}, {"b": 2}]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_tables_with_other_columns_are_read_with_columns_or_a_schema(read, refusal, suffix):
    first = pa.table({"user id": [1], "b,c": [2], "d": [3]})
    put_all({f"a.{suffix}": first, f"b.{suffix}": first.drop_columns("d")})
    shared = first.drop_columns("d").to_pylist() * 2
    [flag] = flag_in(refusal(), "--columns")
    assert rows_of(read.written(f"in {flag}")) == shared
    assert "pass schema or columns" in failure(read.dataset)
    assert read.dataset(columns=["user id", "b,c"]).to_pylist() == shared
    assert "pass schema to get nulls" in failure(read.dataset, columns=["d"])
    assert read.dataset(schema=first.schema)["d"].to_pylist() == [3, None]
    assert [row["d"] for row in read.stream(schema=first.schema)] == [3, None]


def test_the_command_names_the_columns_that_all_headers_have(read, refusal):
    put_all({"a.csv": "a,b,c,d\n1,2,0,0\n", "b.csv": "a,b,c\n3,4,0\n", "c.csv": "a,b,d\n3,4,0\n"})
    [flag] = flag_in(refusal(), "--columns")
    rows = rows_of(read.written(f"in {flag} --to jsonl --sort a"))
    assert rows == [*A_B, A_B[1]]


def test_tables_with_other_types_are_read_with_a_schema(read):
    put_all({"a.parquet": pa.table({"v": [1]}), "b.parquet": pa.table({"v": ["x"]})})
    assert "pass schema or columns" in failure(read.dataset)
    assert read.dataset(schema=pa.schema({"v": pa.string()}))["v"].to_pylist() == ["1", "x"]


@pytest.mark.parametrize(
    ("cells", "way", "expected"),
    [
        (["10", "-2", "007"], 0, ["-2", "007", "10"]),
        (["02/01/24", "01/02/24", "31/12/23"], 1, ["31/12/23", "02/01/24", "01/02/24"]),
        (["9 kg", "10 kg"], 2, ["10 kg", "9 kg"]),
    ],
)
def test_a_doubtful_order_is_settled_by_a_type(read, refusal, cells, way, expected):
    put_all({"a.csv": "the value\n" + "\n".join(cells)})
    flag = flag_in(refusal("in --sort 'the value'"), "--type")[way]
    rows = rows_of(read.written(f"in --sort 'the value' {flag}"))
    assert [row["the value"] for row in rows] == expected


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_ambiguous_keys_are_sorted_in_each_way_that_is_named(read, refusal, suffix):
    cells = ["02/01/2024", "01/02/2024", "01/01/2025"]
    content = "v\n" + "\n".join(cells) if suffix == "csv" else [{"v": cell} for cell in cells]
    put_all({f"a.{suffix}": content})
    flags = [flag for flag, *_ in _PAIR.findall(refusal("in --sort v"))]
    found = [rows_of(read.written(f"in --sort v {flag}")) for flag in flags]
    orders = [[cells.index(row["v"]) for row in rows] for rows in found]
    assert orders == [[0, 1, 2], [1, 0, 2], [2, 1, 0]]


def test_hive_keys_of_text_are_converted_or_dropped(read, refusal):
    put_all({"k=1/a.txt": "a\n"})
    to, drop = re.search(r"with (--to \w+), .* with (--\S+)", refusal()).groups()
    assert rows_of(read.written(f"in {to}")) == [{"line": "a", "k": 1}]
    assert [path.read_text() for path in read.written(f"in {drop}")] == ["a\n"]


def test_samples_that_a_tar_file_cannot_hold_are_converted(read, refusal):
    put_all({"a.tar": tar([("0.x", b"1")]), "b.tar": tar([("0.y", b"2")])})
    [flag] = flag_in(refusal(), "--to")
    rows = rows_of(read.written(f"in {flag} --sort __key__"))
    assert rows == [{"__key__": "0", "x": b"1", "y": None}, {"__key__": "0", "x": None, "y": b"2"}]
    assert "or convert it" in refusal("in --columns x")
    assert rows_of(read.written(f"in --columns x {flag} --sort x")) == [{"x": b"1"}, {"x": None}]


@pytest.mark.parametrize("to", ["jsonl", "csv"])
@pytest.mark.parametrize("value", [b"\xff", [b"\xff"], timedelta(1)])
def test_a_column_without_a_spelling_is_left_out_or_converted(read, refusal, to, value):
    put_all({"a.arrow": (table := pa.table({"a": ["x"], "v": [value]}))})
    message = refusal(f"in --to {to}")
    assert re.search("column 'v' cannot be written.*leave it out with --columns", message)
    assert rows_of(read.written(f"in --to {to} --columns a")) == [{"a": "x"}]
    assert rows_of(read.written(f"in {flag_in(message, '--to')[0]}")) == table.to_pylist()


def test_a_table_goes_to_a_pipe_as_text(shuffle, refusal, monkeypatch, tmp_path):
    put_all({"a.parquet": pa.table({"v": [1]})})
    flags = flag_in(refusal("in", "-"), "--to")
    with (tmp_path / "piped").open("w") as file, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", file)
        for flag in flags:
            shuffle(f"in {flag}", "-")
    assert (tmp_path / "piped").read_text() == '{"v":1}\nv\n1\n'


@pytest.mark.parametrize("flags", ["--unique line", "--unique --partitions 1"])
def test_whole_lines_of_json_are_compared_as_text(read, refusal, flags):
    put_all({"a.jsonl": [{"a": 1}, {"a": 1}]})
    [way] = flag_in(refusal(f"in {flags}"), "--format")
    assert rows_of(read.written(f"in {way} --unique line")) == [{"a": 1}]


def test_a_file_whose_name_misleads_is_read_with_a_format(read, refusal):
    put_all({"a.dat": [{"v": 1}], "a.txt": [{"v": 1}]})
    assert "with --format (format=)" in refusal("in/a.dat")
    assert "say so with --format" in refusal("in/a.txt --by v")
    for name in ("in/a.dat", "in/a.txt"):
        [file] = read.written(f"{name} --format jsonl --by v")
        assert [json.loads(file.read_text())] == read.stream(name, format="jsonl") == [{"v": 1}]


def test_each_split_is_read_from_the_input_that_is_named(read, refusal):
    put_all({f"my data/{name}-0.jsonl": [{"v": name}] for name in ("train", "test")})
    ways = dict(re.findall(rf"for (\w+), pass ({_WORD})", refusal().replace(";", " ")))
    assert ways.keys() == {"train", "test"}
    for name, argument in ways.items():
        rows = read.dataset(shlex.split(argument)).to_pylist()
        assert rows_of(read.written(argument)) == rows == [{"v": name}]
