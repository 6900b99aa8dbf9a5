import numpy as np
import pytest

import shuffled
from tests.support import python

torch = pytest.importorskip("torch")

DTYPES = [torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.bool, torch.complex64]
DTYPES += [torch.uint8, torch.uint32, torch.int64]


def assert_same(got, expected):
    assert (type(got), got.dtype, got.shape) == (torch.Tensor, expected.dtype, expected.shape)
    as_bytes = [
        t.detach().resolve_conj().reshape(-1).clone().view(torch.uint8) for t in (got, expected)
    ]
    assert torch.equal(*as_bytes)


def test_the_memory_of_a_tensor_is_not_recycled_while_a_view_of_it_lives(client):
    client.put("ones", torch.ones(1 << 20))
    client.put("zeros", torch.zeros(1 << 20))
    view = client.get("ones")[5:].view(torch.int32)
    assert not any(client.get("zeros").any() for _ in range(3))
    assert view.view(torch.float32).all()


def test_importing_shuffled_imports_neither_torch_nor_pyarrow():
    program = "import shuffled, sys; print({'torch', 'pyarrow'} & sys.modules.keys())"
    assert python(program) == "set()"


def test_tensors_of_any_type_and_layout_come_back_with_the_same_bits(client):
    plain = torch.arange(24.0).reshape(2, 3, 4)
    value = {str(dtype): plain.to(dtype) for dtype in DTYPES}
    value |= {
        0: torch.tensor(7),
        1: torch.tensor(1.5, dtype=torch.bfloat16),
        "permuted": plain.bfloat16().permute(2, 0, 1),
        "strided": plain[:, ::2, 1:],
        "expanded": plain[0, 0].expand(5, 4),
        "empty": torch.empty(0, 3, dtype=torch.bfloat16),
        "conjugate": (plain * 1j).conj(),
        "parameter": torch.nn.Parameter(plain + 1),
    }
    client.put("v", value)
    got = client.get("v")
    assert list(got) == list(value)
    for key, expected in value.items():
        assert_same(got[key], expected)
    assert got["permuted"].stride() == value["permuted"].stride()
    got["expanded"][0] += 1
    assert got["expanded"][:2, 0].tolist() == [1, 0]


def test_tied_weights_travel_once_and_stay_tied(client):
    weight = torch.randn(500, 500)
    client.put("v", {"embedding": weight, "head": weight.detach(), "decoder": weight.T})
    got = client.get("v")
    assert client.stats()["bytes_received"] < 1.01 * weight.nbytes
    got["embedding"][0, 1] = 42
    assert got["head"][0, 1] == got["decoder"][1, 0] == 42


def test_training_goes_on_alike_from_the_state_of_a_model_and_its_optimizer(client):
    def make():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3))
        return model, torch.optim.AdamW(model.parameters())

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.eye(3)).pow(3).sum().backward()
        optimizer.step()

    step(*(original := make()))
    client.put("state", [part.state_dict() for part in original])
    for part, state in zip(copy := make(), states := client.get("state"), strict=True):
        part.load_state_dict(state)
    assert states[0]._metadata == original[0].state_dict()._metadata
    step(*original)
    step(*copy)
    torch.testing.assert_close(copy[0].state_dict(), original[0].state_dict(), rtol=0, atol=0)


def test_a_tensor_without_plain_data_is_refused_by_its_place(client):
    for tensor in (torch.eye(2).to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(TypeError, match=r"the value\['w'\] is a"):
            client.put("v", {"w": tensor})


def test_a_dict_of_tensors_comes_back_as_one_from_shuffles_and_datasets(client):
    batch = {"key": torch.arange(6), "x": torch.randn(3, 6).bfloat16().T, "n": np.arange(6)}
    shuffle = client.shuffle("s", maps=1, partitions=1, by="key")
    dataset = client.dataset("d", shards=1)
    shuffle.write(0, batch)
    dataset.write(0, batch)
    [loaded] = dataset.loader(6, seed=None, tail="pad").epoch(0)
    assert loaded.pop("_pad").dtype == torch.bool
    for got in (shuffle.read_all(0), dataset.take(torch.arange(6)), loaded):
        assert_same(got["x"], batch["x"])
        assert (type(got["key"]), type(got["n"])) == (torch.Tensor, np.ndarray)
    assert dataset.take([])["x"].shape == (0, 3)


def test_tensors_are_widened_and_cast_like_arrays_but_bits_are_never_taken_for_values(client):
    widened = client.dataset("widened", shards=3)
    widened.write(0, {"x": torch.ones(1, dtype=torch.int16)})
    widened.write(1, {"x": torch.tensor([2**40])})
    with pytest.raises(shuffled.SchemaError, match="torch.int16 in shard 0 but torch.bfloat16"):
        widened.write(2, {"x": torch.ones(1, dtype=torch.bfloat16)})
    widened.write(2, [])
    assert_same(widened.take([1, 0])["x"], torch.tensor([2**40, 1]))
    cast = client.dataset("cast", shards=1, schema={"a": "int16", "b": torch.float16})
    with pytest.raises(shuffled.SchemaError, match="bfloat16"):
        cast.write(0, {"a": torch.ones(1).bfloat16(), "b": np.ones(1)})
    cast.write(0, {"a": torch.tensor([3]), "b": np.ones(1)})
    assert [column.dtype for column in cast.take([0]).values()] == [torch.int16, torch.float16]
    with pytest.raises(TypeError, match="cannot be a key"):
        client.shuffle("s", maps=1, partitions=2, by="k").write(0, {"k": torch.ones(1).bfloat16()})
