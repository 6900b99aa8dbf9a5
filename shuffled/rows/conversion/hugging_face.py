"""Hugging Face datasets, which yield single rows when they are iterated, as batches."""

import sys
from collections.abc import Iterator
from typing import Any

_BATCH_ROWS = 1024


def _is_instance(data: object, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(f"datasets.{module}"), name, None)
    return cls is not None and isinstance(data, cls)


def is_dataset(data: object) -> bool:
    return _is_in_memory(data) or _is_instance(data, "iterable_dataset", "IterableDataset")


def _is_in_memory(data: object) -> bool:
    return _is_instance(data, "arrow_dataset", "Dataset")


def is_repeatable(data: Any) -> bool:
    """Return whether this is a dataset whose rows do not pass through the user's code."""
    return _is_in_memory(data) and data.format["type"] != "custom"


def batches(dataset: Any) -> Iterator[Any]:
    """Yield the stored tables whatever the format is, or what the dataset's transform gives."""
    if _is_in_memory(dataset):
        shown = dataset.format
        if shown["type"] == "custom":
            yield from dataset.iter(_BATCH_ROWS)
            return
        if not shown["output_all_columns"] and shown["columns"] != dataset.column_names:
            dataset = dataset.select_columns(shown["columns"])
        if len(dataset) == 0:
            yield dataset.data.schema.empty_table()
            return
    for table in dataset.with_format("arrow").iter(_BATCH_ROWS):
        yield table.combine_chunks()  # a shuffled dataset has a chunk for each row
