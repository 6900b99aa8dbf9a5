"""A dataset and a sampler for torch's own `DataLoader`."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shuffled.base.checks import check_int
from shuffled.base.errors import ShuffledError
from shuffled.client import event_loop
from shuffled.client.blocking import Dataset
from shuffled.engines.torch import callers
from shuffled.engines.torch.collation import to_rows
from shuffled.loader.batching import PAD_COLUMN, Batching, Tail, check_batching
from shuffled.loader.cursor import Bookmark
from shuffled.loader.order import Order, StepPlan
from shuffled.loader.passes import Pass, Steps
from shuffled.loader.sources import LoaderInput
from shuffled.transfer.prefetch import READ_STEP_ROWS


class _Padded(list[int]):
    """This list has the row numbers of a batch, of which the last `padding` are repeats."""

    padding = 0


class RowDataset(torch.utils.data.Dataset):
    """This gives a dataset's rows as dicts, for torch's `DataLoader` with any sampler.

    It waits until all shards are written. The rows of one batch are fetched together. Arrow's
    values become Python's, except that a tensor becomes a NumPy array of its shape.

    Args:
        ds: The dataset, from a blocking client.
        transform: A function of one row. It runs in the `DataLoader`'s workers, if there are any.
        recompute: A function that is given the id of a lost shard, and writes that shard again.
    """

    def __init__(
        self,
        ds: Dataset,
        transform: Callable[[dict[str, Any]], Any] | None = None,
        *,
        recompute: Callable[[int], object] | None = None,
    ) -> None:
        if not isinstance(ds, Dataset):
            raise TypeError(f"ds must come from the blocking client's dataset(), not be {ds!r}")
        self._dataset = ds
        self._transform = transform
        self._recompute = recompute
        self._count = ds.count(recompute=recompute)

    def __repr__(self) -> str:
        return f"<rows of {self._dataset!r}>"

    def __len__(self) -> int:
        return self._count

    def _loader_input(self) -> LoaderInput:
        return _input_of(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index + self._count if index < 0 else index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        if len(indices) and isinstance(indices[0], list):
            raise TypeError("a sampler of batches goes to the DataLoader as batch_sampler=")
        batch = self._dataset.take(indices, recompute=self._recompute)
        rows = to_rows(batch)
        if isinstance(indices, _Padded):
            for number, row in enumerate(rows):
                row[PAD_COLUMN] = number >= len(rows) - indices.padding
        return rows if self._transform is None else list(map(self._transform, rows))


def _input_of(ds: Dataset | RowDataset) -> LoaderInput:
    if isinstance(ds, RowDataset):
        return ds._loader_input()
    return event_loop.run(ds._aio._loader_input(None))


class BatchSampler(torch.utils.data.Sampler):
    """This `batch_sampler` gives a `DataLoader` the order and the checkpoint of `Dataset.loader`.

    A `DataLoader` asks for batches long before it hands them out, so only the method `epoch` can
    keep a position for a checkpoint. Iterating over the `DataLoader` itself gives the next epoch
    each time, or the one that was given to `set_epoch`.

    Accelerate's `prepare` does not divide the rows a second time. Lightning can resume it at the
    end of an epoch, and a resume that would repeat rows is an error.

    Args:
        ds: The dataset, or a `RowDataset` of it.
        batch_size: The rows in one batch of one rank.
        seed: The same on all ranks. With None, every epoch is in stored order.
        rank: This process's number, from 0 to `world_size - 1`.
        world_size: The number of processes that share each epoch. In a job of several ranks,
            both this and `rank` must be given.
        tail: As for `Dataset.loader`. "keep" is refused where it would make an empty batch.
    """

    def __init__(
        self,
        ds: Dataset | RowDataset,
        batch_size: int,
        *,
        seed: int | None,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "even",
    ) -> None:
        if not isinstance(ds, Dataset | RowDataset):
            raise TypeError(f"ds must be a dataset or a RowDataset, not {type(ds).__name__}")
        batching = check_batching(batch_size, seed, rank, world_size, tail)
        batching.check_has_a_step(len(ds))
        self._batching = batching
        self._cursor = _input_of(ds).new_cursor(batching.seed)
        self._next_epoch = 0
        self._counted_start: Bookmark | None = None  # It is set while `epoch` starts a DataLoader.
        self._has_lost_count = False
        self._is_chosen = False  # The user has chosen `_next_epoch`, and it has not begun.
        self._epochs_ahead = 0  # The user's epochs are so far ahead of a framework's count.
        self._early_epoch: int | None = None  # Lightning began this one before it set any.
        # Lightning and Accelerate look here for `set_epoch`, as on torch's own batch sampler.
        self.sampler = _EpochSetter(self._set_framework_epoch)

    def __repr__(self) -> str:
        return f"<batch sampler: {self._cursor}, {self._batching}>"

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch. After `load_state_dict`, it is the one to go on with."""
        return self._cursor.bookmark.epoch

    @property
    def repeated(self) -> bool:
        """Whether the batch that `epoch` last handed out only repeats a row, as for a loader."""
        return self._cursor.bookmark.repeated

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass over the `DataLoader`.

        Args:
            epoch: The number of the epoch.
        """
        self._next_epoch, self._is_chosen = check_int(epoch, "epoch", 0, 2**63 - 1), True

    def _follow(self, epoch: int) -> None:
        """Take a framework's epoch. Accelerate counts from 0 again after a resume."""
        if self._is_chosen:
            self._epochs_ahead = max(self._next_epoch - epoch, 0)
        self._next_epoch, self._is_chosen = epoch + self._epochs_ahead, False

    def _set_framework_epoch(self, epoch: int) -> None:
        self._follow(epoch)
        early_epoch, self._early_epoch = self._early_epoch, None
        if loop := callers.lightning_fit_loop():
            callers.check_lightning_resume(loop, early_epoch, self._next_epoch)

    def __len__(self) -> int:
        batching, copies = callers.under_accelerate(self._batching)
        start = self._counted_start or self._cursor.start_of(self._next_epoch)
        return copies * batching.steps_in(self._cursor.count_rows_left(start))

    def _count_steps(self, start: Bookmark) -> int:
        return self._batching.steps_in(self._cursor.count_rows_left(start))

    def __iter__(self) -> Iterator[list[int]]:
        if self._counted_start:
            return self._batches(self._batching, self._counted_start)
        return self._uncounted(*callers.under_accelerate(self._batching))

    def _uncounted(self, batching: Batching, copies: int) -> Iterator[list[int]]:
        """Begin an epoch only at its first batch, as a `DataLoader` drops some iterators unused."""
        epoch, self._has_lost_count = self._next_epoch, True
        if loop := callers.lightning_fit_loop():  # It starts workers before it sets the epoch.
            self._follow(callers.next_lightning_epoch(loop))
            epoch = self._early_epoch = self._next_epoch
        self._next_epoch, self._is_chosen = epoch + 1, False
        for batch in self._batches(batching, self._cursor.start_of(epoch)):
            yield from itertools.repeat(batch, copies)
        self._cursor.move_to(self._cursor.first_bookmark(epoch + 1))

    def _plans(self, batching: Batching, start: Bookmark) -> Iterator[StepPlan]:
        order = Order(self._cursor.sources, None, batching, start)
        most = max(1, READ_STEP_ROWS // batching.batch_size)
        while steps := order.count_ready_steps(most):
            yield order.plan(steps)

    def _batches(self, batching: Batching, start: Bookmark) -> Iterator[list[int]]:
        if batching.has_an_empty_batch(self._cursor.count_rows_left(start)):
            raise ValueError(
                "tail='keep' would leave a rank an empty batch, which a DataLoader cannot "
                "collate: leave out tail"
            )
        for plan in self._plans(batching, start):
            rows, bounds, padding = plan.picks.pop().rows(), plan.bounds, plan.padding
            for first, stop in itertools.pairwise(bounds):
                batch: list[int] = rows[first:stop].tolist()
                if batching.tail == "pad":
                    batch = _Padded(batch)
                    batch.padding = padding if stop == len(rows) else 0
                yield batch

    def _counted_steps(self, data_loader: Iterable[Any], start: Bookmark) -> Steps:
        """Start the `DataLoader` at a bookmark, and pair each batch with the bookmark after it."""
        if not (steps := self._count_steps(start)):
            return
        self._counted_start, self._next_epoch = start, start.epoch + 1
        try:
            batches = iter(data_loader)
        finally:
            self._counted_start = None
        plans = self._plans(self._batching, start)
        bookmarks = itertools.chain.from_iterable(plan.bookmarks for plan in plans)
        for done, bookmark in enumerate(bookmarks):
            try:
                batch = next(batches)
            except StopIteration as error:
                raise RuntimeError(f"the DataLoader ended {steps - done} steps early") from error
            yield batch, bookmark

    def _next_counted(self, data_loader: Iterable[Any], current: Pass) -> Any:
        batch = current.next(lambda start: self._counted_steps(data_loader, start))
        self._has_lost_count = False
        return batch

    def epoch(self, epoch: int, data_loader: Any) -> "_CountedEpoch":
        """Iterate over a `DataLoader`'s batches of one epoch, and count them for the checkpoint.

        Args:
            epoch: The number of the epoch. That of a loaded checkpoint begins at its position.
            data_loader: A `DataLoader` that has this sampler as its `batch_sampler`.

        Returns:
            An iterator over the batches, whose `len` is the steps that remain.

        Raises:
            ValueError: The `DataLoader` has another sampler, or `in_order=False`.
        """
        if getattr(data_loader, "batch_sampler", None) is not self:
            raise ValueError("the DataLoader must have been made with batch_sampler=this sampler")
        if not getattr(data_loader, "in_order", True):
            raise ValueError("a DataLoader with in_order=False has no position to resume from")
        take = functools.partial(self._next_counted, data_loader)
        current = Pass(self._cursor, self._cursor.start_of(epoch))
        return _CountedEpoch(current, take, self._count_steps)

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint of the position after the last batch that `epoch` handed out.

        Returns:
            A small dict that JSON can hold. A `Loader` can go on from it too.

        Raises:
            ShuffledError: The `DataLoader` was iterated over directly, so the position is unknown.
        """
        if self._has_lost_count:
            raise ShuffledError(
                "the sampler cannot know how many batches the DataLoader has handed out: "
                "iterate over sampler.epoch(e, data_loader)"
            )
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, which may come from another batch size or number of ranks.

        Args:
            state: The `state_dict` of a sampler or of a `Loader`.

        Raises:
            ValueError: The checkpoint was made with another seed, number of rows or fingerprint.
        """
        self._cursor.load_state_dict(state)
        self.set_epoch(self.current_epoch)
        self._has_lost_count = False


class _EpochSetter:
    """This takes a framework's `set_epoch`, so that the sampler can tell it from the user's."""

    def __init__(self, set_epoch: Callable[[int], None]) -> None:
        self.set_epoch = set_epoch


class _CountedEpoch(Iterator[Any]):
    """This iterates over a `DataLoader`'s batches of one epoch, and moves the checkpoint with them.

    After an error it can be asked again, and goes on with the batch that was due.
    """

    def __init__(
        self, current: Pass, take: Callable[[Pass], Any], count_steps: Callable[[Bookmark], int]
    ) -> None:
        self._pass = current
        self._take = take
        self._count_steps = count_steps

    def __len__(self) -> int:
        return 0 if self._pass.is_done else self._count_steps(self._pass.bookmark)

    def __next__(self) -> Any:
        return self._take(self._pass)
