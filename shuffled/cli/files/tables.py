"""Parquet and Arrow IPC files."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shuffled.cli.files.formats import BATCH_BYTES, Format, Split, reading
from shuffled.rows.arrow_lanes import plain
from shuffled.rows.pandas_notes import named_range, spell_out_index

_SAMPLE_ROWS = 256
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4"}  # where the writer has another name for one


class _Table(Format):
    def __init__(self, suffix: str, by: list[str], root: Path) -> None:
        super().__init__(suffix, by)
        self._root = root

    def _check_columns(self, path: Path, schema: pa.Schema) -> None:
        schema = spell_out_index(pa.Table.from_batches([], schema), 0).schema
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


def _numbered(schema: pa.Schema, batches: Iterable[Any], first_row: int) -> Iterator[Any]:
    """An empty table for the schema, then the batches; all with pandas' index as a column."""
    for batch in itertools.chain([pa.Table.from_batches([], schema)], batches):
        yield spell_out_index(batch, first_row)
        first_row += batch.num_rows


def _times(arrays: Iterable[pa.Array]) -> Iterator[NDArray[np.int64]]:
    for array in map(plain, arrays):
        if pa.types.is_timestamp(array.type):
            yield array.drop_null().view(pa.int64()).to_numpy()
        elif pa.types.is_struct(array.type):
            yield from _times(array.flatten())
        elif pa.types.is_nested(array.type):
            yield from _times([array.flatten()])


class Parquet(_Table):
    name = "parquet"

    def __init__(self, suffix: str, by: list[str], first: Path, root: Path) -> None:
        super().__init__(suffix, by, root)
        self._compression = "SNAPPY"
        self._in_nanoseconds: set[Path] = set()
        with self._open(first) as file:
            if file.num_row_groups and file.metadata.num_columns:
                codec = file.metadata.row_group(0).column(0).compression
                self._compression = _CODECS.get(codec, codec)

    @contextlib.contextmanager
    def _open(self, path: Path, int96: str | None = None) -> Iterator[pq.ParquetFile]:
        int96 = int96 or ("ns" if path in self._in_nanoseconds else "us")
        with (
            reading(path, "Parquet", pa.ArrowException, OSError),
            path.open("rb") as source,
            pq.ParquetFile(
                source,
                buffer_size=1 << 20,
                pre_buffer=False,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96,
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

    def _needs_nanoseconds(self, path: Path) -> bool:
        """No unit fits all INT96 times of Spark and Hive, and pyarrow would wrap or round."""
        is_finer = is_wider = False
        with self._open(path, "us") as coarse, self._open(path, "ns") as fine:
            columns = [column.path for column in coarse.schema if column.physical_type == "INT96"]
            batches = [
                file.iter_batches(columns=columns) if columns else () for file in (coarse, fine)
            ]
            for pair in zip(*batches, strict=True):
                for micros, nanos in zip(*(_times(b.columns) for b in pair), strict=True):
                    is_finer |= bool((micros * 1000 != nanos).any())  # both sides wrap alike
                    is_wider |= bool((abs(micros) >= 2**63 // 1000).any())
        if is_finer and is_wider:
            raise ValueError(
                f"{path} has INT96 times with nanoseconds, and others outside the years 1678 to "
                "2261: no Arrow type holds both, so round them to microseconds first"
            )
        return is_finer

    def splits(self, path: Path, size_bytes: int) -> Iterator[Split]:
        if self._needs_nanoseconds(path):
            self._in_nanoseconds.add(path)
        with self._open(path) as file:
            self._check_columns(path, file.schema_arrow)
            groups = list(range(file.num_row_groups))
            row_bytes = self._row_bytes(file, groups) if groups else 0
            sizes = [file.metadata.row_group(group).num_rows * row_bytes for group in groups]
        return _group(path, sizes, size_bytes)

    def read(self, split: Split) -> Iterator[Any]:
        with self._open(split.path) as file:
            before = sum(file.metadata.row_group(group).num_rows for group in range(split.start))
            yield from _numbered(file.schema_arrow, self._batches(file, split), before)

    def _batches(self, file: pq.ParquetFile, split: Split) -> Iterator[pa.RecordBatch]:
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
                _check_single_stream(path)
                return iter([Split(path, 0, 0, file_bytes)])
            count = reader.num_record_batches
            each = max(reader.get_batch(0).nbytes, file_bytes // count) if count else 0
        return _group(path, [each] * count, size_bytes)

    def read(self, split: Split) -> Iterator[Any]:
        with self._open(split.path) as reader:
            is_stream = isinstance(reader, pa.RecordBatchReader)
            batches = reader if is_stream else map(reader.get_batch, range(split.start, split.stop))
            earlier = range(split.start if named_range(reader.schema) else 0)
            before = sum(reader.get_batch(number).num_rows for number in earlier)
            for batch in _numbered(reader.schema, batches, before):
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


def _check_single_stream(path: Path) -> None:
    """One that was cut between two batches, or has another behind it, would lose rows."""
    with pa.memory_map(str(path)) as file:
        for _ in pa.ipc.MessageReader.open_stream(file):
            pass
        if file.tell() < file.size():
            raise ValueError(f"{path} goes on after its first Arrow stream: give each its own file")
        if file.read_at(8, file.size() - 8) != b"\xff\xff\xff\xff\0\0\0\0":
            raise ValueError(f"{path} is cut short: it lacks the end marker of an Arrow stream")
