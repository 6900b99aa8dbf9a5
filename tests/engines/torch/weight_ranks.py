"""What ranks do with sharded weights under torchrun: `weight_ranks.py FUNCTION [ARGUMENT...]`."""

import os
import signal
import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shuffled

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
PLACE = {"rank": RANK, "world_size": WORLD}


def whole(value):
    return value.full_tensor() if isinstance(value, DTensor) else value


def assert_same(found, expected):
    found, expected = torch.utils._pytree.tree_map(whole, (found, expected))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def layouts(client):
    """From each layout into each other, with uneven and empty shards."""
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)
    state = {
        "uneven": torch.randn(7, 5, 3).bfloat16(),
        "tiny": torch.arange(2).reshape(2, 1, 1),
        "empty": torch.ones(0, 3, 1),
    }
    ways = [(line, [each]) for each in (Shard(0), Shard(1), Shard(2), Replicate())]
    ways += [(grid, [Shard(0), Shard(1)]), (grid, [Shard(0)] * 2), (grid, [Replicate(), Shard(1)])]

    def spread(tensors, way):
        return {name: distribute_tensor(t, *way, src_data_rank=None) for name, t in tensors.items()}

    policy = client.weights("layouts", keep=len(ways))
    for version, way in enumerate(ways):
        assert policy.publish(version, spread(state, way), **PLACE)
        assert_same(policy.load(version=version)[1], state)
        assert_same(dict(policy.tensors(version)), state)
        for other in ways:
            into = spread({name: torch.zeros_like(each) for name, each in state.items()}, other)
            policy.load(into, version=version)
            for name, expected in spread(state, other).items():
                assert into[name].to_local().equal(expected.to_local())

    large = {"w": torch.randn(512, 512)}
    policy.publish(100, spread(large, ways[0]), **PLACE)
    policy.wait(after=99)
    dist.barrier()
    before = client.stats()["bytes_received"]
    policy.load(spread({"w": torch.zeros(512, 512)}, ways[1]))
    assert client.stats()["bytes_received"] - before < 1.01 * large["w"].nbytes / 4
    with pytest.raises(TypeError, match="partial"):
        policy.publish(101, {"w": DTensor.from_local(torch.ones(2), line, [Partial()])}, **PLACE)


def conflicts(client):
    line, policy = init_device_mesh("cpu", (4,)), client.weights("conflicts")
    tensor = torch.arange(8.0)
    sharded, half = distribute_tensor(tensor, line, [Shard(0)]), DeviceMesh("cpu", [0, 1])
    cases = {
        "different values": DTensor.from_local(tensor + RANK, line, [Replicate()]),
        r"different values for 'w'\[": tensor * 2 if RANK == 0 else sharded,
        r"no rank has sent the elements \[2:4\]": None if RANK == 1 else sharded,
        None: [tensor, sharded, distribute_tensor(tensor, half, [Shard(0)])][RANK % 3],
    }
    for version, (message, value) in enumerate(cases.items()):
        for turn in range(WORLD):
            state = {} if value is None else {"w": value}
            if turn == RANK == WORLD - 1 and message:
                with pytest.raises(shuffled.ConflictError, match=message):
                    policy.publish(version, state, **PLACE)
            elif turn == RANK:
                assert policy.publish(version, state, **PLACE)
            dist.barrier()
    assert policy.versions() == [3]
    assert_same(policy.load()[1], {"w": tensor})


def new_model(seed):
    torch.manual_seed(seed)
    layers = nn.Embedding(11, 6), nn.Linear(6, 10), nn.Linear(10, 6), nn.Linear(6, 11, bias=False)
    layers[3].weight = layers[0].weight
    return nn.Sequential(*layers)


def fsdp_with_tensor_parallelism(client):
    mesh, model = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp")), new_model(0)
    parallelize_module(model, mesh["tp"], {"1": ColwiseParallel(), "2": RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    (policy := client.weights("tp")).publish(1, model.state_dict(), **PLACE)
    reader = new_model(1)
    policy.load(reader.state_dict())
    assert_same(reader.state_dict(), new_model(0).state_dict())
    state = policy.load()[1]
    assert state["0.weight"] is state["3.weight"]
    dist.barrier()
    if RANK == 0:
        policy.publish(2, new_model(2).state_dict())
    policy.load(model.state_dict(), version=2)
    assert_same(model.state_dict(), new_model(2).state_dict())


def uneven_shards_under_tensor_parallelism(client):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    expected, model = (
        {f"w{rows}": torch.arange(rows * 1.0)[:, None] for rows in range(2, 14)},
        nn.Module(),
    )
    for name, tensor in expected.items():
        shard = distribute_tensor(tensor, mesh["tp"], [Shard(0)], src_data_rank=None)
        model.register_parameter(name, nn.Parameter(shard))
    state = fully_shard(model, mesh=mesh["dp"]).state_dict()
    (policy := client.weights("uneven")).publish(1, state, **PLACE)
    assert_same(policy.load()[1], expected)
    shards = [each.to_local().clone() for each in state.values()]
    for each in state.values():
        each.to_local().fill_(-1)
    policy.load(model)
    assert_same([each.to_local() for each in state.values()], shards)


def each_load_reaches_a_model_that_has_run(client):
    """The root stays gathered after a forward pass. Rank 3 has an empty shard."""
    model = fully_shard(nn.Linear(1, 3, bias=False), mesh=init_device_mesh("cpu", (4,)))
    kept, policy = model.state_dict(), client.weights("gathered")
    for version, into in enumerate([model, model, kept, kept], 1):
        if RANK == 0:
            policy.publish(version, {"weight": torch.full((3, 1), float(version))})
        policy.load(into, version=version)
        with torch.no_grad():
            assert model(torch.ones(1)).tolist() == [version] * 3
    with pytest.raises(TypeError, match="'weight' in into is a copy that FSDP has gathered"):
        policy.load(dict(model.named_parameters()))


def pipeline_stages(client):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    model, stage = new_model(0), str(1 + RANK // 2)
    mine = nn.ModuleDict({stage: fully_shard(model.get_submodule(stage), mesh=mesh["dp"])})
    (policy := client.weights("pp")).publish(1, mine.state_dict(), **PLACE)
    expected = {name: t for name, t in new_model(0).state_dict().items() if name[0] in "12"}
    assert_same(policy.load()[1], expected)


def sharding(client):
    for check in (
        layouts,
        conflicts,
        fsdp_with_tensor_parallelism,
        uneven_shards_under_tensor_parallelism,
        each_load_reaches_a_model_that_has_run,
        pipeline_stages,
    ):
        check(client)


def checkpoints(client, name, die_at=None):
    """Twelve steps of 12 rows, from the series' newest version on if it has one."""
    model = new_model(0)
    model.idle = nn.Parameter(torch.ones(4))  # It gets no gradient, and so no state in Adam.
    model = fully_shard(model.double())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    data = client.dataset("tokens", shards=1, fingerprint="1", replicas=2)
    data.write(0, {"token": np.arange(100) % 11})
    # The mean of the ranks' losses is the same for any number of ranks only with full batches.
    batches = shuffled.torch.DataLoader(data, 12 // WORLD, seed=7, steps=12, tail="drop")
    series, done = client.weights(name, replicas=2), 0

    def state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    if series.versions():
        done, saved = series.load(state(), strict=False)
        set_model_state_dict(model, saved["model"])
        set_optimizer_state_dict(
            model, optimizer, saved["optimizer"], options=StateDictOptions(strict=False)
        )
        batches.load_state_dict(saved["loader"])
    for step, batch in enumerate(batches, done + 1):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["token"]), (batch["token"] + 1) % 11).backward()
        optimizer.step()
        if str(step) != die_at or RANK == 0:
            series.publish(step, {**state(), "loader": batches.state_dict()}, **PLACE)
        if str(step) == die_at:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with shuffled.torch.init(timeout=60) as client:
        globals()[sys.argv[1]](client, *sys.argv[2:])
    dist.destroy_process_group()
