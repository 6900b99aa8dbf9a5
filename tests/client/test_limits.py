"""Input that is too large is refused before it has taken much memory."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from shuffled.base import cgroup
from shuffled.base.units import KIB, MIB
from shuffled.rows.stored.catalog import FragmentPlan


def peak_bytes_of_refusal(call, message):
    tracemalloc.start()
    try:
        with pytest.raises(shuffled.LimitError, match=message):
            call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_value_far_beyond_the_limit_is_not_packed(client):
    value = ["a" * MIB] * 4000
    assert peak_bytes_of_refusal(lambda: client.put("v", value), "as bytes") < 3 * 64 * MIB


def test_an_index_that_would_dwarf_its_rows_is_not_made(client):
    table = pa.table({str(number): ["a"] * 100 for number in range(1000)})
    shuffle = client.shuffle("s", maps=1, partitions=100_000, seed=1)
    peak_bytes = peak_bytes_of_refusal(lambda: shuffle.write(0, table), "at most 16760 partitions")
    assert peak_bytes < 32 * MIB


@pytest.mark.parametrize("limit", ["cgroup", "allocator"])
def test_a_partition_that_does_not_fit_says_what_to_do(client, monkeypatch, set_limits, limit):
    def refuse(*_):
        raise MemoryError

    set_limits(READ_STEP_BYTES=64 * KIB)
    (shuffle := client.shuffle("s", maps=1, partitions=1, seed=1)).write(0, {"x": np.zeros(MIB)})
    if limit == "cgroup":
        monkeypatch.setattr(cgroup, "usable_memory_bytes", lambda: 4 * MIB)
    else:
        monkeypatch.setattr(FragmentPlan, "allocate", refuse)
    for read in (lambda: list(shuffle.read(0)), lambda: shuffle.read_all(0)):
        with pytest.raises(shuffled.LimitError, match=r"8\.0 MiB.* use more partitions"):
            read()
