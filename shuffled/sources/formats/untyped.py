"""What CSV and JSON Lines share: their rows are text, whose cells get their types by inference."""

import abc
import bisect
import functools
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shuffled.base.errors import ContentError, SchemaError
from shuffled.rows.kernels import codes
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import naming
from shuffled.sources.cells import inference, keys
from shuffled.sources.cells.cells import Cells
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import Columns, Format, Values
from shuffled.sources.options import advice
from shuffled.sources.storage import File

_MARKED = re.compile(r"\s*[-+]?\d+[.,]\d+\s*")
# In this order, these turn a date with a time into the format of what follows the date.
_CLOCK_PARTS = {
    r"^[\d/.-]+": "",
    r"\d+:\d+": "%H:%M",
    r"(?<=%M:)\d+": "%S",
    r"(?<=%S[.,])\d+": "%f",
    r"(Z|[+-][\d:]+)$": "%z",
    r"%H(.*)[AaPp][Mm]": r"%I\1%p",
}


class CellColumns(Columns):
    """These are the columns of a batch of CSV or JSON Lines."""

    def __init__(self, format: Format, batch: Strings, file: File | None) -> None:
        self._format = format
        self._context = format.context
        self._batch = batch
        self._file = file

    @abc.abstractmethod
    def names(self, known: Types) -> list[str]:
        """List the columns that the rows have. One of `known` keeps the name that it has there."""

    @abc.abstractmethod
    def cells(self, name: str, *, is_asked: bool) -> tuple[Cells, bool]:
        """Return a column, and whether a row has it. A name that `is_asked` is a user's."""

    @property
    def _text_keys(self) -> frozenset[str]:
        return self._context.text_keys

    def _unseen(self, name: str) -> Seen:
        """Return what is known of a column before its first cell."""
        if (schema := self._context.schema) is not None:
            from shuffled.sources.cells import arrays

            forced = arrays.forced_by(schema.field(name).type)
        else:
            forced = "text" * (name in self._text_keys)
        given = self._context.options.types
        return Seen(
            forced=given[found] if (found := naming.find(given, name)) is not None else forced
        )

    def scan(self, known: Types, wanted: Sequence[str] | None, *, as_keys: bool = False) -> Types:
        types = dict(known)
        for name in self.names(known) if wanted is None else wanted:
            cells, is_there = self.cells(name, is_asked=wanted is not None)
            if is_there:
                before = known.get(name) or self._unseen(name)
                types[name] = inference.scan(cells, before, self._context.options.decimal, as_keys)
                if before.forced not in ("", "text", "json", "scalar"):
                    check = functools.partial(_check_forced, name, before, wanted is not None)
                    self._naming_the_line(check)
        return types

    def key(self, name: str, types: Types) -> Values:
        return keys.of_cells(
            self.cells(name, is_asked=True)[0], types.get(name, Seen(is_json=True))
        )

    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        return self._naming_the_line(lambda columns: columns._table(wanted, types))

    def _table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        import pyarrow as pa

        from shuffled.sources.cells import arrays

        schema, columns = self._context.schema, {}
        for name in types if wanted is None else wanted:
            cells, _ = self.cells(name, is_asked=wanted is not None)
            seen = types.get(name) or Seen(is_json=True)
            if schema is None:
                columns[name] = arrays.of_cells(cells, seen, arrays.type_of(seen))
            else:
                columns[name] = arrays.as_given(cells, seen, schema.field(name))
        if len(self._batch.lengths) and not columns:
            raise ContentError(f"the rows of {self._file or 'the input'} have no columns")
        return pa.table(columns)

    def _first(self, count: int) -> "CellColumns":
        lengths = self._batch.lengths[:count]
        rows = Strings(self._batch.data[: lengths.sum()], lengths)
        return type(self)(self._format, rows, self._file)

    def _first_row(self, holds: Callable[["CellColumns"], bool]) -> int:
        """Find the row from which on something holds for the rows so far."""
        counts = range(1, len(self._batch.lengths))
        return bisect.bisect_left(counts, True, key=lambda count: holds(self._first(count)))

    def _place(self, row: int) -> str:
        start = self._batch.lengths[:row].sum()
        text = self._batch.data[start : start + self._batch.lengths[row]].tobytes()
        encoding, keys = self._context.options.encoding, self._file.keys if self._file else ()
        if keys:  # They have changed the row's end.
            text = text[: max(1, len(text) - len(json.dumps(dict(keys))) - 3)]
        return streams.place_of(self._file, encoding, text, is_whole=not keys)

    def _naming_the_line(self, call: Callable[["CellColumns"], Any]) -> Any:
        def error_of(columns: CellColumns) -> SchemaError | None:
            try:
                call(columns)
            except SchemaError as error:
                return error
            return None

        try:
            return call(self)
        except SchemaError as error:
            if isinstance(error, ContentError) or not len(self._batch.lengths):
                raise
        row = self._first_row(lambda columns: error_of(columns) is not None)
        raise ContentError(f"in {self._place(row)}, {error_of(self._first(row + 1))}")

    def find_cell(
        self, name: str, is_asked: bool, known: Seen, holds: Callable[[Seen], bool]
    ) -> tuple[str, str] | None:
        """Return the first cell after which something holds for a column, with its place."""

        def has_it(columns: CellColumns) -> bool:
            cells, _ = columns.cells(name, is_asked=is_asked)
            return holds(inference.scan(cells, known, self._context.options.decimal, True))

        if not (len(self._batch.lengths) and has_it(self)):
            return None
        row = self._first_row(has_it)
        return self.cells(name, is_asked=is_asked)[0].text_at(row)[:80], self._place(row)


def _check_forced(name: str, seen: Seen, is_asked: bool, columns: CellColumns) -> None:
    cells, _ = columns.cells(name, is_asked=is_asked)
    try:
        if seen.forced != "number":
            keys.of_cells(cells, seen)
            return
        seen = inference.scan(cells, seen, columns._context.options.decimal)
        if not (seen.is_number or seen.type in ("null", "blank")):
            cell = cells.text_at(len(cells) - 1)[:80]
            like = " with the decimal mark of the others" if _MARKED.fullmatch(cell) else ""
            raise SchemaError(f"{cell!r} is no number{like}")
    except SchemaError as error:
        raise SchemaError(
            f"column {name!r} does not have the type that was given: {error}"
        ) from None


def find_cell(
    batches: Iterable[Columns],
    name: str,
    is_asked: bool,
    known: Seen,
    holds: Callable[[Seen], bool],
) -> tuple[str, str]:
    """Search batches for a cell to name in a message, and return it with its place."""
    untyped = (columns for columns in batches if isinstance(columns, CellColumns))
    found = (columns.find_cell(name, is_asked, known, holds) for columns in untyped)
    return next(filter(None, found), ("", "the files"))


def refuse_ambiguity(
    types: Types, batches: Callable[[], Iterable[Columns]], *, is_asked: bool, as_keys: bool = False
) -> None:
    """Refuse a column that has two readings. `batches` reads the files again, for the message."""
    for name, column in types.items():
        if column.forced == "number" and column.type == "string":
            raise ContentError(
                f"column {name!r} has numbers with decimal points and others with decimal commas: "
                "convert the files of each kind to Parquet, and then read those together"
            )
        if not (seen := column.as_key if as_keys else column).is_ambiguous:
            continue

        def differs(each: Seen) -> bool:
            return bool((each.spelled or each).kinds[0] & codes.DIFFERS)

        cell, place = find_cell(batches(), name, is_asked, Seen(), differs)
        if seen.is_number:
            ways = f"{advice('decimal', '.')} or {advice('decimal', ',')}"
            doubt = "its mark may stand before decimals or between thousands"
        else:
            gap = next((sign for sign in cell if sign in "-/."), "/")
            clock = cell.strip()
            for pattern, directive in _CLOCK_PARTS.items():
                clock = re.sub(pattern, directive, clock, count=1)
            formats = (f"%{a}{gap}%{b}{gap}%Y{clock}" for a, b in ("dm", "md"))
            ways = " or ".join(advice("types", {name: format}) for format in formats)
            doubt = "it may begin with the day or with the month"
        raise ContentError(
            f"column {name!r} is ambiguous: {place} has {cell!r}, and {doubt}. Pass {ways}, or "
            f"keep the cells as they are with {advice('types', {name: 'text'})}"
        )
