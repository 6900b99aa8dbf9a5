"""The scenarios. Each yields results, and raises if any output differs from its input."""

import dataclasses
import functools
import secrets
import statistics
import time
from dataclasses import dataclass

from bench import workloads

LINK_BITS_PER_S = 10**9
BLOCK_BYTES = 256 << 20
COMPRESSIONS = ("none", "lz4", "auto")
LIMITED = "1 Gbit/s"


@dataclass(frozen=True)
class Result:
    """The variants of a case ran in turns, so their times may be compared."""

    case: str
    variant: str
    size_bytes: int
    runs_s: list[float]
    facts: dict[str, object]  # of the last run

    @property
    def seconds(self):
        return statistics.median(self.runs_s)


class Scenarios:
    NAMES = ("plain", "limited", "restart", "outside", "recreate")

    def __init__(self, cluster, shrink, repeats):
        self._cluster = cluster
        self._workers = cluster.workers
        self._shrink = shrink
        self._repeats = repeats
        self._block_bytes = BLOCK_BYTES // shrink

    def plain(self):
        for name in workloads.WORKLOADS:
            yield from self._compare_shuffles(name, name, {"": self._shuffle})
        yield from self._compare_gets("bridge", more=5)
        yield from self._compare_gets("loopback", more=5, loopback=True)

    def limited(self):
        with self._cluster.limited(LINK_BITS_PER_S):
            yield from self._compare_gets(LIMITED)
            variants = {c: functools.partial(self._shuffle, compression=c) for c in COMPRESSIONS}
            yield from self._compare_shuffles(f"keyed, {LIMITED}", "keyed", variants)

    def restart(self):
        for replicas, case in ((1, "epoch, recompute"), (2, "epoch, 2 replicas")):
            variants = {"undisturbed": self._shuffle, "killed": self._shuffle_with_a_kill}
            variants = {k: functools.partial(f, replicas=replicas) for k, f in variants.items()}
            yield from self._compare_shuffles(case, "epoch", variants)

    def outside(self):
        """A driver with no route to any node fetches what a worker has put, and the reverse."""
        holder, peer, *_ = self._workers
        driver = self._cluster.driver
        address, _ = holder.call("own_node")
        assert peer.call("can_dial", address), "one node's container cannot reach another"
        assert not driver.call("can_dial", address), "the engine lets the driver reach a node"
        for case, size_bytes in (("result", 1024), ("model", self._block_bytes)):
            digest = holder.call("put", case, "noise", size_bytes)
            variants = {
                variant: functools.partial(_get, reader, case, digest)
                for variant, reader in (("direct", peer), ("relayed", driver))
            }
            yield from self._compare(case, size_bytes, variants)
            _get(peer, case, driver.call("put", case, "tokens", size_bytes))
            holder.call("delete", case)

    def recreate(self):
        """The driver writes half of the maps, and the rest once the daemons are being replaced."""
        cluster, driver = self._cluster, self._cluster.driver
        workload = self._shrunk("epoch")
        maps, half = range(workload.maps), workload.maps // 2
        cluster.recreate(persist=True)
        driver.call("wait_for_nodes", len(self._workers))

        def job(is_disturbed):
            name, began = secrets.token_hex(4), time.perf_counter()
            driver.call("shuffle", name, workload, maps, writes=maps[:half], reads=0)
            if is_disturbed:
                cluster.stop()
            driver.send("shuffle", name, workload, maps, writes=maps[half:])
            if is_disturbed:
                cluster.recreate(persist=True)
            facts, seconds = {"maps_recomputed": driver.receive()}, time.perf_counter() - began
            workloads.verify(workload, [driver.call("summarise", workload, maps)])
            driver.call("delete", name)
            return seconds, facts

        driver.call("load", workload, maps)
        variants = {"undisturbed": lambda: job(False), "recreated": lambda: job(True)}
        yield from self._compare("epoch, persisted", workload.size_bytes, variants)
        driver.call("unload")
        cluster.recreate(persist=False)

    def _compare(self, case, size_bytes, variants, more=1):
        """The first round only warms up, if there are others. Quick runs vary, and get `more`."""

        def warmed(run):
            self._cluster.driver.call("warm", 3 * size_bytes)
            return run()

        rounds = [list(map(warmed, variants.values())) for _ in range(1 + more * self._repeats)]
        for variant, runs in zip(variants, zip(*(rounds[1:] or rounds), strict=True), strict=True):
            yield Result(case, variant, size_bytes, [seconds for seconds, _ in runs], runs[-1][1])

    def _compare_gets(self, link, more=1, **where):
        holder, reader = self._workers[0], self._workers[0 if where else 1]
        for data in ("noise", "tokens"):
            digest = holder.call("put", "block", data, self._block_bytes, **where)
            variants = {
                each: functools.partial(_get, reader, "block", digest, compression=each, **where)
                for each in COMPRESSIONS
            }
            yield from self._compare(f"{data}, {link}", self._block_bytes, variants, more)
        holder.call("delete", "block", **where)

    def _shrunk(self, name):
        full = workloads.WORKLOADS[name]
        maps = max(len(self._workers), min(full.maps, 16), full.maps // self._shrink)
        rows = full.rows // self._shrink // maps * maps
        return dataclasses.replace(full, rows=rows, maps=maps)

    def _compare_shuffles(self, case, name, variants):
        workload = self._shrunk(name)
        self._ask_all("load", workload)
        variants = {k: functools.partial(self._verified, f, workload) for k, f in variants.items()}
        yield from self._compare(case, workload.size_bytes, variants)
        for worker in self._workers:
            worker.call("unload")

    def _share(self, workload, worker):
        rank, count = self._workers.index(worker), len(self._workers)
        return range(rank * workload.maps // count, (rank + 1) * workload.maps // count)

    def _ask_all(self, function, workload):
        for worker in self._workers:
            worker.send(function, workload, self._share(workload, worker))
        return [worker.receive() for worker in self._workers]

    def _verified(self, shuffle, workload):
        began = time.perf_counter()
        facts = shuffle(workload, name := secrets.token_hex(4))
        seconds = time.perf_counter() - began
        self._workers[0].call("delete", name)
        workloads.verify(workload, self._ask_all("summarise", workload))
        return seconds, facts

    def _shuffle(self, workload, name, **options):
        for worker in self._workers:
            worker.send("shuffle", name, workload, self._share(workload, worker), **options)
        assert not sum(worker.receive() for worker in self._workers), "maps were lost"
        return {}

    def _shuffle_with_a_kill(self, workload, name, **options):
        """The victim is killed once it has read one partition, and its successor reads them all."""
        victim, *others = self._workers
        address, incarnation = victim.call("own_node")
        for worker in self._workers:
            share, reads = self._share(workload, worker), 1 if worker is victim else None
            worker.send("shuffle", name, workload, share, reads=reads, **options)
        victim.receive()
        victim.kill_and_restart()
        new_address, _ = victim.call("own_node", after=incarnation)
        assert new_address == address, "the engine gave the restarted container another IP"
        victim.send("shuffle", name, workload, self._share(workload, victim), **options)
        return {"maps_recomputed": sum(worker.receive() for worker in (victim, *others))}


def _get(reader, name, digest, **options):
    seconds, wire_bytes, received = reader.call("get", name, **options)
    assert received == digest, "the value differs from the one that was put"
    return seconds, {"wire_bytes": wire_bytes}
