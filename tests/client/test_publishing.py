"""What `publish` takes beside a dict, and its `dtype`, with NumPy's arrays."""

import asyncio
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import shuffled
from shuffled.base.units import MIB
from shuffled.client.weights.narrowing import Narrowing
from shuffled.client.weights.rank_state import RankState, StreamedState
from tests.support import TOKEN, eventually, status

FORMS = pytest.mark.parametrize(
    "form", [dict, lambda state: iter(state.items())], ids=["dict", "pairs"]
)


@pytest.fixture
def policy(client, set_limits):
    set_limits(PIECE_BYTES=4096, _SLAB_BYTES=1000, _SMALL_BYTES=500)
    return client.weights("policy")


def random_state(seed):
    rng, state = np.random.default_rng(seed), {}
    for number in range(rng.integers(30)):
        shape = rng.choice([0, 1, 2, 7, 16, 16], rng.integers(4))
        array = (100 * rng.random(shape) * np.ones(())).astype(
            rng.choice(["f4", ">f8", "f2", "u1"])
        )
        array = np.asarray(array).T if rng.random() < 0.3 else np.asarray(array)
        state[f"t{number}"] = [array, {"in": [array.copy(), None]}, number][
            rng.choice([0, 0, 1, 2])
        ]
    return state


@pytest.mark.parametrize("piece_bytes", [48, 1024, 1 << 20])
@pytest.mark.parametrize("dtype", [None, np.float16])
def test_pairs_are_laid_out_as_the_dict_of_them_is(set_limits, piece_bytes, dtype):
    """So the difference between two versions is small, whichever way each was published."""
    set_limits(PIECE_BYTES=piece_bytes, _SLAB_BYTES=300, _SMALL_BYTES=500)
    options = {"is_alone": False, "has_all_ranks": False, "casts": dtype and Narrowing(dtype)}
    for seed in range(20):
        state = random_state(seed)
        whole, streamed = RankState(state, **options), StreamedState(state.items(), **options)
        for number in range(whole.pieces):
            assert b"".join(whole.piece(number)) == streamed.next_piece().tobytes()
        assert (streamed.next_piece(), streamed.manifest()) == (None, whole.manifest())


def test_an_iterator_runs_on_the_callers_thread_and_may_reuse_its_buffer(policy):
    threads, buffer = set(), np.empty(700)

    def pairs():
        for number in range(9):
            threads.add(threading.current_thread())
            buffer[:] = number // 2
            yield f"layer {number}", buffer
        yield "step", 3

    assert policy.publish(1, pairs())
    expected = {f"layer {n}": np.full(700, n // 2, float) for n in range(9)} | {"step": 3}
    np.testing.assert_equal(policy.load(), (1, expected))
    assert threads == {threading.current_thread()}


def test_an_async_iterator_is_published_too(daemons):
    async def pairs():
        for name in "ab":
            await asyncio.sleep(0)
            yield name, np.ones(3)

    async def publish(address):
        async with await shuffled.aio.connect(address, token=TOKEN) as client:
            await (policy := await client.weights("policy")).publish(1, pairs(), dtype="float16")
            return (await policy.load())[1]

    state = asyncio.run(publish(daemons.start().address))
    assert {name: (each.dtype, each.sum()) for name, each in state.items()} == dict.fromkeys(
        "ab", ("f2", 3)
    )


def test_an_iterator_and_a_cast_take_bounded_memory(client, set_limits):
    set_limits(PIECE_BYTES=MIB, _SLAB_BYTES=MIB // 4)
    policy, earlier, large = client.weights("policy"), [], np.ones(8 * MIB, np.float32)

    def fresh():
        assert not any(each() is not None for each in earlier)
        earlier.append(weakref.ref(array := np.ones(100_001)))
        return array

    tracemalloc.start()
    try:
        policy.publish(1, ((str(number), fresh()) for number in range(25)))
        policy.publish(2, {"w": large}, dtype=np.float16)
        assert tracemalloc.get_traced_memory()[1] < 8 * MIB
    finally:
        tracemalloc.stop()


@FORMS
@pytest.mark.parametrize("size", [0, 512, 1024, 1025, 2048])
def test_a_version_of_another_size_is_not_the_same_again(policy, form, size):
    assert policy.publish(1, form({"w": np.ones(1024)}))
    if size == 1024:
        assert not policy.publish(1, form({"w": np.ones(size)}))
    else:
        with pytest.raises(shuffled.ConflictError, match="other values for version 1"):
            policy.publish(1, form({"w": np.ones(size)}))
    np.testing.assert_equal(policy.load(), (1, {"w": np.ones(1024)}))


def test_an_iterator_that_fails_leaves_nothing_and_its_rank_may_try_again(client, policy):
    def pairs():
        yield "w", np.zeros(5000)
        raise OSError("the gather has failed")

    ranks = {"world_size": 2, "attempt": "a"}
    policy.publish(1, {"step": 1}, rank=0, **ranks)
    with pytest.raises(OSError, match="the gather has failed"):
        policy.publish(1, pairs(), rank=1, **ranks)
    eventually(lambda: sum(node.usage.copies for node in status(client)) == 2)
    assert policy.publish(1, [("w", np.ones(900))], rank=1, **ranks)
    np.testing.assert_equal(policy.load(), (1, {"step": 1, "w": np.ones(900)}))


def test_ranks_that_stream_different_values_for_a_name_are_refused(policy):
    policy.publish(1, [("w", np.zeros(900))], rank=0, world_size=2, attempt="a")
    with pytest.raises(shuffled.ConflictError, match="different values for 'w'"):
        policy.publish(1, [("w", np.ones(900))], rank=1, world_size=2, attempt="a")


@pytest.mark.parametrize(
    ("state", "dtype", "error", "message"),
    [
        (np.ones((2, 2)), None, TypeError, "a dict, a module, or an iterator"),
        (None, None, TypeError, "not NoneType"),
        ([np.ones(2)], None, TypeError, "pairs of a name and a tensor"),
        ([("w", 1), ("w", 2)], None, ValueError, "'w' twice"),
        ({}, np.int8, ValueError, "must be one of bfloat16, .*not int8"),
        ({}, 16, TypeError, "must be a dtype"),
        ({"w": np.ones(2)}, lambda _, array: array, TypeError, "the dtype for 'w' must be"),
    ],
)
def test_a_mistaken_call_does_not_end_the_running_attempt(policy, state, dtype, error, message):
    policy.publish(1, {}, attempt="running")
    with pytest.raises(error, match=message):
        policy.publish(2, state, dtype=dtype)
    assert policy.publish(2, {}, attempt="running")


@FORMS
def test_dtype_casts_only_float32_and_float64(policy, form):
    grid = np.random.default_rng(0).random((50, 70))
    state = {"f8": grid.T, "f4": grid.astype(">f4"), "scalar": np.array(0.1), "none": grid[:0]}
    others = {"int": np.arange(3), "complex": grid * 1j, "lr": np.float64(0.1)}
    policy.publish(1, form(state | others), dtype=np.float16)
    found = policy.load()[1]
    for name, expected in (
        {name: each.astype("f2") for name, each in state.items()} | others
    ).items():
        np.testing.assert_array_equal(found[name], expected, strict=True)


def test_small_tensors_that_are_cast_together_keep_their_values_and_names(policy, set_limits):
    set_limits(PIECE_BYTES=1001)
    state = {f"w{n}": np.arange(n * 7, dtype="f8" if n % 9 else "f4") / 3 for n in range(40)}
    policy.publish(1, state, dtype=np.float16)
    np.testing.assert_equal(policy.load()[1], {k: each.astype("f2") for k, each in state.items()})
    state["w23"][-1] = 1e9
    with pytest.raises(shuffled.SchemaError, match="'w23' has the value 1e"):
        policy.publish(2, state, dtype=np.float16)


def test_dtype_may_be_a_function_and_ties_stay_where_it_agrees(policy):
    tied, seen = np.full(9, 0.1), []

    def choose(name, array):
        seen.append((name, array is tied))
        return None if "norm" in name else "float32"

    state = {"model": {"a": tied, "b": tied, "norm": tied}, "half": np.ones(2, "f2")}
    policy.publish(1, state, dtype=choose)
    found = policy.load()[1]["model"]
    assert found["a"] is found["b"]
    assert (found["a"].dtype, found["norm"].tolist()) == ("f4", tied.tolist())
    assert seen == [("model.a", True), ("model.b", True), ("model.norm", True)]


@FORMS
@pytest.mark.parametrize(("dtype", "beyond"), [("f2", 65520.0), ("f2", -1e5), ("f4", 1e39)])
def test_no_finite_value_becomes_infinite(policy, form, dtype, beyond):
    values = np.ones(9000)
    values[-5:] = np.inf, -np.inf, np.nan, 65519, beyond
    with pytest.raises(
        shuffled.SchemaError, match=f"'w' has the value {beyond:g}".replace("+", ".")
    ):
        policy.publish(1, form({"w": values}), dtype=np.dtype(dtype), attempt="a")
    assert policy.publish(1, form({"w": values[1:-1]}), dtype=np.dtype(dtype), attempt="a")
    np.testing.assert_equal(policy.load()[1]["w"], values[1:-1].astype(dtype))
