"""Lets Hugging Face's Trainer read a data loader, and keep its position in the checkpoints."""

import math
from collections.abc import Iterator
from typing import Any

from shuffled.engines.torch.data_loader import DataLoader

_KEY = "shuffled"  # The position has this key among the callbacks' states in trainer_state.json.


def feed_trainer(trainer: Any, loader: DataLoader) -> None:
    """Make Hugging Face's `Trainer` train on a `DataLoader`, and resume it at the exact row.

    Each checkpoint then holds the loader's position, and the trainer no longer skips batches when
    it resumes. Its `train_dataset`, its batch size and its `data_collator` are not used to train.

    Args:
        trainer: A `transformers.Trainer`, or an instance of a subclass.
        loader: Its batches are the keyword arguments of the model.

    Raises:
        TypeError: The loader reads a stream or a mixture, and was not given `steps`.
    """
    from transformers import TrainerCallback

    if not isinstance(loader, DataLoader):
        raise TypeError(f"loader must be a shuffled.torch.DataLoader, not {loader!r}")
    len(loader)  # Trainer would swallow this error.
    trainer.args.ignore_data_skip = True
    trainer.get_train_dataloader = lambda: _TrainerBatches(loader)
    trainer.add_callback(
        type("ShuffledPosition", (_TrainerCheckpoint, TrainerCallback), {})(loader)
    )


class _TrainerBatches:
    """This is the loader as Trainer sees it.

    It lacks `set_epoch`, since Trainer miscounts the epochs after a resume on other ranks.
    """

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Trainer takes an empty loop for the end of all training.
        if self._loader._count_steps_done() == len(self):
            yield from self._loader
        yield from self._loader


class _TrainerCheckpoint:
    """This callback keeps the loader's position in Trainer's state, and restores it from there."""

    def __init__(self, loader: DataLoader) -> None:
        self._loader = loader

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if _KEY in state.stateful_callbacks:
            self._loader.load_state_dict(state.stateful_callbacks[_KEY])
        elif state.global_step:
            raise ValueError(
                "the checkpoint was written without feed_trainer, so it does not say which rows "
                "were seen: load only its model, and begin a new training"
            )
        state.stateful_callbacks[_KEY] = self._loader.state_dict()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.stateful_callbacks[_KEY] = self._loader.state_dict()
        steps, done = len(self._loader), self._loader._count_steps_done()
        # Trainer counts the share of the epoch from where it resumed.
        state.epoch = math.ceil(state.epoch) - 1 + (steps if done is None else done) / steps
