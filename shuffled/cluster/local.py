"""A cluster of child processes on this machine."""

import secrets
import socket
from typing import Any, Self

from shuffled.base.address import Address
from shuffled.base.checks import check_int
from shuffled.base.environment import default_host_id
from shuffled.client import blocking
from shuffled.client.admin import Admin
from shuffled.net.connection import MAX_UNAUTHENTICATED
from shuffled.server.child import Child, check_options

_ANY_PORT = "127.0.0.1:0"


class LocalNode:
    """This is one daemon of a `LocalCluster`, which a test can kill and restart."""

    def __init__(self, flags: dict[str, Any], token: str, children: dict[str, Child]) -> None:
        """The node keeps its current process in `children`, from where the cluster stops it."""
        self._flags = flags
        self._token = token
        self._children = children
        children[self.name] = Child(flags, token)

    def __repr__(self) -> str:
        return f"<local node {self.name!r}, pid {self.pid}>"

    @property
    def name(self) -> str:
        """The node's name, as in `Client.nodes`."""
        return str(self._flags["name"])

    @property
    def pid(self) -> int:
        """The id of the node's current process."""
        return self._children[self.name].pid

    def kill(self) -> None:
        """End the process as a crash would."""
        self._children[self.name].kill()

    def restart(self) -> None:
        """Kill it if it runs, and start a new incarnation with the same port and directory."""
        old = self._children[self.name]
        old.kill()
        self._flags["listen"] = str(getattr(old, "address", self._flags["listen"]))
        self._children[self.name] = new = Child(self._flags, self._token)
        new.wait_until_ready()
        old.stop()


class LocalCluster:
    """This runs a registry and some nodes on this machine, for trying things out and for tests.

    They listen on loopback with a fresh token. They end with `close`, at the end of a `with`, or
    when this process ends in any way.

    Args:
        nodes: How many nodes to start.
        **node_options: The flags of `shuffled serve`, such as `memory="256MiB"`.

    Attributes:
        address: The registry's `host:port`.
        token: The cluster's shared secret.
        nodes: The nodes, which a test can kill and restart.
    """

    def __init__(self, nodes: int = 2, **node_options: Any) -> None:
        count = check_int(nodes, "nodes", 0, 1024)
        check_options(node_options, taken=("join", "registry_only", "listen", "advertise"))
        lease = node_options.pop("lease", None)
        prefix = node_options.pop("name", None) or "node"
        self.token = secrets.token_urlsafe(24)
        self.nodes: list[LocalNode] = []
        self._children: dict[str, Child] = {}
        self._tls = {flag: node_options.get(flag) for flag in ("tls_cert", "tls_key", "tls_ca")}
        flags = {"listen": _ANY_PORT, "registry_only": True, "lease": lease, **self._tls}
        # With the port bound here, the nodes need not wait for the registry to start.
        with socket.create_server(("127.0.0.1", 0), backlog=MAX_UNAUTHENTICATED) as listening:
            self.address = str(Address(*listening.getsockname()))
            self._registry = Child(flags, self.token, listening=listening)
        try:
            flags = {"host_id": default_host_id(), **node_options}
            flags |= {"listen": _ANY_PORT, "join": self.address}
            for number in range(count):
                named = {**flags, "name": f"{prefix}-{number}"}
                self.nodes.append(LocalNode(named, self.token, self._children))
            self._registry.wait_until_ready()
            for child in self._children.values():
                child.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<local cluster at {self.address}, {len(self.nodes)} nodes>"

    def connect(self, **options: Any) -> blocking.Client:
        """Connect to this cluster.

        Args:
            **options: The arguments of `shuffled.connect`.

        Returns:
            A client, which keeps the cluster from being collected.
        """
        tls = self._tls if options.get("serve") else {"tls_ca": self._tls["tls_ca"]}
        client = blocking.connect(self.address, **{"token": self.token, **tls, **options})
        Admin(client).keep_alive(self)  # `LocalCluster().connect()` must not end the cluster.
        return client

    def close(self) -> None:
        """Stop the nodes and the registry at once, and delete their data."""
        for child in self._children.values():
            child.ask_to_stop()
        for child in self._children.values():
            child.stop()
        self._registry.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
