"""Loading shards from files, shared among the processes that need them.

A process claims a shard when one of its threads is free to start on it. All of this runs on the
library's own threads, so it goes on while the user's thread is elsewhere.
"""

import asyncio
import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any, NamedTuple

from shuffled.base.deadline import MAX_PEER_TIMEOUT_S
from shuffled.base.errors import ConflictError, DataLostError, ShuffledError
from shuffled.base.tasks import cancel
from shuffled.client.core.operation import Operation
from shuffled.client.core.user_thread import UserThread
from shuffled.client.core.writer import WriteContext, Writer
from shuffled.protocol import registry as m
from shuffled.protocol.registry import HEARTBEAT_S
from shuffled.rows.partitioners import SinglePartitioner

log = logging.getLogger("shuffled")

MAX_LOADS = 4  # of one shard by one wait, if it is lost again and again

_threads = weakref.WeakSet[threading.Thread]()
_exiting = threading.Event()


class Contents(NamedTuple):
    """Of each shard of a collection."""

    batches: Callable[[int], Awaitable[Iterable[Any]]]  # which a loading thread goes through
    name: Callable[[int], str]  # its files, for messages


class Loading:
    """One wait for all shards of a collection, which loads those that nobody else does."""

    def __init__(self, operation: Operation, context: WriteContext, contents: Contents) -> None:
        self._operation = operation
        self._session = operation.session
        self._context = context
        self._contents = contents
        self._deadline = operation.deadline()
        self._loads = Counter[int]()
        self._tasks: set[asyncio.Task[None]] = set()

    async def complete(self) -> None:
        """The first error of any thread ends them all."""
        try:
            async with asyncio.TaskGroup() as group:
                await self._claim_all(group)
                if self._tasks:  # which wait for their replicas, or were overtaken
                    await asyncio.wait(self._tasks, timeout=self._deadline.timeout_s)
                    await cancel(self._tasks)
        except BaseExceptionGroup as errors:
            error = errors.exceptions[0]
        else:
            return
        raise error

    async def _claim_all(self, group: asyncio.TaskGroup) -> None:
        operation, deadline, total = self._operation, self._deadline, self._operation.spec.outputs
        found = await operation.call(m.ClaimShard(operation.collection))
        while found.left:
            deadline.progress(found.idle_s)
            state = f"{total - found.left} of {total} shards are loaded"
            log.info("%s: %s", deadline.doing, state)
            if found.granted is not None and await self._take_thread():
                deadline.report(state)
                found = await self._claim(group)
                continue
            if found.granted is not None and not self._tasks:
                deadline.progress()  # the threads work for another wait, which watches them
            wait_s = min(deadline.poll_s, HEARTBEAT_S)
            found = await operation.call(m.ClaimShard(operation.collection, wait_s=wait_s))
            deadline.progress(found.idle_s)
            if found.left:
                deadline.check(state, "look at prepare and at the files, or pass a longer timeout")

    async def _take_thread(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                return await self._session.loading_threads.acquire()
        return False

    async def _claim(self, group: asyncio.TaskGroup) -> m.Shard:
        session, task = self._session, None
        hold = session.new_hold()

        def end(_: object = None) -> None:
            self._tasks = {each for each in self._tasks if each is not task}
            session.unhold(hold)
            session.loading_threads.release()

        try:
            found = await self._operation.call(m.ClaimShard(self._operation.collection, hold))
            if found.granted is not None:
                self._deadline.progress()
                self._tasks.add(task := group.create_task(self._load(found.granted, hold)))
                task.add_done_callback(end)
        finally:
            if task is None:
                end()
        return found

    async def _load(self, shard: int, hold: int) -> None:
        self._loads[shard] += 1
        if self._loads[shard] > MAX_LOADS:
            name, doing = self._contents.name(shard), self._deadline.doing
            raise DataLostError(f"gave up {doing}: {name} was lost {MAX_LOADS} times", [shard])
        renewal = asyncio.create_task(self._renew(shard, hold))
        try:
            with _loading_thread() as (thread, stopping):
                batches = _until(stopping, await self._contents.batches(shard))
                partitioner = SinglePartitioner()
                writer = Writer(self._operation, self._context, shard, batches, partitioner, thread)
                await writer.write(keep_existing=False)
        except DataLostError:
            pass  # its node has failed, and the shard is free to be claimed again
        except ConflictError as error:
            raise ConflictError(
                f"{self._contents.name(shard)} gave other rows than when it was first loaded into "
                f"{self._operation.locator.label}: make prepare deterministic, and change "
                "fingerprint whenever prepare or a file changes"
            ) from error
        finally:
            await cancel([renewal])

    async def _renew(self, shard: int, hold: int) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            with contextlib.suppress(ShuffledError):  # the write will meet the same trouble
                await self._operation.call(m.ClaimShard(self._operation.collection, hold, shard))


def _until(stopping: threading.Event, batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        if stopping.is_set() or _exiting.is_set():
            raise ShuffledError("the loading was stopped")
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
    """Python would end them wherever they are, which inside pyarrow aborts the process."""
    _exiting.set()
    for thread in list(_threads):
        thread.join(MAX_PEER_TIMEOUT_S)


os.register_at_fork(after_in_child=_threads.clear)
