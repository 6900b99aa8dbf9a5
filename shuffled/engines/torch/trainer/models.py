"""What a Trainer's model needs of a loader: which ranks share batches, and how rows are packed."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from shuffled.engines.torch.data_loader import DataLoader
from shuffled.loader.packing.sequences import MASK, POSITIONS

# These kinds of layers carry a state from each token to the next, whatever its position.
_RECURRENT_LAYERS = {"conv", "hybrid", "hybrid_sliding", "linear_attention", "mamba"}


def count_model_parts(trainer: Any) -> tuple[int, int]:
    """Return among how many ranks the model's tensors are divided, and among how many a row is."""
    config = getattr(trainer.accelerator, "parallelism_config", None)
    tensor_parts = trainer.get_tp_size() if hasattr(trainer, "get_tp_size") else 1
    return max(tensor_parts, getattr(config, "tp_size", 1)), getattr(config, "cp_size", 1)


def share_batches(trainer: Any, loader: DataLoader) -> None:
    """Give the same batches to the ranks that hold one model. Their numbers are consecutive."""
    tensor_parts, row_parts = count_model_parts(trainer)
    layout = getattr(getattr(trainer.model, "config", None), "distributed_config", None)
    if (getattr(layout, "pp_size", None) or 1) > 1:
        if loader._batching.world_size == trainer.accelerator.num_processes:
            raise ValueError(
                "the stages of a pipeline need the same batches, and Trainer does not say which "
                "ranks those are: give the DataLoader the data-parallel process group as group="
            )
    elif (parts := tensor_parts * row_parts) > 1:
        accelerator = trainer.accelerator
        loader._adopt_ranks(accelerator.process_index // parts, accelerator.num_processes // parts)
    elif not any(loader._ranks_from) and (
        trainer.accelerator.num_processes == 1 < (ranks := loader._batching.world_size)
    ):
        raise ValueError(
            f"this job has {ranks} ranks, but Trainer takes each for a job of its own, so each "
            "would train another model on a part of the rows: without a GPU, pass use_cpu=True to "
            "TrainingArguments"
        )


class PackedRows:
    """This keeps the sequences of packed rows from attending to each other in a model.

    A row is packed if it has positions and no mask. A transformers model then finds the sequences
    by itself, but not while it keeps a cache, and with flash attention only in a batch of one row.
    """

    def __init__(self, model: Any) -> None:
        self._model = model
        self._uses_flash: bool | None = None  # The first packed batch settles this.

    def keep_apart(self, batch: Any) -> Any:
        """Return the batch as the model needs it."""
        if not isinstance(batch, Mapping) or MASK in batch:
            return batch
        positions = batch.get(POSITIONS)
        if not isinstance(positions, torch.Tensor) or positions.ndim != 2:
            return batch
        if self._uses_flash is None:
            self._uses_flash = self._prepare_model()
        return _flash_arguments(batch) if self._uses_flash and len(positions) > 1 else batch

    def _prepare_model(self) -> bool:
        """Turn off the model's cache, and return whether it uses flash attention."""
        from transformers import PreTrainedModel

        models = [each for each in self._model.modules() if isinstance(each, PreTrainedModel)]
        for model in models:
            model.config.use_cache = False
        if models and not _keep_sequences_apart(models):
            raise ValueError(
                f"{type(models[0]).__name__} does not keep sequences apart by their position_ids, "
                "so those of a packed row would attend to each other. To allow that, pack without "
                "positions=True. To prevent it, do not pack, and give the DataLoader pad="
            )
        return any("flash" in (model.config._attn_implementation or "") for model in models)


def _keep_sequences_apart(models: list[Any]) -> bool:
    """Tell whether a model and its parts take positions, and mix tokens only by attention."""
    layers = {kind for each in models for kind in getattr(each.config, "layer_types", None) or ()}
    takes_positions = any(POSITIONS in inspect.signature(e.forward).parameters for e in models)
    return takes_positions and layers.isdisjoint(_RECURRENT_LAYERS)


def _flash_arguments(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Add where each sequence begins among the tokens of all rows."""
    begins = batch[POSITIONS] == 0
    begins[:, 0] = True
    ends = torch.nn.functional.pad(begins.reshape(-1), (0, 1), value=True)
    bounds = ends.nonzero().reshape(-1).int()
    longest = int(bounds.diff().max())
    lengths = {"max_length_q": longest, "max_length_k": longest}
    return {**batch, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, **lengths}
