"""Which files are read: folders, Hive keys, compression, and what lies beside the data."""

import json
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from shuffled.sources import inputs
from shuffled.sources.storage import File
from tests.file_job.support import PACKERS, ids_of, lines_of, put, put_rows, table_of

ROWS = [{"id": n, "key": n % 3, "text": "x"} for n in range(20)]
TABLE = pa.Table.from_pylist(ROWS)


def test_inputs_come_in_the_order_given_and_by_name_within_each():
    for name in ("b/2.txt", "b/10.txt", "b/.x.txt", "b/_SUCCESS", "a/z/1.txt", "a/[1].txt"):
        put(name, "x\n")
    Path("in/c").symlink_to("b")
    found = inputs.find(["in/b/*", "in/a/[1].txt", f"file://{Path('in/a').absolute()}", "in/c"])
    assert [file.below for file in found.files] == ["10.txt", "2.txt", "[1].txt", "z/1.txt"]


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "tar"])
def test_the_output_is_compressed_as_the_input_was(shuffle, refusal, suffix, packing):
    path = put_rows(f"a.{suffix}{packing}", ROWS[:2])
    files = shuffle("in --partitions 3").files
    assert [each.name for each in files] == [f"part-0000{n}.{suffix}{packing}" for n in range(3)]
    assert sorted(ids_of(files)) == [0, 1]
    path.write_bytes(path.read_bytes()[:-9])
    assert f"{path} is cut short" in refusal()


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_files_that_were_joined_are_read_to_their_end(shuffle, packing):
    put(f"a.txt{packing}", b"").write_bytes(PACKERS[packing](b"a\n") + PACKERS[packing](b"b\n"))
    assert lines_of(shuffle("in --sort line").files) == ["a", "b"]


@pytest.mark.parametrize("argument", ["in", "in/**/*.parquet", "in/*/*"])
def test_hive_keys_become_columns(shuffle, argument):
    years, codes = [2023, -1, None, 2023], ["01", "2", "a/b =é", None]
    table = pa.table({"id": range(4), "year": years, "code": codes})
    pq.write_to_dataset(table, "in", partition_cols=["year", "code"])
    assert table_of(shuffle(f"{argument} --sort id").files).to_pydict() == table.to_pydict()


def test_a_hive_folder_that_is_the_input_adds_no_column(shuffle):
    put("year=2024/a.parquet", TABLE)
    assert table_of(shuffle("in/year=2024").files).schema == TABLE.schema


def test_hive_keys_join_records_and_objects(shuffle):
    for key in ("b,c", "a"):
        put(f"csv/k={key}/0.csv", "v\n1\n")
        put(f"json/k={key}/0.json", '{"v": 1}\n{}\n')
    assert lines_of(shuffle("in/csv --sort k", "csv").files) == ["v,k", "1,a", '1,"b,c"']
    objects = [json.loads(line) for line in lines_of(shuffle("in/json --sort k", "json").files)]
    assert objects == [{"k": "a", "v": 1}, {"k": "a"}, {"k": "b,c", "v": 1}, {"k": "b,c"}]


def test_a_plain_shuffle_gives_each_object_a_hive_key_once(shuffle):
    put("lang=de/a.jsonl", '{"t": 1} \n{"t": 2, "lang": "en"}\n{ }\n')
    expected = ['{ "lang": "de"}', '{"t": 1, "lang": "de"} ', '{"t": 2, "lang": "en"}']
    assert sorted(lines_of(shuffle().files)) == expected


@pytest.mark.parametrize("suffix", ["npy", "tar"])
def test_a_format_that_cannot_take_hive_keys_is_refused(shuffle, refusal, suffix):
    put_rows(f"year=1/a.{suffix}", ROWS)
    assert "the columns ['year']" in refusal()
    assert sorted(ids_of(shuffle("in --no-hive").files)) == list(range(20))


def test_files_that_describe_the_data_are_left_out_in_one_line(shuffle):
    put("data-00000-of-00001.arrow", TABLE, stream=True)
    put("cache-0123456789abcdef.arrow", TABLE, stream=True)  # of `load_from_disk(...).map(...)`
    for name in ("README.md", "LICENSE", "state.json", "dataset_info.json", ".gitattributes"):
        put(name, "{\n}\n")
    done = shuffle()
    assert sorted(ids_of(done.files)) == list(range(20))
    [line] = done.notes.splitlines()
    assert all(name in line for name in ("README.md", "LICENSE", "state.json", "cache-"))


def test_a_describing_file_is_data_only_if_it_is_named(shuffle):
    put("metadata.json", '{"id": -1}')
    put("train.jsonl", '{"id": 0}\n')
    assert ids_of(shuffle().files) == [0]
    assert lines_of(shuffle("in/metadata.json", "named").files) == ['{"id": -1}']


@pytest.mark.parametrize("argument", ["in", "in/data", "in/**/*.parquet", "in/data/y=1/*"])
@pytest.mark.parametrize("log", ["_delta_log/0.json", ".hoodie/x", "metadata/v1.metadata.json"])
def test_a_table_with_a_log_is_refused_wherever_the_input_enters_it(refusal, log, argument):
    put(log, "{}")
    put("data/y=1/a.parquet", TABLE)
    assert "whose files also hold deleted rows" in refusal(argument)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "csv", "bin"])
def test_a_git_lfs_pointer_is_called_one(refusal, suffix):
    put(f"a.{suffix}", "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 1\n")
    assert "git lfs pull" in refusal()


@pytest.mark.parametrize("orient", ["columns", "index", "split", "records", "values", "table"])
@pytest.mark.parametrize("indent", [0, 2])
def test_a_json_document_is_not_taken_for_lines(refusal, orient, indent):
    put("a.json", pd.DataFrame(ROWS).to_json(orient=orient, indent=indent))
    assert "jq -c" in refusal()


@pytest.mark.parametrize(
    "text",
    [
        '\ufeff{"k": 2}\r\n{"k": 1}\r\n',
        '\n{"k": 2}\n \n\n  {"k": 1}  ',
        '{"k": 2, "v": NaN}\r{"v": "\u2028", "k": 1.0}\r',
        '{"k": 2}\n\ufeff{"\\u006b": 1}\n',
    ],
)
def test_json_lines_as_people_save_them_sort_alike(shuffle, text):
    put("a.jsonl", text)
    assert [json.loads(line)["k"] for line in lines_of(shuffle("in --sort k").files)] == [1, 2]


def test_deep_json_is_copied_up_to_a_limit_and_never_called_damaged(shuffle, refusal):
    put("a.jsonl", (line := '{"k": ' + "[" * 500 + "]" * 500 + "}") + "\n")
    assert lines_of(shuffle().files) == [line]
    put("a.jsonl", "[" * 10**6 + "]" * 10**6)
    assert "line 1 of in/a.jsonl is nested too deeply" in refusal()


def test_a_url_is_never_taken_for_a_local_folder(refusal):
    url = "nothing://a/b"
    put("a.txt", "x\n")
    assert f"{url} cannot be opened" in refusal("in", url)
    assert f"{url} cannot be opened" in refusal(url)


def test_any_file_system_of_fsspec_serves_for_both_ends(shuffle, namespace):
    put_rows("a.parquet", ROWS)
    shuffle("in --split a=0.5,b=0.5 --partitions 2", f"memory://{namespace}")
    assert ids_of(shuffle(f"memory://{namespace}/*/part-* --sort id").files) == list(range(20))


def test_a_file_in_an_archive_is_known_by_its_own_suffix(shuffle):
    with zipfile.ZipFile("data.zip", "w") as archive:
        archive.writestr("a.csv", "v\n2\n1\n")
    [path] = shuffle("zip://*.csv::data.zip --sort v").files
    assert (path.name, path.read_text()) == ("part-00000.csv", "v\n1\n2\n")


def test_the_query_of_a_web_address_is_no_part_of_the_suffix():
    assert File("https://host/a.jsonl.gz?sign=x/y.z", 0).path.name == "a.jsonl.gz"


def test_a_table_on_a_server_is_refused_though_a_listing_fails(refusal, namespace, monkeypatch):
    def ls(self, path, **options):
        if path.endswith(f"{namespace}/_delta_log") and failures:
            raise failures.pop()
        return real(self, path, **options)

    MemoryFileSystem().pipe({f"/{namespace}/{n}": b"{}\n" for n in ("_delta_log/0", "a.jsonl")})
    real, failures = MemoryFileSystem.ls, [ConnectionResetError]
    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    assert "is a Delta or Hudi table" in refusal(f"memory://{namespace}")
    assert not failures


@pytest.mark.parametrize("pattern", ["", "*", "*/1.txt", "**/[12].txt", "a/**", "?/b", "**/b/*"])
def test_a_server_lists_what_a_disk_would_though_its_listings_fail(namespace, monkeypatch, pattern):
    def ls(self, path, **options):
        if path not in asked:
            asked.add(path)
            raise ConnectionResetError
        return real(self, path, **options)

    for name in ("1.txt", "a/1.txt", "a/b/2.txt", "a/b/c/3.txt", "a/_x/1.txt", "b/1.txt", "b/.2"):
        put(name, "x\n")
        MemoryFileSystem().pipe(f"/{namespace}/{name}", b"x\n")
    real, asked = MemoryFileSystem.ls, set()
    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    local, remote = (inputs.find([f"{top}/{pattern}"]) for top in ("in", f"memory://{namespace}"))
    assert [file.below for file in remote.files] == [file.below for file in local.files]
