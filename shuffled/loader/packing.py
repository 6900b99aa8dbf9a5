"""Packs token sequences of any length into rows of one length."""

import itertools
import logging
import threading
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from shuffled.base.checks import check_int
from shuffled.rows import ranges
from shuffled.rows.ranges import Ints

log = logging.getLogger("shuffled")

LARGE_SHARE = 0.1  # It is worth a warning if this share of the tokens was dropped.


class _DroppedTokens:
    """This counts the tokens that `pack` has dropped in this process, and warns once of many.

    It adds up all calls, since one short table among long ones is no loss.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tokens = self._dropped = 0
        self._has_warned = False

    def count(self, tokens: int, length: int) -> None:
        with self._lock:
            self._tokens += tokens
            self._dropped += tokens % length
            if self._has_warned or self._dropped < max(length, LARGE_SHARE * self._tokens):
                return
            self._has_warned = True
            counts = self._dropped, self._tokens
        log.warning(
            "pack has dropped %d of %d tokens so far, as each call drops what does not fill a row "
            "of %d, and prepare is called at least once for each compressed file: pass tail='pad' "
            "to pack, or use larger files",
            *counts,
            length,
        )


_dropped_tokens = _DroppedTokens()


def pack(
    sequences: Any,
    length: int,
    *,
    separator: int | None = None,
    tail: Literal["drop", "pad"] = "drop",
    positions: bool = False,
) -> dict[str, NDArray[np.int64]]:
    """Join sequences of token ids, and cut them into rows of one length. Use it in `prepare`.

    Args:
        sequences: Python lists or arrays of integers, or an Arrow column of lists of integers.
        length: The number of tokens in a row.
        separator: A token to put after each sequence, such as the tokenizer's `eos_token_id`.
        tail: What happens to the last row, which is usually short. "drop" leaves it out. "pad"
            fills it with zeros, and adds the column `attention_mask`, which is 0 for those.
        positions: Add the column `position_ids`, which counts from 0 in each sequence and each row.

    Returns:
        A batch with the column `input_ids`. Each column is an int64 array of shape (rows, length).

    Raises:
        TypeError: The sequences hold something other than integers.
        ValueError: A sequence or a token is null.
    """
    length = check_int(length, "length", 1, 2**31)
    if tail not in ("drop", "pad"):
        raise ValueError(f"tail must be 'drop' or 'pad', not {tail!r}")
    tokens, lengths = _of_arrow(sequences) if _is_arrow(sequences) else _of_python(sequences)
    if separator is not None:
        separator = check_int(separator, "separator", -(2**63), 2**63 - 1)
        tokens, lengths = np.insert(tokens, lengths.cumsum(), separator), lengths + 1
    columns = {"input_ids": tokens}
    if tail == "pad":
        columns["attention_mask"] = np.ones_like(tokens)
    else:
        _dropped_tokens.count(len(tokens), length)
    if positions:
        numbers = np.arange(len(tokens))
        in_sequence = numbers - np.repeat(ranges.offsets_of(lengths)[:-1], lengths)
        columns["position_ids"] = np.minimum(in_sequence, numbers % length)
    if tail == "pad":
        columns = {name: np.pad(each, (0, -len(tokens) % length)) for name, each in columns.items()}
    return {
        name: each[: len(each) // length * length].reshape(-1, length)
        for name, each in columns.items()
    }


def _is_arrow(sequences: Any) -> bool:
    return type(sequences).__module__.startswith("pyarrow")


def _of_arrow(sequences: Any) -> tuple[Ints, Ints]:
    import pyarrow.compute as pc

    try:
        tokens = pc.list_flatten(sequences)
    except NotImplementedError:
        raise _not_tokens(sequences.type) from None
    if sequences.null_count or tokens.null_count:
        raise ValueError("pack was given a null: filter those rows out first")
    lengths = np.asarray(pc.list_value_length(sequences), np.int64)
    return _as_tokens(np.asarray(tokens)), lengths


def _of_python(sequences: Any) -> tuple[Ints, Ints]:
    sequences = list(sequences)
    for sequence in sequences:
        if sequence is None:
            raise ValueError("pack was given None for a sequence: filter those rows out first")
        if isinstance(sequence, str | bytes) or not hasattr(sequence, "__len__"):
            raise _not_tokens(type(sequence).__name__)
    lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
    if all(type(sequence) is list for sequence in sequences):
        return _as_tokens(np.array(list(itertools.chain.from_iterable(sequences)))), lengths
    return np.concatenate([_as_tokens(np.asarray(each)) for each in sequences]), lengths


def _as_tokens(values: NDArray[Any]) -> Ints:
    if values.size == 0:
        return np.empty(0, np.int64)
    if values.ndim != 1 or values.dtype.kind not in "iu" or values.max() >= 2**63:
        raise _not_tokens(f"sequences of {values.dtype}{list(values.shape[1:]) or ''}")
    return values.astype(np.int64, copy=False)


def _not_tokens(found: object) -> TypeError:
    return TypeError(
        f"pack takes sequences of integers, such as tokenizer(texts)['input_ids'], not {found}"
    )
