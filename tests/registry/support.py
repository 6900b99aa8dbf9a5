"""Drives the registry's state machine by hand, with a clock of the test's own."""

import itertools
import secrets

from shuffled.protocol import registry as m
from shuffled.protocol.common import Name, NodeInfo, Seal
from shuffled.protocol.kinds.block import BlockSpec, NewBlock
from shuffled.protocol.kinds.shuffle import ShuffleSpec
from shuffled.registry.model import Peer
from shuffled.registry.state import Registry

LEASE_S = 30


class Bench:
    def __init__(self, records=()):
        self.now = 0.0
        self.numbers = itertools.count(1)
        self.client = Peer()
        self.beating = []
        self.registry = Registry(records, lease_s=LEASE_S, entropy=secrets.token_bytes(14), now=0)

    def ask(self, request, peer=None):
        self.registry.heard(peer or self.client, self.now)
        return self.registry.answer(peer or self.client, request, self.now)

    def restarted(self):
        """Return another bench, which starts from what this one has journaled."""
        rows = {}
        for record, saved in self.registry.effects.changes:
            rows[record.table, record.key] = record
            if not saved:
                del rows[record.table, record.key]
        return Bench(rows.values())

    def wait(self, seconds):
        for _ in range(round(seconds * 10)):
            self.now += 0.1
            for peer in self.beating:
                self.registry.heard(peer, self.now)
            self.registry.tick(self.now)

    def join(self, incarnation, port=1, holding=(), outcomes=(), **details):
        info = NodeInfo(incarnation, incarnation, "10.0.0.1", port, **{"host_id": "h", **details})
        self.ask(m.Join(info), peer := Peer())
        self.ask(m.Report(list(holding), last=True, outcomes=list(outcomes)), peer)
        self.beating.append(peer)
        return peer

    def freeze(self, peer):
        self.beating.remove(peer)

    def kill(self, peer):
        self.freeze(peer)
        self.registry.disconnect(peer, self.now)

    def open(self, name="s", maps=2, hold=None, **spec):
        spec, nonce = ShuffleSpec(outputs=maps, **spec), secrets.token_bytes(16)
        return self.ask(
            m.Open(Name("ns", name), spec, nonce, hold or next(self.numbers))
        ).collection

    def commit(self, node, collection, output, digest=b"d", copy_id=None, content=None, **options):
        destination = m.Destination(collection, output, **options)
        copy_id = copy_id or next(self.numbers)
        seal = Seal(digest, 10, 1, b"meta")
        return self.ask(m.Commit(copy_id, destination, seal, content=content), node)

    def put(self, node, name, digest, nonce=None, copy_id=None, content=None, **spec):
        block = NewBlock(Name("ns", name), BlockSpec(**spec), overwrite=True)
        nonce = nonce or secrets.token_bytes(16)
        return self.commit(node, nonce, 0, digest, copy_id, content, block=block)

    def lost(self, collection):
        return self.ask(m.Locate(collection)).lost

    def states(self):
        return {node.info.name: node.state for node in self.ask(m.ListNodes())}

    def names(self):
        return [entry.name.name for entry in self.ask(m.ListNames(None))]
