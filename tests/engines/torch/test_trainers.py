"""`init` and the `BatchSampler` under Lightning and Accelerate."""

import os
import subprocess
import warnings

import pytest

from tests.engines.torch.launch import ENVIRONMENT, python, reports, torchrun

with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("lightning")
    pytest.importorskip("accelerate")

from accelerate.data_loader import prepare_data_loader
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import shuffled
from tests.engines.torch import trainers
from tests.engines.torch.trainers import BATCH, ROWS, SEED, Recorder, numbers, trainer

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore")]

STEPS = ROWS // BATCH
IMPORTS = "lightning", "accelerate", "torch._dynamo"


def order(dataset, epoch, **place):
    loader = dataset.loader(BATCH, seed=SEED, **place)
    return [batch["id"].tolist() for batch in loader.epoch(epoch)]


CHECKPOINTS = {
    "after an epoch": ({}, {}),
    "after the last step of an epoch": ({"every_n_train_steps": STEPS}, {}),
    "with max_steps": ({}, {"max_epochs": -1, "max_steps": 2 * STEPS}),
    "after validation": ({"save_on_train_epoch_end": False}, {"limit_val_batches": 1}),
}


def resumed(dataset, folder, when, first_options, **options):
    """The rows of each epoch up to the fourth, after a resume from the end of the second."""
    saver = ModelCheckpoint(folder, **when)
    settings = {"max_epochs": 2, "enable_checkpointing": True, "limit_val_batches": 0}
    trainer(callbacks=saver, **settings | first_options).fit(Validated(dataset))
    model = Validated(dataset, **options)
    settings = {"limit_val_batches": first_options.get("limit_val_batches", 0)}
    second = trainer(max_epochs=4, reload_dataloaders_every_n_epochs=model.sets_epoch, **settings)
    second.fit(model, ckpt_path=saver.best_model_path)
    return model.seen


class Validated(Recorder):
    def val_dataloader(self):
        return self.train_dataloader()

    def validation_step(self, batch):
        pass


@pytest.mark.parametrize("options", [{}, {"workers": 1}, {"workers": 1, "sets_epoch": 1}], ids=str)
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_lightning_resumes_with_the_order_of_its_epoch(client, tmp_path, kind, options):
    seen = resumed(dataset := numbers(client), tmp_path, *CHECKPOINTS[kind], **options)
    assert seen == {epoch: order(dataset, epoch) for epoch in (2, 3)}


@pytest.mark.parametrize("workers", [0, 1])
def test_lightning_cannot_resume_a_sampler_within_an_epoch(client, tmp_path, workers):
    with pytest.raises(shuffled.ShuffledError, match="from step 3 of an epoch.*lightning_callback"):
        resumed(numbers(client), tmp_path, {"every_n_train_steps": 11}, {}, workers=workers)


def prepared(dataset, process, size=BATCH, **place):
    sampler = shuffled.torch.BatchSampler(dataset, size, seed=SEED, **place)
    loader = DataLoader(shuffled.torch.RowDataset(dataset), batch_sampler=sampler)
    return sampler, prepare_data_loader(loader, num_processes=3, process_index=process)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.mark.parametrize("size", [1, 4, 5])
@pytest.mark.parametrize("knows_ranks", [False, True])
def test_accelerate_gives_each_rank_its_own_batches(client, size, knows_ranks):
    dataset = numbers(client)
    for rank in range(3):
        place = {"rank": rank, "world_size": 3}
        _, batches = prepared(dataset, rank, size, **place if knows_ranks else {})
        plain = dataset.loader(size, seed=SEED, **place)
        assert (len(batches), ids(batches), ids(batches)) == (len(plain), ids(plain), ids(plain))


def test_accelerate_goes_on_from_the_epoch_or_the_checkpoint_of_the_sampler(client):
    plain = (dataset := numbers(client)).loader(BATCH, seed=SEED, rank=1, world_size=3)
    sampler, batches = prepared(dataset, 1)
    sampler.set_epoch(3)
    assert [ids(batches), ids(batches)] == [ids(plain.epoch(3)), ids(plain.epoch(4))]
    next(iter(plain))
    sampler, batches = prepared(dataset, 1)
    sampler.load_state_dict(plain.state_dict())
    assert [ids(batches), ids(batches)] == [ids(plain), ids(plain)]


def test_accelerate_refuses_a_sampler_for_another_number_of_ranks(client):
    with pytest.raises(ValueError, match="has world_size=2.*pass rank=1, world_size=3"):
        ids(prepared(numbers(client), 1, rank=1, world_size=2)[1])


def test_accelerate_divides_the_batches_of_the_epoch_that_it_was_given(client, tmp_path):
    torchrun(2, trainers.__file__, "prepared", tmp_path, imports=IMPORTS)
    dataset = numbers(client)
    assert reports(tmp_path, "seen") == [order(dataset, 5, rank=r, world_size=2) for r in (0, 1)]


def launch(function, folder):
    command = [*python(*IMPORTS), trainers.__file__, function, folder]
    return subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)


def test_the_ranks_of_lightnings_launcher_share_a_cluster_that_they_start_in_setup(
    client, tmp_path
):
    assert (done := launch("in_setup", tmp_path)).returncode == 0, done.stderr
    dataset = numbers(client)
    assert reports(tmp_path, "seen") == [order(dataset, 0, rank=r, world_size=2) for r in (0, 1)]


def test_a_call_before_lightning_has_formed_the_job_says_where_it_belongs(tmp_path):
    assert (done := launch("at_the_top", tmp_path)).returncode != 0
    assert "call shuffled.torch.init inside the setup method" in done.stderr
