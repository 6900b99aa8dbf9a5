"""A replaced version stays until its successor is on disk, and takes its place if that is lost."""

import pytest

from shuffled.protocol import registry as m
from shuffled.protocol.common import Name, NodeInfo
from shuffled.protocol.kinds.block import Publish
from shuffled.registry.model import Peer
from tests.registry.support import LEASE_S, Bench

NAME = Name("ns", "b")


@pytest.fixture
def bench():
    return Bench()


@pytest.fixture
def node(bench):
    return bench.join("a", persists=True)


def put(bench, node, number, *, on_disk=None, **spec):
    """Returns the copy, whose id is the number."""
    committed = bench.put(node, "b", digest := bytes([number]), copy_id=number, **spec)
    if on_disk is not None:
        tell(bench, node, number, on_disk)
    return m.Held(number, committed.collection, 0, digest)


def tell(bench, node, copy_id, on_disk=True):
    bench.ask(m.Persisted([(copy_id, on_disk)]), node)


def kept(node):
    return sorted(node.member.copies)


def version(bench):
    return bench.ask(m.Lookup(NAME)).version


def succeed(bench, *copies):
    bench.ask(m.Join(NodeInfo("heir", "a", "10.0.0.1", 1, "h", persists=True)), heir := Peer())
    bench.ask(m.Report(list(copies), True, ["a"]), heir)
    bench.ask(m.Persisted([(each.copy_id, True) for each in copies]), heir)
    bench.beating.append(heir)
    return heir


def test_a_version_goes_once_its_successor_is_on_disk(bench, node):
    put(bench, node, 1, on_disk=True), put(bench, node, 2)
    bench.wait(100)
    assert (kept(node), version(bench)) == ([1, 2], 2)
    tell(bench, node, 2)
    assert kept(node) == [2]
    assert not bench.registry.collections.fallbacks


def test_a_delete_frees_all_versions_at_once(bench, node):
    put(bench, node, 1, on_disk=True)
    bench.ask(m.Release(put(bench, node, 2).collection))
    assert kept(node) == bench.names() == []


@pytest.mark.parametrize("is_restarted", [False, True])
@pytest.mark.parametrize("away_s", [0, LEASE_S + 1])
@pytest.mark.parametrize("survivors", [1, 2])
def test_a_crash_leaves_the_newest_version_on_disk(bench, node, is_restarted, away_s, survivors):
    copies = put(bench, node, 1, on_disk=True), put(bench, node, 2)
    bench.kill(node)
    bench = bench.restarted() if is_restarted else bench
    bench.wait(away_s)
    heir = succeed(bench, *copies[:survivors])
    bench.wait(10)
    assert (kept(heir), version(bench)) == ([survivors], survivors)
    assert is_restarted or version(bench.restarted()) == survivors
    put(bench, heir, 3)
    assert version(bench) == 3


@pytest.mark.parametrize("persists", [False, True])
@pytest.mark.parametrize("restarts", ["never", "before its death", "after its death"])
def test_an_old_version_stays_hidden_while_the_new_one_may_come_back(
    bench, node, persists, restarts
):
    old = put(bench, node, 1, on_disk=True)
    new = put(bench, other := bench.join("other", 2, persists=persists), 2)
    bench.freeze(other)
    if restarts != "never":
        bench.wait(2 * LEASE_S * (restarts == "after its death"))
        bench = bench.restarted()
        tell(bench, bench.join("a", holding=[old], persists=True), 1)
    bench.wait(2 * LEASE_S)
    assert (version(bench), bench.lost(new.collection)) == (2, [0])
    bench.join("other", 2, holding=[new], persists=persists)
    assert (version(bench), bench.lost(new.collection)) == (2, [])


def test_versions_that_outrun_the_disk_neither_pile_up_nor_starve(bench, node):
    put(bench, node, 1, on_disk=True)
    for number in range(2, 10):
        put(bench, node, number)
    assert kept(node) == [1, 2, 9]
    tell(bench, node, 2)
    assert kept(node) == [2, 9]


def test_a_version_that_cannot_reach_a_disk_is_not_kept(bench, node):
    put(bench, node, 1, on_disk=False), put(bench, plain := bench.join("plain", 2), 2)
    put(bench, node, 3)
    assert (kept(node), kept(plain)) == ([3], [])


def test_a_version_with_replicas_stays_until_all_of_the_new_ones_are_on_disk(bench, node):
    other = bench.join("other", 2, persists=True, host_id="far")
    for number in (1, 2):
        copy = put(bench, node, number, on_disk=True, replicas=2)
        bench.commit(other, copy.collection, 0, copy.digest, copy_id=number)
        bench.ask(Publish(copy.collection))
    assert kept(node) == kept(other) == [1, 2]
    tell(bench, other, 2)
    assert kept(node) == kept(other) == [2]


def test_a_node_that_was_gone_before_a_version_was_put_is_not_waited_for(bench):
    bench.join("gone", 2, persists=True)
    bench = bench.restarted()
    node = bench.join("a", persists=True)
    old, _ = put(bench, node, 1, on_disk=True), put(bench, node, 2)
    bench.kill(node)
    succeed(bench, old)
    bench.wait(LEASE_S + 1)
    assert version(bench) == 1


def test_a_drain_keeps_a_copy_on_disk_until_the_next_one_is(bench, node):
    copy, other = put(bench, node, 1, on_disk=True), bench.join("other", 2, persists=True)
    bench.ask(m.Drain("a"))
    bench.commit(other, copy.collection, 0, copy.digest, copy_id=5)
    bench.wait(10)
    assert kept(node) == [1]
    tell(bench, other, 5)
    assert (kept(node), kept(other)) == ([], [5])


@pytest.mark.parametrize("order", ["ab", "ba"])
@pytest.mark.parametrize("other_host", ["h", "another"])
def test_of_two_copies_the_one_on_disk_stays(bench, node, order, other_host):
    """A reader's host has an extra copy, which a restarted registry takes for one too many."""
    held = put(bench, node, 1, on_disk=True)
    bench, nodes = bench.restarted(), {}
    details = {"a": {"outcomes": [(1, True)]}, "b": {"port": 2, "host_id": other_host}}
    for name in order:
        nodes[name] = bench.join(name, holding=[held], persists=True, **details[name])
        bench.wait(0.1)
    assert (kept(nodes["a"]), kept(nodes["b"])) == ([1], [])
