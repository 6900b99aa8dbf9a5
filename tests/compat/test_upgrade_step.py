"""The changelog's upgrade step: turn on --persist, stop everything, and start the new release.

Release 0.2.0 runs the cluster and the program that fills it. This code then opens all of the data.
"""

import os
import signal
import subprocess

import pytest

from tests import postgres
from tests.stored import checks, writer
from tests.support import COMMAND, TOKEN, eventually, free_port

NODES = ("a", "b")


class Cluster:
    """A registry and two nodes, each of which keeps its address and its folder across restarts."""

    def __init__(self, daemons, command, journal_flags):
        self.command = command
        self.nodes = {}
        self._daemons = daemons
        self._journal_flags = journal_flags
        self._addresses = {name: f"127.0.0.1:{free_port()}" for name in ("registry", *NODES)}

    def start(self, *node_flags):
        self.registry = self._start("registry", "--registry-only", *self._journal_flags)
        for name in NODES:
            self.start_node(name, *node_flags)

    def start_node(self, name, *flags):
        self.nodes[name] = self._start(name, "--join", self.registry.address, *flags)

    def _start(self, name, *flags):
        own = ["--name", name, "--listen", self._addresses[name]]
        own += ["--dir", self._daemons.folder / name]
        return self._daemons.start(*own, *flags, command=self.command)

    def drain(self, name):
        """The command of 0.2.0 sometimes crashes as Python exits, after it has done its work."""
        command = [*self.command, "drain", name, "--registry", self.registry.address]
        done = subprocess.run(command, env=with_token(), capture_output=True, text=True)
        assert "is empty, and can be stopped" in done.stdout, done.stderr
        assert done.returncode in (0, -signal.SIGSEGV), done.stderr

    def stop(self):
        for daemon in (self.registry, *self.nodes.values()):
            stop(daemon)


def with_token():
    return {**os.environ, "SHUFFLED_TOKEN": TOKEN}


def stop(daemon):
    daemon.process.terminate()
    assert daemon.process.wait(60) == 0
    assert "stopping with" not in (log := daemon.log.read_text()), log


@pytest.fixture(params=["sqlite", "postgres"])
def journal_flags(request, stack):
    if request.param == "sqlite":
        return []
    if not postgres.programs():
        pytest.skip("needs PostgreSQL")
    server = postgres.Server(stack)
    return ["--journal", server.url(server.new_database())]


def test_the_upgrade_step_keeps_all_live_data(install_release, daemons, journal_flags, tmp_path):
    release = install_release("0.2.0")
    cluster = Cluster(daemons, release.command(), journal_flags)
    cluster.start()
    command = [*release.command("writer"), tmp_path, cluster.registry.address]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=with_token(), text=True, **pipes) as program:
        assert program.stdout.readline() == "filled\n"
        for name in NODES:
            cluster.drain(name)
            stop(cluster.nodes[name])
            cluster.start_node(name, "--persist")
        cluster.stop()

    cluster.command = COMMAND
    cluster.start("--persist")

    def restart():
        cluster.stop()
        cluster.start("--persist")

    checks.check_everything(daemons, cluster.registry, tmp_path, restart)
    # The job that held a lock has ended with the old cluster, so the lock must not stay.
    locks = daemons.connect(cluster.registry, namespace=writer.LOCK_NAMESPACE)
    eventually(lambda: not locks.list(), 30)
