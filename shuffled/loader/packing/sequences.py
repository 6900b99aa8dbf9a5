"""Reads the forms in which `pack` is given sequences, and checks them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shuffled.rows import ranges
from shuffled.rows.kernels import kernels
from shuffled.rows.ranges import Ints

TOKENS, LABELS, MASK, POSITIONS = "input_ids", "labels", "attention_mask", "position_ids"

Values = NDArray[Any]


class Sequences(NamedTuple):
    """These are sequences of which each column lies end to end in one array."""

    columns: dict[str, Values]
    lengths: Ints  # They are the same in all columns.
    main: str  # This column has the tokens.
    had_mask: bool


def read_sequences(given: Any) -> Sequences:
    """Read sequences or columns of them. What an `attention_mask` marks as padding is left out."""
    named = _columns_of(given)
    if not (names := [name for name in named if name != MASK]):
        raise ValueError(f"pack needs a column of tokens, such as {TOKENS!r}, and got {[*named]}")
    main = TOKENS if TOKENS in named else names[0]
    columns, all_lengths = {}, {}
    for name, column in named.items():
        where = "" if column is given else f" in the column {name!r}"
        read = _of_arrow if type(column).__module__.startswith("pyarrow") else _of_python
        values, all_lengths[name] = read(column, where)
        columns[name] = _checked(values, where, name == main)
    for name, lengths in all_lengths.items():
        _check_alike(main, all_lengths[main], name, lengths)
    lengths, mask = all_lengths[main], columns.pop(MASK, None)
    if mask is not None and not mask.all():
        kept = np.flatnonzero(mask)
        columns = {name: values[kept] for name, values in columns.items()}
        lengths = np.diff(kept.searchsorted(ranges.offsets_of(lengths)))
    return Sequences(columns, lengths, main, mask is not None)


def _columns_of(given: Any) -> Mapping[str, Any]:
    if isinstance(given, Mapping):
        return given
    for attribute in ("column_names", "columns"):  # Arrow has the first, and data frames the other.
        if hasattr(given, attribute):
            return {name: given[name] for name in getattr(given, attribute)}
    return {TOKENS: given}


def _of_arrow(column: Any, where: str) -> tuple[Values, Ints]:
    import pyarrow.compute as pc

    try:
        values = pc.list_flatten(column)
    except NotImplementedError:
        raise _not_tokens(column.type, where) from None
    if column.null_count or values.null_count:
        raise ValueError(f"pack was given a null{where}: filter those rows out first")
    return np.asarray(values), np.asarray(pc.list_value_length(column), np.int64)


def _of_python(column: Any, where: str) -> tuple[Values, Ints]:
    if isinstance(column, np.ndarray) and column.ndim == 2:
        return column.reshape(-1), np.full(len(column), column.shape[1])
    if not hasattr(column, "__iter__") and not hasattr(column, "__getitem__"):
        raise _not_tokens(type(column).__name__, where)
    sequences = list(column)
    for kind in set(map(type, sequences)):
        if kind is type(None):
            raise ValueError(f"pack was given None for a sequence{where}: filter those out first")
        if issubclass(kind, str | bytes | Mapping) or not hasattr(kind, "__len__"):
            raise _not_tokens(kind.__name__, where)
    try:
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    except TypeError:  # A tensor of one number has the method, but no length.
        raise _not_tokens("single numbers", where) from None
    if kernels.join_lists(values := np.empty(lengths.sum(), np.int64), sequences):
        return values, lengths
    try:
        arrays = [np.asarray(each) for each in sequences if len(each)]
    except ValueError:
        raise _not_tokens("sequences of sequences", where) from None
    # NumPy would join unsigned and signed words as floats.
    arrays = [_checked(each, where, False) for each in arrays]
    return np.concatenate(arrays) if arrays else values, lengths


def _checked(values: Values, where: str, are_tokens: bool) -> Values:
    """Beside the tokens, a column may also hold floats or booleans, such as weights of the loss."""
    if values.size == 0 and (are_tokens or values.dtype.kind not in "iufb"):
        return np.empty(0, np.int64)
    if values.ndim != 1 or values.dtype.kind not in ("iu" if are_tokens else "iufb"):
        raise _not_tokens(f"sequences of {values.dtype}{list(values.shape[1:]) or ''}", where)
    if values.dtype.kind == "u" and values.itemsize == 8:
        if values.max(initial=0) >= 2**63:
            raise _not_tokens(f"the number {values.max()}", where)
        return values.astype(np.int64)
    return values


def _check_alike(main: str, expected: Ints, name: str, lengths: Ints) -> None:
    if len(lengths) != len(expected):
        raise ValueError(
            f"pack cuts all columns alike, but {main!r} has {len(expected)} sequences, and "
            f"{name!r} has {len(lengths)}"
        )
    if len(odd := np.flatnonzero(lengths != expected)):
        raise ValueError(
            f"pack cuts all columns alike, but the lengths of sequence {odd[0]} differ: "
            f"{expected[odd[0]]} in {main!r}, and {lengths[odd[0]]} in {name!r}"
        )


def _not_tokens(found: object, where: str) -> TypeError:
    advice = ": leave out the columns that do not have a number for each token" if where else ""
    return TypeError(
        "pack takes sequences of integers, such as tokenizer(texts)['input_ids'], "
        f"not {found}{where}{advice}"
    )
