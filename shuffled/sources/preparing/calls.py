"""One call of `prepare`, in whichever process, and the bytes in which its tables travel."""

import contextlib
import logging
import struct
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shuffled.rows.conversion import arrow_tables
from shuffled.rows.schemas import batches
from shuffled.rows.stored import values
from shuffled.sources.contents import rows_digest
from shuffled.sources.preparing import files_read
from shuffled.sources.preparing.reach import Reach

log = logging.getLogger("shuffled")

_FOOTER_SIZE = struct.Struct("<Q")


def to_bytes(batch: Any) -> bytes:
    """Encode a batch as a block would be, which needs no pickle."""
    if not batches.is_batch(batch):
        raise TypeError(
            "prepare must return a table, or a dict of arrays, tensors or lists, not "
            f"{type(batch).__name__}"
        )
    if isinstance(batch, Mapping) and not batches.is_table(batch, None):
        list(batches.convert(batch := dict(batch)))  # This says what is wrong with the columns.
    else:
        batch = arrow_tables.open_stream(batch).read_all()
    data, footer_bytes = values.to_bytes(batch)
    return data + _FOOTER_SIZE.pack(footer_bytes)


def from_bytes(data: bytes | bytearray) -> Any:
    size_bytes = len(data) - _FOOTER_SIZE.size
    [footer_bytes] = _FOOTER_SIZE.unpack_from(data, size_bytes)
    return values.read_value(np.frombuffer(data, np.uint8, size_bytes), footer_bytes)


class Prepared(NamedTuple):
    """This is the result of one call."""

    data: bytes  # `from_bytes` makes the batch of it.
    seconds: float
    records: list[tuple[int, str, str]]  # Each has a level, a template and a message for the log.
    files: files_read.Opened


class Trial(NamedTuple):
    """This is what a call with a few rows has shown."""

    digest: bytes | None  # It is that of the resulting rows, or None if the call has raised.
    files: files_read.Opened


class Caller:
    """This calls one function in this process."""

    def __init__(self, function: Callable[[pa.Table], Any], reach: Reach) -> None:
        self._function = function
        self._caches, self._source_files = reach.caches, reach.source_files
        self._read: set[str] = set()

    def run(self, table: pa.Table) -> Prepared:
        began = time.monotonic()
        with _holding_back_log() as records, files_read.watching() as files:
            data = to_bytes(self._function(table))
        return Prepared(data, time.monotonic() - began, records, files)

    def trial(self, table: pa.Table) -> Trial:
        """An error is left to the call with a whole table, which can name its rows."""
        while self._caches:  # They may hold what was read from a file before it was edited.
            self._caches.pop().cache_clear()
        digest = None
        with (
            _holding_back_log(),
            files_read.watching(self._source_files) as files,
            contextlib.suppress(BaseException),
        ):
            digest = rows_digest([from_bytes(to_bytes(self._function(table)))])
        self._read |= files.read
        return Trial(digest, files._replace(read=self._read))


@contextlib.contextmanager
def _holding_back_log() -> Iterator[list[tuple[int, str, str]]]:
    """Gather what this library logs on this thread, as each table would give the same line."""
    thread, records = threading.get_ident(), []

    def passes(record: logging.LogRecord) -> bool:
        if is_ours := threading.get_ident() == thread:
            records.append((record.levelno, str(record.msg), record.getMessage()))
        return not is_ours

    log.addFilter(passes)
    try:
        yield records
    finally:
        log.removeFilter(passes)
