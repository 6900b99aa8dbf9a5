"""Parquet and Arrow keep their types, their metadata and their size."""

import decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.file_job.support import put, table_of

TABLE = pa.table({"id": range(2000), "text": [f"{n} " + "word " * 30 for n in range(2000)]})
NEEDS_NEW_PYARROW = pytest.mark.xfail(
    int(pa.__version__.split(".")[0]) < 21, reason="it refuses unknown types", raises=ValueError
)


def patch_footer(path, old, new):
    """For what pyarrow does not write."""
    data = path.read_bytes()
    start = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    assert old in data[start:-8]
    footer = data[start:-8].replace(old, new)
    path.write_bytes(data[:start] + footer + len(footer).to_bytes(4, "little") + b"PAR1")


def codec_of(path):
    return pq.read_metadata(path).row_group(0).column(0).compression


@pytest.mark.parametrize(
    "value",
    [
        "to_days(n::INT)",
        "'12:00:00+00'::TIMETZ",
        "'12:00:00'::TIME",
        "uuid()",
        "('[' || n || ']')::JSON",
        pytest.param("n::VARIANT", marks=NEEDS_NEW_PYARROW),
        "'POINT(1 2)'::GEOMETRY",
        "{'spans': [to_days(n::INT)], 'm': MAP {n: '01:00:00+00'::TIMETZ}}",
        "n::DECIMAL(4, 1)",
    ],
)
def test_duckdb_reads_its_own_types_back(shuffle, value):
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as db:
        path = put("a.parquet", b"")
        db.sql(f"COPY (SELECT n, {value} AS v FROM range(9) t(n)) TO '{path}'")
        shuffle("in --partitions 2")
        query = "SELECT typeof(v), v::TEXT FROM '{}/*.parquet' ORDER BY n"
        assert db.sql(query.format("out")).fetchall() == db.sql(query.format("in")).fetchall()


def test_files_that_disagree_on_a_logical_type_are_refused(refusal):
    spans = pa.table({"span": pa.array([bytes(12)], pa.binary(12))})
    put("a.parquet", spans, store_schema=False)
    patch_footer(put("b.parquet", spans, store_schema=False), b"\4span\0", b"\4span\x25\x2a\0")
    assert "'span' is plain in in/a.parquet but INTERVAL in in/b.parquet" in refusal()


def test_hadoops_lz4_which_spark_writes_stays_lz4(shuffle):
    path = put("a.parquet", table := TABLE.select(["id"]), compression="lz4")
    patch_footer(path, b"\x18\x02id\x15\x0e", b"\x18\x02id\x15\x0a")
    [path] = shuffle("in --sort id").files
    assert (codec_of(path), pq.read_table(path)) == ("LZ4", table)


def test_the_codec_is_the_one_that_holds_most_data(shuffle):
    put("a.parquet", TABLE[:0], compression="none")
    put("b.parquet", TABLE[:5], compression="gzip")
    put("c.parquet", TABLE, compression={"id": "none", "text": "zstd"})
    assert codec_of(shuffle().files[0]) == "ZSTD"


def test_only_columns_whose_values_repeat_get_a_dictionary(shuffle):
    put("a.parquet", TABLE.append_column("kind", pa.array(["cat", "dog"] * 1000)))
    group = pq.read_metadata(shuffle().files[0]).row_group(0)
    assert [group.column(n).has_dictionary_page for n in range(3)] == [False, False, True]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("codec", ["lz4", "zstd"])
def test_compressed_arrow_stays_compressed(shuffle, codec, stream):
    path = put("a.feather", TABLE, compression=codec, stream=stream)
    [result] = shuffle("in --sort id").files
    assert table_of([result]) == TABLE
    assert result.stat().st_size < 1.05 * path.stat().st_size


@pytest.mark.parametrize("is_old", [False, True])
def test_an_arrow_stream_is_known_by_its_first_bytes(shuffle, is_old):
    put("a.stream", TABLE, stream=True, use_legacy_format=is_old)
    assert table_of(shuffle("in --sort id").files) == TABLE


@pytest.mark.parametrize(
    "values",
    [
        pa.array([1700000000123, 0]).view(pa.date64()),
        pa.array([decimal.Decimal(12345), None], pa.decimal128(9)).view(pa.decimal128(2)),
        pa.array([[10**6], [-1]], pa.list_(pa.int32())).view(pa.list_(pa.time32("s"))),
    ],
    ids=lambda values: str(values.type),
)
def test_values_that_break_only_arrows_rules_are_copied(shuffle, values):
    put("a.arrow", table := pa.table({"id": [0, 1], "v": values}))
    assert table_of(shuffle("in --sort id").files) == table


UNION = pa.UnionArray.from_sparse(pa.array([0, 1], "i1"), [pa.array([1, 2]), pa.array(["a", "b"])])


@pytest.mark.parametrize(
    "values",
    [UNION, pa.ListArray.from_arrays([0, 2], UNION), pa.RunEndEncodedArray.from_arrays([2], [1])],
    ids=["union", "nested", "run ends"],
)
def test_a_type_that_cannot_be_held_is_refused_by_name(refusal, values):
    batch = pa.record_batch({"odd": values})
    with pa.ipc.new_file(str(put("a.arrow", b"")), batch.schema) as writer:
        writer.write_batch(batch[:0])
        writer.write_batch(batch)
    assert "column 'odd' of in/a.arrow" in refusal()


def test_pandas_files_of_which_one_was_filtered_go_together(shuffle):
    grades = pd.Categorical(["lo", "hi"] * 4, ["lo", "mid", "hi"], ordered=True)
    frame = pd.DataFrame({"id": range(8), "grade": grades})
    frame[:4].to_parquet(put("a.parquet", b""))
    frame.iloc[[4, 5, 7]].to_parquet(put("b.parquet", b""))
    shuffle("in --sort id")
    pd.testing.assert_frame_equal(pd.read_parquet("out"), frame.drop(6).reset_index(drop=True))


def test_class_labels_that_differ_between_files_are_refused(refusal):
    label = '{"info": {"features": {"label": {"names": %s, "_type": "ClassLabel"}}}}'
    for name, names in {"a": '["cat", "dog"]', "b": '["dog", "cat"]'}.items():
        put(f"{name}.parquet", pa.table({"label": [0]}, metadata={"huggingface": label % names}))
    assert "in/b.parquet" in refusal()


def test_an_arrow_file_gets_one_dictionary_for_categories_that_are_too_many(shuffle, set_limits):
    set_limits(MAX_CATEGORY_BYTES=100, STEP_BYTES=2000)
    table = pa.table({"c": pa.array(np.arange(500).astype(str)).dictionary_encode()})
    put("a.arrow", table)
    [path] = shuffle().files
    assert sorted(map(int, table_of([path])["c"].to_pylist())) == list(range(500))
