import collections
import contextlib
import functools
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shuffled.loader.batching import check_batching
from shuffled.loader.checkpoints import Identity, Position
from shuffled.loader.cursor import Bookmark, Cursor
from shuffled.loader.order import Order
from shuffled.loader.passes import Pass
from shuffled.rows.hashing.permutation import EpochOrder
from tests.rows.test_keys import assert_even

CHECKPOINTS = Path(__file__).parent.parent / "fixtures" / "checkpoints-1.json"
SIZES = [1000, 65_536, 65_537, 257 * 257, 10**6 + 3, 2**32 + 1, 10**10]


def rows_at(count, positions, seed=0, epoch=0):
    return EpochOrder(seed, epoch, count).rows_at(np.asarray(positions, np.int64))


def cursor(rows, seed=7, fingerprint=None):
    return Cursor([Identity("d", rows, fingerprint)], seed, is_mixture=False)


def steps_of(rows, batching, start):
    """Yield each batch's rows and padding with the bookmark after it, as a pass wants them."""
    order = Order([Identity("d", rows, None)], None, batching, start)
    while order.count_ready_steps(1):
        [pick], _, padding, [bookmark], end = order.plan(1)
        assert bookmark == end
        yield (pick.rows().tolist(), padding), bookmark


def lacks_window(order):
    return next(order.lacking(), None) is not None


def assert_independent(a, b, count, bins=16):
    assert_even(np.bincount(a * bins // count * bins + b * bins // count, minlength=bins**2))


@pytest.mark.parametrize("count", [0, 1, 2, 3, *SIZES[:5]])
def test_an_epoch_has_every_row_once_however_it_is_asked_for(count):
    whole = rows_at(count, np.arange(count))
    assert np.array_equal(np.sort(whole), np.arange(count))
    assert np.array_equal(rows_at(count, np.arange(count)[::4099]), whole[::4099])


@pytest.mark.parametrize("count", SIZES[5:])
def test_a_huge_epoch_repeats_no_row_and_stays_in_range(count):
    rows = rows_at(count, np.r_[0:500_000, count - 500_000 : count])
    assert len(np.unique(rows)) == len(rows)
    assert 0 <= rows.min() <= rows.max() < count


@pytest.mark.parametrize("count", [2, 3, 4, 5])
@pytest.mark.parametrize("varied", ["seed", "epoch"])
def test_each_order_of_a_few_rows_is_equally_likely(count, varied):
    draws = (rows_at(count, range(count), **{varied: n}) for n in range(2400))
    orders = collections.Counter(map(tuple, draws))
    assert len(orders) == np.arange(1, count + 1).prod()
    assert_even(list(orders.values()))


@pytest.mark.parametrize("count", SIZES[2:])
def test_a_row_says_nothing_of_its_position_its_neighbours_or_other_epochs(count):
    base = int(np.ceil(np.sqrt(count)))  # positions that far apart share a digit of the network
    positions = np.arange(min(200_000, count - base))
    rows = rows_at(count, positions)
    assert_even(np.bincount(rows * 4 // count * 4 + positions * 4 // len(positions)))
    others = [rows_at(count, positions + 1), rows_at(count, positions + base)]
    others += [rows_at(count, positions, seed=1), rows_at(count, positions, epoch=1)]
    for other in others:
        assert_independent(rows, other, count)
        assert_independent(rows % base, other % base, base, bins=base if base < 300 else 16)
        assert_even(np.bincount((rows - other) % count * 256 // count))
    assert abs((np.diff(rows) > 0).mean() - 0.5) < 5 * np.sqrt(1 / 12 / len(rows))


@pytest.mark.parametrize("count", [65_537, 10**10])
def test_over_the_seeds_two_positions_get_every_pair_of_rows_equally_often(count):
    pairs = np.array([rows_at(count, [0, 1], seed) for seed in range(1500)])
    assert_independent(*pairs.T, count, bins=8)


@given(st.data(), st.integers(0, 60), st.sampled_from(["even", "drop", "pad", "keep"]))
def test_any_series_of_resumes_hands_out_the_one_order(data, count, tail):
    order, seen, state = rows_at(count, range(count), seed=7, epoch=0).tolist(), [], None
    while state is None or state["epoch"] == 0:
        size, world = data.draw(st.integers(1, 5)), data.draw(st.integers(1, 4))
        if count < {"drop": size * world, "even": 1}.get(tail, 0):
            return
        ranks = [cursor(count) for _ in range(world)]
        for rank in ranks if state else ():
            rank.load_state_dict(state)
        passes = [Pass(rank, rank.bookmark) for rank in ranks]
        batchings = [check_batching(size, 7, n, world, tail) for n in range(world)]
        for _ in range(data.draw(st.integers(1, 4))):
            for each, batching in zip(passes, batchings, strict=True):
                with contextlib.suppress(StopIteration):
                    rows, padding = each.next(functools.partial(steps_of, count, batching))
                    assert len(rows) == size or tail in ("even", "keep")
                    seen += rows[: len(rows) - padding]
            assert len({each.is_done for each in passes}) == 1
        state = ranks[0].state_dict()
        assert all(rank.state_dict() == state for rank in ranks)
    assert seen == order[: len(seen)]
    assert count - len(seen) < (size * world if tail == "drop" else 1)


def even_sizes(rows, size, world):
    """Return the rows that are new in each rank's batch of each step."""
    steps = [min(size * world, rows - first) for first in range(0, rows, size * world)]
    if len(steps) > 1 and size > 1 and steps[-1] < world:
        steps[-2:] = steps[-2] + steps[-1] - world, world
    return [[len(range(rank, step, world)) for rank in range(world)] for step in steps]


def steps_over_windows(sizes, batching, most):
    """Yield each batch, as numbers among all rows, with its bookmark. Windows come when due."""
    order = Order([Identity("s", None, None)], None, batching, Bookmark((Position(),)))
    while not order.has_ended:
        if lacks_window(order):
            number = order.sources[0].following.window
            order.sources[0].add_window(sizes[number], is_last=number == len(sizes) - 1)
            continue
        plan = order.plan(order.count_ready_steps(most))
        rows = [row + sum(sizes[: p.window.start.window]) for p in plan.picks for row in p.rows()]
        batches = (rows[start:stop] for start, stop in itertools.pairwise(plan.bounds))
        yield from zip(batches, plan.bookmarks, strict=True)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 6))
def test_an_even_tail_repeats_a_row_only_where_it_must(sizes, size, world):
    batchings = [check_batching(size, None, rank, world, "even") for rank in range(world)]
    ranks = [steps_over_windows(sizes, each, most=each.rank + 1) for each in batchings]
    steps, seen = list(zip(*ranks, strict=True)), []
    assert len(steps) == batchings[0].steps_in(sum(sizes))
    for step, expected in zip(steps, even_sizes(sum(sizes), size, world), strict=True):
        assert len({bookmark.positions for _, bookmark in step}) == 1
        for (batch, bookmark), new in zip(step, expected, strict=True):
            assert (len(batch), bookmark.repeated) == (new or 1, not new)
            seen += batch[:new]
    assert seen == list(range(sum(sizes)))


def test_the_order_of_a_stream_plans_as_far_as_it_has_been_told_of_windows():
    batching, start = check_batching(4, None, 0, 1, "pad"), Bookmark((Position(),))
    order = Order([Identity("s", None, None)], None, batching, start)

    def plan():
        picks, _, padding, bookmarks, _ = order.plan(order.count_ready_steps(10))
        rows = [(pick.window.start.window, pick.rows().tolist()) for pick in picks]
        return rows, padding, [bookmark.positions[0] for bookmark in bookmarks]

    assert lacks_window(order)
    order.sources[0].add_window(6, is_last=False)
    assert plan() == ([(0, [0, 1, 2, 3])], 0, [Position(0, 0, 4, 6)])
    order.sources[0].add_window(0, is_last=False)
    assert lacks_window(order)
    order.sources[0].add_window(3, is_last=True)
    assert plan() == ([(0, [4, 5]), (2, [0, 1])], 0, [Position(0, 2, 2, 3)])
    assert plan() == ([(2, [2, 0, 1, 2])], 3, [Position(1)])
    assert order.has_ended


@pytest.mark.parametrize("saved", json.loads(CHECKPOINTS.read_text()))
def test_a_checkpoint_of_format_1_goes_on_with_the_same_rows(saved):
    state = saved["state"]
    resumed = cursor(state["rows"], state["seed"], fingerprint=state["fingerprint"])
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state | {"format": 2, "digest": None}
    batching = check_batching(4, state["seed"], 0, 1, "drop")
    order = Order(resumed.sources, None, batching, resumed.start_of(state["epoch"]))
    [pick] = order.plan(order.count_ready_steps(2)).picks
    assert pick.rows().tolist() == saved["next rows"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 8}, "seed=8, not 7"),
        ({"rows": 11}, "rows=11, not 10"),
        ({"fingerprint": "v2"}, "fingerprint='v2', not 'v1'"),
        ({"fingerprint": None, "format": 1}, "fingerprint=None, not 'v1'"),
        ({"digest": "0f"}, "other rows"),
        ({"format": 3}, "upgrade"),
        ({"position": 11}, "position"),
        ({"epoch": -1}, "epoch"),
    ],
)
def test_a_checkpoint_of_another_order_is_refused_and_changes_nothing(change, message):
    state = (mine := cursor(10, fingerprint="v1")).state_dict()
    with pytest.raises(ValueError, match=message):
        mine.load_state_dict({**state, "epoch": 3, **change})
    with pytest.raises(ValueError, match="not a loader's state_dict"):
        mine.load_state_dict({"loader": state})
    assert mine.state_dict() == state
