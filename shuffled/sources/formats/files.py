"""Any files, of which each is one row with its path and its bytes. Only loaders read these."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from shuffled.sources import contents, naming
from shuffled.sources.formats import tables
from shuffled.sources.formats.format import MAX_ROW_BYTES, Columns, Format, Split, row_too_long
from shuffled.sources.storage import File

_FIELDS = pa.schema({"path": pa.string(), "bytes": pa.binary()})


def _content(file: File) -> bytes:
    if file.is_local:
        return b"".join(contents.blocks(file.name, 0, file.size_bytes))
    with file.open() as stream:
        return stream.read()


class WholeFiles(Format):
    """This format makes one row of each file."""

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        return [Split(file, 0, 1, file.size_bytes)]

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        file = split.file
        path = os.fsencode(file.below).decode(errors="backslashreplace")
        row = [pa.array([path], _FIELDS[0].type)]
        if columns is None or naming.needed(["bytes"], columns):
            if file.size_bytes > MAX_ROW_BYTES:
                raise row_too_long(file)
            row.append(pa.array([_content(file)], _FIELDS[1].type))
        yield pa.Table.from_arrays(row, schema=_FIELDS if len(row) > 1 else _FIELDS.remove(1))

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return tables.TableColumns(batch)

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        raise NotImplementedError
