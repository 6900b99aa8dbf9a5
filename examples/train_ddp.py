"""Trains a classifier of handwritten digits, with a new global order of the rows in each epoch.

    pip install 'shuffled[torch]' scikit-learn
    torchrun --standalone --nproc-per-node 2 examples/train_ddp.py --checkpoint digits.pt

Stop it at any time and start it again, with any number of ranks that divides the batch: it goes on
at the very next row. The data is UCI's Optical Recognition of Handwritten Digits (Alpaydin and
Kaynak), which ships with scikit-learn.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shuffled

SHARDS = 8
CHECKPOINT_EVERY = 10  # steps


def load(split, shard):
    """Sorted by label, which is the worst case for a loader that shuffles within a window."""
    from sklearn.datasets import load_digits

    pixels, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    rows = torch.arange(len(labels))
    rows = rows[(rows % 5 == 0) == (split == "validation")]
    rows = rows[labels[rows].argsort(stable=True)].tensor_split(SHARDS)[shard]
    return {"pixels": pixels[rows].float() / 16, "label": labels[rows]}


def open_split(client, split):
    dataset = client.dataset(f"digits/{split}", shards=SHARDS, fingerprint="digits-1")
    missing = dataset.missing()  # with daemons, a restarted job finds its data still there
    for shard in range(dist.get_rank(), SHARDS, dist.get_world_size()):
        if shard in missing:
            dataset.write(shard, load(split, shard))
    dist.barrier()
    return dataset


def save(path, parts):
    if path and dist.get_rank() == 0:
        partial = path.with_suffix(".partial")
        torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
        partial.replace(path)


def restore(path, parts):
    saved = [torch.load(path) if dist.get_rank() == 0 and path and path.exists() else {}]
    dist.broadcast_object_list(saved)
    for name, state in saved[0].items():
        parts[name].load_state_dict(state)


@torch.no_grad()
def accuracy(model, loader):
    counts = torch.zeros(2)
    for batch in loader.epoch(0):
        is_right = model(batch["pixels"]).argmax(dim=1) == batch["label"]
        counts += torch.tensor([is_right.sum(), len(is_right)])
    dist.all_reduce(counts)
    return float(counts[0] / counts[1])


def train(client, epochs, global_batch, checkpoint):
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    batch_size, rest = divmod(global_batch, dist.get_world_size())
    if rest:
        raise ValueError(f"{dist.get_world_size()} ranks cannot share a batch of {global_batch}")
    loader = open_split(client, "train").loader(batch_size, seed=7, **place)
    validation = open_split(client, "validation").loader(256, seed=None, tail="keep", **place)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    restore(checkpoint, parts)
    parallel = nn.parallel.DistributedDataParallel(model)

    for epoch in range(loader.current_epoch, epochs):
        for batch in (batches := loader.epoch(epoch)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(batch["pixels"]), batch["label"]).backward()
            optimizer.step()
            if len(batches) % CHECKPOINT_EVERY == 0:
                save(checkpoint, parts)
        score = accuracy(model, validation)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: validation accuracy {score:.3f}", flush=True)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--batch", type=int, default=48, help="rows per step, on all ranks")
    parser.add_argument("--checkpoint", type=Path, help="a file on rank 0's machine")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    with shuffled.torch.init() as client:
        model = train(client, arguments.epochs, arguments.batch, arguments.checkpoint)
        if dist.get_rank() == 0:  # with daemons, any client can now get it
            client.put("digits/model", model.state_dict(), overwrite=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
