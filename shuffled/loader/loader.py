"""The loader of a dataset, a stream or a mixture, for asyncio."""

import functools
import inspect
import sys
import typing
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, Generic, Self

from shuffled.base.checks import check_int
from shuffled.base.errors import ShuffledError
from shuffled.loader.batch_queue import BatchQueue
from shuffled.loader.batching import Batching
from shuffled.loader.cursor import Place
from shuffled.loader.feed import Feed, Supply
from shuffled.rows.schemas.schema import Batch

if typing.TYPE_CHECKING:
    from typing_extensions import TypeVar  # `typing` has `default` only from Python 3.13

    Item = TypeVar("Item", default=Batch)  # what the transform makes of a batch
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


def count_steps(supply: Supply, batching: Batching, first_row: int = 0) -> int:
    """In an epoch of a dataset."""
    if supply.weights is not None or (rows := supply.sources[0].identity.rows) is None:
        raise TypeError(
            f"{supply.label} has no length: for a framework, give shuffled.torch.DataLoader steps="
        )
    return batching.steps_in(rows - first_row)


class Epoch(Generic[Item]):
    """An iterator over one rank's batches of an epoch. For a dataset, `len` is the steps left.

    After an error or Ctrl-C it can be asked again, and goes on with the batch that was due.
    """

    def __init__(self, queue: BatchQueue, steps_from: Callable[[int], int]) -> None:
        self._queue = queue
        self._steps_from = steps_from
        self._first_row = queue.place.positions[0].row

    def __repr__(self) -> str:
        try:
            steps = self._steps_from(self._first_row)
        except TypeError:
            return f"<epoch {self._queue.epoch}>"
        return f"<epoch {self._queue.epoch}: {len(self)} of {steps} steps left>"

    def __len__(self) -> int:
        steps = self._steps_from(self._queue.place.positions[0].row)
        return 0 if self._queue.is_done else steps

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Item:
        item: Item = await self._queue.next()
        return item


class Loader(Generic[Item]):
    """One rank's batches, in a new order for each epoch. The method `loader` makes one.

    A loop over the loader goes on from the position in `state_dict` to the end of that epoch, also
    after a `break`. For a mixture it never ends. For a dataset, `len` is an epoch's steps.
    """

    def __init__(
        self,
        supply: Supply,
        batching: Batching,
        columns: list[str] | None,
        transform: Callable[[Any], Item] | None,
        workers: int,
    ) -> None:
        self._supply = supply
        self._batching = batching
        self._new_feed = functools.partial(Feed, supply, batching, columns=columns)
        self._cursor = supply.new_cursor(batching.seed)
        self._transform = transform
        self._workers = workers if transform else 0
        self._queue: BatchQueue | None = None  # of the last loop, which the next one may take up

    def __repr__(self) -> str:
        return f"<loader of {self._supply.label}: {self._cursor}, {self._batching}>"

    def __len__(self) -> int:
        return count_steps(self._supply, self._batching)

    def __bool__(self) -> bool:
        return True  # with or without a length

    async def __aiter__(self) -> AsyncIterator[Item]:
        async for item in self._rest():
            yield item

    def _rest(self) -> Epoch[Item]:
        if self._queue is None or not self._queue.is_at_cursor:
            self._queue = self._new_queue(self._cursor.place)
        return self._pass(self._queue)

    def _new_queue(self, start: Place) -> BatchQueue:
        refuse_in_worker()
        return BatchQueue(self._new_feed, self._cursor, start, self._transform, self._workers)

    def _pass(self, queue: BatchQueue) -> Epoch[Item]:
        return Epoch(queue, functools.partial(count_steps, self._supply, self._batching))

    @property
    def current_epoch(self) -> int:
        """The epoch of the next batch. For a mixture, it is the lowest among the sources."""
        return self._cursor.place.epoch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next loop over the loader. For a mixture, this does nothing.

        Args:
            epoch: If this is the current epoch, the position stays. Otherwise it moves to the start
                of this epoch.
        """
        self._cursor.set_epoch(epoch)
        self._drop_stale_queue()

    def _drop_stale_queue(self) -> None:
        """It would keep the windows of a stream."""
        if self._queue and not self._queue.is_at_cursor:
            self._queue = None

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
        self._queue = None
        return self._pass(self._new_queue(self._cursor.start_of(epoch)))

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
            ValueError: The checkpoint was made with another seed, fingerprint or number of rows,
                or from other files.
        """
        self._cursor.load_state_dict(state)
        self._drop_stale_queue()


def check_transform(transform: Any, workers: Any) -> int:
    """Returns the number of workers."""
    refuse_in_worker()
    if transform is not None and not callable(transform):
        raise TypeError(f"transform must be a function of a batch, not {transform!r}")
    if inspect.iscoroutinefunction(transform):
        raise TypeError("transform runs on a thread, so it cannot be a coroutine function")
    return check_int(workers, "workers", 0, MAX_LOADER_WORKERS)
