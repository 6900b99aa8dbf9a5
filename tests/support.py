"""What several test files need: real processes, a proxy that spoils a link, and small helpers."""

import contextlib
import os
import selectors
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil

import shuffled
from shuffled.base.address import Address
from shuffled.client.admin import Admin
from shuffled.protocol.kinds.block import MAX_CACHED_BLOCK_BYTES

COMMAND = [sys.executable, "-m", "shuffled"]
TOKEN = "a token for tests"


UNCACHED_BYTES = MAX_CACHED_BLOCK_BYTES + 1  # A block of this size is always read from a node.


def eventually(check, timeout_s=10):
    give_up_at = time.monotonic() + timeout_s
    while not (result := check()):
        assert time.monotonic() < give_up_at, "it did not come true in time"
        time.sleep(0.02)
    return result


def status(client):
    """A node's usage comes from its last heartbeat, so it may not show the latest step yet."""
    return Admin(client).nodes()


def shards_in_windows(client, prefix=""):
    """The registry counts them, so 0 means that the next window is read from its files."""
    admin = Admin(client)
    [stream] = admin.names(prefix, admin.options.namespace)
    return stream.outputs


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def spill_files(folder):
    return sorted(folder.glob("**/incarnation-*/*"))


@contextlib.contextmanager
def stalled_disk(folder, daemon):
    """For a daemon that was started with `sabotage.command(folder)`."""
    (flag := folder / str(daemon.pid)).touch()
    try:
        yield
    finally:
        flag.unlink()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def cli(*arguments, check=True, env=None, **options):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **(env or {})},
        **options,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert not check or done.returncode == 0, f"status {done.returncode}: {done.stderr}"
    return done


def cli_error(*arguments, **options):
    """The one line with which a command fails."""
    done = cli(*arguments, check=False, **options)
    assert done.returncode != 0, done.stdout
    *before, last = done.stderr.splitlines()
    assert last.startswith("shuffled: "), done.stderr
    assert all(line.startswith(("read: ", "write: ", "still ")) for line in before), done.stderr
    return last


def python(program, *arguments, env=None):
    """The output of a program that must end well, and without a word on stderr."""
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env={**os.environ, **(env or {})}
    )
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout.strip()


def numbered(map_id, rows=1000):
    return rows_numbered(np.arange(map_id * rows, (map_id + 1) * rows))


def fill(client, name="s", maps=4, partitions=3, rows=1000, **options):
    shuffle = client.shuffle(name, maps=maps, partitions=partitions, by="key", **options)
    for map_id in range(maps):
        shuffle.write(map_id, numbered(map_id, rows))
    return shuffle


def assert_whole(shuffle, rows=1000, **options):
    """Every row of `fill` is there once, intact and in order."""
    batches = [batch for _, batch in shuffle.read_many(range(shuffle.partitions), **options)]
    for batch in batches:
        assert (np.diff(batch["id"]) > 0).all()
        assert (batch["key"] == batch["id"] % 97).all()
        assert (batch["x"] == np.sqrt(batch["id"])).all()
    ids = np.sort(np.concatenate([batch["id"] for batch in batches]))
    assert np.array_equal(ids, np.arange(shuffle.maps * rows))


def rows_numbered(ids):
    ids = np.asarray(ids, np.int64)
    return {"id": ids, "key": ids % 97, "x": np.sqrt(ids)}


def fill_dataset(client, name="d", sizes=(1000,) * 4, **options):
    dataset = client.dataset(name, shards=len(sizes), **options)
    for shard, ids in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        dataset.write(shard, rows_numbered(ids))
    return dataset


def assert_rows(batch, ids):
    assert all(np.array_equal(batch[name], column) for name, column in rows_numbered(ids).items())


def noise(size_bytes, seed=0):
    return np.random.default_rng(seed).bytes(size_bytes)


class Daemon:
    def __init__(self, arguments, env, log, prefix=(), command=COMMAND):
        self.command = [*prefix, *command, "serve", *arguments]
        self.env, self.log = env, log
        self.address = None
        self.launch()

    def launch(self):
        same_port = ["--listen", self.address] if self.address else []
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.command, *same_port],
                stdout=subprocess.PIPE,
                stderr=log,
                env=self.env,
                text=True,
            )
        self.pid = self.process.pid

    def wait_until_ready(self):
        line = self.process.stdout.readline()
        assert "listening on" in line, self.log.read_text()
        self.address = line.split()[-1]
        self.port = Address.parse(self.address, "").port
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def restart(self):
        self.kill()
        self.launch()
        self.wait_until_ready()


class Daemons:
    """Starts `shuffled serve` as an operator would."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.started = stack, folder, []
        stack.callback(self._check_logs)

    def launch(self, *arguments, env=None, prefix=(), command=COMMAND):
        defaults = ["--listen", "127.0.0.1:0", "--dir", self.folder / "dir"]
        env = {**os.environ, "SHUFFLED_TOKEN": TOKEN, **(env or {})}
        log = self.folder / f"daemon-{len(self.started)}.log"
        self.started.append(
            daemon := Daemon([*map(str, defaults + list(arguments))], env, log, prefix, command)
        )
        self.stack.callback(daemon.kill)
        return daemon

    def start(self, *arguments, **options):
        return self.launch(*arguments, **options).wait_until_ready()

    def connect(self, registry, **options):
        options = {"token": TOKEN, "timeout": 30, **options}
        return self.stack.enter_context(shuffled.connect(registry.address, **options))

    def _check_logs(self):
        for daemon in self.started:
            assert "Traceback" not in (log := daemon.log.read_text()), log
            assert TOKEN not in log


class Proxy:
    """Forwards TCP on loopback, and spoils the traffic at a byte of the test's choosing."""

    def __init__(self, target=None):
        self.target = target
        self.passed = {"up": 0, "down": 0}
        self.faults = []
        self.recording = None
        self._lock = threading.Lock()
        self._sockets, self._threads = set(), []
        self._silent = set()
        self._first_bytes = {}  # that each socket has sent
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._stopped = threading.Event()

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._acceptor.join()
        self.cut_all()
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def spoil(self, direction, after_bytes, fault):
        """Once that many more bytes have gone "up" or "down", "cut", "flip" or "stall" the next."""
        with self._lock:
            self.faults.append((direction, self.passed[direction] + after_bytes, fault))

    def cut_all(self):
        self._cut(*self._sockets.copy())

    def silence_all(self):
        """The connections so far stay open, but pass nothing on."""
        self._silent |= self._sockets

    def cut_silent(self):
        self._cut(*self._silent)
        self._silent = set()

    def cut_tunnels(self):
        """Cut only the connections whose handshake has asked for the relay."""
        self._cut(*(sock for sock, first in self._first_bytes.copy().items() if b"relay" in first))

    def _cut(self, *sockets):
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ)
            while not self._stopped.is_set():
                if selector.select(0.05):
                    self._join(self._listener.accept()[0])

    def _join(self, near):
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        try:
            far = socket.create_connection(Address.parse(self.target, "target"))
        except (OSError, TypeError):
            near.close()
            return
        self._sockets.update((near, far))
        self._threads.append(thread := threading.Thread(target=self._forward, args=(near, far)))
        thread.start()

    def _forward(self, near, far):
        with near, far:
            for sock in (near, far):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            (back := threading.Thread(target=self._pump, args=(far, near, "down"))).start()
            self._pump(near, far, "up")
            back.join()
            self._sockets -= {near, far}
            self._first_bytes.pop(near, None)

    def _pump(self, source, sink, direction):
        with contextlib.suppress(OSError):
            while data := bytearray(source.recv(1 << 18)):
                if source in self._silent:
                    continue
                if direction == "up":
                    self._first_bytes.setdefault(source, data[:256])
                if self.recording is not None:
                    self.recording += data
                fault, at = self._next_fault(direction, len(data))
                if fault == "flip":
                    data[at] ^= 0x10
                elif fault:
                    sink.sendall(data[:at])
                    if fault == "stall":
                        return
                    break
                sink.sendall(data)
        if source not in self._silent:
            self._cut(source, sink)

    def _next_fault(self, direction, size):
        with self._lock:
            start = self.passed[direction]
            self.passed[direction] += size
            for planned in self.faults:
                if planned[0] == direction and planned[1] < start + size:
                    self.faults.remove(planned)
                    return planned[2], max(0, planned[1] - start)
        return None, 0
