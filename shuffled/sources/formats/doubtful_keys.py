"""Refuses keys of CSV and JSON that are text, though their user probably takes them for values."""

import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator

from shuffled.base.errors import ContentError
from shuffled.rows.kernels import codes
from shuffled.sources.cells import cells
from shuffled.sources.cells.inference import Seen
from shuffled.sources.formats.format import Columns
from shuffled.sources.formats.untyped import CellColumns, find_cell

Batches = Callable[[], Iterable[Columns]]  # It reads the files from their start.

_SAMPLED_CELLS = 1000
_ONLY_AMOUNTS = codes.NEGATIVE | codes.FLOAT
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_AMOUNT = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?(\d{1,3}([ .,']\d{3})+|\d+)([.,]\d+)?(e[-+]\d+)?"
    r"(\)| ?[%$€£¥]| [a-z]{1,3})?",
    re.IGNORECASE,
)
_TIME = re.compile(
    rf"""\d\d?[-/.]\d\d?[-/.]\d\d(\d\d)?([ ,].{{,30}})? | \d{{4}}-\d\d-\d\d([T ]\d.{{,30}})?
    | \d+:\d\d(:\d\d)?([.,]\d+)?(\ ?[ap]m)? | \d\d?/\d{{4}}
    | ([a-z]{{3,9}},?\ )?(\d\d?[-/ ])?{_MONTH}[-/ ]+\d\d?
      [-+\d:,. ]*(\ ?[a-z]{{1,4}}){{,2}}[ \d]*""",
    re.IGNORECASE | re.VERBOSE,
)


def _sample(name: str, batches: Batches) -> list[str]:
    def texts() -> Iterator[str]:
        for batch in batches():
            assert isinstance(batch, CellColumns)
            found, _ = batch.cells(name, is_asked=True)
            found = found.as_csv() if found.style == codes.JSON else found
            yield from (found.text_at(row).strip() for row in range(len(found)))

    return list(itertools.islice(filter(None, texts()), _SAMPLED_CELLS))


def _is_mostly(holds: Callable[[str], object], sample: list[str]) -> bool:
    return 2 * sum(map(bool, map(holds, sample))) > len(sample)


def _odd_cell(name: str, batches: Batches) -> str:
    def is_text(seen: Seen) -> bool:
        return (seen.spelled or seen).type == "string"

    cell, place = find_cell(batches(), name, True, Seen(), is_text)
    return f"{place} has {cell!r}" if cell else "its cells are spelled in different ways"


def _typed(name: str, kind: str) -> str:
    return f"--type {shlex.quote(f'{name}={kind}')}"


def check_order(name: str, seen: Seen, batches: Batches) -> None:
    """Refuse to sort a column as text if most of its first cells look like amounts or times."""
    if seen.as_key.type != "string" or seen.forced:
        return
    sample = _sample(name, batches)
    # Long codes are no amounts, and short ones leave no doubt if both their orders agree.
    is_code = seen.bits & (codes.CODE | codes.PLUS) and not seen.bits & _ONLY_AMOUNTS
    widths = [len(text.lstrip("0")) for text in sorted(sample)]
    is_long = any(len(text) > 6 for text in sample)
    has_amounts = not (seen.is_json or (is_code and (widths == sorted(widths) or is_long)))
    if _is_mostly(lambda t: _TIME.fullmatch(t) or (has_amounts and _AMOUNT.fullmatch(t)), sample):
        raise ContentError(
            f"column {name!r} looks like numbers or times, but is text, since "
            f"{_odd_cell(name, batches)}. Fix the cells, or if they are plain numbers pass "
            f"{_typed(name, 'number')}, or give the format of their times as in "
            f"{_typed(name, '%d/%m/%y')}, or sort them as text with {_typed(name, 'text')}"
        )


def check_sides(name: str, seen: Seen, batches: Batches) -> None:
    """Refuse to split by numbers that a few words have made text, which moves them all."""

    def is_number(text: str) -> bool:
        return cells.of_texts([text.encode()]).kinds()[0] & ~codes.NEGATIVE == codes.INTEGER

    is_spoilt = (
        seen.type == "string" and seen.bits & codes.TEXT and not (seen.forced or seen.is_json)
    )
    if is_spoilt and _is_mostly(is_number, _sample(name, batches)):
        raise ContentError(
            f"column {name!r} has mostly numbers, but is text, since {_odd_cell(name, batches)}. "
            "As text, they would take other sides than in a run without that line: fix it, or "
            f"pass {_typed(name, 'text')} in every run"
        )
