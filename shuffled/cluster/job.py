"""A client for each rank of a job, on daemons or on a cluster that the ranks start themselves."""

import atexit
import contextlib
import inspect
import json
import logging
import os
import secrets
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shuffled.base.address import Address, is_ip
from shuffled.base.environment import default_host_id
from shuffled.base.errors import AbortedError, ShuffledError
from shuffled.client import blocking
from shuffled.client.admin import Admin
from shuffled.client.core.session import JobRun
from shuffled.cluster.ranks import RANK_LINGER_S, RANK_POLL_S, Ranks
from shuffled.server.child import Child, check_options

log = logging.getLogger("shuffled")

_LOOPBACK = "127.0.0.1"
_OF_CLIENTS = set(inspect.signature(blocking.connect).parameters) - {"node_options"}
_ALSO_WITHOUT_A_NODE = _OF_CLIENTS | {"token_file", "host_id"}


class JobClient(blocking.Client):
    """This is the client of one rank. Its end waits for all ranks, and it fails once one has."""

    def __init__(
        self,
        ranks: Ranks,
        leader: str | None,
        options: dict[str, Any],
        group_size: Callable[[], int] = lambda: 1,
    ) -> None:
        """`leader` is this rank's name for the host of rank 0, if it has one.

        `group_size` gives the size of the process group, which may be formed only later.
        """
        self._ranks = ranks
        self._group_size = group_size
        self._has_cluster_alone = ranks.world_size == 1 and not has_daemons(options)
        self._pid = os.getpid()
        self._resources = contextlib.ExitStack()
        self._ended = threading.Event()
        self._is_needed = ranks.rank == 0 or bool(options.get("serve"))  # Other ranks need it.
        try:
            check_options(_node_flags(options), taken=("join", "registry_only"))
            ranks.meet()
            super().__init__((admin := Admin(self._connect(leader, options))).aio)
            if ranks.rank == 0:
                ranks.tell("attempt", secrets.token_hex(8))
            admin.join_job(JobRun(ranks.ask("attempt"), ranks.world_size))
            ranks.barrier("connect")
        except BaseException as error:
            self._end(error)
            raise
        watcher = threading.Thread(target=self._watch, name="shuffled-job", daemon=True)
        watcher.start()
        self._resources.callback(watcher.join, RANK_LINGER_S)
        atexit.register(self._at_exit)

    def __reduce__(self) -> tuple[object, ...]:
        return blocking.Client, (self._aio,)

    def _connect(self, leader: str | None, options: dict[str, Any]) -> blocking.Client:
        ranks, flags = self._ranks, _node_flags(options)
        flags.setdefault("host_id", default_host_id())
        if options.get("tls_ca"):
            flags["tls_ca"] = options["tls_ca"]
        outside_name = self._find_outside_name(leader)
        if ranks.rank == 0:
            own = None
            if not has_daemons(options):
                own = self._start_registry(leader, outside_name, flags)
            ranks.tell("cluster", json.dumps(own))
        if cluster := json.loads(ranks.ask("cluster")):
            address = self._find_registry(leader, **cluster, tls_ca=options.get("tls_ca"))
            options = {**options, "address": address, "token": cluster["token"]}
            if ranks.is_first(flags["host_id"]):
                self._start({**flags, "join": address}, cluster["token"])
        if not options.get("serve"):  # One program must run both with daemons and without.
            options = {key: options[key] for key in options.keys() & _ALSO_WITHOUT_A_NODE}
        return self._resources.enter_context(blocking.connect(**options))

    def _start(self, flags: dict[str, Any], token: str) -> Child:
        child, self._is_needed = Child(flags, token), True
        self._resources.callback(child.stop)
        child.wait_until_ready()
        return child

    def _find_outside_name(self, leader: str | None) -> str | None:
        """Return what a rank on another host calls the host of rank 0, if there is such a rank.

        Only the ranks can tell: MASTER_ADDR may be `localhost` on the first of many hosts.
        """
        ranks, network = self._ranks, _network_id()
        if ranks.rank == 0:
            ranks.tell("network", network)
        elif ranks.ask("network") != network:
            ranks.tell("outside name", leader or "")
        ranks.barrier("say where they run")
        return ranks.look_up("outside name")

    def _start_registry(
        self, leader: str | None, outside_name: str | None, flags: dict[str, Any]
    ) -> dict[str, Any]:
        """Start the registry with this host's node inside, and return how to reach them."""
        if outside_name is None:
            hosts, listen = [_LOOPBACK], _LOOPBACK
        else:
            hosts = _own_addresses(outside_name, leader) or _own_addresses(socket.gethostname())
            listen = "::" if any(":" in host for host in hosts) else "0.0.0.0"
        self._ranks.is_first(flags["host_id"])
        token = secrets.token_urlsafe(24)
        child = self._start({"listen": str(Address(listen, 0)), **flags}, token)
        is_anywhere = outside_name is not None and child.address.is_wildcard
        if not child.address.is_wildcard:
            hosts = [child.address.host]
        return {
            "hosts": hosts,
            "is_anywhere": is_anywhere,
            "port": child.address.port,
            "token": token,
        }

    def _find_registry(
        self,
        leader: str | None,
        hosts: list[str],
        is_anywhere: bool,
        port: int,
        token: str,
        tls_ca: Any,
    ) -> str:
        if is_anywhere:
            hosts = [*hosts, leader or _LOOPBACK]
        addresses = [str(Address(host, port)) for host in dict.fromkeys(hosts)]
        found: list[str] = []

        def try_all() -> bool:
            for address in addresses:
                with contextlib.suppress(ShuffledError):
                    blocking.connect(address, token=token, tls_ca=tls_ca, timeout=0).close()
                    found.append(address)
                    break
            return bool(found)

        state = f"none of {', '.join(addresses)} leads there; set POD_IP, or listen=, on rank 0"
        self._ranks.wait("looking for the registry of rank 0", try_all, state)
        return found[0]

    def _watch(self) -> None:
        """Listen for failures, and show ranks that have finished that this one still moves data."""
        moved_bytes = 0
        try:
            while not self._ended.wait(RANK_POLL_S):
                self._ranks.check()
                self._warn_of_a_later_group()
                stats = self.stats()
                if (total := stats["bytes_sent"] + stats["bytes_received"]) > moved_bytes:
                    moved_bytes = total
                    self._ranks.show_progress()
        except AbortedError as error:
            Admin(self).interrupt(error)

    def _warn_of_a_later_group(self) -> None:
        if self._has_cluster_alone and (size := self._group_size()) > 1:
            self._has_cluster_alone = False
            log.warning(
                "shuffled.torch.init took this process for a job of its own, and started a cluster "
                "that no other rank knows. The process has now joined a group of %d ranks: call "
                "init after init_process_group, which under Lightning means inside setup",
                size,
            )

    def close(self) -> None:
        """Wait until all ranks have come this far, and stop what `init` has started."""
        error = sys.exception()  # In a `finally`, this is the one that is on its way.
        self.__exit__(None if error is None else type(error), error)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if os.getpid() != self._pid:
            return super().__exit__(kind)
        error = details[0]
        if isinstance(error, BaseException) and not (kind is SystemExit and _is_success(error)):
            return self._end(error)
        if self._ended.is_set():
            return None
        try:
            self._ranks.barrier("finish")
        except BaseException as failure:
            self._end(failure)
            raise
        return self._end(None)

    def _at_exit(self) -> None:
        """Close the client in such a way that ranks still at work keep the registry of rank 0."""
        error = getattr(sys, "last_value", None)
        if error is None and os.getpid() == self._pid and not self._is_needed:
            # This may be a failure by `sys.exit`, which the launcher should see at once.
            self._ranks.arrive("finish")
            self._end(None)
        self.__exit__(None if error is None else type(error), error)

    def _end(self, error: BaseException | None) -> None:
        if self._ended.is_set():
            return
        self._ended.set()
        atexit.unregister(self._at_exit)
        self._warn_of_a_later_group()
        try:
            if error and (first := self._ranks.fail(error)) and not isinstance(error, AbortedError):
                error.add_note(f"Before this, {first}")
            self._ranks.leave(linger=error is not None or self._ranks.rank == 0)
        finally:
            self._resources.__exit__(None if error is None else type(error), error, None)


def has_daemons(options: dict[str, Any]) -> bool:
    return bool(options.get("address") or os.environ.get("SHUFFLED_REGISTRY"))


def _is_success(error: BaseException) -> bool:
    return getattr(error, "code", None) in (None, 0)


def _node_flags(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in options.keys() - _OF_CLIENTS - {"token_file"}}


def _network_id() -> str:
    """Return an id that processes share if they meet on loopback, which containers may not."""
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot_id} {Path('/proc/self/ns/net').readlink()}"
    except OSError:
        return socket.gethostname()


def _own_addresses(*given: str | None) -> list[str]:
    """Return what may lead here from other hosts. A host's own name often resolves to loopback."""
    hosts, names = [os.environ.get("POD_IP", "")], [name for name in given if name]
    for name in names:
        with contextlib.suppress(OSError, UnicodeError):
            family, _, _, _, target = socket.getaddrinfo(name, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect(target)  # This sends nothing, but picks the interface.
                hosts.append(probe.getsockname()[0])
    hosts = [*filter(is_ip, hosts), *names]
    return [host for host in dict.fromkeys(hosts) if not Address(host, 0).is_loopback]
