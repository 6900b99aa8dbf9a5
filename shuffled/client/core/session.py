"""What a client has in one process and one event loop: its connections and its holds."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import pwd
import socket
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from shuffled.base import cgroup, early
from shuffled.base.address import Addresses
from shuffled.base.checks import check_name, check_seconds
from shuffled.base.deadline import Deadline
from shuffled.base.environment import default_host_id
from shuffled.base.errors import CLOSED, ShuffledError, again
from shuffled.base.tasks import Background, in_thread, together
from shuffled.base.wording import list_ids
from shuffled.net.connection import Counters
from shuffled.net.credentials import Credentials
from shuffled.protocol import registry as m
from shuffled.protocol.codec import Request
from shuffled.protocol.common import Name, NodeStatus
from shuffled.protocol.frames import Compression
from shuffled.protocol.registry import MAX_CALLS
from shuffled.transfer.locations import Locator
from shuffled.transfer.placement import Placement
from shuffled.transfer.registry_client import Channel, RegistryClient
from shuffled.transfer.routes import Routes
from shuffled.transfer.shortcuts import Shortcuts
from shuffled.transfer.upload import Upload

if TYPE_CHECKING:
    from shuffled.sources.preparing.pool import Pool

log = logging.getLogger("shuffled")

MAX_LOADING_THREADS = 8
_POOL_TICK_S = 10.0
REPORT_PROGRESS_S = 0.2  # the least time between two reports of one write

# Owns the sessions' tasks. In a forked child it also keeps the parent's from being finalised.
_running = Background()


class JobRun(NamedTuple):
    """This class identifies one run of a job whose ranks have met."""

    attempt: str
    size: int


@dataclass(frozen=True)
class Options:
    """These are the settings from which a copy of a client can connect in another process."""

    addresses: Addresses
    credentials: Credentials
    namespace: str
    timeout_s: float
    compression: Compression
    node: str | None
    own_host_id: str | None = None  # but not of a pickled copy, which may be on any host
    shared_memory: bool = False
    job: JobRun | None = None

    @property
    def host_id(self) -> str:
        return self.own_host_id or default_host_id()


class Session:
    """This class has a client's connections and holds in one process and one event loop."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.process_name = _process_name()
        self.counters = Counters()
        credentials, host_id = options.credentials, options.host_id
        self.registry = RegistryClient(options.addresses, credentials, self._greet, self.counters)
        self.routes = Routes(
            self.registry.leader,
            credentials,
            host_id,
            options.compression,
            self.counters,
            shared_memory=options.shared_memory,
        )
        self.placement = Placement(self.registry, host_id, options.node)
        self.shortcuts = Shortcuts(self.registry, self.routes, self._start_soon)
        self._pid = os.getpid()
        self._loop = asyncio.get_running_loop()
        self._holds: dict[int, bytes] = {}
        self.versions_seen = OrderedDict[Name, tuple[int, bytes]]()  # each with its collection
        self.locators = weakref.WeakSet[Locator]()  # of the handles
        self._hold_numbers = itertools.count()
        self._slots: dict[int, asyncio.Semaphore] = {}
        self._pools: dict[int, Pool] = {}
        self._openings = Counter[str]()
        self._background = Background()
        self._closing = asyncio.Event()
        self._reason = CLOSED
        self.registry.start()
        self._task = _running.start(self._live())

    @property
    def is_here(self) -> bool:
        return self._pid == os.getpid() and self._loop is (
            early.loop() or asyncio.get_running_loop()
        )

    def loading_slots(self, pool: "Pool | None") -> asyncio.Semaphore:
        """Return slots for enough shards to keep a pool busy, and for a download to overlap."""
        count = max(
            min(max(_share_of_cores(), 2), MAX_LOADING_THREADS), pool.size + 1 if pool else 0
        )
        return self._slots.setdefault(count, asyncio.Semaphore(count))

    def pool(self, workers: int | None) -> "Pool | None":
        """Return the processes for `prepare`: by default, this process's share of the cores."""
        from shuffled.sources.preparing.pool import Pool  # It needs pyarrow, which is optional.

        cores = _share_of_cores()
        if (size := cores if workers is None else workers) and size not in self._pools:
            self._pools[size] = Pool(size, max(1, cores // size))
            self.start(self._keep(self._pools[size]))
        return self._pools.get(size)

    async def _keep(self, pool: "Pool") -> None:
        while True:
            await asyncio.sleep(_POOL_TICK_S)
            await in_thread(pool.close_unused)

    def count_opening(self, name: str) -> int:
        """Count a call that opens files under a name. The ranks of a job count alike."""
        self._openings[name] += 1
        return self._openings[name]

    async def _live(self) -> None:
        try:
            await self._closing.wait()
        finally:
            self.routes.close(self._reason)
            for pool in self._pools.values():
                pool.close()
            await self._background.close()
            await self.registry.close(self._reason)

    async def close(self, reason: ShuffledError = CLOSED) -> None:
        """Calls that are running fail with `reason`."""
        self._reason = reason
        self._closing.set()
        await asyncio.wait([self._task])

    def close_soon(self) -> None:
        self._soon(self._closing.set)

    def _soon(self, action: Callable[[], object]) -> None:
        """This serves finalisers, which may run in any thread, after a fork, or after the loop."""
        if self._pid == os.getpid():
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(action)

    def _start_soon(self, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._soon(lambda: self.start(work()))

    def deadline(self, doing: str, timeout: float | None = None) -> Deadline:
        if timeout is None:
            return Deadline(self.options.timeout_s, doing)
        return Deadline(check_seconds(timeout, "timeout"), doing)

    async def list_nodes(self) -> list[NodeStatus]:
        return await self.placement.refresh(self.deadline("listing nodes"))

    async def check_preferred_node(self) -> None:
        """An unknown name is only a warning, since the node may yet join."""
        names = [node.info.name for node in await self.list_nodes()]
        if self.options.node not in names:
            log.warning(
                "no node is named %r, so writes go elsewhere until it joins; the cluster has %s",
                self.options.node,
                list_ids("node", map(repr, names)) if names else "no nodes",
            )

    async def list_names(self, prefix: str, namespace: str | None) -> list[m.Entry]:
        """List the names of a namespace, or with None those of all namespaces."""
        request = m.ListNames(namespace, check_name(prefix, "prefix", 0))
        entries = await self.registry.call(request, self.deadline("listing names"))
        return sorted(entries, key=lambda entry: (entry.name.namespace, entry.name.name))

    def upload(self, destination: m.Destination, turn: int, deadline: Deadline) -> Upload:
        report = self.reporter(destination)
        return Upload(
            self.routes, self.shortcuts, self.placement, destination, turn, deadline, report
        )

    def reporter(self, destination: m.Destination) -> Callable[[], None]:
        """Makes a function, for any thread, that tells waiting readers of a write's progress."""
        due_at = time.monotonic() + REPORT_PROGRESS_S

        def report() -> None:
            nonlocal due_at
            if (now := time.monotonic()) >= due_at and self.registry.channel:
                due_at = now + REPORT_PROGRESS_S
                self._soon(lambda: self.tell(m.Writing(destination)))

        return report

    def name(self, name: str) -> Name:
        return Name(self.options.namespace, name)

    async def _greet(self, channel: Channel) -> None:
        await channel.call(m.Introduce(self.options.namespace, self.process_name))
        holds = list(self._holds.items())
        for start in range(0, len(holds), MAX_CALLS):
            page = holds[start : start + MAX_CALLS]
            await together(channel.call(m.Hold(id, hold)) for hold, id in page)
        for hold, _ in holds:
            if hold not in self._holds:  # given up meanwhile, when there was nobody to tell
                await channel.call(m.Unhold(hold))

    def note_end(self, collection: bytes) -> None:
        """Make the next read ask the registry, as a frozen node has not dropped the data."""
        for locator in list(self.locators):
            if locator.collection == collection:
                locator.invalidate()

    def new_hold(self) -> int:
        """Return the number of a new hold, which must be given to `unhold` in the end."""
        return next(self._hold_numbers)

    @contextlib.contextmanager
    def taking_hold(self) -> Iterator[int]:
        """Give the number of a new hold, which ends again if the block raises."""
        try:
            yield (hold := self.new_hold())
        except BaseException:
            self.unhold(hold)
            raise

    def keep(self, hold: int, collection: bytes) -> None:
        """Take this hold again on every new connection."""
        self._holds[hold] = collection

    def unhold(self, hold: int) -> None:
        self._holds.pop(hold, None)
        if self.registry.channel:  # else the hold has ended with its connection
            self.tell(m.Unhold(hold))

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run a task that ends with the session at the latest."""
        task = self._background.start(work)
        if self._closing.is_set():
            task.cancel()
        return task

    def tell(self, request: Request[None]) -> None:
        """Send a request in the background, ahead of those that are made after it."""
        if asyncio._get_running_loop() is not self._loop:  # in the early part of a call
            self._soon(lambda: self.tell(request))
        elif not self._closing.is_set():
            self._background.start(self._tell(request))

    async def _tell(self, request: Request[None]) -> None:
        with contextlib.suppress(ShuffledError):
            await self.registry.call(request, self.deadline("telling the registry"))

    def unhold_soon(self, hold: int) -> None:
        self._soon(lambda: self.unhold(hold))


class Connector:
    """This class gives a client and its handles a session, in whichever process and event loop they
    run.

    A pickled or forked copy connects by itself, and owns nothing of the original.
    """

    def __init__(self, options: Options) -> None:
        self.options = options
        self.closed: ShuffledError | None = None
        self.owned: list[object] = []  # such as a child node, which ends once it is collected
        self._session: Session | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Connector, (dataclasses.replace(self.options, own_host_id=None),)

    def session(self) -> Session:
        if self.closed:
            raise again(self.closed)
        if self._session is None or not self._session.is_here:
            if self._session is not None:
                self._session.close_soon()
            self._session = Session(self.options)
            weakref.finalize(self, self._session.close_soon).atexit = False
        return self._session

    async def reach(self) -> Session:
        """This is `session` for a call that may be in its early part, which cannot make one."""
        if not self.closed and (session := self._session) and session.is_here:
            return session
        await early.on_loop()
        return self.session()

    @property
    def counters(self) -> Counters:
        """The counters can still be read after `close`."""
        return (self._session if self.closed and self._session else self.session()).counters

    async def close(self, reason: ShuffledError = CLOSED) -> None:
        """Fail every running and later call with this."""
        self.closed = self.closed or reason
        if self._session is not None and self._session.is_here:
            await self._session.close(self.closed)
        elif self._session is not None:
            self._session.close_soon()


def _share_of_cores() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(cgroup.usable_cores() // max(int(ranks) if ranks.isdecimal() else 1, 1), 1)


def _process_name() -> str:
    rank = os.environ.get("RANK")
    try:
        user = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # as in most containers
        user = f"user {os.geteuid()}"
    process = f"pid {os.getpid()} of {user} on {socket.gethostname()}"
    return process + (f" (rank {rank})" if rank else "")
