"""The tasks of a shuffle.

    open -> write 0 .. write m -> barrier -> read 0 .. read p

A write returns nothing, but Dask runs it again if the worker with that nothing dies. So a write
does not depend on the tasks that make its partition. It contains them, and runs them only if the
registry has no copy of the map, or if the barrier has asked for a check (see `lineage`).
"""

import contextlib
import functools
import os
import secrets
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import pandas as pd
import pyarrow as pa
import xxhash
from dask.task_spec import Task, TaskRef

from shuffled.base.errors import AbortedError, ConflictError, DataLostError, ReleasedError
from shuffled.client.admin import live_digests
from shuffled.client.blocking import Client, Shuffle
from shuffled.client.core.writer import IfExists
from shuffled.engines.dask import computations, lineage, recovery
from shuffled.engines.dask.computations import Lease, Round
from shuffled.engines.dask.frames import FrameLayout
from shuffled.engines.dask.internals import Subgraph

_READ_ATTEMPTS = 4


@dataclass(frozen=True)
class ShuffleCall:
    """This holds the arguments of one call of `shuffle`, and makes its tasks as a `Planner`.

    Each time that it is computed, it makes a shuffle of its own.
    """

    client: Client
    on: list[Hashable]  # These keys are columns or levels of the index.
    other_keys: int
    ignore_index: bool
    partitions: int
    replicas: int
    timeout_s: float
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    caller_pid: int = field(default_factory=os.getpid)

    def __dask_tokenize__(self) -> str:
        return self.token

    def result_meta(self, meta: pd.DataFrame) -> pd.DataFrame:
        return meta.reset_index(drop=True) if self.ignore_index else meta

    def map_task(self, key: Hashable, meta: pd.DataFrame, inputs: list[TaskRef]) -> Task:
        return Task(key, self.layout(meta).to_table, *inputs)

    def write_tasks(self, token: str, meta: pd.DataFrame, maps: list[Subgraph]) -> list[Task]:
        key, writes = f"shuffled-open-{token}", []
        opened = Task(key, _open, key, self, len(maps), self.layout(meta).key_names)
        for map_id, subgraph in enumerate(maps):
            inputs = opened.ref(), *map(TaskRef, subgraph.inputs)
            writes.append(Task((_write_name(token), map_id), _write, map_id, subgraph, *inputs))
        done = (task.ref() for task in writes)
        return [opened, *writes, Task(_barrier_key(token), _barrier, opened.ref(), *done)]

    def read_task(self, key: Hashable, token: str, meta: pd.DataFrame, partition: int) -> Task:
        shuffle, layout = TaskRef(_barrier_key(token)), self.layout(meta)
        return Task(key, _read, shuffle, partition, layout, _write_name(token), self.timeout_s)

    def layout(self, meta: pd.DataFrame) -> FrameLayout:
        return FrameLayout(meta, self.on, self.other_keys, self.ignore_index)


def _write_name(token: str) -> str:
    return f"shuffled-write-{token}"


def _barrier_key(token: str) -> tuple[str, int]:
    return f"{lineage.BARRIER}-{token}", 0


def _open(key: str, plan: ShuffleCall, maps: int, by: list[str]) -> Round:
    name = f"dask-shuffle-{secrets.token_hex(8)}"
    shuffle = plan.client.shuffle(
        name, maps=maps, partitions=plan.partitions, by=by, replicas=plan.replicas
    )
    if not computations.is_on_worker():
        return Round(shuffle, lease=Lease(shuffle, plan.caller_pid))
    return computations.begin(key, shuffle)


def _write(map_id: int, subgraph: Subgraph, current: Round, *inputs: Any) -> None:
    shuffle = cast(Shuffle, current.shuffle)
    if_exists: IfExists = "check" if map_id in current.to_check else "keep"
    table = functools.cache(lambda: subgraph(*inputs))

    def on_demand() -> Iterator[pa.Table]:
        yield table()

    try:
        try:
            shuffle.write(map_id, on_demand(), if_exists=if_exists)
        except DataLostError:  # Its node died. Unlike an iterator, a table can be sent again.
            shuffle.write(map_id, table(), if_exists=if_exists)
    except ConflictError as error:
        # If there is no table, the error came from the input.
        if current.is_read or not table.cache_info().currsize:
            raise
        with contextlib.suppress(AbortedError, ReleasedError):
            shuffle.abort(error)
    except (AbortedError, ReleasedError):
        if not _is_given_up(shuffle):  # Then the error came from the input.
            raise


class _Passed(NamedTuple):
    """This is what a barrier gives to the readers."""

    shuffle: Shuffle
    has_rivals: bool
    lease: Lease | None


def _barrier(current: Round, *_: None) -> _Passed | ConflictError:
    shuffle = cast(Shuffle, current.shuffle)
    try:
        digests = live_digests(shuffle)
    except (AbortedError, ReleasedError):
        has_rivals = computations.conclude(current, [], start_over=True)
    else:
        lost = [map_id for map_id, digest in enumerate(digests) if digest is None]
        content = xxhash.xxh3_128_digest(b"".join(filter(None, digests)))
        try:
            has_rivals = computations.conclude(current, lost, content=content)
        except ConflictError as error:
            # The readers raise it, as Dask loses the error of a task whose users it holds.
            return error
    return _Passed(shuffle, has_rivals, current.lease)


def _is_given_up(shuffle: Shuffle) -> bool:
    """Return whether the shuffle has ended, after a conflict or together with its computation."""
    with contextlib.suppress(AbortedError, ReleasedError):
        shuffle.missing()
        return False
    return True


def _read(
    passed: _Passed | ConflictError,
    partition: int,
    layout: FrameLayout,
    write_name: str,
    timeout_s: float,
) -> pd.DataFrame:
    if isinstance(passed, ConflictError):
        raise passed
    shuffle, has_rivals, _ = passed
    if has_rivals:
        computations.check_reader()
    for _ in range(_READ_ATTEMPTS - 1 if computations.is_on_worker() else 0):
        if missing := shuffle.missing():
            recovery.write_again(shuffle, missing, write_name, timeout_s)
        with contextlib.suppress(DataLostError):
            return layout.to_frame(shuffle.read_all(partition))
    return layout.to_frame(shuffle.read_all(partition))
