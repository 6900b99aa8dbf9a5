"""Putting items: their values go to a node as one output, which is then offered to the queue."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import AsyncGenerator
from typing import NamedTuple

from shuffled.base.deadline import Deadline
from shuffled.base.errors import DataLostError, JournalFullError, OutOfSpaceError
from shuffled.base.units import KIB
from shuffled.client.core.payloads import EncodedValue
from shuffled.client.core.reference import Operation
from shuffled.client.core.user_thread import user_thread
from shuffled.client.queue.encoding import OUTPUT_BYTES, Encoded
from shuffled.client.queue.senders import Sender, senders_of
from shuffled.protocol.kinds import queue as q
from shuffled.protocol.registry import Destination
from shuffled.rows import ranges
from shuffled.rows.stored import values
from shuffled.rows.stored.outputs import OutputBuffers
from shuffled.transfer.upload import MAX_RESTARTS

_ASK_AFTER_S = 1.0
_JOIN_BELOW_BYTES = 64 * KIB  # A copy costs less than handling each of many such short views.


class _Output(NamedTuple):
    """This is the `Payload` with the values of some items."""

    items: list[Encoded]
    can_replay: bool = True

    async def pieces(self) -> AsyncGenerator[OutputBuffers]:
        views = [view for item in self.items for view in item.views]
        if 1 < len(views) > sum(map(len, views)) // _JOIN_BELOW_BYTES:
            ranges.keep_steps_on_the_heap()
            views = [memoryview(b"".join(views))]
        encoded = values.write_raw(views)
        while True:
            yield next(encoded)


class Putting:
    """This class puts the items of one call. `stored` says what has become of those so far."""

    def __init__(self, operation: Operation, access: q.Access, version: int | None) -> None:
        self.stored: list[bool] = []
        self._operation = operation
        self._session = operation.session
        self._access = access
        self._version = version

    async def put(self, items: list[Encoded]) -> None:
        deadline, senders = self._operation.deadline(), senders_of(self._session)
        turns, done = senders.turns(self._access.queue), len(self.stored)
        has_turn = await self._wait_for_turn(turns, items, deadline)
        try:
            with senders.lend() as sender:
                await self._put(items, sender, deadline)
        except JournalFullError:
            raise
        except OutOfSpaceError as error:
            left = items[len(self.stored) - done :]
            if (need := await self._ask_need(left, deadline)).adds or need.restores:
                advice = "a queue's items take room until a trainer calls commit with a later state"
                error.args = (f"{error}; {advice}",)
                raise
            self.stored += [False] * len(left)
        finally:
            if has_turn:
                turns.release()

    async def _wait_for_turn(
        self, turns: asyncio.Semaphore, items: list[Encoded], deadline: Deadline
    ) -> bool:
        """Take a turn, or return False for a put that need not wait behind those that need room."""
        if not turns.locked():
            return await turns.acquire()
        wait_s = min(deadline.poll_s, _ASK_AFTER_S)
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await turns.acquire()
                    deadline.progress()
                    return True
            if (need := await self._ask_need(items, deadline)).restores or not need.adds:
                return False
            deadline.progress(need.delay.idle_s)
            deadline.check(need.delay.reason)
            wait_s = deadline.poll_s

    async def _ask_need(self, items: list[Encoded], deadline: Deadline) -> q.Need:
        request = q.AskNeed(self._access, [item.key for item in items])
        return await self._session.registry.call(request, deadline)

    async def _put(self, items: list[Encoded], sender: Sender, deadline: Deadline) -> None:
        ticket, losses = sender.next_ticket(), 0
        output, places = _lay_out(items)
        try:
            is_sent = False
            while items:
                producer = self._session.process_name
                offer = q.Offer(self._access, ticket, output, places, self._version, producer)
                if is_sent:
                    receipt = await self._enqueue(offer, deadline)
                else:
                    receipt, is_sent = await self._send(offer, items, deadline), True
                if receipt:
                    self.stored += map(bool, receipt)
                    items, places = items[len(receipt) :], places[len(receipt) :]
                    ticket, losses = sender.next_ticket(), 0
                elif receipt is None:
                    if (losses := losses + 1) > MAX_RESTARTS:
                        raise DataLostError(
                            f"while {deadline.doing}, the data was lost {losses} times after it "
                            "was sent: put it again"
                        )
                    (output, places), is_sent = _lay_out(items), False
        except BaseException:
            self._session.tell(q.Withdraw(self._access.queue, ticket, output))
            raise

    async def _send(self, offer: q.Offer, items: list[Encoded], deadline: Deadline) -> bytes:
        destination = Destination(self._access.queue, offer.output, attachment=offer.attachment())
        upload = self._session.upload(destination, offer.output, deadline)
        upload.must_last = True
        if items[0].size_bytes < OUTPUT_BYTES:
            await upload.run(_Output(items))
        else:
            with user_thread() as thread:
                await upload.run(
                    EncodedValue(lambda: values.write_raw(items[0].views), thread, True)
                )
        return upload.receipt

    async def _enqueue(self, offer: q.Offer, deadline: Deadline) -> bytes | None:
        """Wait until the queue takes some items. Return None if their output is lost."""
        while True:
            request = q.Enqueue(offer, wait_s=deadline.poll_s)
            answer = await self._session.registry.call(request, deadline)
            if answer.delay is None:
                deadline.progress()
                return answer.receipt or None
            deadline.progress(answer.delay.idle_s)
            deadline.check(answer.delay.reason)


def _lay_out(items: list[Encoded]) -> tuple[int, tuple[q.NewItem, ...]]:
    """Choose the number of a new output, and the place of each item in it."""
    offsets = itertools.accumulate([item.size_bytes for item in items], initial=0)
    places = [
        q.NewItem(offset, item.size_bytes, item.footer_bytes, item.key)
        for offset, item in zip(offsets, items, strict=False)
    ]
    return secrets.randbits(63), tuple(places)
