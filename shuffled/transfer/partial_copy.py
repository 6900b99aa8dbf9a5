"""The requests by which a writer builds up one copy on one node."""

import contextlib
import functools
import secrets
from collections.abc import Callable

from shuffled.base.deadline import DISCARD_S
from shuffled.base.errors import ShuffledError
from shuffled.net.connection import Connection
from shuffled.protocol.codec import replace
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.frames import CHUNK_BYTES
from shuffled.protocol.node import Append, Borrow, Discard, Finish, Read
from shuffled.protocol.registry import Committed
from shuffled.rows import checksums, ranges
from shuffled.rows.ranges import Extents
from shuffled.transfer.arenas import MIN_LOAN_BYTES
from shuffled.transfer.download import extent_list, receive
from shuffled.transfer.routes import Routes, blaming


class PartialCopy:
    """This class builds up a copy on one node, which keeps it while the connection is open."""

    def __init__(self, routes: Routes, node: NodeInfo, report_progress: Callable[[], None]) -> None:
        self._report_progress = report_progress
        self.node = node
        self.size_bytes = 0
        self._routes = routes
        self._copy_id = secrets.randbits(63)
        self._connection: Connection | None = None

    async def _connected(self, peer_timeout_s: float) -> Connection:
        if self._connection is None or not self._connection.stream.is_open:
            self.release()
            self._connection = await self._routes.take(self.node, peer_timeout_s)
        self._connection.peer_timeout_s = peer_timeout_s
        return self._connection

    async def append(
        self, views: list[memoryview], finish: Finish | None, peer_timeout_s: float
    ) -> Committed | None:
        size_bytes = sum(map(len, views))
        request = Append(self.node.incarnation, self._copy_id, self.size_bytes, size_bytes, finish)
        with blaming(self.node), (connection := await self._connected(peer_timeout_s)).exchange():
            if size_bytes >= MIN_LOAN_BYTES and await self._write_shared(
                connection, request, views
            ):
                request = replace(request, borrowed=True)
            if size_bytes and not request.borrowed:
                await self._send(connection, request, views)
            else:
                await connection.request(request)
            answer = await connection.next_answer()
        with blaming(self.node):
            committed: Committed | None = answer.result(request.reply_type)
        self.size_bytes += size_bytes
        return committed

    async def _write_shared(
        self, connection: Connection, segment: Append, views: list[memoryview]
    ) -> bool:
        """Put the segment into the node's memory, if that is shared and has room."""
        arena = self._routes.arena_of(self.node) if connection.stream.is_unix else None
        if arena is None:
            return False
        segment = replace(segment, finish=None)
        if (base := await connection.call(Borrow(self.node.incarnation, segment))) is None:
            return False
        await arena.write(connection, base, segment, views)
        self._report_progress()
        return True

    async def _send(self, connection: Connection, request: Append, views: list[memoryview]) -> None:
        connection.request_with_chunk(request)
        for number, chunk in enumerate(ranges.recut(views, CHUNK_BYTES)):
            position = request.offset + number * CHUNK_BYTES
            checksum = functools.partial(checksums.of_views, position)
            await connection.send_chunk(chunk, self._routes.compression, checksum)
            self._report_progress()

    async def read(self, offset: int, size_bytes: int, peer_timeout_s: float) -> memoryview:
        extents, data = Extents.of(self._copy_id, offset, size_bytes), ranges.allocate(size_bytes)
        request = Read(self.node.incarnation, extent_list(extents), self._routes.compression)
        with blaming(self.node), (connection := await self._connected(peer_timeout_s)).exchange():
            await connection.request(request)
            await receive(connection, request, extents, data, lambda _: None)
        return data.data

    async def discard(self) -> None:
        """Free the copy now if that is easy. Else the node does, a little later."""
        try:
            if self.size_bytes or (self._connection and not self._connection.stream.is_open):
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
