"""Two ranks train a model under FSDP2, and two readers follow it, as rollout workers would.

    pip install 'shuffled[torch]'
    torchrun --standalone --nproc-per-node 4 examples/publish_weights.py

Each trainer sends only its own shards, and never waits for a reader. A reader loads into its
model in place, and skips to the newest version if it has fallen behind.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shuffled

TRAINERS = 2
STEPS = 200
PUBLISH_EVERY = 20


def loss_of(model, generator):
    x = torch.randn(256, 32, generator=generator)
    return nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))


def train(policy, model, mesh, rank):
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    generator = torch.Generator().manual_seed(rank)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(model, generator).backward()
        optimizer.step()
        if step % PUBLISH_EVERY == 0:
            policy.publish(step, model, rank=rank, world_size=TRAINERS)


@torch.no_grad()
def follow(policy, model, rank):
    version = 0
    while version < STEPS:
        version, _ = policy.load(into=model, after=version)
        loss = loss_of(model, torch.Generator().manual_seed(STEPS))
        print(f"rank {rank} has version {version}: loss {loss:.4f}\n", end="", flush=True)


def main():
    dist.init_process_group("gloo")
    rank, mesh = dist.get_rank(), DeviceMesh("cpu", list(range(TRAINERS)))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Linear(64, 1))
    with shuffled.torch.init() as client:
        client.delete("policy")  # daemons may have the series of an earlier run
        dist.barrier()
        policy = client.weights("policy")
        if rank < TRAINERS:
            train(policy, model, mesh, rank)
        else:
            follow(policy, model, rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
