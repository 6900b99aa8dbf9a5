"""The loader of a dataset, a stream or a mixture, for asyncio."""

import functools
import inspect
import sys
import typing
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Generic, Self

from shuffled.base.checks import check_int
from shuffled.base.errors import ShuffledError
from shuffled.loader.batch_queue import BatchQueue, Run
from shuffled.loader.batching import Batching
from shuffled.loader.cursor import Bookmark, Cursor
from shuffled.loader.feed import Feed
from shuffled.loader.passes import Pass
from shuffled.loader.sources import DatasetSource, LoaderInput
from shuffled.loader.step_rows import BatchColumns, joint_schema
from shuffled.rows.schemas.schema import Batch

if typing.TYPE_CHECKING:
    from typing_extensions import TypeVar  # `typing` has `default` only from Python 3.13

    Item = TypeVar("Item", default=Batch)  # It is what the transform makes of a batch.
else:
    Item = typing.TypeVar("Item")

MAX_LOADER_WORKERS = 256


def refuse_in_worker() -> None:
    data = sys.modules.get("torch.utils.data")
    if data is not None and data.get_worker_info() is not None:
        raise ShuffledError(
            "a loader cannot run inside a DataLoader worker, as each worker would give the same "
            "rows: iterate over it in the trainer, or use shuffled.torch.DataLoader"
        )


class Epoch(Generic[Item]):
    """This iterates over one rank's batches of an epoch. For a dataset, `len` is the steps left.

    After an error or Ctrl-C it can be asked again, and goes on with the batch that was due.
    """

    def __init__(
        self,
        current: Pass,
        cursor: Cursor,
        batching: Batching,
        new_queue: Callable[[Bookmark], BatchQueue],
    ) -> None:
        self._pass = current
        self._start = current.bookmark
        self._cursor = cursor
        self._batching = batching
        self._new_queue = new_queue

    def __repr__(self) -> str:
        if self._cursor.epoch_rows is None:
            return f"<epoch {self._pass.epoch}>"
        steps = self._batching.steps_in(self._cursor.count_rows_left(self._start))
        return f"<epoch {self._pass.epoch}: {len(self)} of {steps} steps left>"

    def __len__(self) -> int:
        rows = self._cursor.count_rows_left(self._pass.bookmark)
        return 0 if self._pass.is_done else self._batching.steps_in(rows)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        self._check_no_fork()
        item: Item = await self._pass.anext(self._new_queue)
        return item

    def _next_blocking(self, run: Run) -> Item:
        """This is `__next__` for the blocking twin of this class."""
        self._check_no_fork()
        item: Item = self._pass.next(lambda start: self._new_queue(start).blocking(run))
        return item

    def _check_no_fork(self) -> None:
        if self._pass.began_before_fork:
            raise RuntimeError("an epoch that began before a fork cannot go on in the child")


class Loader(Generic[Item]):
    """A loader gives one rank's batches, in a new order each epoch. The method `loader` makes one.

    A loop over the loader goes on from the position in `state_dict` to the end of that epoch, also
    after a `break`. For a mixture it never ends. For a dataset, `len` is an epoch's steps.
    """

    def __init__(
        self,
        data: LoaderInput,
        batching: Batching,
        columns: list[str] | None,
        transform: Callable[[Any], Item] | None,
        workers: int,
    ) -> None:
        self._label = data.label
        self._batching = batching
        self._cursor = data.new_cursor(batching.seed)
        self._new_queue = functools.partial(_new_queue, data, batching, columns, transform, workers)
        self._pass: Pass | None = None  # The next loop may take up the pass of the last one.
        if (rows := self._cursor.epoch_rows) is not None:
            batching.check_has_a_step(rows)
        _check_columns_of_datasets(data, batching, columns)

    def __repr__(self) -> str:
        return f"<loader of {self._label}: {self._cursor}, {self._batching}>"

    def __len__(self) -> int:
        return self._batching.steps_in(self._cursor.count_rows_left())

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask for a length, which it may not have.

    async def __aiter__(self) -> AsyncIterator[Item]:
        async for item in self._rest():
            yield item

    def _rest(self) -> Epoch[Item]:
        """Return the batches from the cursor on, for a loop over the loader."""
        if self._pass is None or not self._pass.can_go_on:
            self._pass = self._new_pass(self._cursor.bookmark)
        return Epoch(self._pass, self._cursor, self._batching, self._new_queue)

    def _new_pass(self, start: Bookmark) -> Pass:
        refuse_in_worker()
        return Pass(self._cursor, start)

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

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop over the loader. For a mixture, this does nothing.

        Args:
            epoch: If this is the current epoch, the position stays. Otherwise it moves to the start
                of this epoch.
        """
        self._cursor.set_epoch(epoch)
        self._drop_stale_pass()

    def _drop_stale_pass(self) -> None:
        """A pass that no loop can take up would only keep the windows of a stream."""
        if self._pass and not self._pass.can_go_on:
            self._pass = None

    def epoch(self, epoch: int) -> Epoch[Item]:
        """Iterate over this rank's batches of one epoch.

        The epoch of a loaded checkpoint begins at the checkpoint's position, however often this is
        called. Any other epoch begins at its start.

        Args:
            epoch: The number of the epoch, which decides the order together with the seed.

        Returns:
            An iterator over the batches, or over what `transform` makes of them.

        Raises:
            ShuffledError: This is a worker of torch's `DataLoader`, where rows would be repeated.
            TypeError: The loader is that of a mixture, which has no epochs.
        """
        if self._cursor.is_mixture:
            raise TypeError("a mixture has no epochs and no end: iterate over the loader itself")
        self._pass, current = None, self._new_pass(self._cursor.start_of(epoch))
        return Epoch(current, self._cursor, self._batching, self._new_queue)

    def state_dict(self) -> dict[str, Any]:
        """Make a checkpoint of the position after the last batch that was handed out.

        Returns:
            A small dict that JSON can hold. It is the same on all ranks after the same step.
        """
        return self._cursor.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint, which may come from another batch size or number of ranks.

        Args:
            state: The `state_dict` of a loader, or of a class of `shuffled.torch`.

        Raises:
            ValueError: The checkpoint was made with another seed or fingerprint, or with other
                rows. If a stream's window has other rows, the first batch raises this.
        """
        self._cursor.load_state_dict(state)
        self._drop_stale_pass()


def _new_queue(
    data: LoaderInput,
    batching: Batching,
    columns: list[str] | None,
    transform: Callable[[Any], Any] | None,
    workers: int,
    start: Bookmark,
) -> BatchQueue:
    return BatchQueue(Feed(data, batching, start, columns), transform, workers if transform else 0)


def _check_columns_of_datasets(
    data: LoaderInput, batching: Batching, columns: list[str] | None
) -> None:
    """The columns of a stream are known only at its first batch, and the feed checks those."""
    datasets = [source for source in data.sources if isinstance(source, DatasetSource)]
    if schemas := [(each.identity, each.schema) for each in datasets if each.schema]:
        wanted = BatchColumns(columns, batching.tail == "pad", data.source_column)
        wanted.check(joint_schema(schemas), data.label)


def check_transform(transform: Any, workers: Any) -> int:
    """Check a loader's `transform` and `workers`, and return the latter as an int."""
    refuse_in_worker()
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of a batch, not {transform!r}")
    if inspect.iscoroutinefunction(transform):
        raise TypeError("transform runs on a thread, so it cannot be a coroutine function")
    return check_int(workers, "workers", 0, MAX_LOADER_WORKERS)
