"""Tries `prepare` on a few rows, since its result shows changes that nothing else does."""

import asyncio
import contextlib

import pyarrow as pa

from shuffled.base.tasks import abandon, in_thread
from shuffled.client.core.session import Session
from shuffled.client.dataset.memo import Memo
from shuffled.client.dataset.threads import loading_thread
from shuffled.protocol.registry import HEARTBEAT_S
from shuffled.rows.conversion import arrow_tables
from shuffled.sources.cache import NOTES
from shuffled.sources.contents import key_of
from shuffled.sources.loading.corpus import Corpus
from shuffled.sources.loading.cutting import TABLE_BYTES
from shuffled.sources.preparing.pool import WorkerDiedError
from shuffled.sources.preparing.prepare import Waiting


class Trial:
    """This runs `prepare` on the first rows of the files, which shows the files that it reads.

    The result that counts is that for the first such rows that it was ever tried on. Otherwise an
    edit of the first file would look like another `prepare`.
    """

    def __init__(
        self, session: Session, memo: Memo, corpus: Corpus, name: str, timeout: float | None
    ) -> None:
        self._memo = memo
        self._corpus = corpus
        self._pool = session.pool(corpus.workers) if corpus.prepare else None
        self._deadline = session.deadline(f"loading {name!r}", timeout)

    async def run(self, first_shard: bytes) -> bytes:
        """Return a digest of the result, which is empty if there is none."""
        corpus, memo = self._corpus, self._memo
        if corpus.prepare is None or not (rows := await self._first_rows(first_shard)):
            return b""
        table = arrow_tables.read_table(rows)
        key = key_of("trial", corpus.prepare.source, sorted(table.column_names))
        if (known := await memo.get(key, NOTES)) is None and self._pool:  # No table is cached.
            corpus.prepare.load_ahead(self._pool, int(corpus.sizes.sum()) // TABLE_BYTES)
        if not (result := await self._try(table)):
            if len(whole := await in_thread(corpus.first_rows, None) or table) > len(table):
                await self._try(whole)  # It may have raised for so few rows, before it read a file.
            return b""
        if (earlier := await memo.agree(key, known or rows)) != known:
            await memo.put({key: earlier}, NOTES)
        with contextlib.suppress(WorkerDiedError):
            if earlier != rows:
                return await self._try(arrow_tables.read_table(earlier)) or result
        return result

    async def _first_rows(self, first_shard: bytes) -> bytes | None:
        corpus = self._corpus
        key = key_of("first rows", corpus.origin.files, first_shard, corpus.contents.reading)
        if rows := await self._memo.get(key, NOTES):
            return rows
        if (table := await in_thread(corpus.first_rows)) is None:
            return None
        rows = bytes(arrow_tables.write_table(table))
        await self._memo.put({key: rows}, NOTES)
        return rows

    async def _try(self, table: pa.Table) -> bytes | None:
        prepare, deadline = self._corpus.prepare, self._deadline
        assert prepare is not None
        with loading_thread() as (thread, check):

            def progress() -> None:
                check()
                deadline.progress()

            deadline.progress()
            call = thread.run(lambda: prepare.tried(table, Waiting(self._pool, check, progress)))
            task = asyncio.ensure_future(call)
            try:
                while not (await asyncio.wait([task], timeout=HEARTBEAT_S))[0]:
                    shards = len(self._corpus.sizes)
                    state = f"0 of {shards} shards are loaded, and prepare has a few rows to try"
                    deadline.check(state, "look at prepare, or pass a longer timeout")
                return task.result()
            finally:
                abandon([task])
