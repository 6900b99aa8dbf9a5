"""Series of weights, with NumPy's arrays. The tests of torch have those with DTensors."""

import collections
import dataclasses
import pickle
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shuffled
from shuffled.client.core.session import Session
from shuffled.client.weights.rank_state import RankState
from shuffled.client.weights.reader import VersionReader
from shuffled.client.weights.slices import TensorSlice
from tests.support import eventually, status


def model(step, size=1000):
    return {"a": np.arange(size, dtype=np.float32) + step, "b": np.full((3, 4), step), "step": step}


def assert_same(found, expected):
    np.testing.assert_equal(found, expected)


def copies(client):
    return sum(node.usage.copies for node in status(client))


@pytest.fixture
def policy(client):
    return client.weights("policy")


def test_a_state_comes_back_with_its_structure_its_ties_and_any_layout(policy, set_limits):
    set_limits(PIECE_BYTES=4096, _SLAB_BYTES=1000, SLAB_BYTES=3000)
    tied, grid = np.arange(3000, dtype=">i2"), np.arange(6000.0).reshape(20, 30, 10)
    state = {
        "model": collections.OrderedDict(tied=tied, also=tied, turned=grid.T, gaps=grid[::2, 5:9]),
        "optimizer": {0: {"step": np.array(3), "betas": (0.9, np.zeros((0, 2)))}, "none": None},
        "records": np.array([(1, 2.5)] * 999, np.dtype("i1,f8", align=True)),
        "others": [b"bytes", "text", np.float16(2), 2**70],
    }
    assert policy.publish(0, state)
    version, found = policy.load()
    assert_same((version, found), (0, state))
    assert found["model"]["tied"] is found["model"]["also"]
    assert type(found["model"]) is collections.OrderedDict
    into = {"model": {"turned": np.zeros(grid.T.shape), "gaps": np.zeros((10, 4, 10), order="F")}}
    _, found = policy.load(into)
    assert_same(into["model"], {name: state["model"][name] for name in ("turned", "gaps")})
    assert found["model"].keys() == into["model"].keys()
    assert found["others"] == state["others"]


def test_only_the_newest_versions_are_kept_and_none_changes(client, policy):
    for step in (10, 20, 30):
        assert policy.publish(step, model(step))
    assert not policy.publish(30, model(30))
    assert not policy.publish(20, model(20))
    for other in (model(0), model(30) | {"step": 0}, model(30, 999)):
        with pytest.raises(shuffled.ConflictError, match="other values for version 30"):
            policy.publish(30, other)
    for step in (10, 25):
        with pytest.raises(shuffled.ConflictError, match="is not above version 30"):
            policy.publish(step, model(step))
    assert (policy.versions(), policy.wait(), policy.wait(after=10)) == ([20, 30], 30, 30)
    assert_same(policy.load(after=10), (30, model(30)))
    assert_same(pickle.loads(pickle.dumps(policy)).load(version=20), (20, model(20)))
    for gone in (10, 25):
        with pytest.raises(shuffled.ReleasedError, match=r"\[20, 30\]"):
            policy.load(version=gone)
    eventually(lambda: copies(client) == 4)
    policy.release()
    eventually(lambda: not copies(client))
    assert client.weights("policy").publish(1, {})


def test_readers_wait_for_all_ranks_and_no_rank_waits(policy):
    options = {"world_size": 3, "attempt": "a"}
    with ThreadPoolExecutor() as pool:
        newest, exact = pool.submit(policy.load), pool.submit(policy.load, version=2)
        for rank, step in [(0, 1), (0, 2), (2, 2), (2, 1)]:
            assert policy.publish(
                step, {"layers": {rank: np.ones(2)}, **model(step)}, rank=rank, **options
            )
        with pytest.raises(shuffled.DeadlineError, match="version 2 lacks rank 1"):
            policy.wait(timeout=0.1)
        assert policy.publish(2, {"layers": {1: np.ones(2)}}, rank=1, **options)
        expected = 2, {"layers": {rank: np.ones(2) for rank in range(3)}, **model(2)}
        assert_same([newest.result(), exact.result()], [expected] * 2)
    with pytest.raises(shuffled.ConflictError, match="is not above version 2"):
        policy.publish(1, {}, rank=1, **options)
    assert policy.versions() == [2]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"a": np.zeros(1000, np.float32)}, r"ranks 0 and 1 have sent different values for 'a'"),
        ({"a": np.zeros(9, np.float32)}, r"'a' is float32\[1000\] on rank 0, but float32\[9\]"),
        ({"b": np.ones((3, 4))}, r"'b' is int64.* but float64"),
        ({"step": 2}, "'step' is 2 on rank 1, but 1"),
        ({"a": {"b": 1}}, "'a' has another structure"),
    ],
)
def test_a_version_on_which_the_ranks_disagree_never_appears(client, policy, other, message):
    assert policy.publish(1, model(1), rank=0, world_size=2, attempt="a")
    with pytest.raises(shuffled.ConflictError, match=message):
        policy.publish(1, other, rank=1, world_size=2, attempt="a")
    assert policy.versions() == []
    eventually(lambda: not copies(client))


def test_a_new_attempt_discards_what_is_unfinished_and_fences_the_earlier_ones(policy):
    with pytest.raises(ValueError, match="pass attempt"):
        policy.publish(1, model(1), world_size=2)
    for _ in range(2):
        assert policy.publish(1, {"old": np.ones(1)}, rank=0, world_size=2, attempt="a")
    with pytest.raises(shuffled.ConflictError, match="rank 0 has sent other values"):
        policy.publish(1, {"old": np.zeros(1)}, rank=0, world_size=2, attempt="a")
    assert policy.publish(1, {"new": 1}, rank=1, world_size=2, attempt="b")
    with pytest.raises(shuffled.ConflictError, match="attempt 'a' may no longer publish"):
        policy.publish(1, {}, rank=1, world_size=2, attempt="a")
    assert policy.publish(1, {"third": 1}, rank=0, world_size=3, attempt="b")
    assert policy.versions() == []
    assert policy.publish(1, {"new": 1}, rank=0, world_size=2, attempt="b")
    assert policy.load() == (1, {"new": 1})


@pytest.mark.parametrize("size", [1000, 5000])
def test_a_lone_publisher_needs_no_attempt_to_restart(client, policy, set_limits, size):
    set_limits(PIECE_BYTES=4096)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RankState, "manifest", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            policy.publish(1, model(7))
    assert policy.publish(1, model(1, size))
    assert_same(policy.load(), (1, model(1, size)))


def test_a_rank_that_publishes_alone_for_ever_takes_bounded_room(client, policy):
    for step in range(25):
        policy.publish(step, model(step), world_size=2, attempt="a")
    eventually(lambda: copies(client) == 2 * 16)


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"aa": np.zeros(3)}, "nearest name is 'a'"),
        ({"step": np.zeros(())}, "the tensor 'step'"),
        ({"a": np.zeros(999, np.float32)}, r"float32\[999\] in into"),
        ({"a": np.zeros(1000)}, "pass cast=True"),
        ({"a": np.zeros(1000, np.int32)}, "int32"),
    ],
)
def test_an_into_that_does_not_fit_is_refused_before_anything_changes(policy, odd, message):
    policy.publish(1, model(1))
    into = {"b": np.zeros((3, 4), np.int64), **odd}
    with pytest.raises(shuffled.SchemaError, match=message):
        policy.load(into, cast="cast" not in message)
    assert not into["b"].any()


def test_cast_converts_between_floats(policy):
    policy.publish(1, model(1))
    policy.load(into := {"a": np.zeros(1000, ">f2")}, cast=True)
    assert_same(into["a"], model(1)["a"])


def test_a_load_that_has_failed_writes_no_more(policy, monkeypatch):
    has_begun, has_ended = threading.Event(), threading.Event()

    def write(shard, *_):
        if shard.shape == (3, 4):
            has_begun.wait(30)
            raise MemoryError
        has_begun.set()
        time.sleep(0.1)
        has_ended.set()

    policy.publish(1, model(1))
    monkeypatch.setattr(TensorSlice, "write", write)
    monkeypatch.setattr("shuffled.client.weights.reader.SETTLE_S", 30)
    with pytest.raises(MemoryError, match="into is now incomplete"):
        policy.load({"a": np.zeros(1000), "b": np.zeros((4, 3), np.int64).T}, cast=True)
    assert has_ended.is_set()


@pytest.fixture
def pause(monkeypatch):
    """Holds a load up once it has found its version."""
    has_begun, may_go_on, copy = threading.Event(), threading.Event(), VersionReader.copy

    async def later(self, copies):
        has_begun.set()
        await shuffled.base.tasks.in_thread(may_go_on.wait, 30)
        await copy(self, copies)

    monkeypatch.setattr(VersionReader, "copy", later)
    return has_begun, may_go_on


def test_a_load_that_has_begun_finishes_whatever_is_published(client, pause):
    policy = client.weights("policy", keep=1)
    policy.publish(1, model(1))
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(policy.load)
        assert pause[0].wait(30)
        for step in (2, 3):
            policy.publish(step, model(step))
        assert policy.versions() == [3]
        pause[1].set()
        assert_same(loading.result(), (1, model(1)))
    eventually(lambda: copies(client) == 2)


def test_a_load_whose_hold_has_ended_takes_a_newer_version(client, pause, monkeypatch):
    """As when its connection to the registry is cut."""
    (policy := client.weights("policy", keep=1)).publish(1, model(1))
    with ThreadPoolExecutor() as pool, monkeypatch.context() as patch:
        patch.setattr(Session, "keep", lambda session, hold, _: session.unhold(hold))
        loading = pool.submit(policy.load, model(0))
        assert pause[0].wait(30)
        policy.publish(2, model(2))
        eventually(lambda: copies(client) == 2)
        pause[1].set()
        assert_same(loading.result(), (2, model(2)))


def test_a_load_that_fails_half_way_says_that_into_is_incomplete(new_cluster, pause):
    cluster, client = new_cluster(1, lease=1)
    (policy := client.weights("policy")).publish(1, model(1))
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(policy.load, model(0))
        assert pause[0].wait(30)
        cluster.nodes[0].kill()
        pause[1].set()
        with pytest.raises(shuffled.DataLostError, match="into is now incomplete"):
            loading.result()
    assert policy.versions() == []
    with pytest.raises(shuffled.DataLostError, match="version 1 of weights 'policy' is lost"):
        policy.load()


def test_with_replicas_a_series_outlives_a_node_and_the_registry(daemons):
    registry = daemons.start("--registry-only", "--lease", 2)
    nodes = [daemons.start("--join", registry.address) for _ in range(3)]
    reader = daemons.connect(registry).weights("policy")
    policy = daemons.connect(registry).weights("policy", replicas=2, keep=1)
    for step in (1, 2):
        policy.publish(step, model(step), rank=0, world_size=2, attempt="a")
    policy.publish(1, {}, rank=1, world_size=2, attempt="a")
    nodes[0].kill()
    registry.restart()
    assert_same(reader.load(), (1, model(1)))
    assert policy.publish(2, {}, rank=1, world_size=2, attempt="a")
    assert_same((reader.versions(), reader.load()), ([2], (2, model(2))))


def test_a_series_takes_one_name(client):
    client.weights("policy", keep=3).publish(1, model(1))
    assert client.list() == ["policy"]
    for call in (lambda: client.weights("policy", keep=2), lambda: client.dataset("policy")):
        with pytest.raises(shuffled.ConflictError, match="weights 'policy' exists"):
            call()
    with pytest.raises(shuffled.ConflictError):
        client.put("policy", 1, overwrite=True)
    with pytest.raises(shuffled.ConflictError, match="name of a series of weights"):
        client.get("policy")
    client.put("block", 1)
    with pytest.raises(shuffled.ConflictError, match=r"a series of w.*client.delete\('block'\)"):
        client.weights("block")


def test_half_a_tensor_is_neither_published_alone_nor_loaded(client, policy, monkeypatch):
    of, half = TensorSlice.of, np.ones(2)
    shard = dataclasses.replace(of(half, ""), shape=(4,))
    monkeypatch.setattr(TensorSlice, "of", lambda v, name: shard if v is half else of(v, name))
    with pytest.raises(shuffled.ConflictError, match="world_size is 1.*'w'"):
        policy.publish(1, {"w": half})
    assert (policy.versions(), copies(client)) == ([], 0)
    unchecked = RankState({"w": half}, is_alone=False, has_all_ranks=False)
    monkeypatch.setattr("shuffled.client.weights.publishing.RankState", lambda *_, **__: unchecked)
    policy.publish(1, {})
    for into in (None, {"w": np.zeros(4)}):
        with pytest.raises(shuffled.CorruptionError, match=r"lacks the elements \[2:4\] of 'w'"):
            policy.load(into)


def test_an_into_that_would_leave_tensors_unfilled_by_mistake_is_refused(policy):
    weights, optimizer = {"w": np.ones(2)}, {"state": {0: {"mean": np.ones(2)}}, "lr": 0.1}
    policy.publish(1, {"model": weights, "o": optimizer, "step": 1})
    for odd in (weights.copy, types.SimpleNamespace(state_dict=weights.copy)):
        with pytest.raises(TypeError, match="'model' in into.*state_dict"):
            policy.load({"model": odd})
    fresh = {"model": weights, "o": {"state": {}, "lr": 0.1}}
    for into in ({}, {"modle": {}}, {"modle": 1}, {"model": None}, {"model": {"w": [0]}}, fresh):
        with pytest.raises(shuffled.SchemaError, match="into has"):
            policy.load(into)
    _, found = policy.load({"step": 0})
    assert found == policy.load(found)[1] == {"o": {"lr": 0.1}, "step": 1}


def test_messages_name_the_argument_that_matters(policy):
    with pytest.raises(ValueError, match="below world_size, which is 1"):
        policy.publish(1, {}, rank=1)
    with pytest.raises(shuffled.DeadlineError, match="a version above 3 is wanted, but no version"):
        policy.load(after=3, timeout=0.05)
