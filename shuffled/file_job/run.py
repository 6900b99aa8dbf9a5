"""The file shuffle from end to end: find duplicates, survey, read the maps, write the files."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from shuffled.base.errors import LimitError, SchemaError
from shuffled.file_job import ordering, output, plan, routing, tasks, unique
from shuffled.file_job.backends import Backend, Runtime
from shuffled.file_job.exchange import Exchange
from shuffled.file_job.fragments import BucketSizes
from shuffled.file_job.map_input import MapInput
from shuffled.file_job.plan import JobOptions, Side
from shuffled.file_job.routing import Router, Sorting
from shuffled.protocol.kinds.shuffle import MAX_PARTITIONS
from shuffled.rows import ranges
from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import MismatchError, OutputName, Schema
from shuffled.rows.stored.meta import OutputMeta, joint_schema
from shuffled.sources import workers
from shuffled.sources.formats.format import NotNumbersError
from shuffled.sources.inputs import Inputs

T = TypeVar("T")

MAX_SAMPLED_KEYS = 1 << 17
_USUAL_ROW_BYTES = 32  # This serves to guess how much memory the workers need.


class Reporter(Protocol):
    """The job tells the user of its progress and of surprises through this interface."""

    def progress(self, phase: str) -> contextlib.AbstractContextManager[workers.Progress]: ...
    def note(self, text: str) -> None: ...


class Summary(NamedTuple):
    """The summary says what a finished job has written."""

    rows: dict[str, int]  # This counts the rows that were written to each side.
    duplicates: int
    files: int


def run(
    inputs: Inputs, options: JobOptions, out: str, backend: Backend, console: Reporter
) -> Summary:
    for flag, columns in options.columns.items():
        for column in columns:
            for split in inputs.splits:
                inputs.format.check_column(split, column, flag)
    inputs.format.scratch = backend.scratch
    splits = [backend.locate(split) for split in inputs.splits]
    size_bytes = sum(split.size_bytes for split in splits)
    sides = plan.choose_sides(options, size_bytes)
    if (buckets := sides[-1].buckets.stop) > MAX_PARTITIONS:
        raise LimitError(f"that would be {buckets} files, and the limit is {MAX_PARTITIONS}")
    map_inputs = [MapInput(inputs.format, *each) for each in enumerate(plan.choose_maps(splits))]
    paths = [Path(splits[0].file.name)] if splits[0].file.is_local else []
    needed = ordering.memory_to_permute if options.seed is not None else ordering.memory_to_sort
    bucket_bytes = ordering.STEP_BYTES if options.by else size_bytes // buckets
    names: list[str] = []
    with (
        output.publishing(out, names, backend.scratch) as target,
        backend.open(
            paths + target.shared_paths, needed(bucket_bytes // _USUAL_ROW_BYTES, bucket_bytes)
        ) as runtime,
    ):
        job = _FileJob(options, map_inputs, size_bytes, runtime, console)
        duplicates = job.find_duplicates() if options.unique else 0
        router = job.survey(sides)
        exchange = runtime.new_exchange(len(map_inputs), buckets)
        sizes, schema, stored = job.read(router, exchange)
        is_guess = options.partitions is None and any(split.is_guess for split in splits)
        files = _file_names(sides, sizes, inputs.format.suffix, is_guess and not options.by)
        names += [name for of_bucket in files for name in of_bucket]
        writer = tasks.BucketWriter(
            inputs.format,
            exchange,
            target,
            schema,
            stored,
            options.seed,
            router.sorting,
            runtime.limits,
        )
        writes = [partial(writer.write, b, sizes.of(b), files[b]) for b in range(buckets)]
        list(job.results("write", writes))
    rows = {s.name: int(sizes.rows[s.buckets.start : s.buckets.stop].sum()) for s in sides}
    return Summary(rows, duplicates, sum(map(len, files)))


@dataclasses.dataclass
class _FileJob:
    """This runs the passes over the input, and carries what one has learnt to the next."""

    options: JobOptions
    map_inputs: list[MapInput]
    size_bytes: int
    runtime: Runtime
    console: Reporter
    expected_rows: int | None = None  # An earlier pass over the input has counted them.

    def results(self, phase: str, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        with self.console.progress(phase) as progress:
            yield from workers.results(self.runtime.executor, calls, progress)

    def find_duplicates(self) -> int:
        """Find and count the duplicates, which all later passes then leave out."""
        maps, buckets = len(self.map_inputs), plan.choose_partitions(self.size_bytes)
        columns, keys = self.options.unique, self.runtime.new_exchange(maps, buckets)
        sizes, seen = BucketSizes(buckets), set[str]()
        sought = self._doubtful_columns()
        calls = [
            partial(unique.send_keys, s, columns, sought, keys, buckets) for s in self.map_inputs
        ]
        for more, of_map in self.results("read keys", calls):
            sizes.add(more)
            seen |= of_map
        if sizes.rows.any():
            self._check_seen({*columns, *sought} - seen)
        duplicates = self.runtime.new_exchange(buckets, maps)
        comparisons = [
            partial(
                unique.send_duplicates, keys, b, sizes.of(b), duplicates, maps, self.runtime.limits
            )
            for b in range(buckets)
        ]
        count, nulls = map(sum, zip(*self.results("compare keys", comparisons), strict=True))
        if nulls:
            self.console.note(
                f"{nulls:,} of the {count:,} rows that --unique drops had a null or missing "
                f"{' or '.join(map(repr, columns))}: nulls count as equal to each other"
            )
        keys.release()
        self.map_inputs = [
            dataclasses.replace(each, duplicates=duplicates) for each in self.map_inputs
        ]
        self.expected_rows = int(sizes.rows.sum()) - count
        return count

    def _doubtful_columns(self) -> list[str]:
        """List the columns that later passes need and the first rows lack, as typos would."""
        first = self.map_inputs[0]
        if (known := first.format.first_columns(first.splits[0].file)) is None:
            return []
        return sorted(self._routing_columns - {*known, *self.options.unique})

    @property
    def _routing_columns(self) -> set[str]:
        options = self.options
        split_by = options.split_by if len(options.shares) > 1 else ()
        return {*options.by, *(column.name for column in options.sort), *split_by}

    def survey(self, sides: list[Side]) -> Router:
        """Make the router. `--sort` needs a sample of the keys, and `--split` a count of rows."""
        options, sorting = self.options, Sorting(self.options.sort)
        if not (options.sort or (len(sides) > 1 and not options.split_by)):
            return Router(options, sides, sorting, [], np.zeros(1, np.int64))
        wanted = min(ordering.SAMPLES_PER_RANGE * sides[-1].buckets.stop, MAX_SAMPLED_KEYS)
        shares = [sum(split.size_bytes for split in each.splits) for each in self.map_inputs]
        counts = [1 + wanted * share // max(self.size_bytes, 1) for share in shares]
        while True:
            pairs = zip(self.map_inputs, counts, strict=True)
            calls = [
                partial(routing.survey, map_input, sorting, count) for map_input, count in pairs
            ]
            try:
                surveys = list(self.results("survey", calls))
                break
            except NotNumbersError as error:
                column, notation, warning = error.args
                sorting = Sorting(sorting.columns, {**sorting.notations, column: notation})
                if warning:
                    self.console.note(warning)
        if any(survey.rows for survey in surveys):
            self._check_seen(set(sorting.names).difference(*(each.seen for each in surveys)))
        for name in dict.fromkeys(sorting.names):
            clues = {k: cell for each in surveys[::-1] for k, cell in each.clues[name].items()}
            how = sorting.notation(name)
            if how is not None and (
                warning := self.map_inputs[0].format.ambiguity_warning(name, how, clues)
            ):
                self.console.note(warning)
        sample = [entry for survey in surveys for entry in survey.sample]
        bounds = [ordering.bounds(sample, len(side.buckets)) for side in sides]
        rows_before = ranges.offsets_of(np.array([survey.rows for survey in surveys]))
        self.expected_rows = int(rows_before[-1])
        return Router(options, sides, sorting, bounds, rows_before)

    def read(
        self, router: Router, exchange: Exchange
    ) -> tuple[BucketSizes, bytes, dict[bytes, bytes]]:
        """Route all rows. Return the buckets' sizes, their packed schema, and each tag's schema."""
        sizes, seen, stored = BucketSizes(router.buckets), set[str](), dict[bytes, bytes]()
        files: dict[tuple[bytes, bool], str] = {}  # This names the first file with each schema.
        first: list[tuple[bytes, bool]] = []
        calls = [
            partial(tasks.read_map, map_input, router, exchange) for map_input in self.map_inputs
        ]
        for result in self.results("read", calls):
            sizes.add(result.sizes)
            seen |= result.seen
            stored |= result.stored
            for name, packed, has_rows in result.schemas:
                if (key := (packed, has_rows)) not in files:
                    files[key] = name
                    first = first or ([key] if has_rows else [])
                    # A mismatch should end the job early.
                    _joint({each: files[each] for each in [*first, key]})
        if sizes.rows.any():
            self._check_seen(self._routing_columns - seen)
        if self.expected_rows not in (None, sizes.rows.sum()):
            raise ValueError("an input has changed while it was read")
        if (schema := _joint(files)) is None:
            raise ValueError(f"{self.map_inputs[0].splits[0].file} has no columns")
        return sizes, schema.pack(), stored

    def _check_seen(self, unseen: set[str]) -> None:
        first = self.map_inputs[0]
        for flag, columns in self.options.columns.items():
            if absent := unseen.intersection(columns):
                raise ValueError(first.format.absence(min(absent), flag, first.splits[0].file))


def _joint(files: dict[tuple[bytes, bool], str]) -> Schema | None:
    names = list(files.values())
    metas = [OutputMeta(unpack_schema(packed), [packed] * has_rows) for packed, has_rows in files]

    def name_of(place: str | OutputName) -> object:
        return names[place.number] if isinstance(place, OutputName) else place

    try:
        return joint_schema(enumerate(metas), "file")
    except MismatchError as error:
        raise SchemaError(error.difference(name_of)) from None


def _file_names(
    sides: list[Side], sizes: BucketSizes, suffix: str, may_cut: bool
) -> list[list[str]]:
    """Name each bucket's files. It gets several if compression has hidden how large it is."""
    counts = [
        math.ceil(size / plan.LARGE_PARTITION_BYTES)
        if may_cut and size > 1.25 * plan.LARGE_PARTITION_BYTES
        else 1
        for size in sizes.bytes.tolist()
    ]
    names = []
    for side in sides:
        firsts = np.cumsum([0, *counts[side.buckets.start : side.buckets.stop]]).tolist()
        digits, folder = max(5, len(str(firsts[-1] - 1))), f"{side.name}/" if side.name else ""
        for first, count in zip(
            firsts, counts[side.buckets.start : side.buckets.stop], strict=False
        ):
            names.append([f"{folder}part-{first + n:0{digits}}{suffix}" for n in range(count)])
    return names
