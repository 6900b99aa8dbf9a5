"""Which of Dask's tasks make up a map: those that lead to one input partition and nowhere else."""

import collections
import weakref
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask._task_spec import GraphNode, convert_legacy_graph, execute_graph
from dask.dataframe.dask_expr._expr import Blockwise, DelayedsExpr, Expr

Dependents = Mapping[str, Sequence[weakref.ref[Expr]]]


@dataclass(frozen=True)
class Recipe:
    """A part of the graph, in a form that Dask does not look into."""

    tasks: dict[Hashable, GraphNode]
    result: Hashable
    inputs: list[Hashable]

    def __call__(self, *inputs: Any) -> Any:
        values = dict(zip(self.inputs, inputs, strict=True))
        return execute_graph(self.tasks, values, keys={self.result})[self.result]


def private_steps(last: Expr, dependents: Dependents) -> tuple[str, ...]:
    """The names of the partition-wise expressions whose results only `last` needs."""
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


def recipes(last: Expr, steps: Sequence[str]) -> Iterator[Recipe]:
    """One for each partition of `last`."""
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
            # Of delayed calls only chains, as the branches of a tree can run in parallel.
            if key in partition_wise or len(task.dependencies) == 1:
                stack += (
                    each
                    for each in task.dependencies
                    if uses[each] == users[each] and each in graph and not graph[each].block_fusion
                )
        yield Recipe(tasks, result, [key for key in uses if key not in tasks])


def _walk(last: Expr, names: set[str]) -> Iterator[Expr]:
    stack = [last]
    while stack:
        yield (step := stack.pop())
        for earlier in step.dependencies():
            if earlier._name in names:
                names.remove(earlier._name)
                stack.append(earlier)
