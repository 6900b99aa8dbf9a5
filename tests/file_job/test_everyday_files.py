"""Files that other programs write give their rows in every reader, or a message with the cause."""

import io
import zipfile
from datetime import time

import pyarrow as pa
import pyarrow.compute as pc
import pytest

from tests.file_job import readers
from tests.file_job.readers import in_any_order, put_all, rows_of
from tests.file_job.support import put, tar
from tests.file_job.test_advice import failure
from tests.loader.corpora import a_shard_for_each_file

read = readers.read


def workbook():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")
    return data.getvalue()


ROWS = {
    "changes with a plus": ({"a.csv": "v\n+1.5\n-2\n+3\n"}, [{"v": v} for v in (1.5, -2.0, 3.0)]),
    "codes of countries": ({"a.csv": "v\n+49\n+1\n"}, [{"v": "+49"}, {"v": "+1"}]),
    "times of day": (
        {"a.csv": "v\n1:30 PM\n9:05:00.25\n"},
        [{"v": time(13, 30)}, {"v": time(9, 5, 0, 250_000)}],
    ),
    "an object that is always empty": ({"a.jsonl": [{"n": 1, "v": {}}]}, [{"n": 1, "v": {}}]),
    "facts about an archive": (
        {"a.tar": tar([("./__meta__/a.txt", b"-"), ("./1.txt", b"x")])},
        [{"__key__": "./1", "txt": b"x"}],
    ),
}


@pytest.mark.parametrize(("files", "rows"), ROWS.values(), ids=ROWS)
def test_every_reader_gives_the_rows(read, files, rows):
    put_all(files)
    found = read.converted().to_pylist(), read.dataset().to_pylist(), read.stream()
    assert list(map(in_any_order, found)) == [in_any_order(rows)] * 3


REFUSED = {
    "a label in the first row": ("good day,pos\nbad day,neg\nfine,pos\n", "--no-header"),
    "NA in the first row": ("Ann,NA\nBo,2\nCy,3\n", "--no-header"),
    "Spark's quotes": ('n,v\n1,"say \\"hi\\", then"\n', "escapes quotes with a backslash"),
    "R's labels": ('"a","b"\n"1",2,3\n"2",4,5\n', "R's write.table"),
    "a workbook": (workbook(), "is a workbook: save it as CSV"),
}


@pytest.mark.parametrize(("content", "cause"), REFUSED.values(), ids=REFUSED)
def test_every_reader_names_the_cause(read, refusal, content, cause):
    put("a.csv", content)
    assert all(cause in each for each in (refusal(), failure(read.dataset), failure(read.stream)))


def test_the_advice_for_labels_of_r_gives_the_rows(read, refusal):
    put("a.csv", REFUSED["R's labels"][0])
    assert "pass --no-header (format_options={'header': False}) with --skip-lines 1 " in refusal()
    table = read.dataset(format_options={"header": False, "skip_lines": 1})
    assert [[*row.values()] for row in table.to_pylist()] == [[1, 2, 3], [2, 4, 5]]


def test_an_empty_object_survives_parquet(read):
    put_all({"a.jsonl": [{"v": {"w": {}}}]})
    [path] = read.written("in --to parquet")
    assert rows_of(read.written(f"{path} --to jsonl")) == [{"v": {"w": {}}}]


def test_an_empty_first_column_without_a_name_keeps_its_place(read):
    put_all({"a.csv": ",a,b\n,1,2\n", "b.csv": ",a,b\n7,3,4\n"})
    with a_shard_for_each_file():
        assert read.dataset().column_names == read.converted().column_names
    assert read.converted().column_names[1:] == ["a", "b"]


def test_numbers_with_both_decimal_marks_are_refused(read):
    put_all({"a.csv": "n,v\n1,1.5\n", "b.csv": "n;v\n2;2,5\n"})
    options = {"types": {"v": "number"}}
    message = failure(read.dataset, format_options=options)
    assert "'2,5' is no number with the decimal mark of the others" in message


def test_a_type_for_a_column_that_is_not_there_is_refused(read):
    put("a.csv", "zip\n12345\n")
    assert "'zap'" in failure(read.dataset, format_options={"types": {"zap": "text"}})


def test_prepare_may_need_a_type_that_only_later_rows_show(read):
    def prepare(table):
        return pa.table({"v": [each.upper() for each in table["v"].to_pylist()]})

    put_all({"a.csv": "v\n1\n", "b.csv": "v\nx\n"})
    with a_shard_for_each_file():
        assert read.dataset(prepare=prepare)["v"].to_pylist() == ["1", "X"]


def test_a_stream_keeps_what_prepare_has_put_into_a_blank_column(read):
    def prepare(table):
        return pa.table({"v": pc.fill_null(table["v"].cast(pa.string()), "none")})

    put_all({"a.csv": "n,v\n1,NA\n2,\n", "b.csv": "n,v\n3,5\n"})
    with a_shard_for_each_file():
        assert [row["v"] for row in read.stream(prepare=prepare)] == ["NA", "none", "5"]
