"""Any files, of which each is one row with its path and its bytes. Only loaders read these."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shuffled.sources import naming
from shuffled.sources.formats import tables
from shuffled.sources.formats.format import MAX_ROW_BYTES, Columns, Format, Split, row_too_long
from shuffled.sources.storage import File


class WholeFiles(Format):
    """This format makes one row of each file."""

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        return [Split(file, 0, 1, file.size_bytes)]

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        file = split.file
        row = {"path": pa.array([os.fsencode(file.below).decode(errors="backslashreplace")])}
        if columns is None or naming.needed(["bytes"], columns):
            if file.size_bytes > MAX_ROW_BYTES:
                raise row_too_long(file)
            with file.open() as stream:
                row["bytes"] = pa.array([stream.read()], pa.binary())
        yield pa.table(row)

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return tables.TableColumns(batch)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        raise NotImplementedError
