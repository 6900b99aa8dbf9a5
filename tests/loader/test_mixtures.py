"""Mixtures: their shares, their sources' orders, and checkpoints across changes."""

import json

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shuffled
from shuffled.loader.schedule import Schedule
from tests.loader.corpora import flat, in_step, numbered, take, write_parquet

pytestmark = pytest.mark.usefixtures("small_shards")

weights = st.lists(st.floats(1e-6, 1e3) | st.integers(1, 3), min_size=1, max_size=40)


@given(weights, st.sampled_from([0, 10**6, 10**13]))
def test_after_any_number_of_rows_each_source_is_within_two_of_its_share(weights, start):
    schedule = Schedule(list(map(str, range(len(weights)))), weights)
    totals = np.arange(start, start + 2001)
    counts = schedule.counts(totals)
    assert np.abs(counts - np.outer(np.divide(weights, sum(weights)), totals)).max() < 2
    for source, places, before in schedule.locate(totals[:-1]):
        assert places.tolist() == np.flatnonzero(np.diff(counts[source])).tolist()
        assert before.tolist() == list(range(counts[source, 0], counts[source, -1]))


def test_one_heavy_source_among_many_equal_ones_keeps_its_share():
    counts = Schedule(list(map(str, range(65))), [64, *[1] * 64]).counts(totals := np.arange(999))
    assert np.abs(counts[0] - totals / 2).max() <= 0.5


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
    assert in_step([mixture.loader(2, seed=7, rank=n, world_size=3) for n in range(3)], 100) == rows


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
    for weights in ({web: 1, tiny: 1}, {tiny: 1}):
        shuffled.mix(weights).loader(1, seed=7).load_state_dict(state)
    new, dropped, none = caplog.messages
    assert "['tiny'] are not in the checkpoint" in new
    assert "['code'] are not in the mixture" in dropped
    assert "ALL DATA BEGINS AGAIN" in none
