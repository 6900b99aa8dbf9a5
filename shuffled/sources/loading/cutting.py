"""Gathers a shard's rows into the tables that `prepare` is given.

A table ends where the values say, never where a library's batch did. So it is the same with any
version of pyarrow, and for local and remote files.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from shuffled.base.errors import SchemaError
from shuffled.base.units import MIB
from shuffled.rows.schemas.arrow import ArrowSchema
from shuffled.rows.schemas.schema import MismatchError

TABLE_BYTES = 4 * MIB  # a table ends with the row that reaches this


class Stretch(NamedTuple):
    """Consecutive rows, and where they are from."""

    table: pa.Table
    source: str
    first_row: int


def cut(stretches: Iterable[Stretch]) -> Iterator[list[Stretch]]:
    waiting, room = list[Stretch](), TABLE_BYTES
    for table, source, first_row in stretches:
        for batch in table.to_batches():
            rows = ArrowSchema(batch.schema).encode(batch) if len(batch) else None
            done = 0
            while rows and done < len(batch):
                stop = rows.reaching((before := rows.weight(done)) + room)
                some = pa.Table.from_batches([batch.slice(done, stop - done)])
                waiting.append(Stretch(some, source, first_row + done))
                room, done = room - (rows.weight(stop) - before), stop
                if room <= 0:
                    yield waiting
                    waiting, room = [], TABLE_BYTES
            first_row += len(batch)
    if waiting:
        yield waiting


def joined(stretches: list[Stretch]) -> pa.Table:
    """Files whose types differ get those that hold the values of all."""
    tables = [stretch.table for stretch in stretches]
    if all(table.schema.equals(tables[0].schema, check_metadata=True) for table in tables):
        return pa.concat_tables(tables).combine_chunks()
    joint = Agreement()
    for stretch in stretches:
        joint.add(stretch)
    assert joint.schema is not None
    return pa.concat_tables(map(joint.schema.cast, tables)).combine_chunks()


def describe(stretches: list[Stretch]) -> str:
    first, last = stretches[0], stretches[-1]
    last_row = last.first_row + len(last.table) - 1
    if first.source == last.source:
        return f"rows {first.first_row} to {last_row} of {first.source}"
    sources = list(dict.fromkeys(stretch.source for stretch in stretches))[1:-1]
    between = f"{len(sources)} files" if len(sources) > 20 else ", ".join(sources)
    through = f", through {between}," if sources else ""
    return f"row {first.first_row} of {first.source}{through} to row {last_row} of {last.source}"


class Agreement:
    """The joint schema of some stretches. An error names the files that differ."""

    def __init__(self) -> None:
        self.schema: ArrowSchema | None = None
        self._first = ""

    def add(self, stretch: Stretch) -> None:
        for batch in filter(len, stretch.table.to_batches()):
            schema, self._first = ArrowSchema.of(batch), self._first or stretch.source
            try:
                self.schema = self.schema.merge(schema) if self.schema else schema
            except MismatchError as mismatch:
                difference = mismatch.between(self._first, stretch.source).difference()
                raise SchemaError(f"{difference}: pass schema or columns") from None
