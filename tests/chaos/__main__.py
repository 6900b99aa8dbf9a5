"""Runs each kind of data on real processes while faults strike, then looks for leaks.

A seed fixes the faults and their order. The timing is the machine's.
"""

import argparse
import asyncio
import collections
import concurrent.futures
import contextlib
import ctypes
import functools
import gc
import itertools
import logging
import os
import random
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import psutil

import shuffled
from shuffled.base.errors import JournalFullError
from shuffled.base.units import MIB
from shuffled.client import event_loop
from shuffled.client.admin import Admin
from shuffled.protocol.node import Examine
from shuffled.rows.hashing.permutation import EpochOrder
from tests import sabotage
from tests.chaos.faults import ENDS_REGISTRY, FATAL, NODES, WEIGHTS, Cluster
from tests.chaos.queues import QueueRound
from tests.support import TOKEN, Daemons, eventually, spill_files, status

MAPS, PARTITIONS, ROWS = 4, 3, 24_000
WORKER_HOSTS = ("no node", "1")  # so one uses only TCP, and one shares the memory of node 1
HANG_S = 120
ROOM = {"node MiB": 64, "registry MiB": 64, "client MiB allocated": 8}
ROOM |= {"client objects, in thousands": 30}  # for modules that are imported late


def rows_of(ids, salt):
    return {"id": ids, "x": np.sqrt(ids + salt), "y": ids * salt}


def assert_same(batch, expected):
    assert all(np.array_equal(batch[k], v) for k, v in expected.items()), "wrong rows"


def shuffle_round(client, salt):
    shuffle = client.shuffle(
        f"round {salt}", maps=MAPS, partitions=PARTITIONS, replicas=1 + salt // len(ROUNDS) % 2
    )

    def write(map_id):
        ids = np.arange(ROWS) + map_id * ROWS
        shuffle.write(map_id, rows_of(ids, salt), partition_ids=ids % PARTITIONS)

    try:
        for map_id in range(MAPS):
            write(map_id)
        for partition, batch in shuffle.read_many(range(PARTITIONS), recompute=write):
            assert_same(batch, rows_of(np.arange(partition, MAPS * ROWS, PARTITIONS), salt))
    finally:
        shuffle.release()


def loader_round(client, salt):
    dataset, count = (
        client.dataset(f"round {salt}", shards=MAPS, replicas=1 + salt // len(ROUNDS) % 2),
        ROWS // 4,
    )

    def loader_rows(ids):
        """In half of the rounds, they are wide enough to be fetched straight to their places."""
        width = 64 if salt // len(ROUNDS) % 4 > 1 else 1
        return rows_of(ids, salt) | {"z": ids[:, None] + np.arange(width)}

    def write(shard):
        dataset.write(shard, loader_rows(np.arange(count) + shard * count))

    try:
        for shard in range(MAPS):
            write(shard)
        steps = EpochOrder(salt, 0, MAPS * count).rows_at(np.arange(MAPS * count)).reshape(-1, 500)
        batches = dataset.loader(500, seed=salt, recompute=write).epoch(0)
        for batch, ids in zip(batches, steps, strict=True):
            assert_same(batch, loader_rows(ids))
    finally:
        dataset.release()


def broadcast_round(client, salt):
    client.put("block", expected := rows_of(np.arange(ROWS), salt), overwrite=True, replicas=2)
    with follower_of(client, salt) as follower:
        assert_same(follower.get("block"), expected)


def weights_round(client, salt):
    """Attempt "a" dies with version 1 half published, and the reader skips some versions."""

    def part(version, rank, attempt="b"):
        values = np.arange(2 * ROWS) + rank
        values[::50] = salt * version + ord(attempt)
        return {f"layer {rank}": values}

    series = client.weights(f"round {salt}", keep=1 + salt // 4 % 2, replicas=2)
    try:
        with follower_of(client, salt // 4) as follower:
            for version, attempt, ranks in [
                (0, "a", 2),
                (1, "a", 1),
                (1, "b", 2),
                (2, "b", 2),
                (3, "b", 2),
            ]:
                for rank in range(ranks):
                    series.publish(
                        version,
                        part(version, rank, attempt),
                        rank=rank,
                        world_size=2,
                        attempt=attempt,
                    )
                if ranks == 2 and version != 1 + salt // 4 % 3:
                    found, state = follower.weights(series.name).load()
                    assert found == version, "wrong rows: another version"
                    assert_same(state, part(version, 0, attempt) | part(version, 1, attempt))
    finally:
        series.release()


def queue_round(client, salt):
    connect = functools.partial(follower_of, client, salt // len(ROUNDS))
    QueueRound(connect, f"round {salt}", salt, 1 + salt // len(ROUNDS) % 2).run(client)


def follower_of(client, salt):
    address, namespace = str(Admin(client).options.addresses), Admin(client).options.namespace
    options = {"token": TOKEN, "namespace": namespace, "host_id": str(salt % NODES), "timeout": 60}
    return shuffled.connect(address, **options)


ROUNDS = [shuffle_round, loader_round, broadcast_round, weights_round, queue_round]


class Workload:
    def __init__(self, cluster, clients):
        self._cluster = cluster
        self.outcomes = collections.Counter()
        self.failures = []
        self._stop = threading.Event()
        self._alive_at = dict.fromkeys(clients, time.monotonic())
        self._threads = [
            threading.Thread(target=self._work, args=[c], daemon=True) for c in clients
        ]
        for thread in self._threads:
            thread.start()

    def _work(self, client):
        for salt in itertools.takewhile(lambda _: not self._stop.is_set(), itertools.count(1)):
            try:
                self._do_round(client, salt)
            except Exception:
                self.failures.append(traceback.format_exc())
                return
            self._alive_at[client] = time.monotonic()

    def _do_round(self, client, salt):
        began = time.monotonic()
        try:
            ROUNDS[salt % len(ROUNDS)](client, salt)
            self.outcomes["rounds verified"] += 1
        except (shuffled.DataLostError, shuffled.OutOfSpaceError) as error:
            if isinstance(error, JournalFullError):
                assert began < self._cluster.journal_has_room_since, "the journal had room"
            self.outcomes[f"rounds ended by {type(error).__name__}"] += 1
            time.sleep(0.5)  # for a full disk to get room again

    def check(self):
        assert not self.failures, self.failures[0]
        assert time.monotonic() - min(self._alive_at.values()) < HANG_S, "a worker hangs"

    def stop(self):
        self._stop.set()
        for thread in self._threads:
            thread.join(HANG_S)
        self.check()


def strike(cluster, rng, count, workload):
    """One fault at a time on each node, and on up to two nodes at once."""
    struck, running = collections.Counter(), {}
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for turn, fault in enumerate(rng.choices(list(WEIGHTS), list(WEIGHTS.values()), k=count)):
            if fault in ENDS_REGISTRY and turn > count // 2:
                fault = Cluster.cut  # so that its leaks add up too
            number = rng.randrange(fault in FATAL, NODES)
            needs_registry = "registry" in fault.__name__ or fault is Cluster.crash_after_overwrite
            target = "registry" if needs_registry else number
            if target in running:
                running.pop(target).result()
            running[target] = pool.submit(fault, cluster, number)
            struck[fault.__name__] += 1
            time.sleep(rng.uniform(0, 0.3))
            workload.check()
    for future in running.values():
        future.result()
    return struck


def allocated_bytes():
    """Resident memory would also count what glibc keeps in reserve for each proxy's thread."""
    fields = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"

    class Info(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_size_t) for name in fields.split())

    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = Info
    return (info := mallinfo()).uordblks + info.hblkhd


def resources(cluster):
    """With nothing stored and no worker connected."""

    async def count_tasks():
        session = cluster.observer._aio._connector.session()
        node = (await session.list_nodes())[0].info
        connection = await session.routes.connect_direct(node, 10)
        tasks = (await connection.call(Examine(node.incarnation, []))).tasks
        connection.close()
        return len(asyncio.all_tasks()), tasks

    cluster.observer.wait_for_nodes(NODES)
    for proxy in cluster.proxies:
        proxy.cut_all()  # idle connections between nodes are no leak
    cluster.front.cut_tunnels()  # nor are those through the relay
    gc.collect()
    found = dict(zip(("client tasks", "node tasks"), event_loop.run(count_tasks()), strict=True))
    for name, pid in {"node": cluster.nodes[0].pid, "registry": cluster.registry.pid}.items():
        found[f"{name} descriptors"] = psutil.Process(pid).num_fds()
        found[f"{name} MiB"] = psutil.Process(pid).memory_info().rss // MIB
    found["client descriptors"] = psutil.Process().num_fds()
    found["client MiB allocated"] = allocated_bytes() // MIB
    found["client objects, in thousands"] = sys.getallocatedblocks() // 1000
    found["stored bytes"] = sum(
        n.usage.memory_bytes + n.usage.disk_bytes for n in status(cluster.observer)
    )
    found["spill files"] = len(spill_files(cluster.daemons.folder))
    return found


def run(stack, folder, seed, count, without):
    rng, daemons = random.Random(seed), Daemons(stack, folder)
    cluster = Cluster(daemons, random.Random(seed), without)
    before = resources(cluster)
    clients = [
        daemons.connect(cluster.front, namespace=host_id, host_id=host_id, timeout=60)
        for host_id in WORKER_HOSTS
    ]
    stack.callback((workload := Workload(cluster, clients))._stop.set)
    struck = strike(cluster, rng, count, workload)
    cluster.calm()
    workload.stop()
    for client in clients:
        client.delete("block")
        client.close()
    for name, number in (struck + workload.outcomes).items():
        print(f"{number:8}  {name}")
    del workload.outcomes["rounds ended by JournalFullError"]  # Each of these had its cause.
    assert workload.outcomes["rounds verified"] >= count / 10, "the workload hardly ran"
    assert workload.outcomes["rounds verified"] >= 0.8 * workload.outcomes.total(), "many errors"

    def leaks():
        return [name for name in before if after[name] > before[name] + ROOM.get(name, 0)]

    after = {}
    with contextlib.suppress(AssertionError):
        eventually(lambda: after.update(resources(cluster)) or not leaks(), 40)
    for name in before:
        print(f"{after[name]:8}  {name} (at the start {before[name]})")
    assert not leaks(), f"left behind: {leaks()}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(3)))
    parser.add_argument("--without", choices=sabotage.SAFEGUARDS)
    arguments = parser.parse_args()
    sabotage.turn_off(arguments.without)
    sabotage.treat_as_bulk()
    logging.getLogger("shuffled").setLevel(logging.ERROR)
    print(f"seed {arguments.seed}", flush=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        run(stack, Path(folder), arguments.seed, arguments.faults, arguments.without)
    print(f"{arguments.faults} faults: no wrong row, no hang, nothing left behind")


if __name__ == "__main__":
    sys.exit(main())
