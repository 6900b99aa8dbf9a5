"""The program of a process that runs `prepare`, and its messages to and from its pool."""

import collections
import contextlib
import fcntl
import gc
import logging
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from typing import Any, NamedTuple

import cloudpickle

from shuffled.sources.preparing import files_read
from shuffled.sources.preparing.calls import Caller
from shuffled.sources.preparing.settings import Settings
from shuffled.sources.preparing.shipping import Shipment

MOST_FUNCTIONS = 8  # A worker keeps so many, and forgets the one that it has not used for longest.
_NICENESS = 5  # The trainer comes first where both want a core.
_WATCH_S = 0.1
_SIZE = struct.Struct("<Q")


class Answer(NamedTuple):
    """This is a worker's answer to one request."""

    result: Any
    error: bytes | None  # This is a pickle of what was raised.
    told: str  # This is its traceback.


def send(link: socket.socket, message: object) -> None:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    link.sendall(_SIZE.pack(len(data)))
    link.sendall(data)


def receive(link: socket.socket) -> Any:
    """Receive a message. It takes two system calls, so a busy thread can delay it only twice."""

    def exactly(size_bytes: int) -> bytes:
        parts = []
        while size_bytes:
            parts.append(part := link.recv(size_bytes, socket.MSG_WAITALL))
            if not part:
                raise EOFError
            size_bytes -= len(part)
        return b"".join(parts)

    return pickle.loads(exactly(*_SIZE.unpack(exactly(_SIZE.size))))


class _Server:
    """This answers the pool's requests."""

    def __init__(self) -> None:
        self._callers = collections.OrderedDict[str, tuple[Caller, Settings]]()
        self._settings = Settings()

    def answer(self, method: str, key: str, argument: Any) -> Answer:
        try:
            return Answer(self._do(method, key, argument), None, "")
        except BaseException as error:
            try:
                packed = cloudpickle.dumps(error)
            except Exception:
                packed = b""
            return Answer(None, packed, "".join(traceback.format_exception(error)))

    def _do(self, method: str, key: str, argument: Any) -> Any:
        if method == "load":
            with files_read.watching() as files:
                self._callers[key] = Caller(*Shipment.unpack(argument)), argument.settings
            if not gc.isenabled():
                gc.freeze()
                gc.enable()
            if len(self._callers) > MOST_FUNCTIONS:
                self._callers.popitem(last=False)
            return files.read
        self._callers.move_to_end(key)
        caller, settings = self._callers[key]
        settings.apply_over(self._settings)
        self._settings = settings
        return getattr(caller, method)(pickle.loads(argument))


def main(descriptor: int, lifeline: int, parent: int) -> None:
    _end_with(lifeline, parent)
    os.nice(_NICENESS)
    os.set_inheritable(descriptor, False)
    link, server = socket.socket(fileno=descriptor), _Server()
    logging.getLogger("shuffled").setLevel(logging.INFO)  # The caller's level decides.
    with contextlib.suppress(EOFError, ConnectionError):
        sys.argv = receive(link)
        while True:
            answer = server.answer(*receive(link))
            sys.stdout.flush()
            send(link, answer)
            del answer
    os.killpg(0, signal.SIGKILL)


def _end_with(lifeline: int, parent: int) -> None:
    """End this process and its children when the parent ends.

    Linux does that with SIGIO once the pipe is closed, even if native code keeps the GIL.
    The thread is for other systems, and for a fork of the parent that keeps the pipe open.
    """

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_WATCH_S)
        os.killpg(0, signal.SIGKILL)

    with contextlib.suppress(OSError):
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    threading.Thread(target=watch, daemon=True).start()
