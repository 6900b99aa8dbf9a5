"""Makes each row count once when a Trainer evaluates or predicts on a data loader.

Trainer expects batches of one size on all ranks, and takes the mean of their losses. A loader's
last batches are shorter and may repeat a row. So while Trainer's own loop runs, this module gathers
the ranks' results for it, and weighs each loss by the labels that it is the mean of.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shuffled.engines.torch.data_loader import DataLoader
from shuffled.engines.torch.trainer.models import PackedRows, count_model_parts, share_batches
from shuffled.loader.packing.rows import IGNORED_LABEL
from shuffled.loader.packing.sequences import LABELS


def check_evaluation_loader(trainer: Any, loader: Any) -> None:
    if not isinstance(loader, DataLoader):
        raise TypeError(f"eval_batches must be a shuffled.torch.DataLoader, not {loader!r}")
    share_batches(trainer, loader)
    if (tail := loader._batching.tail) != "even":
        raise ValueError(
            f"an evaluation must see each row once on ranks that stay in step, which tail={tail!r} "
            "does not give Trainer: leave out tail"
        )


class Evaluations:
    """This stands in for three methods of a Trainer, and leaves its other datasets to them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._training_loader: DataLoader | None = None
        self._get_eval_dataloader = trainer.get_eval_dataloader
        self._get_test_dataloader = trainer.get_test_dataloader
        self._evaluation_loop = trainer.evaluation_loop

    @classmethod
    def install(cls, trainer: Any, training_loader: DataLoader) -> None:
        if not isinstance(own := getattr(trainer.evaluation_loop, "__self__", None), cls):
            own = cls(trainer)
            for name in ("get_eval_dataloader", "get_test_dataloader", "evaluation_loop"):
                setattr(trainer, name, getattr(own, name))
        own._training_loader = training_loader

    def _evaluation_of(self, loader: DataLoader) -> "_Evaluation":
        if loader is self._training_loader:
            raise ValueError(
                "an evaluation would move the position of the loader that is trained on: make a "
                "second DataLoader for it"
            )
        return _Evaluation(self._trainer, loader)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        data = self._trainer.eval_dataset if eval_dataset is None else eval_dataset
        data = self._trainer.eval_dataset[data] if isinstance(data, str) else data
        if isinstance(data, DataLoader):
            return self._evaluation_of(data)
        return self._get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, DataLoader):
            return self._evaluation_of(test_dataset)
        return self._get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        run = functools.partial(self._evaluation_loop, dataloader, *arguments, **options)
        if not isinstance(dataloader, _Evaluation):
            return run()
        return dataloader.measure(run, options.get("metric_key_prefix", "eval"))


class _Evaluation:
    """This is one pass over all rows of a loader, and Trainer takes it for a `DataLoader`."""

    # Accelerate reads these two. They tell `compute_metrics` of the last batch.
    end_of_dataloader = False
    remainder = -1

    def __init__(self, trainer: Any, loader: DataLoader) -> None:
        check_evaluation_loader(trainer, loader)
        self._trainer, self._loader = trainer, loader
        self._accelerator = trainer.accelerator
        self._rows = 0  # So many were counted on all ranks.
        self._losses: list[tuple[Any, int]] = []  # Each of this process comes with its weight.
        # These describe the current step.
        self._counted: list[int] = []  # The results of these processes count, in this order.
        self._batch_rows = self._weight = 0
        self._gathers_loss = False

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        packed, steps = PackedRows(self._trainer.model), self._steps()
        following = next(steps, None)
        while following:
            (batch, is_repeated, self._counted), following = following, next(steps, None)
            self.end_of_dataloader = following is None
            self._batch_rows = _count_rows(batch)
            self._weight = 0 if is_repeated else self._count_labels(batch)
            yield packed.keep_apart(_without_labels(batch) if is_repeated else batch)

    def _steps(self) -> Iterator[tuple[Any, bool, list[int]]]:
        """Yield each batch, whether it is a repeat, and the processes whose batches count."""
        loader = self._loader
        loader._rewind()
        for batch in loader:
            own = [loader._batching.rank, 0 if loader.repeated else _count_rows(batch)]
            firsts: dict[int, tuple[int, int]] = {}  # Parts of one model have the same rank.
            for process, (rank, rows) in enumerate(self._gather_numbers(own)):
                firsts.setdefault(rank, (process, rows))
            self._rows += sum(rows for _, rows in firsts.values())
            if counted := [process for _, (process, rows) in sorted(firsts.items()) if rows]:
                yield batch, loader.repeated, counted

    def _count_labels(self, batch: Any) -> int:
        """Return how many items the loss of a batch is the mean of."""
        labels = batch.get("shift_labels", batch.get(LABELS))
        if not isinstance(labels, torch.Tensor):
            return self._batch_rows
        if "shift_labels" not in batch and labels.ndim > 1 and self._shifts_labels:
            labels = labels[..., 1:]
        return int((labels != IGNORED_LABEL).sum())

    @functools.cached_property
    def _shifts_labels(self) -> bool:
        """Whether the model predicts each next token, so that a row's first label is not used."""
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

        kinds = {kind.__name__ for m in self._trainer.model.modules() for kind in type(m).__mro__}
        is_causal = not kinds.isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
        return is_causal or getattr(self._trainer, "_loss_shifts_labels", False)

    def measure(self, run_loop: Callable[[], Any], prefix: str) -> Any:
        """Run Trainer's loop, and return its result with the right loss and number of rows."""
        trainer, state = self._trainer, self._accelerator.gradient_state
        methods = {
            "gather_function": self._gather_results,
            "prediction_step": functools.partial(self._predict, trainer.prediction_step),
        }
        if count_model_parts(trainer)[0] > 1:
            methods["_get_num_items_in_batch"] = self._count_items_of_part
        # Each rank's loss must be the mean of its own batch.
        with _set(trainer, **methods), _set(trainer.args, average_tokens_across_devices=False):
            state._add_dataloader(self)
            try:
                output = run_loop()
            finally:
                state._remove_dataloader(self)
        if self._losses:
            output.metrics[f"{prefix}_loss"] = self._mean_loss()
        return output._replace(num_samples=self._rows)

    def _count_items_of_part(self, *_: Any) -> float:
        """Trainer would also divide the count by the ranks that share the model's tensors."""
        return self._weight / count_model_parts(self._trainer)[1]

    def _predict(self, predict: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        loss, *others = predict(*arguments, **options)
        self._gathers_loss = loss is not None
        if loss is not None:
            self._losses.append((loss, self._weight))
        return loss, *others

    def _mean_loss(self) -> float:
        from accelerate.utils import gather_object

        total = sum(float(loss) * weight for loss, weight in self._losses if weight)
        sums = gather_object([(total, sum(weight for _, weight in self._losses))])
        total, weight = map(sum, zip(*sums, strict=True))
        return total / weight if weight else float("nan")

    def _gather_results(self, results: Any) -> Any:
        if self._gathers_loss:  # Trainer has repeated the loss for a batch size of its own.
            results, self._gathers_loss = results[:1].expand(self._batch_rows), False
        return self._gather(results)

    def _gather(self, results: Any) -> Any:
        """Join the results of the batches that count, whatever their numbers of rows."""
        from accelerate.utils import gather_object, honor_type

        if results is None:
            return None
        if isinstance(results, Mapping):
            return type(results)({key: self._gather(each) for key, each in results.items()})  # type: ignore[call-arg]
        if isinstance(results, torch.Tensor):
            return self._gather_tensor(torch.atleast_1d(results))
        if isinstance(results, tuple) or _is_list_of_tensors(results):
            return honor_type(results, map(self._gather, results))
        parts = gather_object([results])
        return [each for process in self._counted for each in parts[process]]

    def _gather_tensor(self, tensor: Any) -> Any:
        sizes = [size for [size] in self._gather_numbers([len(tensor)])]
        filler = tensor.new_zeros(max(sizes) - len(tensor), *tensor.shape[1:])
        parts = self._accelerator.gather(torch.cat([tensor, filler])).tensor_split(len(sizes))
        return torch.cat([parts[process][: sizes[process]] for process in self._counted])

    def _gather_numbers(self, own: list[int]) -> Any:
        tensor = torch.tensor([own], device=self._accelerator.device)
        return self._accelerator.gather(tensor).tolist()


def _count_rows(batch: Any) -> int:
    from transformers.trainer_pt_utils import find_batch_size

    return int(find_batch_size(batch) or len(next(iter(batch.values()))))


def _without_labels(batch: Any) -> Any:
    """A rank must run its repeated row to stay in step, but no token of it may count in a loss."""
    labels = batch.get(LABELS)
    if not isinstance(labels, torch.Tensor) or labels.ndim < 2 or labels.dtype != torch.int64:
        return batch
    return {**batch, LABELS: torch.full_like(labels, IGNORED_LABEL)}


def _is_list_of_tensors(results: Any) -> bool:
    return isinstance(results, list) and any(isinstance(each, torch.Tensor) for each in results)


@contextlib.contextmanager
def _set(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give an object these attributes for a while."""
    before = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            delattr(owner, name)
        vars(owner).update(before)
