"""The types with which each shard begins, and those that its own rows make of them."""

import collections
import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import pyarrow as pa

from shuffled.base import cgroup
from shuffled.base.errors import RetypeError
from shuffled.base.units import MIB
from shuffled.rows.schemas import widening
from shuffled.sources import naming, workers
from shuffled.sources.cells import inference
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import as_tables, untyped
from shuffled.sources.formats.format import Columns, count_rows
from shuffled.sources.loading import misfits
from shuffled.sources.loading.cutting import TableSlice
from shuffled.sources.loading.reader import Progress, ShardBatch, ShardReader

# The sample has about so many bytes of the first shard, and a stream types so many together.
SAMPLE_BYTES = 32 * MIB
_SAMPLE_BATCHES = 500  # Tiny files end the sample after so many.
_MOST_THREADS = 4  # More would wait for the one that reads the file.


class InferredTypes(msgspec.Struct):
    """These are the types that every shard begins with."""

    types: Types
    are_final: bool  # They were inferred from all rows.


class ShardTypes:
    """This infers types for the formats that need them, and reads shards as tables with those."""

    def __init__(self, reader: ShardReader, *, is_stream: bool, is_prepared: bool) -> None:
        self.inferred: InferredTypes | None = None  # One process infers them for all.
        self.is_stream = is_stream
        self._reader = reader
        self._is_prepared = is_prepared
        self._is_asked = reader.wanted is not None
        format = reader.new_format()
        self._infers = format.infers
        # Even with a schema, the sample of CSV must show how numbers and dates are spelled.
        self.samples = format.infers and not (reader.schema and format.has_late_columns)
        # This has all batches of the sample's shard. A fork must not read from the same open file.
        self._sampled: dict[tuple[int, int], Iterator[ShardBatch]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sampled": {}}

    def needs_inference(self, *, of_all_rows: bool) -> bool:
        """If this is true, `inferred` must be set from `infer` before a shard can be read."""
        return self.inferred is None and (self.samples or of_all_rows)

    @property
    def may_change(self) -> bool:
        """Whether this is a dataset that has not yet inferred its types from all rows."""
        is_final = self.inferred is not None and self.inferred.are_final
        return self._infers and not (self.is_stream or is_final)

    @property
    def _first(self) -> Types:
        return self.inferred.types if self.inferred else {}

    def infer(self, progress: Progress, *, of_all_rows: bool) -> InferredTypes:
        """Infer types from the first rows, or from all if that is asked for or they leave doubt."""
        types, are_final = self._sample(progress)
        has_doubt = bool(self._absent(types) and self._is_prepared)
        has_doubt |= any(seen.is_ambiguous for seen in types.values())
        if not (are_final or self.is_stream) and (of_all_rows or has_doubt):
            types, are_final = self._survey(types, progress), True
        untyped.refuse_ambiguity(types, self._columns, is_asked=self._is_asked)
        if (are_final or self.is_stream) and (absent := self._absent(types)):
            raise self._absence(absent[0])
        typed = self._reader.inputs.context.options.types if are_final else ()
        if not self._is_asked and (odd := [n for n in typed if not naming.matches(types, n)]):
            raise self._absence(odd[0])
        if not (types or self._is_asked):
            first = self._reader.inputs.files[0]
            raise ValueError(f"the files have no rows, or only some without columns: {first}")
        return InferredTypes(types, are_final)

    def _columns(self, numbers: Iterable[int] | None = None) -> Iterator[Columns]:
        return (batch.columns for batch in self._reader.read(numbers))

    def _sample(self, progress: Progress) -> tuple[Types, bool]:
        """Scan the start of the first shard that shows columns. Also tell whether that was all."""
        types: Types = {}
        size_bytes, is_cut, count = 0, False, len(self._reader.shards)

        def head(number: int) -> Iterator[ShardBatch]:
            """Yield those batches of the sample that come after the first with columns."""
            nonlocal types, size_bytes, is_cut
            rest, kept, done = self._reader.read([number]), collections.deque[ShardBatch](), 0
            while not is_cut and (batch := next(rest, None)):
                progress()
                if types:
                    yield batch
                else:
                    types = batch.scan(types)
                size_bytes += len(batch.rows.data) if types or self._is_asked else 0
                kept += [batch] if size_bytes or not len(batch.rows.data) else []
                done += 1
                is_cut = size_bytes >= SAMPLE_BYTES or (size_bytes > 0 and done >= _SAMPLE_BATCHES)
            if size_bytes and len(kept) == done:
                again = (kept.popleft() for _ in range(done))
                self._sampled = {(os.getpid(), number): itertools.chain(again, rest)}

        def scan(batch: ShardBatch) -> tuple[ShardBatch, Types, Types]:
            return batch, (known := types), batch.scan(known)

        for number in range(count):
            for batch, known, wider in workers.ahead(scan, head(number), _most_threads()):
                types = wider if known == types else batch.scan(types)
            if size_bytes:
                return types, not is_cut and number + 1 == count
        return types, True

    def forget_sample(self) -> None:
        """Free the rows of the sample, which are kept in case this process loads their shard."""
        self._sampled = {}

    def _survey(self, sample: Types, progress: Progress) -> Types:
        def scan(number: int) -> Types:
            return _scanned(self._reader.read([number], progress), sample)

        with workers.pool(cgroup.usable_cores()) as pool:
            scans = [functools.partial(scan, number) for number in range(len(self._reader.shards))]
            return functools.reduce(inference.join, workers.results(pool, scans))

    def _absent(self, types: Types) -> list[str]:
        """List the names in `columns` that no row has had. Those of a `schema` may be all null."""
        reader = self._reader
        own = as_tables.own_columns(reader.new_format(), reader.inputs.files[0])
        return [name for name in own or () if name not in types and reader.schema is None]

    def _absence(self, column: str) -> ValueError:
        reader = self._reader
        first = next((batch for batch in reader.read() if count_rows(batch.rows)), None)
        names = list(first.columns.scan({}, None)) if first else []
        message = reader.new_format().absence(column, reader.inputs.files[0], names)
        return ValueError(message + "; pass schema if only later rows have it" * self.is_stream)

    @property
    def may_lack_columns(self) -> bool:
        """Whether a dataset must be checked with `check_loaded`."""
        return bool(self.inferred and not self._is_prepared and self._absent(self._first))

    def check_loaded(self, table: Any) -> None:
        """Refuse a name in `columns` that no row of a dataset has had. `table` has its columns."""
        for name in self._absent(self._first):
            if table[name].type == pa.null():
                raise self._absence(name)

    def explain_mismatch(self, numbers: Iterable[int], so_far: Any) -> None:
        """Name the line in which some shards of a stream do not fit, if there is such a line."""
        if self._infers and self._reader.schema is None:
            scanned = (
                (each.columns, each.scan(self._first)) for each in self._reader.read(numbers)
            )
            misfits.explain_mismatch(so_far, scanned, is_asked=self._is_asked)

    def slices(self, number: int, progress: Progress) -> Iterator[TableSlice]:
        """Yield a shard's tables. Their types hold the sample and the shard's rows so far."""
        batches = self._sampled.pop((os.getpid(), number), None) or self._reader.read([number])
        scans = self._infers and not (self.inferred and self.inferred.are_final)
        groups = _groups(batches, SAMPLE_BYTES if scans and self.is_stream else 0, progress)
        # Where there are too few shards to keep the cores busy, their batches are parsed at once.
        threads = _most_threads() // len(self._reader.shards) if self._infers else 0
        types, has_table = self._first, False
        checks_each_file = self._is_asked and not self._infers  # Even an empty one has its columns.

        def guess(group: list[ShardBatch]) -> tuple[list[ShardBatch], Types | None, list[pa.Table]]:
            """Make the tables, in the hope that no batch up to these changes the types."""
            known = types
            with contextlib.suppress(Exception):  # It comes again, if the types were right.
                if threads > 1 and (not scans or _scanned(group, known) == known):
                    return group, known, [self._table(batch, known) for batch in group]
            return group, None, []

        for group, known, made in workers.ahead(guess, groups, threads):
            if known is not types and scans and (wider := _scanned(group, types)) != types:
                self._check(types, wider, group)
                types = wider
            for at, batch in enumerate(group):
                if count_rows(batch.rows) or checks_each_file or not has_table:
                    has_table = True
                    table = made[at] if known is types else self._table(batch, types)
                    yield TableSlice(table, batch.source, batch.first_row)

    def _table(self, batch: ShardBatch, types: Types) -> pa.Table:
        table = self._reader.table(batch, types)
        if self._infers and self._reader.schema is None:
            return widening.with_hints(table, as_tables.hints_of(types, self._first))
        return table

    def _check(self, before: Types, after: Types, group: list[ShardBatch]) -> None:
        def again() -> Iterator[Columns]:  # The cell that a message names may lie in the sample.
            return itertools.chain((batch.columns for batch in group), self._columns([0]))

        shows_types = self._is_prepared and self._reader.schema is None
        if self.is_stream:
            misfits.check_stream(before, after, again, is_asked=self._is_asked)
        elif misfits.must_reread(before, after, is_prepared=shows_types):
            raise RetypeError(f"{group[0].file} needs other types than the first rows")


def _scanned(batches: Iterable[ShardBatch], known: Types) -> Types:
    return functools.reduce(lambda types, batch: batch.scan(types), batches, known)


def _most_threads() -> int:
    return min(cgroup.usable_cores(), _MOST_THREADS)


def _groups(
    batches: Iterable[ShardBatch], size_bytes: int, progress: Progress
) -> Iterator[list[ShardBatch]]:
    """Take one batch at a time, and more until they have so many bytes."""
    group, room = list[ShardBatch](), size_bytes
    for batch in batches:
        progress()
        group.append(batch)
        if not size_bytes or (room := room - len(batch.rows.data)) <= 0:
            yield group
            group, room = [], size_bytes
    if group:
        yield group
