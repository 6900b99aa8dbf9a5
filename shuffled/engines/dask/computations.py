"""What Dask's scheduler keeps for each computation of a shuffle or a dataset.

It decides when the writes fit together, and when a shuffle's data is freed. No task can tell
either, since any worker may die and a computation may be cancelled.
"""

import contextlib
import copy
import logging
import secrets
import threading
import time
import weakref
from collections.abc import Callable, Container, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import distributed
from distributed.scheduler import Scheduler, TaskState
from tornado.ioloop import PeriodicCallback

from shuffled.base.errors import ConflictError, ReleasedError, ShuffledError
from shuffled.client.blocking import Shuffle
from shuffled.engines.dask import internals
from shuffled.engines.dask.lineage import BARRIER, Lineage, inputs_first, results_of

log = logging.getLogger("shuffled")

_SWEEP_MS = 200
_CLOSE_S = 3.0  # how long a scheduler that closes waits for the registry
_MAX_ROUNDS = 10
_MAX_STRAYS = 10
_PENDING = {"waiting", "queued", "no-worker", "processing"}


@dataclass(frozen=True)
class Round:
    """One try at writes that fit together. A barrier ends it, or the scheduler begins the next."""

    shuffle: Shuffle | None  # None for a dataset
    to_check: frozenset[int] = frozenset()
    is_read: bool = False  # then it is too late to start over
    token: str = field(default_factory=lambda: secrets.token_hex(8))


def is_on_worker() -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True


def begin(key: str, shuffle: Shuffle | None = None) -> Round:
    """From the task on which all writes depend. If it ran before, the earlier shuffle stays."""
    if not is_on_worker():
        return Round(shuffle)
    distributed.get_client().register_plugin(_Keeper())
    current: Round = _ask(_Keeper.begin, key, shuffle)
    if shuffle and current.shuffle and current.shuffle.name != shuffle.name:
        shuffle.release()
    return current


def conclude(
    current: Round, lost: Iterable[int], *, start_over: bool = False, content: bytes = b""
) -> None:
    """From the barrier. Returns if the writes fit together, and else has Dask come back later.

    `content` is a digest of all that a shuffle holds.
    """
    if is_on_worker() and not _ask(_Keeper.conclude, current.token, set(lost), start_over, content):
        raise distributed.Reschedule


def release_with_handle(shuffle: Shuffle) -> None:
    """For Dask's local schedulers, which drop a result once nothing needs it."""
    weakref.finalize(shuffle, _release_soon, copy.copy(shuffle)).atexit = False


def _ask(method: Callable[..., Any], *arguments: object) -> Any:
    task_key = distributed.get_worker().get_current_task()
    return distributed.get_client().run_on_scheduler(_answer, method, task_key, arguments)


def _answer(
    method: Callable[..., Any],
    task_key: Hashable,
    arguments: tuple[object, ...],
    dask_scheduler: Scheduler,
) -> Any:
    keeper, task = dask_scheduler.plugins[_Keeper.name], dask_scheduler.tasks.get(task_key)
    return method(keeper, task, *arguments)


@dataclass
class _Run:
    opener: TaskState
    lineage: Lineage
    round: Round
    rounds: int = 1
    passed: dict[TaskState, int] = field(default_factory=dict)  # the barrier, and when
    unqueued: list[TaskState] = field(default_factory=list)


@dataclass
class _History:
    """What outlasts a run. It is kept on the barrier, and goes when Dask forgets that task."""

    strays: int = 0  # attempts in a row whose round was over
    contents: frozenset[bytes] = frozenset()  # of the runs whose results Dask may still hold


def _history(barrier: TaskState) -> _History:
    barrier.metadata = barrier.metadata or {}
    history: _History = barrier.metadata.setdefault(_Keeper.name, _History())
    return history


def _count_stray(barrier: TaskState) -> None:
    """A worker may resume a cancelled attempt, with its old round. The next has the current one."""
    (history := _history(barrier)).strays += 1
    if history.strays >= _MAX_STRAYS:
        raise ShuffledError(
            f"Dask keeps giving {barrier.key!r} the input of a computation that has ended or was "
            "cancelled: drop the futures of both, and compute it again"
        )


def _check_against_held_results(
    barrier: TaskState, content: bytes, lost: Container[TaskState]
) -> None:
    """A new run may make up for some lost results only if it equals the earlier ones."""
    history, contents = _history(barrier), frozenset([content])
    results = results_of(barrier) if history.contents else set()
    if any(task.state == "memory" for task in results):
        contents |= history.contents
    if len(contents) > 1 and any(task in lost for task in results):
        raise ConflictError(
            "Dask holds some results of a shuffle and has lost others, as with a worker, but the "
            "shuffle's input came out differently this time: drop them all and persist them anew, "
            "or make the input deterministic, also in the order of its rows"
        )
    history.contents = contents


class _Keeper(distributed.SchedulerPlugin):
    name = "shuffled"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._runs: dict[tuple[int, str], _Run] = {}
        self._lost: weakref.WeakSet[TaskState] = weakref.WeakSet()  # and still needed
        self._releases: list[threading.Thread] = []
        self._sweeper = PeriodicCallback(self._sweep, _SWEEP_MS)
        self._sweeper.start()

    def transition(self, key: Hashable, start: str, finish: str, *_: Any, **__: Any) -> None:
        task = self._scheduler.tasks[key]
        if finish == "memory" or not (task.who_wants or task.waiters):
            self._lost.discard(task)
        elif start == "memory":
            self._lost.add(task)
        if finish == "memory":
            for run in self._runs.values():
                run.lineage.note(task)
        elif (
            finish == "processing"
            and not internals.waits_in_queue(task)
            and self._is_in_a_run(task)
        ):
            # Or Dask sends that worker its share of all maps, which may be all that are lost.
            internals.forget_last_worker(task)

    def _is_in_a_run(self, task: TaskState) -> bool:
        return any(task in run.lineage for run in self._runs.values())

    def begin(self, opener: TaskState | None, key: str, shuffle: Shuffle | None) -> Round:
        if opener is None:  # it has been cancelled
            self._release(shuffle)
            return Round(shuffle)
        # Not by the task's key, which is the same when the graph is computed again.
        if (run := self._runs.get((id(opener), key))) is None:
            run = _Run(opener, Lineage(opener, self._version), Round(None))
            self._runs[id(opener), key] = run
        run.round = replace(run.round, shuffle=run.round.shuffle or shuffle)
        return run.round

    def conclude(
        self,
        barrier: TaskState | None,
        token: str,
        lost: set[int],
        start_over: bool,
        content: bytes,
    ) -> bool:
        if barrier is None or barrier.state != "processing":
            return False  # this attempt of it has been cancelled
        run = next((run for run in self._runs.values() if run.round.token == token), None)
        if run is None:
            _count_stray(barrier)
            return False
        _history(barrier).strays = 0
        if run.round.is_read or barrier is run.opener:  # one task, that uses a local scheduler
            return True
        writes = {task.key[1]: task for task in run.opener.dependents & barrier.dependencies}
        doubtful = run.lineage.doubtful(barrier)
        if not (doubtful or lost or start_over):
            if run.round.shuffle:
                _check_against_held_results(barrier, content, self._lost)
                run.round = replace(run.round, to_check=frozenset(), is_read=True)
                run.passed = {barrier: barrier.run_id} if barrier.prefix.name == BARRIER else {}
                # Readers that wait for a lost map take each free slot ahead of Dask's queue.
                run.unqueued = list(filter(internals.waits_in_queue, run.lineage))
                for task in run.unqueued:
                    internals.let_wait_in_queue(task, False)
            return True
        stale = run.lineage.tied_to([*doubtful, *(writes.values() if start_over else ())])
        self._compute_again(run, {run.opener, *stale, *(writes[number] for number in lost)})
        run.lineage.forget(stale)
        if start_over:
            log.warning("a shuffle starts over, as Dask has repeated a step with another result")
            self._release(run.round.shuffle)
            run.round = Round(None)
        else:
            to_check = frozenset(number for number, write in writes.items() if write in stale)
            run.round = Round(run.round.shuffle, to_check)
        return False

    def _compute_again(self, run: _Run, tasks: set[TaskState]) -> None:
        if run.rounds >= _MAX_ROUNDS:
            raise ShuffledError(
                f"Dask lost results or nodes lost data in each of {run.rounds} tries to write "
                "all partitions from one version of their input: see why workers or nodes die"
            )
        if gone := [task.key for task in tasks if task.has_lost_dependencies]:
            raise ShuffledError(
                f"after a loss, Dask must compute {gone[0]!r} again, but no longer has its "
                "input: keep the futures of scattered data until the computation has ended"
            )
        run.rounds += 1
        # Inputs first, or a task could start at once, from a stale input.
        stimulus_id = f"shuffled-round-{run.round.token}"
        internals.drop_results(self._scheduler, inputs_first(tasks), stimulus_id)

    def _version(self, task: TaskState) -> int:
        """A barrier gives the same shuffle however often it runs. Scattered data never runs."""
        passed = (run.passed[task] for run in self._runs.values() if task in run.passed)
        return next(passed, -1 if task.run_id is None else task.run_id)

    def _sweep(self) -> None:
        self._releases = [thread for thread in self._releases if thread.is_alive()]
        for key, run in list(self._runs.items()):
            if not _feeds_pending_work(run.opener):
                self._release(self._runs.pop(key).round.shuffle)
                for task in run.unqueued:
                    internals.let_wait_in_queue(task, not self._is_in_a_run(task))

    def _release(self, shuffle: Shuffle | None) -> None:
        if shuffle:
            self._releases.append(_release_soon(shuffle))

    async def close(self) -> None:
        self._sweeper.stop()
        for run in self._runs.values():
            self._release(run.round.shuffle)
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
