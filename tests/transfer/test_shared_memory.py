"""Clients and nodes on one host, which exchange data through memory that both map."""

import multiprocessing
import os
import pickle
import signal
import sys

import numpy as np
import pytest

import shuffled
from shuffled.base.errors import ProtocolError
from shuffled.base.units import MIB
from shuffled.client.admin import Admin
from shuffled.client.core.session import Connector
from shuffled.net.connection import Counters
from shuffled.net.credentials import Credentials
from shuffled.net.shared_memory import NotSharedError
from shuffled.protocol.node import Append, Attach, Borrow, ExtentList, Read
from shuffled.transfer.arenas import Arenas
from tests.limits import command_with
from tests.memory import BORROWED, arena_descriptors, borrower, flip, mapped_arenas
from tests.support import (
    TOKEN,
    assert_rows,
    assert_whole,
    cli,
    eventually,
    fill,
    fill_dataset,
    noise,
    spill_files,
    status,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

ROWS = 50_000


def shared_shares(client):
    stats = client.stats()
    return [stats[f"shared_bytes_{way}"] / stats[f"bytes_{way}"] for way in ("sent", "received")]


def use_every_kind(client):
    assert_whole(fill(client, rows=ROWS), ROWS)
    rows = np.random.default_rng(0).permutation(4 * ROWS)[:9000]
    assert_rows(fill_dataset(client, sizes=(ROWS,) * 4).take(rows), rows)
    client.put("v", data := noise(20 * MIB + 3))
    assert client.get("v") == data


def test_shuffles_datasets_and_blocks_cross_no_socket(client):
    use_every_kind(client)
    assert shared_shares(client) == [pytest.approx(1, abs=0.001)] * 2


@pytest.mark.parametrize("how", ["argument", "variable", "the node's variable", "another host"])
def test_without_shared_memory_all_goes_over_tcp(daemons, monkeypatch, how):
    off = {"SHUFFLED_SHARED_MEMORY": "0"}
    registry = daemons.start(env=off if how == "the node's variable" else {})
    if how == "variable":
        monkeypatch.setenv(*off.popitem())
    options = {"argument": {"shared_memory": False}, "another host": {"host_id": "far"}}
    use_every_kind(client := daemons.connect(registry, **options.get(how, {})))
    assert shared_shares(client) == [0, 0]
    assert client.stats()["retries"] == 0


def test_doctor_says_whether_memory_is_shared_and_why_not(daemons):
    registry = daemons.start("--name", "new")
    daemons.start("--join", registry.address, "--name", "off", env={"SHUFFLED_SHARED_MEMORY": "0"})
    env = {"SHUFFLED_REGISTRY": registry.address, "SHUFFLED_TOKEN": TOKEN}
    report = cli("doctor", env=env).stdout
    assert "uses shared memory with node 'new'" in report
    assert "no shared memory with node 'off'" in report
    assert "turns that off" in cli("doctor", env=env | {"SHUFFLED_SHARED_MEMORY": "0"}).stdout


def test_results_outlive_their_node_and_its_memory_is_unmapped(daemons):
    node, before = daemons.start(), mapped_arenas()
    client = daemons.connect(node)
    client.put("v", array := np.arange(MIB))
    result, [inode] = client.get("v"), mapped_arenas() - before
    client.delete("v")
    client.put("w", -array)
    node.kill()
    eventually(lambda: inode not in mapped_arenas())
    assert np.array_equal(result, array)


def _inherited(results):
    results.put((mapped_arenas(), arena_descriptors(os.getpid())))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_inherits_neither_the_mapping_nor_a_descriptor(client):
    client.put("v", noise(MIB))
    assert mapped_arenas()
    context = multiprocessing.get_context("fork")
    (child := context.Process(target=_inherited, args=[results := context.SimpleQueue()])).start()
    child.join()
    assert results.get() == (set(), [])


@pytest.mark.parametrize("end", [signal.SIGCONT, signal.SIGKILL], ids=["woken", "killed"])
def test_memory_lent_to_a_frozen_client_goes_to_no_other_until_that_ends(daemons, end):
    command = command_with(MAX_PEER_TIMEOUT_S=0.2, UPLOAD_RECONNECT_S=0.2)
    node = daemons.start("--host-id", "here", "--memory", "1MiB", command=command)
    client = daemons.connect(node, host_id="here")
    with borrower(node.address, "here") as process:
        eventually(lambda: status(client)[0].usage.memory_bytes >= len(BORROWED))
        for number in range(8):
            client.put(f"{number}", noise(len(BORROWED), number))
        process.send_signal(end)
        assert process.wait(60) == (0 if end == signal.SIGCONT else -end)
    assert all(client.get(f"{n}") == noise(len(BORROWED), n) for n in range(8))
    for name in client.list():
        client.delete(name)
    eventually(lambda: status(client)[0].usage.memory_bytes == 0)


@pytest.mark.parametrize("token", [None, "wrong"])
async def test_a_client_without_the_token_gets_no_memory(client, token):
    before, arenas = mapped_arenas(), Arenas(Credentials.load(token), Counters())
    with pytest.raises(NotSharedError, match="token"):
        await arenas.connect(status(client)[0].info, 10)
    assert mapped_arenas() <= before


async def test_bad_requests_get_an_error_and_harm_no_other_data(daemons):
    client = daemons.connect(daemons.start())
    shuffle, node = fill(client, rows=ROWS), status(client)[0].info
    connector = Connector(Admin(client).options)
    routes, me = connector.session().routes, node.incarnation
    shuffle.read_all(0)
    copy_id = int(shuffle._aio._reference._bound[1].locations._copy_ids[0])

    def borrowed(copy_id, offset, size_bytes):
        return Append(me, copy_id, offset, size_bytes, None, borrowed=True)

    loan = Borrow(me, borrowed(7, 0, MIB))
    extents = [(-1, 8), (0, -8), (2**30, 8), (2**62, 2**62), (2**63 - 1, 1)]
    for *before, bad in [
        [borrowed(7, 0, MIB)],
        [loan, borrowed(7, 0, 2 * MIB)],
        [loan, borrowed(8, 0, MIB)],
        [loan, borrowed(copy_id, 0, MIB)],
        *([Read(me, ExtentList.one(copy_id, *extent), "none", True)] for extent in extents),
    ]:
        connection = await routes.arenas.connect(node, 10)
        for request in before:
            await connection.call(request)
        with pytest.raises(ProtocolError), connection.exchange():
            await connection.call(bad)
    with pytest.raises(ProtocolError), (tcp := await routes.connect_direct(node, 10)).exchange():
        await tcp.call(Attach(me))
    await connector.close()
    assert_whole(shuffle, ROWS)


def test_an_idle_node_returns_its_free_memory(daemons):
    node = daemons.start(command=command_with(IDLE_S=0.5))
    client, [arena] = daemons.connect(node), arena_descriptors(node.pid)
    client.put("kept", data := noise(MIB))
    client.put("freed", bytes(64 * MIB))
    assert arena.stat().st_blocks * 512 > 64 * MIB
    client.delete("freed")
    eventually(lambda: arena.stat().st_blocks * 512 <= 4 * MIB)
    assert client.get("kept") == data


def test_scattered_data_takes_up_no_more_than_the_budget(daemons):
    node = daemons.start("--memory", "16MiB")
    client, [arena] = daemons.connect(node), arena_descriptors(node.pid)
    for number in range(14):
        client.put(f"{number}", noise(MIB, number))
    for number in range(0, 14, 2):
        client.delete(f"{number}")
    client.put("large", data := noise(7 * MIB))
    assert not spill_files(daemons.folder)
    assert arena.stat().st_blocks * 512 <= 16 * MIB
    assert client.get("large") == data


READS = {
    "shuffle": lambda client: client.shuffle("s", maps=1, partitions=1).read_all(0),
    "dataset": lambda client: client.dataset("d", shards=1).take([1000]),
    "block": lambda client: client.get("large"),
    "small block": lambda client: client.get("small"),
}


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "tcp"])
def test_a_bit_that_flips_in_a_nodes_memory_is_never_handed_out(daemons, is_shared):
    client = daemons.connect(node := daemons.start(), shared_memory=is_shared)
    values = [np.frombuffer(noise(MIB, seed), np.int64) for seed in range(4)]
    client.shuffle("s", maps=1, partitions=1, by="x").write(0, {"x": values[0]})
    client.dataset("d", shards=1).write(0, {"x": values[1]})
    client.put("large", values[2])
    client.put("small", values[3][:10_000])
    for read, value in zip(READS.values(), values, strict=True):
        read(client)
        flip(node.pid, value[1000].tobytes())
        with pytest.raises(shuffled.DataLostError, match="memory failed its checksum"):
            read(client)
    assert node.log.read_text().count("check this host's RAM") == len(READS)


def test_a_damaged_copy_gives_way_to_its_replica_and_is_not_passed_on(daemons):
    registry = daemons.start("--registry-only")
    first, second = (daemons.start("--join", registry.address, "--host-id", h) for h in "ab")
    client = daemons.connect(registry, host_id="a")
    client.put("twice", data := noise(MIB), replicas=2)
    client.put("once", other := noise(MIB, 1))
    for damaged in (data, other):
        flip(first.pid, damaged[5000:5016])
    assert client.get("twice") == data
    with pytest.raises(shuffled.DataLostError):
        daemons.connect(registry, host_id="b").get("once")
    assert "RAM" not in second.log.read_text()


def _take(pickled, rows, results):
    results.put(pickle.loads(pickled).take(rows, timeout=5))


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "tcp"])
def test_an_epoch_goes_on_without_the_registry_even_in_a_new_worker(daemons, is_shared):
    registry = daemons.start("--registry-only")
    daemons.start("--join", registry.address)
    dataset = fill_dataset(daemons.connect(registry, shared_memory=is_shared, timeout=5))
    assert len(dataset) == 4000
    registry.kill()
    seen = np.concatenate([batch["id"] for batch in dataset.loader(100, seed=0).epoch(0)])
    assert sorted(seen) == list(range(4000))
    context = multiprocessing.get_context("spawn")
    arguments = pickle.dumps(dataset), [3999, 0], (results := context.Queue())
    (worker := context.Process(target=_take, args=arguments)).start()
    assert_rows(results.get(timeout=60), [3999, 0])
    worker.join()


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "tcp"])
def test_a_reader_that_knows_the_locations_hears_of_a_release(
    client, cluster, namespace, is_shared
):
    fill_dataset(client), fill(client)
    with cluster.connect(namespace=namespace, shared_memory=is_shared) as other:
        dataset, shuffle = other.dataset("d", shards=4), other.shuffle("s", maps=4, partitions=3)
        reads = [lambda: dataset.take([7]), lambda: dataset.take([]), lambda: shuffle.read_all(0)]
        for read in reads:
            read()
        client.delete("d"), client.delete("s")
        fill_dataset(client), fill(client)  # the same bytes, in the same places
        for read in reads:
            with pytest.raises(shuffled.ReleasedError):
                read()


def test_a_release_counts_for_its_client_even_if_the_node_is_frozen(daemons):
    client = daemons.connect(registry := daemons.start("--registry-only"))
    node = daemons.start("--join", registry.address)
    handles = fill_dataset(client), client.dataset("d")
    for handle in handles:
        assert_rows(handle.take([1]), [1])
    os.kill(node.pid, signal.SIGSTOP)
    client.delete("d")
    for handle in handles:
        with pytest.raises(shuffled.ReleasedError):
            handle.take([1])


def test_a_known_replica_is_read_while_the_registry_is_frozen(daemons):
    registry = daemons.start("--registry-only")
    nodes = [daemons.start("--join", registry.address, "--host-id", host) for host in "ab"]
    dataset = fill_dataset(daemons.connect(registry, host_id="a"), replicas=2)
    assert_rows(dataset.take([1]), [1])
    os.kill(registry.pid, signal.SIGSTOP)
    nodes[0].kill()
    assert_rows(dataset.take([1, 3000]), [1, 3000])
