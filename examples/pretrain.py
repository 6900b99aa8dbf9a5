"""Pretrains a tiny language model on a mixture of two corpora, straight from their files.

    torchrun --standalone --nproc-per-node 3 examples/pretrain.py s3://corpus/web/ code/ \\
        --cache s3://corpus/prepared/

Both corpora need the column `text`. The share of code rises from 30% to 70% at `--more-code-after`.
Stop the job at any time, and start it again on any number of ranks: each step has the same rows,
and what is in the cache is not tokenized again. With `--tensor-parallel 2`, pairs of ranks share
one model.
"""

import argparse
import os
import zlib
from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import shuffled

TOKENIZER = "distilbert/distilgpt2"
LENGTH, WIDTH = 32, 16
IGNORED = -100  # This is the label of padding, and of the first token of each document.


class Model(nn.Module):
    def __init__(self, vocabulary):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.attention = nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, vocabulary)

    def forward(self, input_ids, position_ids, labels):
        """Return the sum of the losses of all tokens that have a label."""
        x = self.tokens(input_ids) + self.places(position_ids)
        parts = self.attention(x).chunk(3, dim=-1)
        x = x + nn.functional.scaled_dot_product_attention(*parts, is_causal=True)
        x = x + self.down(self.up(x).relu())
        logits, wanted = self.head(x[:, :-1]).flatten(0, 1), labels[:, 1:].flatten()
        return nn.functional.cross_entropy(logits, wanted, ignore_index=IGNORED, reduction="sum")


def open_corpora(client, tokenizer, arguments):
    def prepare(table):
        print(f"tokenizing {len(table)} documents\n", end="", flush=True)
        tokens = [each.ids for each in tokenizer.encode_batch(table["text"].to_pylist())]
        end = tokenizer.token_to_id("<|endoftext|>")
        return shuffled.pack(tokens, LENGTH, separator=end, positions=True)

    options = {"columns": ["text"], "prepare": prepare, "cache": arguments.cache}
    web = client.stream_from_files("web", arguments.web, window=arguments.window, **options)
    code = client.dataset_from_files("code", arguments.code, **options)
    later = arguments.more_code_after * arguments.batch  # A schedule counts the rows of all ranks.
    weights = {web: {0: 0.7, later: 0.3}, code: {0: 0.3, later: 0.7}}
    return shuffled.mix(weights, source_column="source")


def mean_loss(model, batch, group):
    """Return a loss whose mean over the ranks weighs all labelled tokens of the step alike."""
    count = (batch["labels"][:, 1:] != IGNORED).sum()
    dist.all_reduce(count, group=group)
    total = model(batch["input_ids"], batch["position_ids"], batch["labels"])
    return total * group.size() / count.clamp(min=1)


def descend(model, group, rate=0.5):
    """One step of SGD, with the mean gradient of the ranks that saw different rows."""
    with torch.no_grad():
        for weight in model.parameters():
            gradient = weight.grad.to_local() if hasattr(weight, "to_local") else weight.grad
            dist.all_reduce(gradient, group=group)
            weight -= rate / group.size() * weight.grad
            weight.grad = None


def save(path, model, batches):
    weights = {
        name: weight.full_tensor() if hasattr(weight, "full_tensor") else weight
        for name, weight in model.state_dict().items()
    }
    if dist.get_rank() == 0:  # all ranks have the same position
        torch.save({"model": weights, "data": batches.state_dict()}, path.with_suffix(".new"))
        path.with_suffix(".new").replace(path)


def train(client, arguments):
    pair = arguments.tensor_parallel
    shape = dist.get_world_size() // pair, pair
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))
    group = mesh["data"].get_group()  # ranks that share a model get the same batches
    if arguments.batch % group.size():
        raise SystemExit(f"--batch must be a multiple of {group.size()}")

    tokenizer = Tokenizer.from_pretrained(TOKENIZER)
    mixture = open_corpora(client, tokenizer, arguments)
    batches = shuffled.torch.DataLoader(
        mixture, arguments.batch // group.size(), seed=7, group=group
    )
    torch.manual_seed(0)
    model, done = Model(tokenizer.get_vocab_size()), 0
    if arguments.checkpoint.exists():
        checkpoint = torch.load(arguments.checkpoint)
        model.load_state_dict(checkpoint["model"])
        batches.load_state_dict(checkpoint["data"])
        done = checkpoint["data"]["position"] // arguments.batch
    if pair > 1:
        parallelize_module(
            model, mesh["model"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )

    greeting = f"rank {dist.get_rank()} begins after step {done}, as process {os.getpid()}\n"
    print(greeting, end="", flush=True)
    for step, batch in zip(range(done + 1, arguments.steps + 1), batches, strict=False):
        loss = mean_loss(model, batch, group)
        loss.backward()
        descend(model, group)
        if step % arguments.save_every == 0:
            save(arguments.checkpoint, model, batches)
        rows = " ".join(
            f"{('web', 'code')[source]}:{zlib.crc32(row.numpy()):08x}"
            for source, row in zip(batch["source"], batch["input_ids"], strict=True)
        )
        line = f"step {step} rank {dist.get_rank()} loss {loss.item():.4f} rows {rows}\n"
        print(line, end="", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("web", help="files that are streamed")
    parser.add_argument("code", help="files that are loaded once")
    parser.add_argument("--cache", help="a folder or a URL that keeps the tokenized files")
    parser.add_argument("--window", help="the bytes of the web's files that are shuffled together")
    parser.add_argument("--more-code-after", type=int, default=800, metavar="STEPS")
    parser.add_argument("--batch", type=int, default=12, help="the rows of all ranks in one step")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=100)
    parser.add_argument("--checkpoint", type=Path, default=Path("pretrain.pt"))
    parser.add_argument("--tensor-parallel", type=int, default=1)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    with shuffled.torch.init() as client:
        train(client, arguments)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
