"""What `load` does with `into`, with NumPy's arrays. The tests of torch have those with modules."""

import numpy as np
import pytest

import shuffled
from shuffled.client.weights import manifests
from shuffled.transfer.download import Downloader


@pytest.fixture
def policy(client):
    return client.weights("policy")


def test_without_strict_what_the_version_lacks_stays_and_is_left_out(policy):
    policy.publish(1, {"model": {"a": np.ones(2)}, "step": 1})
    into = {"model": {"a": np.zeros(2), "b": np.zeros(2)}, "more": {"c": np.zeros(2)}, "none": {}}
    with pytest.raises(shuffled.SchemaError, match=r"'model'\['b'\].*strict=False"):
        policy.load({"model": into["model"]})
    np.testing.assert_equal(
        policy.load(into, strict=False), (1, {"model": {"a": np.ones(2)}, "step": 1})
    )
    assert [into["model"][name].tolist() for name in "ab"] == [[1, 1], [0, 0]]
    for odd in ({"model": {"a": np.zeros(3)}}, {"model": {}}, {"step": np.zeros(())}):
        with pytest.raises(shuffled.SchemaError):
            policy.load(odd, strict=False)


@pytest.mark.parametrize(
    ("source", "target", "largest", "too_large"),
    [("f4", "f2", 65519, 65520), (">f8", "f2", 65519, 1e5), ("f8", ">f4", 3.4e38, 3.5e38)],
)
def test_a_cast_that_would_make_a_value_infinite_changes_nothing(
    policy, set_limits, source, target, largest, too_large
):
    set_limits(SLAB_BYTES=64)
    fitting = np.array([np.nan, np.inf, -np.inf, largest, -largest, 1e-30] * 9, source)
    into = {"a": np.zeros(54, target), "b": np.zeros(54, target)}
    for version, sign in enumerate((1, -1)):
        (large := fitting.copy())[-1] = sign * too_large
        policy.publish(version, {"a": fitting, "b": large})
        with pytest.raises(shuffled.SchemaError, match=r"'b' has the value .* infinite.* in into$"):
            policy.load(into, cast=True)
        assert not any(each.any() for each in into.values())
    policy.load({"a": into["a"]}, cast=True)
    np.testing.assert_equal(into["a"], fitting.astype(target))


def test_names_that_into_ties_must_have_equal_tensors(policy, set_limits):
    set_limits(SLAB_BYTES=64)
    (last := np.ones(99))[-1] = 2
    state = {"a": np.ones(99), "equal": np.ones(99), "last": last, "narrow": np.ones(99, "f4")}
    policy.publish(1, state)
    tied = np.zeros(99)
    for other in ("last", "narrow"):
        with pytest.raises(shuffled.SchemaError, match=f"ties 'a' to '{other}'.*out$"):
            policy.load({"a": tied, "equal": tied, other: tied[:]}, cast=True)
        assert not tied.any()
    _, found = policy.load({"a": tied, "equal": tied})
    assert found["a"] is found["equal"] is tied
    assert (tied == 1).all()


def test_views_that_share_elements_in_any_other_way_must_agree_too(policy):
    grid = np.arange(16.0).reshape(4, 4)

    def views(whole):
        return {"whole": whole, "turned": whole.T, "left": whole[:, :2], "back": whole[::-1, 3]}

    policy.publish(1, {name: view.copy() for name, view in views(grid).items()})
    policy.load(into := views(np.zeros((4, 4))))
    np.testing.assert_equal(into, views(grid))
    for version, name in enumerate(["turned", "left", "back"], 2):
        policy.publish(version, views(grid) | {name: views(-grid)[name]})
        with pytest.raises(shuffled.SchemaError, match=f"'{name}'.*incomplete"):
            policy.load({key: into[key] for key in ("whole", name)})


@pytest.mark.parametrize("shared_memory", ["0", "1"])
def test_many_small_tensors_take_few_fetches_and_touch_nothing_between_them(
    cluster, namespace, monkeypatch, set_limits, shared_memory
):
    monkeypatch.setenv("SHUFFLED_SHARED_MEMORY", shared_memory)
    set_limits(PIECE_BYTES=50_000)
    rng, fetches, fetch = np.random.default_rng(0), [], Downloader.fetch
    state = {number: rng.random(rng.integers(0, 30), np.float32) for number in range(1000)}
    memory = np.full((1000, 64), -1, np.float32)
    rows = rng.permutation(1000)
    into = {n: memory[rows[n], 1 :: 1 + n % 2][: len(each)] for n, each in state.items()}
    with cluster.connect(namespace=namespace) as client:
        (policy := client.weights("policy")).publish(1, state)
        monkeypatch.setattr(Downloader, "fetch", lambda *given: fetches.append(1) or fetch(*given))
        np.testing.assert_equal([policy.load(into)[1], policy.load()[1]], [state, state])
        policy.release()
    assert (memory >= 0).sum() == sum(map(len, state.values()))
    assert len(fetches) <= 12


def test_loading_one_tensor_decodes_the_list_of_one_rank_only(policy, monkeypatch):
    state = {f"layer{number}": np.full(2, number) for number in range(50)}
    for rank in range(8):
        policy.publish(1, state, rank=rank, world_size=8, attempt="a")
    decoded, decode = [], manifests._decode_entry
    monkeypatch.setattr(manifests, "_decode_entry", lambda raw: decoded.append(1) or decode(raw))
    assert policy.load({"layer7": np.zeros(2, int)})[1]["layer7"].tolist() == [7, 7]
    assert len(decoded) < 50 + 8


def test_ranks_that_have_their_tensors_under_different_keys_of_one_tree_disagree(policy):
    policy.publish(1, {"a": np.ones(1), "b": None}, rank=0, world_size=2, attempt="a")
    with pytest.raises(shuffled.ConflictError, match="'a' has another structure on rank 1"):
        policy.publish(1, {"a": None, "b": np.ones(1)}, rank=1, world_size=2, attempt="a")


@pytest.mark.parametrize(("published", "wanted"), [("f8", "f2"), ("f2", ">f8")])
@pytest.mark.parametrize("step", [1, 2])
def test_small_tensors_that_are_cast_together_fill_only_their_own_elements(
    policy, published, wanted, step
):
    state = {n: (np.arange(n * 7) / 3).astype(published) for n in range(40)}
    policy.publish(1, state)
    padded = {n: np.full(n * 7 * step + 2, -1, wanted) for n in state}
    policy.load({n: each[1:-1:step] for n, each in padded.items()}, cast=True)
    for n, each in padded.items():
        np.testing.assert_equal(each[1:-1:step], state[n].astype(wanted))
        assert (each == -1).sum() == len(each) - n * 7
