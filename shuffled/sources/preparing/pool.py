"""The processes in which one client runs `prepare`. They start when needed, and end with it.

They are new programs, since a fork of a process with threads can hang. Neither `multiprocessing`
nor loky would do: a daemonic process, such as a worker of Dask, may not start theirs, and one that
dies takes the calls of all others with it.
"""

import atexit
import collections
import contextlib
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from shuffled.base.errors import CLOSED, ShuffledError, again
from shuffled.sources.contents import Stamp, stamp_of
from shuffled.sources.preparing import worker
from shuffled.sources.preparing.shipping import Shipment

IDLE_S = 60.0  # A worker ends when it has had no call for so long.
POLL_S = 0.1

# The caller's `sys.path` comes first, as this library itself may be found only there. Imports make
# no garbage, so the collector is off until the worker has a function.
_PROGRAM = (
    "import gc, sys; gc.disable(); sys.path[:] = sys.argv[4:]; "
    "from shuffled.sources.preparing.worker import main; main(*map(int, sys.argv[1:4]))"
)
_THREAD_VARIABLES = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"

Check = Callable[[], None]  # It is called again and again during a wait, and raises to end that.

_workers = weakref.WeakSet["Worker"]()


class WorkerDiedError(ShuffledError):
    """Private: a process has ended while it ran `prepare`."""


class Worker:
    """This is the pool's end of one process."""

    def __init__(self, threads: int) -> None:
        self.idle_since = time.monotonic()
        self._keys = collections.OrderedDict[str, None]()  # The process has these functions.
        self._parent = os.getpid()
        self._link, theirs = socket.socketpair()
        self._link.setblocking(True)
        lifeline, held = os.pipe()
        self._lifeline = os.fdopen(held, "wb")
        limits = dict.fromkeys(_THREAD_VARIABLES, str(threads))
        limits |= {"TOKENIZERS_PARALLELISM": "false"} if threads == 1 else {}
        numbers = map(str, (theirs.fileno(), lifeline, self._parent))
        with theirs, os.fdopen(lifeline):
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *numbers, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), lifeline],
                env=limits | dict(os.environ),
                process_group=0,  # Ctrl-C is for the caller, and `kill` reaches its children too.
            )
        _workers.add(self)
        worker.send(self._link, sys.argv)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def has(self, key: str) -> bool:
        return key in self._keys

    def load(self, key: str, shipment: Shipment, check: Check) -> set[str]:
        """Give it a function, and return the files that it has read for that."""
        files: set[str] = self._ask(("load", key, shipment), check)
        self._keys[key] = None
        if len(self._keys) > worker.MOST_FUNCTIONS:
            self._keys.popitem(last=False)
        return files

    def call(self, method: str, key: str, table: bytes, check: Check) -> Any:
        """Call a method of the `Caller` of a function that it has."""
        self._keys.move_to_end(key)
        return self._ask((method, key, table), check)

    def _ask(self, request: tuple[str, str, object], check: Check) -> Any:
        try:
            worker.send(self._link, request)
            (waiting := select.poll()).register(self._link, select.POLLIN)
            while not waiting.poll(1000 * POLL_S):
                check()
                if not self.is_alive:  # A child of its own may have kept the socket open.
                    raise EOFError
            answer: worker.Answer = worker.receive(self._link)
        except (EOFError, ConnectionError):
            raise self._death() from None
        except BaseException:
            self.kill()
            raise
        if answer.error is not None:
            raise _raised(answer)
        return answer.result

    def _death(self) -> WorkerDiedError:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self.kill()
        status = self._process.returncode
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by {signal.Signals(-status).name}"
        advice = "pass prepare_workers=0 to debug it in this process"
        if status == -signal.SIGKILL:
            advice = "if memory ran out, pass a lower prepare_workers"
        return WorkerDiedError(
            f"the worker process that ran prepare has died, as it {how}: {advice}"
        )

    def kill(self) -> None:
        if self._parent == os.getpid() and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self.kill()
        self._link.close()
        self._lifeline.close()


def _raised(answer: worker.Answer) -> BaseException:
    error: BaseException
    try:
        error = pickle.loads(answer.error or b"")
    except Exception:
        error = RuntimeError(answer.told.strip().splitlines()[-1])
    error.add_note(f"In a worker process:\n{answer.told.rstrip()}")
    return error


class Pool:
    """A pool lends up to `size` workers to any threads. Each may use `threads` threads itself."""

    def __init__(self, size: int, threads: int) -> None:
        self.size = size
        # A shard takes one of these for each table that it begins before the last has ended.
        self.ahead = threading.Semaphore(size)
        self._threads = threads
        self._free = threading.Semaphore(size)
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._current: set[Worker] = set()  # These may be lent again.
        self._busy: set[Worker] = set()
        self._read: dict[str, Stamp | None] = {}  # The workers may hold what these files held.
        self._context: object = None
        self._is_closed = False

    @contextlib.contextmanager
    def lend(self, key: str, check: Check) -> Iterator[Worker]:
        """Lend a worker, if possible one that has the function with this key."""
        while not self._free.acquire(timeout=POLL_S):
            check()
        try:
            with self._lock:
                if self._is_closed:
                    raise again(CLOSED)
                self._close_idle(lambda each: not each.is_alive)
                self._idle.sort(key=lambda each: each.has(key))
                lent = self._idle.pop() if self._idle else self._start()
                self._busy.add(lent)
            try:
                yield lent
            finally:
                with self._lock:
                    self._busy.remove(lent)
                    lent.idle_since = time.monotonic()
                    self._idle.append(lent)
                    self._close_idle(lambda each: each not in self._current)
        finally:
            self._free.release()

    def _start(self) -> Worker:
        self._current.add(started := Worker(self._threads))
        return started

    def _close_idle(self, is_due: Callable[[Worker], bool]) -> None:
        for each in list(filter(is_due, self._idle)):
            self._idle.remove(each)
            self._current.discard(each)
            each.close()

    def note_read(self, files: Iterable[str]) -> None:
        with self._lock:
            self._read = {file: stamp_of(file) for file in files} | self._read

    def refresh(self) -> None:
        """Replace the workers if new ones would differ, in their environment or their imports."""
        context = dict(os.environ), os.getcwd(), sys.path.copy(), sys.argv.copy()  # noqa: PTH109
        with self._lock:
            if context != self._context or any(stamp_of(f) != was for f, was in self._read.items()):
                self._context, self._read = context, {}
                self._current.clear()
                self._close_idle(lambda _: True)

    def start_ahead(self) -> None:
        """Let a first worker start while the caller is still busy with its function."""
        self.refresh()
        with self._lock:
            if not (self._current or self._is_closed):
                self._idle.append(self._start())

    def close_unused(self) -> None:
        with self._lock:
            self._close_idle(lambda each: each.idle_since + IDLE_S < time.monotonic())

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._current.clear()
            self._close_idle(lambda _: True)
            for each in self._busy:
                each.kill()


@atexit.register
def _kill_all() -> None:
    for each in list(_workers):
        each.kill()
