"""Parquet and Arrow IPC files."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from shuffled.cli.files.formats import BATCH_BYTES, Format, Split, reading

_SAMPLE_ROWS = 256
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}  # where the writer has another name for one


class _Table(Format):
    def __init__(self, suffix: str, by: list[str], root: Path) -> None:
        super().__init__(suffix, by)
        self._root = root

    def _check_columns(self, path: Path, schema: pa.Schema) -> None:
        for name in self.by:
            if name not in schema.names and f"/{name}=" not in path.as_posix():
                raise ValueError(f"{path} has no column {name!r} for --by; it has {schema.names}")
        for folder in path.absolute().parent.relative_to(self._root).parts:
            name, is_pair, _ = folder.partition("=")
            if is_pair and name not in schema.names:
                raise ValueError(
                    f"column {name!r} is only in the folder names of {path}, and would be lost: "
                    "write it into the files, or shuffle each such folder by itself"
                )


def _group(path: Path, sizes: Iterable[int], size_bytes: int) -> Iterator[Split]:
    """Splits of whole row groups or record batches."""
    start = stop = total_bytes = 0
    for stop, size in enumerate(sizes, 1):
        total_bytes += size
        if total_bytes >= size_bytes:
            yield Split(path, start, stop, total_bytes)
            start, total_bytes = stop, 0
    if start < stop or stop == 0:
        yield Split(path, start, stop, total_bytes)


class Parquet(_Table):
    name = "parquet"

    def __init__(self, suffix: str, by: list[str], first: Path, root: Path) -> None:
        super().__init__(suffix, by, root)
        self._compression = "SNAPPY"
        with self._open(first) as file:
            if file.num_row_groups and file.metadata.num_columns:
                codec = file.metadata.row_group(0).column(0).compression
                self._compression = _CODECS.get(codec, codec)

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[pq.ParquetFile]:
        with (
            reading(path, "Parquet", pa.ArrowException, OSError),
            path.open("rb") as source,
            pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            ) as file,
        ):
            yield file

    def _row_bytes(self, file: pq.ParquetFile, groups: list[int]) -> int:
        """Measured, since encoded sizes say little about memory."""
        sample = next(file.iter_batches(_SAMPLE_ROWS, groups, use_threads=False), None)
        if sample is None or sample.num_rows == 0:
            return 1
        decoded = sum(getattr(column, "indices", column).nbytes for column in sample.columns)
        metadata = file.metadata.row_group(groups[0])
        encoded = metadata.total_byte_size // max(metadata.num_rows, 1)
        return int(max(1, decoded // sample.num_rows, encoded))

    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        with self._open(path) as file:
            self._check_columns(path, file.schema_arrow)
            groups = list(range(file.num_row_groups))
            row_bytes = self._row_bytes(file, groups) if groups else 0
            sizes = [file.metadata.row_group(group).num_rows * row_bytes for group in groups]
        return _group(path, sizes, size_bytes)

    def read(self, split: Split) -> Iterator[Any]:
        with self._open(split.path) as file:
            yield pa.Table.from_batches([], file.schema_arrow)
            for group in range(split.start, split.stop):
                rows = max(1, BATCH_BYTES // self._row_bytes(file, [group]))
                yield from file.iter_batches(rows, [group], use_threads=False)

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        tables = iter(batches)
        first = next(tables)
        with (
            path.open("xb") as sink,
            pq.ParquetWriter(sink, first.schema, compression=self._compression) as writer,
        ):
            for table in itertools.chain([first], tables):
                writer.write_table(table)


class ArrowIpc(_Table):
    """The file format, which is also Feather, and the stream format."""

    name = "arrow"

    def __init__(self, suffix: str, by: list[str], first: Path, root: Path) -> None:
        super().__init__(suffix, by, root)
        with self._open(first) as reader:
            self._as_stream = isinstance(reader, pa.RecordBatchReader)

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        with reading(path, "Arrow IPC", pa.ArrowException, OSError), path.open("rb") as source:
            is_file = source.peek(6).startswith(b"ARROW1")
            yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source)

    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        file_bytes = path.stat().st_size
        with self._open(path) as reader:
            self._check_columns(path, reader.schema)
            if isinstance(reader, pa.RecordBatchReader):
                _check_stream_end(path)
                return iter([Split(path, 0, 0, file_bytes)])
            count = reader.num_record_batches
            each = max(reader.get_batch(0).nbytes, file_bytes // count) if count else 0
        return _group(path, [each] * count, size_bytes)

    def read(self, split: Split) -> Iterator[Any]:
        with self._open(split.path) as reader:
            yield pa.Table.from_batches([], reader.schema)
            is_stream = isinstance(reader, pa.RecordBatchReader)
            numbers = range(split.start, split.stop)
            for batch in reader if is_stream else map(reader.get_batch, numbers):
                batch.validate(full=True)  # IPC has no checksum, and its offsets are trusted
                yield batch

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        tables = iter(batches)
        first = next(tables)
        if not self._as_stream and "dictionary<" in str(first.schema.types):
            first = pa.concat_tables([first, *tables]).unify_dictionaries()  # a file has only one
        new_writer = pa.ipc.new_stream if self._as_stream else pa.ipc.new_file
        with path.open("xb") as sink, new_writer(sink, first.schema) as writer:
            for table in itertools.chain([first], tables):
                writer.write_table(table)


def _check_stream_end(path: Path) -> None:
    """A stream that was cut between two batches would read as a shorter one."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 8))
        if file.read() != b"\xff\xff\xff\xff\0\0\0\0":
            raise ValueError(f"{path} is cut short: it lacks the end marker of an Arrow stream")
