"""Reads a piece of a file: as Arrow tables, or as raw rows that `parsers` gives their types."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shuffled.base.units import KIB, MIB
from shuffled.rows.conversion.pandas_metadata import named_range, spell_out_index
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression
from shuffled.sources.formats import ipc, parquet, streams
from shuffled.sources.formats.format import MAX_ROW_BYTES, Format, Split, row_too_long
from shuffled.sources.formats.lines import Lines
from shuffled.sources.formats.npy import Npy
from shuffled.sources.loading.downloads import PrefetchedFile
from shuffled.sources.loading.shards import FileRange

# So much of a remote file's row groups is downloaded ahead. Spark's have about 128 MiB.
_GROUPS_AHEAD_BYTES = 160 * MIB
_LINE_END_BYTES = 16 * KIB  # So much of a file's start tells how its lines end.

Numbered = tuple[int, pa.Table]  # A table comes with the number of its first row in the file.


def _share(piece: FileRange, sizes: Sequence[int]) -> range:
    """Return the row groups or batches that belong to a range of a file, given their sizes.

    Each gets a share of the file's bytes by its size, and belongs to the range that holds the
    middle of that share.
    """
    ends, total = np.cumsum(sizes, dtype=object), max(sum(sizes), 1)
    middles = [
        (2 * end - size) * piece.file.size_bytes for end, size in zip(ends, sizes, strict=True)
    ]
    first, stop = (sum(m < 2 * total * at for m in middles) for at in (piece.start, piece.stop))
    return range(first, len(sizes) if piece.stop == piece.file.size_bytes else stop)


def _numbered(schema: pa.Schema, batches: Iterator[Any], first_row: int) -> Iterator[Numbered]:
    yield first_row, spell_out_index(schema.empty_table(), first_row)
    for batch in batches:
        yield first_row, spell_out_index(pa.Table.from_batches([batch]), first_row)
        first_row += len(batch)


def of_parquet(piece: FileRange, columns: list[str] | None) -> Iterator[Numbered]:
    with parquet.open_file(piece.file, "us") as coarse:
        rows = [coarse.metadata.row_group(n).num_rows for n in range(coarse.num_row_groups)]
        groups, schema = _share(piece, rows), coarse.schema_arrow
        if columns is not None:  # One column is always read, to count the rows.
            columns = [name for name in schema.names if name in columns] or schema.names[:1]
        before = sum(rows[: groups.start])
        if not (groups and parquet.needs_nanoseconds(piece.file, coarse)):
            yield from _numbered(schema, _read_groups(piece, coarse, groups, columns), before)
            return
    with parquet.open_file(piece.file, "ns") as fine:
        yield from _numbered(fine.schema_arrow, _read_groups(piece, fine, groups, columns), before)


def _read_groups(
    piece: FileRange, opened: Any, groups: range, columns: list[str] | None
) -> Iterator[pa.RecordBatch]:
    """Read some row groups.

    A remote file's column chunks are downloaded side by side, for as many groups as fit.
    """
    if not isinstance(file := piece.file, PrefetchedFile) or file.is_complete:
        yield from parquet.read_groups(opened, groups, columns)
        return
    chunks = [_chunks(opened.metadata.row_group(group), columns) for group in groups]
    sizes = [sum(stop - start for start, stop in each) for each in chunks]
    while groups:
        count = int(np.cumsum(sizes).searchsorted(_GROUPS_AHEAD_BYTES, "right"))
        file.download(chunk for each in chunks[:count] for chunk in each)
        count = max(count, 1)  # a larger group is read as it is downloaded
        yield from parquet.read_groups(opened, groups[:count], columns)
        groups, chunks, sizes = groups[count:], chunks[count:], sizes[count:]


def _chunks(group: Any, columns: list[str] | None) -> list[tuple[int, int]]:
    """Return the ranges of bytes in which a row group has these columns."""
    prefixes, found = tuple(f"{name}." for name in columns or ()), []
    for chunk in map(group.column, range(group.num_columns)):
        if columns is None or f"{chunk.path_in_schema}.".startswith(prefixes):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or 2**63)
            found.append((start, start + chunk.total_compressed_size))
    return found


def of_arrow(piece: FileRange, columns: list[str] | None) -> Iterator[Numbered]:
    with ipc.open_file(piece.file) as (reader, source):
        if is_stream := isinstance(reader, pa.RecordBatchReader):
            batches, before = reader if piece.start == 0 else (), 0
        else:
            numbers = _share(piece, [1] * reader.num_record_batches)
            earlier = range(numbers.start if named_range(reader.schema) else 0)
            before = sum(reader.get_batch(number).num_rows for number in earlier)
            batches = map(reader.get_batch, numbers)
        checked = (each for batch in batches for each in ipc.checked_pieces(batch))
        yield from _numbered(reader.schema, checked, before)
        if is_stream and piece.start == 0:
            ipc.check_end(piece.file, source)


def of_npy(piece: FileRange, columns: list[str] | None) -> Iterator[Numbered]:
    file, format = piece.file, Npy("")
    [split] = format.splits(file, streams.WHOLE_FILE)
    start, stop = (split.stop * at // file.size_bytes for at in (piece.start, piece.stop))
    for batch in format.read(dataclasses.replace(split, start=start, stop=stop)):
        [rows] = batch.values()
        fields = {name: rows[name] for name in rows.dtype.names or ()} or {"value": rows}
        yield start, pa.table({name: _column(values) for name, values in fields.items()})
        start += len(rows)


def _column(values: np.ndarray[Any, Any]) -> pa.Array:
    """Convert an array to a column, with a level of fixed-size lists for each further axis."""
    flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
    column = pa.array(flat)
    for size in reversed(values.shape[1:]):
        column = pa.FixedSizeListArray.from_arrays(column, size)
    return column


def of_files(piece: FileRange, columns: list[str] | None) -> Iterator[Numbered]:
    file, row = piece.file, dict[str, Any]()
    row["path"] = pa.array([os.fsencode(file.below).decode(errors="backslashreplace")])
    if columns is None or "bytes" in columns:
        if file.size_bytes > MAX_ROW_BYTES:
            raise row_too_long(file)
        with file.open() as stream:
            row["bytes"] = pa.array([stream.read()], pa.binary())
    yield 0, pa.table(row)


def raw_rows(piece: FileRange, format: Format) -> Iterator[Strings]:
    """Yield a range's lines, records or samples.

    A file that cannot be read from its middle belongs to its first range.
    """
    file = piece.file
    if not piece.is_whole:
        with file.open(_LINE_END_BYTES) as stream:
            head = stream.read(_LINE_END_BYTES)
        if not (compression.of_bytes(head) or (b"\r" in head and b"\n" not in head)):
            streams.check_text(file, head)
            yield from Lines("").read(Split(file, piece.start, piece.stop, 0, (False, None)))
            return
    if piece.start == 0:
        splits = format.splits(file, streams.WHOLE_FILE)
        format.agree(splits)
        yield from format.read(splits[0])
