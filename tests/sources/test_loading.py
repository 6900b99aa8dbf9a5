"""What `dataset_from_files` makes of each format, and where it cuts shards and tables."""

import codecs
import gzip
import io
import json
import tarfile
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shuffled
from shuffled.base.units import GIB, MIB
from shuffled.sources.loading import shards
from shuffled.sources.storage import File
from tests.loader.corpora import a_shard_for_each_file, numbered, write_jsonl, write_parquet

TABLE = numbered(0, 3000)
JSONL = "".join(f"{json.dumps(row)}\n" for row in TABLE.to_pylist()).encode()
CSV = TABLE.to_pandas().to_csv(index=False).encode()


@pytest.fixture
def load(client):
    def load(paths, **options):
        dataset = client.dataset_from_files(f"d{len(client.list())}", paths, **options)
        return dataset.take(range(len(dataset)))

    return load


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def written(write):
    write(sink := io.BytesIO())
    return sink.getvalue()


def ipc(new_writer):
    def write(sink):
        with new_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, 100)

    return written(write)


def tar(members):
    def write(sink):
        with tarfile.open(fileobj=sink, mode="w") as archive:
            for name, data in members.items():
                (info := tarfile.TarInfo(name)).size = len(data)
                archive.addfile(info, io.BytesIO(data))

    return written(write)


FILES = {
    "groups.parquet": written(lambda sink: pq.write_table(TABLE, sink, row_group_size=170)),
    "one.parquet": written(lambda sink: pq.write_table(TABLE, sink)),
    "no_suffix": written(lambda sink: pq.write_table(TABLE, sink)),
    "file.arrow": ipc(pa.ipc.new_file),
    "stream.arrow": ipc(pa.ipc.new_stream),
    "plain.jsonl": JSONL,
    "windows.jsonl": codecs.BOM_UTF8 + JSONL.replace(b"\n", b"\r\n\r\n").rstrip(),
    "mac.jsonl": JSONL.replace(b"\n", b"\r"),
    "packed.jsonl.gz": gzip.compress(JSONL),
    "secretly_packed.jsonl": gzip.compress(JSONL),
    "plain.csv": CSV,
    "excel.csv": codecs.BOM_UTF8 + CSV.replace(b",", b";").replace(b"\n", b"\r\n") + b";\r\n",
    "tabs.tsv.gz": gzip.compress(CSV.replace(b",", b"\t")),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("piece_bytes", [4000, GIB])
def test_a_file_gives_its_rows_in_order_however_it_is_saved_and_cut(
    load, tmp_path, name, piece_bytes
):
    path = saved(tmp_path / name, FILES[name])
    with mock.patch.dict(shards.PIECE_BYTES, dict.fromkeys(shards.PIECE_BYTES, piece_bytes)):
        assert load(path).equals(TABLE)
        assert load(path, columns=["text"], prepare=lambda table: table).equals(TABLE.select([1]))


def test_shards_follow_from_names_and_sizes():
    sizes = {"a.txt": 100, "b.txt": MIB // 2, "c.txt": MIB // 2, "d.txt.gz": 9, "e.txt": 9}
    sizes |= {"f.txt.gz": GIB, "g.txt": 24 * MIB - 1, "h.txt": 40 * MIB, "i.txt": 0}
    found = shards.cut([File(*each) for each in sizes.items()], "text", lambda file: True)
    assert [[(piece.file.name[0], piece.start) for piece in shard] for shard in found] == [
        [("a", 0), ("b", 0)],
        *([(name, 0)] for name in "cdefg"),
        *([("h", start)] for start in (0, 13_981_013, 27_962_026)),
        [("i", 0)],
    ]
    assert len(shards.cut([File("a.parquet", 500 * MIB)], "parquet", lambda file: True)) == 16
    assert len(shards.cut([File("a.csv", 500 * MIB)], "csv", lambda file: True)) == 1


def test_tables_end_where_the_values_say_whatever_the_format(client, tmp_path):
    table, cuts = pa.table({"line": [f"{n:>{n % 2000}}" for n in range(9000)]}), []
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=1234)
    pq.write_table(table, tmp_path / "b.parquet")
    saved(tmp_path / "c.txt", "\n".join(table["line"].to_pylist()))
    for path in sorted(tmp_path.iterdir()):
        dataset = client.dataset_from_files("d", path, prepare=lambda t: {"rows": [len(t)]})
        cuts += dataset.take(range(len(dataset)))["rows"].to_pylist()
    weights = [16 + len(line) for line in table["line"].to_pylist()]
    assert sum(weights[:4499]) < 4 * MIB <= sum(weights[:4500])
    assert cuts == [4500, 4213, 287] * 3


def test_a_table_spans_small_files_and_widens_their_types(load, tmp_path):
    write_parquet(tmp_path, [2, 0, 3])
    pq.write_table(
        pa.table({"text": ["x"], "id": pa.array([7], pa.int8())}), tmp_path / "9.parquet"
    )
    assert load(tmp_path, prepare=lambda table: {"rows": [len(table)]})["rows"].to_pylist() == [6]
    assert load(tmp_path)["id"].to_pylist() == [0, 1, 2, 3, 4, 7]


@pytest.mark.parametrize("is_apart", [False, True])
def test_files_whose_columns_differ_are_named(load, tmp_path, is_apart):
    write_parquet(tmp_path, [2])
    pq.write_table(pa.table({"id": ["x"], "text": ["y"]}), tmp_path / "odd.parquet")
    with (
        a_shard_for_each_file() if is_apart else mock.patch.dict({}),
        pytest.raises(shuffled.SchemaError, match=r"'id' is \w+ in .*parquet but \w+ in .*parquet"),
    ):
        load(tmp_path)
    assert len(load(tmp_path, columns=["text"])) == 3


def test_text_npy_webdataset_and_whole_files_have_their_columns(load, tmp_path):
    assert load(saved(tmp_path / "a.txt", "é\r\n\nb"))["line"].to_pylist() == ["é", "b"]
    np.save(tmp_path / "a.npy", images := np.arange(24, dtype=">i2").reshape(4, 2, 3))
    assert load(tmp_path / "a.npy")["value"].to_pylist() == images.tolist()
    np.save(tmp_path / "b.npy", np.array([(1, 2.5)], [("a", "i4"), ("b", "f8")]))
    assert load(tmp_path / "b.npy").to_pylist() == [{"a": 1, "b": 2.5}]
    members = {"x/1.jpg": b"J", "x/1.cls": b"3", "x/2.jpg": b"K"}
    assert load(saved(tmp_path / "a.tar", tar(members))).to_pylist() == [
        {"__key__": "x/1", "jpg": b"J", "cls": b"3"},
        {"__key__": "x/2", "jpg": b"K", "cls": None},
    ]
    paths = [saved(tmp_path / "pets" / name, name) for name in ("cat/1.gz", "dog/1.jpg")]
    expected = [{"path": name, "bytes": name.encode()} for name in ("cat/1.gz", "dog/1.jpg")]
    assert load(tmp_path / "pets", format="files").to_pylist() == expected
    assert load(paths, format="files").to_pylist() == expected


def test_hive_keys_become_columns_and_what_describes_the_data_is_left_out(load, tmp_path):
    saved(tmp_path / "README.md", "# Data")
    write_jsonl(tmp_path / "year=2024" / "a.jsonl", [{"id": 1}])
    write_jsonl(tmp_path / "year=2025" / "a.jsonl", [{"id": 2}])
    assert load(tmp_path).to_pydict() == {"id": [1, 2], "year": [2024, 2025]}
    assert load(tmp_path, columns=["year"]).to_pydict() == {"year": [2024, 2025]}
    types = pa.schema({"year": pa.int16(), "id": pa.int8()})
    assert load(tmp_path, schema=types) == pa.table({"year": [2024, 2025], "id": [1, 2]}, types)


def test_an_index_of_pandas_is_a_column_only_if_it_has_a_name(load, tmp_path):
    frame = pd.DataFrame({"a": [5, 6, 7]})
    frame.iloc[[2, 0, 1]].to_parquet(tmp_path / "a.parquet")
    frame.to_parquet(tmp_path / "b.parquet")
    assert load(tmp_path).to_pydict() == {"a": [7, 5, 6, 5, 6, 7]}
    frame.rename_axis("n").to_parquet(tmp_path / "c.parquet")
    assert load(tmp_path / "c.parquet").to_pydict() == {"a": [5, 6, 7], "n": [0, 1, 2]}


def test_guessed_types_change_no_value(load, tmp_path):
    rows = [{"day": "2024-01-01", "x": 1, "in": {"a": [1]}}, {"x": 0.5, "late": True}]
    assert load(write_jsonl(tmp_path / "a.jsonl", rows)).to_pylist() == [
        {"day": "2024-01-01", "x": 1.0, "in": {"a": [1]}, "late": None},
        {"day": None, "x": 0.5, "in": None, "late": True},
    ]
    path = saved(tmp_path / "a.csv", f'zip,big,say,n\n007,{10**20 + 1},NA,\n12,3,"a\nb",4\n')
    assert load(path).to_pydict() == {
        "zip": ["007", "12"],
        "big": [str(10**20 + 1), "3"],
        "say": ["NA", "a\nb"],
        "n": [None, 4],
    }


@pytest.mark.parametrize(
    ("suffix", "second", "options"),
    [
        ("jsonl", '{"a": 2}\n\n[1]\n{}', {}),
        ("jsonl", '{"a": 2}\n\n{"a": 1.5}\n{}', {"schema": pa.schema({"a": pa.int8()})}),
        ("jsonl", '{}\n{}\n{"a": {"b": "x"}}', {"schema": pa.schema({"a": pa.list_(pa.int8())})}),
        ("csv", "a\n3\nx\n6", {"format_options": {"types": {"a": "number"}}}),
        ("csv", "a\n3\n32\n6", {"format_options": {"types": {"a": "%d"}}}),
        ("txt", "b\nc\n\udcff", {}),
    ],
)
def test_a_value_that_does_not_fit_names_its_file_and_line(load, tmp_path, suffix, second, options):
    saved(tmp_path / f"1.{suffix}", "a\n1" if suffix == "csv" else '{"a": null}')
    saved(tmp_path / f"2.{suffix}", second.encode(errors="surrogateescape"))
    with pytest.raises(shuffled.SchemaError, match=rf"line 3 of .*2\.{suffix}"):
        load(tmp_path, **options)


def test_a_schema_gives_its_types_to_any_depth(load, tmp_path):
    row = {"at": "2024-01-01T00:00:00Z", "sum": 1.10, "args": {"a": 1}, "by": [{"id": 7, "x": 0}]}
    types = {
        "at": pa.timestamp("ms", "UTC"),
        "sum": pa.decimal128(9, 2),
        "args": pa.struct({"a": pa.int8(), "b": pa.string()}),
        "by": pa.list_(pa.map_(pa.string(), pa.string())),
    }
    table = load(write_jsonl(tmp_path / "a.jsonl", [row, {}]), schema=pa.schema(types))
    assert table.schema == pa.schema(types)
    assert table.drop_columns("at").to_pylist() == [
        {"sum": Decimal("1.1"), "args": {"a": 1, "b": None}, "by": [[("id", "7"), ("x", "0")]]},
        {"sum": None, "args": None, "by": None},
    ]


def test_a_schema_or_columns_leave_out_the_other_fields(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"a": [1], "odd": 1}, {"a": [2], "odd": "x"}])
    assert load(path, columns=["a"]).to_pydict() == {"a": [[1], [2]]}
    types = pa.schema({"a": pa.list_(pa.uint8(), 1), "absent": pa.string()})
    assert load(path, schema=types) == pa.table({"a": [[1], [2]], "absent": [None, None]}, types)


@pytest.mark.parametrize("name", ["one.parquet", "plain.jsonl", "plain.csv"])
def test_an_unknown_column_and_a_file_that_is_cut_short_are_named(load, tmp_path, name):
    with pytest.raises(ValueError, match=rf"{name}.* no column 'txet'"):
        load(saved(tmp_path / name, FILES[name]), columns=["txet"])
    with pytest.raises((ValueError, shuffled.SchemaError), match=name):
        load(saved(tmp_path / name, FILES[name][:-11]))


def test_objects_without_fields_are_rows_once_a_later_one_has_a_field(load, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{}])
    write_jsonl(tmp_path / "b.jsonl", [{"a": 1}])
    with a_shard_for_each_file():
        assert load(tmp_path).to_pydict() == {"a": [None, 1]}


def test_a_hive_key_does_not_repeat_a_column_in_another_case(load, tmp_path):
    (folder := tmp_path / "ID=1").mkdir()
    write_jsonl(write_parquet(folder, [1]) / "a.jsonl", [{"id": 0, "text": "row 0"}])
    assert load(tmp_path / "*/*.parquet") == load(tmp_path / "*/*.jsonl") == numbered(0, 1)
