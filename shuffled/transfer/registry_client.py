"""The connection to the registry, for clients and nodes: many calls at once, and reconnecting."""

import asyncio
import contextlib
import functools
import itertools
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import cast

from shuffled.base.address import Address, Addresses
from shuffled.base.deadline import DISCARD_S, MAX_PEER_TIMEOUT_S, Deadline, backoff_s
from shuffled.base.early import on_loop
from shuffled.base.errors import (
    CLOSED,
    TRANSIENT,
    AuthError,
    LinkError,
    OutOfSpaceError,
    QuotaError,
    ShuffledError,
    StaleError,
    StandbyError,
    again,
)
from shuffled.base.tasks import Background, together
from shuffled.net.connection import CONNECT_TIMEOUT_S, Connection, Counters
from shuffled.net.credentials import Credentials
from shuffled.net.racing import race
from shuffled.protocol.codec import MAX_REPLY_BYTES, Answer, Reply, Request
from shuffled.protocol.common import Wait
from shuffled.protocol.monitoring import FoundNoRoom, Moved, Retried, RetryCause

REGISTRY_TIMEOUT_S = 8.0  # of silence, before a client connects anew
NEW_TOKEN_S = 180.0  # Kubernetes takes up to two minutes to refresh a mounted Secret.
_TELL_BYTES_S = 1.0

# A request, or a function that makes it anew for each attempt.
Repeated = Request[Reply] | Callable[[], Request[Reply]]


class Channel:
    """A channel is one connection to the registry, on which calls take effect in order."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._numbers = itertools.count(1)
        self._unanswered: dict[int, asyncio.Future[Answer | None]] = {}

    async def call(
        self, request: Request[Reply], peer_timeout_s: float = MAX_PEER_TIMEOUT_S
    ) -> Reply:
        number, loop = next(self._numbers), asyncio.get_running_loop()
        future = self._unanswered[number] = loop.create_future()
        peer_timeout_s += request.wait_s if isinstance(request, Wait) else 0
        reason = f"no answer for {peer_timeout_s:.3g} s"
        timer = loop.call_later(peer_timeout_s, self.connection.close, reason)
        try:
            await self.connection.request(request, number)
            answer = await future
        finally:
            timer.cancel()
            del self._unanswered[number]
        if answer is None:
            raise LinkError(self.connection.stream.failure)
        return cast(Reply, answer.result(request.reply_type))

    async def receive_answers(self) -> None:
        try:
            while True:
                answer = await self.connection.receive(Answer, MAX_REPLY_BYTES, idle=True)
                if (future := self._unanswered.get(answer.number)) and not future.done():
                    future.set_result(answer)
        except ShuffledError as error:
            self.connection.close(str(error))
            raise LinkError(str(error)) from error
        finally:
            self.connection.close()
            for future in self._unanswered.values():
                if not future.done():
                    future.set_result(None)


class RegistryClient:
    """This class stays connected to the registry from `start` to `close`, and repeats calls.

    `greet` runs on each new connection before any call does. It tells the registry what that keeps
    per connection: who a node is, or what a client holds. Without it, the caller is of no
    namespace, and no closing client waits for it.
    """

    def __init__(
        self,
        addresses: Addresses,
        credentials: Credentials,
        greet: Callable[[Channel], Awaitable[None]] | None,
        counters: Counters,
    ) -> None:
        self.addresses = addresses
        self._leader = addresses[0]
        self._credentials = credentials
        self._greet = greet
        self._counters = counters
        self._background = Background()
        self._channel: Channel | None = None
        self._failure: ShuffledError | None = None
        self._lost_at = -math.inf  # the last connection
        self._attempted = asyncio.Event()
        self._closed: ShuffledError | None = None
        self._untold_retries = Counter[RetryCause]()
        self._retried = asyncio.Event()
        self._told_bytes = 0, 0

    def start(self) -> None:
        self._background.start(self._stay_connected())

    async def close(self, reason: ShuffledError = CLOSED) -> None:
        self._closed = reason
        self._attempted.set()
        try:
            if (channel := self.channel) and (moved := self._untold_bytes()):
                with contextlib.suppress(ShuffledError, TimeoutError):
                    await asyncio.wait_for(channel.connection.request(moved), DISCARD_S)
        finally:
            await self._background.close()

    @property
    def channel(self) -> Channel | None:
        """The connection, if there is one at the moment."""
        return self._channel if self._channel and self._channel.connection.stream.is_open else None

    @property
    def refuses_us(self) -> bool:
        return isinstance(self._failure, AuthError)

    async def is_up(self) -> bool:
        """Waits only if it is not yet known how the attempt to connect ends."""
        if not (self.channel or self._failure or self._closed):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CONNECT_TIMEOUT_S):
                    await self._attempted.wait()
        return self.channel is not None

    async def _stay_connected(self) -> None:
        failures = 0
        while True:
            try:
                connection = await self._connect()
                connection.peer_timeout_s = MAX_PEER_TIMEOUT_S
                channel = Channel(connection)
                await together([channel.receive_answers(), self._open(channel)])
            except ShuffledError as error:
                if self._channel is None:
                    self._end_attempt(error)
                    failures += 1
                else:
                    self._channel, failures, self._lost_at = None, 0, time.monotonic()
            await asyncio.sleep(backoff_s(failures))

    async def _connect(self) -> Connection:
        """All registries are tried at once, as a frozen one would hold up the others."""
        found = await race([functools.partial(self.dial, each) for each in self.addresses])
        if found.connection:
            self._leader = self.addresses[found.winner]
            return found.connection
        failures = dict(zip(self.addresses, found.failures, strict=True))
        for failure in failures.values():
            if failure and (len(failures) == 1 or not isinstance(failure, TRANSIENT)):
                raise failure
        is_running = any(isinstance(failure, StandbyError) for failure in failures.values())
        reasons = "; ".join(f"{address}: {why}" for address, why in failures.items())
        raise (StandbyError if is_running else LinkError)(reasons)

    async def dial(self, address: Address) -> Connection:
        return await Connection.connect(address, "registry", self._credentials, CONNECT_TIMEOUT_S)

    def leader(self) -> Address:
        """Return the address of the registry that answered last."""
        return self._leader

    async def _open(self, channel: Channel) -> None:
        if self._greet:
            await self._greet(channel)
        self._channel = channel
        self._end_attempt(None)
        await together([self._tell_retries(channel), self._tell_bytes(channel)])

    def count_retry(self, cause: RetryCause) -> None:
        """Count a retry in this process's own counters, and in the registry's metrics."""
        self._counters.retries += 1
        self._untold_retries[cause] += 1
        self._retried.set()

    async def _tell_retries(self, channel: Channel) -> None:
        while True:
            while self._untold_retries:
                await channel.call(Retried(*self._untold_retries.popitem()))
            self._retried.clear()
            await self._retried.wait()

    async def _tell_bytes(self, channel: Channel) -> None:
        """Only a client knows what it has read from shared memory."""
        while True:
            await asyncio.sleep(_TELL_BYTES_S)
            if moved := self._untold_bytes():
                await channel.call(moved)

    def _untold_bytes(self) -> Moved | None:
        (written, read), counters = self._told_bytes, self._counters
        self._told_bytes = counters.bytes_sent, counters.bytes_received
        moved = Moved(counters.bytes_sent - written, counters.bytes_received - read)
        return moved if moved.written_bytes or moved.read_bytes else None

    async def tell_of_no_room(self, error: OutOfSpaceError) -> None:
        """Let the status page and `shuffled doctor` know, which see no refused write otherwise."""
        request = FoundNoRoom(str(error), isinstance(error, QuotaError))
        with contextlib.suppress(ShuffledError):
            await self.call(request, Deadline(0, "reporting a refused write"))

    def _end_attempt(self, failure: ShuffledError | None) -> None:
        self._failure = failure
        self._attempted.set()
        self._attempted = asyncio.Event()

    async def call(self, request: Repeated[Reply], deadline: Deadline) -> Reply:
        """Send a request until it is answered, over as many connections as that takes."""
        await on_loop()
        while True:
            channel = await self.connected(deadline)
            current = request if isinstance(request, Request) else request()
            try:
                return await channel.call(current, deadline.allow_s(REGISTRY_TIMEOUT_S))
            except (LinkError, StaleError) as error:
                channel.connection.close(str(error))
                self.count_retry("registry")
                if not self._closed:
                    await deadline.back_off(self._explain(error))

    async def connected(self, deadline: Deadline) -> Channel:
        while not self._closed:
            if channel := self.channel:
                return channel
            failure: ShuffledError | None = self._failure or LinkError("no answer")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline.allow_s()):
                    await self._attempted.wait()
                    failure = self._failure
            if failure is not None and not self._closed:
                refusal = f"the registry at {self.addresses} refused: {failure}"
                if isinstance(failure, TRANSIENT):
                    deadline.survive(self._explain(failure))
                elif self._awaits_token(failure) and not deadline.expired:
                    deadline.report(f"{refusal}; waiting for a new token in the file")
                else:
                    raise type(failure)(refusal)
        raise again(self._closed)

    def _awaits_token(self, failure: ShuffledError) -> bool:
        """A new token reaches the files of different hosts at different times."""
        is_recent = time.monotonic() < self._lost_at + NEW_TOKEN_S
        return isinstance(failure, AuthError) and self._credentials.may_change and is_recent

    def _explain(self, failure: ShuffledError) -> LinkError:
        if isinstance(failure, StandbyError):
            return StandbyError(f"no registry leads at {self.addresses} ({failure})")
        return LinkError(
            f"cannot reach the registry at {self.addresses} ({failure}); "
            "check that `shuffled serve` is running there"
        )
