import collections

import pytest

from shuffled.protocol import registry as m
from shuffled.protocol.common import Usage
from tests.registry.support import Bench


class Broadcast(Bench):
    def __init__(self, hosts):
        super().__init__()
        self.nodes = {f"h{n}": self.join(f"h{n}", n + 1, host_id=f"h{n}") for n in range(hosts)}
        self.block = self.put(self.nodes["h0"], "b", b"digest").collection

    def bring(self, host, is_first=True):
        return self.ask(m.Bring(self.block, host, is_first))

    def orders(self):
        taken = {host: self.ask(m.TakeOrders(), node) for host, node in self.nodes.items()}
        assert not any(orders.drop for orders in taken.values())
        return {host: pull.source for host, orders in taken.items() for pull in orders.pull}

    def arrive(self, host):
        self.commit(self.nodes[host], self.block, 0, b"digest")

    def holders(self):
        return {node.info.name for node in self.ask(m.Locate(self.block)).table.nodes}


@pytest.mark.parametrize(("readers", "most_rounds"), [(12, 4), (200, 9)])
def test_no_copy_feeds_more_than_three_and_the_rounds_are_few(readers, most_rounds):
    bench, fed, rounds = Broadcast(1 + readers), collections.Counter(), 0
    hosts = list(bench.nodes)[1:]
    assert not any(bench.bring(host) for host in 2 * hosts)
    while orders := bench.orders():
        fed.update(orders.values())
        rounds += 1
        for host in orders:
            bench.arrive(host)
    assert (fed.total(), max(fed.values())) == (readers, 3)
    assert rounds <= most_rounds
    assert all(bench.bring(host, is_first=False) for host in hosts)


def test_a_host_without_a_node_or_without_room_reads_directly():
    bench = Broadcast(2)
    bench.ask(m.Heartbeat(Usage(disk_limit_bytes=5)), bench.nodes["h1"])
    assert bench.bring("h1")
    assert bench.bring("outside")
    assert bench.orders() == {}


def test_a_failed_fetch_frees_its_readers_and_its_source():
    bench = Broadcast(3)
    assert [bench.bring("h1"), bench.bring("h2")] == [None, None]
    assert bench.orders() == {"h1": "h0"}
    bench.ask(m.PullFailed(bench.block, 0, "no room"), bench.nodes["h1"])
    assert bench.bring("h1", is_first=False)
    assert bench.orders() == {"h2": "h0"}


def test_nobody_waits_for_a_block_whose_only_holder_is_gone():
    bench = Broadcast(3)
    assert [bench.bring("h1"), bench.bring("h2")] == [None, None]
    bench.kill(bench.nodes.pop("h0"))
    assert bench.bring("h1", is_first=False)
    assert bench.bring("h2")


def test_a_readers_copy_takes_the_place_of_a_lost_replica():
    bench = Broadcast(3)
    bench.bring("h1")
    bench.orders()
    bench.arrive("h1")
    assert bench.holders() == {"h0", "h1"}
    bench.kill(bench.nodes.pop("h0"))
    bench.wait(3)
    assert (bench.orders(), bench.holders()) == ({}, {"h1"})
