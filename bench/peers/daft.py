"""Daft on its Ray runner; its native runner does not repartition."""

import contextlib
import tempfile

from bench import tables
from bench.peers import driver
from bench.peers.ray import started

# The Flight shuffle is the faster one for large blocks, but takes minutes for tiny ones.
MIN_FLIGHT_BLOCK_BYTES = 64 << 10


@contextlib.contextmanager
def _job(workload):
    import daft
    import ray

    def summarise(output):
        parts = map(ray.get, output.iter_partitions())
        return driver.summaries(part.to_arrow(concat_record_batches=True) for part in parts)

    with started():
        daft.set_runner_ray(noop_if_initialized=True)
        if workload.size_bytes // workload.maps**2 >= MIN_FLIGHT_BLOCK_BYTES:
            daft.set_execution_config(
                shuffle_algorithm="flight_shuffle",
                flight_shuffle_dirs=[tempfile.gettempdir()],
                flight_shuffle_compression="none",
            )
        data = daft.from_arrow([tables.table(workload, n) for n in range(workload.maps)]).collect()
        yield lambda: data.repartition(workload.maps, "key").collect(), summarise


def shuffle(workload):
    return driver.driven(_job, workload)
