"""A cluster of real processes, each behind a proxy, and the harm that can be done to it."""

import contextlib
import math
import os
import resource
import shutil
import signal
import time

import psutil

import shuffled
from shuffled.base.address import Address
from shuffled.base.errors import DataLostError, JournalFullError, StaleError
from shuffled.base.units import MIB
from shuffled.client import event_loop
from shuffled.net.connection import Connection
from shuffled.net.credentials import Credentials
from shuffled.protocol.node import Append
from shuffled.server.stopping import DRAIN_ALONE_S
from tests import sabotage
from tests.memory import arena_of, borrower
from tests.support import TOKEN, Proxy, eventually, noise, spill_files, stalled_disk
from tests.web import Site

NODES = 4


class Cluster:
    """Node 0 suffers all faults but death, so that whatever it leaks adds up."""

    def __init__(self, daemons, rng, without):
        self.rng, self.daemons = rng, daemons
        self.journal_has_room_since = -math.inf
        self.options = {"command": sabotage.command(daemons.folder, without)}
        self.registry = daemons.start("--registry-only", "--lease", 3, **self.options)
        self.front = daemons.stack.enter_context(Proxy(self.registry.address))
        self.proxies = [daemons.stack.enter_context(Proxy()) for _ in range(NODES)]
        self.nodes = [self._start_node(number) for number in range(NODES)]
        self.observer = daemons.connect(self.registry, timeout=60)

    def _start_node(self, number):
        proxy = self.proxies[number]
        flags = ["--join", self.front.address, "--advertise", proxy.address, "--name", number]
        flags += ["--host-id", number, "--memory", "2MiB", "--grace", 3]
        node = self.daemons.start(*flags, **self.options)
        proxy.target = node.address
        return node

    def incarnation(self, number):
        def find():
            return [node for node in self.observer.nodes() if node.name == str(number)]

        return eventually(find, 60)[-1].incarnation

    def pause(self, most_s):
        time.sleep(self.rng.uniform(0, most_s))

    def kill(self, number):
        old, node = self.incarnation(number), self.nodes[number]
        node.restart()
        event_loop.run(_check_refusal(Address("127.0.0.1", node.port), old))

    def drain(self, number):
        node = self.nodes[number]
        logged = node.log.stat().st_size
        node.process.terminate()
        status, has_lost = node.process.wait(20), b"not moved" in node.log.read_bytes()[logged:]
        assert status == has_lost, "a node's exit status does not say whether it has lost data"
        node.restart()

    @contextlib.contextmanager
    def _guest(self, *flags):
        """One more node, and a client that writes to it. The workers may use it too."""
        name = f"guest-{self.rng.getrandbits(32)}"
        own = ["--name", name, "--dir", self.daemons.folder / name, "--grace", 90]
        node = self.daemons.start("--join", self.registry.address, *own, *flags, **self.options)
        options = {"token": TOKEN, "namespace": name, "node": name, "shared_memory": False}
        try:
            with shuffled.connect(self.registry.address, timeout=90, **options) as client:
                yield node, client
                client.delete("v")
        finally:
            node.kill()
            shutil.rmtree(self.daemons.folder / name)

    def drain_without_registry(self, _):
        with self._guest() as (node, client):
            client.put("v", value := noise(MIB // 4))
            self.registry.process.terminate()
            self.registry.process.wait(20)
            node.process.terminate()
            self.pause(self.rng.choice([1, 2 * DRAIN_ALONE_S]))
            self.registry.restart()
            assert node.process.wait(100) == 0, "a node has given up its data"
            with contextlib.suppress(DataLostError):  # The other fault has hit its next node.
                assert client.get("v") == value, "wrong rows"

    def crash_after_overwrite(self, _):
        values = [noise(4 * MIB, seed) for seed in range(2)]
        with self._guest("--persist") as (node, client):
            client.put("v", values[0])
            metrics = Site(node.address).metrics
            eventually(lambda: not metrics()["node_unpersisted_bytes"], 60)
            is_safe = metrics()["node_disk_bytes"] > len(values[0])  # unless it went elsewhere
            client.put("v", values[1], overwrite=True)
            node.restart()
            try:
                assert client.get("v") in values, "wrong rows"
            except DataLostError:
                assert not is_safe, "both versions of a persisted block are lost"

    def kill_registry(self, _):
        self.registry.restart()

    def freeze(self, number):
        """The other fault may end the registry at any time. `send_signal` then does nothing."""
        process = (self.registry if self.rng.random() < 0.1 else self.nodes[number]).process
        process.send_signal(signal.SIGSTOP)
        self.pause(self.rng.choice([0.3, 0.3, 5]))
        process.send_signal(signal.SIGCONT)

    def _proxy(self, number):
        return self.front if self.rng.random() < 0.2 else self.proxies[number]

    def cut(self, number):
        if self.rng.random() < 0.3:
            self._proxy(number).cut_all()
        else:
            self._proxy(number).spoil(
                self.rng.choice(["up", "down"]), self.rng.randrange(MIB), "cut"
            )

    def flip_on_link(self, number):
        self._proxy(number).spoil(self.rng.choice(["up", "down"]), self.rng.randrange(MIB), "flip")

    def flip_on_disk(self, _):
        """This spares the guests, whose faults expect that their only copy is sound."""
        with (
            contextlib.suppress(OSError, IndexError, ValueError),  # files come and go
            self.rng.choice(spill_files(self.daemons.folder / "dir")).open("r+b") as file,
        ):
            at = self.rng.randrange(os.fstat(file.fileno()).st_size)
            os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, at)[0] ^ 1]), at)

    def flip_in_memory(self, number):
        with contextlib.suppress(OSError, psutil.Error), arena_of(self.nodes[number].pid) as arena:
            at = self.rng.randrange(MIB)
            arena[at] ^= 1 << self.rng.randrange(8)

    def fill_disk(self, number):
        self._fill(self.nodes[number])

    def fill_registry_disk(self, _):
        """The registry refuses changes for a moment longer, which the next fault must not meet."""

        def takes_changes():
            with contextlib.suppress(JournalFullError):
                self.observer.shuffle("probe", maps=1, partitions=1).release()
                return True

        self.journal_has_room_since = math.inf
        self._fill(self.registry)
        eventually(takes_changes, 60)
        self.journal_has_room_since = time.monotonic()

    def _fill(self, daemon):
        """No file may grow past a size that leaves room only for the log."""
        limit, unlimited = resource.RLIMIT_FSIZE, resource.RLIM_INFINITY
        resource.prlimit(daemon.pid, limit, (daemon.log.stat().st_size + MIB // 16, unlimited))
        self.pause(1)
        assert daemon.process.poll() is None, "a daemon has ended with its disk full"
        resource.prlimit(daemon.pid, limit, (unlimited, unlimited))

    def stall_disk(self, number):
        self._stall(self.nodes[number], self.rng.choice([0.3, 0.3, 5]))

    def stall_registry_disk(self, _):
        self._stall(self.registry, self.rng.choice([0.3, 8]))

    def _stall(self, daemon, most_s):
        with stalled_disk(self.daemons.folder, daemon):
            self.pause(most_s)

    def freeze_borrower(self, number):
        """A client stops while it holds some of a node's memory, and then goes on or is killed."""
        with borrower(self.front.address, host_id=str(number)) as process:
            self.pause(self.rng.choice([0.3, 5]))
            if self.rng.random() < 0.5:
                process.send_signal(signal.SIGCONT)
                assert process.wait(120) == 0, "a frozen client could not finish its write"

    def calm(self):
        for proxy in (self.front, *self.proxies):
            proxy.faults.clear()


WEIGHTS = {
    Cluster.kill: 8,
    Cluster.drain: 4,
    Cluster.kill_registry: 2,
    Cluster.drain_without_registry: 1,
    Cluster.crash_after_overwrite: 2,
    Cluster.freeze: 12,
    Cluster.freeze_borrower: 3,
    Cluster.cut: 20,
    Cluster.flip_on_link: 20,
    Cluster.flip_on_disk: 8,
    Cluster.flip_in_memory: 8,
    Cluster.fill_disk: 8,
    Cluster.fill_registry_disk: 2,
    Cluster.stall_disk: 4,
    Cluster.stall_registry_disk: 2,
}
FATAL = (Cluster.kill, Cluster.drain)
ENDS_REGISTRY = (Cluster.kill_registry, Cluster.drain_without_registry)


async def _check_refusal(address, old_incarnation):
    connection = await Connection.connect(address, "node", Credentials.load(TOKEN), 30)
    try:
        await connection.call(Append(old_incarnation, 1, 0, 0, None))
    except StaleError:
        return
    finally:
        connection.close()
    raise AssertionError("a node took a write that was meant for another incarnation")
