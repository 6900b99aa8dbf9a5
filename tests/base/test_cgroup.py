"""The defaults for --memory and --workers, from files that are laid out as Linux does."""

import pytest

from shuffled.base.cgroup import default_memory_bytes, usable_cores
from shuffled.base.units import GIB, MIB

V1, V2 = "cgroup cgroup rw,memory", "cgroup2 cgroup2 rw,nsdelegate"
V1_CPU = "cgroup cgroup rw,cpu,cpuacct"
FOR_A_GIB = (1024 - 150) * MIB // 2

CASES = {  # the process's cgroups, the mount's root and system, its files, and the default
    "a v2 container": ("0::/", "/", V2, {"memory.max": GIB}, FOR_A_GIB),
    "v2 without a limit": ("0::/a", "/", V2, {"a/memory.max": "max"}, 2 * GIB),
    "a pod's limit": (
        "0::/a/b",
        "/",
        V2,
        {"a/memory.max": GIB, "a/b/memory.max": "max"},
        FOR_A_GIB,
    ),
    "throttled first": ("0::/", "/", V2, {"memory.max": 9 * GIB, "memory.high": GIB}, FOR_A_GIB),
    "a large limit": ("0::/", "/", V2, {"memory.max": 64 * GIB}, 2 * GIB),
    "a tiny limit": ("0::/", "/", V2, {"memory.max": 100 * MIB}, 0),
    "a v1 container": (
        "4:memory:/a:b\n0::/",
        "/a:b",
        V1,
        {"memory.limit_in_bytes": GIB},
        FOR_A_GIB,
    ),
    "a v1 host": ("5:cpu:/x\n4:memory:/a", "/", V1, {"a/memory.limit_in_bytes": GIB}, FOR_A_GIB),
    "v1 without a limit": ("4:memory:/", "/", V1, {"memory.limit_in_bytes": 2**63 - 4096}, 2 * GIB),
    "another's cgroup": ("4:memory:/a", "/b", V1, {"memory.limit_in_bytes": GIB}, 2 * GIB),
}


def lay_out(tmp_path, cgroup, root, system, files):
    for name, limit in files.items():
        (path := tmp_path / "the mount" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{limit}\n")
    (tmp_path / "cgroup").write_text(cgroup + "\n")
    (tmp_path / "mountinfo").write_text(
        "22 1 8:1 / / rw,relatime - ext4 /dev/sda1 rw\n"
        f"40 22 0:36 {root} {tmp_path}/the\\040mount rw,relatime shared:9 - {system}\n"
    )


@pytest.mark.parametrize(("cgroup", "root", "system", "files", "wanted"), CASES.values(), ids=CASES)
def test_the_default_fits_the_tightest_limit(tmp_path, cgroup, root, system, files, wanted):
    lay_out(tmp_path, cgroup, root, system, files)
    assert default_memory_bytes(tmp_path) == wanted


@pytest.mark.parametrize(
    ("cgroup", "system", "files", "wanted"),
    [
        ("0::/a/b", V2, {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", V2, {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/", V1_CPU, {"cpu.cfs_quota_us": 500, "cpu.cfs_period_us": 1000}, 1),
        ("3:cpu,cpuacct:/", V1_CPU, {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 1000}, 8),
    ],
)
def test_the_cores_follow_the_cpu_limit(tmp_path, monkeypatch, cgroup, system, files, wanted):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    lay_out(tmp_path, cgroup, "/", system, files)
    assert usable_cores(tmp_path) == wanted


def test_a_system_without_cgroups_gets_the_usual_default(tmp_path):
    assert default_memory_bytes(tmp_path) == 2 * GIB
