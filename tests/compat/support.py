"""Daemons and clients of either version. "old" is an earlier release, and "new" is the checkout."""

import functools
import itertools
import json
import secrets
import subprocess
import threading
import urllib.request

import pytest

from tests.support import TOKEN

AGES = ("old", "new")
OTHER = {"old": "new", "new": "old"}
LARGE_ROWS = 4300  # so many "wide" rows have more than 16 MiB


def describe(kind, rule, *, outputs=4, rows=300, replicas=1):
    """A shuffle or a dataset with a fresh name, in the form that `client_program` takes.

    `kind` is "numpy", "wide", "arrow" or "blocks". `rule` is "keyed", "seeded", "explicit" or
    "dataset". `outputs` counts the maps or shards, and `rows` the rows of each.
    """
    name = f"{kind}-{rule}-{secrets.token_hex(4)}"
    shape = {"outputs": outputs, "rows": rows, "replicas": replicas}
    return {"name": name, "kind": kind, "rule": rule, **shape}


def write_in_turns(users, data):
    for output, user in zip(range(data["outputs"]), itertools.cycle(users)):
        user.write(data, output)
    return data


def assert_all_read_the_same(users, data):
    first, *others = [user.verify(data) for user in users]
    assert others == [first] * len(others)
    return first


def fails_with(error, text=""):
    return pytest.raises(CallError, match=f"^{error}: .*{text}")


def fetch(daemon, path):
    request = urllib.request.Request(
        f"http://{daemon.address}{path}", headers={"Authorization": f"Bearer {TOKEN}"}
    )
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(request, timeout=30) as response:
        return response.read().decode()


def metric(daemon, name):
    samples = [line.split() for line in fetch(daemon, "/metrics").splitlines()]
    return next(float(sample[1]) for sample in samples if sample[:1] == [name])


class CallError(Exception):
    """A call failed in the client program. The text begins with the class of its error."""


class Program:
    """A process of `client_program`, which holds any number of connections."""

    def __init__(self, age, version, log):
        self.age, self.version, self.log = age, version, log
        self._lock = threading.Lock()
        self._launch()

    def _launch(self):
        with self.log.open("ab") as log:
            self._process = subprocess.Popen(
                self.version.command("client_program"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.is_in_step = True

    def call(self, user, call, *arguments, **options):
        request = {"user": user, "call": call, "arguments": arguments, "options": options}
        with self._lock:
            assert self.is_in_step, f"the {self.age} client did not answer an earlier call"
            self.is_in_step = False
            print(json.dumps(request), file=self._process.stdin, flush=True)
            line = self._process.stdout.readline()
            assert line, f"the {self.age} client has ended:\n{self.log.read_text()}"
            self.is_in_step = True
        reply = json.loads(line)
        if "error" in reply:
            raise CallError(f"{reply['error']}in the {self.age} client, from {request}")
        return reply["result"]

    def replace_if_stuck(self):
        """Keeps a test that timed out, or crashed the program, from failing all later ones."""
        if not self.is_in_step:
            self.kill()
            self._launch()

    def kill(self):
        self._process.kill()
        self._process.communicate()


class User:
    """One connection of a program. Its methods are those of `client_program.User`."""

    def __init__(self, program, registry, **options):
        self.age, self._program, self._id = program.age, program, secrets.token_hex(4)
        self.connect(registry.address, token=TOKEN, timeout=30, **options)
        self._is_open = True

    def __getattr__(self, call):
        return functools.partial(self._program.call, self._id, call)

    def close(self):
        was_open, self._is_open = self._is_open, False
        if was_open and self._program.is_in_step:
            self._program.call(self._id, "close")
