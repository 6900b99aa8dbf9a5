"""Batches for torch: numbers and lists of a fixed size become tensors, and the rest lists."""

import itertools
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch

Column = Callable[[int, int], Any]  # It gives the values of the rows between two numbers.


def to_rows(batch: Any) -> list[dict[str, Any]]:
    if isinstance(batch, dict):
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    from shuffled.engines import tensors  # It needs pyarrow, which is optional.

    return tensors.to_rows(batch)


def split(whole: Any, bounds: Sequence[int]) -> list[dict[str, Any]]:
    """Make a batch of the rows between each two bounds. No Python runs for a single row."""
    names = whole if isinstance(whole, dict) else whole.column_names
    return split_columns({name: whole[name] for name in names}, bounds)


def split_columns(given: Mapping[str, Any], bounds: Sequence[int]) -> list[dict[str, Any]]:
    columns = {
        name: _of_array(each) if isinstance(each, np.ndarray | torch.Tensor) else _of_arrow(each)
        for name, each in given.items()
    }
    return [
        {name: column(start, stop) for name, column in columns.items()}
        for start, stop in itertools.pairwise(bounds)
    ]


def _is_numeric(array: np.ndarray[Any, Any]) -> bool:
    return array.dtype.kind in "biufc" and array.dtype.char not in "gG"  # torch has no long double


def _of_array(array: Any) -> Column:
    """Each tensor has a storage of its own size, so saving one does not save its neighbours."""
    if isinstance(array, torch.Tensor):
        return lambda start, stop: array[start:stop].clone()
    if not _is_numeric(array):
        as_list = np.ndarray.tolist if array.dtype.kind in "SU" else list
        return lambda start, stop: as_list(array[start:stop])
    plain = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    return lambda start, stop: torch.from_numpy(plain[start:stop])


def _of_arrow(column: Any) -> Column:
    from shuffled.engines import tensors

    if (array := tensors.to_array(column)) is not None:
        return _of_array(array)

    def of_batch(start: int, stop: int) -> Any:
        """Numbers of which one is null stay a list."""
        array = tensors.to_array(some := column[start:stop])
        return tensors.to_list(some) if array is None else _of_array(array)(0, stop - start)

    return of_batch


def collate(values: Sequence[Any], ragged: Collection[str] = ()) -> Any:
    """Make a batch of what a transform has returned. The `ragged` keys hold lists of any length."""
    first, kinds = values[0], set(map(type, values))

    def are_all(wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

    if are_all(Mapping):
        check_keys(values)
        columns = {key: [each[key] for each in values] for key in first}
        return {
            key: column if key in ragged and isinstance(column[0], list) else collate(column)
            for key, column in columns.items()
        }
    if are_all(tuple) and all(len(each) == len(first) for each in values):
        return [collate(column) for column in zip(*values, strict=True)]
    if are_all(torch.Tensor) and all(each.shape == first.shape for each in values):
        return torch.utils.data.default_collate(list(values))
    if are_all((numbers.Number, np.bool_, np.ndarray, list)):
        try:
            stacked = np.array(values)
        except ValueError:  # Their shapes differ.
            return list(values)
        if _is_numeric(stacked):
            return _of_array(stacked)(0, len(values))
    return list(values)


def check_keys(rows: Sequence[Mapping[str, Any]]) -> None:
    for row in rows:
        if row.keys() != rows[0].keys():
            raise ValueError(f"transform gave one row the keys {[*rows[0]]}, and another {[*row]}")


def ragged_columns(batch: Any) -> list[str]:
    if isinstance(batch, dict):
        return []
    return [
        field.name for field in batch.schema if str(field.type).startswith(("list", "large_list"))
    ]


def move(batch: Any, device: torch.device | None, pins: bool) -> Any:
    """Pin and move all tensors in a batch, at any depth."""
    if isinstance(batch, torch.Tensor):
        batch = batch.pin_memory() if pins and batch.is_cpu else batch
        return batch if device is None else batch.to(device, non_blocking=pins)
    if isinstance(batch, Mapping):
        moved = {key: move(value, device, pins) for key, value in batch.items()}
        return type(batch)(moved)  # type: ignore[call-arg]
    if isinstance(batch, list | tuple) and _may_hold_tensors(batch):
        items = [move(each, device, pins) for each in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def _may_hold_tensors(items: Sequence[Any]) -> bool:
    kinds = torch.Tensor, Mapping, list, tuple
    return any(issubclass(kind, kinds) for kind in set(map(type, items)))
