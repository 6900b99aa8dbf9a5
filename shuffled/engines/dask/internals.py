"""All that the adapter needs of Dask beyond its public interface, which any release may change.

That is the optimizer's expressions, the tasks inside a graph, and some of the scheduler's state.
"""

import collections
import functools
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import dask.dataframe as dd
import pandas as pd
from dask._task_spec import GraphNode, convert_legacy_graph, execute_graph
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.dask_expr._expr import (
    Blockwise,
    DelayedsExpr,
    Expr,
    PartitionsFiltered,
    Projection,
    are_co_aligned,
    determine_column_projection,
)
from dask.dataframe.dask_expr.io import BlockwiseIO
from dask.task_spec import Task, TaskRef
from distributed.scheduler import Scheduler, TaskState

from shuffled.engines.dask.lineage import BARRIER

Dependents = Mapping[str, Sequence[weakref.ref[Expr]]]

# The optimizer's expressions.


class Planner(Protocol):
    """This makes the tasks of one shuffle. A `meta` is the input's, and `token` names a graph."""

    @property
    def on(self) -> list[Hashable]: ...
    @property
    def partitions(self) -> int: ...
    def result_meta(self, meta: pd.DataFrame) -> pd.DataFrame: ...
    def map_task(self, key: Hashable, meta: pd.DataFrame, inputs: list[TaskRef]) -> Task: ...
    def write_tasks(self, token: str, meta: pd.DataFrame, maps: list["Subgraph"]) -> list[Task]: ...
    def read_task(self, key: Hashable, token: str, meta: pd.DataFrame, partition: int) -> Task: ...


def meta_of(collection: Any) -> Any:
    return collection._meta


def are_aligned(ddf: dd.DataFrame, key: Any) -> bool:
    """Return whether both are made of the same partitions, one by one."""
    return bool(ddf.npartitions == key.npartitions and are_co_aligned(ddf.expr, key.expr))


def shuffled_frame(ddf: dd.DataFrame, plan: Planner, keys: Iterable[Any]) -> dd.DataFrame:
    return new_collection(Shuffled(ddf.expr, plan, *(key.expr for key in keys)))


class Shuffled(Expr):
    """This is what the optimizer sees. Unlike Dask's shuffle, it claims no particular key hash.

    Any further operands are keys that are not columns of the frame.
    """

    _parameters = ["frame", "plan"]

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.plan.result_meta(self.frame._meta)

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.plan.partitions + 1)

    def __dask_graph__(self) -> Any:
        """Older releases ask for this to learn whether an expression of ours is lazy."""
        return self.lower_completely().__dask_graph__()

    def _simplify_up(self, parent: Expr, dependents: Dependents) -> Expr | None:
        """Leave out the columns that nothing uses."""
        if not isinstance(parent, Projection) or self._meta.columns.nlevels > 1:
            return None
        used = determine_column_projection(self, parent, dependents)
        used = [*(used if isinstance(used, list) else [used]), *self.plan.on]
        kept = [column for column in self.columns if column in used]
        if len(kept) == len(self.columns):
            return None
        return Shuffled(self.frame[kept], *self.operands[1:])[parent.operand("columns")]

    def _lower(self) -> Expr:
        return _Read(_Written(_Map(*self.operands), self.plan), self.plan)


class _Map(Blockwise):
    """This expression is the last step of each map, and makes a table of a partition."""

    _parameters = ["frame", "plan"]

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta

    def _task(self, name: Hashable, index: int) -> Task:
        inputs = [TaskRef((each._name, index)) for each in (self.frame, *self.operands[2:])]
        return self.plan.map_task(name, self._meta, inputs)


class _Written(Expr):
    """The one partition of this expression is the shuffle's handle, once all maps are written."""

    _parameters = ["frame", "plan", "steps"]
    _defaults = {"steps": ()}

    @functools.cached_property
    def _name(self) -> str:
        return f"{BARRIER}-{self.deterministic_token}"

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta

    def _divisions(self) -> tuple[None, None]:
        return None, None

    def _simplify_up(self, parent: Expr, dependents: Dependents) -> Expr | None:
        """Only here does Dask tell what else uses the input."""
        if (steps := _private_steps(self.frame, dependents)) == self.steps:
            return None
        return parent.substitute(self, _Written(self.frame, self.plan, steps))

    def _layer(self) -> dict[Hashable, Task]:
        maps = list(_subgraphs(self.frame, self.steps))
        tasks = self.plan.write_tasks(self.deterministic_token, self._meta, maps)
        return {task.key: task for task in tasks}


class _Read(PartitionsFiltered, BlockwiseIO):
    """This expression reads each partition of the shuffle as a frame."""

    _parameters = ["written", "plan", "_partitions"]
    _defaults = {"_partitions": None}

    @functools.cached_property
    def _name(self) -> str:
        return f"shuffled_read-{self.deterministic_token}"

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.plan.result_meta(self.written._meta)

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.plan.partitions + 1)

    def _broadcast_dep(self, dep: Expr) -> bool:
        return True

    def _filtered_task(self, name: Hashable, index: int) -> Task:
        return self.plan.read_task(
            name, self.written.deterministic_token, self.written._meta, index
        )


# Which of Dask's tasks make up a map: those that lead to one input partition and nowhere else.


@dataclass(frozen=True)
class Subgraph:
    """This runs the tasks that make one map, in a form that Dask does not look into."""

    tasks: dict[Hashable, GraphNode]
    result: Hashable
    inputs: list[Hashable]

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))
        return execute_graph(self.tasks, values, keys={self.result})[self.result]


def _private_steps(last: Expr, dependents: Dependents) -> tuple[str, ...]:
    """Return the names of the partition-wise expressions whose results only `last` needs."""
    names, stack = {last._name}, list(last.dependencies())
    while stack:
        step = stack.pop()
        users = {user._name for ref in dependents[step._name] if (user := ref()) is not None}
        if (
            isinstance(step, Blockwise | DelayedsExpr)
            and step._name not in names
            and users <= names
        ):
            names.add(step._name)
            stack += step.dependencies()
    return tuple(sorted(names))


def _subgraphs(last: Expr, steps: Sequence[str]) -> Iterator[Subgraph]:
    """Yield a subgraph for each partition of `last`."""
    graph, partition_wise = {}, set()
    for step in _walk(last, set(steps)):
        layer = step._layer()
        inputs = {key for earlier in step.dependencies() for key in earlier.__dask_keys__()}
        graph.update(convert_legacy_graph(layer, {*layer, *inputs}))
        if isinstance(step, Blockwise):
            partition_wise.update(layer)
    users = collections.Counter(key for task in graph.values() for key in task.dependencies)
    for partition in range(last.npartitions):
        result = last._name, partition
        tasks: dict[Hashable, GraphNode] = {}
        stack, uses = [result], collections.Counter[Hashable]()
        while stack:
            key = stack.pop()
            tasks[key] = task = graph[key]
            uses.update(task.dependencies)
            # Delayed calls are taken only in chains, as the branches of a tree can run in parallel.
            if key in partition_wise or len(task.dependencies) == 1:
                stack += (
                    each
                    for each in task.dependencies
                    if uses[each] == users[each] and each in graph and not graph[each].block_fusion
                )
        yield Subgraph(tasks, result, [key for key in uses if key not in tasks])


def _walk(last: Expr, names: set[str]) -> Iterator[Expr]:
    stack = [last]
    while stack:
        yield (step := stack.pop())
        for earlier in step.dependencies():
            if earlier._name in names:
                names.remove(earlier._name)
                stack.append(earlier)


# The scheduler's state.


def waits_in_queue(task: TaskState) -> bool:
    """Return whether the scheduler may hold the task back until a worker has a free thread."""
    return bool(task._queueable)


def let_wait_in_queue(task: TaskState, may_wait: bool) -> None:
    task._queueable = may_wait


def forget_last_worker(task: TaskState) -> None:
    """Make the next task of this task's group go to the least busy worker."""
    task.group.last_worker = None


def drop_results(scheduler: Scheduler, tasks: Iterable[TaskState], stimulus_id: str) -> None:
    """Drop the results of these tasks. The scheduler computes again those that are still needed."""
    for task in tasks:
        if task.state == "memory":
            scheduler.transitions({task.key: "released"}, stimulus_id)
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
