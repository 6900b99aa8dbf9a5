"""One rank's rows of some steps, which are fetched together from their windows."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shuffled.base.errors import SchemaError
from shuffled.loader.batching import PAD_COLUMN, Selection
from shuffled.loader.cursor import Identity, Position
from shuffled.rows.hashing.keys import Words
from shuffled.rows.hashing.permutation import EpochOrder
from shuffled.rows.kernels import GAMMA, mix
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Ints
from shuffled.rows.schemas.schema import Batch, MismatchError, Schema, check_columns, pack, select


class Stretch(NamedTuple):
    """Rows of one window in one epoch."""

    order: EpochOrder
    start: Position
    positions: Ints  # in `order`
    places: Ints  # in the group


@dataclass
class Part:
    """What a group wants of one window. It is a `RowRequest`."""

    source: int
    identity: Identity
    schema: Schema
    name_row: Callable[[int], str]
    stretches: list[Stretch]

    @functools.cached_property
    def places(self) -> Ints:
        return np.concatenate([stretch.places for stretch in self.stretches])

    def numbers(self) -> Ints:
        return np.concatenate([each.order.rows_at(each.positions) for each in self.stretches])

    def decode(self, rows: Rows) -> Rows:
        return rows


class Shape(NamedTuple):
    """Which columns the batches have."""

    columns: list[str] | None = None  # None for all
    marks_padding: bool = False
    source_column: str | None = None

    def check(self, schema: Schema, label: str) -> None:
        check_columns(self.columns, schema, label)
        names = schema.names if self.columns is None else self.columns
        if self.marks_padding and PAD_COLUMN in names:
            raise ValueError(f"tail='pad' adds a column {PAD_COLUMN!r}, which {label} has")
        if self.source_column in names:
            raise ValueError(f"source_column adds {self.source_column!r}, which {label} has")


def joint_schema(schemas: Sequence[tuple[Identity, Schema]]) -> Schema:
    (first, joint), *others = schemas
    for identity, schema in others:
        try:
            joint = joint if schema is joint else joint.merge(schema)
        except MismatchError as mismatch:
            here, there = (f"{each.kind} {each.name!r}" for each in (first, identity))
            if here == there:
                here, there = f"one window of {here}", "another"
            difference = mismatch.between(here, there).difference()
            raise SchemaError(f"{difference}: give them the same columns and types") from None
    return joint


class Group:
    def __init__(
        self, parts: list[Part], rows: list[Rows], schema: Schema, shape: Shape, of: Selection
    ) -> None:
        self.bounds = of.bounds  # of the batches
        self._parts = parts
        self._schema = schema
        self._columns = shape.columns
        adopted = zip(parts, rows, strict=True)
        self._rows = Rows.concat(
            [schema.stored.adopt(r, part.schema.stored) for part, r in adopted]
        )
        if len(parts) > 1:
            self._rows = self._rows.take(np.argsort(np.concatenate([p.places for p in parts])))
        self._added: dict[str, Any] = {}
        if shape.marks_padding:
            self._added[PAD_COLUMN] = np.arange(self._rows.count) >= self._rows.count - of.padding
        if shape.source_column is not None:
            sources = self._added[shape.source_column] = np.empty(self._rows.count, np.int64)
            for part in parts:
                sources[part.places] = part.source

    def whole(self) -> Batch:
        return self._shaped(self._schema.decode(self._rows), 0, self._rows.count)

    def batches(self) -> list[Batch]:
        batches = self._schema.decode_parts(self._rows, self.bounds)
        if self._columns is None and not self._added:
            return batches
        pairs = zip(batches, itertools.pairwise(self.bounds), strict=True)
        return [self._shaped(batch, *span) for batch, span in pairs]

    def _shaped(self, batch: Batch, start: int, stop: int) -> Batch:
        batch = select(batch, self._columns)
        for name, values in self._added.items():
            batch = self._schema.with_column(batch, name, values[start:stop])
        return batch

    def seeds(self, seed: int | None) -> Words:
        """A random word for each row, which depends only on its place in its source's order."""
        words = np.empty(self._rows.count, np.uint64)
        for part in self._parts:
            for _, start, positions, places in part.stretches:
                salt = xxhash.xxh3_64_intdigest(pack([seed, part.identity.name, *start[:2]]))
                words[places] = positions.view(np.uint64) * GAMMA + np.uint64(salt)
        return mix(words)

    @property
    def name_row(self) -> Callable[[int], str]:
        """A function for messages, which keeps none of the rows' memory."""
        return functools.partial(_name_row, self._parts)


def _name_row(parts: list[Part], place: int) -> str:
    part = next(part for part in parts if place in part.places)
    return part.name_row(part.numbers()[part.places == place].item())
