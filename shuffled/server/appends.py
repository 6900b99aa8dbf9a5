"""How a node takes the segments of a write, and keeps the copy until it is finished."""

import asyncio
import functools
from collections.abc import Callable, Sequence

import numpy as np

from shuffled.base.errors import OutOfSpaceError, ProtocolError, ShuffledError, StaleError
from shuffled.base.tasks import in_pool
from shuffled.net.connection import Connection
from shuffled.net.limiter import TransferLimiter
from shuffled.protocol.codec import Answer
from shuffled.protocol.frames import CHUNK_BYTES, Buffer
from shuffled.protocol.node import Append
from shuffled.protocol.registry import Committed
from shuffled.rows import checksums, ranges
from shuffled.server.membership import Membership
from shuffled.server.store.store import Copy, CopyStore
from shuffled.server.store.tier import FileSegment, MappedSegment, Segment
from shuffled.server.turns import TRANSIT_BYTES, in_turns

UPLOAD_RECONNECT_S = 10.0  # for which an unfinished copy is kept without its connection
_ANY_COPY = 0  # stands for the id of the copy in a loan that was made ahead


class Appends:
    """This class has the unfinished copies of a node, and the memory that it has lent for them."""

    def __init__(self, store: CopyStore, membership: Membership) -> None:
        self.full_refusals = 0
        self._store = store
        self._membership = membership
        self._limiter = TransferLimiter(TRANSIT_BYTES)  # so writers never wait for readers
        self._writers: dict[int, Connection] = {}  # of the copies that are not finished
        self._loans: dict[Connection, MappedSegment] = {}

    def forget(self, connection: Connection) -> None:
        """Note that a connection has ended. Its writer may come back on another."""
        self.end_loan(connection)
        for copy_id in [id for id, writer in self._writers.items() if writer is connection]:
            loop = asyncio.get_running_loop()
            loop.call_later(UPLOAD_RECONNECT_S, self._abandon, copy_id, connection)

    def _abandon(self, copy_id: int, connection: Connection) -> None:
        if self._writers.get(copy_id) is connection:
            self.discard(copy_id)

    def discard(self, copy_id: int) -> None:
        if self._writers.pop(copy_id, None):
            self._store.drop([copy_id])

    async def lend(self, connection: Connection, wanted: Append) -> int | None:
        if wanted.size_bytes == 0:
            raise ProtocolError("a loan cannot be empty")
        return await self._lend(connection, wanted.copy_id, wanted.offset, wanted.size_bytes)

    async def _lend_ahead(self, connection: Connection, size_bytes: int) -> int | None:
        """The last eighth of the memory is left to data that is sure to come."""
        memory = self._store.memory
        if not memory.has_room(size_bytes + (memory.limit_bytes or 0) // 8):
            return None
        return await self._lend(connection, _ANY_COPY, 0, size_bytes)

    async def _lend(
        self, connection: Connection, copy_id: int, offset: int, size_bytes: int
    ) -> int | None:
        segment = await self._store.memory.allocate(copy_id, offset, size_bytes)
        if segment is None:
            return None
        self._loans[connection] = segment
        return segment.base

    def end_loan(self, connection: Connection) -> None:
        if segment := self._loans.pop(connection, None):
            self._store.free([segment])

    async def append(
        self, connection: Connection, request: Append, check: Callable[[Append], None]
    ) -> Answer:
        """A refusal leaves the connection usable, so that what was sent before stays."""
        try:
            check(request)
            copy = self._continue(connection, request)
            is_new = request.size_bytes > 0 and copy.lacks(request.offset)
            if self._membership.draining and copy.held is None:
                raise OutOfSpaceError("it is draining")  # the writer moves what it has sent
            segment = await self._segment_for(connection, copy, request) if is_new else None
        except (StaleError, OutOfSpaceError) as refusal:
            await self._receive(connection, request, None)
            return self._refuse(request, refusal)
        finally:
            self.end_loan(connection)
        try:
            refusal_by_disk = await self._receive(connection, request, segment)
            # An earlier attempt at this segment may have ended meanwhile.
            is_wanted = copy.id in self._writers and copy.lacks(request.offset)
            if segment and is_wanted and not refusal_by_disk:
                copy.add(segment)
                segment = None
        finally:
            if segment:
                self._store.free([segment])
        if refusal_by_disk:
            return self._refuse(request, refusal_by_disk)
        try:
            committed = await self._finish(copy, request)
        except ShuffledError as refusal:
            return Answer.failure(refusal)
        if committed and request.next_loan_bytes and connection.stream.is_unix:
            base = await self._lend_ahead(connection, request.next_loan_bytes)
            return Answer(0, committed if base is None else (committed, base))
        return Answer(0, committed)

    def _refuse(self, request: Append, refusal: ShuffledError) -> Answer:
        if isinstance(refusal, OutOfSpaceError) and not self._membership.draining:
            self.full_refusals += 1
        if request.offset == 0:
            self.discard(request.copy_id)
        return Answer.failure(refusal)

    def _continue(self, connection: Connection, request: Append) -> Copy:
        copy = self._store.copies.get(request.copy_id)
        if copy is None and request.offset == 0:
            copy = self._store.copies[request.copy_id] = Copy(request.copy_id)
        if copy is None:
            raise StaleError("it no longer has the earlier part of the write")
        end = request.offset + request.size_bytes
        may_be_earlier = copy.held is None or request.size_bytes == 0
        is_repeat = end == copy.size_bytes or (end < copy.size_bytes and may_be_earlier)
        is_next = 0 <= request.offset - copy.size_bytes <= request.ahead_bytes
        if not is_repeat and (copy.held or not is_next):
            raise ProtocolError(
                f"a copy of {copy.size_bytes} bytes cannot go on at {request.offset}"
            )
        if copy.held is None and not request.ahead_bytes:
            self._writers[copy.id] = connection
        return copy

    async def _segment_for(self, connection: Connection, copy: Copy, request: Append) -> Segment:
        if not request.borrowed:
            return await self._store.reserve(copy, request.size_bytes, request.offset)
        lent, claimed = self._loans.get(connection), (copy.id, request.offset, request.size_bytes)
        is_ahead = lent is not None and (lent.copy_id, lent.start) == (_ANY_COPY, request.offset)
        if lent and is_ahead and request.size_bytes <= lent.size_bytes:
            lent = self._store.memory.narrow(lent, copy.id, request.size_bytes)
            self._loans[connection] = lent
        if lent is None or (lent.copy_id, lent.start, lent.size_bytes) != claimed:
            raise ProtocolError("a write names memory that was not lent for it")
        connection.counters.bytes_received += lent.size_bytes
        return self._loans.pop(connection)

    async def _receive(
        self, connection: Connection, request: Append, segment: Segment | None
    ) -> OutOfSpaceError | None:
        """Take the chunks of a segment off the connection, even if there is no place for them."""
        if request.borrowed or not request.size_bytes:
            return None
        if isinstance(segment, MappedSegment):
            await connection.off_loop(functools.partial(_fill, segment), request.size_bytes)
            return None
        start, refusal = 0, None

        async def move_chunk() -> bool:
            nonlocal start, refusal
            data = np.empty(min(CHUNK_BYTES, request.size_bytes - start), np.uint8).data
            await connection.receive_chunk([data], functools.partial(take_in, start))
            if isinstance(segment, FileSegment) and refusal is None:
                try:
                    await in_pool(self._store.disk.threads, segment.write, start, data)
                except OSError as error:
                    refusal = OutOfSpaceError(f"it cannot write to its disk: {error.strerror}")
            start += len(data)
            return start < request.size_bytes

        def take_in(start: int, chunk: Sequence[Buffer]) -> int:
            if segment is None:
                return checksums.of_views(request.offset + start, chunk)
            return segment.sums.add(start, chunk)

        ranges.keep_steps_on_the_heap()
        limiter = self._limiter
        await in_turns(connection, limiter, request.size_bytes, lambda: CHUNK_BYTES, move_chunk)
        return refusal

    async def _finish(self, copy: Copy, request: Append) -> Committed | None:
        if self._store.copies.get(copy.id) is not copy:
            raise StaleError("it no longer has the earlier part of the write")
        if request.finish is None:
            return None
        seal = request.finish.seal
        if copy.early or not 0 <= seal.footer_bytes <= seal.size_bytes == copy.size_bytes:
            raise ProtocolError(f"a copy of {copy.size_bytes} bytes was sealed as another size")
        self._writers.pop(copy.id, None)
        return await self._membership.commit(copy, request.finish)


async def _fill(segment: MappedSegment, connection: Connection) -> None:
    for start in range(0, segment.size_bytes, CHUNK_BYTES):
        checksum = functools.partial(segment.sums.add, start)
        await connection.receive_chunk([segment.view[start : start + CHUNK_BYTES]], checksum)
