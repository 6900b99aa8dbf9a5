"""The defaults for --memory and --workers, which must fit the limits of this process's cgroup."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from shuffled.base.mounts import lines_of, mounts
from shuffled.base.units import GIB, MIB

DEFAULT_MEMORY_BYTES = 2 * GIB  # of a node

PROCESS_BYTES = 150 * MIB  # what a node needs beside its --memory


_LIMIT_FILES = {"cgroup": ["memory.limit_in_bytes"], "cgroup2": ["memory.max", "memory.high"]}
_QUOTA_FILES = {"cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"], "cgroup2": ["cpu.max"]}


def default_memory_bytes(
    process: Path = Path("/proc/self"), most_bytes: int = DEFAULT_MEMORY_BYTES
) -> int:
    """Half of what the limit leaves. The rest is for a program beside it, and for spill files."""
    shares = ((limit_bytes - PROCESS_BYTES) // 2 for limit_bytes in _limits(process))
    return max(0, min([most_bytes, *shares]))


def usable_cores(process: Path = Path("/proc/self")) -> int:
    """Those that this process may run on, or fewer if its CPU time is limited."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [cores or 1]
    for version, top, below in _cgroups(process, "cpu"):
        for folder in (below, *below.parents):
            with contextlib.suppress(OSError, ValueError):  # without a limit, it is "max" or -1
                texts = [(top / folder / name).read_text() for name in _QUOTA_FILES[version]]
                quota, period = map(int, " ".join(texts).split())
                counts += [math.ceil(quota / period)] if quota > 0 else []
    return min(counts)


def _limits(process: Path) -> Iterator[int]:
    """Of the cgroup and of all above it that can be seen. The file of one without says "max"."""
    for version, top, below in _cgroups(process, "memory"):
        for folder in (below, *below.parents):
            for name in _LIMIT_FILES[version]:
                with contextlib.suppress(OSError, ValueError):
                    yield int((top / folder / name).read_text())


def _cgroups(process: Path, controller: str) -> Iterator[tuple[str, Path, PurePosixPath]]:
    """For each mount that shows this controller: its type, its place, and the way down."""
    paths = {}
    for line in lines_of(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for root, top, version, options in mounts(process):
        controls = version in paths and (version == "cgroup2" or controller in options)
        # In a container, the mount may begin at the container's own cgroup.
        if controls and paths[version].is_relative_to(root):
            yield version, top, paths[version].relative_to(root)
