"""A queue through the blocking API, on a daemon with a journal and on one without.

A client whose `host_id` is "node" shares the node's memory, and any other client uses TCP.
"""

import contextlib
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np

import shuffled
from bench import ranks
from bench.rollouts import workload
from shuffled.server.child import Child
from tests.support import TOKEN, Daemons

PRODUCERS = 4


class _Store:
    """The producer and the trainer have a client each, so no rollout stays within a client."""

    keeps_order = True

    def __init__(self, producer, trainer):
        self.producer, self.trainer, self.loader = producer, trainer, None

    def prepare(self, rows, value):
        if value == "bytes":
            return [row.tobytes() for row in rows]
        return [{n: np.array(each) for n, each in workload.fields(row).items()} for row in rows]

    def put(self, keys, values):
        if len(keys) == 1:
            self.producer.put(values[0], key=keys[0], version=1)
        else:
            self.producer.put_many(values, keys=keys, version=1)

    def read(self, steps, _):
        """The loader is new in each turn, so that all its prefetching is on the clock."""
        self.loader = self.trainer.loader(len(steps[0]), rank=0, world_size=1)
        return [[item.value for item in step] for step in itertools.islice(self.loader, len(steps))]

    def values(self, step):
        return step

    def clear(self):
        self.trainer.commit(self.loader.state_dict())
        self.loader = None


@contextlib.contextmanager
def _queue(address, host_id, replicas=1):
    with shuffled.connect(address, token=TOKEN, host_id=host_id) as client:
        yield client.queue("rollouts", capacity=workload.MOST_ROLLOUTS, replicas=replicas)


@contextlib.contextmanager
def _stores(address, host_id):
    with _queue(address, host_id) as producer, _queue(address, host_id) as trainer:
        yield {"": _Store(producer, trainer)}


@contextlib.contextmanager
def _daemons():
    """Each daemon gets a `--dir`, where the registry keeps its journal."""
    with contextlib.ExitStack() as stack:
        yield Daemons(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())))


@contextlib.contextmanager
def journaled(host_id):
    with (
        _daemons() as daemons,
        workload.driven(_stores, daemons.start("--host-id=node").address, host_id) as run,
    ):
        yield run


@contextlib.contextmanager
def unjournaled(host_id):
    """Like the peers, this registry keeps nothing on disk."""
    with contextlib.ExitStack() as stack:
        stack.callback((daemon := Child({"listen": "127.0.0.1:0", "host_id": "node"}, TOKEN)).stop)
        daemon.wait_until_ready()
        yield stack.enter_context(workload.driven(_stores, str(daemon.address), host_id))


@contextlib.contextmanager
def _producer(rank, address, case, value):
    with _queue(address, f"producer-{rank}", replicas=2) as queue:
        store, turns = _Store(queue, None), itertools.count()
        rows = workload.rollouts(case.count // PRODUCERS, rank)
        calls = [store.prepare(each, value) for each in workload.chunks(rows, case.per_put)]

        def put_all():
            prefix = f"{next(turns)}-{rank}"
            keys = workload.chunks([f"{prefix}-{n}" for n in range(len(rows))], case.per_put)
            for call in zip(keys, calls, strict=True):
                store.put(*call)

        yield put_all, lambda _: None


def _replicated_turn(put_all, store, case, value):
    put_s = put_all()
    read_s, steps = workload.timed(
        store.read, workload.chunks(range(case.count), case.per_step), value
    )
    rows = np.concatenate([workload.rollouts(case.count // PRODUCERS, n) for n in range(PRODUCERS)])
    workload.verify(rows, list(itertools.chain(*steps)), value, keeps_order=False)
    store.clear()
    return {"": {"put": case.count / put_s, "read": case.count / read_s}}


@contextlib.contextmanager
def replicated(case, value):
    """Four producers put at once, to two nodes. All are on different hosts, as is the trainer."""
    with _daemons() as daemons:
        address = daemons.start("--registry-only").address
        for number in range(2):
            daemons.start("--join", address, f"--host-id=node-{number}")
        with (
            ranks.on_ranks(_producer, lambda _: None, address, case, value, ranks=PRODUCERS) as run,
            _queue(address, "trainer", replicas=2) as queue,
        ):
            yield functools.partial(_replicated_turn, run, _Store(None, queue), case, value)
