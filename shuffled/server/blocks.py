"""The block service: how a node answers reads and writes. It knows bytes, not rows."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

from shuffled import config
from shuffled.config import CHUNK_BYTES
from shuffled.errors import (
    CorruptionError,
    LinkError,
    OutOfSpaceError,
    ProtocolError,
    ShuffledError,
    StaleError,
)
from shuffled.registry.messages import Committed
from shuffled.rows.runs import INDEX
from shuffled.server.chunks import UnknownCopyError, chunks, load
from shuffled.server.membership import Membership
from shuffled.server.segments import DiskFaultError, DiskSegment, MemorySegment, Segment
from shuffled.server.store import Copy, Store
from shuffled.server.turns import Turns
from shuffled.tasks import in_thread
from shuffled.transfer.messages import (
    SUM,
    Append,
    Discard,
    Examination,
    Examine,
    NodeRequest,
    Ping,
    Read,
    Sum,
)
from shuffled.wire.connection import Connection, Counters
from shuffled.wire.latencies import Latencies
from shuffled.wire.messages import Answer, Call

log = logging.getLogger("shuffled")

_REQUESTS: dict[str, type[NodeRequest[Any]]] = {
    kind.__name__: kind for kind in (Read, Sum, Append, Discard, Ping, Examine)
}


class BlockService:
    def __init__(
        self,
        incarnation: str,
        store: Store,
        membership: Membership,
        examine: Callable[[list[str]], Awaitable[Examination]],
    ) -> None:
        self.traffic = Counters()
        self.latencies = {kind: Latencies() for kind in _REQUESTS.values()}
        self.stale_refusals = self.full_refusals = self.disk_faults = 0
        self._examine = examine
        self._incarnation = incarnation
        self._store = store
        self._membership = membership
        self._outgoing = Turns(config.MAX_CHUNKS_IN_TRANSIT)
        self._incoming = Turns(
            config.MAX_CHUNKS_IN_TRANSIT
        )  # apart, so writers never wait for readers
        self._writers: dict[int, Connection] = {}  # of the copies that are not finished

    async def serve(self, connection: Connection) -> None:
        connection.counters = self.traffic
        try:
            while True:
                call = await connection.receive(Call, config.MAX_REQUEST_BYTES, idle=True)
                began, request = time.monotonic(), call.request(_REQUESTS)
                if isinstance(request, Append):
                    await connection.send(await self._append(connection, request))
                else:
                    await self._answer(connection, request)
                self.latencies[type(request)].add(time.monotonic() - began)
        finally:
            # The writer may come back on another connection.
            for copy_id in [id for id, writer in self._writers.items() if writer is connection]:
                loop = asyncio.get_running_loop()
                loop.call_later(config.UPLOAD_RECONNECT_S, self._abandon, copy_id, connection)

    def _abandon(self, copy_id: int, connection: Connection) -> None:
        if self._writers.get(copy_id) is connection:
            self._discard(copy_id)

    def _discard(self, copy_id: int) -> None:
        if self._writers.pop(copy_id, None):
            self._store.drop([copy_id])

    def _check_incarnation(self, request: NodeRequest[Any]) -> None:
        if request.incarnation != self._incarnation:
            self.stale_refusals += 1
            raise StaleError(
                f"its address now belongs to incarnation {self._incarnation}, "
                f"not to {request.incarnation[:64]}"
            )

    async def _answer(self, connection: Connection, request: NodeRequest[Any]) -> None:
        self._check_incarnation(request)
        async with self._reporting_losses():
            if isinstance(request, Read):
                for chunk in chunks(self._store, request.extents, CHUNK_BYTES):
                    async with self._outgoing.take(connection.stream):
                        await connection.send_chunk(await load(chunk), request.compression)
                    await asyncio.sleep(0)  # a reader that keeps up must not keep the others out
            elif isinstance(request, Sum):
                await connection.send(Answer(0, await self._sum(connection, request)))
            elif isinstance(request, Examine):
                await connection.send(Answer(0, await self._examine(request.peers)))
            else:
                if isinstance(request, Discard):
                    self._discard(request.copy_id)
                await connection.send(Answer(0))

    async def _sum(self, connection: Connection, request: Sum) -> bytes:
        total, array_bytes = np.zeros(request.entries, SUM), request.entries * INDEX.itemsize
        step_bytes = CHUNK_BYTES - CHUNK_BYTES % array_bytes
        for chunk in chunks(self._store, request.extents, step_bytes):
            async with self._outgoing.take(connection.stream):
                if len(data := b"".join(await load(chunk))) % array_bytes:
                    raise ProtocolError("the extents of a sum do not hold whole arrays")
                total += np.frombuffer(data, INDEX).reshape(-1, request.entries).sum(0, dtype=SUM)
            await asyncio.sleep(0)
        return total.tobytes()

    @contextlib.asynccontextmanager
    async def _reporting_losses(self) -> AsyncIterator[None]:
        """The registry hears of a loss before the reader does, who asks it next."""
        try:
            yield
        except UnknownCopyError as unknown:
            await self._membership.lose(unknown.copy_id, "no longer has its copy")
            raise StaleError("it no longer has the copy") from None
        except DiskFaultError as fault:
            if fault.segment.copy_id not in self._store.copies:
                raise StaleError("it no longer has the copy") from None
            self.disk_faults += 1
            log.error("dropping a copy, as %s: %s", fault, fault.segment.path)
            await self._membership.lose(fault.segment.copy_id, f"dropped its copy: {fault}")
            raise CorruptionError(str(fault)) from None
        except OSError as error:
            raise LinkError(f"it cannot read its disk: {error}") from error

    async def _append(self, connection: Connection, request: Append) -> Answer:
        """A refusal leaves the connection usable, so that what was sent before stays."""
        try:
            self._check_incarnation(request)
            copy = self._continue(connection, request)
            is_new = copy.size_bytes == request.offset and request.size_bytes > 0
            if self._membership.draining and copy.held is None:
                raise OutOfSpaceError("it is draining")  # the writer moves what it has sent
            segment = await self._store.reserve(copy.id, request.size_bytes) if is_new else None
        except (StaleError, OutOfSpaceError) as refusal:
            await self._receive(connection, request.size_bytes, None)
            return self._refuse(request, refusal)
        try:
            refusal_by_disk = await self._receive(connection, request.size_bytes, segment)
            # An earlier attempt at this segment may have ended meanwhile.
            is_wanted = copy.id in self._writers and copy.size_bytes == request.offset
            if segment and is_wanted and not refusal_by_disk:
                copy.add(segment)
                segment = None
        finally:
            if segment:
                self._store.free([segment])
        if refusal_by_disk:
            return self._refuse(request, refusal_by_disk)
        try:
            return Answer(0, await self._finish(copy, request))
        except ShuffledError as refusal:
            return Answer.failure(refusal)

    def _refuse(self, request: Append, refusal: ShuffledError) -> Answer:
        if isinstance(refusal, OutOfSpaceError) and not self._membership.draining:
            self.full_refusals += 1
        if request.offset == 0:
            self._discard(request.copy_id)
        return Answer.failure(refusal)

    def _continue(self, connection: Connection, request: Append) -> Copy:
        copy = self._store.copies.get(request.copy_id)
        if copy is None and request.offset == 0:
            copy = self._store.copies[request.copy_id] = Copy(request.copy_id)
        if copy is None:
            raise StaleError("it no longer has the earlier part of the write")
        is_repeat = request.offset + request.size_bytes == copy.size_bytes
        if not is_repeat and (copy.held or request.offset != copy.size_bytes):
            raise ProtocolError(
                f"a copy of {copy.size_bytes} bytes cannot go on at {request.offset}"
            )
        if copy.held is None:
            self._writers[copy.id] = connection
        return copy

    async def _receive(
        self, connection: Connection, size_bytes: int, segment: Segment | None
    ) -> OutOfSpaceError | None:
        """Take the chunks of a segment off the connection, even if there is no place for them."""
        refusal = None
        for start in range(0, size_bytes, CHUNK_BYTES):
            if isinstance(segment, MemorySegment):
                await connection.receive_chunk([segment.view[start : start + CHUNK_BYTES]])
                continue
            async with self._incoming.take(connection.stream):
                chunk = np.empty(min(CHUNK_BYTES, size_bytes - start), np.uint8).data
                await connection.receive_chunk([chunk])
                if isinstance(segment, DiskSegment) and refusal is None:
                    try:
                        await in_thread(segment.write, start, chunk)
                    except OSError as error:
                        refusal = OutOfSpaceError(f"it cannot write to its disk: {error.strerror}")
        return refusal

    async def _finish(self, copy: Copy, request: Append) -> Committed | None:
        if self._store.copies.get(copy.id) is not copy:
            raise StaleError("it no longer has the earlier part of the write")
        if request.finish is None:
            return None
        seal = request.finish.seal
        if not 0 <= seal.footer_bytes <= seal.size_bytes == copy.size_bytes:
            raise ProtocolError(f"a copy of {copy.size_bytes} bytes was sealed as another size")
        self._writers.pop(copy.id, None)
        return await self._membership.commit(copy, request.finish)
