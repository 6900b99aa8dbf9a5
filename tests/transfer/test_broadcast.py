import concurrent.futures
import signal

import pytest

from shuffled.base.units import MIB
from tests.support import Proxy, eventually, noise, status

DATA = noise(4 * MIB)


@pytest.fixture
def holder(daemons, stack):
    """A registry, and the proxy in front of a node on another host that has the block."""
    registry, proxy = daemons.start("--registry-only"), stack.enter_context(Proxy())
    flags = ["--advertise", proxy.address, "--host-id", "far"]
    proxy.target = daemons.start("--join", registry.address, *flags).address
    daemons.connect(registry).put("weights", DATA)
    return registry, proxy


def test_the_ranks_of_one_host_cross_the_network_once(daemons, holder):
    registry, proxy = holder
    daemons.start("--join", registry.address)
    clients = [daemons.connect(registry) for _ in range(4)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda client: client.get("weights"), clients)) == [DATA] * 4
    assert len(DATA) < proxy.passed["down"] < 1.1 * len(DATA)
    clients[0].put("weights", b"newer", overwrite=True)
    eventually(lambda: sum(node.usage.copies for node in status(clients[0])) == 1)


def test_a_reader_whose_own_node_is_frozen_reads_directly(daemons, holder):
    registry, _ = holder
    daemons.start("--join", registry.address).process.send_signal(signal.SIGSTOP)
    assert daemons.connect(registry).get("weights") == DATA
