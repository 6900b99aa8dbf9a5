"""Fills up the lists in a batch to the longest, which is what `DataLoader(pad=...)` does."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shuffled.engines.torch import collation
from shuffled.loader.packing.sequences import MASK, POSITIONS, TOKENS, Values
from shuffled.loader.step_rows import StepRows
from shuffled.rows import ranges
from shuffled.rows.ranges import Ints
from shuffled.rows.spreading import Spreader, check_fillers


class Padding:
    """This pads some columns of each batch, and adds the mask of one of them.

    The mask is that of `input_ids`, or else of the first column. A mask that the rows have already
    is padded in its place. A batch with positions that needs no padding gets none, as a mask would
    let the sequences of packed rows see each other.
    """

    def __init__(self, pad: Any) -> None:
        self._fillers = check_fillers(pad)
        if self._fillers.pop(MASK, 0) != 0:
            raise ValueError(f"pad must fill {MASK!r} with 0, or the model attends to the padding")
        if not self._fillers:
            raise ValueError("pad must name a column of lists, as in pad={'input_ids': 0}")
        self._main = TOKENS if TOKENS in self._fillers else next(iter(self._fillers))

    def split(self, rows: StepRows) -> list[Callable[[], dict[str, Any]]]:
        """Return a function for each step that makes its batch. This is the `decode` of a feed.

        A batch is padded only when it is due, as one long list can make it many times larger.
        """
        whole, bounds = rows.whole(), np.array(rows.bounds)
        names = list(whole) if isinstance(whole, dict) else whole.column_names
        fillers = self._fillers_of(names, "the loader's rows have")
        lists = {name: _flatten(whole[name], name, rows.name_row) for name in fillers}
        columns = self._padded_columns(lists, fillers, names, bounds)
        others = {name: whole[name] for name in names if name not in fillers}
        return [
            functools.partial(_fill, batch, columns, number)
            for number, batch in enumerate(collation.split_columns(others, rows.bounds))
        ]

    def collate(self, rows: Sequence[Any], ragged: Sequence[str]) -> dict[str, Any]:
        """Make a batch of what a transform has returned."""
        if odd := [row for row in rows if not isinstance(row, Mapping)]:
            raise TypeError(f"with pad, transform must return a dict, not {type(odd[0]).__name__}")
        names = list(rows[0])
        fillers = self._fillers_of(names, "transform has returned")
        collation.check_keys(rows)
        lists = {name: _join([row[name] for row in rows], name) for name in fillers}
        others = [{name: row[name] for name in names if name not in fillers} for row in rows]
        columns = self._padded_columns(lists, fillers, names, np.array([0, len(rows)]))
        return _fill(collation.collate(others, ragged), columns, 0)

    def _fillers_of(self, names: list[str], whose: str) -> dict[str, Any]:
        if absent := [name for name in self._fillers if name not in names]:
            raise ValueError(f"pad names the column {absent[0]!r}, but {whose} only {names}")
        return self._fillers | ({MASK: 0} if MASK in names else {})

    def _padded_columns(
        self,
        lists: dict[str, tuple[Values, Ints]],
        fillers: dict[str, Any],
        names: list[str],
        bounds: Ints,
    ) -> dict[str, "_PaddedColumn"]:
        columns = {}
        for name, (values, lengths) in lists.items():
            spreader, at = Spreader(values, fillers[name], name), ranges.offsets_of(lengths)
            columns[name] = _PaddedColumn(spreader, at, lengths, bounds)
        if MASK not in names:
            lengths = lists[self._main][1]
            ones = Spreader(np.ones(lengths.max(initial=0), np.int64), 0, MASK)
            columns[MASK] = _PaddedColumn(ones, np.zeros_like(lengths), lengths, bounds)
        return columns


class _PaddedColumn:
    """This knows where the lists of some batches go, so that padding a batch is one copy."""

    def __init__(self, spreader: Spreader, at: Ints, lengths: Ints, bounds: Ints) -> None:
        sizes = np.diff(bounds)
        widths = np.maximum.reduceat(np.append(lengths, 0), bounds[:-1]) * (sizes > 0)
        numbers_in_batch = np.arange(len(lengths)) - np.repeat(bounds[:-1], sizes)
        self._places = numbers_in_batch * np.repeat(widths, sizes)
        self._spreader, self._at, self._lengths = spreader, at, lengths
        self._bounds, self._widths = bounds.tolist(), widths.tolist()

    def of_batch(self, number: int) -> Any:
        start, stop, width = self._bounds[number], self._bounds[number + 1], self._widths[number]
        lists = self._places[start:stop], self._at[start:stop], self._lengths[start:stop]
        flat = self._spreader.spread((stop - start) * width, *lists)
        return torch.from_numpy(flat.reshape(stop - start, width))


def _fill(batch: dict[str, Any], columns: dict[str, _PaddedColumn], number: int) -> dict[str, Any]:
    batch = {name: column.of_batch(number) for name, column in columns.items()} | batch
    if POSITIONS in batch and batch[MASK].all():
        del batch[MASK]
    return batch


def _flatten(column: Any, name: str, name_row: Callable[[int], str]) -> tuple[Values, Ints]:
    """Return the numbers of a stored column end to end, and the length of each row's list."""
    if isinstance(column, np.ndarray | torch.Tensor):
        return _of_block(np.asarray(column), name)
    from shuffled.engines import tensors  # It needs pyarrow, which is optional.

    if (block := tensors.to_array(column)) is not None:
        return _of_block(block, name)
    if not tensors.is_list_of_numbers(column.type):
        raise _not_lists(name, column.type)
    if (row := tensors.find_null(column)) is not None:
        raise ValueError(
            f"the column {name!r} has a null in {name_row(row)}, which pad cannot put into a "
            "tensor: drop or fill such rows in prepare"
        )
    return tensors.flatten(column)


def _of_block(block: Values, name: str) -> tuple[Values, Ints]:
    if block.ndim != 2 or block.dtype.kind not in "iufb":
        raise _not_lists(name, f"{block.dtype}{list(block.shape[1:]) or ''}")
    return block.reshape(-1), np.full(len(block), block.shape[1])


def _join(lists: list[Any], name: str) -> tuple[Values, Ints]:
    arrays = [np.asarray(each) for each in lists]
    for given, array in zip(lists, arrays, strict=True):
        if array.ndim != 1 or array.dtype.kind not in "iufb":
            raise _not_lists(name, f"{given!r:.60}")
    filled = [array for array in arrays if len(array)] or [np.empty(0, np.int64)]
    return np.concatenate(filled), np.array([len(array) for array in arrays])


def _not_lists(name: str, found: object) -> TypeError:
    return TypeError(f"pad needs a list of numbers in each row, but {name!r} holds {found}")
