"""A cluster on this machine whose nodes count as different hosts."""

import contextlib
import itertools
import secrets
import tempfile
from dataclasses import dataclass
from pathlib import Path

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
    tls_ca: Path | None

    def connect(self, host, **options):
        """A client on the host of node number `host`, to which it then writes."""
        options |= {"token": self.token, "tls_ca": self.tls_ca, "host_id": _host_id(host)}
        return shuffled.connect(self.address, **options)


def _host_id(number):
    return f"host-{number}"


@contextlib.contextmanager
def certified():
    """Give the paths of a CA, and of a certificate for 127.0.0.1 and its key, as flags."""
    import trustme

    leaf = (authority := trustme.CA()).issue_cert("127.0.0.1")
    pems = {"ca": authority.cert_pem, "cert": leaf.cert_chain_pems[0], "key": leaf.private_key_pem}
    with tempfile.TemporaryDirectory() as folder:
        for name, pem in pems.items():
            pem.write_to_path(Path(folder, name))
        yield {f"tls_{name}": Path(folder, name) for name in pems}


@contextlib.contextmanager
def cluster(ip="127.0.0.1", first_port=0, tls=False, **node_options):
    token, ports = secrets.token_urlsafe(), itertools.count(first_port, bool(first_port))
    with contextlib.ExitStack() as stack:
        files = stack.enter_context(certified()) if tls else {}

        def start(**flags):
            child = Child({"listen": f"{ip}:{next(ports)}", **files, **flags}, token)
            stack.callback(child.stop)
            child.wait_until_ready()
            return child

        registry = start(registry_only=True)
        address = str(registry.address)
        nodes = [
            start(join=address, name=str(n), host_id=_host_id(n), **node_options)
            for n in range(NODES)
        ]
        yield Cluster(
            address, token, registry.pid, [node.pid for node in nodes], files.get("tls_ca")
        )
