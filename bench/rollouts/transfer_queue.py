"""TransferQueue with its default storage, through its native client and its key-value calls."""

import contextlib
import os
import tempfile

import numpy as np
import psutil

from bench.peers.ray import started
from bench.rollouts import workload

PARTITION = "rollouts"
ACTORS = 3  # The controller and the two storage units each reserve a CPU from Ray.


class _Store:
    """The batches are stacked into tensors before the clock starts."""

    keeps_order = False

    def __init__(self, library):
        self.library, self.client = library, library.get_client()

    def prepare(self, rows, value):
        import torch
        from tensordict import TensorDict

        columns = workload.fields(rows) if value == "arrays" else {"bytes": rows}
        tensors = {name: torch.from_numpy(np.array(each)) for name, each in columns.items()}
        return TensorDict(tensors, batch_size=len(rows))

    def values(self, batch):
        columns = {name: [row.numpy() for row in each.unbind()] for name, each in batch.items()}
        if "bytes" in columns:
            return columns["bytes"]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def clear(self):
        self.client.clear_partition(PARTITION)


class _Native(_Store):
    def put(self, _, batch):
        self.client.put(batch, partition_id=PARTITION)

    def read(self, steps, value):
        names = list(workload.FIELDS) if value == "arrays" else ["bytes"]
        return [
            self.client.get_data(
                self.client.get_meta(names, len(keys), PARTITION, task_name="train")
            )
            for keys in steps
        ]


class _KeyValue(_Store):
    def put(self, keys, batch):
        self.library.kv_batch_put(keys, PARTITION, batch)

    def read(self, steps, _):
        return [self.library.kv_batch_get(keys, PARTITION) for keys in steps]


@contextlib.contextmanager
def _stores(folder):
    os.environ |= dict.fromkeys(("HOME", "RAY_TMPDIR", "TMPDIR"), folder)
    # With more threads than cores, as by default here, it would log a warning in each call.
    os.environ["TQ_NUM_THREADS"] = str(min(8, psutil.cpu_count(logical=False)))
    import transfer_queue

    with started(ACTORS):
        transfer_queue.init()
        yield {"native": _Native(transfer_queue), "key-value": _KeyValue(transfer_queue)}
        transfer_queue.close()


@contextlib.contextmanager
def contender():
    with (
        tempfile.TemporaryDirectory(prefix="") as folder,  # Ray's socket paths must stay short
        workload.driven(_stores, folder) as run,
    ):
        yield run
