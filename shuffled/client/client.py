"""The client, for asyncio."""

import builtins
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from shuffled.base.address import Address, Addresses
from shuffled.base.checks import (
    FilePath,
    Unstated,
    check_int,
    check_name,
    check_seconds,
    check_seed,
)
from shuffled.base.deadline import DEFAULT_TIMEOUT_S
from shuffled.base.environment import default_host_id
from shuffled.base.errors import CLOSED
from shuffled.base.tasks import in_thread
from shuffled.base.tokens import find_token
from shuffled.base.units import parse_size
from shuffled.client import block
from shuffled.client.block import OnProgress
from shuffled.client.core import draining
from shuffled.client.core.handle import pack_schema
from shuffled.client.core.reference import open_name
from shuffled.client.core.session import Connector, Options
from shuffled.client.dataset.from_files import find_corpus, load_dataset, open_stream
from shuffled.client.dataset.handle import Dataset
from shuffled.client.queue.handle import Queue, open_queue
from shuffled.client.shuffle.handle import Shuffle, check_by
from shuffled.client.stream import Stream
from shuffled.client.weights.handle import Weights
from shuffled.loader.windows import ShardLayout, default_window_bytes
from shuffled.net.credentials import Credentials
from shuffled.net.shared_memory import is_enabled
from shuffled.protocol import registry as m
from shuffled.protocol.codec import replace
from shuffled.protocol.common import MAX_MAPS, NodeStatus, check_replicas, check_ttl
from shuffled.protocol.frames import Compression, check_compression
from shuffled.protocol.kinds import queue, weights
from shuffled.protocol.kinds.dataset import DatasetSpec
from shuffled.protocol.kinds.shuffle import MAX_PARTITIONS, ShuffleSpec
from shuffled.protocol.kinds.weights import MAX_KEEP, WeightsSpec
from shuffled.protocol.registry import DEFAULT_NAMESPACE, HEARTBEAT_S
from shuffled.rows.stored import values
from shuffled.server.child import Child, check_options

DEFAULT_KEEP: int = Unstated(weights.DEFAULT_KEEP)
DEFAULT_CAPACITY: int = Unstated(queue.DEFAULT_CAPACITY)
DEFAULT_REPLICAS: int = Unstated(1)


@dataclass(frozen=True)
class Node:
    """This describes a node of the cluster, as `Client.nodes` lists it.

    Attributes:
        name: What messages call the node.
        ip: The address at which peers reach it.
        port: Its port at that address.
        incarnation: The id of this run of the node. A restart gives it a new one.
        state: "live", or "draining" while it hands its data to other nodes.
        host_id: Which machine it is on.
    """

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
    timeout: float = DEFAULT_TIMEOUT_S,
    compression: Compression = "auto",
    tls_ca: FilePath | None = None,
    node: str | None = None,
    serve: bool = False,
    shared_memory: bool | None = None,
    **node_options: Any,
) -> "Client":
    """Connect to a cluster. Close the client when you are done, or use it in a `with`.

    Args:
        address: The registry's `host:port`. For a registry with standbys, give all of their
            addresses, with commas between them. By default `SHUFFLED_REGISTRY`.
        token: The cluster's shared secret. By default `SHUFFLED_TOKEN`, or else the contents of the
            file `SHUFFLED_TOKEN_FILE`, which is read again when it changes. For a daemon on
            loopback, the last resort is the token that `shuffled serve` has created for this user.
        namespace: Where this client's names live. By default `SHUFFLED_NAMESPACE`, or "default".
        timeout: Seconds without progress after which a wait ends. It is the default for all of the
            client's calls, and also limits the wait for the registry to start.
        compression: "lz4" compresses all data that gets smaller by it, and "none" never does.
            "auto" compresses only on links that it makes faster, and never on loopback.
        tls_ca: The file of the cluster's certificate authority, if the cluster uses TLS. By default
            `SHUFFLED_TLS_CA`.
        node: The name of a node that writes prefer while it is live and has room. Otherwise they
            are spread over the daemons on this host, or over all daemons if it has none.
        serve: Start a node of this client's own, as a child process, and write to it. The node
            hands its data to other nodes and ends when the client is closed.
        shared_memory: Whether data goes to and from the nodes on this host through memory that
            both map, where that is possible. By default it does, unless `SHUFFLED_SHARED_MEMORY`
            is 0.
        **node_options: With `serve=True`, the flags of `shuffled serve` other than `join`,
            `registry_only` and `lease`, such as `memory="1GiB"`. `host_id` and `token_file` also
            work without `serve`.

    Returns:
        A client that has reached the registry.

    Raises:
        UnreachableError: The registry did not answer in time.
        AuthError: The registry has another token, or its certificate is not trusted.
    """
    if (address := address or os.environ.get("SHUFFLED_REGISTRY") or None) is None:
        raise ValueError(
            "no registry to connect to: pass its address or set SHUFFLED_REGISTRY; "
            "to try things on one machine, use shuffled.LocalCluster()"
        )
    if not isinstance(token, str | Credentials | None):  # `start_nodes` passes the second.
        raise TypeError(f"token must be text, not {type(token).__name__}")
    token_file = node_options.pop("token_file", None) if token is None else None
    check_options(node_options, taken=("join", "registry_only", "lease"))
    if not serve and (of_node := node_options.keys() - {"host_id"}):
        raise TypeError(f"{min(of_node)!r} is an option of a node: it needs serve=True")
    if shared_memory not in (None, False, True):
        raise TypeError(f"shared_memory must be True, False or None, not {shared_memory!r}")
    host_id = node_options.get("host_id")
    if namespace is None:
        namespace = os.environ.get("SHUFFLED_NAMESPACE") or DEFAULT_NAMESPACE
    tls_ca = tls_ca or os.environ.get("SHUFFLED_TLS_CA") or None
    if serve and tls_ca:
        node_options["tls_ca"] = tls_ca
        for option in ("tls_cert", "tls_key"):
            node_options.setdefault(option, os.environ.get(f"SHUFFLED_{option.upper()}"))
            if not node_options[option]:
                raise ValueError("under TLS, a node of its own needs tls_cert= and tls_key= too")
    addresses = Addresses.parse(address, "the registry's address")
    options = Options(
        addresses=addresses,
        credentials=_credentials(token, token_file, tls_ca, addresses),
        namespace=check_name(namespace, "namespace"),
        timeout_s=check_seconds(timeout, "timeout"),
        compression=check_compression(compression),
        node=None if node is None else check_name(node, "node"),
        own_host_id=None if host_id is None else check_name(host_id, "host_id"),
        shared_memory=is_enabled() if shared_memory is None else bool(shared_memory),
    )
    client = Client(connector := Connector(options))
    try:
        session = connector.session()
        await session.registry.connected(session.deadline("connecting"))
        if serve:
            await client._start_node(node_options)
        if node is not None:
            await session.check_preferred_node()
    except BaseException:
        await client._end()
        raise
    return client


def _credentials(
    token: str | Credentials | None, file: FilePath | None, tls_ca: FilePath | None, of: Addresses
) -> Credentials:
    if isinstance(token, Credentials):
        return token
    secret = find_token(file) if token is None else token.strip()
    is_local = all(each.is_loopback for each in of)
    return Credentials.load(secret or None, tls_ca, is_for_local_daemon=is_local)


class Client:
    """A client opens, stores and lists the data of one cluster. `connect` makes one.

    A client can be pickled, and it survives a fork. The copy connects on first use, and closing it
    closes nothing of the original. In place of the token, a pickle holds a key that opens the
    cluster for a day.
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._child: Child | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return Client, (self._connector,)

    def __repr__(self) -> str:
        options, state = self._connector.options, "closed " if self._connector.closed else ""
        return f"<{state}client of {options.addresses}, namespace {options.namespace!r}>"

    async def _start_node(self, node_options: dict[str, Any]) -> None:
        flags = {"host_id": default_host_id(), **node_options}
        flags["join"] = str(self._connector.options.addresses)
        token = self._connector.options.credentials.token_for_node()
        places = [*self._connector.options.addresses]
        places += [Address.parse(flags["listen"], "listen")] if flags.get("listen") else []
        if token is None and all(each.is_loopback for each in places):
            flags["insecure"] = True  # as the registry is
        self._child = child = Child(flags, token, private=True)
        self._connector.owned.append(child)
        await in_thread(child.wait_until_ready)
        self._connector.session().placement.adopt(child.incarnation)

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

        Calls that are waiting fail. The client's own node first hands its data to another node. If
        there is none, the node stays until the other clients of the namespace are closing too, or
        until the timeout ends.
        """
        await self._close(linger=True)

    async def _close(self, linger: bool) -> None:
        try:
            if self._child is not None and self._child.is_ours and not self._connector.closed:
                session, self._connector.closed = self._connector.session(), CLOSED
                await draining.hand_over(session, self._child.incarnation, linger=linger)
        finally:
            await self._end()

    async def _end(self) -> None:
        await self._connector.close()
        if self._child is not None:
            await in_thread(self._child.stop)

    async def nodes(self) -> builtins.list[Node]:
        """List the nodes of the cluster.

        Returns:
            The nodes that answer the registry, whether they are live or draining, sorted by name.
        """
        statuses = await self._connector.session().list_nodes()
        return [_public(each) for each in statuses if each.state != "suspect"]

    async def wait_for_nodes(self, n: int, timeout: float | None = None) -> builtins.list[Node]:
        """Wait until enough nodes are live.

        Args:
            n: How many nodes are needed.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            All live nodes, sorted by name.

        Raises:
            DeadlineError: Too few nodes came. The message names those that did.
        """
        n, session = check_int(n, "n", 0, 2**31), self._connector.session()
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
            deadline.check(state, "look at the others' logs")
            wait_s = min(deadline.poll_s, HEARTBEAT_S)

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
        """Create a shuffle, or open it if it exists, so that every process can make the same call.

        An opener inherits the optional arguments that it leaves out. If the shuffle has neither
        `by` nor `seed`, each write says which partition each of its rows goes to.

        Args:
            name: Any text that no other shuffle, dataset or block of the namespace has.
            maps: The number of writes that make up the shuffle.
            partitions: The number of parts that the rows are divided into.
            by: A column, or a list of columns. Rows with equal values go to the same partition.
            seed: Put the rows in a random order, which is the same for the same seed and maps.
            schema: The types to cast every batch to as it is written: a `pyarrow.Schema`, or a dict
                of NumPy or torch dtypes by column.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds that the data stays once no client has a handle to it. By default an hour.

        Returns:
            A handle, which keeps the data from expiring.

        Raises:
            ConflictError: The name is in use with other arguments.
        """
        spec = ShuffleSpec(
            outputs=check_int(maps, "maps", 1, MAX_MAPS),
            partitions=check_int(partitions, "partitions", 1, MAX_PARTITIONS),
            by=check_by(by, seed),
            seed=check_seed(seed),
            schema=pack_schema(schema),
            **_storage(replicas, ttl),
        )
        return Shuffle(await open_name(self._connector, name, spec))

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
        """Create a dataset, or open it if it exists, so that every process can make the same call.

        An opener inherits the optional arguments that it leaves out.

        Args:
            name: Any text that no other shuffle, dataset or block of the namespace has.
            shards: The number of writes that make up the dataset. Each shard lies on one node, so
                have at least as many as nodes. Without `shards`, this waits for the creator.
            fingerprint: Your name for this version of the data. An opener that gives another is
                refused, and so is a checkpoint that was made with another.
            schema: The types to cast every batch to as it is written: a `pyarrow.Schema`, or a dict
                of NumPy or torch dtypes by column.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds that the data stays once no client has a handle to it. By default an hour.
            timeout: Seconds to wait for the creator. By default the client's timeout.

        Returns:
            A handle, which keeps the data from expiring.

        Raises:
            ConflictError: The name is in use with other arguments.
            DeadlineError: Without `shards`, nobody created the dataset in time.
        """
        outputs = 1 if shards is None else check_int(shards, "shards", 1, MAX_MAPS)
        if fingerprint is not None:
            check_name(fingerprint, "fingerprint", 0)
        packed, storage = pack_schema(schema), _storage(replicas, ttl)
        spec = DatasetSpec(outputs=outputs, schema=packed, fingerprint=fingerprint, **storage)
        may_create = shards is not None
        return Dataset(await open_name(self._connector, name, spec, timeout, may_create=may_create))

    async def dataset_from_files(
        self,
        name: str,
        paths: FilePath | Sequence[FilePath],
        *,
        format: str | None = None,
        format_options: Mapping[str, Any] | None = None,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        prepare: Callable[[Any], Any] | None = None,
        prepare_workers: int | None = None,
        cache: FilePath | None = None,
        fingerprint: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        replicas: int = 1,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Dataset:
        """Load files into a dataset, whose rows are numbered in the order of the files.

        Every process that reads the dataset makes the same call, and they share the loading. One
        process alone can load everything. If the name has the rows that these files and this
        `prepare` give now, nothing is loaded. Otherwise what differs is loaded, and open handles
        keep their rows. A shard that is lost later is loaded again from its file.

        Args:
            name: Any text that nothing else in the namespace has.
            paths: A file, a folder, a glob or a URL such as `s3://bucket/web/`, or a list of them.
            format: "parquet", "arrow", "npy", "jsonl", "text", "csv", "tsv" or "webdataset", where
                the files' names do not tell. With "files", each file is one row.
            format_options: What the files leave open: `header`, `separator`, `quotes`, `decimal`,
                `skip_lines`, `encoding`, `types` and `hive`, as for the flags of the file command.
            columns: The columns to read, in this order. By default all.
            schema: A `pyarrow.Schema` with the columns to read and their types. By default, JSON
                Lines and CSV get the types that hold all their values.
            prepare: A function that is given each `pyarrow.Table` of consecutive rows, and returns
                a batch with any number of rows. It must be deterministic.
            prepare_workers: The processes that run `prepare`. By default this process's share of
                the cores. With 0 it runs in this process, one call at a time.
            cache: A folder or a URL in which prepared rows are kept for later jobs. By default
                `SHUFFLED_CACHE`, and with "" none.
            fingerprint: Your name for this version of the data. It is needed only if `prepare` uses
                something whose changes cannot be seen, such as a database.
            storage_options: Keywords for the fsspec file system of the URLs, also of the cache's.
            replicas: How many nodes keep a copy, on different hosts if there are enough.
            ttl: Seconds that the data stays once no client has a handle to it. By default an hour.
            timeout: Seconds after which to give up if no process makes progress. By default the
                client's.

        Returns:
            A handle, once all shards are loaded.

        Raises:
            ConflictError: The ranks of this job would see different rows, or the name is in use for
                another kind of data.
            SchemaError: A value does not fit its column's type. The message names the file.
            FileNotFoundError: A path matches no file.
        """
        corpus = await find_corpus(
            self._connector,
            paths,
            is_stream=False,
            format=format,
            format_options=format_options,
            columns=columns,
            schema=schema,
            prepare=prepare,
            workers=prepare_workers,
            cache=cache,
            fingerprint=fingerprint,
            options=storage_options,
        )
        return await load_dataset(self._connector, name, corpus, _storage(replicas, ttl), timeout)

    async def stream_from_files(
        self,
        name: str,
        paths: FilePath | Sequence[FilePath],
        *,
        window: int | str | None = None,
        format: str | None = None,
        format_options: Mapping[str, Any] | None = None,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        prepare: Callable[[Any], Any] | None = None,
        prepare_workers: int | None = None,
        cache: FilePath | None = None,
        fingerprint: str | None = None,
        storage_options: Mapping[str, Any] | None = None,
        replicas: int = 1,
        ttl: float | None = None,
        timeout: float | None = None,
    ) -> Stream:
        """Open files as a stream, which may be larger than the cluster and starts within seconds.

        Every process that reads the stream makes the same call. The call lists the files, and tries
        `prepare` on a few rows.

        Args:
            name: Any text that nothing else in the namespace has.
            paths: A file, a folder, a glob or a URL such as `s3://bucket/web/`, or a list of them.
            window: About how many bytes of the files are shuffled together. The nodes hold up to
                three windows at once. By default it is 1 GiB, or up to 8 GiB if that is needed for
                16 shards.
            format: As for `dataset_from_files`.
            format_options: As for `dataset_from_files`.
            columns: The columns to read, in this order. By default all.
            schema: As for `dataset_from_files`.
            prepare: As for `dataset_from_files`. Without a cache, it runs again in each epoch.
            prepare_workers: As for `dataset_from_files`.
            cache: As for `dataset_from_files`.
            fingerprint: As for `dataset_from_files`.
            storage_options: Keywords for the fsspec file system of the URLs, also of the cache's.
            replicas: How many nodes keep a copy of a window.
            ttl: Seconds that the name stays once no client has a handle to it. By default an hour.
            timeout: Seconds after which a loader gives up if no process makes progress. By default
                the client's.

        Returns:
            A handle, whose method `loader` gives the batches.

        Raises:
            ConflictError: The ranks of this job would see different rows, or the name is in use for
                another kind of data.
            FileNotFoundError: A path matches no file.
            ValueError: No `window` was given, and the shards are too large for the default to mix.
        """
        if window is not None:
            window = check_int(parse_size(window, "window"), "window", 1, 1 << 62)
        corpus = await find_corpus(
            self._connector,
            paths,
            is_stream=True,
            format=format,
            format_options=format_options,
            columns=columns,
            schema=schema,
            prepare=prepare,
            workers=prepare_workers,
            cache=cache,
            fingerprint=fingerprint,
            options=storage_options,
        )
        window_bytes = window or default_window_bytes(ShardLayout(*corpus.layout))
        corpus.origin = replace(corpus.origin, window=window_bytes)
        reference = await open_stream(
            self._connector, name, corpus, _storage(replicas, ttl), timeout
        )
        return Stream(reference, corpus, timeout)

    async def weights(
        self,
        name: str,
        *,
        keep: int = DEFAULT_KEEP,
        replicas: int = DEFAULT_REPLICAS,
        ttl: float | None = None,
    ) -> Weights:
        """Create a series of versions of a model's state, or open it if it exists.

        A caller that leaves `keep`, `replicas` or `ttl` out follows those who state them.

        Args:
            name: Any text that nothing else in the namespace has.
            keep: How many of the newest versions can be loaded.
            replicas: How many nodes keep a copy, on different hosts if there are enough.
            ttl: Seconds that it stays once no client has a handle to it. By default it stays
                until it is released.

        Returns:
            A handle, which keeps the series from expiring.

        Raises:
            ConflictError: The name is in use for something else, or with other arguments.
        """
        kept = None if isinstance(keep, Unstated) else check_int(keep, "keep", 1, MAX_KEEP)
        copies = None if isinstance(replicas, Unstated) else replicas
        spec = WeightsSpec(keep=kept, **_storage(copies, ttl))
        return Weights(await open_name(self._connector, name, spec))

    async def queue(
        self,
        name: str,
        *,
        capacity: int = DEFAULT_CAPACITY,
        replicas: int = DEFAULT_REPLICAS,
        ttl: float | None = None,
    ) -> Queue:
        """Create a queue from producers to the ranks of a trainer, or open it if it exists.

        A caller that leaves `capacity`, `replicas` or `ttl` out follows those who state them.

        Args:
            name: Any text that nothing else in the namespace has.
            capacity: How many items may be unread before producers wait.
            replicas: How many nodes keep a copy, on different hosts if there are enough.
            ttl: Seconds that it stays once no client has a handle to it. By default it stays
                until it is released.

        Returns:
            A handle, which keeps the queue from expiring.

        Raises:
            ConflictError: The name is in use for something else, or with other arguments.
        """
        most = (
            None
            if isinstance(capacity, Unstated)
            else check_int(capacity, "capacity", 1, queue.MAX_CAPACITY)
        )
        copies = None if isinstance(replicas, Unstated) else replicas
        spec = queue.QueueSpec(capacity=most, **_storage(copies, ttl))
        return await open_queue(await open_name(self._connector, name, spec))

    async def put(
        self,
        name: str,
        value: Any,
        *,
        overwrite: bool = False,
        replicas: int | None = None,
        ttl: float | None = None,
    ) -> int:
        """Store a value under a name, as a block. Nothing is pickled.

        Args:
            name: Any text that no shuffle or dataset of the namespace has.
            value: Bytes, a NumPy array or scalar, a tensor, a table, None, a boolean, a number,
                text, or dicts, lists and tuples of those, such as a model's state dict. A pandas or
                Polars frame comes back as a `pyarrow.Table`, and a tensor comes back on the CPU.
            overwrite: Make a new version if the name is taken. Without it, putting the same content
                again changes nothing.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds from now for which the block stays. By default an hour.

        Returns:
            The version. Versions count from 1, and go on counting after a `delete`.

        Raises:
            ConflictError: Without `overwrite`, the name has other content.
            OutOfSpaceError: No node has room for the block.
            TypeError: The value holds something else. The message says where.
        """
        session = await self._connector.reach()
        new = block.new_block(session, name, overwrite, replicas, ttl)
        return await block.put(session, new, lambda: values.write_value(value))

    async def get(self, name: str, timeout: float | None = None) -> Any:
        """Read the newest value of a block, and wait for it if there is none yet.

        Args:
            name: The name that was given to `put` or `put_file`.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The value. That of a file is its bytes.

        Raises:
            DeadlineError: Nobody put the block in time.
            DataLostError: The block has no copy left.
            ConflictError: The name is that of a shuffle or a dataset.
        """
        return (await self.latest(name, None, timeout))[1]

    async def latest(
        self, name: str, after: int | None = None, timeout: float | None = None
    ) -> tuple[int, Any]:
        """Read the newest version of a block, once there is one that is newer than `after`.

        A read that has begun finishes, even if the block is overwritten meanwhile.

        Args:
            name: The name that was given to `put` or `put_file`.
            after: The version that the caller has already.
            timeout: Seconds without progress after which to give up. By default the client's.

        Returns:
            The version and its value.

        Raises:
            DeadlineError: No newer version came in time.
            DataLostError: The block has no copy left.
            ConflictError: The name is that of a shuffle or a dataset.
        """
        return await block.get(await self._connector.reach(), name, after, timeout)

    async def put_file(
        self,
        name: str,
        path: FilePath,
        *,
        overwrite: bool = False,
        replicas: int | None = None,
        ttl: float | None = None,
        progress: OnProgress | None = None,
    ) -> int:
        """Store the bytes of a file under a name, as a block, in bounded memory.

        Args:
            name: Any text that no shuffle or dataset of the namespace has.
            path: The file to read.
            overwrite: Make a new version if the name is taken. Without it, putting the same content
                again changes nothing.
            replicas: How many nodes keep a copy, on different hosts if there are enough. Default 1.
            ttl: Seconds from now for which the block stays. By default an hour.
            progress: A function that is called now and then with the bytes done and the total.

        Returns:
            The version. Versions count from 1, and go on counting after a `delete`.

        Raises:
            ConflictError: Without `overwrite`, the name has other content.
            OutOfSpaceError: No node has room for the block.
        """
        new = block.new_block(session := self._connector.session(), name, overwrite, replicas, ttl)
        return await block.put_file(session, new, Path(path), progress)

    async def get_file(
        self,
        name: str,
        path: FilePath,
        *,
        timeout: float | None = None,
        progress: OnProgress | None = None,
    ) -> int:
        """Write the newest bytes of a block to a file, and wait for them if there are none yet.

        Args:
            name: The name that was given to `put_file`, or to `put` with bytes.
            path: The file to write. It appears whole or not at all, and replaces what was there.
            timeout: Seconds without progress after which to give up. By default the client's.
            progress: A function that is called now and then with the bytes done and the total.

        Returns:
            The version that was written.

        Raises:
            SchemaError: The block holds a Python value other than bytes.
            DeadlineError: Nobody put the block in time.
            DataLostError: The block has no copy left.
            ConflictError: The name is that of a shuffle or a dataset.
        """
        return await block.get_file(self._connector.session(), name, Path(path), timeout, progress)

    async def list(self, prefix: str = "") -> builtins.list[str]:
        """List the names of all kinds of data in this client's namespace.

        Args:
            prefix: List only the names that begin with this text.

        Returns:
            The names, sorted.
        """
        session = self._connector.session()
        return [
            entry.name.name for entry in await session.list_names(prefix, session.options.namespace)
        ]

    async def delete(self, name: str) -> bool:
        """Free a name, and its block, shuffle, dataset, stream, weights or queue on all nodes.

        Args:
            name: The name in this client's namespace.

        Returns:
            Whether anything had that name.
        """
        session = self._connector.session()
        deadline = session.deadline(f"deleting {name!r}")
        # In two steps, so that a request that is sent twice cannot delete a later use of the name.
        if found := await session.registry.call(m.Lookup(session.name(name)), deadline):
            await session.registry.call(m.Release(found.collection, True), deadline)
            session.note_end(found.collection)
        return found is not None

    async def stats(self) -> dict[str, int]:
        """Read this client's counters for this process.

        Returns:
            `bytes_sent` and `bytes_received` count data before compression. `wire_bytes_sent` and
                `wire_bytes_received` count it as it crossed a socket. `shared_bytes_sent` and
                `shared_bytes_received` count the part of the data that went through shared memory
                instead. `retries` counts the attempts that were repeated after a failure.
        """
        return dataclasses.asdict(self._connector.counters)


def _storage(replicas: Any, ttl: Any) -> dict[str, Any]:
    """Check the arguments that all kinds of data have, and return them as fields of a spec."""
    return {"ttl_s": check_ttl(ttl), "replicas": check_replicas(replicas)}


def _public(status: NodeStatus) -> Node:
    info = status.info
    return Node(info.name, info.ip, info.port, info.incarnation, status.state, info.host_id)
