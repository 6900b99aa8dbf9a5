"""The relay in the registry's process, for those who cannot connect to a node.

The registry never connects to a node. It hands the node a ticket, the node connects with that, and
the two connections are joined. The relay's connections and buffers are bounded apart from the
registry's, and each turn of the loop moves a bounded number of bytes, so heartbeats get through.
"""

import asyncio
import secrets
import time

from shuffled.base.deadline import FIRST_BACKOFF_S, MAX_PEER_TIMEOUT_S
from shuffled.base.errors import LinkError
from shuffled.base.tasks import together
from shuffled.base.units import MIB
from shuffled.net.byte_stream import ByteStream
from shuffled.net.connection import Connection
from shuffled.net.limiter import STALL_S, TransferLimiter
from shuffled.protocol.codec import Answer, Call
from shuffled.protocol.handshake import HANDSHAKE_S, MAX_HANDSHAKE_BYTES
from shuffled.protocol.node import OpenTunnel
from shuffled.protocol.registry import MAX_TUNNELS
from shuffled.registry.model import Member
from shuffled.registry.service import RegistryService
from shuffled.rows.ranges import allocate

RELAY_BUFFERS = 32
RELAY_BUFFER_BYTES = 1 * MIB


_Arrival = tuple[Connection, asyncio.Event]  # the node's end, and the signal that it is done with


class Relay:
    """The relay joins a client's connection to one that a node has made for it."""

    def __init__(self, registry: RegistryService) -> None:
        self.relayed_bytes = 0
        self._registry = registry
        self._expected: dict[bytes, asyncio.Future[_Arrival]] = {}
        self._used_at: dict[Connection, float] = {}  # each tunnel, by its initiator's end
        self._limiter = TransferLimiter(RELAY_BUFFERS * RELAY_BUFFER_BYTES)
        self._spare: list[memoryview] = []

    @property
    def tunnels(self) -> int:
        return len(self._used_at)

    async def serve_initiator(self, connection: Connection) -> None:
        call = await connection.receive(Call, MAX_HANDSHAKE_BYTES)
        request = call.request({OpenTunnel.__name__: OpenTunnel})
        if len(self._expected) >= MAX_TUNNELS:
            self._close_idlest()
        ticket = secrets.token_bytes(16)
        arrival = self._expected[ticket] = asyncio.get_running_loop().create_future()
        try:
            member = self._registry.ask_for_tunnel(request.incarnation, ticket)
            node = await _arrived(arrival, member)
            await connection.send(Answer(0))
            try:
                self._used_at[connection] = time.monotonic()
                ends = connection.stream, node.stream
                await together(self._pump(connection, *pair) for pair in (ends, ends[::-1]))
            finally:
                self._used_at.pop(connection, None)
                connection.close()  # a refusal would land in the middle of a frame
        finally:
            del self._expected[ticket]
            if arrival.done():
                arrival.result()[1].set()

    def _close_idlest(self) -> None:
        """Clients keep idle connections in their pools, which must not lock others out."""
        tunnels = [connection for connection in self._used_at if connection.stream.is_open]
        idlest = min(tunnels, key=self._used_at.__getitem__, default=None)
        if idlest is None or time.monotonic() - self._used_at[idlest] < STALL_S:
            raise LinkError(f"the relay is at its limit of {MAX_TUNNELS} connections")
        idlest.close()

    async def serve_node(self, connection: Connection) -> None:
        ticket = await connection.receive(bytes, MAX_HANDSHAKE_BYTES)
        if (arrival := self._expected.get(ticket)) and not arrival.done():
            arrival.set_result((connection, done := asyncio.Event()))
            await done.wait()

    async def _pump(self, initiator: Connection, source: ByteStream, sink: ByteStream) -> None:
        while True:
            await source.wait_for_data()  # an idle tunnel has no buffer
            self._used_at[initiator] = time.monotonic()
            async with self._limiter.take(sink, RELAY_BUFFER_BYTES):
                buffer = self._spare.pop() if self._spare else allocate(RELAY_BUFFER_BYTES).data
                size_bytes = await source.read_some(buffer)
                self.relayed_bytes += size_bytes
                if size_bytes:  # Part of a TLS record gives none.
                    await sink.write([buffer[:size_bytes]], MAX_PEER_TIMEOUT_S)
                self._spare.append(buffer)


async def _arrived(arrival: asyncio.Future[_Arrival], member: Member) -> Connection:
    for _ in range(round(HANDSHAKE_S / FIRST_BACKOFF_S)):
        await asyncio.wait([arrival], timeout=FIRST_BACKOFF_S)
        if arrival.done():
            return arrival.result()[0]
        if not member.live:
            break
    raise LinkError("the node did not connect to the relay")
