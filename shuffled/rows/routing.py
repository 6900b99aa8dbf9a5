"""The ways in which a map's rows find their partitions."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shuffled import config
from shuffled.rows import keys, permutation
from shuffled.rows.batches import Typed
from shuffled.rows.keys import PartitionIds
from shuffled.rows.lanes import Rows
from shuffled.rows.schema import Schema
from shuffled.rows.strings import BlockSchema, Strings

_NO_IDS = np.empty(0, np.uint8)


class Routed(NamedTuple):
    """Rows and their partitions. With no rows, it only tells a schema."""

    schema: Schema
    rows: Rows
    ids: PartitionIds


def _encoded(batches: Iterable[Typed]) -> Iterator[tuple[Schema, Any, Rows]]:
    for schema, batch in batches:
        empty = True
        for piece in schema.slices(batch):
            empty = False
            yield schema, piece, schema.encode(piece)
        if empty:
            yield schema, None, Rows.empty(schema.layout)


def by_key(batches: Iterable[Typed], columns: Sequence[str], partitions: int) -> Iterator[Routed]:
    for schema, piece, rows in _encoded(batches):
        if rows.count:
            words = [schema.keys(piece, column) for column in columns]
            yield Routed(schema, rows, keys.partitions_of(words, partitions))
        else:
            yield Routed(schema, rows, _NO_IDS)


def by_seed(batches: Iterable[Typed], seed: int, map_id: int, partitions: int) -> Iterator[Routed]:
    done = 0
    for schema, _, rows in _encoded(batches):
        yield Routed(schema, rows, permutation.scatter(seed, map_id, done, rows.count, partitions))
        done += rows.count


def in_order(batches: Iterable[Typed]) -> Iterator[Routed]:
    """For a shard, which is like a map with one partition."""
    for schema, _, rows in _encoded(batches):
        yield Routed(schema, rows, np.zeros(rows.count, np.uint8))


def _check_ids(partition_ids: Any, partitions: int) -> PartitionIds:
    ids = np.asarray(partition_ids)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise TypeError(
            "partition_ids must be integers, one for each row, "
            f"not {ids.dtype} of shape {ids.shape}"
        )
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        config.check_id(extreme, "partition id", partitions)
    return ids.astype(keys.id_type(partitions))


def by_ids(batches: Iterable[Typed], partition_ids: Any, partitions: int) -> Iterator[Routed]:
    ids, done = _NO_IDS if partition_ids is None else _check_ids(partition_ids, partitions), 0
    for schema, _, rows in _encoded(batches):
        if rows.count and partition_ids is None:
            raise ValueError("this shuffle has neither by nor seed, so write needs partition_ids")
        if done + rows.count > len(ids):
            raise ValueError(f"there are more rows than the {len(ids)} partition_ids")
        yield Routed(schema, rows, ids[done : done + rows.count])
        done += rows.count
    if done < len(ids):
        raise ValueError(f"there are {len(ids)} partition_ids for {done} rows")


def flat_view(value: Any, what: str) -> memoryview:
    try:
        view = memoryview(value)
    except (TypeError, ValueError):
        raise TypeError(f"{what} must be bytes, not {type(value).__name__}") from None
    if "O" in view.format:
        raise TypeError(f"{what} must be bytes, not an array of objects")
    return view.cast("B") if view.c_contiguous and view.nbytes else memoryview(view.tobytes())


def of_blocks(blocks: Mapping[int, Any], partitions: int) -> Iterator[Routed]:
    if not isinstance(blocks, Mapping):
        raise TypeError(f"blocks must be a dict of partition to bytes, not {type(blocks).__name__}")
    views = {
        config.check_id(partition, "partition", partitions): flat_view(block, "a block")
        for partition, block in blocks.items()
    }
    group: list[tuple[int, memoryview]] = []
    group_bytes = 0
    for partition, view in sorted(views.items()):
        for start in range(0, max(len(view), 1), config.RUN_BYTES // 4):
            group.append((partition, view[start : start + config.RUN_BYTES // 4]))
            group_bytes += len(group[-1][1])
            if group_bytes >= config.RUN_BYTES:
                yield _block_rows(group, partitions)
                group, group_bytes = [], 0
    yield _block_rows(group, partitions)


def _block_rows(group: list[tuple[int, memoryview]], partitions: int) -> Routed:
    data = np.frombuffer(b"".join(view for _, view in group), np.uint8)
    lengths = np.array([len(view) for _, view in group], np.int64)
    ids = np.array([partition for partition, _ in group], keys.id_type(partitions))
    return Routed(schema := BlockSchema(), schema.encode(Strings(data, lengths)), ids)
