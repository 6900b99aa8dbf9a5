"""The memory of the nodes on this host, as a client maps it, reads it and writes to it."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from shuffled.base.cgroup import usable_cores
from shuffled.base.errors import AuthError, ProtocolError
from shuffled.base.tasks import in_thread, pop, start_ahead, to_the_end, together
from shuffled.base.units import KIB, MIB
from shuffled.net import shared_memory
from shuffled.net.byte_stream import ByteStream, readable
from shuffled.net.connection import BULK_BYTES, Connection, Counters
from shuffled.net.credentials import Credentials
from shuffled.net.shared_memory import NotSharedError
from shuffled.protocol.common import NodeInfo
from shuffled.protocol.node import Append, Attach, Find
from shuffled.protocol.registry import PAGE_ENTRIES
from shuffled.rows import checksums, ranges
from shuffled.rows.checksums import PageSums, StoredSegments
from shuffled.rows.ranges import Bytes, Extents
from shuffled.rows.scatter import Target
from shuffled.transfer.footprint import MAX_TOUCHED_BYTES, Footprint, steps

MAX_KNOWN_COPIES = 1 << 16  # per node, whose places a client remembers
MIN_LOAN_BYTES = 128 * KIB  # a smaller segment is not worth the round trip of a loan
_WRITE_STEP_BYTES = 4 * MIB  # between two looks at whether the loan has ended
_READ_THREADS = 4  # at most, for one read. The pages that they touch count towards one limit.


class Loan(NamedTuple):
    """This is a stretch of a node's memory that was lent ahead, for a segment of any copy."""

    base: int
    size_bytes: int


class Arena:
    """This is a client's mapping of one node's memory.

    A place in it may go to other data at any time, which checksums show.
    """

    def __init__(self, memory: Bytes, counters: Counters, footprint: Footprint) -> None:
        self._memory = memory
        self._footprint = footprint
        self._counters = counters
        self._threads = min(_READ_THREADS, usable_cores())
        self.places: dict[int, bytes] = {}  # by copy id; empty for a copy that is not all in memory

    async def find(
        self, connection: Connection, incarnation: str, copy_ids: list[int]
    ) -> dict[int, bytes]:
        places: dict[int, bytes] = {}
        for start in range(0, len(copy_ids), PAGE_ENTRIES):
            page = copy_ids[start : start + PAGE_ENTRIES]
            places |= zip(page, await connection.call(Find(incarnation, page)), strict=True)
        if len(self.places) + len(places) > MAX_KNOWN_COPIES:
            self.places = {}
        self.places |= places
        return places

    async def read(self, places: Iterable[bytes], extents: Extents, into: Target) -> bool:
        """Copy extents of copies to their targets. Returns whether they passed their checksums."""
        segments, size_bytes = b"".join(places), extents.size_bytes
        if size_bytes < BULK_BYTES:
            is_sound = self._copy(segments, extents, into)
        else:
            is_sound = await self._copy_on_threads(segments, extents, into)
        self._footprint.use()
        if is_sound:
            self._counters.bytes_received += size_bytes
            self._counters.shared_bytes_received += size_bytes
        else:
            self.places = {}  # They may be out of date.
        return is_sound

    async def _copy_on_threads(self, places: bytes, extents: Extents, into: Target) -> bool:
        count = max(1, round(extents.size_bytes * _READ_THREADS / MAX_TOUCHED_BYTES))
        waiting = deque(extents.cut(-(-extents.size_bytes // count)))

        def copy_in_turn() -> bool:
            while (step := pop(waiting)) is not None:
                if not self._copy(places, step, into):
                    waiting.clear()
                    return False
            return True

        copying = together(in_thread(copy_in_turn) for _ in range(min(count, self._threads)))
        return all(await to_the_end(start_ahead(copying), waiting.clear))

    def _copy(self, places: bytes, extents: Extents, into: Target) -> bool:
        segments = StoredSegments(self._memory, [places])
        for step, touched_bytes in steps(extents, places):
            is_sound = segments.copy(step, into) is not None
            self._footprint.add(self._memory, touched_bytes)
            if not is_sound:
                return False
        return True

    async def write(
        self, connection: Connection, base: int, segment: Append, views: list[memoryview]
    ) -> None:
        """Fill a segment that was lent on this connection.

        The loan ends when the node sees the connection close, which is never during a step.
        """
        stored = self._memory[base:][: checksums.stored_bytes(segment.offset, segment.size_bytes)]
        sums, done_bytes = PageSums.within(stored, segment.offset, segment.size_bytes), 0

        async def copy(_: Connection) -> None:
            nonlocal done_bytes
            for group in ranges.recut(views, _WRITE_STEP_BYTES):
                if done_bytes:
                    await asyncio.sleep(0)
                connection.stream.check_is_open()
                step = stored[done_bytes:][: sum(map(len, group))]
                shared_memory.map_pages(step)
                if not done_bytes:
                    sums.sums[:] = segment.copy_id  # which a loan made ahead cannot know
                sums.add(done_bytes, group, step)
                self._footprint.add(self._memory, len(step))
                done_bytes += len(step)

        await connection.off_loop(copy, segment.size_bytes)
        self._footprint.add(self._memory, shared_memory.HUGE_PAGE_BYTES)  # for the sums
        self._footprint.use()
        self._counters.bytes_sent += done_bytes
        self._counters.shared_bytes_sent += done_bytes


class Arenas:
    """This class maps the memory of the nodes on this host.

    Each arena stays mapped for as long as the connection that brought it, which ends with its node.
    """

    def __init__(self, credentials: Credentials, counters: Counters) -> None:
        self.attached: dict[str, Arena] = {}  # by incarnation
        self._credentials = credentials
        self._counters = counters
        self._footprint = Footprint()
        self._lifelines: dict[str, Connection] = {}

    async def connect(self, node: NodeInfo, peer_timeout_s: float) -> Connection:
        """Connect over the node's Unix socket, or raise `NotSharedError` if there is none."""
        if node.incarnation not in self.attached:
            await self._attach(node, peer_timeout_s)
        return await self._connect(node, peer_timeout_s)

    async def _connect(self, node: NodeInfo, peer_timeout_s: float) -> Connection:
        connection = await self._dial(node, peer_timeout_s)
        try:
            # Anyone can take a dead node's address. The proofs that they get open no other node.
            return await connection.log_in("node", self._credentials, node.incarnation)
        except (AuthError, ProtocolError) as error:
            raise NotSharedError(f"another program answers at its socket: {error}") from error

    async def _dial(self, node: NodeInfo, peer_timeout_s: float) -> Connection:
        addresses = shared_memory.socket_addresses(node.incarnation)
        for address in addresses:
            with contextlib.ExitStack() as on_failure, contextlib.suppress(OSError):
                sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
                sock.setblocking(False)
                sock.connect(address)
                on_failure.pop_all()
                break
        else:
            raise NotSharedError(
                f"its socket is neither in this network namespace nor at {addresses[-1]}, so it is "
                "in another container or has shared memory turned off"
            )
        _, stream = await asyncio.get_running_loop().create_unix_connection(ByteStream, sock=sock)
        connection = Connection(stream, self._counters)
        connection.peer_timeout_s = peer_timeout_s
        return connection

    async def _attach(self, node: NodeInfo, peer_timeout_s: float) -> None:
        connection = await self._connect(node, peer_timeout_s)
        with connection.exchange(), connection.stream.raw_socket() as sock:
            await connection.request(Attach(node.incarnation))
            async with asyncio.timeout(peer_timeout_s):
                await readable(sock)
            memory = shared_memory.receive_memory(sock)
        if node.incarnation in self.attached:  # by another task, meanwhile
            connection.close()
            return
        self.attached[node.incarnation] = Arena(memory, self._counters, self._footprint)
        connection.stream.when_closed = lambda: self._detach(node.incarnation)
        self._lifelines[node.incarnation] = connection

    def _detach(self, incarnation: str) -> None:
        del self.attached[incarnation], self._lifelines[incarnation]
        self._footprint.close()

    def unmap_pages(self) -> None:
        """Take all that has been touched out of this process's RSS. Any thread may call this."""
        self._footprint.clear()

    def close(self) -> None:
        for connection in list(self._lifelines.values()):
            connection.close()
