"""The files of a dataset or a stream: what identifies them, their shards, and each shard's rows."""

import functools
import inspect
import itertools
import json
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import xxhash

from shuffled.base import cgroup
from shuffled.base.checks import check_name
from shuffled.base.errors import RetypeError, SchemaError
from shuffled.base.units import MIB
from shuffled.protocol.kinds.dataset import Origin
from shuffled.rows.conversion.arrow_tables import cast_column
from shuffled.rows.schemas import batches, widening
from shuffled.rows.schemas.arrow import ArrowSchema
from shuffled.rows.schemas.schema import column_list, pack
from shuffled.sources import inputs, workers
from shuffled.sources.cells import inference
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import as_tables, untyped
from shuffled.sources.formats.format import Columns, Format, count_rows, no_column
from shuffled.sources.loading import cutting, misfits, opening, shards
from shuffled.sources.loading.cutting import TableSlice
from shuffled.sources.options import FormatOptions
from shuffled.sources.storage import File, Options

log = logging.getLogger("shuffled")

IN_PREPARE = "This happened in prepare"

# The sample has about so many bytes of the first shard, and a stream types so many together.
SAMPLE_BYTES = 32 * MIB

Progress = Callable[[], None]  # It is called for each batch that was read, and may raise to stop.


class InferredTypes(msgspec.Struct):
    """These are the types that every shard begins with."""

    types: Types
    are_final: bool  # They were inferred from all rows.


class _Batch(NamedTuple):
    """This is a batch of a shard, as its format has read it."""

    format: Format
    file: File
    source: str
    first_row: int
    rows: Any
    columns: Columns

    def scan(self, known: Types) -> Types:
        return self.columns.scan(known, as_tables.own_columns(self.format, self.file))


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
        self.inferred: InferredTypes | None = None  # One process infers them for all.
        self._is_stream = is_stream
        self._columns = column_list(columns)
        self._schema = None if schema is None else _given_schema(schema, self._columns)
        self._wanted = self._columns if self._schema is None else self._schema.names
        self._in_some_file: set[str] = set()
        names = list(map(os.fsdecode, arguments))
        self._inputs = inputs.find(names, format, FormatOptions.of(format_options), options)
        if self._inputs.note:
            log.warning("%s", self._inputs.note)
        self._infers = (first := self._new_format()).infers
        self._shards = shards.cut(self._inputs.files, self._inputs.format_name, first.can_enter)
        sizes = (sum(piece.stop - piece.start for piece in shard) for shard in self._shards)
        self.sizes = np.fromiter(sizes, np.int64)  # Each shard takes up so many bytes of the files.

    def _new_format(self) -> Format:
        return self._inputs.new_format(needed=self._wanted, schema=self._schema)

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

    def _read(self, number: int, progress: Progress = workers.check) -> Iterator[_Batch]:
        """Yield at least one batch for each range that begins a file. A batch may have no rows."""
        is_partial = self._inputs.format_name in ("parquet", "files") and self._wanted is not None
        for piece in opening.open_all(self._shards[number], reads_all=not is_partial):
            format, file = self._new_format(), piece.file
            source = str(piece if self._inputs.format_name in ("text", "jsonl") else file)
            for first_row, rows in format.read_range(*piece):
                progress()
                yield _Batch(format, file, source, first_row, rows, format.columns(rows, file))
            file.check_unchanged()  # lines would end without a word where a file was cut

    def _columns_of(self, numbers: Iterable[int]) -> Iterator[Columns]:
        return (batch.columns for number in numbers for batch in self._read(number))

    # Types.

    def needs_types(self, *, of_all_rows: bool) -> bool:
        """If this is true, `inferred` must be set from `infer` before a shard can be read."""
        return self.inferred is None and self._infers and (self._schema is None or of_all_rows)

    def infer(self, progress: Progress, *, of_all_rows: bool) -> InferredTypes:
        """Infer types from the first rows, or from all if that is asked for or they leave doubt."""
        (types, is_final), numbers = self._sample(progress), range(len(self._shards))
        absent = self._absent(types)
        has_doubt = (absent and self.prepare) or any(each.is_ambiguous for each in types.values())
        if not (is_final or self._is_stream) and (of_all_rows or has_doubt):
            types, is_final = self._survey(types, progress), True
        is_asked = self._wanted is not None
        untyped.refuse_ambiguity(types, lambda: self._columns_of(numbers), is_asked=is_asked)
        if (is_final or self._is_stream) and (absent := self._absent(types)):
            raise self._absence(absent[0])
        return InferredTypes(types, is_final)

    def _sample(self, progress: Progress) -> tuple[Types, bool]:
        """Scan the start of the first shard that has rows. Also tell whether that was all."""
        types: Types = {}
        size_bytes = 0
        for number in range(len(self._shards)):
            for batch in self._read(number, progress):
                if size_bytes >= SAMPLE_BYTES:
                    return types, False
                types, size_bytes = batch.scan(types), size_bytes + len(batch.rows.data)
            if size_bytes:
                return types, number + 1 == len(self._shards)
        if not types:
            raise ValueError(
                f"the files have no rows, so their columns are unknown: {self._inputs.files[0]}"
            )
        return types, True

    def _survey(self, sample: Types, progress: Progress) -> Types:
        def scan(number: int) -> Types:
            batches = self._read(number, progress)
            return functools.reduce(lambda types, batch: batch.scan(types), batches, sample)

        with workers.pool(cgroup.usable_cores()) as pool:
            scans = [functools.partial(scan, number) for number in range(len(self._shards))]
            return functools.reduce(inference.join, workers.results(pool, scans))

    def _absent(self, types: Types) -> list[str]:
        """List the names in `columns` that no row has had. Those of a `schema` may be all null."""
        own = as_tables.own_columns(self._new_format(), self._inputs.files[0])
        return [name for name in own or () if name not in types and self._schema is None]

    def _absence(self, column: str) -> ValueError:
        batches = (each for number in range(len(self._shards)) for each in self._read(number))
        first = next((batch for batch in batches if count_rows(batch.rows)), None)
        names = list(first.columns.scan({}, None)) if first else []
        message = self._new_format().absence(column, self._inputs.files[0], names)
        return ValueError(message + "; pass schema if only later rows have it" * self._is_stream)

    @property
    def may_lack_columns(self) -> bool:
        """Whether a dataset must be checked with `check_loaded`."""
        return bool(self.inferred and not self.prepare and self._absent(self.inferred.types))

    def check_loaded(self, table: Any) -> None:
        """Refuse a name in `columns` that no row of a dataset has had. `table` has its columns."""
        for name in self._absent(self.inferred.types if self.inferred else {}):
            if table[name].type == pa.null():
                raise self._absence(name)

    @property
    def may_retype(self) -> bool:
        """Whether this is a dataset that has not yet inferred its types from all rows."""
        is_final = self.inferred is not None and self.inferred.are_final
        return self._infers and not (self._is_stream or is_final)

    def explain_mismatch(self, numbers: Iterable[int], so_far: Any) -> None:
        """Name the line in which some shards of a stream do not fit, if there is such a line."""
        if self._infers and self._schema is None:
            first = self.inferred.types if self.inferred else {}
            batches = (each for number in numbers for each in self._read(number))
            scanned = ((batch.columns, batch.scan(first)) for batch in batches)
            misfits.explain_mismatch(so_far, scanned, is_asked=self._wanted is not None)

    def _typed(self, batches: Iterator[_Batch]) -> Iterator[tuple[_Batch, Types]]:
        """Yield each batch with types that hold it, the batches before it, and the sample."""
        types = self.inferred.types if self.inferred else {}
        if not self._infers or (self.inferred and self.inferred.are_final):
            yield from ((batch, types) for batch in batches)
            return
        while group := _next_group(batches, SAMPLE_BYTES * self._is_stream):
            wider = functools.reduce(lambda known, batch: batch.scan(known), group, types)
            if wider != types and self._is_stream:
                # The cell that a message names may lie in the sample.
                columns = [batch.columns for batch in group], self._columns_of([0])
                again = functools.partial(itertools.chain, *columns)
                misfits.check_stream(types, wider, again, is_asked=self._wanted is not None)
            elif wider != types and self.may_retype:
                is_prepared = self.prepare is not None and self._schema is None
                if misfits.must_reread(types, wider, is_prepared=is_prepared):
                    raise RetypeError(f"{group[0].file} needs other types than the first rows")
            types = wider
            yield from ((batch, types) for batch in group)

    # Rows.

    def batches(self, number: int, progress: Progress) -> Iterator[Any]:
        """Yield what the shard holds, after `prepare`."""
        slices = itertools.starmap(self._slice, self._typed(self._read(number, progress)))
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
            if (
                self.may_retype
                and hints
                and isinstance(error, KeyError | pa.ArrowNotImplementedError)
            ):
                raise RetypeError("prepare may need a column that only later rows have") from None
            error.add_note(f"{IN_PREPARE}, for {cutting.describe(slices)}.")
            if isinstance(error, StopIteration):  # It would end the shard silently.
                raise RuntimeError(f"prepare raised {error!r}") from error
            raise
        if self._is_stream and hints and isinstance(batch, pa.Table):
            # The columns that it has passed on may be widened as they would be without it.
            batch = widening.with_hints(
                batch, {n: hints[n] for n in batch.column_names if n in hints}
            )
        return batch

    def _slice(self, batch: _Batch, types: Types) -> TableSlice:
        table = as_tables.table_of(batch.format, batch.columns, batch.file, types)
        for name in (name for name in self._wanted or () if name not in table.column_names):
            if self._schema is None or not self._is_in_some_file(name):
                error = no_column(batch.file, name, self._names_of(batch.file))
                way = ". If other files have it, pass schema to get nulls" * (self._schema is None)
                raise type(error)(f"{error}{way}")
            table = table.append_column(name, pa.nulls(len(table)))
        if self._schema is not None:
            try:
                columns = [cast_column(table[field.name], field) for field in self._schema]
            except SchemaError as error:
                raise SchemaError(f"in {batch.file}, {error}") from None
            table = pa.Table.from_arrays(columns, schema=self._schema)
        elif self.inferred:
            table = widening.with_hints(table, as_tables.hints_of(types, self.inferred.types))
        return TableSlice(table, batch.source, batch.first_row)

    def _names_of(self, file: File) -> list[str]:
        """List all columns of a file whose format has types of its own."""
        format = self._inputs.new_format()
        _, rows = next(format.read_range(file, 0, file.size_bytes))
        return list(as_tables.table_of(format, format.columns(rows), file, {}).column_names)

    def _is_in_some_file(self, column: str) -> bool:
        """Tell a column that only some files have from a name that is mistyped."""
        for file in () if column in self._in_some_file else self._inputs.files:
            format = self._inputs.new_format(needed=[column])
            _, rows = next(format.read_range(file, 0, file.size_bytes))
            if as_tables.table_of(format, format.columns(rows), file, {}).num_columns:
                self._in_some_file.add(column)
                break
        return column in self._in_some_file


def _next_group(batches: Iterator[_Batch], size_bytes: int) -> list[_Batch]:
    """Take one batch, and more until they have so many bytes."""
    group = []
    for batch in batches:
        group.append(batch)
        if (size_bytes := size_bytes - len(batch.rows.data)) <= 0:
            break
    return group


def _given_schema(schema: Any, columns: list[str] | None) -> pa.Schema:
    try:
        schema = pa.schema(schema)
    except (TypeError, ValueError):
        raise TypeError(f"schema must be a pyarrow.Schema, not {schema!r}") from None
    if absent := [name for name in columns or () if name not in schema.names]:
        raise ValueError(f"schema has no column {absent[0]!r}, which columns asks for")
    return pa.schema([schema.field(name) for name in columns or schema.names], schema.metadata)
