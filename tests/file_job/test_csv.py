import csv
import io
import tempfile
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.sources import inputs
from shuffled.sources.formats import csv_records
from shuffled.sources.options import FormatOptions
from tests.file_job.support import content_of, lines_of, put, records_of

RECORDS = [["id", "name", "price"], ["007", 'a "b"', "1,50"], ["8", "c;\nd", ""], ["9", "é", "2"]]


def saved(records=RECORDS, **dialect):
    csv.writer(text := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(records)
    return text.getvalue()


VARIANTS = {
    "clean": (saved(), ","),
    "semicolons": (saved(delimiter=";"), ";"),
    "tabs": (saved(delimiter="\t"), "\t"),
    "bars": (saved(delimiter="|"), "|"),
    "all quoted": (saved(quoting=csv.QUOTE_ALL), ","),
    "Excel": ("\ufeff" + saved(lineterminator="\r\n", delimiter=";"), ";"),
    "old Mac": (saved(lineterminator="\r", quoting=csv.QUOTE_ALL), ","),
    "no last end": (saved().rstrip(), ","),
    "empty rows": ("\n,,\n" + saved([*RECORDS[:2], [], [""] * 3, *RECORDS[2:]]) + " \n\n", ","),
}


@pytest.mark.parametrize(("text", "separator"), VARIANTS.values(), ids=VARIANTS)
def test_a_file_as_people_save_it_gives_the_rows_of_a_clean_one(shuffle, text, separator):
    put("a.csv", text)
    [path] = shuffle("in --sort id").files
    assert records_of(path, separator) == RECORDS


def test_cells_stay_as_typed_and_each_file_has_the_header(shuffle):
    lines = [b'"1", 2.50 ', "01,café".encode(), b'3,5" disk', b'4,""']
    put("a.csv.gz", b'"a", b\r\n' + b"\r\n".join(lines))
    parts = [content_of(path).splitlines() for path in shuffle("in --partitions 6").files]
    assert [part[0] for part in parts] == [b'"a", b'] * 6
    assert sorted(line for part in parts for line in part[1:]) == sorted(lines)


def test_excels_line_about_the_separator_is_heeded_and_kept(shuffle):
    put("a.csv", "sep=:\r\na:b\r\n2:x,y\r\n1:z\r\n")
    assert lines_of(shuffle("in --sort a").files) == ["sep=:", "a:b", "1:z", "2:x,y"]


def test_without_a_header_columns_have_numbers(shuffle, refusal):
    put("a.tsv", "1\t20\n2\t3\n")
    assert lines_of(shuffle("in --no-header --sort 2").files) == ["2\t3", "1\t20"]
    assert "pass --no-header" in refusal()


@pytest.mark.parametrize(
    "text",
    ["id,2020\n1,5\n", "land,2020,2021\nDE,1.5,2\n", ",a\n0,1\n", "a,b,\n1,2,\n", "7,b\nx,y\n"],
)
def test_a_header_may_have_numbers_and_gaps(shuffle, text):
    put("a.csv", text)
    assert lines_of(shuffle().files) == text.splitlines()


def test_files_with_other_separators_and_orders_follow_the_first(shuffle):
    put("a.csv", "a,b\n1,x\n")
    put("b.csv", "b;a\ny,z;2\n")
    put("c.csv", "")
    put("d.csv", "a,b")
    assert lines_of(shuffle("in --sort a").files) == ["a,b", "1,x", '2,"y,z"']


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (",", ["-1e3", "2", " 9 ", "10", "10.5", ""]),
        (",", ["9007199254740992.0", "9007199254740993", "100000000000000000000000"]),
        (";", ["-0,5", "2", "10,25"]),
        (",", ["9", "10", "n/a"]),
        (";", ["-3,5", "950", "1.200", "5.648,53", "1.000.000"]),
        (";", ["0.5", "1.200", "3"]),
        (";", ["-3,5", "87", "950,50", "1.200"]),
        (",", ["950", "1,200"]),
        (",", ["007", "08", "9"]),
        (",", ["10", "9", "Anna", "Bo", "Cy"]),
        (",", ["-2", "+1.5", "+3", "+10"]),
        (",", ["9:05:00", "11:30 AM", "12:00:00.5", "1:30 PM"]),
        (",", ["1.200", "950"]),
        (",", ["2.5", "950", "1,200", "1,234.5"]),
        ("\t", ["2,5", "10"]),
    ],
)
def test_a_column_sorts_as_numbers_only_if_all_files_have_numbers(shuffle, separator, cells):
    for number, cell in enumerate(reversed(cells)):
        put(f"{number}.csv", saved([["v", "w"], [cell, "x"]], delimiter=separator))
    [path] = shuffle("in --sort v").files
    assert [record[0] for record in records_of(path, separator)[1:]] == cells


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["950", "1.200", "12.500"], "line 2 of in/1.csv has '1.200', and its mark may stand"),
        (["1,200", "950"], "Pass --decimal . "),
        (["01/01/2024", "01/02/2024"], "line 2 of in/1.csv has '01/02/2024', and it may begin"),
        (["1", "2", "none yet"], "but is text, since line 2 of in/2.csv has 'none yet'"),
        (["007", "10", "9"], "--type v=number"),
        (["+2", "+10"], "--type v=number"),
        *(([cell], "--type v=text") for cell in ["$5", "3 kg", "(2)", "5%", "31/12/24"]),
        *(
            ([cell], "--type v=text")
            for cell in ["Jan 2024", "3/2024", "Fri, 05 Jan 2024 10:00 CET"]
        ),
    ],
)
def test_an_order_that_would_be_a_guess_is_refused(shuffle, refusal, cells, message):
    for number, cell in enumerate(cells):
        put(f"{number}.csv", saved([["v", "w"], [cell, "x"]], delimiter=";"))
    assert message in refusal("in --sort v")
    [path] = shuffle("in --sort v --type v=text").files
    assert [record[0] for record in records_of(path, ";")[1:]] == sorted(cells)


def test_another_column_shows_the_decimal_mark_of_a_file_with_semicolons(shuffle):
    put("a.csv", "count;price\n1.200;9,5\n950;2\n")
    assert lines_of(shuffle("in --sort count").files)[1:] == ["950;2", "1.200;9,5"]


def test_files_in_another_encoding_are_written_as_utf_8(shuffle, refusal):
    put("a.csv", "Größe;b\n1;Müller\n".encode("cp1252"))
    assert refusal().startswith("line 1 of in/a.csv is not UTF-8")
    assert lines_of(shuffle("in --encoding cp1252 --sort größe").files) == ["Größe;b", "1;Müller"]


def test_a_column_is_found_without_the_spaces_around_its_name(shuffle):
    put("a.csv", "a, b \nx, 10\ny, 9\n")
    assert lines_of(shuffle("in --sort b").files) == ["a, b ", "y, 9", "x, 10"]


def test_quotes_that_no_writer_would_set_are_text(shuffle):
    put("a.tsv", text := 'a\tb\n"Hi" there\t"x\n"y"\t5"\n')
    put("b.tsv", 'a\tb\nz\t"1\t2"\n')
    assert lines_of(shuffle("in/a.tsv --sort a").files) == text.splitlines()
    [path] = shuffle("in --sort a", "both").files
    assert records_of(path, "\t")[1:] == [['"Hi" there', '"x'], ['"y"', '5"'], ["z", "1\t2"]]


AMBIGUOUS = {
    "title": ("Sales\n\na,b\n1,2\n3,4\n", "line 1 of in/a.csv has 1 cell, but line 3 has 2"),
    "title with a comma": ("Sales, May\na;b;c\n1;2;3\n4;5;6\n", "line 1 of in/a.csv"),
    "padded title": ("Sales,,\na,b,c\n1,2,3\n", "line 1 of in/a.csv names only 1 of its 3"),
    "two headers": ("Who,,Where,\nid,name,x,y\n1,a,2,3\n", "pass --skip-lines 1"),
    "no header": ("5.1,NA,setosa\n4.9,3.0,setosa\n", "line 1 of in/a.csv has values like those"),
    "separators": ("a;b,c\n1;2,5\n", "both ',' and ';' fit"),
    "short row": ('a,b\n1,"x\ny"\n2\n3,4\n', "line 4 of in/a.csv has 1 cell"),
    "long row": ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 of in/a.csv has 3 cells"),
    "open quote": ('a,b\n1,2\n3,"x\n4,5\n', "line 3 of in/a.csv opens a quote"),
    "stray quote": ('a,b\n1,"x\n2,y\n3,"z"\n', "line 2 of in/a.csv opens a quote"),
    "joined files": ("a,b\n1,2\n\ufeffa,b\n3,4\n", "line 3 of in/a.csv repeats the header"),
    "UTF-16": ("a,b\n1,2\n".encode("utf-16"), "--encoding"),
}


@pytest.mark.parametrize(("text", "message"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_ambiguous_file_is_refused_with_its_line(refusal, text, message):
    put("a.csv", text)
    assert message in refusal()


def test_files_with_other_columns_are_refused(refusal):
    put("a.csv", "a,b\n1,2\n")
    put("b.csv", "a,c\n1,2\n")
    assert "in/b.csv has no column 'b', unlike the first file" in refusal()


cells = st.text('ab,;"\r\n é', max_size=4)


@given(st.lists(st.tuples(cells, cells)), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 30))
def test_records_are_those_of_pythons_parser_wherever_blocks_end(rows, end, block_bytes):
    records = [[f"x{first}", second] for first, second in rows]
    text = "".join(saved([each], lineterminator="\r\n")[:-2] + end for each in records)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.csv")).write_bytes(f"a,b{end}{text}".encode())
        found = inputs.find(
            [str(path)], options=FormatOptions(separator=",", quotes=True, header=True)
        )
        with mock.patch.object(csv_records, "BATCH_BYTES", block_bytes):
            batches = [rows for _, rows in found.new_format().read_range(found.files[0], 0, 0)]
    read = b"".join(batch.data.tobytes() for batch in batches).decode()
    assert list(csv.reader(io.StringIO(read, newline=""))) == records
    assert sum(len(batch.lengths) for batch in batches) == len(records)


def test_files_with_different_decimal_marks_are_not_copied_into_one(shuffle, refusal):
    put("a.csv", "n,v\n1,7\n")
    put("b.csv", "n;v\n2;1,5\n")
    assert "in/a.csv has decimal points and in/b.csv has decimal commas" in refusal()
    assert lines_of(shuffle("in --decimal , --sort v").files) == ["n,v", '2,"1,5"', "1,7"]
