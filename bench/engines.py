"""`shuffled.dask.shuffle` beside Dask's P2P shuffle, in turns on one Dask cluster.

keyed: the time of the keyed workload, from persisted input to persisted output. P2P runs with
its defaults, and then without files.
kills: how many maps run again if a worker is killed while writing, or while reading.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import os
import signal
import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import dask
import dask.dataframe as dd
import distributed
import pandas as pd
from dask.dataframe.dask_expr._shuffle import P2PShuffle

import shuffled
import shuffled.dask
from bench import hosts, isolation, workloads
from bench.ranks import PATIENCE_S, WORKERS
from bench.turns import compare

KEYED = workloads.WORKLOADS["keyed"]
SMALL = dataclasses.replace(KEYED, rows=KEYED.rows // 16)


def _frame(workload, map_id):
    return pd.DataFrame(workload.batch(map_id))


def _arrays(frame):
    return {name: column.to_numpy() for name, column in frame.items()}


def _p2p(ddf):
    return ddf.shuffle("key", shuffle_method="p2p", ignore_index=True)


def _p2p_in_memory():
    """`distributed.p2p.storage.disk: False`, which Dask heeds for arrays but not for DataFrames."""
    on_disk = P2PShuffle._layer

    def layer(shuffle):
        tasks = on_disk(shuffle)
        [barrier] = [task for task in tasks.values() if hasattr(task, "spec")]
        barrier.spec = dataclasses.replace(barrier.spec, disk=False)
        return tasks

    return mock.patch.object(P2PShuffle, "_layer", layer)  # the scheduler is in this process


def _verify(dask_client, workload, result):
    def summarise(frame, number):
        return workloads.summarise(
            workloads.fingerprint([workload.batch(number)]), [_arrays(frame)]
        )

    futures = distributed.futures_of(result)
    summaries = dask_client.map(summarise, futures, range(len(futures)), pure=False)
    workloads.verify(workload, dask_client.gather(summaries))


def _settle(dask_client, client, keys):
    """Waits until the last run has been forgotten, or Dask would answer from it."""
    give_up_at = time.monotonic() + PATIENCE_S
    while client.list() or sum(map(len, dask_client.has_what().values())) > keys:
        assert time.monotonic() < give_up_at, "the last run's data was not freed"
        gc.collect()
        time.sleep(0.1)
    dask_client.wait_for_workers(WORKERS, PATIENCE_S)


def _timed(dask_client, workload, build):
    began = time.perf_counter()
    distributed.wait(result := build().persist(), PATIENCE_S)
    seconds = time.perf_counter() - began
    _verify(dask_client, workload, result)
    return seconds


def keyed(dask_client, client, shuffles, repeats):
    load = functools.partial(_frame, KEYED)
    source = dd.from_map(load, range(KEYED.maps), meta=load(0).iloc[:0].copy()).persist()
    distributed.wait(source, PATIENCE_S)

    def case(shuffle, setting=contextlib.nullcontext):
        def run():
            _settle(dask_client, client, KEYED.maps)
            with setting():
                return _timed(dask_client, KEYED, lambda: shuffle(source))

        return contextlib.nullcontext(run)

    for name, setting in {"P2P": contextlib.nullcontext, "P2P in memory": _p2p_in_memory}.items():
        ours, theirs = compare(case(shuffles["shuffled"]), case(_p2p, setting), repeats)
        print(f"keyed: shuffled {ours:.2f} s, {name} {theirs:.2f} s, ratio {theirs / ours:.2f}")


def _count(path, kill_at):
    """Adds one to a count that all workers share, and kills the one that makes it `kill_at`."""
    with path.open("ab", buffering=0) as file:
        file.write(b".")
        if file.tell() == kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def _with_kill(dask_client, shuffle, folder, phase):
    """The seconds, and the number of maps that ran again, apart from one that was cut short."""

    def load(map_id):
        _count(folder / "maps", SMALL.maps * 3 // 4 if phase == "writing" else None)
        return _frame(SMALL, map_id)

    def use(frame):
        _count(folder / "reads", SMALL.maps // 2 if phase == "reading" else None)
        return frame

    def build():
        source = dd.from_map(load, range(SMALL.maps), meta=meta)
        return shuffle(source).map_partitions(use, meta=meta)

    meta = _frame(SMALL, 0).iloc[:0].copy()
    seconds = _timed(dask_client, SMALL, build)
    return seconds, (folder / "maps").stat().st_size - SMALL.maps - (phase == "writing")


def kills(dask_client, client, shuffles, repeats):
    print(f"{'kills':<16}{'killed while':<14}{'seconds':>8}  maps run again, of {SMALL.maps}")
    for phase in ("-", "writing", "reading"):
        runs = {name: [] for name in shuffles}
        for _ in range(repeats):
            for name, results in runs.items():
                _settle(dask_client, client, 0)
                with tempfile.TemporaryDirectory() as folder:
                    results.append(_with_kill(dask_client, shuffles[name], Path(folder), phase))
        for name, results in runs.items():
            seconds, again = zip(*results, strict=True)
            print(f"{name:<16}{phase:<14}{statistics.median(seconds):>8.2f}  {list(again)}")


CASES = {"keyed": keyed, "kills": kills}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.engines", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--no-trim",
        action="store_true",
        help="let the workers keep freed memory, which by default Dask has them give back at once",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)!r}")
    isolation.enter()
    if arguments.no_trim:
        limits = {"MALLOC_TRIM_THRESHOLD_": 1 << 30, "MALLOC_MMAP_THRESHOLD_": 32 << 20}
        dask.config.set({f"distributed.nanny.pre-spawn-environ.{k}": v for k, v in limits.items()})
    # A worker that is down this long after its death, if only from the next, stays down.
    dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"})
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        shuffled.LocalCluster(hosts.NODES) as cluster,
        cluster.connect() as client,
        distributed.LocalCluster(
            n_workers=WORKERS, threads_per_worker=1, memory_limit="10GiB", **options
        ) as dask_cluster,
        distributed.Client(dask_cluster) as dask_client,
    ):
        shuffles = {
            "shuffled": functools.partial(shuffled.dask.shuffle, on="key", client=client),
            "P2P": _p2p,
        }
        for name in arguments.cases or CASES:
            CASES[name](dask_client, client, shuffles, arguments.repeats)


if __name__ == "__main__":
    main()
