"""The handle of a queue, for asyncio."""

import asyncio
import contextlib
import itertools
import logging
import traceback
from collections.abc import AsyncIterable, Iterable, Mapping
from typing import Any, Self, TypeVar

from shuffled.base.checks import check_int, check_seconds
from shuffled.base.errors import ShuffledError
from shuffled.base.wording import counted
from shuffled.client.core.handle import Handle, reason_of
from shuffled.client.core.reference import Reference
from shuffled.client.core.user_thread import from_any_thread, user_thread
from shuffled.client.queue.encoding import Encoded, Grouper, encode
from shuffled.client.queue.keys import Key, pack_key
from shuffled.client.queue.loader import QueueLoader, View
from shuffled.client.queue.putting import Putting
from shuffled.client.queue.senders import senders_of
from shuffled.loader.launchers import check_ranks
from shuffled.protocol.codec import Reply, Request
from shuffled.protocol.kinds import queue as q
from shuffled.protocol.kinds.queue import MAX_OFFERED_ITEMS

log = logging.getLogger("shuffled")

K = TypeVar("K", bound=Key)

ABORT_ON_EXIT_S = 10.0  # A job that has failed must not wait long for a registry that is gone.


async def open_queue(reference: Reference[q.QueueSpec]) -> "Queue":
    counts = await (await reference.begin("opening")).call(q.Count(reference.id, None))
    return Queue(reference, counts.aborts)


class Queue(Handle[q.QueueSpec]):
    """A queue carries items from producers to the ranks of a trainer. `Client.queue` makes one.

    An item stays until the trainer commits a checkpoint that lies after it. An exception that
    leaves a `with` block on the queue aborts it. A handle can be pickled.
    """

    def __init__(self, reference: Reference[q.QueueSpec], aborts: int) -> None:
        super().__init__(reference)
        self._access = q.Access(reference.id, aborts)
        self._view = View(reference, self._access, 0)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._reference, self._access.aborts)

    def __repr__(self) -> str:
        return f"<{self._label}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        is_clean_exit = isinstance(error, SystemExit) and not error.code
        if error is None or is_clean_exit or isinstance(error, GeneratorExit):
            return
        reason = reason_of("".join(traceback.format_exception_only(error)).strip())
        if isinstance(error, asyncio.CancelledError):
            reason = "its task was cancelled, as by Ctrl-C"
        timeout_s = min(ABORT_ON_EXIT_S, self._reference.connector.options.timeout_s)
        try:
            operation = await self._reference.begin("aborting", timeout_s)
            await operation.call(q.AbortHandles(self._access, reason))
        except ShuffledError as failure:
            if type(failure) is not type(error):
                log.warning("the other side of %s has not heard why: %s", self._label, failure)

    async def _call(self, verb: str, request: Request[Reply]) -> Reply:
        return await (await self._reference.begin(verb)).call(request)

    async def put(
        self,
        value: Any,
        *,
        key: Key | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> bool:
        """Add an item, and wait while `capacity` items are unread.

        On return the item has its replicas and outlives this process, and its arrays may be reused.

        Args:
            value: Anything that `Client.put` takes.
            key: Text, bytes, an integer or a tuple of those, which tells the item from all others.
            version: An integer for `discard`, such as that of the weights which made the item.
            timeout: Seconds without a trainer's step after which to give up. By default the
                client's.

        Returns:
            True, unless the queue has seen the key. Then nothing is stored. The key of a lost item
                restores that item in its place.

        Raises:
            DeadlineError: The queue has stayed full. Nothing is stored.
            OutOfSpaceError: No node has room beside the items that are not yet committed.
            ConflictError: The queue is finished.
            AbortedError: The queue was aborted after this handle was opened.
        """
        item = value if isinstance(value, Encoded) else encode(value, key)
        call = await self._begin_putting(version, timeout)
        await call.put([item])
        return call.stored[0]

    async def put_many(
        self,
        values: Iterable[Any] | AsyncIterable[Any],
        *,
        keys: Iterable[Key | None] | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> list[bool]:
        """Add many items in their order, as `put` would, but with one request for many of them.

        There may be more of them than `capacity`. If the call fails, the first of them may have
        been stored, and with `keys` it can simply be made again.

        Args:
            values: The values. An iterator is consumed in bounded memory.
            keys: The key of each value.
            version: The version of all of them.
            timeout: Seconds without a trainer's step after which to give up. By default the
                client's.

        Returns:
            For each value, what `put` would have returned.

        Raises:
            DeadlineError: The queue has stayed full.
            OutOfSpaceError: No node has room beside the items that are not yet committed.
            ConflictError: The queue is finished.
            AbortedError: The queue was aborted after this handle was opened.
        """
        if isinstance(values, str | bytes | Mapping):
            raise TypeError(f"values is one {type(values).__name__}: pass a list, or call put")
        call = await self._begin_putting(version, timeout)
        with from_any_thread(values) as plain, user_thread() as thread:
            try:
                async with contextlib.aclosing(Grouper(plain, keys).groups(thread)) as groups:
                    async for group in groups:
                        await call.put(group)
            except Exception as error:
                if call.stored:
                    error.add_note(
                        f"put_many had put the first {counted(len(call.stored), 'item')}"
                    )
                raise
        return call.stored

    async def _begin_putting(self, version: int | None, timeout: float | None) -> Putting:
        operation = await self._reference.begin("putting into", timeout)
        return Putting(operation, self._access, _check_version(version, "version"))

    async def missing(self, keys: Iterable[K]) -> list[K]:
        """Find what producers have yet to put.

        Args:
            keys: The keys to ask about.

        Returns:
            Those that the queue has not seen, or whose items it has discarded or lost, in their
                order.
        """
        if isinstance(keys, str | bytes):
            raise TypeError("keys must be a list of keys, and cannot be a single key")
        found, rest = list[K](), iter(keys)
        with user_thread() as thread:
            while page := await thread.run(lambda: list(itertools.islice(rest, MAX_OFFERED_ITEMS))):
                request = q.FindMissing(self._access, list(map(pack_key, page)))
                found += [page[index] for index in await self._call("looking at", request)]
        return found

    async def finish(self) -> None:
        """Say that no more items come, once all producers are done. Loaders then yield the rest."""
        await self._call("finishing", q.FinishQueue(self._access))

    async def loader(
        self,
        batch_size: int,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        timeout: float | None = None,
    ) -> QueueLoader:
        """Make a loader for one rank, which begins at the last commit.

        The lists of all ranks at one step, joined in the order of the ranks, are the next items.
        The last step of a finished queue may be shorter, and may give a rank an empty list.

        Args:
            batch_size: The number of items that a rank gets at each step, alike on all ranks.
            rank: This process's number, from 0 to `world_size - 1`. A job of several ranks must
                pass it.
            world_size: The number of processes that share each step.
            timeout: Seconds without a new item after which a step gives up. By default the
                client's.

        Returns:
            An iterator over lists of `QueueItem`.

        Raises:
            ValueError: A step of all ranks has more items than `capacity`.
        """
        share = q.Share(
            check_int(batch_size, "batch_size", 1, 2**31), *check_ranks(rank, world_size)
        )
        timeout_s = None if timeout is None else check_seconds(timeout, "timeout")
        if share.step_items > (capacity := (await self._count()).capacity):
            raise ValueError(
                f"a step takes {share.step_items} items, and {self._label} holds only {capacity} "
                "unread ones: lower batch_size, or create the queue with a larger capacity"
            )
        return QueueLoader(self._view, share, timeout_s)

    async def _count(self) -> q.Counts:
        counts = await self._call("looking at", q.Count(*self._access))
        self._view.committed = counts.committed
        return counts

    async def unread(self) -> int:
        """Count the items that no step has had yet. On a blocking handle, `len` does the same.

        Returns:
            Their number.
        """
        return (await self._count()).unread

    async def commit(self, state: Mapping[str, Any]) -> None:
        """Free the items before a checkpoint. Call this once all ranks have saved it durably.

        Args:
            state: A loader's `state_dict`. If a later one was committed, nothing changes.

        Raises:
            ValueError: The state is of another queue.
        """
        position = self._view.position_of(state)
        await self._call("committing", q.CommitPosition(self._access, position))
        self._view.committed = max(self._view.committed, position)

    async def discard(
        self, before: int | None = None, after: int | None = None, *, lost: bool = False
    ) -> int:
        """Drop unread items by their version. Their keys may be put again.

        Items without a version stay, and so do those that a step has had.

        Args:
            before: Drop the versions below this one, as they are stale.
            after: Drop the versions above this one, as the run has gone back to it. This includes
                the items of puts that are waiting for room.
            lost: Also give up all items that are lost, whether or not a step has had them.

        Returns:
            The number of items that were dropped.
        """
        if before is None and after is None and not lost:
            raise ValueError("pass before, after or lost=True, to say what to discard")
        versions = _check_version(before, "before"), _check_version(after, "after")
        operation = await self._reference.begin("discarding from")
        with senders_of(operation.session).lend() as sender:
            ticket = sender.next_ticket()
            return await operation.call(q.DiscardItems(self._access, ticket, *versions, bool(lost)))

    async def abort(self, reason: object) -> None:
        """Make every waiting and later call of the open handles fail with `AbortedError`.

        The items stay, and a handle that is opened later works, so the job can resume.

        Args:
            reason: Text or an exception, which the other processes see in their errors.
        """
        await self._call("aborting", q.AbortHandles(self._access, reason_of(reason)))


def _check_version(version: int | None, what: str) -> int | None:
    return None if version is None else check_int(version, what, -(2**63), 2**63 - 1)
