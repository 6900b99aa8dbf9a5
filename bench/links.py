"""Measures what decides whether a larger host fills a fast link.

loops gives the CPU time for each GiB of the event loops and of the whole processes. flows gives the
rate of one transfer where each TCP flow is limited to 1 Gbit/s. busy gives the time that a node's
loop, which also sends its heartbeats, takes to answer while four clients move all that they can.
"""

import asyncio
import contextlib
import itertools
import statistics
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from bench import contenders, hosts, isolation
from bench.arguments import cases_and_repeats
from bench.ranks import process, receive
from shuffled.base.address import Address
from shuffled.net.connection import Connection
from shuffled.net.credentials import Credentials
from shuffled.protocol.node import Ping

GIB = 1 << 30
IP = "10.7.0.1"  # not a loopback address, so that `compression="auto"` acts as on a real link
FIRST_PORT = 2000  # A listener's port lacks the highest bit, which every other port has.
FLOW_CLASSES = 64
BUSY_S = 5
LOOP_TARGET_S = 0.04
FLOW_TARGET_GBIT_S = 3.5


def _run(*lines):
    subprocess.run(["sh", "-e"], input="\n".join(lines), text=True, check=True)


def _limit_flows():
    """Flows share a class, and so a limit, if they agree in some low bits of the dialling port."""
    lines = ["qdisc add dev lo root handle 1: htb"]
    for number, (end, bits) in enumerate(itertools.product("sd", range(FLOW_CLASSES)), 1):
        lines += [
            f"class add dev lo parent 1: classid 1:{number} htb rate 1gbit burst 1mb cburst 1mb "
            "quantum 65536",
            f"filter add dev lo parent 1: protocol ip u32 match ip {end}port {0x8000 | 2 * bits} "
            f"{0x8000 | 2 * (FLOW_CLASSES - 1):#x} flowid 1:{number}",
        ]
    _run("ip link set lo txqueuelen 10000", "tc -batch - <<END", *lines, "END")


@contextlib.contextmanager
def _transfers(size_bytes, **options):
    """Give the cluster, and by name a function that prepares a transfer and returns it.

    A transfer returns what it has read, if anything.
    """
    words = contenders.bulk_words(size_bytes)
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(hosts.cluster(IP, FIRST_PORT, **options))
        near, other, far = (stack.enter_context(cluster.connect(n)) for n in range(3))
        series, versions = near.weights("weights", keep=1), itertools.count()

        def put(client, **arguments):
            client.delete("block")
            return lambda: client.put("block", words, **arguments) and None

        def get(client):
            put(near)()
            return lambda: client.get("block")

        def load(client):
            np.add(words, np.uint64(0x9E3779B97F4A7C15), out=words)
            series.publish(version := next(versions), {"words": words})
            return lambda: client.weights("weights", keep=1).load(version=version)[1]["words"]

        def checked(prepare):
            def run(clock):
                transfer = prepare()
                with clock:
                    result = transfer()
                result = far.get("block") if result is None else result
                assert np.array_equal(result, words), "the array differs from the one that was sent"

            return run

        transfers = {
            "get from another host": lambda: get(far),
            "put from another host": lambda: put(far),
            "get on the node's host": lambda: get(near),
            "put on the node's host": lambda: put(near),
            "put with a replica": lambda: put(near, replicas=2),
            "load without a node": lambda: load(far),
            "load beside a node": lambda: load(other),
        }
        yield cluster, {name: checked(prepare) for name, prepare in transfers.items()}


class _Clock:
    """This context adds a row: the wall time, and the CPU time of loops and processes."""

    def __init__(self, cluster):
        self.rows = []
        [loop] = [thread for thread in threading.enumerate() if thread.name == "shuffled"]
        self._loops = [(psutil.Process().pid, loop.native_id), *[(p, p) for p in cluster.node_pids]]

    def _read(self):
        loops = [Path(f"/proc/{pid}/task/{tid}/schedstat").read_text() for pid, tid in self._loops]
        # This is the number of a process's CPU clock on Linux.
        wholes = [time.clock_gettime(~pid << 3 | 2) for pid, _ in self._loops]
        return np.array([time.perf_counter(), *(int(t.split()[0]) / 1e9 for t in loops), *wholes])

    def __enter__(self):
        self._began = self._read()

    def __exit__(self, *_):
        wall, client_loop, *rest = self._read() - self._began
        node_loops, client, nodes = rest[: hosts.NODES], rest[hosts.NODES], rest[hosts.NODES + 1 :]
        self.rows.append((wall, client_loop, max(node_loops), client, sum(nodes)))


def _medians(cluster, run, repeats):
    clock = _Clock(cluster)
    for _ in range(1 + repeats):
        run(clock)
    return [statistics.median(column) for column in zip(*clock.rows[1:], strict=True)]


def loops(repeats):
    print(f"Seconds for 1 GiB. The target for each loop is {LOOP_TARGET_S}.")
    print(f"{'':<38}{'wall':>7}{'client loop':>13}{'node loop':>11}{'client':>8}{'nodes':>7}")
    for suffix, count, options in (
        ("", None, {"memory": "4GiB"}),
        (", spill files", 2, {"memory": 0}),
        (", TLS", 2, {"memory": "4GiB", "tls": True}),
    ):
        with _transfers(GIB, **options) as (cluster, transfers):
            for name, run in itertools.islice(transfers.items(), count):
                wall, client_loop, node_loop, client, nodes = _medians(cluster, run, repeats)
                print(
                    f"{name + suffix:<38}{wall:7.2f}{client_loop:13.3f}{node_loop:11.3f}"
                    f"{client:8.2f}{nodes:7.2f}",
                    flush=True,
                )


def flows(repeats):
    print(f"Gbit/s for 1 GiB. The target is {FLOW_TARGET_GBIT_S}.")
    _limit_flows()
    with contenders.raw_socket(GIB // 8) as run:
        print(f"{'one plain socket':<38}{GIB / 1e9 / run():7.2f}")
    with _transfers(GIB, memory="4GiB") as (cluster, transfers):
        for name, run in transfers.items():
            if "node's host" not in name:
                print(f"{name:<38}{8 * GIB / 1e9 / _medians(cluster, run, repeats)[0]:7.2f}")
    _run("tc qdisc del dev lo root")


def _load(pipe, cluster, number):
    words, name = contenders.bulk_words(GIB // 4), f"block {number}"
    with cluster.connect(0) as near, cluster.connect(hosts.ELSEWHERE, node="0") as far:
        near.put(name, words)
        pipe.send("ready")
        ends_at = time.monotonic() + 10 * BUSY_S
        while time.monotonic() < ends_at:
            far.get(name) if number % 2 else far.put(name, words, overwrite=True)


async def _ping_times(cluster, node):
    address, seconds = Address(node.ip, node.port), []
    connection = await Connection.connect(address, "node", Credentials.load(cluster.token), 30)
    ends_at = time.monotonic() + BUSY_S
    while (began := time.monotonic()) < ends_at:
        await connection.call(Ping(node.incarnation))
        seconds.append(time.monotonic() - began)
        await asyncio.sleep(0.01)
    connection.close()
    return seconds


def busy(_):
    with hosts.cluster(IP, memory="4GiB") as cluster, contextlib.ExitStack() as stack:
        [node] = [n for n in stack.enter_context(cluster.connect(0)).nodes() if n.name == "0"]
        for pipe in [stack.enter_context(process(_load, cluster, n)) for n in range(4)]:
            receive(pipe)
        millis = 1000 * np.array(asyncio.run(_ping_times(cluster, node)))
    print(f"A busy node answers in {np.median(millis):.1f} ms, and at worst in {millis.max():.0f}.")


def main():
    parts = {"loops": loops, "flows": flows, "busy": busy}
    names, repeats = cases_and_repeats("bench-links", __doc__, parts)
    isolation.enter()
    _run(f"ip address add {IP}/32 dev lo")
    for name in names:
        parts[name](repeats)


if __name__ == "__main__":
    main()
