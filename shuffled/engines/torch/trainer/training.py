"""Lets Hugging Face's Trainer read a data loader, and keep its position in the checkpoints."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from shuffled.engines.torch.data_loader import DataLoader
from shuffled.engines.torch.trainer.evaluation import Evaluations, check_evaluation_loader
from shuffled.engines.torch.trainer.models import PackedRows, share_batches

log = logging.getLogger("shuffled")

_KEY = "shuffled"  # The position has this key among the callbacks' states in trainer_state.json.


def feed_trainer(
    trainer: Any,
    batches: DataLoader,
    eval_batches: DataLoader | dict[str, DataLoader] | None = None,
) -> None:
    """Make Hugging Face's `Trainer` train on a `DataLoader`, and resume it at the exact row.

    Each checkpoint then holds the loader's position, and the trainer no longer skips batches when
    it resumes. Its `train_dataset`, its batch sizes and its `data_collator` are not used for these
    loaders. Ranks that hold parts of one model get the same batches. For rows that were packed
    with `positions=True`, the model's `use_cache` is turned off.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass.
        batches: The loader to train on. Its batches are the keyword arguments of the model.
        eval_batches: The loader to evaluate on, or a dict of them. Each evaluation counts each row
            once, and its loss is the mean over all labels that are not -100. It takes the place of
            the trainer's `eval_dataset`. With an `eval_strategy`, `Trainer` itself demands that
            argument, so give it `[]`. The trainer's `evaluate` and `predict` also take a loader.

    Raises:
        TypeError: `batches` reads a stream or a mixture, and was not given `steps`.
        ValueError: A loader's ranks do not fit the way in which the model is divided, or
            `eval_batches` was given a `tail`.
    """
    from transformers import TrainerCallback

    if not isinstance(batches, DataLoader):
        raise TypeError(f"batches must be a shuffled.torch.DataLoader, not {batches!r}")
    share_batches(trainer, batches)
    len(batches)  # Trainer would swallow this error.
    if eval_batches is not None:
        for loader in eval_batches.values() if isinstance(eval_batches, dict) else [eval_batches]:
            check_evaluation_loader(trainer, loader)
        trainer.eval_dataset = eval_batches
    Evaluations.install(trainer, batches)
    trainer.args.ignore_data_skip = True
    trainer.get_train_dataloader = lambda: _TrainerBatches(trainer, batches)
    for callback in list(trainer.callback_handler.callbacks):
        if isinstance(callback, _TrainerCheckpoint):
            trainer.remove_callback(callback)
    trainer.add_callback(
        type("ShuffledPosition", (_TrainerCheckpoint, TrainerCallback), {})(batches)
    )


class _TrainerBatches:
    """This is the loader as Trainer sees it.

    It lacks `set_epoch`, since Trainer miscounts the epochs after a resume on other ranks.
    """

    def __init__(self, trainer: Any, loader: DataLoader) -> None:
        self._trainer, self._loader = trainer, loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        keep_apart = PackedRows(self._trainer.model).keep_apart
        # Trainer takes an empty loop for the end of all training.
        if self._loader._count_steps_done() == len(self):
            yield from map(keep_apart, self._loader)
        yield from map(keep_apart, self._loader)


class _TrainerCheckpoint:
    """This callback keeps the loader's position in Trainer's state, and restores it from there."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader
        self._last_epoch = math.inf  # The training ends once the loader has left this epoch.

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._last_epoch = math.inf
        if _KEY in state.stateful_callbacks:
            self._loader.load_state_dict(state.stateful_callbacks[_KEY])
            if args.max_steps < 0 and self._loader._steps is None and state.epoch:
                self._check_end(args, state)
        elif state.global_step:
            raise ValueError(
                "the checkpoint was written without feed_trainer, so it does not say which rows "
                "were seen: load only its model, and begin a new training"
            )
        state.stateful_callbacks[_KEY] = self._loader._state_for_framework()

    def _check_end(self, args: Any, state: Any) -> None:
        """Trainer ends by its count of steps, which another number of rows in a step upsets."""
        steps = math.ceil(len(self._loader) / args.gradient_accumulation_steps)
        if abs(state.epoch * steps - state.global_step) < 1:
            return
        self._last_epoch = self._loader.current_epoch + args.num_train_epochs - int(state.epoch) - 1
        ratio = state.global_step / (state.epoch * steps)
        problem = (
            f"a step has about {ratio:.2g} times the rows that it had before the checkpoint, and "
            "Trainer counts steps"
        )
        done = self._loader._count_steps_done() or 0
        left = math.ceil((len(self._loader) - done) / args.gradient_accumulation_steps)
        left += math.ceil((self._last_epoch - self._loader.current_epoch) * steps)
        advice = (
            "keep the product of ranks, batch size and accumulation, or pass "
            f"max_steps={state.global_step + left}"
        )
        if state.global_step + left > state.max_steps and left > 0:
            raise ValueError(f"{problem}, so it would end before the last rows: {advice}")
        if ratio < 1:
            log.warning(
                "%s, so it does not lower the learning rate to its end: %s", problem, advice
            )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._loader.current_epoch >= self._last_epoch + 1:
            control.should_training_stop = True
        state.stateful_callbacks[_KEY] = self._loader._state_for_framework()
        steps, done = len(self._loader), self._loader._count_steps_done()
        # Trainer counts the share of the epoch from where it resumed.
        state.epoch = math.ceil(state.epoch) - 1 + (steps if done is None else done) / steps
