"""A client for each rank of a job, on daemons or on a cluster that the ranks start themselves."""

import atexit
import contextlib
import inspect
import json
import os
import secrets
import socket
import sys
import threading
from typing import Any

from shuffled import config
from shuffled.client import blocking, launcher, portal
from shuffled.client.launcher import Child
from shuffled.client.ranks import Ranks
from shuffled.config import Address
from shuffled.errors import AbortedError, ShuffledError

_OF_CLIENTS = set(inspect.signature(blocking.connect).parameters) - {"node_options"}
_ALSO_WITHOUT_A_NODE = _OF_CLIENTS | {"token_file", "host_id"}


class JobClient(blocking.Client):
    """A client whose end waits for all ranks, and whose calls fail once one of them has."""

    def __init__(self, ranks: Ranks, leader: str | None, options: dict[str, Any]) -> None:
        """`leader` is a name for rank 0's host, or None if no rank is on another."""
        self._ranks = ranks
        self._pid = os.getpid()
        self._parts = contextlib.ExitStack()
        self._ended = threading.Event()
        self._is_needed = ranks.rank == 0 or bool(options.get("serve"))  # by the other ranks
        try:
            launcher.check_options(_node_flags(options), taken=("join", "registry_only"))
            ranks.meet()
            super().__init__(self._connect(leader, options)._inner)
            ranks.barrier("connect")
        except BaseException as error:
            self._end(error)
            raise
        watcher = threading.Thread(target=self._watch, name="shuffled-job", daemon=True)
        watcher.start()
        self._parts.callback(watcher.join, config.RANK_LINGER_S)
        atexit.register(self._at_exit)

    def __reduce__(self) -> tuple[object, ...]:
        return blocking.Client, (self._inner,)

    def _connect(self, leader: str | None, options: dict[str, Any]) -> blocking.Client:
        ranks, flags = self._ranks, _node_flags(options)
        flags.setdefault("host_id", config.default_host_id())
        if options.get("tls_ca"):
            flags["tls_ca"] = options["tls_ca"]
        if ranks.rank == 0:
            has_daemons = options.get("address") or os.environ.get("SHUFFLED_REGISTRY")
            ranks.tell("cluster", json.dumps(None if has_daemons else self._found(leader, flags)))
        if cluster := json.loads(ranks.ask("cluster")):
            address = self._find_registry(**cluster, tls_ca=options.get("tls_ca"))
            options = {**options, "address": address, "token": cluster["token"]}
            if ranks.is_first(flags["host_id"]):
                self._start({**flags, "join": address}, cluster["token"])
        if not options.get("serve"):  # so that one program runs both with daemons and without
            options = {key: options[key] for key in options.keys() & _ALSO_WITHOUT_A_NODE}
        return self._parts.enter_context(blocking.connect(**options))

    def _start(self, flags: dict[str, Any], token: str) -> Child:
        child, self._is_needed = Child(flags, token), True
        self._parts.callback(child.stop)
        child.wait_until_ready()
        return child

    def _found(self, leader: str | None, flags: dict[str, Any]) -> dict[str, Any]:
        """The registry has this host's node inside, which is then reached wherever it is."""
        hosts = ["127.0.0.1"] if leader is None else _own_addresses(leader)
        anywhere = "::" if any(":" in host for host in hosts) else "0.0.0.0"
        listen = str(Address(hosts[0] if leader is None else anywhere, 0))
        self._ranks.is_first(flags["host_id"])
        child = self._start({"listen": listen, **flags}, token := secrets.token_urlsafe(24))
        if not child.address.is_wildcard:
            hosts = [child.address.host]
        return {"addresses": [str(Address(h, child.address.port)) for h in hosts], "token": token}

    def _find_registry(self, addresses: list[str], token: str, tls_ca: Any) -> str:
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
        """Also shows ranks that have finished that this one is still at work on data."""
        assert self._inner._current is not None
        moved_bytes, counters = 0, self._inner._current.counters
        try:
            while not self._ended.wait(config.RANK_POLL_S):
                self._ranks.check()
                if (total := counters.bytes_sent + counters.bytes_received) > moved_bytes:
                    moved_bytes = total
                    self._ranks.show_progress()
        except AbortedError as error:
            portal.run(self._inner._interrupt(error))

    def close(self) -> None:
        """Wait until all ranks have come this far, and stop what `init` has started."""
        error = sys.exception()  # in a `finally`, the one that is on its way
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
        """Else rank 0 would take the registry from ranks that are still at work."""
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
        try:
            if error and (first := self._ranks.fail(error)) and not isinstance(error, AbortedError):
                error.add_note(f"Before this, {first}")
            self._ranks.leave(linger=error is not None or self._ranks.rank == 0)
        finally:
            self._parts.__exit__(None if error is None else type(error), error, None)


def _is_success(error: BaseException) -> bool:
    return getattr(error, "code", None) in (None, 0)


def _node_flags(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in options.keys() - _OF_CLIENTS - {"token_file"}}


def _own_addresses(leader: str) -> list[str]:
    """What may lead here. A host's own name often resolves to loopback, or to nothing."""
    hosts = [os.environ.get("POD_IP", "")]
    with contextlib.suppress(OSError, UnicodeError):
        family, _, _, _, target = socket.getaddrinfo(leader, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # sends nothing, but picks the interface
            hosts.append(probe.getsockname()[0])
    return list(dict.fromkeys([*filter(config.is_ip, hosts), leader]))
