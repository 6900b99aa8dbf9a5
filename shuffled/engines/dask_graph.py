"""The shuffle as Dask expressions, and the tasks that they become.

    open -> write 0 .. write m -> barrier -> read 0 .. read p

A write returns nothing, but Dask runs it again if the worker with that nothing dies. So a write
does not depend on the tasks that make its partition. It contains them, and runs them only if the
registry has no copy of the map, or if the barrier has asked for a check (see `dask_lineage`).
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import pandas as pd
import pyarrow as pa
import xxhash
from dask.dataframe.dask_expr._expr import (
    Blockwise,
    Expr,
    PartitionsFiltered,
    Projection,
    determine_column_projection,
)
from dask.dataframe.dask_expr.io import BlockwiseIO
from dask.task_spec import Task, TaskRef

from shuffled.client import portal
from shuffled.client.blocking import Client, Shuffle
from shuffled.engines import dask_lineage, dask_maps, dask_recovery, dask_runs, frames
from shuffled.engines.dask_runs import Round
from shuffled.engines.datasets import IfExists
from shuffled.errors import AbortedError, ConflictError, DataLostError, ReleasedError
from shuffled.registry.messages import Preview
from shuffled.tasks import together

_READ_ATTEMPTS = 4
_DIGESTS_AT_ONCE = 32


@dataclass(frozen=True)
class Plan:
    """One call of `shuffle`. Each time that it is computed, it makes a shuffle of its own."""

    client: Client
    on: list[Hashable]
    partitions: int
    replicas: int
    timeout_s: float
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    caller_pid: int = field(default_factory=os.getpid)

    def __dask_tokenize__(self) -> str:
        return self.token


class Shuffled(Expr):
    """What the optimizer sees. Unlike Dask's own shuffle, it does not claim Dask's key hash."""

    _parameters = ["frame", "plan"]

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.plan.partitions + 1)

    def _simplify_up(self, parent: Expr, dependents: dask_maps.Dependents) -> Expr | None:
        """Leaves out the columns that nothing uses."""
        if not isinstance(parent, Projection) or self._meta.columns.nlevels > 1:
            return None
        used = determine_column_projection(self, parent, dependents)
        used = [*(used if isinstance(used, list) else [used]), *self.plan.on]
        kept = [column for column in self.columns if column in used]
        if len(kept) == len(self.columns):
            return None
        return Shuffled(self.frame[kept], self.plan)[parent.operand("columns")]

    def _lower(self) -> Expr:
        return _Read(_Written(_Map(self.frame, self.plan), self.plan), self.plan)


class _Map(Blockwise):
    """The last step of each map."""

    _parameters = ["frame", "plan"]

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta

    def _task(self, name: Hashable, index: int) -> Task:
        return Task(name, frames.to_table, TaskRef((self.frame._name, index)), self._meta)


class _Written(Expr):
    """Has one partition: the shuffle's handle, once all maps are written."""

    _parameters = ["frame", "plan", "steps"]
    _defaults = {"steps": ()}

    @functools.cached_property
    def _name(self) -> str:
        return f"{dask_lineage.BARRIER}-{self.deterministic_token}"

    @property
    def write_name(self) -> str:
        return f"shuffled-write-{self.deterministic_token}"

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.frame._meta

    def _divisions(self) -> tuple[None, None]:
        return None, None

    def _simplify_up(self, parent: Expr, dependents: dask_maps.Dependents) -> Expr | None:
        """Only here does Dask tell what else uses the input."""
        if (steps := dask_maps.private_steps(self.frame, dependents)) == self.steps:
            return None
        return parent.substitute(self, _Written(self.frame, self.plan, steps))

    def _layer(self) -> dict[Hashable, Task]:
        by, maps = frames.key_names(self._meta, self.plan.on), self.frame.npartitions
        key = f"shuffled-open-{self.deterministic_token}"
        opened, writes = Task(key, _open, key, self.plan, maps, by), []
        for map_id, recipe in enumerate(dask_maps.recipes(self.frame, self.steps)):
            inputs = opened.ref(), *map(TaskRef, recipe.inputs)
            writes.append(Task((self.write_name, map_id), _write, map_id, recipe, *inputs))
        barrier = Task((self._name, 0), _barrier, opened.ref(), *(task.ref() for task in writes))
        return {task.key: task for task in (opened, *writes, barrier)}


class _Read(PartitionsFiltered, BlockwiseIO):
    _parameters = ["written", "plan", "_partitions"]
    _defaults = {"_partitions": None}

    @functools.cached_property
    def _name(self) -> str:
        return f"shuffled_read-{self.deterministic_token}"

    @functools.cached_property
    def _meta(self) -> pd.DataFrame:
        return self.written._meta

    def _divisions(self) -> tuple[None, ...]:
        return (None,) * int(self.plan.partitions + 1)

    def _broadcast_dep(self, dep: Expr) -> bool:
        return True

    def _filtered_task(self, name: Hashable, index: int) -> Task:
        shuffle = TaskRef((self.written._name, 0))
        write_name, timeout_s = self.written.write_name, self.plan.timeout_s
        return Task(name, _read, shuffle, index, self._meta, write_name, timeout_s)


def _open(key: str, plan: Plan, maps: int, by: list[str]) -> Round:
    name = f"dask-shuffle-{secrets.token_hex(8)}"
    shuffle = plan.client.shuffle(
        name, maps=maps, partitions=plan.partitions, by=by, replicas=plan.replicas
    )
    # In another process, the handle is about to be pickled and dropped.
    if os.getpid() == plan.caller_pid and not dask_runs.is_on_worker():
        dask_runs.release_with_handle(shuffle)
    return dask_runs.begin(key, shuffle)


def _write(map_id: int, recipe: dask_maps.Recipe, current: Round, *inputs: Any) -> None:
    shuffle = cast(Shuffle, current.shuffle)
    if_exists: IfExists = "check" if map_id in current.to_check else "keep"
    table = functools.cache(lambda: recipe(*inputs))

    def on_demand() -> Iterator[pa.Table]:
        yield table()

    try:
        try:
            shuffle.write(map_id, on_demand(), if_exists=if_exists)
        except DataLostError:  # its node died, and a table can be sent again where a stream cannot
            shuffle.write(map_id, table(), if_exists=if_exists)
    except ConflictError as error:
        if current.is_read or not table.cache_info().currsize:  # the latter is the input's error
            raise
        with contextlib.suppress(AbortedError, ReleasedError):
            shuffle.abort(error)
    except (AbortedError, ReleasedError):
        if not _is_given_up(shuffle):  # then it is the input's error
            raise


def _barrier(current: Round, *_: None) -> Shuffle | ConflictError:
    shuffle = cast(Shuffle, current.shuffle)
    try:
        digests = portal.run(_digests(shuffle))
    except (AbortedError, ReleasedError):
        dask_runs.conclude(current, [], start_over=True)
    else:
        lost = [map_id for map_id, digest in enumerate(digests) if digest is None]
        content = xxhash.xxh3_128_digest(b"".join(filter(None, digests)))
        try:
            dask_runs.conclude(current, lost, content=content)
        except ConflictError as error:
            return error  # for the readers, as Dask loses the error of a task whose users it holds
    return shuffle


async def _digests(shuffle: Shuffle) -> list[bytes | None]:
    """That of each map, or None if it has no live copy."""
    inner, digests = shuffle._inner, []
    for first in range(0, shuffle.maps, _DIGESTS_AT_ONCE):
        map_ids = range(first, min(first + _DIGESTS_AT_ONCE, shuffle.maps))
        calls = (inner._call("looking at", Preview(inner._id, map_id)) for map_id in map_ids)
        digests += [outlook.live_digest for outlook in await together(calls)]
    return digests


def _is_given_up(shuffle: Shuffle) -> bool:
    """For a conflict, or with its computation."""
    with contextlib.suppress(AbortedError, ReleasedError):
        shuffle.missing()
        return False
    return True


def _read(
    shuffle: Shuffle | ConflictError,
    partition: int,
    meta: pd.DataFrame,
    write_name: str,
    timeout_s: float,
) -> pd.DataFrame:
    if isinstance(shuffle, ConflictError):
        raise shuffle
    for _ in range(_READ_ATTEMPTS - 1 if dask_runs.is_on_worker() else 0):
        if missing := shuffle.missing():
            dask_recovery.write_again(shuffle, missing, write_name, timeout_s)
        with contextlib.suppress(DataLostError):
            return frames.to_frame(shuffle.read_all(partition), meta)
    return frames.to_frame(shuffle.read_all(partition), meta)
