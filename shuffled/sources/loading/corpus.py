"""The files of a dataset or a stream: what identifies them, their shards, and each shard's rows."""

import dataclasses
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shuffled.base.checks import check_name
from shuffled.base.errors import SchemaError
from shuffled.protocol.kinds.dataset import Origin
from shuffled.rows.conversion.arrow_tables import cast_column
from shuffled.rows.schemas import batches
from shuffled.rows.schemas.arrow import ArrowSchema
from shuffled.rows.schemas.schema import column_list, pack
from shuffled.rows.schemas.strings import Strings
from shuffled.sources import compression, hive, inputs, listing
from shuffled.sources.formats.tables import ROW_LABELS, without_row_labels
from shuffled.sources.loading import cutting, downloads, readers, shards
from shuffled.sources.loading.cutting import TABLE_BYTES, TableSlice
from shuffled.sources.loading.parsers import PARSERS
from shuffled.sources.loading.shards import FileRange
from shuffled.sources.storage import File, Options

log = logging.getLogger("shuffled")

IN_PREPARE = "This happened in prepare"

_READERS = {
    "parquet": readers.of_parquet,
    "arrow": readers.of_arrow,
    "npy": readers.of_npy,
    "files": readers.of_files,
}


class Corpus:
    """A corpus is the files of a dataset or a stream, cut into shards that it can read.

    Making one lists the files, and opens one only if its name does not tell its format.
    """

    def __init__(
        self,
        paths: Any,
        *,
        format: str | None,
        columns: Sequence[str] | None,
        schema: Any,
        prepare: Callable[[pa.Table], Any] | None,
        options: Options | None,
    ) -> None:
        if format is not None and format not in (known := sorted({*_READERS, *PARSERS})):
            raise ValueError(f"format must be one of {known}, not {format!r}")
        if prepare is not None and (not callable(prepare) or inspect.iscoroutinefunction(prepare)):
            raise TypeError(f"prepare must be a plain function of a table, not {prepare!r}")
        self.prepare = prepare
        self._columns = column_list(columns)
        self._schema = None if schema is None else _given_schema(schema, self._columns)
        self.types = self._schema  # Formats without types of their own are read with these.
        self._wanted = self._columns if self._schema is None else self._schema.names
        self._files = _find(paths, options, is_row=format == "files")
        self._format = format or _format_of(self._files)
        self._text_keys = {n for f in self._files for n, key in f.keys if isinstance(key, str)}
        self._shards = shards.cut(self._files, self._format, self._can_enter)
        sizes = (sum(piece.stop - piece.start for piece in shard) for shard in self._shards)
        self.sizes = np.fromiter(sizes, np.int64)  # Each shard takes up so many bytes of the files.

    def _can_enter(self, file: File) -> bool:
        """Return whether a file can be read from its middle.

        An Arrow stream cannot, and it has the same suffix as an Arrow file.
        """
        if self._format != "arrow":
            return True
        with file.open(8) as stream:
            return stream.read(6) == b"ARROW1"

    def origin(self, fingerprint: str | None, window_bytes: int | None) -> Origin:
        if fingerprint is not None:
            check_name(fingerprint, "fingerprint", 0)
        files = [[file.below, file.size_bytes, file.keys] for file in self._files]
        types = None
        if self._schema is not None:
            types = xxhash.xxh3_64_hexdigest(ArrowSchema(self._schema).identity())
        digest = xxhash.xxh3_128_hexdigest(pack(files))
        settings = self._format, self._columns, fingerprint, window_bytes
        return Origin(digest, *settings, shards.CUTTING_FORMAT, types, self.prepare is not None)

    def name_shard(self, number: int) -> str:
        return shards.name(self._shards[number])

    @property
    def needs_types(self) -> bool:
        """If this is true, `types` must be set from a `sample` before a shard can be read."""
        return self.types is None and self._format in PARSERS and PARSERS[self._format].infers

    def sample(self) -> pa.Table:
        """Return a table without rows, with the types that the first rows have."""
        for piece in (piece for shard in self._shards for piece in shard):
            [opened] = downloads.open_all([piece], reads_all=False)
            parser, keys = PARSERS[self._format](piece.file), dict(piece.file.keys)
            found = readers.raw_rows(opened, parser.format)
            if rows := next((rows for rows in found if len(rows.lengths)), None):
                count = int(rows.lengths.cumsum().searchsorted(TABLE_BYTES)) + 1
                lengths = rows.lengths[:count]
                types = parser.infer(Strings(rows.data[: lengths.sum()], lengths), self._wanted)
                if absent := [n for n in self._wanted or () if n not in (*types.names, *keys)]:
                    raise ValueError(
                        f"the first rows of {piece.file} have no column {absent[0]!r}: check the "
                        "name, or pass schema if only later rows have it"
                    )
                return types.empty_table() if types.names else pa.table({"": pa.nulls(0)})
        raise ValueError(f"the files have no rows, so their columns are unknown: {self._files[0]}")

    def batches(self, number: int) -> Iterator[Any]:
        """Yield what the shard holds, after `prepare`."""
        shard = self._shards[number]
        is_partial = self._format in ("parquet", "files") and self._wanted is not None
        opened = downloads.open_all(shard, reads_all=not is_partial)
        slices = (each for pair in zip(shard, opened, strict=True) for each in self._read(*pair))
        if self.prepare is not None:
            yield from map(self._prepared, cutting.cut(slices))
        elif len(shard) == 1:
            yield from (table_slice.table for table_slice in slices)
        else:  # many tiny batches would be slow
            empty = next(slices)
            yield empty.table.slice(0, 0)
            yield from map(
                cutting.joined, cutting.cut(each for some in ([empty], slices) for each in some)
            )

    def _prepared(self, slices: list[TableSlice]) -> Any:
        assert self.prepare is not None
        table = cutting.joined(slices)
        try:
            if not batches.is_batch(batch := self.prepare(table)):
                raise TypeError(
                    "prepare must return a table, or a dict of arrays, tensors or lists, not "
                    f"{type(batch).__name__}"
                )
        except BaseException as error:
            error.add_note(f"{IN_PREPARE}, for {cutting.describe(slices)}.")
            if isinstance(error, StopIteration):  # It would end the shard silently.
                raise RuntimeError(f"prepare raised {error!r}") from error
            raise
        return batch

    def _read(self, listed: FileRange, piece: FileRange) -> Iterator[TableSlice]:
        """Yield at least one slice, which may have no rows. `piece` is the `listed` one, opened."""
        if piece.is_whole and self._format != "files":
            inputs.identify(piece.file, self._format)  # This refuses what only pretends to be data.
        read = _READERS.get(self._format, self._parse)
        source = str(piece if self._format in PARSERS else piece.file)
        for first_row, table in read(piece, self._wanted):
            yield TableSlice(self._completed(table, listed.file), source, first_row)
        if not (isinstance(piece.file, downloads.PrefetchedFile) and piece.file.is_complete):
            downloads.check_size(piece.file)  # lines would end without a word where a file was cut

    def _parse(self, piece: FileRange, wanted: list[str] | None) -> Iterator[readers.Numbered]:
        parser, is_given = PARSERS[self._format](piece.file), self._schema is not None
        types = self.types if parser.infers else pa.schema({"line": pa.string()})
        assert types is not None
        yield (first_row := 0), types.empty_table()
        for rows in readers.raw_rows(piece, parser.format):
            if len(rows.lengths):
                yield first_row, parser.parse(rows, types, is_all=wanted is None, is_given=is_given)
                first_row += len(rows.lengths)

    def _completed(self, table: pa.Table, file: File) -> pa.Table:
        """Add the keys of a file's Hive folders, and apply the columns and types asked for."""
        for name, key in file.keys:
            value = pa.scalar(key, pa.string() if name in self._text_keys else pa.int64())
            if name not in table.column_names:
                table = table.append_column(name, pa.repeat(value, len(table)))
            elif self._format in PARSERS and self._schema and table[name].null_count == len(table):
                number = table.column_names.index(name)
                table = table.set_column(number, name, pa.repeat(value, len(table)))
        if self._wanted is None:
            has_numbers = ROW_LABELS in table.column_names and pa.types.is_integer(
                table[ROW_LABELS].type
            )
            return without_row_labels(table) if has_numbers else table
        if absent := [name for name in self._wanted if name not in table.column_names]:
            raise ValueError(f"{file} has no column {absent[0]!r}; it has {table.column_names}")
        if self._schema is None:
            return table.select(self._wanted)
        try:
            columns = [cast_column(table[field.name], field) for field in self._schema]
        except SchemaError as error:
            raise SchemaError(f"in {file}, {error}") from None
        return pa.Table.from_arrays(columns, schema=self._schema)


def _given_schema(schema: Any, columns: list[str] | None) -> pa.Schema:
    try:
        schema = pa.schema(schema)
    except (TypeError, ValueError):
        raise TypeError(f"schema must be a pyarrow.Schema, not {schema!r}") from None
    if absent := [name for name in columns or () if name not in schema.names]:
        raise ValueError(f"schema has no column {absent[0]!r}, which columns asks for")
    return pa.schema([schema.field(name) for name in columns or schema.names], schema.metadata)


def _find(paths: Any, options: Options | None, *, is_row: bool) -> list[File]:
    """List the files of a corpus.

    If a file `is_row`, its path is given from the folder that all inputs share.
    """
    arguments = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
    if not arguments:
        raise ValueError("paths is empty")
    listed = listing.list_files(list(map(os.fsdecode, arguments)), options)
    data = [each for each in listed if not each.is_describing] or listed
    if left_out := len(listed) - len(data):
        example = next(each.file for each in listed if each.is_describing)
        log.info("left out %d files that only describe the data, such as %s", left_out, example)
    files = hive.with_keys(data)
    if not is_row:
        return files
    parts = [each.address.split("/") for each in data]
    roots = [each[: -1 - file.below.count("/")] for each, file in zip(parts, files, strict=True)]
    depth, pairs = listing.shared_depth(roots), zip(files, parts, strict=True)
    return [dataclasses.replace(file, below="/".join(each[depth:])) for file, each in pairs]


def _format_of(files: list[File]) -> str:
    by_suffix: dict[str, File] = {}
    for file in files:
        path = PurePosixPath(file.path.name.lower())
        by_suffix.setdefault(
            (path.with_suffix("") if compression.of_suffix(path.suffix) else path).suffix, file
        )
    found: dict[str, File] = {}
    for suffix, file in by_suffix.items():
        named = (
            name for name, kind in inputs.FORMATS.items() if suffix and suffix in kind.suffixes
        )
        found.setdefault(next(named, None) or inputs.identify(file, None).name, file)
    if len(found) > 1:
        (first, a), (second, b), *_ = found.items()
        raise ValueError(f"the files must have one format, but {a} is {first} and {b} is {second}")
    return next(iter(found))
