"""Rank 0 trains and publishes its weights. The other ranks follow, as rollout workers would.

    pip install 'shuffled[torch]'
    torchrun --standalone --nproc-per-node 3 examples/publish_weights.py

The trainer never waits for a follower, and a slow follower skips to the newest version.
"""

import torch
import torch.distributed as dist
from torch import nn

import shuffled

STEPS = 200
PUBLISH_EVERY = 20


def loss_of(model):
    x = torch.randn(256, 32)
    return nn.functional.mse_loss(model(x), x.sum(dim=1, keepdim=True))


def train(client, model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss_of(model).backward()
        optimizer.step()
        if step % PUBLISH_EVERY == 0:
            client.put("policy", {"step": step, "weights": model.state_dict()}, overwrite=True)


@torch.no_grad()
def follow(client, model, rank):
    version, step = None, 0
    while step < STEPS:
        version, policy = client.latest("policy", after=version)
        model.load_state_dict(policy["weights"])
        step = policy["step"]
        print(f"rank {rank} has step {step}: loss {loss_of(model):.4f}\n", end="", flush=True)


def main():
    dist.init_process_group("gloo")
    rank, model = dist.get_rank(), nn.Linear(32, 1)
    with shuffled.torch.init() as client:
        client.delete("policy")  # daemons may have that of an earlier run
        dist.barrier()
        if rank == 0:
            train(client, model)
        else:
            follow(client, model, rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
