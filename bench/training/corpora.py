"""Parquet files of made-up text, which are sorted by label, on this machine or on an S3 server."""

import contextlib
import functools
import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tools import s3_server

ROW_BYTES = 500
GROUP_ROWS = 1 << 13


class Shape(NamedTuple):
    """A row's label is the number of its file. Further `copies` repeat the files."""

    files: int
    file_rows: int
    copies: int = 1

    @property
    def rows(self):
        return self.files * self.file_rows * self.copies

    def __str__(self):
        return f"{self.files * self.copies:,} files of {self.file_rows:,} rows"


def _write(folder, files, rows):
    rng = np.random.default_rng(0)
    letters = (rng.integers(97, 123, size, np.uint8) for size in rng.integers(2, 10, 20_000))
    words = pa.array([each.tobytes().decode() + " " for each in letters])
    offsets = pa.py_buffer(np.arange(rows + 1, dtype=np.int32) * ROW_BYTES)
    for number in range(files):
        drawn = (len(words) ** rng.random(rows * ROW_BYTES // 3)).astype(np.int32)  # Zipf's law
        text = pa.StringArray.from_buffers(rows, offsets, words.take(drawn).buffers()[2])
        text.validate()
        table = pa.table({"id": np.arange(number * rows, (number + 1) * rows), "text": text})
        pq.write_table(table, folder / f"{number:05}.parquet", row_group_size=GROUP_ROWS)


class Corpora:
    """Each is written, and the server started, when a case first needs it."""

    def __init__(self, stack: contextlib.ExitStack, scratch: Path):
        self._stack, self._scratch, self._uploaded = stack, scratch, set()

    @functools.cached_property
    def _server(self):
        (folder := self._scratch / "server").mkdir()
        return self._stack.enter_context(s3_server.running(folder))

    def _local(self, shape):
        if not (folder := self._scratch / "-".join(map(str, shape))).exists():
            folder.mkdir()
            if shape.copies == 1:
                _write(folder, shape.files, shape.file_rows)
                return folder
            for path, copy in itertools.product(
                self._paths(shape._replace(copies=1)), range(shape.copies)
            ):
                (folder / f"{copy}-{path.name}").hardlink_to(path)
        return folder

    def _paths(self, shape):
        return sorted(self._local(shape).glob("*.parquet"))

    def size_bytes(self, shape):
        return sum(path.stat().st_size for path in self._paths(shape))

    def folder(self, shape, on_s3):
        """A path or a URL."""
        if not on_s3:
            return str(self._local(shape))
        url, paths = f"s3://bucket/{self._local(shape).name}", self._paths(shape)
        if shape not in self._uploaded:
            self._server.put(
                list(map(str, paths)), [f"{url}/{p.name}" for p in paths], batch_size=8
            )
            self._uploaded.add(shape)
        return url
