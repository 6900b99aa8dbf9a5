"""How long the data of a Dask shuffle stays: from its first task to the end of the computation.

No task can tell that end, since any worker may die and a computation may be cancelled. The
scheduler can, and it outlives the workers.
"""

import contextlib
import copy
import logging
import threading
import time
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import distributed
from distributed.scheduler import Scheduler, TaskState
from tornado.ioloop import PeriodicCallback

from shuffled.client.blocking import Shuffle
from shuffled.errors import ReleasedError, ShuffledError

log = logging.getLogger("shuffled")

_SWEEP_MS = 200
_CLOSE_S = 3.0  # how long a scheduler that closes waits for the registry
_PENDING = {"waiting", "queued", "no-worker", "processing"}


def is_on_worker() -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True


def entrust_to_scheduler(key: str, shuffle: Shuffle) -> Shuffle:
    """From a task. If an earlier attempt of it has entrusted a shuffle, that one is returned."""
    dask_client, task_key = distributed.get_client(), distributed.get_worker().get_current_task()
    dask_client.register_plugin(_Keeper())
    kept: Shuffle = dask_client.run_on_scheduler(_entrust, task_key, key, shuffle)
    if kept.name != shuffle.name:
        shuffle.release()
    return kept


def release_with_handle(shuffle: Shuffle) -> None:
    """For Dask's local schedulers, which drop a result once nothing needs it."""
    weakref.finalize(shuffle, _release_soon, copy.copy(shuffle)).atexit = False


def _entrust(task_key: Hashable, key: str, shuffle: Shuffle, dask_scheduler: Scheduler) -> Shuffle:
    keeper: _Keeper = dask_scheduler.plugins[_Keeper.name]
    task = dask_scheduler.tasks.get(task_key)
    # Not by the task's key, which is the same when the graph is computed again.
    return keeper.runs.setdefault((id(task), key), _Run(task, shuffle)).shuffle


class _Run(NamedTuple):
    task: TaskState | None  # that opened it; None if it was cancelled meanwhile
    shuffle: Shuffle


class _Keeper(distributed.SchedulerPlugin):
    name = "shuffled"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self.runs: dict[tuple[int, str], _Run] = {}
        self._releases: list[threading.Thread] = []
        self._sweeper = PeriodicCallback(self._sweep, _SWEEP_MS)
        self._sweeper.start()

    def _sweep(self) -> None:
        self._releases = [thread for thread in self._releases if thread.is_alive()]
        for key, run in list(self.runs.items()):
            if run.task is None or not _feeds_pending_work(run.task):
                self._releases.append(_release_soon(self.runs.pop(key).shuffle))

    async def close(self) -> None:
        self._sweeper.stop()
        self._releases += [_release_soon(run.shuffle) for run in self.runs.values()]
        give_up_at = time.monotonic() + _CLOSE_S
        for thread in self._releases:
            thread.join(give_up_at - time.monotonic())


def _feeds_pending_work(start: TaskState) -> bool:
    """Looks as far as the results that a client has asked for, such as persisted partitions."""
    seen, stack = {start}, [start]
    while stack:
        if (task := stack.pop()).state in _PENDING:
            return True
        if not task.who_wants:
            stack += (unseen := task.dependents - seen)
            seen |= unseen
    return False


def _release_soon(shuffle: Shuffle) -> threading.Thread:
    """In a thread, as neither an event loop nor a finaliser may wait for the registry."""

    def release() -> None:
        try:
            with contextlib.suppress(ReleasedError):
                shuffle.release()
        except ShuffledError as error:
            log.warning("%s stays until its ttl ends: %s", shuffle.name, error)

    thread = threading.Thread(target=release, name="shuffled-release", daemon=True)
    thread.start()
    return thread
