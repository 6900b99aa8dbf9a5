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
from shuffled.sources.formats import tables
from shuffled.sources.formats.format import BATCH_BYTES, BATCH_ROWS, Split, reading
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
    with reading(file, "Arrow IPC", pa.ArrowException, OSError), tables.source(file) as source:
        is_file = source.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        source.seek(0)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        yield (pa.ipc.open_file if is_file else pa.ipc.open_stream)(source, options=options), source


class ArrowIpc(tables.Tables):
    """This format reads and writes Arrow IPC, and keeps the input's variant and codec."""

    _as_stream = False
    _codec: str | None = None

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

    def agree(self, splits: Sequence[Split]) -> list[str]:
        files: dict[File, _IpcFacts] = {split.file: split.details for split in splits}
        self._as_stream = splits[0].details.is_stream
        sizes = {c: sum(f.size_bytes for f in files if files[f].codec == c) for c in _CODECS}
        self._codec = max(sizes, key=sizes.__getitem__) if any(sizes.values()) else None
        return self._agree_on_columns([(file, facts.table) for file, facts in files.items()])

    def read(self, split: Split, columns: Sequence[str] | None = None) -> Iterator[Any]:
        with open_file(split.file) as (reader, source):
            is_stream = split.details.is_stream
            batches = reader if is_stream else map(reader.get_batch, range(split.start, split.stop))
            earlier = range(split.start if named_range(reader.schema) else 0)
            before = sum(reader.get_batch(number).num_rows for number in earlier)
            pieces = (piece for batch in batches for piece in checked_pieces(batch))
            yield from self._completed(split.file, reader.schema, pieces, before)
            if is_stream:
                check_end(split.file, source)

    def write(self, path: Path, batches: Iterable[Any], rows: int) -> None:
        rest = iter(batches)
        first = next(rest)
        if not self._as_stream and "dictionary<" in str(first.schema.types):
            rest = _with_one_dictionary(first, rest, path)
            first = next(rest)
        new_writer = pa.ipc.new_stream if self._as_stream else pa.ipc.new_file
        options = pa.ipc.IpcWriteOptions(compression=self._codec, use_threads=False)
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
