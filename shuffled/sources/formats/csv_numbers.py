"""The numbers that the cells of a CSV column spell.

A column has one notation throughout. Its batches are read apart, so each is asked for the first
notation, and one that does not fit names the next to try.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from shuffled.sources.formats.format import NotNumbersError, Values

# This matches cells such as $5, 3 kg and 31/12/2024. ISO dates are in order as text.
_NEARLY_A_NUMBER = re.compile(r"(?!\s*\d{4}-\d\d)\W*\d")
_MARKS = {".": "point", ",": "comma"}


class Notation(NamedTuple):
    """A notation says which signs mark the decimals and the thousands of a number."""

    decimals: str  # each of these may mark them
    thousands: str = ""
    doubtful: str = ""  # A user may mean this mark otherwise, in a cell like 1.200.

    @property
    def pattern(self) -> str:
        mark = f"[{self.decimals}]"
        grouped = rf"|[1-9]\d?\d?([{self.thousands}]\d\d\d)+({mark}\d*)?" if self.thousands else ""
        return rf"(?i)^[+-]?((\d+{mark}?\d*|{mark}\d+)(e[+-]?\d+)?|inf(inity)?|nan{grouped})$"


_POINT, _COMMA, _MIXED = Notation(".", ",", ","), Notation(",", ".", "."), Notation(".,")


def notations(separator: str) -> list[Notation]:
    """List the notations in the order of preference.

    Semicolons are used where the comma marks decimals.
    """
    if separator == ";":
        return [Notation(".", doubtful="."), _COMMA, _POINT, _MIXED]
    return [Notation("."), _POINT, _COMMA, _MIXED]


def _trimmed(cells: pa.Array) -> pa.Array:
    texts = pc.ascii_trim_whitespace(cells.view(pa.large_string()))
    return pc.if_else(pc.equal(texts, ""), None, texts)


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts.view(pa.large_binary()), pattern)


def _first(texts: pa.Array, chosen: pa.Array) -> str:
    cell: bytes = texts.view(pa.large_binary())[pc.index(chosen, True).as_py()].as_py()
    return cell.decode(errors="replace")


def parse(cells: pa.Array, column: str, choices: Sequence[Notation], choice: int) -> Values:
    texts, notation = _trimmed(cells), choices[choice]
    if _matches(texts, notation.pattern).false_count:
        raise _not_numbers(texts, column, choices, choice)
    if notation.thousands:
        texts = pc.replace_substring(texts, notation.thousands, "")
    if "," in notation.decimals:
        texts = pc.replace_substring(texts, ",", ".")
    texts = pc.ascii_ltrim(texts, "+")
    try:
        return texts.cast(pa.int64())
    except pa.ArrowInvalid:
        floats = texts.cast(pa.float64())
    if not pc.any(pc.greater_equal(pc.abs(floats), 2.0**53)).as_py():
        return floats
    pairs = zip(texts.to_pylist(), floats.to_pylist(), strict=True)
    return [int(t) if t and len(t) < 4000 and t.lstrip("-").isdigit() else f for t, f in pairs]


def _not_numbers(
    texts: pa.Array, column: str, choices: Sequence[Notation], choice: int
) -> NotNumbersError:
    fits = _matches(texts, "|".join(f"({each.pattern})" for each in choices))
    if odd := fits.false_count:
        cell = _first(texts, pc.invert(fits))
        is_surprise = fits.true_count > odd or _NEARLY_A_NUMBER.match(cell)
        warning = (
            f"{column!r} is sorted as text, as {cell[:80]!r} is no number: to sort by value, "
            "write plain numbers, dates as 2024-12-31, and nothing for a missing value"
        )
        return NotNumbersError(column, None, warning if is_surprise else "")
    for later in range(choice + 1, len(choices)):
        if not _matches(texts, choices[later].pattern).false_count:
            return NotNumbersError(column, later, "")
    cell = _first(texts, pc.invert(_matches(texts, _MIXED.pattern)))
    warning = (
        f"{column!r} is sorted as text, as {cell[:80]!r} uses points and commas unlike other "
        "cells: to sort by value, save the column without marks between thousands"
    )
    return NotNumbersError(column, None, warning)


def clues(cells: pa.Array, notation: Notation) -> dict[str, str]:
    """Find an example of each kind of cell that `ambiguity_warning` goes by."""
    if not (mark := notation.doubtful):
        return {}
    has_mark = pc.match_substring(texts := _trimmed(cells), mark)
    kinds = {"unmarked": pc.invert(has_mark)}
    if has_mark.true_count:
        kinds["unclear"] = _matches(texts, rf"^[+-]?[1-9]\d?\d?[{mark}]\d\d\d$")
        kinds["clear"] = pc.and_not(has_mark, kinds["unclear"])
    return {kind: _first(texts, chosen) for kind, chosen in kinds.items() if chosen.true_count}


def ambiguity_warning(column: str, notation: Notation, found: Mapping[str, str]) -> str:
    """Return a warning if the clues of the whole column show that the order rests on a guess."""
    if notation == _MIXED:
        return (
            f"{column!r} mixes decimal commas and points, and both were taken to mark decimals: "
            "if some mark thousands, save the column without those"
        )
    if found.keys() != {"unclear", "unmarked"}:
        return ""
    cell, mark = found["unclear"], notation.doubtful
    taken, other = ("thousands", "decimals") if notation.thousands else ("decimals", "thousands")
    return (
        f"{column!r} is ambiguous: the {_MARKS[mark]} in {cell!r} was taken to mark {taken}. If it "
        f"marks {other}, the order is wrong: save the column with one mark for decimals, and none "
        "between thousands"
    )
