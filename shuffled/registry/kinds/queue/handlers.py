"""The registry's answers to the requests of a queue. No I/O."""

import math

from shuffled.base.errors import (
    ConflictError,
    OutOfSpaceError,
    ReleasedError,
)
from shuffled.base.wording import counted
from shuffled.protocol.common import Located
from shuffled.protocol.kinds import queue as m
from shuffled.protocol.kinds.queue import MAX_ITEMS, MAX_LOST_KEYS
from shuffled.protocol.registry import MAX_REASON_CHARS
from shuffled.registry.collections import Collections
from shuffled.registry.handlers import Blocked, handler
from shuffled.registry.kinds.queue.items import HOLE
from shuffled.registry.kinds.queue.sides import Side
from shuffled.registry.kinds.queue.state import QueueState
from shuffled.registry.locating import Locating
from shuffled.registry.model import Peer

_MOST_PREVIEWED = 4096  # items of all ranks, which the first step may exceed
_SHOWN_REASON_CHARS = 200
_SILENT_NODE = m.Delay("a node with some of the items has stopped answering", math.inf)


class QueueHandlers:
    """This class answers the producers and the trainers of queues."""

    def __init__(self, collections: Collections, locating: Locating) -> None:
        self._collections = collections
        self._is_gone = locating.is_gone

    def _queue(self, access: m.Access) -> QueueState:
        queue = self._collections.get_as(QueueState, access.queue)
        queue.check_access(access.aborts)
        return queue

    @handler
    def _count(self, request: m.Count, peer: Peer, now: float) -> m.Counts:
        queue = self._collections.get_as(QueueState, request.queue)
        if request.aborts is not None:
            queue.check_access(request.aborts)
        self._collections.free_spent(queue, now)
        return m.Counts(queue.record.aborts, queue.marks.committed, queue.unread, queue.capacity)

    @handler
    def _abort(self, request: m.AbortHandles, peer: Peer, now: float) -> None:
        queue = self._collections.get_as(QueueState, request.access.queue)
        # A handle that has been aborted must not end the job that has resumed since.
        if request.access.aborts >= queue.record.aborts:
            queue.abort_handles(f"{request.reason[:MAX_REASON_CHARS]} (from {peer})")
            start = request.reason[:_SHOWN_REASON_CHARS]
            queue.effects.tell("queue_aborted", f"{peer} aborted {queue.full_label}: {start!r}")

    # Producing.

    @handler
    def _enqueue(self, request: m.Enqueue, peer: Peer, now: float) -> m.Enqueued | Blocked:
        offer = request.offer
        queue = self._collections.get_as(QueueState, offer.access.queue)
        queue.producers.end_wait(peer)
        is_repeat = queue.receipts.find(offer.ticket) is not None
        if not is_repeat:
            queue.check_access(offer.access.aborts)
        receipt = queue.enqueue(offer, self._is_gone, now, can_come_in=True)
        output = queue.outputs.get(offer.output)
        if is_gone := not receipt and (output is None or self._is_gone(output)):
            queue.end_offer(offer.output)
        self._collections.free_spent(queue, now)
        if receipt or is_repeat or is_gone:
            return m.Enqueued(receipt)
        key = offer.items[0].key
        if not (output and output.has_live_copy) or (key and key in queue.items.by_key):
            if request.wait_s:
                return _await_node(queue)
            return m.Enqueued(b"", delay=_SILENT_NODE)
        if queue.record.is_finished:
            raise ConflictError(
                f"{queue} is finished, so it takes no new items, and no discarded ones either: "
                "release it, or use another name"
            )
        if queue.unread < queue.capacity:
            raise OutOfSpaceError(f"{queue} holds {MAX_ITEMS} items, which is the limit")
        queue.producers.begin_wait(peer, request.wait_s, now)
        if request.wait_s:
            return Blocked(
                queue.room, lambda: f"room in {queue.full_label}, which a trainer must make"
            )
        state = f"it is full with {counted(queue.unread, 'unread item')}"
        gone = filter(self._is_gone, map(queue.outputs.__getitem__, queue.without_copy))
        if lost := queue.count_items(list(gone)):
            state += f", and has lost {lost} (put those first, or call discard(lost=True))"
        return m.Enqueued(b"", delay=_delay(queue, peer, state, queue.trainers, now))

    @handler
    def _withdraw(self, request: m.Withdraw, peer: Peer, now: float) -> None:
        queue = self._collections.get_as(QueueState, request.queue)
        if queue.receipts.find(request.ticket) is None:
            queue.receipts.add(request.ticket, b"")
        queue.end_offer(request.output)
        queue.producers.end_wait(peer)
        self._collections.free_spent(queue, now)

    @handler
    def _ask_need(self, request: m.AskNeed, peer: Peer, now: float) -> m.Need:
        queue = self._queue(request.access)
        keys = [key for key in request.keys if key is None or queue.is_missing(key, self._is_gone)]
        lost = sum(key in queue.items.by_key for key in keys)
        state = f"it has {counted(queue.unread, 'unread item')}, and earlier puts come first"
        return m.Need(lost < len(keys), lost > 0, _delay(queue, peer, state, queue.trainers, now))

    @handler
    def _find_missing(self, request: m.FindMissing, peer: Peer, now: float) -> list[int]:
        queue = self._queue(request.access)
        return [n for n, key in enumerate(request.keys) if queue.is_missing(key, self._is_gone)]

    @handler
    def _finish(self, request: m.FinishQueue, peer: Peer, now: float) -> None:
        if not (queue := self._queue(request.access)).record.is_finished:
            queue.effects.check_room()
            queue.update(is_finished=True)
            queue.wake_all()

    # Reading.

    @handler
    def _take_step(self, request: m.TakeStep, peer: Peer, now: float) -> m.Taken | Blocked:
        queue, share, position = self._queue(request.access), request.share, request.position
        _check_position(queue, position)
        if share.step_items > queue.capacity:
            raise ConflictError(
                f"{queue} was given a capacity of {queue.capacity}, so a step of "
                f"{share.step_items} items would never be whole: state the same capacity everywhere"
            )
        queue.enter(request)
        queue.trainers.end_wait(peer)
        items, first = queue.items.all, queue.items.index(position)
        step = items[first : first + share.step_items]
        if queue.lost_among(step, self._is_gone):
            lost = queue.lost_among(items[first:], self._is_gone)
            keys = [item.key for item in lost[:MAX_LOST_KEYS]]
            return m.Taken(loss=m.Loss(queue.outputs[lost[0].output].loss, keys, len(lost)))
        end = step[-1].position + 1 if step else position
        if len(step) < share.step_items and not queue.record.is_finished:
            queue.trainers.begin_wait(peer, request.wait_s, now)
            if request.wait_s:
                return Blocked(queue, lambda: f"a producer to put items into {queue.full_label}")
            state = f"a step takes {counted(share.step_items, 'item')}, and it has {len(step)}"
            state += " and is not finished"
            return m.Taken(delay=_delay(queue, peer, state, queue.producers, now))
        if end > queue.marks.handed and not queue.is_readable(step):
            if request.wait_s:
                return _await_node(queue)
            return m.Taken(delay=_SILENT_NODE)
        queue.hand_out(end, str(peer), now)
        own = [item for item in step[share.within(len(step))] if item.output != HOLE]
        return m.Taken(m.Step(own, end, len(items) - first - len(step), queue.marks.recuts))

    @handler
    def _preview(self, request: m.PreviewSteps, peer: Peer, now: float) -> m.Previewed:
        queue, size = self._queue(request.access), request.share.step_items
        items, first = queue.items.all, queue.items.index(request.position)
        part, found, end = request.share.within(size), list[m.Item](), request.position
        left_bytes, most = request.most_bytes, _MOST_PREVIEWED * request.share.world_size
        for start in range(first, min(len(items) - size + 1, first + most), size):
            own = items[start + part.start : start + part.stop]
            left_bytes -= sum([item.size_bytes for item in own])
            if left_bytes < 0 and start > first:
                break
            found += own
            end = items[start + size - 1].position + 1
        if not queue.is_readable(found):
            return m.Previewed([], request.position)
        return m.Previewed([item for item in found if item.output != HOLE], end)

    @handler
    def _locate(self, request: m.LocateOutputs, peer: Peer, now: float) -> Located | Blocked:
        queue = self._queue(request.access)
        outputs = [queue.outputs.get(number) for number in request.outputs]
        # An output that was freed counts as lost, and the loader then asks for its step again.
        if lost := [n for n, each in enumerate(outputs) if each is None or self._is_gone(each)]:
            return Located(0, 0.0, lost, "", None)
        if request.wait_s and queue.table_version == request.known_version:
            return _await_node(queue)
        return Located(len(outputs), 0.0, [], "", queue.table_of(list(filter(None, outputs)), []))

    # Freeing.

    @handler
    def _commit(self, request: m.CommitPosition, peer: Peer, now: float) -> None:
        queue = self._queue(request.access)
        _check_position(queue, max(request.position, queue.marks.committed))
        queue.commit(request.position)
        self._collections.free_spent(queue, now)

    @handler
    def _discard(self, request: m.DiscardItems, peer: Peer, now: float) -> int:
        queue = self._queue(request.access)
        if (receipt := queue.receipts.find(request.ticket)) is not None:
            return int.from_bytes(receipt)
        if count := queue.discard(request, self._is_gone):
            queue.receipts.add(request.ticket, count.to_bytes(4))
        self._collections.free_spent(queue, now)
        return count


def _check_position(queue: QueueState, position: int) -> None:
    if position < queue.marks.committed:
        raise ReleasedError(m.explain_commit(str(queue), position, queue.marks.committed))
    if position > queue.marks.handed:
        raise ConflictError(
            f"the state is at position {position} of {queue}, which has handed out only "
            f"{queue.marks.handed}: the registry may have been started with an older journal"
        )


def _delay(queue: QueueState, peer: Peer, state: str, awaited: Side, now: float) -> m.Delay:
    """Say whom a peer waits for."""
    news = awaited.describe(now, queue.is_restored)
    if queue.holds == sum(each is queue for each in peer.holds.values()):
        news += ", and no other client has the queue open"
    if reasons := queue.record.reasons:
        news += f"; before this handle was opened, the queue was aborted: {reasons[-1]}"
    return m.Delay(f"{state}, so it waits for a {awaited.role}; {news}", now - awaited.progress_at)


def _await_node(queue: QueueState) -> Blocked:
    return Blocked(queue, lambda: f"a silent node of {queue.full_label}")
