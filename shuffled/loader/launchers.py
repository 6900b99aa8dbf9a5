"""What a launcher's environment variables say about the job that this process is a rank of."""

import logging
import os
import re
from typing import NamedTuple

from shuffled.base.address import Address
from shuffled.base.errors import ShuffledError

log = logging.getLogger("shuffled")

_SLURM_PORTS = range(20_000, 30_000)  # Linux gives higher ones to outgoing connections.
_SLURM_SPECIAL_STEPS = 0xFFFF_FFF0  # The batch script and salloc's shell have ids from here on.
_ALONE = "If this process is a job of its own, set WORLD_SIZE=1"


class UnknownJobError(ShuffledError):
    """The process is one of several, and its environment does not say how to meet the others."""


class LaunchedRank(NamedTuple):
    """This is the rank that a launcher has given this process."""

    rank: int
    world_size: int
    variable: str  # This environment variable gave the rank.


class LaunchedJob(NamedTuple):
    """This describes a job of several ranks, and how they find each other."""

    rank: int
    world_size: int
    store: Address  # Rank 0 or its launcher serves the store here, through which the ranks meet.
    name: str  # It tells this job from another that has chosen the same port.


def find_job() -> LaunchedJob | None:
    """Return this process's job, or None if it is a job of its own."""
    own = _innermost_rank()
    if own is None or own.world_size == 1:
        _check_alone(own)
        return None
    host, port, name = os.environ.get("MASTER_ADDR"), _number("MASTER_PORT"), ""
    if (task := _slurm_rank()) and task[:2] == own[:2]:
        job_id, step_id = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID") or 0
        host, name = host or _first_slurm_host(), f"{job_id}.{step_id}"
        if port is None and job_id is not None:
            # Jobs that share a host tend to have neighbouring ids, and so do the steps of a job.
            port = _SLURM_PORTS[(job_id * 101 + step_id) % len(_SLURM_PORTS)]
    if not host or port is None:
        raise UnknownJobError(
            f"{own.variable} makes this process rank {own.rank} of {own.world_size}, but "
            "nothing says where rank 0 is: set MASTER_ADDR and MASTER_PORT on all ranks, or call "
            f"torch.distributed.init_process_group first. {_ALONE}"
        )
    return LaunchedJob(own.rank, own.world_size, Address(host.strip("[]"), port), name)


def _innermost_rank() -> LaunchedRank | None:
    """The innermost launcher counts, as srun may start mpirun, and either may start torchrun."""
    ranks = (
        _rank_from("RANK", "WORLD_SIZE"),
        _rank_from("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        _rank_from("PMI_RANK", "PMI_SIZE"),
        _slurm_rank(),
    )
    if (world_size := _number("WORLD_SIZE")) == 1:
        return LaunchedRank(0, 1, "WORLD_SIZE")
    return next((each for each in ranks if each and world_size in (None, each.world_size)), None)


def find_rank() -> tuple[str, int] | None:
    """Return the variable that gives this process a rank and its value, even without a size."""
    if own := _innermost_rank():
        return own.variable, own.rank
    ranks = ((name, _number(name)) for name in ("RANK", "LOCAL_RANK", "NODE_RANK"))
    return next(((name, rank) for name, rank in ranks if rank), None)


def _check_alone(own: LaunchedRank | None) -> None:
    world_size, ranked = _number("WORLD_SIZE") or 1, find_rank()
    if world_size > 1 and "RANK" not in os.environ:
        raise UnknownJobError(
            f"WORLD_SIZE is {world_size}, but RANK is not set and there is no process group. "
            "Lightning's own launcher starts its ranks in this way: call shuffled.torch.init "
            "inside the setup method of your LightningModule or LightningDataModule. With another "
            "launcher, set RANK, or call torch.distributed.init_process_group first"
        )
    if ranked and ranked[1]:
        raise UnknownJobError(
            f"{ranked[0]} is {ranked[1]}, but nothing says how many ranks there are: set RANK and "
            f"WORLD_SIZE, or call torch.distributed.init_process_group first. {_ALONE}"
        )
    if own is None and (tasks := _number("SLURM_NTASKS") or 1) > 1:
        log.warning(
            "SLURM_NTASKS is %d, but srun did not start this process as one of those tasks, so "
            "it is taken for a job of its own",
            tasks,
        )


def _slurm_rank() -> LaunchedRank | None:
    """A batch script also has a rank and the job's number of tasks, though it runs only once."""
    step_id, rank = _number("SLURM_STEP_ID"), _number("SLURM_PROCID")
    if not rank and _is_in_slurm_shell():
        return None
    if own := _rank_from("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        return own
    is_task = rank or (step_id is not None and step_id < _SLURM_SPECIAL_STEPS)
    return _rank_from("SLURM_PROCID", "SLURM_NTASKS") if is_task else None


def _is_in_slurm_shell() -> bool:
    """Return whether this was typed into `srun --pty bash`, whose other tasks end at once."""
    is_the_task = _number("SLURM_TASK_PID") == os.getpid()
    return "SLURM_PTY_PORT" in os.environ and os.isatty(0) and not is_the_task


def _first_slurm_host() -> str:
    """Return the first host of a list such as `gpu[007-009,012],cpu1`."""
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    hosts = next(filter(None, map(os.environ.get, names)), "")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]


def _rank_from(rank_variable: str, size_variable: str) -> LaunchedRank | None:
    rank, world_size = _number(rank_variable), _number(size_variable)
    if rank is None or world_size is None:
        return None
    if rank >= world_size:
        raise UnknownJobError(
            f"{rank_variable} is {rank}, but {size_variable} is {world_size}: ranks count from 0"
        )
    return LaunchedRank(rank, world_size, rank_variable)


def _number(variable: str) -> int | None:
    """Read a variable. Some programs say with -1 that they are not distributed, so it is None."""
    if (text := os.environ.get(variable, "").strip()) in ("", "-1"):
        return None
    if not text.isdecimal():
        raise UnknownJobError(f"the variable {variable} must be a whole number, not {text!r}")
    return int(text)
