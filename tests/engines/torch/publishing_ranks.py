"""Two ranks under torchrun publish one model in each of the ways that trainers have it."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import shuffled


def main(client):
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Embedding(7, 5), nn.BatchNorm1d(5), nn.Linear(5, 7, bias=False))
    plain[2].weight = plain[0].weight
    expected = copy.deepcopy(plain).bfloat16().state_dict()
    sharded = fully_shard(copy.deepcopy(plain), mesh=init_device_mesh("cpu", (2,)))
    shards = sharded.state_dict().items()
    sharded.unshard()  # as after a forward pass

    def gathered():
        for name, tensor in sharded.state_dict().items():
            yield name, tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor

    layerwise = copy.deepcopy(plain)
    layerwise[1] = torch.compile(layerwise[1], backend="eager")
    wrapped = torch.compile(nn.parallel.DistributedDataParallel(layerwise), backend="eager")
    policy, place = client.weights("policy"), {"rank": dist.get_rank(), "world_size": 2}
    for version, state in enumerate([sharded, wrapped, gathered(), shards]):
        assert policy.publish(version, state, dtype=torch.bfloat16, **place)
        _, found = policy.load(version=version)
        torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
        if isinstance(state, nn.Module):
            assert found["0.weight"].data_ptr() == found["2.weight"].data_ptr()
            assert found._metadata["1"] == expected._metadata["1"]
        dist.barrier()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    with shuffled.torch.init() as connected:
        main(connected)
    dist.destroy_process_group()
