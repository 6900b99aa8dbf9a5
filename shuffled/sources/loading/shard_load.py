"""One load of a shard, which takes its tables through `prepare` and the cache."""

import collections
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import pyarrow as pa

from shuffled.base.errors import RetypeError
from shuffled.rows.schemas import widening
from shuffled.rows.schemas.widening import Hint, Hints
from shuffled.sources import contents
from shuffled.sources.loading import cutting
from shuffled.sources.loading.corpus import Corpus
from shuffled.sources.loading.cutting import TableSlice
from shuffled.sources.preparing import calls
from shuffled.sources.preparing.prepare import Waiting

IN_PREPARE = "This happened in prepare"
# These errors of `prepare` may come from types that later rows change.
_OF_WRONG_TYPES = LookupError, TypeError, AttributeError, ValueError, pa.ArrowException


class TableNote(NamedTuple):
    """This names one of a shard's tables, so that a later load need not read it to find it."""

    key: bytes  # It follows from the table's rows and from `prepare`, and is the key in the cache.
    rows: int
    hints: Hints | None = None  # A stream gives these to the prepared table.


_Done = tuple[Any, TableNote]


class ShardLoad:
    """This yields what a shard holds after `prepare`, and then has the `notes` of its tables."""

    def __init__(self, corpus: Corpus, number: int, waiting: Waiting) -> None:
        self.notes: list[TableNote] = []
        self._corpus = corpus
        self._number = number
        self._waiting = waiting

    def batches(self, known: list[TableNote] | None) -> Iterator[Any]:
        """`known` has the notes of an earlier load. While the cache has those, no file is read."""
        corpus = self._corpus
        if corpus.prepare is None and corpus.cache is None:
            yield from (each[0].table for each in self._slices())
            return
        for note in known or ():
            if not (corpus.cache and (data := corpus.cache.get(corpus.group, note.key))):
                break
            self._waiting.progress()
            self.notes.append(note)
            yield _with_hints(calls.from_bytes(data), note.hints)
        if self.notes != known:
            rest = _without_rows(self._slices(), sum(note.rows for note in self.notes))
            for batch, note in self._in_order(rest):
                self.notes.append(note)
                yield batch

    def survey(self) -> list[TableNote]:
        """Return the notes of a dataset's shard, without preparing anything."""
        tables = (_plain(cutting.joined(slices))[0] for slices in self._slices())
        return [TableNote(self._key(table), len(table)) for table in tables]

    def _slices(self) -> Iterator[list[TableSlice]]:
        yield from self._corpus.tables(self._number, self._waiting.progress)
        self._corpus.contents.check_unchanged(self._number)

    def _in_order(self, tables: Iterator[list[TableSlice]]) -> Iterator[_Done]:
        """Keep idle workers busy with the next tables, as there may be more of them than shards."""
        if (pool := self._waiting.pool) is None:
            yield from map(self._finish, tables)
            return
        started = collections.deque[Future[_Done]]()
        for slices in tables:
            while started and (started[0].done() or not pool.ahead.acquire(blocking=False)):
                yield started.popleft().result()
            started.append(_in_background(self._finish, slices, pool.ahead if started else None))
        while started:
            yield started.popleft().result()

    def _key(self, table: pa.Table) -> bytes:
        types = table.schema.to_string(truncate_metadata=False)
        chunks = (chunk for column in table.columns for chunk in column.chunks)
        categories = [c.dictionary for c in chunks if isinstance(c, pa.DictionaryArray)]
        parts = [table, *(pa.table({"": each}) for each in categories)]
        digests = [contents.rows_digest([part]) for part in parts]
        return contents.key_of(self._corpus.version, types, digests)

    def _finish(self, slices: list[TableSlice]) -> _Done:
        corpus, cache = self._corpus, self._corpus.cache
        if corpus.prepare is None:
            assert cache is not None
            key = self._key(table := slices[0].table)
            cache.put(corpus.group, key, calls.to_bytes(table))
            return table, TableNote(key, len(table))
        table, hints = _plain(cutting.joined(slices))
        key = self._key(table)
        data: bytes | bytearray | None = cache.get(corpus.group, key) if cache else None
        if data is None:
            data = self._prepare(table, slices, may_retype=bool(hints and corpus.types.may_change))
            if cache:
                cache.put(corpus.group, key, data)
        batch, kept = calls.from_bytes(data), None
        if corpus.types.is_stream and hints and isinstance(batch, pa.Table):
            # The columns that it has passed on may be widened as they would be without it.
            kept = {name: int(hints[name]) for name in batch.column_names if name in hints}
            for name, hint in kept.items():
                if hint & Hint.BLANK and not batch[name].equals(table[name]):
                    kept[name] = hint - Hint.BLANK
        return _with_hints(batch, kept), TableNote(key, len(table), kept)

    def _prepare(self, table: pa.Table, slices: list[TableSlice], *, may_retype: bool) -> bytes:
        assert self._corpus.prepare is not None
        try:
            prepared = self._corpus.prepare.run(table, self._waiting)
        except BaseException as error:
            if isinstance(error, _OF_WRONG_TYPES) and may_retype:
                raise RetypeError(f"prepare has raised {error!r} for the first types") from None
            error.add_note(f"{IN_PREPARE}, for {cutting.describe(slices)}.")
            # These would end the shard silently, or end the event loop.
            if isinstance(error, StopIteration) or not isinstance(error, Exception):
                raise RuntimeError(f"prepare raised {error!r}") from error
            raise
        self._waiting.progress()
        self._corpus.count_time(prepared.seconds)
        return prepared.data


def _plain(table: pa.Table) -> tuple[pa.Table, Hints]:
    fields, hints = widening.take_hints(table.schema)
    return table.replace_schema_metadata(fields.metadata), hints


def _with_hints(batch: Any, hints: Hints | None) -> Any:
    return batch if hints is None else widening.with_hints(batch, hints)


def _without_rows(tables: Iterator[list[TableSlice]], rows: int) -> Iterator[list[TableSlice]]:
    """Leave out the first rows. With `prepare`, they are always those of whole tables."""
    for slices in tables:
        count = sum(len(each.table) for each in slices)
        if rows and count > rows:
            slices = [slices[0]._replace(table=slices[0].table.slice(rows))]
        if not rows or count > rows:
            yield slices
        rows = max(0, rows - count)


def _in_background(
    finish: Callable[[list[TableSlice]], _Done],
    slices: list[TableSlice],
    permit: threading.Semaphore | None,
) -> Future[_Done]:
    """An executor would not do, as Python waits for its threads before it ends the workers."""
    future = Future[_Done]()

    def run() -> None:
        try:
            future.set_result(finish(slices))
        except BaseException as error:
            future.set_exception(error)
        finally:
            if permit:
                permit.release()

    threading.Thread(target=run, name="shuffled-prepare", daemon=True).start()
    return future
