"""Partitioners, which decide the partition of each row of a map."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.caching import cached
from shuffled.base.checks import check_id
from shuffled.rows.hashing import keys, permutation
from shuffled.rows.hashing.keys import PartitionIds
from shuffled.rows.lanes import Rows
from shuffled.rows.schemas.batches import Typed
from shuffled.rows.schemas.schema import Schema
from shuffled.rows.schemas.strings import Strings

_NO_IDS = np.empty(0, np.uint8)


class Partitioner(abc.ABC):
    """A partitioner decides which partition each row of a map goes to.

    It keeps no position, so a write that starts over can use it again.
    """

    @abc.abstractmethod
    def assign(self, schema: Schema, batch: Any, rows: range) -> PartitionIds:
        """Return the partitions of a batch that is not empty. `rows` are its numbers in the map."""

    def check_total(self, rows: int) -> None:  # noqa: B027 (most take any number)
        """Check the number of rows, once the last batch has come."""


@dataclass(frozen=True)
class KeyPartitioner(Partitioner):
    """This sends rows with equal keys to the same partition."""

    columns: Sequence[str]
    partitions: int

    def assign(self, schema: Schema, batch: Any, rows: range) -> PartitionIds:
        words = [schema.keys(batch, column) for column in self.columns]
        return keys.partitions_of(words, self.partitions)


@dataclass(frozen=True)
class RandomPartitioner(Partitioner):
    """This draws each row's partition from the seed, the map and the row's number."""

    seed: int
    map_id: int
    partitions: int

    def assign(self, schema: Schema, batch: Any, rows: range) -> PartitionIds:
        return permutation.scatter(self.seed, self.map_id, rows.start, len(rows), self.partitions)


@dataclass(frozen=True)
class ExplicitPartitioner(Partitioner):
    """This follows the `partition_ids` of a write, which may be None if it has no rows."""

    partition_ids: Any
    partitions: int

    @cached
    def _ids(self) -> PartitionIds:
        ids = _NO_IDS if self.partition_ids is None else np.asarray(self.partition_ids)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise TypeError(
                "partition_ids must be integers, one for each row, "
                f"not {ids.dtype} of shape {ids.shape}"
            )
        for extreme in (ids.min(), ids.max()) if ids.size else ():
            check_id(extreme, "partition id", self.partitions)
        return ids.astype(keys.id_type(self.partitions))

    def assign(self, schema: Schema, batch: Any, rows: range) -> PartitionIds:
        if self.partition_ids is None:
            raise ValueError("this shuffle has neither by nor seed, so write needs partition_ids")
        if rows.stop > len(self._ids):
            raise ValueError(f"there are more rows than the {len(self._ids)} partition_ids")
        return self._ids[rows.start : rows.stop]

    def check_total(self, rows: int) -> None:
        if rows < len(self._ids):
            raise ValueError(f"there are {len(self._ids)} partition_ids for {rows} rows")


class RawPartitioner(Partitioner):
    """This places `RawBytes`, whose pieces have their partitions as keys."""

    def assign(self, schema: Schema, batch: Strings, rows: range) -> PartitionIds:
        assert batch.keys is not None
        return batch.keys


class SinglePartitioner(Partitioner):
    """This keeps all rows together, as a shard needs."""

    def assign(self, schema: Schema, batch: Any, rows: range) -> PartitionIds:
        return np.zeros(len(rows), np.uint8)


class PartitionedRows(NamedTuple):
    """These rows come with their partitions. Without rows, this only tells a schema."""

    schema: Schema
    rows: Rows
    ids: PartitionIds


def partition(batches: Iterable[Typed], partitioner: Partitioner) -> Iterator[PartitionedRows]:
    """Yield the rows of the batches as lanes, about one run at a time."""
    done = 0
    for schema, batch in batches:
        before = done
        for piece in schema.slices(batch):
            rows = schema.encode(piece)
            ids = partitioner.assign(schema, piece, range(done, done + rows.count))
            yield PartitionedRows(schema, rows, ids)
            done += rows.count
        if done == before:
            yield PartitionedRows(schema, Rows.empty(schema.layout), _NO_IDS)
    partitioner.check_total(done)
