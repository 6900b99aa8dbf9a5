"""Mixtures: their shares, their sources' orders, and checkpoints across changes."""

import json
import tracemalloc
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shuffled
from shuffled.loader.batching import check_batching
from shuffled.loader.checkpoints import Identity
from shuffled.loader.cursor import Cursor
from shuffled.loader.dealing import deal
from shuffled.loader.fetch import Fetch
from shuffled.loader.order import Order
from shuffled.loader.schedule import Schedule
from shuffled.rows.hashing.permutation import EpochOrder
from tests.loader.corpora import flat, in_step, numbered, take, write_parquet
from tests.rows.test_keys import assert_even
from tests.support import eventually, fill_dataset, shards_in_windows

pytestmark = pytest.mark.usefixtures("small_shards")

weights = st.lists(st.floats(1e-6, 1e3) | st.integers(1, 3), min_size=1, max_size=40)


def schedule_of(weights):
    return Schedule(list(map(str, range(len(weights)))), weights)


@given(weights, st.sampled_from([0, 10**6, 10**13]))
def test_after_any_number_of_rows_each_source_is_within_two_of_its_share(weights, start):
    schedule, totals = schedule_of([{0: each} for each in weights]), np.arange(start, start + 201)
    counts = np.array([schedule.counts(total) for total in totals])
    assert np.abs(counts - np.outer(totals, np.divide(weights, sum(weights)))).max() < 2
    sources, before = schedule.locate(totals[:-1])
    assert sources.tolist() == np.diff(counts, axis=0).argmax(axis=1).tolist()
    assert before.tolist() == counts[np.arange(200), sources].tolist()


def test_one_heavy_source_among_many_equal_ones_keeps_its_share():
    schedule = schedule_of([{0: 64}, *[{0: 1}] * 64])
    assert max(abs(schedule.counts(total)[0] - total / 2) for total in range(999)) <= 0.5


phases = st.dictionaries(st.integers(1, 40), st.integers(0, 3), max_size=3)


@given(st.data(), st.lists(st.tuples(st.integers(1, 9), phases), min_size=1, max_size=5))
def test_any_series_of_resumes_deals_out_the_one_order_of_a_schedule(data, given_sources):
    sources = [Identity(str(n), rows, None) for n, (rows, _) in enumerate(given_sources)]
    weights = [{0: 1} | dict(sorted(later.items())) for _, later in given_sources]
    weights[0] = {row: weight or 1 for row, weight in weights[0].items()}
    expected, taken = [], [0] * len(sources)
    for position in range(300):  # Each phase deals its rows as a mixture with its weights would.
        first = max(row for each in weights for row in each if row <= position)
        now = [{0: each[max(row for row in each if row <= position)]} for each in weights]
        [source], _ = schedule_of(now).locate(np.array([position - first]))
        epoch, place = divmod(taken[source], rows := sources[source].rows)
        expected.append((source, EpochOrder(7, epoch, rows).rows_at(np.array([place]))[0], epoch))
        taken[source] += 1
    state = Cursor(sources, 7, is_mixture=True).state_dict()
    for _ in range(4):
        size, world, steps = (data.draw(st.integers(1, 4)) for _ in range(3))
        (cursor := Cursor(sources, 7, is_mixture=True)).load_state_dict(state)
        start, ranks = cursor.bookmark, []
        for rank in range(world):
            order = Order(sources, weights, check_batching(size, 7, rank, world, "drop"), start)
            plan, found = order.plan(order.count_ready_steps(steps)), {}
            for pick in plan.picks:
                for slot, row in zip(pick.slots, pick.rows(), strict=True):
                    found[slot] = expected.index((pick.source, row, pick.window.start.epoch))
            ranks.append([found[slot] for slot in range(size * steps)])
            assert ranks[-1] == sorted(ranks[-1])
        dealt = np.array(ranks).reshape(world, steps, size).swapaxes(0, 1).reshape(steps, -1)
        assert np.sort(dealt).ravel().tolist() == list(range(start.total, plan.end.total))
        cursor.move_to(plan.end)
        state = cursor.state_dict()


@pytest.mark.parametrize(("size", "world"), [(1, 2), (1, 8), (3, 5), (2, 100)])
def test_each_rank_gets_each_place_of_a_step_equally_often(size, world):
    firsts = np.arange(4000) * size * world
    ranks = [deal(check_batching(size, 7, n, world, "drop"), firsts) for n in range(world)]
    assert np.sort(np.concatenate(ranks)).tolist() == list(range(4000 * size * world))
    assert_even(np.bincount(ranks[-1] % (size * world)))
    if world > 2:  # Two ranks do not get the same or the opposite of two sources that alternate.
        assert 0.35 < np.mean(ranks[0] % 2 == ranks[2] % 2) < 0.6


def test_the_dealing_keeps_its_values():
    dealt = deal(check_batching(3, 7, 1, 4, "drop"), np.array([0, 12, 10**12]))
    assert (dealt % 100).tolist() == [3, 6, 11, 12, 15, 22, 0, 2, 11]


@pytest.fixture
def sources(client, tmp_path):
    stream = client.stream_from_files("web", write_parquet(tmp_path / "web", [20] * 6), window=2500)
    code = client.dataset_from_files("code", write_parquet(tmp_path / "code", [13, 10], 1000))
    (tiny := client.dataset("tiny", shards=1, fingerprint="1")).write(0, numbered(2000, 2003))
    return stream, code, tiny


def own_order(source, count):
    loader, rows = source.loader(1000, seed=7, tail="keep"), []
    while len(rows) < count:
        rows += flat(loader)
    return rows[:count]


def assert_each_keeps_its_order(sources, rows):
    for number, source in enumerate(sources):
        mine = [row for row in rows if row // 1000 == number]
        assert mine == own_order(source, len(mine))


def test_each_source_runs_through_its_own_epochs_whatever_the_batches_and_ranks(sources):
    mixture = shuffled.mix(dict(zip(sources, [0.6, 0.3, 0.1], strict=True)), source_column="from")
    table = pa.concat_tables(take(mixture.loader(50, seed=7), 12))
    rows = table["id"].to_pylist()
    assert table["from"].to_pylist() == [row // 1000 for row in rows]
    assert np.bincount(table["from"]).tolist() == [360, 180, 60]
    assert_each_keeps_its_order(sources, rows)
    dealt = in_step([mixture.loader(2, seed=7, rank=n, world_size=3) for n in range(3)], 100)
    assert np.array_equal(*(np.sort(np.reshape(each, (100, 6))) for each in (dealt, rows)))


@pytest.mark.parametrize("seed", [7, None])
def test_no_source_sticks_to_a_rank(sources, seed):
    mixture = shuffled.mix(dict.fromkeys(sources[1:], 1))
    for rank in range(8):
        rows = flat(take(mixture.loader(1, seed=seed, rank=rank, world_size=8), 200))
        assert 70 < sum(row < 2000 for row in rows) < 130


def test_a_schedule_holds_across_a_resume_and_a_source_keeps_its_place(sources):
    web, code, tiny = sources
    weights = {web: {0: 0, 100: 3, 300: 0}, code: {200: 1, 0: 1, 100: 0}, tiny: 1}
    loader = (mixture := shuffled.mix(weights)).loader(10, seed=7)
    rows, states = [], []
    for _ in range(40):
        rows += flat(take(loader, 1))
        states.append(json.loads(json.dumps(loader.state_dict())))
    shares = [np.bincount(each // 1000, minlength=3).tolist() for each in np.reshape(rows, (4, -1))]
    assert shares == [[0, 50, 50], [75, 0, 25], [60, 20, 20], [0, 50, 50]]
    assert_each_keeps_its_order(sources, rows)
    for steps in (5, 10, 15, 30):
        ranks = [mixture.loader(5, seed=7, rank=n, world_size=2) for n in range(2)]
        for each in ranks:
            each.load_state_dict(states[steps - 1])
        assert sorted(in_step(ranks, 10)) == sorted(rows[10 * steps :][:100])
        assert ranks[0].state_dict() == states[steps + 9]


@pytest.mark.parametrize(
    ("schedules", "error", "message"),
    [
        ([{10: 1}], ValueError, "dataset '0' has no weight for row 0"),
        ([{}], ValueError, "no weight for row 0"),
        ([{0: 1, 10: 0, 30: 1}, {0: 1, 20: 0}], ValueError, "above 0 from row 20 on"),
        ([{0: 1, -1: 1}], ValueError, "a row in the schedule"),
        ([{0: 1, 0.5: 1}], TypeError, "a row in the schedule"),
        ([{0: 1, 5: -1}], ValueError, "0 or more"),
        ([[(0, 1)]], TypeError, "dict of rows and numbers"),
    ],
)
def test_a_schedule_that_leaves_a_row_open_is_refused(client, schedules, error, message):
    with pytest.raises(error, match=message):
        shuffled.mix({client.dataset(str(n), shards=1): each for n, each in enumerate(schedules)})


def test_many_sources_take_little_memory_and_each_keeps_its_order(client):
    sizes, sources = [2000, 3, 30_000] * 20, []
    for number, size in enumerate(sizes):
        sources.append(client.dataset(str(number), shards=1))
        sources[-1].write(0, {"id": np.arange(size)})
    weights = {source: 1 / (1 + number) for number, source in enumerate(sources)}
    loader = shuffled.mix(weights, source_column="from").loader(64, seed=7)
    tracemalloc.start()
    try:
        batches = take(loader, 300)
        assert tracemalloc.get_traced_memory()[1] < 30 << 20
    finally:
        tracemalloc.stop()
    rows, origins = (np.concatenate([batch[name] for batch in batches]) for name in ("id", "from"))
    for number, size in enumerate(sizes):
        mine = rows[origins == number]
        epochs = [
            EpochOrder(7, e, size).rows_at(np.arange(size)) for e in range(len(mine) // size + 1)
        ]
        assert np.array_equal(mine, np.concatenate(epochs)[: len(mine)])


@pytest.mark.parametrize("batch_size", [3, 700])
def test_small_sources_that_are_read_together_keep_their_rows_and_types(client, batch_size):
    def row(number, at):
        words = None if number % 7 == at else ["w" * at, None, str(number)][: at % 4]
        return {"id": 1000 * number + at, "words": words}

    sizes, weights = [1 + number % 9 for number in range(150)], {}
    for number, size in enumerate(sizes):
        types = {"id": pa.int32() if number % 2 else pa.int64(), "words": pa.list_(pa.string())}
        table = pa.Table.from_pylist([row(number, at) for at in range(size)], pa.schema(types))
        (source := client.dataset(str(number), shards=1)).write(0, table)
        weights[source] = 1 if number else 20
    loader = shuffled.mix(weights, source_column="from").loader(batch_size, seed=None)
    sources, offsets = Schedule(
        [str(number) for number in range(150)], [{0: weight} for weight in weights.values()]
    ).locate(np.arange(8400))
    assert pa.concat_tables(take(loader, 8400 // batch_size)).to_pylist() == [
        row(number, offset % sizes[number]) | {"from": number}
        for number, offset in zip(sources.tolist(), offsets.tolist(), strict=True)
    ]


def test_a_small_source_in_its_own_order_does_not_keep_the_fetches_short(client):
    weights = {fill_dataset(client, "large"): 9, fill_dataset(client, "small", [3]): 1}
    with mock.patch("shuffled.loader.feed.Fetch", wraps=Fetch) as fetches:
        assert len(take(shuffled.mix(weights).loader(2, seed=None), 1000)) == 1000
    assert fetches.call_count < 20


@pytest.mark.parametrize("shared_memory", [True, False])
def test_long_rows_stay_intact_while_later_ones_are_fetched(
    cluster, client, namespace, shared_memory
):
    rows = np.arange(3_000_000, dtype=np.int32).reshape(-1, 100)
    client.dataset("long", shards=1).write(0, {"x": rows})
    with cluster.connect(namespace=namespace, timeout=30, shared_memory=shared_memory) as own:
        batches = take(shuffled.mix({own.dataset("long"): 1}).loader(3000, seed=7), 40)
    order = [EpochOrder(7, epoch, len(rows)).rows_at(np.arange(len(rows))) for epoch in range(4)]
    assert np.array_equal(np.concatenate([b["x"] for b in batches]), rows[np.concatenate(order)])


def test_a_stream_holds_windows_only_around_its_part_of_a_schedule(client, sources):
    web, _, tiny = sources
    loader = shuffled.mix({web: {0: 0, 10**4: 0, 20_000: 1, 20_100: 0}, tiny: 1}).loader(
        100, seed=7
    )

    take(loader, 1)
    assert not shards_in_windows(client, "web")
    assert min(flat(take(loader, 250))) < 1000
    eventually(lambda: take(loader, 10) and not shards_in_windows(client, "web"))


def test_a_stream_of_one_window_stays_loaded_through_its_epochs(client, tmp_path):
    stream = client.stream_from_files("s", write_parquet(tmp_path, [3, 4]))
    loader = shuffled.mix({stream: 1}).loader(5, seed=7)
    rows, sent_bytes = flat(take(loader, 1)), client.stats()["bytes_sent"]
    rows += flat(take(loader, 30))
    assert client.stats()["bytes_sent"] == sent_bytes
    assert rows == own_order(stream, 155)


def test_a_checkpoint_goes_on_exactly_also_with_other_weights_and_sources(sources):
    web, code, tiny = sources
    loader = shuffled.mix({web: 2, code: 1}).loader(7, seed=7)
    rows, state = flat(take(loader, 11)), json.loads(json.dumps(loader.state_dict()))
    (same := shuffled.mix({code: 10, web: 20}).loader(1, seed=7)).load_state_dict(state)
    assert flat(take(same, 70)) == flat(take(loader, 10))
    for weights in ({web: 1, code: 0, tiny: 1}, {tiny: 1, code: 5, web: 1}, {code: 1}):
        (loader := shuffled.mix(weights).loader(9, seed=7)).load_state_dict(state)
        rows += flat(take(loader, 8))
        state = loader.state_dict()
        assert state["sources"].keys() == {source.name for source in weights}
    assert_each_keeps_its_order(sources, rows)
    with pytest.raises(ValueError, match="seed=7"):
        shuffled.mix({web: 1}).loader(1, seed=8).load_state_dict(state)


def test_types_widen_and_other_columns_are_refused_with_both_names(client, sources):
    web, code, _ = sources
    narrow = numbered(0, 3).cast(pa.schema({"id": pa.int32(), "text": pa.string()}))
    (other := client.dataset("other", shards=1)).write(0, narrow.select(["text", "id"]))
    batches = take(shuffled.mix({other: 1, web: 1}).loader(1, seed=7), 6)
    assert {batch.schema.field("id").type for batch in batches} == {pa.int64()}
    (odd := client.dataset("odd", shards=1)).write(0, narrow.select(["id"]))
    with pytest.raises(shuffled.SchemaError, match="'text' is present in dataset 'code'.*'odd'"):
        shuffled.mix({code: 1, odd: 1}).loader(1, seed=7)
    with pytest.raises(shuffled.SchemaError, match="stream 'web'"):
        take(shuffled.mix({web: 1e-9, odd: 1}).loader(1, seed=7), 1)
    with pytest.raises(ValueError, match="source_column"):
        shuffled.mix({code: 1}, source_column="id").loader(1, seed=7)


@pytest.mark.parametrize("weight", [-1, 0, float("nan"), float("inf"), "1", None])
def test_a_weight_that_makes_no_share_is_refused(client, weight):
    with pytest.raises((TypeError, ValueError), match="weight"):
        shuffled.mix({client.dataset("d", shards=1): weight})


def test_sources_that_a_checkpoint_lacks_or_has_besides_are_logged(sources, caplog):
    web, code, tiny = sources
    state = shuffled.mix({web: 1, code: 1}).loader(1, seed=7).state_dict()
    shuffled.mix({code: 1, web: 2}).loader(1, seed=7).load_state_dict(state)
    assert not caplog.messages
    shuffled.mix({web: 1, tiny: 1}).loader(1, seed=7).load_state_dict(state)
    new, dropped = caplog.messages
    assert "['tiny'] are not in the checkpoint" in new
    assert "['code'] are not in the mixture" in dropped
    with pytest.raises(ValueError, match="the mixture has none of them"):
        shuffled.mix({tiny: 1}).loader(1, seed=7).load_state_dict(state)
