"""The function `pack`, which makes the rows of a layout, with their labels and positions."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, Literal, get_args

import numpy as np

from shuffled.base.checks import check_int
from shuffled.loader.packing import layouts
from shuffled.loader.packing.layouts import Layout, TooLong
from shuffled.loader.packing.sequences import (
    LABELS,
    MASK,
    POSITIONS,
    Sequences,
    Values,
    read_sequences,
)
from shuffled.rows import ranges
from shuffled.rows.ranges import Ints
from shuffled.rows.spreading import Spreader, check_fillers

log = logging.getLogger("shuffled")

IGNORED_LABEL = -100  # The losses of torch and transformers skip this label.
LARGE_SHARE = 0.1  # More padding than this, or more dropped tokens, is worth a line in the log.


class _Default(str):
    """This tells an option that was left out from the same value that was passed."""


_DEFAULT_TAIL: Any = _Default("pad")
_was_tail_left_out = ContextVar("was_tail_left_out", default=False)


def pack(
    sequences: Any,
    length: int,
    *,
    separator: int | None = None,
    tail: Literal["pad", "drop"] = _DEFAULT_TAIL,
    positions: bool = False,
    whole: bool = False,
    too_long: Literal["raise", "split", "truncate"] = "raise",
    pad: Mapping[str, float] | None = None,
) -> dict[str, Values]:
    """Pack sequences of token ids into rows of one length. Use it in `prepare`.

    Args:
        sequences: Python lists or arrays of integers, or an Arrow column of lists. It may also be
            a dict or a table of such columns, such as a tokenizer's result. All are cut alike.
        length: The number of tokens in a row.
        separator: A token to put after each sequence, such as the tokenizer's `eos_token_id`. It
            is also a label, unless the label before it is -100. Other columns repeat their last
            value there.
        tail: What happens to the last row, which is usually short. "pad" fills it up, and adds the
            columns `labels`, which is -100 on padding, and `attention_mask`. "drop" leaves the
            row out, and adds neither.
        positions: Keep the sequences of a row apart in a transformers model that runs with
            `use_cache=False`. The column `position_ids` then takes the place of `attention_mask`.
            It counts from 0 in each sequence, each row and a row's padding. Labels are -100 where
            it is 0.
        whole: Never cut a sequence. Each goes into the fullest row that has room, the longest
            first, and all rows are filled up with padding.
        too_long: What `whole` does with a sequence that is longer than a row. "split" cuts it into
            rows and a rest, and "truncate" keeps only its first `length` tokens.
        pad: The filler of each column. By default it is -100 for `labels`, and else 0.

    Returns:
        A batch in which each column is an array of shape (rows, length). Integers are int64. Plain
            sequences become the column `input_ids`.

    Raises:
        TypeError: The sequences hold something other than numbers.
        ValueError: A sequence or a token is null, the columns differ in their lengths, or `whole`
            cannot fit a sequence into a row.
    """
    length = check_int(length, "length", 1, 2**31)
    if separator is not None:
        separator = check_int(separator, "separator", -(2**63), 2**63 - 1)
    _check_options(tail, whole, too_long)
    if tail is _DEFAULT_TAIL:
        _was_tail_left_out.set(True)
    given = read_sequences(sequences)
    if positions and POSITIONS in given.columns:
        raise ValueError(f"positions=True makes the column {POSITIONS!r}: do not give it to pack")
    columns = dict(given.columns)
    if tail == "pad":
        columns.setdefault(LABELS, columns[given.main])
    fillers = _fillers(pad, columns)

    sizes = given.lengths + (separator is not None)
    layout = (
        layouts.best_fit(sizes, length, too_long) if whole else layouts.end_to_end(sizes, length)
    )
    flat = _place_columns(given._replace(columns=columns), layout, separator, fillers)
    if positions:
        starts = layout.starts()
        flat[POSITIONS] = _count_from(starts, len(layout.used) * length)
        if LABELS in flat and given.main != LABELS:
            flat[LABELS][starts] = fillers[LABELS]
    elif tail == "pad" or given.had_mask:
        flat[MASK] = _mask_of(layout)

    rows = len(layout.used) if tail == "pad" else int(sizes.sum()) // length
    _log_waste(int(layout.used.sum()), rows, length)
    return {name: each[: rows * length].reshape(rows, length) for name, each in flat.items()}


def packs_with_default_tail(call: Callable[[], object]) -> bool:
    """Make a call, and return whether it has used `pack` without `tail` on this thread."""
    _was_tail_left_out.set(False)
    call()
    return _was_tail_left_out.get()


def _check_options(tail: Any, whole: bool, too_long: Any) -> None:
    if tail not in ("pad", "drop"):
        raise ValueError(f"tail must be 'pad' or 'drop', not {tail!r}")
    if too_long not in get_args(TooLong):
        raise ValueError(f"too_long must be 'raise', 'split' or 'truncate', not {too_long!r}")
    if whole and tail == "drop":
        raise ValueError(
            "with whole=True any row may need padding, so pack has no tail to drop: leave out "
            "tail='drop'"
        )


def _fillers(pad: Any, columns: Mapping[str, Values]) -> dict[str, float]:
    fillers = dict.fromkeys(columns, 0.0) | {LABELS: IGNORED_LABEL}
    for name, filler in check_fillers({} if pad is None else pad).items():
        if name not in fillers and (name, filler) != (MASK, 0):
            raise ValueError(f"pad names the column {name!r}, but pack has only {list(columns)}")
        fillers[name] = filler
    return fillers


def _place_columns(
    given: Sequences, layout: Layout, separator: int | None, fillers: Mapping[str, float]
) -> dict[str, Values]:
    """Copy each column to its places, and add the separators."""
    offsets, lengths = ranges.offsets_of(given.lengths), given.lengths[layout.sequences]
    at = offsets[layout.sequences] + layout.skipped
    copied = np.minimum(layout.sizes, lengths - layout.skipped)
    is_ended = copied < layout.sizes  # These runs end with a separator.
    ends, has_tokens = (layout.places + copied)[is_ended], lengths[is_ended] > 0
    last_tokens = (at + copied)[is_ended][has_tokens] - 1

    flat, size = {}, len(layout.used) * layout.length
    for name, values in given.columns.items():
        spreader = Spreader(values, fillers[name], name)
        column = flat[name] = spreader.spread(size, layout.places, at, copied)
        if separator is None:
            continue
        if name not in (given.main, LABELS):
            column[ends[has_tokens]] = values[last_tokens]
            continue
        column[ends] = separator
        if name != given.main and values is not given.columns[given.main]:
            column[ends[has_tokens][values[last_tokens] == fillers[name]]] = fillers[name]
    return flat


def _count_from(starts: Ints, size: int) -> Ints:
    lengths = np.diff(starts, append=size)
    counter = Spreader(np.arange(lengths.max(initial=0)), 0, POSITIONS)
    return counter.spread(size, starts, np.zeros_like(starts), lengths)


def _mask_of(layout: Layout) -> Ints:
    ones = Spreader(np.ones(layout.used.max(initial=0), np.int64), 0, MASK)
    places = layout.row_places
    return ones.spread(len(places) * layout.length, places, np.zeros_like(places), layout.used)


def _log_waste(tokens: int, rows: int, length: int) -> None:
    if (padding := rows * length - tokens) > LARGE_SHARE * rows * length:
        log.warning(
            "%.0f%% of what one call of pack gave is padding: %d tokens went into rows of %d. If "
            "that is so for most of your data, use larger files or another length",
            100 * padding / (rows * length),
            tokens,
            length,
        )
    elif -padding > LARGE_SHARE * tokens:
        log.warning(
            "one call of pack has dropped %d of %d tokens, which did not fill a row of %d: leave "
            "out tail='drop' to keep them",
            -padding,
            tokens,
            length,
        )
