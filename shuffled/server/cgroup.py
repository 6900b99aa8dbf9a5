"""The default for --memory, which must fit the limit of this process's cgroup."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from shuffled import config

_LIMIT_FILES = {"cgroup": ["memory.limit_in_bytes"], "cgroup2": ["memory.max", "memory.high"]}


def default_memory_bytes(process: Path = Path("/proc/self")) -> int:
    """Half of what the limit leaves. The rest is for a program beside it, and for spill files."""
    shares = ((limit_bytes - config.PROCESS_BYTES) // 2 for limit_bytes in _limits(process))
    return max(0, min([config.DEFAULT_MEMORY_BYTES, *shares]))


def _limits(process: Path) -> Iterator[int]:
    """Of the cgroup and of all above it that can be seen. The file of one without says "max"."""
    for version, top, below in _cgroups(process):
        for folder in (below, *below.parents):
            for name in _LIMIT_FILES[version]:
                with contextlib.suppress(OSError, ValueError):
                    yield int((top / folder / name).read_text())


def _cgroups(process: Path) -> Iterator[tuple[str, Path, PurePosixPath]]:
    """For each mount that shows this process's memory: its type, its place, and the way down."""
    paths = {}
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(process / "mountinfo"):
        mount, _, system = (half.split(" ") for half in line.partition(" - "))
        version, options = system[0], system[-1].split(",")
        if version in paths and (version == "cgroup2" or "memory" in options):
            # In a container, the mount may begin at the container's own cgroup.
            root, top = map(_unescape, mount[3:5])
            if paths[version].is_relative_to(root):
                yield version, Path(top), paths[version].relative_to(root)


def _lines(path: Path) -> list[str]:
    try:
        return [line for line in path.read_text(errors="surrogateescape").split("\n") if line]
    except OSError:  # not Linux
        return []


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
