"""The registry, and a worker with a node of its own for each publisher and each reader."""

import contextlib
import itertools
import multiprocessing
import secrets
import tempfile
from typing import NamedTuple

from bench.ranks import receive
from bench.weights import network, worker
from bench.weights.worker import PUBLISHERS
from shuffled.server.child import Child

MIB = 1 << 20


class Round(NamedTuple):
    seconds: float
    blocked_s: float
    wire_mib: float


@contextlib.contextmanager
def _forked(*arguments):
    """So that torch is imported once."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    (child := context.Process(target=worker.serve, args=(theirs, *arguments))).start()
    theirs.close()
    try:
        yield ours
    finally:
        child.kill()
        child.join()


class Hosts(contextlib.ExitStack):
    def __init__(self, size_mib, readers=2, has_links=False):
        super().__init__()
        folder, token = self.enter_context(tempfile.TemporaryDirectory()), secrets.token_hex()
        ranks, self._versions = PUBLISHERS + readers, itertools.count()
        self._pipes = [
            self.enter_context(_forked(has_links, rank, ranks, folder, size_mib))
            for rank in range(ranks)
        ]
        for rank, pipe in enumerate(self._pipes if has_links else ()):
            network.start_hub()
            network.plug(pipe, rank)
        host = network.HUB if has_links else "127.0.0.1"
        registry = Child({"listen": f"{host}:0", "registry_only": True}, token)
        self.callback(registry.stop)
        registry.wait_until_ready()
        self.call("connect", str(registry.address), token, (size_mib * 16 // 5 + 64) * MIB)

    def __exit__(self, kind, *details):
        if kind is None:
            self.call("release")
            self.call("disconnect")
        return super().__exit__(kind, *details)

    def call(self, *call):
        for pipe in self._pipes:
            pipe.send(call)
        return [receive(pipe) for pipe in self._pipes]

    def limit(self, bits_per_s):
        self.call("limit", bits_per_s)
        for rank in range(len(self._pipes)):
            network.limit(f"port{rank}", bits_per_s)

    def round(self, contender, changed):
        self.call("change", changed)
        before = network.sent_bytes()
        times = self.call("run", contender, next(self._versions))
        wire_mib = (network.sent_bytes() - before) / MIB
        self.verify()
        publishers, readers = times[:PUBLISHERS], times[PUBLISHERS:]
        seconds = max(ended for _, ended in readers) - min(began for began, _ in publishers)
        return Round(seconds, max(ended - began for began, ended in publishers), wire_mib)

    def verify(self):
        digests = self.call("digests")
        published = [half for [half] in digests[:PUBLISHERS]]
        assert all(each == published for each in digests[PUBLISHERS:]), "the weights differ"
