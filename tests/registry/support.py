"""Drives the registry's state machine by hand, with a clock of the test's own."""

import itertools
import secrets

from shuffled.registry import messages as m
from shuffled.registry.model import Session
from shuffled.registry.state import Registry
from shuffled.rows.outputs import Seal

LEASE_S = 30


class Bench:
    def __init__(self, records=()):
        self.now = 0.0
        self.numbers = itertools.count(1)
        self.client = Session()
        self.beating = []
        self.registry = Registry(records, lease_s=LEASE_S, entropy=secrets.token_bytes(14), now=0)

    def ask(self, request, session=None):
        self.registry.heard(session or self.client, self.now)
        return self.registry.answer(session or self.client, request, self.now)

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for session in self.beating:
                self.registry.heard(session, self.now)
            self.registry.tick(self.now)

    def join(self, incarnation, port=1, holding=(), **details):
        info = m.NodeInfo(incarnation, incarnation, "10.0.0.1", port, **{"host_id": "h", **details})
        self.ask(m.Join(info), session := Session())
        self.ask(m.Report(list(holding), last=True), session)
        self.beating.append(session)
        return session

    def freeze(self, session):
        self.beating.remove(session)

    def kill(self, session):
        self.freeze(session)
        self.registry.disconnect(session, self.now)

    def open(self, name="s", maps=2, hold=None, **spec):
        spec, nonce = m.Spec("shuffle", maps, **spec), secrets.token_bytes(16)
        return self.ask(
            m.Open(m.Name("ns", name), spec, nonce, hold or next(self.numbers))
        ).collection

    def commit(self, node, collection, output, digest=b"d", copy_id=None, **options):
        destination = m.Destination(collection, output, **options)
        copy_id = copy_id or next(self.numbers)
        return self.ask(m.Commit(copy_id, destination, Seal(digest, 10, 1, b"meta")), node)

    def put(self, node, name, digest, nonce=None, copy_id=None, **spec):
        block = m.NewBlock(m.Name("ns", name), m.Spec("block", **spec), overwrite=True)
        return self.commit(node, nonce or secrets.token_bytes(16), 0, digest, copy_id, block=block)

    def lost(self, collection):
        return self.ask(m.Locate(collection)).lost

    def states(self):
        return {node.info.name: node.state for node in self.ask(m.ListNodes())}

    def names(self):
        return [entry.name.name for entry in self.ask(m.ListNames(None))]
