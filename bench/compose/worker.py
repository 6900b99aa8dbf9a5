"""Runs in a container, and does what the benchmark asks for on its standard input."""

import contextlib
import functools
import logging
import os
import socket
import time
from multiprocessing.connection import Connection

import numpy as np
import xxhash

import shuffled
from bench import workloads
from shuffled.base.address import DEFAULT_PORT
from shuffled.base.deadline import TICK_S

JOIN_S = 60
VOCABULARY = 128_256
OWN_NODE = f"{socket.gethostname()}:{DEFAULT_PORT}"


def noise(size_bytes):
    return np.random.default_rng(0).bit_generator.random_raw(size_bytes // 8)


def token_ids(size_bytes):
    """Independent draws by Zipf's law, with the frequent ids low, as BPE numbers them."""
    ids = np.random.default_rng(0).random(size_bytes // 4, np.float32)
    offset = 2.7  # Mandelbrot's, for English
    np.power(np.float32(1 + VOCABULARY / offset), ids, out=ids)
    return ((ids - 1) * offset).astype(np.int32)


DATA = {"noise": noise, "tokens": token_ids}


class Worker:
    """Each public method is a call. Whatever is not timed has a call of its own."""

    def __init__(self, stack):
        self._stack = stack
        self._client = stack.enter_context(shuffled.connect(node=OWN_NODE))
        self._inputs, self._outputs = {}, []

    def wait_for_nodes(self, count):
        self._client.wait_for_nodes(count, timeout=JOIN_S)

    def own_node(self, after=None):
        """Its address and its incarnation, once that is another than `after`."""
        for _ in range(round(JOIN_S / TICK_S)):
            for node in self._client.nodes():
                if (node.name, node.state) == (OWN_NODE, "live") and node.incarnation != after:
                    return (node.ip, node.port), node.incarnation
            time.sleep(TICK_S)
        raise TimeoutError(f"node {OWN_NODE} has not joined in {JOIN_S} s")

    def can_dial(self, address):
        try:
            socket.create_connection(address, timeout=0.5).close()
        except OSError:
            return False
        return True

    def delete(self, name, *, loopback=False):
        with self._connect(loopback) as client:
            client.delete(name)

    def warm(self, size_bytes):
        """A virtual machine gives idle memory back to its host, and is slow to get it again."""
        np.ones(size_bytes, np.uint8)

    def load(self, workload, share):
        self._inputs = {map_id: workload.batch(map_id) for map_id in share}

    def shuffle(
        self, name, workload, share, *, compression="auto", replicas=1, reads=None, writes=None
    ):
        """Write what is loaded or `writes`, and read the share or its first `reads` partitions."""
        recomputed = []

        def recompute(map_id):
            recomputed.append(map_id)
            shuffle.write(map_id, workload.batch(map_id))

        with shuffled.connect(node=OWN_NODE, compression=compression) as client:
            sizes = {"maps": workload.maps, "partitions": workload.maps}
            shuffle = client.shuffle(name, **sizes, **workload.rule, replicas=replicas)
            for map_id in writes or self._inputs:
                shuffle.write(map_id, self._inputs[map_id])
            if reads == 0:
                return 0
            partitions = shuffle.read_many(share[:reads], recompute=recompute)
            self._outputs = [batch for _, batch in partitions]
        return len(recomputed)

    def summarise(self, workload, share):
        if not self._inputs:  # this worker has taken over from one that was killed
            self.load(workload, share)
        outputs, self._outputs = self._outputs, []
        return workloads.summarise(workloads.fingerprint(self._inputs.values()), outputs)

    def unload(self):
        self._inputs = {}

    @functools.cached_property
    def _loopback(self):
        folder = os.environ["SHUFFLED_DIR"]  # the only one that is writable
        return self._stack.enter_context(shuffled.LocalCluster(1, dir=folder))

    def _connect(self, loopback, **options):
        return (self._loopback if loopback else shuffled).connect(node=OWN_NODE, **options)

    def put(self, name, data, size_bytes, *, loopback=False):
        """Returns the digest of the value."""
        value = DATA[data](size_bytes)
        with self._connect(loopback) as client:
            client.put(name, value, overwrite=True)
        return xxhash.xxh3_128_digest(value)

    def get(self, name, *, compression="auto", loopback=False):
        """On new connections, so that `auto` has to learn the link on the clock."""
        with self._connect(loopback, compression=compression, shared_memory=False) as client:
            began = time.perf_counter()
            value = client.get(name)
            seconds = time.perf_counter() - began
            return seconds, client.stats()["wire_bytes_received"], xxhash.xxh3_128_digest(value)


def main():
    logging.getLogger("shuffled").setLevel(logging.ERROR)  # relaying and losses are the point here
    calls, answers = Connection(0, writable=False), Connection(1, readable=False)
    with contextlib.ExitStack() as stack:
        worker = Worker(stack)
        while True:
            try:
                function, arguments, options = calls.recv()
            except EOFError:
                return
            answers.send(getattr(worker, function)(*arguments, **options))


if __name__ == "__main__":
    main()
