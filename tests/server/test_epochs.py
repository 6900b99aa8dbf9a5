"""One leader after another, in the simulated world."""

import asyncio
import random

from shuffled.base.address import Address, Addresses
from shuffled.base.errors import LinkError
from tests.simulation import world
from tests.simulation.cluster import PORT, Cluster
from tests.simulation.standby import Database, StandbyCluster


def test_a_node_joins_no_leader_that_is_earlier_than_one_that_it_has_had():
    """Both believe that they lead, as after a stopped clock."""
    cluster = Cluster(loop := world.Loop(random.Random(0), latency_s=0.01), lease_s=30)
    cluster.addresses = Addresses(Address(f"10.0.0.{number}", PORT) for number in (1, 2, 3))

    def lead(epoch):
        journal = cluster.disk.journal(process := world.Process("registry", f"10.0.0.{epoch}"))
        journal.epoch = epoch
        cluster.run_registry(process, journal)
        return process

    async def play():
        second, node = lead(2), cluster.start_node("10.0.1.0", "host").node
        await asyncio.sleep(2)
        assert node.membership.registry.channel
        await cluster.kill(second)
        lead(1)
        await asyncio.sleep(10)
        assert not node.membership.registry.channel
        lead(3)
        await asyncio.sleep(20)
        assert node.membership.registry.leader().host == "10.0.0.3"
        assert node.membership.registry.channel

    world.run(loop, play())


def test_a_leader_that_reaches_its_lease_but_not_its_records_makes_way(monkeypatch):
    """As when the database refuses new connections."""
    cluster = StandbyCluster(loop := world.Loop(random.Random(0), latency_s=0.01), 2, "4MiB")
    read = Database.read

    async def read_unless_first(database):
        if database.process.ip == "10.0.0.1":
            raise LinkError("too many connections")
        return await read(database)

    async def play():
        cluster.start_registry("10.0.0.1")
        await asyncio.sleep(1)
        cluster.start_registry("10.0.0.2")
        await asyncio.sleep(2)
        assert [leader.ip for leader in cluster.leaders()] == ["10.0.0.2"]

    monkeypatch.setattr(Database, "read", read_unless_first)
    world.run(loop, play())
