"""Where the file shuffle runs: its workers, and the exchanges between them."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from shuffled.base import cgroup
from shuffled.base.units import GIB, MIB
from shuffled.file_job.exchange import Exchange, LocalExchange, MemoryBudget
from shuffled.file_job.ordering import WorkerLimits
from shuffled.rows import ranges
from shuffled.sources import workers
from shuffled.sources.formats.format import Split

# A worker gets this much to put a partition in order, whatever --memory says.
LEAST_WORKER_BYTES = 96 * MIB
AMPLE_WORKER_BYTES = 768 * MIB  # This is enough for the largest partition that the command chooses.
_WORKER_OVERHEAD_BYTES = 96 * MIB  # A worker needs this for the batches that it reads and writes.


class Runtime(NamedTuple):
    """This is what an open backend gives a job: workers, exchanges, and each worker's limits."""

    executor: Executor
    new_exchange: Callable[[int, int], Exchange]  # It takes the numbers of maps and of buckets.
    limits: WorkerLimits


class Backend(Protocol):
    """A backend says where the tasks of a job run."""

    @property
    def workers(self) -> int:
        """So many threads of this process look at the files."""

    @property
    def scratch(self) -> str | None:
        """This folder is used in place of the temporary one."""

    @property
    def memory(self) -> MemoryBudget:
        """Small files stay in memory between the passes, for as long as this has room."""

    def locate(self, split: Split) -> Split:
        """Return a split as the workers can find it."""

    def open(
        self, paths: list[Path], worker_bytes: int
    ) -> contextlib.AbstractContextManager[Runtime]:
        """Start the workers, each of which must see `paths` and needs `worker_bytes`."""


@dataclass(frozen=True)
class ThisMachine:
    """This backend runs the job on threads of this process.

    Nodes would only add processes to start, and copies of each row.
    """

    workers: int
    memory_bytes: int
    scratch: str | None

    @classmethod
    def fitting(cls, count: int | None, memory_bytes: int | None, scratch: str | None) -> Self:
        """Fill in defaults that follow the machine and the limits of this process's cgroup."""
        machine_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        share_bytes = cgroup.default_memory_bytes(most_bytes=machine_bytes // 2)
        fed = max(1, share_bytes // (LEAST_WORKER_BYTES + _WORKER_OVERHEAD_BYTES))
        count = count or min(cgroup.usable_cores(), fed)
        if memory_bytes is None:
            memory_bytes = min(max(2 * GIB, count * AMPLE_WORKER_BYTES), share_bytes)
        return cls(count, memory_bytes, scratch)

    @functools.cached_property
    def memory(self) -> MemoryBudget:
        return MemoryBudget(self.memory_bytes // 8)

    def locate(self, split: Split) -> Split:
        return split

    @contextlib.contextmanager
    def open(self, paths: list[Path], worker_bytes: int) -> Iterator[Runtime]:
        """Start the workers, each of which needs `worker_bytes`. The exchanges get the rest."""
        limits = WorkerLimits(
            max(LEAST_WORKER_BYTES, self.memory_bytes // self.workers), self.scratch
        )
        working_bytes = self.workers * min(limits.memory_bytes, worker_bytes)
        budget = MemoryBudget(self.memory_bytes - self.memory.taken_bytes - working_bytes)
        ranges.keep_steps_on_the_heap()
        if self.scratch:
            Path(self.scratch).mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as exchanges, workers.pool(self.workers) as pool:

            def new_exchange(maps: int, buckets: int) -> Exchange:
                exchange = LocalExchange(maps, budget, self.scratch)
                exchanges.callback(exchange.release)
                return exchange

            yield Runtime(pool, new_exchange, limits)
