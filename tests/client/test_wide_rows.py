"""Wide rows are fetched straight to their places in a new order."""

import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from shuffled.base.units import MIB
from shuffled.rows import scatter


def wide(start, stop, width=1017):
    ids = np.arange(start, stop)
    values = (ids[:, None] * 7 + np.arange(width)).astype(np.uint8)
    return {"id": ids, "x": values, "flag": ids % 3 == 0}


def assert_are_rows(batch, expected, ids):
    assert batch.keys() == expected.keys()
    for name, column in expected.items():
        assert np.array_equal(batch[name], column[ids])
        assert batch[name].flags.c_contiguous


def shuffle_of(client, maps):
    shuffle = client.shuffle("s", maps=len(maps), partitions=1, seed=3)
    for map_id, batch in enumerate(maps):
        shuffle.write(map_id, batch)
    return shuffle


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_seed_gives_the_order_of_a_read_in_batches(cluster, client, namespace, shared_memory):
    rows = wide(0, 9000, 2041)
    parts = [{name: each[at : at + 3000] for name, each in rows.items()} for at in (0, 3000, 6000)]
    shuffle = shuffle_of(client, parts)
    order = np.concatenate([batch["id"] for batch in shuffle.read(0)])
    assert sorted(order) == list(range(9000))
    with cluster.connect(namespace=namespace, shared_memory=shared_memory) as reader:
        same = reader.shuffle("s", maps=3, partitions=1, seed=3)
        assert_are_rows(same.read_all(0), rows, order)


def test_nulls_that_only_some_maps_have_stay_with_their_rows(client):
    def table(first, has_nulls):
        ids = range(first, first + 500)
        values = [None if has_nulls and n % 7 == 0 else b"%0900d" % n for n in ids]
        return pa.table({"id": ids, "x": pa.array(values, pa.binary(900))})

    maps = [table(0, False), table(500, True), table(1000, False)]
    shuffle = shuffle_of(client, maps)
    assert shuffle.read_all(0).equals(pa.concat_tables(shuffle.read(0)))
    assert shuffle.read_all(0).sort_by("id").equals(pa.concat_tables(maps))


def test_rows_survive_faults_of_the_link(behind_proxy):
    (client, proxy), rows = behind_proxy, wide(0, 9000)
    shuffle, dataset = shuffle_of(client, [rows]), client.dataset("d", shards=1)
    dataset.write(0, rows)
    order, wanted = shuffle.read_all(0)["id"], np.random.default_rng(0).integers(0, 9000, 9000)
    for fault in ("cut", "flip"):
        proxy.spoil("down", 5 * MIB + 77, fault)
        assert_are_rows(shuffle.read_all(0), rows, order)
        proxy.spoil("down", 5 * MIB + 77, fault)
        assert_are_rows(dataset.take(wanted), rows, wanted)
        assert not proxy.faults


def test_a_take_needs_memory_once_and_a_column_keeps_no_other(client, stack):
    rows, wanted = wide(0, 8000), np.random.default_rng(0).permutation(8000)
    (dataset := client.dataset("d", shards=1)).write(0, rows)
    assert_are_rows(dataset.take([]), rows, [])
    tracemalloc.start()
    stack.callback(tracemalloc.stop)
    batch = dataset.take(wanted)
    assert tracemalloc.get_traced_memory()[1] < 1.5 * rows["x"].nbytes
    assert_are_rows(batch, rows, wanted)
    assert not np.may_share_memory(batch["id"].base, batch["x"].base)


def test_rows_of_very_many_columns_are_fetched_in_stored_order():
    assert scatter.pays_for([0, 128] * 32)  # 32 columns of Arrow, with their masks
    assert not scatter.pays_for([128] * 4000)
