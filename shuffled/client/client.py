"""The client, for asyncio."""

import builtins
import dataclasses
import os
import secrets
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from shuffled import config
from shuffled.client import draining, launcher, named
from shuffled.client.dataset import Dataset
from shuffled.client.handle import Handle, make_spec
from shuffled.client.named import Progress
from shuffled.client.session import Options, Session
from shuffled.client.shuffle import Shuffle, check_rule
from shuffled.config import Address, Compression, FilePath
from shuffled.errors import CLOSED, DeadlineError, ShuffledError, again
from shuffled.registry import messages as m
from shuffled.rows import values
from shuffled.tasks import in_thread
from shuffled.wire.tls import Credentials

H = TypeVar("H", bound=Handle[Any])


@dataclass(frozen=True)
class Node:
    name: str
    ip: str
    port: int
    incarnation: str
    state: str
    host_id: str


async def connect(
    address: str | None = None,
    *,
    token: str | None = None,
    namespace: str | None = None,
    timeout: float = config.DEFAULT_TIMEOUT_S,
    compression: Compression = "auto",
    tls_ca: FilePath | None = None,
    node: str | None = None,
    serve: bool = False,
    **node_options: Any,
) -> "Client":
    """Connect to the registry at `address`, else at SHUFFLED_REGISTRY.

    `timeout` is the default for every wait, this one included. Writes go to the daemons on this
    host, or to all where it has none; `node` names one to prefer. With `serve=True` they go to a
    node of this client's own, which takes the flags of `shuffled serve` as `node_options`.
    """
    if (address := address or os.environ.get("SHUFFLED_REGISTRY") or None) is None:
        raise ValueError(
            "no registry to connect to: pass its address or set SHUFFLED_REGISTRY; "
            "to try things on one machine, use shuffled.LocalCluster()"
        )
    if token is None:
        token = config.find_token(node_options.pop("token_file", None))
    elif not isinstance(token, str):
        raise TypeError(f"token must be text, not {type(token).__name__}")
    launcher.check_options(node_options, taken=("join", "registry_only", "lease"))
    if not serve and (of_node := node_options.keys() - {"host_id"}):
        raise TypeError(f"{min(of_node)!r} is an option of a node: it needs serve=True")
    host_id = node_options.get("host_id")
    if namespace is None:
        namespace = os.environ.get("SHUFFLED_NAMESPACE") or config.DEFAULT_NAMESPACE
    tls_ca = tls_ca or os.environ.get("SHUFFLED_TLS_CA") or None
    if serve and tls_ca:
        node_options["tls_ca"] = tls_ca
        for option in ("tls_cert", "tls_key"):
            node_options.setdefault(option, os.environ.get(f"SHUFFLED_{option.upper()}"))
            if not node_options[option]:
                raise ValueError("under TLS, a node of its own needs tls_cert= and tls_key= too")
    options = Options(
        address=Address.parse(address, "the registry's address"),
        credentials=Credentials.load((token or "").strip() or None, tls_ca),
        namespace=config.check_name(namespace, "namespace"),
        timeout_s=config.check_seconds(timeout, "timeout"),
        compression=config.check_compression(compression),
        node=None if node is None else config.check_name(node, "node"),
        own_host_id=None if host_id is None else config.check_name(host_id, "host_id"),
    )
    client = Client(options)
    try:
        session = client._session()
        await session.registry.connected(session.deadline("connecting"))
        if serve:
            await client._start_node(node_options)
    except BaseException:
        await client._end()
        raise
    return client


class Client:
    """Made by `connect`. A pickled or forked copy connects by itself, and owns nothing of this."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._current: Session | None = None
        self._child: launcher.Child | None = None
        self._cluster: object = None  # a LocalCluster, which lives as long as its clients
        self._closed: ShuffledError | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Client, (dataclasses.replace(self._options, own_host_id=None),)

    def __repr__(self) -> str:
        return f"<client of {self._options.address}, namespace {self._options.namespace!r}>"

    def _session(self) -> Session:
        if self._closed:
            raise again(self._closed)
        if self._current is None or not self._current.is_here:
            if self._current is not None:
                self._current.close_soon()
            self._current = Session(self._options)
            weakref.finalize(self, self._current.close_soon).atexit = False
        return self._current

    async def _start_node(self, node_options: dict[str, Any]) -> None:
        flags = {"host_id": config.default_host_id(), **node_options}
        flags["join"] = str(self._options.address)
        self._child = child = launcher.Child(flags, self._options.credentials.token, private=True)
        await in_thread(child.wait_until_ready)
        self._session().placement.adopt(child.incarnation)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
        elif issubclass(kind, Exception):
            await self._close(linger=False)  # others may be waiting for what will now never come
        else:
            await self._end()

    async def close(self) -> None:
        """End this client's connections, and its own node if it has one.

        That node first hands its last copies to another. If there is none, it stays until the other
        clients of the namespace are closing too, or the timeout ends.
        """
        await self._close(linger=True)

    async def _close(self, linger: bool) -> None:
        try:
            if self._child is not None and self._child.is_ours and not self._closed:
                session, self._closed = self._session(), CLOSED
                await draining.hand_over(session, self._child.incarnation, linger=linger)
        finally:
            await self._end()

    async def _interrupt(self, reason: ShuffledError) -> None:
        """Fail every running and later call with this."""
        self._closed = self._closed or reason
        if self._current is not None and self._current.is_here:
            await self._current.close(self._closed)
        elif self._current is not None:
            self._current.close_soon()

    async def _end(self) -> None:
        await self._interrupt(CLOSED)
        if self._child is not None:
            await in_thread(self._child.stop)

    async def nodes(self) -> builtins.list[Node]:
        """The nodes that answer the registry, whether they are live or draining."""
        return [_public(each) for each in await self._statuses() if each.state != "suspect"]

    async def wait_for_nodes(self, n: int, timeout: float | None = None) -> builtins.list[Node]:
        """Wait until at least `n` nodes are live, and return them."""
        n, session = config.check_int(n, "n", 0, 2**31), self._session()
        deadline, most = session.deadline(f"waiting for {n} nodes", timeout), 0
        wait_s = 0.0
        while True:
            found = await session.registry.call(m.ListNodes(n, wait_s=wait_s), deadline)
            live = sorted((s for s in found if s.state == "live"), key=lambda s: s.info.name)
            if len(live) >= n:
                return [_public(status) for status in live]
            if len(live) > most:
                most = len(live)
                deadline.progress()
            state = f"{len(live)} came" + "".join(f", {status.info}" for status in live)
            if deadline.expired:
                raise DeadlineError(f"{deadline.summary(state)}; look at the others' logs")
            deadline.report(state)
            wait_s = min(deadline.poll_s, config.HEARTBEAT_S)

    async def shuffle(
        self,
        name: str,
        *,
        maps: int,
        partitions: int,
        by: str | Sequence[str] | None = None,
        seed: int | None = None,
        schema: Any = None,
        replicas: int | None = None,
        ttl: float | None = None,
    ) -> Shuffle:
        """Create a shuffle, or open it. What an opener leaves out is inherited."""
        maps = config.check_int(maps, "maps", 1, config.MAX_MAPS)
        partitions = config.check_int(partitions, "partitions", 1, config.MAX_PARTITIONS)
        rule = check_rule(by, seed)
        spec = make_spec(
            "shuffle", schema, replicas, ttl, outputs=maps, partitions=partitions, **rule
        )
        return await self._open(Shuffle, name, spec, may_create=True)

    async def dataset(
        self,
        name: str,
        *,
        shards: int | None = None,
        fingerprint: str | None = None,
        schema: Any = None,
        replicas: int | None = None,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Dataset:
        """Create a dataset, or open it. Without `shards`, this waits for its creator.

        `fingerprint` names this version of the data. What an opener leaves out is inherited.
        """
        outputs = 1 if shards is None else config.check_int(shards, "shards", 1, config.MAX_MAPS)
        if fingerprint is not None:
            config.check_name(fingerprint, "fingerprint", 0)
        spec = make_spec("dataset", schema, replicas, ttl, outputs=outputs, fingerprint=fingerprint)
        return await self._open(Dataset, name, spec, timeout, may_create=shards is not None)

    async def _open(
        self,
        kind: type[H],
        name: str,
        spec: m.Spec,
        timeout: float | None = None,
        *,
        may_create: bool,
    ) -> H:
        session = self._session()
        key, deadline = session.name(name), session.deadline(f"opening {name!r}", timeout)
        nonce = secrets.token_bytes(16) if may_create else None
        request = m.Open(key, spec, nonce, session.new_hold())
        try:
            while (opened := await session.registry.call(request, deadline)) is None:
                state = f"nobody has created it in namespace {key.namespace!r}"
                if deadline.expired:
                    raise DeadlineError(f"{deadline.summary(state)}; to create it, pass shards")
                deadline.report(state)
                await session.registry.call(m.AwaitName(key, 0, wait_s=deadline.poll_s), deadline)
            handle = kind(self, name, opened)
        except BaseException:
            session.unhold(request.hold)
            raise
        handle._bind(session, request.hold)
        return handle

    async def put(
        self,
        name: str,
        value: Any,
        *,
        overwrite: bool = False,
        replicas: int | None = None,
        ttl: float | None = None,
    ) -> int:
        """Store a value under a name, and return its version."""
        block = named.new_block(session := self._session(), name, overwrite, replicas, ttl)
        return await named.put(session, block, lambda: values.write_value(value))

    async def get(self, name: str, timeout: float | None = None) -> Any:
        """The newest value of a name. Waits until there is one."""
        return (await self.latest(name, None, timeout))[1]

    async def latest(
        self, name: str, after: int | None = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """`(version, value)`. Waits until there is a version newer than `after`."""
        return await named.get(self._session(), name, after, timeout)

    async def put_file(
        self,
        name: str,
        path: FilePath,
        *,
        overwrite: bool = False,
        replicas: int | None = None,
        ttl: float | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Store a file's bytes, and return their version. `progress` gets (done, total) bytes."""
        block = named.new_block(session := self._session(), name, overwrite, replicas, ttl)
        return await named.put_file(session, block, Path(path), progress)

    async def get_file(
        self,
        name: str,
        path: FilePath,
        *,
        timeout: float | None = None,
        progress: Progress | None = None,
    ) -> int:
        """Write the newest bytes of a name to `path`, whole or not at all. Returns the version."""
        return await named.get_file(self._session(), name, Path(path), timeout, progress)

    async def _statuses(self) -> builtins.list[m.NodeStatus]:
        session = self._session()
        return await session.placement.refresh(session.deadline("listing nodes"))

    async def _entries(self, prefix: str, namespace: str | None) -> builtins.list[m.Entry]:
        request = m.ListNames(namespace, config.check_name(prefix, "prefix", 0))
        session = self._session()
        entries = await session.registry.call(request, session.deadline("listing names"))
        return sorted(entries, key=lambda entry: (entry.name.namespace, entry.name.name))

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """The names in this namespace, of blocks, shuffles and datasets alike, in order."""
        return [entry.name.name for entry in await self._entries(prefix, self._options.namespace)]

    async def delete(self, name: str) -> bool:
        """Free a block, a shuffle or a dataset by its name. Returns whether there was one."""
        session = self._session()
        deadline = session.deadline(f"deleting {name!r}")
        # In two steps, so that a request that is sent twice cannot delete a later use of the name.
        if found := await session.registry.call(m.Lookup(session.name(name)), deadline):
            await session.registry.call(m.Release(found.collection), deadline)
        return found is not None

    async def stats(self) -> dict[str, int]:
        """This client's counters, in this process."""
        session = self._current if self._closed and self._current else self._session()
        return dataclasses.asdict(session.counters)


def _public(status: m.NodeStatus) -> Node:
    info = status.info
    return Node(info.name, info.ip, info.port, info.incarnation, status.state, info.host_id)
