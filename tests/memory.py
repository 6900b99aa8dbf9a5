"""A node's shared memory as seen from outside, and a client that freezes while it holds a loan."""

import contextlib
import mmap
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil

import shuffled
from shuffled.base.units import MIB
from shuffled.transfer.arenas import Arena
from tests.support import TOKEN, eventually, noise

BORROWED = noise(MIB // 4)


def arena_descriptors(pid):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if "memfd:shuffled" in str(link.readlink()):
                found.append(link)
    return found


def mapped_arenas(pid="self"):
    """Their inodes."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {int(line.split()[4]) for line in lines if "memfd:shuffled" in line}


@contextlib.contextmanager
def arena_of(pid):
    [link] = arena_descriptors(pid)
    with link.open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        yield memory


@contextlib.contextmanager
def borrower(address, host_id):
    """A process that is stopped ahead of filling its loan, or has ended if it got none."""
    process = subprocess.Popen([sys.executable, "-m", __name__, address, host_id])
    try:
        states = psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE
        eventually(lambda: psutil.Process(process.pid).status() in states, 120)
        yield process
    finally:
        process.kill()
        process.wait()


def _put_with_a_pause(address, host_id):
    write = Arena.write

    def write_later(*arguments):
        Arena.write = write
        signal.raise_signal(signal.SIGSTOP)
        return write(*arguments)

    Arena.write = write_later
    with (
        shuffled.connect(address, token=TOKEN, host_id=host_id, timeout=60) as client,
        contextlib.suppress(shuffled.DataLostError, shuffled.OutOfSpaceError),  # in a chaos run
    ):
        # The ttl outlasts other faults of a chaos run, and ends before that looks for leaks.
        client.put(name := f"borrowed {os.getpid()}", BORROWED, ttl=30)
        assert client.get(name) == BORROWED
        client.delete(name)


if __name__ == "__main__":
    _put_with_a_pause(*sys.argv[1:])


def flip(pid, marker):
    with arena_of(pid) as memory:
        memory[memory.find(marker, 0, 64 * MIB) + 1] ^= 4
