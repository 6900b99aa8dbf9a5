import pytest

from shuffled import ReleasedError
from shuffled.protocol import registry as m
from shuffled.protocol.common import Name, Seal
from shuffled.protocol.kinds.block import Publish
from shuffled.protocol.registry import MAX_PULLS
from shuffled.registry.kinds.block import STAGED_S
from shuffled.registry.replicas import DRAIN_SHORT_S, FIRST_COOLDOWN_S, REWRITE_S
from tests.registry.support import Bench


@pytest.fixture
def bench():
    return Bench()


def obey(bench, *nodes):
    """Have the nodes carry out their orders to fetch, until there are none."""
    while pulls := [(n, pull) for n in nodes for pull in bench.ask(m.TakeOrders(), n).pull]:
        for node, pull in pulls:
            bench.commit(node, pull.collection, pull.output, pull.digest)


def holders(bench, collection, output=0):
    table = bench.ask(m.Locate(collection, only=output)).table
    return sorted(node.info.name for node in table.nodes)


def test_copies_go_to_other_hosts_and_to_daemons_first(bench):
    places = {"a1": "a", "a2": "a", "b": "b", "c": "c"}
    nodes = [
        bench.join(name, port, host_id=host, daemon=name != "c")
        for port, (name, host) in enumerate(places.items(), 1)
    ]
    expected = {2: ["a1", "b"], 3: ["a1", "b", "c"], 4: list(places)}
    for replicas, names in expected.items():
        shuffle = bench.open(str(replicas), maps=9, replicas=replicas)
        for output in range(9):
            bench.commit(nodes[0], shuffle, output)
        obey(bench, *nodes)
        assert [holders(bench, shuffle, output) for output in range(9)] == [names] * 9


def test_a_node_fetches_a_few_copies_at_a_time(bench):
    a, b, shuffle = bench.join("a"), bench.join("b", 2), bench.open(maps=20, replicas=2)
    for output in range(20):
        bench.commit(a, shuffle, output)
    assert len(bench.ask(m.TakeOrders(), b).pull) == MAX_PULLS
    assert bench.ask(m.TakeOrders(), b).pull == []


def test_a_missing_replica_is_made_when_a_node_comes(bench):
    a, shuffle = bench.join("a"), bench.open(replicas=2)
    bench.commit(a, shuffle, 0)
    assert "no other live node" in bench.ask(m.AwaitCopies(shuffle, 0)).obstacle
    obey(bench, bench.join("b", 2))
    assert bench.ask(m.AwaitCopies(shuffle, 0)).settled == 2


@pytest.mark.parametrize("frozen", ["writer", "other"])
def test_a_writer_that_waits_for_replicas_hears_which_node_is_silent(bench, frozen):
    nodes = {"writer": bench.join("writer"), "other": bench.join("other", 2)}
    bench.commit(nodes["writer"], shuffle := bench.open(replicas=2), 0)
    bench.freeze(nodes[frozen])
    bench.wait(4)
    obstacle = bench.ask(m.AwaitCopies(shuffle, 0)).obstacle
    assert obstacle.startswith(str(nodes[frozen].member.info))
    assert "does not answer" in obstacle


def test_a_node_that_fails_to_fetch_is_passed_over_for_a_while(bench):
    a, b, shuffle = bench.join("a"), bench.join("b", 2), bench.open(replicas=2)
    bench.commit(a, shuffle, 0)
    bench.ask(m.TakeOrders(), b)
    bench.ask(m.PullFailed(shuffle, 0, "its disk is full"), b)
    assert "its disk is full" in bench.ask(m.AwaitCopies(shuffle, 0)).obstacle
    assert bench.ask(m.TakeOrders(), b).pull == []
    bench.wait(FIRST_COOLDOWN_S + 0.2)
    assert len(bench.ask(m.TakeOrders(), b).pull) == 1


def test_a_draining_node_gets_no_copy_and_keeps_its_own_until_they_are_elsewhere(bench):
    a, b, shuffle = bench.join("a"), bench.join("b", 2), bench.open()
    bench.commit(a, shuffle, 0, copy_id=5)
    for name in "ab":
        bench.ask(m.Drain(name))
    assert [bench.ask(m.TakeOrders(), node) for node in (a, b)] == [m.Orders(draining=True)] * 2
    obey(bench, bench.join("c", 3))
    assert (holders(bench, shuffle), bench.ask(m.TakeOrders(), a).drop) == (["c"], [5])


def test_a_refusal_by_one_node_does_not_hide_the_progress_of_another(bench):
    a, full, shuffle = bench.join("a"), bench.join("full", 2), bench.open()
    bench.commit(a, shuffle, 0)
    bench.ask(m.Drain("a"))
    bench.ask(m.PullFailed(shuffle, 0, "its disk is full"), full)
    assert not bench.ask(m.Drain("a")).is_moving
    bench.join("roomy", 3)
    assert bench.ask(m.Drain("a")).is_growing


@pytest.mark.parametrize("other_is_silent", [False, True])
def test_a_drain_makes_do_with_fewer_replicas_only_beside_a_holder_that_speaks(
    bench, other_is_silent
):
    a, b, shuffle = bench.join("a"), bench.join("b", 2), bench.open(replicas=2)
    bench.commit(a, shuffle, 0)
    obey(bench, b)
    if other_is_silent:
        bench.freeze(a)
    assert bench.ask(m.Drain("b")).copies == 1
    bench.wait(DRAIN_SHORT_S + 0.2)
    assert bench.ask(m.Drain("b")).copies == other_is_silent


def test_copies_that_share_a_host_part_when_another_host_comes(bench):
    a1, a2, shuffle = bench.join("a1"), bench.join("a2", 2), bench.open(replicas=2)
    bench.commit(a1, shuffle, 0)
    obey(bench, a2)
    obey(bench, bench.join("b", 3, host_id="another"))
    assert [name[0] for name in holders(bench, shuffle)] == ["a", "b"]


def test_a_replicated_block_is_overwritten_only_by_one_that_has_its_replicas(bench):
    a, b, name = bench.join("a"), bench.join("b", 2), Name("ns", "w")
    old = bench.put(a, "w", b"old", replicas=2).collection
    orphan, new = (bench.put(a, "w", digest) for digest in (b"orphan", b"new"))
    obey(bench, b)
    assert (new.staged, bench.ask(m.Lookup(name)).collection) == (True, old)
    assert [bench.ask(Publish(new.collection)) for _ in range(2)] == [2, 2]
    bench.wait(STAGED_S + 1)
    assert list(bench.registry.collections.all) == [new.collection]
    with pytest.raises(ReleasedError, match="unpublished"):
        bench.ask(Publish(orphan.collection))


def test_readers_do_not_hear_of_a_loss_that_a_waiting_writer_will_mend(bench):
    node, shuffle = bench.join("a"), bench.open(replicas=2)
    bench.commit(node, shuffle, 0)
    bench.ask(m.Leave(), node)
    assert (bench.ask(m.AwaitCopies(shuffle, 0)).lost, bench.lost(shuffle)) == (True, [])
    bench.wait(REWRITE_S + 0.1)
    assert bench.lost(shuffle) == [0]


def test_a_repeated_commit_that_crosses_the_order_to_drop_its_copy_does_not_count(bench):
    nodes, shuffle = {"a": bench.join("a", 1), "b": bench.join("b", 2)}, bench.open(maps=1)
    for node in nodes.values():  # The writer has given up on the first, and tried the second.
        bench.commit(node, shuffle, 0, copy_id=7)
    [keeper] = holders(bench, shuffle)
    [other] = (node for name, node in nodes.items() if name != keeper)
    assert bench.ask(m.TakeOrders(), other).drop == [7]
    assert not bench.commit(other, shuffle, 0, copy_id=7).wanted
    assert bench.ask(m.TakeOrders(), other).drop == []
    late = m.Commit(7, m.Destination(shuffle, 0), Seal(b"d", 10, 1, b"meta"), has_copy=False)
    assert not bench.ask(late, other).wanted
    assert holders(bench, shuffle) == [keeper]
    assert bench.ask(m.TakeOrders(), nodes[keeper]).drop == []
