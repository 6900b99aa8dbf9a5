"""`init` and the `BatchSampler` under Lightning and Accelerate."""

import os
import subprocess
import warnings

import pytest

from tests.engines.torch.launch import ENVIRONMENT, python, reports, torchrun

with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("lightning")
    pytest.importorskip("accelerate")

from tests.engines.torch import trainers
from tests.engines.torch.trainers import BATCH, SEED, Recorder, numbers, trainer

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore")]

IMPORTS = "lightning", "accelerate", "torch._dynamo"


def order(dataset, epoch, **place):
    loader = dataset.loader(BATCH, seed=SEED, **place)
    return [batch["id"].tolist() for batch in loader.epoch(epoch)]


def resumed(dataset, folder, **options):
    """The rows of epochs 2 and 3, after a resume from the checkpoint that Lightning writes."""
    first = trainer(max_epochs=2, enable_checkpointing=True, default_root_dir=folder)
    first.fit(Recorder(dataset))
    [checkpoint] = folder.rglob("*.ckpt")
    model = Recorder(dataset, **options)
    second = trainer(max_epochs=4, reload_dataloaders_every_n_epochs=int(model.sets_epoch))
    second.fit(model, ckpt_path=checkpoint)
    return model.seen


@pytest.mark.parametrize("options", [{}, {"workers": 1, "sets_epoch": True}], ids=str)
def test_lightning_resumes_with_the_order_of_its_epoch(client, tmp_path, caplog, options):
    dataset = numbers(client)
    assert resumed(dataset, tmp_path, **options) == {e: order(dataset, e) for e in (2, 3)}
    assert "had begun epoch" not in caplog.text


def test_workers_that_lightning_starts_on_another_epoch_do_not_pass_in_silence(
    client, tmp_path, caplog
):
    seen = resumed(dataset := numbers(client), tmp_path, workers=1)
    assert seen[3] == order(dataset, 3)
    assert (seen[2] != order(dataset, 2)) == ("had begun epoch 0" in caplog.text)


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
