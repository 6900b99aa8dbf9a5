"""The callback that keeps the position of data loaders in Lightning's checkpoints."""

import functools
import importlib
import sys
from typing import Any

from shuffled.base.errors import ShuffledError
from shuffled.engines.torch.data_loader import DataLoader

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")  # Each accepts only its own callbacks.


def lightning_callback() -> Any:
    """Make a callback with which Lightning resumes a `DataLoader` at the exact row.

    Without it, a checkpoint from the end of an epoch starts the loader at its first row again.

    Returns:
        A callback for the `callbacks` of Lightning's `Trainer`. It finds the training loaders.
    """
    packages = tuple(name for name in _PACKAGES if name in sys.modules) or _PACKAGES[:1]
    return _callback_class(packages)()


@functools.cache
def _callback_class(packages: tuple[str, ...]) -> type:
    bases = (importlib.import_module(name).Callback for name in packages)
    return type("ShuffledPosition", (_LightningCheckpoint, *bases), {})


class _LightningCheckpoint:
    """This callback saves the training loaders' positions in a checkpoint, and restores them."""

    def __init__(self) -> None:
        self._loaders: list[DataLoader] = []
        # These are from the last whole step, as a checkpoint may also follow a step that failed.
        self._states: list[dict[str, Any]] = []

    def __reduce__(self) -> tuple[object, ...]:
        return lightning_callback, (), {"_states": self._states}

    def state_dict(self) -> dict[str, Any]:
        return {"loaders": self._states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaders, self._states = [], state["loaders"]

    def setup(self, trainer: Any, _: Any, stage: str) -> None:
        if stage == "fit":  # A further `fit` may have other data.
            self._loaders, self._states = [], []

    def on_train_start(self, trainer: Any, _: Any) -> None:
        self._take_up(trainer)
        if isinstance(trainer.train_dataloader, DataLoader):
            _count_anew(trainer, trainer.train_dataloader)

    def on_train_epoch_start(self, trainer: Any, _: Any) -> None:
        self._take_up(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if _loaders_in(trainer.train_dataloader) != self._loaders:
            raise ShuffledError(
                "Lightning has replaced the resumed loader by one that starts at its first row: "
                "make the loader in setup, and return that one from train_dataloader"
            )

    def on_train_batch_end(self, *_: Any) -> None:
        self._states = [loader._state_for_framework() for loader in self._loaders]

    def _take_up(self, trainer: Any) -> None:
        loaders = _loaders_in(trainer.train_dataloader)
        for loader in loaders:
            len(loader)  # Without a length, Lightning would take batches ahead of the checkpoint.
        if loaders != self._loaders:
            for loader, state in zip(loaders, self._states, strict=False):
                try:
                    loader.load_state_dict(state)
                except ValueError:
                    if not trainer.reload_dataloaders_every_n_epochs:  # That may bring other data.
                        raise
        for loader in loaders:
            if loader.current_epoch < trainer.current_epoch:  # `limit_train_batches` does this.
                loader.set_epoch(trainer.current_epoch)
        self._loaders = loaders
        self.on_train_batch_end()


def _loaders_in(given: Any) -> list[DataLoader]:
    if isinstance(given, dict | list | tuple):
        inner = given.values() if isinstance(given, dict) else given
        return [loader for each in inner for loader in _loaders_in(each)]
    return [given] if isinstance(given, DataLoader) else []


def _count_anew(trainer: Any, loader: DataLoader) -> None:
    """Lightning ends an epoch by its count of batches, which other ranks or sizes make wrong."""
    counts = trainer.fit_loop.epoch_loop.batch_progress.current
    if counts.processed and trainer.num_training_batches == len(loader):
        done = loader._count_steps_done()
        shift = (len(loader) if done is None else done) - counts.processed
        for name in ("ready", "started", "processed", "completed"):
            setattr(counts, name, getattr(counts, name) + shift)
