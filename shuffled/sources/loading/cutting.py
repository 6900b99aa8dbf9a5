"""Gathers a shard's rows into the tables that `prepare` is given.

A table ends where the values say, never where a library's batch did. So it is the same with any
version of pyarrow, and for local and remote files.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from shuffled.base.errors import SchemaError
from shuffled.base.units import MIB
from shuffled.rows.schemas import widening
from shuffled.rows.schemas.arrow import ArrowSchema
from shuffled.rows.schemas.schema import MismatchError

TABLE_BYTES = 4 * MIB  # a table ends with the row that reaches this


class TableSlice(NamedTuple):
    """This is a table of consecutive rows, with the file and the row that they come from."""

    table: pa.Table
    source: str
    first_row: int


def cut(slices: Iterable[TableSlice]) -> Iterator[list[TableSlice]]:
    waiting, room = list[TableSlice](), TABLE_BYTES
    for alike in _gathered(slices):
        # Many small batches are weighed as one, since to weigh any batch has a price.
        [batch] = pa.concat_tables(each.table for each in alike).combine_chunks().to_batches()
        rows, done, start = ArrowSchema(batch.schema).encode(batch), 0, 0
        stop = rows.reaching(room)
        for table, source, first_row in alike:
            while done < (end := start + len(table)):
                count = min(stop, end) - done
                some = table if count == len(table) else table.slice(done - start, count)
                waiting.append(TableSlice(some, source, first_row + done - start))
                if (done := done + count) == stop and rows.weight(stop) >= room:
                    yield waiting
                    waiting, room = [], rows.weight(stop) + TABLE_BYTES
                    stop = rows.reaching(room)
            start = end
        room -= rows.weight()
    if waiting:
        yield waiting


def _gathered(slices: Iterable[TableSlice]) -> Iterator[list[TableSlice]]:
    """Yield the batches that have rows, either alone or as small neighbours of one schema."""
    alike, fields, room = list[TableSlice](), None, 0
    for table, source, first_row in slices:
        for batch in filter(len, table.to_batches()):
            room -= batch.get_total_buffer_size()
            if alike and (room < 0 or not batch.schema.equals(fields)):
                yield alike
                alike = []
            if not alike:  # Joined dictionaries may have more categories than their codes can tell.
                fields = batch.schema
                can_join = not ArrowSchema(fields).with_dictionaries
                room = TABLE_BYTES * can_join - batch.get_total_buffer_size()
            some = table if len(batch) == len(table) else pa.Table.from_batches([batch])
            alike.append(TableSlice(some, source, first_row))
            first_row += len(batch)
            if room <= 0:
                yield alike
                alike = []
    if alike:
        yield alike


def joined(slices: list[TableSlice]) -> pa.Table:
    """Join slices into one table. If their types differ, it gets types that hold all values."""
    tables = [table_slice.table for table_slice in slices]
    if all(table.schema.equals(tables[0].schema, check_metadata=True) for table in tables):
        return pa.concat_tables(tables).combine_chunks()
    joint = SchemaMerger()
    for table_slice in slices:
        joint.add(table_slice)
    assert joint.schema is not None
    table = pa.concat_tables(map(joint.schema.widen, tables)).combine_chunks()
    return widening.with_hints(table, joint.schema.hints) if joint.schema.hints else table


def describe(slices: list[TableSlice]) -> str:
    first, last = slices[0], slices[-1]
    last_row = last.first_row + len(last.table) - 1
    if first.source == last.source:
        return f"rows {first.first_row} to {last_row} of {first.source}"
    sources = list(dict.fromkeys(table_slice.source for table_slice in slices))[1:-1]
    between = f"{len(sources)} files" if len(sources) > 20 else ", ".join(sources)
    through = f", through {between}," if sources else ""
    return f"row {first.first_row} of {first.source}{through} to row {last_row} of {last.source}"


class SchemaMerger:
    """This finds the joint schema of some slices. An error names the files that differ."""

    def __init__(self) -> None:
        self.schema: ArrowSchema | None = None
        self._first = ""

    def add(self, table_slice: TableSlice) -> None:
        for batch in filter(len, table_slice.table.to_batches()):
            schema, self._first = ArrowSchema.of(batch), self._first or table_slice.source
            try:
                self.schema = self.schema.merge(schema) if self.schema else schema
            except MismatchError as mismatch:
                difference = mismatch.between(self._first, table_slice.source).difference()
                raise SchemaError(f"{difference}: pass schema or columns") from None
