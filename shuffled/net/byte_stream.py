"""A stream that receives straight into the caller's buffers, and notices silence."""

import asyncio
import contextlib
import functools
import os
import socket
import ssl
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar, cast

from shuffled.base import threads
from shuffled.base.address import Address
from shuffled.base.errors import LinkError
from shuffled.base.units import KIB
from shuffled.net.blocking_socket import LOOK_EVERY_S, BlockingSocket, FileRange
from shuffled.protocol.frames import Buffer

_STAGING_BYTES = 32 * KIB
CLOSED_BY_PEER = "the peer closed the connection"
# macOS has TCP_KEEPALIVE in place of TCP_KEEPIDLE.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}

_open_streams: "weakref.WeakSet[ByteStream]" = weakref.WeakSet()
_inherited: list["ByteStream"] = []

T = TypeVar("T")


class ByteStream(asyncio.BufferedProtocol):
    """This class receives from a socket straight into the caller's buffers.

    It allows any number of writers and one reader at a time. A failed or cancelled call closes it.
    While its socket is lent to a thread, only that thread reads and writes, and its calls block.
    """

    local: Address
    peer: Address
    tls: ssl.SSLObject | None
    is_unix: bool

    def __init__(self) -> None:
        self._transport: asyncio.Transport
        self._lent: BlockingSocket | None = None
        self._is_lent_for_good = False
        self._descriptor = -1
        self._inode: tuple[int, int] | None = None
        self.failure: str | None = None
        self.when_closed: Callable[[], None] | None = None
        self.fell_silent = False
        self.stalled_s = 0.0
        # What arrives while nobody reads waits here; when it is full, TCP holds the sender back.
        self._staging = memoryview(bytearray(_STAGING_BYTES))
        self._staged_from = self._staged_to = 0
        self._targets: deque[memoryview] = deque()
        self._received_bytes = 0
        self._filled = asyncio.Event()
        self._flushed = asyncio.Event()
        self._flushed.set()

    @property
    def is_open(self) -> bool:
        return self.failure is None

    @property
    def is_lent(self) -> bool:
        return self._lent is not None

    @property
    def _has_descriptor(self) -> bool:
        """Whether the descriptor is still this stream's socket, and not a later file's.

        uvloop closes it before `connection_lost` after an error, and never makes that call if the
        connecting was cancelled.
        """
        return self._inode is not None and self._inode == _inode_of(self._descriptor)

    async def read_into(self, views: Sequence[memoryview], peer_timeout_s: float | None) -> None:
        """Fill flat byte views, or fail once no byte has come for `peer_timeout_s`."""
        self._aim_at(views)
        if self._lent and self._targets:
            self._block(self._lent.receive, self._targets, peer_timeout_s)
        elif self._targets and self.is_open:
            self._filled.clear()
            await self._wait(self._filled, peer_timeout_s)
        if self._targets:
            self._targets.clear()
            raise LinkError(self.failure)

    def take(self, size_bytes: int) -> bytes | None:
        """Return the next bytes if they have all arrived, which is the rule for a small frame."""
        if (end := self._staged_from + size_bytes) > self._staged_to:
            return None
        data, self._staged_from = self._staging[self._staged_from : end].tobytes(), end
        if end == self._staged_to:
            self._reuse_staging()
        return data

    async def wait_for_data(self, peer_timeout_s: float | None = None) -> None:
        if self._lent and self._staged_from == self._staged_to:
            self._staged_to = self._block(self._lent.receive_some, self._staging, peer_timeout_s)
        elif self._staged_from == self._staged_to and self.failure is None:
            self._filled.clear()
            await self._wait(self._filled, peer_timeout_s)
        if self._staged_from == self._staged_to:
            raise LinkError(self.failure)

    async def read_some(self, view: memoryview) -> int:
        """Take what has arrived, without waiting for more. Returns the number of bytes."""
        is_streaming = self._staged_to == _STAGING_BYTES
        self._aim_at([view])
        try:
            for _ in range(2 * is_streaming):  # the loop polls its sockets between two turns
                await asyncio.sleep(0)
            return len(view) - sum(map(len, self._targets))
        finally:
            self._targets.clear()

    def _aim_at(self, views: Sequence[memoryview]) -> None:
        for view in views:
            if staged := min(len(view), self._staged_to - self._staged_from):
                view[:staged] = self._staging[self._staged_from : self._staged_from + staged]
                self._staged_from += staged
            if staged < len(view):
                self._targets.append(view[staged:])
        if self._staged_from == self._staged_to:
            self._reuse_staging()

    def _reuse_staging(self) -> None:
        was_paused = self._staged_to == _STAGING_BYTES
        self._staged_from = self._staged_to = 0
        if was_paused and self.is_open and not self._lent:
            self._transport.resume_reading()

    async def write(self, buffers: Sequence[Buffer | FileRange], peer_timeout_s: float) -> None:
        """Send flat, non-empty buffers. On return the kernel has them, so they may be reused.

        Ranges of files need a lent socket. The kernel may read them until the peer has them.
        """
        if self._lent:
            return self._block(self._lent.send, buffers, peer_timeout_s)
        if self.is_open and not self._transport.is_closing():
            self._transport.writelines(cast(Sequence[Buffer], buffers))
            if self._flushed.is_set():
                return None
            await self._wait(self._flushed, peer_timeout_s)
            if self.is_open:
                return None
        raise LinkError(self.failure or "the connection was closed")

    async def _wait(self, event: asyncio.Event, peer_timeout_s: float | None) -> None:
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle | None = None

        def watch(limit_s: float, before: tuple[int, int] | None, still_s: float) -> None:
            nonlocal timer
            if not self.is_open:
                return
            now = self._received_bytes, self._transport.get_write_buffer_size()
            self._look(limit_s, still_s := still_s + LOOK_EVERY_S if now == before else 0.0)
            if self.is_open:
                timer = loop.call_later(LOOK_EVERY_S, watch, limit_s, now, still_s)

        if peer_timeout_s is not None:
            watch(peer_timeout_s, None, 0)
        try:
            await event.wait()
        except BaseException:
            self.close()
            self._targets.clear()
            raise
        finally:
            if timer is not None:
                timer.cancel()
                self.stalled_s = 0.0

    def _look(self, limit_s: float | None, still_s: float) -> None:
        self.stalled_s = still_s
        if limit_s is not None and still_s >= limit_s:
            self.fell_silent = True
            self.close(f"no answer for {limit_s:.3g} s")

    def _block(self, call: Callable[..., T], what: Any, peer_timeout_s: float | None) -> T:
        """Make a call of the lent socket."""
        try:
            return call(what, functools.partial(self._look, peer_timeout_s))
        except EOFError:
            self.close(CLOSED_BY_PEER)
        except OSError as error:
            self.close(f"the connection broke ({error})")
        except BaseException:
            self.close()
            raise
        self._targets.clear()
        raise LinkError(self.failure)

    def check_is_open(self) -> None:
        """Raise if the stream has closed. This is for a time at which the peer sends nothing."""
        if self._lent and self._lent.is_readable():
            self.close(CLOSED_BY_PEER)
        if not self.is_open:
            raise LinkError(self.failure)

    def lend(self, job: Callable[[], T]) -> asyncio.Future[T] | None:
        """Start a job on a thread that has the socket until the job ends, if that can be done.

        If the stream is closed meanwhile, its peer notices only once the job ends or waits on it.
        """
        if (lent := self._duplicate()) is None:
            return None
        self._transport.pause_reading()
        self._lent = lent
        if running := threads.start(job):
            running.add_done_callback(self._take_back)
        else:
            self._take_back()
        return running

    def _take_back(self, _: object = None) -> None:
        assert self._lent is not None
        lent, self._lent = self._lent, None
        lent.release()
        if not self.is_open:
            self._transport.abort()
        elif self._staged_to < _STAGING_BYTES:
            self._transport.resume_reading()

    def detach(self) -> Self | None:
        """Close this idle stream, and return one whose socket is lent for good, if it can be."""
        if (lent := self._duplicate()) is None:
            return None
        twin = self._twin()
        lent.count_time_in_python()
        twin._lent, twin._is_lent_for_good = lent, True
        _open_streams.add(twin)
        self.close()
        return twin

    def _twin(self) -> Self:
        twin = type(self)()
        twin.local, twin.peer, twin.tls, twin.is_unix = self.local, self.peer, None, self.is_unix
        twin._staging, twin._staged_from = self._staging, self._staged_from
        twin._staged_to = self._staged_to
        return twin

    def _duplicate(self) -> BlockingSocket | None:
        is_idle = self.is_open and not self._lent and self._flushed.is_set()
        if is_idle and self._has_descriptor and not self._transport.get_extra_info("ssl_object"):
            with contextlib.suppress(OSError):
                return BlockingSocket(self._descriptor)
        return None

    def close(self, reason: str = "the connection was closed") -> None:
        if not self.is_open:
            return
        self._fail(reason)
        if self._lent is None:
            self._transport.abort()  # `close` would wait for a peer that has stopped reading
            return
        self._lent.interrupt()
        if self._is_lent_for_good:  # Another thread may use the descriptor, so it closes with this.
            self._lent.shut_down()

    def hand_over(self, protocol: asyncio.Protocol) -> None:
        """Give the transport, and what has arrived on it, to another protocol."""
        _open_streams.discard(self)
        arrived = bytes(self._staging[self._staged_from : self._staged_to])
        self._transport.set_protocol(protocol)
        protocol.connection_made(self._transport)
        if not self._flushed.is_set():  # the end of a TLS handshake is still on its way out
            protocol.pause_writing()
        self._transport.resume_reading()
        if arrived:
            protocol.data_received(arrived)

    @contextlib.contextmanager
    def raw_socket(self) -> Iterator[socket.socket]:
        """Lend the socket to pass a descriptor, which the transport would drop.

        The stream reads nothing meanwhile.
        """
        if not (self.is_open and self._has_descriptor):
            raise LinkError(self.failure or "the connection was closed")
        self._transport.pause_reading()
        try:
            with socket.socket(fileno=os.dup(self._descriptor)) as sock:
                sock.setblocking(False)
                yield sock
        except OSError as error:
            raise LinkError(
                f"passing a descriptor failed: {error.strerror or 'no answer'}"
            ) from error
        finally:
            if self.is_open:
                self._transport.resume_reading()

    def _fail(self, reason: str) -> None:
        if self.is_open and self.when_closed:
            self.when_closed()
        self.failure = self.failure or reason
        self._filled.set()
        self._flushed.set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.tls = transport.get_extra_info("ssl_object")
        # Writing pauses while any byte is unsent. The TLS layer pauses at its limit, not above it.
        self._transport.set_write_buffer_limits(high=1 if self.tls else 0, low=0)
        sock = transport.get_extra_info("socket")
        self._descriptor = sock.fileno()
        self._inode = _inode_of(self._descriptor)
        _open_streams.add(self)
        self.is_unix = sock.family == socket.AF_UNIX
        if self.is_unix:
            self.local = self.peer = Address("localhost", 0)
            return
        self.local, self.peer = (
            Address(*(transport.get_extra_info(end) or ("unknown", 0))[:2])
            for end in ("sockname", "peername")
        )
        tune(sock)

    def connection_lost(self, exc: Exception | None) -> None:
        _open_streams.discard(self)
        self._fail(f"the connection broke ({exc})" if exc else CLOSED_BY_PEER)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._targets[0] if self._targets else self._staging[self._staged_to :]

    def buffer_updated(self, nbytes: int) -> None:
        self._received_bytes += nbytes
        if not self._targets:
            self._staged_to += nbytes
            self._filled.set()
            if self._staged_to == _STAGING_BYTES:
                self._transport.pause_reading()
        elif nbytes < len(self._targets[0]):
            self._targets[0] = self._targets[0][nbytes:]
        else:
            self._targets.popleft()
            if not self._targets:
                self._filled.set()

    def pause_writing(self) -> None:
        self._flushed.clear()

    def resume_writing(self) -> None:
        self._flushed.set()


def tune(sock: socket.socket) -> None:
    """Make a TCP socket send small messages at once, and notice a peer that has vanished."""
    with contextlib.suppress(OSError):  # the peer may be gone already
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


async def readable(sock: socket.socket) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor := sock.fileno(), ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)


def _inode_of(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _disown_after_fork() -> None:
    """Keep a forked child from holding its parent's connections open.

    Closing them through the loop would take them out of the epoll set that both share. So each
    descriptor is pointed at /dev/null, and its stream is kept from ever being finalised.
    """
    if streams := list(_open_streams):
        _open_streams.clear()
        _inherited.extend(streams)
        null = os.open(os.devnull, os.O_RDWR)
        for stream in streams:
            if stream._has_descriptor:
                os.dup2(null, stream._descriptor, inheritable=False)
            if stream._lent:
                os.dup2(null, stream._lent.fileno(), inheritable=False)
        os.close(null)


os.register_at_fork(after_in_child=_disown_after_fork)
