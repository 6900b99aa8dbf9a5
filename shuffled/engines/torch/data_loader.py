"""The data loader that frameworks are given."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch

from shuffled.base.checks import check_int, check_seed
from shuffled.base.errors import ShuffledError
from shuffled.client import event_loop
from shuffled.client.blocking import Dataset, Mixture, Stream
from shuffled.client.core.recovery import check_recompute
from shuffled.engines.torch import collation
from shuffled.engines.torch.padding import Padding
from shuffled.engines.torch.transforms import Transformer, Workers, make_tasks
from shuffled.loader.batching import Batching, Tail, check_batching
from shuffled.loader.cursor import Bookmark, Cursor
from shuffled.loader.feed import Feed
from shuffled.loader.launchers import find_ranks
from shuffled.loader.loader import MAX_LOADER_WORKERS, refuse_in_worker
from shuffled.loader.passes import Pass, Steps
from shuffled.loader.sources import LoaderInput
from shuffled.loader.step_rows import StepRows
from shuffled.rows.schemas.schema import column_list


class DataLoader:
    """This gives one rank's batches as tensors, and its checkpoint resumes on any number of ranks.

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
        pad: The filler of each list column that is to become a tensor, as in
            `{"input_ids": 0, "labels": -100}`. Each is filled up on the right to its longest list
            in the batch, and integers become int64. The batch gets an `attention_mask` for
            `input_ids`, or else for the first of these columns, unless it has `position_ids` and
            needs no padding, as packed rows do. With `transform`, this applies to its result.
        num_workers: The processes that run `transform` and `collate_fn`. With 0, this one does.
        group: The process group whose ranks share the rows. Pass the data-parallel group, and ranks
            that hold parts of one model get the same batches.
        rank: This process's number among those that share the rows. By default it comes from
            `group`, else from the default process group, else from torchrun, Slurm or MPI. It is
            read at the first `len` or batch.
        world_size: The number of processes that share the rows, which is found in the same way.
        tail: What happens to the last steps of an epoch, as for `Dataset.loader`.
        steps: The number of batches in one loop, whatever the epochs. The next loop goes on from
            there. After a checkpoint from within a loop, the first loop has only the steps that
            were left, which may be none. Under a framework, a stream or a mixture needs it.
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
        pad: Mapping[str, float] | None = None,
        num_workers: int = 0,
        group: Any = None,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "even",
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
        if pad is not None and collate_fn is not None:
            raise ValueError("pad and collate_fn both make the batch: pass only one of them")
        self._source = source
        self._padding = None if pad is None else Padding(pad)
        self._alone = check_batching(batch_size, check_seed(seed), 0, 1, tail)
        self._ranks_from = group, rank, world_size
        self._settled: Batching | None = None  # The ranks are read at the first use.
        self._steps = None if steps is None else check_int(steps, "steps", 1, 2**62)
        self._step = 0  # The current loop of `steps` has handed out so many.
        self._is_loaded = False  # No loop has begun since `load_state_dict`.
        self._resumes = resume
        self._columns = column_list(columns)
        self._recompute = check_recompute(recompute)
        self._device = None if device is None else torch.device(device)
        self._pins = pin_memory and torch.cuda.is_available()
        self._pass: Pass | None = None  # The next loop may take up the pass of the last one.
        workers = check_int(num_workers, "num_workers", 0, MAX_LOADER_WORKERS)
        transformer = Transformer(transform, collate_fn, self._padding, on_error == "skip")
        self._workers = Workers(transformer, workers) if transform or collate_fn else None

    def __repr__(self) -> str:
        batching = self._settled or f"batches of {self._alone.batch_size}, seed {self._alone.seed}"
        place = f"{self._cursor}, " if "_cursor" in vars(self) else ""
        return f"<data loader of {self._source!r}: {place}{batching}>"

    @functools.cached_property
    def _data(self) -> LoaderInput:
        return event_loop.run(self._source._aio._loader_input(self._recompute))

    @functools.cached_property
    def _cursor(self) -> Cursor:
        return self._data.new_cursor(self._alone.seed)

    @property
    def _batching(self) -> Batching:
        rank, world_size = _find_ranks(*self._ranks_from)
        size, seed, *_, tail = self._alone
        found = check_batching(
            size, seed, rank, world_size, "drop" if self._cursor.is_mixture else tail
        )
        if self._settled is None and (rows := self._cursor.epoch_rows) is not None:
            found.check_has_a_step(rows)
        elif self._settled not in (None, found):
            raise ShuffledError(
                f"the loader began with {self._settled}, and this process is now rank {rank} of "
                f"{world_size}: use it only after init_process_group, or pass rank and world_size"
            )
        self._settled = found
        return found

    def _adopt_ranks(self, rank: int, world_size: int) -> None:
        """Take the ranks from a framework that divides its model, or check the given ones."""
        if self._settled is None and self._ranks_from == (None, None, None):
            self._ranks_from = None, rank, world_size
        if (own := self._batching)[2:4] != (rank, world_size):
            raise ValueError(
                f"the model is divided among ranks that need the same batches, so this process "
                f"must read as rank {rank} of {world_size}, but the loader has {own}: give it no "
                "group, rank or world_size, and do not use it or its len before feed_trainer"
            )

    @property
    def batch_size(self) -> int:
        """The rows in one batch of one rank."""
        return self._alone.batch_size

    @property
    def skipped(self) -> int:
        """How many rows `on_error="skip"` has replaced in this process."""
        return self._workers.skipped if self._workers else 0

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch. For a mixture, it is the lowest among the sources."""
        return self._cursor.bookmark.epoch

    @property
    def repeated(self) -> bool:
        """Whether the batch that was last handed out only repeats a row of its epoch.

        With `tail="even"`, that happens only where the last step has fewer rows than ranks and
        cannot borrow any, as with batches of 1. Leave such a batch out of an evaluation.
        """
        return self._cursor.bookmark.repeated

    def __len__(self) -> int:
        """Return `steps`, or else the steps of a dataset's whole epoch."""
        batching = self._batching
        return self._steps or batching.steps_in(self._cursor.count_rows_left())

    def _count_steps_done(self) -> int | None:
        """Return `len` less the steps that the current loop has left, or None between two loops.

        The adapters for Lightning and Hugging Face correct their framework's count with this.
        """
        if self._steps:
            return self._step % self._steps or None
        if not (bookmark := self._cursor.bookmark).positions[0].row:
            return None
        return len(self) - self._batching.steps_in(self._cursor.count_rows_left(bookmark))

    def _state_for_framework(self) -> dict[str, Any]:
        """Return `state_dict` for a framework, whose next epoch follows the last of `steps`."""
        self._step %= self._steps or 1
        return self.state_dict()

    def _rewind(self) -> None:
        self._step = 0
        self._cursor.jump_to(self._cursor.first_bookmark(0))

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for a length, which it may not have.

    def __iter__(self) -> Iterator[Any]:
        refuse_in_worker()
        begin, cursor = functools.partial(self._begin, self._batching), self._cursor
        if not self._resumes:
            self._rewind()
        is_loaded, self._is_loaded = self._is_loaded, False
        if self._step == self._steps:
            self._step = 0
            if is_loaded:
                return
        if self._pass is None or not self._pass.can_go_on:
            self._pass = Pass(cursor, cursor.bookmark, repeats=self._steps is not None)
        current, is_last = self._pass, False
        while not is_last:
            current.check_no_jump()
            if self._pass is not current:  # A later loop has ended this pass, or has failed.
                return
            self._pass = None  # It stays so after an error.
            try:
                batch = current.next(begin)
            except StopIteration:
                return
            if self._steps:
                self._step = self._step % self._steps + 1
            is_last = self._step == self._steps if self._steps else current.is_done
            if not is_last or (self._steps and self._resumes):
                self._pass = current
            yield batch
        if self._step == self._steps and not self._is_loaded:
            self._step = 0  # A checkpoint from here on lies between two loops.

    def _begin(self, batching: Batching, start: Bookmark) -> Steps:
        """The steps must not refer to this loader, so that dropping it ends their fetches."""
        decode: Callable[[StepRows], list[Any]] = _to_tensors
        if self._workers:
            decode = functools.partial(make_tasks, batching.seed)
        elif self._padding:
            decode = self._padding.split
        repeats = self._steps is not None
        feed = Feed(self._data, batching, start, self._columns, decode, repeats=repeats)
        # A dataset may need this thread, to run `recompute`.
        has_dataset = any(each.rows is not None for each in self._cursor.sources)
        iterate = event_loop.iterate if has_dataset else event_loop.iterate_ahead
        steps: Steps = itertools.chain.from_iterable(iterate(feed.arrivals()))
        if self._workers:
            steps = self._workers.run(steps)
        elif self._padding:
            steps = ((make_batch(), bookmark) for make_batch, bookmark in steps)
        if self._device or self._pins:
            device, pins = self._device, self._pins
            steps = ((collation.move(batch, device, pins), bookmark) for batch, bookmark in steps)
        return steps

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
        self._step, self._pass = step if self._steps else 0, None
        self._is_loaded = True


def _find_ranks(group: Any, rank: int | None, world_size: int | None) -> tuple[Any, Any]:
    """One of the two alone must agree with the job, or some rows would be lost or repeated."""
    if world_size is not None and (rank is not None or world_size == 1):
        return rank or 0, world_size
    found = find_ranks(group)
    if rank not in (None, found[0]) or world_size not in (None, found[1]):
        given = f"world_size={world_size}" if rank is None else f"rank={rank}"
        raise ValueError(
            f"the loader was given only {given}, but this process is rank {found[0]} of "
            f"{found[1]}: pass both rank and world_size, or neither"
        )
    return found


def _to_tensors(rows: StepRows) -> list[dict[str, Any]]:
    return collation.split(rows.whole(), rows.bounds)
