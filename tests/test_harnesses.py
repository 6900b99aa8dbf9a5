"""A sample of the simulation and of the chaos run, and the proof that each can fail."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.timeout(600)


def run(module, *arguments):
    command = [sys.executable, "-m", f"tests.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_simulated_clusters_keep_their_invariants():
    assert run("simulation", "--runs", 48) == (0, "48 passed, 0 failed\n")


def test_a_seed_replays_the_same_run():
    first = run("simulation", "--seed", 6)
    assert first[0] == 0
    assert run("simulation", "--seed", 6) == first


def test_the_simulation_runs_at_scale():
    status, report = run("simulation", "--scale", 20, 200)
    assert status == 0, report
    assert "its state in memory" in report


@pytest.mark.parametrize(
    ("safeguard", "fault", "symptom"),
    [
        ("incarnation", "crash", "another incarnation"),
        ("checksum", "flip", "wrong rows"),
        ("rollback", "fill_registry_disk", "the registry has ended"),
        ("liveness", "stall_registry_disk", "lost to fewer faults"),
        ("lease", "cut_off_database", "two leaders"),
        ("fallback", "crash_after_overwrite", "both versions were lost"),
        ("receipt", "flip", "not exactly once"),
    ],
)
def test_the_simulation_notices_a_missing_safeguard(safeguard, fault, symptom):
    status, report = run("simulation", "--runs", 200, "--without", safeguard, "--fault", fault)
    assert (status, symptom in report) == (1, True), report


@pytest.mark.skipif(sys.platform != "linux", reason="fills disks with prlimit")
@pytest.mark.parametrize(
    ("safeguard", "symptom"),
    [(None, "no wrong row"), ("incarnation", "another incarnation"), ("checksum", "wrong rows")],
)
def test_real_processes_survive_chaos_but_not_without_a_safeguard(safeguard, symptom):
    arguments = ["--faults", 1000, "--without", safeguard] if safeguard else ["--faults", 50]
    status, report = run("chaos", "--seed", 1, *arguments)
    assert (status, symptom in report) == (int(bool(safeguard)), True), report
