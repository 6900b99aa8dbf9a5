"""The rows of any format as Arrow's tables, with their Hive keys and the hints for their types."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shuffled.rows.schemas import widening
from shuffled.rows.schemas.widening import Hint
from shuffled.sources import naming
from shuffled.sources.cells import arrays
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import tables
from shuffled.sources.formats.format import Columns, Format, Split
from shuffled.sources.storage import File


def own_columns(format: Format, file: File) -> list[str] | None:
    """List the needed columns that the format must read, or return None for all."""
    if (needed := format.context.needed) is None:
        return None
    keys = {} if format.takes_keys else dict(file.keys)
    return [name for name in needed if not naming.matches(keys, name)] or None


def table_of(format: Format, columns: Columns, file: File, types: Types) -> pa.Table:
    """Return those of the needed columns that a batch has."""
    table = columns.table(own_columns(format, file), types)
    if not format.takes_keys:
        table = tables.selected(
            tables.with_keys(table, file, format.context), format.context.needed
        )
    return tables.without_row_numbers(table) if format.context.needed is None else table


def hints_of(types: Types, first: Types) -> widening.Hints:
    """Describe columns of which all tables have at least the `first`."""
    return {n: arrays.hints_of(seen) | Hint.LATE * (n not in first) for n, seen in types.items()}


class AsTables(Format):
    """This reads text, NumPy or WebDataset as tables, for a job that converts them."""

    takes_keys = shows_batches = True

    def __init__(self, inner: Format) -> None:
        super().__init__(inner.context)
        self._inner = inner
        self._first: Types = {}

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        return self._inner.splits(file, size_bytes)

    def agree(self, splits: Sequence[Split]) -> None:
        """WebDataset's columns are those of its first samples, and any that come later."""
        for split in splits if self._inner.infers else ():
            batch, wanted = next(self._inner.read(split)), own_columns(self._inner, split.file)
            self._first = self._inner.columns(batch).scan({}, wanted)
            if self._first:
                return

    def check_column(self, split: Split, column: str) -> None:
        if not naming.matches(dict(split.file.keys), column):
            self._inner.check_column(split, column)

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for batch in self._inner.read(split):
            found = self._inner.columns(batch, split.file)
            types = found.scan(self._first, own_columns(self._inner, split.file))
            table = table_of(self._inner, found, split.file, types)
            yield widening.with_hints(table, hints_of(types, self._first))

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return tables.TableColumns(batch)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        raise NotImplementedError
