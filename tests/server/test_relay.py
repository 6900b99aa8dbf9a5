"""The relay, with nodes that advertise a port on which nothing listens."""

import concurrent.futures
import os
import signal

import pytest

import shuffled
from shuffled.base.address import Address
from shuffled.base.errors import StaleError
from shuffled.base.units import MIB
from shuffled.net.connection import Connection
from shuffled.net.credentials import Credentials
from shuffled.protocol.node import OpenTunnel
from tests.limits import command_with
from tests.support import (
    TOKEN,
    UNCACHED_BYTES,
    Proxy,
    assert_whole,
    fill,
    free_port,
    noise,
    numbered,
)

pytestmark = pytest.mark.usefixtures("over_tcp")


@pytest.fixture
def registry(daemons):
    registry = daemons.start("--registry-only", "--lease", 4)
    for _ in range(2):
        daemons.start("--join", registry.address, "--advertise", f"127.0.0.1:{free_port()}")
    return registry


def test_reads_writes_and_replicas_are_relayed_and_the_log_says_so_once(daemons, registry, caplog):
    client = daemons.connect(registry)
    assert_whole(fill(client, replicas=2, rows=100_000), 100_000)
    assert caplog.text.count("relaying through the registry") == 1


def test_a_transfer_survives_cuts_of_a_port_forward(daemons, registry, stack):
    forward = stack.enter_context(Proxy(registry.address))
    client = daemons.connect(forward)
    shuffle = client.shuffle("s", maps=1, partitions=3, by="key")
    for direction in ("up", "down"):
        for place in (3 * MIB, 20 * MIB):
            forward.spoil(direction, place, "cut")

    def batches():
        yield {name: column[:1_000_000] for name, column in numbered(0, 2_000_000).items()}
        forward.cut_all()
        yield {name: column[1_000_000:] for name, column in numbered(0, 2_000_000).items()}

    forward.spoil("down", MIB, "flip")
    shuffle.write(0, batches())
    client.put("v", data := noise(40 * MIB))
    assert_whole(shuffle, 2_000_000)
    assert client.get("v") == data
    assert not forward.faults


def test_a_busy_relay_starves_no_heartbeat(daemons, registry):
    client = daemons.connect(registry)
    client.put("v", data := noise(8 * MIB))
    with concurrent.futures.ThreadPoolExecutor(48) as pool:
        reads = [pool.submit(lambda: client.get("v") == data) for _ in range(200)]
        while not reads[-1].done():
            assert len(client.nodes()) == 2
        assert all(read.result() for read in reads)
    assert registry.log.read_text().count(" joined as ") == 2


def test_idle_tunnels_make_way_at_the_limit(daemons):
    registry = daemons.start("--registry-only", command=command_with(MAX_TUNNELS=2))
    daemons.start("--join", registry.address, "--advertise", f"127.0.0.1:{free_port()}")
    assert [daemons.connect(registry).put("v", n, overwrite=True) for n in range(4)] == [1, 2, 3, 4]


async def test_the_relay_reaches_registered_nodes_only(registry):
    address = Address.parse(registry.address, "registry")
    connection = await Connection.connect(address, "relay", Credentials.load(TOKEN), 10)
    with pytest.raises(StaleError, match="no such live node"), connection.exchange():
        await connection.call(OpenTunnel(registry.address))
    with pytest.raises(shuffled.AuthError):
        await Connection.connect(address, "relay", Credentials.load("wrong"), 10)


def test_a_node_that_no_route_reaches_is_named(daemons, registry):
    client = daemons.connect(registry)
    client.put("v", bytes(UNCACHED_BYTES))
    for node in daemons.started[1:]:
        os.kill(node.pid, signal.SIGSTOP)
    with pytest.raises(shuffled.UnreachableError, match="block 'v'.*node '"):
        daemons.connect(registry).get("v", timeout=0)
