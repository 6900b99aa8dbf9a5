"""The handle of a shuffle, for asyncio."""

import functools
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from typing import Any

from shuffled import config
from shuffled.client.handle import Handle, IfExists
from shuffled.client.reader import Reader, Size, Source
from shuffled.client.recovery import Recompute
from shuffled.rows import routing
from shuffled.rows.batches import Typed
from shuffled.rows.catalog import Catalog
from shuffled.rows.routing import Routed
from shuffled.rows.schema import Batch


def check_rule(by: Any, seed: Any) -> dict[str, Any]:
    if by is not None and seed is not None:
        raise ValueError("rows go to partitions either by key or by seed: pass one of by and seed")
    if by is not None:
        columns = by if isinstance(by, list | tuple) else [by]
        if not (by := [config.check_name(column, "a column in by", 0) for column in columns]):
            raise ValueError("by must name at least one column")
    return {"by": by, "seed": config.check_seed(seed)}


class Shuffle(Handle[Reader]):
    """Made by `Client.shuffle`. The data stays for as long as a connected client has a handle."""

    _catalog: Catalog | None = None

    def __repr__(self) -> str:
        return f"<{self._label}: {self.maps} maps, {self.partitions} partitions>"

    @property
    def maps(self) -> int:
        return self._spec.outputs

    @property
    def partitions(self) -> int:
        return self._spec.partitions

    async def write(
        self, map_id: int, data: Any, *, partition_ids: Any = None, if_exists: IfExists = "check"
    ) -> None:
        """Write one map: a batch, or an iterable or async iterable of batches.

        On return the map is committed and the arrays may be reused. Writing the same rows again
        changes nothing, or restores a lost map; other rows are a `ConflictError`, unless
        `if_exists="keep"` and the earlier attempt is still there.
        """
        map_id, spec = self._check_output(map_id), self._spec
        has_rule = spec.by is not None or spec.seed is not None
        if has_rule and partition_ids is not None:
            raise ValueError(f"{self._label} places rows by key or seed: leave out partition_ids")

        def route(typed: Iterator[Typed]) -> Iterator[Routed]:
            if spec.by is not None:
                return routing.by_key(typed, spec.by, self.partitions)
            if spec.seed is not None:
                return routing.by_seed(typed, spec.seed, map_id, self.partitions)
            return routing.by_ids(typed, partition_ids, self.partitions)

        await self._write_batches(map_id, data, route, if_exists)

    async def write_blocks(
        self, map_id: int, blocks: Mapping[int, Any], *, if_exists: IfExists = "check"
    ) -> None:
        """Write one map as opaque bytes, a block for each partition that gets one."""
        map_id = self._check_output(map_id)
        route = functools.partial(routing.of_blocks, blocks, self.partitions)
        await self._write(map_id, route, if_exists, can_replay=True)

    async def _new_reader(self, source: Source) -> Reader:
        if self._catalog is None:
            self._catalog = await source.catalog(self.partitions)
        return Reader(source, self._catalog, self._declared, self._spec.seed)

    def _check_partition(self, partition: int) -> int:
        return config.check_id(partition, "partition", self.partitions)

    def read(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[Batch]:
        """A partition's batches, in bounded memory unless there is a seed. Waits for all maps.

        `recompute(map_id)` is called to write a lost map again, and the read then carries on.
        """
        partition = self._check_partition(partition)
        return self._iterate(lambda r: r.of_rows().stream(partition), timeout, recompute)

    async def read_all(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Batch:
        """A partition as one batch. Waits for all maps."""
        pairs = self.read_many([partition], timeout=timeout, recompute=recompute)
        [(_, batch)] = [pair async for pair in pairs]
        return batch

    def read_many(
        self,
        partitions: Iterable[int],
        *,
        timeout: float | None = None,
        recompute: Recompute | None = None,
    ) -> AsyncGenerator[tuple[int, Batch]]:
        """`(partition, batch)` pairs in the order asked, fetched together and ahead."""
        listed = [self._check_partition(partition) for partition in partitions]
        return self._iterate(lambda reader: reader.of_rows().whole(listed), timeout, recompute)

    def read_blocks(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[tuple[int, bytes]]:
        """`(map_id, block)` for each block that was written to a partition, in map order."""
        partition = self._check_partition(partition)
        return self._iterate(lambda reader: reader.blocks(partition), timeout, recompute)

    async def sizes(self, *, timeout: float | None = None) -> list[Size]:
        """The rows and bytes of each partition. Waits for all maps."""
        return await self._read(lambda r: r.sizes(self.partitions), timeout, None, "measuring")
