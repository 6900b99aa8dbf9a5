"""The requests by which a writer builds up one copy on one node."""

import contextlib
import functools
import secrets
import time
from collections import deque
from collections.abc import Callable

from shuffled.base.deadline import DISCARD_S, Deadline
from shuffled.base.errors import ShuffledError
from shuffled.base.tasks import pop
from shuffled.net.blocking_socket import MAX_VIEWS
from shuffled.net.connection import Connection
from shuffled.protocol.codec import Answer, replace
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.frames import CHUNK_BYTES
from shuffled.protocol.node import (
    MAX_SEGMENT_BYTES,
    Append,
    Borrow,
    Discard,
    Finish,
    LentAhead,
    Read,
)
from shuffled.protocol.registry import Committed
from shuffled.rows import checksums, ranges
from shuffled.rows.ranges import Extents
from shuffled.transfer.arenas import MIN_LOAN_BYTES, Loan
from shuffled.transfer.receiving import extent_list, receive
from shuffled.transfer.routes import Routes, blaming, stripe_bytes
from shuffled.transfer.shortcuts import LOAN_IDLE_S, Shortcut


class PartialCopy:
    """This class builds up a copy on one node, which keeps it while the connection is open."""

    def __init__(
        self,
        routes: Routes,
        node: NodeInfo,
        deadline: Deadline,
        report_progress: Callable[[], None],
    ) -> None:
        self._deadline = deadline
        self._report_progress = report_progress
        self.node = node
        self.size_bytes = 0
        self._routes = routes
        self._copy_id = secrets.randbits(63)
        self._connection: Connection | None = None
        self._is_begun = False  # The node may keep something, even if no append has succeeded.
        self._answered: set[int] | None = None  # the segments that an append has stored so far

    async def _connected(self, peer_timeout_s: float) -> Connection:
        if self._connection is None or not self._connection.stream.is_open:
            self.release()
            self._connection = await self._routes.take(self.node, peer_timeout_s)
        self._connection.peer_timeout_s = peer_timeout_s
        return self._connection

    async def append(
        self, views: list[memoryview], finish: Finish | None, peer_timeout_s: float
    ) -> Committed | None:
        """Add up to `MAX_ROUND_BYTES`. After a failure, the same bytes may be added again."""
        size_bytes = sum(map(len, views))
        # A repeat must cut the same segments, so this depends on nothing that could change.
        is_near = self._routes.is_near(self.node)
        step_bytes = MAX_SEGMENT_BYTES if is_near else stripe_bytes(size_bytes)
        with blaming(self.node), (connection := await self._connected(peer_timeout_s)).exchange():
            if size_bytes <= step_bytes:
                answer = await self._append(connection, 0, views, finish)
            else:
                answer = await self._append_all(connection, views, step_bytes)
                if finish and not answer.error:
                    ending = Append(self.node.incarnation, self._copy_id, 0, 0, finish)
                    await connection.request(replace(ending, offset=self.size_bytes + size_bytes))
                    answer = await connection.next_answer()
        with blaming(self.node):
            committed: Committed | None = answer.result(Append.reply_type)
        self.size_bytes, self._answered = self.size_bytes + size_bytes, None
        return committed

    async def write_whole(
        self, shortcut: Shortcut, views: list[memoryview], finish: Finish
    ) -> Committed | None:
        """Send a small output as its only segment, in one round trip if such writes come often."""
        connection, size_bytes = shortcut.connection, finish.seal.size_bytes
        connection.peer_timeout_s = self._deadline.peer_timeout_s
        loan, shortcut.loan, next_bytes = shortcut.loan, None, 0
        if size_bytes >= MIN_LOAN_BYTES and connection.stream.is_unix:
            before, shortcut.filled_at = shortcut.filled_at, time.monotonic()
            if shortcut.filled_at < before + LOAN_IDLE_S:
                next_bytes = size_bytes + size_bytes // 8
        with blaming(self.node):
            with connection.exchange():
                answer = await self._append(connection, 0, views, finish, loan, next_bytes)
            reply: Committed | LentAhead | None = answer.result(Append.reply_type)
        if not isinstance(reply, tuple):
            return reply
        shortcut.loan = Loan(reply[1], next_bytes)
        return reply[0]

    async def _append_all(
        self, own: Connection, views: list[memoryview], step_bytes: int
    ) -> Answer:
        """Send segments over several connections. Return the first refusal, if there is one.

        The first segment goes over the copy's own connection, which alone keeps it on the node. So
        does all of a repeat, as a link that often breaks gets one segment through sooner than many.
        """
        if not self.size_bytes or self._answered is not None:
            self._is_begun = True  # An empty segment creates the copy, or claims it again.
            if (answer := await self._append(own, 0, [], None)).error:
                return answer
        segments = dict(enumerate(ranges.recut(views, step_bytes)))
        count = len(segments) if self._answered is None else 1
        answered = self._answered = self._answered or set()
        waiting = deque(number for number in segments if number not in answered)
        refusals: dict[int, Answer] = {}

        async def append_in_turn(connection: Connection) -> None:
            while (number := pop(waiting)) is not None:
                answer = await self._append(connection, number * step_bytes, segments[number], None)
                if answer.error:
                    refusals[number] = answer
                    waiting.clear()
                else:
                    answered.add(number)
                    if self.size_bytes:  # Else a failure makes the write start over.
                        self._deadline.progress()

        await self._routes.in_stripes(own, self.node, count, append_in_turn)
        return refusals[min(refusals)] if refusals else Answer(0)

    async def _append(
        self,
        connection: Connection,
        ahead_bytes: int,
        views: list[memoryview],
        finish: Finish | None,
        loan: Loan | None = None,
        next_loan_bytes: int = 0,
    ) -> Answer:
        size_bytes, offset = sum(map(len, views)), self.size_bytes + ahead_bytes
        place = self.node.incarnation, self._copy_id, offset, size_bytes
        request = Append(*place, finish, False, ahead_bytes, next_loan_bytes)
        is_long = size_bytes >= MIN_LOAN_BYTES
        if is_long and await self._write_shared(connection, request, views, loan):
            await connection.request(replace(request, borrowed=True))
        elif size_bytes:
            await connection.off_loop(functools.partial(self._send, request, views), size_bytes)
        else:
            await connection.request(request)
        return await connection.next_answer()

    async def _write_shared(
        self, connection: Connection, segment: Append, views: list[memoryview], loan: Loan | None
    ) -> bool:
        """Put the segment into the node's memory, if that is shared and has room."""
        arena = self._routes.arena_of(self.node) if connection.stream.is_unix else None
        if arena is None:
            return False
        base = loan.base if loan and segment.size_bytes <= loan.size_bytes else None
        if base is None:
            wanted = replace(segment, finish=None)
            if (base := await connection.call(Borrow(self.node.incarnation, wanted))) is None:
                return False
        await arena.write(connection, base, segment, views)
        self._report_progress()
        return True

    async def _send(self, request: Append, views: list[memoryview], connection: Connection) -> None:
        connection.request_with_chunk(request)
        for number, chunk in enumerate(ranges.recut(views, CHUNK_BYTES)):
            position = request.offset + number * CHUNK_BYTES
            checksum = functools.partial(checksums.of_views, position)
            parts = chunk if len(chunk) <= MAX_VIEWS else [b"".join(chunk)]
            await connection.send_chunk(parts, self._routes.compression, checksum)
            self._report_progress()

    async def read(self, offset: int, size_bytes: int, peer_timeout_s: float) -> memoryview:
        extents, data = Extents.of(self._copy_id, offset, size_bytes), ranges.allocate(size_bytes)
        request = Read(self.node.incarnation, extent_list(extents), self._routes.compression)
        with blaming(self.node), (connection := await self._connected(peer_timeout_s)).exchange():
            await connection.request(request)
            await connection.off_loop(
                lambda _: receive(connection, request, extents, data, lambda _: None), size_bytes
            )
        return data.data

    async def discard(self) -> None:
        """Free the copy now if that is easy. Else the node does, a little later."""
        try:
            is_broken = self._connection and not self._connection.stream.is_open
            if self.size_bytes or self._is_begun or is_broken:
                with (
                    contextlib.suppress(ShuffledError),
                    (connection := await self._connected(DISCARD_S)).exchange(),
                ):
                    await connection.call(Discard(self.node.incarnation, self._copy_id))
        finally:
            self.release()

    def release(self) -> None:
        if self._connection is not None:
            self._routes.give_back(self._connection, self.node)
            self._connection = None
