"""The files of a dataset or a stream: what identifies them, their shards, and each shard's rows."""

import inspect
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shuffled.base.checks import check_name
from shuffled.base.errors import RetypeError
from shuffled.protocol.kinds.dataset import Origin
from shuffled.rows.schemas import batches, widening
from shuffled.rows.schemas.arrow import ArrowSchema
from shuffled.rows.schemas.schema import column_list, pack
from shuffled.rows.schemas.widening import Hint
from shuffled.sources import inputs
from shuffled.sources.loading import cutting, shards
from shuffled.sources.loading.cutting import TableSlice
from shuffled.sources.loading.former_digests import former_digests
from shuffled.sources.loading.reader import Progress, ShardReader
from shuffled.sources.loading.shard_types import ShardTypes
from shuffled.sources.options import FormatOptions
from shuffled.sources.storage import Options

log = logging.getLogger("shuffled")

IN_PREPARE = "This happened in prepare"
# These errors of `prepare` may come from types that later rows change.
_OF_WRONG_TYPES = LookupError, TypeError, AttributeError, ValueError, pa.ArrowException


class Corpus:
    """A corpus is the files of a dataset or a stream, cut into shards that it can read.

    Making one lists the files, and opens one only if its name does not tell its format.
    """

    def __init__(
        self,
        paths: Any,
        *,
        is_stream: bool,
        format: str | None,
        format_options: Mapping[str, Any] | None,
        columns: Sequence[str] | None,
        schema: Any,
        prepare: Callable[[pa.Table], Any] | None,
        options: Options | None,
    ) -> None:
        if prepare is not None and (not callable(prepare) or inspect.iscoroutinefunction(prepare)):
            raise TypeError(f"prepare must be a plain function of a table, not {prepare!r}")
        arguments = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
        if not arguments:
            raise ValueError("paths is empty")
        self.prepare = prepare
        self._columns = column_list(columns)
        self._schema = None if schema is None else _given_schema(schema, self._columns)
        names = list(map(os.fsdecode, arguments))
        self._inputs = inputs.find(names, format, FormatOptions.of(format_options), options)
        if self._inputs.note:
            log.warning("%s", self._inputs.note)
        wanted = self._columns if self._schema is None else self._schema.names
        reader = ShardReader(self._inputs, wanted, self._schema)
        self.types = ShardTypes(reader, is_stream=is_stream, is_prepared=prepare is not None)
        self._shards = reader.shards
        sizes = (sum(piece.stop - piece.start for piece in shard) for shard in self._shards)
        self.sizes = np.fromiter(sizes, np.int64)  # Each shard takes up so many bytes of the files.
        # A stream deals its shards to windows by this. It has the fields of a `ShardLayout`.
        per_group = (
            shards.count_per_row_group(self._shards, reader.new_format()) if is_stream else 1
        )
        self.layout = self.sizes, shards.number_files(self._shards), per_group

    def former_digests(self) -> Iterator[str]:
        return former_digests(self._inputs.files)

    def origin(self, fingerprint: str | None, window_bytes: int | None) -> Origin:
        if fingerprint is not None:
            check_name(fingerprint, "fingerprint", 0)
        files = [[file.below, file.size_bytes, file.keys] for file in self._inputs.files]
        types = None
        if self._schema is not None:
            types = xxhash.xxh3_64_hexdigest(ArrowSchema(self._schema).identity())
        stated = self._inputs.context.options.stated
        return Origin(
            xxhash.xxh3_128_hexdigest(pack(files)),
            *(self._inputs.format_name, self._columns, fingerprint, window_bytes),
            *(shards.CUTTING_FORMAT, types, self.prepare is not None),
            json.dumps(stated, sort_keys=True) if stated else None,
        )

    def name_shard(self, number: int) -> str:
        return shards.name(self._shards[number])

    def batches(self, number: int, progress: Progress) -> Iterator[Any]:
        """Yield what the shard holds, after `prepare`."""
        slices = self.types.slices(number, progress)
        if self.prepare is not None:
            yield from map(self._prepared, cutting.cut(slices))
        elif len(self._shards[number]) == 1:
            yield from (table_slice.table for table_slice in slices)
        else:  # many tiny batches would be slow
            first = next(slices)
            yield first.table.slice(0, 0)
            yield from map(cutting.joined, cutting.cut(itertools.chain([first], slices)))

    def _prepared(self, slices: list[TableSlice]) -> Any:
        assert self.prepare is not None
        table = cutting.joined(slices)
        fields, hints = widening.take_hints(table.schema)
        try:
            batch = self.prepare(table.replace_schema_metadata(fields.metadata))
            if not batches.is_batch(batch):
                raise TypeError(
                    "prepare must return a table, or a dict of arrays, tensors or lists, not "
                    f"{type(batch).__name__}"
                )
        except BaseException as error:
            if isinstance(error, _OF_WRONG_TYPES) and hints and self.types.may_change:
                raise RetypeError(f"prepare has raised {error!r} for the first types") from None
            error.add_note(f"{IN_PREPARE}, for {cutting.describe(slices)}.")
            if isinstance(error, StopIteration):  # It would end the shard silently.
                raise RuntimeError(f"prepare raised {error!r}") from error
            raise
        if self.types.is_stream and hints and isinstance(batch, pa.Table):
            # The columns that it has passed on may be widened as they would be without it.
            kept = {name: hints[name] for name in batch.column_names if name in hints}
            for name, hint in kept.items():
                if hint & Hint.BLANK and not batch[name].equals(table[name]):
                    kept[name] = hint - Hint.BLANK
            return widening.with_hints(batch, kept)
        return batch


def _given_schema(schema: Any, columns: list[str] | None) -> pa.Schema:
    try:
        schema = pa.schema(schema)
    except (TypeError, ValueError):
        raise TypeError(f"schema must be a pyarrow.Schema, not {schema!r}") from None
    if absent := [name for name in columns or () if name not in schema.names]:
        raise ValueError(f"schema has no column {absent[0]!r}, which columns asks for")
    return pa.schema([schema.field(name) for name in columns or schema.names], schema.metadata)
