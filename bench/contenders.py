"""What is timed. Each contender is a context manager that gives a function for one verified run."""

import contextlib
import functools
import logging
import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
import time

import numpy as np

import shuffled
from bench import workloads

WORKERS = NODES = 2
BULK_BYTES = 1 << 30
PATIENCE_S = 300

_spawn = multiprocessing.get_context("spawn")


@contextlib.contextmanager
def _process(target, *arguments):
    ours, theirs = _spawn.Pipe()
    process = _spawn.Process(target=target, args=(theirs, *arguments), daemon=True)
    process.start()
    theirs.close()
    try:
        yield ours
    finally:
        process.kill()
        process.join()


def _receive(pipe):
    if not pipe.poll(PATIENCE_S):
        raise TimeoutError("a worker of the benchmark is stuck")
    return pipe.recv()


def _shuffle_worker(pipe, client, workload, rank):
    share = workload.maps // WORKERS
    mine = range(rank * share, (rank + 1) * share)
    inputs = [workload.batch(map_id) for map_id in mine]
    expected = workloads.fingerprint(inputs)
    pipe.send(len(client.nodes()))
    while name := pipe.recv():
        shuffle = client.shuffle(
            name, maps=workload.maps, partitions=workload.maps, **workload.rule
        )
        for map_id, batch in zip(mine, inputs, strict=True):
            shuffle.write(map_id, batch)
        outputs = [batch for _, batch in shuffle.read_many(mine)]
        pipe.send("read")
        pipe.recv()  # checking must not take a core from a worker that is still on the clock
        pipe.send(workloads.summarise(expected, outputs))
        del outputs


@contextlib.contextmanager
def shuffle(workload, **node_options):
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(shuffled.LocalCluster(NODES, **node_options))
        client = stack.enter_context(cluster.connect())
        pipes = [
            stack.enter_context(_process(_shuffle_worker, client, workload, rank))
            for rank in range(WORKERS)
        ]

        def ask(message):
            for pipe in pipes:
                pipe.send(message)
            return [_receive(pipe) for pipe in pipes]

        def run():
            began = time.perf_counter()
            ask(name := secrets.token_hex(4))
            seconds = time.perf_counter() - began
            client.delete(name)
            workloads.verify(workload, ask("check"))
            return seconds

        assert [_receive(pipe) for pipe in pipes] == [NODES] * WORKERS
        yield run


def _bulk_words():
    return np.random.default_rng(0).bit_generator.random_raw(BULK_BYTES // 8)


def _timed_copy(copy, expected_sum):
    began = time.perf_counter()
    words = copy()
    seconds = time.perf_counter() - began
    assert words.sum() == expected_sum, "the array differs from the one that was sent"
    return seconds


def _getter(client):
    client.put("bulk", words := _bulk_words())
    return functools.partial(_timed_copy, lambda: client.get("bulk"), words.sum())


@contextlib.contextmanager
def bulk():
    with shuffled.LocalCluster(NODES) as cluster, cluster.connect() as client:
        yield _getter(client)


@contextlib.contextmanager
def relayed():
    """Bulk, from a node that advertises a port on which nothing listens."""
    logging.getLogger("shuffled").setLevel(logging.ERROR)
    with shuffled.LocalCluster(0) as cluster, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with cluster.connect(
            serve=True, advertise=f"127.0.0.1:{closed.getsockname()[1]}"
        ) as client:
            yield _getter(client)


@contextlib.contextmanager
def replicated_read(signal_number):
    """Streams 512 MiB that has two copies. After the first batch, a node gets the signal."""
    workload = workloads.Workload(rows=1 << 19, row_bytes=1024, maps=16, keyed=False)
    inputs = [workload.batch(map_id) for map_id in range(workload.maps)]

    def run():
        with shuffled.LocalCluster(NODES) as cluster, cluster.connect() as client:
            shuffle = client.shuffle("s", maps=workload.maps, partitions=1, by="id", replicas=2)
            for map_id, batch in enumerate(inputs):
                shuffle.write(map_id, batch)
            began = time.perf_counter()
            outputs = [next(batches := shuffle.read(0))]
            if signal_number:
                os.kill(cluster.nodes[0].pid, signal_number)
            outputs += batches
            seconds = time.perf_counter() - began
        assert workloads.fingerprint(outputs) == workloads.fingerprint(inputs)
        return seconds

    yield run


def _socket_sender(pipe, address):
    words = _bulk_words()
    with socket.create_connection(address) as sock:
        pipe.send(words.sum())
        while sock.recv(1):
            sock.sendall(words)


@contextlib.contextmanager
def raw_socket():
    """Blocking `sendall` and `recv_into` between two processes, into fresh memory, unchecked."""

    def copy():
        sock.sendall(b"?")
        words = np.empty(BULK_BYTES // 8, np.uint64)
        left = memoryview(words).cast("B")
        while left:
            received = sock.recv_into(left, 0, socket.MSG_WAITALL)
            assert received, "the sender has gone"
            left = left[received:]
        return words

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        _process(_socket_sender, listener.getsockname()) as pipe,
    ):
        expected_sum = _receive(pipe)
        with listener.accept()[0] as sock:
            yield lambda: _timed_copy(copy, expected_sum)


COLD_SHUFFLED = """
import numpy as np, shuffled
with shuffled.LocalCluster(2) as cluster, cluster.connect() as client:
    s = client.shuffle("cold", maps=2, partitions=2, by="key")
    for m in range(2):
        s.write(m, {"key": np.arange(512) + 512 * m})
    print(sum(len(batch["key"]) for _, batch in s.read_many(range(2))), flush=True)
"""

COLD_DASK = """
import dask.dataframe as dd, numpy as np, pandas as pd
from distributed import Client, LocalCluster
options = dict(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
with LocalCluster(**options, silence_logs=50) as cluster, Client(cluster):
    frame = dd.from_pandas(pd.DataFrame({"key": np.arange(1024)}), npartitions=2)
    print(len(frame.shuffle("key", shuffle_method="p2p").compute()), flush=True)
"""

# Dask probes outside addresses, so both start in a network namespace that has only loopback.
ISOLATED = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def cold_start(program):
    """From the start of a Python process to the checked result of a shuffle of 1,024 rows."""

    def run():
        began = time.perf_counter()
        command = [*ISOLATED, sys.executable, "-W", "ignore", "-c", program]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout.readline() == "1024\n"
            return time.perf_counter() - began

    yield run
