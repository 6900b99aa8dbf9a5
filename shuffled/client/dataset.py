"""The handle of a dataset, for asyncio."""

import inspect
from collections.abc import AsyncGenerator, Callable
from typing import Any

import numpy as np

from shuffled import config
from shuffled.client.gatherer import Gatherer
from shuffled.client.handle import Handle, IfExists
from shuffled.client.loader import Loader, refuse_in_worker
from shuffled.client.reader import Size, Source
from shuffled.client.recovery import Recompute
from shuffled.rows import routing
from shuffled.rows.epochs import PAD_COLUMN, Cursor, Tail, check_batching
from shuffled.rows.schema import Batch
from shuffled.rows.shards import Shards
from shuffled.tasks import in_thread


class Dataset(Handle[Gatherer]):
    """Made by `Client.dataset`. The data stays for as long as a connected client has a handle."""

    _shards: Shards | None = None

    def __repr__(self) -> str:
        return f"<{self._label}: {self.shards} shards>"

    @property
    def shards(self) -> int:
        return self._spec.outputs

    @property
    def fingerprint(self) -> str | None:
        return self._spec.fingerprint

    async def write(self, shard_id: int, data: Any, *, if_exists: IfExists = "check") -> None:
        """Write one shard: a batch, or an iterable or async iterable of batches.

        On return the shard is committed and the arrays may be reused. Writing the same rows again
        changes nothing, or restores a lost shard; other rows are a `ConflictError`, unless
        `if_exists="keep"` and the earlier attempt is still there.
        """
        await self._write_batches(self._check_output(shard_id), data, routing.in_order, if_exists)

    async def _new_reader(self, source: Source) -> Gatherer:
        if self._shards is None:
            self._shards = await in_thread(Shards, await source.catalog(None))
        return Gatherer(source, self._shards, self._declared)

    async def _describe(self, timeout: float | None, recompute: Recompute | None = None) -> Shards:
        async def shards(gatherer: Gatherer) -> Shards:
            return gatherer.shards

        if self._shards is None:
            return await self._read(shards, timeout, recompute, "measuring")
        _, locator, new_deadline = await self._enter("measuring", timeout)
        await locator.refresh(new_deadline())  # a release changes the answer, but a loss does not
        return self._shards

    async def count(
        self, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> int:
        """The number of rows. Waits for all shards."""
        return (await self._describe(timeout, recompute)).count

    async def sizes(self, *, timeout: float | None = None) -> list[Size]:
        """The rows and bytes of each shard. Waits for all shards."""
        rows, size_bytes = (await self._describe(timeout)).sizes(self.shards)
        return list(map(Size, rows.tolist(), size_bytes.tolist()))

    async def take(
        self, indices: Any, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Batch:
        """Those rows, in that order, as one batch. Rows are numbered from 0 in shard order."""
        rows = np.array(np.asarray(indices))  # a copy, which the caller cannot change meanwhile
        if rows.ndim != 1 or (rows.size and rows.dtype.kind not in "iu"):
            given = f"{rows.dtype} of shape {rows.shape}" if rows.ndim else type(indices).__name__
            raise TypeError(f"indices must be a sequence of integers, not {given}")

        async def take(gatherer: Gatherer) -> Batch:
            for extreme in (rows.min(), rows.max()) if rows.size else ():
                config.check_id(extreme, "row", gatherer.shards.count)
            return await gatherer.take(rows.astype(np.int64, copy=False))

        return await self._read(take, timeout, recompute)

    def read(
        self, shard_id: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[Batch]:
        """One shard's batches, in stored order and in bounded memory. Waits for all shards."""
        shard_id = self._check_output(shard_id)
        return self._iterate(lambda gatherer: gatherer.stream(shard_id), timeout, recompute)

    async def loader(
        self,
        batch_size: int,
        *,
        seed: int | None,
        rank: int = 0,
        world_size: int = 1,
        tail: Tail = "drop",
        transform: Callable[[Batch], Any] | None = None,
        workers: int = 0,
        recompute: Recompute | None = None,
    ) -> Loader:
        """This rank's batches, of one new order of all rows for each epoch. Waits for all shards.

        `batch_size` is per rank, and `seed=None` is stored order. `transform(batch)` runs on
        `workers` threads, or with none as each batch is asked for.
        """
        refuse_in_worker()
        batching = check_batching(batch_size, seed, rank, world_size, tail)
        workers = config.check_int(workers, "workers", 0, config.MAX_LOADER_WORKERS)
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function of a batch, not {transform!r}")
        if inspect.iscoroutinefunction(transform):
            raise TypeError("transform runs on a thread, so it cannot be a coroutine function")
        shards = await self._describe(None, recompute)
        if tail == "pad" and shards.schema and PAD_COLUMN in shards.schema.names:
            raise ValueError(f"tail='pad' adds a column {PAD_COLUMN!r}, which {self._label} has")
        cursor = Cursor(shards.count, self.fingerprint, batching)
        return Loader(self, cursor, transform, workers, recompute)
