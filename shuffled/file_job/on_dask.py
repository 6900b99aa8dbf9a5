"""The backend that runs a file job on Dask's workers, with a cluster for its exchanges."""

import contextlib
import functools
import itertools
import logging
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shuffled.base.errors import DataLostError, DeadlineError, ShuffledError
from shuffled.base.extras import need_extra
from shuffled.client.blocking import Client, Shuffle, connect
from shuffled.file_job.backend import AMPLE_WORKER_BYTES, LEAST_WORKER_BYTES, Runtime
from shuffled.file_job.dask_executor import DaskExecutor
from shuffled.file_job.exchange import Exchange, MemoryBudget
from shuffled.file_job.fragments import FragmentRun
from shuffled.file_job.ordering import WorkerLimits
from shuffled.rows import ranges
from shuffled.rows.hashing import keys
from shuffled.rows.hashing.keys import Words
from shuffled.rows.ranges import Bytes
from shuffled.rows.schemas.strings import Strings
from shuffled.sources.formats.format import Split

_ANSWER_S = 10.0  # The registry and the scheduler get this long to answer.
_FIRST_WORKER_S = 60.0
_TTL_S = 60.0  # If this process is killed, its data stays on the cluster for this long.


@dataclass(frozen=True)
class DaskCluster:
    """This backend runs the job on Dask's workers, and exchanges rows through a cluster."""

    scheduler: str
    registry: str | None
    workers = 4  # These threads of this process only look at the files.
    scratch = None
    memory = MemoryBudget(0)  # The workers read each file themselves.

    def __post_init__(self) -> None:
        need_extra("dask", "distributed", needed_by="--dask")

    def locate(self, split: Split) -> Split:
        """Make the split's path absolute, since the workers have another working directory."""
        name = str(Path(split.file.name).absolute()) if split.file.is_local else split.file.name
        return replace(split, file=replace(split.file, name=name))

    @contextlib.contextmanager
    def open(self, paths: list[Path], worker_bytes: int) -> Iterator[Runtime]:
        """Connect to the registry and to Dask, and check that every worker sees `paths`."""
        import distributed

        for name in ("distributed", "distributed.client"):  # their errors are raised too
            logging.getLogger(name).setLevel(logging.CRITICAL)
        with (
            self._connect() as client,
            self._connect_to_dask() as dask,
            DaskExecutor(dask, client) as executor,
        ):
            self._check_workers(dask, paths)
            names = map("files-{}".format, itertools.count())

            def new_exchange(maps: int, buckets: int) -> Exchange:
                return ClusterExchange(
                    client.shuffle(next(names), maps=maps, partitions=buckets, by="key", ttl=_TTL_S)
                )

            try:
                yield Runtime(executor, new_exchange, WorkerLimits(_thread_bytes(dask), None))
            except DataLostError as error:
                raise ShuffledError(f"a node failed, so run it again ({error})") from None
            except distributed.KilledWorker as error:
                raise ShuffledError(
                    f"Dask's workers kept dying; if memory ran out, give them more ({error})"
                ) from None

    def _connect_to_dask(self) -> Any:
        import distributed

        try:
            return distributed.Client(self.scheduler, timeout=_ANSWER_S, set_as_default=False)
        except OSError as error:
            raise OSError(f"--dask {self.scheduler} leads to no Dask scheduler: {error}") from None

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Client]:
        """Connect to a new namespace, which is emptied at the end."""
        namespace = f"files-{secrets.token_hex(8)}"
        with connect(self.registry, namespace=namespace, timeout=_ANSWER_S) as hasty:
            try:
                with connect(self.registry, namespace=namespace) as client:
                    yield client
            finally:
                with contextlib.suppress(ShuffledError):  # The data will expire anyway.
                    for name in hasty.list():
                        hasty.delete(name)

    def _check_workers(self, dask: Any, paths: list[Path]) -> None:
        try:
            dask.wait_for_workers(1, timeout=_FIRST_WORKER_S)
        except TimeoutError:
            raise DeadlineError(f"the Dask cluster at {self.scheduler} has no worker") from None
        for path in paths:
            if blind := [
                worker for worker, sees in dask.run(Path.exists, path).items() if not sees
            ]:
                raise FileNotFoundError(
                    f"the Dask worker {blind[0]} does not see {path}: the input and --out must be "
                    "on a file system that all workers have at the same path"
                )


def _thread_bytes(dask: Any) -> int:
    """Return half of the smallest worker's memory for each thread.

    Dask pauses a worker that fills up.
    """
    described = dask.scheduler_info()["workers"].values()
    shares = [
        each["memory_limit"] // each["nthreads"] for each in described if each["memory_limit"]
    ]
    return int(max(LEAST_WORKER_BYTES, min([2 * AMPLE_WORKER_BYTES, *shares]) // 2))


class ClusterExchange(Exchange):
    """This exchange keeps fragments on a cluster's nodes, as the rows of a shuffle by key."""

    def __init__(self, shuffle: Shuffle) -> None:
        self._shuffle = shuffle

    def write(self, map_id: int, runs: Iterable[FragmentRun]) -> None:
        labels = _labels(self._shuffle.partitions)
        batches = (Strings(run.data, np.diff(run.offsets), labels[run.buckets]) for run in runs)
        self._shuffle.write(map_id, batches)

    def read(self, bucket: int) -> Iterator[Bytes]:
        for batch in self._shuffle.read(bucket):
            if isinstance(batch, Strings) and len(batch.lengths):
                yield from np.split(batch.data, ranges.offsets_of(batch.lengths)[1:-1])

    def release(self) -> None:
        self._shuffle.release()


@functools.lru_cache(maxsize=4)
def _labels(partitions: int) -> Words:
    """Find a key for each partition that the key hash sends there."""
    labels, start = np.zeros(partitions, np.uint64), 1
    while not labels.all():
        words = np.arange(start, start := start + 4 * partitions, dtype=np.uint64)
        labels[keys.partitions_of([words], partitions)] = words
    return labels
