"""Runs `transform` and `collate_fn` on batches, in this process or in torch's workers."""

import contextlib
import pickle
import random
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from shuffled.engines.torch import collation
from shuffled.rows.hashing.keys import Words

T = TypeVar("T")


class Job(NamedTuple):
    batch: Any
    seeds: Words  # one for each row

    def __reduce__(self) -> tuple[object, ...]:
        """A pickled slice of a table would hold the whole table."""
        if isinstance(self.batch, dict):
            return Job, tuple(self)
        from shuffled.rows.schemas.arrow import compact

        return Job, (compact(self.batch), self.seeds)


class Outcome(NamedTuple):
    batch: Any  # None if the failures leave none
    failures: dict[int, Exception]  # by the row's number in the batch


class Transformer(torch.utils.data.Dataset):
    """To torch's `DataLoader` it is a dataset, and a job is an index."""

    def __init__(
        self,
        transform: Callable[[dict[str, Any]], Any] | None,
        collate_fn: Callable[[list[Any]], Any] | None,
        skips: bool,
    ) -> None:
        self._transform = transform
        self._collate_fn = collate_fn
        self._skips = skips

    def __getitem__(self, job: Job) -> Outcome:
        rows, failures = collation.to_rows(job.batch), dict[int, Exception]()
        with _own_randomness():
            for number, seed in enumerate(job.seeds.tolist() if self._transform else ()):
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
            _seed(job.seeds.item(0) ^ 1)
            if self._collate_fn:
                return Outcome(self._collate_fn(rows), failures)
            return Outcome(collation.collate(rows, collation.ragged_columns(job.batch)), failures)


def _seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed >> 32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def _own_randomness() -> Iterator[None]:
    """The trainer's own draws go on as if there had been no transform."""
    python, numpy, of_torch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(of_torch)


def _portable(error: Exception) -> Exception:
    """From a worker it travels without its traceback, and only if it can be pickled."""
    if torch.utils.data.get_worker_info() is None:
        return error
    told = "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(repr(error))
    error.add_note(f"In a worker process:\n{told}")
    return error


class _Jobs:
    """The sampler, which torch's `DataLoader` runs ahead of its results."""

    jobs: Iterable[Job] = ()

    def __iter__(self) -> Iterator[Job]:
        yield from self.jobs


def _as_it_is(outcome: Outcome) -> Outcome:
    return outcome


class Workers:
    """The processes stay from one pass to the next."""

    def __init__(self, transformer: Transformer, count: int) -> None:
        self._transformer = transformer
        self._jobs = _Jobs()
        self._loader = None
        if count:
            self._loader = torch.utils.data.DataLoader(
                transformer,
                batch_size=None,
                sampler=self._jobs,
                num_workers=count,
                collate_fn=_as_it_is,
                persistent_workers=True,
                generator=torch.Generator(),  # else it would draw from the trainer's
            )

    def run(self, jobs: Iterable[tuple[Job, T]]) -> Iterator[tuple[Outcome, T]]:
        """Each outcome comes with what came with its job."""
        if self._loader is None:
            yield from ((self._transformer[job], rest) for job, rest in jobs)
            return
        waiting = deque[T]()

        def noted() -> Iterator[Job]:
            for job, rest in jobs:
                waiting.append(rest)
                yield job

        self._jobs.jobs = given = noted()
        try:
            for outcome in self._loader:
                yield outcome, waiting.popleft()
        finally:
            given.close()  # type: ignore[attr-defined]
