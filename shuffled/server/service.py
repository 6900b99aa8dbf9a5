"""How a node answers reads and writes. It knows bytes, not rows."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from shuffled.base.errors import (
    CorruptionError,
    LinkError,
    ProtocolError,
    StaleError,
)
from shuffled.net.blocking_socket import FileRange
from shuffled.net.connection import Connection, Counters
from shuffled.net.latencies import Latencies
from shuffled.net.limiter import TransferLimiter
from shuffled.protocol import frames
from shuffled.protocol.codec import MAX_REQUEST_BYTES, Answer, Call
from shuffled.protocol.frames import CHUNK_BYTES
from shuffled.protocol.node import (
    INDEX,
    SUM,
    Append,
    Attach,
    Borrow,
    Differ,
    Discard,
    Examination,
    Examine,
    Find,
    NodeRequest,
    Ping,
    Read,
    Sum,
)
from shuffled.server import differences
from shuffled.server.appends import Appends
from shuffled.server.membership import Membership
from shuffled.server.store import chunks
from shuffled.server.store.chunks import UnknownCopyError
from shuffled.server.store.store import CopyStore
from shuffled.server.store.tier import DamageError
from shuffled.server.turns import TRANSIT_BYTES, in_turns

STRIPES_UP_TO = 1024  # connections, so that stripes never use up the room of other clients

_REQUESTS: dict[str, type[NodeRequest[Any]]] = {
    kind.__name__: kind for kind in (Read, Differ, Sum, Append, Discard, Ping, Examine)
}
_LOCAL_REQUESTS = _REQUESTS | {kind.__name__: kind for kind in (Attach, Find, Borrow)}


class NodeService:
    """This class answers the requests on a node's connections from its store."""

    def __init__(
        self,
        incarnation: str,
        store: CopyStore,
        membership: Membership,
        examine: Callable[[list[str]], Awaitable[Examination]],
    ) -> None:
        self.traffic = Counters()
        self.latencies = {kind: Latencies() for kind in _LOCAL_REQUESTS.values()}
        self.appends = Appends(store, membership)
        self.stale_refusals = self.disk_faults = self.memory_faults = 0
        self._connections = 0
        self._examine = examine
        self._incarnation = incarnation
        self._store = store
        self._membership = membership
        self._outgoing = TransferLimiter(TRANSIT_BYTES)

    async def serve(self, connection: Connection) -> None:
        connection.counters = self.traffic
        known = _LOCAL_REQUESTS if connection.stream.is_unix else _REQUESTS
        self._connections += 1
        try:
            while True:
                # No deadline ends this wait, so a frozen client keeps the memory that it was lent.
                call = await connection.receive(Call, MAX_REQUEST_BYTES, idle=True)
                began, request = time.monotonic(), call.request(known)
                if isinstance(request, Append):
                    answer = await self.appends.append(connection, request, self._check_incarnation)
                    await connection.send(answer)
                else:
                    await self._answer(connection, request)
                self.latencies[type(request)].add(time.monotonic() - began)
        finally:
            self._connections -= 1
            self.appends.forget(connection)

    def _check_incarnation(self, request: NodeRequest[Any]) -> None:
        if request.incarnation != self._incarnation:
            self.stale_refusals += 1
            raise StaleError(
                f"its address now belongs to incarnation {self._incarnation}, "
                f"not to {request.incarnation[:64]}"
            )

    async def _answer(self, connection: Connection, request: NodeRequest[Any]) -> None:
        self.appends.end_loan(connection)
        self._check_incarnation(request)
        answer: object = None
        async with self._reporting_losses():
            match request:
                case Read():
                    await self._read(connection, request)
                    return
                case Differ():
                    await differences.send(connection, self._store, self._outgoing, request)
                    return
                case Attach():
                    self._attach(connection)
                    return
                case Sum():
                    answer = await self._sum(connection, request)
                case Examine():
                    answer = await self._examine(request.peers)
                case Ping(is_stripe=True) if self._connections > STRIPES_UP_TO:
                    raise LinkError("it has too many connections to take a stripe")
                case Ping():
                    answer = self._membership.draining
                case Discard():
                    self.appends.discard(request.copy_id)
                case Find():
                    copies = map(self._store.copies.get, request.copy_ids)
                    answer = [
                        bytes(c.description) if c and not c.has_files else b"" for c in copies
                    ]
                case Borrow():
                    answer = await self.appends.lend(connection, request.segment)
                case _:
                    raise AssertionError(request)
        await connection.send(Answer(0, answer))

    async def _read(self, connection: Connection, request: Read) -> None:
        """Long extents go from where they lie, and a reader of memory then holds up no other."""
        store, wanted = self._store, chunks.checked(request.extents)
        if not len(wanted):
            return
        left_bytes, pending = wanted.size_bytes, chunks.chunks(wanted, request.chunk_bytes)
        is_direct = request.end_to_end and connection.stream.tls is None and chunks.are_long(wanted)
        needs_buffer = not is_direct or chunks.has_files(store, wanted)

        def buffer_bytes() -> int:
            is_buffered = needs_buffer or connection.will_compress(request.compression)
            return is_buffered * min(left_bytes, request.chunk_bytes)

        async def send_chunk() -> bool:
            nonlocal left_bytes
            extents, is_packed = next(pending), connection.will_compress(request.compression)
            parts: Sequence[memoryview | FileRange]
            if is_direct and connection.stream.is_lent and not is_packed:
                parts, stored = chunks.in_place(store, extents)
            elif not needs_buffer and chunks.has_files(store, extents):
                raise StaleError("it has moved the copy to its disk")
            else:
                parts, stored = await chunks.load(store, extents, verify=not request.end_to_end)
            checksum = (lambda _: stored) if request.end_to_end else frames.xxh3
            await connection.send_chunk(parts, request.compression, checksum)
            left_bytes -= extents.size_bytes
            return left_bytes > 0

        if not request.end_to_end:  # The reader may have had a mismatch.
            store.memory.pages.release_strays()
        await in_turns(connection, self._outgoing, left_bytes, buffer_bytes, send_chunk)

    def _attach(self, connection: Connection) -> None:
        assert self._store.memory.arena.descriptor is not None
        with connection.stream.raw_socket() as sock:
            socket.send_fds(sock, [b"\0"], [self._store.memory.arena.descriptor])

    async def _sum(self, connection: Connection, request: Sum) -> bytes:
        total, array_bytes = np.zeros(request.entries, SUM), request.entries * INDEX.itemsize
        step_bytes = CHUNK_BYTES - CHUNK_BYTES % array_bytes
        for extents in chunks.chunks(chunks.checked(request.extents), step_bytes):
            async with self._outgoing.take(connection.stream, step_bytes):
                [data] = (await chunks.load(self._store, extents, verify=True)).views
                if len(data) % array_bytes:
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
        except DamageError as fault:
            self._store.check_is_real(fault)
            self.disk_faults += fault.path is not None
            self.memory_faults += fault.path is None
            await self._membership.give_up(fault)
            raise CorruptionError(str(fault)) from None
        except OSError as error:
            raise LinkError(f"it cannot read its disk: {error}") from error
