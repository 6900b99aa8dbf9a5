"""The rows of one map, as each pass over the input sees them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shuffled.file_job import columns, fragments
from shuffled.file_job.exchange import Exchange
from shuffled.file_job.reading import JobTypes
from shuffled.rows.hashing.keys import Words
from shuffled.rows.lanes import Lane, RowLayout
from shuffled.rows.ranges import Bytes, Ints
from shuffled.sources import naming, workers
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats.format import Columns, Format, Split, Values, count_rows
from shuffled.sources.storage import File

# A position is a map's number above the number of a row in that map.
ROW_BITS = 44
POSITIONS = RowLayout((Lane(0, 8),))


@dataclass(frozen=True)
class InputBatch:
    """This is a batch as its format has read it, with its position and the rows to keep."""

    file: File
    data: Any
    columns: Columns
    types: Types  # Its keys are read with these.
    count: int
    position: int  # This is the position of its first row.
    kept: Ints | None  # These rows are not duplicates. None means all of them.
    kept_before: int  # Its map has kept this many rows before it.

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
    splits: list[Split]
    key_names: Sequence[str]  # Their types are inferred, unless an earlier pass has settled them.
    types: JobTypes
    duplicates: Exchange | None = None  # It has a bucket of positions for each map.

    def __post_init__(self) -> None:
        self.used = [self.types]  # Its keys were read with each of these, and the last holds all.

    def batches(self, columns: Sequence[str] | None = None) -> Iterator[InputBatch]:
        """Yield the map's batches. Some have no rows, and they may lack all but `columns`."""
        dropped = self._dropped()
        done = kept_before = 0
        for split in self.splits:
            for data in self.format.read(split, columns):
                workers.check()
                count, found = count_rows(data), self.format.columns(data, split.file)
                if count and self.key_names:
                    self._widen(found.scan(self.types.keys, self.key_names, as_keys=True))
                bits = np.unpackbits(dropped[done // 8 : (done + count) // 8 + 1])[done % 8 :]
                kept = None
                if bits[:count].any():
                    kept = np.flatnonzero(np.append(bits, np.zeros(count, np.uint8))[:count] == 0)
                place = self.map_id << ROW_BITS | done, kept, kept_before
                yield (batch := InputBatch(split.file, data, found, self.types.keys, count, *place))
                done, kept_before = done + count, kept_before + batch.kept_count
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
