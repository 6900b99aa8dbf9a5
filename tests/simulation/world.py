"""An event loop whose time is a number, with processes that can pause and a network in memory."""

import asyncio
import collections
import contextvars
import errno
import heapq
import socket
import time
from unittest import mock

from shuffled.net import byte_stream

KEEPALIVE_S = 60

running = contextvars.ContextVar("process", default=None)


class Process:
    def __init__(self, name, ip):
        self.name, self.ip = name, ip
        self.paused = self.dead = False
        self.disk_stalls_until = 0.0
        self.backlog = []
        self.ends = {}
        self.cpu_s = 0.0
        self.context = contextvars.Context()
        self.context.run(running.set, self)

    def start(self, coroutine):
        return asyncio.get_running_loop().create_task(coroutine, context=self.context.copy())


class Loop(asyncio.BaseEventLoop):
    def __init__(self, rng, latency_s):
        super().__init__()
        self.rng, self.latency_s = rng, latency_s
        self.now = 0.0
        self.after_step = lambda: None
        self.listeners = {}  # (ip, port): (process, function of a stream)
        self.no_route = set()  # (from ip, to ip)
        self.ends = {}
        self.flips = []  # each the least size of a write that it will damage

    def time(self):
        return self.now

    def _write_to_self(self):
        pass

    def _run_once(self):
        if not self._ready:
            assert self._scheduled, "every task waits for ever"
            self.now = max(self.now, self._scheduled[0].when())
        while self._scheduled and self._scheduled[0].when() <= self.now:
            self._ready.append(heapq.heappop(self._scheduled))
        self.now += 1e-6  # so that a busy loop reaches the end of the run, and is found
        for _ in range(len(self._ready)):
            handle = self._ready.popleft()
            if handle.cancelled():
                continue
            process = handle._context.get(running)
            if process and process.paused:
                process.backlog.append(handle)
                continue
            began = time.thread_time()
            handle._run()
            if process:
                process.cpu_s += time.thread_time() - began
        self.after_step()

    def resume(self, process):
        process.paused = False
        self._ready.extend(process.backlog)
        process.backlog.clear()

    def kill(self, process, *, silently):
        """Its peers see their connections close or, as after a loss of power, see nothing."""
        process.dead = True
        self.listeners = {at: pair for at, pair in self.listeners.items() if pair[0] is not process}
        for end in list(process.ends):
            end.swallows = silently
            end.abort()
            self.call_later(KEEPALIVE_S, end.cut)
        self.resume(process)

    def run_in_executor(self, executor, function, *arguments):
        """A daemon leaves its loop only to use the disk, so this is where that stalls."""

        def run():
            if process and process.dead and future.done():
                return None
            try:
                result = function(*arguments)
            except Exception as error:
                return future.done() or future.set_exception(error)
            return future.done() or future.set_result(result)

        future, process = self.create_future(), running.get()
        begins_at = max(self.now, process.disk_stalls_until if process else 0)
        self.call_at(begins_at + self.rng.uniform(0, self.latency_s), run)
        return future

    async def create_connection(self, factory, host, port, ssl=None):
        here = running.get()
        await asyncio.sleep(self.rng.uniform(0, 2 * self.latency_s))
        if here.dead or (here.ip, host) in self.no_route:
            await self.create_future()
        if (host, port) not in self.listeners:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "refused")
        there, accept = self.listeners[host, port]
        near, far = End(self, here, there, factory()), End(self, there, here, factory())
        near.other, far.other = far, near
        self.call_soon(accept, far.protocol, context=there.context.copy())
        return near, near.protocol


class End(asyncio.Transport):
    """One end of a TCP connection."""

    def __init__(self, loop, process, remote, protocol):
        extra = {"sockname": (process.ip, 1), "peername": (remote.ip, 1), "socket": _SOCKET}
        super().__init__(extra)
        self.loop, self.process, self.remote, self.protocol = loop, process, remote, protocol
        self.other = None
        self.swallows = self.closed = self.is_paused = False
        self.arrives_at = 0.0
        self.inbox = collections.deque()
        loop.ends[self] = process.ends[self] = None
        protocol.connection_made(self)
        byte_stream._open_streams.discard(protocol)

    def _send(self, data):
        if not self.swallows:
            loop = self.loop
            arrival = loop.now + loop.rng.uniform(0, loop.latency_s)
            self.arrives_at = max(self.arrives_at + 1e-7, arrival)
            context = self.remote.context.copy()
            loop.call_at(self.arrives_at, self.other._deliver, data, context=context)

    def writelines(self, buffers):
        data = bytearray().join(buffers)
        if self.loop.flips and len(data) >= self.loop.flips[0]:
            self.loop.flips.pop(0)
            data[self.loop.rng.randrange(len(data))] ^= 1 << self.loop.rng.randrange(8)
        self._send(memoryview(data))

    def _deliver(self, *data):
        self.inbox.extend(data)
        while self.inbox and not (self.closed or self.is_paused):
            if (first := self.inbox.popleft()) is None:
                self._close()
                return
            buffer = self.protocol.get_buffer(-1)
            size = min(len(buffer), len(first))
            buffer[:size] = first[:size]
            if size < len(first):
                self.inbox.appendleft(first[size:])
            self.protocol.buffer_updated(size)

    def abort(self):
        if not self.closed:
            self._send(None)
            self._close()

    def _close(self):
        if not self.closed:
            self.closed = True
            del self.loop.ends[self], self.process.ends[self]
            context = self.process.context.copy()
            self.loop.call_soon(self.protocol.connection_lost, None, context=context)

    def cut(self):
        """Both ends see the connection close, and what was on its way is lost."""
        self._close()
        self.other._close()

    def pause_reading(self):
        self.is_paused = True

    def resume_reading(self):
        self.is_paused = False
        self.loop.call_soon(self._deliver)

    def is_closing(self):
        return self.closed

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def get_write_buffer_size(self):
        return 0


class _Socket:
    family = socket.AF_INET

    def fileno(self):
        return -1

    def setsockopt(self, *option):
        pass


_SOCKET = _Socket()


def run(loop, coroutine):
    """With the loop as the only source of time and chance."""
    failures = []
    loop.set_exception_handler(lambda _, context: failures.append(context))
    with (
        mock.patch("time.monotonic", loop.time),
        mock.patch("random._urandom", loop.rng.randbytes),
        mock.patch("shuffled.client.core.session._process_name", return_value="a client"),
    ):
        try:
            result = loop.run_until_complete(coroutine)
            assert not failures, failures
            return result
        finally:
            loop.after_step = lambda: None
            loop.run_until_complete(_end_tasks(loop))
            loop.close()


async def _end_tasks(loop):
    for process in {end.process for end in loop.ends}:
        loop.kill(process, silently=False)
    for _ in range(5):
        if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=60)
