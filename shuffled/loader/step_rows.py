"""Joins the rows that a plan takes from its windows, and cuts them into batches."""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shuffled.base.errors import SchemaError
from shuffled.loader.batching import PAD_COLUMN
from shuffled.loader.checkpoints import Identity
from shuffled.loader.order import WindowPick
from shuffled.rows.hashing.keys import Words
from shuffled.rows.kernels import GAMMA, mix
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Ints
from shuffled.rows.schemas.schema import Batch, MismatchError, Schema, check_columns, pack, select


@dataclass
class WindowRequest:
    """This `RowRequest` asks one window for all the rows that a plan picks from it."""

    identity: Identity
    schema: Schema
    name_row: Callable[[int], str]
    picks: list[WindowPick]

    @functools.cached_property
    def slots(self) -> Ints:
        slots = [pick.slots for pick in self.picks]
        return slots[0] if len(slots) == 1 else np.concatenate(slots)

    @property
    def first_slot(self) -> int:
        return int(slots[0]) if len(slots := self.picks[0].slots) else 0

    def part(self, start: int, stop: int, first_slot: int) -> "WindowRequest":
        """Return the request for some of these rows, whose slots then count from `first_slot`."""
        picks = []
        for source, window, positions, slots in self.picks:
            if start < len(slots) and stop > 0:
                some = slice(max(start, 0), stop)
                picks.append(WindowPick(source, window, positions[some], slots[some] - first_slot))
            start, stop = start - len(slots), stop - len(slots)
        return WindowRequest(self.identity, self.schema, self.name_row, picks)

    def numbers(self) -> Ints:
        return np.concatenate([pick.rows() for pick in self.picks])

    def decode(self, rows: Rows) -> Rows:
        return rows


class BatchColumns(NamedTuple):
    """This says which of the stored columns the batches have, and which the loader adds."""

    selected: list[str] | None  # None stands for all.
    marks_padding: bool
    source_column: str | None

    def check(self, schema: Schema, label: str) -> None:
        check_columns(self.selected, schema, label)
        names = schema.names if self.selected is None else self.selected
        if self.marks_padding and PAD_COLUMN in names:
            raise ValueError(f"tail='pad' adds a column {PAD_COLUMN!r}, which {label} has")
        if self.source_column in names:
            raise ValueError(f"source_column adds {self.source_column!r}, which {label} has")


def joint_schema(schemas: Iterable[tuple[Identity, Schema]]) -> Schema:
    """Return a schema that holds the rows of all these sources or windows."""
    (first, joint), *others = schemas
    seen = set()  # Thousands of sources tend to have only a few different schemas.
    for identity, schema in others:
        if len(others) > 1:
            if (packed := schema.pack()) in seen:
                continue
            seen.add(packed)
        try:
            joint = joint if schema is joint else joint.merge(schema)
        except MismatchError as mismatch:
            here, there = first.label, identity.label
            if here == there:
                here, there = f"one window of {here}", "another"
            difference = mismatch.between(here, there).difference()
            raise SchemaError(f"{difference}: give them the same columns and types") from None
    return joint


class StepRows:
    """This holds the fetched rows of some steps in their order, and decodes them into batches.

    `bounds` and `padding` are as in a `StepPlan`. `rows` has what each of the `requests` has
    fetched, and `schema` holds them all.
    """

    def __init__(
        self,
        bounds: list[int],
        padding: int,
        requests: list[WindowRequest],
        rows: list[Rows],
        schema: Schema,
        columns: BatchColumns,
    ) -> None:
        self.bounds = bounds
        self._requests = requests
        self._schema = schema
        self._selected = columns.selected
        pairs = zip(rows, requests, strict=True)
        self._rows = Rows.concat([schema.stored.adopt(r, each.schema.stored) for r, each in pairs])
        if len(requests) > 1:
            slots = np.concatenate([request.slots for request in requests])
            (order := np.empty_like(slots))[slots] = np.arange(len(slots))
            self._rows = self._rows.take(order)
        count = self._rows.count
        self._added: dict[str, Any] = {}
        if columns.marks_padding:
            self._added[PAD_COLUMN] = np.arange(count) >= count - padding
        if columns.source_column is not None:
            sources = self._added[columns.source_column] = np.empty(count, np.int64)
            for request in requests:
                sources[request.slots] = request.picks[0].source

    def whole(self) -> Batch:
        """Return the rows of all steps as one batch."""
        return self._with_columns(self._schema.decode(self._rows), 0, self._rows.count)

    def batches(self) -> list[Batch]:
        """Return a batch for each step."""
        batches = self._schema.decode_parts(self._rows, self.bounds)
        if self._selected is None and not self._added:
            return batches
        pairs = zip(batches, itertools.pairwise(self.bounds), strict=True)
        return [self._with_columns(batch, start, stop) for batch, (start, stop) in pairs]

    def _with_columns(self, batch: Batch, start: int, stop: int) -> Batch:
        batch = select(batch, self._selected)
        for name, values in self._added.items():
            batch = self._schema.with_column(batch, name, values[start:stop])
        return batch

    def seeds(self, seed: int | None) -> Words:
        """Return a random word for each row, which depends only on its position in its source."""
        words = np.empty(self._rows.count, np.uint64)
        for request in self._requests:
            for _, window, positions, slots in request.picks:
                key = pack([seed, request.identity.name, window.start.epoch, window.start.window])
                salt = np.uint64(xxhash.xxh3_64_intdigest(key))
                words[slots] = positions.view(np.uint64) * GAMMA + salt
        return mix(words)

    @property
    def name_row(self) -> Callable[[int], str]:
        """A function that names the row in a slot for a message. It does not keep the rows."""
        return functools.partial(_name_row, self._requests)


def _name_row(requests: list[WindowRequest], slot: int) -> str:
    request = next(request for request in requests if slot in request.slots)
    return request.name_row(request.numbers()[request.slots == slot].item())
