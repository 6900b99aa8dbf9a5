import concurrent.futures
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import shuffled
from tests.support import assert_rows, fill_dataset, numbered


def documents(first, count):
    """Token lists and images of uneven size, with nulls in some shards only."""
    ids = range(first, first + count)
    return pa.table(
        {
            "id": pa.array(ids, pa.int64()),
            "tokens": pa.array([list(range(i % 50)) for i in ids], pa.list_(pa.int32())),
            "jpeg": pa.array(
                [None if i in (3, 700) else bytes([i % 256]) * (i * 37 % 5000) for i in ids],
                pa.binary(),
            ),
            "label": pa.array([f"class {i % 7}" for i in ids], pa.string()),
        }
    )


def test_rows_are_numbered_in_shard_order_and_come_in_the_order_asked(client):
    dataset = fill_dataset(client, sizes=[0, 1, 50, 952])
    assert len(dataset) == 1003
    assert dataset.sizes() == [(0, 0), (1, 24), (50, 1200), (952, 22848)]
    for wanted in ([], [1002], [5, 0, 5, 5, 51, 1], np.random.default_rng(0).permutation(1003)):
        assert_rows(batch := dataset.take(wanted), wanted)
        assert all(a.flags.aligned and a.flags.writeable for a in batch.values())


@pytest.mark.parametrize("memory", ["256MiB", 0])
def test_rows_of_any_size_come_whole_from_memory_and_from_spill(new_cluster, set_limits, memory):
    set_limits(RUN_BYTES=300_000)
    _, client = new_cluster(memory=memory)
    text, images = client.dataset("text", shards=3), client.dataset("images", shards=3)
    pixels = np.random.default_rng(1).integers(0, 255, (3000, 3, 17, 19), np.uint8)
    for shard in range(3):
        text.write(shard, documents(1000 * shard, 1000).to_batches(300))
        images.write(shard, {"pixels": pixels[1000 * shard :][:1000], "none": np.ones((1000, 0))})
    wanted = np.random.default_rng(2).integers(0, 3000, 5000)
    assert text.take(wanted).equals(documents(0, 3000).take(wanted))
    assert np.array_equal((batch := images.take(wanted))["pixels"], pixels[wanted])
    assert batch["none"].shape == (5000, 0)


def test_take_moves_little_more_than_the_rows_asked_for(client):
    dataset = client.dataset("d", shards=1)
    dataset.write(0, {"x": np.ones((10_000, 1000), np.uint8)})
    dataset.take([1, 9000])
    assert client.stats()["bytes_received"] < 2100


def test_a_reader_of_many_rows_keeps_the_indexes_of_the_shards_that_it_has_met(client):
    def take(*rows):
        before = client.stats()["bytes_received"]
        assert dataset.take(rows)["text"].to_pylist() == [f"{row:04}" for row in rows]
        return client.stats()["bytes_received"] - before - 8 * len(rows)

    dataset = client.dataset("d", shards=2)
    for shard in range(2):
        dataset.write(shard, {"text": [f"{3200 * shard + n:04}" for n in range(3200)]})
    take(0)
    assert [take(5), take(*range(200)), take(3199, 0)] == [16, 8 * 3201, 0]
    assert [take(6399, 1), take(3200, 3199)] == [8 * 3201, 0]


def test_a_shard_is_read_in_stored_order_and_an_empty_one_has_the_schema(client, set_limits):
    set_limits(READ_STEP_BYTES=200_000)
    dataset = client.dataset("d", shards=3)
    for shard, data in enumerate([documents(0, 10), [], documents(10, 990)]):
        dataset.write(shard, data)
    assert len(batches := list(dataset.read(2))) > 5
    assert pa.concat_tables(batches).equals(documents(10, 990))
    assert list(dataset.read(1)) == [documents(0, 0)]


def test_shards_of_narrower_types_and_other_categories_are_joined(client):
    dataset = client.dataset("d", shards=2)
    dataset.write(0, pd.DataFrame({"n": np.int8([1, 2]), "c": pd.Categorical(["a", "b"])}))
    dataset.write(1, pd.DataFrame({"n": np.int64([2**40]), "c": pd.Categorical(["z"])}))
    assert dataset.take([2, 0, 1]).to_pydict() == {"n": [2**40, 1, 2], "c": ["z", "a", "b"]}


def test_an_opener_waits_for_the_creator_and_inherits_what_it_leaves_out(client):
    with pytest.raises(shuffled.DeadlineError, match="nobody has created it"):
        client.dataset("d", timeout=0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        opened = pool.submit(client.dataset, "d")
        client.dataset("d", shards=3, fingerprint="v1")
        assert (opened.result().shards, opened.result().fingerprint) == (3, "v1")
    with pytest.raises(shuffled.ConflictError, match="fingerprint='v1', not 'v2'"):
        client.dataset("d", fingerprint="v2")
    with pytest.raises(shuffled.ConflictError, match="shards=3, not 4"):
        client.dataset("d", shards=4)
    client.put("b", 1)
    with pytest.raises(shuffled.ConflictError, match="not free for a dataset"):
        client.dataset("b")
    with pytest.raises(shuffled.ConflictError, match="name of a dataset"):
        client.get("d")


def test_errors_speak_of_shards(client):
    dataset = client.dataset("d", shards=3)
    dataset.write(1, numbered(0))
    dataset.write(1, [numbered(0)])
    with pytest.raises(shuffled.DeadlineError, match="shards 0, 2 of 3 not yet") as caught:
        dataset.take([0], timeout=0)
    assert caught.value.missing == dataset.missing() == [0, 2]
    with pytest.raises(shuffled.ConflictError, match="shard 1 of dataset 'd'"):
        dataset.write(1, numbered(1))
    dataset.write(1, numbered(1), if_exists="keep")
    with pytest.raises(shuffled.SchemaError, match="in shard 1 but .* in shard 2"):
        dataset.write(2, {**numbered(2), "x": np.full(1000, "text")})
    with pytest.raises(IndexError, match="shard id 3"):
        dataset.write(3, numbered(0))


@pytest.mark.parametrize(
    ("indices", "error"),
    [
        ([10], IndexError),
        ([-1], IndexError),
        (np.uint64([2**63]), IndexError),
        ([1.5], TypeError),
        ([True, False], TypeError),
        ([[1]], TypeError),
        (3, TypeError),
    ],
)
def test_what_is_no_row_number_is_refused(client, indices, error):
    with pytest.raises(error, match="out of range|sequence of integers"):
        fill_dataset(client, sizes=[10]).take(indices)


def test_an_ended_dataset_is_never_an_empty_one(client):
    dataset = fill_dataset(client)
    assert_rows(pickle.loads(pickle.dumps(dataset)).take([7]), [7])
    assert len(dataset)
    dataset.abort("no more")
    for call in (len, lambda d: d.take([]), lambda d: d.loader(1, seed=1)):
        with pytest.raises(shuffled.AbortedError, match="no more"):
            call(dataset)
    dataset.release()
    with pytest.raises(shuffled.ReleasedError):
        len(dataset)


def test_a_lost_shard_is_named_and_can_be_recomputed(new_cluster):
    cluster, client = new_cluster()
    dataset = fill_dataset(client)
    assert len(dataset) == 4000
    cluster.nodes[1].restart()
    with pytest.raises(shuffled.DataLostError, match="has lost shards 1, 3"):
        dataset.take([1000])
    assert len(dataset) == 4000
    batch = dataset.take([3999, 0, 1000], recompute=lambda s: dataset.write(s, numbered(s)))
    assert_rows(batch, [3999, 0, 1000])


@pytest.mark.parametrize("column", [list(range(2000)), ["x" * (n % 7) for n in range(2000)]])
def test_neighbours_and_repeats_are_taken_across_shards(client, column):
    dataset, table = client.dataset("d", shards=2), pa.table({"c": column})
    for number in range(2):
        dataset.write(number, table.slice(1000 * number, 1000))
    rows = [*range(1500, 700, -1), 1000, 1000, 1700, 1999]
    assert dataset.take(rows).equals(table.take(rows))
