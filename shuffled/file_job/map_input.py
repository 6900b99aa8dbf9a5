"""The rows of one map, as each pass over the input sees them."""

import collections
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shuffled.file_job import columns, fragments, joining
from shuffled.file_job.exchange import Exchange
from shuffled.file_job.joining import FileBatch
from shuffled.file_job.plan import SeededSplit
from shuffled.file_job.reading import JobTypes
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import Lane, RowLayout
from shuffled.rows.ranges import Bytes, Ints
from shuffled.sources import naming, workers
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats.format import Columns, Format, Values, count_rows
from shuffled.sources.storage import File

# A position is a map's number above the number of a row in that map.
ROW_BITS = 44
POSITIONS = RowLayout((Lane(0, 8),))


@dataclass(frozen=True)
class InputBatch:
    """This is a batch as its format has read it, with its position and the rows to keep."""

    file: File  # It is the first one, if the rows of several were joined.
    data: Any
    columns: Columns
    types: Types  # Its keys are read with these.
    count: int
    position: int  # This is the position of its first row.
    kept: Ints | None  # These rows are not duplicates. None means all of them.
    kept_before: int  # Its map has kept this many rows before it.
    # Its kept rows take their random numbers from these streams, each with a first and a count.
    draws: list[tuple[int, int, int]]

    @property
    def kept_count(self) -> int:
        return self.count if self.kept is None else len(self.kept)

    def of_kept(self, values: Any) -> Any:
        return values if self.kept is None else values[self.kept]

    def keys(self, names: Sequence[str]) -> list[Values]:
        return [self.columns.key(name, self.types) for name in names]

    def words(self, names: Sequence[str], texts: Collection[str]) -> list[Words]:
        """Return the words that kept rows are hashed by. The columns in `texts` have no times."""
        types = {name: seen.as_written for name, seen in self.types.items()}
        found = (
            (self.columns.key(name, types), bool(naming.matches(texts, name))) for name in names
        )
        return [self.of_kept(columns.words(each, is_text=is_text)) for each, is_text in found]


@dataclass
class MapInput:
    """This reads the splits of one map, and marks the duplicates that `--unique` has found.

    It also keeps track of the types in its rows. Each pass gets a copy of its own.
    """

    format: Format
    map_id: int
    splits: list[SeededSplit]
    key_names: Sequence[str]  # Their types are inferred, unless an earlier pass has settled them.
    types: JobTypes
    duplicates: Exchange | None = None  # It has a bucket of positions for each map.
    joins: bool = True  # Small batches of several files are joined.

    def __post_init__(self) -> None:
        self.used = [self.types]  # Its keys were read with each of these, and the last holds all.

    @property
    def size_bytes(self) -> int:
        return sum(each.split.size_bytes for each in self.splits)

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[InputBatch]:
        """Yield the map's batches. Some have no rows, and they may lack all but `columns`."""
        dropped, drawn = self._dropped(), collections.Counter[int]()
        done = kept_before = 0
        read = self._read(columns)
        for parts in joining.groups(read) if self.joins else ([each] for each in read):
            file, data = parts[0].file, joining.joined([part.data for part in parts])
            ends = [0, *itertools.accumulate(part.count for part in parts)]
            count, found = ends[-1], self.format.columns(data, file)
            if count and self.key_names:
                self._widen(found.scan(self.types.keys, self.key_names, as_keys=True))
            bits = np.unpackbits(dropped[done // 8 : (done + count) // 8 + 1])[done % 8 :]
            kept, draws = None, []
            if bits[:count].any():
                kept = np.flatnonzero(np.append(bits, np.zeros(count, np.uint8))[:count] == 0)
                ends = kept.searchsorted(ends).tolist()
            for part, (start, stop) in zip(parts, itertools.pairwise(ends), strict=True):
                draws.append((part.stream, drawn[part.stream], stop - start))
                drawn[part.stream] += stop - start
            place = self.map_id << ROW_BITS | done, kept, kept_before, draws
            yield InputBatch(file, data, found, self.types.keys, count, *place)
            done, kept_before = done + count, kept_before + ends[-1]

    def _read(self, columns: Sequence[str] | None) -> Iterator[FileBatch]:
        """A batch without rows only shows a schema, so it comes only if its split has no other."""
        for split, stream in self.splits:
            empty, has_rows = None, False
            for data in self.format.read(split, columns):
                workers.check()
                if (batch := FileBatch(split.file, stream, data, count_rows(data))).count:
                    has_rows = True
                    yield batch
                else:
                    empty = empty or batch
            if empty and not has_rows:
                yield empty
            split.file.check_unchanged()

    def _widen(self, keys: Types) -> None:
        if keys != self.types.keys:
            self.types = self.types._replace(keys=keys)
            self.used.append(self.types)

    def _dropped(self) -> Bytes:
        """Return a bit for each row up to the last duplicate, which is set for a duplicate."""
        bits = np.zeros(0, np.uint8)
        found = self.duplicates.read(self.map_id) if self.duplicates else ()
        for rows in fragments.rows_of(found, POSITIONS, fragments.MIN_RUN_BYTES):
            numbers = rows.lanes[0].reshape(-1).view(np.int64) & ((1 << ROW_BITS) - 1)
            if (more := int(numbers.max()) // 8 + 1 - len(bits)) > 0:
                bits = np.append(bits, np.zeros(more, np.uint8))
            np.bitwise_or.at(bits, numbers >> 3, (128 >> (numbers & 7)).astype(np.uint8))
        return bits
