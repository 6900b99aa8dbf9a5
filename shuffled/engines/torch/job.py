"""A client for each rank of a PyTorch job."""

import datetime
import itertools
import logging
import os
from typing import Any

import torch

from shuffled.base.checks import check_seconds
from shuffled.base.deadline import DEFAULT_TIMEOUT_S, MIN_PEER_TIMEOUT_S
from shuffled.base.errors import DeadlineError, ShuffledError
from shuffled.client.blocking import Client
from shuffled.cluster.job import JobClient, has_daemons
from shuffled.cluster.ranks import Ranks
from shuffled.loader.launchers import LaunchedJob, UnknownJobError, find_job

log = logging.getLogger("shuffled")

_calls = itertools.count()


def init(**connect_options: Any) -> Client:
    """Connect this rank of a training job. All ranks must call it. It also works in one process.

    With `SHUFFLED_REGISTRY` or `address=`, the ranks use those daemons. Otherwise rank 0 starts a
    registry, and each host starts a node.

    The job is that of the default process group. Without one, it is the job that torchrun, `srun`
    or `mpirun` describes in the environment. Under Lightning, call this inside `setup`.

    Args:
        **connect_options: The arguments of `shuffled.connect`, and the flags of `shuffled serve`
            for the nodes that are started, such as `memory="8GiB"`.

    Returns:
        A client whose `close` waits for all ranks. If an exception leaves a `with` on it, the calls
            of all other ranks fail with an `AbortedError` that quotes the exception.

    Raises:
        DeadlineError: Some ranks did not call `init` in time.
        AbortedError: Another rank has failed.
        ShuffledError: This process is one of several, and nothing says how to meet the others.
    """
    dist = torch.distributed
    timeout = connect_options.get("timeout", DEFAULT_TIMEOUT_S)
    timeout_s = check_seconds(timeout, "timeout")
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        rank, world_size, leader = dist.get_rank(), dist.get_world_size(), _leader_of(store)
    elif job := _find_job(connect_options):
        store = dist.PrefixStore(job.name, _open_store(job, timeout_s))
        rank, world_size, leader = job.rank, job.world_size, job.store.host
    else:
        store, rank, world_size, leader = dist.HashStore(), 0, 1, None
    store = dist.PrefixStore(f"shuffled/{next(_calls)}", store)
    ranks = Ranks(store, rank, world_size, timeout_s)
    return JobClient(ranks, leader, connect_options, _group_size)


def _find_job(connect_options: dict[str, Any]) -> LaunchedJob | None:
    try:
        return find_job()
    except UnknownJobError as error:
        if not has_daemons(connect_options):
            raise
        # The ranks share the daemons' data all the same.
        log.warning("this client will not wait for other ranks, nor hear if one fails: %s", error)
        return None


def _open_store(job: LaunchedJob, timeout_s: float) -> Any:
    """Open the job's store in such a way that a later `init_process_group` can use its port."""
    patience = datetime.timedelta(seconds=min(max(timeout_s, MIN_PEER_TIMEOUT_S), 1e6))
    url = f"tcp://{job.store}"
    try:
        stores = torch.distributed.rendezvous(url, job.rank, job.world_size, timeout=patience)
        return next(stores)[0]
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        is_late = "timed out" in cause.lower() or "timeout" in cause.lower()
        raise (DeadlineError if is_late else ShuffledError)(
            f"rank {job.rank} of {job.world_size} could not meet the others at {job.store} "
            f"({cause}): all ranks must call init, and MASTER_ADDR and MASTER_PORT can name "
            "another address of rank 0. If this process is a job of its own, set WORLD_SIZE=1"
        ) from error


def _leader_of(store: Any) -> str | None:
    """Return the host of rank 0. A group that was given a `tcp://` address has no MASTER_ADDR."""
    while isinstance(store, torch.distributed.PrefixStore):
        store = store.underlying_store
    return os.environ.get("MASTER_ADDR") or getattr(store, "host", None)


def _group_size() -> int:
    group = torch.distributed.group.WORLD
    return 1 if group is None else int(group.size())
