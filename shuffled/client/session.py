"""What a client has in one process and one event loop: its connections and its holds."""

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass

from shuffled import config
from shuffled.config import Address, Compression
from shuffled.deadline import Deadline
from shuffled.errors import CLOSED, ShuffledError
from shuffled.registry import messages as m
from shuffled.registry.client import Channel, RegistryClient
from shuffled.tasks import Background, together
from shuffled.transfer.placement import Placement
from shuffled.transfer.routes import Routes
from shuffled.wire.connection import Counters
from shuffled.wire.messages import Request
from shuffled.wire.tls import Credentials

# Owns the sessions' tasks. In a forked child it also keeps the parent's from being finalised.
_running = Background()


@dataclass(frozen=True)
class Options:
    """All that a copy of a client needs, in another process."""

    address: Address
    credentials: Credentials
    namespace: str
    timeout_s: float
    compression: Compression
    node: str | None
    own_host_id: str | None = None  # but not of a pickled copy, which may be on any host

    @property
    def host_id(self) -> str:
        return self.own_host_id or config.default_host_id()


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.counters = Counters()
        address, credentials, host_id = options.address, options.credentials, options.host_id
        self.registry = RegistryClient(address, credentials, self._greet, self.counters)
        self.routes = Routes(address, credentials, host_id, options.compression, self.counters)
        self.placement = Placement(self.registry, host_id, options.node)
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._holds: dict[int, bytes] = {}
        self._hold_numbers = itertools.count()
        self._errands = Background()
        self._closing = asyncio.Event()
        self._reason = CLOSED
        self.registry.start()
        self._task = _running.start(self._live())

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid() and self._loop is asyncio.get_running_loop()

    async def _live(self) -> None:
        try:
            await self._closing.wait()
        finally:
            self.routes.close(self._reason)
            await self._errands.close()
            await self.registry.close(self._reason)

    async def close(self, reason: ShuffledError = CLOSED) -> None:
        """Calls that are running fail with `reason`."""
        self._reason = reason
        self._closing.set()
        await asyncio.wait([self._task])

    def close_soon(self) -> None:
        self._soon(self._closing.set)

    def _soon(self, action: Callable[[], object]) -> None:
        """For finalisers, which may run in any thread, in a forked child, or after the loop."""
        if self._pid == os.getpid():
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(action)

    def deadline(self, doing: str, timeout: float | None = None) -> Deadline:
        if timeout is None:
            return Deadline(self.options.timeout_s, doing)
        return Deadline(config.check_seconds(timeout, "timeout"), doing)

    def name(self, name: str) -> m.Name:
        return m.Name(self.options.namespace, name)

    async def _greet(self, channel: Channel) -> None:
        await channel.call(m.Introduce(self.options.namespace, _process_name()))
        holds = list(self._holds.items())
        for start in range(0, len(holds), config.MAX_CALLS):
            page = holds[start : start + config.MAX_CALLS]
            await together(channel.call(m.Hold(id, hold)) for hold, id in page)
        for hold, _ in holds:
            if hold not in self._holds:  # given up meanwhile, when there was nobody to tell
                await channel.call(m.Unhold(hold))

    def new_hold(self) -> int:
        """A number for a request that takes a hold. It must be given to `unhold` in the end."""
        return next(self._hold_numbers)

    def keep(self, hold: int, collection: bytes) -> None:
        """Take this hold again on every new connection."""
        self._holds[hold] = collection

    def unhold(self, hold: int) -> None:
        self._holds.pop(hold, None)
        if self.registry.channel:  # else the hold has ended with its connection
            self.tell(m.Unhold(hold))

    def tell(self, request: Request[None]) -> None:
        """Send a request in the background, ahead of those that are made after it."""
        if not self._closing.is_set():
            self._errands.start(self._tell(request))

    async def _tell(self, request: Request[None]) -> None:
        with contextlib.suppress(ShuffledError):
            await self.registry.call(request, self.deadline("telling the registry"))

    def unhold_soon(self, hold: int) -> None:
        self._soon(lambda: self.unhold(hold))


def _process_name() -> str:
    rank = os.environ.get("RANK")
    return f"pid {os.getpid()} on {socket.gethostname()}" + (f" (rank {rank})" if rank else "")
