"""Trains a classifier on WebDataset shards, whose images are decoded in worker processes.

    torchrun --standalone --nproc-per-node 2 examples/train_images.py 'shards/*.tar'

Each sample has the members `jpg` and `cls`. An image that cannot be decoded is logged and replaced
by another of its batch, so the ranks stay in step.
"""

import argparse
import io
import random

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image, ImageOps
from torch import nn

import shuffled

SIDE = 32


def decode(row):
    try:
        image = Image.open(io.BytesIO(row["jpg"])).convert("RGB").resize((SIDE, SIDE))
    except OSError as error:
        raise ValueError(f"{row['__key__']}.jpg cannot be decoded: {error}") from error
    if random.random() < 0.5:  # the same after a resume
        image = ImageOps.mirror(image)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255 - 0.5
    return {"pixels": pixels, "label": int(row["cls"])}


def train(client, arguments):
    images = client.stream_from_files("images", arguments.shards, columns=["__key__", "jpg", "cls"])
    batches = shuffled.torch.DataLoader(
        images, 16, seed=7, transform=decode, num_workers=arguments.workers, on_error="skip"
    )
    torch.manual_seed(0)
    layers = (
        nn.Conv2d(3, 8, 5, stride=3),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(800, arguments.classes),
    )
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(arguments.epochs):
        right, seen, skipped_before = 0, 0, batches.skipped
        for batch in batches:
            logits = model(batch["pixels"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, batch["label"]).backward()
            optimizer.step()
            right += int((logits.argmax(1) == batch["label"]).sum())
            seen += len(logits)
        dist.all_reduce(totals := torch.tensor([right, seen, batches.skipped - skipped_before]))
        right, seen, skipped = totals.tolist()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: {seen} images, {skipped} skipped, accuracy {right / seen:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", help="a folder, a glob or a URL of tar files")
    parser.add_argument("--classes", type=int, default=10)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    with shuffled.torch.init() as client:
        train(client, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
