"""Which writes may not fit with the others, because Dask has repeated a step that they share.

Dask computes a lost result again, and leaves in place what was made of the first. If the step is
not deterministic and is a fork, with several users, the two versions meet in our outputs.

This runs in Dask's scheduler. Its clock is the `run_id`, which Dask counts up each time that it
sends a task to a worker.
"""

import graphlib
import math
from collections.abc import Callable, Iterable, Iterator

from distributed.scheduler import TaskState

BARRIER = "shuffled-barrier"


class Lineage:
    """This knows the steps that lead to the writes of a shuffle or dataset, and when they ran."""

    def __init__(self, opener: TaskState, version: Callable[[TaskState], int]) -> None:
        """The writes and their barrier depend on `opener`, and so have not begun."""
        self._version = version
        self._ends = set(opener.dependents)
        inputs = {each for end in self._ends for each in end.dependencies} - self._ends - {opener}
        # What lies behind an earlier shuffle's barrier is that shuffle's affair.
        self._steps = reach(inputs, lambda t: () if t.prefix.name == BARRIER else t.dependencies)
        held = [step for step in self._steps if step.state == "memory"]
        self._first = {step: version(step) for step in reach(held, self._inputs)}
        self._again = dict.fromkeys(self._repeated_before(held), -1)

    def __iter__(self) -> Iterator[TaskState]:
        return iter(self._steps | self._ends)

    def __contains__(self, task: TaskState) -> bool:
        return task in self._steps or task in self._ends

    def note(self, task: TaskState) -> None:
        """Note that a task has finished."""
        if task in self:
            version = self._version(task)
            if self._first.setdefault(task, version) != version:
                self._again.setdefault(task, version)

    def repeated_forks(self, barrier: TaskState) -> set[TaskState]:
        """Return the forks that ran again before all writes that they lead to were done."""
        done_at = {end: self._first.get(end, math.inf) for end in self._ends & barrier.dependencies}
        done_at[barrier] = math.inf  # The barrier of a dataset has a shard to write.
        forks, seen = set(), set[TaskState]()
        for end in sorted(done_at, key=done_at.__getitem__, reverse=True):
            seen.update(steps := reach([end], lambda task: self._inputs(task) - seen))
            forks |= {step for step in steps if self._again.get(step, math.inf) < done_at[end]}
        return {step for step in forks & self._steps if len(self._users(step)) > 1}

    def tied_to(self, tasks: Iterable[TaskState]) -> set[TaskState]:
        """Return what must be computed anew with `tasks`, so that it all comes from one version.

        That is whatever is made of them, and the same for each input that Dask no longer holds.
        """

        def near(task: TaskState) -> set[TaskState]:
            return self._users(task) | {t for t in self._inputs(task) if t.state != "memory"}

        return reach(tasks, near)

    def forget(self, tasks: Iterable[TaskState]) -> None:
        for task in tasks:
            self._first.pop(task, None)
            self._again.pop(task, None)

    def _inputs(self, task: TaskState) -> set[TaskState]:
        return self._steps.intersection(task.dependencies)

    def _users(self, task: TaskState) -> set[TaskState]:
        if task in self._ends:
            return set()
        return {user for user in task.dependents if user in self}

    def _repeated_before(self, held: list[TaskState]) -> set[TaskState]:
        """Find the steps that ran again before this lineage began. They are newer than a user."""

        def inputs(task: TaskState) -> set[TaskState]:
            is_persisted = task.who_wants and task.state == "memory"  # It is taken as it is.
            return set() if is_persisted else self._inputs(task)

        newer = (
            each
            for step in reach(held, inputs)
            for each in inputs(step)
            if self._version(each) > self._version(step)
        )
        return reach(newer, inputs)


def reach(
    start: Iterable[TaskState], near: Callable[[TaskState], Iterable[TaskState]]
) -> set[TaskState]:
    stack = list(seen := set(start))
    while stack:
        stack += (unseen := set(near(stack.pop())) - seen)
        seen |= unseen
    return seen


def results_of(barrier: TaskState) -> set[TaskState]:
    """Return the tasks that are made of a shuffle, as far as the barriers of later ones."""
    return reach(barrier.dependents, lambda t: () if t.prefix.name == BARRIER else t.dependents)


def inputs_first(tasks: set[TaskState]) -> Iterable[TaskState]:
    return graphlib.TopologicalSorter({t: t.dependencies & tasks for t in tasks}).static_order()
