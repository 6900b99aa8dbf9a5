"""Loading shards from files, shared among the processes that need them.

A process claims a shard when one of its threads is free to start on it. All of this runs on the
library's own threads, so it goes on while the user's thread is elsewhere.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from shuffled.base.errors import (
    ConflictError,
    DataLostError,
    DeadlineError,
    ShuffledError,
)
from shuffled.client.core.claims import Producer
from shuffled.client.core.reference import Operation
from shuffled.client.core.writer import WriteContext, Writer
from shuffled.client.dataset.copying import copy_shard
from shuffled.client.dataset.memo import Memo
from shuffled.client.dataset.threads import MAX_LOADS, loading_thread
from shuffled.protocol.claims import Claimed, MissingOutputs, MissingTypes
from shuffled.protocol.kinds.dataset import GetTypes, ShareTypes
from shuffled.protocol.registry import HEARTBEAT_S, Destination
from shuffled.rows.partitioners import SinglePartitioner
from shuffled.rows.schemas.schema import pack, unpack
from shuffled.rows.stored.formats import ShardFormat
from shuffled.sources.cache import NOTES
from shuffled.sources.contents import key_of
from shuffled.sources.loading.corpus import Corpus
from shuffled.sources.loading.shard_load import ShardLoad, TableNote
from shuffled.sources.loading.shard_types import InferredTypes
from shuffled.sources.preparing.prepare import Waiting


def memo_of(operation: Operation, corpus: Corpus) -> Memo:
    return Memo(operation.session, corpus.cache, operation.doing, operation.timeout)


class ShardLoading(Producer):
    """This class waits for all shards of a collection, and loads those that nobody else does.

    It takes a shard from the cheapest place that has it: another dataset, the cache, or the files.
    """

    max_attempts = MAX_LOADS

    def __init__(
        self, operation: Operation, corpus: Corpus, numbers: Sequence[int], *, has_base: bool
    ) -> None:
        """`numbers` has the number in the corpus of each shard of the collection.

        With `has_base`, an earlier version of the dataset was prepared in the same way.
        """
        self._pool = operation.session.pool(corpus.workers) if corpus.prepare else None
        work = MissingOutputs(operation.collection)
        super().__init__(operation, work, operation.session.loading_slots(self._pool))
        self._corpus = corpus
        self._numbers = numbers
        self._has_base = has_base
        self._memo = memo_of(operation, corpus)
        self._context = WriteContext(ShardFormat(), None)

    async def produce(self, item: int) -> None:
        try:
            await self._load(item)
        except ConflictError as error:
            if getattr(error, "__notes__", None):  # It comes from `prepare`.
                raise
            raise ConflictError(
                f"{self._name(item)} gave other rows than when it was first loaded into "
                f"{self._operation.locator.label}: make prepare deterministic"
            ) from error

    async def _load(self, item: int) -> None:
        operation, corpus, memo = self._operation, self._corpus, self._memo
        key = corpus.shard_key(number := self._numbers[item])
        has_notes, may_copy = bool(corpus.prepare or corpus.cache), not corpus.types.is_stream
        packed = await memo.get(key, corpus.group) if has_notes else None
        notes = msgspec.msgpack.decode(packed, type=list[TableNote]) if packed else None
        report = operation.session.reporter(Destination(operation.collection, item, False))
        with loading_thread() as (thread, check):

            def progress() -> None:
                check()
                report()

            def place_key() -> bytes:
                """The same tables give the same shard, whichever files they were read from."""
                return key_of("place", notes if corpus.prepare and notes else key)

            load = ShardLoad(corpus, number, Waiting(self._pool, check, progress))
            if notes is None and corpus.prepare and self._has_base and not corpus.cache:
                notes = await thread.run(load.survey)
            place = await memo.get(place_key()) if may_copy else None
            if not (place and await copy_shard(operation, item, *unpack(place))):
                batches = _checked(check, load.batches(notes))
                shard = item, batches, SinglePartitioner()
                writer = Writer(operation, self._context, *shard, thread, owns_batches=True)
                await writer.write(keep_existing=False)
                notes = load.notes
        if has_notes and notes is not None and (made := msgspec.msgpack.encode(notes)) != packed:
            await memo.put({key: made}, corpus.group)
        if may_copy:
            await memo.put({place_key(): pack([operation.collection, item])})

    def describe(self, claimed: Claimed) -> str:
        total = self._operation.spec.outputs
        return f"{total - claimed.left} of {total} shards are loaded"

    def timed_out(self, summary: str, claimed: Claimed) -> ShuffledError:
        return DeadlineError(
            f"{summary}; look at prepare and at the files, or pass a longer timeout"
        )

    def lost_again(self, item: int, claimed: Claimed) -> DataLostError:
        what = f"{self._name(item)} was lost {MAX_LOADS} times"
        return DataLostError(f"gave up {self._operation.doing}: {what}", [item])

    def _name(self, item: int) -> str:
        return self._corpus.name_shard(self._numbers[item])


class TypeInference(Producer):
    """This class has one process infer the types from the rows of the files, for all processes."""

    max_attempts = MAX_LOADS

    def __init__(
        self, operation: Operation, corpus: Corpus, owner: bytes, of_all_rows: bool
    ) -> None:
        """`owner` is the id of the dataset or the stream."""
        super().__init__(operation, MissingTypes(owner), operation.session.loading_slots(None))
        self._corpus = corpus
        self._owner = owner
        self._of_all_rows = of_all_rows

    async def types(self) -> InferredTypes:
        """Return the types, once some process has inferred them."""
        while (packed := await self._operation.call(GetTypes(self._owner))) is None:
            await self.run()
        return msgspec.msgpack.decode(packed, type=InferredTypes)

    async def produce(self, item: int) -> None:
        corpus, memo = self._corpus, memo_of(self._operation, self._corpus)
        if corpus.types.is_stream:  # Its sample may reach beyond the shards that were hashed.
            packed = await self._infer()
        else:
            files = corpus.origin.files, corpus.origin.content, corpus.contents.reading
            key = key_of("types", files, self._of_all_rows, corpus.prepare is None)
            if not (packed := await memo.get(key, NOTES) or b""):
                await memo.put({key: (packed := await self._infer())}, NOTES)
        await self._operation.call(ShareTypes(self._owner, packed))

    async def _infer(self) -> bytes:
        has_moved = threading.Event()

        def progress() -> None:
            check()
            has_moved.set()

        async def report() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_S)
                if has_moved.is_set():
                    has_moved.clear()
                    with contextlib.suppress(
                        ShuffledError
                    ):  # The result will meet the same trouble.
                        await self._operation.call(ShareTypes(self._owner, None))

        reporting = asyncio.create_task(report())
        try:
            with loading_thread() as (thread, check):
                infer = functools.partial(self._corpus.types.infer, of_all_rows=self._of_all_rows)
                inferred = await thread.run(lambda: infer(progress))
        finally:
            reporting.cancel()
        return msgspec.msgpack.encode(inferred)

    def describe(self, claimed: Claimed) -> str:
        return f"the types are being inferred from {self._corpus.name_shard(0)}"

    def timed_out(self, summary: str, claimed: Claimed) -> ShuffledError:
        return DeadlineError(f"{summary}; look at that file, or pass schema or a longer timeout")

    def lost_again(self, item: int, claimed: Claimed) -> DataLostError:
        what = f"the registry has forgotten the inferred types {MAX_LOADS} times: pass schema"
        return DataLostError(f"gave up {self._operation.doing}: {what}")


def _checked(check: Callable[[], None], batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        check()
        yield batch
