"""Arrow's tensors keep their shape on the way to a `RowDataset`, to Spark and to Dask."""

import numpy as np
import pyarrow as pa
import pytest

from shuffled.engines import tensors

STORED = np.arange(4 * 24).reshape(4, 2, 3, 4) + 2**60
THIRD = pa.array([False, False, True, False])


def column(permutation=None):
    kind = pa.fixed_shape_tensor(pa.int64(), (2, 3, 4), permutation=permutation)
    rows = [None if n == 2 else each.ravel() for n, each in enumerate(STORED)]
    return kind.wrap_array(pa.array(rows, kind.storage_type))


def expected(axes=(0, 1, 2)):
    return [None if n == 2 else each.transpose(axes).tolist() for n, each in enumerate(STORED)]


def plain(value):
    if isinstance(value, np.ndarray):
        assert value.flags.writeable
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return type(value)(map(plain, value)) if isinstance(value, list | tuple) else value


def cases():
    values = expected()
    yield "plain", column(), values
    yield "permuted", column([2, 0, 1]), expected((2, 0, 1))
    structs = pa.StructArray.from_arrays([column(), pa.array(range(4))], ["t", "n"], mask=THIRD)
    yield "struct", structs, [t and {"t": t, "n": n} for n, t in enumerate(values)]
    lists = pa.ListArray.from_arrays([0, 1, 1, 1, 4], column(), mask=THIRD)
    yield "list", lists, [values[:1], [], None, values[1:]]
    yield "pairs", pa.FixedSizeListArray.from_arrays(column(), 2), [values[:2], values[2:]]
    maps = pa.MapArray.from_arrays([0, 1, 4], pa.array(list("abcd")), column())
    yield "map", maps, [[("a", values[0])], list(zip("bcd", values[1:], strict=True))]
    kind, gaps = pa.fixed_shape_tensor(pa.int64(), (1, 2)), [[1, 2], [2**60 + 1, None]]
    yield "gaps", kind.wrap_array(pa.array(gaps, kind.storage_type)), [[each] for each in gaps]


@pytest.mark.parametrize(("array", "values"), [pytest.param(*c[1:], id=c[0]) for c in cases()])
@pytest.mark.parametrize("part", [slice(None), slice(1, None), slice(0, 0)], ids=str)
def test_a_tensor_keeps_its_axes_and_values(array, values, part):
    table = pa.table({"x": array[part]})
    assert [plain(row["x"]) for row in tensors.to_rows(table)] == values[part]
    assert tensors.as_lists(table)["x"].to_pylist() == values[part]
