"""Publishing torch's modules and iterators of tensors, and casting them on the way."""

from pathlib import Path

import numpy as np
import pytest

import shuffled
from tests.engines.torch.test_weights import DEVICES, torchrun

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def policy(client, set_limits):
    set_limits(PIECE_BYTES=4096, _SLAB_BYTES=1000)
    return client.weights("policy")


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True, check_device=False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", [dict, dict.items])
def test_dtype_gives_what_torch_gives(policy, device, form):
    grid = torch.randn(50, 70, device=device)
    wide = {"turned": grid.T, "parameter": torch.nn.Parameter(grid), "double": grid.double()}
    wide["odd"] = torch.tensor([torch.inf, -torch.inf, torch.nan, 3e38, 1e-45], device=device)
    others = {"half": grid.half(), "steps": torch.tensor(3, device=device)}
    array = np.linspace(0, 1, 9, dtype=">f4")
    policy.publish(1, form(wide | others | {"array": array}), dtype=torch.bfloat16)
    wide["array"] = torch.from_numpy(array.astype("f4"))
    assert_same(policy.load()[1], {name: each.bfloat16() for name, each in wide.items()} | others)


@pytest.mark.parametrize(("dtype", "beyond"), [("float16", -1e5), ("bfloat16", 3.4e38)])
def test_a_value_beyond_the_range_of_dtype_is_refused(policy, dtype, beyond):
    with pytest.raises(shuffled.SchemaError, match=f"'w' has the value .* infinite in {dtype}"):
        policy.publish(1, {"w": torch.tensor([1, beyond])}, dtype=getattr(torch, dtype))
    assert policy.versions() == []


@pytest.mark.parametrize("form", [dict, dict.items])
def test_a_state_with_float8_needs_a_function_that_spares_its_scales(policy, form):
    state = {"scale": torch.full((2000,), 1.001), "norm": torch.full((2,), 1.001)}
    state["w"] = torch.ones(2).to(torch.float8_e4m3fn)
    with pytest.raises(ValueError, match="'w' is float8_e4m3fn.* a function"):
        policy.publish(1, form(state), dtype=torch.bfloat16)
    with pytest.raises(ValueError, match="needs scales"):
        policy.publish(1, form(state), dtype=lambda *_: torch.float8_e4m3fn)
    policy.publish(
        1, form(state), dtype=lambda name, _: None if name == "scale" else torch.bfloat16
    )
    assert_same(policy.load()[1], state | {"norm": state["norm"].bfloat16()})


def test_a_module_may_lie_within_the_state(policy):
    model = torch.nn.Linear(3, 4)
    policy.publish(1, {"step": 1, "model": model, "last": torch.ones(2)})
    assert_same(policy.load()[1], {"step": 1, "model": model.state_dict(), "last": torch.ones(2)})


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_a_tensor_whose_storage_was_freed_is_refused(policy, dtype):
    (offloaded := torch.ones(9)).untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="'w' is a tensor whose storage was freed"):
        policy.publish(1, {"w": offloaded}, dtype=dtype)


def test_wrapped_sharded_and_gathered_models_give_the_same_version():
    assert torchrun(2, Path(__file__).with_name("publishing_ranks.py")).returncode == 0
