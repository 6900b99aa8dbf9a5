"""Memory that a node and the clients on its host map together, and the socket that passes it."""

import contextlib
import ctypes
import fcntl
import logging
import mmap
import os
import socket
import subprocess
import sys
import threading
import weakref

import numpy as np
from numpy.typing import NDArray

from shuffled.base.deadline import TICK_S
from shuffled.base.units import MIB

log = logging.getLogger("shuffled")

HUGE_PAGE_BYTES = 2 * MIB
DEFAULT_SOCKET_DIR = "/run/shuffled"

# Linux's numbers, since not every build of Python has their names.
_MFD_CLOEXEC_AND_SEALING = 3
_F_ADD_SEALS, _SEAL_SIZE = 1033, 7
_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_MADV_REMOVE, _MADV_DONTFORK, _MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 9, 10, 14, 15
_MADV_DONTDUMP, _MADV_POPULATE_READ, _MADV_COLLAPSE = 16, 22, 25
_PUNCH_HOLE_AND_KEEP_SIZE = 3

# This program frees the arena once its input ends, which is when the node does.
_SWEEPER = f"""# frees the memory of a shuffled node that is killed
import mmap, os, sys
os.read(0, 1)
mmap.mmap(int(sys.argv[1]), 0).madvise({_MADV_REMOVE})
"""

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_size_t, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)

# A fork waits while a descriptor is open or a mapping is not yet marked, so that it gets neither.
_no_fork = threading.Lock()
os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_no_fork.release
)

Memory = NDArray[np.uint8]


class NotSharedError(Exception):
    """A node's memory cannot be shared. Only `shuffled doctor` shows the reason."""


def is_enabled() -> bool:
    return os.environ.get("SHUFFLED_SHARED_MEMORY", "").lower() not in ("0", "false", "no", "off")


def socket_addresses(incarnation: str) -> list[str]:
    """Return one for the node's network namespace, and one for containers that share a folder."""
    if sys.platform != "linux":
        raise NotSharedError("it needs Linux")
    name, folder = f"shuffled-{incarnation}", os.environ.get("SHUFFLED_SOCKET_DIR")
    return [f"\0{name}", f"{folder or DEFAULT_SOCKET_DIR}/{name}.sock"]


class NodeMemory:
    """This is a node's own mapping of its arena.

    Pages take up memory only between their first use and `release`. A client's mapping would keep
    them beyond the node's end, so `close` releases all, or else a small process does.
    """

    def __init__(self, size_bytes: int, *, shared: bool) -> None:
        self.descriptor: int | None = None
        self._sweeper = contextlib.ExitStack()
        if shared:
            with contextlib.suppress(OSError, AttributeError):  # such as under a seccomp filter
                self.descriptor = _create_file(size_bytes)
                # It outlasts `close`, since a thread may still be sending from it.
                weakref.finalize(self, os.close, self.descriptor).atexit = False
                _start_sweeper(self._sweeper, self.descriptor)
        self.data = _map(self.descriptor, size_bytes)
        _advise(self.data, _MADV_NOHUGEPAGE)

    def prepare(self, start: int, end: int) -> None:
        """Allocate a range's pages. Huge ones are several times cheaper to fill and to map."""
        huge = self.data[start + -start % HUGE_PAGE_BYTES : end - end % HUGE_PAGE_BYTES]
        _advise(huge, _MADV_HUGEPAGE)
        if self.descriptor is not None:
            # This works even where shared memory gets no huge pages by itself, if each has a page.
            huge[::HUGE_PAGE_BYTES].sum()
            _advise(huge, _MADV_COLLAPSE)
            if not map_pages(self.data[start:end]):
                self.data[start : end : mmap.PAGESIZE].sum()

    def release(self, start: int, end: int) -> bool:
        """Give whole pages back to the system, and tell whether it took them."""
        _advise(self.data, _MADV_NOHUGEPAGE)  # Else it may fill the hole, to make a huge page.
        if self.descriptor is None:
            return not _libc.madvise(self.data.ctypes.data + start, end - start, mmap.MADV_DONTNEED)
        place = ctypes.c_int64(start), ctypes.c_int64(end - start)
        return not _libc.fallocate(self.descriptor, _PUNCH_HOLE_AND_KEEP_SIZE, *place)

    def shared_bytes(self) -> int:
        """Return how much memory a shared arena takes up, by the system's count."""
        return 0 if self.descriptor is None else os.fstat(self.descriptor).st_blocks * 512

    def close(self) -> None:
        if self.descriptor is not None:
            self.release(0, len(self.data))
            self.descriptor = None
        self._sweeper.close()


def map_pages(memory: Memory) -> bool:
    """Map a range's pages in one call, if the system can. That is cheaper than a fault for each."""
    skip = memory.ctypes.data % mmap.PAGESIZE
    return not _libc.madvise(memory.ctypes.data - skip, len(memory) + skip, _MADV_POPULATE_READ)


def unmap_pages(memory: Memory) -> None:
    """Take the pages of a node's arena out of this process's RSS. They keep their data."""
    _advise(memory, mmap.MADV_DONTNEED)


def _advise(memory: Memory, advice: int) -> bool:
    return sys.platform == "linux" and not _libc.madvise(memory.ctypes.data, len(memory), advice)


def _start_sweeper(stack: contextlib.ExitStack, descriptor: int) -> None:
    """A container's processes all end together, so its sweeper must run in another container."""
    if path := os.environ.get("SHUFFLED_SWEEPER_SOCKET"):
        (sock := stack.enter_context(socket.socket(socket.AF_UNIX))).settimeout(TICK_S)
        try:
            sock.connect(path)
            socket.send_fds(sock, [b"\0"], [descriptor])
        except OSError as error:
            log.warning(
                "no sweeper answers at %s, so a client may keep the memory: %s", path, error
            )
    elif os.getpid() != 1:
        sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SWEEPER, str(descriptor)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[descriptor],
            cwd="/",
            start_new_session=True,  # A signal to the node's process group must spare it.
        )
        stack.callback(stack.enter_context(sweeper).kill)


def receive_memory(sock: socket.socket) -> Memory:
    """Map the descriptor that has arrived. The mapping ends with the last array that views it."""
    with _no_fork:
        _, ancillary, *_ = sock.recvmsg(1, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        if not ancillary:
            raise NotSharedError("the node's descriptor did not arrive")
        descriptor = int.from_bytes(ancillary[0][2][:4], sys.byteorder)
        try:
            memory = _map(descriptor, os.fstat(descriptor).st_size)
            _advise(memory, _MADV_DONTFORK)
        except OSError as error:
            raise NotSharedError(f"the node's memory cannot be mapped: {error.strerror}") from None
        finally:
            os.close(descriptor)
    return memory


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def _create_file(size_bytes: int) -> int:
    descriptor = _checked(_libc.memfd_create(b"shuffled", _MFD_CLOEXEC_AND_SEALING))
    try:
        os.ftruncate(descriptor, size_bytes)
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _SEAL_SIZE)  # else a client could cut it short
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _map(descriptor: int | None, size_bytes: int) -> Memory:
    """Aligned to a huge page. Python's `mmap` cannot do that, and would keep the descriptor."""
    access, span_bytes = mmap.PROT_READ | mmap.PROT_WRITE, size_bytes + HUGE_PAGE_BYTES
    private = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE * (sys.platform == "linux")
    span = _checked(_libc.mmap(0, span_bytes, access if descriptor is None else 0, private, -1, 0))
    memory = (ctypes.c_uint8 * size_bytes).from_address(start := span + -span % HUGE_PAGE_BYTES)
    weakref.finalize(memory, _unmap, span, span_bytes, os.getpid()).atexit = False
    if descriptor is not None:
        _checked(_libc.mmap(start, size_bytes, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, 0))
    # A core dump would have the data of all namespaces, and make each page resident.
    _advise(data := np.frombuffer(memoryview(memory), np.uint8), _MADV_DONTDUMP)
    return data


def _unmap(start: int, size_bytes: int, pid: int) -> None:
    if os.getpid() == pid:  # in a fork, something else may be there by now
        _libc.munmap(start, size_bytes)
