"""A client's side of claims, and the one loop that produces what a collection is missing."""

import abc
import asyncio
import contextlib
import logging
import secrets
from collections import Counter
from typing import ClassVar

from shuffled.base.deadline import Deadline
from shuffled.base.errors import DataLostError, ShuffledError
from shuffled.base.tasks import cancel
from shuffled.client.core.reference import Operation
from shuffled.client.core.session import Session
from shuffled.protocol.claims import AnyWork, Claim, Claimed, Unclaim
from shuffled.protocol.registry import HEARTBEAT_S

log = logging.getLogger("shuffled")


class Claimant:
    """This class claims one item of some work, and renews that claim until `release`."""

    def __init__(self, session: Session, work: AnyWork) -> None:
        self._session = session
        self._work = work
        self._id = secrets.randbits(63)
        self._item: int | None = None
        self._renewal: asyncio.Task[None] | None = None

    async def take(self, deadline: Deadline) -> Claimed:
        """Ask for a free item. A claimant that has one asks whether it is still its own.

        This never waits at the registry, where it could win an item after `release`.
        """
        request = Claim(self._work, self._id, self._item)
        claimed = await self._session.registry.call(request, deadline)
        if claimed.item is not None and self._renewal is None:
            self._item, self._renewal = claimed.item, self._session.start(self._renew())
        return claimed

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            with contextlib.suppress(ShuffledError):  # the work will meet the same trouble
                await self.take(self._session.deadline("renewing a claim"))

    def release(self) -> None:
        if self._renewal:
            self._renewal.cancel()
        if self._session.registry.channel:  # else the claim ends with its connection
            self._session.tell(Unclaim(self._id))


class Producer(abc.ABC):
    """This class waits until nothing of some work is left, and meanwhile does what nobody else has
    claimed.

    With `slots`, it does as many items at once as it can get slots, and its timeout also covers its
    own items. Without, it does one at a time in the caller's task, however long that takes.
    """

    max_attempts: ClassVar[int]  # at one item, if what it has produced is lost again and again

    def __init__(
        self, operation: Operation, work: AnyWork, slots: asyncio.Semaphore | None
    ) -> None:
        self._operation = operation
        self._work = work
        self._slots = slots
        self._attempts = Counter[int]()
        self._tasks: set[asyncio.Task[None]] = set()

    @abc.abstractmethod
    async def produce(self, item: int) -> None:
        """Do an item. After a `DataLostError`, the item is simply free to be claimed again."""

    @abc.abstractmethod
    def describe(self, claimed: Claimed) -> str:
        """Say for the log what is being waited for."""

    @abc.abstractmethod
    def timed_out(self, summary: str, claimed: Claimed) -> ShuffledError:
        """Return the error for a wait in which nobody has made progress."""

    @abc.abstractmethod
    def lost_again(self, item: int, claimed: Claimed) -> DataLostError:
        """Return the error for an item that is missing after `max_attempts`."""

    async def run(self) -> None:
        """The first error of any item ends them all."""
        deadline = self._operation.deadline()
        try:
            async with asyncio.TaskGroup() as group:
                await self._claim_all(group, deadline)
                if self._tasks:  # which wait for their replicas, or were overtaken
                    await asyncio.wait(self._tasks, timeout=deadline.timeout_s)
                    await cancel(self._tasks)
        except BaseExceptionGroup as errors:
            error = errors.exceptions[0]
        else:
            return
        raise error

    async def _claim_all(self, group: asyncio.TaskGroup, deadline: Deadline) -> None:
        claimed = await self._operation.call(Claim(self._work))
        while claimed.left:
            deadline.progress(claimed.idle_s)
            if self._slots:
                log.info("%s: %s", deadline.doing, self.describe(claimed))
                deadline.report(self.describe(claimed))
            if claimed.item is not None and await self._take_slot():
                claimed = await self._claim_one(group, deadline)
                continue
            if claimed.item is not None and not self._tasks:
                deadline.progress()  # the slots work for another wait, which watches them
            wait_s = min(deadline.poll_s, HEARTBEAT_S)  # no news comes when a claim lapses
            claimed = await self._operation.call(Claim(self._work, wait_s=wait_s))
            deadline.progress(claimed.idle_s)
            if claimed.left and (self._slots or claimed.item is None):
                if deadline.expired:
                    raise self.timed_out(deadline.summary(self.describe(claimed)), claimed)
                deadline.report(self.describe(claimed))

    async def _take_slot(self) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HEARTBEAT_S):
                return self._slots is None or await self._slots.acquire()
        return False

    async def _claim_one(self, group: asyncio.TaskGroup, deadline: Deadline) -> Claimed:
        """The slot and the claim end with the item, even if its task never begins."""
        claimant, task = Claimant(self._operation.session, self._work), None

        def end(_: object = None) -> None:
            self._tasks = {each for each in self._tasks if each is not task}
            claimant.release()
            if self._slots:
                self._slots.release()

        try:
            claimed = await claimant.take(self._operation.deadline())
            if claimed.item is not None:
                attempt = self._attempt(claimed.item, claimed)
                if self._slots:
                    self._tasks.add(task := group.create_task(attempt))
                    task.add_done_callback(end)
                else:
                    await attempt
                deadline.progress()
        finally:
            if task is None:
                end()
        return claimed

    async def _attempt(self, item: int, claimed: Claimed) -> None:
        if self._attempts[item] == self.max_attempts:
            raise self.lost_again(item, claimed)
        self._attempts[item] += 1
        with contextlib.suppress(DataLostError):
            await self.produce(item)
