"""Dask DataFrames: shuffle them, write them as datasets, and read datasets. See docs/dask.md."""

from shuffled.engines.extras import need_extra

need_extra("dask", "dask", "distributed", "pandas", "pyarrow")

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Hashable
from typing import Any

import dask
import dask.dataframe as dd
import distributed
import pandas as pd
import pandas.core.arrays.arrow.extension_types  # tells Arrow of periods and intervals
import pyarrow as pa
from dask.dataframe.dask_expr import new_collection
from dask.dataframe.utils import clear_known_categories

from shuffled import config
from shuffled.client.blocking import Client, Dataset
from shuffled.engines import dask_graph, dask_shards, datasets, frames
from shuffled.engines.nodes import NodeGroup

__all__ = ["from_dataset", "shuffle", "start_nodes", "to_dataset"]

_NULLABLE = {pa.bool_(): pd.BooleanDtype()} | {
    pa.type_for_alias(name.lower()): pd.api.types.pandas_dtype(name)
    for name in (f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64))
}


def shuffle(
    ddf: dd.DataFrame,
    on: Hashable | list[Hashable],
    *,
    client: Client,
    npartitions: int | None = None,
    replicas: int = 1,
    timeout: float = 3600.0,
) -> dd.DataFrame:
    """A lazy frame in which rows with equal values of `on` share a partition, in input order.

    `on` names columns or levels of the index. Frames with equal `npartitions` put equal keys into
    partitions of the same number. Each computation writes the data anew, and frees it at its end.
    `timeout` is how many seconds a reader waits for Dask to write the next lost map again.
    """
    _check_frame(ddf)
    datasets.check_client(client)
    labels = on if isinstance(on, list) else [on]
    frames.key_names(ddf._meta, labels)
    frames.to_table(ddf._meta, ddf._meta)  # refuses a dtype now, and not in a task
    partitions = ddf.npartitions if npartitions is None else npartitions
    plan = dask_graph.Plan(
        client,
        labels,
        config.check_int(partitions, "npartitions", 1, config.MAX_PARTITIONS),
        config.check_int(replicas, "replicas", 1, config.MAX_REPLICAS),
        config.check_seconds(timeout, "timeout"),
    )
    return new_collection(dask_graph.Shuffled(ddf.expr, plan))


def to_dataset(
    ddf: dd.DataFrame,
    client: Client,
    name: str,
    *,
    fingerprint: str | None = None,
    schema: Any = None,
    replicas: int | None = None,
    ttl: float | None = None,
) -> Dataset:
    """Compute the frame, and write each partition as a shard. If that fails, it is aborted."""
    _check_frame(ddf)

    def plan() -> tuple[int, datasets.Job]:
        partitions = ddf.to_delayed()  # the optimizer may change their number
        return len(partitions), functools.partial(dask_shards.write_all, partitions)

    return datasets.Target(client, name, fingerprint, schema, replicas, ttl).fill(plan)


def from_dataset(dataset: Dataset) -> dd.DataFrame:
    """A lazy frame with a partition for each shard. Waits until all shards are written."""
    meta = clear_known_categories(_to_pandas(datasets.empty_table(dataset)))
    reader = _ShardReader(dataset)
    with dask.config.set({"dataframe.convert-string": False}):  # or it makes text of any object
        return dd.from_map(reader, range(dataset.shards), meta=meta, label="from_dataset")


def start_nodes(
    address: str | None = None, *, token: str | None = None, **options: Any
) -> contextlib.ExitStack:
    """Start a node beside each worker of the current Dask client, and each that joins later.

    The arguments are those of `shuffled.connect(serve=True)`. The nodes stop at the end of a `with`
    on the result, on its `close()`, or when that Dask client is gone.
    """
    dask_client, group = distributed.get_client(), NodeGroup.plan(address, token, options)
    with contextlib.ExitStack() as stack:
        stack.callback(_stop_nodes, dask_client, group)
        dask_client.register_plugin(_NodeOwner(group.name, dask_client.id), name=group.name)
        dask_client.register_plugin(_NodePlugin(group), name=group.name)
        return stack.pop_all()


def _check_frame(ddf: object) -> None:
    if not isinstance(ddf, dd.DataFrame):
        raise TypeError(f"ddf must be a Dask DataFrame, not {type(ddf)}")


class _ShardReader:
    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._token = secrets.token_hex(8)

    def __dask_tokenize__(self) -> str:
        return self._token

    def __call__(self, shard_id: int) -> pd.DataFrame:
        return _to_pandas(pa.concat_tables(datasets.tables(self._dataset, shard_id)))


def _to_pandas(table: pa.Table) -> pd.DataFrame:
    """What pandas would hold as Python objects stays in Arrow, as Dask takes objects for text."""

    def dtype_of(kind: pa.DataType) -> Any:
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            return pd.StringDtype("pyarrow")
        has_dtype = (
            pa.types.is_boolean,
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_timestamp,
            pa.types.is_duration,
            pa.types.is_dictionary,
        )
        is_own = isinstance(kind, pa.ExtensionType) and kind.extension_name.startswith("pandas.")
        return None if is_own or any(test(kind) for test in has_dtype) else pd.ArrowDtype(kind)

    frame = datasets.tensors_as_lists(table).to_pandas(types_mapper=dtype_of)
    for field, column in zip(table.schema, table.columns, strict=True):
        # NumPy's dtypes hold no null, and the floats that Arrow falls back on round large integers.
        may_have_nulls = column.null_count or (field.nullable and not table.schema.pandas_metadata)
        is_whole = pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)
        if may_have_nulls and is_whole and field.name in frame:
            exact = _NULLABLE[field.type].__from_arrow__(column)
            frame[field.name] = pd.Series(exact, frame.index, copy=False)
    return frame


class _NodePlugin(distributed.WorkerPlugin):
    def __init__(self, group: NodeGroup) -> None:
        self._group = group
        self._client: Client | None = None

    async def setup(self, worker: distributed.Worker) -> None:
        self._client = await asyncio.to_thread(self._group.serve, f"dask-{worker.name}")

    async def teardown(self, worker: distributed.Worker) -> None:
        if self._client is not None:
            await asyncio.to_thread(self._client.close)


class _NodeOwner(distributed.SchedulerPlugin):
    """Stops the nodes of a driver that is gone without having done so."""

    def __init__(self, group_name: str, client_id: str) -> None:
        self._group_name, self._client_id = group_name, client_id

    def remove_client(self, scheduler: distributed.Scheduler, client: str) -> None:
        if client == self._client_id:
            scheduler.remove_plugin(self._group_name)
            if self._group_name in scheduler.worker_plugins:
                scheduler.loop.add_callback(
                    scheduler.unregister_worker_plugin, None, self._group_name
                )


def _stop_nodes(dask_client: distributed.Client, group: NodeGroup) -> None:
    if dask_client.status == "running":  # else the scheduler has stopped them
        dask_client.unregister_worker_plugin(group.name)
        dask_client.unregister_scheduler_plugin(group.name)
