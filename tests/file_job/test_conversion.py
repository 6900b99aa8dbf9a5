"""The flags that say what the output's files are, in memory and beyond it."""

from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.file_job.readers import BEYOND_MEMORY, in_any_order, put_all, rows_of
from tests.file_job.support import (
    PACKERS,
    SUFFIXES,
    ids_of,
    lines_of,
    members_of,
    put,
    put_rows,
    table_of,
    tar,
)

ROWS = [{"id": n, "key": n * 7 % 11, "text": f"w{n * 13 % 97:03}"} for n in range(240)]
TARGETS = ["parquet", "arrow", "jsonl", "csv", "tsv"]


@pytest.fixture(params=["in memory", "beyond memory"])
def run(request, shuffle, set_limits):
    """Run the command, and return its files."""
    flags = ""
    if request.param == "beyond memory":
        set_limits(**BEYOND_MEMORY)
        flags = "--memory 0"
    return lambda arguments, out="out": shuffle(f"{arguments} {flags}", out).files


def put_input(suffix, folder=""):
    """Write `ROWS` to two files, and return them with the columns that their format gives them."""
    for name, rows in {f"{folder}a": ROWS[:100], f"{folder}b": ROWS[100:]}.items():
        if suffix == "txt":
            put(f"{name}.txt", "".join(row["text"] + "\n" for row in rows))
        elif suffix == "tsv":
            put(f"{name}.tsv", put_rows(f".{suffix}.csv", rows).read_text().replace(",", "\t"))
        else:
            put_rows(f"{name}.{suffix}", rows)
    if suffix == "tar":
        return [
            {"__key__": str(row["id"]), "key": b"%04d" % row["key"], "text": row["text"].encode()}
            for row in ROWS
        ]
    return [{"line": row["text"]} for row in ROWS] if suffix == "txt" else ROWS


def as_written(rows, to):
    """JSON has no bytes, and CSV has only text."""

    def cell(value):
        value = value.decode() if isinstance(value, bytes) and to not in TARGETS[:2] else value
        return str(value) if to in ("csv", "tsv") else value

    return in_any_order({name: cell(value) for name, value in row.items()} for row in rows)


@pytest.mark.parametrize("suffix", [*SUFFIXES, "tsv", "txt"])
def test_each_format_converts_to_each_other(run, suffix):
    rows = put_input(suffix)
    for to in TARGETS:
        files = run(f"in --to {to} --partitions 2 --seed 1", to)
        assert [path.name for path in files] == [f"part-0000{n}.{to}" for n in range(2)]
        assert in_any_order(rows_of(files)) == as_written(rows, to)


@pytest.mark.parametrize("to", TARGETS)
def test_the_order_of_a_seed_does_not_depend_on_the_output_or_the_memory(shuffle, set_limits, to):
    put_input("csv")
    set_limits(**BEYOND_MEMORY)
    expected = ids_of(shuffle("in --seed 5 --partitions 2", "copy").files)
    files = shuffle(f"in --seed 5 --partitions 2 --to {to} --memory 0").files
    assert [int(row["id"]) for row in rows_of(files)] == expected != sorted(expected)


@pytest.mark.parametrize(
    ("out", "flags", "suffix"),
    [
        ("o.parquet", "", ".parquet"),
        ("o.PARQUET/", "", ".parquet"),
        ("o.feather", "", ".arrow"),
        ("o.jsonl.gz", "", ".jsonl.gz"),
        ("o.tsv", "", ".tsv"),
        ("o.csv.zst", "", ".csv.zst"),
        ("o.v2", "", ".csv"),
        ("o.parquet", "--to jsonl", ".jsonl"),
    ],
)
def test_the_suffix_of_out_implies_the_format(run, out, flags, suffix):
    put_input("csv")
    [file] = run(f"in {flags}", out)
    assert file.name == f"part-00000{suffix}"
    assert in_any_order(rows_of([file])) == as_written(ROWS, suffix.split(".")[1])


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "jsonl", "csv", "npy"])
def test_columns_come_in_their_order_and_need_not_include_the_key(run, suffix):
    put_input(suffix)
    expected = [[row["text"], row["id"]] for row in sorted(ROWS, key=lambda row: -row["key"])]
    [copy] = run("in --columns text,id --sort key:desc")
    converted = rows_of(run("in --columns text --columns id --sort key:desc --to arrow", "arrow"))
    assert [list(row.values()) for row in converted] == expected
    rows = np.load(copy).tolist() if suffix == "npy" else map(dict.values, rows_of([copy]))
    assert [[text, int(number)] for text, number in rows] == expected


def test_columns_of_webdataset_are_suffixes(run):
    put_input("tar")
    [file] = run("in --columns TEXT")
    expected = [(f"{row['id']}.text", row["text"].encode()) for row in ROWS]
    assert sorted(members_of(file)) == sorted(expected)


@pytest.mark.parametrize("flags", ["--columns x,z", "--by z --to csv", "--unique z --to csv"])
def test_a_suffix_may_come_late_but_must_come(shuffle, refusal, flags):
    put("a.tar", tar([("a.x", b"1")]))
    assert "no column 'z'; they have ['__key__', 'x']" in refusal(f"in {flags}")
    put("b.tar", tar([("b.x", b"2"), ("b.z", b"3")]))
    assert "2 rows" in shuffle(f"in {flags}").summary


def test_columns_keep_text_as_it_was_typed(run):
    put("a.csv", 'a;"b,c";d\n01/02/2024;1.234;x\n')
    assert lines_of(run("""in/a.csv --columns '"b,c",a'""")) == ["b,c;a", "1.234;01/02/2024"]
    put("a.jsonl", '{"a": 1.50, "b": 1, "c": {"d": 1e2}}\n')
    assert lines_of(run("in/a.jsonl --columns c,a", "json")) == ['{"c":{"d": 1e2},"a":1.50}']


@pytest.mark.parametrize(
    ("codec", "end"), [("none", ""), *zip(["gzip", "bzip2", "xz", "zstd"], PACKERS, strict=True)]
)
def test_text_is_compressed_as_asked(run, codec, end):
    put_input("csv.gz")
    for to in ("csv", "jsonl"):
        [file] = run(f"in --to {to} --compression {codec}", to)
        assert file.name == f"part-00000.{to}{end}"
        assert in_any_order(rows_of([file])) == as_written(ROWS, to)


@pytest.mark.parametrize("codec", ["none", "snappy", "zstd", "gzip", "brotli", "lz4"])
def test_parquet_is_compressed_as_asked(run, codec):
    put_input("parquet")
    [file] = run(f"in --compression {codec} --sort id")
    found = pq.read_metadata(file).row_group(0).column(0).compression
    assert found.lower().removesuffix("_raw").replace("uncompressed", "none") == codec
    assert rows_of([file]) == ROWS


def test_arrow_is_compressed_as_asked(run):
    put("a.jsonl", f'{{"text": "{"a" * 1000}"}}\n' * 20)
    files = [run(f"in --to arrow --compression {c}", c)[0] for c in ("none", "lz4", "zstd")]
    assert [b"a" * 1000 in path.read_bytes() for path in files] == [True, False, False]
    assert rows_of(files) == [{"text": "a" * 1000}] * 60


def test_a_codec_that_the_output_lacks_is_refused(refusal):
    put_input("csv")
    assert "one of none, lz4, zstd, not 'gzip'" in refusal("in --to arrow --compression gzip")
    assert "not 'snappy'" in refusal("in --compression snappy")


@pytest.mark.parametrize("to", ["", "--to jsonl"])
@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv"])
def test_by_with_sort_groups_the_rows_and_sorts_each_file(run, suffix, to):
    put_input(suffix)
    files = run(f"in --by key --sort text:desc --partitions 3 {to}")
    parts = [[ROWS[number] for number in ids_of([path])] for path in files]
    assert sum(map(len, parts)) == len(ROWS)
    for part in parts:
        keys = {row["key"] for row in part}
        group = [row for row in ROWS if row["key"] in keys]
        assert part == sorted(group, key=lambda row: row["text"], reverse=True)


@pytest.mark.parametrize("kind", ["struct", "map", "objects", "unlike objects"])
def test_a_nested_field_is_a_key_and_a_column(run, kind):
    rows = [{"id": row["id"], "meta": {"key": row["key"], "n": 1}} for row in ROWS]
    rows[3]["meta"] = None
    if kind == "unlike objects":
        rows[200]["meta"]["more"] = "x"
    meta = pa.map_(pa.string(), pa.int64()) if kind == "map" else None
    table = pa.table({"id": range(240), "meta": pa.array([row["meta"] for row in rows], meta)})
    put_all({"a.jsonl": rows} if "objects" in kind else {"a.parquet": table})
    flat = [{"id": row["id"], "meta.key": (row["meta"] or {}).get("key")} for row in rows]
    expected = [*sorted(flat[:3] + flat[4:], key=lambda row: row["meta.key"]), flat[3]]
    assert rows_of(run("in --sort meta.key --columns id,meta.key --to jsonl")) == expected
    firsts = {row["meta.key"]: row["id"] for row in reversed(flat)}
    assert ids_of(run("in --unique meta.key --sort id", "unique")) == sorted(firsts.values())
    # A table that was converted from JSON has the same keys.
    [converted] = run("in --to parquet --sort id", "table")
    assert ids_of(run(f"{converted} --sort meta.key", "sorted")) == [row["id"] for row in expected]
    groups = [
        run(f"{each} --by meta.key --partitions 3", f"by{n}")
        for n, each in enumerate(["in", converted])
    ]
    assert [ids_of([path]) for path in groups[0]] == [ids_of([path]) for path in groups[1]]


def test_a_column_with_a_dot_comes_before_a_nested_field(run):
    rows = [{"a.b": 2, "a": {"b": 1}}, {"a.b": 1, "a": {"b": 2}}]
    put_all({"a.jsonl": rows, "a.parquet": pa.Table.from_pylist(rows)})
    for suffix in ("jsonl", "parquet"):
        assert rows_of(run(f"in/a.{suffix} --sort a.b", suffix)) == rows[::-1]


@pytest.mark.parametrize("suffix", [*SUFFIXES, "txt"])
def test_hive_keys_are_columns_unless_they_are_dropped(run, suffix):
    rows = put_input(suffix, "year=2024/")
    put_input(suffix, "year=7/")
    found = rows_of(run("in --sort year --to jsonl"))
    assert [row.pop("year") for row in found] == [7] * len(rows) + [2024] * len(rows)
    assert in_any_order(found) == as_written(rows * 2, "jsonl")
    assert in_any_order(rows_of(run("in --no-hive --to jsonl", "bare"))) == in_any_order(found)


def test_typed_values_get_the_usual_spellings(run):
    cells = {
        "day": (date(2024, 1, 5), "2024-01-05", "2024-01-05"),
        "at": (datetime(2024, 1, 5, 6, 7, 8, 9, UTC), *["2024-01-05T06:07:08.000009Z"] * 2),
        "clock": (time(6, 7, 8, 9), "06:07:08.000009", "06:07:08.000009"),
        "price": (Decimal("1.50"), 1.5, "1.50"),
        "whole": (2.0, 2.0, "2.0"),
        "flag": (True, True, "true"),
        "bytes": ("é".encode(), "é", "é"),
        "nested": ({"a": [1, None]}, {"a": [1, None]}, '{"a":[1,null]}'),
        "nothing": (None, None, ""),
    }
    table = pa.table({name: [values[0]] for name, values in cells.items()})
    put("a.parquet", table.append_column("kind", pa.array(["x"]).dictionary_encode()))
    for number, to in enumerate(["jsonl", "csv"], 1):
        expected = {name: values[number] for name, values in cells.items()} | {"kind": "x"}
        assert in_any_order(rows_of(run(f"in --to {to}", to))) == in_any_order([expected])


def test_uuids_are_spelled_as_text(shuffle):
    ids = pa.uuid().wrap_array(
        pa.array([(value := UUID(int=2**127 + 5)).bytes, None], pa.binary(16))
    )
    put("a.arrow", pa.table({"n": [0, 1], "id": ids}))
    for to, null in {"jsonl": None, "csv": ""}.items():
        rows = rows_of(shuffle(f"in --sort n --to {to}", to).files)
        assert [row["id"] for row in rows] == [str(value), null]


@pytest.mark.parametrize("to", TARGETS)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_an_output_file_without_rows_has_the_columns(shuffle, suffix, to):
    put_rows(f"a.{suffix}", ROWS[:1])
    files = shuffle(f"in --to {to} --partitions 3 --by key").files
    assert in_any_order(rows_of(files)) == as_written(ROWS[:1], to)
    if to in ("parquet", "arrow"):
        assert {table_of([path]).schema for path in files} == {pa.Table.from_pylist(ROWS).schema}


@pytest.mark.parametrize("to", ["parquet", "csv", "tsv"])
def test_a_header_without_rows_keeps_its_columns(shuffle, to):
    put("a.csv", "id,text\n")
    [file] = shuffle(f"in --to {to}").files
    names = table_of([file]).column_names if to == "parquet" else lines_of([file])[0]
    assert names == {"parquet": ["id", "text"], "csv": "id,text", "tsv": "id\ttext"}[to]
