"""NumPy's .npy files: the rows are the slices along the first axis."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shuffled.cli.files.formats import BATCH_BYTES, Format, Split, reading
from shuffled.rows.ranges import bytes_of

_ROWS = "array"


def _load(path: Path) -> NDArray[Any]:
    with reading(path, "an .npy file without Python objects", ValueError, EOFError):
        array: np.memmap[Any, Any] = np.lib.format.open_memmap(path, mode="r")
    if array.offset + array.nbytes < path.stat().st_size:
        raise ValueError(f"{path} goes on after its first array: save each to a file of its own")
    return array


def _rows_in(array: NDArray[Any], size_bytes: int) -> int:
    return max(1, size_bytes * len(array) // max(array.nbytes, 1))


class Npy(Format):
    name = "npy"

    @property
    def key_columns(self) -> list[str]:
        return [f"field {name}" for name in self.by]

    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        if (array := _load(path)).ndim == 0:
            raise ValueError(f"{path} holds a single value, not rows")
        fields = list(array.dtype.names or ())
        for name in self.by:
            if name not in fields:
                raise ValueError(f"{path} has no field {name!r} for --by; its fields are {fields}")
        for start in range(0, max(len(array), 1), step := _rows_in(array, size_bytes)):
            yield Split(path, start, start + step, array[start : start + step].nbytes)

    def read(self, split: Split) -> Iterator[dict[str, NDArray[Any]]]:
        array = _load(split.path)[split.start : split.stop]
        for start in range(0, max(len(array), 1), step := _rows_in(array, BATCH_BYTES)):
            rows = array[start : start + step]
            pairs = zip(self.key_columns, self.by, strict=True)
            yield {_ROWS: rows, **{column: rows[name] for column, name in pairs}}

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        arrays = (batch[_ROWS] for batch in batches)
        first = next(arrays)
        # NumPy picks the header's version, and the data starts where the header ends.
        shape = (rows, *first.shape[1:])
        offset = np.lib.format.open_memmap(path, "w+", first.dtype, shape).offset
        with path.open("r+b") as file:  # unlike a mapping, this reports a full disk
            file.seek(offset)
            for array in itertools.chain([first], arrays):
                file.write(bytes_of(array).data)
