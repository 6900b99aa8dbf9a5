"""What the ranks run under torchrun: `ranks.py FUNCTION FOLDER [NUMBER...]`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from torch import nn

import shuffled
from tests.support import eventually

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
PLACE = {"rank": RANK, "world_size": WORLD}
GLOBAL_BATCH, EPOCHS, ROWS = 24, 3, 500


def report(folder, name, value):
    (folder / f"{name}-{RANK:02}.json").write_text(json.dumps(value))


def awkward_state():
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(3, 5, generator=generator)
    return {"w": weight.bfloat16(), "count": torch.tensor(7), "t": weight.T, 3: {0: weight[1]}}


def describe(value):
    if isinstance(value, dict):
        return [[repr(key), describe(item)] for key, item in value.items()]
    return [str(value.dtype), list(value.shape), value.double().tolist()]


def first_attempt(folder):
    """Rank 2 fails while the others wait for its shard."""
    try:
        with shuffled.torch.init(dir=folder / "spill") as client:
            client.put("stale", 1)
            dataset = client.dataset("uneven", shards=WORLD)
            if RANK == 2:
                eventually(lambda: dataset.missing() == [2], 60)
                raise ImportError("no such library")
            dataset.write(RANK, {"other": np.arange(5)})
            len(dataset)
    except Exception as error:
        report(folder, "failure", [type(error).__name__, str(error)])
        eventually(lambda: len(list(folder.glob("failure-*"))) == WORLD, 60)
        raise


def training_cases(folder):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        return first_attempt(folder)
    dist.init_process_group("gloo")
    with shuffled.torch.init(dir=folder / "spill") as client:
        found = {"stale": client.list("stale"), "nodes": len(client.nodes())}
        first, last = np.cumsum([0, 0, 1, 50, 952])[RANK:][:2]
        uneven = client.dataset("uneven", shards=WORLD)
        uneven.write(RANK, {"id": torch.arange(first, last)})
        found["uneven"] = []
        for batch in uneven.loader(8, seed=1, **PLACE).epoch(0):
            dist.all_reduce(total := torch.tensor(len(batch["id"])))
            found["uneven"].append([int(total), batch["id"].tolist()])

        ten = client.dataset("ten", shards=1)
        ten.write(0, {"id": torch.arange(10)})
        if (three := dist.new_group([0, 1, 2])) != dist.GroupMember.NON_GROUP_MEMBER:
            counts = torch.zeros(10, dtype=torch.int64)
            for batch in ten.loader(2, seed=None, rank=RANK, world_size=3, tail="pad").epoch(0):
                step = batch["id"][~batch["_pad"]].bincount(minlength=10)
                dist.all_reduce(step, group=three)
                counts += step
            found["validation"] = counts.tolist()

        labelled = client.dataset("sorted", shards=WORLD)
        labelled.write(RANK, {"label": torch.full((10_000,), RANK)})
        tenths = labelled.loader(1000, seed=2, **PLACE).epoch(0)
        found["mix"] = [batch["label"].bincount(minlength=WORLD).tolist() for batch in tenths]

        if RANK == 0:
            client.put("state", awkward_state())
        else:
            time.sleep(1)  # rank 0, and with it the registry, would be gone by now
            found["state"] = describe(client.get("state"))
    report(folder, "found", found)
    return dist.destroy_process_group()


def twelve_readers(folder):
    dist.init_process_group("gloo")
    with shuffled.torch.init(serve=True, host_id=f"host {RANK}") as client:
        dist.barrier()
        report(folder, "digest", xxhash.xxh3_64_hexdigest(client.get("weights")))
    dist.destroy_process_group()


def across_hosts(folder):
    with shuffled.torch.init() as client:
        dataset = client.dataset("d", shards=WORLD)
        dataset.write(RANK, {"id": np.arange(10) + 10 * RANK})
        rows = [int(batch["id"][0]) for batch in dataset.loader(1, seed=0, **PLACE).epoch(0)]
        report(folder, "hosts", [sorted(node.ip for node in client.nodes()), rows])


def late_group(folder, rank):
    """As under `torch.multiprocessing.spawn`, where no variable gives the rank."""
    with shuffled.torch.init():
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
        dist.barrier()
    dist.destroy_process_group()


def share(folder, client):
    """Reports what this process sees of the others."""
    client.put(f"process {os.getpid()}", 1)
    eventually(lambda: len(client.list("process")) == 2, 60)
    (folder / f"shared-{os.getpid()}.json").write_text(json.dumps(len(client.nodes())))


def without_a_group(folder):
    with shuffled.torch.init() as client:
        share(folder, client)


def before_the_group(folder):
    with shuffled.torch.init() as client:
        dist.init_process_group("gloo", rank=int(os.environ["SLURM_PROCID"]), world_size=2)
        dist.barrier()
        share(folder, client)
    dist.destroy_process_group()


def in_a_group_by_url(folder, rank):
    host = "10.77.0.1" if rank else "localhost"
    dist.init_process_group("gloo", f"tcp://{host}:29500", rank=rank, world_size=2)
    without_a_group(folder)
    dist.destroy_process_group()


def in_a_group_by_file(folder, rank):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    without_a_group(folder)
    dist.destroy_process_group()


def train(client, folder, die_at=None):
    """Returns the weights. Each step's rows go to a log, and a checkpoint follows every fifth."""
    dataset = client.dataset("train", shards=5, fingerprint="v1")
    missing = dataset.missing()
    for shard in set(range(RANK, 5, WORLD)) & set(missing):
        ids = torch.arange(100) + 100 * shard
        x = torch.randn(100, 4, generator=torch.Generator().manual_seed(shard))
        dataset.write(shard, {"id": ids, "x": x, "y": x.sum(dim=1, keepdim=True).sin()})
    loader = dataset.loader(GLOBAL_BATCH // WORLD, seed=5, tail="drop", **PLACE)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    step = 0
    if client.list("checkpoint"):
        saved = client.get("checkpoint")
        model.load_state_dict(saved["model"])
        loader.load_state_dict(saved["loader"])
        step = saved["step"]
    report(folder, f"loaded-from-{step}", client.stats()["bytes_sent"])
    seen = {}
    for epoch in range(loader.current_epoch, EPOCHS):
        for batch in loader.epoch(epoch):
            model.zero_grad()
            nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            for parameter in model.parameters():
                if dist.is_initialized():
                    dist.all_reduce(parameter.grad)
                parameter.data -= 0.1 * parameter.grad / WORLD
            seen[step := step + 1] = batch["id"].tolist()
            if step % 5 == 0 and RANK == 0:
                state = {"model": model.state_dict(), "loader": loader.state_dict(), "step": step}
                client.put("checkpoint", state, overwrite=True)
            if step == die_at:
                report(folder, f"seen-{die_at}", seen)
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
    report(folder, f"seen-{die_at}", seen)
    return model.state_dict()


def resumable(folder, die_at):
    dist.init_process_group("gloo")
    with shuffled.torch.init() as client:
        client.put(f"weights of rank {RANK}", train(client, folder, die_at))
    dist.destroy_process_group()


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
