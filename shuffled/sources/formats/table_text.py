"""Arrow's tables as the lines of JSON Lines and the records of CSV."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shuffled.base.errors import SchemaError
from shuffled.rows.conversion import arrow_lanes, json_text
from shuffled.rows.conversion import compute as pc
from shuffled.rows.ranges import Bytes
from shuffled.rows.schemas.strings import Strings


def json_lines(table: pa.Table) -> Iterator[Strings]:
    for batch in filter(len, table.to_batches()):
        with _naming_the_column(batch, json_text.to_json):
            lines = json_text.objects(batch.schema.names, batch.columns, len(batch), "\n")
        yield _as_strings(lines)


def records(table: pa.Table, separator: str, quotes: bool) -> Iterator[Strings]:
    for batch in filter(len, table.to_batches()):
        with _naming_the_column(batch, json_text.to_text):
            columns = list(map(json_text.to_text, batch.columns))
        yield records_of(columns, separator, quotes)


def records_of(columns: Sequence[pa.Array], separator: str, quotes: bool) -> Strings:
    """Join columns of text. Without `quotes`, a cell that needs them is refused."""
    cells = [column.cast(pa.large_string()) for column in columns]
    cells = [(_quoted(each, separator) if quotes else each).fill_null("") for each in cells]
    lines = json_text.joined(*cells, between=separator)
    # A record of only separators and spaces would be taken for an empty line.
    is_blank = pc.equal(pc.ascii_ltrim(lines, f" \t{separator}"), "")
    if quotes and is_blank.true_count:
        cells[0] = pc.if_else(is_blank, json_text.joined('"', cells[0], '"'), cells[0])
        lines = json_text.joined(*cells, between=separator)
    found = _as_strings(json_text.joined(lines, "\n"))
    if not quotes and _is_special(found.data, separator).sum() > len(cells) * len(lines):
        raise SchemaError(
            f"a cell or a Hive key has {separator!r} or a line end, which CSV without quotes "
            "cannot hold: read each file by itself"
        )
    return found


def _is_special(data: Bytes, separator: str) -> NDArray[np.bool_]:
    return np.asarray((data == ord(separator)) | (data == 10) | (data == 13))


def _quoted(cells: pa.Array, separator: str) -> pa.Array:
    """Quote the cells that need it, and the empty ones, which tells them from nulls."""
    data, offsets = arrow_lanes.strings_of(cells)
    is_special = _is_special(data, separator) | (data == ord('"'))
    needs = offsets[1:] == offsets[:-1]
    needs[offsets.searchsorted(np.flatnonzero(is_special), "right") - 1] = True
    if needs.sum() == cells.null_count:
        return cells
    quoted = json_text.joined('"', pc.replace_substring(cells, '"', '""'), '"')
    return pc.if_else(pa.array(needs), quoted, cells)


def _as_strings(lines: pa.Array) -> Strings:
    data, offsets = arrow_lanes.strings_of(lines)
    return Strings(data, np.diff(offsets))


@contextlib.contextmanager
def _naming_the_column(
    batch: pa.RecordBatch, spell: Callable[[pa.Array], object]
) -> Iterator[None]:
    try:
        yield
    except SchemaError:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            try:
                spell(column)
            except SchemaError as error:
                raise SchemaError(
                    f"column {name!r} cannot be written, as {error}: leave it out with --columns, "
                    "or convert with --to parquet"
                ) from None
        raise
