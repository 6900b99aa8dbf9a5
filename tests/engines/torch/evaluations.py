"""Evaluates a tiny Llama under Trainer. As a program it is one rank: `evaluations.py FOLDER`."""

import json
import os
import random
import sys
from pathlib import Path

import pyarrow as pa
import torch
import transformers

import shuffled

ROWS, VOCABULARY = 11, 32
PAD = {"input_ids": 0, "labels": -100}


def sequences():
    """Each begins with its number, and the first label is masked in every other one."""
    rng = random.Random(1)
    ids = [[n, *rng.sample(range(VOCABULARY), rng.randint(2, 7))] for n in range(ROWS)]
    labels = [[each[0], -100 if each[0] % 2 else each[1], *each[2:]] for each in ids]
    return {"input_ids": ids, "labels": labels}


def dataset_of(client, name, columns):
    (dataset := client.dataset(name, shards=1)).write(0, columns)
    return dataset


def tiny(kind="Llama", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16} if kind == "Llama" else {}
    configuration = getattr(transformers, f"{kind}Config")(
        vocab_size=VOCABULARY, initializer_range=0.5, **sizes | settings
    )
    return transformers.AutoModelForCausalLM.from_config(configuration).eval()


def loss_one_by_one(model, columns):
    """The mean over all labels, with each sequence run alone."""
    total = count = 0
    for ids, labels in zip(columns["input_ids"], columns["labels"], strict=True):
        if trained := sum(label != -100 for label in labels[1:]):
            total += trained * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item()
            count += trained
    return total / count


def trainer_of(model, folder, settings=(), **options):
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, **quiet | dict(settings))
    return transformers.Trainer(model, arguments, **options)


def loader_of(dataset, size, **options):
    return shuffled.torch.DataLoader(dataset, size, **{"seed": None, "pad": PAD} | options)


def evaluate(dataset, folder, size, tensor_parts=1, **options):
    """Evaluate twice. Return each loss, and the rows that the metrics and the training got."""
    seen = []

    def metrics(results):
        assert len(results.predictions) == len(results.label_ids) == len(results.losses)
        seen.append(results.inputs[:, 0].tolist())
        return {}

    settings = {"include_for_metrics": ["inputs", "loss"]}
    trainer = trainer_of(tiny(), folder, settings, compute_metrics=metrics)
    trainer.get_tp_size = lambda: tensor_parts
    batches = loader_of(dataset, size)
    shuffled.torch.feed_trainer(trainer, batches, loader_of(dataset, size, **options))
    losses = [trainer.evaluate()["eval_loss"] for _ in range(2)]
    own = [number for batch in batches for number in batch["input_ids"][:, 0].tolist()]
    return {"losses": losses, "seen": seen, "own": own}


def main(folder):
    with shuffled.torch.init() as client:
        dataset = dataset_of(client, "rows", pa.table(sequences()))
        found = {f"batches of {size}": evaluate(dataset, folder, size) for size in (1, 2, 8)}
        found["each reads all"] = evaluate(dataset, folder, 3, rank=0, world_size=1)
        found["two parts"] = evaluate(dataset, folder, 1, tensor_parts=2)
    (folder / f"found-{os.environ['RANK']}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
