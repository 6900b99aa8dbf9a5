"""Loading weights into modules, and handing them to the loaders of safetensors and transformers."""

import types

import numpy as np
import pytest

import shuffled
from shuffled.client.weights import loading, slices

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def policy(client):
    return client.weights("policy")


def new_model(seed, *, is_tied=False):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 5, bias=False))
    model(torch.arange(5))
    if is_tied:
        model[2].weight = model[0].weight
    return model


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_module_is_filled_in_place_also_in_a_dict_or_a_wrapper(policy):
    expected = new_model(0).state_dict()
    policy.publish(1, expected)
    model = new_model(1)
    model.register_buffer("sparse", torch.ones(2).to_sparse(), persistent=False)
    address = model[0].weight.data_ptr()
    assert_same(policy.load(nn.DataParallel(model)), (1, expected))
    assert_same(model.state_dict(), expected)
    assert model[0].weight.data_ptr() == address
    policy.publish(2, {"model": expected, "step": 2})
    model = new_model(1)
    assert policy.load({"model": model})[1]["step"] == 2
    assert_same(model.state_dict(), expected)
    with pytest.raises(shuffled.SchemaError, match=r"nearest name is 'model'\['0.weight'\]$"):
        policy.load(model, strict=False)
    with pytest.raises(TypeError, match="must be a module"):
        policy.load(types.SimpleNamespace(state_dict=model.state_dict))


class Counting(nn.Linear):
    count = 0

    def get_extra_state(self):
        return {"count": self.count}

    def set_extra_state(self, state):
        self.count = state["count"]


def test_a_module_also_gets_its_extra_state_and_what_its_hooks_have_copied(policy):
    (source := Counting(2, 2)).count = 7
    policy.publish(1, source.state_dict())
    policy.load(counting := Counting(2, 2))
    assert (counting.count, counting.weight.tolist()) == (7, source.weight.tolist())
    copying = nn.Linear(2, 2)
    copying._register_state_dict_hook(lambda _, state, *__: {n: state[n].clone() for n in state})
    policy.load(copying)
    assert copying.weight.tolist() == source.weight.tolist()


def test_a_model_that_ties_its_head_refuses_one_that_differs(policy):
    policy.publish(1, new_model(0).state_dict())
    with pytest.raises(shuffled.SchemaError, match="ties '0.weight' to '2.weight'"):
        policy.load(model := new_model(1, is_tied=True))
    assert_same(model.state_dict(), new_model(1, is_tied=True).state_dict())
    expected = new_model(0, is_tied=True).state_dict()
    policy.publish(2, {name: each.clone() for name, each in expected.items()})
    policy.load(model)
    assert_same(model.state_dict(), expected)


@pytest.mark.parametrize("cast", [False, True])
def test_float8_is_never_cast_and_no_error_advises_it(policy, cast):
    types = [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16]
    policy.publish(1, {str(each): torch.ones(2).to(each) for each in types})
    for source in types:
        for target in types:
            into = {str(source): torch.zeros(2).to(target)}
            if source == target:
                assert policy.load(into, cast=cast)[1][str(source)].float().tolist() == [1, 1]
            else:
                with pytest.raises(shuffled.SchemaError, match="scales") as refusal:
                    policy.load(into, cast=cast)
                assert "cast=True" not in str(refusal.value)


def test_a_cast_is_refused_exactly_where_torch_would_make_a_value_infinite(policy):
    types = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    edges = [65504, 65519.999, 65520, 1e5, 3.39e38, (2 - 2**-8) * 2.0**127, 3.4e38, 1e39]
    values = torch.tensor(edges, dtype=torch.float64)[:, None]
    state = {f"{kind} {at}": -each.to(kind) for kind in types for at, each in enumerate(values)}
    policy.publish(1, state)
    for name, value in state.items():
        for kind in types:
            into = {name: torch.zeros(1, dtype=kind)}
            if value.isfinite() and value.to(kind).isinf():
                with pytest.raises(shuffled.SchemaError, match="infinite"):
                    policy.load(into, cast=True)
            else:
                assert_same(policy.load(into, cast=True)[1][name], value.to(kind))
    with pytest.raises(shuffled.SchemaError, match="infinite"):
        policy.load({"torch.bfloat16 3": np.zeros(1, np.float16)}, cast=True)


def test_a_tensor_whose_storage_is_freed_is_refused_and_a_loaded_one_can_be_freed(policy):
    policy.publish(1, {"w": torch.ones(1000)})
    policy.load(into := {"w": torch.zeros(1000)})
    into["w"].untyped_storage().resize_(0)
    try:
        with pytest.raises(TypeError, match="'w' in into.*freed"):
            policy.load(into)
    finally:
        into["w"].untyped_storage().resize_(4000)  # Printing it would crash.


def test_a_torch_that_misplaces_such_shards_is_refused(monkeypatch):
    placement = types.SimpleNamespace(dim=0, is_partial=bool, is_replicate=bool)
    mesh = types.SimpleNamespace(shape=(2, 2))
    stand_in = types.SimpleNamespace(placements=[placement] * 2, device_mesh=mesh, ndim=1)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.4.1+cu121"))
    with pytest.raises(TypeError, match="sharded twice, which needs a later PyTorch"):
        slices._sharding_orders(stand_in, "it")


def test_only_bare_dtensors_need_the_private_records_of_fsdp(policy, monkeypatch):
    states = pytest.importorskip("torch.distributed._composable_state")
    monkeypatch.delattr(states, "_module_state_mapping")
    policy.publish(1, new_model(0))
    policy.load(model := new_model(1))
    assert_same(model.state_dict(), new_model(0).state_dict())
    (state := model.state_dict())["0.weight"].placements = ()
    with pytest.raises(TypeError, match="pass the module itself"):
        policy.load(state)


@pytest.mark.parametrize(("data", "tensor", "rows"), [(4, 2, 50257), (3, 4, 41), (4, 4, 5)])
def test_fsdp_cuts_the_uneven_shards_that_tensor_parallelism_has_made(data, tensor, rows):
    """torch's own boxes are wrong for the first case, which would take eight processes."""
    placements = pytest.importorskip("torch.distributed.tensor.placement_types")
    strided = [placements._StridedShard(0, split_factor=tensor), placements.Shard(0)]
    mesh = types.SimpleNamespace(shape=(data, tensor))
    stand_in = types.SimpleNamespace(placements=strided, device_mesh=mesh, ndim=1)
    orders, whole = slices._sharding_orders(stand_in, "it"), torch.arange(rows)
    for column, shard in enumerate(whole.chunk(tensor)):
        for row, local in enumerate(shard.chunk(data)):
            box = slices._local_box((rows,), orders, mesh.shape, (row, column))
            assert whole[box.start[0] : box.stop[0]].equal(local)


def test_the_device_that_is_waited_for_is_the_tensors_own(monkeypatch):
    calls, devices = [], [torch.device("xpu:3"), torch.device("cuda:1"), torch.device("mps:0")]
    monkeypatch.setattr(torch.xpu, "synchronize", lambda device=None: calls.append(device))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device=None: calls.append(device))
    monkeypatch.setattr(torch.mps, "synchronize", lambda: calls.append(devices[2]))
    stand_ins = [types.SimpleNamespace(device=device) for device in devices * 2]
    slices.wait_for_devices(types.SimpleNamespace(is_on_device=True, local=s) for s in stand_ins)
    assert sorted(calls, key=devices.index) == devices


def test_a_load_waits_for_devices_before_its_first_copy_and_after_its_last(policy, monkeypatch):
    policy.publish(1, {"w": torch.ones(3, 2)})
    into, seen = {"w": torch.zeros(2, 3).T}, []
    monkeypatch.setattr(
        loading, "wait_for_devices", lambda targets: seen.extend(t.local.sum() for t in targets)
    )
    policy.load(into)
    assert seen == [0, 6]


def test_safetensors_reads_every_type_that_save_writes(policy, tmp_path):
    safetensors = pytest.importorskip("safetensors", "0.7")
    names = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32"
    names += " float64 complex64 float8_e4m3fn float8_e5m2 float8_e8m0fnu float4_e2m1fn_x2"
    data = (torch.arange(24, dtype=torch.uint8) % 2).reshape(3, 8)
    state = {n: data.clone().view(getattr(torch, n)) for n in names.split() if hasattr(torch, n)}
    policy.publish(5, state)
    policy.save(tmp_path)
    with safetensors.safe_open(tmp_path / "model.safetensors", "pt") as file:
        assert file.metadata() == {"writer": "shuffled", "format": "pt", "version": "5"}
        for name, tensor in policy.tensors():
            for found in (tensor, file.get_tensor(name)):
                assert (found.dtype, found.shape) == (state[name].dtype, state[name].shape)
                assert found.view(torch.uint8).equal(data)


@pytest.mark.parametrize(
    ("is_tied", "file_bytes", "old_bytes"),
    [(True, 2**20, 1000), (False, 1000, 2**20), (True, 1000, 1000)],
)
def test_transformers_loads_a_folder_that_had_other_weights(
    policy, tmp_path, set_limits, is_tied, file_bytes, old_bytes
):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=is_tied)
    old, new = (transformers.LlamaForCausalLM(config).bfloat16() for _ in range(2))
    old.save_pretrained(tmp_path, max_shard_size=old_bytes)
    set_limits(MAX_FILE_BYTES=file_bytes)
    policy.publish(1, new.state_dict())
    policy.save(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, output_loading_info=True, local_files_only=True
    )
    assert not any(report.values())
    assert_same(loaded.state_dict(), new.state_dict())
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == is_tied
    policy.load(old)
    assert_same(old.state_dict(), new.state_dict())
