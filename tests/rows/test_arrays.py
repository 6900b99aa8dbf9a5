import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from shuffled import CorruptionError, SchemaError
from shuffled.rows.lanes import Lane, RowLayout, Rows
from shuffled.rows.schemas import batches, schema
from tests.limits import limits
from tests.rows.support import read, through, write


@given(st.data(), st.integers(0, 20), arrays.nested_dtypes(max_leaves=3))
def test_any_array_comes_back_the_same_however_it_was_batched(data, count, dtype):
    shape = (count, *data.draw(arrays.array_shapes(min_dims=0, max_dims=2, min_side=0, max_side=3)))
    column = data.draw(arrays.arrays(dtype, shape))
    ids = data.draw(arrays.arrays(int, count, elements=st.integers(0, 2)))
    cut = data.draw(st.integers(0, count))
    with limits(RUN_BYTES=100):
        whole = write({"c": column}, ids, 3)
        in_two = write([{"c": column[:cut]}, {"c": np.asfortranarray(column[cut:])}], ids, 3)
    assert whole == in_two
    for partition, batch in enumerate(read([whole], 3)):
        expected, result = column[ids == partition], batch["c"]
        assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
        assert result.tobytes() == expected.tobytes()
        assert result.flags.writeable
        assert result.flags.aligned


def test_the_gaps_between_fields_do_not_change_the_digest():
    dtype = np.dtype([("a", "u1"), ("b", "i8")], align=True)
    clean, dirty = np.zeros(2, dtype), np.full(32, 0xFF, np.uint8).view(dtype)
    dirty["a"] = dirty["b"] = 0
    assert write({"c": clean}, [0, 0], 1) == write({"c": dirty}, [0, 0], 1)


def test_a_generator_may_reuse_its_array():
    def refilled():
        buffer = np.empty(3, int)
        for value in range(4):
            buffer[:] = value
            yield {"v": buffer}

    [batch] = read([write(refilled(), [0] * 12, 1)], 1)
    assert batch["v"].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


def test_thousands_of_one_row_batches_make_the_same_output_as_one():
    values, ids = np.arange(2500), np.arange(2500) % 3
    assert write(({"v": values[n : n + 1]} for n in values), ids, 3) == write({"v": values}, ids, 3)


def test_widths_and_column_order_may_differ_between_maps():
    first = {"s": np.array(["a"]), "n": np.array([1], "i1")}
    second = {"n": np.array([2.5]), "s": np.array(["long"])}
    result = through(first, second, first)
    assert result["s"].tolist() == ["a", "long", "a"]
    assert result["n"].tolist() == [1.0, 2.5, 1.0]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (np.array([1]), np.array(["x"]), "int64 in map 0 but <U1 in map 1"),
        (np.zeros((1, 2)), np.zeros((1, 3)), r"float64\[2\] in map 0 but float64\[3\] in map 1"),
        (np.array([2**53 + 1]), np.array([0.5]), "9007199254740993"),
        (np.array(["9999"], "M8[Y]"), np.array([0], "M8[ns]"), "column 'v'"),
    ],
)
def test_columns_that_cannot_be_joined_are_refused(first, second, message):
    with pytest.raises(SchemaError, match=message):
        through({"v": first}, {"v": second})


def test_an_empty_map_has_no_say_in_the_types():
    assert through({"v": np.array([])}, {"v": np.array(["x"])})["v"].tolist() == ["x"]


def test_a_schema_from_a_peer_cannot_ask_for_object_pointers():
    with pytest.raises(CorruptionError):
        batches.unpack_schema(schema.pack(["arrays", [["v", "|O", []]]]))


@pytest.mark.parametrize("bounds", [[(0, 5), (5, 12)], [(0, 5), (6, 12)], [(5, 12), (0, 5)]])
def test_large_slices_are_joined_without_a_copy_only_if_they_are_neighbours(bounds):
    data = np.random.default_rng(0).integers(0, 256, (12, 2**15), np.uint8)
    rows = Rows(RowLayout((Lane(0, 2**15),)), len(data), [data])
    [joined] = Rows.concat([rows.slice(*each) for each in bounds]).lanes
    np.testing.assert_array_equal(joined, np.concatenate([data[a:b] for a, b in bounds]))
    assert np.shares_memory(joined, data) == (bounds[0][1] == bounds[1][0])
