import os

import pytest

import shuffled
from shuffled.loader.launchers import find_job, find_ranks
from tests.support import fill_dataset

MASTER = "MASTER_ADDR=head MASTER_PORT=1234"
BATCH = "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0 SLURM_JOB_NODELIST=login,gpu[007-012]"
STEP = f"{BATCH} SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NODELIST=gpu[007-009,012],cpu1"
LIGHTNING = f"{MASTER} WORLD_SIZE=2 NODE_RANK=0 LOCAL_RANK=1"


@pytest.fixture
def launch(monkeypatch):
    def set_variables(variables):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (f"{MASTER} RANK=1 WORLD_SIZE=2", "1 2 head:1234"),
        ("MASTER_ADDR=[fd00::1] MASTER_PORT=1 RANK=0 WORLD_SIZE=2", "0 2 [fd00::1]:1"),
        (STEP, "0 4 gpu007:20709"),
        (f"{STEP} SLURM_STEP_ID=3 SLURM_STEP_NODELIST=r[1-2]n[03-04]", "0 4 r1n03:20710"),
        (f"{STEP} SLURM_PROCID=3 {MASTER}", "3 4 head:1234"),
        (f"{STEP} SLURM_PROCID=3 WORLD_SIZE=4", "3 4 gpu007:20709"),
        (f"{STEP} SLURM_PROCID=3 PMI_RANK=3 PMI_SIZE=4", "3 4 gpu007:20709"),
        (f"{STEP} {MASTER} RANK=9 WORLD_SIZE=32", "9 32 head:1234"),
        (f"{STEP} {MASTER} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6", "5 6 head:1234"),
    ],
)
def test_the_job_is_that_of_the_innermost_launcher(launch, variables, expected):
    launch(variables)
    assert " ".join(map(str, find_job()[:3])) == expected


@pytest.mark.parametrize(
    "variables",
    [
        "",
        "RANK=0 LOCAL_RANK=-1",
        f"{STEP} SLURM_STEP_NUM_TASKS=1",
        f"{STEP} SLURM_PROCID=3 WORLD_SIZE=1",
    ],
)
def test_a_process_that_is_a_job_of_its_own(launch, caplog, variables):
    launch(variables)
    assert (find_job(), caplog.text) == (None, "")


@pytest.mark.parametrize("variables", [BATCH, f"{BATCH} {MASTER} SLURM_STEP_ID=4294967290"])
def test_a_batch_script_does_not_wait_for_tasks_that_nobody_started(launch, caplog, variables):
    launch(variables)
    assert find_job() is None
    assert "srun did not start this process" in caplog.text


def test_a_command_in_an_interactive_step_is_alone(launch, monkeypatch):
    monkeypatch.setattr(os, "isatty", lambda _: True)
    launch(f"{STEP} SLURM_PTY_PORT=4000 SLURM_TASK_PID={os.getppid()}")
    assert find_job() is None
    launch(f"SLURM_TASK_PID={os.getpid()}")
    assert find_job().world_size == 4


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (LIGHTNING, "inside the setup method"),
        (f"{STEP} {LIGHTNING}", "inside the setup method"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
        ("SLURM_PROCID=1 SLURM_NTASKS=2", "SLURM_PROCID makes this process rank 1 of 2"),
        ("PMI_RANK=0 PMI_SIZE=2", "set MASTER_ADDR and MASTER_PORT"),
        (f"{STEP} OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6", "where rank 0 is"),
        ("LOCAL_RANK=1", "LOCAL_RANK is 1, but nothing says how many"),
        (f"{MASTER} RANK=2 WORLD_SIZE=2", "ranks count from 0"),
        ("WORLD_SIZE=two", "WORLD_SIZE must be a whole number"),
    ],
)
def test_a_job_that_cannot_be_known_is_an_error(launch, variables, message):
    launch(variables)
    with pytest.raises(shuffled.ShuffledError, match=message):
        find_job()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        (BATCH, (0, 1)),
        ("RANK=1 WORLD_SIZE=2", (1, 2)),
        (f"{STEP} SLURM_PROCID=3", (3, 4)),
        (f"{STEP} SLURM_PROCID=3 WORLD_SIZE=1", (0, 1)),
        ("OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=6", (5, 6)),
        ("PMI_RANK=1 PMI_SIZE=3", (1, 3)),
    ],
)
def test_the_ranks_are_found_without_an_address_of_rank_0(launch, caplog, variables, expected):
    launch(variables)
    assert (find_ranks(), caplog.text) == (expected, "")


@pytest.mark.parametrize(
    ("variables", "place", "message"),
    [
        ("", {"world_size": 2}, "without rank"),
        ("RANK=0 WORLD_SIZE=2", {}, "pass rank=0, world_size=2"),
        ("RANK=1 WORLD_SIZE=2", {"rank": 0}, "pass rank=1, world_size=2"),
        ("RANK=1 WORLD_SIZE=2", {"world_size": 1}, "rank=0, world_size=1 to read them all"),
        (f"{STEP} SLURM_PROCID=3", {"world_size": 4}, "rank 3 of 4"),
        (LIGHTNING, {}, "pass both rank and world_size"),
    ],
)
def test_a_loader_that_would_give_all_ranks_the_same_rows_is_refused(
    client, launch, variables, place, message
):
    dataset = fill_dataset(client)
    launch(variables)
    for source in dataset, shuffled.mix({dataset: 1}):
        with pytest.raises(ValueError, match=message):
            source.loader(2, seed=1, **place)
        source.loader(2, seed=1, rank=0, world_size=1)
