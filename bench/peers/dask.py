"""Dask's P2P shuffle, on worker processes with a thread each."""

import contextlib
import functools
import gc
import time

import pyarrow as pa

from bench import tables, workloads
from bench.peers import driver
from bench.ranks import PATIENCE_S, WORKERS

STREAMING_WORKER_MEMORY = "2GiB"  # at 1 GiB its workers are killed again and again

# Dask has its workers hand freed memory back at once, and fault it in again.
_NO_TRIMMING = {
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 1 << 30,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 32 << 20,
}


@contextlib.contextmanager
def _started(memory_limit, uses_disk):
    import dask
    from distributed import Client, LocalCluster

    dask.config.set({**_NO_TRIMMING, "distributed.p2p.storage.disk": uses_disk})
    quiet = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    workers = {"n_workers": WORKERS, "threads_per_worker": 1, "memory_limit": memory_limit}
    with LocalCluster(**workers, **quiet) as cluster, Client(cluster) as client:
        yield client


def _frame(workload, map_id):
    import pandas as pd

    if workload.is_streamed:
        return pd.DataFrame(workload.batch(map_id), copy=False)
    return tables.table(workload, map_id).to_pandas()


def _source(workload):
    import dask.dataframe as dd

    meta = _frame(workload, 0).iloc[:0].copy()
    return dd.from_map(functools.partial(_frame, workload), range(workload.maps), meta=meta)


def _shuffled(data):
    return data.shuffle("key", shuffle_method="p2p", ignore_index=True)


def _await_forgetting(client, kept):
    """Or Dask would answer the next run from the results of this one."""
    give_up_at = time.monotonic() + PATIENCE_S
    while sum(map(len, client.has_what().values())) > kept:
        assert time.monotonic() < give_up_at, "the last run's data was not freed"
        gc.collect()
        time.sleep(0.1)


@contextlib.contextmanager
def _job(workload):
    from distributed import futures_of, wait

    def run():
        wait(futures := futures_of(_shuffled(data).persist()))
        return futures

    def summarise(futures):
        frames = (futures.pop().result() for _ in range(len(futures)))
        found = driver.summaries(pa.Table.from_pandas(f, preserve_index=False) for f in frames)
        _await_forgetting(client, workload.maps)
        return found

    with _started("10GiB", uses_disk=False) as client:
        wait(data := _source(workload).persist())
        yield run, summarise


def _summary(frame):
    return workloads.summarise(0, [{name: column.to_numpy() for name, column in frame.items()}])


@contextlib.contextmanager
def _streaming_job(workload):
    import dask
    from distributed import as_completed

    def run(workload):
        parts = map(dask.delayed(_summary), _shuffled(_source(workload)).to_delayed())
        # Taken as they come, so that the summaries do not fill the workers' memory.
        return [future.result() for future in as_completed(client.compute(list(parts)))]

    def finish(summaries):
        _await_forgetting(client, 0)
        return summaries

    with _started(STREAMING_WORKER_MEMORY, uses_disk=True) as client:
        finish(run(driver.rehearsal(workload)))
        yield lambda: run(workload), finish


def shuffle(workload):
    return driver.driven(_streaming_job if workload.is_streamed else _job, workload)
