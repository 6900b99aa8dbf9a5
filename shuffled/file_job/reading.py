"""The input of a job: its format, its splits, and the types of the columns that it uses."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from shuffled.base.units import MIB
from shuffled.file_job.backend import Backend
from shuffled.file_job.exchange import MemoryBudget
from shuffled.file_job.plan import JobOptions
from shuffled.sources import downloads, naming, storage, workers
from shuffled.sources.cells import inference
from shuffled.sources.cells.inference import Seen, Types
from shuffled.sources.formats import doubtful_keys, untyped
from shuffled.sources.formats.format import Columns, Format, Split, count_rows
from shuffled.sources.inputs import Inputs
from shuffled.sources.storage import File

SPLIT_BYTES = 32 * MIB  # the order of a seeded shuffle depends on this
_LOCAL_TASKS = 64  # So many tasks look at local files, however many those are.


class JobTypes(NamedTuple):
    """These are the types of the keys, and of the columns that are converted, as far as known."""

    keys: Types
    columns: Types

    def join(self, other: Self) -> Self:
        return type(self)(*map(inference.join, self, other))

    def misread_keys(self, final: Self) -> bool:
        """Tell whether keys that were read with these types differ from the final ones."""
        pairs = ((seen.as_key, final.keys[name].as_key) for name, seen in self.keys.items())
        return any(
            not old.reads_like(new) or (old.is_number and old.needs_decimals != new.needs_decimals)
            for old, new in pairs
        )


@dataclass(frozen=True)
class JobInput:
    """This is what a job reads. Its splits are in order, and each file has at least one."""

    format: Format
    splits: list[Split]
    options: JobOptions

    def batches(self) -> Iterator[Columns]:
        """Read the input from its start in this thread, and leave out batches without rows."""
        for split in self.splits:
            for batch in filter(count_rows, self.format.read(split)):
                yield self.format.columns(batch, split.file)

    def sample(self) -> JobTypes:
        """Return the types of the keys in the first rows, with which every map begins."""
        names = self.options.keys if self.format.infers else ()
        first = next(self.batches(), None) if names else None
        return JobTypes(first.scan({}, names, as_keys=True) if first else {}, {})

    def refuse_ambiguity(self, types: JobTypes) -> None:
        """The types must be those of all rows."""
        compared = [*self.options.unique, *(column.name for column in self.options.sort)]
        keys = {n: seen if n in compared else seen.as_written for n, seen in types.keys.items()}
        untyped.refuse_ambiguity(keys, self.batches, is_asked=True, as_keys=True)
        untyped.refuse_ambiguity(types.columns, self.batches, is_asked=bool(self.options.columns))

    def refuse_doubtful_keys(self, types: JobTypes) -> None:
        for column in self.options.sort:
            doubtful_keys.check_order(
                column.name, types.keys.get(column.name, Seen()), self.batches
            )
        for name in self.options.split_by:
            doubtful_keys.check_sides(name, types.keys.get(name, Seen()), self.batches)

    def find_columns(self) -> None:
        """Read on until each column that a flag names has come, and refuse one that never does."""
        named = {**self.options.named_columns, "--type": [*self.format.context.options.types]}
        hive_keys, batches = dict(self.splits[0].file.keys), self.batches()
        flags = {name: flag for flag, names in named.items() for name in names}
        absent = [name for name in flags if not naming.matches(hive_keys, name)]
        while absent and (batch := next(batches, None)):
            found = batch.scan({}, absent)
            absent = [name for name in absent if name not in found]
        if absent and (first := next(self.batches(), None)):
            message = self.format.absence(absent[0], self.splits[0].file, [*first.scan({}, None)])
            raise ValueError(f"for {flags[absent[0]]}, {message}")


def _cut(format: Format, files: list[File], memory: MemoryBudget) -> list[Split]:
    """Cut files into splits. While there is room, small files are read only once, and kept."""
    splits: list[Split] = []
    for file in files:
        workers.check()
        is_worth_a_request = not file.is_local and format.context.needed is None
        is_small = file.size_bytes <= SPLIT_BYTES // (1 if is_worth_a_request else 32)
        is_kept = is_small and memory.take(file.size_bytes)
        for split in format.splits(downloads.whole(file) if is_kept else file, SPLIT_BYTES):
            has_room = not split.batches or memory.take(split.size_bytes)
            splits.append(split if has_room else replace(split, batches=None))
    return splits


def open_input(
    inputs: Inputs, options: JobOptions, backend: Backend, *, converts: bool
) -> JobInput:
    """Check each file as far as is quick, and cut it into splits."""
    needed = [*dict.fromkeys([*options.columns, *options.keys])] if options.columns else None
    facts = {"is_sorted": bool(options.sort), "first_file": inputs.files[0].name}
    own = format = inputs.new_format(
        needed=needed, scratch=backend.scratch, copies=not converts, **facts
    )
    if converts and not format.takes_keys:
        from shuffled.sources.formats.as_tables import AsTables

        format = AsTables(format)
    if not format.takes_keys and (keys := [name for name, _ in inputs.files[0].keys]):
        raise ValueError(
            f"the folders of {inputs.files[0]} stand for the columns {keys}, which a "
            f"{inputs.format_name} file cannot take: convert the rows with --to parquet, or drop "
            "those columns with --no-hive"
        )
    is_local = all(file.is_local for file in inputs.files)
    with workers.pool(backend.workers if is_local else storage.REQUESTS_AT_ONCE) as pool:
        splits = _cut(format, inputs.files[:1], backend.memory)
        files, step = inputs.files[1:], 1 + is_local * len(inputs.files) // _LOCAL_TASKS
        some = (files[start : start + step] for start in range(0, len(files), step))
        cuts = [functools.partial(_cut, format, each, backend.memory) for each in some]
        splits += list(itertools.chain.from_iterable(workers.results(pool, cuts)))
    format.agree(splits)
    for flag, columns in options.named_columns.items():
        try:
            for column, split in itertools.product(columns, splits):
                format.check_column(split, column)
            for column in columns:
                format.check_in_rows(splits, column)
        except ValueError as error:
            raise ValueError(f"for {flag}, {error}") from None
    if own.has_late_columns:
        JobInput(own, splits, options).find_columns()
    return JobInput(format, splits, options)
