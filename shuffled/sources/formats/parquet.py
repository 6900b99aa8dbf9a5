"""Parquet files. A split is some row groups."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from shuffled.base.units import KIB, MIB
from shuffled.rows.conversion import arrow_lanes, arrow_types
from shuffled.rows.kernels import mix
from shuffled.sources.formats import parquet_footer, tables
from shuffled.sources.formats.format import BATCH_BYTES, BATCH_ROWS, Split, reading
from shuffled.sources.formats.parquet_footer import Annotations
from shuffled.sources.storage import File

_SAMPLE_ROWS = 256  # The size of a row is measured on this many.
_SAMPLE_BYTES = 64 * MIB  # One batch of those rows has at most this size.
_SAMPLE_VALUES = 4096  # This many values decide whether a column gets a dictionary.
# The writer has other names for these codecs, and none for Hadoop's LZ4, which Spark writes.
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "UNKNOWN": "LZ4", "LZ4_HADOOP": "LZ4"}
# pyarrow 18 can crash on a column that is little larger than its buffer, so it reads columns whole.
_CAN_BUFFER = not pa.__version__.startswith("18.")


@dataclass(frozen=True)
class _ParquetFacts:
    """This is what `splits` has learnt about one Parquet file."""

    table: tables.TableFacts
    int96: str  # INT96 times are read in this unit.
    codecs: Counter[str]  # This counts the bytes that each codec holds.
    annotations: Annotations


@contextlib.contextmanager
def open_file(file: File, int96: str) -> Iterator[pq.ParquetFile]:
    buffer_bytes = 16 * KIB if file.is_local else 4 * MIB  # a larger page is not copied twice
    with (
        reading(file, "Parquet", pa.ArrowException, OSError),
        tables.source(file) as source,
        pq.ParquetFile(
            source,
            buffer_size=buffer_bytes if _CAN_BUFFER else 0,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96,
        ) as parquet,
    ):
        yield parquet


class Parquet(tables.Tables):
    """This format reads and writes Parquet, and keeps the input's codec and logical types."""

    _codec = "SNAPPY"
    _annotations: Annotations

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        with open_file(file, "us") as parquet:
            metadata = parquet.metadata
            table = self._facts(file, parquet.schema_arrow, metadata.num_rows > 0)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            codecs = Counter[str]()
            for group in (group for group in groups if group.num_rows):
                for column in map(group.column, range(group.num_columns)):
                    codec = _CODECS.get(column.compression, column.compression)
                    codecs[codec] += column.total_uncompressed_size
            int96 = "ns" if needs_nanoseconds(file, parquet) else "us"
            row_bytes = _row_bytes(parquet) if groups else 0
            sizes = [group.num_rows * row_bytes for group in groups]
        with file.open() as stream, reading(file, "Parquet", ValueError):
            annotations = parquet_footer.annotations(stream)
        return tables.grouped(
            file, sizes, size_bytes, _ParquetFacts(table, int96, codecs, annotations)
        )

    def agree(self, splits: Sequence[Split]) -> list[str]:
        files: dict[File, _ParquetFacts] = {split.file: split.details for split in splits}
        notes = self._agree_on_columns([(file, facts.table) for file, facts in files.items()])
        codecs = sum((facts.codecs for facts in files.values()), Counter[str]())
        self._codec = max(codecs, key=lambda c: (c != "NONE", codecs[c]), default="SNAPPY")
        voters = [pair for pair in files.items() if pair[1].table.has_rows] or [*files.items()][:1]
        self._annotations = parquet_footer.common([(f, facts.annotations) for f, facts in voters])
        return notes

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Any]:
        with open_file(split.file, split.details.int96) as parquet:
            schema, metadata = parquet.schema_arrow, parquet.metadata
            before = sum(metadata.row_group(group).num_rows for group in range(split.start))
            if columns is not None:  # One column is always read, to count the rows.
                columns = [name for name in schema.names if name in columns] or schema.names[:1]
            batches = read_groups(parquet, range(split.start, split.stop), columns)
            yield from self._completed(split.file, schema, batches, before)

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        rest = iter(batches)
        first = next(rest)
        leaves = list(zip(_leaf_paths(first.schema), _leaves(first), strict=True))
        without_order = parquet_footer.without_order(self._annotations)
        with (
            tables.sink(path) as sink,
            pq.ParquetWriter(
                sink,
                first.schema,
                compression=self._codec,
                use_dictionary=[path for path, (_, values) in leaves if _repeats(values)],
                write_statistics=[path for path, (name, _) in leaves if name not in without_order],
            ) as writer,
        ):
            del leaves
            for table in itertools.chain([first], rest):
                writer.write_table(table)
        parquet_footer.annotate(path, self._annotations)


def _encoded_row_bytes(parquet: pq.ParquetFile, group: int) -> int:
    metadata = parquet.metadata.row_group(group)
    return int(max(1, metadata.total_byte_size // max(metadata.num_rows, 1)))


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    columns = (getattr(column, "indices", column) for column in batch.columns)
    return sum(_size_bytes(column) for column in columns)


def _size_bytes(array: pa.Array) -> int:
    try:
        return int(array.nbytes)
    except pa.ArrowTypeError:  # Before release 24, pyarrow cannot measure views.
        return int(array.get_total_buffer_size())


def _row_bytes(parquet: pq.ParquetFile) -> int:
    """Measure the size of a row, since encoded sizes say little about memory.

    Seeded orders depend on the result.
    """
    encoded = _encoded_row_bytes(parquet, 0)
    step = _SAMPLE_ROWS
    while step > 1 and step * encoded > _SAMPLE_BYTES:
        step //= 2
    rows = size_bytes = 0
    sample = parquet.iter_batches(step, range(parquet.num_row_groups), use_threads=False)
    for batch in itertools.islice(sample, _SAMPLE_ROWS // step):
        rows, size_bytes = rows + batch.num_rows, size_bytes + _decoded_bytes(batch)
    return max(size_bytes // rows, encoded) if rows else 1


def read_groups(
    parquet: pq.ParquetFile, groups: range, columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """Read row groups in bounded batches. Each batch shows how many rows the next may have."""
    is_flat = all(pa.types.is_primitive(kind) for kind in parquet.schema_arrow.types)
    rows = BATCH_BYTES // (8 * max(len(parquet.schema), 1)) if is_flat else _SAMPLE_ROWS
    for group in groups:
        most = min(BATCH_ROWS, BATCH_BYTES // _encoded_row_bytes(parquet, group))
        for batch in parquet.iter_batches(max(1, min(rows, most)), [group], columns, False):
            rows = BATCH_BYTES * batch.num_rows // max(_decoded_bytes(batch), 1)
            parquet.reader.set_batch_size(max(1, min(rows, most)))
            yield batch


def _times(column: pa.Array) -> Iterator[NDArray[np.int64]]:
    for array in map(arrow_lanes.plain, _flattened(column)):
        if pa.types.is_timestamp(array.type):
            yield array.drop_null().view(pa.int64()).to_numpy()


def needs_nanoseconds(file: File, coarse: pq.ParquetFile) -> bool:
    """Return whether a file's INT96 times must be read as nanoseconds.

    No unit fits all such times of Spark and Hive, and pyarrow would wrap or round them.
    """
    if not (columns := [each.path for each in coarse.schema if each.physical_type == "INT96"]):
        return False
    finer, wider = set(), set()
    with open_file(file, "ns") as fine:
        batches = [each.iter_batches(columns=columns) for each in (coarse, fine)]
        for pair in zip(*batches, strict=True):
            for name, *both in zip(pair[0].schema.names, *(b.columns for b in pair), strict=True):
                for micros, nanos in zip(*map(_times, both), strict=True):
                    if (micros * 1000 != nanos).any():  # both sides wrap alike
                        finer.add(name)
                    if (abs(micros) >= 2**63 // 1000).any():
                        wider.add(name)
    if finer and wider:
        raise ValueError(
            f"{file} has INT96 times with nanoseconds in column {min(finer)!r}, and others outside "
            f"the years 1678 to 2261 in column {min(wider)!r}: no Arrow type holds both, so round "
            "them to microseconds first"
        )
    return bool(finer)


def _flattened(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the values of each Parquet column that an array makes."""
    if pa.types.is_dictionary(array.type):
        yield array
        return
    array = arrow_lanes.plain(array)
    if pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _flattened(child)
    elif arrow_types.is_list(array.type):
        yield from _flattened(array.flatten())
    else:
        yield array


def _leaves(table: pa.Table) -> Iterator[tuple[str, pa.Array]]:
    for name, column in zip(table.column_names, table.columns, strict=True):
        array = column.chunk(0) if column.num_chunks else pa.nulls(0, column.type)
        yield from ((name, leaf) for leaf in _flattened(array))


def _leaf_paths(schema: pa.Schema) -> list[str]:
    pq.ParquetWriter(sink := pa.BufferOutputStream(), schema).close()
    return [column.path for column in pq.ParquetFile(sink.getvalue()).schema]


def _repeats(values: pa.Array) -> bool:
    """Return whether a dictionary would pay.

    One that does not takes as long as all the rest of the writing.
    """
    if pa.types.is_dictionary(values.type) or len(values) - values.null_count < 2:
        return True
    values = values.drop_null() if values.null_count else values
    draws = mix(np.arange(_SAMPLE_VALUES, dtype=np.uint64)) % np.uint64(len(values))
    words = arrow_lanes.words_of(values.take(sorted(set(draws.tolist()))))
    if words is None:
        return True
    # The distinct values that the sample would have, if each value came so often in the column.
    times = 2 if arrow_types.is_bytes(values.type) else 4
    expected = len(values) / times * (1 - math.pow(1 - len(words) / len(values), times))
    return len(set(words.tolist())) <= expected
