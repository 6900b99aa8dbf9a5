"""Each kind of checkpoint that Lightning and Trainer write, on one rank."""

import json
import pickle
import warnings

import pytest

import shuffled
from tests.loader.corpora import a_shard_for_each_file, write_parquet

with warnings.catch_warnings(action="ignore"):
    lightning = pytest.importorskip("lightning")
    transformers = pytest.importorskip("transformers")

import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from tests.engines.torch.trainers import trainer

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore")]

ROWS, BATCH, STEPS, EPOCHS = 24, 4, 6, 3


@pytest.fixture(params=["dataset", "mixture"])
def new_loader(request, client, tmp_path):
    with a_shard_for_each_file():
        folder = write_parquet(tmp_path / "data", [ROWS // 3] * 3)
        source, options = client.dataset_from_files("d", folder, columns=["id"]), {}
        if request.param == "mixture":
            stream = client.stream_from_files("s", folder, columns=["id"], window=2000)
            source, options = shuffled.mix({source: 1, stream: 2}), {"steps": STEPS}
    return lambda size=BATCH: shuffled.torch.DataLoader(source, size, seed=7, **options)


only_a_dataset = pytest.mark.parametrize("new_loader", ["dataset"], indirect=True)


def unbroken(new_loader):
    loader = new_loader()
    return [number for _ in range(EPOCHS) for batch in loader for number in batch["id"].tolist()]


class Module(lightning.LightningModule):
    def __init__(self, new_loader, fails_at=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.train_dataloader, self.fails_at, self.seen = new_loader, fails_at, []

    def training_step(self, batch):
        if self.global_step == self.fails_at:
            raise MemoryError
        self.seen += batch["id"].tolist()
        return self.weight.sum()

    def validation_step(self, batch):
        pass

    def val_dataloader(self):
        return [0]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(module, *callbacks, resume=None, **options):
    callbacks = [pickle.loads(pickle.dumps(shuffled.torch.lightning_callback())), *callbacks]
    options = {"max_epochs": EPOCHS, "enable_checkpointing": len(callbacks) > 1} | options
    trainer(callbacks=callbacks, **options).fit(module, ckpt_path=resume)
    return module.seen


def checkpoints(module, folder, when, **options):
    """By their step, without the last."""
    fit(module, ModelCheckpoint(folder, "{step}", save_top_k=-1, **when), **options)
    found = {int(path.stem.split("=")[1]): path for path in folder.glob("*.ckpt")}
    assert len(found) > 1
    return {step: found[step] for step in sorted(found)[:-1]}


KINDS = {
    "after steps": ({"every_n_train_steps": 3}, {}),
    "after epochs": ({}, {}),
    "after epochs, with max_steps": ({}, {"max_epochs": -1, "max_steps": EPOCHS * STEPS}),
    "after validation": ({}, {"val_check_interval": 3}),
    "with new loaders": ({}, {"reload_dataloaders_every_n_epochs": 1}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_lightning_resumes_at_the_row_of_each_checkpoint(new_loader, tmp_path, kind):
    (when, options), expected = KINDS[kind], unbroken(new_loader)
    saved = checkpoints(module := Module(new_loader), tmp_path, when, **options)
    assert module.seen == expected
    for step, path in saved.items():
        assert fit(Module(new_loader), resume=path, **options) == expected[step * BATCH :], step


def test_lightning_repeats_the_step_that_failed(new_loader, tmp_path):
    with pytest.raises(MemoryError):
        fit(Module(new_loader, fails_at=8), OnExceptionCheckpoint(tmp_path))
    seen = fit(Module(new_loader), resume=tmp_path / "on_exception.ckpt")
    assert seen == unbroken(new_loader)[8 * BATCH :]


@only_a_dataset
@pytest.mark.parametrize("size", [2, 8])
def test_lightning_finishes_the_epoch_with_another_batch_size(new_loader, tmp_path, size):
    for step, path in checkpoints(Module(new_loader), tmp_path, {"every_n_train_steps": 4}).items():
        seen = fit(Module(lambda: new_loader(size)), resume=path)
        assert seen == unbroken(new_loader)[step * BATCH :], step


@only_a_dataset
def test_an_epoch_that_lightning_cuts_short_is_followed_by_the_next(new_loader):
    rows = unbroken(new_loader)
    expected = [n for first in range(0, len(rows), ROWS) for n in rows[first : first + 2 * BATCH]]
    assert fit(Module(new_loader), limit_train_batches=2) == expected


@only_a_dataset
def test_a_loader_that_lightning_replaces_unannounced_is_an_error(new_loader, tmp_path):
    saved = checkpoints(Module(new_loader), tmp_path, {"every_n_train_steps": STEPS})
    with pytest.raises(shuffled.ShuffledError, match="make the loader in setup"):
        fit(Module(new_loader), resume=saved[STEPS], reload_dataloaders_every_n_epochs=1)


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, id):
        self.seen += id.tolist()
        return {"loss": self.weight.sum()}


def train(loader, folder, resume=None, **options):
    pytest.importorskip("torch", "2.6", "Trainer needs torch 2.6")
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(folder, num_train_epochs=EPOCHS, **quiet | options)
    made = transformers.Trainer(Model(), arguments)
    shuffled.torch.feed_trainer(made, loader)
    made.train(resume and str(resume))
    return made.model.seen, [entry["epoch"] for entry in made.state.log_history]


@pytest.mark.parametrize(
    ("options", "batches_by_step"),
    [
        ({"save_steps": 4}, {4: 4, 12: 12}),
        ({"save_strategy": "epoch"}, {6: 6}),
        ({"save_steps": 1, "gradient_accumulation_steps": 4}, {1: 4, 2: 6, 3: 10}),
    ],
    ids=["after steps", "after epochs", "with accumulation"],
)
def test_trainer_resumes_at_the_row_of_each_checkpoint(
    new_loader, tmp_path, options, batches_by_step
):
    seen, epochs = train(new_loader(), tmp_path, **options)
    assert seen == unbroken(new_loader)
    for step, batches in batches_by_step.items():
        resumed = train(
            new_loader(), tmp_path / "again", tmp_path / f"checkpoint-{step}", **options
        )
        assert resumed == (seen[batches * BATCH :], pytest.approx(epochs))


@only_a_dataset
def test_trainer_goes_on_at_the_row_with_another_batch_size(new_loader, tmp_path):
    seen, _ = train(new_loader(), tmp_path, save_steps=5)
    options = {"save_strategy": "no", "max_steps": 15}
    assert train(new_loader(2), tmp_path, tmp_path / "checkpoint-10", **options)[0] == seen[40:50]
    larger, _ = train(new_loader(8), tmp_path, tmp_path / "checkpoint-5", **options)
    assert larger[: len(seen) - 20] == seen[20:]


@only_a_dataset
def test_trainer_neither_adds_nor_skips_an_epoch_after_another_batch_size(
    new_loader, tmp_path, caplog
):
    seen, _ = train(new_loader(), tmp_path, save_steps=14)
    resume = {"folder": tmp_path, "resume": tmp_path / "checkpoint-14", "save_strategy": "no"}
    assert train(new_loader(2), **resume)[0] == seen[14 * BATCH :]
    assert "about 0.5 times the rows" in caplog.text


@only_a_dataset
@pytest.mark.parametrize("step", [4, 6, 7, 14])
def test_trainer_refuses_to_end_early_and_names_the_steps_that_give_all_rows(
    new_loader, tmp_path, step
):
    seen, _ = train(new_loader(), tmp_path, save_steps=step)
    resume = {"folder": tmp_path, "resume": tmp_path / f"checkpoint-{step}", "save_strategy": "no"}
    with pytest.raises(ValueError, match="would end before the last rows") as caught:
        train(new_loader(8), **resume)
    steps = int(str(caught.value).rpartition("max_steps=")[2])
    assert train(new_loader(8), max_steps=steps, **resume)[0] == seen[step * BATCH :]


@only_a_dataset
def test_trainer_must_know_of_the_ranks_that_share_the_rows(new_loader, tmp_path, monkeypatch):
    made = transformers.Trainer(Model(), transformers.TrainingArguments(tmp_path, use_cpu=True))
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="use_cpu=True"):
        shuffled.torch.feed_trainer(made, new_loader())


@only_a_dataset
def test_trainer_refuses_a_checkpoint_without_a_position(new_loader, tmp_path):
    train(new_loader(), tmp_path, max_steps=2, save_steps=1)
    path = tmp_path / "checkpoint-1" / "trainer_state.json"
    del (state := json.loads(path.read_text()))["stateful_callbacks"]["shuffled"]
    path.write_text(json.dumps(state))
    with pytest.raises(ValueError, match="written without feed_trainer"):
        train(new_loader(), tmp_path, path.parent)


def test_both_frameworks_refuse_a_stream_without_steps(client, tmp_path):
    stream = client.stream_from_files("s", write_parquet(tmp_path / "data", [8]))
    with pytest.raises(TypeError, match="steps="):
        fit(Module(lambda: shuffled.torch.DataLoader(stream, 2, seed=7)))
    with pytest.raises(TypeError, match="steps="):
        train(shuffled.torch.DataLoader(stream, 2, seed=7), tmp_path)
