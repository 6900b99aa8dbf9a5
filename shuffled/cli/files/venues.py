"""Where the file shuffle runs: its nodes and its workers."""

import contextlib
import logging
import secrets
from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shuffled.cli.files import workers
from shuffled.cli.files.dask_executor import DaskExecutor
from shuffled.client.blocking import Client, connect
from shuffled.client.cluster import LocalCluster
from shuffled.engines.extras import need_extra
from shuffled.errors import DataLostError, DeadlineError, ShuffledError

_WORKERS_PER_NODE = 4
_ANSWER_S = 10.0  # for the registry and the scheduler
_FIRST_WORKER_S = 60.0


@dataclass(frozen=True)
class ThisMachine:
    memory_bytes: int
    spill_dir: str | None

    def locate(self, path: Path) -> Path:
        return path

    @contextlib.contextmanager
    def open(self, tasks: int, paths: list[Path]) -> Iterator[tuple[Client, Executor]]:
        size = min(workers.cores(), tasks)
        nodes = -(-size // _WORKERS_PER_NODE)
        try:
            with (
                LocalCluster(nodes, memory=self.memory_bytes // nodes, dir=self.spill_dir) as local,
                local.connect() as client,
                workers.pool(size) as pool,
            ):
                yield client, pool
        except DataLostError as error:
            raise ShuffledError(
                f"a node of the local cluster failed; if memory ran out, lower --memory ({error})"
            ) from None


@dataclass(frozen=True)
class DaskCluster:
    scheduler: str
    registry: str | None

    def __post_init__(self) -> None:
        need_extra("dask", "distributed", needed_by="--dask")

    def locate(self, path: Path) -> Path:
        """Workers have another working directory."""
        return path.absolute()

    @contextlib.contextmanager
    def open(self, tasks: int, paths: list[Path]) -> Iterator[tuple[Client, Executor]]:
        """Every worker must see `paths`."""
        import distributed

        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # its errors are raised too
        with self._connect() as client, self._dial() as dask, DaskExecutor(dask) as executor:
            self._check_workers(dask, paths)
            try:
                yield client, executor
            except DataLostError as error:
                raise ShuffledError(f"a node failed, so run it again ({error})") from None
            except distributed.KilledWorker as error:
                raise ShuffledError(
                    f"Dask's workers kept dying; if memory ran out, try more --partitions ({error})"
                ) from None

    def _dial(self) -> Any:
        import distributed

        try:
            return distributed.Client(self.scheduler, timeout=_ANSWER_S, set_as_default=False)
        except OSError as error:
            raise OSError(f"--dask {self.scheduler} leads to no Dask scheduler: {error}") from None

    @contextlib.contextmanager
    def _connect(self) -> Iterator[Client]:
        """To a new namespace, which is emptied at the end."""
        namespace = f"files-{secrets.token_hex(8)}"
        with connect(self.registry, namespace=namespace, timeout=_ANSWER_S) as hasty:
            try:
                with connect(self.registry, namespace=namespace) as client:
                    yield client
            finally:
                with contextlib.suppress(ShuffledError):  # the ttl will do it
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


Venue = ThisMachine | DaskCluster
