"""Programs that use Lightning or Accelerate: `trainers.py FUNCTION FOLDER`."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader

import shuffled

ROWS, BATCH, SEED = 32, 4, 7


def numbers(client):
    (dataset := client.dataset("numbers", shards=1)).write(0, {"id": np.arange(ROWS)})
    return dataset


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return lightning.Trainer(accelerator="cpu", **dict.fromkeys(quiet, False) | options)


class Recorder(lightning.LightningModule):
    """Notes the rows of each step, by epoch."""

    def __init__(self, dataset=None, workers=0, sets_epoch=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.dataset, self.workers, self.sets_epoch, self.seen = dataset, workers, sets_epoch, {}

    def train_dataloader(self):
        place = {"rank": self.global_rank, "world_size": self.trainer.world_size}
        sampler = shuffled.torch.BatchSampler(self.dataset, BATCH, seed=SEED, **place)
        if self.sets_epoch:
            sampler.set_epoch(self.trainer.current_epoch)
        rows = shuffled.torch.RowDataset(self.dataset)
        return DataLoader(rows, batch_sampler=sampler, num_workers=self.workers)

    def training_step(self, batch):
        self.seen.setdefault(self.current_epoch, []).append(batch["id"].tolist())
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class WithItsOwnClient(Recorder):
    def setup(self, stage):
        self.client = shuffled.torch.init()
        self.client.put(f"rank {self.global_rank}", 1)
        self.dataset = numbers(self.client)

    def teardown(self, stage):
        self.client.get(f"rank {1 - self.global_rank}", timeout=60)
        self.client.close()


def fit_on_two_ranks(model, folder):
    trainer(devices=2, strategy="ddp", max_epochs=1, use_distributed_sampler=False).fit(model)
    (folder / f"seen-{model.global_rank}.json").write_text(json.dumps(model.seen[0]))


def in_setup(folder):
    fit_on_two_ranks(WithItsOwnClient(), folder)


def at_the_top(folder):
    with shuffled.torch.init() as client:
        fit_on_two_ranks(Recorder(numbers(client)), folder)


def prepared(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    with shuffled.torch.init() as client:
        rows = shuffled.torch.RowDataset(numbers(client))
        place = {"rank": accelerator.process_index, "world_size": accelerator.num_processes}
        sampler = shuffled.torch.BatchSampler(rows, BATCH, seed=SEED, **place)
        batches = accelerator.prepare(DataLoader(rows, batch_sampler=sampler))
        batches.set_epoch(5)
        seen = [batch["id"].tolist() for batch in batches]
    (folder / f"seen-{accelerator.process_index}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
