"""What is timed. Each contender is a context manager that gives a function for one verified run."""

import contextlib
import functools
import itertools
import logging
import os
import socket
import ssl
import statistics
import time

import numpy as np

import shuffled
from bench import hosts, workloads
from bench.ranks import WORKERS, on_ranks, process, receive

BULK_BYTES = 1 << 30
SMALL_VALUE = np.random.default_rng(0).bytes(1024)
CALLS = 2000


@contextlib.contextmanager
def _shuffle_job(rank, cluster, workload):
    share = workload.maps // WORKERS
    mine = range(rank * share, (rank + 1) * share)
    expected = workload.fingerprint(mine)
    source = workload.batch
    if not workload.is_streamed:
        source = {map_id: workload.batch(map_id) for map_id in mine}.get
    numbers = itertools.count()

    def summarise(outputs):
        return workloads.summarise(expected, map(workload.arrays, outputs))

    def run():
        shuffle = client.shuffle(
            f"run-{next(numbers)}", maps=workload.maps, partitions=workload.maps, **workload.rule
        )
        for map_id in mine:
            shuffle.write(map_id, source(map_id))
        outputs = (batch for _, batch in shuffle.read_many(mine))
        return shuffle, summarise(outputs) if workload.is_streamed else list(outputs)

    def finish(result):
        shuffle, outputs = result
        client.delete(shuffle.name)
        return outputs if workload.is_streamed else summarise(outputs)

    with cluster.connect(rank) as client:
        assert len(client.nodes()) == hosts.NODES
        yield run, finish


def shuffle_on(cluster, workload):
    return on_ranks(_shuffle_job, functools.partial(workloads.verify, workload), cluster, workload)


@contextlib.contextmanager
def shuffle(workload, **node_options):
    with hosts.cluster(**node_options) as cluster, shuffle_on(cluster, workload) as run:
        yield run


def bulk_words(size_bytes):
    return np.random.default_rng(0).bit_generator.random_raw(size_bytes // 8)


def _timed_copy(copy, expected_sum):
    began = time.perf_counter()
    words = copy()
    seconds = time.perf_counter() - began
    assert words.sum() == expected_sum, "the array differs from the one that was sent"
    return seconds


def median_call(call):
    """The median seconds of many calls that each fetch `SMALL_VALUE`."""
    seconds = []
    for _ in range(CALLS):
        began = time.perf_counter()
        value = call()
        seconds.append(time.perf_counter() - began)
        assert value == SMALL_VALUE, "the value differs from the one that was sent"
    return statistics.median(seconds)


def _bulk_getter(writer, reader, size_bytes):
    writer.put("bulk", words := bulk_words(size_bytes))
    return functools.partial(_timed_copy, lambda: reader.get("bulk"), words.sum())


@contextlib.contextmanager
def _writer_and_reader(host, **options):
    with (
        hosts.cluster(**options) as cluster,
        cluster.connect(0) as writer,
        cluster.connect(host) as reader,
    ):
        yield writer, reader


@contextlib.contextmanager
def bulk(size_bytes=BULK_BYTES, host=hosts.ELSEWHERE, tls=False):
    with _writer_and_reader(host, tls=tls) as clients:
        yield _bulk_getter(*clients, size_bytes)


@contextlib.contextmanager
def small_get(host=hosts.ELSEWHERE):
    with _writer_and_reader(host) as (writer, reader):
        writer.put("small", SMALL_VALUE)
        yield lambda: median_call(lambda: reader.get("small"))


@contextlib.contextmanager
def relayed():
    """Bulk, from a node that advertises a port on which nothing listens."""
    logging.getLogger("shuffled").setLevel(logging.ERROR)
    with shuffled.LocalCluster(0) as cluster, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with (
            cluster.connect(serve=True, advertise=f"127.0.0.1:{closed.getsockname()[1]}") as writer,
            cluster.connect(host_id="elsewhere") as reader,
        ):
            yield _bulk_getter(writer, reader, BULK_BYTES)


@contextlib.contextmanager
def replicated_read(signal_number):
    """Streams 512 MiB that has two copies. After a batch, the reader's node gets the signal."""
    workload = workloads.Workload(rows=1 << 19, row_bytes=1024, maps=16, keyed=False)
    inputs = [workload.batch(map_id) for map_id in range(workload.maps)]

    def run():
        # With shared memory, the reader would not notice that its node is frozen.
        with hosts.cluster() as cluster, cluster.connect(0, shared_memory=False) as client:
            shuffle = client.shuffle("s", maps=workload.maps, partitions=1, by="id", replicas=2)
            for map_id, batch in enumerate(inputs):
                shuffle.write(map_id, batch)
            began = time.perf_counter()
            outputs = [next(batches := shuffle.read(0))]
            if signal_number:
                os.kill(cluster.node_pids[0], signal_number)
            outputs += batches
            seconds = time.perf_counter() - began
        assert workloads.fingerprint(outputs) == workloads.fingerprint(inputs)
        return seconds

    yield run


def _socket_sender(pipe, address, size_bytes, files):
    words = bulk_words(size_bytes)
    pipe.send(words.sum())
    sock = socket.create_connection(address)
    if files:
        context = ssl.create_default_context(cafile=files["tls_ca"])
        sock = context.wrap_socket(sock, server_hostname=address[0])
    with sock:
        while sock.recv(1):
            sock.sendall(words)


@contextlib.contextmanager
def raw_socket(size_bytes, tls=False, reuses=False):
    """Blocking `sendall` and `recv_into` between two processes, unchecked."""
    kept = np.empty(size_bytes // 8, np.uint64)

    def copy():
        sock.sendall(b"?")
        words = kept if reuses else np.empty_like(kept)
        left = memoryview(words).cast("B")
        while left:
            received = sock.recv_into(left, 0, 0 if tls else socket.MSG_WAITALL)
            assert received, "the sender has gone"
            left = left[received:]
        return words

    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        hosts.certified() if tls else contextlib.nullcontext() as files,
        process(_socket_sender, listener.getsockname(), size_bytes, files) as pipe,
    ):
        expected_sum, (sock, _) = receive(pipe), listener.accept()
        if tls:
            context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
            context.load_cert_chain(files["tls_cert"], files["tls_key"])
            sock = context.wrap_socket(sock, server_side=True)
        with sock:
            yield lambda: _timed_copy(copy, expected_sum)
