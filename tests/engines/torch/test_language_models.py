"""Packed rows in real transformers models, and Trainer's evaluation on a loader."""

import types
import warnings

import pyarrow as pa
import pytest

import shuffled
from tests.engines.torch.launch import reports, torchrun
from tests.loader.corpora import write_jsonl

with warnings.catch_warnings(action="ignore"):
    pytest.importorskip("torch", "2.6", "Trainer needs torch 2.6")
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

import torch

from tests.engines.torch import evaluations
from tests.engines.torch.evaluations import (
    ROWS,
    dataset_of,
    loader_of,
    loss_one_by_one,
    sequences,
    tiny,
    trainer_of,
)

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore")]

ALL = list(range(ROWS))


@pytest.fixture
def dataset(client):
    return dataset_of(client, "rows", pa.table(sequences()))


@pytest.fixture
def packed(client):
    return dataset_of(client, "packed", shuffled.pack(sequences(), 16, whole=True, positions=True))


@pytest.fixture(scope="module")
def loss():
    return pytest.approx(loss_one_by_one(tiny(), sequences()), rel=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("length", [8, 16, 128])
def test_the_loss_on_packed_rows_is_that_of_their_sequences_one_by_one(loss, length, attention):
    rows = shuffled.pack(sequences(), length, whole=True, positions=True)
    batch = {name: torch.from_numpy(each) for name, each in rows.items()}
    assert tiny(attn_implementation=attention)(**batch, use_cache=False).loss.item() == loss


def test_the_parts_of_a_sequence_that_was_cut_are_apart_too():
    rows = shuffled.pack([[1, 2, 3], [4, 5, 6, 7], [8, 9]], 5, separator=0, positions=True)
    parts = [[1, 2, 3, 0], [4], [5, 6, 7, 0], [8], [9, 0]]
    expected = loss_one_by_one(model := tiny(), {"input_ids": parts, "labels": parts})
    batch = {name: torch.from_numpy(each) for name, each in rows.items()}
    assert model(**batch, use_cache=False).loss.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("method", "metric"), [("train", "train_loss"), ("evaluate", "eval_loss")])
def test_trainer_turns_off_the_cache_for_packed_rows(packed, tmp_path, loss, method, metric):
    trainer = trainer_of(tiny(), tmp_path, {"max_steps": 1})
    trainer.model.config.use_cache = True
    loaders = loader_of(packed, 99, pad=None), loader_of(packed, 3, pad=None)
    shuffled.torch.feed_trainer(trainer, *loaders)
    getattr(trainer, method)()
    assert trainer.state.log_history[-1][metric] == loss


def test_flash_attention_is_told_where_the_sequences_of_several_rows_begin(packed, tmp_path, loss):
    def attend(module, query, key, value, mask, *, cu_seq_lens_q, max_length_q, **_):
        """This does with the lengths what the flash kernel does, which needs a GPU."""
        lengths = cu_seq_lens_q.diff().tolist()
        assert (mask, max_length_q) == (None, max(lengths))
        parts = (
            each.transpose(0, 1).flatten(1, 2).split(lengths, 1) for each in (query, key, value)
        )
        attention = torch.nn.functional.scaled_dot_product_attention
        joined = torch.cat(
            [attention(*each, is_causal=True) for each in zip(*parts, strict=True)], 1
        )
        return joined.transpose(0, 1).unflatten(0, (len(query), -1)), None

    transformers.AttentionInterface.register("like_flash", attend)
    trainer = trainer_of(tiny(), tmp_path)
    trainer.model.config._attn_implementation = "like_flash"
    shuffled.torch.feed_trainer(trainer, loader_of(packed, 99), loader_of(packed, 99))
    assert trainer.evaluate()["eval_loss"] == loss


@pytest.mark.parametrize("kind", ["Bloom", "Llama"])
def test_a_model_that_would_join_packed_sequences_is_refused(packed, tmp_path, kind):
    trainer = trainer_of(tiny(kind), tmp_path)
    if kind == "Llama":
        trainer.model.config.layer_types = ["full_attention", "linear_attention"]
    shuffled.torch.feed_trainer(trainer, loader_of(packed, 2))
    with pytest.raises(ValueError, match=f"{kind}ForCausalLM does not keep sequences apart"):
        trainer.train()


def test_each_evaluation_on_four_ranks_counts_each_row_once(tmp_path, loss):
    imports = "transformers.trainer", "transformers.models.llama.modeling_llama"
    torchrun(4, evaluations.__file__, tmp_path, imports=imports)
    found = reports(tmp_path, "found")
    for cases in found:
        for name, case in cases.items():
            assert (case["losses"], case["seen"]) == ([loss, loss], [ALL, ALL]), name
    first, second, third, fourth = (cases["two parts"]["own"] for cases in found)
    assert (first, third, {*first, *third}) == (second, fourth, set(ALL))


def test_trainer_evaluates_while_it_trains_and_keeps_its_own_datasets(dataset, tmp_path, loss):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "max_steps": 6, "learning_rate": 0}
    validation = loader_of(dataset, 4, seed=5)
    trainer = trainer_of(tiny(), tmp_path, settings, eval_dataset=validation)
    shuffled.torch.feed_trainer(trainer, loader_of(dataset, 9))
    shuffled.torch.feed_trainer(trainer, loader_of(dataset, 2), validation)
    trainer.train()
    assert [e["eval_loss"] for e in trainer.state.log_history if "eval_loss" in e] == [loss] * 3
    own = {"input_ids": [[1, 2, 3]], "labels": [[1, 2, 3]]}
    of_trainer = trainer.evaluate(pa.table(own).to_pylist())["eval_loss"]
    assert of_trainer == pytest.approx(loss_one_by_one(tiny(), own))


def test_a_stream_a_dict_of_loaders_and_predictions(client, dataset, tmp_path, loss):
    write_jsonl(tmp_path / "rows" / "a.jsonl", pa.table(sequences()).to_pylist())
    stream = client.stream_from_files("stream", tmp_path / "rows")
    trainer = trainer_of(tiny(), tmp_path)
    loaders = {"a": loader_of(dataset, 4), "b": loader_of(stream, 3)}
    shuffled.torch.feed_trainer(trainer, loader_of(dataset, 2), loaders)
    metrics = trainer.evaluate()
    assert (metrics["eval_a_loss"], metrics["eval_b_loss"]) == (loss, loss)
    predicted = trainer.predict(loaders["b"])
    assert (predicted.label_ids[:, 0].tolist(), predicted.metrics["test_loss"]) == (ALL, loss)


def test_metrics_of_each_batch_hear_of_the_last_one_and_not_of_a_repeat(dataset, tmp_path):
    calls = []

    def metrics(results, compute_result):
        calls.append((results.label_ids[:, 0].tolist(), compute_result))
        return {}

    trainer = trainer_of(tiny(), tmp_path, {"batch_eval_metrics": True}, compute_metrics=metrics)
    validation = loader_of(dataset, 1, rank=3, world_size=4)
    shuffled.torch.feed_trainer(trainer, loader_of(dataset, 2), validation)
    trainer.evaluate()
    assert calls == [([3], False), ([7], True)]


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (x - labels).square().mean(), "predictions": x}


def test_the_loss_of_a_model_with_one_label_for_each_row_is_the_mean_over_rows(client, tmp_path):
    rows = dataset_of(client, "rows", pa.table({"x": [1.0, 2.0, 6.0], "labels": [0.0] * 3}))
    trainer = trainer_of(Regression(1, 1), tmp_path)
    shuffled.torch.feed_trainer(trainer, *(loader_of(rows, 2, pad=None) for _ in range(2)))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(41 / 3)


def test_loaders_that_would_give_wrong_rows_are_refused(dataset, tmp_path):
    trainer, batches = trainer_of(tiny(), tmp_path), loader_of(dataset, 2)
    with pytest.raises(TypeError, match="eval_batches must be"):
        shuffled.torch.feed_trainer(trainer, batches, dataset)
    with pytest.raises(ValueError, match="leave out tail"):
        shuffled.torch.feed_trainer(trainer, batches, loader_of(dataset, 2, tail="drop"))
    shuffled.torch.feed_trainer(trainer, batches, batches)
    with pytest.raises(ValueError, match="make a second DataLoader"):
        trainer.evaluate()

    context = types.SimpleNamespace(tp_size=1, cp_size=2)
    trainer.accelerator = types.SimpleNamespace(
        process_index=3, num_processes=4, parallelism_config=context
    )
    with pytest.raises(ValueError, match="must read as rank 1 of 2, but the loader has"):
        shuffled.torch.feed_trainer(trainer, loader_of(dataset, 2, rank=3, world_size=4))
    trainer.model.config.distributed_config = types.SimpleNamespace(pp_size=2)
    with pytest.raises(ValueError, match="stages of a pipeline.*group="):
        shuffled.torch.feed_trainer(trainer, loader_of(dataset, 2, rank=3, world_size=4))
