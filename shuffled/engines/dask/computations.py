"""What Dask's scheduler keeps for each computation of a shuffle or a dataset.

It decides when the writes fit together, and when a shuffle's data is freed. No task can tell
either, since any worker may die and a computation may be cancelled.
"""

import contextlib
import logging
import os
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
from shuffled.engines.dask.lineage import BARRIER, Lineage, inputs_first, reach, results_of

log = logging.getLogger("shuffled")

_SWEEP_MS = 200
_CLOSE_S = 3.0  # A scheduler that closes waits so long for the registry.
_MAX_ROUNDS = 10
_MAX_STRAYS = 10
_PENDING = {"waiting", "queued", "no-worker", "processing"}


@dataclass(frozen=True)
class Round:
    """A round is one try at writes that fit together. A barrier ends it, or another one follows."""

    shuffle: Shuffle | None  # It is None for a dataset.
    to_check: frozenset[int] = frozenset()
    is_read: bool = False  # Once reads have begun, it is too late to start over.
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    lease: "Lease | None" = None  # Only a local scheduler needs one.


def is_on_worker() -> bool:
    try:
        distributed.get_worker()
    except ValueError:
        return False
    return True


def begin(key: str, shuffle: Shuffle | None = None) -> Round:
    """The task ahead of all writes calls this. If it ran before, its first shuffle stays."""
    if not is_on_worker():
        return Round(shuffle)
    distributed.get_client().register_plugin(_Coordinator())
    current: Round = _ask(_Coordinator.begin, key, shuffle)
    if shuffle and current.shuffle and current.shuffle.name != shuffle.name:
        shuffle.release()
    return current


def conclude(
    current: Round, lost: Iterable[int], *, start_over: bool = False, content: bytes = b""
) -> bool:
    """Return to the barrier if the writes fit together, and else have Dask run it again later.

    `content` is a digest of all that a shuffle holds. The result says whether Dask holds results
    that were made of other content, in which case each reader must call `check_reader`.
    """
    if not is_on_worker():
        return False
    fits, has_rivals = _ask(_Coordinator.conclude, current.token, set(lost), start_over, content)
    if not fits:
        raise distributed.Reschedule
    return bool(has_rivals)


def check_reader() -> None:
    """Refuse to make up for a lost result whose siblings were made of other content."""
    _ask(_Coordinator.check_reader)


class Lease:
    """This releases a shuffle once a local scheduler has dropped the last result that holds it.

    Results from other processes arrive as pickles. In the caller's process, all copies of a lease
    are therefore one object, and only there does it release anything.
    """

    def __init__(self, shuffle: Shuffle, caller_pid: int) -> None:
        self._shuffle, self._caller_pid = shuffle, caller_pid
        if os.getpid() == caller_pid:
            _leases[shuffle.name] = self
            weakref.finalize(self, _release_soon, shuffle).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return _find_lease, (self._shuffle, self._caller_pid)


_leases = weakref.WeakValueDictionary[str, Lease]()


def _find_lease(shuffle: Shuffle, caller_pid: int) -> Lease:
    return _leases.get(shuffle.name) or Lease(shuffle, caller_pid)


def _ask(method: Callable[..., Any], *arguments: object) -> Any:
    task_key = distributed.get_worker().get_current_task()
    return distributed.get_client().run_on_scheduler(_answer, method, task_key, arguments)


def _answer(
    method: Callable[..., Any],
    task_key: Hashable,
    arguments: tuple[object, ...],
    dask_scheduler: Scheduler,
) -> Any:
    coordinator = dask_scheduler.plugins[_Coordinator.name]
    return method(coordinator, dask_scheduler.tasks.get(task_key), *arguments)


@dataclass
class _Computation:
    """This is what the scheduler knows of one computation of a shuffle or a dataset."""

    opener: TaskState
    lineage: Lineage
    round: Round
    rounds: int = 1
    passed: dict[TaskState, int] = field(default_factory=dict)  # It says when the barrier passed.
    unqueued: list[TaskState] = field(default_factory=list)


@dataclass
class _History:
    """This outlasts a computation. It is kept on the barrier, until Dask forgets that task."""

    strays: int = 0  # So many attempts in a row came when their round was over.
    # These are the digests of the computations whose results Dask may still hold.
    contents: frozenset[bytes] = frozenset()
    # These tasks lead to held results that may be of other content than the last computation's.
    rivals: weakref.WeakSet[TaskState] = field(default_factory=weakref.WeakSet)


def _history(barrier: TaskState) -> _History:
    barrier.metadata = barrier.metadata or {}
    history: _History = barrier.metadata.setdefault(_Coordinator.name, _History())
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
    """A new computation may make up for some lost results only if it equals the earlier ones."""
    history, contents = _history(barrier), frozenset([content])
    results = results_of(barrier) if history.contents else set()
    if held := [task for task in results if task.state == "memory"]:
        contents |= history.contents
    rivals = set()
    if len(contents) > 1:
        pending = {task.group for task in results if task.state in _PENDING}
        is_partly_reused = any(task.waiters and task.group in pending for task in held)
        if is_partly_reused or any(task in lost for task in results):
            raise _two_versions()
        rivals = reach(held, lambda task: task.dependencies & results)
    history.contents, history.rivals = contents, weakref.WeakSet(rivals)


def _two_versions() -> ConflictError:
    return ConflictError(
        "Dask holds some results of a shuffle and has lost others, as with a worker, but the "
        "shuffle's input came out differently this time: drop them all and persist them anew, "
        "or make the input deterministic, also in the order of its rows"
    )


class _Coordinator(distributed.SchedulerPlugin):
    """This scheduler plugin follows each computation, ends its rounds, and frees its shuffle."""

    name = "shuffled"
    idempotent = True

    def start(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._computations: dict[tuple[int, str], _Computation] = {}
        self._lost: weakref.WeakSet[TaskState] = weakref.WeakSet()  # These are still needed.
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
            for computation in self._computations.values():
                computation.lineage.note(task)
        elif (
            finish == "processing"
            and not internals.waits_in_queue(task)
            and self._is_in_a_computation(task)
        ):
            # Dask would send that worker its share of all maps, which may be all that are lost.
            internals.forget_last_worker(task)

    def _is_in_a_computation(self, task: TaskState) -> bool:
        return any(task in computation.lineage for computation in self._computations.values())

    def begin(self, opener: TaskState | None, key: str, shuffle: Shuffle | None) -> Round:
        if opener is None:  # It has been cancelled.
            self._release(shuffle)
            return Round(shuffle)
        # The task's key would not do, as it is the same when the graph is computed again.
        if (computation := self._computations.get((id(opener), key))) is None:
            computation = _Computation(opener, Lineage(opener, self._version), Round(None))
            self._computations[id(opener), key] = computation
        computation.round = replace(computation.round, shuffle=computation.round.shuffle or shuffle)
        return computation.round

    def conclude(self, barrier: TaskState | None, *arguments: Any) -> tuple[bool, bool]:
        """Return whether the writes fit together, and whether their readers must be checked."""
        if barrier is None or barrier.state != "processing":
            return False, False  # This attempt of it has been cancelled.
        return self._end_round(barrier, *arguments), bool(_history(barrier).rivals)

    def _end_round(
        self,
        barrier: TaskState,
        token: str,
        lost: set[int],
        start_over: bool,
        content: bytes,
    ) -> bool:
        known = self._computations.values()
        computation = next((each for each in known if each.round.token == token), None)
        if computation is None:
            _count_stray(barrier)
            return False
        _history(barrier).strays = 0
        # The barrier is the opener if both run inside one task, which uses a local scheduler.
        if computation.round.is_read or barrier is computation.opener:
            return True
        between = computation.opener.dependents & barrier.dependencies
        writes = {task.key[1]: task for task in between}
        forks = computation.lineage.repeated_forks(barrier)
        if not (forks or lost or start_over):
            if computation.round.shuffle:
                _check_against_held_results(barrier, content, self._lost)
                computation.round = replace(computation.round, to_check=frozenset(), is_read=True)
                is_ours = barrier.prefix.name == BARRIER
                computation.passed = {barrier: barrier.run_id} if is_ours else {}
                # Readers that wait for a lost map take each free slot ahead of Dask's queue.
                computation.unqueued = list(filter(internals.waits_in_queue, computation.lineage))
                for task in computation.unqueued:
                    internals.let_wait_in_queue(task, False)
            return True
        stale = computation.lineage.tied_to([*forks, *(writes.values() if start_over else ())])
        lost_writes = [writes[number] for number in lost]
        self._compute_again(computation, {computation.opener, *stale, *lost_writes})
        computation.lineage.forget(stale)
        if start_over:
            log.warning("a shuffle starts over, as Dask has repeated a step with another result")
            self._release(computation.round.shuffle)
            computation.round = Round(None)
        else:
            to_check = frozenset(number for number, write in writes.items() if write in stale)
            computation.round = Round(computation.round.shuffle, to_check)
        return False

    def check_reader(self, reader: TaskState | None) -> None:
        if reader is None:  # It has been cancelled.
            return
        barriers = (task for task in reader.dependencies if task.prefix.name == BARRIER)
        if any(reader in _history(barrier).rivals for barrier in barriers) and any(
            task in self._lost for task in (reader, *results_of(reader))
        ):
            raise _two_versions()

    def _compute_again(self, computation: _Computation, tasks: set[TaskState]) -> None:
        if computation.rounds >= _MAX_ROUNDS:
            raise ShuffledError(
                f"Dask lost results or nodes lost data in each of {computation.rounds} tries to "
                "write all partitions from one version of their input: see why workers or nodes die"
            )
        if gone := [task.key for task in tasks if task.has_lost_dependencies]:
            raise ShuffledError(
                f"after a loss, Dask must compute {gone[0]!r} again, but no longer has its "
                "input: keep the futures of scattered data until the computation has ended"
            )
        computation.rounds += 1
        # The inputs go first, or a task could start at once, from a stale input.
        stimulus_id = f"shuffled-round-{computation.round.token}"
        internals.drop_results(self._scheduler, inputs_first(tasks), stimulus_id)

    def _version(self, task: TaskState) -> int:
        """A barrier gives the same shuffle however often it runs. Scattered data never runs."""
        passed = (each.passed[task] for each in self._computations.values() if task in each.passed)
        return next(passed, -1 if task.run_id is None else task.run_id)

    def _sweep(self) -> None:
        self._releases = [thread for thread in self._releases if thread.is_alive()]
        for key, computation in list(self._computations.items()):
            if not _feeds_pending_work(computation.opener):
                self._release(self._computations.pop(key).round.shuffle)
                for task in computation.unqueued:
                    internals.let_wait_in_queue(task, not self._is_in_a_computation(task))

    def _release(self, shuffle: Shuffle | None) -> None:
        if shuffle:
            self._releases.append(_release_soon(shuffle))

    async def close(self) -> None:
        self._sweeper.stop()
        for computation in self._computations.values():
            self._release(computation.round.shuffle)
        give_up_at = time.monotonic() + _CLOSE_S
        for thread in self._releases:
            thread.join(give_up_at - time.monotonic())


def _feeds_pending_work(start: TaskState) -> bool:
    """Return whether a task leads to pending work, looking as far as what a client asked for."""
    seen, stack = {start}, [start]
    while stack:
        if (task := stack.pop()).state in _PENDING:
            return True
        if not task.who_wants:
            stack += (unseen := task.dependents - seen)
            seen |= unseen
    return False


def _release_soon(shuffle: Shuffle) -> threading.Thread:
    """Release on a thread, as neither an event loop nor a finaliser may wait for the registry."""

    def release() -> None:
        try:
            with contextlib.suppress(ReleasedError):
                shuffle.release()
        except ShuffledError as error:
            log.warning("%s stays until its ttl ends: %s", shuffle.name, error)

    thread = threading.Thread(target=release, name="shuffled-release", daemon=True)
    thread.start()
    return thread
