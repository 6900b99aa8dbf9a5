"""Memory, spill files and directories."""

import resource
import sys

import numpy as np
import pytest

import shuffled
from shuffled.base.units import MIB
from tests.support import assert_whole, eventually, fill, noise, spill_files, status


def test_data_past_the_budget_spills_and_is_freed_on_release(new_cluster, tmp_path):
    _, client = new_cluster(nodes=1, memory="2MiB")
    shuffle = fill(client, maps=12, partitions=40, rows=30_000)
    assert_whole(shuffle, 30_000)
    assert [size.rows for size in shuffle.sizes()] == [
        len(shuffle.read_all(p)["id"]) for p in range(40)
    ]
    eventually(lambda: status(client)[0].usage.copies == 12)
    usage = status(client)[0].usage
    assert MIB < usage.memory_bytes <= 2 * MIB
    assert usage.disk_bytes == sum(file.stat().st_size for file in spill_files(tmp_path))
    shuffle.release()
    eventually(lambda: not spill_files(tmp_path))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip,
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "emptied": lambda path: path.write_bytes(b""),
    "deleted": lambda path: path.unlink(),
    "swapped": lambda path: path.write_bytes(path.with_name("0").read_bytes()),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_bad_spill_file_gives_an_error_that_names_the_node_and_the_disk(
    new_cluster, tmp_path, damage
):
    _, client = new_cluster(nodes=1, memory=0)
    shuffle = fill(client)
    damage(spill_files(tmp_path)[2])
    with pytest.raises(shuffled.DataLostError, match="node 'node-0'.*disk") as caught:
        assert_whole(shuffle)
    assert caught.value.missing == [2]
    assert_whole(fill(client))


def test_a_full_node_refuses_and_keeps_serving(new_cluster, tmp_path):
    _, client = new_cluster(nodes=1, memory="1MiB", disk="20MiB")
    shuffle = fill(client)
    with pytest.raises(shuffled.OutOfSpaceError, match="node 'node-0'.*--disk of 20.0 MiB"):
        client.put("large", bytes(40 * MIB))
    assert client.list() == ["s"]
    assert_whole(shuffle)
    client.put("fits", data := noise(15 * MIB))
    assert client.get("fits") == data


def test_a_write_that_fills_a_node_moves_to_another_even_from_an_iterator(daemons):
    registry = daemons.start("--name", "small", "--memory", 0, "--disk", "40MiB")
    daemons.start("--join", registry.address, "--name", "large")
    client = daemons.connect(registry, node="small")
    shuffle = client.shuffle("s", maps=1, partitions=1, by="n")
    shuffle.write(0, ({"n": np.array([n]), "x": np.full((1, MIB), n, "u1")} for n in range(70)))
    batch = shuffle.read_all(0)
    assert (batch["x"] == np.arange(70)[:, None]).all()
    eventually(lambda: [node.usage.copies for node in status(client)] == [1, 0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_disk_that_fills_in_mid_spill_shows_no_partial_output(new_cluster, tmp_path):
    cluster, client = new_cluster(nodes=1, memory=0)
    shuffle, files = fill(client), spill_files(tmp_path)
    resource.prlimit(cluster.nodes[0].pid, resource.RLIMIT_FSIZE, (3 * MIB, 3 * MIB))
    with pytest.raises(shuffled.OutOfSpaceError, match="cannot write to its disk"):
        client.put("large", bytes(8 * MIB))
    assert client.list() == ["s"]
    eventually(lambda: spill_files(tmp_path) == files)
    assert_whole(shuffle)


def test_clusters_that_share_a_directory_and_a_name_leave_each_other_alone(daemons, tmp_path):
    first, second = daemons.start("--memory", 0), daemons.start("--memory", 0)
    fill(daemons.connect(first), maps=2)
    survivor = fill(daemons.connect(second), maps=3)
    (bystander := tmp_path / "dir" / "incarnation-notes").mkdir()
    first.restart()
    assert len(spill_files(tmp_path)) == 3
    assert bystander.exists()
    assert_whole(survivor)
