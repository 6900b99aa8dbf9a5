"""Loading shards from files, shared among the processes that need them.

A process claims a shard when one of its threads is free to start on it. All of this runs on the
library's own threads, so it goes on while the user's thread is elsewhere.
"""

import asyncio
import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from shuffled.base.deadline import MAX_PEER_TIMEOUT_S
from shuffled.base.errors import ConflictError, DataLostError, DeadlineError, ShuffledError
from shuffled.client.core.claims import Producer
from shuffled.client.core.reference import Operation
from shuffled.client.core.user_thread import UserThread
from shuffled.client.core.writer import WriteContext, Writer
from shuffled.protocol.claims import Claimed, MissingOutputs, MissingTypes
from shuffled.protocol.kinds.dataset import GetTypes, ShareTypes
from shuffled.protocol.registry import HEARTBEAT_S
from shuffled.rows.partitioners import SinglePartitioner
from shuffled.rows.stored.formats import ShardFormat

if TYPE_CHECKING:
    from shuffled.sources.loading.corpus import Corpus
    from shuffled.sources.loading.shard_types import InferredTypes

MAX_LOADS = 4  # of one shard by one wait, if it is lost again and again

_threads = weakref.WeakSet[threading.Thread]()
_exiting = threading.Event()


class ShardLoading(Producer):
    """This class waits for all shards of a collection, and loads those that nobody else does."""

    max_attempts = MAX_LOADS

    def __init__(self, operation: Operation, corpus: "Corpus", numbers: Sequence[int]) -> None:
        """`numbers` has the number in the corpus of each shard of the collection."""
        work = MissingOutputs(operation.collection)
        super().__init__(operation, work, operation.session.loading_threads)
        self._corpus = corpus
        self._numbers = numbers
        self._context = WriteContext(ShardFormat(), None)

    async def produce(self, item: int) -> None:
        with _loading_thread() as (thread, stopping):

            def progress() -> None:
                _check_running(stopping)
                writer.report_progress()

            batches = _until(stopping, self._corpus.batches(self._numbers[item], progress))
            partitioner = SinglePartitioner()
            writer = Writer(self._operation, self._context, item, batches, partitioner, thread)
            try:
                await writer.write(keep_existing=False)
            except ConflictError as error:
                raise ConflictError(
                    f"{self._name(item)} gave other rows than when it was first loaded into "
                    f"{self._operation.locator.label}: make prepare deterministic, and change "
                    "fingerprint whenever prepare or a file changes"
                ) from error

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
        self, operation: Operation, corpus: "Corpus", owner: bytes, of_all_rows: bool
    ) -> None:
        """`owner` is the id of the dataset or the stream."""
        super().__init__(operation, MissingTypes(owner), operation.session.loading_threads)
        self._corpus = corpus
        self._owner = owner
        self._of_all_rows = of_all_rows

    async def types(self) -> "InferredTypes":
        """Return the types, once some process has inferred them."""
        from shuffled.sources.loading.shard_types import InferredTypes

        while (packed := await self._operation.call(GetTypes(self._owner))) is None:
            await self.run()
        return msgspec.msgpack.decode(packed, type=InferredTypes)

    async def produce(self, item: int) -> None:
        has_moved = threading.Event()

        def progress() -> None:
            _check_running(stopping)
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
            with _loading_thread() as (thread, stopping):
                infer = functools.partial(self._corpus.types.infer, of_all_rows=self._of_all_rows)
                inferred = await thread.run(lambda: infer(progress))
        finally:
            reporting.cancel()
        await self._operation.call(ShareTypes(self._owner, msgspec.msgpack.encode(inferred)))

    def describe(self, claimed: Claimed) -> str:
        return f"the types are being inferred from {self._corpus.name_shard(0)}"

    def timed_out(self, summary: str, claimed: Claimed) -> ShuffledError:
        return DeadlineError(f"{summary}; look at that file, or pass schema or a longer timeout")

    def lost_again(self, item: int, claimed: Claimed) -> DataLostError:
        what = f"the registry has forgotten the inferred types {MAX_LOADS} times: pass schema"
        return DataLostError(f"gave up {self._operation.doing}: {what}")


def _check_running(stopping: threading.Event) -> None:
    if stopping.is_set() or _exiting.is_set():
        raise ShuffledError("the loading was stopped")


def _until(stopping: threading.Event, batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        _check_running(stopping)
        yield batch


@contextlib.contextmanager
def _loading_thread() -> Iterator[tuple[UserThread, threading.Event]]:
    if _exiting.is_set():
        raise ShuffledError("nothing can be loaded while Python exits")
    jobs, stopping = UserThread(), threading.Event()
    thread = threading.Thread(None, jobs.serve, "shuffled-loading", [BaseException], daemon=True)
    thread.start()
    _threads.add(thread)
    try:
        yield jobs, stopping
    finally:
        stopping.set()
        jobs.close()


@atexit.register
def _stop_threads() -> None:
    """Python would end the threads wherever they are, which inside pyarrow aborts the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(MAX_PEER_TIMEOUT_S)


os.register_at_fork(after_in_child=_threads.clear)
