"""Parquet files. A split is some row groups."""

import base64
import contextlib
import functools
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

from shuffled.base.caching import cached
from shuffled.base.units import KIB, MIB
from shuffled.rows.conversion import arrow_lanes, arrow_types, json_text
from shuffled.rows.kernels import mix
from shuffled.rows.ranges import Ints
from shuffled.sources import downloads, naming
from shuffled.sources.formats import parquet_footer, streams, tables
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    BATCH_ROWS,
    Context,
    Numbered,
    Split,
    numbered,
    reading,
)
from shuffled.sources.formats.parquet_footer import Annotations
from shuffled.sources.storage import File

_SAMPLE_ROWS = 256  # The size of a row is measured on this many.
_SAMPLE_BYTES = 64 * MIB  # One batch of those rows has at most this size.
_COLUMN_BYTES = 64 * KIB
# So much of a remote file's row groups is downloaded ahead. Spark's have about 128 MiB.
_GROUPS_AHEAD_BYTES = 160 * MIB
# The writer has other names for these codecs, and none for Hadoop's LZ4, which Spark writes.
_CODECS = {"UNCOMPRESSED": "NONE", "LZ4_RAW": "LZ4", "UNKNOWN": "LZ4", "LZ4_HADOOP": "LZ4"}
# pyarrow 18 can crash on a column that is little larger than its buffer, so it reads columns whole.
_CAN_BUFFER = not pa.__version__.startswith("18.")
# From release 21 on, pyarrow gives Parquet's logical types extension types of its own by default.
_HAS_EXTENSIONS = int(pa.__version__.partition(".")[0]) >= 21


@dataclass(frozen=True)
class _ParquetFacts:
    """This is what `splits` has learnt about one Parquet file."""

    table: tables.TableFacts
    int96: str  # INT96 times are read in this unit.
    codecs: dict[str, int]  # This estimates the bytes that each codec holds.
    annotations: Annotations


def _hides_json(parquet: pq.ParquetFile) -> bool:
    """Tell whether pyarrow would put its own type for JSON in place of a `JsonType`."""
    stored = (parquet.metadata.metadata or {}).get(b"ARROW:schema", b"")
    name = json_text.JSON.extension_name.encode()
    return _HAS_EXTENSIONS and name in base64.b64decode(stored)


class _ParquetFile(pq.ParquetFile):  # type: ignore[misc]
    """This keeps its Arrow schema, which pyarrow would decode again at each use."""

    @cached
    def schema_arrow(self) -> pa.Schema:
        return self.reader.schema_arrow


@contextlib.contextmanager
def open_file(file: File, int96: str, metadata: Any = None) -> Iterator[pq.ParquetFile]:
    buffer_bytes = 16 * KIB if file.is_local else 4 * MIB  # a larger page is not copied twice
    with (
        streams.explaining(file),
        reading(file, "Parquet", pa.ArrowException, OSError),
        tables.source(file) as source,
    ):
        new = functools.partial(
            _ParquetFile,
            source,
            buffer_size=buffer_bytes if _CAN_BUFFER else 0,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96,
        )
        if _hides_json(parquet := new(metadata=metadata)):
            parquet = new(metadata=parquet.metadata, arrow_extensions_enabled=False)
        with parquet:
            yield parquet


class Parquet(tables.Tables):
    """This format reads and writes Parquet, and keeps the input's codec and logical types."""

    codecs = ("none", "snappy", "zstd", "gzip", "brotli", "lz4")

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._annotations: Annotations = {}
        self._first_rows: tuple[int, int] | None = None  # A row's size, encoded and in memory.

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        with open_file(file, "us") as parquet:
            metadata, schema = parquet.metadata, parquet.schema_arrow
            table = self._facts(file, schema, metadata.num_rows > 0)
            with file.open() as stream, reading(file, "Parquet", ValueError):
                elements = parquet_footer.elements(stream)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            used, numbers = self._used(schema), range(len(groups))
            int96 = _int96_unit(file, parquet, numbers, used) if elements.has_int96 else "us"
            facts = _ParquetFacts(table, int96, _codecs(groups), elements.annotations)
            # To measure the rows of a small file costs as much as to read them all.
            is_small = len(groups) == 1 and groups[0].total_byte_size <= size_bytes // 16
            if is_small and int96 == "us" and (read := _read_small(parquet, used, size_bytes // 4)):
                size = max(read[1], groups[0].total_byte_size if used is None else 0)
                return [Split(file, 0, 1, size, facts, batches=read[0])]
            row_bytes = self._row_bytes(parquet, file, used) if groups else 0
        return tables.grouped(file, [g.num_rows * row_bytes for g in groups], size_bytes, facts)

    def _row_bytes(self, parquet: pq.ParquetFile, file: File, used: list[str] | None) -> int:
        """Return the size of a row in memory, about which its encoded size says little.

        The splits of a file with several row groups, and so its seeded orders, depend on the
        result. For any other file an estimate will do, which spares reading a sample.
        """
        encoded = _encoded_row_bytes(parquet.metadata.row_group(0), _leaf_numbers(parquet, used))
        if parquet.num_row_groups == 1:
            if fixed := _fixed_row_bytes(parquet.schema_arrow, used):
                return max(fixed, encoded)
            if (first := self._first_rows) and abs(encoded - first[0]) <= first[0] // 8:
                return first[1] * encoded // first[0]
        measured = max(_sampled_row_bytes(parquet, used, encoded), encoded)
        if file.name == self.context.first_file:
            self._first_rows = encoded, measured
        return measured

    def agree(self, splits: Sequence[Split]) -> None:
        files: dict[File, _ParquetFacts] = {split.file: split.details for split in splits}
        self._agree_on_columns([(file, facts.table) for file, facts in files.items()])
        codecs = Counter[str]()
        for codec, size in (pair for facts in files.values() for pair in facts.codecs.items()):
            codecs[codec] += size
        self.codec = max(codecs, key=lambda c: (c != "NONE", codecs[c]), default=None)
        voters = [pair for pair in files.items() if pair[1].table.has_rows] or [*files.items()][:1]
        self._annotations = parquet_footer.common([(f, self._kept(facts)) for f, facts in voters])

    def _kept(self, facts: _ParquetFacts) -> Annotations:
        """Return the annotations of the needed columns, under the names that were asked for."""
        if (needed := self.context.needed) is None or not facts.annotations:
            return facts.annotations
        asked = {naming.find(facts.table.schema.names, name): name for name in needed}
        found = facts.annotations.items()
        return {(asked[name], a, b): each for (name, a, b), each in found if name in asked}

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Any]:
        if split.batches:
            done = 0
            for batch in split.batches:
                yield self._complete(split.file, split.details.table.stored, batch, done)
                done += batch.num_rows
            return
        file = downloads.prefetching(split.file)
        with open_file(file, split.details.int96) as parquet:
            groups = range(split.start, split.stop)
            yield from (batch for _, batch in self._read(file, parquet, groups, columns, False))

    def uncut_bytes(self, file: File) -> int:
        with open_file(file, "us") as parquet:
            rows = [parquet.metadata.row_group(n).num_rows for n in range(parquet.num_row_groups)]
        return int(file.size_bytes * max(rows, default=0) // max(sum(rows), 1))

    def can_enter(self, file: File) -> bool:
        return True

    def read_range(self, file: File, start: int, stop: int) -> Iterator[Numbered]:
        with open_file(file, "us") as parquet:
            self._facts(file, parquet.schema_arrow, False)
            groups = range(parquet.num_row_groups)
            if stop - start < file.size_bytes:
                rows = [parquet.metadata.row_group(number).num_rows for number in groups]
                groups = tables.share(file, start, stop, rows)
            yield from self._read(file, parquet, groups, None, True)

    def ranges_read(self, file: File, start: int, stop: int) -> list[tuple[int, int]] | None:
        is_small = self.context.needed is None or file.size_bytes < 4 * MIB
        if stop - start == file.size_bytes and is_small:
            return [(start, stop)]
        with open_file(file, "us") as parquet:
            metadata, used = parquet.metadata, self._used(parquet.schema_arrow)
        groups = list(map(metadata.row_group, range(metadata.num_row_groups)))
        mine = tables.share(file, start, stop, [group.num_rows for group in groups])
        footer = file.size_bytes - metadata.serialized_size - 8, file.size_bytes
        return [footer, *(chunk for number in mine for chunk in _chunks(groups[number], used))]

    def _read(
        self, file: File, parquet: Any, groups: range, columns: Sequence[str] | None, probes: bool
    ) -> Iterator[Numbered]:
        """Read some row groups. If it `probes`, their own INT96 times decide the unit."""

        def batches() -> Iterator[pa.RecordBatch]:
            for some in _downloaded(file, parquet, groups, used):
                if probes and _int96_unit(file, parquet, some, used) == "ns":
                    with open_file(file, "ns", parquet.metadata) as fine:
                        yield from read_groups(fine, some, used)
                else:
                    yield from read_groups(parquet, some, used)

        schema = parquet.schema_arrow
        used = self._used(schema, columns)
        before = sum(parquet.metadata.row_group(group).num_rows for group in range(groups.start))
        return numbered(self._completed(file, schema, batches(), before, used), before)

    def write_tables(self, path: Path, batches: Iterable[Any], *, has_header: bool = True) -> None:
        rest = iter(batches)
        first = next(rest)
        leaves = list(zip(_leaf_paths(first.schema), _leaves(first), strict=True))
        annotations = self._annotations | {
            (field.name, 0, 0): parquet_footer.JSON
            for field in first.schema
            if field.type == json_text.JSON
        }
        without_order = parquet_footer.without_order(annotations)
        with (
            tables.sink(path) as sink,
            pq.ParquetWriter(
                sink,
                first.schema,
                compression=self.codec or "snappy",
                use_dictionary=[path for path, (_, values) in leaves if _repeats(values)],
                write_statistics=[path for path, (name, _) in leaves if name not in without_order],
            ) as writer,
        ):
            del leaves
            for table in itertools.chain([first], rest):
                writer.write_table(table)
        parquet_footer.annotate(path, annotations)


def _codecs(groups: list[Any]) -> dict[str, int]:
    """Estimate the bytes that each codec holds, from the first row group that has rows."""
    found: dict[str, int] = {}
    if first := next((group for group in groups if group.num_rows), None):
        for column in map(first.column, range(first.num_columns)):
            codec = _CODECS.get(name := column.compression, name)
            found[codec] = found.get(codec, 0) + column.total_uncompressed_size * len(groups)
    return found


def _leaf_numbers(parquet: pq.ParquetFile, columns: Sequence[str] | None) -> list[int] | None:
    if columns is None:
        return None
    paths = parquet.reader.column_paths
    return [number for number, path in enumerate(paths) if _is_in(".".join(path), columns)]


def _encoded_bytes(group: Any, leaves: list[int] | None) -> int:
    if leaves is None:
        return int(group.total_byte_size)
    return sum(group.column(number).total_uncompressed_size for number in leaves)


def _encoded_row_bytes(group: Any, leaves: list[int] | None) -> int:
    return max(1, _encoded_bytes(group, leaves) // max(int(group.num_rows), 1))


def _fixed_row_bytes(schema: pa.Schema, columns: Sequence[str] | None) -> int | None:
    """Return the size of a row, if its types tell it."""
    kinds = schema.types if columns is None else [schema.field(name).type for name in columns]
    if not all(map(pa.types.is_primitive, kinds)):
        return None
    return max(1, sum(kind.bit_width for kind in kinds if kind != pa.null()) // 8)


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    columns = (getattr(column, "indices", column) for column in batch.columns)
    return sum(_size_bytes(column) for column in columns)


def _size_bytes(array: pa.Array) -> int:
    try:
        return int(array.nbytes)
    except pa.ArrowTypeError:  # Before release 24, pyarrow cannot measure views.
        return int(array.get_total_buffer_size())


def _sampled_row_bytes(parquet: pq.ParquetFile, columns: list[str] | None, encoded: int) -> int:
    step = _SAMPLE_ROWS
    while step > 1 and step * encoded > _SAMPLE_BYTES:
        step //= 2
    rows = size_bytes = 0
    sample = parquet.iter_batches(step, range(parquet.num_row_groups), columns, False)
    for batch in itertools.islice(sample, _SAMPLE_ROWS // step):
        rows, size_bytes = rows + batch.num_rows, size_bytes + _decoded_bytes(batch)
    return size_bytes // max(rows, 1)


def _read_small(
    parquet: pq.ParquetFile, columns: list[str] | None, most_bytes: int
) -> tuple[list[pa.RecordBatch], int] | None:
    """Return the batches of the only row group and their size, unless that is 0 or too large."""
    batches, size_bytes = [], 0
    for batch in read_groups(parquet, range(1), columns):
        batches.append(batch)
        if (size_bytes := size_bytes + batch.get_total_buffer_size()) > most_bytes:
            return None
    return (batches, size_bytes) if batches else None


def read_groups(
    parquet: pq.ParquetFile, groups: range, columns: Sequence[str] | None
) -> Iterator[pa.RecordBatch]:
    """Read row groups in bounded batches. Each batch shows how many rows the next may have."""
    leaves, rows = _leaf_numbers(parquet, columns), 0
    # Each column of a batch costs some calls, so wide rows need larger batches.
    width = parquet.metadata.num_columns if leaves is None else len(leaves)
    batch_bytes = max(BATCH_BYTES, min(width * _COLUMN_BYTES, 2 * BATCH_BYTES))
    for number in groups:
        group = parquet.metadata.row_group(number)
        # Even if each row repeated all that is encoded, such a group would fit into one batch.
        if (count := group.num_rows) * _encoded_bytes(group, leaves) <= _SAMPLE_BYTES:
            small = parquet.read_row_group(number, columns, False).to_batches(BATCH_ROWS)
            yield from small if count else ()
            continue
        if not rows:
            fixed = _fixed_row_bytes(parquet.schema_arrow, columns)
            rows = batch_bytes // fixed if fixed else _SAMPLE_ROWS
        most = min(BATCH_ROWS, batch_bytes // _encoded_row_bytes(group, leaves))
        for batch in parquet.iter_batches(max(1, min(rows, most)), [number], columns, False):
            rows = batch_bytes * batch.num_rows // max(_decoded_bytes(batch), 1)
            parquet.reader.set_batch_size(max(1, min(rows, most)))
            yield batch


def _downloaded(
    file: File, parquet: pq.ParquetFile, groups: range, columns: list[str] | None
) -> Iterator[range]:
    """Yield row groups some at a time. Those of a remote file are downloaded side by side first."""
    if not isinstance(file, downloads.PrefetchedFile) or file.is_complete:
        yield groups
        return
    chunks = [_chunks(parquet.metadata.row_group(group), columns) for group in groups]
    sizes = [sum(stop - start for start, stop in each) for each in chunks]
    while groups:
        count = int(np.cumsum(sizes).searchsorted(_GROUPS_AHEAD_BYTES, "right"))
        file.download(chunk for each in chunks[:count] for chunk in each)
        count = max(count, 1)  # a larger group is read as it is downloaded
        yield groups[:count]
        groups, chunks, sizes = groups[count:], chunks[count:], sizes[count:]


def _is_in(path: str, columns: Sequence[str] | None) -> bool:
    return columns is None or f"{path}.".startswith(tuple(f"{name}." for name in columns))


def _chunks(group: Any, columns: list[str] | None) -> list[tuple[int, int]]:
    """Return the ranges of bytes in which a row group has these columns."""
    found = []
    for chunk in map(group.column, range(group.num_columns)):
        if _is_in(chunk.path_in_schema, columns):
            start = min(chunk.data_page_offset, chunk.dictionary_page_offset or 2**63)
            found.append((start, start + chunk.total_compressed_size))
    return found


def _times(column: pa.Array) -> Iterator[NDArray[np.int64]]:
    for array in map(arrow_lanes.plain, _flattened(column)):
        if pa.types.is_timestamp(array.type):
            yield array.drop_null().view(pa.int64()).to_numpy()


def _int96_unit(file: File, coarse: pq.ParquetFile, groups: range, used: list[str] | None) -> str:
    """Return the unit in which the INT96 times of some row groups must be read.

    No unit fits all such times of Spark and Hive, and pyarrow would wrap or round them.
    """
    times = (each.path for each in coarse.schema if each.physical_type == "INT96")
    if not (groups and (columns := [path for path in times if _is_in(path, used)])):
        return "us"
    finer, wider = set(), set()
    with open_file(file, "ns", coarse.metadata) as fine:
        batches = [each.iter_batches(row_groups=groups, columns=columns) for each in (coarse, fine)]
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
    return "ns" if finer else "us"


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
    rows = _sampled_rows(len(values))
    if (words := arrow_lanes.sampled_words(values, rows)) is None or not len(words):
        return True
    # The distinct values that the sample would have, if each value came so often in the column.
    times = 2 if arrow_types.is_bytes(values.type) else 4
    count = len(values) * len(words) / len(rows)
    expected = count / times * (1 - math.pow(1 - len(words) / count, times))
    words.sort()
    return bool(1 + np.count_nonzero(words[1:] != words[:-1]) <= expected)


@functools.lru_cache(maxsize=16)
def _sampled_rows(count: int) -> Ints:
    """So many rows show some dozens of equal pairs, if each value comes a few times."""
    draws = mix(np.arange(8 * math.isqrt(count), dtype=np.uint64)) % np.uint64(count)
    return np.array(sorted({*draws.tolist()}), np.int64)
