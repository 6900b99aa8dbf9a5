"""A queue across the loss of a node and a restart of the registry, with real processes."""

import pytest

import shuffled
from tests.queue.support import keys_of, put_keys, ranks_of, step_of
from tests.support import eventually, status


def test_lost_items_are_named_and_then_restored_or_given_up(new_cluster, stack):
    cluster, client = new_cluster(2)
    doomed = stack.enter_context(cluster.connect(node="node-0")).queue("q", capacity=8)
    queue = stack.enter_context(cluster.connect(node="node-1", timeout=30)).queue("q")
    put_keys(queue, "ab")
    put_keys(doomed, "cd")
    put_keys(queue, "ef")
    put_keys(doomed, "g")
    doomed.put(b"without a key")
    assert step_of(ranks_of(queue, 3, 2)) == list("abcdef")
    cluster.nodes[0].kill()
    assert put_keys(queue, "ac") == [False, True]  # It waits until the node counts as dead.
    put_keys(queue, range(6))
    with pytest.raises(shuffled.DeadlineError, match="full with 8 unread items, and has lost 3"):
        put_keys(queue, "z", timeout=0)
    loaders = ranks_of(queue, 1, 2)
    assert step_of(loaders) == ["a", "b"]
    for loader in loaders:
        with pytest.raises(
            shuffled.DataLostError, match="3 items, with the keys 'd', 'g'"
        ) as caught:
            next(loader)
        assert caught.value.missing == queue.missing(list("abcdefg")) == ["d", "g"]
    assert client.queue("q").discard(lost=True) == 3
    assert put_keys(queue, "d") == [True]
    assert [key for _ in range(5) for key in step_of(loaders)] == [*"cef", *range(6), "d"]


def test_replicas_outlast_a_node_in_the_middle_of_a_run(new_cluster):
    cluster, client = new_cluster(3)
    queue = client.queue("q", replicas=2)
    for start in range(0, 60, 5):
        put_keys(queue, range(start, start + 5))
    loaders = ranks_of(queue, 2, 2)
    keys = step_of(loaders)
    cluster.nodes[0].kill()
    put_keys(queue, range(60, 64))
    assert keys + [key for _ in range(15) for key in step_of(loaders)] == list(range(64))
    queue.commit(loaders[0].state_dict())
    eventually(
        lambda: not any(each.usage.copies for each in status(client) if each.state == "live")
    )


def test_everything_outlasts_a_restart_with_persist(daemons):
    daemon = daemons.start("--persist")
    queue = daemons.connect(daemon).queue("q", capacity=9)
    put_keys(queue, range(9), version=1)
    batches = queue.loader(2)
    next(batches)
    queue.commit(batches.state_dict())
    next(batches)
    assert queue.discard(after=0) == 5
    put_keys(queue, "abc")
    daemon.process.terminate()
    daemon.process.wait()
    daemon.restart()
    assert len(queue) == 3
    assert queue.missing([0, 3, 4, "a"]) == [4]
    assert keys_of(next(batches)) == ["a", "b"]
    assert step_of(ranks_of(queue, 5, 1)) == [2, 3, "a", "b", "c"]


def test_an_item_does_not_go_to_the_node_that_would_end_with_its_producer(
    cluster, client, namespace
):
    with cluster.connect(namespace=namespace, serve=True) as producer:
        put_keys(producer.queue("q"), "a")
        producer.put("block", b"")

        def holders():
            return sorted(node.info.daemon for node in status(client) if node.usage.copies)

        eventually(lambda: holders() == [False, True])
