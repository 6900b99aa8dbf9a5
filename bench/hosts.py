"""A cluster on this machine whose nodes count as different hosts."""

import contextlib
import secrets
from dataclasses import dataclass

import shuffled
from shuffled.server.child import Child

NODES = 2
ELSEWHERE = NODES  # a host without a node: all that it reads crosses TCP, every time


@dataclass(frozen=True)
class Cluster:
    address: str
    token: str
    registry_pid: int
    node_pids: list[int]

    def connect(self, host, **options):
        """A client on the host of node number `host`, to which it then writes."""
        return shuffled.connect(self.address, token=self.token, host_id=_host_id(host), **options)


def _host_id(number):
    return f"host-{number}"


@contextlib.contextmanager
def cluster(**node_options):
    token = secrets.token_urlsafe()
    with contextlib.ExitStack() as stack:

        def start(**flags):
            child = Child({"listen": "127.0.0.1:0", **flags}, token)
            stack.callback(child.stop)
            child.wait_until_ready()
            return child

        registry = start(registry_only=True)
        address = str(registry.address)
        nodes = [start(join=address, host_id=_host_id(n), **node_options) for n in range(NODES)]
        yield Cluster(address, token, registry.pid, [node.pid for node in nodes])
