"""Large transfers, which use several connections and leave the event loop."""

import contextlib
import functools
import gc
import weakref

import numpy as np
import psutil
import pytest

from shuffled.base.address import Address
from shuffled.base.errors import CorruptionError, LinkError, ProtocolError
from shuffled.base.units import KIB, MIB
from shuffled.net.connection import Connection
from shuffled.net.credentials import Credentials
from shuffled.protocol.node import Append, Discard, ExtentList, Read
from shuffled.rows import checksums
from shuffled.rows.ranges import Extents
from shuffled.transfer.receiving import receive
from shuffled.transfer.routes import MAX_STRIPES
from tests.limits import command_with
from tests.support import Proxy, eventually, noise, status


@pytest.fixture
def small_stripes(set_limits):
    set_limits(MIN_STRIPE_BYTES=MIB)


@pytest.fixture
async def connect(cluster, client):
    node, connections = client.nodes()[0], []

    async def connect():
        address, credentials = Address(node.ip, node.port), Credentials.load(cluster.token)
        connections.append(await Connection.connect(address, "node", credentials, 10))
        return connections[-1]

    connect.incarnation = node.incarnation
    yield connect
    for connection in connections:
        connection.close()


async def append(connection, incarnation, copy_id, offset, data, ahead_bytes=0):
    await connection.request(
        Append(incarnation, copy_id, offset, len(data), None, ahead_bytes=ahead_bytes)
    )
    for at in range(0, len(data), MIB):
        checksum = functools.partial(checksums.of_views, offset + at)
        await connection.send_chunk([data[at : at + MIB]], "none", checksum)
    await connection.answer(type(None))


async def ask(connection, incarnation, copy_id, size_bytes):
    """Send a `Read`, and return a function that takes its answer."""
    request = Read(incarnation, ExtentList.one(copy_id, 0, size_bytes), "none", end_to_end=True)
    await connection.request(request)

    async def take():
        into = np.empty(size_bytes, np.uint8)
        await receive(connection, request, Extents.of(copy_id, 0, size_bytes), into, lambda _: None)
        return into.tobytes()

    return take


@pytest.mark.usefixtures("small_stripes")
def test_stripes_survive_faults_and_repeat_only_what_is_missing(behind_proxy):
    (client, proxy), data = behind_proxy, noise(12 * MIB + 77)
    stored_bytes = []
    for fault, place in [
        ("cut", 50),
        ("flip", 5 * MIB),
        ("cut", 11 * MIB),
        ("flip", 12 * MIB - 4 * KIB),
    ]:
        before = client.stats()
        proxy.spoil("up", place, fault)
        client.put("v", data, overwrite=True)
        proxy.spoil("down", place + 2 * KIB, fault)
        assert client.get("v") == data
        assert not proxy.faults
        assert client.stats()["bytes_received"] == before["bytes_received"] + len(data)
        stored_bytes.append(client.stats()["bytes_sent"] - before["bytes_sent"])
    assert max(stored_bytes) <= 2 * len(data)
    assert 2 < len(proxy._sockets) // 2 <= MAX_STRIPES


@pytest.mark.usefixtures("small_stripes")
def test_no_array_waits_for_the_collector_after_a_fault(behind_proxy, stack):
    client, proxy = behind_proxy
    gc.disable()
    stack.callback(gc.enable)
    for fault in ("cut", "flip"):
        proxy.spoil("up", 3 * MIB, fault)
        client.put("v", array := np.ones(12 * MIB, np.uint8), overwrite=True)
        proxy.spoil("down", 3 * MIB, fault)
        result = client.get("v")
        while isinstance(result.base, np.ndarray):
            result = result.base
        sent, received = weakref.ref(array), weakref.ref(result)
        del array, result
        eventually(lambda sent=sent, received=received: sent() is received() is None)


@pytest.mark.usefixtures("small_stripes")
def test_a_busy_node_refuses_stripes_and_a_transfer_does_without(daemons):
    daemon = daemons.start(command=command_with(STRIPES_UP_TO=2))
    client = daemons.connect(daemon, host_id="elsewhere")
    client.put("v", data := noise(9 * MIB))
    assert client.get("v") == data
    assert client.stats()["retries"] == 0
    process = psutil.Process(daemon.pid)
    eventually(lambda: len(process.net_connections("tcp")) <= 7)  # two are its own, and one listens


@pytest.mark.usefixtures("small_stripes")
def test_a_write_in_stripes_moves_on_from_a_full_node_and_leaves_nothing_there(daemons):
    small = daemons.start("--memory", "20MiB", "--disk", 0, "--name", "small")
    daemons.start("--join", small.address)
    client = daemons.connect(small, host_id="elsewhere", node="small")
    client.put("v", data := noise(30 * MIB))
    assert client.get("v") == data
    eventually(lambda: sorted(node.usage.memory_bytes > 0 for node in status(client)) == [0, 1])


@pytest.mark.usefixtures("small_stripes")
def test_a_write_in_stripes_whose_last_answer_is_lost_is_counted_once(
    cluster, client, namespace, monkeypatch
):
    next_answer, lost = Connection.next_answer, []

    async def lose_a_commit(self):
        if (answer := await next_answer(self)).result(Append.reply_type) and not lost:
            lost.append(answer)
            raise LinkError("the answer was lost")
        return answer

    monkeypatch.setattr(Connection, "next_answer", lose_a_commit)
    with cluster.connect(namespace=namespace, host_id="elsewhere") as far:
        assert far.put("v", data := noise(20 * MIB)) == 1
    assert lost
    assert client.get("v") == data


def test_a_replica_goes_on_where_each_of_its_stripes_was_cut(daemons, stack):
    registry, proxy = daemons.start("--registry-only"), stack.enter_context(Proxy())
    join = "--join", registry.address
    first = daemons.start(*join, "--advertise", proxy.address, "--host-id", "first")
    proxy.target = first.address
    daemons.start(*join, "--host-id", "second")
    client = daemons.connect(registry, host_id="first")
    for fault, place in [("cut", 3 * MIB), ("flip", 9 * MIB)]:
        proxy.spoil("down", place, fault)
    client.put("v", data := noise(16 * MIB), replicas=2)
    assert not proxy.faults
    first.kill()
    assert daemons.connect(registry, host_id="second").get("v") == data


async def test_segments_may_overtake_each_other_only_as_far_as_they_say(connect):
    own, me, data = await connect(), connect.incarnation, noise(3000)
    await append(own, me, 1, 0, b"")
    for offset in (2000, 1000, 2000, 0):
        await append(own, me, 1, offset, data[offset : offset + 1000], offset)
    assert await (await ask(own, me, 1, 3000))() == data
    await append(own, me, 1, 4000, b"early", 1000)
    with pytest.raises(ProtocolError, match="cannot go on at 5000"):
        await append(await connect(), me, 1, 5000, b"too early", 1000)
    await own.call(Discard(me, 1))


async def test_memory_that_is_reused_while_the_system_sends_it_fails_its_checksum(connect):
    own, me, size_bytes = await connect(), connect.incarnation, 512 * KIB + MIB
    await append(own, me, 1, 0, data := noise(size_bytes))
    take = await ask(reader := await connect(), me, 1, size_bytes)
    await reader.stream.wait_for_data(10)
    await own.call(Discard(me, 1))
    await append(own, me, 2, 0, noise(size_bytes, seed=1))
    with contextlib.suppress(CorruptionError):  # A system that has copied the pages gives no error.
        assert await take() == data
    await own.call(Discard(me, 2))


async def test_frozen_readers_of_memory_hold_up_no_other_and_are_not_cut(connect):
    own, me = await connect(), connect.incarnation
    await append(own, me, 1, 0, data := noise(24 * MIB))
    frozen = [await ask(await connect(), me, 1, len(data)) for _ in range(70)]
    for take in (await ask(own, me, 1, len(data)), frozen[0], frozen[-1]):
        assert await take() == data
    await own.call(Discard(me, 1))
