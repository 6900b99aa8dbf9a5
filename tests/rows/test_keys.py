import collections
import datetime
import decimal
import json
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from shuffled.rows.hashing import keys, permutation
from shuffled.rows.partitioners import KeyPartitioner, partition
from shuffled.rows.schemas import batches
from tests.rows.support import write
from tests.support import python

GOLDEN = Path(__file__).parent.parent / "fixtures" / "golden-1.json"


def places(*columns, partitions=1_000_003):
    named = {f"column {number}": column for number, column in enumerate(columns)}
    batch = named if isinstance(columns[0], np.ndarray) else pa.table(named)
    routed = partition(batches.convert(batch), KeyPartitioner(list(named), partitions))
    return np.concatenate([each.ids for each in routed]).tolist()


def current_values():
    table = pa.table({"n": [1, None, 3], "l": [["a"], None, []]})
    return {
        "integers": places(np.array([0, 1, -1, 2**62])),
        "floats": places(np.array([0.5, -1e300, math.inf, math.nan])),
        "text": places(pa.array(["", "a", "héllo", "x" * 300, None])),
        "times": places(np.array(["1969-12-31", "2024-02-29T12:00"], "M8[m]")),
        "two columns": places(pa.array([1, 2]), pa.array(["a", "b"])),
        "scatter": permutation.scatter(7, 3, 5, 12, 100).tolist(),
        "permutation": permutation.permutation(7, 3, 12).tolist(),
        "digest of arrays": write({"v": np.arange(5, dtype="<i4")}, [1, 0, 1, 0, 1], 2)[
            1
        ].digest.hex(),
        "digest of a table": write(table, [1, 0, 1], 2)[1].digest.hex(),
    }


def test_hashes_permutations_and_digests_are_those_of_the_first_release():
    assert current_values() == json.loads(GOLDEN.read_text())


WHEN = [datetime.datetime(1969, 7, 20), datetime.datetime(2024, 2, 29)]
EQUAL_KEYS = {
    "numbers": [
        *(np.array([3, 0, -7], dtype) for dtype in ("i1", ">i4", "i8", "f2", "f4", ">f8")),
        np.array([3.0, -0.0, -7.0]),
        pa.array([3, 0, -7], pa.int16()),
        pa.array([3, 0, -7]).dictionary_encode(),
        pa.array([decimal.Decimal(n) for n in ("3.00", "0.00", "-7.00")]),
    ],
    "large numbers": [np.array([2**63], "u8"), np.array([2.0**63]), pa.array([2**63], pa.uint64())],
    "flags": [np.array([True, False]), pa.array([True, False]), np.array([1, 0])],
    "fractions": [np.array([0.5], "f4"), pa.array([0.5]), pa.array([decimal.Decimal("0.50")])],
    "nothing": [
        np.array([math.nan, -math.nan]),
        np.array([0x7FF0_0000_0000_0001, 2**64 - 1], "u8").view("f8"),
        np.array(["NaT", "NaT"], "M8[s]"),
        *(pa.nulls(2, kind) for kind in (pa.null(), pa.int8(), pa.string(), pa.decimal128(3, 1))),
    ],
    "a null that made pandas use floats": [pa.array([5, None]), pa.array(pd.Series([5, None]))],
    "text": [
        np.array(["é", "ab"]),
        np.array(["é", "ab"], ">U9"),
        np.array(["é".encode(), b"ab"]),
        *(pa.array(["é", "ab"], k) for k in (pa.string(), pa.large_string(), pa.string_view())),
        pa.array(["é".encode(), b"ab"], pa.binary(2)),
        pa.array(["skipped", "é", "ab"]).slice(1),
        pa.DictionaryArray.from_arrays([2, 0], ["ab", "unused", "é"]),
    ],
    "times": [
        *(np.array(WHEN, f"M8[{unit}]") for unit in ("D", "h", "s", "ns")),
        np.array(WHEN, ">M8[ms]"),
        pa.array(WHEN, pa.timestamp("ms", "Asia/Tokyo")),
        *(pa.array([when.date() for when in WHEN], k) for k in (pa.date32(), pa.date64())),
    ],
    "months": [np.array(["2024-02"], "M8[M]"), np.array(["2024-02-01"], "M8[s]")],
}


@pytest.mark.parametrize("columns", EQUAL_KEYS.values(), ids=EQUAL_KEYS)
def test_equal_keys_share_a_partition_whatever_their_type(columns):
    assert [places(column) for column in columns] == [places(columns[0])] * len(columns)


def test_json_values_go_where_the_same_values_in_a_column_do():
    words = keys.of_objects([3, 3.0, 0.5, None, "a"])
    expected = places(pa.array([3, 3, 0.5, None])) + places(pa.array(["a"]))
    assert keys.partitions_of([words], 1_000_003).tolist() == expected


def test_pythons_hash_seed_has_no_say():
    program = (
        "import numpy as np; from shuffled.rows.hashing import keys;"
        "print(keys.partitions_of([keys.of_array(np.array(['a', 'b']))], 1_000_003).tolist())"
    )
    results = {python(program, env={"PYTHONHASHSEED": seed}) for seed in ("1", "2")}
    assert results == {str(places(np.array(["a", "b"])))}


def assert_even(counts):
    """Pearson's statistic, within five standard deviations of its mean."""
    counts = np.asarray(counts)
    statistic, freedom = ((counts - counts.mean()) ** 2 / counts.mean()).sum(), len(counts) - 1
    assert abs(statistic - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("stride", [1, 64, 1000, 2**32, 10**9])
def test_regular_keys_spread_evenly(stride):
    assert_even(np.bincount(places(np.arange(100_000) * stride, partitions=256), minlength=256))


@pytest.mark.parametrize("form", ["{}", "user-{:08}", "{0:08}{0:08}", "https://example.org/{:b}/"])
def test_regular_strings_spread_evenly_and_apart(form):
    strings = [form.format(number) for number in range(100_000)]
    assert len(np.unique(keys.of_objects(strings))) == len(strings)
    assert_even(np.bincount(places(pa.array(strings), partitions=256), minlength=256))


def test_the_order_of_key_columns_matters():
    a, b = np.arange(100), np.arange(100) + 1
    assert sum(x == y for x, y in zip(places(a, b), places(b, a), strict=True)) == 0


def test_a_seeded_shuffle_gives_every_order_equally_often():
    orders = collections.Counter()
    for seed in range(4800):
        ids = np.concatenate([permutation.scatter(seed, m, 0, 2, 3) for m in range(2)])
        parts = [np.flatnonzero(ids == p) for p in range(3)]
        permuted = [
            rows[permutation.permutation(seed, p, len(rows))] for p, rows in enumerate(parts)
        ]
        orders[tuple(np.concatenate(permuted))] += 1
    assert len(orders) == 24
    assert_even(list(orders.values()))
