"""A loader's pass over its sources: plan groups of steps, fetch them ahead, and hand them on."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shuffled.base.tasks import abandon, in_thread, together
from shuffled.loader.batching import NO_ROWS_ADVICE, Batching, Selection
from shuffled.loader.cursor import Cursor, Place
from shuffled.loader.schedule import Schedule
from shuffled.loader.step_rows import Group, Part, Shape, Stretch, joint_schema
from shuffled.loader.tracks import Source, Track, Window
from shuffled.rows.ranges import Ints
from shuffled.rows.schemas.schema import Schema
from shuffled.transfer.prefetch import READ_AHEAD_BYTES, READ_STEP_BYTES, READ_STEP_ROWS

_GROWTH = 4  # from one group to the next, until they have their full size


@dataclass(frozen=True)
class Supply:
    """A dataset, a stream or a mixture, as loaders see it."""

    label: str
    sources: list[Source]
    weights: list[float] | None = None  # of a mixture
    source_column: str | None = None

    def new_cursor(self, seed: int | None) -> Cursor:
        return Cursor([each.identity for each in self.sources], seed, self.weights is not None)

    def shape(self, columns: list[str] | None, batching: Batching) -> Shape:
        return Shape(columns, batching.tail == "pad", self.source_column)


class Arrivals(NamedTuple):
    """What was made of some steps' batches, and the place after each."""

    items: list[Any]
    places: list[Place]
    are_last: bool


class _Started(NamedTuple):
    task: asyncio.Task[list[Any]]
    size_bytes: int
    places: list[Place]
    ends: list[int]  # on each track


class Feed:
    def __init__(
        self,
        supply: Supply,
        batching: Batching,
        start: Place,
        columns: list[str] | None,
        decode: Callable[[Group], list[Any]] = Group.batches,
        *,
        repeats: bool = False,
    ) -> None:
        """`decode` runs off the event loop. With `repeats`, one epoch follows another."""
        self._label = supply.label
        self._batching = batching
        self._shape = supply.shape(columns, batching)
        self._decode = decode
        self._has_epochs = supply.weights is None
        self._repeats = repeats or not self._has_epochs
        self._tracks = {
            number: Track(source, batching.seed, at, stops=self._has_epochs, goes_on=self._repeats)
            for number, (source, at) in enumerate(zip(supply.sources, start.positions, strict=True))
            if supply.weights is None or supply.weights[number]
        }
        names = [source.identity.name for source in supply.sources]
        self._schedule = Schedule(names, supply.weights or [1])
        self._place = start  # after the steps that are planned
        self._total = start.total  # the next position to plan
        self._before = self._schedule.counts(np.array([start.total]))
        self._schema: Schema | None = None  # that holds the rows of all sources of a mixture
        self._most_steps = 1
        self._is_first = True
        self._started = deque[_Started]()

    async def arrivals(self) -> AsyncGenerator[Arrivals]:
        """The last may be empty. Windows are given up as the consumer comes past them."""
        try:
            while True:
                if not self._started:
                    await self._wait_for_a_step()
                    self._start_groups()
                if not self._started:
                    yield Arrivals([], [], True)
                    return
                items = await self._attend(self._started[0].task)
                _, _, places, ends = self._started.popleft()
                self._start_groups()
                if are_last := not (self._started or self._repeats) and self._has_ended:
                    self._close()
                yield Arrivals(items, places, are_last)
                for track, end in zip(self._tracks.values(), ends, strict=True):
                    track.leave(end)
                self._start_groups()
        finally:
            self._close()  # without an await, since the collector may be closing this generator

    def _close(self) -> None:
        abandon(each.task for each in self._started)
        for track in self._tracks.values():
            track.close()

    def _attend(self, step: Awaitable[Any]) -> Awaitable[Any]:
        for track in self._tracks.values():
            step = track.dataset.attend(step) if track.dataset else step
        return step

    # Planning.

    def _used(self, steps: int) -> Ints:
        """For each source, the rows of its track before the next step, and after each of these."""
        totals = self._total + self._batching.step_rows * np.arange(steps + 1)
        return self._schedule.counts(totals) - self._before

    @property
    def _margin(self) -> int:
        """The rows that must be known beyond a step, to tell whether it ends its epoch."""
        return self._batching.step_rows if self._has_epochs and self._batching.tail == "drop" else 1

    @property
    def _has_ended(self) -> bool:
        if not (self._has_epochs and (track := self._tracks[0]).has_ended):
            return False
        return self._batching.steps_in(track.end - self._total) <= 0

    async def _wait_for_a_step(self) -> None:
        for track in self._tracks.values():
            track.extend(0)
        while True:
            for number, track in self._tracks.items():
                await track.reach(self._used(1)[number, 1] + self._margin)
            if not (self._has_ended and self._end_epoch()):
                break
        if not self._has_epochs and self._schema is None:
            tracks = self._tracks.values()
            self._schema = joint_schema(
                [(t.source.identity, t.spans[0].window.schema) for t in tracks]
            )

    def _end_epoch(self) -> bool:
        """Returns whether another follows."""
        track = self._tracks[0]
        if track.epoch_rows is not None:
            self._batching.check_has_a_step(track.epoch_rows, track.source.identity.kind)
        if self._repeats and track.epoch_rows == 0:
            raise ValueError(f"{self._label} has no rows: {NO_ROWS_ADVICE}")
        if self._repeats:
            self._total = track.end
            track.begin_next_epoch()
        return self._repeats

    def _start_groups(self) -> None:
        while not self._has_ended or (self._repeats and self._end_epoch()):
            steps = self._count_ready_steps()
            ahead_bytes = sum(each.size_bytes for each in self._started) + READ_STEP_BYTES
            if not steps or ahead_bytes > READ_AHEAD_BYTES:
                return
            self._start_group(steps)
        self._tracks[0].extend(0)

    def _count_ready_steps(self) -> int:
        """A group ends with the step that leaves a stream's window, which can then be freed."""
        steps, used = self._most_steps, self._used(self._most_steps)
        for number, track in self._tracks.items():
            track.extend(used[number, -1] + self._margin)
            if track.has_ended:
                steps = min(steps, self._batching.steps_in(track.end - self._total))
            else:
                steps = min(steps, int((used[number, 1:] <= track.end - self._margin).sum()))
            if steps > 0 and track.is_stream:
                steps = min(
                    steps, int(used[number].searchsorted(track.span_at(used[number, 0]).end))
                )
        return max(steps, 0)

    def _start_group(self, steps: int) -> None:
        batching, used, first = self._batching, self._used(steps), self._total
        ending = self._tracks[0] if self._has_epochs and self._tracks[0].has_ended else None
        selection = batching.select(first, steps, ending.end if ending else None)
        if ending and selection.padding:
            last, repeats = ending.spans[-1], selection.positions[-selection.padding :]
            repeats[:] = last.first + (repeats - last.end) % (last.end - last.first)
        task = asyncio.create_task(self._fetch(self._parts(selection.positions, used), selection))
        fitting = self._fitting_steps(used[:, 0])
        places, ends = self._places(used), [used[number, -1] for number in self._tracks]
        self._total += steps * batching.step_rows
        if ending and self._has_ended:
            places[-1], ends = Place((ending.next_epoch,)), [ending.end]
        # The first group has the whole budget, so that nothing delays it.
        size_bytes = (
            READ_AHEAD_BYTES if self._is_first else READ_STEP_BYTES * max(steps / fitting, 1)
        )
        self._started.append(_Started(task, int(size_bytes), places, ends))
        self._place, self._is_first = places[-1], False
        self._most_steps = max(1, min(self._most_steps * _GROWTH, int(fitting)))

    def _fitting_steps(self, starts: Ints) -> float:
        """How many steps fill a group, by the size of the rows that are being read."""
        size, seed, _, world_size, _ = self._batching
        rows = float(READ_STEP_ROWS)
        for number, track in self._tracks.items():
            span = track.span_at(starts[number])
            start = starts[number] - span.first if seed is None else None
            rows = min(
                rows, span.window.shards.rows_in(READ_STEP_BYTES * world_size, start) / world_size
            )
        return max(rows, 1) / size

    def _places(self, used: Ints) -> list[Place]:
        steps = used.shape[1] - 1
        columns = [[position] * steps for position in self._place.positions]
        for number, track in self._tracks.items():
            idle = int(used[number, 1:].searchsorted(used[number, 0], "right"))
            columns[number][idle:] = track.positions(used[number, 1 + idle :])
        step_rows = 0 if self._has_epochs else self._batching.step_rows
        totals = (self._place.total + step * step_rows for step in range(1, steps + 1))
        return list(map(Place, zip(*columns, strict=True), totals))

    def _parts(self, positions: Ints, used: Ints) -> dict[Window, Part]:
        parts: dict[Window, Part] = {}
        for number, places, counts in self._schedule.locate(positions):
            track, rows = self._tracks[number], counts - self._before[number]
            # A rank without a row still needs the columns.
            nothing = [] if len(positions) else [(track.span_at(used[number, 0]), slice(0))]
            for span, some in nothing or track.split(rows):
                window, identity = span.window, track.source.identity
                part = Part(number, identity, window.schema, window.name_row, [])
                stretch = Stretch(span.order, span.start, rows[some] - span.first, places[some])
                parts.setdefault(window, part).stretches.append(stretch)
        return parts

    # Fetching.

    async def _fetch(self, parts: dict[Window, Part], selection: Selection) -> list[Any]:
        rows = await together(window.gather(part) for window, part in parts.items())

        def decode() -> list[Any]:
            schemas = [(part.identity, part.schema) for part in parts.values()]
            schema = joint_schema([(schemas[0][0], self._schema or schemas[0][1]), *schemas])
            self._shape.check(schema, self._label)
            return self._decode(Group(list(parts.values()), rows, schema, self._shape, selection))

        return await in_thread(decode)
