"""A key means the same in every format, or is refused where its meaning is in doubt."""

from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest

from tests.file_job import readers
from tests.file_job.readers import put_all, rows_of
from tests.file_job.support import lines_of, put

read = readers.read

TIMES = [datetime(2024, 1, 1, tzinfo=UTC) + timedelta(hours=7 * n) for n in range(60)]
SPELLED = [each.isoformat() for each in TIMES]
SPLIT = "--split a=50%,b=50% --split-by k"


def places(read, arguments):
    """Return the name of the file that each row has gone to."""
    files = read.written(arguments)
    return {
        int(row["n"]): (path.parts[1:-1], path.stem) for path in files for row in rows_of([path])
    }


def put_keys(name, keys):
    rows = [{"n": n, "k": key} for n, key in enumerate(keys)]
    if name.endswith(".csv"):
        put(name, "n,k\n" + "".join("{n},{k}\n".format(**row) for row in rows))
    else:
        put_all({name: rows if name.endswith(".jsonl") else pa.Table.from_pylist(rows)})
    return f"in/{name}"


@pytest.mark.parametrize("flags", ["--by k --partitions 3", SPLIT])
def test_a_time_goes_to_one_place_whether_it_is_typed_or_a_string(read, flags):
    strings = [put_keys(f"a.{suffix}", SPELLED) for suffix in ("csv", "jsonl", "parquet")]
    expected = places(read, f"{put_keys('typed.parquet', TIMES)} {flags}")
    assert len(set(expected.values())) > 1
    assert [places(read, f"{each} {flags}") for each in strings] == [expected] * 3
    first, *others = (places(read, f"{each} {flags} --type k=text") for each in strings)
    assert others == [first, first] != [expected] * 2


def test_a_late_long_fraction_moves_no_other_key(read):
    keys = [*range(30), *(n + 0.1 for n in range(30))]
    before = places(read, f"{put_keys('a.csv', keys)} {SPLIT}")
    after = places(read, f"{put_keys('b.csv', [*keys, '0.1234567890123456789012'])} {SPLIT}")
    assert before.items() < after.items()


def test_numbers_that_a_word_has_made_text_are_not_split_by(read, refusal):
    message = refusal(f"{put_keys('a.csv', [*range(30), 'unknown'])} {SPLIT}")
    assert "line 32 of in/a.csv has 'unknown'" in message
    assert "--type k=text" in message
    as_text = places(read, f"in/a.csv {SPLIT} --type k=text")
    assert (
        places(read, f"{put_keys('b.csv', range(30))} {SPLIT} --type k=text").items()
        < as_text.items()
    )


def test_fractions_that_one_float_would_hold_stay_apart(read):
    keys = ["0.12345678901234567892", "0.12345678901234567891", "0.123456789012345678910", "-inf"]
    files = read.written(f"{put_keys('a.csv', keys)} --unique k --sort k")
    assert lines_of(files)[1:] == [f"{n},{keys[n]}" for n in (3, 1, 0)]


def test_times_of_json_with_and_without_a_zone_are_not_sorted_as_text(read, refusal):
    keys = ["2024-01-01T10:00:00+09:00", "2024-01-01T05:00:00"]
    assert "--type k=text" in refusal(f"{put_keys('a.jsonl', keys)} --sort k")
    assert [row["n"] for row in rows_of(read.written("in --sort k --type k=text"))] == [1, 0]


@pytest.mark.parametrize("kind", ["json", "map"])
def test_a_nested_field_that_no_row_of_a_table_has_is_refused(read, refusal, kind):
    if kind == "map":
        column = pa.array([[("a", 1)], [("b", 2)]], pa.map_(pa.string(), pa.int64()))
        path = put("a.parquet", pa.table({"m": column}))
    else:
        put_all({"a.jsonl": [{"m": {"a": 1}}, {"m": {"b": 2}}]})
        [path] = read.written("in --to parquet --sort m.a")
    assert "no row has a value in the nested field 'm.c'" in refusal(f"{path} {SPLIT[:-1]}m.c")
    with pytest.raises(ValueError, match="no row has a value in the nested field"):
        read.dataset(path, columns=["m.c"])
    assert read.dataset(path, columns=["m.b"]).to_pylist() == [{"m.b": None}, {"m.b": 2}]
