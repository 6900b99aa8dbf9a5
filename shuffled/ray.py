"""Ray Data: write a Ray dataset as a dataset of `shuffled`, and read one. See docs/ray.md."""

from shuffled.engines.extras import need_extra

need_extra("ray", "ray", "pandas", "pyarrow")

import contextlib
import functools
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data.block import Block, BlockAccessor, BlockMetadata
from ray.data.extensions import ArrowPythonObjectType, ArrowTensorType, ArrowTensorTypeV2
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shuffled.client.blocking import Client, Dataset
from shuffled.engines import datasets
from shuffled.engines.datasets import IfExists
from shuffled.engines.nodes import NodeGroup

__all__ = ["from_dataset", "start_nodes", "to_dataset"]

_ACTOR_S = 600.0  # only for an actor that hangs: what it does has shorter deadlines of its own


def to_dataset(
    ds: ray.data.Dataset,
    client: Client,
    name: str,
    *,
    fingerprint: str | None = None,
    schema: Any = None,
    replicas: int | None = None,
    ttl: float | None = None,
) -> Dataset:
    """Execute `ds`, and write each block as a shard. If that fails, the dataset is aborted."""
    if not isinstance(ds, ray.data.Dataset):
        raise TypeError(f"ds must be a ray.data.Dataset, not {type(ds)}")

    def plan() -> tuple[int, datasets.Job]:
        blocks = ds.materialize().to_arrow_refs()  # only then is their number known
        return max(len(blocks), 1), functools.partial(_write_all, blocks or [pa.table({})])

    return datasets.Target(client, name, fingerprint, schema, replicas, ttl).fill(plan)


def from_dataset(dataset: Dataset) -> ray.data.Dataset:
    """A lazy Ray dataset with a read task for each shard. Waits until all shards are written."""
    return ray.data.read_datasource(_Shards(dataset), override_num_blocks=dataset.shards)


def start_nodes(
    address: str | None = None, *, token: str | None = None, **options: Any
) -> contextlib.ExitStack:
    """Start a node on each machine that the Ray cluster has now, under an actor without a CPU.

    The arguments are those of `shuffled.connect(serve=True)`. The nodes stop at the end of a `with`
    on the result, or on its `close()`.
    """
    group = NodeGroup.plan(address, token, options)
    actor_class = ray.remote(
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,  # else Ray drops a `stop` that comes during a restart
        # A node that inherits a worker's low priority may miss heartbeats on a busy machine.
        runtime_env={"env_vars": {"RAY_worker_niceness": "0"}},
    )(_NodeActor)
    actors = [
        actor_class.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(machine["NodeID"], soft=False)
        ).remote(group)
        for machine in ray.nodes()
        if machine["Alive"]
    ]
    with contextlib.ExitStack() as stack:
        stack.callback(_stop_nodes, actors)
        ray.get([actor.check.remote() for actor in actors], timeout=_ACTOR_S)
        return stack.pop_all()


def _write_all(blocks: list[Any], dataset: Dataset, if_exists: IfExists) -> None:
    write = ray.remote(_write_shard)
    tasks = [write.remote(dataset, if_exists, *each) for each in enumerate(blocks)]
    try:
        ray.get(tasks)
    except BaseException:
        for task in tasks:
            ray.cancel(task)
        raise


def _write_shard(dataset: Dataset, if_exists: IfExists, shard_id: int, block: Block) -> None:
    table = BlockAccessor.for_block(block).to_arrow()
    for number, field in enumerate(table.schema):
        if isinstance(field.type, ArrowPythonObjectType):
            raise TypeError(
                f"column {field.name!r} holds Python objects, which Ray pickles and shuffled does "
                "not: drop it, or map it to numbers, text, arrays or dicts of those"
            )
        if isinstance(field.type, ArrowTensorType | ArrowTensorTypeV2):
            table = table.set_column(number, field.name, _plain_tensors(table.column(number)))
    dataset.write(shard_id, table.replace_schema_metadata(), if_exists=if_exists)


def _plain_tensors(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Arrow's own tensor type for Ray's, so that a trainer needs no Ray to see the shape."""
    kind = pa.fixed_shape_tensor(column.type.storage_type.value_type, column.type.shape)
    chunks = [kind.wrap_array(chunk.storage.cast(kind.storage_type)) for chunk in column.chunks]
    return pa.chunked_array(chunks, kind)


class _Shards(ray.data.Datasource):
    def __init__(self, dataset: Dataset) -> None:
        super().__init__()
        self._schema = datasets.empty_table(dataset).schema
        self._sizes = dataset.sizes()
        self._dataset = dataset

    def get_name(self) -> str:
        return "Shuffled"

    def estimate_inmemory_data_size(self) -> int:
        return sum(size.bytes for size in self._sizes)

    def get_read_tasks(
        self, parallelism: int, per_task_row_limit: int | None = None, **_: object
    ) -> list[ray.data.ReadTask]:
        return [
            ray.data.ReadTask(
                functools.partial(datasets.tables, self._dataset, shard_id),
                BlockMetadata(num_rows=size.rows, size_bytes=size.bytes, exec_stats=None),
                self._schema,
                per_task_row_limit,
            )
            for shard_id, size in enumerate(self._sizes)
        ]


class _NodeActor:
    """Starts its node when it is made, so that Ray's restart of the actor brings a new one."""

    def __init__(self, group: NodeGroup) -> None:
        self._client: Client | Exception
        try:
            self._client = group.serve(f"ray-{ray.get_runtime_context().get_node_id()[:8]}")
        except Exception as error:  # Ray would report it as the actor's death, without its type
            self._client = error

    def check(self) -> None:
        if isinstance(self._client, Exception):
            raise self._client

    def stop(self) -> None:
        if isinstance(self._client, Client):
            self._client.close()


def _stop_nodes(actors: list[Any]) -> None:
    if ray.is_initialized():  # else they have ended with the job
        stops = [actor.stop.remote() for actor in actors]
        ray.wait(stops, num_returns=len(stops), timeout=_ACTOR_S)  # some machines may be gone
        for actor in actors:
            ray.kill(actor)
