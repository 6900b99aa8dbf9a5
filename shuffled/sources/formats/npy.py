"""NumPy's .npy files: the rows are the slices along the first axis."""

import dataclasses
import io
import itertools
import math
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shuffled.base.errors import ContentError
from shuffled.base.units import MIB
from shuffled.rows.ranges import bytes_of
from shuffled.sources import naming
from shuffled.sources.cells.inference import Types
from shuffled.sources.formats import streams
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    BATCH_ROWS,
    MAX_ROW_BYTES,
    WHOLE_FILE,
    Columns,
    Format,
    Numbered,
    Split,
    Values,
    no_column,
    numbered,
    reading,
    row_too_long,
)
from shuffled.sources.storage import File

MAX_HEADER_BYTES = 1 * MIB

_ROWS = "array"
_NOUN = "an .npy file without Python objects"


class _Header(NamedTuple):
    """The header of an .npy file describes its array, and says where the data begins."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


def _read_header(stream: Any) -> _Header:
    """Read the header of any version.

    NumPy has a public reader only for versions 1 and 2. Version 3 is version 2 in UTF-8.
    """
    major, _ = np.lib.format.read_magic(stream)
    size_bytes = int.from_bytes(stream.read(2 if major == 1 else 4), "little")
    if not 1 <= major <= 3 or size_bytes > MAX_HEADER_BYTES:
        raise ValueError(f"its header has version {major} and {size_bytes} bytes")
    text = stream.read(size_bytes).decode("utf-8" if major == 3 else "latin-1")
    data = text.encode("ascii", "backslashreplace")
    as_version_2 = io.BytesIO(len(data).to_bytes(4, "little") + data)
    shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(as_version_2, len(data))
    if dtype.hasobject or dtype.shape or min(shape, default=0) < 0:
        raise ValueError(f"it has the type {dtype} and the shape {shape}")
    return _Header(shape, is_fortran, dtype, stream.tell())


class Npy(Format):
    """This format reads and writes .npy files, whose rows lie along the first axis."""

    codecs = ("none",)

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        errors = ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError
        with streams.explaining(file), file.open() as stream, reading(file, _NOUN, *errors):
            header = _read_header(stream)
            end = header.offset + math.prod(header.shape) * header.dtype.itemsize
            if end > file.size_bytes:
                raise ValueError(f"it has {file.size_bytes} of its {end} bytes")
        if end < file.size_bytes:
            raise ValueError(
                f"{file} goes on after its first array: save each to a file of its own"
            )
        if not header.shape:
            raise ValueError(f"{file} holds a single value, not rows")
        if (row_bytes := header.row_bytes) > MAX_ROW_BYTES:
            raise row_too_long(f"each row of {file}")
        count = header.shape[0]
        step = max(1, size_bytes * count // max(count * row_bytes, 1))
        bounds = [*range(0, max(count, 1), step), count]
        return [
            Split(file, start, stop, (stop - start) * row_bytes, header)
            for start, stop in itertools.pairwise(bounds)
        ]

    def check_column(self, split: Split, column: str) -> None:
        if naming.find(fields := split.details.dtype.names or ["value"], column) is None:
            raise no_column(split.file, column, fields)

    def read(
        self, split: Split, columns: Sequence[str] | None = None
    ) -> Iterator[dict[str, NDArray[Any]]]:
        header = split.details
        step = min(max(1, BATCH_BYTES // max(header.row_bytes, 1)), BATCH_ROWS)
        with split.file.open(1) as stream, reading(split.file, _NOUN, EOFError):
            for start in range(split.start, max(split.stop, 1), step):
                yield {_ROWS: _read_rows(stream, header, start, min(step, split.stop - start))}

    def can_enter(self, file: File) -> bool:
        return True

    def read_range(self, file: File, start: int, stop: int) -> Iterator[Numbered]:
        return numbered(self.read(split := self._split_of(file, start, stop)), split.start)

    def ranges_read(self, file: File, start: int, stop: int) -> list[tuple[int, int]] | None:
        if stop - start == file.size_bytes:
            return [(start, stop)]
        header = (split := self._split_of(file, start, stop)).details
        start, stop = (header.offset + row * header.row_bytes for row in (split.start, split.stop))
        return None if header.is_fortran else [(0, header.offset), (start, stop)]

    def _split_of(self, file: File, start: int, stop: int) -> Split:
        """Return the rows that belong to a range of a file's bytes."""
        [split] = self.splits(file, WHOLE_FILE)
        start, stop = (split.stop * at // file.size_bytes for at in (start, stop))
        return dataclasses.replace(split, start=start, stop=stop)

    def columns(self, batch: Any, file: File | None = None) -> Columns:
        return _ArrayColumns(batch[_ROWS])

    def select(self, batch: Any, columns: Sequence[str]) -> Any:
        if not (names := (rows := batch[_ROWS]).dtype.names):
            return batch
        kept = [naming.find(names, column) for column in columns]
        return {_ROWS: rows[kept].astype([(name, rows.dtype[name]) for name in kept])}

    def write(
        self, path: Path, batches: Iterable[Any], rows: int, *, has_header: bool = True
    ) -> None:
        arrays = (batch[_ROWS] for batch in batches)
        first = next(arrays)
        # NumPy picks the header's version, and the data starts where the header ends.
        shape = (rows, *first.shape[1:])
        offset = np.lib.format.open_memmap(path, "w+", first.dtype, shape).offset
        with path.open("r+b") as file:  # unlike a mapping, this reports a full disk
            file.seek(offset)
            for array in itertools.chain([first], arrays):
                file.write(bytes_of(array).data)


class _ArrayColumns(Columns):
    """These are the fields of a structured array, or else the one column `value`."""

    def __init__(self, rows: NDArray[Any]) -> None:
        self._fields = {name: rows[name] for name in rows.dtype.names or ()} or {"value": rows}

    def key(self, name: str, types: Types) -> Values:
        return self._fields[naming.find(self._fields, name) or name]

    def table(self, wanted: Sequence[str] | None, types: Types) -> Any:
        """Each further axis becomes a level of fixed-size lists."""
        import pyarrow as pa

        from shuffled.rows.conversion.arrow_tables import flat_array
        from shuffled.sources.formats import tables

        columns = {}
        for name, values in self._fields.items():
            try:
                columns[name] = flat_array(values)
            except pa.ArrowNotImplementedError:
                raise ContentError(
                    f"column {name!r} has NumPy's type {values.dtype}, which no table can hold"
                ) from None
            for size in reversed(values.shape[1:]):
                columns[name] = pa.FixedSizeListArray.from_arrays(columns[name], size)
        return tables.selected(pa.table(columns), wanted)


def _read_rows(stream: Any, header: _Header, start: int, count: int) -> NDArray[Any]:
    shape, item_bytes = (count, *header.shape[1:]), header.dtype.itemsize
    rows = np.empty(shape[::-1] if header.is_fortran else shape, header.dtype)
    if rows.nbytes:
        # In Fortran's order, each element of the rows is one range of the file.
        is_strided = header.is_fortran and count < header.shape[0]
        byte_ranges = bytes_of(rows).reshape(-1, count * item_bytes if is_strided else rows.nbytes)
        first = header.offset + start * (item_bytes if is_strided else header.row_bytes)
        for number, byte_range in enumerate(byte_ranges):
            stream.seek(first + number * header.shape[0] * item_bytes)
            if stream.readinto(byte_range.data) < len(byte_range):
                raise EOFError("it has become shorter")
    return rows.T if header.is_fortran else rows
