"""`--sort`, `--unique` and `--split`, against Python's own sorting."""

import datetime
import decimal
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shuffled.file_job import columns, unique
from shuffled.sources.formats.delimited import Csv
from tests.file_job.support import SUFFIXES, ids_of, lines_of, put, put_rows, table_of

# Most rows have one key.
ROWS = [
    {"id": n, "key": n * n % 97 if n % 5 == 0 else 50, "text": f"w{n * 7 % 11:03}"}
    for n in range(900)
]


@pytest.fixture(params=SUFFIXES)
def spread(request, set_limits):
    """Several files and maps, and buckets that do not fit the memory that `--memory 0` leaves."""
    set_limits(SPLIT_BYTES=5000, LEAST_WORKER_BYTES=20_000, SMALL_PARTITION_BYTES=200_000)
    for name, rows in {"a": ROWS[:500], "b": ROWS[500:]}.items():
        put_rows(f"{name}.{request.param}", rows)


def firsts(rows, *names):
    seen = {}
    for row in rows:
        seen.setdefault(tuple(row[name] for name in names), row["id"])
    return list(seen.values())


@pytest.mark.usefixtures("spread")
def test_a_sort_is_stable_and_even_though_most_keys_are_equal(shuffle):
    files = shuffle("in --sort key:desc --sort text --partitions 3 --memory 0").files
    expected = sorted(ROWS, key=lambda row: (-row["key"], row["text"]))
    assert ids_of(files) == [row["id"] for row in expected]
    assert all(200 < len(ids_of([path])) < 400 for path in files)


@pytest.mark.usefixtures("spread")
def test_unique_keeps_the_first_rows_and_a_split_shares_out_the_rest(shuffle):
    done = shuffle("in --unique key --unique text --split a=0.75,b=25% --seed 1 --memory 0")
    expected = firsts(ROWS, "key", "text")
    a, b = (ids_of(sorted(Path("out", side).iterdir())) for side in "ab")
    assert sorted(a + b) == expected
    assert len(a) == round(0.75 * len(expected))
    assert sorted(a) != a
    assert f"without {len(ROWS) - len(expected)} duplicates" in done.summary


@pytest.mark.usefixtures("spread")
def test_split_by_keeps_a_key_on_its_side_when_data_is_added(shuffle):
    def sides(arguments, out):
        shuffle(f"{arguments} --split a=0.5,b=0.5 --split-by key", out)
        return [{ROWS[n]["key"] for n in ids_of(Path(out, side).iterdir())} for side in "ab"]

    few, more = sides("in/b.* --by text", "few"), sides("in --seed 5 --partitions 2", "more")
    assert not more[0] & more[1]
    assert set() < few[0] <= more[0]
    assert set() < few[1] <= more[1]


def test_the_side_of_a_value_never_changes(shuffle):
    put("a.txt", "".join(f"{letter}\n" for letter in "abcdefghijklmnop"))
    files = shuffle("in --split x=0.5,y=0.5 --split-by line --sort line").files
    assert ["".join(lines_of([path])) for path in files] == ["egmo", "abcdfhijklnp"]


def test_the_files_depend_neither_on_workers_nor_on_memory(shuffle, set_limits):
    set_limits(SPLIT_BYTES=5000, LEAST_WORKER_BYTES=20_000, STEP_BYTES=4000)
    put_rows("a.parquet", ROWS)
    for order in ("--seed 3", "--sort text", "--by key"):
        flags = f"in {order} --unique id --split a=0.9,b=0.1 --partitions 2"
        ample = shuffle(f"{flags} --workers 1", f"{order}/ample").files
        scarce = shuffle(f"{flags} --workers 3 --memory 0", f"{order}/scarce").files
        assert [path.read_bytes() for path in ample] == [path.read_bytes() for path in scarce]


def test_equal_hashes_do_not_make_duplicates(shuffle, monkeypatch):
    def same(_, offsets):
        return np.zeros(len(offsets) - 1, np.uint64)

    monkeypatch.setattr(unique.hashing, "of_ranges", same)
    put("a.txt", "b\na\nab\nb\r\nb \n")
    assert lines_of(shuffle("in --unique line --sort line").files) == ["a", "ab", "b", "b "]


def test_unique_keeps_every_row_whose_key_is_all_null(shuffle):
    put("a.jsonl", '{"a": 1, "b": 1}\n' * 2 + '{"a": null, "b": 1}\n')
    put("b.jsonl", '{"b": 1}\n{"b": 2}\n{}\n{}\n')
    assert len(lines_of(shuffle("in --unique a").files)) == 6
    assert len(lines_of(shuffle("in --unique b --unique a", "both").files)) == 5


def test_whole_json_lines_are_compared_as_text(shuffle, refusal):
    put("a.jsonl", '{"a": 1}\n{"a": 2}\n{"a": 1}\n')
    assert "['a']; to compare whole lines, pass --format text" in refusal("in --unique line")
    [path] = shuffle("in --format text --unique line --sort line").files
    assert (path.suffix, lines_of([path])) == (".jsonl", ['{"a": 1}', '{"a": 2}'])


def test_a_field_that_no_line_has_is_refused_in_the_first_pass(shuffle, refusal, monkeypatch):
    put("a.jsonl", '{"id": 1, "user": 2}\n')
    put("b.jsonl", '{"id": 2, "late": 2}\n')
    flags = "in --unique id --split a=.5,b=.5 --split-by"
    assert len(lines_of(shuffle(f"{flags} late").files)) == 2
    monkeypatch.delattr(unique, "send_duplicates")
    assert "have no column 'u'; they have ['id', 'user']" in refusal(f"{flags} u")


def test_json_values_of_all_kinds_have_one_order_with_nulls_last(shuffle):
    values = [-(10**30), -1.5, 1, 2**53, 2**53 + 1, 1e300, "", "a", "é", False, True, None]
    put("a.jsonl", "".join(json.dumps({"v": v}) + "\n" for v in [1.0, *values[::-1]]))
    for flag, expected in {"v": values, "v:desc": [*values[-2::-1], None]}.items():
        lines = lines_of(shuffle(f"in --unique v --sort {flag}", flag).files)
        assert [json.loads(line).get("v") for line in lines] == expected


def test_files_of_different_widths_and_units_sort_together(shuffle):
    put("a.parquet", pa.table({"n": pa.array([3, -1], "i1"), "t": pa.array([2, 0], "duration[s]")}))
    put("b.parquet", pa.table({"n": [3, 2**40], "t": pa.array([2000, 1], "duration[ms]")}))
    result = table_of(shuffle("in --unique n --unique t --sort t").files)
    assert result["n"].to_pylist() == [-1, 2**40, 3]


def test_ordered_categories_sort_in_their_own_order(shuffle, refusal):
    def put_sizes(name, sizes, order):
        put(name, pa.table({"size": pd.Categorical(sizes, order, ordered=True)}))

    put_sizes("a.parquet", ["high", None, "low"], ["low", "high"])
    put_sizes("b.parquet", ["mid", "low"], ["low", "mid", "high"])
    result = table_of(shuffle("in --sort size:desc --partitions 2").files)
    assert result["size"].to_pylist() == ["high", "mid", "low", "low", None]
    put_sizes("c.parquet", ["low"], ["high", "low"])
    assert "disagree on the order" in refusal("in --sort size")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
@pytest.mark.parametrize(
    "rising",
    [
        ["2024-10-27T02:30:00+02:00", "2024-10-27T02:10:00+01:00", "2024-10-27 01:20:00Z"],
        ["2024-01-01T00:00:01Z", "2024-01-01T00:00:01.000000001Z", "2024-01-01T00:00:01.5Z"],
        ["Jan 5 2024", "1 Feb 2024", "April 1 2024", "2024-05-01 00:00", "9999-12-31"],
        ["02/01/2024", "13/01/2024", "01/02/2024"],
        ["1/13/2024 12:30 AM", "1/13/2024 9:00 AM", "1/13/2024 1:00 PM", "2/1/2024 0:00"],
    ],
    ids=["offsets", "fractions", "names", "day first", "month first"],
)
def test_times_sort_as_instants_however_they_are_spelled(shuffle, suffix, rising):
    rows = rising if suffix == "csv" else [json.dumps({"t": each}) for each in rising]
    for number, row in enumerate(reversed(rows)):
        put(f"{number}.{suffix}", "t\n" * (suffix == "csv") + row)
    assert lines_of(shuffle("in --sort t").files)[-len(rows) :] == rows


NOON = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC)
EQUAL_KEYS = {
    "integers": ([*range(40)], lambda n: [n, f"{n}.0", f" {n}"][n % 3], float),
    "floats": ([n / 4 for n in range(40)], "{:.3f}".format, float),
    "64 bits": ([2**64 - n for n in range(1, 41)], str, int),
    "codes": ([str(n) for n in range(39)] + ["007"], str, str),
    "days": ([NOON.date() + datetime.timedelta(n) for n in range(40)], "{:%d.%m.%Y}".format, str),
    "instants": (
        [NOON + datetime.timedelta(n) for n in range(40)],
        lambda time: time.astimezone(datetime.timezone(datetime.timedelta(hours=2))),
        datetime.datetime.isoformat,
    ),
    "nulls": ([None, *range(39)], lambda n: "NA" if n is None else n, lambda n: n),
}


@pytest.mark.parametrize(("keys", "as_cell", "as_json"), EQUAL_KEYS.values(), ids=EQUAL_KEYS)
def test_a_key_goes_to_the_same_place_from_every_format(shuffle, keys, as_cell, as_json):
    kind = pa.uint64() if keys[0] == 2**64 - 1 else None
    put("a.parquet", pa.table({"id": range(40), "key": pa.array(keys, kind)}))
    for name, rows in {"a": range(10), "b": range(10, 40)}.items():  # The first do not tell all.
        put(f"{name}.csv", "id,key\n" + "".join(f"{n},{as_cell(keys[n])}\n" for n in rows))
        lines = (json.dumps({"id": n, "key": as_json(keys[n])}) + "\n" for n in rows)
        put(f"{name}.jsonl", "".join(lines))
    flags = "--split a=0.5,b=0.5 --split-by key --by key --partitions 3"
    expected, *others = (
        [ids_of([path]) for path in shuffle(f"in/*.{suffix} {flags}", suffix).files]
        for suffix in ("parquet", "csv", "jsonl")
    )
    assert others == [expected, expected]
    assert max(map(len, expected)) < 20


def test_keys_are_read_again_only_if_later_rows_change_their_meaning(shuffle, monkeypatch):
    def counting(self, split, columns=None):
        reads.append(split.file.name)
        return read(self, split, columns)

    read, reads = Csv.read, []
    monkeypatch.setattr(Csv, "read", counting)
    put("a.csv", "k,v\n7,1\n7.0,2\n")
    put("b.csv", "k,v\n0.5,x\n")
    assert len(table_of(shuffle("in --by k --to parquet").files)) == 3
    assert reads.count("in/b.csv") == 1
    put("c.csv", "k,v\nseven,3\n")
    assert len(lines_of(shuffle("in --unique k", "as text").files)) == 1 + 4


def test_rows_of_a_plain_array_are_its_values(shuffle):
    np.save(put("a.npy", b""), np.array([[2, 1], [1, 9], [2, 0], [1, 9]], ">i2"))
    [path] = shuffle("in --unique value --sort value").files
    assert np.load(path).tolist() == [[1, 9], [2, 0], [2, 1]]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("flag", ["--by", "--sort", "--unique", "--split a=.5,b=.5 --split-by"])
def test_an_unknown_column_is_named(refusal, suffix, flag):
    put_rows(f"a.{suffix}", ROWS[:3])
    message = refusal(f"in {flag} typo")
    assert "'typo'" in message
    assert flag.split()[-1] in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sort a --seed 1", "choose one"),
        ("--by a --seed 1", "choose one"),
        ("--split-by a", "goes with --split"),
        ("--split a=0.5,b=0.4", "add up to 1, not 0.9"),
        ("--split a=0.5,A=0.5", "comes twice"),
        ("--split ../a=1", "not a folder's name"),
        ("--split a=x", "must be above 0"),
        ("--split a=90,b=10", "write a=90%"),
        ("--unique --split a=90,b=10", "--unique needs a column's name"),
        ("--no-header", "is for csv and tsv, and in/a.txt is text"),
    ],
)
def test_flags_that_make_no_sense_are_refused(refusal, flags, message):
    put("a.txt", "x\n")
    assert message in refusal(f"in {flags}")


KINDS = [
    (pa.int64(), st.integers(-(2**63), 2**63 - 1) | st.integers(2**53 - 2, 2**53 + 2)),
    (pa.uint64(), st.integers(0, 2**64 - 1) | st.integers(2**64 - 3, 2**64 - 1)),
    (pa.float32(), st.floats(width=32)),
    (pa.float64(), st.floats()),
    (pa.bool_(), st.booleans()),
    (pa.binary(), st.lists(st.sampled_from([0, 1, 2, 255]), max_size=3).map(bytes)),
    (pa.dictionary(pa.int8(), pa.string()), st.text(max_size=2)),
    (pa.decimal128(9, 2), st.integers(-2000, 2000).map(lambda n: decimal.Decimal(n) / 100)),
    (pa.date32(), st.dates()),
    (pa.timestamp("us"), st.datetimes(datetime.datetime(1700, 1, 1))),
    (pa.list_(pa.int8()), st.lists(st.integers(-1, 1), max_size=3)),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=[str(kind) for kind, _ in KINDS])
@settings(max_examples=60)
@given(data=st.data())
def test_sort_keys_compare_as_their_values_do(kind, values, data):
    def rank(value):
        return 2 if value is None else int(isinstance(value, float) and math.isnan(value))

    a, b = pair = [data.draw(st.none() | values) for _ in range(2)]
    for sign in (1, -1):
        found = columns.sort_keys([pa.array(pair, kind)], [sign < 0])
        first, second = found.at(0), found.at(1)
        expected = np.sign(rank(a) - rank(b)) if rank(a) or rank(b) else sign * ((a > b) - (a < b))
        assert (first > second) - (first < second) == expected
        assert first == second or not (first.startswith(second) or second.startswith(first))


def test_a_type_is_given_to_a_field_of_json_and_a_mistyped_one_is_refused(shuffle, refusal):
    put("a.jsonl", '{"day": "02\\/01\\/2024"}\n{"day": "01\\/02\\/2024"}\n')  # as pandas writes
    result = table_of(shuffle("in --type day=%d/%m/%Y --sort day:desc --to parquet").files)
    assert result["day"].to_pylist() == [datetime.date(2024, 2, 1), datetime.date(2024, 1, 2)]
    assert "for --type, the first rows of in/a.jsonl have no" in refusal("in --type dya=text")
