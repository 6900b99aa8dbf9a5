"""Joins the batches of small files, so that the work on a batch is not done for each file."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from shuffled.rows.schemas.strings import Strings
from shuffled.sources.formats.format import BATCH_ROWS, PARSED_BYTES
from shuffled.sources.storage import File


@dataclass(slots=True)
class FileBatch:
    """This is a batch as its format has read it, with the random stream of its split."""

    file: File
    stream: int
    data: Any
    count: int


def groups(batches: Iterable[FileBatch]) -> Iterator[list[FileBatch]]:
    """Gather consecutive small batches that can be joined. Any other batch stands alone."""
    group: list[FileBatch] = []
    rows = group_bytes = 0
    for batch in batches:
        size_bytes = _size_bytes(batch.data) if batch.count else None
        is_small = size_bytes is not None and size_bytes <= PARSED_BYTES // 4
        if group and not (is_small and _can_join(group, batch.data)):
            yield group
            group, rows, group_bytes = [], 0, 0
        group.append(batch)
        rows, group_bytes = rows + batch.count, group_bytes + (size_bytes or 0)
        if not is_small or group_bytes >= PARSED_BYTES or rows >= BATCH_ROWS:
            yield group
            group, rows, group_bytes = [], 0, 0
    if group:
        yield group


def _size_bytes(data: Any) -> int | None:
    """Return the size of lines or of Arrow's rows, and None for other batches."""
    if isinstance(data, Strings):
        return len(data.data)
    return None if isinstance(data, dict) else int(data.get_total_buffer_size())


def _can_join(group: list[FileBatch], other: Any) -> bool:
    if isinstance(first := group[0].data, Strings):
        return True
    from shuffled.rows.schemas.arrow import ArrowSchema
    from shuffled.sources.formats import tables

    # To join dictionaries, Arrow would choose an order for their categories.
    if len(group) == 1 and ArrowSchema(first.schema).with_dictionaries:
        return False
    return tables.is_alike(first.schema, other.schema)


def joined(batches: list[Any]) -> Any:
    if len(batches) == 1:
        return batches[0]
    if isinstance(batches[0], Strings):
        data = np.concatenate([each.data for each in batches])
        return Strings(data, np.concatenate([each.lengths for each in batches]))
    from shuffled.sources.formats import tables

    return tables.joined(batches)
