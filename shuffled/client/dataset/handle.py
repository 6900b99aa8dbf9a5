"""The handle of a dataset, for asyncio."""

import asyncio
import functools
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shuffled.base.checks import check_id
from shuffled.base.early import on_loop
from shuffled.base.errors import AbortedError, ReleasedError, StartedOverError
from shuffled.client.core.handle import RowsHandle
from shuffled.client.core.reading import Reading, Size
from shuffled.client.core.recovery import Recompute, check_recompute
from shuffled.client.core.reference import open_name
from shuffled.client.core.writer import IfExists
from shuffled.client.dataset.reader import RowReader
from shuffled.loader.batching import Tail, check_batching
from shuffled.loader.checkpoints import Identity
from shuffled.loader.loader import Item, Loader, check_transform
from shuffled.loader.sources import DatasetSource, LoaderInput
from shuffled.protocol.kinds.dataset import DatasetSpec, Origin
from shuffled.protocol.registry import FindGaps
from shuffled.rows.partitioners import SinglePartitioner
from shuffled.rows.schemas.schema import Batch, check_columns, column_list, select
from shuffled.rows.stored.formats import ShardFormat
from shuffled.rows.stored.shards import ShardIndex

_SUCCESSOR_POLL_S = 0.1


class Dataset(RowsHandle[DatasetSpec, RowReader]):
    """A dataset takes rows as shards, and gives them in any order. `Client.dataset` makes one.

    The rows are numbered from 0, in the order of the shards. The data stays for as long as a
    connected client has a handle to it. A handle can be pickled. Once the dataset is released or
    aborted, reads and writes raise `ReleasedError` or `AbortedError`.
    """

    _shards: ShardIndex | None = None

    def __repr__(self) -> str:
        rows = f", {self._shards.count} rows" if self._shards else ""
        fingerprint = "" if self.fingerprint is None else f", fingerprint {self.fingerprint!r}"
        return f"<{self._label}: {self.shards} shards{rows}{fingerprint}>"

    @property
    def _format(self) -> ShardFormat:
        return ShardFormat()

    @property
    def shards(self) -> int:
        """The number of shards that must be written before a read."""
        return self._spec.outputs

    @property
    def fingerprint(self) -> str | None:
        """The creator's name for this version of the data, if it gave one."""
        return self._spec.origin.fingerprint if self._spec.origin else self._spec.fingerprint

    @property
    async def schema(self) -> Any:
        """The types of the columns, once all shards are written. Under asyncio, await it.

        It is a `pyarrow.Schema` for tables, and a dict of dtypes for arrays or tensors.
        """
        schema = (await self._describe(None)).schema or self._declared
        return schema and schema.public

    async def write(self, shard_id: int, data: Any, *, if_exists: IfExists = "check") -> None:
        """Write all rows of one shard.

        On return the shard is committed and has its replicas, and its arrays may be reused.

        Args:
            shard_id: From 0 to `shards - 1`.
            data: A batch, or an iterable or async iterable of batches. A batch is a dict of NumPy
                arrays or tensors, or a table from pyarrow, pandas or Polars.
            if_exists: What to do if the shard was written before. With "check", the same rows
                change nothing or restore a lost shard, and other rows are an error. With "keep",
                an earlier attempt that is still stored stays, whatever its rows.

        Raises:
            ConflictError: The shard was committed before with other rows, types or order.
            SchemaError: The columns do not fit the declared schema, or those of other shards.
            OutOfSpaceError: No node has room for the shard.
            DataLostError: A node failed after it had part of an iterator, which cannot be repeated.
        """
        await self._write(self._check_output(shard_id), data, SinglePartitioner(), if_exists)

    async def _open_reader(
        self, timeout: float | None, recompute: Recompute | None, verb: str = "reading"
    ) -> RowReader:
        """A handle that has seen no row yet goes on waiting if the writing job starts over."""
        while True:
            waited_for = self._id
            try:
                return await super()._open_reader(timeout, recompute, verb)
            except (AbortedError, ReleasedError) as error:
                has_read = self._shards is not None or self._reference._located() is not None
                if has_read or not isinstance(error.cause, StartedOverError):
                    raise
            await self._move_on(waited_for, timeout)

    async def _move_on(self, ended: bytes, timeout: float | None) -> None:
        """Refer to the dataset that takes the name of one that has ended."""
        connector = self._reference.connector
        deadline = connector.session().deadline(f"waiting for {self._label}", timeout)
        while True:
            new = await open_name(connector, self.name, DatasetSpec(), timeout, may_create=False)
            if new.id != ended:
                break
            deadline.check("the job that writes it starts over")
            await asyncio.sleep(_SUCCESSOR_POLL_S)
        for argument, old, found in (  # The caller may be counting on these.
            ("number of shards", self.shards, new.spec.outputs),
            ("fingerprint", self._spec.fingerprint, new.spec.fingerprint),
            ("schema", self._spec.schema, new.spec.schema),
        ):
            if old != found:
                await (await new.begin("looking at")).call(FindGaps(new.id))  # It raises an abort.
                raise AbortedError(
                    f"{self._label} was written anew, with another {argument}: open it again"
                )
        if self._id == ended:
            self._reference, self._id, self._spec = new, new.id, new.spec

    async def _new_reader(self, reading: Reading) -> RowReader:
        reader = await RowReader.open(reading, self._shards, self._declared)
        self._shards = reader.shards
        return reader

    async def _describe(
        self, timeout: float | None, recompute: Recompute | None = None
    ) -> ShardIndex:
        if self._shards is None:
            return (await self._open_reader(timeout, recompute, "measuring")).shards
        operation = await self._reference.begin("measuring", timeout)
        await operation.locator.check_exists(operation.deadline())
        return self._shards

    async def count(
        self, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> int:
        """Count the rows, once all shards are written.

        Args:
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            The number of rows.

        Raises:
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        return (await self._describe(timeout, recompute)).count

    async def sizes(self, *, timeout: float | None = None) -> list[Size]:
        """Measure each shard without reading its rows, once all shards are written.

        Args:
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            A named tuple `(rows, bytes)` for each shard.

        Raises:
            DeadlineError: Some shards were not written in time.
            DataLostError: Some shards have no copy left.
        """
        rows, size_bytes = (await self._describe(timeout)).sizes(self.shards)
        return list(map(Size, rows.tolist(), size_bytes.tolist()))

    async def take(
        self,
        indices: Any,
        *,
        columns: Sequence[str] | None = None,
        timeout: float | None = None,
        recompute: Recompute | None = None,
    ) -> Batch:
        """Read rows by their numbers, once all shards are written.

        Args:
            indices: A sequence of row numbers, in any order and with any repeats.
            columns: The columns to return, in this order. By default all.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            Those rows in that order, as one batch.

        Raises:
            IndexError: A number is negative, or past the last row.
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        rows = np.array(np.asarray(indices))  # a copy, which the caller cannot change meanwhile
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            given = f"{rows.dtype} of shape {rows.shape}" if rows.ndim else type(indices).__name__
            raise TypeError(f"indices must be a sequence of integers, not {given}")
        if recompute is not None or self._shards is None:  # Else it may end without the loop.
            await on_loop()
        reader = await self._open_reader(timeout, recompute)
        for extreme in (rows.min(), rows.max()) if rows.size else ():
            check_id(extreme, "row", reader.shards.count)
        check_columns(wanted := column_list(columns), reader.schema, self._label)
        batch: Batch = select(await reader.take(rows.astype(np.int64, copy=False)), wanted)
        return batch

    def read(
        self, shard_id: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[Batch]:
        """Read one shard in stored order and in bounded memory, once all shards are written.

        Args:
            shard_id: From 0 to `shards - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over batches of up to about 16 MiB. An empty shard gives one without rows.

        Raises:
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        shard_id = self._check_output(shard_id)
        return self._iterate(RowReader.batches, shard_id, timeout, recompute)

    async def loader(
        self,
        batch_size: int,
        *,
        seed: int | None,
        rank: int | None = None,
        world_size: int | None = None,
        tail: Tail = "even",
        transform: Callable[[Any], Item] | None = None,
        workers: int = 0,
        columns: Sequence[str] | None = None,
        recompute: Recompute | None = None,
    ) -> Loader[Item]:
        """Make a loader of this rank's batches, once all shards are written.

        Each epoch is a new permutation of all rows, which depends only on the seed, the epoch and
        the number of rows. At each step, the batches of all ranks are the next rows of that order.

        Args:
            batch_size: The rows in one batch of one rank.
            seed: The same on all ranks. With None, every epoch is in stored order.
            rank: This process's number, from 0 to `world_size - 1`. A job of several ranks must
                pass both.
            world_size: The number of processes that share each epoch.
            tail: What happens to the last, short step. "even" splits it among the ranks, and
                borrows rows from the step before if some rank would get none. Where that is
                impossible, that rank repeats a row, and the loader's `repeated` is true. "drop"
                leaves the step out. "pad" fills it with repeated rows, and gives every batch a
                boolean column `_pad` that marks them. "keep" splits it without borrowing, which
                may leave a rank a batch without rows.
            transform: A function of a batch, whose result is handed out in the batch's place.
            workers: The threads that run `transform` ahead of use. With 0, it runs as each batch is
                asked for.
            columns: The columns of the batches, in this order. By default all.
            recompute: A function that is given the id of a lost shard, and writes that shard again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            A loader at the start of epoch 0.

        Raises:
            ValueError: The dataset has no rows, or with `tail="drop"` fewer than one step takes. Or
                this process is one of several ranks, and `rank` or `world_size` is missing.
            DeadlineError: Some shards were not written in time. Its `missing` lists them.
            DataLostError: Some shards have no copy left, and `recompute` did not restore them.
        """
        workers, wanted = check_transform(transform, workers), column_list(columns)
        batching = check_batching(batch_size, seed, rank, world_size, tail)
        data = await self._loader_input(recompute)
        await self._describe(None, recompute)  # This raises if the dataset was released.
        return Loader(data, batching, wanted, transform, workers)

    async def _loader_input(self, recompute: Recompute | None) -> LoaderInput:
        """Describe this dataset to a loader, once all shards are written."""
        shards = self._shards or await self._describe(None, recompute)
        origin = checkpointed(self._spec.origin)
        identity = Identity(self.name, shards.count, self.fingerprint, origin, shards.digest)
        identity = identity._replace(former_files=self._former_files)
        open_reader = functools.partial(self._open_reader, None, check_recompute(recompute))
        return LoaderInput([DatasetSource(identity, shards.schema, open_reader)])

    def _former_files(self) -> Iterable[str]:
        """Return the digests by which a checkpoint of format 1 may know this dataset's files."""
        return ()


def checkpointed(origin: Origin | None) -> dict[str, Any] | None:
    """Return the fields of an origin that checkpoints compare, apart from the fingerprint."""
    keys = "cutting", "files", "format", "columns", "window"
    return {key: getattr(origin, key) for key in keys} if origin else None
