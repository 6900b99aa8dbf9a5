"""Old and new clients share their data, on each mix of old and new daemons."""

import contextlib
import dataclasses
import itertools

import pytest

from tests.compat.support import (
    AGES,
    LARGE_ROWS,
    assert_all_read_the_same,
    describe,
    fails_with,
    metric,
    write_in_turns,
)
from tests.support import Daemons, free_port, noise

HOSTS = ("a", "b")


@dataclasses.dataclass(frozen=True)
class Mix:
    registry: str
    nodes: tuple[str, str]
    spills: bool = False  # the second node has no memory
    relayed: bool = False  # both nodes advertise a port on which nothing listens

    def __str__(self):
        traits = ["spilling"] * self.spills + ["relayed"] * self.relayed
        return "-".join([self.registry, "registry", *self.nodes, "nodes", *traits])


MIXES = [
    Mix("old", ("old", "old")),
    Mix("new", ("new", "new")),
    Mix("old", ("old", "new"), spills=True),
    Mix("new", ("new", "old"), spills=True),
    Mix("old", ("old", "new"), relayed=True),
    Mix("new", ("new", "old"), relayed=True),
]


@pytest.fixture(scope="module", params=MIXES, ids=str)
def mix(request):
    return request.param


@pytest.fixture(scope="module")
def running(mix, versions, tmp_path_factory):
    """The registry's process, and those of the two nodes. Each node is a host of its own."""
    flags = [["--name", host, "--host-id", host] for host in HOSTS]
    if mix.spills:
        flags[1] += ["--memory", 0]
    with contextlib.ExitStack() as stack:
        daemons = Daemons(stack, tmp_path_factory.mktemp("mix"))

        def launch(age, *arguments):
            return daemons.launch(*arguments, command=versions[age].command())

        if mix.relayed:
            registry = launch(mix.registry, "--registry-only").wait_until_ready()
            join = ["--join", registry.address, "--advertise"]
            nodes = [
                launch(age, *join, f"127.0.0.1:{free_port()}", *own)
                for age, own in zip(mix.nodes, flags, strict=True)
            ]
            for node in nodes:
                node.wait_until_ready()
        else:
            assert mix.nodes[0] == mix.registry, "the first node is in the registry's process"
            registry = launch(mix.registry, *flags[0]).wait_until_ready()
            joined = launch(mix.nodes[1], "--join", registry.address, *flags[1])
            nodes = [registry, joined.wait_until_ready()]
        yield registry, nodes


@pytest.fixture
def users(running, connect):
    """An old and a new client on each host, so that each version writes to each node."""
    registry, _ = running
    users = [connect(age, registry, node=host, host_id=host) for host in HOSTS for age in AGES]
    yield users
    for name in users[0].on_client("list"):
        users[0].on_client("delete", name)


@pytest.fixture
def pairs(users):
    """Each client, with the client of the other version on the other host."""
    return list(zip(users, reversed(users), strict=True))


def test_both_versions_write_the_maps_of_one_shuffle_and_read_the_same_rows(users):
    for kind, rule in itertools.product(("numpy", "arrow"), ("keyed", "seeded", "explicit")):
        assert_all_read_the_same(users, write_in_turns(users, describe(kind, rule)))


def test_both_versions_write_and_read_opaque_blocks(users):
    assert_all_read_the_same(users, write_in_turns(users, describe("blocks", "explicit")))


def test_old_and_new_nodes_make_replicas_for_each_other(users):
    for kind, rule in [("numpy", "keyed"), ("arrow", "seeded"), ("arrow", "dataset")]:
        assert_all_read_the_same(users, write_in_turns(users, describe(kind, rule, replicas=2)))


def test_maps_of_more_than_one_chunk_take_every_path_of_the_mix(mix, running, users, pairs):
    registry, nodes = running
    spilled = metric(nodes[1], "shuffled_node_spilled_bytes_total")
    relayed = metric(registry, "shuffled_relayed_bytes_total")
    data = describe("wide", "keyed", outputs=2, rows=LARGE_ROWS, replicas=2)
    assert_all_read_the_same(users, write_in_turns(pairs[0], data))
    write_in_turns(pairs[-1], data)
    spilled = metric(nodes[1], "shuffled_node_spilled_bytes_total") - spilled
    relayed = metric(registry, "shuffled_relayed_bytes_total") - relayed
    assert (spilled > 0, relayed > 0) == (mix.spills, mix.relayed)


def test_the_other_version_may_write_a_map_again_but_only_with_the_same_rows(users, pairs):
    rules = ("keyed", "seeded", "explicit", "dataset")
    for kind, rule in [*itertools.product(("numpy", "arrow"), rules), ("blocks", "explicit")]:
        data = write_in_turns(users, describe(kind, rule))
        for output, (_, other) in enumerate(pairs):
            other.write(data, output)
            with fails_with("ConflictError"):
                other.write(data, output, rows_of=output + 1)
            other.write(data, output, rows_of=output + 1, if_exists="keep")
        assert_all_read_the_same(pairs[0], data)


def test_a_dataset_has_the_same_epochs_and_the_other_version_resumes_a_checkpoint(users, pairs):
    for kind in ("numpy", "arrow"):
        data = write_in_turns(users, describe(kind, "dataset"))
        assert_all_read_the_same(users, data)
        epoch = users[0].train(data)
        assert sorted(epoch["ids"]) == list(range(data["outputs"] * data["rows"]))
        for saver, resumer in pairs[:2]:
            begun = saver.train(data, steps=5)
            ended = resumer.train(data, checkpoint=begun["checkpoint"])
            assert begun["ids"] + ended["ids"] == epoch["ids"]
            following = saver.train(data, steps=2, checkpoint=ended["checkpoint"])["ids"]
            assert following == resumer.train(data, steps=2, checkpoint=epoch["checkpoint"])["ids"]
            assert following != epoch["ids"][: len(following)]


def test_a_value_that_one_version_puts_is_the_same_value_to_the_other(pairs):
    for seed, (writer, other) in enumerate(pairs):
        for kind in ("small", "table", "medium"):
            name = f"{kind}-{seed}"
            assert writer.put(name, kind, seed) == 1
            other.verify_value(name, kind, seed)
            assert other.put(name, kind, seed) == 1
            with fails_with("ConflictError"):
                other.put(name, kind, seed + 1)


def test_the_versions_overwrite_each_other_and_follow_the_latest_value(users):
    for kind, replicas in [("small", 1), ("medium", 1), ("medium", 2)]:
        name = f"{kind}-{replicas}"
        for version, writer in enumerate(users, 1):
            assert writer.put(name, kind, version, overwrite=True, replicas=replicas) == version
            for reader in users:
                assert reader.verify_latest(name, kind, after=version - 1) == version


def test_values_of_more_than_one_chunk_pass_between_the_versions(users, pairs):
    for version, (writer, other) in enumerate(pairs[:2], 1):
        assert writer.put("large", "large", version, overwrite=True) == version
        for reader in (other, users[version % 2]):
            assert reader.verify_latest("large", "large") == version


def test_files_pass_between_the_versions(pairs, tmp_path):
    source, copy = tmp_path / "source", tmp_path / "copy"
    for seed, (writer, reader) in enumerate(pairs):
        source.write_bytes(content := noise(1000 if seed < 2 else 3_000_000, seed))
        assert writer.on_client("put_file", f"file-{seed}", str(source)) == 1
        assert reader.on_client("get_file", f"file-{seed}", str(copy)) == 1
        assert copy.read_bytes() == content


def test_one_version_lists_aborts_releases_and_deletes_what_the_other_made(pairs):
    for maker, other in pairs[:2]:
        aborted, released = describe("numpy", "keyed"), describe("numpy", "dataset")
        maker.write(aborted, 1)
        write_in_turns([maker], released)
        maker.put("value", "small", 0)
        assert other.on_client("list") == sorted([aborted["name"], released["name"], "value"])
        assert other.on_handle(aborted, "missing") == [0, 2, 3]
        with fails_with("DeadlineError"):
            other.on_handle(aborted, "sizes", timeout=0)
        with fails_with("ConflictError"):
            other.write({**released, "outputs": 5}, 0)

        other.on_handle(aborted, "abort", "its input is gone")
        with fails_with("AbortedError", "its input is gone"):
            maker.verify(aborted)
        other.on_handle(released, "release")
        with fails_with("ReleasedError"):
            maker.verify(released)
        for name in (aborted["name"], "value"):
            assert other.on_client("delete", name) is True
            assert maker.on_client("delete", name) is False
        assert maker.on_client("list") == []
