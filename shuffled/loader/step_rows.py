"""Joins the rows that a plan takes from its windows, and cuts them into batches."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shuffled.base.errors import SchemaError
from shuffled.base.tasks import in_thread
from shuffled.base.units import MIB
from shuffled.loader.batching import PAD_COLUMN
from shuffled.loader.checkpoints import Identity
from shuffled.loader.order import Picks
from shuffled.loader.sources import Window
from shuffled.rows.hashing.keys import Words
from shuffled.rows.kernels import GAMMA, kernels, mix
from shuffled.rows.lanes import Rows
from shuffled.rows.ranges import Ints, allocate_rows, offsets_of
from shuffled.rows.schemas.schema import Batch, MismatchError, Schema, check_columns, pack, select


@dataclass(slots=True)
class WindowRequest:
    """This `RowRequest` asks a window or a `Bundle` for all the rows that a plan picks from it."""

    picks: Picks
    chosen: list[int]  # These are the numbers of its picks.
    schema: Schema | None  # The rows of a bundle come with the schema of their batches.
    slots: Ints  # They rise, and count from the plan's slot `origin`.
    origin: int = 0
    is_light: bool = False

    @classmethod
    def of(cls, picks: Picks, chosen: list[int], schema: Schema | None) -> "WindowRequest":
        if len(chosen) == 1:
            return cls(picks, chosen, schema, picks.slots[chosen[0]])
        slots = np.concatenate([picks.slots[number] for number in chosen])
        return cls(picks, chosen, schema, slots if schema is not None else np.sort(slots))

    @property
    def first_slot(self) -> int:
        return int(self.slots[0]) if len(self.slots) else 0

    def part(self, start: int, stop: int, first_slot: int) -> "WindowRequest":
        """Return the request for some of these rows, whose slots then count from `first_slot`."""
        return replace(self, slots=self.slots[start:stop] - first_slot, origin=first_slot)

    def numbers(self) -> Ints:
        parts = [self.picks[number].rows() for number in self.chosen]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def decode(self, rows: Rows) -> Rows:
        return rows


class _LightRequest(NamedTuple):
    """This `RowRequest` asks for rows whose numbers are already worked out."""

    rows: Ints
    is_light: bool = True

    def numbers(self) -> Ints:
        return self.rows

    def decode(self, rows: Rows) -> Rows:
        return rows


class Bundle:
    """A bundle reads several windows as one, when a plan takes only a few rows from each of many.

    They share the hand-overs to a thread, and leave no object behind for any one of them.
    """

    def __init__(self, windows: list[Window], counts: list[int], schema: Callable[[], Schema]):
        self._windows, self._counts, self._schema = windows, counts, schema

    async def gather(self, request: WindowRequest) -> Rows:
        numbers, parts = await in_thread(request.numbers), []
        for window, count in zip(self._windows, self._counts, strict=True):
            parts.append(await window.gather(_LightRequest(numbers[:count])))
            numbers = numbers[count:]
            await asyncio.sleep(0)  # A read from shared memory never lets other tasks run.
        if sum(lane.size for part in parts for lane in part.lanes) < MIB:
            return self._join(request, parts)
        return await in_thread(self._join, request, parts)

    def _join(self, request: WindowRequest, parts: list[Rows]) -> Rows:
        stored, pairs = self._schema().stored, zip(parts, self._windows, strict=True)
        rows = Rows.concat([stored.adopt(part, window.schema.stored) for part, window in pairs])
        slots = np.concatenate([request.picks.slots[number] for number in request.chosen])
        return rows.take(np.argsort(slots))


def _interleave(parts: list[Rows], requests: list[WindowRequest]) -> Rows:
    """Copy the rows of each request into its slots."""
    if len(parts) == 1:
        return parts[0]
    layout, count = parts[0].layout, sum(part.count for part in parts)
    starts = [part.positions(slice(None)) for part in parts]
    items = np.empty((layout.levels, count), np.int64)  # Each row has so many at each level.
    for level in range(1, layout.levels):
        for request, firsts in zip(requests, starts, strict=True):
            items[level, request.slots] = np.diff(firsts[level])
    lanes = []
    for number, lane in enumerate(layout.lanes):
        width = max(part.lanes[number].shape[1] for part in parts)
        to = offsets_of(items[lane.level]) if lane.level else np.array([count])
        lanes.append(allocate_rows(to.item(-1), width))
        flat = lanes[-1].reshape(-1)
        if lane.mask:
            flat[:] = 0
        for part, request, firsts in zip(parts, requests, starts, strict=True):
            if not (data := part.lanes[number]).size:  # A mask without nulls may be left out.
                continue
            if lane.level:
                at, places = firsts[lane.level] * width, to[request.slots] * width
                kernels.copy_ranges(flat, places, data.reshape(-1), at[:-1], np.diff(at))
            else:
                kernels.scatter(lanes[-1], data, request.slots)
    return Rows(layout, count, lanes)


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
    first, joint = next(others := iter(schemas))
    seen = set()  # Thousands of sources tend to have only a few different schemas.
    for identity, schema in others:
        if schema is joint or (packed := schema.pack()) in seen:
            continue
        seen.add(packed)
        try:
            joint = joint.merge(schema)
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
    fetched, and `schema` holds them all. There is an identity for each source, and one of
    `name_rows` for each pick of the plan.
    """

    def __init__(
        self,
        bounds: list[int],
        padding: int,
        requests: list[WindowRequest],
        rows: list[Rows],
        schema: Schema,
        columns: BatchColumns,
        identities: list[Identity],
        name_rows: list[Callable[[int], str]],
    ) -> None:
        self.bounds = bounds
        self._identities, self._name_rows = identities, name_rows
        self._picks, origin = requests[0].picks, requests[0].origin
        self._span = slice(origin, origin + bounds[-1])
        self._schema = schema
        self._selected = columns.selected
        parts = [
            part if request.schema is None else schema.stored.adopt(part, request.schema.stored)
            for part, request in zip(rows, requests, strict=True)
        ]
        self._rows = _interleave(parts, requests)
        count = self._rows.count
        self._added: dict[str, Any] = {}
        if columns.marks_padding:
            self._added[PAD_COLUMN] = np.arange(count) >= count - padding
        if columns.source_column is not None:
            owners = self._picks.by_slot[0][self._span]
            self._added[columns.source_column] = np.array(self._picks.sources, np.int64)[owners]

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
        owners, positions = (each[self._span] for each in self._picks.by_slot)
        salts = np.zeros(len(self._picks), np.uint64)
        for number in np.flatnonzero(np.bincount(owners)).tolist():
            name = self._identities[self._picks.sources[number]].name
            start = self._picks.windows[number].start
            salts[number] = xxhash.xxh3_64_intdigest(pack([seed, name, start.epoch, start.window]))
        return mix(positions.view(np.uint64) * GAMMA + salts[owners])

    @property
    def name_row(self) -> Callable[[int], str]:
        """A function that names the row in a slot for a message. It does not keep the rows."""
        return functools.partial(_name_row, self._picks, self._name_rows, self._span.start)


def _name_row(picks: Picks, name_rows: list[Callable[[int], str]], origin: int, slot: int) -> str:
    pick = picks[number := picks.by_slot[0].item(origin + slot)]
    return name_rows[number](pick.rows()[pick.slots == origin + slot].item())
