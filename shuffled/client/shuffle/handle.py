"""The handle of a shuffle, for asyncio."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from shuffled.base.checks import check_id, check_name
from shuffled.client.core.handle import RowsHandle
from shuffled.client.core.reading import Reading, Size
from shuffled.client.core.recovery import Recompute
from shuffled.client.core.writer import IfExists
from shuffled.client.shuffle.reader import PartitionReader
from shuffled.protocol.kinds.shuffle import ShuffleSpec
from shuffled.rows.partitioners import (
    ExplicitPartitioner,
    KeyPartitioner,
    Partitioner,
    RandomPartitioner,
    RawPartitioner,
)
from shuffled.rows.schemas.schema import Batch
from shuffled.rows.schemas.strings import RawBytes
from shuffled.rows.stored.catalog import Catalog
from shuffled.rows.stored.formats import MapFormat


def check_by(by: Any, seed: Any) -> list[str] | None:
    if by is not None and seed is not None:
        raise ValueError("rows go to partitions either by key or by seed: pass one of by and seed")
    if by is None:
        return None
    if not (columns := by if isinstance(by, list | tuple) else [by]):
        raise ValueError("by must name at least one column")
    return [check_name(column, "a column in by", 0) for column in columns]


class Shuffle(RowsHandle[ShuffleSpec, PartitionReader]):
    """A shuffle takes rows as maps, and gives them as partitions. `Client.shuffle` makes one.

    The data stays for as long as a connected client has a handle to it. A handle can be pickled.
    Once the shuffle is released or aborted, reads and writes raise `ReleasedError` or
    `AbortedError`.
    """

    _catalog: Catalog | None = None

    def __repr__(self) -> str:
        by, seed = self._spec.by, self._spec.seed
        rule = f", by {by}" if by else "" if seed is None else f", seed {seed}"
        return f"<{self._label}: {self.maps} maps, {self.partitions} partitions{rule}>"

    @property
    def _format(self) -> MapFormat:
        return MapFormat(self._spec.partitions)

    @property
    def maps(self) -> int:
        """The number of maps that must be written before a read."""
        return self._spec.outputs

    @property
    def partitions(self) -> int:
        """The number of partitions that the rows are divided into."""
        return self._spec.partitions

    async def write(
        self, map_id: int, data: Any, *, partition_ids: Any = None, if_exists: IfExists = "check"
    ) -> None:
        """Write all rows of one map.

        On return the map is committed and has its replicas, and its arrays may be reused. A write
        never waits for readers.

        Args:
            map_id: From 0 to `maps - 1`.
            data: A batch, or an iterable or async iterable of batches. A batch is a dict of NumPy
                arrays or tensors, or a table from pyarrow, pandas or Polars.
            partition_ids: The partition of each row of the whole map. It is needed if the shuffle
                has neither `by` nor `seed`, and refused otherwise.
            if_exists: What to do if the map was written before. With "check", the same rows change
                nothing or restore a lost map, and other rows are an error. With "keep", an
                earlier attempt that is still stored stays, whatever its rows.

        Raises:
            ConflictError: The map was committed before with other rows, types or order.
            SchemaError: The columns do not fit the declared schema, or those of other maps.
            OutOfSpaceError: No node has room for the map.
            DataLostError: A node failed after it had part of an iterator, which cannot be repeated.
        """
        map_id = self._check_output(map_id)
        await self._write(map_id, data, self._partitioner(map_id, partition_ids), if_exists)

    def _partitioner(self, map_id: int, partition_ids: Any) -> Partitioner:
        spec = self._spec
        if partition_ids is not None and (spec.by is not None or spec.seed is not None):
            raise ValueError(f"{self._label} places rows by key or seed: leave out partition_ids")
        if spec.by is not None:
            return KeyPartitioner(spec.by, spec.partitions)
        if spec.seed is not None:
            return RandomPartitioner(spec.seed, map_id, spec.partitions)
        return ExplicitPartitioner(partition_ids, spec.partitions)

    async def write_blocks(
        self, map_id: int, blocks: Mapping[int, Any], *, if_exists: IfExists = "check"
    ) -> None:
        """Write one map as raw bytes, for programs that encode their rows themselves.

        Args:
            map_id: From 0 to `maps - 1`.
            blocks: The bytes for each partition that gets some from this map.
            if_exists: As for `write`.

        Raises:
            ConflictError: The map was committed before with other bytes.
            SchemaError: Another map of the shuffle holds rows.
            OutOfSpaceError: No node has room for the map.
        """
        data = RawBytes(blocks, self.partitions)
        await self._write(self._check_output(map_id), data, RawPartitioner(), if_exists)

    async def _new_reader(self, reading: Reading) -> PartitionReader:
        if self._catalog is None:
            self._catalog = await reading.catalog(self._format)
        return PartitionReader(reading, self._catalog, self._declared, self._spec.seed)

    def _check_partition(self, partition: int) -> int:
        return check_id(partition, "partition", self.partitions)

    def read(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[Batch]:
        """Read one partition a batch at a time, once all maps are written.

        Memory stays bounded, unless the shuffle has a seed: then the whole partition is fetched
        first, so that it can be permuted.

        Args:
            partition: From 0 to `partitions - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over batches of about 16 MiB. An empty partition gives one without rows.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The maps have columns that cannot be joined, or hold raw bytes.
        """
        partition = self._check_partition(partition)
        return self._iterate(PartitionReader.batches, partition, timeout, recompute)

    async def read_all(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> Batch:
        """Read one partition as a single batch, once all maps are written.

        Args:
            partition: From 0 to `partitions - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            All rows of the partition.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The maps have columns that cannot be joined, or hold raw bytes.
        """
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
        """Read several partitions, once all maps are written.

        This is the fastest way to read many, because they are fetched together and ahead of use.

        Args:
            partitions: The numbers of the partitions.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over `(partition, batch)` pairs, in the order asked.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The maps have columns that cannot be joined, or hold raw bytes.
        """
        listed = [self._check_partition(partition) for partition in partitions]
        return self._iterate(PartitionReader.whole_partitions, listed, timeout, recompute)

    def read_blocks(
        self, partition: int, *, timeout: float | None = None, recompute: Recompute | None = None
    ) -> AsyncGenerator[tuple[int, bytes]]:
        """Read the raw bytes that `write_blocks` gave to a partition, once all maps are written.

        Args:
            partition: From 0 to `partitions - 1`.
            timeout: Seconds without progress after which to give up. By default the client's.
            recompute: A function that is given the id of a lost map, and writes that map again.
                The read then goes on. Under asyncio it may be a coroutine function.

        Returns:
            An iterator over `(map_id, bytes)` pairs, in the order of the maps.

        Raises:
            DeadlineError: Some maps were not written in time. Its `missing` lists them.
            DataLostError: Some maps have no copy left, and `recompute` did not restore them.
            SchemaError: The shuffle holds rows.
        """
        partition = self._check_partition(partition)
        return self._iterate(PartitionReader.raw_bytes, partition, timeout, recompute)

    async def sizes(self, *, timeout: float | None = None) -> list[Size]:
        """Measure each partition without reading its rows, once all maps are written.

        Args:
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            A named tuple `(rows, bytes)` for each partition.

        Raises:
            DeadlineError: Some maps were not written in time.
            DataLostError: Some maps have no copy left.
        """
        reader = await self._open_reader(timeout, None, "measuring")
        return await reader.sizes(self.partitions)
