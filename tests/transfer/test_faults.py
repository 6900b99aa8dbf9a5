"""Links and nodes that fail while data moves."""

import os
import signal
import time

import numpy as np
import pytest

import shuffled
from shuffled.base.units import MIB
from shuffled.protocol.frames import CHUNK_BYTES, PREFIX_BYTES
from tests.support import (
    Proxy,
    assert_whole,
    eventually,
    fill,
    noise,
    numbered,
    spill_files,
    status,
)

FRAME = PREFIX_BYTES + CHUNK_BYTES
PLACES = {"before": 0, "prefix": 5, "inside": 1000, "between": 2 * FRAME, "late": 7 * FRAME + 99}


def test_a_read_survives_a_cut_or_a_flip_anywhere_and_fetches_only_what_is_missing(behind_proxy):
    client, proxy = behind_proxy
    client.put("v", data := noise(8 * MIB))
    for fault in ("cut", "flip"):
        for place in PLACES.values():
            before = client.stats()
            proxy.spoil("down", place, fault)
            assert client.get("v") == data
            after = client.stats()
            assert after["retries"] == before["retries"] + 1
            assert after["bytes_received"] == before["bytes_received"] + len(data)


def test_a_write_survives_a_cut_or_a_flip_anywhere_even_from_an_iterator(behind_proxy):
    client, proxy = behind_proxy
    faults = [(fault, at) for fault in ("cut", "flip") for at in (0, 40, 1000, 17 * MIB)]
    shuffle = client.shuffle("s", maps=len(faults), partitions=3, by="key")
    for map_id, (fault, place) in enumerate(faults):
        proxy.spoil("up", place, fault)
        shuffle.write(map_id, iter([numbered(map_id, 800_000)]))
    assert client.stats()["retries"] >= len(faults)
    assert_whole(shuffle, 800_000)


def test_a_shuffle_of_small_blocks_survives_many_faults(behind_proxy):
    client, proxy = behind_proxy
    shuffle = fill(client, maps=20, partitions=50, rows=20_000)
    for number in range(12):
        proxy.spoil("down", 3**number * 20, ("cut", "flip")[number % 2])
    assert_whole(shuffle, 20_000)
    assert not proxy.faults


def test_a_link_that_goes_silent_is_given_up_for_another(behind_proxy):
    client, proxy = behind_proxy
    client.put("v", data := noise(2 * MIB))
    proxy.spoil("down", FRAME + 10, "stall")
    assert client.get("v") == data


def test_a_write_whose_acknowledgement_is_lost_is_counted_once(behind_proxy):
    client, proxy = behind_proxy
    shuffle = client.shuffle("s", maps=2, partitions=3, by="key")
    shuffle.write(0, numbered(0))
    proxy.spoil("down", 0, "cut")
    shuffle.write(1, numbered(1))
    proxy.spoil("down", 0, "cut")
    assert client.put("v", b"x", overwrite=True) == 1
    assert client.stats()["retries"] == 2
    assert_whole(shuffle)
    eventually(lambda: status(client)[0].usage.copies == 3)
    shuffle.release()
    client.delete("v")
    eventually(lambda: status(client)[0].usage.memory_bytes == 0)


def test_a_live_holder_without_a_route_is_named(behind_proxy):
    client, proxy = behind_proxy
    client.put("v", bytes(100_000))
    proxy.target = None
    proxy.cut_all()
    with pytest.raises(shuffled.UnreachableError, match=f"block 'v'.*{proxy.address}"):
        client.get("v", timeout=0.5)


def test_cuts_between_a_node_and_the_registry_lose_nothing(daemons, stack):
    registry = daemons.start("--registry-only")
    proxy = stack.enter_context(Proxy(registry.address))
    daemons.start("--join", proxy.address)
    shuffle = daemons.connect(registry).shuffle("s", maps=12, partitions=3, by="key")
    for map_id in range(12):
        proxy.spoil(("up", "down")[map_id % 2], map_id * 7, ("cut", "flip")[map_id % 3 == 0])
        shuffle.write(map_id, numbered(map_id))
    assert_whole(shuffle)


def test_a_restarted_node_has_nothing_of_its_predecessor_and_readers_soon_know(
    new_cluster, tmp_path
):
    cluster, client = new_cluster(memory=0)
    shuffle = fill(client, maps=6)
    assert_whole(shuffle)  # the reader now has a table and connections that will be out of date
    old, files = client.nodes()[1], spill_files(tmp_path)
    killed_at = time.monotonic()
    cluster.nodes[1].restart()
    with pytest.raises(shuffled.DataLostError, match="maps 1, 3, 5.*node 'node-1'") as caught:
        shuffle.read_all(0)
    assert time.monotonic() - killed_at < 5
    assert caught.value.missing == shuffle.missing() == [1, 3, 5]
    new = client.nodes()[1]
    assert (new.name, new.ip, new.port) == (old.name, old.ip, old.port)
    assert new.incarnation != old.incarnation
    assert [old.incarnation in str(file) for file in files] == [not file.exists() for file in files]

    with pytest.raises(shuffled.ConflictError):
        shuffle.write(1, {name: column[::-1] for name, column in numbered(1).items()})
    for map_id in caught.value.missing:
        shuffle.write(map_id, numbered(map_id))
    assert_whole(shuffle)


def test_a_node_that_dies_in_mid_read_gives_an_error_and_never_a_short_result(new_cluster):
    cluster, client = new_cluster()
    shuffle = client.shuffle("s", maps=2, partitions=1, by="key")
    for map_id in range(2):
        shuffle.write(map_id, {"key": np.arange(96), "x": np.zeros((96, MIB), np.uint8)})
    next(batches := shuffle.read(0))
    cluster.nodes[1].kill()
    with pytest.raises(shuffled.DataLostError) as caught:
        list(batches)
    assert caught.value.missing == [1]


def test_a_lost_block_says_so_and_can_be_put_again(new_cluster):
    cluster, client = new_cluster(nodes=1)
    client.put("v", [1])
    cluster.nodes[0].restart()
    with pytest.raises(shuffled.DataLostError, match="block 'v' is lost.*put it again"):
        client.get("v")
    assert (client.put("v", [1]), client.get("v")) == (1, [1])


def test_a_write_goes_to_another_node_when_its_own_has_died(new_cluster):
    cluster, client = new_cluster()
    client.put("warms the list of nodes", 1)
    cluster.nodes[0].kill()
    assert_whole(fill(client))


def test_a_write_that_loses_its_node_starts_over_if_it_can(new_cluster, tmp_path):
    cluster, _ = new_cluster()
    (tmp_path / "file").write_bytes(data := noise(64 * MIB))
    with cluster.connect(node="node-0") as client:
        client.put_file(
            "f", tmp_path / "file", progress=lambda n, _: n > 32 * MIB and cluster.nodes[0].kill()
        )
        assert client.get("f") == data

        def batches():
            for number in range(5):
                yield {"x": np.zeros((16, MIB), np.uint8)}
                if number == 2:
                    cluster.nodes[1].restart()

        with pytest.raises(shuffled.DataLostError, match="only once: write it again"):
            client.shuffle("s", maps=1, partitions=1, seed=0).write(0, batches())


def test_a_node_that_was_paused_past_its_lease_is_taken_back(new_cluster):
    cluster, client = new_cluster(lease=2)
    shuffle = fill(client)
    os.kill(cluster.nodes[0].pid, signal.SIGSTOP)
    with pytest.raises(shuffled.DataLostError, match="silent for its lease"):
        shuffle.read_all(0)
    os.kill(cluster.nodes[0].pid, signal.SIGCONT)
    eventually(lambda: shuffle.missing() == [])
    assert_whole(shuffle)


def test_a_paused_registry_ends_waits_but_no_lease(daemons):
    registry = daemons.start("--registry-only", "--lease", 2)
    daemons.start("--join", registry.address)
    shuffle = fill(daemons.connect(registry))
    os.kill(registry.pid, signal.SIGSTOP)
    with pytest.raises(shuffled.UnreachableError, match="registry"):
        shuffle.read_all(0, timeout=3)
    os.kill(registry.pid, signal.SIGCONT)
    assert_whole(shuffle)
    assert "silent" not in registry.log.read_text()
