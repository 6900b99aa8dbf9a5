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
    lines = [b'"1", 2.50 ', b"01,caf\xe9", b'3,5" disk', b'4,""']
    put("a.csv.gz", b'"a", b\r\n' + b"\r\n".join(lines))
    parts = [content_of(path).splitlines() for path in shuffle("in --partitions 6").files]
    assert [part[0] for part in parts] == [b'"a", b'] * 6
    assert sorted(line for part in parts for line in part[1:]) == sorted(lines)


def test_excels_line_about_the_separator_is_heeded_and_kept(shuffle):
    put("a.csv", "sep=:\r\na:b\r\n2:x,y\r\n1:z\r\n")
    assert lines_of(shuffle("in --sort a").files) == ["sep=:", "a:b", "1:z", "2:x,y"]


def test_without_a_header_columns_have_numbers(shuffle):
    put("a.tsv", "1\t20\n2\t3\n")
    assert lines_of(shuffle("in --no-header --sort 2").files) == ["2\t3", "1\t20"]
    assert "--no-header" in shuffle("in", "again").warnings


def test_files_with_other_separators_and_orders_follow_the_first(shuffle):
    put("a.csv", "a,b\n1,x\n")
    put("b.csv", "b;a\ny,z;2\n")
    put("c.csv", "")
    put("d.csv", "a,b")
    assert lines_of(shuffle("in --sort a").files) == ["a,b", "1,x", '2,"y,z"']


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (",", ["-1e3", "+2", " 9 ", "10", "10.5", ""]),
        (",", ["9007199254740992.0", "9007199254740993", "100000000000000000000000"]),
        (";", ["-0,5", "2", "10,25"]),
        (",", ["10", "9", "n/a", ""]),
        (";", ["-3,5", "950", "1.200", "5.648,53", "1.000.000"]),
        (";", ["0.5", "1.200", "3"]),
        (";", ["1.200", "12.500"]),
        (";", ["1,200", "950"]),
        (",", ["1.200", "950"]),
        (",", ["2.5", "950", "1,200", "1,234.5"]),
        ("\t", ["2,5", "10"]),
    ],
)
def test_a_column_sorts_as_numbers_only_if_all_files_have_numbers(shuffle, separator, cells):
    for number, cell in enumerate(reversed(cells)):
        put(f"{number}.csv", saved([["v", "w"], [cell, "x"]], delimiter=separator))
    done = shuffle("in --sort v")
    assert [record[0] for record in records_of(done.files[0], separator)[1:]] == cells
    assert not done.warnings or "n/a" in cells


@pytest.mark.parametrize("files", [1, 4])
@pytest.mark.parametrize(
    ("separator", "cells", "warning"),
    [
        (";", ["-3,5", "87", "950,50", "1.200"], "point in '1.200' was taken to mark thousands"),
        (";", ["1.200", "12.500", "950"], "was taken to mark decimals. If it marks thousands"),
        (",", ["950", "1,200"], "comma in '1,200' was taken to mark thousands"),
        (";", ["1,5", "2.5", "10"], "mixes decimal commas and points"),
        (";", ["1,000.5", "2.000,5", "3"], "uses points and commas unlike other cells"),
    ],
)
def test_ambiguous_numbers_get_a_warning(shuffle, separator, cells, warning, files):
    for number in range(files):
        rows = [[cell, "x"] for cell in cells[::-1][number::files]]
        put(f"{number}.csv", saved([["v", "w"], *rows], delimiter=separator))
    done = shuffle("in --sort v")
    assert [record[0] for record in records_of(done.files[0], separator)[1:]] == cells
    assert warning in done.warnings


def test_a_header_that_is_not_utf_8_is_blamed_when_names_do_not_match(refusal):
    put("a.csv", "Größe;b\n1;2\n".encode("cp1252"))
    put("b.csv", "Größe;b\n1;2\n")
    for arguments in ("in/a.csv --sort Größe", "in", "in/b.csv in/a.csv"):
        assert refusal(arguments).startswith("in/a.csv is not UTF-8")


def test_files_with_different_encodings_get_a_warning(shuffle):
    put("a.csv", "name\nMüller\n".encode("cp1252"))
    put("b.csv", "name\nMiller\n")
    assert not shuffle("in", "alike").warnings
    put("c.csv", "\ufeffname\nMüller\n")
    assert "in/a.csv is not UTF-8, but in/c.csv is" in shuffle("in --unique name").warnings


def test_one_word_among_numbers_gets_a_warning(shuffle):
    put("a.csv", "v\n1\n2\nn/a\n")
    assert "'n/a' is no number" in shuffle("in --sort v").warnings


@pytest.mark.parametrize("cell", ["$5", "1,23,4", "3 kg", "(2)", "31/12/2024"])
def test_a_column_that_only_looks_like_numbers_gets_a_warning(shuffle, cell):
    put("a.csv", saved([["v", "day", "name"], [cell, "2024-12-31", "R2"]]))
    warnings = shuffle("in --sort v --sort day --sort name").warnings
    assert warnings.startswith(f"warning: 'v' is sorted as text, as {cell!r} is no number: to sort")
    assert "\n" not in warnings


def test_a_column_is_found_without_the_spaces_around_its_name(shuffle):
    put("a.csv", "a, b \nx, 10\ny, 9\n")
    assert lines_of(shuffle("in --sort b").files) == ["a, b ", "y, 9", "x, 10"]


@pytest.mark.parametrize(
    ("text", "flags", "warning"),
    [
        ("1,5;2,5\n3,0;4,5\n", "--no-header", "took ',' for the separator of in/a.csv, not ';'"),
        ("Who,,Where,\nid,name,x,y\n1,a,2,3\n", "", "the header of in/a.csv has gaps"),
    ],
)
def test_a_doubtful_reading_gets_a_warning(shuffle, text, flags, warning):
    put("a.csv", text)
    assert warning in shuffle(f"in {flags}").warnings


def test_loose_quotes_within_a_line_are_no_stray_ones(shuffle):
    put("a.tsv", text := 'a\tb\tc\n"Hi" there\t"x\n""y""" \t5"\n')
    [path] = shuffle().files
    assert path.read_text() == text


AMBIGUOUS = {
    "title": ("Sales\n\na,b\n1,2\n3,4\n", "line 1 of in/a.csv has 1 cell, but line 3 has 2"),
    "title with a comma": ("Sales, May\na;b;c\n1;2;3\n4;5;6\n", "line 1 of in/a.csv"),
    "padded title": ("Sales,,\na,b,c\n1,2,3\n", "line 1 of in/a.csv names only the first"),
    "short row": ('a,b\n1,"x\ny"\n2\n3,4\n', "line 4 of in/a.csv has 1 cell"),
    "long row": ("a,b\n1,2\n3,4\n5,6,7\n", "line 4 of in/a.csv has 3 cells"),
    "open quote": ('a,b\n1,2\n3,"x\n4,5\n', "line 3 of in/a.csv opens a quote"),
    "stray quote": ('a,b\n1,"x\n2,y\n3,"z"\n', "line 2 of in/a.csv opens a quote"),
    "joined files": ("a,b\n1,2\n\ufeffa,b\n3,4\n", "line 3 of in/a.csv repeats the header"),
    "UTF-16": ("a,b\n1,2\n".encode("utf-16"), "UTF-16"),
}


@pytest.mark.parametrize(("text", "message"), AMBIGUOUS.values(), ids=AMBIGUOUS)
def test_an_ambiguous_file_is_refused_with_its_line(refusal, text, message):
    put("a.csv", text)
    assert message in refusal()


def test_files_with_other_columns_are_refused(refusal):
    put("a.csv", "a,b\n1,2\n")
    put("b.csv", "a,c\n1,2\n")
    assert "in/b.csv names ['a', 'c']" in refusal()


cells = st.text('ab,;"\r\n é', max_size=4)


@given(st.lists(st.tuples(cells, cells)), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 30))
def test_records_are_those_of_pythons_parser_wherever_blocks_end(rows, end, block_bytes):
    records = [[f"x{first}", second] for first, second in rows]
    text = "".join(saved([each], lineterminator="\r\n")[:-2] + end for each in records)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "a.csv")).write_bytes(f"a,b{end}{text}".encode())
        found = inputs.find([str(path)], settings={"separator": ","})
        with mock.patch.object(csv_records, "BATCH_BYTES", block_bytes):
            batches = list(found.format.read(found.splits[0]))
    read = b"".join(batch.data.tobytes() for batch in batches).decode()
    assert list(csv.reader(io.StringIO(read, newline=""))) == records
    assert sum(len(batch.lengths) for batch in batches) == len(records)
