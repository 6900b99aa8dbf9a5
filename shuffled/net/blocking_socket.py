"""A socket on which one thread waits. The system fills or sends whole buffers without the GIL."""

import contextlib
import os
import select
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from shuffled.protocol.frames import Buffer

LOOK_EVERY_S = 0.25  # Looks are counted, so a pause of this process is not taken for the peer's.
MAX_VIEWS = 512  # in one call of the system

_LOOK = struct.pack("ll", 0, round(LOOK_EVERY_S * 1e6))
_ZEROS = memoryview(bytes(1 << 16))


@dataclass(slots=True)
class FileRange:
    """These bytes go from a file, or from a descriptor of memory, to a socket without a copy."""

    file: int | Path
    offset: int
    size_bytes: int

    def __len__(self) -> int:
        return self.size_bytes


class BlockingSocket:
    """This class has a second descriptor of a socket, which blocks until `release`.

    `look` is called each time that no byte has moved for `LOOK_EVERY_S`, with the time for which
    none has. It ends the wait by raising.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = sock = socket.socket(fileno=os.dup(descriptor))
        self._is_waiting = self._is_interrupted = False
        sock.setblocking(True)
        with contextlib.suppress(OSError):  # The peer may be gone already.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, _LOOK)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, _LOOK)

    def __del__(self) -> None:
        with contextlib.suppress(AttributeError):  # There was no descriptor left for it.
            self._socket.close()

    def fileno(self) -> int:
        return self._socket.fileno()

    def count_time_in_python(self) -> None:
        """Prepare for the main thread, where each signal would begin the system's wait anew."""
        self._socket.settimeout(LOOK_EVERY_S)

    def release(self) -> None:
        self._socket.setblocking(False)
        self._socket.close()

    def interrupt(self) -> None:
        """End the wait of the thread, and all later ones. Any thread may call this.

        While the thread is doing other work, the peer notices nothing.
        """
        self._is_interrupted = True
        if self._is_waiting:
            self.shut_down()

    def shut_down(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def is_readable(self) -> bool:
        (poll := select.poll()).register(self._socket, select.POLLIN)
        return bool(poll.poll(0))

    def receive_some(self, view: memoryview, look: Callable[[float], None]) -> int:
        return self._move(look, self._socket.recv_into, view)

    def receive(self, views: deque[memoryview], look: Callable[[float], None]) -> None:
        """Fill the views, and take each out once it is full."""
        while views:
            _advance(views, self._move(look, self._receive_all, _first(views)))

    def _receive_all(self, views: list[memoryview]) -> int:
        return self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]

    def send(self, parts: Iterable[Buffer | FileRange], look: Callable[[float], None]) -> None:
        views = deque[memoryview]()
        for part in parts:
            if isinstance(part, FileRange):
                self._send_views(views, look)
                self._send_file(part, look)
            else:
                views.append(memoryview(part))
        self._send_views(views, look)

    def _send_views(self, views: deque[memoryview], look: Callable[[float], None]) -> None:
        while views:
            _advance(views, self._move(look, self._socket.sendmsg, _first(views)))

    def _send_file(self, part: FileRange, look: Callable[[float], None]) -> None:
        """Zeros stand in for what cannot be read.

        The reader then finds a wrong checksum, and has the node look into it. If it is the socket
        that has failed, the zeros fail too.
        """
        at, end = part.offset, part.offset + part.size_bytes
        with contextlib.suppress(OSError, EOFError), contextlib.ExitStack() as stack:
            if isinstance(part.file, Path):
                stack.callback(os.close, file := os.open(part.file, os.O_RDONLY))
            else:
                file = part.file
            while at < end:
                at += self._move(look, os.sendfile, self.fileno(), file, at, end - at)
        step = len(_ZEROS)
        self._send_views(deque(_ZEROS[: end - each] for each in range(at, end, step)), look)

    def _move(self, look: Callable[[float], None], call: Callable[..., int], *args: object) -> int:
        """Make a call until it moves some bytes, and return their number."""
        still_s, self._is_waiting = 0.0, True
        try:
            while not self._is_interrupted:
                try:
                    if size_bytes := call(*args):
                        return size_bytes
                    break
                except (BlockingIOError, TimeoutError):
                    look(still_s := still_s + LOOK_EVERY_S)
            raise EOFError
        finally:
            self._is_waiting = False
            if still_s:
                look(0.0)


def _first(views: deque[memoryview]) -> list[memoryview]:
    return [views[number] for number in range(min(len(views), MAX_VIEWS))]


def _advance(views: deque[memoryview], size_bytes: int) -> None:
    while views and size_bytes >= len(views[0]):
        size_bytes -= len(views.popleft())
    if size_bytes:
        views[0] = views[0][size_bytes:]
