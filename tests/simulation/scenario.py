"""One run: a seed picks a cluster, a workload and its faults, and invariants watch every step."""

import asyncio
import contextlib
import functools
import hashlib
import logging
import random
from unittest import mock

import numpy as np

from shuffled import DataLostError, OutOfSpaceError
from shuffled.client.weights import rank_state
from shuffled.server.settings import DEFAULT_GRACE_S
from shuffled.server.stopping import DRAIN_ALONE_S
from shuffled.server.store.tier import MappedSegment
from shuffled.transfer.routes import Routes
from tests.limits import limits
from tests.simulation import world
from tests.simulation.cluster import Cluster
from tests.simulation.queues import QueueJob
from tests.simulation.weights import WeightsJob

MAPS, PARTITIONS, ROWS = 3, 2, 120
STORMY_S = 5
LIMIT_S = 300


def rows_of(map_id):
    ids = np.arange(ROWS) + map_id * ROWS
    return {"id": ids, "x": np.sqrt(ids)}


class Scenario:
    WORK_S = STORMY_S

    def __init__(self, seed, faults, log=lambda _: None):
        self.faults = faults
        self.rng = rng = random.Random(seed)
        self.loop = world.Loop(random.Random(seed), latency_s=rng.choice([0.002, 0.02, 0.06]))
        self.cluster = Cluster(self.loop, rng.choice([2, 4, 8]), rng.choice([0, 8000, "4MiB"]))
        self.kind = rng.choice(["shuffle", "dataset"])
        self.replicas = rng.choice([1, 2])
        self.ips = [f"10.0.1.{n}" for n in range(rng.randint(self.replicas + 1, 4))]
        self.hosts = {ip: f"host-{rng.randrange(3)}" for ip in self.ips}
        self.busy = set()  # the IPs that a fault is at work on
        self.acknowledged = {}  # map id: its collection
        self.may_lose = self.may_be_full = True
        self.calm_from = float("inf")
        self.digests = {}
        self.versions = {}
        self.transcript = hashlib.sha1()
        self._log = log

    def note(self, text):
        self.transcript.update(line := f"{self.loop.now:9.4f} {text}".encode())
        self._log(line.decode())

    def run(self):
        """Returns a digest of all that happened, which the same seed gives again."""
        take, errors = Routes.take, []

        async def checked_take(routes, node, peer_timeout_s):
            connection = await take(routes, node, peer_timeout_s)
            reached = getattr(connection.stream._transport.remote, "info", node)
            if reached.incarnation != node.incarnation:
                errors.append(f"another incarnation was taken for {node}")
            return connection

        def check():
            assert not errors, errors[0]
            self.check_invariants()

        class Listener(logging.Handler):
            def emit(_, record):  # noqa: N805
                self.note(record.getMessage())
                if record.levelno >= logging.ERROR and "RAM" not in record.getMessage():
                    errors.append(logging.Formatter().format(record))

        logger = logging.getLogger("shuffled")
        logger.setLevel(logging.INFO)
        self.loop.after_step = check
        with (
            self.cluster.disks(),
            mock.patch.object(Routes, "take", checked_take),
            limits(RUN_BYTES=1024),  # so that a write has several segments
            limits(MIN_BROADCAST_BYTES=0, MIN_STRIPE_BYTES=512),
            mock.patch.object(rank_state, "PIECE_BYTES", 1024),
            mock.patch.object(logger, "handlers", [Listener()]),
        ):
            world.run(self.loop, asyncio.wait_for(self.play(), LIMIT_S))
        return self.transcript.hexdigest()

    # What must hold after every step.

    def check_invariants(self):
        if (registry := self.cluster.registry) is not None:
            assert not registry.task.done(), "the registry has ended"
            if registry.service.is_leading:
                self.check_state(registry.service.state)

    def check_state(self, state):
        for collection in state.collections.all.values():
            for number, output in collection.outputs.items():
                assert (number in collection.without_copy) == (not output.copies)
                for member, copy_id in output.copies.items():
                    assert member.copies[copy_id] is output
                    assert state.members.all[member.info.incarnation] is member
                assert all(member.is_settled for member in output.pullers), "a copy on a leaver"
        for number, id in self.acknowledged.items():
            output = state.collections.all[id].outputs.get(number)
            assert output, "an acknowledged commit was forgotten"
            assert self.digests.setdefault(number, output.record.digest) == output.record.digest
            assert self.exists(id, number), "the last copy of an output was dropped on purpose"

    def exists(self, id, number):
        stores = (process.node.store for process in self.cluster.nodes.values())
        alive = [copy.held for store in stores for copy in store.copies.values()]
        everything = alive + self.cluster.graveyard
        return any(held and held.collection == id and held.output == number for held in everything)

    # The workload.

    async def play(self):
        cluster = self.cluster
        cluster.start_registry()
        for ip in self.ips:
            cluster.start_node(ip, self.hosts[ip])
        clients = [cluster.client(f"10.0.2.{rank}", f"host-{rank}") for rank in range(2)]
        works = [p.start(self.work(client, rank)) for rank, (p, client) in enumerate(clients)]
        if job := self.rng.random() < 0.3 and WeightsJob(self):
            works += [p.start(job.run(client, rank)) for rank, (p, client) in enumerate(clients)]
        if self.rng.random() < 0.4:
            works.append(asyncio.ensure_future(QueueJob(self).run()))
        menu = self.rng.sample(self.faults, min(self.rng.randint(1, 4), len(self.faults)))
        plan = [self.rng.choice(menu) for _ in range(self.rng.choice([1, 2, 4, 10]))]
        names = [fault.__name__ for fault in plan]
        harms = sum(name in ("crash", "freeze", "swallow", "flip_in_memory") for name in names)
        has_room = harms + sum("drain" in name for name in names) < len(self.ips)
        self.may_lose = harms >= self.replicas or not has_room or "lose_registry" in names
        self.may_be_full = any("fill" in name for name in names)
        faults = map(self.strike, plan)
        shuffles = (await asyncio.gather(*works, *faults))[:2]
        self.loop.flips.clear()
        await clients[0][0].start(self.finish(clients[0][1], shuffles[0], job))
        for process, client in clients:
            await process.start(client.close())

    async def work(self, client, rank):
        if self.kind == "dataset":
            create = functools.partial(client.dataset, shards=MAPS)
        else:
            create = functools.partial(client.shuffle, maps=MAPS, partitions=PARTITIONS)
        shuffle, newest = await self.with_room(create, "s", replicas=self.replicas), 0
        for map_id in range(MAPS):
            if map_id % 2 == rank or self.rng.random() < 0.3:  # as a speculative task would
                await self.pause(0.5)
                await self.write(shuffle, map_id)
        while self.loop.now < self.WORK_S:
            await self.read(shuffle, self.rng.randrange(PARTITIONS))
            await self.pause(1)
            value = self.rng.randbytes(self.rng.choice([10, 1500])).ljust(1500)  # for patches too
            version = await self.with_room(
                client.put, "block", value, overwrite=True, replicas=self.replicas
            )
            assert self.versions.setdefault(version, value) == value, "one version was given twice"
            assert version > newest, "versions went backwards"
            with self.excusing_loss():
                newest, got = await client.latest("block")
                assert newest >= version, "an acknowledged put was forgotten"
                assert self.versions.setdefault(newest, got) == got, "wrong rows in a block"
        return shuffle

    async def with_room(self, call, *arguments, **options):
        while True:
            try:
                return await call(*arguments, **options)
            except OutOfSpaceError:
                assert self.may_be_full, "a write found no room, though no disk was full"
                await self.pause(1)

    async def write(self, shuffle, map_id):
        options = {"partition_ids": np.arange(ROWS) % PARTITIONS} if self.kind == "shuffle" else {}

        def attempt():
            data = rows_of(map_id) if self.rng.random() < 0.5 else iter([rows_of(map_id)])
            return shuffle.write(map_id, data, **options)

        while True:
            with contextlib.suppress(DataLostError):  # an iterator is lost with any one node
                await self.with_room(attempt)
                self.acknowledged[map_id] = shuffle._id
                return self.note(f"wrote map {map_id}")

    async def read(self, shuffle, partition):
        def recompute(map_id):
            assert self.may_lose, "a map was lost to fewer faults than it had replicas"
            return self.write(shuffle, map_id)

        expected = np.arange(partition, MAPS * ROWS, PARTITIONS)
        try:
            if self.kind == "dataset":
                expected = np.array(self.rng.sample(range(MAPS * ROWS), 50))
                batch = await shuffle.take(expected, recompute=recompute)
            else:
                batch = await shuffle.read_all(partition, recompute=recompute)
        except DataLostError:
            assert self.loop.now < self.calm_from, "recompute failed without a fault"
            return
        assert np.array_equal(batch["id"], expected), "wrong rows"
        assert np.array_equal(batch["x"], np.sqrt(expected)), "wrong rows"
        self.note(f"read partition {partition}")

    @contextlib.contextmanager
    def excusing_loss(self):
        try:
            yield
        except DataLostError:
            assert self.may_lose, "a block was lost to fewer faults than it had replicas"

    async def finish(self, client, shuffle, weights):
        """Once the faults are over, all must recover, and a release must leave nothing."""
        stores = [process.node.store for process in self.cluster.nodes.values()]
        service = self.cluster.registry.service
        await self.until(lambda: service.is_leading)
        await self.until(lambda: not service.state.effects.journal_fault)
        state = service.state
        await self.until(
            lambda: [m.live for m in state.members.all.values()] == [True] * len(stores)
        )
        self.calm_from = self.loop.now
        for partition in range(PARTITIONS):
            await self.read(shuffle, partition)
        for map_id in await shuffle.missing():  # that no read has needed since it was lost
            assert self.may_lose, "a map was lost to fewer faults than it had replicas"
            await self.write(shuffle, map_id)
        outputs = state.collections.all[shuffle._id].outputs.values()
        await self.until(
            lambda: all(len(o.settled) == len(o.copies) == self.replicas for o in outputs)
        )
        hosts = min(self.replicas, len({p.info.host_id for p in self.cluster.nodes.values()}))
        await self.until(
            lambda: all(len({m.info.host_id for m in o.copies}) == hosts for o in outputs)
        )
        if weights:
            await weights.finish(client)
        self.acknowledged.clear()
        await shuffle.release()
        await client.delete("block")
        await client.delete("weights")
        await self.until(lambda: not any(s.copies or s.usage.memory_bytes for s in stores))

    async def until(self, condition):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.5)

    async def pause(self, most_s):
        await asyncio.sleep(self.rng.uniform(0, most_s))

    # The faults.

    async def strike(self, fault):
        await self.pause(STORMY_S)
        ip = self.rng.choice(self.ips) if "registry" not in fault.__name__ else "registry"
        if ip not in self.busy:
            self.busy.add(ip)
            self.note(f"{fault.__name__} at {ip}")
            await fault(self, ip)
            self.busy.remove(ip)

    async def crash(self, ip):
        """The address is used again: by the same machine, or by another."""
        await self.cluster.kill(self.cluster.nodes[ip], silently=self.rng.random() < 0.5)
        await self.pause(self.rng.choice([0.01, 3]))
        self.cluster.start_node(ip, self.rng.choice([self.hosts[ip], "another host"]))

    async def drain(self, ip):
        process = self.cluster.nodes[ip]
        await process.start(process.node.stopping.drain(DEFAULT_GRACE_S))
        await self.crash(ip)

    async def drain_without_registry(self, _):
        """The registry and a node get SIGTERM together, and the registry is slow to come back."""
        if (ip := self.rng.choice(self.ips)) in self.busy:
            return
        self.busy.add(ip)
        registry = self.cluster.registry
        await registry.start(registry.service.announce_stop())
        await self.cluster.kill(registry)
        drain = asyncio.ensure_future(self.drain(ip))
        await self.pause(3 * DRAIN_ALONE_S)
        self.cluster.start_registry()
        await drain
        self.busy.remove(ip)

    async def freeze(self, ip):
        process = self.cluster.nodes.get(ip) or self.cluster.registry
        process.paused = True
        await self.pause(1.5 * self.cluster.lease_s)
        self.loop.resume(process)

    async def freeze_registry(self, ip):
        await self.freeze(ip)

    async def lose_registry(self, ip):
        """Nodes take longer than these short leases to notice."""
        await self.restart_registry(ip, silently=True)

    async def restart_registry(self, _, silently=False):
        await self.cluster.kill(self.cluster.registry, silently)
        await self.pause(2)
        self.cluster.start_registry()

    async def cut(self, _):
        """A request or its answer is lost, so the request is repeated."""
        for end in list(self.loop.ends):
            if self.rng.random() < 0.3:
                end.cut()

    async def swallow(self, _):
        """One direction of a connection loses all that it is given, without a sign."""
        if ends := list(self.loop.ends):
            (end := self.rng.choice(ends)).swallows = True
            await asyncio.sleep(STORMY_S)
            end.cut()  # as keepalive would

    async def flip(self, _):
        self.loop.flips.append(self.rng.choice([0, 700]))

    async def flip_in_memory(self, ip):
        copies = [c for c in self.cluster.nodes[ip].node.store.copies.values() if c.held]
        places = [(c, s) for c in copies for s in c.segments if isinstance(s, MappedSegment)]
        if places:
            copy, segment = self.rng.choice(places)
            segment.view[self.rng.randrange(segment.size_bytes)] ^= 1 << self.rng.randrange(8)
            self.cluster.graveyard.append(copy.held)

    async def fill_disk(self, ip):
        self.cluster.full_folders.add(folder := self.cluster.nodes[ip].folder)
        await self.pause(STORMY_S)
        self.cluster.full_folders.remove(folder)

    async def fill_registry_disk(self, _):
        self.cluster.disk.is_full = True
        await self.pause(STORMY_S)
        self.cluster.disk.is_full = False

    async def stall_disk(self, ip):
        process = self.cluster.nodes.get(ip) or self.cluster.registry
        stall_s = self.rng.uniform(0, 3 * self.cluster.lease_s)
        process.disk_stalls_until = self.loop.now + stall_s
        await asyncio.sleep(stall_s)

    async def stall_registry_disk(self, ip):
        await self.stall_disk(ip)

    async def lose_route(self, ip):
        """For good, and for all but the node's own connections: the relay must step in."""
        self.loop.no_route |= {(source, ip) for source in (*self.ips, "10.0.2.0", "10.0.2.1")}
        for end in list(self.loop.ends):
            if (end.process.ip, end.remote.ip) in self.loop.no_route:
                end.cut()

    FAULTS = (
        crash,
        drain,
        drain_without_registry,
        freeze,
        freeze_registry,
        restart_registry,
        lose_registry,
        cut,
        swallow,
        flip,
        flip_in_memory,
        fill_disk,
        fill_registry_disk,
        stall_disk,
        stall_registry_disk,
        lose_route,
    )
