"""Persistence and two tokens, beside a release that has neither."""

from tests.compat.support import describe, metric, write_in_turns
from tests.support import eventually

_LIVE = 'shuffled_nodes{state="live"}'


def test_an_old_client_reads_persisted_copies_and_an_old_node_leaves_them_alone(start, connect):
    registry = start("new", "--registry-only")
    node = start("new", "--join", registry.address, "--persist")
    user = connect("old", registry)
    before = user.verify(shuffle := write_in_turns([user], describe("arrow", "keyed")))
    node.process.terminate()
    node.process.wait()
    start("old", "--join", registry.address)  # in the same --dir
    node.restart()
    assert user.verify(shuffle) == before


def test_under_an_old_registry_a_node_says_that_it_persists_nothing_and_drains(start, connect):
    registry = start("old")
    node = start("new", "--join", registry.address, "--persist", "--name", "new")
    user = connect("new", registry, node="new")
    before = user.verify(shuffle := write_in_turns([user], describe("arrow", "keyed")))
    node.process.terminate()
    node.process.wait()
    assert "--persist is off" in node.log.read_text()
    assert user.verify(shuffle) == before


def test_a_node_drains_once_its_registry_has_gone_back_to_the_old_release(start, connect):
    registry = start("new", "--registry-only")
    node = start("new", "--join", registry.address, "--persist")
    user = connect("new", registry)
    before = user.verify(shuffle := write_in_turns([user], describe("arrow", "keyed")))
    registry.kill()
    start("old", "--listen", registry.address)
    eventually(lambda: metric(node, "shuffled_ready") and metric(registry, _LIVE) == 2)
    node.process.terminate()
    node.process.wait()
    assert user.verify(shuffle) == before


def test_a_token_of_two_lines_works_between_the_releases(start, tmp_path):
    (file := tmp_path / "token").write_text("one line\nand another\n")
    for first, second in (("old", "new"), ("new", "old")):
        registry = start(first, "--registry-only", "--token-file", file)
        start(second, "--join", registry.address, "--token-file", file)
        eventually(lambda log=registry.log: "joined as" in log.read_text())
