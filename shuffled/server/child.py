"""Starts `shuffled serve` as a child process.

A node never runs in the user's process: beside a busy Python thread it would be many times slower
and miss its heartbeats. `subprocess` works even in daemonic workers, where `multiprocessing` does
not. The child watches its parent, and ends with it.
"""

import fcntl
import inspect
import json
import os
import selectors
import shutil
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from shuffled.base.address import Address
from shuffled.base.errors import DeadlineError, ShuffledError
from shuffled.base.watched import Watched
from shuffled.server.settings import ServeSettings

CHILD_START_S = 60.0
CHILD_STOP_S = 10.0


_FLAGS = set(inspect.signature(ServeSettings.from_flags).parameters) - {"has_token", "journal"}


def check_options(options: Mapping[str, Any], taken: Collection[str]) -> None:
    """`taken` are the flags of `serve` that the caller sets itself."""
    if unknown := options.keys() - (allowed := _FLAGS - set(taken)):
        raise TypeError(f"unknown option {min(unknown)!r}; a node's options are {sorted(allowed)}")


class Child:
    """This class runs `shuffled serve` as a child process, which ends with its parent."""

    address: Address
    name: str
    incarnation: str

    def __init__(
        self,
        flags: Mapping[str, Any],
        token: Watched[str] | str | None,
        private: bool = False,
        listening: socket.socket | None = None,
    ) -> None:
        """The child takes over a `listening` socket, in place of binding one."""
        flags = {flag: value for flag, value in flags.items() if value is not None}
        settings = ServeSettings.from_flags(**flags, has_token=token is not None)
        # -P keeps files in the working directory from standing in for modules.
        command = [sys.executable, "-P", "-m", "shuffled", "serve", f"--parent={os.getpid()}"]
        for flag, value in {**flags, "private": private}.items():
            if value is not False:
                option = f"--{flag.replace('_', '-')}"
                command.append(option if value is True else f"{option}={value}")
        # With a standard stream closed, the socket has its number, which the child would overwrite.
        descriptors = [fcntl.fcntl(listening, fcntl.F_DUPFD_CLOEXEC, 3)] if listening else []
        try:
            self._process = subprocess.Popen(
                command + [f"--descriptor={each}" for each in descriptors],
                pass_fds=descriptors,
                env=_environment(token),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C in a notebook must not end the cluster
            )
        finally:
            for each in descriptors:
                os.close(each)
        self.pid = self._process.pid
        self._is_ready = False
        self._owner_pid = os.getpid()
        self._leftovers: list[Path] = []
        # The node of a client that was never closed still gets to hand over its copies.
        grace_s = settings.grace_s if private else None
        self._stop = weakref.finalize(
            self, _stop, self._process, self._owner_pid, self._leftovers, grace_s
        )

    def wait_until_ready(self) -> None:
        output = self._process.stdout
        assert output is not None
        with selectors.DefaultSelector() as selector:
            selector.register(output, selectors.EVENT_READ)
            if not selector.select(CHILD_START_S):
                raise DeadlineError(f"a child process was not ready in {CHILD_START_S:g} s")
        line = output.readline()
        if not line.startswith(b"{"):
            raise ShuffledError("a child process ended at its start; see its output above")
        if "error" in (report := json.loads(line)):
            raise ShuffledError(f"a child process could not start: {report['error']}")
        self.address = Address(*report["address"])
        self.name, self.incarnation = report["name"], report["incarnation"]
        if report["directory"]:
            self._leftovers.append(Path(report["directory"]))
        self._is_ready = True

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    @property
    def is_ours(self) -> bool:
        """False in a fork of the process that started it, which must leave it alone."""
        return os.getpid() == self._owner_pid

    def ask_to_stop(self) -> None:
        if not self.is_ours:
            return
        if not self._is_ready:  # amid its imports, SIGINT alone would have it print a traceback
            self._process.terminate()
        _signal(self._process, signal.SIGINT)

    def stop(self) -> None:
        """Stop the child at once, without a drain."""
        self.ask_to_stop()
        self._stop()


def _environment(token: Watched[str] | str | None) -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SHUFFLED_")}
    environment["PYTHONPATH"] = os.pathsep.join(_import_path())
    environment["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread per core, for nothing
    if isinstance(token, str):
        environment["SHUFFLED_TOKEN"] = token
    elif token and any(path.exists() and not path.is_relative_to("/dev") for path in token.paths):
        environment["SHUFFLED_TOKEN_FILE"] = str(*token.paths)  # so that it follows changes too
    elif token:
        environment["SHUFFLED_TOKEN"] = token.get()
    return environment


def _import_path() -> list[str]:
    """Where this process finds its modules, which a notebook or an engine may have added to."""
    ours = str(Path(__file__).parents[2])
    return [*(entry for entry in sys.path if entry and isinstance(entry, str)), ours]


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    process.send_signal(number)
    process.send_signal(signal.SIGCONT)


def _stop(
    process: subprocess.Popen[bytes], owner_pid: int, leftovers: list[Path], grace_s: float | None
) -> None:
    if os.getpid() != owner_pid:
        return
    _signal(process, signal.SIGINT if grace_s is None else signal.SIGTERM)
    try:
        process.wait(CHILD_STOP_S + (grace_s or 0))
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    assert process.stdout is not None
    process.stdout.close()
    for path in leftovers:  # of a child that was killed
        shutil.rmtree(path, ignore_errors=True)
