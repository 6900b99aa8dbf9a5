import datetime
import decimal
import io
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shuffled import SchemaError
from shuffled.rows.conversion.arrow_tables import write_table
from shuffled.rows.schemas.arrow import compact, for_pickle
from shuffled.rows.schemas.batches import declare_schema
from tests.limits import limits
from tests.rows.support import read, through, write

TEXT = st.text(max_size=6)
LEAVES = {
    pa.null(): st.none(),
    pa.bool_(): st.booleans(),
    pa.int8(): st.integers(-128, 127),
    pa.uint64(): st.integers(0, 2**64 - 1),
    pa.float32(): st.floats(width=32, allow_nan=False),
    pa.string(): TEXT,
    pa.large_string(): TEXT,
    pa.string_view(): st.text(max_size=20),
    pa.binary(): st.binary(max_size=6),
    pa.binary(3): st.binary(min_size=3, max_size=3),
    pa.date32(): st.dates(),
    pa.timestamp("us"): st.datetimes(),
    pa.decimal128(9, 2): st.integers(-999, 999).map(lambda n: decimal.Decimal(n) / 100),
    pa.dictionary(pa.int8(), pa.string()): st.sampled_from(["x", "y", ""]),
}


@st.composite
def kinds(draw, depth=2):
    """A type, and a strategy for its values."""
    shape = draw(
        st.sampled_from(["leaf", "list", "large", "fixed", "struct", "map"][: 1 + 5 * depth])
    )
    if shape == "leaf":
        kind = draw(st.sampled_from(list(LEAVES)))
        return kind, st.none() | LEAVES[kind]
    inner, items = draw(kinds(depth - 1))
    kind, values = {
        "list": (pa.list_(inner), st.lists(items, max_size=3)),
        "large": (pa.large_list(inner), st.lists(items, max_size=3)),
        "fixed": (pa.list_(inner, 2), st.lists(items, min_size=2, max_size=2)),
        "struct": (
            pa.struct([("a", inner), ("b", pa.string())]),
            st.fixed_dictionaries({"a": items, "b": st.none() | TEXT}),
        ),
        "map": (pa.map_(pa.string(), inner), st.lists(st.tuples(TEXT, items), max_size=2)),
    }[shape]
    return kind, st.none() | values


@st.composite
def tables(draw):
    count, columns = draw(st.integers(0, 12)), {}
    for number in range(draw(st.integers(1, 3))):
        kind, values = draw(kinds())
        listed = draw(st.lists(values, min_size=count + 1, max_size=count + 1))
        columns[f"c{number}"] = pa.array(listed, kind).slice(1)
    return pa.table(columns)


@settings(max_examples=300)
@given(tables(), st.data())
def test_any_table_comes_back_the_same_however_it_was_batched(table, data):
    ids = data.draw(st.lists(st.integers(0, 2), min_size=len(table), max_size=len(table)))
    cut = data.draw(st.integers(0, len(table)))
    with limits(RUN_BYTES=data.draw(st.sampled_from([40, 150, 1 << 20]))):
        whole = write(table, ids, 3)
        in_two = write([table.slice(0, cut), table.slice(cut)], ids, 3)
    assert (whole[0], whole[1].digest) == (in_two[0], in_two[1].digest)
    for partition, result in enumerate(read([whole, in_two], 3)):
        result.validate(full=True)
        assert result.schema == table.schema
        rows = [row for row, id in zip(table.to_pylist(), ids, strict=True) if id == partition]
        assert result.to_pylist() == rows * 2


def test_what_lies_under_a_null_does_not_change_the_digest():
    valid = pa.py_buffer(bytes([0b101]))
    offsets = pa.py_buffer(np.array([0, 1, 3, 4], "i4"))
    dirty = {
        "n": pa.Array.from_buffers(pa.int64(), 3, [valid, pa.py_buffer(np.array([1, 99, 3]))]),
        "s": pa.Array.from_buffers(pa.string(), 3, [valid, offsets, pa.py_buffer(b"aXXc")]),
    }
    clean = {"n": [1, None, 3], "s": ["a", None, "c"]}
    assert (
        write(pa.table(dirty), [0] * 3, 1)[1].digest == write(pa.table(clean), [0] * 3, 1)[1].digest
    )


def test_a_column_of_nulls_and_a_column_of_text_make_nullable_text():
    nulls = pa.table({"id": [0, 1], "s": pa.nulls(2)})
    required = pa.schema([("id", pa.int64()), pa.field("s", pa.string(), nullable=False)])
    text = pa.table({"id": [2], "s": ["x"]}, required)
    for result in (through(nulls, text, nulls), through([nulls, text, nulls])):
        assert result.schema.field("s") == pa.field("s", pa.string())
        assert result.to_pydict() == {"id": [0, 1, 2, 0, 1], "s": [None, None, "x", None, None]}


def test_integers_against_text_name_the_column_and_both_maps():
    maps = [pa.table({"v": values}) for values in (pa.nulls(1), [1], [2], ["x"])]
    with pytest.raises(SchemaError, match="column 'v' is int64 in map 1 but string in map 3"):
        through(*maps)


def test_types_widen_only_where_no_value_changes():
    result = through(pa.table({"v": pa.array([1], pa.int32())}), pa.table({"v": [2.5, None]}))
    assert result["v"].to_pylist() == [1.0, 2.5, None]
    with pytest.raises(SchemaError, match="column 'v'"):
        through(pa.table({"v": [2**53 + 1]}), pa.table({"v": [2.5]}))


def test_nested_types_widen_too():
    first = pa.table({"l": [[], None], "s": [{"a": None}, None]})
    second = pa.table({"s": [{"a": "x"}], "l": [[{"n": 1}]]})
    assert through(first, second).to_pylist() == first.to_pylist() + second.to_pylist()


def categorical(values, categories, ordered=False):
    codes = pa.array([categories.index(value) for value in values], pa.int8())
    return pa.table({"c": pa.DictionaryArray.from_arrays(codes, categories, ordered=ordered)})


def test_three_hundred_categories_outgrow_their_eight_bit_codes():
    names = [[f"{m}-{n}" for n in range(100)] for m in range(3)]
    maps = [categorical(each, each) for each in names]
    for result in (through(*maps), through(maps)):
        assert result["c"].to_pylist() == [name for each in names for name in each]
        assert result["c"].type == pa.dictionary(pa.int16(), pa.string())


def test_categories_keep_their_order_and_their_unused_members():
    sizes = ["small", "medium", "large"]
    result = through(categorical(["large"], sizes, True), categorical(["small"], sizes, True))
    assert result["c"].type.ordered
    assert result["c"].chunk(0).dictionary.to_pylist() == sizes


def test_orders_that_disagree_are_not_passed_off_as_one():
    result = through(categorical(["a"], ["a", "b"], True), categorical(["a"], ["b", "a"], True))
    assert not result["c"].type.ordered


def test_a_huge_dictionary_is_rebuilt_from_the_values():
    values = pa.array([f"{n:0100}" for n in range(20_000)])
    result = through(pa.table({"c": values.dictionary_encode()}))
    assert result["c"].to_pylist() == values.to_pylist()
    assert pa.types.is_dictionary(result["c"].type)


def test_more_bytes_than_offsets_can_count_come_in_several_chunks(set_limits):
    set_limits(MAX_ARROW_OFFSET=1000)
    table = pa.table({"b": [bytes([n]) * 300 for n in range(20)]})
    result = through(table)
    assert result.equals(table)
    assert max(chunk.buffers()[2].size for chunk in result["b"].chunks) <= 1000


def test_pandas_dtypes_survive_and_only_a_named_index_does():
    frame = pd.DataFrame(
        {
            "n": pd.array([1, None, 3], "Int64"),
            "t": pd.date_range("2020", periods=3, tz="Europe/Paris"),
            "c": pd.Categorical(["b", "a", "b"], ["b", "a", "z"], ordered=True),
            "s": ["x", None, "z"],
        }
    )
    result = through(frame.iloc[:1], frame.iloc[[1, 2]]).to_pandas()
    pd.testing.assert_frame_equal(result, frame)
    named = frame.set_index("t")
    pd.testing.assert_frame_equal(through(named).to_pandas(), named, check_freq=False)


def test_polars_frames_survive():
    frame = pl.DataFrame(
        {
            "s": ["a long string that is not inlined", None],
            "l": [["x"], []],
            "c": pl.Series(["u", "v"], dtype=pl.Categorical),
            "e": pl.Series(["hi", None], dtype=pl.Enum(["lo", "hi"])),
            "a": pl.Series([None, ["x", "y"]], dtype=pl.Array(pl.String, 2)),
            "d": [datetime.date(2020, 1, 1), None],
        }
    )
    assert pl.DataFrame(through(frame[:1], frame[1:])).equals(frame)


def test_extension_types_and_list_views_survive():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.arange(12.0).reshape(3, 2, 2))
    views = pa.array([[1], None, [2, 3]], pa.list_view(pa.int8()))
    table = pa.table({"t": tensors, "v": views})
    assert through(table).equals(table)


def test_a_required_field_in_a_null_struct_can_still_be_written_to_parquet():
    kind = pa.struct([pa.field("a", pa.int64(), False), pa.field("b", pa.string(), False)])
    table = pa.table({"s": pa.array([{"a": 1, "b": "x"}, None], kind)})
    pq.write_table(through(table), file := io.BytesIO())
    assert pq.read_table(file).equals(table)


def test_unions_and_repeated_names_are_refused():
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    with pytest.raises(TypeError, match="column 'u' .* not supported"):
        through(pa.table({"u": union}))
    with pytest.raises(ValueError, match="a name of its own"):
        through(pa.table([[1], [2]], names=["a", "a"]))


def test_a_pandas_column_without_a_value_has_no_say_in_its_type():
    blank, text = (pd.read_csv(io.StringIO(f"k,x\n1,{x}\n")) for x in ("", "word"))
    for result in (through(blank, text, blank), through([blank, text, blank])):
        assert result["x"].to_pylist() == [None, "word", None]
        assert result.to_pandas()["x"][1] == "word"


def test_nullable_integers_stay_exact_for_pandas_when_only_one_map_has_them():
    exact = pd.DataFrame({"n": pd.array([2**60 + 1, None], "Int64")})
    assert through(pd.DataFrame({"n": [1]}), exact).to_pandas()["n"][1] == 2**60 + 1


def test_an_index_of_dates_is_data_and_intervals_come_back_as_values():
    frame = pd.DataFrame({"bin": pd.cut([1, 9], [0, 5, 10])}, pd.date_range("2020", periods=2))
    result = through(frame).to_pandas()
    assert (list(result.index), list(result["bin"])) == (list(frame.index), list(frame["bin"]))


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (5, pa.bool_()),
        (1e300, pa.float32()),
        (1.239, pa.decimal128(5, 2)),
        ("007", pa.int64()),
        (datetime.datetime(2020, 1, 1, 5), pa.date32()),
        (datetime.datetime(2020, 1, 1, 5), pa.timestamp("us", "Asia/Tokyo")),
        (pd.Timestamp("2020-01-01 05:00", tz="Asia/Tokyo"), pa.timestamp("us")),
        ({"a": 1, "b": 2}, pa.struct([("a", pa.int64())])),
        ([decimal.Decimal("0.1234567890123456789012")], pa.list_(pa.float64())),
    ],
)
def test_a_cast_that_would_change_a_value_is_refused(value, kind):
    with pytest.raises(SchemaError, match="column 'v' cannot go from"):
        declare_schema(pa.schema({"v": kind})).cast(pa.table({"v": [value]}))


def test_a_time_may_gain_or_lose_a_zone_that_leaves_its_clock_alone():
    naive, zoned = (pa.table({"v": pa.array([5], pa.timestamp("s", z))}) for z in (None, "UTC"))
    assert through(naive, schema=zoned.schema) == zoned
    assert through(zoned, schema=naive.schema) == naive


def test_periods_of_two_lengths_are_told_apart_in_the_error():
    days, months = (pd.DataFrame({"v": [pd.Period("2020-01-01", unit)]}) for unit in "DM")
    with pytest.raises(SchemaError, match=r"period\[D\] in map 0 but pandas' period\[M\]"):
        through(days, months)


def test_a_cast_may_round_floats_at_any_depth():
    schema = pa.schema({"v": pa.list_(pa.float32())})
    assert declare_schema(schema).cast(pa.table({"v": [[0.1, np.nan], None]})).schema == schema


@pytest.mark.parametrize("other", [pa.array([decimal.Decimal("1.5")]), pa.array([1], pa.uint64())])
def test_types_that_no_one_type_holds_are_refused(other):
    with pytest.raises(SchemaError, match="int64 in map 0"):
        through(pa.table({"v": [1]}), pa.table({"v": other}))


def test_a_compacted_slice_has_nothing_of_its_parent():
    words = pa.array([f"{n:040}" for n in range(50_000)])
    views = pa.StructArray.from_arrays([words.cast(pa.string_view())], ["s"])
    table = pa.table({"views": views, "codes": words.dictionary_encode()}).slice(7, 10)
    assert compact(table).to_pylist() == table.to_pylist()
    assert compact(table).schema == table.schema
    assert write_table(compact(table)).size < 5000
    assert pickle.loads(pickle.dumps(for_pickle(table))).to_pylist() == table.to_pylist()


def test_the_pickle_of_a_slice_holds_only_its_own_rows():
    texts = pa.array(map(str, range(10_000)))
    nested = pa.StructArray.from_arrays([pa.FixedSizeListArray.from_arrays(texts, 1)], ["a"])
    some = pa.table({"n": range(10_000), "text": texts, "nested": nested})[5000:5003]
    assert len(packed := pickle.dumps(for_pickle(some))) < 2000
    assert pickle.loads(packed).equals(some)
