"""Hosts for tests: network namespaces with their own IPs and names, on a bridge with no way out."""

import os
import secrets
import shutil
import subprocess
import sys

import pytest

from tests.support import COMMAND, TOKEN


def _ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    def __init__(self, network, name, namespace):
        self.network, self.name, self.namespace = network, name, namespace
        self.hosts_file = network.folder / f"{namespace}.hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        self.env = {"SHUFFLED_TOKEN": TOKEN, "NODE_NAME": namespace}
        setup = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && exec "$@"'
        self.prefix = ["ip", "netns", "exec", namespace, "unshare", "--uts", "--mount"]
        self.prefix += ["sh", "-c", setup, name, str(self.hosts_file)]

    def ip(self, *arguments):
        _ip("-n", self.namespace, *arguments)

    def serve(self, *arguments, env=None):
        arguments = (
            "--listen",
            "0.0.0.0:7733",
            "--dir",
            self.hosts_file.with_suffix(""),
            *arguments,
        )
        env = {**self.env, **(env or {})}
        return self.network.daemons.start(*arguments, env=env, prefix=self.prefix)

    def start(self, command, **env):
        process = subprocess.Popen(
            [*self.prefix, *map(str, command)],
            env={**os.environ, **self.env, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.network.stack.enter_context(process)
        self.network.stack.callback(process.kill)
        return process

    def python(self, program, *arguments, **env):
        preamble = "import sys, numpy as np, shuffled\nfrom tests.support import *\nif True:"
        return self.start([sys.executable, "-c", preamble + program, *arguments], **env)

    def cli(self, *arguments):
        process = self.start([*COMMAND, *arguments])
        output, errors = process.communicate()
        assert "Traceback" not in errors, errors
        return process.returncode, output


def finish(process):
    """What a program that must succeed wrote: to stdout, and to stderr."""
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip(), errors


class Network:
    def __init__(self, stack, daemons, folder):
        self.stack, self.daemons, self.folder = stack, daemons, folder
        self._switch = self._new_namespace()
        self._bridges = set()

    def _new_namespace(self):
        namespace = f"shuffled-{secrets.token_hex(4)}"
        _ip("netns", "add", namespace)
        self.stack.callback(_ip, "netns", "delete", namespace)
        _ip("-n", namespace, "link", "set", "lo", "up")
        return namespace

    def host(self, name, *ips):
        """Each IP is on the /24 of its own bridge. There is no default route."""
        host = Host(self, name, self._new_namespace())
        for ip in ips:
            self.plug(host, ip, "br" + ip.rpartition(".")[0].replace(".", "-"))
        return host

    def plug(self, host, ip, bridge):
        if bridge not in self._bridges:
            self._bridges.add(bridge)
            _ip("-n", self._switch, "link", "add", bridge, "up", "type", "bridge")
        link = f"v{secrets.token_hex(4)}"
        peer = ["peer", "name", link, "netns", host.namespace]
        _ip("-n", self._switch, "link", "add", link, "up", "master", bridge, "type", "veth", *peer)
        host.ip("address", "add", f"{ip}/24", "dev", link)
        host.ip("link", "set", link, "up")
        host.link = link


def need_namespaces():
    if sys.platform == "linux" and os.geteuid() == 0 and shutil.which("ip"):
        probe = subprocess.run(
            ["unshare", "--net", "--uts", "--mount", "true"], capture_output=True
        )
        if probe.returncode == 0:
            return
    pytest.skip("network namespaces need Linux, root and iproute2")
