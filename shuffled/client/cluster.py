"""A cluster of child processes on this machine."""

import secrets
import socket
from typing import Any, Self

from shuffled import config
from shuffled.client import blocking, launcher
from shuffled.client.launcher import Child

_ANY_PORT = "127.0.0.1:0"


class LocalNode:
    """One daemon of a `LocalCluster`."""

    def __init__(self, flags: dict[str, Any], token: str) -> None:
        self._flags = flags
        self._token = token
        self._child = Child(flags, token)

    def __repr__(self) -> str:
        return f"<local node {self.name!r}, pid {self.pid}>"

    @property
    def name(self) -> str:
        return str(self._flags["name"])

    @property
    def pid(self) -> int:
        return self._child.pid

    def kill(self) -> None:
        """End the process as a crash would."""
        self._child.kill()

    def restart(self) -> None:
        """Kill it if it runs, and start a new incarnation with the same port and directory."""
        old = self._child
        old.kill()
        self._flags["listen"] = str(getattr(old, "address", self._flags["listen"]))
        self._child = Child(self._flags, self._token)
        self._child.wait_until_ready()
        old.stop()


class LocalCluster:
    """A registry and `nodes` daemons on loopback, with a fresh token. They end with this process.

    `node_options` are the flags of `shuffled serve`, such as `memory="256MiB"`.
    """

    def __init__(self, nodes: int = 2, **node_options: Any) -> None:
        count = config.check_int(nodes, "nodes", 0, 1024)
        launcher.check_options(node_options, taken=("join", "registry_only", "listen", "advertise"))
        lease = node_options.pop("lease", None)
        prefix = node_options.pop("name", None) or "node"
        self.token = secrets.token_urlsafe(24)
        self.nodes: list[LocalNode] = []
        self._tls = {flag: node_options.get(flag) for flag in ("tls_cert", "tls_key", "tls_ca")}
        flags = {"listen": _ANY_PORT, "registry_only": True, "lease": lease, **self._tls}
        # With the port bound here, the nodes need not wait for the registry to start.
        with socket.create_server(("127.0.0.1", 0), backlog=config.MAX_STRANGERS) as listening:
            self.address = str(config.Address(*listening.getsockname()))
            self._registry = Child(flags, self.token, listening=listening)
        try:
            flags = {"host_id": config.default_host_id(), **node_options}
            flags |= {"listen": _ANY_PORT, "join": self.address}
            for number in range(count):
                self.nodes.append(LocalNode({**flags, "name": f"{prefix}-{number}"}, self.token))
            self._registry.wait_until_ready()
            for node in self.nodes:
                node._child.wait_until_ready()
        except BaseException:
            self.close()
            raise

    def __repr__(self) -> str:
        return f"<local cluster at {self.address}, {len(self.nodes)} nodes>"

    def connect(self, **options: Any) -> blocking.Client:
        """A client of this cluster. `options` are those of `shuffled.connect`."""
        tls = self._tls if options.get("serve") else {"tls_ca": self._tls["tls_ca"]}
        client = blocking.connect(self.address, **{"token": self.token, **tls, **options})
        client._inner._cluster = self  # else `LocalCluster().connect()` would end the cluster
        return client

    def close(self) -> None:
        for node in self.nodes:
            node._child.ask_to_stop()
        for node in self.nodes:
            node._child.stop()
        self._registry.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
