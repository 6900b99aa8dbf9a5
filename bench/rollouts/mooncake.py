"""Mooncake Store over TCP: a master, a process that has the memory, and a client.

It is a store and no queue. Its reader is told the keys, and the layout of a rollout's arrays.
"""

import contextlib
import importlib.util
import os
import socket
import subprocess
import time
from pathlib import Path

import numpy as np

from bench import ranks
from bench.rollouts import workload
from bench.rollouts.workload import ROLLOUT_BYTES

MASTER = "127.0.0.1", 50051  # The benchmark has a network namespace of its own.
SEGMENT_BYTES, BUFFER_BYTES = 1 << 30, 128 << 20
START_S = 30
QUIET = {"GLOG_minloglevel": "2", "MC_LOG_LEVEL": "ERROR", "MC_YLT_LOG_LEVEL": "error"}


def _connect(segment_bytes):
    os.environ |= QUIET
    from mooncake.store import MooncakeDistributedStore

    store, master = MooncakeDistributedStore(), "{}:{}".format(*MASTER)
    status = store.setup(MASTER[0], "P2PHANDSHAKE", segment_bytes, BUFFER_BYTES, "tcp", "", master)
    assert status == 0, f"Mooncake Store could not start: {status}"
    return store


class _Store:
    keeps_order = True

    def __init__(self, store):
        self.store = store

    def values(self, step):
        return step

    def clear(self):
        self.store.remove_all(force=True)


class _Copying(_Store):
    """The arrays of a rollout are joined before the clock starts."""

    def prepare(self, rows, _):
        return [row.tobytes() for row in rows]

    def put(self, keys, values):
        if len(keys) == 1:
            assert self.store.put(keys[0], values[0]) == 0
        else:
            assert self.store.put_batch(keys, values) == 0

    def read(self, steps, value):
        found = [
            [self.store.get(keys[0])] if len(keys) == 1 else self.store.get_batch(keys)
            for keys in steps
        ]
        if value == "bytes":
            return found
        return [[workload.fields(np.frombuffer(each, np.uint8)) for each in step] for step in found]


class _ZeroCopy(_Store):
    """The rollouts lie in registered memory before the clock starts, and are read into more."""

    def __init__(self, store):
        super().__init__(store)
        self.sent, self.received = np.ones((2, workload.MOST_ROLLOUTS, ROLLOUT_BYTES), np.uint8)
        for buffer in (self.sent, self.received):
            assert store.register_buffer(buffer.ctypes.data, buffer.nbytes) == 0
        self.targets = [row.ctypes.data for row in self.received]
        self.views = {
            "bytes": list(self.received),
            "arrays": list(map(workload.fields, self.received)),
        }
        self.used = 0

    def prepare(self, rows, _):
        staged = self.sent[self.used : self.used + len(rows)]
        staged[:] = rows
        self.used += len(rows)
        return [row.ctypes.data for row in staged]

    def put(self, keys, addresses):
        if len(keys) == 1:
            assert self.store.put_from(keys[0], addresses[0], ROLLOUT_BYTES) == 0
        else:
            assert not any(self.store.batch_put_from(keys, addresses, [ROLLOUT_BYTES] * len(keys)))

    def read(self, steps, value):
        for keys, targets in zip(
            steps, workload.chunks(self.targets[: self.used], len(steps[0])), strict=True
        ):
            if len(keys) == 1:
                self.store.get_into(keys[0], targets[0], ROLLOUT_BYTES)
            else:
                self.store.batch_get_into(keys, targets, [ROLLOUT_BYTES] * len(keys))
        return [self.views[value][: self.used]]

    def clear(self):
        super().clear()
        self.used = 0


@contextlib.contextmanager
def _stores():
    store = _connect(segment_bytes=0)
    yield {"copying": _Copying(store), "zero-copy": _ZeroCopy(store)}
    store.close()


def _lend_memory(pipe):
    store = _connect(SEGMENT_BYTES)
    pipe.send("ready")
    pipe.recv()
    store.close()


@contextlib.contextmanager
def _master():
    program = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    flags = f"--rpc_address={MASTER[0]}", f"--rpc_port={MASTER[1]}", f"--metrics_host={MASTER[0]}"
    with subprocess.Popen([program, *flags], env=os.environ | QUIET) as master:
        try:
            _wait_for(master)
            yield
        finally:
            master.kill()


def _wait_for(master):
    deadline = time.monotonic() + START_S
    while master.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(ConnectionRefusedError), socket.create_connection(MASTER):
            return
        time.sleep(0.1)
    raise RuntimeError("Mooncake's master did not start. It needs Debian's package libibverbs1.")


@contextlib.contextmanager
def contender():
    with _master(), ranks.process(_lend_memory) as pipe:
        ranks.receive(pipe)
        with workload.driven(_stores) as run:
            yield run
