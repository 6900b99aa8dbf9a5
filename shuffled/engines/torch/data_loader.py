"""The data loader that frameworks are given."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from shuffled.base.checks import check_int, check_seed
from shuffled.base.errors import ShuffledError
from shuffled.client import event_loop
from shuffled.client.blocking import Dataset, Mixture, Stream
from shuffled.client.core.recovery import check_recompute
from shuffled.engines.torch import collation
from shuffled.engines.torch.transforms import Job, Outcome, Transformer, Workers
from shuffled.loader.batching import Batching, Tail, check_batching
from shuffled.loader.cursor import Cursor, Place
from shuffled.loader.feed import Feed, Supply
from shuffled.loader.loader import MAX_LOADER_WORKERS, count_steps, refuse_in_worker
from shuffled.loader.step_rows import Group
from shuffled.rows.schemas.schema import column_list

log = logging.getLogger("shuffled")

NameRow = Callable[[int], str]


@dataclass
class _Run:
    """Batches that are on their way. The next pass takes them up, if it begins at their place."""

    batches: Iterator[tuple[Any, Place]]
    place: Place
    jumps: int
    pid: int


class DataLoader:
    """One rank's batches as tensors, with a checkpoint that resumes on any number of ranks.

    A loop over it goes on from the position in `state_dict`, to the end of that epoch or for
    `steps` batches. A batch is a dict, in which numbers and lists of a fixed size are tensors, and
    other columns are Python lists. It is no subclass of torch's `DataLoader`, so no framework
    divides its rows among the ranks again.

    Args:
        source: A dataset, a stream or a mixture, from the blocking client.
        batch_size: The rows in one batch of one rank.
        seed: The same on all ranks. With None, the rows come in their stored order.
        transform: A function of one row, which is a dict. What it draws from the global generators
            of Python, NumPy and torch depends only on the seed and the row's place in the order.
        collate_fn: A function that makes a batch of a list of rows.
        num_workers: The processes that run `transform` and `collate_fn`. With 0, this one does.
        group: The process group whose ranks share the rows. Pass the data-parallel group, and ranks
            that hold parts of one model get the same batches.
        rank: This process's number among those that share the rows. By default it comes from
            `group`, else from the default process group, else from `RANK`. It is read at the first
            `len` or batch.
        world_size: The number of processes that share the rows, which is found in the same way.
        tail: What happens to the last, short step of an epoch, as for `Dataset.loader`.
        steps: The number of batches in one loop, whatever the epochs. The next loop goes on from
            there. Under a framework, a stream or a mixture needs it.
        resume: With False, every loop begins at the first row, which suits validation.
        on_error: With "skip", a row on which `transform` fails is logged and replaced by another of
            its batch. If all rows of a batch fail, the error is raised all the same.
        columns: The columns to hand out or to give to `transform`. By default all.
        device: Where to put the tensors of each batch.
        pin_memory: Put the tensors into pinned memory, if there is an accelerator.
        recompute: A function that is given the id of a dataset's lost shard, and writes it again.
    """

    def __init__(
        self,
        source: Dataset | Stream | Mixture,
        batch_size: int,
        *,
        seed: int | None,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_workers: int = 0,
        group: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "drop",
        steps: int | None = None,
        resume: bool = True,
        on_error: Literal["raise", "skip"] = "raise",
        columns: Sequence[str] | None = None,
        device: Any = None,
        pin_memory: bool = False,
        recompute: Callable[[int], object] | None = None,
    ) -> None:
        if not isinstance(source, Dataset | Stream | Mixture):
            raise TypeError(
                f"source must be a blocking client's dataset, stream or mixture, not {source!r}"
            )
        if on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {on_error!r}")
        for name, function in (("transform", transform), ("collate_fn", collate_fn)):
            if function is not None and not callable(function):
                raise TypeError(f"{name} must be a function, not {function!r}")
        self._source = source
        self._alone = check_batching(batch_size, check_seed(seed), 0, 1, tail)
        self._ranks_from = group, rank, world_size
        self._settled: Batching | None = None
        self._steps = None if steps is None else check_int(steps, "steps", 1, 2**62)
        self._step = 0  # in the current loop of `steps`
        self._resumes = resume
        self._columns = column_list(columns)
        self._recompute = check_recompute(recompute)
        self._device = None if device is None else torch.device(device)
        self._pins = pin_memory and torch.cuda.is_available()
        self._run: _Run | None = None
        self._skipped = [0]  # a run counts here, and does not refer to this loader
        workers = check_int(num_workers, "num_workers", 0, MAX_LOADER_WORKERS)
        transformer = Transformer(transform, collate_fn, on_error == "skip")
        self._workers = Workers(transformer, workers) if transform or collate_fn else None

    def __repr__(self) -> str:
        batching = self._settled or f"batches of {self._alone.batch_size}, seed {self._alone.seed}"
        place = f"{self._cursor}, " if "_cursor" in vars(self) else ""
        return f"<data loader of {self._source!r}: {place}{batching}>"

    @functools.cached_property
    def _supply(self) -> Supply:
        return event_loop.run(self._source._aio._supply(self._recompute))

    @functools.cached_property
    def _cursor(self) -> Cursor:
        return self._supply.new_cursor(self._alone.seed)

    @property
    def _batching(self) -> Batching:
        rank, world_size = _find_ranks(*self._ranks_from)
        size, seed, *_, tail = self._alone
        found = check_batching(
            size, seed, rank, world_size, "drop" if self._cursor.is_mixture else tail
        )
        if self._settled is None and not self._cursor.is_mixture:
            if (rows := self._cursor.sources[0].rows) is not None:
                found.check_has_a_step(rows)
        elif self._settled not in (None, found):
            raise ShuffledError(
                f"the loader began with {self._settled}, and this process is now rank {rank} of "
                f"{world_size}: use it only after init_process_group, or pass rank and world_size"
            )
        self._settled = found
        return found

    @property
    def batch_size(self) -> int:
        """The rows in one batch of one rank."""
        return self._alone.batch_size

    @property
    def skipped(self) -> int:
        """How many rows `on_error="skip"` has replaced in this process."""
        return self._skipped[0]

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch. For a mixture, it is the lowest among the sources."""
        return self._cursor.place.epoch

    def __len__(self) -> int:
        """`steps`, or else the steps of a dataset's whole epoch."""
        batching = self._batching
        return self._steps or count_steps(self._supply, batching)

    @property
    def _steps_done(self) -> int | None:
        """`len` less the steps that the current loop has left. None between two loops."""
        if self._steps:
            return self._step or None
        row = self._cursor.place.positions[0].row
        return len(self) - count_steps(self._supply, self._batching, row) if row else None

    def __bool__(self) -> bool:
        return True  # with or without a length

    def __iter__(self) -> Iterator[Any]:
        refuse_in_worker()
        batching, cursor = self._batching, self._cursor
        if not self._resumes:
            self._step = 0
            cursor.jump_to(cursor.first_place(0))
        run, here = self._run, (cursor.place, cursor.jumps, os.getpid())
        if run is None or (run.place, run.jumps, run.pid) != here:
            run = self._run = None  # which ends its fetches, and frees the workers
            run = self._run = _Run(self._start(batching), *here)
        epoch, is_last = cursor.place.epoch, False
        while not is_last:
            cursor.check_no_jump(run.jumps)
            if self._run is not run:  # a later loop has ended this one's batches, or has failed
                return
            self._run = None  # after an error, the next loop starts anew
            if (item := next(run.batches, None)) is None:
                cursor.move_to(cursor.first_place(epoch + 1))
                return
            batch, run.place = item
            if self._device or self._pins:
                batch = collation.move(batch, self._device, self._pins)
            cursor.move_to(run.place)
            if self._steps:
                self._step = (self._step + 1) % self._steps
                is_last = self._step == 0
            else:
                is_last = run.place.epoch != epoch and not cursor.is_mixture
            self._run = None if is_last and not (self._steps and self._resumes) else run
            yield batch

    def _start(self, batching: Batching) -> Iterator[tuple[Any, Place]]:
        decode = functools.partial(_jobs, batching) if self._workers else _tensors
        place, repeats = self._cursor.place, self._steps is not None
        feed = Feed(self._supply, batching, place, self._columns, decode, repeats=repeats)
        # A dataset may need this thread, to run `recompute`.
        has_dataset = any(each.rows is not None for each in self._cursor.sources)
        groups = (event_loop.iterate if has_dataset else event_loop.iterate_ahead)(feed.arrivals())
        items = (pair for each in groups for pair in zip(each.items, each.places, strict=True))
        if self._workers is None:
            return items
        jobs = ((job, (name_row, place)) for (job, name_row), place in items)
        return _checked(self._workers.run(jobs), self._skipped)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop. With `steps` or `resume=False`, this does nothing.

        Args:
            epoch: If this is the current epoch, the position stays. Otherwise it moves to the start
                of this epoch.
        """
        if self._steps is None and self._resumes:
            self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint of the position after the last batch that was handed out.

        Returns:
            A small dict that JSON can hold. It is the same on all ranks after the same step.
        """
        return self._cursor.state_dict() | ({"step": self._step} if self._steps else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, which may come from another batch size or number of ranks.

        Args:
            state: The `state_dict` of a data loader, or of a `Loader` of the same source.

        Raises:
            ValueError: The checkpoint was made with another seed, fingerprint or number of rows,
                or from other files, or after more than `steps` batches of its loop.
        """
        saved = state.get("step", 0) if isinstance(state, Mapping) else 0
        step = check_int(saved, "the checkpoint's step", 0, 2**62)
        if self._steps and self._resumes and step > self._steps:
            raise ValueError(
                f"the checkpoint is at step {step}, which is beyond steps={self._steps}: steps is "
                "the length of the whole loop, with the steps before the checkpoint"
            )
        self._cursor.load_state_dict(state)
        self._step, self._run = step % (self._steps or 1), None


def _find_ranks(group: Any, rank: int | None, world_size: int | None) -> tuple[Any, Any]:
    dist = torch.distributed
    if group is not None:
        found = dist.get_rank(group), dist.get_world_size(group)
    elif dist.is_available() and dist.is_initialized():
        found = dist.get_rank(), dist.get_world_size()
    else:
        found = int(os.environ.get("RANK") or 0), int(os.environ.get("WORLD_SIZE") or 1)
    if rank is None and world_size == 1:
        return 0, 1
    return found[0] if rank is None else rank, found[1] if world_size is None else world_size


def _tensors(group: Group) -> list[dict[str, Any]]:
    return collation.split(group.whole(), group.bounds)


def _jobs(batching: Batching, group: Group) -> list[tuple[Job, NameRow]]:
    if any(start == stop for start, stop in itertools.pairwise(group.bounds)):
        raise ValueError(
            "tail='keep' would leave a rank an empty batch, which cannot be collated: "
            "pass tail='pad'"
        )
    seeds, name_row = group.seeds(batching.seed), group.name_row
    spans = zip(group.batches(), itertools.pairwise(group.bounds), strict=True)
    return [
        (Job(batch, seeds[start:stop]), functools.partial(_name_in_batch, name_row, start))
        for batch, (start, stop) in spans
    ]


def _name_in_batch(name_row: NameRow, start: int, number: int) -> str:
    return name_row(start + number)


def _checked(
    outcomes: Iterator[tuple[Outcome, tuple[NameRow, Place]]], skipped: list[int]
) -> Iterator[tuple[Any, Place]]:
    for (batch, failures), (name_row, place) in outcomes:
        for number, error in failures.items():
            if batch is None:
                others = f", and for the {len(failures) - 1} other rows of its batch" * (
                    len(failures) > 1
                )
                error.add_note(f"This happened in transform, for {name_row(number)}{others}.")
                raise error
            log.warning("skipping %s, as transform raised %r", name_row(number), error)
        skipped[0] += len(failures)
        yield batch, place
