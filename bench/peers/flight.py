"""Arrow Flight between two processes."""

import contextlib
import time

import pyarrow as pa

from bench import contenders, hosts
from bench.ranks import process, receive

BATCH_BYTES = 8 << 20  # faster than 1 MiB


def _serve(pipe, size_bytes, files):
    from pyarrow import flight

    class Server(flight.FlightServerBase):
        def do_get(self, context, ticket):
            return flight.RecordBatchStream(table)

        def do_action(self, context, action):
            yield contenders.SMALL_VALUE

    words = contenders.bulk_words(size_bytes)
    table = pa.table({"words": words})
    table = pa.Table.from_batches(table.to_batches(BATCH_BYTES // 8), table.schema)
    pairs = [(files["tls_cert"].read_bytes(), files["tls_key"].read_bytes())] if files else None
    server = Server(_address(0, files), tls_certificates=pairs)
    pipe.send((server.port, int(words.sum())))
    server.serve()


def _address(port, files):
    return f"{'grpc+tls' if files else 'grpc'}://127.0.0.1:{port}"


@contextlib.contextmanager
def _connected(size_bytes, tls=False):
    from pyarrow import flight

    with (
        hosts.certified() if tls else contextlib.nullcontext() as files,
        process(_serve, size_bytes, files) as pipe,
    ):
        port, expected_sum = receive(pipe)
        roots = files["tls_ca"].read_bytes() if tls else None
        with flight.connect(_address(port, files), tls_root_certs=roots) as client:
            yield client, expected_sum


@contextlib.contextmanager
def bulk(size_bytes, tls=False):
    """The batches are left as they come, and not joined into one array."""
    from pyarrow import flight

    def run():
        began = time.perf_counter()
        table = client.do_get(flight.Ticket(b"words")).read_all()
        seconds = time.perf_counter() - began
        total = sum(int(chunk.to_numpy().sum()) for chunk in table["words"].chunks)
        assert total % 2**64 == expected_sum, "the array differs from the one that was sent"
        return seconds

    with _connected(size_bytes, tls) as (client, expected_sum):
        yield run


@contextlib.contextmanager
def action():
    def call():
        [result] = client.do_action(("get", b"small"))
        return result.body.to_pybytes()

    with _connected(0) as (client, _):
        yield lambda: contenders.median_call(call)
