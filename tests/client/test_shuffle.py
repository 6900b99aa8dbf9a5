import concurrent.futures
import logging
import sqlite3
import threading
import time

import numpy as np
import pyarrow as pa
import pytest

import shuffled
from shuffled.base.units import MIB
from tests.support import assert_whole, eventually, fill, noise, numbered


@pytest.fixture
def small_steps(set_limits):
    """Lets a little data take the paths of a lot."""
    set_limits(
        RUN_BYTES=4096,
        READ_STEP_BYTES=10_000,
        READ_AHEAD_BYTES=30_000,
        READ_INDEX_ENTRIES=200,
        MAX_EXTENTS=7,
    )


def ids_of(batches):
    return np.concatenate([batch["id"] for batch in batches]).tolist()


def test_a_key_has_one_partition_and_rows_come_in_map_order(client):
    shuffle = client.shuffle("s", maps=6, partitions=5, by="key")
    for map_id in (4, 0, 5, 2, 1, 3):
        shuffle.write(map_id, numbered(map_id))
    assert_whole(shuffle)
    keys = [set(shuffle.read_all(p)["key"].tolist()) for p in range(5)]
    assert sum(map(len, keys)) == 97


@pytest.mark.parametrize("rule", [{"by": ["key", "x"]}, {"seed": 3}])
def test_every_way_of_reading_gives_the_same_rows(client, small_steps, rule):
    shuffle = client.shuffle("s", maps=5, partitions=200, **rule)
    few = client.shuffle("few", maps=5, partitions=2, **rule)
    for map_id in range(5):
        shuffle.write(map_id, numbered(map_id))
        few.write(map_id, numbered(map_id))
    order = [199, 3, 3, 0, 120, *range(1, 200, 7)]
    pairs = list(shuffle.read_many(order))
    assert [partition for partition, _ in pairs] == order
    for partition, batch in pairs:
        assert ids_of([batch]) == ids_of([shuffle.read_all(partition)])
    streamed = list(few.read(1))
    assert len(streamed) > 3
    assert ids_of(streamed) == ids_of([few.read_all(1)])


def test_a_seed_gives_one_permutation_whatever_the_batches_and_the_nodes(client, new_cluster):
    def permute(client, seed, batch_rows):
        shuffle = client.shuffle(f"{seed}", maps=3, partitions=4, seed=seed)
        for map_id in range(3):
            ids = numbered(map_id)["id"]
            shuffle.write(
                map_id, ({"id": ids[n : n + batch_rows]} for n in range(0, 1000, batch_rows))
            )
        return ids_of(batch for _, batch in shuffle.read_many(range(4)))

    order = permute(client, 7, 1000)
    assert sorted(order) == list(range(3000))
    assert 0.45 < (np.diff(order) > 0).mean() < 0.55
    assert permute(new_cluster(nodes=1)[1], 7, 33) == order
    assert permute(client, 0, 1000) != order


def test_partition_ids_place_each_row(client):
    shuffle = client.shuffle("s", maps=1, partitions=300)
    batches = [{"id": np.arange(2)}, {"id": np.arange(2, 4)}]
    shuffle.write(0, batches, partition_ids=[299, 0, 299, 5])
    assert [ids_of(shuffle.read(p)) for p in (0, 1, 5, 299)] == [[1], [], [3], [0, 2]]


def test_raw_blocks_come_back_whole_and_only_where_written(client, small_steps):
    shuffle, large = client.shuffle("s", maps=3, partitions=3), noise(50_000)
    shuffle.write_blocks(2, {0: bytearray(b"c"), 1: large})
    shuffle.write_blocks(1, {})
    shuffle.write_blocks(0, {1: b"", 0: np.arange(2, dtype="u1")})
    assert list(shuffle.read_blocks(0)) == [(0, b"\0\1"), (2, b"c")]
    assert list(shuffle.read_blocks(1)) == [(0, b""), (2, large)]
    assert list(shuffle.read_blocks(2)) == []
    assert [size.bytes for size in shuffle.sizes()] == [3, 50_000, 0]
    with pytest.raises(shuffled.SchemaError, match="use read_blocks"):
        shuffle.read_all(0)


@pytest.mark.parametrize("kind", [dict, pa.table])
def test_three_rows_in_twenty_partitions_give_twenty_results_with_the_full_schema(client, kind):
    shuffle = client.shuffle("s", maps=2, partitions=20, by="key")
    shuffle.write(0, [])
    shuffle.write(1, kind(numbered(0, 3)))
    results = [batch for _, batch in shuffle.read_many(range(20))]
    results += [batch for partition in range(20) for batch in shuffle.read(partition)]
    assert [pa.table(batch).schema for batch in results] == [pa.table(numbered(0)).schema] * 40
    assert sum(len(batch["id"]) for batch in results) == 6


def test_released_unwritten_and_empty_are_three_answers(client):
    released, unwritten, empty = (client.shuffle(n, maps=2, partitions=1, seed=0) for n in "rue")
    released.release()
    unwritten.write(0, [])
    for map_id in range(2):
        empty.write(map_id, iter([]))
    with pytest.raises(shuffled.ReleasedError, match="shuffle 'r' was released"):
        released.read_all(0)
    with pytest.raises(shuffled.DeadlineError, match="map 1 of 2 not yet written") as caught:
        unwritten.read_all(0, timeout=0)
    assert caught.value.missing == unwritten.missing() == [1]
    assert (empty.read_all(0), empty.sizes(), empty.missing()) == ({}, [(0, 0)], [])


def test_the_same_rows_again_change_nothing_and_another_order_is_a_conflict(client):
    shuffle = fill(client)
    shuffle.write(1, [{k: v[part] for k, v in numbered(1).items()} for part in np.s_[:7, 7:]])
    backwards = {name: column[::-1] for name, column in numbered(1).items()}
    with pytest.raises(shuffled.ConflictError, match="map 1"):
        shuffle.write(1, backwards)
    shuffle.write(1, backwards, if_exists="keep")
    assert_whole(shuffle)


def test_an_opener_inherits_what_it_leaves_out_and_must_agree_on_the_rest(client):
    fill(client)
    opened = client.shuffle("s", maps=4, partitions=3)
    opened.write(0, numbered(0))
    assert_whole(opened)
    for other in ({"maps": 5}, {"by": "x"}, {"seed": 1}, {"ttl": 5}, {"schema": {"x": "f4"}}):
        with pytest.raises(shuffled.ConflictError, match=next(iter(other))):
            client.shuffle("s", **{"maps": 4, "partitions": 3, **other})
    with pytest.raises(shuffled.ConflictError):
        client.put("s", b"", overwrite=True)


def test_an_old_handle_cannot_touch_the_next_use_of_its_name(client):
    old = fill(client)
    old.release()
    new = fill(client)
    with pytest.raises(shuffled.ReleasedError):
        old.write(0, numbered(0))
    old.release()
    assert_whole(new)


def test_an_abort_reaches_those_who_wait_and_those_who_come_later(client):
    shuffle = client.shuffle("s", maps=2, partitions=1, by="key")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(shuffle.read_all, 0)
        shuffle.write(0, numbered(0))
        shuffle.abort(ImportError("no libcuda"))
        for call in (waiting.result, shuffle.missing, lambda: shuffle.write(1, numbered(1))):
            with pytest.raises(shuffled.AbortedError, match="no libcuda"):
                call()


def test_a_wait_says_in_the_log_what_it_is_for(client, caplog):
    shuffle = client.shuffle("s", maps=3, partitions=1, by="key")
    shuffle.write(1, numbered(1))
    with caplog.at_level(logging.WARNING), pytest.raises(TimeoutError):
        shuffle.read_all(0, timeout=1)
    assert "still reading shuffle 's': maps 0, 2 of 3 not yet written" in caplog.text


def test_a_deadline_counts_from_the_last_progress(client):
    shuffle = client.shuffle("s", maps=10, partitions=1, by="key")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(assert_whole, shuffle, timeout=2)
        for map_id in range(10):
            time.sleep(0.3)
            shuffle.write(map_id, numbered(map_id))
        waiting.result()


def test_data_stays_while_a_handle_does_and_then_for_its_ttl(client):
    shuffle = fill(client, ttl=0.1)
    time.sleep(0.5)
    assert_whole(shuffle)
    del shuffle
    eventually(lambda: client.list() == [])


def test_a_hot_partition_shows_in_sizes(client, small_steps):
    shuffle = client.shuffle("s", maps=2, partitions=8, by="key")
    table = pa.table({"key": [7] * 950 + list(range(100, 150)), "text": ["abc"] * 1000})
    for map_id in range(2):
        shuffle.write(map_id, table)
    sizes = shuffle.sizes()
    assert [size.rows for size in sizes] == [len(shuffle.read_all(p)) for p in range(8)]
    assert max(sizes).rows >= 1900
    assert sum(size.bytes for size in sizes) == 2000 * (8 + 4 + 3)


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view()])
def test_a_slice_costs_its_own_size_on_the_wire(client, kind):
    parent = pa.table({"text": pa.array([f"{n:0100}" for n in range(100_000)], kind)})
    client.shuffle("s", maps=1, partitions=2, seed=0).write(0, parent.slice(50_000, 100))
    client.put("slice", parent.slice(50_000, 100))
    assert (client.stats())["bytes_sent"] < 30_000


def test_what_comes_back_is_the_callers_own(client):
    shuffle = fill(client)
    for _, batch in shuffle.read_many(range(3)):
        for column in batch.values():
            assert column.flags.aligned
            column[:] = 0
    assert_whole(shuffle)


def test_a_declared_schema_casts_and_gives_an_empty_shuffle_its_columns(client):
    schema = pa.schema([("key", pa.int16()), ("tag", pa.string())])
    tables = client.shuffle("t", maps=1, partitions=1, by="key", schema=schema)
    with pytest.raises(shuffled.SchemaError, match="column 'key'"):
        tables.write(0, pa.table({"key": [70_000], "tag": ["x"]}))
    tables.write(0, {"tag": np.array([5]), "key": np.array([1])})
    assert tables.read_all(0) == pa.table({"key": [1], "tag": ["5"]}, schema)

    arrays = client.shuffle("a", maps=1, partitions=1, seed=0, schema={"x": "f4", "n": "u1"})
    with pytest.raises(shuffled.SchemaError, match="-1, which uint8 cannot hold"):
        arrays.write(0, {"x": np.ones((1, 2)), "n": np.array([-1])})
    arrays.write(0, {"x": np.full((1, 2), 0.1), "n": np.array([3])})
    assert {k: v.dtype.name for k, v in arrays.read_all(0).items()} == {
        "x": "float32",
        "n": "uint8",
    }

    empty = client.shuffle("e", maps=1, partitions=1, seed=0, schema=schema)
    empty.write(0, [])
    assert empty.read_all(0).schema == schema


def test_a_map_with_the_wrong_types_is_refused_while_it_can_be_mended(client):
    shuffle = client.shuffle("s", maps=2, partitions=1, seed=0)
    shuffle.write(0, pa.table({"v": [1]}))
    with pytest.raises(shuffled.SchemaError, match="'v' is int64 in map 0 but string in map 1"):
        shuffle.write(1, pa.table({"v": ["x"]}))
    shuffle.write(1, pa.table({"v": [2]}))
    assert sorted(shuffle.read_all(0)["v"].to_pylist()) == [1, 2]


ROWS = {"key": np.arange(3)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.write(2, ROWS), IndexError, "map id 2 is out of range"),
        (lambda s: s.write(-1, ROWS), IndexError, "from 0 to 1"),
        (lambda s: s.write(0.0, ROWS), TypeError, "integer"),
        (lambda s: s.write(0, {**ROWS, "v": np.arange(2)}), ValueError, "same length"),
        (
            lambda s: s.write(0, {**ROWS, "v": np.array([[1], [], 2], object)}),
            TypeError,
            "'v'.*obj",
        ),
        (lambda s: s.write(0, {**ROWS, "v": "abc"}), TypeError, "'v' must be a NumPy"),
        (lambda s: s.write(0, {**ROWS, "v": np.ma.zeros(3)}), TypeError, "masked"),
        (lambda s: s.write(0, {"other": np.arange(3)}), ValueError, "no column 'key'"),
        (lambda s: s.write(0, {"key": np.zeros((3, 2))}), TypeError, "cannot be a key"),
        (lambda s: s.write(0, pa.table({"key": [[1]]})), TypeError, "cannot be a key"),
        (lambda s: s.write(0, np.arange(3)), TypeError, "a batch is a dict"),
        (lambda s: s.write(0, [ROWS, None]), TypeError, "not NoneType"),
        (lambda s: s.write(0, ROWS, partition_ids=[0] * 3), ValueError, "leave out"),
        (lambda s: s.write(0, ROWS, if_exists="replace"), ValueError, "'check' or 'keep'"),
        (lambda s: s.write_blocks(0, {4: b""}), IndexError, "partition 4"),
        (lambda s: s.write_blocks(0, {0: "text"}), TypeError, "must be bytes"),
        (lambda s: s.read(4), IndexError, "partition 4"),
        (lambda s: s.read_many([0, -1]), IndexError, "partition -1"),
        (lambda s: s.read_all(0, timeout=-1), ValueError, "timeout"),
    ],
)
def test_a_wrong_argument_is_refused_and_nothing_is_stored(client, call, error, message):
    shuffle = client.shuffle("s", maps=2, partitions=4, by="key")
    with pytest.raises(error, match=message):
        call(shuffle)
    assert shuffle.missing() == [0, 1]


@pytest.mark.parametrize(
    ("ids", "error"),
    [
        (None, ValueError),
        ([0, 1], ValueError),
        ([0, 1, 2, 3], ValueError),
        ([0, 1, 256], IndexError),
        ([0, -1, 2], IndexError),
        ([0.0, 1.0, 2.0], TypeError),
    ],
)
def test_wrong_partition_ids_are_refused(client, ids, error):
    shuffle = client.shuffle("s", maps=1, partitions=4)
    with pytest.raises(error, match="partition.id"):
        shuffle.write(0, ROWS, partition_ids=ids)
    assert shuffle.missing() == [0]


@pytest.mark.parametrize(
    "wrong", [{"maps": 0}, {"partitions": 2**21}, {"by": []}, {"seed": -1}, {"by": "k", "seed": 1}]
)
def test_a_wrong_shuffle_is_not_created(client, wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        client.shuffle("s", **{"maps": 1, "partitions": 1, **wrong})
    assert client.list() == []


def test_a_producers_error_reaches_the_caller_and_leaves_nothing(client):
    def batches():
        for _ in range(3):
            yield {"x": np.zeros((16, MIB), np.uint8)}
        raise KeyError("the producer's own")

    shuffle = client.shuffle("s", maps=1, partitions=2, seed=0)
    with pytest.raises(KeyError, match="the producer's own"):
        shuffle.write(0, batches())
    assert shuffle.missing() == [0]


def test_a_producer_runs_on_its_callers_thread_and_may_use_the_client(client, stack):
    source, target = fill(client), client.shuffle("t", maps=1, partitions=2, seed=0)
    database = sqlite3.connect(":memory:")  # refuses to be used from another thread
    stack.callback(database.close)

    def batches():
        assert threading.current_thread() is threading.main_thread()
        for (partition,) in database.execute("VALUES (0), (1), (2)"):
            yield from source.read(partition)

    target.write(0, batches())
    assert sum(size.rows for size in target.sizes()) == 4000
