"""Runs `transform` and `collate_fn` on batches, in this process or in torch's workers."""

import contextlib
import functools
import io
import itertools
import logging
import pickle
import random
import traceback
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from shuffled.base.units import KIB
from shuffled.engines.torch import collation
from shuffled.engines.torch.padding import Padding
from shuffled.loader.cursor import Bookmark
from shuffled.loader.passes import Steps
from shuffled.loader.step_rows import StepRows
from shuffled.rows.hashing.keys import Words

log = logging.getLogger("shuffled")

_MOST_COPIED_BYTES = 256 * KIB  # A larger tensor leaves a worker in shared memory.

NameRow = Callable[[int], str]  # It names a row in a message, given its number in the batch.


class BatchTask(NamedTuple):
    """This is all that a worker process needs to transform and collate one batch."""

    batch: Any
    seeds: Words  # There is one for each row.

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled slice of a table would hold the whole table."""
        if isinstance(self.batch, dict):
            return BatchTask, tuple(self)
        from shuffled.rows.schemas.arrow import for_pickle

        return BatchTask, (for_pickle(self.batch), self.seeds)


class Outcome(NamedTuple):
    """This is the result of a `BatchTask`, with the errors that `transform` raised."""

    batch: Any  # It is None if the failures leave no batch.
    failures: dict[int, Exception]  # The keys are the rows' numbers in the batch.

    def __reduce__(self) -> tuple[object, ...]:
        """Arrive as an error if need be. A worker's queue drops what it cannot pickle."""
        try:
            _BatchPickler(packed := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(tuple(self))
        except Exception as error:
            return TypeError, (
                f"a batch cannot leave its worker process, as {error!r}: make transform and "
                "collate_fn return values that can be pickled, or pass num_workers=0",
            )
        return _unpack_outcome, (packed.getvalue(),)


def _unpack_outcome(packed: bytes) -> Outcome:
    return Outcome(*pickle.loads(packed))


class _BatchPickler(ForkingPickler):
    """This copies small tensors. torch would open shared memory and a connection for each."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and not vars(value):
            with contextlib.suppress(TypeError, RuntimeError):  # NumPy cannot hold all tensors.
                if value.nbytes <= _MOST_COPIED_BYTES:
                    return torch.from_numpy, (value.numpy().copy(),)
        return NotImplemented


def make_tasks(seed: int | None, rows: StepRows) -> list[tuple[BatchTask, NameRow]]:
    """Make a task of each batch. This is the `decode` of a feed whose steps go to `Workers`."""
    if any(start == stop for start, stop in itertools.pairwise(rows.bounds)):
        raise ValueError(
            "tail='keep' would leave a rank an empty batch, which cannot be collated: "
            "leave out tail"
        )
    seeds, name_row = rows.seeds(seed), rows.name_row
    return [
        (BatchTask(batch, seeds[start:stop]), functools.partial(_name_in_batch, name_row, start))
        for batch, (start, stop) in zip(
            rows.batches(), itertools.pairwise(rows.bounds), strict=True
        )
    ]


def _name_in_batch(name_slot: Callable[[int], str], start: int, number: int) -> str:
    return name_slot(start + number)


class Transformer(torch.utils.data.Dataset):
    """This runs a `BatchTask`. To torch's `DataLoader` it is a dataset, and a task is an index."""

    def __init__(
        self,
        transform: Callable[[dict[str, Any]], Any] | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        padding: Padding | None,
        skips: bool,
    ) -> None:
        self._transform = transform
        self._collate_fn = collate_fn
        self._collate = padding.collate if padding else collation.collate
        self._skips = skips

    def __getitem__(self, task: BatchTask) -> Outcome:
        rows, failures = collation.to_rows(task.batch), dict[int, Exception]()
        with _own_randomness():
            for number, seed in enumerate(task.seeds.tolist() if self._transform else ()):
                assert self._transform is not None
                _seed(seed)
                try:
                    rows[number] = self._transform(rows[number])
                except Exception as error:
                    failures[number] = _portable(error)
                    if not self._skips:
                        return Outcome(None, failures)
            if not (good := [number for number in range(len(rows)) if number not in failures]):
                return Outcome(None, failures)
            for turn, number in enumerate(failures):
                rows[number] = rows[good[turn % len(good)]]
            _seed(task.seeds.item(0) ^ 1)
            if self._collate_fn:
                return Outcome(self._collate_fn(rows), failures)
            return Outcome(self._collate(rows, collation.ragged_columns(task.batch)), failures)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """The trainer's own draws go on as if there had been no transform."""
    python, of_torch = random.getstate(), torch.get_rng_state()
    numpy: Any = np.random.get_state(legacy=False)
    if numpy["bit_generator"] == "MT19937":  # NumPy reads a list many times as fast as an array.
        numpy["state"]["key"] = numpy["state"]["key"].tolist()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(of_torch)


def _portable(error: Exception) -> Exception:
    """Prepare an error to leave a worker, which needs a pickle and loses the traceback."""
    if torch.utils.data.get_worker_info() is None:
        return error
    told = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"In a worker process:\n{told}")
    return error


class _TaskSampler:
    """This gives the tasks to torch's `DataLoader`, which draws them ahead of their results."""

    tasks: Iterable[BatchTask] = ()

    def __iter__(self) -> Iterator[BatchTask]:
        yield from self.tasks


def _as_it_is(outcome: Outcome) -> Outcome:
    return outcome


class Workers:
    """This runs tasks in order, here or in `count` processes that stay from pass to pass."""

    def __init__(self, transformer: Transformer, count: int) -> None:
        self.skipped = 0  # So many rows have failed and were replaced.
        self._transformer = transformer
        self._sampler = _TaskSampler()
        self._loader = None
        if count:
            self._loader = torch.utils.data.DataLoader(
                transformer,
                batch_size=None,
                sampler=self._sampler,
                num_workers=count,
                collate_fn=_as_it_is,
                persistent_workers=True,
                generator=torch.Generator(),  # It would otherwise draw from the trainer's.
            )

    def run(self, steps: Steps) -> Steps:
        """Turn the steps that `make_tasks` has made into steps with finished batches."""
        for (batch, failures), name_row, bookmark in self._outcomes(steps):
            for number, error in failures.items():
                if batch is None:
                    where, others = name_row(number), len(failures) - 1
                    where += f", and for the {others} other rows of its batch" if others else ""
                    error.add_note(f"This happened in transform, for {where}.")
                    raise error
                log.warning("skipping %s, as transform raised %r", name_row(number), error)
            self.skipped += len(failures)
            yield batch, bookmark

    def _outcomes(self, steps: Steps) -> Iterator[tuple[Outcome, NameRow, Bookmark]]:
        if self._loader is None:
            for (task, name_row), bookmark in steps:
                yield self._transformer[task], name_row, bookmark
            return
        waiting = deque[tuple[NameRow, Bookmark]]()

        def tasks() -> Generator[BatchTask]:
            for (task, name_row), bookmark in steps:
                waiting.append((name_row, bookmark))
                yield task

        self._sampler.tasks = given = tasks()
        try:
            for outcome in self._loader:
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome, *waiting.popleft()
        finally:
            given.close()
