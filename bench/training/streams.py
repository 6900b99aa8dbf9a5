"""What has no peer: the waits and the memory of a long stream, and the downloaded bytes."""

import contextlib
import multiprocessing
import socket
import socketserver
import threading
import time

import numpy as np
import psutil

import shuffled
from bench.ranks import PATIENCE_S, on_ranks
from bench.training.contenders import BATCH
from bench.training.corpora import ROW_BYTES
from shuffled.base.units import MIB
from shuffled.client.admin import Admin
from tools import s3_server

STEP_S, STEP_ROWS = 0.01, 1024
DOWNLOADERS = 4


def hold_the_gil(seconds):
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


@contextlib.contextmanager
def _watching(client):
    """Gives a growing list of the bytes of this process, of the node's memory and of its disk."""

    def watch():
        while not stopping.wait(0.2):
            [node] = Admin(client).nodes()
            samples.append([me.memory_info().rss, node.usage.memory_bytes, node.usage.disk_bytes])

    samples, stopping, me = [], threading.Event(), psutil.Process()
    (thread := threading.Thread(target=watch)).start()
    try:
        yield samples
    finally:
        stopping.set()
        thread.join()


def long_stream(bench, shape, on_s3, step=time.sleep, columns=None):
    """One epoch, on a node that has memory for a tenth of the rows."""
    folder = bench.corpora.folder(shape, on_s3)
    memory_bytes, window = shape.rows * ROW_BYTES // 10, bench.corpora.size_bytes(shape) // 40
    with shuffled.LocalCluster(1, memory=memory_bytes) as cluster, cluster.connect() as client:
        stream = client.stream_from_files("long", f"{folder}/*.parquet", window=window)
        batches = iter(shuffled.torch.DataLoader(stream, STEP_ROWS, seed=7, columns=columns))
        rows, waits = len(next(batches)["id"]), []
        with _watching(client) as samples:
            began = asked = time.perf_counter()
            for batch in batches:
                waits.append(time.perf_counter() - asked)
                rows += len(batch["id"])
                step(STEP_S)
                asked = time.perf_counter()
    assert rows == shape.rows
    yield f"the node has {memory_bytes / MIB:.0f} MiB, and a window {window / MIB:.0f} MiB of files"
    share, longest_ms = sum(waits) / (asked - began), 1000 * max(waits)
    yield f"the trainer waits for {share:.2%} of its time, and at most {longest_ms:.0f} ms at once"
    thirds = [each.max(axis=0) / MIB for each in np.array_split(np.array(samples), 3)]
    for what, *peaks in zip(("the trainer", "the node", "spilled"), *thirds, strict=True):
        yield f"{what}: at most {', '.join(f'{each:.0f}' for each in peaks)} MiB in each third"


class _Relay(socketserver.BaseRequestHandler):
    """To the S3 server. It counts all that comes back, with headers and listings."""

    def handle(self):
        host, port = s3_server.SERVER.split(":")
        with socket.create_connection((host, port)) as upstream:
            threading.Thread(None, _pump, None, (self.request, upstream, []), daemon=True).start()
            _pump(upstream, self.request, self.server.counts)


def _pump(source, target, counts):
    with contextlib.suppress(OSError):
        while data := source.recv(MIB):
            counts.append(len(data))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def _download_job(rank, address, token, url, endpoint, barrier):
    def run():
        kind, options, rows = next(kinds), {"endpoint_url": endpoint}, 0
        source = getattr(client, kind)(kind, f"{url}/*.parquet", storage_options=options)
        for batch in source.loader(BATCH, seed=7, rank=rank, world_size=DOWNLOADERS):
            rows += len(batch)
            barrier.wait(PATIENCE_S)  # as for the gradients
        return rows

    kinds = iter(["stream_from_files", "dataset_from_files"])
    with shuffled.connect(address, token=token) as client:
        yield run, int


def downloads(bench, shape, on_s3):
    url, size_bytes = bench.corpora.folder(shape, on_s3), bench.corpora.size_bytes(shape)
    barrier = multiprocessing.get_context("spawn").Barrier(DOWNLOADERS)
    with contextlib.ExitStack() as stack:
        relay = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay))
        relay.counts, relay.daemon_threads = [], True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)
        cluster = stack.enter_context(shuffled.LocalCluster(1))
        endpoint = f"http://127.0.0.1:{relay.server_address[1]}"
        arguments = cluster.address, cluster.token, url, endpoint, barrier
        run = stack.enter_context(on_ranks(_download_job, sum, *arguments, ranks=DOWNLOADERS))
        for kind in ("a stream", "a dataset"):
            relay.counts.clear()
            assert run() == shape.rows
            ratio = sum(relay.counts) / size_bytes
            yield f"{DOWNLOADERS} ranks download {ratio:.3f} times the files' bytes for {kind}"
