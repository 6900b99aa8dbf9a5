"""The command, a dataset and a stream see the same rows, and refuse the same files."""

import csv
import io
import json
import math
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pytest
from vega_datasets import local_data

from shuffled.base.errors import SchemaError
from shuffled.cli import console
from tests.file_job import readers
from tests.file_job.readers import flags_of, in_any_order, in_order, put_all
from tests.file_job.support import PACKERS, tar
from tests.loader.corpora import a_shard_for_each_file

read = readers.read


class Sample(NamedTuple):
    files: dict
    rows: list
    arguments: dict
    is_copied: bool = True  # A copy in the input's format reads back with the same arguments.
    is_streamed: bool = True  # No value changes the meaning of those in the files before it.


def sample(files, rows, *, format=None, columns=None, **format_options):
    arguments = {"format": format, "columns": columns, "format_options": format_options}
    return Sample(files, rows, arguments)


def rows(**columns):
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def cells(texts, values, separator=",", **options):
    """One column of CSV, beside one that numbers the rows."""
    lines = "".join(f"{n}{separator}{text}\n" for n, text in enumerate(texts))
    expected = rows(n=range(len(values)), v=values)
    return sample({"a.csv": f"n{separator}v\n{lines}"}, expected, **options)


def values(*given, expected=None):
    """One field of JSON Lines, with each value in a file of its own."""
    files = {f"{n}.jsonl": [{"v": value}] for n, value in enumerate(given)}
    return sample(files, rows(v=expected or given))


def real_csv(name, **parsers):
    data = getattr(local_data, name).raw()
    records = csv.DictReader(io.StringIO(data.decode(), newline=""))
    expected = [
        {key: parsers.get(key, parsers.get("others", str))(cell) if cell else None
         for key, cell in record.items()}
        for record in records
    ]  # fmt: skip
    return sample({f"{name}.csv": data}, expected)


def real_json(name):
    """Integers become floats in a column that has floats, and an absent field is null."""
    records = json.loads(getattr(local_data, name).raw())
    columns = {key: [each.get(key) for each in records] for each in records for key in each}
    return sample({f"{name}.jsonl": records}, pa.table(columns).to_pylist())


def parsed(format):
    return lambda cell: datetime.strptime(cell, format)


def day(format):
    return lambda cell: datetime.strptime(cell, format).date()


PEOPLE = rows(id=[1, 2, 3], name=["Zoë", "Smith, J", "O'Neil"], score=[1.5, None, -0.25])
CSV = 'id,name,score\n1,Zoë,1.5\n2,"Smith, J",\n3,O\'Neil,-0.25\n'
TSV = "id\tname\tscore\n1\tZoë\t1.5\n2\tSmith, J\t\n3\tO'Neil\t-0.25\n"
GERMAN = "id;name;score\n1;Zoë;1,5\n2;Smith, J;\n3;O'Neil;-0,25\n"
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in PEOPLE)
TEXTS = {"csv": CSV, "tsv": TSV, "jsonl": JSONL}
TABLE = pa.Table.from_pylist(PEOPLE)
RICH = pa.table(
    {
        "when": pa.array([datetime(2024, 1, 5, 6, 7, 8, 9, UTC), None]),
        "price": [Decimal("1.10"), Decimal("-2.00")],
        "tags": [["a", None], []],
        "meta": [{"url": "u", "n": 2**53 + 1}, None],
        "raw": [b"\0\xff", b""],
        "kind": pa.array(["x", "y"]).dictionary_encode(),
    }
)
TAR = tar([("a.txt", b"one"), ("a.cls", b"1"), ("b.txt", b"two"), ("b.cls", b"2")])
SAMPLES_OF_TAR = rows(__key__=["a", "b"], txt=[b"one", b"two"], cls=[b"1", b"2"])
CALLS = [{"name": "add", "arguments": {"a": 1, "b": 2}}], [{"name": "cd", "arguments": {"to": "/"}}]

SAMPLES = {
    # Every format, compression and layout.
    **{name: sample({f"a.{name}": text}, PEOPLE) for name, text in TEXTS.items()},
    **{f"csv{end}": sample({f"a.csv{end}": CSV}, PEOPLE) for end in PACKERS},
    **{f"jsonl{end}": sample({f"a.jsonl{end}": JSONL}, PEOPLE) for end in PACKERS},
    **{end: sample({f"a.{end}": RICH}, RICH.to_pylist()) for end in ("parquet", "arrow")},
    "text": sample({"a.txt": " a\n\nb\r\n", "b.txt.gz": "02134"}, rows(line=[" a", "b", "02134"])),
    "npy": sample({"a.npy": np.arange(4).reshape(2, 2)}, rows(value=[[0, 1], [2, 3]])),
    "npy with fields": sample(
        {"a.npy": np.array([(1, "é"), (2, "")], [("n", "i2"), ("s", "U3")])},
        rows(n=[1, 2], s=["é", ""]),
    ),
    "tar": sample({"a.tar": TAR}, SAMPLES_OF_TAR),
    "tar.gz": sample({"a.tar.gz": TAR}, SAMPLES_OF_TAR),
    "several tables": sample(
        {"a.parquet": TABLE[:1], "b.parquet": TABLE[:0], "c/d.parquet": TABLE[1:]}, PEOPLE
    ),
    "several dialects": sample(
        {"a.csv": CSV, "b.csv": "", "c.csv": "id,name,score\n", "d.csv": "Score;ID;name\n2;4;x\n"},
        [*PEOPLE, {"id": 4, "name": "x", "score": 2.0}],
    ),
    "an empty file first": sample({"a.jsonl": "", "b.jsonl": JSONL}, PEOPLE),
    "an empty CSV file first": sample({"a.csv": "", "b.csv": CSV}, PEOPLE),
    **{
        f"hive {end}": sample(
            {f"y=2024/zip=02134/a.{end}": content, f"y=7/zip=a%2Cb/a.{end}": content},
            [row | {"y": 2024, "zip": "02134"} for row in expected]
            + [row | {"y": 7, "zip": "a,b"} for row in expected],
        )._replace(is_copied=end not in ("txt", "tar"))
        for end, content, expected in [
            *((end, text, PEOPLE) for end, text in TEXTS.items()),
            ("parquet", TABLE, PEOPLE),
            ("txt", "a\n", rows(line=["a"])),
            ("tar", TAR, SAMPLES_OF_TAR),
        ]
    },
    "hive with a null": sample(
        {"k=1/a.csv": "v\nx\n", "k=__HIVE_DEFAULT_PARTITION__/a.csv": "v\ny\n"},
        rows(v=["x", "y"], k=[1, None]),
    ),
    "hive key in the rows": sample({"k=1/a.jsonl": [{"k": 1}, {}]}, rows(k=[1, 1])),
    "hive key alone": sample({"k=1/a.parquet": TABLE}, rows(k=[1, 1, 1]), columns=["k"]),
    "no hive": sample({"y=1/a.csv": CSV}, PEOPLE, hive=False),
    # Real data.
    "airports": real_csv("airports", latitude=float, longitude=float),
    "iowa": real_csv("iowa_electricity", year=date.fromisoformat, net_generation=int),
    "riots": real_csv(
        "la_riots", age=int, death_date=date.fromisoformat, longitude=float, latitude=float
    ),
    "temperatures": real_csv("sf_temps", temp=float, date=parsed("%Y/%m/%d %H:%M:%S")),
    "weather": real_csv("seattle_weather", date=day("%Y/%m/%d"), weather=str, others=float),
    "stocks": real_csv("stocks", date=day("%b %d %Y"), price=float),
    **{name: real_json(name) for name in ("barley", "burtin", "cars", "crimea", "ohlc", "wheat")},
    # Text as people and programs save it.
    **{
        f"{end} with {variant}": sample({f"a.{end}": change(text)}, PEOPLE, **options)
        for end, text in TEXTS.items()
        for variant, change, options in [
            ("a BOM and CRLF", lambda text: "\ufeff" + text.replace("\n", "\r\n"), {}),
            ("CR", lambda text: text.replace("\n", "\r"), {}),
            ("no last line end", lambda text: text[:-1], {}),
            ("empty lines", lambda text: "\n" + text.replace("\n", "\n\n"), {}),
            ("Windows-1252", lambda text: text.encode("cp1252"), {"encoding": "cp1252"}),
            ("UTF-16", lambda text: text.encode("utf-16"), {"encoding": "utf-16"}),
        ]
    },
    "semicolons and decimal commas": sample({"a.csv": GERMAN}, PEOPLE),
    "bars": sample({"a.csv": TSV.replace("\t", "|")}, PEOPLE),
    "tabs in .csv": sample({"a.csv": TSV}, PEOPLE),
    "a named separator": sample({"a.csv": TSV.replace("\t", ":")}, PEOPLE, separator=":"),
    "Excel's hint": sample({"a.csv": "sep=;\n" + GERMAN}, PEOPLE),
    "a title": sample({"a.csv": "Report\n\n" + CSV}, PEOPLE, skip_lines=2),
    "only separators": sample({"a.csv": CSV + ",,\n,,\n"}, PEOPLE),
    "a separator at each end": sample({"a.csv": CSV.replace("\n", ",\n")}, PEOPLE),
    "all in quotes": sample({"a.csv": '"n","v"\n"1",""\n"2","a"\n'}, rows(n=[1, 2], v=[None, "a"])),
    "quotes and line ends": cells(
        ['"a ""b"""', '"c\r\nd"', '5" nail'], ['a "b"', "c\r\nd", '5" nail']
    ),
    "booleans": cells(["TRUE", "false", ""], [True, False, None]),
    "NA among numbers": cells(["1", "NA", "N/A", "null"], [1, None, None, None]),
    "NA among text": cells(["DE", "NA"], ["DE", "NA"]),
    "thousands": cells(['"1,234.5"', "2"], [1234.5, 2.0]),
    "German thousands": cells(["1.234,5", "2"], [1234.5, 2.0], ";"),
    "days first": cells(["01/02/2024", "13/02/2024"], [date(2024, 2, 1), date(2024, 2, 13)]),
    "months first": cells(["01/02/2024", "2/13/2024"], [date(2024, 1, 2), date(2024, 2, 13)]),
    "offsets": cells(
        ["2024-01-05T10:00:00+02:00", "2024-01-05 10:00:00Z"],
        [datetime(2024, 1, 5, hour, tzinfo=UTC) for hour in (8, 10)],
    ),
    "times of day": cells(["10:11:12", ""], [time(10, 11, 12), None]),
    "given types": cells(["5.1.24"], [date(2024, 1, 5)], types={"V": "%d.%m.%y"}),
    "a type for a column that is left out": sample(
        {"a.csv": "a,b\n1,2\n", "b.csv": "b,a\n2,3\n"},
        rows(a=[1, 3]),
        columns=["a"],
        types={"b": "text"},
    )._replace(is_copied=False),
    # The command and the loaders choose the same files and columns.
    "metadata beside rows": sample(
        {"a.jsonl": JSONL, "metadata.json": '{"rows": 3}', "README.md": "Hi", "_SUCCESS": ""},
        PEOPLE,
    ),
    "a document as a row": sample({"a.json": '{"v": [1, 2]}'}, rows(v=[[1, 2]]), format="jsonl"),
    "a name with spaces": sample({"a.csv": "id, label\n1,x\n"}, rows(label="x"), columns=["label"]),
    "a name in another case": sample({"a.parquet": TABLE}, rows(ID=[1, 2, 3]), columns=["ID"]),
    **{
        f"a nested column of {end}": sample(
            {f"a.{end}": content}, rows(**{"meta.url": ["u", None]}), columns=["meta.url"]
        )
        for end, content in [("parquet", RICH), ("jsonl", RICH.select(["meta"]).to_pylist())]
    },
    "no header": sample(
        {"a.csv": "1,a\n2,b\n"}, rows(**{"1": [1, 2], "2": ["a", "b"]}), header=False
    ),
    # Types fit all rows.
    **{
        f"{code} late": sample(
            {"a.csv": "v\n7\n", "b.csv": f"v\n{code}\n"}, rows(v=["7", code])
        )._replace(is_streamed=False)
        for code in ("02134", "0x1F", "+4930123456")
    },
    "text in an unended last line": sample({"a.csv": "v\n1\n2\nx"}, rows(v=["1", "2", "x"])),
    "a field in an unended last line": sample(
        {"a.jsonl": '{"a": 1}\n{"a": 2, "b": 3}'}, rows(a=[1, 2], b=[None, 3])
    ),
    "a late field": sample(
        {"a.jsonl": [{"a": 1}], "b.jsonl": [{"b": "x"}]}, rows(a=[1, None], b=[None, "x"])
    ),
    "0.5 after 1": values(1, 0.5, expected=[1.0, 0.5]),
    "0.5 after 1 in CSV": sample({"a.csv": "v\n1\n", "b.csv": "v\n0.5\n"}, rows(v=[1.0, 0.5])),
    "text after nulls": values(None, "x"),
    "items after empty lists": values([], [None], [[1]]),
    "numbers after NA": sample({"a.csv": "v\nNA\n", "b.csv": "v\n1\n"}, rows(v=[None, 1])),
    "times after dates": sample(
        {"a.csv": "v\n2024-01-05\n", "b.csv": "v\n2024-01-05 06:00\n"},
        rows(v=[datetime(2024, 1, 5, hour) for hour in (0, 6)]),
    ),
    # No value changes.
    "codes": cells(["02134", "+4930123456", "0x1F"], ["02134", "+4930123456", "0x1F"]),
    "a large integer beside a float": cells([2**53 + 1, 0.5], [str(2**53 + 1), "0.5"]),
    "a nested large integer": values({"n": [2**53 + 1]}, {"n": [0.5]}),
    "quotes in TSV": sample(
        {"a.tsv": 'n\tv\n1\t"Hello," she said\n'}, rows(n=[1], v=['"Hello," she said'])
    ),
    "NUL in NumPy's bytes": sample({"a.npy": np.array([b"ab\0cd"])}, rows(value=[b"ab\0cd"])),
    "tool calls": values(*CALLS),
    "values of many kinds": values([1], {"a": None}, "x", True, {}),
    "text after numbers in JSON": values(1, "1")._replace(is_streamed=False),
    "times in JSON": values("2024-01-05T10:00:00+02:00", "2024-01-06T00:00:00Z"),
    "escapes": values('"\\\n\0\u2028😀', ""),
    # WebDataset has conventions.
    "suffixes in two cases": sample(
        {"a.tar": tar([("a.jpg", b"1"), ("b.JPG", b"2")])}, rows(__key__="ab", jpg=[b"1", b"2"])
    ),
    "members that are no samples": sample(
        {"a.tar": tar([("__meta__/a.json", b"{}"), ("LICENSE", b"x"), ("d/a.seg.png", b"1")])},
        [{"__key__": "d/a", "seg.png": b"1"}],
    ),
    "members that lie apart": sample(
        {"a.tar": tar([("a.txt", b"one"), ("b.txt", b"two"), ("a.cls", b"1"), ("b.cls", b"2")])},
        SAMPLES_OF_TAR,
    ),
    "a repeated key": sample(
        {"a.tar": tar([("a.x", b"1"), ("b.x", b"2"), ("c.x", b"3"), ("a.x", b"4"), ("a.y", b"5")])},
        rows(__key__="abca", x=[b"1", b"2", b"3", b"4"], y=[None, None, None, b"5"]),
    ),
    # Ordinary files are read.
    "NaN": values(math.nan, math.inf, -math.inf, 0.5),
    "NaN in CSV": cells(["NaN", "Infinity", "-inf", "1"], [math.nan, math.inf, -math.inf, 1.0]),
    "NaN that is left out": sample(
        {"a.jsonl": [{"a": 1, "b": math.nan}]}, rows(a=[1]), columns=["a"]
    ),
    "integers from 2**63": values(1, 2**63, 2**64 - 1),
    "integers beyond 64 bits": values(-1, 2**63, 10**30),
    "a late suffix": sample(
        {"a.tar": tar([("a.x", b"1")]), "b.tar": tar([("b.x", b"2"), ("b.y", b"3")])},
        rows(__key__="ab", x=[b"1", b"2"], y=[None, b"3"]),
    ),
    "a table that lacks a column": sample(
        {"a.parquet": TABLE, "b.parquet": TABLE.select(["id"])},
        rows(id=[1, 2, 3] * 2),
        columns=["id"],
    ),
}


@pytest.fixture(autouse=True)
def _only_the_first_file_is_sampled():
    with a_shard_for_each_file():
        yield


@pytest.mark.parametrize("name", SAMPLES)
def test_all_readers_give_the_rows_of_the_files(read, name):
    files, expected, arguments, is_copied, is_streamed = SAMPLES[name]
    put_all(files)
    ordered, unordered = in_order(expected), in_any_order(expected)
    dataset, converted = read.dataset(**arguments), read.converted(**arguments)
    assert in_order(dataset.to_pylist()) == ordered
    assert in_any_order(converted.to_pylist()) == unordered
    assert converted.schema == dataset.schema
    if is_streamed:
        assert in_order(read.stream(**arguments)) == ordered
    else:
        with pytest.raises(SchemaError, match=r"line \d of in/.* in column 'v'"):
            read.stream(**arguments)
    if is_copied:
        [copy] = read.written(f"in --seed 1 {flags_of(**arguments)}")
        # A copy is UTF-8, and has no title.
        kept = arguments["format_options"] | {"encoding": "utf-8"} | {"skip_lines": 0}
        again = read.dataset(copy, **arguments | {"format_options": kept})
        assert in_any_order(again.to_pylist()) == unordered


REFUSED = {
    "is one JSON document": sample({"a.json": '{"rows": [{"a": 1}, {"a": 2}]}'}, None),
    "is one JSON array": sample({"cars.json": local_data.cars.raw()}, None),
    "spread over lines": sample({"a.json": '{\n "a": 1\n}\n'}, None),
    "line 2 of in/a.jsonl is not a whole JSON": sample({"a.jsonl": '{"a": 1}\n{"a": '}, None),
    "has the key 'a' twice": sample({"a.jsonl": '{"m": {"a": 1, "a": 2}}\n'}, None),
    "line 2 of in/a.jsonl is not one": sample({"a.jsonl": [{"a": 1}, [2]]}, None),
    "line 2 of in/k=1/a.jsonl is not one": sample({"k=1/a.jsonl": [{"a": 1}, [2]]}, None),
    "Makefile has no suffix": sample({"a.txt": "a\n", "Makefile": "all:\n"}, None),
    "must have one format": sample({"a.csv": CSV, "b.jsonl": JSONL}, None),
    "does not know": sample({"a.xyz": "a\n"}, None),
    "train": sample({"train/a.csv": CSV, "test/a.csv": CSV}, None),
    "is an .npz": sample({"a.npz": b"PK\x03\x04" + bytes(26) + b"x.npy"}, None),
    "Git LFS pointer": sample({"a.parquet": "version https://git-lfs.github.com/spec/v1\n"}, None),
    "not Parquet": sample({"a.parquet": b"PAR1 and no more"}, None),
    "not a tar file": sample({"a.tar": TAR[:1500]}, None),
    "line 2 of in/a.csv is not UTF-8": sample({"a.csv": CSV.encode("cp1252")}, None),
    "has NUL bytes": sample({"a.jsonl": JSONL.encode("utf-16")}, None),
    "may be a row": sample({"a.csv": "1,2.5\n3,4.5\n"}, None),
    "a title above the header": sample({"a.csv": "Report\n" + CSV}, None),
    "fit as the separator": sample({"a.csv": "a,b;c\nd,e;f\n"}, None),
    "line 5 of in/a.csv has 2 cells": sample({"a.csv": CSV + "4,x\n"}, None),
    "line 5 of in/a.csv opens a quote": sample({"a.csv": CSV + '4,"x,1\n'}, None),
    "line 5 of in/a.csv repeats the header": sample({"a.csv": CSV * 2}, None),
    "several columns that are named 'a'": sample({"a.csv": "a,a\n1,2\n"}, None),
    "b.csv has no column 'score'": sample({"a.csv": CSV, "b.csv": "id,name\n4,x\n"}, None),
    "b.csv has a column 'score'": sample({"a.csv": "id,name\n4,x\n", "b.csv": CSV}, None),
    "b.csv has no column 'name'": sample(
        {"a.csv": CSV, "b.csv": "id\n4\n"}, None, columns=["name"]
    ),
    "the day or with the month": cells(["01/02/2024"], [None]),
    "decimals or between thousands": cells(["1.234"], [None], ";"),
    "a.csv has '1.234'": sample({"a.csv": "n,v\n1,1.234\n", "b.csv": "n;v\n2;1,5\n"}, None),
    "'x' is no number": cells(["1", "x"], [None], types={"v": "number"}),
    "a.csv has no column 'typed'": sample({"a.csv": CSV}, None, types={"typed": "text"}),
    "a.csv has no column 'x'": sample({"a.csv": CSV}, None, columns=["x"]),
    "a.jsonl have no column 'x'": sample({"a.jsonl": JSONL}, None, columns=["x"]),
    "a.parquet has no column 'x'": sample({"a.parquet": TABLE}, None, columns=["x"]),
    "a.tar have no column 'x'": sample({"a.tar": TAR}, None, columns=["x"]),
    "NumPy's type complex64": sample({"a.npy": np.zeros(2, "c8")}, None),
    "CSV without quotes cannot hold": sample({"k=a%2Cb/a.csv": "v\n1\n"}, None, quotes=False),
    "is for csv and tsv": sample({"a.jsonl": JSONL}, None, header=False),
}


@pytest.mark.parametrize("words", REFUSED)
def test_all_readers_refuse_a_file_in_the_same_words(read, refusal, tmp_path, words):
    files, _, arguments, *_ = REFUSED[words]
    put_all(files)
    messages = [refusal(f"in --to parquet {flags_of(**arguments)}").removeprefix("for --columns, ")]
    for load in (read.dataset, read.stream):
        with pytest.raises(console.EXPECTED) as caught:
            load(**arguments)
        messages.append(console.describe(caught.value))
    # Only a loader can take a schema, so its message may go on with that way out.
    command, *loaders = (message.replace(f"{tmp_path}/", "") for message in messages)
    assert words in command
    for message in loaders:
        assert message.startswith(command), (message, command)


@pytest.mark.parametrize("other", [{"a": [1]}, {"a": [1], "b": ["x"]}])
def test_all_readers_name_the_tables_that_differ_and_the_column(read, refusal, tmp_path, other):
    put_all({"a.parquet": pa.table({"a": [1], "b": [2]}), "b.parquet": pa.table(other)})
    expected = refusal().partition(": ")[0]
    assert "column 'b' is" in expected
    for load in (read.dataset, read.stream):
        with pytest.raises(SchemaError) as caught:
            load()
        # A loader names first the file that it has loaded first, and has other ways out.
        found = str(caught.value).replace(f"{tmp_path}/", "").partition(": ")[0]
        assert sorted(found.split()) == sorted(expected.split())
