"""Arrow IPC: the file format, which is also Feather, and the stream format."""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa

from shuffled.rows.conversion import arrow_types
from shuffled.rows.conversion.pandas_metadata import named_range
from shuffled.sources.formats import streams, tables
from shuffled.sources.formats.format import (
    BATCH_BYTES,
    BATCH_ROWS,
    Numbered,
    Split,
    numbered,
    reading,
)
from shuffled.sources.storage import File

_FILE_MAGIC = b"ARROW1"
_CONTINUES = b"\xff" * 4  # Since Arrow 0.15, this comes before each message's length.
_CODECS = ("lz4", "zstd")


@dataclass(frozen=True)
class _IpcFacts:
    """This is what `splits` has learnt about one Arrow file."""

    table: tables.TableFacts
    is_stream: bool
    codec: str | None


@contextlib.contextmanager
def open_file(file: File) -> Iterator[tuple[Any, Any]]:
    errors = pa.ArrowException, OSError
    with (
        streams.explaining(file),
        reading(file, "Arrow IPC", *errors),
        tables.source(file) as source,
    ):
        is_file = source.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        source.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source, options=options), source


class ArrowIpc(tables.Tables):
    """This format reads and writes Arrow IPC, and keeps the input's variant and codec."""

    codecs = ("none", *_CODECS)
    _as_stream = False

    def splits(self, file: File, size_bytes: int) -> list[Split]:
        with open_file(file) as (reader, source):
            # This comes first, as pyarrow crashes when it measures an empty union.
            self._facts(file, reader.schema, False)
            is_stream = isinstance(reader, pa.RecordBatchReader)
            count = 0 if is_stream else reader.num_record_batches
            batches = iter(reader if is_stream else map(reader.get_batch, range(count)))
            first = list(itertools.islice(batches, 1))
            has_rows = any(batch.num_rows for batch in itertools.chain(first, batches))
            table = self._facts(file, reader.schema, has_rows)
            with reading(file, "Arrow IPC", ValueError):
                codec = read_codec(source, is_stream) if has_rows else None
        facts = _IpcFacts(table, is_stream, codec)
        if is_stream:
            return [Split(file, 0, 0, file.size_bytes, facts, is_guess=codec is not None)]
        each = max(first[0].nbytes, file.size_bytes // count) if count else 0
        return tables.grouped(file, [each] * count, size_bytes, facts)

    def agree(self, splits: Sequence[Split]) -> None:
        files: dict[File, _IpcFacts] = {split.file: split.details for split in splits}
        self._as_stream = splits[0].details.is_stream
        sizes = {c: sum(f.size_bytes for f in files if files[f].codec == c) for c in _CODECS}
        self.codec = max(sizes, key=sizes.__getitem__) if any(sizes.values()) else None
        self._agree_on_columns([(file, facts.table) for file, facts in files.items()])

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Any]:
        with open_file(split.file) as (reader, source):
            numbers = range(split.start, split.stop)
            yield from (b for _, b in self._read(split.file, reader, source, numbers, columns))

    def can_enter(self, file: File) -> bool:
        """A stream cannot be entered, and it has the same suffix as a file."""
        return streams.first_bytes(file).startswith(_FILE_MAGIC)

    def read_range(self, file: File, start: int, stop: int) -> Iterator[Numbered]:
        with open_file(file) as (reader, source):
            self._facts(file, reader.schema, False)
            if not isinstance(reader, pa.RecordBatchReader):
                numbers = tables.share(file, start, stop, [1] * reader.num_record_batches)
                yield from self._read(file, reader, source, numbers, None)
            elif start == 0:
                yield from self._read(file, reader, source, range(0), None)

    def _read(
        self, file: File, reader: Any, source: Any, numbers: range, columns: Sequence[str] | None
    ) -> Iterator[Numbered]:
        """Read some batches of a file, or all of a stream."""
        is_stream = isinstance(reader, pa.RecordBatchReader)
        batches = reader if is_stream else map(reader.get_batch, numbers)
        if (used := self._used(reader.schema, columns)) is not None:
            batches = (batch.select(used) for batch in batches)
        earlier = range(numbers.start if named_range(reader.schema) else 0)
        before = sum(reader.get_batch(number).num_rows for number in earlier)
        pieces = (piece for batch in batches for piece in checked_pieces(batch))
        yield from numbered(self._completed(file, reader.schema, pieces, before, used), before)
        if is_stream:
            check_end(file, source)

    def write_tables(self, path: Path, batches: Iterable[Any], *, has_header: bool = True) -> None:
        rest = iter(batches)
        first = next(rest)
        if not self._as_stream and "dictionary<" in str(first.schema.types):
            rest = _with_one_dictionary(first, rest, path)
            first = next(rest)
        new_writer = pa.ipc.new_stream if self._as_stream else pa.ipc.new_file
        options = pa.ipc.IpcWriteOptions(
            compression=None if self.codec == "none" else self.codec, use_threads=False
        )
        with tables.sink(path) as sink, new_writer(sink, first.schema, options=options) as writer:
            for table in itertools.chain([first], rest):
                writer.write_table(table)


def _with_one_dictionary(first: pa.Table, rest: Iterator[Any], path: Path) -> Iterator[pa.Table]:
    """Give each column the one dictionary that a file allows. The rows wait on disk for it."""
    waiting = path.with_name(f"{path.name}.waiting")
    try:
        with tables.sink(waiting) as sink, pa.ipc.new_stream(sink, first.schema) as writer:
            for table in itertools.chain([first], rest):
                writer.write_table(table)
        # Of the mapped table, only the dictionaries and their codes are ever copied.
        with pa.memory_map(os.fsencode(waiting)) as mapped:
            yield pa.ipc.open_stream(mapped).read_all().unify_dictionaries()
    finally:
        waiting.unlink(missing_ok=True)


def checked_pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    _validate(batch)
    row_bytes = max(1, batch.get_total_buffer_size() // max(batch.num_rows, 1))
    step = min(BATCH_ROWS, max(1, BATCH_BYTES // row_bytes))
    return (batch.slice(start, step) for start in range(0, batch.num_rows, step))


def _validate(batch: pa.RecordBatch) -> None:
    """Check a batch's structure, since IPC has no checksum and Arrow trusts its offsets.

    Whether its numbers make sense is not checked.
    """
    batch.validate()
    for number, field in enumerate(batch.schema):
        if (kind := _without_rules(field.type)) == field.type:
            batch.select([number]).validate(full=True)
        else:
            batch.column(number).view(kind).validate(full=True)


def _without_rules(kind: pa.DataType) -> pa.DataType:
    """Put plain bytes in place of the types for which Arrow forbids values that people have."""
    if isinstance(kind, pa.BaseExtensionType):
        inner = _without_rules(kind.storage_type)
        return kind if inner == kind.storage_type else inner
    if pa.types.is_decimal(kind) or pa.types.is_date64(kind) or pa.types.is_time(kind):
        return pa.binary(kind.byte_width)
    if pa.types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, _without_rules(kind.value_type), kind.ordered)
    fields = [kind.field(number) for number in range(kind.num_fields)]
    fields = [field.with_type(_without_rules(field.type)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    return arrow_types.with_items(kind, fields[0]) if fields else kind


def check_end(file: File, source: Any) -> None:
    """Refuse a stream that was cut between two batches, or has another behind it."""
    if source.tell() < file.size_bytes:
        raise ValueError(f"{file} goes on after its first Arrow stream: give each its own file")
    marker = (_CONTINUES if _at(source, 0, 4) == _CONTINUES else b"") + bytes(4)
    if _at(source, file.size_bytes - len(marker), len(marker)) != marker:
        raise ValueError(f"{file} is cut short: it lacks the end marker of an Arrow stream")


def _at(source: Any, position: int, count: int) -> bytes:
    if position < 0 or count < 0 or position + count > source.size():
        raise ValueError("a position in it lies outside it")
    source.seek(position)
    return bytes(source.read(count))


def _number(source: Any, position: int, code: str) -> int:
    return int(struct.unpack(f"<{code}", _at(source, position, struct.calcsize(code)))[0])


def _field(source: Any, pointer: int, number: int) -> int | None:
    """Find a field of the flatbuffer table that the offset at `pointer` leads to."""
    table = pointer + _number(source, pointer, "I")
    slots = table - _number(source, table, "i")
    if 4 + 2 * number >= _number(source, slots, "H"):
        return None
    offset = _number(source, slots + 4 + 2 * number, "H")
    return table + offset if offset else None


def read_codec(source: Any, is_stream: bool) -> str | None:
    """Read the first record batch's codec.

    pyarrow does not tell, so this follows Arrow's `.fbs`.
    """
    position = 0
    if not is_stream:
        end = source.size() - len(_FILE_MAGIC) - 4
        if (blocks := _field(source, end - _number(source, end, "i"), 3)) is None:
            return None
        position = _number(source, blocks + _number(source, blocks, "I") + 4, "q")
    while True:
        position += 8 if _at(source, position, 4) == _CONTINUES else 4
        if not (size_bytes := _number(source, position - 4, "I")):
            return None
        kind, header, body = (_field(source, position, number) for number in (1, 2, 3))
        if kind and header and _number(source, kind, "B") == 3:  # The message is a RecordBatch.
            if (compression := _field(source, header, 3)) is None:
                return None
            codec = _field(source, compression, 0)
            return _CODECS[bool(codec and _number(source, codec, "B"))]
        position += size_bytes + (_number(source, body, "Q") if body else 0)
