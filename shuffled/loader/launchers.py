"""What a launcher's environment variables say about the job that this process is a rank of."""

import logging
import os
import re
import sys
from typing import Any, NamedTuple

from shuffled.base.address import Address
from shuffled.base.checks import check_int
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


def find_ranks(group: Any = None) -> tuple[int, int]:
    """Return this process's rank and the number of ranks, which are 0 and 1 outside a job.

    They come from `group`, else from torch's default process group, else from the variables that
    torchrun, Slurm or MPI has set.

    Raises:
        UnknownJobError: The variables say that there are several ranks, but not which this is.
    """
    dist = sys.modules.get("torch.distributed")
    if dist and (group is not None or (dist.is_available() and dist.is_initialized())):
        if (rank := dist.get_rank(group)) < 0:
            raise ValueError("this process is not a member of group: pass a group that has it")
        return rank, dist.get_world_size(group)
    if own := _innermost_rank():
        return own.rank, own.world_size
    _check_alone()
    return 0, 1


def check_ranks(rank: Any, world_size: Any) -> tuple[int, int]:
    """Check the `rank` and `world_size` of a loader that does not find them by itself.

    Only a process that is alone may leave them at None, or all ranks would get the same rows.
    """
    if rank is None or world_size is None:
        try:
            found, size = find_ranks()
        except UnknownJobError as error:
            raise ValueError(f"pass both rank and world_size to the loader, as {error}") from None
        if size > 1:
            raise ValueError(
                f"this process is rank {found} of {size}, so the loader needs both rank and "
                f"world_size: pass rank={found}, world_size={size} to share the rows among the "
                "ranks, or rank=0, world_size=1 to read them all here"
            )
    world_size = check_int(1 if world_size is None else world_size, "world_size", 1, 2**31)
    if rank is None and world_size > 1:
        raise ValueError(
            f"world_size={world_size} was given without rank, so all processes would get the same "
            f"rows: pass rank, from 0 to {world_size - 1}"
        )
    return check_int(0 if rank is None else rank, "rank", 0, world_size - 1), world_size


def find_job() -> LaunchedJob | None:
    """Return this process's job, or None if it is a job of its own."""
    own = _innermost_rank()
    if own is None or own.world_size == 1:
        if own is None:
            _check_alone()
        if own is None and (tasks := _number("SLURM_NTASKS") or 1) > 1:
            log.warning(
                "SLURM_NTASKS is %d, but srun did not start this process as one of those tasks, "
                "so it is taken for a job of its own",
                tasks,
            )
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


def _check_alone() -> None:
    """Raise if the variables, which give no rank with a size, still speak of other ranks."""
    world_size = _number("WORLD_SIZE") or 1
    ranked = next((name for name in ("RANK", "LOCAL_RANK", "NODE_RANK") if _number(name)), None)
    if world_size > 1:
        raise UnknownJobError(
            f"WORLD_SIZE is {world_size}, but RANK is not set and there is no process group. "
            "Lightning's own launcher starts its ranks in this way: call shuffled.torch.init "
            "inside the setup method of your LightningModule or LightningDataModule. With another "
            "launcher, set RANK, or call torch.distributed.init_process_group first"
        )
    if ranked:
        raise UnknownJobError(
            f"{ranked} is {_number(ranked)}, but nothing says how many ranks there are: set RANK "
            f"and WORLD_SIZE, or call torch.distributed.init_process_group first. {_ALONE}"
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
