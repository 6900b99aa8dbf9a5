"""The two tasks that move the rows: one reads a map, and the other writes a bucket's file."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash

from shuffled.base.errors import SchemaError
from shuffled.file_job import fragments, ordering
from shuffled.file_job.exchange import Exchange
from shuffled.file_job.fragments import BucketSizes, RoutedRows
from shuffled.file_job.keys import SortKeys
from shuffled.file_job.map_input import InputBatch, MapInput
from shuffled.file_job.output import OutputTarget
from shuffled.file_job.reading import SPLIT_BYTES
from shuffled.file_job.routing import Router, Sorting
from shuffled.file_job.writing import FileWriter
from shuffled.rows.lanes import Rows
from shuffled.rows.schemas.batches import convert, unpack_schema
from shuffled.rows.schemas.schema import MismatchError, Schema
from shuffled.sources import workers
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats.format import MAX_ROW_BYTES, row_too_long
from shuffled.sources.storage import File


class MapResult(NamedTuple):
    """This is what the task that has read a map reports about its rows and their schemas."""

    sizes: BucketSizes
    # Each entry has a file's name, its packed schema, and whether it has rows.
    schemas: list[tuple[str, bytes, bool]]
    stored: dict[bytes, bytes]  # This maps each tag of fragments to their packed schema.
    columns: Types  # If the rows are converted, their columns have these types.


def read_map(
    map_input: MapInput, router: Router, exchange: Exchange, writer: FileWriter
) -> MapResult:
    columns: Types = {}
    schemas: dict[File, tuple[Schema, bool]] = {}
    stored: dict[bytes, bytes] = {}

    def scan(batch: InputBatch) -> None:
        columns.update(batch.columns.scan(columns, writer.columns))

    def routed() -> Iterator[RoutedRows]:
        batches = map_input.batches()
        if writer.uses_tables and map_input.format.infers:
            # A file that cannot be cut would leave the other cores idle.
            is_large = map_input.size_bytes > 2 * SPLIT_BYTES
            batches = workers.alongside(scan, batches, in_parallel=is_large)
        for batch in batches:
            ids, done = router.route(map_input, batch) if batch.kept_count else None, 0
            for schema, rows in _encoded(batch):
                _note(schemas, batch.file, schema, rows.count > 0)
                if ids is not None and rows.count:
                    packed = schema.stored.pack()
                    stored[tag := xxhash.xxh3_64_digest(packed)] = packed
                    yield RoutedRows(rows, ids[done : done + rows.count], tag)
                    done += rows.count

    sizes = BucketSizes(router.buckets)
    exchange.write(map_input.map_id, sizes.counting(fragments.runs(routed(), router.buckets)))
    listed = [(str(file), schema.pack(), has_rows) for file, (schema, has_rows) in schemas.items()]
    return MapResult(sizes, listed, stored, columns)


def _encoded(batch: InputBatch) -> Iterator[tuple[Schema, Rows]]:
    """Encode the rows of a batch that are kept."""
    done = 0
    for schema, typed in convert(batch.data):
        if not batch.count:
            yield schema, Rows.empty(schema.layout)
        for part in schema.slices(typed):
            rows = schema.encode(part)
            if rows.weight() > MAX_ROW_BYTES and _longest(rows) > MAX_ROW_BYTES + 64:
                raise row_too_long(f"a row of {batch.file}")
            start, done = done, done + rows.count
            if batch.kept is not None:
                rows = rows.take(batch.kept[slice(*batch.kept.searchsorted([start, done]))] - start)
            yield schema, rows


def _longest(rows: Rows) -> int:
    items = np.diff(rows.positions(np.arange(rows.count + 1)))
    return int((rows.layout.item_bytes @ items).max())


def _note(
    schemas: dict[File, tuple[Schema, bool]], file: File, new: Schema, has_rows: bool
) -> None:
    old, had_rows = schemas.get(file, (new, False))
    try:
        if has_rows or not had_rows:
            schemas[file] = old.merge(new) if had_rows else new, has_rows
    except MismatchError as error:
        raise SchemaError(error.between(f"some rows of {file}", "others").difference()) from None


@dataclass(frozen=True)
class BucketWriter:
    """This puts a bucket's rows in order and writes its files. All such tasks share one."""

    writer: FileWriter
    exchange: Exchange
    output: OutputTarget
    packed_schema: bytes
    stored: dict[bytes, bytes]
    seed: int | None
    sorting: Sorting
    key_types: Types
    limits: ordering.WorkerLimits

    def write(self, number: int, size: tuple[int, int], names: list[str]) -> None:
        """Write a bucket with so many rows and bytes, in equal parts to the files named."""
        schema = _unpacked(self.packed_schema)
        read = functools.partial(self._read, number, schema.stored)
        pieces = self._arranged(ordering.Bucket(read, schema.layout, *size), number, schema)
        ends = [size[0] * part // len(names) for part in range(len(names) + 1)]
        rest: list[Rows] = []
        for name, (start, stop) in zip(names, itertools.pairwise(ends), strict=True):
            parts = _next_rows(pieces, rest, stop - start)
            if self.writer.target.shows_batches and (self.seed is not None or self.sorting.columns):
                parts = ordering.recut(parts)
            batches = map(schema.decode, parts if stop > start else [Rows.empty(schema.layout)])
            with self.output.file(name) as file:
                has_header = self.output.has_header(name)
                self.writer.write(
                    file.path, file.flushing(batches), stop - start, has_header=has_header
                )
        if rest or any(rows.count for rows in pieces):
            raise AssertionError(f"bucket {number} has more than its {size[0]} rows")

    def _read(self, number: int, stored: Schema, size_bytes: float) -> Iterator[Rows]:
        for tag, group in fragments.groups(self.exchange.read(number), size_bytes):
            source = _unpacked(self.stored[tag])
            yield stored.adopt(fragments.join(group, source.layout), source)

    def _arranged(self, bucket: ordering.Bucket, number: int, schema: Schema) -> Iterator[Rows]:
        def key_of(rows: Rows) -> SortKeys:
            found = self.writer.source.columns(schema.decode(rows))
            return self.sorting.keys([found.key(n, self.key_types) for n in self.sorting.names])

        if self.seed is not None:
            return ordering.permuted(bucket, self.seed, number, self.limits)
        if self.sorting.columns:
            return ordering.in_order(bucket, key_of, self.limits)
        return bucket.read(ordering.STEP_BYTES)


_unpacked = functools.lru_cache(maxsize=64)(unpack_schema)


def _next_rows(pieces: Iterator[Rows], rest: list[Rows], count: int) -> Iterator[Rows]:
    """Yield exactly `count` rows, first from `rest`, which then gets what is left over."""
    while count:
        rows = rest.pop() if rest else next(pieces)
        if rows.count > count:
            rest.append(rows.slice(count, rows.count))
            rows = rows.slice(0, count)
        count -= rows.count
        yield rows
