"""The file shuffle from end to end: find duplicates, survey, read the maps, write the files."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from shuffled.base.errors import LimitError, SchemaError
from shuffled.file_job import (
    ordering,
    output,
    pipes,
    plan,
    reading,
    routing,
    tasks,
    unique,
    writing,
)
from shuffled.file_job.backend import Backend, Runtime
from shuffled.file_job.exchange import Exchange
from shuffled.file_job.fragments import BucketSizes
from shuffled.file_job.map_input import MapInput
from shuffled.file_job.plan import JobOptions, SeededSplit, Side
from shuffled.file_job.reading import JobInput, JobTypes, open_input
from shuffled.file_job.routing import Router, Sorting
from shuffled.file_job.writing import FileWriter
from shuffled.protocol.kinds.shuffle import MAX_PARTITIONS
from shuffled.rows import ranges
from shuffled.rows.schemas.batches import unpack_schema
from shuffled.rows.schemas.schema import MismatchError, OutputName, Schema
from shuffled.rows.stored.meta import OutputMeta, joint_schema
from shuffled.sources import workers
from shuffled.sources.cells import inference
from shuffled.sources.cells.inference import Types
from shuffled.sources.inputs import Inputs

T = TypeVar("T")

MAX_SAMPLED_KEYS = 1 << 17
_USUAL_ROW_BYTES = 32  # This serves to guess how much memory the workers need.


class Reporter(Protocol):
    """The job tells the user of its progress through this interface."""

    def progress(self, phase: str) -> contextlib.AbstractContextManager[workers.Progress]: ...


class Summary(NamedTuple):
    """The summary says what a finished job has written."""

    rows: dict[str, int]  # This counts the rows that were written to each side.
    duplicates: int
    files: int


def run(
    inputs: Inputs, options: JobOptions, out: str, backend: Backend, console: Reporter
) -> Summary:
    name = writing.target_name(inputs.format_name, out, options.to)
    converts = name != inputs.format_name
    is_unknown = inputs.files[0].label and inputs.context.is_guessed
    if converts and is_unknown and inputs.format_name == "text":
        raise ValueError("say what standard input is with --format: csv, tsv, jsonl or text")
    found = open_input(inputs, options, backend, converts=converts)
    writer = writing.new_writer(inputs, found.format, name, options, out)
    splits = [backend.locate(split) for split in found.splits]
    size_bytes = sum(split.size_bytes for split in splits)
    sides = plan.choose_sides(options, size_bytes)
    if (buckets := sides[-1].buckets.stop) > MAX_PARTITIONS:
        raise LimitError(f"that would be {buckets} files, and the limit is {MAX_PARTITIONS}")
    paths = [Path(splits[0].file.name)] if splits[0].file.is_local else []
    needed = ordering.memory_to_permute if options.seed is not None else ordering.memory_to_sort
    bucket_bytes = ordering.STEP_BYTES if options.by and not options.sort else size_bytes // buckets
    maps = plan.choose_maps(splits, reading.SPLIT_BYTES // 8)
    names: list[str] = []
    is_piped = out == writing.PIPE
    with (
        pipes.publishing(backend.scratch)
        if is_piped
        else output.publishing(out, names, backend.scratch) as target,
        backend.open(
            paths + target.shared_paths, needed(bucket_bytes // _USUAL_ROW_BYTES, bucket_bytes)
        ) as runtime,
    ):
        job = _FileJob(found, maps, size_bytes, runtime, console)
        duplicates = job.find_duplicates() if options.unique else 0
        router = job.survey(sides)
        exchange, sizes, schema, stored = job.read(router, writer)
        is_guess = options.partitions is None and any(split.is_guess for split in splits)
        files = _file_names(sides, sizes, writer.suffix, is_guess and not options.by)
        names += [name for of_bucket in files for name in of_bucket]
        buckets_writer = tasks.BucketWriter(
            dataclasses.replace(writer, types=job.types.columns),
            *(exchange, target, schema, stored, options.seed, router.sorting, job.types.keys),
            runtime.limits,
        )
        writes = [partial(buckets_writer.write, b, sizes.of(b), files[b]) for b in range(buckets)]
        for _, written in zip(job.results("write", writes), files, strict=True):
            target.send(written)
    rows = {s.name: int(sizes.rows[s.buckets.start : s.buckets.stop].sum()) for s in sides}
    return Summary(rows, duplicates, sum(map(len, files)))


def _with_types(task: Callable[[MapInput], T], map_input: MapInput) -> tuple[T, list[JobTypes]]:
    """Run a task on a map, and also return the types with which it has read its keys."""
    try:
        return task(copy := dataclasses.replace(map_input)), copy.used  # Dask may run a task twice.
    except (SchemaError, LimitError, ValueError):
        if len(map_input.splits) > 1:  # Only batches that are not joined know their own file.
            task(dataclasses.replace(map_input, joins=False))
        raise


class _FileJob:
    """This runs the passes over the input, and carries what one has learnt to the next.

    The first pass reads keys with the types of the rows so far. It is repeated if later rows have
    changed what those keys mean, as text after numbers does.
    """

    def __init__(
        self,
        found: JobInput,
        maps: list[list[SeededSplit]],
        size_bytes: int,
        runtime: Runtime,
        console: Reporter,
    ) -> None:
        self.types = found.sample()
        self._input = found
        self._options = found.options
        self._maps = maps
        self._size_bytes = size_bytes
        self._runtime = runtime
        self._console = console
        self._unsettled = found.options.keys if found.format.infers else []
        self._duplicates: Exchange | None = None
        self._expected_rows: int | None = None  # An earlier pass over the input has counted them.
        for column in found.options.sort:
            found.format.settle_order(column.name, found.splits)

    def results(self, phase: str, calls: Iterable[Callable[[], T]]) -> Iterator[T]:
        with self._console.progress(phase) as progress:
            yield from workers.results(self._runtime.executor, calls, progress)

    def _pass(
        self, phase: str, task: Callable[[MapInput], T], take_in: Callable[[T], None]
    ) -> bool:
        """Run a task on every map, and tell whether its results are valid."""
        known = self._unsettled, self.types, self._duplicates
        maps = enumerate(self._maps)
        inputs = (MapInput(self._input.format, number, splits, *known) for number, splits in maps)
        used: list[JobTypes] = []
        for result, types in self.results(phase, (partial(_with_types, task, m) for m in inputs)):
            take_in(result)
            used += types
        if not self._unsettled:
            return True
        self.types, self._unsettled = functools.reduce(JobTypes.join, used), []
        self._input.refuse_ambiguity(self.types)
        self._input.refuse_doubtful_keys(self.types)
        return not any(each.misread_keys(self.types) for each in used)

    def find_duplicates(self) -> int:
        """Find and count the duplicates, which all later passes then leave out."""
        maps, buckets = len(self._maps), plan.choose_partitions(self._size_bytes)
        keys, sizes = self._runtime.new_exchange(maps, buckets), BucketSizes(buckets)
        send = partial(unique.send_keys, names=self._options.unique, exchange=keys, buckets=buckets)
        counts: list[int] = []

        def take_in(sent: tuple[BucketSizes, int]) -> None:
            sizes.add(sent[0])
            counts.append(sent[1])

        if not self._pass("read keys", send, take_in):
            keys.release()
            return self.find_duplicates()
        self._duplicates = self._runtime.new_exchange(buckets, maps)
        rest = self._duplicates, maps, self._runtime.limits
        comparisons = [
            partial(unique.send_duplicates, keys, b, sizes.of(b), *rest) for b in range(buckets)
        ]
        count = sum(self.results("compare keys", comparisons))
        keys.release()
        self._expected_rows = sum(counts) - count
        return count

    def survey(self, sides: list[Side]) -> Router:
        """Make the router. `--sort` needs a sample of the keys, and `--split` a count of rows."""
        options, sorting = self._options, Sorting(self._input.format, self._options.sort)
        needs_bounds = bool(options.sort and not options.by)
        if not (needs_bounds or (len(sides) > 1 and not options.split_by)):
            return Router(options, sides, sorting, [], np.zeros(1, np.int64))
        wanted = min(ordering.SAMPLES_PER_RANGE * sides[-1].buckets.stop, MAX_SAMPLED_KEYS)
        keys, all_bytes = wanted * needs_bounds, max(self._size_bytes, 1)
        survey = partial(routing.survey, sorting=sorting, keys=keys, all_bytes=all_bytes)
        surveys: list[routing.MapSurvey] = []
        if not self._pass("survey", survey, surveys.append):
            return self.survey(sides)
        sample = [entry for survey in surveys for entry in survey.sample]
        bounds = [ordering.bounds(sample, len(side.buckets)) for side in sides]
        rows_before = ranges.offsets_of(np.array([survey.rows for survey in surveys]))
        self._expected_rows = int(rows_before[-1])
        return Router(options, sides, sorting, bounds, rows_before)

    def read(
        self, router: Router, writer: FileWriter
    ) -> tuple[Exchange, BucketSizes, bytes, dict[bytes, bytes]]:
        """Route all rows. Also return the buckets' sizes, their packed schema, and each tag's."""
        exchange = self._runtime.new_exchange(len(self._maps), router.buckets)
        sizes, stored, columns = BucketSizes(router.buckets), dict[bytes, bytes](), Types()
        files: dict[tuple[bytes, bool], str] = {}  # This names the first file with each schema.
        first: list[tuple[bytes, bool]] = []

        def take_in(result: tasks.MapResult) -> None:
            sizes.add(result.sizes)
            stored.update(result.stored)
            columns.update(inference.join(columns, result.columns))
            for name, packed, has_rows in result.schemas:
                if (key := (packed, has_rows)) not in files:
                    files[key] = name
                    first.extend([key] if has_rows and not first else [])
                    # A mismatch should end the job early.
                    _joint({each: files[each] for each in [*first, key]})

        task = partial(tasks.read_map, router=router, exchange=exchange, writer=writer)
        if not self._pass("read", task, take_in):
            exchange.release()
            return self.read(router, writer)
        self.types = self.types._replace(columns=writer.settled(columns))
        self._input.refuse_ambiguity(self.types)
        if self._expected_rows not in (None, sizes.rows.sum()):
            raise ValueError("an input has changed while it was read")
        if (schema := _joint(files)) is None:
            raise ValueError(f"{self._input.splits[0].file} has no columns")
        return exchange, sizes, schema.pack(), stored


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
